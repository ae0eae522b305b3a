"""Derive plugin events from flow records, and convert connections to objects or columns."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from sensord.capture.records import ACK, ARP, SECOND, SYN, TCP
from sensord.flows import connections
from sensord.flows.records import CONNECTION, SNAPSHOT
from sensord.flows.summaries import SUMMARY
from sensord.formats.layout import INTEGER, LITERAL, SECONDS, WORD, Layout
from sensord.formats.zeek.conn_log import build_json_fields, list_conn_columns
from sensord.hooks.events import Connection
from sensord.jit import Array, kernel
from sensord.payload.signatures import Service

# In the order in which one record raises them; each has a bit.
FLOW_EVENTS = (
    "new_connection",
    "connection_established",
    "connection_attempt",
    "connection_rejected",
    "flow_scored",
    "connection_state_remove",
)
NEW, ESTABLISHED, ATTEMPT, REJECTED, SCORED, REMOVED = (1 << bit for bit in range(len(FLOW_EVENTS)))


class ConnectionEventTracker:
    def __init__(self, flow_capacity: int) -> None:
        self._raised_bits = np.zeros(flow_capacity, np.uint8)

    def find_events(self, flows: np.ndarray) -> np.ndarray:
        """Return the bit mask of the events that each record raises."""
        events = np.zeros(len(flows), np.uint8)
        _find_events(flows, self._raised_bits, events)
        return events


@kernel
def _find_events(flows: Array, raised_bits: Array, events: Array) -> None:
    """Write the event bits of `flows` (FLOW [n]) to `events` (uint8 [n]).

    `raised_bits` (uint8 [flow_capacity]) holds the events that each table entry has already raised.
    """
    for row_index in range(len(flows)):
        flow = flows[row_index]
        if flow.protocol == ARP:
            continue
        connection, state_bits = flow.connection, NEW
        if flow.record_flags & SNAPSHOT and connection.snapshot_count == 1:
            raised_bits[flow.table_index] = 0
        if flow.protocol == TCP:
            state = connections.get_conn_state(flow)
            state_bits |= ESTABLISHED * (connection.sides[1 - connection.originator].flags & (SYN | ACK) == SYN | ACK)
            state_bits |= ATTEMPT * (state == connections.S0 and flow.record_flags & CONNECTION != 0)
            state_bits |= REJECTED * (state == connections.REJ)
        events[row_index] = (
            state_bits & ~raised_bits[flow.table_index]
            | SCORED * (flow.record_flags & SNAPSHOT != 0)
            | REMOVED * (flow.record_flags & CONNECTION != 0)
        )
        raised_bits[flow.table_index] |= state_bits


class ConnectionConverter:
    """Converts summaries to objects and columns. Objects are decoded from JSON, which is fastest."""

    def __init__(self, services: Sequence[Service]) -> None:
        columns = list_conn_columns(services)
        self.columns = {
            name.removeprefix("id."): (kind, field) for name, kind, field in columns if field.kind != LITERAL
        }
        members = [
            field._replace(before=field.before.replace('"id.orig_h"', '"id":{"orig_h"').replace("id.", ""))
            for field in build_json_fields(columns)
        ]
        members = [field._replace(after="}") if field.source == "resp_p" else field for field in members]
        self._layout, self._decoder = Layout(SUMMARY, members, "}\n"), msgspec.json.Decoder(Connection)

    def to_objects(self, summaries: np.ndarray) -> list[Connection]:
        return self._decoder.decode_lines(self._layout.render_records(summaries)[0].data)

    def to_column(self, summaries: np.ndarray, name: str) -> np.ndarray:
        if name not in self.columns:
            raise KeyError(f"no column {name!r}; there are {', '.join(self.columns)}")
        kind, field = self.columns[name]
        if field.kind in (INTEGER, SECONDS):
            numbers = np.maximum(summaries[field.source], 0)
            return numbers / SECOND if field.kind == SECONDS else numbers
        if field.kind == WORD:
            return np.array([False, True] if kind == "bool" else field.choices)[summaries[field.source]]
        return np.array(Layout(SUMMARY, [field]).render_records(summaries)[0].tobytes().decode().splitlines(), str)


class FlowBatch:
    """Connections as columns. `batch["orig_bytes"]` is a NumPy array, as is every other field of a `Connection`."""

    def __init__(self, summaries: np.ndarray, converter: ConnectionConverter) -> None:
        self._summaries, self._converter = summaries, converter

    def __len__(self) -> int:
        return len(self._summaries)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._converter.to_column(self._summaries, name)

    def get_addresses(self, name: str) -> np.ndarray:
        """Return `orig_h` or `resp_h` as uint64 [n, 2]: the high and low half. IPv4 is mapped to ::ffff:0:0/96."""
        return np.ascontiguousarray(self._summaries[name]).view(np.uint64).reshape(-1, 2)

    def connections(self, rows: Any = slice(None)) -> list[Connection]:
        """Return the `rows` (a mask, indices or a slice) as objects."""
        return self._converter.to_objects(np.ascontiguousarray(self._summaries[rows]))
