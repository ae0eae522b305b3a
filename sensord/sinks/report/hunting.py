"""Render the hunting views, the sites visited and the files."""

import math
from collections.abc import Callable, Iterable, Sequence

import htpy as h
from htpy import Node

from sensord.hunting.records import EXECUTABLE_TYPES
from sensord.hunting.views import Channel, File, Views
from sensord.sinks.report.components import (
    format_si,
    format_time,
    render_clipped,
    render_number_cell,
    render_rows,
    render_section,
    render_table,
    render_text,
)
from sensord.util.text import escape_unprintable, format_count, format_duration

MAX_ROWS, MAX_FILES = 15, 200
MIN_PLOTTED_CONTACTS = 4
_CHANNEL_HEADINGS = "#Score", "Client", "Server", "#Port", "#Connections"


def render_hunting_section(views: Views) -> Node:
    tables = (
        _render_channels("Most suspicious channels", views.channels, ["Evidence"], _render_evidence),
        _render_channels("Beacons", views.beacons, ["#Every", "#Jitter", "Rhythm"], _render_beacon),
        _render_channels(
            "Long connections", views.long_connections, ["#Open for", "#Sent", "#Received"], _render_volume
        ),
        _render_channels("Uploads", views.uploads, ["#Open for", "#Sent", "#Received"], _render_volume),
        _render_channels("Rare servers", views.rare_servers, ["#Open for", "#Sent", "#Received"], _render_volume),
        _render_view(
            "DNS zones with the most names",
            ("#Names", "#Queries", "Domain", "First client", "Example"),
            (
                (*map(render_number_cell, (row.names, row.queries)), *_render_cells(row.domain, row.src, row.example))
                for row in views.dns_zones[:MAX_ROWS]
            ),
        ),
        _render_view(
            "Rare fingerprints",
            ("#Clients", "#Uses", "First client", "First server", "Type", "Value"),
            (
                (
                    *map(render_number_cell, (row.client_count, row.count)),
                    *_render_cells(row.src, row.server_name or row.dst, row.type, row.value),
                )
                for row in views.fingerprints[:MAX_ROWS]
            ),
        ),
    )
    if not any(tables):
        return None
    note = (
        f"Leads, not alerts: the first rows of each view of {format_count(views.channel_count, 'channel')}. "
        "A channel is one client's traffic with one server and port. Red scores are in incidents."
    )
    return render_section("hunting", "Hunting", tables, note=note)


def _render_view(title: str, headings: Sequence[str], rows: Iterable[Iterable[Node]]) -> Node:
    cells = [*rows]
    return h.div(".view")[h.h3[title], render_table(headings, render_rows(cells))] if cells else None


def _render_cells(*texts: str) -> list[Node]:
    return [h.td(".wrap")[render_text(text)] for text in texts]


def _render_channels(
    title: str, channels: Sequence[Channel], headings: Sequence[str], render_details: Callable[[Channel], Node]
) -> Node:
    rows = (
        (
            h.td(class_=["number", {"problem": bool(row.incident)}], data_sort=str(row.score))[f"{row.score:.2f}"],
            h.td(".wrap")[render_text(row.src)],
            h.td(".wrap")[render_text(row.server_name or row.dst), row.server_name and (" ", h.small[row.dst])],
            render_number_cell(row.dst_port or 0, f"{row.proto} {row.dst_port or ''}"),
            render_number_cell(row.connections),
            render_details(row),
        )
        for row in channels[:MAX_ROWS]
    )
    return _render_view(title, [*_CHANNEL_HEADINGS, *headings], rows)


def _render_evidence(channel: Channel) -> Node:
    return h.td(".wrap.evidence")[escape_unprintable(channel.format_reasons())]


def _render_beacon(channel: Channel) -> Node:
    interval, jitter = channel.interval or 0, channel.jitter or 0
    rhythm = render_rhythm(channel) or h.small[f"{channel.heartbeats:,} heartbeats within connections"]
    return (
        render_number_cell(interval, format_duration(interval)),
        render_number_cell(jitter, f"{jitter:.0%}"),
        h.td[rhythm],
    )


def _render_volume(channel: Channel) -> Node:
    sizes = (
        render_number_cell(size or 0, format_si(size or 0)) for size in (channel.bytes_sent, channel.bytes_received)
    )
    return render_number_cell(channel.duration, format_duration(channel.duration)), *sizes


def render_rhythm(channel: Channel) -> Node:
    """Plot a tick for each of the last contacts, and the histogram of all gaps on a logarithmic axis."""
    offsets, counts = channel.contact_offsets, channel.gap_histogram
    if len(offsets) < MIN_PLOTTED_CONTACTS or not offsets[-1] or not any(counts):
        return None
    ticks = "".join(f"M{100 * offset / offsets[-1]:.1f} 0v16" for offset in offsets)
    heights = (math.ceil(16 * count / max(counts)) for count in counts)
    bars = "".join(f"M{index} 16v-{height}h.8v{height}" for index, height in enumerate(heights) if height)
    mode = counts.index(max(counts))
    plots = (
        ("contacts", 100, ticks, f"last {len(offsets)} contacts, in {format_duration(offsets[-1])}"),
        ("gaps", len(counts), bars, f"gaps, most {format_duration(2**mode)} to {format_duration(2 << mode)}"),
    )
    return h.div(".rhythm")[
        [
            h.figure[
                h.svg(
                    class_=name, viewBox=f"0 0 {width} 16", preserveAspectRatio="none", role="img", aria_label=caption
                )[h.path(d=outline)],
                h.figcaption[caption],
            ]
            for name, width, outline, caption in plots
        ]
    ]


def render_sites_section(site_count: int) -> Node:
    headings = "First seen (UTC)", "Client", "Site", "Address", "#Port", "#Connections", "#Bytes"
    note = (
        f"{format_count(site_count, 'channel')} with a name from HTTP, TLS or DNS; a search finds those that are not "
        "shown. Sites in bold are in no list of popular domains."
    )
    return (
        render_section("sites", "Sites visited", render_table(headings, h.tbody, "index"), note=note)
        if site_count
        else None
    )


def render_files_section(files: Sequence[File]) -> Node:
    if not files:
        return None
    shown = sorted(files, key=lambda file: file.mime_type not in EXECUTABLE_TYPES)[:MAX_FILES]
    rows = (
        (
            h.td[format_time(file.first_seen)],
            *_render_cells(*((file.src, file.dst) if file.is_upload else (file.dst, file.src))),
            h.td(class_={"problem": file.mime_type in EXECUTABLE_TYPES})[
                escape_unprintable(file.mime_type.partition("/")[2])
            ],
            render_number_cell(file.size or 0, "?" if file.size is None else format_si(file.size)),
            h.td(".wrap.evidence")[render_clipped(file.name), h.div[h.small[escape_unprintable(file.sha256)]]],
        )
        for file in sorted(shown, key=lambda file: file.first_seen)
    )
    note = "Executables and scripts (red), archives, documents and large downloads of no known type."
    if len(files) > MAX_FILES:
        note += f" {MAX_FILES} of {len(files):,} are shown; files.log and http.log have all."
    headings = "Time (UTC)", "From", "To", "Type", "#Size", "URL or name, and SHA-256"
    return render_section("files", "Files", render_table(headings, render_rows(rows)), note=note)
