"""Read names and resource records from a DNS `message` (uint8), and format them as Zeek does."""

import numpy as np

from sensord.analyzers.dns_record import (
    AAAA,
    CNAME,
    DNAME,
    DNSKEY,
    DS,
    MX,
    NS,
    NSEC,
    PTR,
    RRSIG,
    SOA,
    SPF,
    SRV,
    TXT,
    TYPE_NAMES,
    A,
)
from sensord.analyzers.heap import (
    ITEM_SEPARATOR,
    append_byte,
    append_integer,
    append_ipv4,
    append_ipv6,
    append_item_text,
    append_literal,
    extend_text,
)
from sensord.analyzers.scanning import FNV_OFFSET, to_lower, update_hash
from sensord.capture.wire import read_be16, read_u8
from sensord.jit import Array, Record, jit_helper

MAX_NAME_BYTES, MAX_POINTERS = 255, 32
MAX_ANSWER_BYTES = 1 << 14  # logged per row
_NAME_BYTES = np.frombuffer(bytes(range(256)).lower().replace(bytes([ITEM_SEPARATOR]), b"?"), np.uint8)  # by byte
# Row t is the name of type t, padded with NUL.
_TYPE_NAME_BYTES = np.array([TYPE_NAMES.get(number, "") for number in range(258)], "S12").view(np.uint8).reshape(-1, 12)


@jit_helper
def skip_name(message: Array, offset: int) -> int:
    """Return the offset after the name at `offset`, without following its pointer; -1 if it is malformed."""
    limit = min(len(message), offset + MAX_NAME_BYTES)
    while 0 <= offset < limit:
        length = read_u8(message, offset)
        if length == 0 or length >= 0xC0:
            return offset + 1 + (length > 0)
        if length > 63:
            break
        offset += 1 + length
    return -1


@jit_helper
def read_record(message: Array, offset: int) -> tuple[int, int, int]:
    """Return the type, data offset and end offset of the resource record at `offset`; the end is -1 if malformed."""
    fields = skip_name(message, offset)
    end = fields + 10 + read_be16(message, fields + 8)
    return read_be16(message, fields), fields + 10, end if fields >= 0 and end <= len(message) else -1


@jit_helper
def find_label(message: Array, offset: int, pointer_count: int) -> tuple[int, int, int]:
    """Follow pointers from `offset`. Return the label's offset, its length (0 at the end) and the pointer count."""
    while read_u8(message, offset) >= 0xC0 and pointer_count < MAX_POINTERS:
        offset, pointer_count = read_be16(message, offset) & 0x3FFF, pointer_count + 1
    length = read_u8(message, offset)
    return offset + 1, length if length < 64 and offset + length < len(message) else 0, pointer_count


@jit_helper
def append_name(heap: Array, text: Record, message: Array, offset: int) -> None:
    """Append the name at `offset` in lower case, up to MAX_NAME_BYTES and MAX_POINTERS."""
    name_length, start = 0, offset
    offset, length, pointer_count = find_label(message, offset, 0)
    while length and name_length + length <= MAX_NAME_BYTES:
        name_length += length + 1
        offset, length, pointer_count = find_label(message, offset + length, pointer_count)
    output = extend_text(heap, text, name_length - 1)
    end = output + name_length - 1 if output else 0
    offset, length, pointer_count = start, 0, 0
    while output < end:
        offset, length, pointer_count = find_label(message, offset + length, pointer_count)
        for index in range(length):
            heap[np.uint64(output + index)] = _NAME_BYTES[message[np.uint64(offset + index)]]
        output += length + 1
        if output < end:
            heap[np.uint64(output - 1)] = ord(".")


@jit_helper
def hash_name(message: Array, offset: int) -> int:
    value, name_length = FNV_OFFSET, 0
    offset, length, pointer_count = find_label(message, offset, 0)
    while length and name_length + length <= MAX_NAME_BYTES:
        for index in range(offset - 1, offset + length):
            value = update_hash(value, to_lower(read_u8(message, index)))
        name_length += length + 1
        offset, length, pointer_count = find_label(message, offset + length, pointer_count)
    return value


@jit_helper
def append_type_name(heap: Array, text: Record, record_type: int) -> None:
    if record_type >= len(_TYPE_NAME_BYTES) or not _TYPE_NAME_BYTES[record_type, 0]:
        append_literal(heap, text, b"TYPE")
        append_integer(heap, text, record_type)
        return
    for byte in _TYPE_NAME_BYTES[record_type]:
        if byte:
            append_byte(heap, text, np.int64(byte))


@jit_helper
def append_record_data(heap: Array, text: Record, message: Array, offset: int) -> None:
    """Append Zeek's summary of the valid resource record at `offset`."""
    record_type, start, end = read_record(message, offset)
    if record_type == A and end - start == 4:
        append_ipv4(heap, text, message, start)
    elif record_type == AAAA and end - start == 16:
        append_ipv6(heap, text, message, start)
    elif record_type in (NS, CNAME, SOA, PTR, DNAME, MX, SRV):
        name_start, old_length = start + (2 if record_type == MX else 6 if record_type == SRV else 0), text.length
        append_name(heap, text, message, name_start)
        if text.length == old_length:
            append_literal(heap, text, b"<Root>")
    elif record_type in (TXT, SPF) and start < end:
        while start < end and text.length <= MAX_ANSWER_BYTES:
            string_end = min(start + 1 + read_u8(message, start), end)
            append_literal(heap, text, b"TXT " if record_type == TXT else b"SPF ")
            append_integer(heap, text, string_end - start - 1)
            append_byte(heap, text, ord(" "))
            append_item_text(heap, text, message, start + 1, string_end)
            start = string_end
            if start < end:
                append_byte(heap, text, ord(" "))
    else:
        append_type_name(heap, text, record_type)
        if record_type in (RRSIG, DNSKEY, DS):  # the covered type, or the algorithm
            append_byte(heap, text, ord(" "))
            number = (
                read_be16(message, start)
                if record_type == RRSIG
                else read_u8(message, start + 2 + (record_type == DNSKEY))
            )
            append_integer(heap, text, number)
        if record_type == DS:
            append_byte(heap, text, ord(" "))
            append_integer(heap, text, read_u8(message, start + 3))
        if record_type == NSEC:
            append_byte(heap, text, ord(" "))
            append_name(heap, text, message, offset)
        if record_type in (RRSIG, NSEC):  # the signer, or the next name
            append_byte(heap, text, ord(" "))
            name_start = start + 18 * (record_type == RRSIG)
            if read_u8(message, name_start):
                append_name(heap, text, message, name_start)
            else:
                append_literal(heap, text, b"<Root>")
