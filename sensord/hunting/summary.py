"""Collect the hunting views of an analysis, over all its capture points."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from sensord.capture.addresses import to_halves
from sensord.capture.records import ADDRESS
from sensord.hunting.channels import ScoredChannels, find_stage_name, list_tunnels
from sensord.hunting.popularity import find_domains, match_popular_domains
from sensord.hunting.records import EXECUTABLE_TYPES, RecordSummary
from sensord.hunting.views import MAX_VIEW_ROWS, Views, get_rank_key
from sensord.incidents.incident import Incident

_SORT_KEYS: dict[str, Callable[[Any], Any]] = {
    "channels": get_rank_key,
    "beacons": get_rank_key,
    "long_connections": lambda channel: -channel.duration,
    "uploads": lambda channel: -channel.bytes_sent,
    "rare_servers": lambda channel: -channel.connections,
    "dns_zones": lambda zone: (-zone.names, -zone.queries),
    "fingerprints": lambda fingerprint: (fingerprint.client_count, -fingerprint.count),
    "executables": lambda file: file.first_seen,
}


def build_views(channels: ScoredChannels, records: RecordSummary, incidents: Sequence[Incident]) -> Views:
    """Return the views of one capture point."""
    ranked, incidents_by_host = channels.rank_views(), dict[str, list[Incident]]()
    for incident in incidents:
        incidents_by_host.setdefault(incident.src, []).append(incident)
    for row in chain.from_iterable(ranked.values()):
        row.incident = next((each.id for each in incidents_by_host.get(row.src, ()) if find_stage_name(row, each)), "")
    ranked["channels"] += list_tunnels(incidents)
    views = Views(
        dns_zones=[*records.list_zones()],
        fingerprints=[*records.list_fingerprints()],
        executables=[file for file in records.list_files() if file.mime_type in EXECUTABLE_TYPES],
        channel_count=len(channels.table),
        shared_indicators=_list_shared_indicators(channels, records, incidents),
        warnings=records.list_warnings(),
        **ranked,  # type: ignore[arg-type]
    )
    return merge_views([views])


def merge_views(parts: Sequence[Views]) -> Views:
    merged = Views(channel_count=sum(part.channel_count for part in parts))
    for name, sort_key in _SORT_KEYS.items():
        rows = chain.from_iterable(getattr(part, name) for part in parts)
        setattr(merged, name, sorted(rows, key=sort_key)[:MAX_VIEW_ROWS])
    merged.shared_indicators = sorted({value for part in parts for value in part.shared_indicators})
    merged.warnings = [warning for part in parts for warning in part.warnings]
    return merged


def _list_shared_indicators(
    channels: ScoredChannels, records: RecordSummary, incidents: Sequence[Incident]
) -> list[str]:
    """Return the indicators of `incidents` that this traffic also had with a popular service."""
    indicators = {indicator for incident in incidents for indicator in incident.indicators}
    addresses = np.array([to_halves(each.value) for each in indicators if each.type == "ip"], ADDRESS)
    handshakes = records.get_samples()["ssl"]
    handshakes = handshakes[match_popular_domains(find_domains(handshakes, "server_name"))]
    fingerprints = {value for name in ("ja3", "ja4") for value in handshakes.get_distinct_values(name)[0]}
    return channels.list_shared_addresses(addresses) + [each.value for each in indicators if each.value in fingerprints]
