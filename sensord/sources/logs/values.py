"""Compiled parsers of numbers and times. Each takes a cell (uint8 array) and may return INVALID."""

import numpy as np

from sensord.capture.address_parsing import INVALID, parse_digit
from sensord.capture.records import SECOND
from sensord.flows.identity import UID_DIGITS
from sensord.jit import Array, jit_helper

MAX_VALUE = 10**17
_ZERO, _DOT, _MINUS, _PLUS, _E = b"0.-+e"
_BASE62_VALUES = np.array([UID_DIGITS.find(chr(byte)) % 63 for byte in range(256)], np.uint64)


@jit_helper(forceinline=True)
def hash_cell(cell: Array) -> int:
    """Return a 48-bit hash of `cell`."""
    value = 0
    for byte in cell:
        value = value * 131 + byte & 0xFFFFFFFFFFFF
    return value


@jit_helper(forceinline=True)
def parse_uid(cell: Array) -> int:
    """Return the base-62 digits after the first letter, modulo 2**63. This inverts `identity.write_uid`."""
    value = np.uint64(0)
    for byte in cell[1:]:
        value = value * np.uint64(62) + _BASE62_VALUES[byte]
    return np.int64(value) & 0x7FFFFFFFFFFFFFFF  # type: ignore[return-value]


@jit_helper(forceinline=True)
def parse_integer(cell: Array) -> int:
    """Parse a non-negative integer, with an optional `.0` suffix."""
    value = 0
    for index, byte in enumerate(cell):
        if parse_digit(byte) < 0:
            return value if index and index == len(cell) - 2 and byte == _DOT and cell[index + 1] == _ZERO else INVALID
        value = min(10 * value + parse_digit(byte), MAX_VALUE)
    return value if len(cell) else INVALID


@jit_helper
def parse_microseconds(cell: Array) -> int:
    """Convert decimal seconds, with an optional exponent, to microseconds."""
    value, power, point = 0, 6, False
    for index in range(len(cell)):
        if parse_digit(cell[index]) >= 0 and value < MAX_VALUE:
            value, power = 10 * value + parse_digit(cell[index]), power - point
        elif parse_digit(cell[index]) >= 0:
            power += not point
        elif cell[index] == _DOT and not point:
            point = True
        elif cell[index] | 32 == _E and 0 < index < len(cell) - 1:
            exponent = parse_integer(cell[index + 1 + (parse_digit(cell[index + 1]) < 0) :])
            if not 0 <= exponent < 400:
                return INVALID
            power += -exponent if cell[index + 1] == _MINUS else exponent
            break
        else:
            return INVALID
    while power > 0 and value < 9 * MAX_VALUE:
        value, power = 10 * value, power - 1
    while power < 0:
        value, power = (value + 5 * (power == -1)) // 10, power + 1
    return value if len(cell) and not power else INVALID


@jit_helper
def parse_time(cell: Array) -> int:
    """Parse epoch seconds, epoch milliseconds or ISO 8601 to microseconds."""
    if len(cell) < 19 or cell[4] != _MINUS:
        if len(cell) == 13 and parse_integer(cell) > 0:
            return 1000 * parse_integer(cell)
        time = parse_microseconds(cell)
        return time if time < MAX_VALUE else INVALID
    end = 19
    while end < len(cell) and (cell[end] == _DOT or parse_digit(cell[end]) >= 0):
        end += 1
    year, month, day = parse_integer(cell[:4]), parse_integer(cell[5:7]), parse_integer(cell[8:10])
    hour, minute, rest = parse_integer(cell[11:13]), parse_integer(cell[14:16]), parse_microseconds(cell[17:end])
    if min(year - 1970, month - 1, 12 - month, day - 1, hour, minute, rest) < 0:
        return INVALID
    if len(cell) - end >= 5:  # a zone
        offset = 60 * parse_integer(cell[end + 1 : end + 3]) + parse_integer(cell[len(cell) - 2 :])
        minute -= offset if cell[end] == _PLUS else -offset
    year -= month < 3  # years from March, so that the leap day comes last
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * ((month + 9) % 12) + 2) // 5 + day - 719469
    return ((days * 24 + hour) * 60 + minute) * 60 * SECOND + rest
