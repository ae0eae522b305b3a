"""sensord indicators"""

import sys
from pathlib import Path

import click

import sensord
from sensord.cli.common import PATH
from sensord.util.text import escape_unprintable
lazy from sensord.hunting.exports import FORMATTERS


@click.command("indicators")
@click.argument("directory", type=PATH, help="The directory that --out or the daemon wrote.")
@click.argument("target", default="", help="Only the incidents with this id, host or domain.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["plain", "zeek", "stix"], case_sensitive=False),
    default="plain",
    show_default=True,
    help="A list, a Zeek intel file or a STIX 2.1 bundle.",
)
@click.option(
    "--fingerprints",
    "include_fingerprints",
    is_flag=True,
    help="Also print JA3 and JA4, which benign programs may share.",
)
def print_indicators(directory: Path, target: str, output_format: str, include_fingerprints: bool) -> None:
    """Print what to block. Popular and shared services are left out, and named on standard error."""
    results = sensord.load_results(directory)
    candidates = results.list_indicators(target, keep_shared=True, include_fingerprints=include_fingerprints)
    for each in candidates:
        if each.exclusion:
            print(escape_unprintable(f"sensord: left out {each.value}: {each.exclusion}", None), file=sys.stderr)
    sys.stdout.write(FORMATTERS[output_format]([each for each in candidates if not each.exclusion]))
