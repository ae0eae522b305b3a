"""A streaming GROUP BY over application records, in bounded memory and with one kernel call for each batch."""

import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.heap import ITEM_SEPARATOR, copy_bytes
from sensord.analyzers.schema import Column, RecordType
from sensord.capture.addresses import mix_hash
from sensord.capture.wire import read_integer
from sensord.jit import Array, Record, jit_helper, kernel

MAX_TEXT_BYTES = 1024  # of one stored value; the rest is cut
MAX_MEMBERS = 50_000  # counted in one group
EARLY_FACTOR = 16  # a pair may have this many times its groups, while less than that fraction of the table is used
_MEAN_TEXT_BYTES = 400  # of a stored row, for which there is room
_PAIR_COLUMNS = "id.orig_h", "id.resp_h", "id.resp_p"
_GROUP = np.dtype([(name, "i8") for name in ("count", "member_count", "first", "last")])
_STATE_FIELDS = "seed max_per_pair time_word filter_word group_count member_count text_size refused_count"
_STATE = np.dtype([(name, "i8") for name in _STATE_FIELDS.split()])
_NO_KEYS = np.empty(0, np.int64)


class _Tables(NamedTuple):
    state: np.ndarray  # _STATE [1]
    groups: np.ndarray  # _GROUP [capacity]
    rows: np.ndarray  # int64 [capacity, word_count]: the stored rows, whose TEXTs are in `text` (uint8)
    text: np.ndarray
    # Hash tables, at most half full: int64 [2**n, 2], with a key and a value in each row
    group_indices: np.ndarray
    members: np.ndarray
    pair_counts: np.ndarray
    # int64 [k, 2]: the index of a word in a source row, and whether it is a TEXT
    pair_words: np.ndarray
    key_words: np.ndarray
    member_words: np.ndarray
    stored_words: np.ndarray
    stored_indices: np.ndarray  # int64 [k]: of `stored_words` in a stored row
    filter_hashes: np.ndarray  # int64


class RecordGroups:
    """Counts the rows of each distinct `key`, and stores `key` and `extra` of its first row.

    `key`, `extra` and `member` are column names, separated by spaces. The distinct values of `member` are counted in
    each group, and `member_capacity` in all. With `max_per_pair`, the client, server and port are part of the key, and
    have at most that many groups. `row_filter` is a text column, and the values that its first item may have.
    Both capacities are powers of two.
    """

    def __init__(
        self,
        source: RecordType,
        capacity: int,
        key: str,
        extra: str = "",
        *,
        member: str = "",
        member_capacity: int = 1,
        max_per_pair: int = 0,
        row_filter: tuple[str, Collection[str]] = ("", ()),
    ) -> None:
        names = f"{key} {extra}".split()
        counters = Column("count", "count"), Column("member_count", "count"), Column("last", "time")
        record_type = RecordType(source.path, [*map(source.get_column, names), *counters])
        rows, text = np.empty(capacity, record_type.dtype), np.empty(capacity * _MEAN_TEXT_BYTES, np.uint8)
        self._stored, state = RecordBatch(record_type, rows, text), np.zeros(1, _STATE)
        state["seed"], state["max_per_pair"] = secrets.randbits(63), max_per_pair
        state["time_word"], state["filter_word"] = _locate_words(source, ["ts", row_filter[0] or "ts"])[:, 0]
        sizes, stored = (capacity, member_capacity, capacity if max_per_pair else 1), [*_PAIR_COLUMNS, *names]
        word_lists = _PAIR_COLUMNS if max_per_pair else (), key.split(), member.split(), stored
        self._tables = _Tables(
            *(state, np.empty(capacity, _GROUP), _view_words(rows), text),
            *(np.zeros((2 * size, 2), np.int64) for size in sizes),
            *(_locate_words(source, each) for each in word_lists),
            _locate_words(record_type, stored)[:, 0].copy(),
            np.array([_hash_value(np.frombuffer(bytearray(each, "utf-8"), np.uint8)) for each in row_filter[1]], "i8"),
        )  # type: ignore[call-arg]

    @property
    def refused_count(self) -> int:
        """The number of rows that opened no group, or were not counted as members, because a table was full."""
        return int(self._tables.state["refused_count"][0])

    def add_records(self, batch: RecordBatch, keys: np.ndarray = _NO_KEYS) -> None:
        """`keys` (int64) replaces the hash of each row's `key`. A row is skipped if that is 0, as for empty text."""
        _add_rows(self._tables, _view_words(np.ascontiguousarray(batch.rows)), get_writable_text(batch), keys)

    def get_groups(self) -> RecordBatch:
        """Return the stored rows. Of the implicit columns, they have `ts` and the _PAIR_COLUMNS."""
        groups = self._tables.groups[: self._tables.state["group_count"][0]]
        rows = self._stored.rows[: len(groups)]
        for field, source in ("ts", "first"), ("last", "last"), ("count", "count"), ("member_count", "member_count"):
            rows[field] = groups[source]
        return RecordBatch(self._stored.record_type, rows, self._stored.text)


def get_writable_text(batch: RecordBatch) -> np.ndarray:
    """Return `batch.text` with the one array type for which the kernels are compiled."""
    return batch.text if batch.text.flags.carray else batch.text.copy()


