"""An immutable copy of an aggregate at a state change. `stored_keys.py` maps its fields to stored keys."""

from collections import namedtuple
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sensord.capture.address_text import format_address
from sensord.capture.records import ADDRESS, ARP, ICMP, ICMP6, TCP, UDP
from sensord.incidents.aggregate_records import AGGREGATE, CLOSED, SAMPLE
from sensord.incidents.aggregates import StateChange
from sensord.incidents.incident import Endpoints
from sensord.incidents.peers import compute_peer_network, list_peers
from sensord.schema.families import get_family


def _select_fields(dtype: np.dtype, paths: Mapping[str, str]) -> np.dtype:
    """Return a view of `dtype` with the nested fields at the dotted `paths`, which are by their new names."""
    formats, offsets = [], []
    for path in paths.values():
        field_type, offset = dtype, 0
        for name in path.split("."):
            field_type, offset = field_type[name], offset + field_type.fields[name][1]  # type: ignore[index]
        formats.append(field_type)
        offsets.append(offset)
    return np.dtype({"names": [*paths], "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})


# One call converts each of these views to Python values. Reading a NumPy record field by field is far slower.
_TOTAL_PATHS = {name: name for name in AGGREGATE.names or () if AGGREGATE[name].itemsize <= ADDRESS.itemsize} | {
    "src": "src.heavy_hitter",
    "dst": "dst.heavy_hitter",
    "port": "ports.heavy_hitter",
    "src_count": "src.count",
    "dst_count": "dst.count",
    "port_count": "ports.count",
    "peer_alert_count": "peers.alert_count",
    "peer_eviction_count": "peers.eviction_count",
}
_TOTALS = _select_fields(AGGREGATE, _TOTAL_PATHS)
_SAMPLE_VIEW = np.dtype([(name, "S32" if name == "community_id" else SAMPLE[name]) for name in SAMPLE.names or ()])
_make_totals: Callable[[Any], Any] = namedtuple("Totals", _TOTAL_PATHS)._make  # type: ignore[attr-defined]
_make_sample: Callable[[Any], Any] = namedtuple("Sample", SAMPLE.names or ())._make  # type: ignore[attr-defined]
_COMMUNITY_ID, _SRC, _DST, _DST_PORT = map((SAMPLE.names or ()).index, ("community_id", "src", "dst", "dst_port"))


@dataclass(frozen=True, eq=False)
class AggregateSnapshot:
    family: str
    is_closed: bool
    is_digest: bool  # merges the unanswered inbound probes of all sources
    origin: str  # unique to the aggregate, and deterministic
    first_seen: int
    last_seen: int
    first_network_time: int
    last_network_time: int
    src: str
    dst: str
    src_count: int
    dst_count: int
    is_src_home: bool
    is_dst_home: bool
    protocol: int | None  # if all flows have the same
    primary_protocol: int
    src_port: int
    dst_port: int
    port_count: int
    alert_count: int
    flow_count: int
    failed_flow_count: int
    score: float  # the mean of its alerts' scores
    connection_id: int  # of the sampled flow that the hosts and ports above belong to
    connection: Endpoints | None
    community_ids: list[str]
    features: np.ndarray  # float32 [sample_count, feature_count]
    new_flow_count: int = 0  # flows that were flagged at their first snapshot
    # State of format 1 has none of the following.
    peers: dict[str, list[int]] = field(default_factory=dict)  # as `list_peers` returns them
    has_all_peers: bool = False
    peer_network: str = ""  # contains every peer; empty if unknown
    sampled_pairs: list[tuple[str, str]] = field(default_factory=list)  # only where `peers` may lack their hosts

    @property
    def peers_are_sources(self) -> bool:
        return self.is_digest or get_family(self.family).is_keyed_by_target

    @property
    def src_hosts(self) -> list[str]:
        peers = self.peers if self.peers_are_sources else ()
        return [*dict.fromkeys([self.src, *peers, *(src for src, _ in self.sampled_pairs)])]

    @property
    def dst_hosts(self) -> list[str]:
        peers = () if self.peers_are_sources else self.peers
        return [*dict.fromkeys([self.dst, *peers, *(dst for _, dst in self.sampled_pairs)])]

    @property
    def is_response(self) -> bool:
        """Whether `src` is the connection's responder, which occurs if the connection's start was not captured."""
        return self.connection is not None and self.connection.orig_h != self.src

    @classmethod
    def from_state_change(cls, change: StateChange, family: str) -> AggregateSnapshot:
        aggregate, peer_record = change.aggregate, change.aggregate["peers"]
        totals = _make_totals(change.aggregate.getfield(_TOTALS).item())
        samples = aggregate["samples"][: len(change.features)].view(_SAMPLE_VIEW).tolist()
        top_src, top_dst, top_port = totals.src, totals.dst, totals.port
        samples.sort(
            key=lambda row: 2 * (row[_SRC] != top_src) + 2 * (row[_DST] != top_dst) + (row[_DST_PORT] != top_port)
        )
        example, peers = _make_sample(samples[0]), list_peers(peer_record)
        has_all_alerts = totals.peer_alert_count == totals.alert_count  # false if resumed from format 1
        has_all_peers = has_all_alerts and not totals.peer_eviction_count
        host_counts = {
            "src": min(round(totals.src_count), totals.flow_count),
            "dst": min(round(totals.dst_count), totals.flow_count),
        }
        peer_side = "src" if totals.is_digest or get_family(family).is_keyed_by_target else "dst"
        min_peer_count = len(peers) + bool(totals.peer_eviction_count)
        host_counts[peer_side] = len(peers) if has_all_peers else max(host_counts[peer_side], min_peer_count)
        sampled_pairs = [(row[_SRC], row[_DST]) for row in samples] if totals.is_digest or not has_all_alerts else []
        src, dst = format_address(*example.src), format_address(*example.dst)
        return cls(
            family=family,
            is_closed=change.kind == CLOSED,
            is_digest=bool(totals.is_digest),
            origin=f"{totals.first_src} {totals.first_dst} {totals.first_port} {totals.first_seen}",
            last_network_time=change.network_time,
            src=src,
            dst=dst,
            src_count=host_counts["src"],
            dst_count=host_counts["dst"],
            is_src_home=bool(totals.is_src_home),
            is_dst_home=bool(totals.is_dst_home),
            protocol=None if totals.protocols_differ else totals.protocol,
            primary_protocol=example.protocol,
            src_port=example.src_port,
            dst_port=example.dst_port,
            port_count=totals.port_count,
            score=totals.score_sum / totals.alert_count,
            connection_id=example.id,
            connection=None if example.protocol == ARP else _build_endpoints(example, src, dst),
            community_ids=[row[_COMMUNITY_ID][:30].decode() for row in samples],
            features=change.features.copy(),
            peers=peers,
            has_all_peers=has_all_peers,
            peer_network=compute_peer_network(peer_record) if has_all_alerts else "",
            sampled_pairs=[(format_address(*src), format_address(*dst)) for src, dst in dict.fromkeys(sampled_pairs)],
            first_seen=totals.first_seen,
            last_seen=totals.last_seen,
            first_network_time=totals.first_network_time,
            alert_count=totals.alert_count,
            flow_count=totals.flow_count,
            new_flow_count=totals.new_flow_count,
            failed_flow_count=totals.failed_flow_count,
        )


def _build_endpoints(sample: Any, src: str, dst: str) -> Endpoints:
    has_ports = sample.protocol in (TCP, UDP, ICMP, ICMP6)
    initiator, target = (src, sample.src_port * has_ports), (dst, sample.dst_port * has_ports)
    return Endpoints(*initiator, *target) if sample.from_originator else Endpoints(*target, *initiator)
