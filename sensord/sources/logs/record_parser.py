"""Parse lines of TSV or JSON into batches of any declared record type."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from sensord.analyzers.batches import ESCAPED, RAW, RecordBatch, copy_escaped
from sensord.analyzers.heap import ITEM_SEPARATOR, TEXT, create_heap, free_text, get_text
from sensord.analyzers.redaction import append_redacted_uri
from sensord.analyzers.scanning import parse_integer, to_lower
from sensord.analyzers.schema import MISSING, Column, RecordType
from sensord.capture.address_parsing import parse_address
from sensord.capture.records import ADDRESS, SECOND
from sensord.capture.wire import read_integer, read_u8
from sensord.jit import Array, Record, jit_helper, kernel
from sensord.jit.byte_arrays import copy_bytes, is_printable
from sensord.sources.logs import cells, values
from sensord.sources.logs.cells import END, LAST, NEXT, START
from sensord.sources.logs.zeek_header import Header

MAX_TEXT_BYTES = 1 << 14  # of a string or an item, as for an HTTP line in packets; the rest is truncated
# How a cell is converted. A DECODED_URI has been percent-decoded by its writer. BYTES are not escaped.
# FIRST_ITEM and ADDR take the first item if the cell is a set.
COUNT, TIME, INTERVAL, BOOL, ADDR, STRING, LOWER_CASE, URI, DECODED_URI, BYTES, FIRST_ITEM = range(11)
_KINDS = {"time": TIME, "interval": INTERVAL, "bool": BOOL, "addr": ADDR, "bytes": BYTES}
_KINDS |= dict.fromkeys(("count", "int", "port"), COUNT)
_STEP = np.dtype([(name, "i8") for name in ("source", "word", "kind", "is_list", "is_required", "maximum")])
_MAX_EXPANSION = 16  # bytes of text for each byte of a line: escapes, REDACTED, and a cell that has two columns
_POWERS_OF_TEN = 10 ** np.arange(18)
_BACKSLASH, _PERCENT = b"\\%"
_JSON_ESCAPES = np.arange(256, dtype=np.uint8)
_JSON_ESCAPES[[*b"bfnrt"]] = [*b"\b\f\n\r\t"]


class Field(NamedTuple):
    """`column` is read from the TSV column or dotted JSON key in `keys` that a line has."""

    column: str
    keys: tuple[str, ...]
    kind: int | None = None  # by default, that of the column's Zeek type
    is_required: bool = False  # a line without a valid value is unreadable


class _Workspace(NamedTuple):
    spans: np.ndarray
    unescaped: np.ndarray  # uint8
    heap: np.ndarray
    redacted: np.ndarray  # TEXT [1], in `heap`
    address: np.ndarray  # ADDRESS [1]
    address_groups: np.ndarray  # int64 [8]


class RecordParser:
    """Fills the columns of `record_type` that `fields` name. All others are missing."""

    def __init__(self, record_type: RecordType, fields: list[Field]) -> None:
        self.record_type = record_type
        sources = {keys: index for index, keys in enumerate(dict.fromkeys(field.keys for field in fields), 1)}
        self._sources_by_key: Mapping[str, int] = {key: index for keys, index in sources.items() for key in keys}
        self._keys, self._source_count = cells.build_key_table(self._sources_by_key), len(sources) + 1
        self._steps = np.array([self._build_step(field, sources[field.keys]) for field in fields], _STEP)

    def _build_step(self, field: Field, source: int) -> tuple[int, ...]:
        column = self.record_type.get_column(field.column)
        maximum = 0xFFFF if column.zeek_type == "port" else values.MAX_VALUE
        word = get_word_index(self.record_type.dtype, column.field)
        return source, word, field.kind or _get_kind(column), bool(column.item_type), field.is_required, maximum

    def parse_lines(self, block: bytes, lines: np.ndarray, header: Header) -> Iterator[RecordBatch]:
        """Yield a row for each valid line of `lines`, which is from `cells.split_lines(block)`."""
        data, dtype = np.frombuffer(block, np.uint8), self.record_type.dtype
        tsv_columns = np.array([self._sources_by_key.get(name, cells.IGNORED) for name in header.fields], np.int64)
        markers = header.separator[0], header.set_separator[0], *map(_hash_marker, (header.unset, header.empty))
        workspace = _Workspace(
            cells.create_spans(),
            np.empty(3 * MAX_TEXT_BYTES + 8, np.uint8),
            create_heap(1 << 20),
            np.full(1, MISSING).view(TEXT),
            np.empty(1, ADDRESS),
            np.empty(8, np.int64),
        )
        while len(lines):
            lengths = lines[:, 1] - lines[:, 0]
            words = np.empty((len(lines), dtype.itemsize // 8), np.int64)
            text = np.empty(lengths.sum() + _MAX_EXPANSION * lengths.max(), np.uint8)
            line_count, row_count, text_bytes = _parse_lines(
                data, lines, markers, tsv_columns, self._keys, self._source_count, self._steps, workspace, words, text
            )
            yield RecordBatch(self.record_type, words[:row_count].reshape(-1).view(dtype), text[:text_bytes])
            lines = lines[line_count:]


def get_word_index(dtype: np.dtype, field: str) -> int:
    return dtype.fields[field][1] // 8  # type: ignore[index]


def _get_kind(column: Column) -> int:
    return STRING if column.item_type == "addr" else _KINDS.get(column.item_type or column.zeek_type, STRING)


def _hash_marker(marker: bytes) -> int:
    return cells.compute_key_hash(0, np.frombuffer(marker, np.uint8))


@kernel
def _parse_lines(
    data: Array,
    lines: Array,
    markers: tuple[int, int, int, int],
    tsv_columns: Array,
    keys: Array,
    source_count: int,
    steps: Array,
    workspace: _Workspace,
    words: Array,
    text: Array,
) -> tuple[int, int, int]:
    """Parse `lines` of `data` (uint8) into `words` (int64 [line, word]) and `text` (uint8), until `text` is full.

    `markers` is the TSV separator, the set separator, and the hashes of the unset and empty markers. `steps` is
    _STEP [n]. Return the number of consumed lines, of rows and of text bytes.
    """
    spans, row_count, size = workspace.spans, 0, 0
    separator, set_separator, unset_hash, empty_hash = markers
    for line_index in range(len(lines)):
        line = data[lines[line_index, 0] : lines[line_index, 1]]
        if size + _MAX_EXPANSION * len(line) > len(text):
            return line_index, row_count, size
        if not cells.split_cells(line, separator, tsv_columns, keys, source_count, spans):
            continue
        row, is_json, is_valid = words[row_count], cells.is_json(line), True
        for word in range(len(row)):
            row[word] = MISSING
        for step in steps:
            start, end = spans[step.source, START], spans[step.source, END]
            if not is_json and end - start <= 16 and (step.kind >= STRING or step.is_list):
                cell_hash = cells.hash_key(0, line, start, end)
                end = 0 if cell_hash == unset_hash or start == end else start if cell_hash == empty_hash else end
            if end and step.kind in (ADDR, FIRST_ITEM):
                end = cells.find_byte(line[:end], start, set_separator, set_separator)
            if end and (step.kind >= STRING or step.is_list):
                first_offset = size
                if step.is_list:
                    size = _write_items(line, start, end, step, set_separator, workspace, text, size)
                elif step.kind != STRING or not _copy_plain_text(line, start, end, text, size):
                    size = _write_text(line[start:end], step.kind, is_json, workspace, text, size)
                else:
                    size += end - start
                row[step.word] = size - first_offset << 32 | first_offset
            elif end and step.kind == ADDR:
                address = workspace.address[0]
                if parse_address(line[start:end], workspace.address_groups, address):
                    row[step.word], row[step.word + 1] = address.high, address.low
            elif end:
                value = _parse_number(line[start:end], step.kind)
                row[step.word] = value if 0 <= value <= step.maximum else MISSING
            is_valid &= not step.is_required or row[step.word] != MISSING
        row_count += is_valid
    return len(lines), row_count, size


@jit_helper(forceinline=True)
def _parse_number(cell: Array, kind: int) -> int:
    if kind == COUNT:
        return values.parse_integer(cell)
    if kind == BOOL:
        letter = read_u8(cell, 0) | 32
        return 1 if letter == ord("t") else 0 if letter == ord("f") else MISSING
    return values.parse_time(cell) if kind == TIME else values.parse_microseconds(cell)


@jit_helper(forceinline=True)
def _copy_plain_text(line: Array, start: int, end: int, text: Array, size: int) -> bool:
    """Copy `line[start:end]` to `text[size:]` if it needs no conversion. Return whether it was copied."""
    if end - start > MAX_TEXT_BYTES or not is_printable(line, start, end, _BACKSLASH, _BACKSLASH):
        return False
    copy_bytes(text, size, line, start, end - start)
    return True


@jit_helper
def _write_items(
    line: Array, start: int, end: int, step: Record, set_separator: int, workspace: _Workspace, text: Array, size: int
) -> int:
    """Write the items of the TSV cell `line[start:end]`, or of the JSON values of `step`. Return the new size."""
    spans, is_json, first_offset = workspace.spans, cells.is_json(line), size
    span = step.source if spans[step.source, LAST] else 0
    while span if is_json else start < end:
        if is_json:
            item_start, item_end, span = spans[span, START], spans[span, END], spans[span, NEXT]
        else:
            item_start, item_end = start, cells.find_byte(line[:end], start, set_separator, set_separator)
            start = item_end + 1
        item = line[item_start:item_end]
        number = 0 if step.kind >= STRING else _parse_number(item, step.kind)
        if 0 <= number <= values.MAX_VALUE:
            if size > first_offset:
                text[size], size = ITEM_SEPARATOR, size + 1
            if step.kind == STRING and _copy_plain_text(line, item_start, item_end, text, size):
                size += len(item)
            elif step.kind >= STRING:
                size = _write_text(item, step.kind, is_json, workspace, text, size)
            elif step.kind == COUNT:
                size = _write_digits(number, 1, text, size)
            else:
                size = _write_digits(number // SECOND, 1, text, size)
                text[size] = ord(".")
                size = _write_digits(number % SECOND, 6, text, size + 1)
    return size


@jit_helper(forceinline=True)
def _write_digits(value: int, width: int, text: Array, size: int) -> int:
    while width < 18 and value >= _POWERS_OF_TEN[width]:
        width += 1
    for offset in range(size + width - 1, size - 1, -1):
        text[offset], value = ord("0") + value % 10, value // 10
    return size + width


@jit_helper
def _write_text(cell: Array, kind: int, is_json: bool, workspace: _Workspace, text: Array, size: int) -> int:
    """Write `cell` to `text[size:]`, converted as `kind` requires. Return the new size."""
    unescaped = workspace.unescaped
    length = _unescape(cell[:MAX_TEXT_BYTES], is_json, kind == DECODED_URI, unescaped)
    if kind in (URI, DECODED_URI):
        heap, redacted = workspace.heap, workspace.redacted[0]
        free_text(heap, redacted)
        append_redacted_uri(heap, redacted, unescaped[:length], 0, length)
        uri = get_text(heap, redacted)
        return copy_escaped(text, size, uri, 0, len(uri), ESCAPED)
    if kind == LOWER_CASE:
        for index in range(length):
            unescaped[index] = to_lower(np.int64(unescaped[index]))
    return copy_escaped(text, size, unescaped[:length], 0, length, RAW if kind == BYTES else ESCAPED)


@jit_helper(forceinline=True)
def _unescape(cell: Array, is_json: bool, encodes_percent: bool, output: Array) -> int:
    """Decode JSON's or Zeek's escapes into `output`, and return its length. With `encodes_percent`, % becomes %25."""
    if is_printable(cell, 0, len(cell), _BACKSLASH, _PERCENT):
        copy_bytes(output, 0, cell, 0, len(cell))
        return len(cell)
    index = length = 0
    while index < len(cell):
        byte, index = np.int64(cell[np.uint64(index)]), index + 1
        if byte == _BACKSLASH:
            letter = read_u8(cell, index)
            if is_json and letter == ord("u") and _parse_hex(cell, index + 1, 4) >= 0:
                byte, index = _parse_hex(cell, index + 1, 4), index + 5
                if byte >> 10 == 0x36 and read_integer(cell, index, 2, True) == 0x5C75:  # a surrogate pair
                    byte, index = 0x10000 + ((byte & 0x3FF) << 10 | _parse_hex(cell, index + 2, 4) & 0x3FF), index + 6
                if byte >= 0x80:
                    length = _write_utf8(byte, output, length)
                    continue
            elif is_json or letter == _BACKSLASH:
                byte, index = np.int64(_JSON_ESCAPES[letter]), index + 1
            elif letter == ord("x") and _parse_hex(cell, index + 1, 2) >= 0:
                byte, index = _parse_hex(cell, index + 1, 2), index + 3
        output[np.uint64(length)], length = byte, length + 1
        if encodes_percent and byte == _PERCENT:
            output[length], output[length + 1], length = ord("2"), ord("5"), length + 2
    return length


@jit_helper
def _parse_hex(cell: Array, start: int, width: int) -> int:
    """Return the value of exactly `width` hexadecimal digits at `start`, or -1."""
    value = 0
    for index in range(start, start + width):
        digit = parse_integer(cell, index, index + 1, 16) if index < len(cell) else -1
        if digit < 0:
            return -1
        value = value << 4 | digit
    return value


@jit_helper
def _write_utf8(code_point: int, output: Array, length: int) -> int:
    tail_count = 1 if code_point < 0x800 else 2 if code_point < 0x10000 else 3
    output[length] = (0xFF80 >> tail_count | code_point >> 6 * tail_count) & 255
    for index in range(1, tail_count + 1):
        output[length + index] = 0x80 | code_point >> 6 * (tail_count - index) & 63
    return length + tail_count + 1
