"""Render the ranked incidents with their evidence, and the novel groups."""

import math
import shlex
from collections.abc import Sequence
from pathlib import PurePath

import htpy as h
from htpy import Node

from sensord.incidents.incident import SEVERITIES, Fact, Incident
from sensord.inference.profile import Profile
from sensord.sinks.report.components import (
    format_time,
    render_clipped,
    render_copyable,
    render_number_cell,
    render_rows,
    render_section,
    render_table,
)
from sensord.sinks.report.protocols import render_field_map
from sensord.util.text import escape_unprintable, format_count, format_duration

MAX_INCIDENTS = 300
EXPANDED_COUNT = 5
SCROLL_THRESHOLD = 15  # a table with more rows gets its own scroll bar
MAX_FILES = 6
_LEGEND = {"seen": "observed", "typical": "usual", "usual": "98% of benign flows"}


def render_incidents_section(incidents: Sequence[Incident], directory: str, profiles: Sequence[Profile]) -> Node:
    if not incidents:
        return None
    headings = "#Rank", "Severity", "Incident", "From", "To", "Start (UTC)", "#Lasted", "#Flows", "#Score"
    bodies = [
        _render_incident(rank, incident, directory, profiles)
        for rank, incident in enumerate(incidents[:MAX_INCIDENTS], 1)
    ]
    omitted_count = len(incidents) - MAX_INCIDENTS
    note = f"The {omitted_count:,} least pressing are listed only by a search." if omitted_count > 0 else ""
    return render_section(
        "incidents",
        "Incidents",
        render_table(headings, bodies, "incidents long" if len(bodies) > SCROLL_THRESHOLD else "incidents"),
        omitted_count > 0 and render_table(("Severity", "Incident", "Id", "From", "To"), h.tbody("#omitted"), "index"),
        note=note,
    )


def render_novel_section(incidents: Sequence[Incident], directory: str) -> Node:
    groups: dict[str, list[Incident]] = {}
    for incident in incidents[:MAX_INCIDENTS]:
        if incident.group:
            groups.setdefault(incident.group, []).append(incident)
    if not groups:
        return None
    cells = (
        [
            h.td[name],
            h.td[[(render_incident_link(incident, incident.id), " ") for incident in members]],
            render_number_cell(sum(incident.flows for incident in members)),
            h.td[
                render_copyable(
                    f"sensord teach --from {shlex.quote(directory)} --incident {members[0].id} "
                    "--label NAME --model MODEL"
                )
            ],
        ]
        for name, members in groups.items()
    )
    note = "Similar channels that no lesson names. Teach a group under a name, and its other runs get that name."
    return render_section(
        "novel",
        "Novel groups",
        render_table(("Group", "Incidents", "#Flows", "To teach it"), render_rows(cells)),
        note=note,
    )


def render_incident_link(incident: Incident, text: str = "") -> Node:
    return h.a(class_=f"tag severity-{incident.severity}", href=f"#incident-{incident.id}")[text or incident.title]


def _render_incident(rank: int, incident: Incident, directory: str, profiles: Sequence[Profile]) -> Node:
    duration_seconds = (incident.last_seen - incident.first_seen).total_seconds()
    service = incident.proto
    if incident.port_count == 1:
        service += f" {incident.dst_port}"
    elif incident.port_count > 1:
        service += f", {incident.port_count:,} ports"
    severity = h.span(class_=f"tag severity-{incident.severity}")[SEVERITIES[incident.severity]]
    head = h.tr(".head")[
        render_number_cell(rank),
        h.td(data_sort=str(incident.severity))[severity],
        h.td[h.button(".toggle", aria_expanded=str(rank <= EXPANDED_COUNT).lower())[incident.title]],
        _render_hosts("from", incident.src, incident.src_count, incident.direction),
        _render_hosts("to", incident.dst, incident.dst_count, service),
        h.td[format_time(incident.first_seen)],
        render_number_cell(duration_seconds, format_duration(duration_seconds), label="lasted"),
        render_number_cell(incident.flows, label="flows"),
        render_number_cell(incident.score, f"{incident.score:.2f}", label="score"),
    ]
    legend = [
        h.span(class_=f"key {mark}")[text] for mark, text in _LEGEND.items() if any(f.usual for f in incident.evidence)
    ]
    evidence = h.div[
        h.h3["Evidence", legend],
        [_render_fact(fact) for fact in incident.evidence],
        _render_identities(incident),
        render_field_map(profiles, incident.proto, incident.dst_port) if incident.port_count == 1 else None,
    ]
    detail = h.tr(".detail")[h.td(colspan=9)[h.div(".columns")[evidence, _render_details(incident, directory)]]]
    return h.tbody(id=f"incident-{incident.id}", class_="item")[head, detail]


def _render_identities(incident: Incident) -> Node:
    """Return the named hosts and the indicators. A URL is text, never a link."""
    hosts = [h.p(".fact")[escape_unprintable(host.describe())] for host in incident.hosts]
    indicators = [
        h.p(".fact.indicator")[h.small[each.type], " ", render_clipped(each.value)] for each in incident.indicators
    ]
    return [(h.h3[title], items) for title, items in (("Hosts", hosts), ("Indicators", indicators)) if items]


def _render_hosts(label: str, top_host: str, count: int, remark: str) -> Node:
    others = f" +{count - 1:,}" if count > 1 else ""
    return h.td(".wrap", data_label=label)[h.span(".address")[top_host], others, " ", h.small[remark]]


def _render_fact(fact: Fact) -> Node:
    if fact.observed is None or fact.usual is None:
        return h.p(".fact")[fact.text]
    low, high = fact.usual
    maximum = max(high, fact.observed) or 1
    scale = math.log1p if maximum > 100 else float  # a logarithmic scale keeps small values visible

    def format_position(value: float) -> str:
        return f"{scale(max(value, 0)) / scale(maximum):.1%}"

    marks = [
        h.i(".usual", style=f"--low:{format_position(low)};--high:{format_position(high)}"),
        fact.typical is not None and h.i(".typical", style=f"--at:{format_position(fact.typical)}"),
        h.i(".seen", style=f"--at:{format_position(fact.observed)}"),
    ]
    return h.div(".fact")[fact.text, h.div(".gauge")[marks]]


def _render_details(incident: Incident, directory: str) -> Node:
    names = [PurePath(path).name for path in incident.files[:MAX_FILES]]
    if len(incident.files) > MAX_FILES:
        names.append(format_count(len(incident.files) - MAX_FILES, "more file"))
    facts = {
        "Id": incident.id,
        "Family": incident.family,
        "Sources": ", ".join(incident.src_hosts) if len(incident.src_hosts) > 1 else "",
        "Targets": ", ".join(incident.dst_hosts) if len(incident.dst_hosts) > 1 else "",
        "Also seen as": ", ".join(incident.also),
        "Seen by": ", ".join(incident.tools) if incident.reports else "",
        "ATT&CK": incident.technique,
        "In": ", ".join(names),
    }
    return h.div[
        h.h3["Its packets, in Wireshark or as a file"],
        render_copyable(incident.filter),
        incident.files
        and render_copyable(f"sensord inspect {shlex.quote(directory)} {incident.id} --pcap {incident.id}.pcap"),
        h.p(".facts")[[h.span[h.small[name], " ", value, " "] for name, value in facts.items() if value]],
    ]
