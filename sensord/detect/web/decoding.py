"""Undo the encodings of request text: percent, backslash and HTML escapes, base64 and hexadecimal."""

from string import ascii_lowercase, ascii_uppercase, digits

import numpy as np

from sensord.analyzers.scanning import has_prefix, parse_integer
from sensord.capture.wire import read_u8
from sensord.jit import Array, jit_helper

MAX_TEXT_BYTES = 1 << 14  # of one part of a request
BUFFER_BYTES = 2 * MAX_TEXT_BYTES
MAX_ESCAPE_DEPTH = 3
_MIN_RUN_LENGTH, _PROBE_BYTES = 16, 48
_NOT_A_DIGIT = 64

BASE64_DIGITS = np.full(256, _NOT_A_DIGIT, np.uint8)
BASE64_DIGITS[[*(ascii_uppercase + ascii_lowercase + digits + "+/-_").encode()]] = [*range(64), 62, 63]
_HEX_DIGITS = np.full(256, _NOT_A_DIGIT, np.uint8)
_HEX_DIGITS[[*b"0123456789abcdefABCDEF"]] = [*range(16), *range(10, 16)]


@jit_helper
def _read_hex(data: Array, start: int, digit_count: int) -> int:
    """Return the value of exactly `digit_count` hexadecimal digits, at most 255, or -1."""
    value = 0
    for index in range(start, start + digit_count):
        digit = _HEX_DIGITS[read_u8(data, index)]
        if digit == _NOT_A_DIGIT:
            return -1
        value = value << 4 | digit
    return min(value, 255)


@jit_helper
def _read_entity(data: Array, index: int) -> tuple[int, int]:
    """Return the byte and the length of the HTML entity at `index`; the byte is -1 if there is none."""
    if read_u8(data, index + 1) == ord("#"):
        is_hex = read_u8(data, index + 2) | 32 == ord("x")
        start = end = index + 2 + is_hex
        while end < start + 8 and _HEX_DIGITS[read_u8(data, end)] < (16 if is_hex else 10):
            end += 1
        value = parse_integer(data, start, end, 16 if is_hex else 10)
        return min(value, 255), end - index + (read_u8(data, end) == ord(";"))
    if has_prefix(data, index, b"&lt;") or has_prefix(data, index, b"&gt;"):
        return ord("<") if read_u8(data, index + 1) == ord("l") else ord(">"), 4
    if has_prefix(data, index, b"&quot;") or has_prefix(data, index, b"&apos;"):
        return ord('"') if read_u8(data, index + 1) == ord("q") else ord("'"), 6
    return ord("&") if has_prefix(data, index, b"&amp;") else -1, 5


@jit_helper
def _read_escape(data: Array, index: int) -> tuple[int, int]:
    """Return the byte and the length of the escape that starts with %, & or a backslash; the byte is -1 if none."""
    first, second = read_u8(data, index), read_u8(data, index + 1)
    if first == ord("&"):
        return _read_entity(data, index)
    if second == ord("u"):
        return _read_hex(data, index + 2, 4), 6
    if first == ord("%"):
        return _read_hex(data, index + 1, 2), 3
    if second == ord("x"):
        return _read_hex(data, index + 2, 2), 4
    return second if second in (ord('"'), ord("/")) else -1, 2


@jit_helper
def unescape_text(data: Array, buffer: Array) -> int:
    """Write `data` without escapes to `buffer` (uint8 [BUFFER_BYTES]). Return its length."""
    source = data[:MAX_TEXT_BYTES]
    for _ in range(MAX_ESCAPE_DEPTH):
        index = length = 0
        while index < len(source):
            byte, size = read_u8(source, index), 1
            if byte in (ord("%"), ord("&"), ord("\\")):
                value, escape_size = _read_escape(source, index)
                if value >= 0:
                    byte, size = value, escape_size
            buffer[length] = byte
            index, length = index + size, length + 1
        if length == len(source):
            break
        source = buffer[:length]
    return length


@jit_helper
def _append_decoded_run(buffer: Array, start: int, end: int, length: int, digit_values: Array, digit_bits: int) -> int:
    """Decode `buffer[start:end]` to `buffer[length:]` if it is mostly text. Return the new length."""
    output, bits, bit_count, text_count = length + 1, 0, 0, 0
    for index in range(start, end):
        digit = digit_values[buffer[index]]
        if digit == _NOT_A_DIGIT or output >= len(buffer):
            break
        bits, bit_count = (bits << digit_bits | digit) & 0xFFFF, bit_count + digit_bits
        if bit_count >= 8:
            bit_count -= 8
            byte = bits >> bit_count & 255
            buffer[output] = byte
            output += 1
            text_count += 9 <= byte < 127 or byte <= 1  # serialization formats have many zeros and ones
            if output - length > _PROBE_BYTES and 5 * text_count < 3 * (output - length):
                return length
    decoded_count = output - length - 1
    if decoded_count < _MIN_RUN_LENGTH // 2 or (decoded_count < _PROBE_BYTES and text_count < decoded_count):
        return length
    buffer[length] = ord("=")  # the decoded text is read as a parameter's value
    return output


@jit_helper
def decode_text(data: Array, buffer: Array) -> int:
    """Write `data` without escapes to `buffer`, then each base64 or hexadecimal run's text. Return the total length."""
    length, start = unescape_text(data, buffer), 0
    while start < length:
        end = start
        while end < length and BASE64_DIGITS[buffer[end]] != _NOT_A_DIGIT:
            end += 1
        if end - start >= _MIN_RUN_LENGTH:
            hex_start = start + 2 * has_prefix(buffer, start, b"0x")
            new_length = _append_decoded_run(buffer, hex_start, end, length, _HEX_DIGITS, 4)
            if new_length == length:
                new_length = _append_decoded_run(buffer, start, end, length, BASE64_DIGITS, 6)
            length = new_length
        start = end + 1
    return length
