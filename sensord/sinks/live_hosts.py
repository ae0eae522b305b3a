"""The sink for the daemon's hosts.jsonl. The file is the table: each update merges the latest minute into it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from sensord.batches import DetectionResult
from sensord.capture.address_text import format_address
from sensord.capture.records import ARP
from sensord.config import Config
from sensord.engine.sink import NumberedAlert
from sensord.identity.attributes import MAX_VALUES, OBSERVATION, PRESENCE, AttributeTable
from sensord.identity.observations import is_inside_host
from sensord.identity.store import IdentityStore, build_host
from sensord.incidents.incident import Host
from sensord.jit import Array, clear_record, kernel
from sensord.sinks.base import RegisteredSink, SinkContext

FILE_NAME = "hosts.jsonl"
MAX_HOSTS = 16_384
_PRESENCE_BYTES = 1 << 20  # holds more than MAX_HOSTS
_HOSTS_PER_BATCH = 512  # an update is spread over batches, so that it does not delay capture


class _HostRow(msgspec.Struct, kw_only=True, gc=False):
    """Each sequence has the latest MAX_VALUES values, oldest first."""

    ip: str
    macs: tuple[str, ...] = ()
    hostnames: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    incidents: tuple[str, ...] = ()
    first_seen: str
    last_seen: str

    def get_priority(self) -> tuple[bool, bool, str]:
        """Return a key that sorts forged addresses first: they have no name, and are seen for an instant."""
        return (
            bool(self.macs or self.hostnames or self.users),
            self.first_seen[:16] < self.last_seen[:16],
            self.last_seen,
        )


class LiveHostSink(RegisteredSink):
    def __init__(self, context: SinkContext) -> None:
        super().__init__(context)
        assert context.identity
        self._identity = context.identity
        self._presence = AttributeTable(_PRESENCE_BYTES, 0)  # since the last update began, as are the incident ids
        self._incident_ids: dict[str, tuple[str, ...]] = {}
        self._update_steps: Iterator[None] = iter(())

    @classmethod
    def list_files(cls, config: Config, live: bool) -> Sequence[str]:
        return (FILE_NAME,) if live else ()

    def write_batch(self, result: DetectionResult) -> None:
        if len(result.batch.snapshot_indices):
            add_senders(self._presence, result.batch.flows.records, result.batch.snapshot_indices, self._identity)
        list(islice(self._update_steps, _HOSTS_PER_BATCH))

    def write_alerts(self, alerts: Sequence[NumberedAlert]) -> None:
        for incident, _, _ in alerts:
            for address in *incident.src_hosts, *incident.dst_hosts:
                if address in self._incident_ids or len(self._incident_ids) < MAX_HOSTS:
                    self._incident_ids[address] = _append_values(self._incident_ids.get(address, ()), [incident.id])

    def write_stats(self, record: Mapping[str, Any]) -> None:
        list(self._update_steps)
        self._update_steps = self._update_file()

    def close(self) -> None:
        list(self._update_steps)
        list(self._update_file())

    def _update_file(self) -> Iterator[None]:
        """Merge the recent hosts and incidents into the file. Yield after each host."""
        entries, incident_ids, directory = self._presence.entries, self._incident_ids, self.context.get_directory()
        if not (len(entries) or incident_ids):
            return
        try:
            lines = (directory.path / FILE_NAME).read_bytes().splitlines()
        except FileNotFoundError:
            lines = []
        except OSError:  # retried at the next update; replacing the file would lose its rows
            return
        self._presence, self._incident_ids = AttributeTable(_PRESENCE_BYTES, 0), {}
        rows, decoder = dict[str, _HostRow](), msgspec.json.Decoder(_HostRow)
        for line in lines:
            with suppress(ValueError):
                row = decoder.decode(line)
                rows[row.ip] = row
            yield
        attributes, addresses = self._identity.host_attributes, entries["address"].copy()
        times = (np.datetime_as_string(entries[name].astype("M8[us]"), timezone="UTC") for name in ("first", "last"))
        columns = addresses, attributes.hash_values(addresses), *times
        hosts_by_hash: dict[int, Host] = {}  # hosts behind one router or without attributes share a lookup
        for key, value_hash, first, last in zip(*(column.tolist() for column in columns), strict=True):
            if value_hash not in hosts_by_hash:
                hosts_by_hash[value_hash] = build_host("", attributes.find_attributes(key), attributes.find_attributes)
            host, ip = hosts_by_hash[value_hash], format_address(*key)
            row = rows.setdefault(ip, _HostRow(ip=ip, first_seen=first, last_seen=last))
            row.first_seen, row.last_seen = min(row.first_seen, first), max(row.last_seen, last)
            row.macs, row.users = _append_values(row.macs, host.macs), _append_values(row.users, host.users)
            row.hostnames = _append_values(row.hostnames, host.hostnames)
            yield
        for address in incident_ids.keys() & rows.keys():
            rows[address].incidents = _append_values(rows[address].incidents, incident_ids[address])
        for row in sorted(rows.values(), key=_HostRow.get_priority)[:-MAX_HOSTS] if len(rows) > MAX_HOSTS else ():
            del rows[row.ip]
        if rows:
            directory.write_file(FILE_NAME, msgspec.json.Encoder().encode_lines(rows.values()))


def add_senders(
    presence: AttributeTable, flows: np.ndarray, snapshot_indices: np.ndarray, identity: IdentityStore
) -> None:
    observations = np.empty(4 * len(snapshot_indices), OBSERVATION)
    count = _observe_senders(flows, snapshot_indices, identity.home_networks, observations)
    presence.add_observations(observations[:count], np.empty(0, np.uint8))


def _append_values(values: tuple[str, ...], new_values: Sequence[str]) -> tuple[str, ...]:
    return (*dict.fromkeys([*values, *new_values]),)[-MAX_VALUES:] if new_values else values


@kernel
def _observe_senders(flows: Array, snapshot_indices: Array, home_networks: Array, observations: Array) -> int:
    """Write the first and last time of `flows` (FLOW) at `snapshot_indices` (int64 [n]) for each inside IP sender.

    `observations` is OBSERVATION [4 * n], and `home_networks` is NETWORK. Return the number written.
    """
    count = 0
    for index in snapshot_indices:
        flow = flows[index]
        for side in range(2):
            address = flow.addresses[side]
            if flow.protocol != ARP and flow.connection.sides[side].packets and is_inside_host(home_networks, address):
                for is_last in range(1 + (flow.connection.last != flow.connection.start)):
                    observation, count = observations[count], count + 1
                    clear_record(observation)
                    observation.address, observation.kind = address, PRESENCE
                    observation.time = flow.connection.last if is_last else flow.connection.start
    return count
