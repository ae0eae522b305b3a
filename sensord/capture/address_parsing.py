"""Compiled parser of addresses in text. A cell is a uint8 array."""

import numpy as np

from sensord.capture.records import IPV4_MAPPED
from sensord.jit import Array, Record, jit_helper

INVALID = -1
_ZERO, _DOT, _COLON = b"0.:"


@jit_helper(forceinline=True)
def parse_digit(byte: int) -> int:
    return byte - _ZERO if _ZERO <= byte <= _ZERO + 9 else INVALID


@jit_helper
def _parse_ipv4(cell: Array) -> int:
    value, part, dots = 0, INVALID, 0
    for byte in cell:
        if byte == _DOT and part >= 0 and dots < 3:
            value, part, dots = value << 8 | part, INVALID, dots + 1
        else:
            part = 10 * max(part, 0) + parse_digit(byte)
            if parse_digit(byte) < 0 or part > 255:
                return INVALID
    return value << 8 | part if dots == 3 and part >= 0 else INVALID


@jit_helper
def parse_address(cell: Array, groups: Array, out: Record) -> bool:
    """Parse an IPv4 or IPv6 address into `out` and return whether it is valid. `groups` (int64 [8]) is work space."""
    dotted = _parse_ipv4(cell)
    if dotted >= 0:
        out.high, out.low = 0, IPV4_MAPPED | dotted
        return True
    count, gap, start = 0, INVALID, 0
    while start < len(cell):
        end, group = start, 0
        while end < len(cell) and cell[end] != _COLON:
            letter = (cell[end] | 32) - 87
            nibble = letter if 10 <= letter < 16 else parse_digit(cell[end])
            group = group << 4 | nibble if end - start < 4 else INVALID
            end += 1
        if end == start:  # between two colons, or before them at the very start
            if gap >= 0 or (start == 0 and (len(cell) < 2 or cell[1] != _COLON)):
                return False
            gap = count if start else INVALID
        elif group >= 0 and count < 8 and end != len(cell) - 1:
            groups[count], count = group, count + 1
        elif count < 7 and _parse_ipv4(cell[start:]) >= 0:
            dotted = _parse_ipv4(cell[start:])
            groups[count], groups[count + 1] = dotted >> 16, dotted & 0xFFFF
            count += 2
        else:
            return False
        start = end + 1
    out.high = out.low = 0
    for index in range(count):
        group_index = index + 8 - count if 0 <= gap <= index else index
        if group_index < 4:
            out.high |= np.int64(groups[index]) << 48 - 16 * group_index
        else:
            out.low |= np.int64(groups[index]) << 112 - 16 * group_index
    return (count == 8) == (gap < 0)
