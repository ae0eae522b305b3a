"""Assemble the report's sections into an HTML page."""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import htpy as h
from htpy import Node
from markupsafe import Markup

from sensord.analyzers.batches import RecordBatch
from sensord.batches import SourceBatch
from sensord.capture.histogram import TrafficHistogram, merge_histograms
from sensord.engine.sink import CapturePointResult
from sensord.hunting.channels import ScoredChannels
from sensord.hunting.records import RecordSummary
from sensord.hunting.stories import MAX_STORIES, Story, build_stories, find_compromised_host
from sensord.hunting.views import File, Views
from sensord.incidents.incident import SEVERITIES, Incident
from sensord.inference.profile import Profile
from sensord.payload.signatures import Service
from sensord.sinks.report.components import format_si, format_time
from sensord.sinks.report.hunting import render_files_section, render_hunting_section, render_sites_section
from sensord.sinks.report.incidents import MAX_INCIDENTS, render_incidents_section, render_novel_section
from sensord.sinks.report.protocols import render_protocols_section
from sensord.sinks.report.provenance import render_provenance_sections
from sensord.sinks.report.search_index import build_point_index, find_host_names, render_search_index, select_sites
from sensord.sinks.report.stories import render_stories_section
from sensord.sinks.report.timeline import render_timeline_section
from sensord.sinks.report.top_talkers import TopEntries, TopTalkers
from sensord.sinks.report.traffic import count_encrypted_bytes, render_traffic_sections
from sensord.util.text import format_count, format_duration

_ASSET_DIRECTORY = Path(__file__).parent


class Report:
    """For each capture point, call `add_batch` and then `close_point`. Then call `render_html`."""

    def __init__(self, directory: Path, services: Sequence[Service]) -> None:
        self._directory = bytes(directory.absolute()).decode(errors="replace")  # for the commands that it shows
        self._services = services
        self._points: list[tuple[TopEntries, dict[str, str], list[str]]] = []  # with host names and incident ids
        self._stories: list[Story] = []
        self._compromised_count = 0
        self._files: list[File] = []
        self._sites: list[RecordBatch] = []
        self._profiles: list[Profile] = []
        self._histograms: list[TrafficHistogram] = []
        self._top_talkers = TopTalkers()

    def add_batch(self, batch: SourceBatch) -> None:
        self._top_talkers.add_connections(batch.connections)

    def close_point(self, point: CapturePointResult, channels: ScoredChannels, records: RecordSummary) -> None:
        entries, self._top_talkers = self._top_talkers.get_top_entries(), TopTalkers()
        ranked, files = sorted(point.incidents, key=Incident.get_sort_key), records.list_files()
        self._stories += build_stories(ranked, channels, records.get_samples(), files)
        self._compromised_count += len({*map(find_compromised_host, ranked)} - {""})
        self._files += files
        self._sites.append(select_sites(channels.columns))
        self._points.append(
            (entries, find_host_names(point.identity, entries.hosts), [each.id for each in ranked[:MAX_INCIDENTS]])
        )
        self._profiles += point.profiles
        self._histograms = merge_histograms([*self._histograms, *point.histograms])

    def render_html(self, incidents: Sequence[Incident], summary: dict[str, Any], views: Views) -> bytes:
        byte_count = sum(int(histogram.counts[:, 1].sum()) for histogram in self._histograms)
        stories = sorted(self._stories, key=lambda story: story.incidents[0].get_sort_key())[:MAX_STORIES]
        top_entries = [entries for entries, _, _ in self._points]
        sections = (
            _render_overview(incidents, summary, byte_count, stories, self._compromised_count),
            render_stories_section(stories, self._compromised_count, {*views.shared_indicators}, self._directory),
            render_incidents_section(incidents, self._directory, self._profiles),
            render_timeline_section(self._histograms, incidents),
            render_hunting_section(views),
            render_sites_section(sum(map(len, self._sites))),
            render_files_section(self._files),
            render_traffic_sections(top_entries, self._services),
            render_protocols_section(self._profiles),
            render_novel_section(incidents, self._directory),
            render_provenance_sections(summary, count_encrypted_bytes(top_entries, self._services), views.warnings),
            render_search_index(
                [build_point_index(*point, len(self._points)) for point in self._points], self._sites, incidents
            ),
        )
        return str(_render_page(sections, summary)).encode(errors="replace")


