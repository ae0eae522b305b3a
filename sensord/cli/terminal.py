"""Terminal output for incidents and run summaries."""

import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from textwrap import TextWrapper
from typing import Any

import click

from sensord.incidents.incident import SEVERITIES, Incident
from sensord.util.text import escape_unprintable, format_count

MAX_SHOWN = 50
MAX_SHOWN_HOSTS, MAX_SHOWN_STAGES = 5, 8
MAX_SHOWN_IDENTITIES, MAX_VALUE_LENGTH = 3, 120
_COLOURS = {1: "bright_red", 2: "red", 3: "yellow", 4: None}
_INDENT = " " * 10
_SKIPPED = {
    "arp": "ARP",
    "not_ip": "not IP",
    "truncated_header": "captured too short",
    "malformed_header": "malformed",
    "filtered": "filtered out",
    "outside_time_range": "outside the time range",
    "fragment_without_first": "without their first fragment",
}


def format_endpoints(incident: Incident) -> str:
    """Format the incident's hosts, protocol and direction, omitting unknown values."""

    def format_hosts(busiest: str, count: int) -> str:
        return f"{busiest} and {count - 1:,} more" if count > 1 else busiest or "?"

    parts = [f"{format_hosts(incident.src, incident.src_count)} → {format_hosts(incident.dst, incident.dst_count)}"]
    return ", ".join(parts + [part for part in (incident.proto, incident.direction) if part not in ("", "unknown")])


def format_host_lists(incident: Incident, max_hosts: int | None = None) -> Iterator[str]:
    """Yield a line of up to `max_hosts` addresses for each side that has more than one host."""
    for heading, hosts, host_count in (
        ("Sources", incident.src_hosts[:max_hosts], incident.src_count),
        ("Targets", incident.dst_hosts[:max_hosts], incident.dst_count),
    ):
        if len(hosts) > 1:
            omitted_count = host_count - len(hosts)
            yield f"{heading}: {', '.join(hosts)}" + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def format_evidence(incident: Incident, max_stages: int | None = None) -> Iterator[str]:
    """Yield up to `max_stages` stages in order of time, if there are several, then the rest of the evidence."""
    stages = incident.stages[:max_stages] if len(incident.stages) > 1 else []
    yield from (escape_unprintable(f"{stage.time:%m-%d %H:%M:%S} {stage.name}: {stage.text}", None) for stage in stages)
    if stages and (omitted_count := len(incident.stages) - len(stages)):
        yield f"and {format_count(omitted_count, 'later stage')}"
    shown_texts = {stage.text for stage in stages}
    yield from (escape_unprintable(fact.text, None) for fact in incident.evidence if fact.text not in shown_texts)


def format_identities(incident: Incident, max_count: int | None = None) -> Iterator[str]:
    """Yield a line for up to `max_count` named hosts, and one with up to `max_count` indicators of each type."""
    for host in incident.hosts[:max_count]:
        yield escape_unprintable(f"Host {host.describe()}")
    for indicator_type in dict.fromkeys(indicator.type for indicator in incident.indicators):
        values = [indicator.value for indicator in incident.indicators if indicator.type == indicator_type]
        shown = values if max_count is None else [_shorten_value(value) for value in values[:max_count]]
        omitted_count = len(values) - len(shown)
        suffix = f" and {omitted_count} more" if omitted_count else ""
        yield escape_unprintable(f"Indicator {indicator_type}: {', '.join(shown)}{suffix}")


def _shorten_value(value: str) -> str:
    return value if len(value) <= MAX_VALUE_LENGTH else f"{value[:MAX_VALUE_LENGTH]}…"


def print_incidents(incidents: Sequence[Incident]) -> None:
    if not incidents:
        print("No incidents.")
        return
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    wrapper = TextWrapper(width, _INDENT, _INDENT + "  ", break_on_hyphens=False)
    for incident in incidents[:MAX_SHOWN]:
        severity = click.style(SEVERITIES[incident.severity].ljust(len(_INDENT)), _COLOURS[incident.severity])
        click.echo(severity + click.style(f"{incident.title}: {format_endpoints(incident)}", bold=True))
        label = f"id {incident.id}, {incident.note or incident.family}, score {incident.score:.2f}"
        click.secho(wrapper.fill(f"{label}, {incident.first_seen:%Y-%m-%d %H:%M:%S} UTC"), dim=True)
        lines = [*format_evidence(incident, MAX_SHOWN_STAGES), *format_host_lists(incident, MAX_SHOWN_HOSTS)]
        lines += format_identities(incident, MAX_SHOWN_IDENTITIES)
        print(*map(wrapper.fill, lines), "", sep="\n")
    if len(incidents) > MAX_SHOWN:
        print(f"{format_count(len(incidents) - MAX_SHOWN, 'more incident')}: see them all with --json or --out.")


def format_summary(summary: Mapping[str, Any]) -> str:
    """Format the totals and each non-zero group of counts in `summary`."""
    totals = ((summary.get(f"{noun}s"), noun) for noun in ("packet", "flow", "incident"))
    lines = [", ".join(format_count(count, noun) for count, noun in totals if count) or "No packets"]
    for heading, counts in _list_count_groups(summary):
        if listed := ", ".join(f"{count:,} {what}" for what, count in counts.items() if count):
            lines.append(f"{heading}: {listed}")
    for name, plugin in summary.get("plugins", {}).items():
        if plugin["switched_off"]:
            lines.append(f"Plugin {name} was switched off: {plugin['switched_off']}")
    return "\n".join(map(escape_unprintable, lines))


def _list_count_groups(summary: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, int]]]:
    yield "Packets in no flow", {_SKIPPED.get(reason, reason): count for reason, count in summary["skipped"].items()}
    yield (
        "Payload not fully analysed",
        {
            "truncated packets": summary.get("truncated_packets", 0),
            "undecodable tunnel packets": summary.get("undecoded_tunnel_packets", 0),
        },
    )
    if skipped_count := (protocols := summary.get("protocols", {})).get("ports_without_profile"):
        yield "Unknown protocols", {"learned": len(protocols["profiles"]), "ports without a profile": skipped_count}
    yield "Repaired", {"stray timestamps": summary["repaired_times"]}
    yield "Suppressed", {"alerts": sum(summary.get("suppressed", ()))}
    yield "Ended early for lack of room", {f"of the {table} table": n for table, n in summary["evicted"].items()}
    yield "Analyzers", {name.replace("_", " "): count for name, count in summary.get("analyzers", {}).items()}
    yield "Evicted", {name.replace("_", " "): count for name, count in summary.get("identity_evicted", {}).items()}
    yield "From logs", {what.replace("_", " "): count for what, count in summary.get("logs", {}).items()}
    for name, plugin in summary.get("plugins", {}).items():
        yield f"Plugin {name}", plugin["counts"] | {"errors": plugin["errors"]}
