"""Compiled formatters for numbers, addresses and times.

Each writes to `out` (uint8) at `offset`, without a bounds check, and returns the offset after its last byte. It may
overwrite up to SLACK_BYTES beyond that, since a copy of constant size is one instruction.
"""

import numpy as np

from sensord.capture.records import SECOND
from sensord.jit import Array, jit_helper
from sensord.jit.byte_arrays import copy_bytes

SIGNIFICANT_DIGITS = 13
SLACK_BYTES = 32
_MILLION = 1_000_000
_POWERS = 10 ** np.arange(19)
_TRIPLES = np.frombuffer("".join(f"{value:03}." for value in range(1000)).encode() + bytes(2), np.uint8)
_DIGITS = np.frombuffer(b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ", np.uint8)
_ZERO, _DOT, _COLON, _MINUS = b"0.:-"
_YEAR, _MONTH, _DAY, _HOUR, _MINUTE, _SECOND, _MICROSECOND = b"YmdHMSf"


@jit_helper(forceinline=True)
def put_byte(out: Array, offset: int, byte: int) -> int:
    out[np.uint64(offset)] = byte
    return offset + 1


@jit_helper(forceinline=True)
def put_bytes(out: Array, offset: int, source: Array, start: int, size: int) -> int:
    """Copy `source[start : start + size]`. `source` must have SLACK_BYTES after `start`."""
    if size <= SLACK_BYTES:
        copy_bytes(out, offset, source, start, SLACK_BYTES)
    else:
        copy_bytes(out, offset, source, start, size)
    return offset + size


@jit_helper(forceinline=True)
def _put_triple(out: Array, offset: int, value: int, width: int) -> int:
    """Write the last `width` (1 to 3) digits of `value` (0 to 999). The byte after them becomes a dot."""
    copy_bytes(out, offset, _TRIPLES, 4 * value + 3 - width, 4)
    return offset + width


@jit_helper(forceinline=True)
def _put_small_integer(out: Array, offset: int, value: int) -> int:
    return _put_triple(out, offset, value, 1 + (value > 9) + (value > 99))


@jit_helper(forceinline=True)
def _put_six_digits(out: Array, offset: int, value: int) -> int:
    thousands = np.int64(np.uint64(value) // np.uint64(1000))
    return _put_triple(out, _put_triple(out, offset, thousands, 3), value - 1000 * thousands, 3)


@jit_helper
def put_padded(out: Array, offset: int, value: int, width: int) -> int:
    remainder, ten = np.uint64(value), np.uint64(10)
    for position in range(offset + width - 1, offset - 1, -1):
        put_byte(out, position, _ZERO + np.int64(remainder % ten))
        remainder //= ten
    return offset + width


@jit_helper(forceinline=True)
def _put_below_million(out: Array, offset: int, value: int) -> int:
    if value < 1000:
        return _put_small_integer(out, offset, value)
    thousands = np.int64(np.uint64(value) // np.uint64(1000))
    return _put_triple(out, _put_small_integer(out, offset, thousands), value - 1000 * thousands, 3)


@jit_helper
def _put_large_integer(out: Array, offset: int, value: int) -> int:
    if value < 0:
        offset, value = put_byte(out, offset, _MINUS), -value
    if value < _MILLION:
        return _put_below_million(out, offset, value)
    high, middle, low = value // _MILLION**2, value // _MILLION % _MILLION, value % _MILLION
    if not high:
        return _put_six_digits(out, _put_below_million(out, offset, middle), low)
    if high < _MILLION:
        offset = _put_below_million(out, offset, high)
    else:
        offset = _put_six_digits(out, _put_small_integer(out, offset, high // _MILLION), high % _MILLION)
    return _put_six_digits(out, _put_six_digits(out, offset, middle), low)


@jit_helper(forceinline=True)
def put_integer(out: Array, offset: int, value: int) -> int:
    return _put_below_million(out, offset, value) if 0 <= value < _MILLION else _put_large_integer(out, offset, value)


@jit_helper(forceinline=True)
def put_number(out: Array, offset: int, value: float) -> int:
    """Write an integral `value` exactly. Write any other, which must be positive, with SIGNIFICANT_DIGITS digits."""
    integer_part = int(value)
    if integer_part == value:
        return put_integer(out, offset, integer_part)
    return _put_fraction(out, offset, value)


@jit_helper
def _put_fraction(out: Array, offset: int, value: float) -> int:
    decimals = 0
    while decimals < 18 and value * _POWERS[decimals] < 10.0 ** (SIGNIFICANT_DIGITS - 1):
        decimals += 1
    integer_part = int(value)
    fraction = int((value - integer_part) * _POWERS[decimals] + 0.5)
    if fraction in (0, _POWERS[decimals]):
        return put_integer(out, offset, integer_part + (fraction > 0))
    point = put_integer(out, offset, integer_part)
    offset = put_integer(out, point, _POWERS[decimals] + fraction)
    put_byte(out, point, _DOT)  # replaces the leading 1, which has padded the fraction with zeros
    while out[offset - 1] == _ZERO:
        offset -= 1
    return offset


@jit_helper
def put_seconds(out: Array, offset: int, microseconds: int) -> int:
    offset = put_integer(out, offset, microseconds // SECOND)
    offset = put_byte(out, offset, _DOT)
    return _put_six_digits(out, offset, microseconds % SECOND)


@jit_helper(forceinline=True)
def put_in_base(out: Array, offset: int, value: int, base: int, width: int) -> int:
    remainder = np.uint64(value)
    for position in range(offset + width - 1, offset - 1, -1):
        put_byte(out, position, np.int64(_DIGITS[remainder % np.uint64(base)]))
        remainder //= np.uint64(base)
    return offset + width


@jit_helper
def put_address(out: Array, offset: int, high: int, low: int) -> int:
    """Write the address with the 64-bit halves `high` and `low`: dotted IPv4, or IPv6 in RFC 5952 form."""
    if high == 0 and low >> 32 == 0xFFFF:
        for shift in range(24, -8, -8):
            offset = _put_small_integer(out, offset, low >> shift & 255) + 1
        return offset - 1
    zeros_start, zeros, run = -1, 1, 0
    for group in range(8):
        run = 0 if _get_address_group(high, low, group) else run + 1
        if run > zeros:
            zeros_start, zeros = group + 1 - run, run
    for group in range(8):
        if group == zeros_start:
            offset = put_byte(out, put_byte(out, offset, _COLON), _COLON)
        elif zeros_start < 0 or not zeros_start < group < zeros_start + zeros:
            if group and (zeros_start < 0 or group != zeros_start + zeros):
                offset = put_byte(out, offset, _COLON)
            value = _get_address_group(high, low, group)
            offset = put_in_base(out, offset, value, 16, 1 + (value > 0xF) + (value > 0xFF) + (value > 0xFFF))
    return offset


@jit_helper(forceinline=True)
def _get_address_group(high: int, low: int, group: int) -> int:
    return (high if group < 4 else low) >> 48 - 16 * (group & 3) & 0xFFFF


@jit_helper
def put_time(out: Array, offset: int, microseconds: int, formats: Array, start: int, size: int) -> int:
    """Write a UTC time in the format `formats[start : start + size]`, where Y, m, d, H, M, S and f are strftime's."""
    seconds = microseconds // SECOND
    year, month, day = _to_civil_date(seconds // 86400)
    second_of_day = seconds % 86400
    for letter in formats[start : start + size]:
        if letter == _YEAR:
            offset = put_padded(out, offset, year, 4)
        elif letter == _MONTH:
            offset = put_padded(out, offset, month, 2)
        elif letter == _DAY:
            offset = put_padded(out, offset, day, 2)
        elif letter == _HOUR:
            offset = put_padded(out, offset, second_of_day // 3600, 2)
        elif letter == _MINUTE:
            offset = put_padded(out, offset, second_of_day // 60 % 60, 2)
        elif letter == _SECOND:
            offset = put_padded(out, offset, second_of_day % 60, 2)
        elif letter == _MICROSECOND:
            offset = put_padded(out, offset, microseconds % SECOND, 6)
        else:
            offset = put_byte(out, offset, np.int64(letter))
    return offset


@jit_helper(forceinline=True)
def _to_civil_date(days: int) -> tuple[int, int, int]:
    """Convert `days` since 1970-01-01 to (year, month, day). Internally a year starts in March, after the leap day."""
    century, in_century = divmod(4 * (days + 719468) + 3, 146097)
    year, in_year = divmod(in_century | 3, 1461)
    month, in_month = divmod(5 * (in_year // 4) + 2, 153)
    return 100 * century + year + (month >= 10), (month + 2) % 12 + 1, in_month // 5 + 1
