"""Scored channels as columns, and their conversion to the rows of the hunting views."""

from collections.abc import Iterator, Sequence

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.schema import MISSING, Column, RecordType
from sensord.capture.addresses import to_address
from sensord.capture.records import SECOND
from sensord.capture.times import to_datetime
from sensord.channels import names, traits
from sensord.channels.descriptions import MAX_PERIODIC_DEVIATION, MIN_HEARTBEATS, decode_field
from sensord.channels.features import compute_popularity
from sensord.channels.records import LOOKUP_CHANNEL, RECENT_CONTACTS
from sensord.channels.rhythm import compute_pause_statistics, compute_timing
from sensord.detect.channel_findings import explain_channels
from sensord.detect.channel_model import ChannelModel
from sensord.hunting.views import MAX_VIEW_ROWS, Channel
from sensord.incidents.incident import Incident, Stage
from sensord.incidents.selection import PROTOCOL_NAMES
from sensord.util.text import escape_unprintable

MIN_BEACON_CONTACTS = 6
MIN_LONG_SECONDS, MIN_UPLOAD_BYTES = 60, 10_000
MAX_RARE_CLIENTS = 2
_TUNNEL_FAMILIES, _DNS_PORT = ("dns_tunnel", "icmp_tunnel"), 53
# An `interval` is written with six decimals, so `score` and `jitter` have that type too.
CHANNEL_RECORD = RecordType(
    "channels",
    [
        Column("server_name", "string"),
        *(Column(name, "interval") for name in ("score", "duration", "interval", "jitter")),
        *(
            Column(name, "count")
            for name in ("ip_proto", "connections", "bytes_sent", "bytes_received", "client_count")
        ),
        *(Column(name, "time") for name in ("first_seen", "last_seen")),
        Column("is_popular", "bool"),
    ],
)


class ScoredChannels:
    """`table` is CHANNEL [n], and `columns` has the CHANNEL_RECORD of each of its rows."""

    def __init__(self, model: ChannelModel, table: np.ndarray, scores: np.ndarray) -> None:
        self._model, self.table = model, table
        self.columns = _build_columns(table, scores)
        self._rows: dict[int, Channel] = {}

    def rank_views(self) -> dict[str, list[Channel]]:
        """Return the channel views, by their names in `Views`."""
        table, rows = self.table, self.columns.rows
        score, sent, received = rows["score"], rows["bytes_sent"], rows["bytes_received"]
        is_server, repeats = table["kind"] != LOOKUP_CHANNEL, np.maximum(table["contact_count"], table["pause_count"])
        is_regular = (rows["jitter"] >= 0) & (rows["jitter"] <= 2 * MAX_PERIODIC_DEVIATION * SECOND)
        mean_duration = rows["duration"] / rows["connections"].clip(1)
        is_rare = (rows["client_count"] <= MAX_RARE_CLIENTS) & (rows["is_popular"] == 0) & ~table["is_server_private"]
        selections = {
            "channels": (np.ones(len(rows), bool), score),
            "beacons": (is_server & is_regular & (repeats >= MIN_BEACON_CONTACTS), score),
            "long_connections": (is_server & (mean_duration >= MIN_LONG_SECONDS * SECOND), rows["duration"]),
            "uploads": (is_server & (sent >= MIN_UPLOAD_BYTES) & (sent > received), sent),
            "rare_servers": (is_server & is_rare, rows["connections"]),
        }
        ranked = {name: self._rank_indices(*selection) for name, selection in selections.items()}
        self.add_evidence(ranked["channels"])
        return {name: self.get_rows(indices) for name, indices in ranked.items()}

    def _rank_indices(self, is_selected: np.ndarray, values: np.ndarray) -> list[int]:
        indices, rows = np.flatnonzero(is_selected), self.columns.rows
        order = np.lexsort([rows["first_seen"][indices], -rows["connections"][indices], -values[indices]])
        return indices[order[:MAX_VIEW_ROWS]].tolist()

    def add_evidence(self, indices: Sequence[int]) -> None:
        indices = [index for index, row in zip(indices, self.get_rows(indices), strict=True) if not row.evidence]
        for index, facts in zip(indices, explain_channels(self._model, self.table[indices]), strict=True):
            self._rows[index].evidence = facts

    def get_rows(self, indices: Sequence[int]) -> list[Channel]:
        """Return the row of each of `indices`. An index always gives the same object."""
        missing = np.array([index for index in indices if index not in self._rows], np.int64)
        self._rows.update(zip(missing.tolist(), _build_rows(self.table[missing], self.columns[missing]), strict=True))
        return [self._rows[index] for index in indices]

    def list_shared_addresses(self, addresses: np.ndarray) -> list[str]:
        """Return those of `addresses` (ADDRESS) that DNS gave for a popular domain or a hosting service's name."""
        table = self.table[np.isin(self.table["servers"]["low"], addresses["low"]).any(1)]
        is_hosted = table["suffix_flags"] & (names.SHARED_HOSTING | names.DYNAMIC_DNS) == names.SHARED_HOSTING
        is_shared = is_hosted | (compute_popularity(table) > 0) | (table["domain_flags"] & names.ADDRESS_LOOKUP != 0)
        is_shared &= table["traits"] & traits.NAME_CONFIRMED != 0  # malware may forge a Host header
        servers = set(map(tuple, table["servers"][is_shared].ravel().tolist()))
        return [str(to_address(*halves)) for halves in addresses.tolist() if halves in servers]


