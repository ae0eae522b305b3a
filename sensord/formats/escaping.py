r"""Compiled writers of record text as a Zeek TSV cell or the content of a JSON string.

The text is valid UTF-8 in which other bytes are already escaped as \xNN; see `analyzers.batches.RecordBatch`.
"""

import numpy as np

from sensord.formats.text import put_byte, put_in_base
from sensord.jit import Array, jit_helper
from sensord.jit.byte_arrays import copy_bytes, is_printable

MAX_ESCAPED_BYTES = 5  # per input byte
_BACKSLASH, _QUOTE, _COMMA, _X = b'\\",x'
_EMPTY = np.frombuffer(b"(empty)", np.uint8)
_FORMAT_LEAD = 0xE2  # the first byte of U+2000 to U+2FFF


@jit_helper(forceinline=True)
def _get_byte(source: Array, index: int) -> int:
    return np.int64(source[np.uint64(index)])  # type: ignore[return-value]


@jit_helper
def _is_format_character(source: Array, index: int, end: int) -> bool:
    """Return whether a zero-width character, a line separator or a bidirectional control starts at `index`."""
    if index + 2 >= end or _get_byte(source, index) != _FORMAT_LEAD:
        return False
    code = 0x2000 | (_get_byte(source, index + 1) & 63) << 6 | _get_byte(source, index + 2) & 63
    return 0x200B <= code <= 0x200F or 0x2028 <= code <= 0x202E or 0x2060 <= code <= 0x2069


@jit_helper
def _is_byte_escape(source: Array, index: int, end: int) -> bool:
    r"""Return whether the backslash at `index` starts the \xNN of a byte that is not printable ASCII."""
    if index + 3 >= end or _get_byte(source, index + 1) != _X:
        return False
    value = 0
    for position in range(index + 2, index + 4):
        digit = _get_byte(source, position)
        if not (48 <= digit <= 57 or 97 <= digit <= 102):
            return False
        value = value << 4 | digit - (48 if digit <= 57 else 87)
    return not 32 <= value < 127


@jit_helper
def _put_byte_escape(out: Array, offset: int, byte: int, is_json: bool) -> int:
    if is_json:
        offset = put_byte(out, offset, _BACKSLASH)
    return put_in_base(out, put_byte(out, put_byte(out, offset, _BACKSLASH), _X), byte, 16, 2)


@jit_helper
def put_escaped_text(out: Array, offset: int, source: Array, start: int, end: int, delimiter: int) -> int:
    """Write `source[start:end]`. `delimiter` is a quote for JSON, a comma for a TSV item, and otherwise a tab."""
    if is_printable(source, start, end, _BACKSLASH, delimiter):
        copy_bytes(out, offset, source, start, end - start)
        return offset + end - start
    is_json, escaped_until = delimiter == _QUOTE, start
    for index in range(start, end):
        byte = _get_byte(source, index)
        if _is_format_character(source, index, end):
            escaped_until = index + 3
        if byte < 32 or byte == 127 or index < escaped_until or byte == delimiter == _COMMA:
            offset = _put_byte_escape(out, offset, byte, is_json)
            continue
        if byte == delimiter or (byte == _BACKSLASH and (is_json or not _is_byte_escape(source, index, end))):
            offset = put_byte(out, offset, _BACKSLASH)
        offset = put_byte(out, offset, byte)
    return offset


@jit_helper
def put_tsv_text(out: Array, offset: int, source: Array, start: int, end: int, delimiter: int) -> int:
    """Like `put_escaped_text`, but also escape what readers would parse as a marker, a comment or a quotation."""
    if start == end:
        return offset
    first = _get_byte(source, start)
    is_marker = first == 35 or first == _QUOTE or (first == 45 and end - start == 1)  # "#" and "-"
    if end - start == len(_EMPTY) and first == _EMPTY[0]:
        is_marker = True
        for index in range(len(_EMPTY)):
            is_marker &= _get_byte(source, start + index) == _EMPTY[index]
    if is_marker:
        offset, start = _put_byte_escape(out, offset, first, False), start + 1
    return put_escaped_text(out, offset, source, start, end, delimiter)
