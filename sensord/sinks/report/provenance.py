"""Render the list of inputs and the counts of skipped packets."""

from collections.abc import Sequence
from typing import Any

import htpy as h
from htpy import Node

from sensord.sinks.report.components import (
    format_si,
    format_time,
    render_number_cell,
    render_rows,
    render_section,
    render_table,
)

MAX_FILES = 1000
_REASONS = {
    "not_ip": "Packets that are not IP",
    "arp": "ARP packets, which are judged but are in no flow",
    "truncated_header": "Packets captured too short to name their flow",
    "malformed_header": "Packets with a malformed header",
    "filtered": "Packets that --filter left out",
    "outside_time_range": "Packets outside --since and --until",
    "fragment_without_first": "Fragments whose first is missing",
    "seen twice": "Duplicates of other packets",
}
_ANALYZER_COUNTERS = {
    "gaps": "Gaps in TCP streams, where packets were lost or cut",
    "truncated_messages": "Application messages that were cut",
}
_UNREAD_PAYLOADS = {
    "truncated_packets": "Truncated packets, whose payload was analysed only in part",
    "undecoded_tunnel_packets": "Packets whose tunnel payload could not be decoded",
}


def render_provenance_sections(
    summary: dict[str, Any], encrypted_bytes: tuple[int, int], view_warnings: Sequence[str]
) -> Node:
    """`encrypted_bytes` is the number of encrypted bytes, and the total."""
    warnings = [*summary["warnings"], *view_warnings]
    if encrypted_bytes[0]:
        warnings.append(
            f"{encrypted_bytes[0] / encrypted_bytes[1]:.0%} of the bytes ({format_si(encrypted_bytes[0])}) were "
            "encrypted. Server names, sizes and timing were seen, but no URL or file in them."
        )
    return _render_skipped(summary, warnings), _render_inputs(summary["inputs"], summary["capture_points"] > 1)


def _render_skipped(summary: dict[str, Any], messages: Sequence[str]) -> Node:
    counts = {_REASONS.get(reason, f"Packets of {reason}"): count for reason, count in summary["skipped"].items()}
    counts |= {label: summary.get(key, 0) for key, label in _UNREAD_PAYLOADS.items()}
    counts |= {f"Given up for lack of room: {name}": count for name, count in summary["evicted"].items()}
    counts |= {
        _ANALYZER_COUNTERS.get(name, f"Analyzers: {name.replace('_', ' ')}"): count
        for name, count in summary["analyzers"].items()
    }
    counts |= {
        f"Detector {detector}: {name.replace('_', ' ')}": count
        for detector, counters in summary["detectors"].items()
        for name, count in counters.items()
        if name.startswith(("evicted", "refused"))
    }
    counts |= {"Stray timestamps repaired": summary["repaired_times"], "Alerts suppressed": sum(summary["suppressed"])}
    cells = [(h.td[description], render_number_cell(count)) for description, count in counts.items() if count]
    warnings = messages and h.ul(".warnings")[[h.li(".item")[message] for message in messages]]
    note = "" if cells or warnings else "Nothing."
    return render_section(
        "skipped",
        "What could not be seen",
        warnings,
        cells and render_table(("What", "#Count"), render_rows(cells)),
        note=note,
    )


def _render_inputs(files: list[dict[str, Any]], has_multiple_points: bool) -> Node:
    if not files:
        return None
    cells = (
        [
            has_multiple_points and render_number_cell(file["point"]),
            h.td(".path")[
                file["path"],
                "sha256" in file and h.div[h.small["SHA-256 ", file["sha256"]]],
                "problem" in file and h.div(".problem")[file["problem"]],
            ],
            render_number_cell(file["bytes"], f"{file['bytes']:,}" if file["bytes"] else "a pipe"),
            render_number_cell(file["packets"]),
            *(h.td[format_time(file[edge]) if edge in file else ""] for edge in ("first_seen", "last_seen")),
        ]
        for file in files[:MAX_FILES]
    )
    note = f"{format_si(sum(file['bytes'] for file in files))} in all."
    if len(files) > MAX_FILES:
        note += f" The first {MAX_FILES:,} are shown; summary.json has the rest."
    headings = ["File", "#Bytes", "#Packets", "From (UTC)", "To (UTC)"]
    if has_multiple_points:
        headings.insert(0, "#Capture point")
    return render_section("inputs", "Inputs", render_table(headings, render_rows(cells)), note=note)
