"""Write conn.log and the application logs on a worker, and move them into the results."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sensord.config import Config
from sensord.engine.sink import Sink
from sensord.formats.zeek.log import format_footer
from sensord.payload.signatures import Service
from sensord.sinks.base import SinkContext
from sensord.sinks.output_directory import ResultsDirectory
from sensord.sinks.registry import open_sinks
from sensord.sinks.zeek_logs import ApplicationLogSink, ConnLogSink

LOG_SINKS = ConnLogSink, ApplicationLogSink  # they read only the source's batch


@contextmanager
def open_log_sinks(directory: Path, config: Config, services: Sequence[Service]) -> Iterator[list[Sink]]:
    """Yield sinks that write to `directory`. If the block succeeds, their files are complete and durable."""
    with ExitStack() as stack:
        context = SinkContext(config, services, ResultsDirectory(directory, directory, stack))
        sinks = open_sinks(context, stack, LOG_SINKS)
        yield sinks
        for sink in sinks:
            sink.end_analysis([], {})
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def move_logs(source: Path, destination: Path, is_json: bool) -> None:
    """Move the logs in `source` to `destination`. The rows of one that is already there are appended to it."""
    for path in source.iterdir():
        target = destination / path.name
        if not target.exists():
            path.rename(target)
            continue
        with path.open("rb") as log, target.open("r+b") as combined:
            if not is_json:
                next(line for line in log if line.startswith(b"#types"))
            combined.seek(0 if is_json else -len(format_footer()), os.SEEK_END)
            shutil.copyfileobj(log, combined)
        path.unlink()
