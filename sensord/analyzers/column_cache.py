"""A cache of derived columns, so that Python runs only for rows whose input it has not seen."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.heap import reserve_array
from sensord.analyzers.scanning import read_word
from sensord.analyzers.schema import RecordType
from sensord.capture.addresses import mix_hash
from sensord.jit import Array, jit_helper, kernel
from sensord.jit.byte_arrays import copy_bytes

MAX_ENTRIES, MAX_TEXT_BYTES = 1 << 12, 2 << 20  # of the keys, and of the values. A full cache is cleared.
_MAX_PROBES = 8  # beyond them, an entry is replaced in its bucket
_HASHED_WORDS = 64  # of each text, evenly spaced
_STATE = np.dtype([(name, "i8") for name in ("entry_count", "key_bytes", "hash_seed")])
_NONE = -1


class ColumnCache:
    """Derives the columns `value_names` from the columns `key_names`. Rows whose first key is missing are skipped."""

    def __init__(self, record_type: RecordType, key_names: Sequence[str], value_names: Sequence[str]) -> None:
        self._key_names, self._value_names = key_names, value_names
        self._key_layout, self._value_layout = (
            np.array([(record_type.word_indices[name], record_type.get_column(name).is_text) for name in names])
            for names in (key_names, value_names)
        )
        self._record_type, self._state = record_type, np.zeros(1, _STATE)
        self._state["hash_seed"] = hash(record_type.path)  # random for each process
        self._buckets = np.zeros(2 * MAX_ENTRIES, np.int32)
        self._keys, self._values = (np.empty((MAX_ENTRIES, len(names)), np.int64) for names in (key_names, value_names))
        self._key_text = reserve_array(MAX_TEXT_BYTES, np.uint8)
        self.clear()

    def clear(self) -> None:
        self._state["entry_count"] = self._state["key_bytes"] = self._buckets[:] = 0
        self._value_batch = RecordBatch.from_dicts(self._record_type, [])  # its text is that of all values

    def fill_columns(self, batch: RecordBatch, derive_values: Callable[..., Sequence[Any]]) -> None:
        """Call `derive_values(row_index, *keys)` for the first row of `batch` with each new key, and fill all rows."""
        start = 0
        while start < len(batch):
            words, first_entry = batch.words[start:], int(self._state["entry_count"][0])
            entries, new_rows = np.empty((2, len(words)), np.int64)
            table = self._state, self._buckets, self._keys, self._key_text, self._key_layout
            row_count, new_count = _find_entries(*table, words, batch.text, entries, new_rows)
            if new_count:
                self._add_values(batch, start + new_rows[:new_count], first_entry, derive_values)
            text = np.empty(_measure_values(self._values, self._value_layout, entries[:row_count]), np.uint8)
            values = self._values, self._value_batch.text, self._value_layout
            _copy_values(*values, entries[:row_count], words, text, len(batch.text))
            batch.append_bytes(text)
            start += row_count
            if start < len(batch) or len(self._value_batch.text) > MAX_TEXT_BYTES:
                self.clear()

    def _add_values(
        self, batch: RecordBatch, row_indices: np.ndarray, first_entry: int, derive_values: Callable[..., Sequence[Any]]
    ) -> None:
        selected = batch[row_indices]
        results = [*map(derive_values, row_indices.tolist(), *map(selected.get_values, self._key_names), strict=True)]
        self._value_batch.rows = selected.rows
        for name, values in zip(self._value_names, zip(*results, strict=True), strict=True):
            self._value_batch.set_values(name, values)
        self._values[first_entry : first_entry + len(results)] = self._value_batch.words[:, self._value_layout[:, 0]]


@jit_helper
def _hash_key(row: Array, text: Array, layout: Array, seed: int) -> int:
    for column in range(len(layout)):
        value = row[layout[column, 0]]
        if layout[column, 1]:
            data = text[value & 0xFFFFFFFF :][: max(value >> 32, 0)]
            value = len(data)
            for offset in range(0, len(data), max(len(data) // _HASHED_WORDS, 8)):
                value = (value ^ value >> 29 ^ read_word(data, offset)) * (seed | 1)
        seed = mix_hash(seed ^ value)
    return seed


@jit_helper
def _has_key(key: Array, key_text: Array, row: Array, text: Array, layout: Array) -> bool:
    for column in range(len(layout)):
        value, shift, difference = row[layout[column, 0]], 32 * layout[column, 1], np.uint8(0)
        if value >> shift != key[column] >> shift:
            return False
        start, key_start = value & 0xFFFFFFFF, key[column] & 0xFFFFFFFF
        for index in range(value >> 32 if layout[column, 1] else 0):
            difference = np.uint8(difference | text[np.uint64(start + index)] ^ key_text[np.uint64(key_start + index)])
        if difference:
            return False
    return True


@kernel
def _find_entries(
    states: Array,
    buckets: Array,
    keys: Array,
    key_text: Array,
    layout: Array,
    rows: Array,
    text: Array,
    entries: Array,
    new_rows: Array,
) -> tuple[int, int]:
    """Write the entry of each of `rows` (int64 [n, word_count], into `text`) to `entries`, until the cache is full.

    `new_rows` (int64 [n]) receives the rows that created an entry. Return the counts of both. `states` is _STATE [1],
    `keys` is int64 [entry, key] into `key_text`, and `layout` is int64 [key, 2]: a word index, and whether it is TEXT.
    """
    state, new_count = states[0], 0
    for row_index, row in enumerate(rows):
        entries[row_index] = _NONE
        if row[layout[0, 0]] < 0:
            continue
        bucket = _hash_key(row, text, layout, state.hash_seed)
        for _ in range(_MAX_PROBES):
            bucket = bucket + 1 & len(buckets) - 1
            if not buckets[bucket] or _has_key(keys[buckets[bucket] - 1], key_text, row, text, layout):
                entries[row_index] = buckets[bucket] - 1
                break
        if entries[row_index] != _NONE:
            continue
        if state.entry_count == len(keys):
            return row_index, new_count
        for column in range(len(layout)):
            value = row[layout[column, 0]]
            if layout[column, 1] and value >= 0:
                if state.key_bytes + (value >> 32) > len(key_text):
                    return row_index, new_count
                copy_bytes(key_text, state.key_bytes, text, value & 0xFFFFFFFF, value >> 32)
                value, state.key_bytes = value >> 32 << 32 | state.key_bytes, state.key_bytes + (value >> 32)
            keys[state.entry_count, column] = value
        entries[row_index], new_rows[new_count] = state.entry_count, row_index
        state.entry_count, new_count = state.entry_count + 1, new_count + 1
        buckets[bucket] = state.entry_count
    return len(rows), new_count


@kernel
def _measure_values(values: Array, layout: Array, entries: Array) -> int:
    """Return the number of text bytes in the `values` (int64 [entry, column]) of `entries` (int64)."""
    size = 0
    for entry in entries:
        for column in range(len(layout) if entry != _NONE else 0):
            size += max(values[entry, column] >> 32, 0) * layout[column, 1]
    return size


@kernel
def _copy_values(
    values: Array, value_text: Array, layout: Array, entries: Array, rows: Array, text: Array, text_offset: int
) -> None:
    """Copy the `values` of `entries` to `rows`, and their texts to `text`, which will be appended at `text_offset`."""
    size = 0
    for row_index, entry in enumerate(entries):
        for column in range(len(layout) if entry != _NONE else 0):
            value = values[entry, column]
            if layout[column, 1] and value >= 0:
                copy_bytes(text, size, value_text, value & 0xFFFFFFFF, value >> 32)
                value, size = value >> 32 << 32 | text_offset + size, size + (value >> 32)
            rows[row_index, layout[column, 0]] = value
