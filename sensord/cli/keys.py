"""sensord keys"""

from pathlib import Path

import click

from sensord.cli.common import PATH
lazy from sensord.sinks.zeromq.endpoints import make_keys


@click.command("keys")
@click.argument("names", nargs=-1, required=True, type=PATH, help="Write NAME.public and NAME.secret for each.")
def create_keys(names: tuple[Path, ...]) -> None:
    """Make CURVE keys, for ZeroMQ across a network."""
    for name in names:
        print(*make_keys(name), sep="\n")