def _view_words(rows: np.ndarray) -> np.ndarray:
    return np.frombuffer(rows if rows.flags.writeable else rows.copy(), np.int64).reshape(-1, rows.itemsize // 8)


def _locate_words(record_type: RecordType, names: Sequence[str]) -> np.ndarray:
    fields = dict(record_type.dtype.fields or {})
    words = [
        (fields[column.field][1] // 8 + half, column.is_text)
        for column in map(record_type.get_column, names)
        for half in range(column.dtype.itemsize // 8)
    ]
    return np.array(words, np.int64).reshape(-1, 2)


@jit_helper
def _hash_bytes(state: int, text: Array, start: int, size: int) -> int:
    for offset in range(start, start + size - 7, 8):
        state = (state ^ state >> 29 ^ read_integer(text, offset, 8, False)) * -0x61C8864680B583EB
    return mix_hash(state ^ read_integer(text, start + size - size % 8, size % 8, False)) + 1


@kernel
def _hash_value(text: Array) -> int:
    """Return the hash of `text` (uint8), as `_passes_filter` computes it."""
    return _hash_bytes(np.int64(0), text, np.int64(0), len(text))


@jit_helper(forceinline=True)
def _passes_filter(hashes: Array, text: Array, word: int) -> bool:
    start, size = word & 0xFFFFFFFF, 0
    while size < word >> 32 and text[start + size] != ITEM_SEPARATOR:
        size += 1
    value, is_listed = _hash_bytes(np.int64(0), text, start, size), False
    for index in range(len(hashes)):
        is_listed |= hashes[index] == value
    return is_listed


@jit_helper
def _hash_words(state: int, words: Array, row: int, word_indices: Array, text: Array) -> int:
    """Continue the hash `state` with some words of `words[row]`. Missing or empty text leaves it unchanged."""
    for index in range(len(word_indices)):
        word = words[row, word_indices[index, 0]]
        if not word_indices[index, 1]:
            state = mix_hash(state ^ word) + 1
        elif word >> 32 > 0:
            state = _hash_bytes(state, text, word & 0xFFFFFFFF, min(word >> 32, MAX_TEXT_BYTES))
    return state


@jit_helper(forceinline=True)
def _find_slot(table: Array, key: int) -> int:
    """Return the row of `table` that has the odd `key`, or else the empty row in which it belongs."""
    slot = key >> 1 & len(table) - 1
    while table[slot, 0] and table[slot, 0] != key:
        slot = slot + 1 & len(table) - 1
    return slot


@kernel
def _add_rows(tables: _Tables, words: Array, text: Array, keys: Array) -> None:
    """Add `words` (int64 [n, word_count]), whose TEXTs are in `text` (uint8). `keys` is int64 [n], or empty."""
    state = tables.state[0]
    for row in range(len(words)):
        if len(tables.filter_hashes) and not _passes_filter(tables.filter_hashes, text, words[row, state.filter_word]):
            continue
        pair = _hash_words(np.int64(0), words, row, tables.pair_words, text)
        key = keys[row] if len(keys) else _hash_words(pair, words, row, tables.key_words, text)
        if not key:
            continue
        key, time = mix_hash(key ^ state.seed) | 1, words[row, state.time_word]
        slot = _find_slot(tables.group_indices, key)
        if not tables.group_indices[slot, 0]:
            pair = mix_hash(pair ^ state.seed) | 1
            pair_slot = _find_slot(tables.pair_counts, pair)
            factor = EARLY_FACTOR if state.group_count * EARLY_FACTOR < len(tables.groups) else 1
            if 0 < state.max_per_pair * factor <= tables.pair_counts[pair_slot, 1]:
                continue
            if state.group_count == len(tables.groups):
                state.refused_count += 1
                continue
            tables.pair_counts[pair_slot, 0] = pair
            tables.pair_counts[pair_slot, 1] += 1
            tables.group_indices[slot, 0], tables.group_indices[slot, 1] = key, state.group_count
            _store_row(tables, state, words, row, text)
        group = tables.groups[tables.group_indices[slot, 1]]
        group.count += 1
        group.first, group.last = min(group.first, time), max(group.last, time)
        if len(tables.member_words) and group.member_count < MAX_MEMBERS:
            _add_member(tables.members, state, group, _hash_words(key, words, row, tables.member_words, text) | 1)


@jit_helper(forceinline=True)
def _add_member(members: Array, state: Record, group: Record, member: int) -> None:
    slot = _find_slot(members, member)
    if not members[slot, 0] and 2 * state.member_count >= len(members):
        state.refused_count += 1
    elif not members[slot, 0]:
        members[slot, 0] = member
        group.member_count += 1
        state.member_count += 1


@jit_helper(forceinline=True)
def _store_row(tables: _Tables, state: Record, words: Array, row: int, text: Array) -> None:
    """Open a group. A text is cut, at a character boundary, to MAX_TEXT_BYTES or to the room that is left."""
    group, time = tables.groups[state.group_count], words[row, state.time_word]
    group.count, group.member_count, group.first, group.last = 0, 0, time, time
    for index in range(len(tables.stored_words)):
        word = words[row, tables.stored_words[index, 0]]
        if tables.stored_words[index, 1] and word >> 32 > 0:
            start, size = word & 0xFFFFFFFF, min(word >> 32, MAX_TEXT_BYTES, len(tables.text) - state.text_size)
            while 0 < size < word >> 32 and text[start + size] & 0xC0 == 0x80:
                size -= 1
            copy_bytes(tables.text, state.text_size, text, start, size)
            word, state.text_size = size << 32 | state.text_size, state.text_size + size
        tables.rows[state.group_count, tables.stored_indices[index]] = word
    state.group_count += 1
