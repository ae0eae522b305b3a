"""Bounds-checked searches and comparisons in `data`, a uint8 array. A `literal` is a bytes constant."""

import numpy as np

from sensord.capture.wire import read_u8
from sensord.jit import Array, count_trailing_zeros, jit_helper
from sensord.jit.byte_arrays import VECTOR_BYTES, load_word, match_range, search_range

NOT_FOUND = -1
_FIRST_CHARACTERS, _LAST_CHARACTERS = 256, 257  # columns of the table of `compile_literals`
FNV_OFFSET, FNV_PRIME = 0x811C9DC5, 0x01000193


@jit_helper(forceinline=True)
def to_lower(byte: int) -> int:
    return byte | 32 if 65 <= byte <= 90 else byte


@jit_helper
def find_byte(data: Array, start: int, end: int, byte: int) -> int:
    """Return the index of the first `byte` in `data[start:end]`, or NOT_FOUND."""
    start, end = max(start, 0), min(end, len(data))
    while start < end and start + VECTOR_BYTES <= len(data):
        matches = match_range(data, start, byte, byte)
        if matches:
            index = start + count_trailing_zeros(matches)
            return index if index < end else NOT_FOUND
        start += VECTOR_BYTES
    return search_range(data, start, end, byte) if start < end else NOT_FOUND


@jit_helper(forceinline=True)
def read_word(data: Array, offset: int) -> int:
    """Return the 8 bytes at the non-negative `offset` as a little-endian int64. Bytes past the end of `data` are 0."""
    if offset + 8 <= len(data):
        return load_word(data, offset)
    value = 0
    for index in range(len(data) - offset):
        value |= read_u8(data, offset + index) << 8 * index
    return value


@jit_helper
def has_prefix(data: Array, start: int, literal: bytes) -> bool:
    """Return whether `data[start:]` starts with `literal`."""
    index = 0
    while index < len(literal) and read_u8(data, start + index) == literal[index]:
        index += 1
    return index == len(literal) and start + index <= len(data)


@jit_helper
def has_prefix_ignoring_case(data: Array, start: int, literal: bytes) -> bool:
    """Return whether `data[start:]`, in lower case, starts with the lower-case `literal`."""
    index = 0
    while index < len(literal) and to_lower(read_u8(data, start + index)) == literal[index]:
        index += 1
    return index == len(literal) and start + index <= len(data)


@jit_helper(forceinline=True)
def equals_ignoring_case(data: Array, start: int, end: int, literal: bytes) -> bool:
    """Return whether `data[start:end]`, in lower case, is the lower-case `literal`."""
    return end - start == len(literal) and has_prefix_ignoring_case(data, start, literal)


@jit_helper
def find_ignoring_case(data: Array, start: int, end: int, literal: bytes) -> int:
    """Return the index of the first lower-case `literal` in `data[start:end]`, or NOT_FOUND."""
    for index in range(start, min(end, len(data)) - len(literal) + 1):
        if to_lower(read_u8(data, index)) == literal[0] and has_prefix_ignoring_case(data, index, literal):
            return index
    return NOT_FOUND


def compile_literals(literals: bytes) -> np.ndarray:
    """Return the table (int64 [n, 258]) with which `contains_literal` finds the "|"-separated `literals`.

    This is the shift-and algorithm. A row has a bit for each character of some literals: for each byte value the
    characters that it matches, then the first characters and the last characters.
    """
    rows, position = [[0] * 258], 0
    for literal in literals.split(b"|"):
        if position + len(literal) > 63:
            rows.append([0] * 258)
            position = 0
        rows[-1][_FIRST_CHARACTERS] |= 1 << position
        for lower, upper in zip(literal.lower(), literal.upper(), strict=True):
            rows[-1][lower] = rows[-1][upper] = rows[-1][lower] | 1 << position
            position += 1
        rows[-1][_LAST_CHARACTERS] |= 1 << position - 1
    return np.array(rows, np.int64)


@jit_helper
def contains_literal(data: Array, start: int, end: int, table: Array) -> bool:
    """Return whether `data[start:end]` contains, in any letter case, a literal of `table`: see `compile_literals`."""
    for row in range(len(table)):
        state = matches = 0
        for index in range(max(start, 0), min(end, len(data))):
            state = (state << 1 | table[row, _FIRST_CHARACTERS]) & table[row, data[np.uint64(index)]]
            matches |= state
        if matches & table[row, _LAST_CHARACTERS]:
            return True
    return False


@jit_helper
def strip_whitespace(data: Array, start: int, end: int) -> tuple[int, int]:
    """Return the bounds of `data[start:end]` without leading and trailing spaces, tabs, CR and LF."""
    while start < end and read_u8(data, start) in (32, 9, 13, 10):
        start += 1
    while start < end and read_u8(data, end - 1) in (32, 9, 13, 10):
        end -= 1
    return start, end


@jit_helper
def parse_integer(data: Array, start: int, end: int, base: int) -> int:
    """Return the value of the leading digits of `data[start:end]` in `base` (10 or 16); -1 if none or on overflow."""
    value = -1
    for index in range(start, end):
        byte = to_lower(read_u8(data, index))
        digit = byte - 48 if 48 <= byte <= 57 else byte - 87 if byte >= 97 else base
        if digit >= base:
            break
        if value >= 1 << 56:
            return -1
        value = max(value, 0) * base + digit
    return value


@jit_helper(forceinline=True)
def update_hash(value: int, byte: int) -> int:
    """Add `byte` to the 32-bit FNV-1a hash `value`, which starts as FNV_OFFSET."""
    return (value ^ byte) * FNV_PRIME & 0xFFFFFFFF
