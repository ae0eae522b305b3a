"""Percent-decode a URI for logging, without its user information, JWTs and the values of secret-like names."""

from sensord.analyzers.heap import append_byte, append_literal, append_text, get_text
from sensord.analyzers.scanning import (
    compile_literals,
    contains_literal,
    equals_ignoring_case,
    find_byte,
    has_prefix,
    parse_integer,
)
from sensord.capture.wire import read_u8
from sensord.jit import Array, Record, count_trailing_zeros, jit_helper
from sensord.jit.byte_arrays import VECTOR_BYTES, match_range

_MAX_NAME_BYTES, _MAX_USERINFO_BYTES = 64, 1024
_MIN_TOKEN_BYTES = 16  # of a path segment that is redacted because of the segment before it
_SECRET_WORDS = compile_literals(
    b"pass|pwd|secret|token|auth|sess|credential|cookie|signature|saml|ticket|bearer|srf|verifier|reset"
)
_SECRET_SUFFIXES = compile_literals(b"key|sig|sid|pw|psw|jwt|otp|hmac")


@jit_helper
def _is_secret_name(text: Array, start: int) -> bool:
    """Return whether `text[start:]` is the name of a parameter that usually holds a secret."""
    end = len(text)
    start = max(start, end - _MAX_NAME_BYTES)
    if contains_literal(text, start, end, _SECRET_WORDS):
        return True
    if contains_literal(text, max(start, end - 4), end, _SECRET_SUFFIXES):  # at or near the end
        return True
    return equals_ignoring_case(text, start, end, b"code") or equals_ignoring_case(text, start, end, b"pin")


@jit_helper
def _decode_byte(data: Array, index: int, end: int) -> tuple[int, int]:
    """Return the byte at `index`, percent-decoded, and the index after it."""
    if read_u8(data, index) == ord("%") and index + 3 <= end:
        high, low = parse_integer(data, index + 1, index + 2, 16), parse_integer(data, index + 2, index + 3, 16)
        if high >= 0 and low >= 0:
            return high << 4 | low, index + 3
    return read_u8(data, index), index + 1


@jit_helper
def _skip_userinfo(data: Array, start: int, end: int) -> int:
    """Return the index after the last "@" of the authority at `start`, or `start` if it has none."""
    index, result = start, start
    limit = min(end, start + _MAX_USERINFO_BYTES)
    if find_byte(data, start, limit, ord("@")) < 0 and find_byte(data, start, limit, ord("%")) < 0:
        return start
    while index < limit and read_u8(data, index) not in (ord("/"), ord("?")):
        byte, index = _decode_byte(data, index, end)
        if byte == ord("@"):
            result = index
    return result


@jit_helper
def _skip_token(data: Array, start: int, end: int) -> tuple[int, int]:
    """Return the end of the base64url or percent-encoded token at `start`, and the number of digits in it."""
    digit_count = 0
    while start < end:
        byte = read_u8(data, start)
        digit_count += 48 <= byte <= 57
        if not (48 <= byte <= 57 or 97 <= byte | 32 <= 122 or byte in (ord("-"), ord("_"), ord("."), ord("%"))):
            break
        start += 1
    return start, digit_count


@jit_helper
def _find_secret_end(text: Array, name_start: int, delimiter: int, data: Array, start: int, end: int) -> int:
    """Return the end of the secret without a parameter name at `start`, or `start` if there is none.

    It is a JWT, an ASP.NET cookieless session, or a path segment after the secret-like segment `text[name_start:]`.
    """
    if has_prefix(data, start, b"eyJ"):
        return _skip_token(data, start, end)[0]
    if delimiter == ord("/"):
        if read_u8(data, start) == read_u8(data, start + 2) == ord("(") and read_u8(data, start + 1) in (
            65,
            70,
            83,
            88,
        ):
            slash = find_byte(data, start, end, ord("/"))
            return end if slash < 0 else slash
        # A percent-encoded "/" is within a token, so only a literal one starts a scan.
        may_be_token = end - start >= _MIN_TOKEN_BYTES and read_u8(data, start - 1) == delimiter
        is_host = name_start and read_u8(text, name_start - 2) == delimiter
        if may_be_token and not is_host and _is_secret_name(text, name_start):
            token_end, digit_count = _skip_token(data, start, end)
            if token_end - start >= _MIN_TOKEN_BYTES and digit_count and find_byte(data, start, token_end, 46) < 0:
                return token_end
    return start


@jit_helper(forceinline=True)
def _find_delimiter(data: Array, start: int, end: int) -> int:
    """Return the index of the first byte below "A", other than a digit, "-" or ".", in `data[start:end]`; or `end`."""
    while start < end and start + VECTOR_BYTES <= len(data):
        matches = (
            match_range(data, start, 0, 64) & ~match_range(data, start, 48, 57) & ~match_range(data, start, 45, 46)
        )
        if matches:
            return min(start + count_trailing_zeros(matches), end)
        start += VECTOR_BYTES
    while start < end:
        byte = read_u8(data, start)
        if byte < 65 and not 48 <= byte <= 57 and byte not in (45, 46):
            break
        start += 1
    return min(start, end)


@jit_helper
def append_redacted_uri(heap: Array, text: Record, data: Array, start: int, end: int) -> None:
    """Append the URI `data[start:end]` to the empty `text`. A redacted value extends to the next literal "&"."""
    index = run_start = start if read_u8(data, start) == ord("/") else _skip_userinfo(data, start, end)
    name_start = previous = 0
    while index < end:
        index = _find_delimiter(data, index, end)
        if index == end:
            break
        if index > run_start:
            previous = read_u8(data, index - 1)
            append_text(heap, text, data, run_start, index)
        byte, next_index = _decode_byte(data, index, end)
        is_assignment = byte == ord("=") or (byte == ord(":") and previous == ord('"'))
        is_secret = is_assignment and (
            has_prefix(data, next_index, b"eyJ") or _is_secret_name(get_text(heap, text), name_start)  # eyJ: a JWT
        )
        if is_secret:
            separator = find_byte(data, next_index, end, ord("&"))
            secret_end = end if separator < 0 else separator
        else:
            secret_end = _find_secret_end(get_text(heap, text), name_start, byte, data, next_index, end)
        append_byte(heap, text, byte)
        if is_secret or secret_end > next_index:
            append_literal(heap, text, b"REDACTED")
            next_index = secret_end
        elif byte == previous == ord("/"):
            next_index = _skip_userinfo(data, next_index, end)
        if byte in (ord("?"), ord("&"), ord(";"), ord("/"), ord("#"), ord("="), ord(",")):
            name_start = max(text.length, 0)
        index = run_start = next_index
        previous = byte
    append_text(heap, text, data, run_start, end)
