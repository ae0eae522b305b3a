"""The task that runs the main lane on a worker: it combines the incidents and writes the report."""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from sensord.capture.points import CaptureReader
from sensord.cluster.job import Job
from sensord.cluster.scheduling import CurrentTask
from sensord.sinks.output_directory import ResultsDirectory
from sensord.storage.atomic import write_atomically

PROGRESS_FILE = "progress"  # the bytes of the input that the main lane has passed, in decimal
_PROGRESS_INTERVAL = 0.5  # seconds


class MeteredPoint(NamedTuple):
    job: Job
    reader: CaptureReader  # as if it had read the capture point


class MainLaneContext(NamedTuple):
    points: list[MeteredPoint]
    results: ResultsDirectory | None
    wait_for_output: Callable[[Path], None]
    on_progress: Callable[[int, int], None]


def run_main_lane[Result](
    function: Callable[[MainLaneContext], Result], points: list[MeteredPoint], directory: Path, out: Path | None
) -> tuple[Result, Path]:
    """Return the result of `function`, and the subdirectory of `directory` with the files that it wrote for `out`."""
    for abandoned in directory.glob("results-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    task, write_path, next_time = CurrentTask(), Path(mkdtemp(prefix="results-", dir=directory)), 0.0

    def write_progress(done: int, total: int) -> None:
        nonlocal next_time
        task.check_cancellation()
        if time.monotonic() >= next_time:
            next_time = time.monotonic() + _PROGRESS_INTERVAL
            with write_atomically(directory / PROGRESS_FILE) as file:
                file.write(b"%d" % done)

    with ExitStack() as stack:
        results = ResultsDirectory(out, write_path, stack) if out else None
        return function(MainLaneContext(points, results, task.wait_for_input, write_progress)), write_path
