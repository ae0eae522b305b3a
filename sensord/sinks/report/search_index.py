"""The JSON from which report.js fills the large tables, so that a search finds rows that the page does not show."""

from collections.abc import Sequence
from typing import Any

import htpy as h
import msgspec
import numpy as np
from htpy import Node
from markupsafe import Markup

from sensord.analyzers.batches import RecordBatch
from sensord.capture.addresses import to_address
from sensord.formats.layout import ADDRESS, INTEGER, Field, Layout
from sensord.formats.zeek.application_logs import build_json_field
from sensord.identity.observations import find_home_addresses
from sensord.identity.store import IdentityStore, build_host
from sensord.incidents.incident import Incident
from sensord.sinks.report.incidents import MAX_INCIDENTS
from sensord.sinks.report.top_talkers import TopEntries
from sensord.util.text import escape_unprintable

MAX_NAMED_HOSTS = 2000  # of each capture point
MAX_INDEXED_INCIDENTS, MAX_SITES = 5000, 20_000
# The index has at most 7.6 MB of these.
MAX_HOST_BYTES, MAX_PAIR_BYTES, MAX_SITE_BYTES, MAX_ACTIVITY_BYTES = 4_200_000, 1_200_000, 1_600_000, 600_000
_SERIES_OVERHEAD_BYTES = 12
_COUNT_FIELDS = [Field(INTEGER, name, ",") for name in ("flows", "sent", "received")]


def find_host_names(identity: IdentityStore, hosts: np.ndarray) -> dict[str, str]:
    """Return the names, users and MACs of the first inside `hosts` (ENTRY), by address."""
    addresses, attributes = hosts["address"].copy(), identity.host_attributes
    addresses = addresses[find_home_addresses(identity.home_networks, addresses)]
    names = {}
    for key in addresses[attributes.hash_values(addresses) != 0][:MAX_NAMED_HOSTS].tolist():
        host = build_host("", attributes.find_attributes(key), attributes.find_attributes)
        names[str(to_address(*key))] = escape_unprintable(", ".join([*host.hostnames, *host.users, *host.macs]), 200)
    return names


def select_sites(channels: RecordBatch) -> RecordBatch:
    """Return the named `channels` (CHANNEL_RECORD) with the highest scores, by descending score."""
    indices = np.flatnonzero(channels.rows["server_name"]["length"] > 0)
    return channels[indices[np.argsort(-channels.rows["score"][indices], kind="stable")[:MAX_SITES]]]


def build_point_index(
    entries: TopEntries, names: dict[str, str], incident_ids: Sequence[str], point_count: int
) -> dict[str, Any]:
    """Return the index of one capture point. The `point_count` points share the size limits equally."""
    hosts, host_count = _encode_entries(entries.hosts, MAX_HOST_BYTES // point_count, "address")
    pairs, _ = _encode_entries(entries.pairs, MAX_PAIR_BYTES // point_count, "address", "peer_address")
    sizes = np.cumsum([len(levels) + _SERIES_OVERHEAD_BYTES for levels in entries.activity.levels])
    series_count = int(sizes.searchsorted(MAX_ACTIVITY_BYTES // point_count))
    activity = entries.activity._asdict().items()
    return {
        "hosts": hosts,
        "pairs": pairs,
        "names": names,
        "incidentIds": incident_ids,
        "isComplete": entries.is_exact and host_count == len(entries.hosts),
        "activity": {key: value[:series_count] if type(value) is list else value for key, value in activity},
    }


def render_search_index(
    points: Sequence[dict[str, Any]], sites: Sequence[RecordBatch], incidents: Sequence[Incident]
) -> Node:
    rows = [
        (each.id, each.severity, each.title, each.src_hosts, each.dst_hosts)
        if rank < MAX_INCIDENTS
        else (each.id, each.severity, each.title, each.src_hosts[:3], each.dst_hosts[:3])
        for rank, each in enumerate(incidents[:MAX_INDEXED_INCIDENTS])
    ]
    encoded_sites = [_encode_sites(batch, MAX_SITE_BYTES // len(sites)) for batch in sites]
    content = msgspec.json.encode(
        {"points": points, "sites": encoded_sites, "incidents": rows, "shownCount": MAX_INCIDENTS}
    )
    # In JSON, "<" occurs only within strings, and without it no text can end the element.
    return h.script(id="index", type="application/json")[Markup(content.replace(b"<", b"\\u003c").decode())]


def _encode_entries(entries: np.ndarray, max_bytes: int, *address_fields: str) -> tuple[msgspec.Raw, int]:
    addresses = [Field(ADDRESS, name, ',"' if index else '["', '"') for index, name in enumerate(address_fields)]
    return _encode_rows(entries, np.empty(0, np.uint8), [*addresses, *_COUNT_FIELDS], max_bytes)


def _encode_sites(sites: RecordBatch, max_bytes: int) -> msgspec.Raw:
    names = "orig_h server_name resp_h resp_p first_seen connections bytes_sent bytes_received is_popular"
    columns = map(sites.record_type.get_column, names.split())
    fields = [build_json_field(column, "," if index else "[") for index, column in enumerate(columns)]
    return _encode_rows(sites.rows, sites.text, fields, max_bytes)[0]


def _encode_rows(
    rows: np.ndarray, text: np.ndarray, fields: Sequence[Field], max_bytes: int
) -> tuple[msgspec.Raw, int]:
    """Return a JSON array with an array of `fields` for each of the first `rows` that fit, and their count."""
    content, offsets = Layout(rows.dtype, fields, "],").render_records(rows, record_text=text)
    count = int(offsets.searchsorted(max_bytes, "right")) - 1
    return msgspec.Raw(b"[" + content[: offsets[count]][:-1].tobytes() + b"]"), count
