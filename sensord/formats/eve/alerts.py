"""Convert incidents to Suricata EVE alert records.

The EVE schema forbids unknown keys, so additional values are stored in `alert.metadata`.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from sensord.flows.summaries import FLOW_ID_BITS
from sensord.formats.eve.events import build_alert_objects
from sensord.incidents.incident import SIGNATURE_PREFIX, Host, Incident
from sensord.schema.families import get_family

_PROTOCOLS = {"icmpv6": "IPv6-ICMP"}


def format_eve_time(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%S.%f%z}"


def build_alert_record(incident: Incident, sequence: int) -> dict[str, Any]:
    family = get_family(incident.note or incident.family)
    metadata: dict[str, list[Any]] = {
        "sequence": [sequence],
        "incident_id": [incident.id],
        "revision": [incident.revision],
        "state": [incident.state],
        "family": [incident.family],
        "score": [incident.score],
        "flows": [incident.flows],
        "src_count": [incident.src_count],
        "dst_count": [incident.dst_count],
        "src_hosts": incident.src_hosts,
        "dst_hosts": incident.dst_hosts,
        **_list_host_names("src", [host for host in incident.hosts if host.ip == incident.src]),
        **_list_host_names("dst", [host for host in incident.hosts if host.ip == incident.dst]),
        "indicators": [f"{indicator.type}:{indicator.value}" for indicator in incident.indicators],
        "first_seen": [format_eve_time(incident.first_seen)],
        "evidence": [fact.text for fact in incident.evidence],
        "stages": [f"{format_eve_time(stage.time)} {stage.name} {stage.server}" for stage in incident.stages],
        "filter": [incident.filter],
        "model": [incident.model],
        "tools": [*incident.tools],
        "signature_ids": [report.signature_id for report in incident.reports if report.signature_id is not None],
        "mitre_technique_id": [family.technique] if family.technique else [],
        "mitre_tactic_id": [family.tactic] if family.tactic else [],
    }
    # EVE consoles require both `src_ip` and `dest_ip`.
    unspecified_address = "::" if ":" in incident.src + incident.dst else "0.0.0.0"
    record = {
        "timestamp": format_eve_time(incident.last_seen),
        "flow_id": incident.connection_id & FLOW_ID_BITS or None,
        "event_type": "alert",
        "src_ip": incident.src or unspecified_address,
        "src_port": incident.src_port,
        "dest_ip": incident.dst or unspecified_address,
        "dest_port": incident.dst_port,
        "proto": _PROTOCOLS.get(incident.proto, incident.proto.upper()),
        "community_id": next(iter(incident.community_ids), None),
        "alert": {
            "action": "allowed",
            "gid": 1,
            "signature_id": family.signature_id,
            "rev": 1,
            "signature": SIGNATURE_PREFIX + incident.title,
            "category": family.category,
            "severity": incident.severity,
            "metadata": {key: [*map(str, values)] for key, values in metadata.items() if values},
        },
    }
    if incident.transaction:
        record |= build_alert_objects(incident.transaction.log, incident.transaction.columns)
    return {key: value for key, value in record.items() if value not in (None, "")}


def _list_host_names(side: str, hosts: list[Host]) -> dict[str, list[str]]:
    names = {
        f"{side}_{field}": [value for host in hosts for value in getattr(host, field)]
        for field in ("macs", "hostnames", "users")
    }
    return names | {f"{side}_server_name": [host.server_name for host in hosts if host.server_name]}


def build_stats_record(time: datetime, uptime: float, summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return an EVE stats record with the counters of `summary` that Suricata also defines."""
    stats = {
        "uptime": int(uptime),
        "decoder": {"pkts": summary["packets"]},
        "flow": {"total": summary["flows"], "get_used": summary["evicted"]["flows"]},
        "detect": {"alert": summary["incidents"], "alerts_suppressed": sum(summary["suppressed"])},
    }
    return {"timestamp": format_eve_time(time), "event_type": "stats", "stats": stats}
