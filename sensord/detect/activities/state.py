"""The base class of detectors that keep a Python record for each activity, in capped tables."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import msgspec
import numpy as np

from sensord.detect.detector import Detector
from sensord.storage.tensor_file import Section


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True):
    expiry_time: int = 0

    def get_weight(self) -> int:
        """Return how much evidence the entry holds. A full table evicts the lowest weights."""
        return 0


class EntryTable[Value: Entry]:
    def __init__(self, entry_type: type[Value], capacity: int, timeout: int) -> None:
        """An entry expires `timeout` microseconds after the last `touch_entry`."""
        self._entry_type, self._capacity, self._timeout = entry_type, capacity, timeout
        self.entries: dict[str, Value] = {}
        self.evicted_count = 0

    def __iter__(self) -> Iterator[Value]:
        return iter(self.entries.values())

    def find_entry(self, key: str, now: int) -> Value | None:
        entry = self.entries.get(key)
        return entry if entry is not None and entry.expiry_time > now else None

    def touch_entry(self, key: str, now: int) -> Value:
        """Return the entry with `key`, which is created if necessary, and restart its timeout."""
        entry, expiry_time = self.entries.get(key), now + self._timeout
        if entry is None or entry.expiry_time <= now:
            if len(self.entries) >= self._capacity:
                self._evict_entries(now)
            entry = self.entries[key] = self._entry_type()
        if entry.expiry_time < expiry_time:
            entry.expiry_time = expiry_time
        return entry

    def _evict_entries(self, now: int) -> None:
        """Remove the expired entries, and others until a quarter of the table is free."""
        current = [item for item in self.entries.items() if item[1].expiry_time > now]
        current.sort(key=lambda item: (item[1].get_weight(), item[1].expiry_time))
        self.entries = dict(current[-self._capacity * 3 // 4 :])
        self.evicted_count += len(current) - len(self.entries)

    def decode_entries(self, content: np.ndarray) -> dict[str, Value]:
        return msgspec.msgpack.decode(content.tobytes(), type=dict[str, self._entry_type])  # type: ignore[name-defined]


class TableDetector(Detector):
    table_names: ClassVar[tuple[str, ...]]  # of its `EntryTable` attributes

    def _get_tables(self) -> Mapping[str, EntryTable[Any]]:
        return {name: getattr(self, name) for name in self.table_names}

    def get_counters(self) -> dict[str, int]:
        return {f"evicted_{name}": table.evicted_count for name, table in self._get_tables().items()}

    def save_state(self) -> Section:
        tables = self._get_tables().items()
        return {}, {name: np.frombuffer(msgspec.msgpack.encode(table.entries), np.uint8) for name, table in tables}

    def restore_state(self, section: Section) -> None:
        decoded = [(table, table.decode_entries(section[1][name])) for name, table in self._get_tables().items()]
        for table, entries in decoded:
            table.entries = entries
