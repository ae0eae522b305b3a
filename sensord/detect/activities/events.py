"""The few rows of a batch that a detector reads in Python, and the totals of an activity that they form."""

import socket
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from msgspec import field

from sensord.analyzers.batches import RecordBatch
from sensord.capture.addresses import to_address
from sensord.capture.records import TCP
from sensord.detect.activities.state import Entry
from sensord.detect.findings import Fact, Finding
from sensord.jit import Array, kernel
from sensord.util.text import escape_unprintable

MAX_TARGETS = 100  # of an activity
MAX_NAME_LENGTH = 64  # of a user, file or service name that is kept


class Event(NamedTuple):
    """One row. `kind` is its log's path, or a name that the detector gives to connections."""

    network_time: int
    time: int
    kind: str
    src: str
    src_port: int
    dst: str
    dst_port: int
    connection_id: int
    values: tuple[Any, ...]

    @property
    def content(self) -> tuple[Any, ...]:
        """`kind`, then `values`: the subject of a `match` statement."""
        return self.kind, *self.values


@lru_cache(4096)
def format_address(halves: tuple[int, int]) -> str:
    high, low = halves
    if high == 0 and low >> 32 == 0xFFFF:  # `ipaddress` takes ten times as long
        return socket.inet_ntoa((low & 0xFFFFFFFF).to_bytes(4))
    return str(to_address(high, low))


def shorten_name(name: str | None) -> str:
    return escape_unprintable(name or "", MAX_NAME_LENGTH)


def match_text(records: RecordBatch, column: str, predicate: Any) -> np.ndarray:
    """Return bool [n]: whether the text in `column` is present and satisfies `predicate`."""
    values, value_indices = records.get_distinct_values(column)
    return np.array([value is not None and bool(predicate(value)) for value in values], np.bool_)[value_indices]


def read_record_events(records: RecordBatch, mask: np.ndarray | slice, *columns: str) -> Iterator[Event]:
    """Yield the rows that `mask` selects, with the values of `columns`."""
    selected = records[mask]
    if not len(rows := selected.rows):
        return
    times = np.maximum(rows["ts"], 0)
    yield from _build_events(
        np.maximum(rows["sequence"], times),
        times,
        records.record_type.path,
        (rows["orig_h"], rows["orig_p"], rows["resp_h"], rows["resp_p"]),
        np.maximum(rows["connection_id"], 0),
        map(selected.get_values, columns),
    )


def build_port_mask(*ports: int) -> np.ndarray:
    mask = np.zeros(1 << 16, np.bool_)
    mask[[*ports]] = True
    return mask


def select_exchanges(flows: np.ndarray, indices: np.ndarray, port_mask: np.ndarray) -> np.ndarray:
    """Return the `indices` of the `flows` (FLOW) that have payload in both directions, and a port of `port_mask`."""
    selected = np.empty_like(indices)
    return selected[: _select_exchanges(flows, indices, port_mask, selected)]


@kernel
def _select_exchanges(flows: Array, indices: Array, port_mask: Array, selected: Array) -> int:
    """Fill the start of `selected` (int64 [n]) from `indices` (int64 [n]), and return its length."""
    count = 0
    for index in indices:
        flow = flows[index]
        if port_mask[flow.ports[1]] and flow.connection.sides[0].payload_bytes > 0:
            selected[count] = index
            count += flow.connection.sides[1].payload_bytes > 0
    return count


def read_connection_events(flows: np.ndarray, summaries: np.ndarray, kind: str) -> Iterator[Event]:
    """Yield an event for each of `flows` (FLOW [n]) and `summaries` (SUMMARY [n]), with its bytes sent and received."""
    endpoints = tuple(summaries[name] for name in ("orig_h", "orig_p", "resp_h", "resp_p"))
    sizes = (summaries[name].tolist() for name in ("orig_bytes", "resp_bytes"))
    return _build_events(flows["network_time"], summaries["start"], kind, endpoints, summaries["id"], sizes)


def _build_events(
    network_times: np.ndarray,
    times: np.ndarray,
    kind: str,
    endpoints: tuple[np.ndarray, ...],
    connection_ids: np.ndarray,
    columns: Iterable[list[Any]],
) -> Iterator[Event]:
    fields = (array.tolist() for array in (network_times, times, *endpoints, connection_ids))
    for network_time, time, src, src_port, dst, dst_port, connection_id, *values in zip(*fields, *columns, strict=True):
        source, target = (format_address(src), max(src_port, 0)), (format_address(dst), max(dst_port, 0))
        yield Event(network_time, time, kind, *source, *target, connection_id, tuple(values))


def sort_events(events: Iterable[Event]) -> list[Event]:
    return sorted(events, key=lambda event: event[:8])


def append_distinct[Item](items: list[Item], item: Item, max_length: int) -> bool:
    """Append `item` unless it is present or `items` has `max_length`. Return whether it was appended."""
    if is_appended := len(items) < max_length and item not in items:
        items.append(item)
    return is_appended


class Activity(Entry, kw_only=True, omit_defaults=True):
    """The totals of one source's events, and its latest connection to the first target."""

    src: str = ""
    targets: list[str] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)  # at most four
    src_port: int = 0
    dst_port: int = 0
    connection_id: int = 0
    last_connection_id: int = 0
    connection_count: int = 0  # consecutive events of one connection count once
    first_seen: int = 0
    last_seen: int = 0
    event_count: int = 0
    reported_count: int = 0  # `event_count` at the last finding; 0 if there was none
    reported_target_count: int = 0

    def get_weight(self) -> int:
        return self.event_count

    def add_event(self, event: Event) -> None:
        self.first_seen = min(self.first_seen, event.time) if self.src else event.time
        self.src, self.last_seen = event.src, max(self.last_seen, event.time)
        self.event_count += 1
        self.connection_count += not event.connection_id or event.connection_id != self.last_connection_id
        self.last_connection_id = event.connection_id
        append_distinct(self.targets, event.dst, MAX_TARGETS)
        append_distinct(self.ports, event.dst_port, 4)
        if event.dst == self.targets[0]:
            self.src_port, self.dst_port, self.connection_id = event.src_port, event.dst_port, event.connection_id

    @property
    def has_grown(self) -> bool:
        """Whether it has doubled or gained a target since its last finding."""
        return self.event_count >= 2 * self.reported_count or len(self.targets) > self.reported_target_count

    def build_finding(self, texts: Iterable[str], **fields: Any) -> Finding:
        """Return a finding with the evidence `texts` and further `fields`, and record it as reported."""
        self.reported_count, self.reported_target_count = self.event_count, len(self.targets)
        totals: dict[str, Any] = {
            "first_seen": self.first_seen,
            "last_seen": self.last_seen,
            "src": self.src,
            "dst": self.targets[0],
            "dst_hosts": tuple(self.targets[1:]),
            "dst_count": len(self.targets),
            "src_port": self.src_port,
            "dst_port": self.dst_port,
            "port_count": len(self.ports),
            "protocol": TCP,
            "flow_count": self.connection_count,
            "connection_id": self.connection_id,
        }
        return Finding(evidence=tuple(map(Fact, texts)), **totals | fields)
