"""`python -m pcaps`: write or record labelled captures."""

from pathlib import Path

import click

from pcaps.demo import write_demo
from pcaps.infection import write_infection
from pcaps.manifest import write_manifest
from pcaps.office import OfficeSimulation
from pcaps.record import record_rounds, record_tools
from pcaps.training import write_training_captures

PATH = click.Path(path_type=Path)

app = click.Group(help="Generate or record labelled captures.", context_settings={"show_default": True})
seed_option = click.option("--seed", default=0, help="The same seed gives the same bytes.")


@app.command("training")
@click.argument("output_directory", type=PATH)
@seed_option
@click.option(
    "--share",
    type=click.FloatRange(0),
    default=1,
    help="Scales the number of captures; each scenario gets one at least.",
)
def generate_training(output_directory: Path, seed: int, share: float) -> None:
    """Write the training captures and their manifest.tsv."""
    entries = list(write_training_captures(output_directory, seed, share))
    write_manifest(output_directory, entries)
    print(f"{len(entries)} captures in {output_directory}")


@app.command("demo")
@click.argument("file", type=PATH)
def generate_demo(file: Path) -> None:
    """Write the demo: a small office with four attacks."""
    write_demo(file)


@app.command("infection")
@click.argument("file", type=PATH)
def generate_infection(file: Path) -> None:
    """Write the demo's second capture: an infection in the same office."""
    write_infection(file)


@app.command("office")
@click.argument("file", type=PATH)
@click.option("--hosts", type=click.IntRange(5, 2000), default=200)
@click.option("--hours", type=click.FloatRange(0.1, 168), default=24)
@seed_option
def generate_office(file: Path, hosts: int, hours: float, seed: int) -> None:
    """Write a benign network's day, for counting false incidents."""
    OfficeSimulation(hosts, hours, seed).write(file)


@app.command("record")
@click.argument("output_directory", type=PATH)
@click.option(
    "--rounds", type=click.IntRange(1, 8), default=4, help="Each round has another link speed and snap length."
)
@click.option("--seconds", type=click.FloatRange(1, 45), default=22, help="How long a round's clients run.")
def record_sessions(output_directory: Path, rounds: int, seconds: float) -> None:
    """Record real servers and clients in temporary namespaces. Needs root."""
    record_rounds(output_directory, rounds, seconds)


@app.command("tools")
@click.argument("output_directory", type=PATH)
@click.option("--seconds", type=click.FloatRange(1, 120), default=40, help="How long a tool may run.")
@click.option("--only", multiple=True, help="A tool to record, in place of all.")
def record_tool_runs(output_directory: Path, seconds: float, only: tuple[str, ...]) -> None:
    """Record Debian's scanners, guessers and tunnels against test hosts in temporary namespaces. Needs root."""
    record_tools(output_directory, seconds, only)


if __name__ == "__main__":
    try:
        app(prog_name="python -m pcaps")
    except OSError as error:
        raise SystemExit(f"pcaps: {error}") from None
