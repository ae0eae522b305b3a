"""sensord flows"""

import json
import sys
from pathlib import Path

import click

from sensord.cli.common import PATH, captures_argument, config_option, filter_option, json_option, show_progress
from sensord.errors import SensordError
lazy from sensord.api.flows import FlowReader
lazy from sensord.cli.terminal import format_summary
lazy from sensord.config import load_config


@click.command("flows")
@captures_argument
@click.option(
    "--output",
    "-o",
    type=PATH,
    metavar="FILE",
    help=".csv or .parquet: CICFlowMeter's columns. .log: Zeek's conn.log. .json: EVE. "
    "Without it, CSV goes to standard output.",
)
@click.option(
    "--columns",
    type=click.Choice(["corrected", "cicids2017", "cicids2018"], case_sensitive=False),
    default="corrected",
    show_default=True,
    help="Whose spelling of the CIC columns to use.",
)
@filter_option
@config_option
@json_option
def meter_flows(
    inputs: tuple[Path, ...], output: Path | None, columns: str, bpf_filter: str, config: Path | None, as_json: bool
) -> None:
    """Meter captures into a table of flows."""
    if as_json and not output:
        raise SensordError("--json prints the counts on standard output; give the flows a file with -o")
    if sys.stdout is None and not output:
        raise SensordError("standard output is closed; give the flows a file with -o")
    with show_progress() as update_progress:
        reader = FlowReader(inputs, bpf_filter, columns, load_config(config), on_progress=update_progress)
        counts = reader.write(output) if output else reader.write_to(sys.stdout.buffer, "csv")
    if as_json:
        print(json.dumps(vars(counts)))
    else:
        print(format_summary(vars(counts)), file=sys.stderr)