def _render_page(sections: Node, summary: dict[str, Any]) -> Node:
    style, *scripts = (
        (_ASSET_DIRECTORY / name).read_text("utf-8") for name in ("report.css", "tables.js", "report.js")
    )
    script = "".join(scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    search = h.input(id="search", type="search", placeholder="Search: host, name, port…", aria_label="Search")
    return h.html(lang="en")[
        h.head[
            h.meta(charset="utf-8"),
            h.meta(name="viewport", content="width=device-width, initial-scale=1"),
            h.meta(http_equiv="Content-Security-Policy", content=policy),
            h.link(rel="icon", href="data:,"),
            h.title[f"sensord: {_describe_inputs(summary)}"],
            h.style[Markup(style)],
        ],
        h.body[
            h.header[h.b["sensord"], h.nav, h.output(id="matches"), search, h.button(id="theme")["Light / dark"]],
            h.main[h.noscript["Search and the tables of hosts need JavaScript."], sections],
            h.footer[f"sensord {summary['version']}, model {summary['model']}"],
            h.script[Markup(script)],
        ],
    ]


def _describe_inputs(summary: dict[str, Any]) -> str:
    files = summary["inputs"]
    if len(files) == 1:
        return PurePath(files[0]["path"]).name
    return format_count(len(files), "file") if files else "packets"


def _render_overview(
    incidents: Sequence[Incident],
    summary: dict[str, Any],
    byte_count: int,
    stories: Sequence[Story],
    compromised_count: int,
) -> Node:
    if incidents:
        first, counts = incidents[0], Counter(incident.severity for incident in incidents)
        headline = format_count(len(incidents), "incident")
        source = first.src if first.src_count == 1 else format_count(first.src_count, "host")
        target = first.dst if first.dst_count == 1 else format_count(first.dst_count, "host")
        endpoints = f", from {source} to {target}" if first.src and first.dst else ""
        lead: Node = (
            [
                h.span(class_=f"tag severity-{level}")[f"{counts[level]} {name.lower()}"]
                for level, name in SEVERITIES.items()
                if counts[level]
            ],
            f" Most pressing: {first.title}{endpoints}.",
        )
        if stories:
            headline = f"{format_count(compromised_count, 'compromised host')} and {headline}"
    elif byte_count or summary["flows"]:
        headline, lead = "No incidents", "Nothing in this traffic gave enough evidence of an attack."
    else:
        headline, lead = "No traffic", "There were no packets to analyse."
    figures = {name.title(): f"{summary[name]:,}" for name in ("packets", "flows") if summary[name]}
    if byte_count:
        figures["Traffic"] = format_si(byte_count)
    if timed := [file for file in summary["inputs"] if "first_seen" in file]:
        start, end = min(file["first_seen"] for file in timed), max(file["last_seen"] for file in timed)
        figures |= {"Captured from (UTC)": format_time(start), "Span": format_duration((end - start).total_seconds())}
    warnings = summary["warnings"]
    more = f" And {format_count(len(warnings) - 1, 'more warning')}." if len(warnings) > 1 else ""
    return h.div(".answer")[
        h.div[h.h1[f"{headline} in {_describe_inputs(summary)}"], h.p[lead]],
        h.dl[[h.div[h.dt[name], h.dd[value]] for name, value in figures.items()]],
        warnings and h.a(".banner", href="#skipped")[f"Note: {warnings[-1]}.{more}"],
    ]
