"""Capped tables of records that have an int64 `key` and an `expiry`, the time until which a row cannot be evicted."""

from typing import NamedTuple

import numpy as np

from sensord.flows.index import HASH_BITS, NONE, allocate_index, insert_entry, probe_next, remove_entry
from sensord.jit import Array, clear_record, jit_helper, kernel

EVICTION_CANDIDATES = 8
_COUNTERS = np.dtype([(name, "i8") for name in ("row_count", "cursor", "evicted_count", "refused_count")])


class KeyedTable(NamedTuple):
    rows: np.ndarray
    hash_index: np.ndarray
    counters: np.ndarray  # _COUNTERS [1]

    @classmethod
    def allocate_table(cls, dtype: np.dtype, capacity: int) -> KeyedTable:
        return cls(np.zeros(capacity, dtype), allocate_index(capacity), np.zeros(1, _COUNTERS))

    def get_used_rows(self) -> np.ndarray:
        return self.rows[: self.counters["row_count"][0]]

    def restore_rows(self, rows: np.ndarray) -> None:
        """Fill this empty table with `rows`; beyond its capacity, with those that expire last."""
        if len(rows) > len(self.rows):
            rows = rows[np.argsort(rows["expiry"])[-len(self.rows) :]]
        self.rows[: len(rows)], self.counters["row_count"] = rows, len(rows)
        _index_keys(rows["key"].copy(), self.hash_index)


@kernel
def _index_keys(keys: Array, hash_index: Array) -> None:
    """Insert each of `keys` (int64 [row_count]) into `hash_index` (int64)."""
    for row in range(len(keys)):
        insert_entry(hash_index, keys[row] & HASH_BITS, row)


@jit_helper(forceinline=True)
def find_row(table: KeyedTable, key: int) -> int:
    """Return the index of the row with `key`, or NONE."""
    row, position = probe_next(table.hash_index, key & HASH_BITS, key & HASH_BITS)
    while row != NONE and table.rows[row].key != key:
        row, position = probe_next(table.hash_index, key & HASH_BITS, position)
    return row


@jit_helper
def reserve_row(table: KeyedTable, time: int) -> int:
    """Return the index of an unused or expired row, which keeps its content until `assign_row`, or NONE."""
    counters = table.counters[0]
    if counters.row_count < len(table.rows):
        counters.row_count += 1
        return counters.row_count - 1
    oldest = counters.cursor
    for _ in range(EVICTION_CANDIDATES):
        if table.rows[counters.cursor].expiry < table.rows[oldest].expiry:
            oldest = counters.cursor
        counters.cursor = (counters.cursor + 1) % len(table.rows)
    if table.rows[oldest].expiry > time:
        counters.refused_count += 1
        return NONE
    counters.evicted_count += 1
    remove_entry(table.hash_index, table.rows[oldest].key & HASH_BITS, oldest)
    return oldest


@jit_helper
def assign_row(table: KeyedTable, row: int, key: int) -> None:
    """Clear the reserved `row` and give it `key`."""
    clear_record(table.rows[row])
    table.rows[row].key = key
    insert_entry(table.hash_index, key & HASH_BITS, row)