def _build_columns(table: np.ndarray, scores: np.ndarray) -> RecordBatch:
    rows = np.zeros(len(table), CHANNEL_RECORD.dtype)
    copied_fields = {
        "ts": "origin_time",
        "first_seen": "first_time",
        "last_seen": "last_time",
        "ip_proto": "protocol",
        "orig_h": "client",
        "orig_p": "client_port",
        "resp_h": "server",
        "resp_p": "port",
        "connections": "connection_count",
        "client_count": "client_count",
    }
    for field, source in copied_fields.items():
        rows[field] = table[source]
    rows["bytes_sent"], rows["bytes_received"] = table["payload_bytes"].T
    rows["score"], rows["duration"] = np.rint(scores * SECOND), table["duration_sum"] * SECOND
    rows["is_popular"] = compute_popularity(table) > 0
    timing, pauses = compute_timing(table), compute_pause_statistics(table)
    has_heartbeats = table["pause_count"] >= MIN_HEARTBEATS * table["connection_count"].clip(1)
    for field, of_contacts, of_heartbeats in zip(("interval", "jitter"), timing[:2], pauses, strict=True):
        values = np.where(has_heartbeats, of_heartbeats, of_contacts)
        rows[field] = np.where(values < 0, MISSING, np.rint(values * 1000) * 1000)
    text = table["name"].copy()
    text[(text < ord(" ")) | (text > ord("~"))] = ord("?")  # a name that was cut may start within a character
    rows["server_name"]["offset"] = np.arange(len(table)) * text.shape[1]
    rows["server_name"]["length"] = table["name_length"]
    return RecordBatch(CHANNEL_RECORD, rows, text.ravel())


def _build_rows(table: np.ndarray, columns: RecordBatch) -> Iterator[Channel]:
    copied = "score duration interval jitter connections bytes_sent bytes_received client_count is_popular server_name"
    values = {name: columns.get_values(name) for name in copied.split()}
    values |= {"src": columns.get_values("orig_h"), "dst": columns.get_values("resp_h")}
    for index, channel in enumerate(table):
        times = np.sort(channel["contact_times"][: min(channel["contact_count"], RECENT_CONTACTS)]).astype(float)
        row = Channel(
            dst_port=int(channel["port"]),
            proto=PROTOCOL_NAMES.get(int(channel["protocol"]), str(channel["protocol"])),
            first_seen=to_datetime(max(int(channel["first_time"]), 0)),
            last_seen=to_datetime(max(int(channel["last_time"]), 0)),
            dst_hosts=[str(to_address(*halves)) for halves in channel["servers"][: channel["server_count"]].tolist()],
            heartbeats=int(channel["pause_count"]),
            gap_histogram=channel["gap_histogram"].tolist(),
            contact_offsets=(times - times[0]).round(2).tolist(),
            **{name: column[index] for name, column in values.items()},
        )
        if channel["kind"] == LOOKUP_CHANNEL:
            row.server_name = escape_unprintable(decode_field(channel, "sample"))
        yield row


def find_stage_name(channel: Channel, incident: Incident) -> str:
    """Return the name of the stage of `incident` that is `channel`; empty if there is none."""
    stages = incident.stages if incident.src == channel.src else ()
    return next((stage.name for stage in stages if is_stage_channel(stage, channel)), "")


def is_stage_channel(stage: Stage, channel: Channel) -> bool:
    """A stage keeps its channel's start, unless a connection that began earlier has ended since."""
    is_same_server = stage.server in (channel.server_name, channel.dst, *channel.dst_hosts)
    is_same_port = any(each.port in (None, channel.dst_port) for each in stage.selections)
    is_within = channel.first_seen <= stage.time and stage.last_seen <= channel.last_seen
    return is_same_port and is_within and (is_same_server or stage.time == channel.first_seen)


def list_tunnels(incidents: Sequence[Incident]) -> Iterator[Channel]:
    """Yield a row for each tunnel or exfiltration over DNS or ICMP, since those protocols form no channel."""
    for each in incidents:
        if each.family in _TUNNEL_FAMILIES or (each.family == "exfiltration" and each.dst_port == _DNS_PORT):
            yield Channel(
                src=each.src,
                dst=each.dst,
                dst_port=each.dst_port,
                proto=each.proto,
                server_name=next((indicator.value for indicator in each.indicators if indicator.type == "domain"), ""),
                score=each.score,
                evidence=each.evidence,
                incident=each.id,
                first_seen=each.first_seen,
                last_seen=each.last_seen,
                connections=each.flows,
                dst_hosts=each.dst_hosts[:4],
            )
