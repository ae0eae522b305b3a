"""Bounds-checked readers of the data types of MS-DTYP. `data` is a uint8 array."""

from sensord.analyzers.heap import append_byte, append_text, free_text
from sensord.analyzers.schema import MISSING
from sensord.capture.wire import read_integer, read_le16
from sensord.jit import Array, Record, jit_helper

MAX_STRING_BYTES = 2048  # read from a message for one name or path
_UNIX_EPOCH_MICROSECONDS = 11_644_473_600_000_000  # since 1601


@jit_helper
def read_le32(data: Array, offset: int) -> int:
    return read_integer(data, offset, 4, False)


@jit_helper
def read_le64(data: Array, offset: int) -> int:
    """Return the signed little-endian 64-bit integer at `offset`."""
    return read_integer(data, offset, 8, False)


@jit_helper
def read_filetime(data: Array, offset: int) -> int:
    """Return the FILETIME at `offset` in Unix microseconds; MISSING if it is before 1970."""
    return max((read_le64(data, offset) + 5) // 10 - _UNIX_EPOCH_MICROSECONDS, MISSING)


@jit_helper
def set_string(heap: Array, text: Record, data: Array, start: int, end: int, is_utf16: bool) -> None:
    """Replace `text` with `data[start:end]`, converted to UTF-8 if `is_utf16`. An empty string is missing."""
    free_text(heap, text)
    end = min(end, len(data), start + MAX_STRING_BYTES)
    if not is_utf16 and start < end:
        append_text(heap, text, data, start, end)
    while is_utf16 and start + 2 <= end:
        code_point, following = read_le16(data, start), read_le16(data, start + 2)
        start += 2
        if code_point >> 10 == 0x36 and following >> 10 == 0x37 and start + 2 <= end:  # a surrogate pair
            code_point, start = 0x10000 + ((code_point & 0x3FF) << 10 | following & 0x3FF), start + 2
        trailing_count = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000)
        lead_bits = 0xFF80 >> trailing_count if trailing_count else 0
        append_byte(heap, text, lead_bits | code_point >> 6 * trailing_count)
        for index in range(trailing_count - 1, -1, -1):
            append_byte(heap, text, 0x80 | code_point >> 6 * index & 0x3F)
