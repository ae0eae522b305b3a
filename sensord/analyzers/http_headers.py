"""The header lines of HTTP/1 messages."""

import numpy as np

from sensord.analyzers.files import DEFLATED, OPAQUE
from sensord.analyzers.heap import append_byte, append_text, set_text
from sensord.analyzers.http_record import COMMON_HEADERS, HEADER_SAMPLE_BYTES
from sensord.analyzers.redaction import append_redacted_uri
from sensord.analyzers.rows import OVERFLOW
from sensord.analyzers.scanning import (
    compile_literals,
    contains_literal,
    find_byte,
    find_ignoring_case,
    parse_integer,
    read_word,
    strip_whitespace,
    update_hash,
)
from sensord.capture.wire import read_u8
from sensord.jit import Array, Record, jit_helper

MAX_HEADERS = 256  # per message; later ones are read only for the body's framing
_MAX_NAME_BYTES = 32  # of a common header
# fmt: off
(_CONTENT_LENGTH, _TRANSFER_ENCODING, _HOST, _USER_AGENT, _REFERER, _ORIGIN, _COOKIE, _CONTENT_TYPE, _CONTENT_ENCODING,
 _CONTENT_DISPOSITION, _SERVER) = range(11)
# fmt: on
_X_FORWARDED_FOR = COMMON_HEADERS.index("x-forwarded-for")
AUTHENTICATION_HEADERS = tuple(map(COMMON_HEADERS.index, ("authorization", "proxy-authorization", "www-authenticate")))
_OPAQUE_ENCODINGS, _DEFLATED_ENCODINGS = compile_literals(b"br|zstd|compress|,"), compile_literals(b"gzip|deflate")


def _build_name_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the index in COMMON_HEADERS by a name's length and low 5 bits of its last byte, and the names' words.

    The latter is int64 [header, 2, word]: the name, and the bits that must equal it, which exclude the letter case.
    """
    indices = np.full((_MAX_NAME_BYTES, 32, 2), -1, np.int8)
    patterns = np.zeros((len(COMMON_HEADERS), 2, _MAX_NAME_BYTES), np.uint8)
    for index, name in enumerate(map(str.encode, COMMON_HEADERS)):
        candidates = indices[len(name), name[-1] & 31]
        candidates[np.flatnonzero(candidates < 0)[0]] = index
        patterns[index, :, : len(name)] = [*name], [0xFF if byte == ord("-") else 0xDF for byte in name]
    return indices, patterns.view(np.int64)


_HEADER_INDICES, _HEADER_PATTERNS = _build_name_tables()


@jit_helper
def _identify_header(line: Array, length: int) -> int:
    """Return the index in COMMON_HEADERS of `line[:length]`, or -1."""
    for candidate in range(_HEADER_INDICES.shape[2] if length < _MAX_NAME_BYTES else 0):
        header, difference = np.int64(_HEADER_INDICES[length, read_u8(line, length - 1) & 31, candidate]), 0
        if header < 0:
            break
        for word in range(length + 7 >> 3):
            name, mask = _HEADER_PATTERNS[header, 0, word], _HEADER_PATTERNS[header, 1, word]
            difference |= (read_word(line, 8 * word) ^ name) & mask
        if not difference:
            return header  # type: ignore[return-value]
    return -1


@jit_helper
def parse_header(heap: Array, line: Array, length: int, is_request: bool, message: Record, row: Record) -> int:
    """Add the header `line[:length]` to `message` and `row`. Return its index in COMMON_HEADERS, or -1.

    The bytes after `length` let searches read whole vectors.
    """
    colon = find_byte(line, 0, length, ord(":"))
    if colon <= 0 or read_u8(line, 0) in (32, 9):
        return -1
    header = _identify_header(line, strip_whitespace(line, 0, colon)[1])
    start, end = strip_whitespace(line, colon + 1, length)
    if header == _CONTENT_LENGTH:
        message.content_length = parse_integer(line, start, end, 10)
    elif header == _TRANSFER_ENCODING:
        message.is_chunked = find_ignoring_case(line, start, end, b"chunked") >= 0
    elif header == _CONTENT_ENCODING:
        if contains_literal(line, start, end, _OPAQUE_ENCODINGS):
            message.encoding = OPAQUE
        elif contains_literal(line, start, end, _DEFLATED_ENCODINGS):
            message.encoding = DEFLATED
    if (row.header_count if is_request else row.response_header_count) >= MAX_HEADERS:
        return -1
    bit = 1 << header if header >= 0 else 0
    if is_request:
        row.header_count += 1
        row.request_headers |= bit
        order_hash = row.header_order_hash
        for index in range(colon + 1):
            order_hash = update_hash(order_hash, line[index])
        row.header_order_hash = order_hash
        is_sampled = header in (-1, _COOKIE, _X_FORWARDED_FOR) or find_byte(line, start, end, ord("{")) >= 0
        if is_sampled and message.row_index != OVERFLOW:  # whose text is never freed
            _sample_header(heap, line[:length], row)
        if header == _COOKIE:
            row.cookie_length += end - start
        elif header == _USER_AGENT:
            set_text(heap, row.user_agent, line, start, end)
        elif header in (_HOST, _REFERER, _ORIGIN):
            text = row.host if header == _HOST else row.referrer if header == _REFERER else row.origin
            if text.length < 0:
                append_redacted_uri(heap, text, line, start, end)
    else:
        row.response_header_count += 1
        row.response_headers |= bit
        if header == _SERVER:
            set_text(heap, row.server, line, start, end)
    if header == _CONTENT_TYPE:
        set_text(heap, row.request_content_type if is_request else row.content_type, line, start, end)
    elif header == _CONTENT_DISPOSITION:
        name = find_ignoring_case(line, start, end, b"filename=")
        if name < 0:
            return header
        is_quoted = read_u8(line, name + 9) == ord('"')
        start = name + 9 + is_quoted
        name_end = find_byte(line, start, end, ord('"') if is_quoted else ord(";"))
        text = row.orig_filenames if is_request else row.resp_filenames
        set_text(heap, text, line, start, end if name_end < 0 else name_end)
    return header


@jit_helper
def _sample_header(heap: Array, line: Array, row: Record) -> None:
    """Append `line` to `row.header_sample`, cut to half of the bytes that remain, so that later headers fit too."""
    length = min(len(line), (HEADER_SAMPLE_BYTES - max(row.header_sample.length, 0)) // 2)
    if length:
        append_text(heap, row.header_sample, line, 0, length)
        append_byte(heap, row.header_sample, 10)
