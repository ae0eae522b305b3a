"""sensord inspect"""

import re
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
lazy import msgspec

import sensord
from sensord.cli.common import PATH, align_columns, json_option
from sensord.errors import SensordError
from sensord.util.text import escape_unprintable
lazy from sensord.api.results import Activity
lazy from sensord.cli.terminal import format_endpoints, format_evidence, format_host_lists, format_identities
lazy from sensord.incidents.incident import Incident
lazy from sensord.sinks.report.components import format_si

DEFAULT_FLOW_LIMIT, DEFAULT_PACKET_LIMIT = 20, 5
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@click.command("inspect")
@click.argument("directory", type=PATH, help="The directory that --out wrote.")
@click.argument("target", help="An incident's id or its start; a host's address, name, user or MAC; a domain.")
@click.option("--pcap", type=PATH, metavar="FILE", help="Write its packets to this .pcap or .pcapng.")
@click.option("--dissect", is_flag=True, help="Dissect its first packets with tshark.")
@click.option(
    "--limit", type=click.IntRange(1), metavar="N", help="How many flows, events and dissected packets to show."
)
@click.option("--captures", type=PATH, metavar="DIR", help="The directory to which its captures have been moved.")
@click.option("--all", "keep_repeats", is_flag=True, help="List each repeated event of a host or domain.")
@json_option
def inspect_target(
    directory: Path,
    target: str,
    pcap: Path | None,
    dissect: bool,
    limit: int | None,
    captures: Path | None,
    keep_repeats: bool,
    as_json: bool,
) -> None:
    """Show an incident's evidence and flows, or what a host or domain did, and extract the packets."""
    results = sensord.load_results(directory)
    if not results.is_incident_id(target):
        if dissect:
            raise SensordError("--dissect needs an incident's id; for a host or domain, use --pcap")
        activity = results.trace_activity(target, keep_repeats=keep_repeats)
        _print_activity(activity, limit, activity.write_packets(pcap, captures) if pcap else None, as_json)
        return
    inspection = sensord.inspect(directory, target, captures)
    packets = inspection.dissect(limit or DEFAULT_PACKET_LIMIT) if dissect else []
    dissected = [_COLOUR.sub("", str(packet)) for packet in packets]
    written = inspection.write_packets(pcap) if pcap else None
    flows, count = inspection.flows(limit or DEFAULT_FLOW_LIMIT)
    if as_json:
        found = {"incident": inspection.incident, "flows": flows, "flow_count": count, "packets_written": written}
        sys.stdout.buffer.write(msgspec.json.encode(found | {"dissected": dissected}) + b"\n")
        return
    lines = [*_format_incident(inspection.incident), "", *_format_flow_table(flows, count)]
    for number, text in enumerate(dissected, 1):
        lines += ["", f"Packet {number}", *text.expandtabs(4).splitlines()]
    if pcap:
        lines += ["", f"Wrote {written:,} packets to {pcap}"]
    for line in lines:  # names and payloads must not reach the terminal as control codes
        print(escape_unprintable(line, None))


def _format_incident(incident: Incident) -> list[str]:
    facts = {
        "Incident": [f"{incident.title} ({incident.family}), id {incident.id}"],
        "Severity": [f"{incident.severity} of 4, where 1 is highest; score {incident.score:.2f}"],
        "Who": [format_endpoints(incident), *format_host_lists(incident), *format_identities(incident)],
        "When": [f"{incident.first_seen:%Y-%m-%d %H:%M:%S} to {incident.last_seen:%Y-%m-%d %H:%M:%S} UTC"],
        "Evidence": [*format_evidence(incident)],
        "Files": incident.files,
        "Filter": [incident.filter],
    }
    return _format_facts(facts)


def _format_facts(facts: dict[str, list[str]]) -> list[str]:
    return [f"{'' if index else name:10}{text}" for name, texts in facts.items() for index, text in enumerate(texts)]


def _format_flow_table(flows: list[dict[str, str]], count: int) -> list[str]:
    if not flows:
        return ["The directory's conn.log has none of its flows."]
    rows = [["start (UTC)", *list(flows[0])[1:]]]
    for start, *rest in (flow.values() for flow in flows):
        rows.append([f"{datetime.fromtimestamp(float(start), UTC):%H:%M:%S.%f}", *rest])
    return [
        *align_columns(rows),
        f"{len(flows):,} of {count:,} flows" + ("; --limit shows more" if count > len(flows) else ""),
    ]


def _print_activity(activity: Activity, limit: int | None, packet_count: int | None, as_json: bool) -> None:
    events, event_count = activity.events[:limit].to_dicts(), len(activity.events)
    if as_json:
        identity = {name: getattr(activity, name) for name in ("domain", "addresses", "hosts", "incidents")}
        counts = {"event_count": event_count, "packets_written": packet_count}
        sys.stdout.buffer.write(msgspec.json.encode(identity | {"events": events} | counts) + b"\n")
        return
    facts = {
        "Domain": [activity.domain] if activity.domain else [],
        "Addresses": activity.addresses if activity.domain else [],
        "Clients" if activity.domain else "Host": [host.describe().removesuffix(": ") for host in activity.hosts],
        "Incidents": [f"{each.title}: {format_endpoints(each)}, id {each.id}" for each in activity.incidents],
    }
    rows = [["time (UTC)", "log", "client", "server", "event"], *map(_format_event, events)]
    footer = f"{len(events):,} of {event_count:,} events"
    if packet_count is not None:
        footer += f"; wrote {packet_count:,} packets"
    for line in *_format_facts(facts), "", *align_columns(rows), footer:
        print(escape_unprintable(line, None))


def _format_event(event: dict[str, Any]) -> list[str]:
    text, server = event["text"], event["dst"] or "-"
    if event["bytes_sent"] is not None:
        text += f", sent {format_si(event['bytes_sent'])}, received {format_si(event['bytes_received'] or 0)}"
    if event["count"] > 1:
        text += f" ({event['count']:,} times, until {event['last_seen']:%m-%d %H:%M:%S})"
    if event["dst_port"] is not None:
        server = f"{f'[{server}]' if ':' in server else server}:{event['dst_port']}"
    return [f"{event['time']:%Y-%m-%d %H:%M:%S}", event["log"], event["src"] or "-", server, text]
