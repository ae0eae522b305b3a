"""sensord hunt"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
lazy import msgspec

import sensord
from sensord.cli.common import UNCHECKED_PATH, align_columns, config_option, filter_option, json_option, show_progress
from sensord.util.text import escape_unprintable, format_duration
lazy from sensord.config import load_config
lazy from sensord.hunting.views import Channel
lazy from sensord.sinks.report.components import format_si

DEFAULT_LIMIT = 20
VIEWS = "channels", "beacons", "long-connections", "uploads", "rare-servers", "dns-zones", "fingerprints", "executables"


def _format_size(byte_count: int | None) -> str:
    return "-" if byte_count is None else format_si(byte_count)


_CHANNEL_COLUMNS: dict[str, Callable[[Channel], str]] = {
    "score": lambda row: f"{row.score:.2f}",
    "client": lambda row: row.src,
    "server": lambda row: f"{row.server_name} ({row.dst})" if row.server_name else row.dst,
    "port": lambda row: row.proto if row.dst_port is None else f"{row.proto}/{row.dst_port}",
    "connections": lambda row: f"{row.connections:,}",
    "every": lambda row: "-" if row.interval is None else f"{format_duration(row.interval)} ± {row.jitter:.0%}",
    "open for": lambda row: format_duration(row.duration) if row.duration else "-",
    "sent": lambda row: _format_size(row.bytes_sent),
    "received": lambda row: _format_size(row.bytes_received),
    "incident": lambda row: row.incident,
}
_OTHER_COLUMNS: dict[str, dict[str, Callable[[Any], str]]] = {
    "dns-zones": {
        "names": lambda row: f"{row.names:,}",
        "queries": lambda row: f"{row.queries:,}",
        "domain": lambda row: row.domain + " (popular)" * row.is_popular,
        "first client": lambda row: row.src,
        "example": lambda row: row.example,
    },
    "fingerprints": {
        "clients": lambda row: f"{row.client_count:,}",
        "uses": lambda row: f"{row.count:,}",
        "first client": lambda row: row.src,
        "first server": lambda row: row.server_name or row.dst,
        "type": lambda row: row.type,
        "value": lambda row: row.value,
    },
    "executables": {
        "time (UTC)": lambda row: f"{row.first_seen:%Y-%m-%d %H:%M:%S}",
        "client": lambda row: row.src,
        "server": lambda row: row.dst,
        "type": lambda row: row.mime_type + " (upload)" * row.is_upload,
        "size": lambda row: _format_size(row.size),
        "sha256": lambda row: row.sha256 or "-",
        "name": lambda row: row.name,
    },
}


@click.command("hunt")
@click.argument(
    "inputs",
    nargs=-1,
    required=True,
    type=UNCHECKED_PATH,
    help="A results directory, the daemon's directory, captures or logs.",
)
@click.option(
    "--view",
    type=click.Choice(VIEWS, case_sensitive=False),
    default="channels",
    show_default=True,
    help="What to list.",
)
@click.option("--limit", type=click.IntRange(1, 100), metavar="N", help="Rows to show: 20, or with --json 100.")
@config_option
@filter_option
@json_option
def rank_channels(
    inputs: tuple[Path, ...], view: str, limit: int | None, config: Path | None, bpf_filter: str, as_json: bool
) -> None:
    """Rank channels by suspicion, also below the alert threshold."""
    with show_progress() as update_progress:
        settings = load_config(config) if config else None
        views = sensord.hunt(inputs, config=settings, bpf_filter=bpf_filter, on_progress=update_progress)
    rows = getattr(views, view.replace("-", "_"))
    shown = rows[: limit or (None if as_json else DEFAULT_LIMIT)]
    for warning in views.warnings:
        print(escape_unprintable(f"sensord: {warning}"), file=sys.stderr)
    if as_json:
        sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(shown))
        return
    if not rows:
        print(f"No {view.replace('-', ' ')}.")
        return
    columns = _OTHER_COLUMNS.get(view, _CHANNEL_COLUMNS)
    heading, *lines = align_columns([[*columns], *([cell(row) for cell in columns.values()] for row in shown)])
    print(heading)
    for line, row in zip(lines, shown, strict=True):
        print(line)
        if view == "channels" and (reasons := row.format_reasons()):
            click.secho(escape_unprintable(f"       {reasons}"), dim=True)
    if len(shown) < len(rows):
        print(f"{len(shown)} of the first {len(rows)}; --limit shows more")
