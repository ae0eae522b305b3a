"""Extract client features from the start of an HTTP request or a TLS ClientHello."""

import numpy as np

from sensord.capture.addresses import mix_hash
from sensord.capture.wire import read_be16, read_be32, read_be64, read_u8
from sensord.jit import Array, Record, jit_helper
from sensord.payload.keywords import SEARCHED_BYTES, read_normalized_byte

# Of a connection's first request. Each is 0 while unknown, else 1 + its value.
HEADER_FEATURES = np.dtype(
    [(name, "u1") for name in ("line_count", "has_spoofed_user_agent", "has_referer", "is_host_address")]
)

_MAX_HEADER_BYTES = 2048
_SYMBOL = np.isin(np.arange(256), list(b"'\"<>()[]{};|`\\$*# \0\r\n"))
_LOWERCASE_MASK = 0x2020202020202020  # a mask that converts letters to lower case, and does not change "-", ":" or " "
_AGENT, _LANGUAGE, _REFERER, _AUTHORIZATION = (
    int.from_bytes(start) for start in (b"user-age", b"accept-l", b"referer:", b"authoriz")
)
_HOST, _MOZILLA, _BASIC, _PASS, _AUTH = map(int.from_bytes, (b"host", b"mozi", b"basi", b"pass", b"auth"))
_PWD = int.from_bytes(b"pwd=")
_CLIENT_HELLO, _SERVER_NAME = 1, 0


@jit_helper(forceinline=True)
def _read_lowercase_word(data: Array, offset: int) -> int:
    return read_be32(data, offset) | _LOWERCASE_MASK >> 32


@jit_helper
def parse_request_line(request: Array) -> tuple[int, int]:
    """Return the length of the request line and its symbol count, or (0, 0) if it has no method."""
    method_length = 0
    while 65 <= read_u8(request, method_length) <= 90:
        method_length += 1
    if method_length < 3 or read_u8(request, method_length) != 32:
        return 0, 0
    offset, symbol_count = method_length + 1, 0
    while (
        offset < min(len(request), SEARCHED_BYTES)
        and request[offset] != 13
        and read_be32(request, offset) != 0x20485454
    ):  # " HTT"
        character, offset = read_normalized_byte(request, offset)
        symbol_count += _SYMBOL[character]
    return offset, symbol_count


@jit_helper
def has_header_terminator(request: Array) -> bool:
    for offset in range(len(request) - 4, -1, -1):
        if request[offset] == 13 and read_be32(request, offset) == 0x0D0A0D0A:
            return True
    return False


@jit_helper
def parse_headers(request: Array, start: int, header_features: Record) -> int:
    """Fill `header_features` from the header lines after `start`. Return the hash of a password, or 0."""
    line_count = password_hash = 0
    has_browser_agent = has_language = has_referer = False
    for offset in range(start + 1, min(len(request), _MAX_HEADER_BYTES)):
        if request[np.uint64(offset - 1)] != 10:
            continue
        if request[offset] in (10, 13):  # a header is known to be absent only at the end of the headers
            header_features.line_count, header_features.has_spoofed_user_agent, header_features.has_referer = (
                min(line_count, 99) + 1,
                1 + (has_browser_agent > has_language),
                1 + has_referer,
            )
            break
        name, line_count = read_be64(request, offset) | _LOWERCASE_MASK, line_count + 1
        has_browser_agent |= name == _AGENT and _read_lowercase_word(request, offset + 12) == _MOZILLA
        has_language |= name == _LANGUAGE
        has_referer |= name == _REFERER
        if name >> 32 == _HOST and read_u8(request, offset + 4) == 58:
            header_features.is_host_address = 1 + _is_address(request, offset + 6)
        elif name == _AUTHORIZATION and _read_lowercase_word(request, offset + 15) == _BASIC:
            password_hash = _hash_line(request, offset + 21)
    return password_hash


@jit_helper(forceinline=True)
def _is_address(text: Array, offset: int) -> bool:
    while 48 <= read_u8(text, offset) <= 58 or read_u8(text, offset) == 46:
        offset += 1
    return read_u8(text, offset) in (10, 13, 91)


@jit_helper
def _hash_line(text: Array, offset: int) -> int:
    """Return a non-zero hash of the line from `offset`, up to 64 bytes."""
    line_hash = 0
    for position in range(offset, min(len(text), offset + 64)):
        if text[position] == 13:
            break
        line_hash = line_hash * 31 + text[position]
    return mix_hash(line_hash) | 1


@jit_helper
def hash_form_password(request: Array, line_end: int) -> int:
    """Return the hash of a form with a password in the request line or at the end of the body, or 0."""
    for start, end in (0, line_end), (max(line_end, len(request) - 96), len(request)):
        for offset in range(start, end):
            if request[offset] | 32 == 112 and _read_lowercase_word(request, offset) in (_PASS, _PWD):
                name_end = offset + 3
                while 97 <= read_u8(request, name_end) | 32 <= 122:
                    name_end += 1
                if read_u8(request, name_end) in (34, 61):  # a quote or "="
                    return _hash_line(request, max(offset - 24, 0)) + _hash_line(request, offset) | 1
    return 0


@jit_helper(forceinline=True)
def hash_command_password(request: Array) -> int:
    """Return the hash of the password in an FTP, POP3, SMTP or Redis command, or 0."""
    return (
        _hash_line(request, 5)
        if read_u8(request, 4) == 32 and _read_lowercase_word(request, 0) in (_PASS, _AUTH)
        else 0
    )


@jit_helper
def parse_client_hello(hello: Array, header_features: Record) -> None:
    """Set `header_features.is_host_address` according to whether `hello` has a server name extension."""
    if read_u8(hello, 0) != 22 or read_u8(hello, 5) != _CLIENT_HELLO:
        return
    offset = 44 + read_u8(hello, 43)  # after the session id
    offset += 2 + read_be16(hello, offset)  # after the cipher suites
    offset += 1 + read_u8(hello, offset) + 2  # after the compression methods and the extensions' length
    end = 5 + read_be16(hello, 3)
    while offset + 4 <= min(end, len(hello)):
        if read_be16(hello, offset) == _SERVER_NAME:
            header_features.is_host_address = 1
            return
        offset += 4 + read_be16(hello, offset + 2)
    if end <= len(hello):
        header_features.is_host_address = 2
