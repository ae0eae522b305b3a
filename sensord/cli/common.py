"""Parameters, terminal output and the control socket client that several commands share."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
lazy from rich.console import Console
lazy from rich.progress import Progress

from sensord.util.text import escape_unprintable
lazy from sensord.daemon.control import send_command
lazy from sensord.sinks.zeromq.endpoints import get_default_socket_directory


class _NonEmptyPath(click.Path):
    """Rejects "", such as an unset shell variable, which pathlib would convert to the working directory."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("the path is empty; the working directory is '.'", param, ctx)
        return super().convert(value, param, ctx)


PATH = _NonEmptyPath(path_type=Path)
UNCHECKED_PATH = _NonEmptyPath(path_type=Path, readable=False)  # the command itself reports an unreadable file
PATH_TEXT = click.Path(readable=False)  # a str, which the shell completes as a path

captures_argument = click.argument(
    "inputs",
    nargs=-1,
    required=True,
    type=UNCHECKED_PATH,
    help="Capture files, directories of them, or - for standard input.",
)
filter_option = click.option(
    "--filter", "bpf_filter", default="", metavar="BPF", help="Take only packets that match this BPF filter."
)
config_option = click.option("--config", type=PATH, metavar="FILE", help="A configuration file in TOML.")
plugins_option = click.option(
    "--plugin",
    "plugins",
    type=PATH_TEXT,
    multiple=True,
    metavar="PLUGIN",
    help="A file, a directory or a name. Repeatable.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")

model_option = click.option(
    "--model", "model_directory", type=PATH, metavar="DIR", help="A model directory, in place of the bundled model."
)
model_directory_option = partial(
    click.option, "--model", "directory", type=PATH, metavar="DIR", help="The model's directory."
)
foreign_model_option = click.option("--force", is_flag=True, help="Accept a model trained on another meter's tables.")

labelled_inputs_argument = partial(
    click.argument,
    "inputs",
    nargs=-1,
    type=UNCHECKED_PATH,
    help="Labelled tables, manifests of captures, or captures with --label.",
)
label_option = click.option(
    "--label", default="", metavar="NAME", help="The class of everything in the inputs; benign is ordinary traffic."
)
label_column_option = click.option(
    "--label-column", default="", metavar="NAME", help="The column of labels, if it has an unusual name."
)
benign_labels_option = click.option(
    "--benign-label",
    "benign_labels",
    multiple=True,
    metavar="PATTERN",
    help="A label, or glob pattern, that means benign. Repeatable.",
)

sockets_option = click.option(
    "--sockets", type=PATH, metavar="DIR", help="The directory of the daemon's sockets, if not the default."
)
daemon_option = click.option("--daemon", is_flag=True, help="Apply the command to the running daemon's model.")

_PROGRESS_DELAY = 0.7  # seconds before a bar appears


class OrderedGroup(click.Group):
    """A group that lists its commands in the order of their declaration."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands]


def send_daemon_command(sockets: Path | None, command: str, **arguments: Any) -> Any:
    return send_command(sockets or get_default_socket_directory(), command, **arguments)


def create_progress_logger() -> Callable[[str], None]:
    """Return a function that prints a step with the elapsed time to standard error."""
    started = time.monotonic()
    return lambda step: print(f"[{time.monotonic() - started:4.0f} s] {step}", file=sys.stderr, flush=True)


@contextmanager
def show_progress() -> Iterator[Callable[[int, int], None]]:
    """Yield a callback (bytes done, total) that draws a progress bar on a terminal after _PROGRESS_DELAY."""
    started = time.monotonic()
    bar: Any = None
    with ExitStack() as stack:

        def update_progress(done: int, total: int) -> None:
            nonlocal bar
            if bar is None and time.monotonic() - started > _PROGRESS_DELAY and sys.stderr.isatty():
                bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True, redirect_stdout=False))
                bar.add_task("Reading", total=total or None)
            if bar is not None:
                bar.update(bar.task_ids[0], completed=done)

        yield update_progress


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each of `rows`, with unprintable characters escaped and each column padded to one width."""
    rows = [[escape_unprintable(cell, None) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
