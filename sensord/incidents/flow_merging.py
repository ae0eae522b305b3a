"""Merge the flow model's incident with the detectors' incident of the same host and group of families."""

from msgspec.structs import replace

from sensord.capture.times import from_datetime
from sensord.incidents.aggregate_records import MAX_SAMPLES
from sensord.incidents.hosts import MAX_SELECTIONS
from sensord.incidents.incident import MAX_LISTED_HOSTS, Incident, Stage
from sensord.incidents.selection import build_display_filter, remove_covered_selections

MAX_FACTS = 8


def merge_incidents(flow_incident: Incident, incident: Incident, is_flow_primary: bool) -> Incident:
    """Return the union of both. The primary one gives the family, title, example connection and first evidence."""
    primary, secondary = (flow_incident, incident) if is_flow_primary else (incident, flow_incident)
    first_seen, last_seen = min(primary.first_seen, secondary.first_seen), max(primary.last_seen, secondary.last_seen)
    targets = [*dict.fromkeys([*primary.dst_hosts, *secondary.dst_hosts])]
    selections = remove_covered_selections([*primary.selections, *secondary.selections])[:MAX_SELECTIONS]
    stages = incident.stages
    if flow_incident.family not in (incident.family, *incident.also):
        stages = sorted([*stages, _convert_to_stage(flow_incident)], key=lambda stage: stage.time)
    return replace(
        primary,
        also=sorted({*primary.also, *secondary.also, secondary.family} - {primary.family}),
        severity=min(primary.severity, secondary.severity),
        score=max(primary.score, secondary.score),
        first_seen=first_seen,
        last_seen=last_seen,
        src_count=flow_incident.src_count,
        src_hosts=flow_incident.src_hosts,
        dst_count=max(len(targets), primary.dst_count, secondary.dst_count),
        dst_hosts=targets[:MAX_LISTED_HOSTS],
        port_count=max(primary.port_count, secondary.port_count),
        flows=max(primary.flows, secondary.flows),  # both may count the same flows
        alerts=max(primary.alerts, secondary.alerts),
        community_ids=[*dict.fromkeys([*primary.community_ids, *secondary.community_ids])][:MAX_SAMPLES],
        evidence=[*dict.fromkeys([*primary.evidence, *secondary.evidence])][:MAX_FACTS],
        filter=build_display_filter(selections, from_datetime(first_seen), from_datetime(last_seen)),
        selections=selections,
        stages=stages,
        indicators=incident.indicators,
        behaviour=flow_incident.behaviour,
        patterns=incident.patterns,
    )


def _convert_to_stage(incident: Incident) -> Stage:
    return Stage(
        time=incident.first_seen,
        last_seen=incident.last_seen,
        name=incident.family.replace("_", " "),
        text=incident.evidence[0].text,
        server=incident.dst,
        filter=incident.filter,
        selections=incident.selections,
    )
