"""Scalar and memory intrinsics. Callers omit the first parameter, `typing_context`."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from sensord.jit.decorators import intrinsic

CACHE_LINE_BYTES = 64
_INT32 = ir.IntType(32)
_FOR_WRITING, _MAX_LOCALITY, _DATA_CACHE = _INT32(1), _INT32(3), _INT32(1)  # arguments of llvm.prefetch


def _get_element_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Return the address of `args[0][args[1]]`, for a contiguous array."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [context.cast(builder, args[1], signature.args[1], types.intp)])


@intrinsic(lambda array, index: None)
def prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` into the CPU cache. Any `index` is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _get_element_pointer(context, builder, signature, args)
        start = builder.bitcast(pointer, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for offset in range(0, context.get_abi_sizeof(pointer.type.pointee), CACHE_LINE_BYTES):
            builder.call(prefetch, [builder.gep(start, [_INT32(offset)]), _FOR_WRITING, _MAX_LOCALITY, _DATA_CACHE])

    return types.void(array, index), generate_code


def _clear_fields(record: Any) -> None:
    zeros = np.zeros(1, record.dtype)[0]
    for name in record.dtype.names:
        record[name] = zeros[name]


@intrinsic(_clear_fields)
def clear_record(typing_context: Any, record: Any) -> Any:
    """Set every field of `record` to zero."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, args[0], context.get_constant(types.intp, record.size), 0)

    return types.void(record), generate_code


@intrinsic(lambda value: (value & -value).bit_length() - 1 if value else 64)
def count_trailing_zeros(typing_context: Any, value: Any) -> Any:
    """Return the number of zero bits below the lowest set bit of the int64 `value`; 64 for 0."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.int64), generate_code


@intrinsic(lambda value: (int(value) % (1 << 64)).bit_count())
def count_bits(typing_context: Any, value: Any) -> Any:
    """Return the number of set bits of the int64 `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), generate_code


@intrinsic(int.bit_length)
def get_bit_length(typing_context: Any, value: Any) -> Any:
    """Return `value.bit_length()` for the non-negative int64 `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(args[0].type(64), builder.ctlz(args[0], cgutils.false_bit))

    return types.int64(types.int64), generate_code


@intrinsic(operator.getitem)
def load_acquire(typing_context: Any, array: Any, index: Any) -> Any:
    """Read `array[index]` of a contiguous integer array. No later access is reordered before the read."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _get_element_pointer(context, builder, signature, args)
        return builder.load_atomic(pointer, "acquire", array.dtype.bitwidth // 8)

    return array.dtype(array, index), generate_code


@intrinsic(operator.setitem)
def store_release(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Write `value` to `array[index]` of a contiguous integer array, after all earlier accesses."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _get_element_pointer(context, builder, signature, args)
        stored = context.cast(builder, args[2], value, array.dtype)
        builder.store_atomic(stored, pointer, "release", array.dtype.bitwidth // 8)

    return types.void(array, index, value), generate_code
