"""Bounds-checked navigation in DER (X.690). An element is its offset in the uint8 array `data`, or NOT_FOUND."""

from sensord.analyzers.scanning import NOT_FOUND
from sensord.analyzers.schema import MISSING
from sensord.capture.wire import read_integer, read_u8
from sensord.jit import Array, jit_helper

MAX_ELEMENTS = 32  # read from one SEQUENCE


@jit_helper
def locate_content(data: Array, element: int) -> tuple[int, int]:
    """Return the bounds of the content of `element`, clipped to `data`; NOT_FOUND twice if it is malformed."""
    start, length = element + 2, read_u8(data, element + 1)
    if length > 0x80:
        start, length = start + length - 0x80, read_integer(data, start, min(length - 0x80, 4), True)
    if element < 0 or start > min(len(data), element + 6):
        return NOT_FOUND, NOT_FOUND
    return start, min(start + length, len(data))


@jit_helper
def find_field(data: Array, sequence: int, number: int) -> int:
    """Return the element inside the explicit context tag `number` of the element `sequence`, or NOT_FOUND."""
    element, end = locate_content(data, sequence)
    for _ in range(MAX_ELEMENTS):
        if not 0 <= element < end:
            break
        content, following = locate_content(data, element)
        if read_u8(data, element) == 0xA0 + number:
            return content
        element = following
    return NOT_FOUND


@jit_helper
def read_integer_field(data: Array, sequence: int, number: int) -> int:
    """Return the INTEGER or ENUMERATED field `number` of `sequence`; MISSING if it is absent or above 5 bytes."""
    start, end = locate_content(data, find_field(data, sequence, number))
    if not 0 < end - start <= 5:
        return MISSING
    return read_integer(data, start, end - start, True) - (read_u8(data, start) >> 7 << 8 * (end - start))
