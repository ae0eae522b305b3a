"""The latest MACs of each IPv4 address, and the latest addresses of each MAC. Both are integers here."""

from collections.abc import Mapping

import numpy as np

from sensord.capture.addresses import mix_hash
from sensord.capture.records import SECOND
from sensord.channels.events import NEVER
from sensord.channels.keyed import KeyedTable, assign_row, find_row, reserve_row
from sensord.flows.index import NONE
from sensord.jit import Array, jit_helper, kernel

MAX_ENTRIES = 1 << 16  # addresses and MACs together
MAX_LISTED = 4  # MACs of an address, and addresses of a MAC
BINDING_TIMEOUT = 3600 * SECOND
# The columns of a matrix of bindings; the caller may append others.
TIME, VLAN, MAC, ADDRESS = range(4)
_ENTRY = np.dtype([("key", "i8"), ("expiry", "i8"), ("time", "i8"), ("count", "i8"), ("values", "i8", MAX_LISTED)])


class BindingTable:
    def __init__(self) -> None:
        self._table = KeyedTable.allocate_table(_ENTRY, MAX_ENTRIES)
        self.evicted_count = 0  # before BINDING_TIMEOUT

    def add_bindings(self, bindings: np.ndarray) -> None:
        """Add `bindings`, int64 [n, column_count], in order."""
        self.evicted_count += _add_bindings(*self._table, bindings)

    def list_values(self, vlan: int, column: int, value: int, now: int) -> list[int]:
        """Return what has been bound to `value`, a MAC or an ADDRESS according to `column`. The latest is last."""
        row = _find_entry(*self._table, vlan, column, value)
        entry = self._table.rows[row]
        is_current = row != NONE and now < entry["time"] + BINDING_TIMEOUT
        return entry["values"][: entry["count"]].tolist() if is_current else []

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"bindings": self._table.get_used_rows().view(np.int64).copy()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> BindingTable:
        rows, bindings = arrays["bindings"].astype(np.int64).view(_ENTRY), cls()
        rows["count"] = rows["count"].clip(0, MAX_LISTED)
        bindings._table.restore_rows(rows)
        return bindings


@jit_helper(forceinline=True)
def _compute_key(vlan: int, column: int, value: int) -> int:
    return mix_hash(column << 60 | (vlan & 0xFFF) << 48 | value)


@kernel
def _find_entry(rows: Array, hash_index: Array, counters: Array, vlan: int, column: int, value: int) -> int:
    """Return the index in `rows` (_ENTRY) of the entry of `value`, or NONE. The arrays are a KeyedTable's."""
    return find_row(KeyedTable(rows, hash_index, counters), _compute_key(vlan, column, value))


@kernel
def _add_bindings(rows: Array, hash_index: Array, counters: Array, bindings: Array) -> int:
    """Add `bindings` (int64 [n, column_count]) to a KeyedTable of _ENTRY. Return how many live entries are evicted."""
    table, evicted_count = KeyedTable(rows, hash_index, counters), 0
    for binding in bindings:
        time = binding[TIME]
        for column in MAC, ADDRESS:
            key, value = _compute_key(binding[VLAN], column, binding[column]), binding[MAC + ADDRESS - column]
            row = find_row(table, key)
            if row == NONE:
                row = reserve_row(table, NEVER)
                evicted_count += rows[row].count > 0 and time < rows[row].time + BINDING_TIMEOUT
                assign_row(table, row, key)
            entry, kept_count = rows[row], 0
            for index in range(entry.count if time < entry.time + BINDING_TIMEOUT else 0):
                if entry.values[index] != value:
                    entry.values[kept_count] = entry.values[index]
                    kept_count += 1
            if kept_count == MAX_LISTED:
                kept_count -= 1
                for index in range(kept_count):
                    entry.values[index] = entry.values[index + 1]
            entry.values[kept_count], entry.count, entry.time = value, kept_count + 1, max(entry.time, time)
            entry.expiry = entry.time + entry.count * BINDING_TIMEOUT  # a flood evicts shared addresses last
    return evicted_count
