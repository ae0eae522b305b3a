"""SIMD vectors with one lane for each of the `LANES` rows that are scored together.

A *tile* is a C-ordered array [columns, LANES] of float32 or int16. Lanes are independent, so a row's result does not
depend on the other rows of its tile.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import types

from sensord.jit import vectors
from sensord.jit.decorators import Array, intrinsic, jit_helper
from sensord.jit.intrinsics import CACHE_LINE_BYTES
from sensord.jit.vectors import INT32, InterpretedVector, Vector, broadcast_scalar, extract_subvector

LANES = 128
PERMUTE_WIDTH = 16 if binding.get_host_cpu_features().get("avx512f") else 8  # floats in one permute instruction
_FLOAT32_VECTOR, _INT16_VECTOR = Vector(types.float32, LANES), Vector(types.int16, LANES)

load_row = vectors.make_row_loader(LANES)
broadcast_float = vectors.make_broadcaster(np.float32, LANES)
store_row, multiply_add, select_if_greater = vectors.store_row, vectors.multiply_add, vectors.select_if_greater


def allocate_tiles(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """Return zeroed tiles [*shape, LANES], aligned to a cache line."""
    size = math.prod(shape) * LANES
    buffer: np.ndarray = np.zeros(size + CACHE_LINE_BYTES, dtype)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + size].reshape(*shape, LANES)


@jit_helper
def fill_tile(tile: Array, matrix: Array, rows: Array, columns: Array) -> None:
    """Copy `matrix[rows[:LANES], columns]`, transposed, into `tile` [len(columns), LANES]."""
    for block in range(0, min(len(rows), LANES), 16):  # one cache line of each column at a time
        block_rows = rows[block : block + 16]
        for column in range(len(columns)):
            lanes, source_column = tile[column, block:], columns[column]
            for lane in range(len(block_rows)):
                lanes[lane] = matrix[np.uint64(block_rows[lane]), source_column]


@jit_helper
def drain_tile(tile: Array, matrix: Array, first_row: int) -> None:
    """Copy `tile` [columns, LANES], transposed, into the rows of `matrix` [rows, columns] from `first_row`."""
    for lane in range(min(LANES, len(matrix) - first_row)):
        for column in range(matrix.shape[1]):
            matrix[first_row + lane, column] = tile[column, lane]


@intrinsic(lambda floats: InterpretedVector(floats.lanes.astype(np.int16)))
def to_int16(typing_context: Any, floats: Any) -> Any:
    """Truncate a float32 vector to int16."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fptosi(args[0], context.get_value_type(_INT16_VECTOR))

    return _INT16_VECTOR(_FLOAT32_VECTOR), generate_code


def _advance_lanes(state: Any, source: Any, value: Any, threshold: Any, destination: Any) -> np.ndarray:
    return np.where((state == source) & (value > threshold), destination, state)


@intrinsic(partial(vectors.compute_lanewise, _advance_lanes))
def advance_nodes(typing_context: Any, state: Any, source: Any, value: Any, threshold: Any, destination: Any) -> Any:
    """Return `state` with `destination` in the lanes where `state == source` and `value > threshold`.

    All operands are non-negative int16.
    """

    def emit_advance(builder: Any, state: Any, source: Any, value: Any, threshold: Any, destination: Any) -> Any:
        # Only one comparison depends on `state`: lanes with `value <= threshold` compare it with -1, and never match.
        within = builder.not_(builder.ashr(builder.sub(threshold, value), value.type([15] * LANES)))
        return builder.select(builder.icmp_signed("==", state, builder.or_(source, within)), destination, state)

    return vectors.build_lanewise(emit_advance, state, source, value, threshold, destination)


def _gather_lanes(table: np.ndarray, row: int, index: Any, first_index: int, otherwise: Any) -> InterpretedVector:
    offsets = index.lanes.astype(np.int32) - first_index
    return InterpretedVector(np.where(offsets >= 0, table[row, offsets % PERMUTE_WIDTH], otherwise.lanes))


@intrinsic(_gather_lanes)
def gather_values(typing_context: Any, table: Any, row: Any, index: Any, first_index: Any, otherwise: Any) -> Any:
    """Return `table[row, (index - first_index) % PERMUTE_WIDTH]` where `index >= first_index`, else `otherwise`.

    `table` is float32 [rows, PERMUTE_WIDTH], and `index` an int16 vector.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, _, index, first_index, otherwise = args
        values = vectors.emit_row_load(context, builder, signature, args, PERMUTE_WIDTH)
        wide_index = builder.zext(index, ir.VectorType(INT32, LANES))
        offsets = builder.sub(wide_index, broadcast_scalar(builder, first_index, LANES))
        parts = [
            _emit_permute(builder, values, extract_subvector(builder, offsets, offsets, start, PERMUTE_WIDTH))
            for start in range(0, LANES, PERMUTE_WIDTH)
        ]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [extract_subvector(builder, lower, upper, 0, 2 * lower.type.count) for lower, upper in pairs]
        return builder.select(builder.icmp_signed(">=", offsets, offsets.type(None)), parts[0], otherwise)

    return _FLOAT32_VECTOR(table, row, _INT16_VECTOR, types.int32, _FLOAT32_VECTOR), generate_code


def _emit_permute(builder: Any, values: Any, indices: Any) -> Any:
    """Emit `values[indices]`. LLVM selects one permute instruction only if a fence hides the origin of `indices`."""
    floats = builder.bitcast(builder.and_(indices, indices.type([PERMUTE_WIDTH - 1] * PERMUTE_WIDTH)), values.type)
    indices = builder.bitcast(vectors.call_llvm(builder, "llvm.arithmetic.fence", floats), indices.type)
    result = values
    for lane in map(INT32, range(PERMUTE_WIDTH)):
        element = builder.extract_element(values, builder.extract_element(indices, lane))
        result = builder.insert_element(result, element, lane)
    return result
