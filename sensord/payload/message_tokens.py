"""Hashed tokens of one message of an unknown protocol, for recognising the protocol on another port and server.

They need no profile, so a single message suffices. They omit what varies between infections: lengths, and the values
after a keyword. A token is 0 if the message has no such part.
"""

from sensord.capture.wire import read_integer, read_u8
from sensord.jit import Array, jit_helper

MAGIC_BYTES, HEADER_BYTES = 4, 16
MAX_KEYWORD_BYTES, MAX_NAMES, MAX_DELIMITERS = 16, 3, 3
_MULTIPLIER = 1_000_003
_QUOTE, _COLON, _EQUALS = b'":='


@jit_helper
def compute_message_tokens(data: Array, length: int) -> tuple[int, int, int]:
    """Return the hashes of the magic number or leading keyword, of the field names, and of the header's shape.

    `data` (uint8) is the captured start of a message of `length` bytes, of which 128 bytes suffice.
    """
    end, text_count = min(len(data), length), 0
    for index in range(min(end, HEADER_BYTES)):
        text_count += 32 <= data[index] < 127 or 9 <= data[index] <= 13
    if text_count == min(end, HEADER_BYTES):
        return _hash_leading_word(data, end), _hash_names(data, end), _hash_delimiters(data, end)
    offset, size, shape = _find_length_field(data[:end], length)
    magic = 0
    for index in range(min(end, MAGIC_BYTES)):
        if not offset <= index < offset + size:
            magic = magic * _MULTIPLIER + read_u8(data, index)
    if not size:
        for index in range(min(end, HEADER_BYTES // 2)):
            shape = shape << 1 | (data[index] == 0)
    return magic, 0, shape


@jit_helper
def _is_letter(byte: int) -> bool:
    return 97 <= byte | 32 <= 122 or byte == 95


@jit_helper
def _hash_leading_word(data: Array, end: int) -> int:
    """Hash the leading letters, of which there must be two. One sigil may precede them."""
    result, start = 0, 0 if _is_letter(read_u8(data, 0)) or 48 <= read_u8(data, 0) <= 57 else 1
    index = start
    while index < min(end, MAX_KEYWORD_BYTES) and _is_letter(read_u8(data, index)):
        result = result * _MULTIPLIER + read_u8(data, index)
        index += 1
    return result if index - start >= 2 else 0


@jit_helper
def _hash_names(data: Array, end: int) -> int:
    """Hash the first MAX_NAMES words that precede `=` or `":`, such as the keys of JSON."""
    result = word_hash = name_count = 0
    for index in range(end):
        byte = read_u8(data, index)
        if _is_letter(byte):
            word_hash = word_hash * _MULTIPLIER + byte
            continue
        is_name = byte == _EQUALS or (byte == _QUOTE and read_u8(data[:end], index + 1) == _COLON)
        if word_hash and is_name and name_count < MAX_NAMES:
            result = result * _MULTIPLIER + word_hash
            name_count += 1
        word_hash = 0
    return result


@jit_helper
def _hash_delimiters(data: Array, end: int) -> int:
    """Hash the first MAX_DELIMITERS bytes that are not part of a word, a number, a host name or a path."""
    result = delimiter_count = 0
    for index in range(end):
        byte = read_u8(data, index)
        if not (_is_letter(byte) or 45 <= byte <= 57 or byte == 92) and delimiter_count < MAX_DELIMITERS:
            result = result * _MULTIPLIER + byte
            delimiter_count += 1
    return result


@jit_helper
def _find_length_field(data: Array, length: int) -> tuple[int, int, int]:
    """Return the offset, the size and a description of an integer that gives `length`, or zeros. Prefer a wide one."""
    for size in 4, 2:
        for offset in range(0, min(len(data), HEADER_BYTES) - size + 1, 2):
            for is_big_endian in True, False:
                value = read_integer(data, offset, size, is_big_endian)
                if value > 0 and 0 <= length - value <= offset + size + 8:
                    return offset, size, size << 24 | offset << 16 | (length - value) << 8 | is_big_endian
    return 0, 0, 0
