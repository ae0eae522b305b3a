"""Hashed tokens of a connection's content, which the memory compares for equality. 0 is a missing token.

Lessons store tokens by name. If the definition of one changes, its name must change too.
"""

from typing import Any

import numpy as np

from sensord.capture.addresses import mix_hash
from sensord.jit import Array, Record, jit_helper

# fmt: off
TOKEN_NAMES = (
    "request_form", "path_shape", "directory", "file_name", "query_shape",
    "user_agent", "header_order", "request_body", "response",
    "client_hello", "server_hello", "certificate_shape", "issuer",
    "client_keyword", "client_fields", "client_shape", "client_length", "server_keyword", "server_shape",
)
(
    REQUEST_FORM, PATH_SHAPE, DIRECTORY, FILE_NAME, QUERY_SHAPE,
    USER_AGENT, HEADER_ORDER, REQUEST_BODY, RESPONSE,
    CLIENT_HELLO, SERVER_HELLO, CERTIFICATE_SHAPE, ISSUER,
    CLIENT_KEYWORD, CLIENT_FIELDS, CLIENT_SHAPE, CLIENT_LENGTH, SERVER_KEYWORD, SERVER_SHAPE,
) = range(len(TOKEN_NAMES))
# fmt: on
TOKEN_COUNT = len(TOKEN_NAMES)
MAX_HASHED_BYTES = 256  # of each text
_MULTIPLIER = 1_000_003
_SLASH, _EQUALS, _AMPERSAND, _COMMA = b"/=&,"


@jit_helper(forceinline=True)
def set_token(event: Record, index: int, value: int) -> None:
    event.tokens[index] = mix_hash(value) >> 8 & 0xFFFFFFFF | 1


@jit_helper(forceinline=True)
def copy_tokens(target: Record, source: Record) -> None:
    """Overwrite the tokens of `target` with those that `source` has."""
    for index in range(TOKEN_COUNT):
        if source.tokens[index]:
            target.tokens[index] = source.tokens[index]


@jit_helper
def hash_text(text: Array, span: tuple[int, int], seed: int) -> int:
    """Return a hash of `seed` and the bytes of `text` (uint8) in `span`."""
    result: Any = seed  # int64, which wraps around
    for index in range(span[0], min(span[1], span[0] + MAX_HASHED_BYTES)):
        result = result * _MULTIPLIER + np.int64(text[np.uint64(index)])
    return result


@jit_helper
def get_magnitude(value: int) -> int:
    """Return the number of digits of `value` in base 4."""
    digit_count = 0
    while value > 0:
        value, digit_count = value >> 2, digit_count + 1
    return digit_count


@jit_helper
def hash_shape(text: Array, span: tuple[int, int]) -> int:
    """Hash the delimiters of the path or query in `span`, and each part's magnitude and character classes."""
    result, classes, length = 1, 0, 0
    end = min(span[1], span[0] + MAX_HASHED_BYTES)
    for index in range(span[0], end + 1):
        byte = np.int64(text[np.uint64(index)]) if index < end else _SLASH
        if byte in (_SLASH, _EQUALS, _AMPERSAND):
            result = result * _MULTIPLIER + (byte << 16 | get_magnitude(length) << 8 | classes)
            classes = length = 0
        else:
            classes |= 1 if 65 <= byte <= 90 else 2 if 48 <= byte <= 57 else 0
            length += 1
    return result


@jit_helper
def hash_attribute_types(text: Array, span: tuple[int, int], seed: int) -> int:
    """Hash `seed` and the attribute types, but not the values, of the distinguished name in `span`."""
    result: Any = seed  # int64, which wraps around
    is_type = True
    for index in range(span[0], min(span[1], span[0] + MAX_HASHED_BYTES)):
        byte = np.int64(text[np.uint64(index)])
        is_type = byte == _COMMA or (is_type and byte != _EQUALS)
        if is_type:
            result = result * _MULTIPLIER + byte
    return result
