"""Render the sections of hosts, host pairs and services. report.js fills the first two from the search index."""

from collections.abc import Sequence

import htpy as h
import numpy as np
from htpy import Node

from sensord.incidents.selection import PROTOCOL_NAMES
from sensord.payload.signatures import ENCRYPTED, UNKNOWN, Service
from sensord.sinks.report.components import format_si, render_number_cell, render_rows, render_section, render_table
from sensord.sinks.report.top_talkers import ENTRY, NO_PAYLOAD, TopEntries
from sensord.util.text import format_count

MAX_SERVICES = 300
_UNNAMED = {NO_PAYLOAD: "no payload", UNKNOWN: "not recognised", ENCRYPTED: "encrypted, not recognised"}
_ENCRYPTED_SERVICES = "ssl", "quic", "dtls", "ssh", "rdp", "wireguard", "openvpn", "ipsec"
_PAIR_COUNT_HEADINGS = "#Flows", "#To server", "#To client", "#Bytes"


def render_traffic_sections(points: Sequence[TopEntries], services: Sequence[Service]) -> Node:
    if not (host_count := sum(len(point.hosts) for point in points)):
        return None
    point_heading = ["#Capture point"] if len(points) > 1 else []
    note = f"The busiest of {format_count(host_count, 'host')}, and those in incidents. A search finds the others."
    if not all(point.is_exact for point in points):
        note += " The least busy were evicted from a full table, so the counts are lower bounds."
    host_headings = [*point_heading, "Host", "Known as", "Incidents", "#Flows", "#Sent", "#Received", "#Bytes"]
    pair_headings = [*point_heading, "Client", "Server", "Incidents", *_PAIR_COUNT_HEADINGS]
    service_headings = [*point_heading, "Service", "Port", *_PAIR_COUNT_HEADINGS]
    return (
        render_section("hosts", "Hosts", render_table(host_headings, h.tbody, "index"), note=note),
        render_section(
            "pairs",
            "Who talked to whom",
            h.div(".card.diagram"),
            render_table(pair_headings, h.tbody, "index"),
            note="Clients are on the left. Red lines belong to incidents.",
        ),
        render_section(
            "services",
            "Services",
            render_table(service_headings, _render_service_rows(points, services)),
            note="The busiest, named by their payload.",
        ),
    )


def _render_service_rows(points: Sequence[TopEntries], services: Sequence[Service]) -> Node:
    entries = np.concatenate([point.services for point in points])
    numbers = np.repeat(np.arange(len(points)) + 1, [len(point.services) for point in points])
    sizes = entries["sent"] + entries["received"]
    order = np.argsort(-sizes, kind="stable")[:MAX_SERVICES]
    rows = entries[order][["service", "protocol", "port", "flows", "sent", "received"]].tolist()
    max_flows, max_bytes = int(entries["flows"].max()), max(int(sizes.max()), 1)
    return render_rows(
        [
            len(points) > 1 and render_number_cell(number),
            *(h.td(".address")[name] for name in _format_service(service, protocol, port, services)),
            render_number_cell(flows, fraction=flows / max_flows),
            render_number_cell(sent, format_si(sent)),
            render_number_cell(received, format_si(received)),
            render_number_cell(sent + received, format_si(sent + received), (sent + received) / max_bytes),
        ]
        for number, (service, protocol, port, flows, sent, received) in zip(numbers[order].tolist(), rows, strict=True)
    )


def _format_service(service: int, protocol: int, port: int, services: Sequence[Service]) -> tuple[str, str]:
    transport = PROTOCOL_NAMES.get(protocol, f"IP protocol {protocol}")
    if port >= 0:
        return _UNNAMED.get(service) or services[service].name, f"{transport} {port}"
    return (_UNNAMED[service], f"{transport}, any") if service == NO_PAYLOAD else (transport, "")


def count_encrypted_bytes(points: Sequence[TopEntries], services: Sequence[Service]) -> tuple[int, int]:
    """Return the bytes of the top services that are encrypted, and those of all top services."""
    indices = [ENCRYPTED, *(index for index, service in enumerate(services) if service.name in _ENCRYPTED_SERVICES)]
    entries = np.concatenate([np.empty(0, ENTRY), *(point.services for point in points)])
    sizes = entries["sent"] + entries["received"]
    return int(sizes[np.isin(entries["service"], indices)].sum()), int(sizes.sum())
