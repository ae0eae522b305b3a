"""The sink for hosts.jsonl: a line for each inside host of an analysis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sensord import log
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.schema import Column, RecordType
from sensord.batches import DetectionResult
from sensord.capture.addresses import to_halves
from sensord.config import Config
from sensord.engine.sink import CapturePointResult
from sensord.formats.layout import TIME, Field, Layout
from sensord.formats.zeek.application_logs import build_json_field
from sensord.identity.attributes import OBSERVATION, PRESENCE, Attribute, AttributeTable
from sensord.identity.observations import is_inside_host
from sensord.identity.store import build_host
from sensord.incidents.incident import Incident
from sensord.incidents.scopes import build_networks
from sensord.jit import Array, clear_record, kernel
from sensord.sinks.base import RegisteredSink, SinkContext

_TABLE_BYTES = 14 << 20  # 262,144 hosts
_NAME_FIELDS = "macs", "hostnames", "users"
_LIST_COLUMNS = [Column(name, "vector[string]") for name in (*_NAME_FIELDS, "incidents")]
_HOST = RecordType("hosts", [Column("ip", "addr"), *_LIST_COLUMNS, Column("first", "time"), Column("last", "time")])
_TIME_FORMAT = ["Y-m-dTH:M:S.fZ"]
_FIELDS = (
    build_json_field(_HOST.get_column("ip"), '{"ip":'),
    *(build_json_field(column, f',"{column.name}":') for column in _LIST_COLUMNS),
    *(Field(TIME, name, f',"{name}_seen":"', '"', choices=_TIME_FORMAT) for name in ("first", "last")),
)


class HostSink(RegisteredSink):
    """A host is an inside address that has sent a packet. The line covers all machines that had the address."""

    def __init__(self, context: SinkContext) -> None:
        super().__init__(context)
        self._home_networks = build_networks(context.config.home_nets)
        self._presence = AttributeTable(_TABLE_BYTES, 0)
        self._attribute_tables: list[AttributeTable] = []  # of each capture point

    @classmethod
    def list_files(cls, config: Config, live: bool) -> Sequence[str]:
        return () if live else ("hosts.jsonl",)

    def write_batch(self, result: DetectionResult) -> None:
        connections = result.batch.connections
        observations = np.empty(4 * len(connections), OBSERVATION)
        count = _observe_senders(connections, self._home_networks, observations)
        self._presence.add_observations(observations[:count], np.empty(0, np.uint8))

    def end_capture_point(self, point: CapturePointResult) -> None:
        self._attribute_tables.append(point.identity.host_attributes)

    def end_analysis(self, incidents: Sequence[Incident], summary: dict[str, Any]) -> None:
        if self._presence.evicted_count:
            log.warning("hosts.jsonl is incomplete: its table was full", evicted_hosts=self._presence.evicted_count)
        entries = self._presence.entries
        entries = entries.take(np.lexsort([entries["address"][half].astype(np.uint64) for half in ("low", "high")]))
        addresses, batch = (
            entries["address"].copy(),
            RecordBatch(_HOST, np.empty(len(entries), _HOST.dtype), np.empty(0, np.uint8)),
        )
        batch.rows["ip"], batch.rows["first"], batch.rows["last"] = addresses, entries["first"], entries["last"]

        # A scan or a flood may leave very many addresses, but few distinct sets of values.
        hashes = np.sum([table.hash_values(addresses) for table in self._attribute_tables], axis=0)
        _, first_rows, host_indices = np.unique(hashes, return_index=True, return_inverse=True)
        keys = addresses[first_rows].tolist()
        hosts = [build_host("", self._find_attributes(key), self._find_attributes) for key in keys]
        for name in _NAME_FIELDS:
            batch.set_values(name, [getattr(host, name) for host in hosts], host_indices)

        incident_ids: dict[tuple[int, int], list[str]] = {}
        for incident in incidents:
            for address in dict.fromkeys([*incident.src_hosts, *incident.dst_hosts]):
                incident_ids.setdefault(to_halves(address), []).append(incident.id)
        positions = {key: position for position, key in enumerate(incident_ids, 1)}
        id_indices = np.array([positions.get(key, 0) for key in addresses.tolist()], np.int64)
        batch.set_values("incidents", [[], *incident_ids.values()], id_indices)
        lines = Layout(_HOST.dtype, _FIELDS, "}\n").render_records(batch.rows, record_text=batch.text)[0]
        self.context.get_directory().open_log("hosts.jsonl").write(lines.data)

    def _find_attributes(self, key: tuple[int, int]) -> list[Attribute]:
        return [attribute for table in self._attribute_tables for attribute in table.find_attributes(key)]


@kernel
def _observe_senders(connections: Array, home_networks: Array, observations: Array) -> int:
    """Write the start and end of `connections` (SUMMARY [n]) for each inside host that sent a packet in them.

    `observations` is OBSERVATION [4 * n], and `home_networks` is NETWORK. Return the number written.
    """
    count = 0
    for connection in connections:
        for side in range(2):
            address = connection.resp_h if side else connection.orig_h
            if (connection.resp_frames if side else connection.orig_frames) > 0 and is_inside_host(
                home_networks, address
            ):
                for is_end in range(1 + (connection.end != connection.start)):
                    observation, count = observations[count], count + 1
                    time = connection.end if is_end else connection.start
                    clear_record(observation)
                    observation.address, observation.kind, observation.time = address, PRESENCE, time
    return count
