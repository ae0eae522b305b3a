"""Render records as lines of text. A format is a list of fields, so CSV, Zeek's logs and EVE share one kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sensord.formats import escaping, text
from sensord.jit import Array, Record, count_trailing_zeros, jit_helper, kernel
from sensord.jit.byte_arrays import copy_bytes, search_range
from sensord.util.buffers import BufferPool

LITERAL, INTEGER, SECONDS, TIME, ADDRESS, WORD, CHARACTERS, HEX_BYTE, NUMBER, OPTIONAL_ADDRESS = range(10)
# An OPTIONAL_ADDRESS is unset if both halves are UNSET.
CLOSER = 10  # a LITERAL that replaces a preceding comma
TSV_TEXT, JSON_TEXT = 11, 12  # a TEXT field of an application record
UNSET = -1
_ITEM_SEPARATOR, _TAB, _COMMA, _QUOTE = b'\x1f\t,"'
_MAX_VALUE_BYTES = 48
_LOW_BITS = 0x0101010101010101
_NO_TEXT = np.empty(0, np.uint8)


class Field(NamedTuple):
    """A value with the prefix `before` and the suffix `after`.

    If the value is negative or empty, the text `unset` replaces all three. For TSV_TEXT and JSON_TEXT,
    `choices[0]` replaces all three if the text is empty, and `choices[1]`, if given, separates its items.
    """

    kind: int
    source: str | int  # a field name of the record dtype; for NUMBER, a column index of the matrix
    before: str = ""
    after: str = ""
    unset: str = ""
    choices: Sequence[str] = ()  # for WORD, the text of each value; for TIME, the format


_STEP = np.dtype([(name, "i4") for name in ("kind", "source", "before", "after", "unset", "choices", "count")])


class Layout:
    """A compiled line format.

    The dtype `record` may contain only 64-bit integers, addresses, TEXT fields, and NUL-padded byte strings whose size
    is a multiple of 8.
    """

    def __init__(self, record: np.dtype, fields: Sequence[Field], end: str = "\n") -> None:
        strings: list[bytes] = [b""]

        def add_strings(*words: str) -> int:
            strings.extend(word.encode() for word in words)
            return len(strings) - len(words)

        steps = []
        for field in [*fields, Field(LITERAL, 0, end)]:
            column, size = (field.source, 0) if isinstance(field.source, int) else _locate_field(record, field.source)
            texts = (
                add_strings(field.before),
                add_strings(field.after),
                add_strings(field.unset),
                add_strings(*field.choices),
            )
            steps.append((field.kind, column, *texts, size if field.kind == CHARACTERS else len(field.choices)))
        self._steps = np.array(steps, _STEP)
        self._starts = np.cumsum([0, *map(len, strings)])
        self._strings = np.frombuffer(bytearray(b"".join(strings) + bytes(text.SLACK_BYTES)), np.uint8)
        self._max_line_bytes = sum(
            len(field.before + field.after + field.unset) + max(map(len, [*field.choices, ""])) + _MAX_VALUE_BYTES
            for field in fields
        ) + len(end)
        self._text_sources = np.array([step[1] for step in steps if step[0] >= TSV_TEXT], np.int64)
        separators = [field.choices[-1] for field in fields if field.kind >= TSV_TEXT and len(field.choices) > 1]
        self._max_text_expansion = max([escaping.MAX_ESCAPED_BYTES, *map(len, separators)])
        self._buffer_pool = BufferPool()

    def render_records(
        self, records: np.ndarray, matrix: np.ndarray | None = None, record_text: np.ndarray = _NO_TEXT
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the bytes of all lines (uint8) and their offsets (int32 [len(records) + 1]).

        The TEXT fields of `records` point into `record_text` (uint8).
        """
        records, record_text = np.ascontiguousarray(records), np.require(record_text, requirements=["C", "W"])
        words = records.view(np.int64).reshape(len(records), records.itemsize // 8)
        text_bytes = _sum_text_lengths(words, self._text_sources) if len(self._text_sources) else 0
        capacity = len(records) * self._max_line_bytes + text_bytes * self._max_text_expansion + text.SLACK_BYTES
        out, offsets = self._buffer_pool.allocate_array(capacity, np.uint8), np.zeros(len(records) + 1, np.int32)
        numbers = np.empty((len(records), 0)) if matrix is None else matrix
        _render_records(
            self._steps, self._strings, self._starts, words, words.view(np.uint8), numbers, record_text, out, offsets
        )
        return out[: offsets[-1]], offsets


def _locate_field(record: np.dtype, name: str) -> tuple[int, int]:
    """Return the index of the 64-bit word at which the field `name` starts, and its size in bytes."""
    field_dtype, offset, *_ = dict(record.fields or {})[name]
    return offset // 8, field_dtype.itemsize


@jit_helper(forceinline=True)
def _put_string(out: Array, offset: int, strings: Array, starts: Array, string_index: int) -> int:
    start = starts[np.uint64(string_index)]
    return text.put_bytes(out, offset, strings, start, starts[np.uint64(string_index + 1)] - start)


@kernel
def _sum_text_lengths(words: Array, sources: Array) -> int:
    """Return the bytes of the TEXT fields `sources` (int64) in `words` (int64 [row_count, word_count])."""
    total = 0
    for row in range(len(words)):
        for source in sources:
            total += max(words[row, source] >> 32, 0)
    return total


@kernel
def _render_records(
    steps: Array,
    strings: Array,
    starts: Array,
    words: Array,
    characters: Array,
    numbers: Array,
    record_text: Array,
    out: Array,
    offsets: Array,
) -> None:
    """Write one line for each record to `out` (uint8), and its end to `offsets` (int32 [row_count + 1]).

    `steps` is _STEP [field_count]. String `i` is `strings[starts[i] : starts[i + 1]]`. `words` (int64 [row_count,
    word_count]) and `characters` (uint8) are views of the records. `numbers` is float64 [row_count, column_count].
    Indices are cast to uint64 to omit numba's negative index check, and to int64 so that each helper is compiled once.
    """
    offset = 0
    for row in range(len(words)):
        for step in steps:
            if step.kind >= TSV_TEXT:
                value = words[row, np.uint64(step.source)]
                offset = _put_text_field(out, offset, step, strings, starts, record_text, value)
                continue
            if step.kind == CLOSER:
                offset -= out[offset - 1] == _COMMA
            start = _put_string(out, offset, strings, starts, np.int64(step.before))
            if step.kind == NUMBER:
                offset = text.put_number(out, start, numbers[row, np.uint64(step.source)])
                continue
            end = _put_value(out, start, step, strings, starts, words[row], characters[row])
            if end == start and step.kind != LITERAL and step.kind != CLOSER:
                offset = _put_string(out, offset, strings, starts, np.int64(step.unset))
            else:
                offset = _put_string(out, end, strings, starts, np.int64(step.after))
        offsets[row + 1] = offset


@jit_helper(forceinline=True)
def _put_text_field(
    out: Array, offset: int, step: Record, strings: Array, starts: Array, record_text: Array, value: int
) -> int:
    """Write the whole field of `step`. `value` is a TEXT as one word: its length, then its offset in `record_text`."""
    start, length = value & 0xFFFFFFFF, value >> 32
    if length <= 0:
        return _put_string(out, offset, strings, starts, np.int64(step.unset if length else step.choices))
    offset = _put_string(out, offset, strings, starts, np.int64(step.before))
    end, has_items = start + length, step.count > 1
    while True:
        item_end = search_range(record_text, start, end, _ITEM_SEPARATOR) if has_items and start < end else -1
        item_end = end if item_end < 0 else item_end
        if step.kind == JSON_TEXT:
            offset = escaping.put_escaped_text(out, offset, record_text, start, item_end, _QUOTE)
        else:
            offset = escaping.put_tsv_text(out, offset, record_text, start, item_end, _COMMA if has_items else _TAB)
        if item_end == end:
            return _put_string(out, offset, strings, starts, np.int64(step.after))
        offset, start = _put_string(out, offset, strings, starts, np.int64(step.choices + 1)), item_end + 1


@jit_helper(forceinline=True)
def _put_value(
    out: Array, offset: int, step: Record, strings: Array, starts: Array, words: Array, characters: Array
) -> int:
    kind, value = step.kind, words[step.source]
    if kind == OPTIONAL_ADDRESS and value == words[step.source + 1] == UNSET:
        return offset
    if kind in (ADDRESS, OPTIONAL_ADDRESS):
        return text.put_address(out, offset, value, words[step.source + 1])
    if kind == CHARACTERS:
        for word_index in range(step.count >> 3):
            copy_bytes(out, offset, characters, 8 * (step.source + word_index), 8)
            word = words[np.uint64(step.source + word_index)]
            size = count_trailing_zeros(word - _LOW_BITS & ~word & _LOW_BITS << 7) >> 3  # before the first NUL
            offset += size
            if size < 8:
                break
        return offset
    if kind in (LITERAL, CLOSER) or value < 0:
        return offset
    if kind == INTEGER:
        return text.put_integer(out, offset, value)
    if kind == WORD:
        return _put_string(out, offset, strings, starts, step.choices + value) if value < step.count else offset
    if kind == SECONDS:
        return text.put_seconds(out, offset, value)
    if kind == TIME:
        start = starts[step.choices]
        return text.put_time(out, offset, value, strings, start, starts[step.choices + 1] - start)
    return text.put_in_base(out, offset, value, 16, 2)  # HEX_BYTE
