"""sensord analyze"""

import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import click
lazy import msgspec

import sensord
from sensord.cli.common import (
    PATH,
    captures_argument,
    config_option,
    filter_option,
    foreign_model_option,
    json_option,
    model_option,
    plugins_option,
    show_progress,
)
lazy from sensord.cli.terminal import format_summary, print_incidents
lazy from sensord.config import load_config
lazy from sensord.util.resident_memory import limit_heap_fragmentation

_MIN_MAPPED_BYTES = 4 << 20  # from this size, NumPy requests huge pages, so a new mapping takes few page faults


def _parse_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip().upper().removesuffix("UTC").strip().replace("/", "-"))
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is not a time such as 2025-03-01, '2025-03-01 14:30' or ...T14:30+02:00"
        ) from None


def _build_time_option(name: str, description: str) -> Any:
    return click.option(
        name, type=_parse_time, metavar="TIME", help=f"{description}: ISO 8601, in UTC unless it has a zone."
    )


@click.command("analyze")
@captures_argument
@click.option("--out", type=PATH, metavar="DIR", help="A directory for the report, incidents, logs and summary.")
@click.option("--zmq", metavar="ENDPOINT", help="Also publish the alerts here.")
@model_option
@config_option
@plugins_option
@filter_option
@_build_time_option("--since", "Take only packets from this time on")
@_build_time_option("--until", "Take only packets before this time")
@click.option("--hash", "hash_inputs", is_flag=True, help="Record the SHA-256 of each input.")
@click.option("--parquet", is_flag=True, help="Also write the logs, channels and hosts as Parquet.")
@click.option("--workers", type=int, metavar="N", help="Share the work among this many Dask workers.")
@click.option("--scheduler", metavar="ADDRESS", help="Use an existing Dask cluster.")
@foreign_model_option
@json_option
def analyze_inputs(
    inputs: tuple[Path, ...],
    out: Path | None,
    model_directory: Path | None,
    config: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Find and rank the incidents in captures.

    The inputs may also be Suricata's eve.json, and Zeek's notice.log, conn.log and application logs.
    """
    limit_heap_fragmentation(_MIN_MAPPED_BYTES)
    with show_progress() as update_progress:
        analysis = sensord.analyze(
            inputs, out, model=model_directory, config=load_config(config), on_progress=update_progress, **options
        )
    if as_json:
        sys.stdout.buffer.write(msgspec.json.encode(analysis) + b"\n")
        return

    print_incidents(analysis.incidents)
    print(format_summary(analysis.summary))
    if out:
        print(f"The report is {out / 'report.html'}, beside the logs.")
