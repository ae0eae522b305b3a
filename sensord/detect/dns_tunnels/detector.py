"""The detector of DNS tunnels and of exfiltration in DNS names."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.capture.addresses import to_address
from sensord.capture.records import SECOND
from sensord.channels.popularity import load_popularity_tables
from sensord.detect.detector import Detector, DetectorContext, TrafficBatch
from sensord.detect.dns_tunnels.volumes import IDLE_TIMEOUT, MIN_LEVEL, create_tables, update_volumes
from sensord.detect.findings import Fact, Finding, validate_finding
from sensord.storage.structured_arrays import KEY_ONLY, restore_slots, split_slots
from sensord.storage.tensor_file import Section
from sensord.util.text import escape_unprintable, format_count, format_duration

_MIN_CONFIDENCE, _MAX_CONFIDENCE = 0.8, 0.99  # at MIN_LEVEL, and at 20 times that


class DnsTunnelDetector(Detector):
    name = "dns_tunnels"

    def __init__(self, context: DetectorContext) -> None:
        super().__init__(context)
        self._tables = create_tables()
        self._domains: dict[int, str] = {}  # by slot, of the reported volumes

    def process_batch(self, batch: TrafficBatch) -> list[Finding]:
        queries = batch.application_records.get("dns")
        return [*self.process_queries(queries)] if queries else []

    def process_queries(self, queries: RecordBatch) -> Iterator[Finding]:
        rows, text = (np.require(each, requirements=["C", "W"]) for each in (queries.rows, queries.text))
        popularity = load_popularity_tables()
        arguments = rows, text, popularity.suffixes, popularity.domains, self._tables
        index, slot = update_volumes(*arguments, 0)
        while slot >= 0:
            volume, query = self._tables.volumes[slot], rows["query"][index]
            end = int(query["offset"]) + int(query["length"])
            self._domains[slot] = escape_unprintable(text[end - volume["domain_length"] : end].tobytes().lower())
            yield _build_finding(volume, self._domains[slot], int(rows["sequence"][index]))
            index, slot = update_volumes(*arguments, index + 1)

    def flush_findings(self) -> list[Finding]:
        volumes = self._tables.volumes
        slots = np.flatnonzero((volumes["reported_count"] > 0) & (volumes["reported_count"] < volumes["name_count"]))
        volumes["reported_count"][slots] = volumes["name_count"][slots]
        return [_build_finding(volumes[slot], self._domains[slot], 0) for slot in slots.tolist()]

    def get_counters(self) -> dict[str, int]:
        return {"evicted_domains": int(self._tables.eviction_counts[0])}

    def save_state(self) -> Section:
        arrays = split_slots("volumes", self._tables.volumes)
        arrays |= split_slots("labels", self._tables.label_fingerprints.view(KEY_ONLY))
        return {"domains": msgspec.to_builtins(self._domains, str_keys=True)}, arrays

    def restore_state(self, section: Section) -> None:
        (header, arrays), tables = section, create_tables()
        restore_slots("volumes", arrays, tables.volumes)
        restore_slots("labels", arrays, tables.label_fingerprints.view(KEY_ONLY))
        domains = msgspec.convert(header["domains"], dict[int, str], str_keys=True)
        for slot in np.flatnonzero(tables.volumes["reported_count"]).tolist():
            validate_finding(_build_finding(tables.volumes[slot], domains[slot], 0))
        self._tables, self._domains = tables, domains


def _list_facts(volume: Any, domain: str) -> Iterator[str]:
    duration = format_duration((volume["last_seen"] - volume["first_seen"]) / SECOND)
    yield (
        f"queried {format_count(volume['name_count'], 'distinct name')}{f' under {domain}' * bool(domain)} "
        f"in {duration}, with {volume['encoded_bytes']:,} bytes in encoded labels"
    )
    if volume["data_query_count"]:
        yield (
            f"{volume['data_query_count']:,} of the queries requested a record type that can carry data, such as TXT, "
            f"NULL or CNAME; {volume['data_reply_count']:,} received such a record"
        )


def _build_finding(volume: Any, domain: str, network_time: int) -> Finding:
    src, dst = (str(to_address(*volume[name].item())) for name in ("src", "dst"))
    return Finding(
        family="dns_tunnel",
        key=f"dns tunnel {domain}",
        stage="dns tunnel",
        confidence=float(
            np.clip(1 - (1 - _MIN_CONFIDENCE) * MIN_LEVEL / max(volume["level"], MIN_LEVEL), 0, _MAX_CONFIDENCE)
        ),
        evidence=tuple(map(Fact, _list_facts(volume, domain))),
        first_seen=int(volume["first_seen"]),
        last_seen=int(volume["last_seen"]),
        network_time=network_time,
        src=src,
        dst=dst,
        src_port=int(volume["src_port"]) if volume["src_port"] >= 0 else None,
        dst_port=int(volume["dst_port"]) if volume["dst_port"] >= 0 else None,
        protocol=int(volume["protocol"]) if volume["protocol"] >= 0 else None,
        flow_count=max(int(volume["connection_count"]), 1),
        connection_id=max(int(volume["connection_id"]), 0),
        server_name=domain,
        indicators=(("domain", domain),) * ("." in domain),
        idle_timeout=IDLE_TIMEOUT,
    )
