"""Columnar batches of application records, and their conversion to and from Python values and Polars."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
lazy import polars

from sensord.analyzers.heap import HEX_DIGITS, ITEM_SEPARATOR, TEXT
from sensord.analyzers.schema import MISSING, Column, Labels, RecordType
from sensord.capture.addresses import to_address, to_halves
from sensord.capture.records import SECOND
from sensord.capture.wire import read_u8
from sensord.jit import Array, count_trailing_zeros, jit_helper, kernel
from sensord.jit.byte_arrays import VECTOR_BYTES, copy_bytes, match_range

RAW, ESCAPED, ESCAPED_ITEMS = range(3)  # escape modes of `copy_escaped`
MAX_ESCAPED_BYTES = 4  # per input byte
_HASHED_BYTES = 512  # of a text, to find its duplicates
_DENSE_KEYS = 34  # every label table has the keys below this, so they need no search
_UNKNOWN_LABEL = -1 << 63  # no TEXT has this value
_SEPARATOR = chr(ITEM_SEPARATOR)
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_ITEM_TYPES: dict[str, type] = {
    **dict.fromkeys(("count", "int", "port"), int),
    **dict.fromkeys(("time", "interval", "double"), float),
}


@dataclass(slots=True)
class RecordBatch:
    r"""`rows` is an array of `record_type.dtype`. Each TEXT field is an offset and a length in `text` (uint8).

    A missing integer, address half or text length is MISSING. Except in `bytes` columns, text is valid UTF-8 without
    control characters: other bytes are escaped as \xNN. Items of a vector or set are separated by ITEM_SEPARATOR.
    As Python values and in frames, times and intervals are float seconds, and addresses are strings.
    """

    record_type: RecordType
    rows: np.ndarray
    text: np.ndarray
    _text_buffer: np.ndarray | None = field(default=None, repr=False)  # starts with `text`; only this batch extends it

    def __len__(self) -> int:
        return len(self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordBatch, (self.record_type, self.rows, self.text)

    def __getitem__(self, selection: slice | np.ndarray) -> RecordBatch:
        # NumPy copies a structured element field by field, but an opaque one at once.
        rows = self.rows.view(f"V{self.rows.itemsize}")[selection].view(self.rows.dtype)
        return RecordBatch(self.record_type, rows, self.text)

    @property
    def words(self) -> np.ndarray:
        """`rows`, which must be contiguous, as int64 [row_count, word_count]. See `RecordType.word_indices`."""
        return np.ndarray((len(self.rows), self.rows.itemsize // 8), np.int64, self.rows)

    @classmethod
    def from_dicts(
        cls, record_type: RecordType, records: Sequence[Mapping[str, Any]], *, is_stored: bool = False
    ) -> RecordBatch:
        """Build a batch from Python values keyed by Zeek's column names. An absent key or None is missing.

        With `is_stored`, the values are those of `get_stored_values`.
        """
        rows = np.full(len(records) * record_type.dtype.itemsize // 8, MISSING).view(record_type.dtype)
        batch = cls(record_type, rows, np.empty(0, np.uint8))
        set_column = batch.set_stored_values if is_stored else batch.set_values
        for column in record_type.columns if records else ():
            values = [record.get(column.name) for record in records]
            if any(value is not None for value in values):
                set_column(column.name, values)
        return batch

    def get_stored_values(self, name: str) -> list[Any]:
        """Return column `name` without conversion: integers, bytes, or an address's halves. None is missing."""
        column = self.record_type.get_column(name)
        values = self.rows[column.field].tolist()
        if column.is_text:
            text = self.text.data
            return [None if size < 0 else text[start : start + size].tobytes() for start, size in values]
        missing = (MISSING, MISSING) if column.zeek_type == "addr" else MISSING
        return [None if value == missing else value for value in values]

    def get_values(self, name: str) -> list[Any]:
        """Return column `name` as Python values, with None for a missing one."""
        column = self.record_type.get_column(name)
        if column.is_text:
            return _decode_texts(column, self.rows[column.field], self.text.data)
        values = self.rows[column.field].tolist()
        if column.zeek_type == "addr":
            return [_format_address(*halves) for halves in values]
        if column.zeek_type in ("time", "interval"):
            return [None if value == MISSING else value / SECOND for value in values]
        if column.zeek_type == "bool":
            return [None if value == MISSING else bool(value) for value in values]
        return [None if value == MISSING else value for value in values]

    def set_values(self, name: str, values: Sequence[Any], value_indices: np.ndarray | None = None) -> None:
        """Set column `name` in row i to `values[i]`, or to `values[value_indices[i]]`."""
        self.set_stored_values(name, encode_values(self.record_type.get_column(name), values), value_indices)

    def set_stored_values(self, name: str, values: Sequence[Any], value_indices: np.ndarray | None = None) -> None:
        """Like `set_values`, for the values of `get_stored_values`."""
        column = self.record_type.get_column(name)
        if column.is_text:
            stored = self.append_texts(values)
        elif column.zeek_type == "addr":
            stored = np.array([value or (MISSING, MISSING) for value in values], column.dtype)
        else:
            stored = np.array([MISSING if value is None else value for value in values], np.int64)
        self.rows[column.field] = stored if value_indices is None else stored.take(value_indices)

    def append_texts(self, values: Sequence[bytes | None]) -> np.ndarray:
        """Append `values` to `text`, and return their TEXTs."""
        words, offset = [], len(self.text)
        for value in values:
            words.append(MISSING << 32 | offset if value is None else len(value) << 32 | offset)
            offset += len(value or b"")
        self.append_bytes(np.frombuffer(b"".join(filter(None, values)), np.uint8))
        return np.frombuffer(np.array(words, np.int64), TEXT)

    def append_bytes(self, data: np.ndarray) -> None:
        """Append `data` (uint8) to `text`, in amortised time proportional to `len(data)`."""
        start, end, buffer = len(self.text), len(self.text) + len(data), self._text_buffer
        if buffer is None or self.text.base is not buffer or len(buffer) < end:
            buffer = self._text_buffer = np.empty(end + end // 2, np.uint8)
            buffer[:start] = self.text
        buffer[start:end] = data
        self.text = buffer[:end]

    def get_distinct_values(self, name: str, row_indices: np.ndarray | None = None) -> tuple[list[Any], np.ndarray]:
        """Return the values of the text column `name`, most duplicates removed, and each row's index in them.

        `row_indices` selects the rows.
        """
        column = self.record_type.get_column(name)
        texts = self.rows[column.field].copy() if row_indices is None else self.rows[column.field][row_indices]
        value_indices, buckets = np.empty(len(texts), np.int64), np.zeros(2 << len(texts).bit_length(), np.int64)
        distinct_count = _remove_duplicates(texts, self.text, buckets, value_indices)
        return _decode_texts(column, texts[:distinct_count], self.text.data), value_indices

    def fill_labels(self) -> None:
        """Fill each column that declares `labels` from its source field."""
        table = _build_label_table(self.record_type)
        if not table.columns:
            return
        offset, words, word_indices = len(self.text), self.words, self.record_type.word_indices
        self.append_bytes(table.text)
        unknown_mask = _look_up_labels(words, table.ranges, table.keys, table.texts, offset)
        for position, (column, labels) in enumerate(table.columns):
            if unknown_mask >> position & 1:
                row_indices = (words[:, word_indices[column.field]] == _UNKNOWN_LABEL).nonzero()[0]
                keys = words[row_indices, word_indices[labels.source]].tolist()
                key_indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
                texts = self.append_texts(_encode_labels(column, labels, key_indices))
                self.rows[column.field][row_indices] = texts.take([key_indices[key] for key in keys])

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return a dictionary of Python values for each row, without the sensitive columns."""
        names = [column.name for column in self.record_type.columns if not column.is_sensitive]
        return [dict(zip(names, values, strict=True)) for values in zip(*map(self.get_values, names), strict=True)]

    def to_frame(self, names: Iterable[str] | None = None) -> polars.DataFrame:
        """Return the columns `names`, by default all that are not sensitive, with null for a missing value."""
        record_type = self.record_type
        if names is None:
            names = [column.name for column in record_type.columns if not column.is_sensitive]
        return polars.DataFrame([self._to_series(record_type.get_column(name)).alias(name) for name in names])

    def _to_series(self, column: Column) -> polars.Series:
        values = np.ascontiguousarray(self.rows[column.field])
        if column.zeek_type == "bytes":
            return polars.Series(self.get_values(column.name), dtype=polars.Binary)
        if column.zeek_type == "addr":
            halves = polars.DataFrame({"high": values["high"], "low": values["low"]})
            distinct = halves.unique()
            names = polars.Series("name", [_format_address(*pair) for pair in distinct.iter_rows()], polars.String)
            return halves.join(distinct.with_columns(names), ["high", "low"], "left", maintain_order="left")["name"]
        if not column.is_text:
            series = polars.Series(values / SECOND if column.zeek_type in ("time", "interval") else values)
            series = series.cast(polars.Boolean) if column.zeek_type == "bool" else series
            return series.set(polars.Series(values == MISSING), None)
        lengths = values["length"]
        lines = np.empty(np.maximum(lengths, 0).sum() + len(values), np.uint8)
        _join_lines(values, self.text, lines)
        series = polars.Series([str(lines.data, "utf-8")]).str.split("\n")[0].head(len(values))
        series = series.set(polars.Series(lengths < 0), None)
        if column.item_type:
            item_dtype = _ITEM_TYPES.get(column.item_type, str)
            items = series.str.split(_SEPARATOR).list.filter(polars.element() != "")
            return items.cast(polars.List(item_dtype))
        return series


class _LabelTable(NamedTuple):
    columns: list[tuple[Column, Labels]]
    ranges: np.ndarray  # int64 [column, 4]: the word indices of its source and of itself, and its range in `keys`
    keys: np.ndarray  # int64, sorted within a range
    texts: np.ndarray  # int64: the TEXT of each key, in `text`
    text: np.ndarray  # uint8


def _encode_labels(column: Column, labels: Labels, keys: Iterable[int]) -> list[Any]:
    names = [labels.get_name(key) for key in keys]
    return encode_values(column, [name and [name] for name in names] if column.item_type else names)


@cache
def _build_label_table(record_type: RecordType) -> _LabelTable:
    columns = [(column, column.labels) for column in record_type.columns if column.labels]
    ranges, keys, names, word_indices = [], list[int](), [], record_type.word_indices
    for column, labels in columns:
        column_keys = sorted({*range(MISSING, _DENSE_KEYS), *labels.names})
        ranges.append((word_indices[labels.source], word_indices[column.field], len(keys), len(keys + column_keys)))
        keys += column_keys
        names += _encode_labels(column, labels, column_keys)
    batch = RecordBatch.from_dicts(record_type, [])
    texts = batch.append_texts(names).view(np.int64)
    return _LabelTable(columns, np.array(ranges, np.int64), np.array(keys, np.int64), texts, batch.text)


@kernel
def _look_up_labels(words: Array, ranges: Array, keys: Array, texts: Array, offset: int) -> int:
    """Fill the labelled columns of `words` from the arrays of a `_LabelTable` whose text was appended at `offset`.

    A key that is not in the table gives _UNKNOWN_LABEL. Return a bit for each column that has one.
    """
    unknown_mask = 0
    for row in words:
        for column in range(len(ranges)):
            key, index, count = row[ranges[column, 0]], ranges[column, 2], ranges[column, 3] - ranges[column, 2]
            if MISSING <= key < _DENSE_KEYS:
                index, count = index + key - MISSING, 1
            while count > 1:
                index += (count >> 1) * (keys[np.uint64(index + (count >> 1))] <= key)
                count -= count >> 1
            if keys[index] == key:
                row[ranges[column, 1]] = texts[index] + offset * (texts[index] >= 0)
            else:
                row[ranges[column, 1]] = _UNKNOWN_LABEL
                unknown_mask |= 1 << column
    return unknown_mask


def encode_values(column: Column, values: Sequence[Any]) -> list[Any]:
    """Convert the Python `values` of `column` to those of `RecordBatch.get_stored_values`."""
    if column.is_text:
        return [None if value is None else _encode_text(column, value) for value in values]
    if column.zeek_type == "addr":
        return [*map(_parse_address, values)]
    scale = SECOND if column.zeek_type in ("time", "interval") else 1
    return [None if value is None else round(value * scale) for value in values]


def _decode_texts(column: Column, texts: np.ndarray, text: memoryview) -> list[Any]:
    if column.zeek_type == "string":
        return [None if size < 0 else str(text[start : start + size], "utf-8") for start, size in texts.tolist()]
    return [None if size < 0 else _decode_text(column, text[start : start + size]) for start, size in texts.tolist()]


@lru_cache(1 << 10)
def _parse_address(address: Any) -> tuple[int, int]:
    return to_halves(address) if address else (MISSING, MISSING)


@lru_cache(1 << 10)
def _format_address(high: int, low: int) -> str | None:
    return None if high == low == MISSING else str(to_address(high, low))


def _decode_text(column: Column, text: memoryview) -> Any:
    if column.zeek_type == "bytes":
        return bytes(text)
    value = str(text, "utf-8")
    if item_type := column.item_type:
        return [*map(_ITEM_TYPES.get(item_type, str), filter(None, value.split(_SEPARATOR)))]
    return value


def _encode_text(column: Column, value: Any) -> bytes:
    if column.zeek_type == "bytes":
        return bytes(value)
    if type(value) is str and not column.item_type and value.isprintable():
        return value.encode()
    items = value if column.item_type else [value]
    if all(type(item) is str and item.isprintable() for item in items):
        return _SEPARATOR.join(items).encode()
    texts = (f"{item:.6f}" if isinstance(item, float) else str(item) for item in items)
    return _SEPARATOR.join(_UNPRINTABLE.sub(_escape_character, text) for text in texts).encode()


def _escape_character(match: re.Match[str]) -> str:
    return "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="surrogatepass"))


@jit_helper
def _measure_utf8_sequence(source: Array, index: int, end: int) -> int:
    """Return the length of the valid UTF-8 sequence at `index` if it encodes U+00A0 or above, else 0."""
    lead, second = read_u8(source, index), read_u8(source, index + 1)
    length = 2 if 0xC2 <= lead <= 0xDF else 3 if 0xE0 <= lead <= 0xEF else 4 if 0xF0 <= lead <= 0xF4 else 0
    minimum = 0xA0 if lead in (0xC2, 0xE0) else 0x90 if lead == 0xF0 else 0x80
    maximum = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
    if index + length > end or not minimum <= second <= maximum:
        return 0
    for offset in range(2, length):
        if read_u8(source, index + offset) & 0xC0 != 0x80:
            return 0
    return length


@jit_helper
def copy_escaped(destination: Array, offset: int, source: Array, start: int, count: int, mode: int) -> int:
    """Copy `count` bytes of `source` to `destination[offset:]`, escaped as `mode` requires. Return the end offset.

    Up to VECTOR_BYTES of `destination` after that offset are overwritten.
    """
    if mode == RAW:
        copy_bytes(destination, offset, source, start, count)
        return offset + count
    index, end, lowest_literal = start, start + count, ITEM_SEPARATOR if mode == ESCAPED_ITEMS else 32
    while index < end:
        if index + VECTOR_BYTES <= len(source) and offset + VECTOR_BYTES <= len(destination):
            length = min(count_trailing_zeros(~match_range(source, index, lowest_literal, 126)), end - index)
            if length:
                copy_bytes(destination, offset, source, index, VECTOR_BYTES)
                index, offset = index + length, offset + length
                continue
        byte = read_u8(source, index)
        is_literal = lowest_literal <= byte <= 126
        length = 0 if is_literal else _measure_utf8_sequence(source, index, end)
        if is_literal:
            destination[np.uint64(offset)] = byte
            index, offset = index + 1, offset + 1
        elif length:
            copy_bytes(destination, offset, source, index, length)
            index, offset = index + length, offset + length
        else:
            destination[offset], destination[offset + 1] = ord("\\"), ord("x")
            destination[offset + 2], destination[offset + 3] = HEX_DIGITS[byte >> 4], HEX_DIGITS[byte & 15]
            index, offset = index + 1, offset + MAX_ESCAPED_BYTES
    return offset


@kernel
def _join_lines(texts: Array, text: Array, lines: Array) -> None:
    """Write each of `texts` (TEXT [n], into the uint8 `text`) and a newline to `lines` (uint8)."""
    offset = 0
    for value in texts:
        length = np.int64(max(value.length, 0))
        copy_bytes(lines, offset, text, np.int64(value.offset), length)
        lines[offset + length] = 10
        offset += length + 1  # type: ignore[assignment]


@kernel
def _remove_duplicates(texts: Array, text: Array, buckets: Array, value_indices: Array) -> int:
    """Move the first occurrences among `texts` (TEXT [n], into the uint8 `text`) to its start. Return their count.

    `value_indices` (int64 [n]) receives the new index of each text. `buckets` is zeroed int64, with a power of two as
    its length. A duplicate remains if another text has replaced its bucket.
    """
    count = 0
    for row in range(len(texts)):
        start, length = np.int64(texts[row].offset), np.int64(texts[row].length)
        checksum = length
        for index in range(min(int(length), _HASHED_BYTES)):
            checksum += np.int64(text[np.uint64(start + index)]) * (index * 40503 & 0xFFFF | 1)
        bucket = (checksum ^ checksum >> 13) & len(buckets) - 1
        candidate = buckets[bucket] - 1
        difference = np.uint8(candidate < 0 or texts[candidate].length != length)
        if not difference:
            other_start = np.int64(texts[candidate].offset)
            for index in range(length):
                difference = np.uint8(
                    difference | text[np.uint64(start + index)] ^ text[np.uint64(other_start + index)]
                )
        if difference:
            texts[count], candidate, count = texts[row], count, count + 1
        value_indices[row], buckets[bucket] = candidate, candidate + 1
    return count
