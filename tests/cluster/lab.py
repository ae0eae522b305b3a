"""A real Dask scheduler and workers, as processes on loopback."""

import json
import math
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from distributed import Client

from tests.waiting import TIMEOUT_SECONDS

ROOT = Path(__file__).parents[2]


@contextmanager
def start_dask_cluster(directory, workers):
    def start_process(*arguments):
        common = (
            "--host",
            "127.0.0.1",
            "--scheduler-file",
            scheduler_file,
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
        )
        command = [sys.executable, "-m", "dask", *arguments, *common]
        processes.append(subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL))

    scheduler_file, processes = directory / "scheduler.json", []
    try:
        start_process("scheduler", "--port", "0")
        for _ in range(workers):
            start_process("worker", "--no-nanny", "--nthreads", "1", "--local-directory", directory)
        while not (scheduler_file.exists() and scheduler_file.stat().st_size):
            assert processes[0].poll() is None, "the scheduler did not start"
            time.sleep(0.1)
        with Client(scheduler_file=str(scheduler_file), set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=TIMEOUT_SECONDS)
        address = json.loads(scheduler_file.read_text())["address"]
        yield SimpleNamespace(address=address, scheduler=processes[0], workers=processes[1:])
    finally:
        for process in processes:
            process.kill()
            process.wait()


def split_capture(capture, pieces, directory):
    packets = int(subprocess.check_output(["capinfos", "-TrMc", capture]).split()[-1])
    directory.mkdir()
    subprocess.run(
        ["editcap", "-F", "pcap", "-c", str(math.ceil(packets / pieces)), capture, directory / "part.pcap"], check=True
    )
    return directory


def kill_on_progress(worker, fraction):
    """Return a function for `on_progress`. Partitions are the first half of the progress, and lanes the second."""

    def check_progress(done, total):
        if fraction * total < done and worker.poll() is None:
            worker.kill()
            worker.wait()

    return check_progress


def read_sorted_lines(path):
    """Return the rows of a log in sorted order: connections that expire in the same tick have no defined order."""
    return sorted(line for line in path.read_bytes().splitlines() if not line.startswith(b"#"))
