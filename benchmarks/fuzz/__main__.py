"""Fuzz the parsers, with numba's bounds checks on. They take turns, so an interrupted run has covered all of them.

A failure is an exception other than `SensordError`, 10 s of CPU time for a case, or 1.5 GB of memory. A crash or a hang
ends the run; the case's number is then in build/fuzz/TARGET/case, beside its files. `--case N` runs one case again.

    python -m benchmarks.fuzz [TARGET...] [--minutes 10 | --seconds N] [--captures DIRECTORY...] [--seed 0] [--case N]
"""

import argparse
import faulthandler
import os
import resource
import shutil
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stderr
from itertools import count, zip_longest
from pathlib import Path

from benchmarks.fuzz import TARGETS, Target, is_accepted

# Numba reads the setting when it is imported, and its cache cannot tell checked code from unchecked.
BOUNDS_CHECK_ENVIRONMENT = {"NUMBA_BOUNDSCHECK": "1", "SENSORD_CACHE": "build/checked-kernels"}
MAX_CPU_SECONDS, TIMEOUT_SECONDS = 10, 600  # per case; the timeout is wall-clock time and includes compilation
TURN_SECONDS = 5  # of CPU time
MAX_RESIDENT_BYTES, MAX_ALLOCATED_BYTES = 1500 << 20, 6 << 30


def run_case(target: Target, seed: int, case: int, is_retry: bool = False) -> str:
    """Run one case, and return `accepted`, `refused`, or a description of the failure."""
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
    started, peak = time.process_time(), _read_peak_memory()
    try:
        result = "accepted" if is_accepted(target, seed, case) else "refused"
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = [entry for entry in frames if "site-packages" not in entry.filename and "/lib/" not in entry.filename][
            -1
        ]
        return f"{type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}"
    if time.process_time() - started > MAX_CPU_SECONDS:  # the first time, it may have compiled
        return "too slow" if is_retry else run_case(target, seed, case, is_retry=True)
    return "too much memory" if _read_peak_memory() > max(peak, MAX_RESIDENT_BYTES) else result


def _read_peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def fuzz_target(name: str, target: Target, directory: Path, seed: int, seconds: float) -> Iterator[int]:
    """Run cases for `seconds` of CPU time. After each TURN_SECONDS of it, report and yield the failure count."""
    outcomes, cpu_seconds, next_report = Counter[str](), 0.0, TURN_SECONDS
    for case in count():
        (directory / "case").write_text(f"{case}\n")
        started = time.process_time()
        outcomes[result := run_case(target, seed, case)] += 1
        if outcomes[result] == 1 and result not in ("accepted", "refused"):
            print(f"{name} --case {case}: {result}", flush=True)
        cpu_seconds += min(time.process_time() - started, MAX_CPU_SECONDS)  # a case that compiles counts only this much
        failure_count = outcomes.total() - outcomes["accepted"] - outcomes["refused"]
        if cpu_seconds > min(next_report, seconds):
            next_report += TURN_SECONDS
            summary = f"{name}: {outcomes.total():,} cases, {outcomes['refused']:,} refused, {failure_count} failures"
            details = target.format_progress() if hasattr(target, "format_progress") else ""
            print(f"{summary}; {cpu_seconds:.0f} s of CPU, at most {_read_peak_memory() >> 20} MB{details}", flush=True)
            yield failure_count
        if cpu_seconds > seconds:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; else all")
    parser.add_argument("--captures", type=Path, nargs="+", default=[], help="directories of additional seed captures")
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time, for each target")
    parser.add_argument("--seconds", type=float, help="for each target; overrides --minutes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int)
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()}")
    if not BOUNDS_CHECK_ENVIRONMENT.items() <= os.environ.items():
        raise SystemExit(
            subprocess.call([sys.executable, *sys.orig_argv[1:]], env=os.environ | BOUNDS_CHECK_ENVIRONMENT)
        )
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_ALLOCATED_BYTES, MAX_ALLOCATED_BYTES))
    faulthandler.enable()
    captures = [
        path for directory in args.captures for path in sorted(directory.rglob("*.pcap*")) if path.stat().st_size
    ]
    runs, has_failed = [], False
    with Path(os.devnull).open("w") as devnull, redirect_stderr(devnull):
        for name in args.targets or TARGETS:
            shutil.rmtree(directory := Path("build/fuzz", name), ignore_errors=True)
            directory.mkdir(parents=True)
            target = TARGETS[name](directory, captures)
            if args.case is None:
                runs.append(fuzz_target(name, target, directory, args.seed, args.seconds or 60 * args.minutes))
            else:
                print("accepted" if is_accepted(target, args.seed, args.case) else "refused")
        for failure_counts in zip_longest(*runs):
            has_failed |= any(failure_counts)
    raise SystemExit(has_failed)


main()
