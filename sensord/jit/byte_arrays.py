"""Copy and search contiguous uint8 arrays and bytes constants, many bytes per instruction."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from sensord.jit.decorators import Array, intrinsic, jit_helper

VECTOR_BYTES = 32
_BYTE_VECTOR = ir.VectorType(ir.IntType(8), VECTOR_BYTES)
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def _is_byte_array(array: Any) -> bool:
    return isinstance(array, types.Buffer) and (array.dtype, array.ndim, array.layout) == (types.uint8, 1, "C")


def _get_range_pointer(context: Any, builder: Any, array_type: Any, array: Any, start: Any, count: Any) -> Any:
    """Return the address of `array[start]`. With numba's `boundscheck`, check that `count` bytes are in bounds."""
    fields = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        for index in start, builder.sub(builder.add(start, count), _INT64(1)):
            cgutils.do_boundscheck(context, builder, index, fields.nitems)
    return builder.gep(fields.data, [start])


def _copy_slice(destination: Any, offset: int, source: Any, start: int, count: int) -> None:
    destination[np.arange(offset, offset + count)] = source[np.arange(start, start + count)]


@intrinsic(_copy_slice)
def copy_bytes(typing_context: Any, destination: Any, offset: Any, source: Any, start: Any, count: Any) -> Any:
    """Copy `source[start : start + count]` to `destination[offset:]`. Indices are not bounds-checked."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        with builder.if_then(builder.icmp_signed(">", args[4], _INT64(0))):
            destination_pointer, source_pointer = [
                _get_range_pointer(context, builder, signature.args[index], args[index], args[index + 1], args[4])
                for index in (0, 2)
            ]
            cgutils.raw_memmove(builder, destination_pointer, source_pointer, args[4], 1)

    if _is_byte_array(destination) and _is_byte_array(source):
        return types.void(destination, types.int64, source, types.int64, types.int64), generate_code
    return None


def _load_slice(data: Any, offset: int) -> int:
    return int(data[np.arange(offset, offset + 8)].view(np.int64)[0])


@intrinsic(_load_slice)
def load_word(typing_context: Any, data: Any, offset: Any) -> Any:
    """Return the 8 bytes at `offset` as an int64 in native byte order. `offset` is not bounds-checked."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _get_range_pointer(context, builder, signature.args[0], args[0], args[1], _INT64(8))
        return builder.load(builder.bitcast(pointer, _INT64.as_pointer()), align=1)

    return (types.int64(data, types.int64), generate_code) if _is_byte_array(data) else None


def _store_slice(data: Any, offset: int, value: int) -> None:
    data[np.arange(offset, offset + 8)] = np.array([value], np.int64).view(np.uint8)


@intrinsic(_store_slice)
def store_word(typing_context: Any, data: Any, offset: Any, value: Any) -> Any:
    """Write the int64 `value` at `offset`, in native byte order. `offset` is not bounds-checked."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _get_range_pointer(context, builder, signature.args[0], args[0], args[1], _INT64(8))
        builder.store(args[2], builder.bitcast(pointer, _INT64.as_pointer()), align=1)

    return (types.void(data, types.int64, types.int64), generate_code) if _is_byte_array(data) else None


def _search_slice(data: Any, start: int, end: int, byte: int) -> int:
    return next((index for index in range(start, end) if data[index] == byte), -1)


@intrinsic(_search_slice)
def search_range(typing_context: Any, data: Any, start: Any, end: Any, byte: Any) -> Any:
    """Return the index of the first `byte` in `data[start:end]`, or -1. It requires 0 <= start < end <= len(data)."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count = builder.sub(args[2], args[1])
        pointer = _get_range_pointer(context, builder, signature.args[0], args[0], args[1], count)
        function_type = ir.FunctionType(cgutils.voidptr_t, [cgutils.voidptr_t, _INT32, _INT64])
        memchr = cgutils.get_or_insert_function(builder.module, function_type, "memchr")
        match = builder.call(memchr, [pointer, args[3], count])
        distance = builder.sub(builder.ptrtoint(match, _INT64), builder.ptrtoint(pointer, _INT64))
        return builder.select(cgutils.is_null(builder, match), _INT64(-1), builder.add(args[1], distance))

    return (types.int64(data, types.int64, types.int64, types.int32), generate_code) if _is_byte_array(data) else None


def _match_slice(data: Any, start: int, low: int, high: int) -> int:
    return sum(1 << index for index in range(VECTOR_BYTES) if low <= data[start + index] <= high)


@intrinsic(_match_slice)
def match_range(typing_context: Any, data: Any, start: Any, low: Any, high: Any) -> Any:
    """Return a bit for each of the VECTOR_BYTES bytes at `start`: whether it is from `low` to `high`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def broadcast_byte(value: Any) -> Any:
            vector = builder.insert_element(_BYTE_VECTOR(None), value, _INT32(0))
            return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, VECTOR_BYTES)(None))

        pointer = _get_range_pointer(context, builder, signature.args[0], args[0], args[1], _INT64(VECTOR_BYTES))
        values = builder.load(builder.bitcast(pointer, _BYTE_VECTOR.as_pointer()), align=1)
        distances = builder.sub(values, broadcast_byte(args[2]))
        matches = builder.icmp_unsigned("<=", distances, broadcast_byte(builder.sub(args[3], args[2])))
        return builder.zext(builder.bitcast(matches, ir.IntType(VECTOR_BYTES)), _INT64)

    return (types.int64(data, types.int64, types.uint8, types.uint8), generate_code) if _is_byte_array(data) else None


@jit_helper(forceinline=True)
def is_printable(data: Array, start: int, end: int, excluded: int, other_excluded: int) -> bool:
    """Return whether `data[start:end]` is printable ASCII without the two excluded bytes. It must be in bounds."""
    while start < end and start + VECTOR_BYTES <= len(data):
        rejected = ~match_range(data, start, 32, 126) | match_range(data, start, excluded, excluded)
        rejected |= match_range(data, start, other_excluded, other_excluded)
        if rejected & (1 << min(end - start, VECTOR_BYTES)) - 1:
            return False
        start += VECTOR_BYTES
    while start < end and 32 <= data[start] <= 126 and data[start] != excluded and data[start] != other_excluded:
        start += 1
    return start >= end
