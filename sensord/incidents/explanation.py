"""Build an incident's fields, evidence and display filter from its aggregates."""

from collections.abc import Sequence
from typing import NamedTuple

from sensord.capture.records import SCTP, SECOND, TCP, UDP
from sensord.capture.times import to_datetime
from sensord.detect.model import Model
from sensord.incidents.aggregate_records import MAX_SAMPLES
from sensord.incidents.correlation import IncidentState
from sensord.incidents.feature_evidence import compute_statistics, explain_features
from sensord.incidents.hosts import build_selections, merge_hosts
from sensord.incidents.incident import Behaviour, Fact, Incident
from sensord.incidents.selection import PROTOCOL_NAMES, build_display_filter
from sensord.incidents.severity import LOWEST_SEVERITY, compute_severity
from sensord.incidents.snapshots import AggregateSnapshot
from sensord.schema.families import get_family
from sensord.util.text import format_count, format_duration

DIRECTIONS = {
    (True, True): "internal",
    (True, False): "outbound",
    (False, True): "inbound",
    (False, False): "external",
}


class DraftRevision(NamedTuple):
    """A revision without its filter and what describes its features. A digest needs none of these costly fields."""

    incident: Incident
    snapshots: list[AggregateSnapshot]  # the primary one first


def build_revision(incident_state: IncidentState, model: Model, facts: Sequence[Fact] = ()) -> Incident:
    """Issue the incident's next revision. `facts`, if given, replace the evidence from the model's features."""
    return complete_revision(draft_revision(incident_state, model), model, facts)


def complete_revision(draft: DraftRevision, model: Model, facts: Sequence[Fact] = ()) -> Incident:
    """Fill in and return `draft.incident`."""
    incident, primary = draft.incident, draft.snapshots[0]
    if not facts:
        medians, *scaled = compute_statistics(primary.features)
        facts = explain_features(primary.family, medians, model)
        mean, spread = (dict(zip(model.features, each, strict=True)) for each in scaled)
        incident.behaviour = Behaviour(primary.alert_count, sorted([incident.family, *incident.also]), mean, spread)
    incident.evidence, incident.selections = [*incident.evidence, *facts], build_selections(draft.snapshots)
    incident.filter = build_display_filter(incident.selections, *_get_time_range(draft.snapshots))
    return incident


def _get_time_range(snapshots: Sequence[AggregateSnapshot]) -> tuple[int, int]:
    return min([each.first_seen for each in snapshots]), max([each.last_seen for each in snapshots])


def draft_revision(incident_state: IncidentState, model: Model) -> DraftRevision:
    """Issue the incident's next revision, for `complete_revision`."""
    primary, snapshots = incident_state.primary, incident_state.snapshots
    family, direction = get_family(primary.family), DIRECTIONS[primary.is_src_home, primary.is_dst_home]
    first, last = _get_time_range(snapshots)
    # A connection can be in two aggregates, but only one has its first snapshot.
    flows = max(
        sum(snapshot.new_flow_count for snapshot in snapshots), *(snapshot.flow_count for snapshot in snapshots)
    )
    has_ports = primary.primary_protocol in (TCP, UDP, SCTP)
    sources, targets = merge_hosts(primary, snapshots)
    incident = Incident(
        id="",
        revision=0,
        state="",
        family=primary.family,
        title="Background probes from the Internet" if primary.is_digest else family.title,
        also=sorted({snapshot.family for snapshot in snapshots} - {primary.family}),
        severity=_compute_severity(primary),
        score=round(primary.score, 4),
        technique=family.technique,
        first_seen=to_datetime(first),
        last_seen=to_datetime(last),
        direction=direction,
        src=primary.src,
        src_count=sources.host_count,
        src_hosts=sources.addresses,
        src_port=primary.src_port if has_ports else None,
        dst=primary.dst,
        dst_count=targets.host_count,
        dst_hosts=targets.addresses,
        dst_port=primary.dst_port if has_ports else None,
        port_count=primary.port_count if has_ports else 0,
        proto=PROTOCOL_NAMES.get(primary.primary_protocol, str(primary.primary_protocol)),
        flows=flows,
        alerts=sum(snapshot.alert_count for snapshot in snapshots),
        connection_id=primary.connection_id,
        connection=primary.connection,
        community_ids=list(dict.fromkeys(primary.community_ids))[:MAX_SAMPLES] if primary.connection else [],
        evidence=[Fact(_describe_extent(primary, has_ports))],
        filter="",
        model=model.version,
    )
    others = (snapshot for snapshot in snapshots if snapshot is not primary)
    return DraftRevision(incident_state.issue_revision(incident, incident_state.is_closed), [primary, *others])


def _compute_severity(primary: AggregateSnapshot) -> int:
    """A digest has the lowest severity, as has an aggregate whose alerts are mostly marginal."""
    family = get_family(primary.family)
    if primary.is_digest or primary.score < family.min_mean_score:
        return LOWEST_SEVERITY
    return compute_severity(family, primary.score, primary.is_src_home)


def _describe_extent(primary: AggregateSnapshot, has_ports: bool) -> str:
    text = format_count(primary.flow_count, "flow")
    if primary.src_count > 1:
        text += f" from {format_count(primary.src_count, 'host')}"
    text += " to "
    if has_ports:
        text += (
            f"port {primary.dst_port} on "
            if primary.port_count == 1
            else f"{format_count(primary.port_count, 'port')} on "
        )
    text += "one host" if primary.dst_count == 1 else format_count(primary.dst_count, "host")
    text += f" in {format_duration((primary.last_seen - primary.first_seen) / SECOND)}"
    return text + (
        f", {primary.failed_flow_count / primary.flow_count:.0%} unanswered or reset"
        if primary.failed_flow_count
        else ""
    )
