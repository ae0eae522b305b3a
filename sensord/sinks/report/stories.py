"""Render each compromised host with its story and indicators. A URL is text, never a link."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby

import htpy as h
from htpy import Node

from sensord.hunting.indicators import collect_indicators
from sensord.hunting.records import UNKNOWN_TYPE, Row, format_url
from sensord.hunting.stories import Event, Story
from sensord.sinks.report.components import (
    format_si,
    format_time,
    render_clipped,
    render_copyable,
    render_section,
    render_text,
)
from sensord.sinks.report.hunting import render_rhythm
from sensord.sinks.report.incidents import render_incident_link
from sensord.util.text import escape_unprintable, format_count

MIN_STRONG_SCORE = 0.3
MAX_VISIBLE_REQUESTS, MAX_FILES = 4, 10  # of one event
_TYPE_HEADINGS = {
    "domain": "Domains",
    "ip": "Addresses",
    "url": "URLs",
    "sha256": "Files, SHA-256",
    "certificate": "Certificates, SHA-256",
    "ja3": "JA3",
    "ja4": "JA4",
}


def render_stories_section(
    stories: Sequence[Story], host_count: int, shared_values: Collection[str], directory: str
) -> Node:
    if not stories:
        return None
    note = "Names and users are those that the traffic states. Times are in UTC."
    note += " Each server's first distinct requests are shown; the logs have all."
    if host_count > len(stories):
        note += f" The first {len(stories)} of {host_count:,} are shown; the others are under Incidents."
    cards = [_render_story(story, shared_values, directory) for story in stories]
    return render_section("compromised", "Compromised hosts", cards, note=note)


def _render_story(story: Story, shared_values: Collection[str], directory: str) -> Node:
    host = story.host
    identity = {"Address": [host.ip], "Name": host.hostnames, "User": host.users, "MAC": host.macs}
    dates = groupby(story.events, lambda event: format_time(event.time)[:10])
    omitted = f"and {format_count(story.omitted_count, 'more rare server')}, with lower scores"
    return h.article(".card.item.story")[
        h.h3[
            escape_unprintable(next(iter(host.hostnames), host.server_name or host.ip)),
            [(" ", render_incident_link(incident)) for incident in story.incidents[:5]],
        ],
        h.dl[
            [
                h.div[h.dt[name], h.dd[render_text(", ".join(values)) if values else h.small["not seen"]]]
                for name, values in identity.items()
            ]
        ],
        h.div(".columns")[
            h.div[
                [(h.h4[date], h.ol[[*map(_render_event, events)]]) for date, events in dates],
                story.omitted_count > 0 and h.p[h.small[omitted]],
                render_copyable(f"sensord inspect {shlex.quote(directory)} {host.ip}"),
            ],
            h.div[
                _render_indicators(story, shared_values),
                render_copyable(f"sensord indicators {shlex.quote(directory)} {host.ip} --format stix"),
            ],
        ],
    ]


def _render_event(event: Event) -> Node:
    summary, *reasons = map(escape_unprintable, event.texts)
    channel = event.channel
    if channel and len(channel.dst_hosts) > 1:
        reasons.append(f"addresses {', '.join(channel.dst_hosts)}")
    if channel and reasons:
        reasons[0] = f"score {channel.score:.2f}: {reasons[0]}"
    is_weak = channel is not None and channel.score < MIN_STRONG_SCORE
    if event.incident and is_weak:
        tag: Node = h.span(".tag.severity-4", title="It only supports the incident")[f"possible {event.name}"]
    elif event.incident:
        tag = render_incident_link(event.incident, event.name)
    else:
        tag = h.span(".tag.severity-4", title="In no incident: it may be harmless")[event.name or "no alert"]
    return h.li(class_=f"severity-{event.incident.severity}" if event.incident and not is_weak else None)[
        h.time[format_time(event.time)[11:]],
        h.div[
            h.p[tag, " ", summary],
            bool(reasons and event.incident) and h.p[h.small["; ".join(reasons)]],
            render_rhythm(channel) if channel and event.incident else None,
            _render_details(_list_details(event)),
        ],
    ]


def _render_details(details: Iterable[tuple[str, Node]]) -> Node:
    return h.ul[[h.li[label and (h.small[label], " "), content] for label, content in details]]


def _describe_request(row: Row) -> tuple[str, Node]:
    response = " ".join(map(str, filter(None, [row["status_code"], *(row["resp_mime_types"] or ())[:1]])))
    remark = f" → {response or 'no response'}" + (f", {row['count']:,} times" if row["count"] > 1 else "")
    return row["method"] or "HTTP", (render_clipped(format_url(row)), h.small[remark])


def _list_details(event: Event) -> Iterator[tuple[str, Node]]:
    requests, handshakes = event.samples.get("http", []), event.samples.get("ssl", [])
    if event.incident and event.channel and not event.channel.server_name:
        server_names = (host.server_name for host in event.incident.hosts if host.ip == event.channel.dst)
        yield from (("Name of this address", render_text(name)) for name in server_names if name)
    yield from map(_describe_request, requests[:MAX_VISIBLE_REQUESTS])
    if further := [*map(_describe_request, requests[MAX_VISIBLE_REQUESTS:])]:
        yield "", h.details[h.summary[h.small[format_count(len(further), "more request")]], _render_details(further)]
    for label, rows, name in ("Referrer", requests[:1], "referrer"), ("User-Agent", requests, "user_agent"):
        yield from ((label, render_clipped(value)) for value in _list_values(rows, name)[:1])
    for label, name in ("SNI", "server_name"), ("JA3", "ja3"), ("JA4", "ja4"):
        yield from (
            (label, render_text(value)) for value in _list_values(handshakes, name)[: 2 if event.incident else 1]
        )
    certificates = {row["cert_chain_fps"][0]: row["subject"] or "" for row in handshakes if row["cert_chain_fps"]}
    yield from (("Certificate", render_text(f"{subject} {digest}")) for digest, subject in certificates.items())
    if names := _list_values(event.samples.get("dns", []), "query"):
        yield "Names", render_text(", ".join(names))
    for row in event.samples.get("ftp", []):
        yield "FTP", render_text(" ".join(filter(None, [row["user"], row["command"], row["arg"]])))
    for row in event.samples.get("smtp", []):
        yield (
            "Mail",
            render_text(f"{row['mailfrom'] or '?'} → {', '.join(row['rcptto'] or '?')}: {row['subject'] or ''}"),
        )
    for file in event.files[:MAX_FILES]:
        name = file.name.partition("?")[0].rpartition("/")[2]
        size = "" if file.size is None else f", {format_si(file.size)}"
        file_type = "unknown type" if file.mime_type == UNKNOWN_TYPE else file.mime_type
        digest = h.div(".digest")[render_text(file.sha256 or "(no hash: incomplete)")]
        yield "File", (render_clipped(name), h.small[escape_unprintable(f" {file_type}{size}")], digest)


def _list_values(rows: Sequence[Row], name: str) -> list[str]:
    return [*dict.fromkeys(filter(None, (row[name] for row in rows)))]


def _render_indicators(story: Story, shared_values: Collection[str]) -> Node:
    indicators = collect_indicators(story.incidents, shared_values)
    exported = groupby((each for each in indicators if not each.exclusion), lambda each: _TYPE_HEADINGS[each.type])
    excluded = [
        h.li[render_clipped(each.value), h.small[f" {each.exclusion}"]] for each in indicators if each.exclusion
    ]
    return h.div(".indicators")[
        [(h.h4[title], h.ul[[h.li[render_clipped(each.value)] for each in members]]) for title, members in exported],
        excluded and (h.h4["Do not block"], h.ul(".excluded")[excluded]),
    ]
