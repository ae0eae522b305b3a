"""The table of channels: flow records and application records in, the channels that are due for scoring out."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.capture.records import SECOND
from sensord.channels import extraction, traits
from sensord.channels.events import EventRing
from sensord.channels.keyed import KeyedTable
from sensord.channels.margins import store_margins
from sensord.channels.names import NameTables
from sensord.channels.observations import DELAYED
from sensord.channels.openings import OPENING, extract_opening_events
from sensord.channels.popularity import load_popularity_tables
from sensord.channels.records import CHANNEL, HOST, LISTED_SERVERS, OBSERVATION, OPEN_CONNECTION
from sensord.channels.updates import ChannelState, add_flow_records, rebuild_sketch
from sensord.config import Limits
from sensord.flows.records import CONNECTION
from sensord.payload.signatures import ENCRYPTED, UNKNOWN
from sensord.storage.structured_arrays import join_fields, split_fields

DEFAULT_CAPACITY = Limits().channels
MIN_TABLE_ROWS = 1 << 15  # of the tables and rings whose size follows the capacity
LOG_DELAY, MAX_DELAYED_ROWS = 30 * SECOND, 1 << 14
CHUNK_ROWS = 2048  # of each array of channels that is returned
_EXTRACTORS = {
    "http": extraction.extract_http_events,
    "ssl": extraction.extract_tls_events,
    "ftp": extraction.extract_ftp_events,
    "smtp": extraction.extract_smtp_events,
}
RECORD_PATHS = ("dns", *_EXTRACTORS)
_INDEX_RANGES = {"contact_count": (1, 1 << 30), "ended_count": (0, 1 << 30), "server_count": (1, LISTED_SERVERS)}


class ChannelInput(NamedTuple):
    flows: np.ndarray  # FLOW
    services: np.ndarray  # int16, parallel to `flows`
    records: Mapping[str, RecordBatch]  # by log path
    openings: np.ndarray  # OPENING
    log_time: int | None = None  # from logs: the time up to which all rows have been read


class ChannelTable:
    """`service_names` are those of `Signatures.services`, and `name_weights` those of `names.score_label`."""

    def __init__(
        self, service_names: Sequence[str], name_weights: np.ndarray, capacity: int = DEFAULT_CAPACITY
    ) -> None:
        popularity = load_popularity_tables()
        self._tables = NameTables(popularity.suffixes, popularity.domains, name_weights.astype(np.float32))
        self._service_traits = np.array([*map(traits.get_service_trait, service_names)])
        self._service_traits[[UNKNOWN, ENCRYPTED]] = traits.UNKNOWN_SERVICE
        size = max(1 << (capacity - 1).bit_length(), MIN_TABLE_ROWS)
        self._delayed_rows: deque[tuple[np.ndarray, np.ndarray]] = deque()  # FLOW and services, in order of time
        self._margins = np.zeros(capacity)
        self._state = ChannelState(
            KeyedTable.allocate_table(CHANNEL, capacity),
            KeyedTable.allocate_table(HOST, size // 2),
            KeyedTable.allocate_table(OPEN_CONNECTION, size // 2),
            EventRing.allocate_ring(size),
            EventRing.allocate_ring(size // 2),
            np.zeros(8 * size, np.int32),
            np.zeros(size // 2, np.int32),
            np.zeros(1, OBSERVATION),
            np.zeros(1, OPEN_CONNECTION),
        )

    @property
    def channels(self) -> np.ndarray:
        """A view of all channels (CHANNEL)."""
        return self._state.channels.get_used_rows()

    @property
    def margins(self) -> np.ndarray:
        """The last value that `set_margins` gave to each of `channels`. Margins are not part of `to_arrays`."""
        return self._margins[: len(self.channels)]

    def set_margins(self, channels: np.ndarray, margins: np.ndarray) -> None:
        """Store the `margins` of `channels`, which `add_batch` or `flush_channels` has yielded."""
        store_margins(self._state.channels, channels, margins.astype(np.float64), self._margins)

    @property
    def network_time(self) -> int:
        """The network time of the last update of any channel."""
        return int(self.channels["update_time"].max(initial=0))

    def get_counters(self) -> dict[str, int]:
        """Return the number of channels, and of the rows that were evicted or refused because a table was full."""
        channels, hosts = self._state.channels.counters[0], self._state.hosts.counters[0]
        return {
            "channels": int(channels["row_count"]),
            "evicted_channels": int(channels["evicted_count"]),
            "refused_channels": int(channels["refused_count"]),
            "refused_hosts": int(hosts["refused_count"]),
        }

    def add_batch(self, batch: ChannelInput) -> Iterator[np.ndarray]:
        """Add `batch`. Yield copies of the channels (CHANNEL) as they fall due for scoring."""
        if len(batch.openings):
            extract_opening_events(batch.openings, self._state.events)
        for path in RECORD_PATHS:
            if records := batch.records.get(path):
                self._extract_events(path, records)
        if batch.log_time is None:
            yield from self._add_flows(batch.flows, batch.services)
        else:
            yield from self._add_log_rows(batch.flows, batch.services, batch.log_time)

    def _extract_events(self, path: str, records: RecordBatch) -> None:
        rows, text = (np.require(array, requirements=["C", "W"]) for array in (records.rows, records.text))
        if path == "dns":
            extraction.extract_dns_events(rows, text, self._state.events, self._state.answers, self._tables)
        else:
            _EXTRACTORS[path](rows, text, self._state.events)

    def load_kernels(self) -> None:
        """Call the kernel of each record type without rows, so that none is compiled or loaded during a capture."""
        extract_opening_events(np.empty(0, OPENING), self._state.events)
        for path in RECORD_PATHS:
            self._extract_events(path, RecordBatch.from_dicts(RECORD_TYPES[path], []))

    def _add_log_rows(self, flows: np.ndarray, services: np.ndarray, log_time: int) -> Iterator[np.ndarray]:
        """Add each connection LOG_DELAY after its start, when its first application records have been read."""
        ended = np.flatnonzero(flows["record_flags"] & CONNECTION)
        flows, services = flows.take(ended), services[ended]
        flows["record_flags"] |= DELAYED
        flows["network_time"] += LOG_DELAY
        if len(flows):
            self._delayed_rows.append((flows, services))
        excess_count = sum(len(flows) for flows, _ in self._delayed_rows) - MAX_DELAYED_ROWS
        while self._delayed_rows:
            flows, services = self._delayed_rows.popleft()
            count = min(max(int(flows["network_time"].searchsorted(log_time)), excess_count), len(flows))
            yield from self._add_flows(flows[:count], services[:count])
            if count < len(flows):
                self._delayed_rows.appendleft((flows[count:], services[count:]))
                return
            excess_count -= count

    def _add_flows(self, flows: np.ndarray, services: np.ndarray) -> Iterator[np.ndarray]:
        state, start = self._state, 0
        while start < len(flows):
            due = np.empty(CHUNK_ROWS, CHANNEL)
            start, count = add_flow_records(state, self._tables, flows, services, self._service_traits, start, due)
            if count:
                yield due[:count]

    def flush_channels(self) -> Iterator[np.ndarray]:
        """Yield copies of the channels that were updated after they last fell due, in the order of their updates."""
        channels = self.channels
        rows = np.flatnonzero(channels["has_news"])
        rows = rows[np.argsort(channels["update_time"][rows], kind="stable")]
        channels["has_news"][rows] = False
        for start in range(0, len(rows), CHUNK_ROWS):
            yield channels.take(rows[start : start + CHUNK_ROWS])

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return a copy of each field of the channels and hosts, as plain numeric arrays."""
        tables = {"channels": self.channels, "hosts": self._state.hosts.get_used_rows()}
        return {key: array for name, rows in tables.items() for key, array in split_fields(name, rows).items()}

    def restore_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Fill this empty table from the result of `to_arrays`."""
        self._state.channels.restore_rows(join_channel_fields("channels", arrays))
        self._state.hosts.restore_rows(join_fields("hosts", arrays, HOST))
        rebuild_sketch(self.channels, self._state.channel_counts)


def join_channel_fields(prefix: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Invert `split_fields` for channels. Raise ValueError if a value that kernels use as an index is out of range."""
    rows = join_fields(prefix, arrays, CHANNEL)
    for name, (low, high) in _INDEX_RANGES.items():
        if not ((low <= rows[name]) & (rows[name] <= high)).all():
            raise ValueError(f"{prefix}.{name} has a value outside {low} to {high}")
    return rows
