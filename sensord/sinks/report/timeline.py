"""Render traffic rates over time as SVG, and one lane for each incident."""

import math
from collections.abc import Sequence

import htpy as h
import numpy as np
from htpy import Node

from sensord.capture.histogram import TrafficHistogram
from sensord.capture.records import SECOND
from sensord.capture.times import from_datetime, to_datetime
from sensord.incidents.incident import Incident
from sensord.sinks.report.components import format_si, render_section
from sensord.sinks.report.incidents import MAX_INCIDENTS
from sensord.util.text import format_duration

MAX_POINTS, MAX_LANES = 256, 12
_MAX_TICKS = 8
_TICK_INTERVALS = (  # seconds
    *(1e-3, 5e-3, 0.02, 0.1, 0.25, 1, 2, 5, 15, 30),
    *(60, 120, 300, 900, 1800, 3600, 10_800, 21_600, 43_200, 86_400),
)


def render_timeline_section(histograms: Sequence[TrafficHistogram], incidents: Sequence[Incident]) -> Node:
    if not histograms:
        return None
    return render_section("timeline", "Timeline", [_render_histogram(histogram, incidents) for histogram in histograms])


def _render_histogram(histogram: TrafficHistogram, incidents: Sequence[Incident]) -> Node:
    times, counts = histogram.get_nonempty_bins()
    shift = max(histogram.shift, 10, (int(times[-1] - times[0]) // MAX_POINTS).bit_length())
    bins = (times >> shift) - (times[0] >> shift)
    span = range(int(times[0]) >> shift << shift, (int(times[-1]) >> shift) + 1 << shift, 1 << shift)
    packets, size = (np.bincount(bins, column) * SECOND / span.step for column in counts.T)
    overlapping = [
        (rank, incident)
        for rank, incident in enumerate(incidents[:MAX_INCIDENTS], 1)
        if from_datetime(incident.first_seen) < span.stop and from_datetime(incident.last_seen) >= span.start
    ]
    note = f"From {to_datetime(span.start):%Y-%m-%d}, in UTC. Means over {format_duration(span.step / SECOND)}."
    if len(overlapping) > MAX_LANES:
        note += f" The {MAX_LANES} most pressing incidents are marked."
    ticks = [h.span(style=f"left:{position:.3%}")[text] for position, text in _compute_ticks(span)]
    return h.div(".card", data_start=str(span.start), data_stop=str(span.stop))[
        h.small[note],
        h.div(".plots")[
            _render_chart(8 * size, "bit/s"),
            _render_chart(packets, "pkt/s"),
            h.div(".chart.matching", hidden=True)[h.span, _render_plot("", "bit/s of the matching hosts")],
            h.div(".ticks")[ticks],
            h.div(".lanes")[[_render_lane(span, *ranked_incident) for ranked_incident in overlapping[:MAX_LANES]]],
        ],
    ]


def _render_chart(rates: np.ndarray, unit: str) -> Node:
    axis_limit = _round_axis_limit(float(rates.max()))
    heights, edges = 100 - 100 * rates / axis_limit, np.linspace(0, 100, len(rates) + 1)[1:]
    steps = "".join(f"V{height:.1f}H{edge:.3f}" for height, edge in zip(heights.tolist(), edges.tolist(), strict=True))
    return h.div(".chart")[h.span[format_si(axis_limit, unit)], _render_plot(f"M0 100{steps}V100", unit)]


def _render_plot(outline: str, unit: str) -> Node:
    """The coordinates of `outline` are percentages of the plot area, like the positions of ticks and lanes."""
    svg = h.svg(viewBox="0 0 100 100", preserveAspectRatio="none", role="img", aria_label=f"{unit} over time")
    return svg[h.path(d=outline)]


def _round_axis_limit(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value or 1))
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10) if step * power >= value)


def _compute_ticks(span: range) -> list[tuple[float, str]]:
    min_interval = (span.stop - span.start) / SECOND / _MAX_TICKS
    seconds = next(
        (step for step in _TICK_INTERVALS if step >= min_interval),
        math.ceil(min_interval / _TICK_INTERVALS[-1]) * _TICK_INTERVALS[-1],
    )
    time_formats = (
        (1, "%H:%M:%S.%f"),
        (60, "%H:%M:%S"),
        (10_800, "%H:%M"),
        (86_400, "%m-%d %H:%M"),
        (math.inf, "%Y-%m-%d"),
    )
    time_format = next(time_format for limit, time_format in time_formats if seconds < limit)
    step = round(seconds * SECOND)
    times = range(-(-span.start // step) * step, span.stop + 1, step)
    return [
        ((time - span.start) / (span.stop - span.start), to_datetime(time).strftime(time_format)[:12]) for time in times
    ]


def _render_lane(span: range, rank: int, incident: Incident) -> Node:
    first, last = (
        min(max((from_datetime(time) - span.start) / (span.stop - span.start), 0), 1)
        for time in (incident.first_seen, incident.last_seen)
    )
    lane = h.a(
        class_=f"lane {'after' if first < 0.5 else 'before'} severity-{incident.severity}",
        style=f"--first:{first:.3%};--last:{last:.3%}",
        href=f"#incident-{incident.id}",
    )
    return lane[h.span[f"{rank}. {incident.title}: {incident.src} → {incident.dst}"], h.i]
