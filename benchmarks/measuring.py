"""Measure the resource usage of a process. Imports are minimal, as a child inherits its parent's peak memory."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
SENSORD = [sys.executable, "-m", "sensord"]
DEMO = ROOT / "pcaps/demo.pcap"
TIMEOUT_SECONDS = 180  # a run is terminated after this time

Command = Sequence[str | Path]


class ResourceUsage(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def compile_bytecode() -> None:
    """Compile the package to bytecode, as installing a wheel does."""
    compileall.compile_dir(ROOT / "sensord", quiet=1)


def run_once(command: Command, timeout_seconds: float = TIMEOUT_SECONDS) -> ResourceUsage:
    """Run `command` with its input files in the page cache. "{}" in an argument becomes an empty directory."""
    if files := [part for part in command if isinstance(part, Path) and part.is_file()]:
        subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)
    with tempfile.TemporaryDirectory() as directory:
        arguments = ["timeout", str(timeout_seconds), *(str(part).replace("{}", directory) for part in command)]
        started = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status and seconds < timeout_seconds:
        raise SystemExit(f"failed: {' '.join(arguments)}")
    return ResourceUsage(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def measure_commands(
    commands: dict[str, Command], runs: int, no_repeat_seconds: float = 20
) -> dict[str, ResourceUsage]:
    """Return each command's minimum times and maximum memory over `runs` interleaved runs. A command that takes at
    least `no_repeat_seconds` runs once.
    """
    usages: dict[str, list[ResourceUsage]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            if not usages[name] or usages[name][-1].seconds < no_repeat_seconds:
                usages[name].append(run_once(command))
    return {name: _aggregate_runs(*zip(*samples, strict=True)) for name, samples in usages.items()}


def _aggregate_runs(
    seconds: Sequence[float], cpu_seconds: Sequence[float], megabytes: Sequence[float]
) -> ResourceUsage:
    return ResourceUsage(min(seconds), min(cpu_seconds), max(megabytes))
