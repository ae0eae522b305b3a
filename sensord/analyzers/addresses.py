"""Store addresses from packet bytes in the columns of a row."""

from sensord.analyzers.heap import HEX_DIGITS, extend_text
from sensord.capture.records import IPV4_MAPPED
from sensord.capture.wire import read_be32, read_u8
from sensord.jit import Array, Record, jit_helper

MAC_BYTES = 6


@jit_helper
def set_ipv4_address(address: Record, data: Array, start: int) -> None:
    """Set the ADDRESS `address` to the 4 bytes at `start`."""
    address.high, address.low = 0, IPV4_MAPPED | read_be32(data, start)


@jit_helper
def set_mac_text(heap: Array, text: Record, data: Array, start: int) -> None:
    """Set the missing `text` to the 6 bytes at `start`, in colon-separated lower-case hexadecimal."""
    offset = extend_text(heap, text, 3 * MAC_BYTES - 1)
    for index in range(MAC_BYTES if offset else 0):
        byte, position = read_u8(data, start + index), offset + 3 * index
        heap[position], heap[position + 1] = HEX_DIGITS[byte >> 4], HEX_DIGITS[byte & 15]
        if index:
            heap[position - 1] = ord(":")
