"""Measure the overhead of protocol inference in `sensord analyze`, alternating runs with and without the stage.

    python -m benchmarks.protocols_overhead [CAPTURE] [--runs N]

The default capture is one day of 300 synthetic protocols. The sensor's budget does not cover them all, so the counts of
learned protocols and of ports without a profile are printed too.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import inputs

WITH_STAGE = "from sensord.cli import main; main()"
WITHOUT_STAGE = f"""
import numpy
from sensord.inference import conformance, stage
empty_result = stage.ConformanceResult(numpy.empty(0, conformance.CONFORMANCE), [], [])
stage.ProtocolInferenceStage.process_flows = lambda _, flows, services: empty_result
{WITH_STAGE}"""


def time_analysis(program, capture):
    """Return the wall-clock and CPU seconds of one `analyze` process."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, "-c", program, "analyze", capture], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - start, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def print_overhead(capture, run_count):
    command = [sys.executable, "-c", WITH_STAGE, "analyze", capture]  # also compiles, and fills the page cache
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    print(*(line for line in output.splitlines() if line.startswith("Unknown protocols")))
    pairs = [(time_analysis(WITHOUT_STAGE, capture), time_analysis(WITH_STAGE, capture)) for _ in range(run_count)]
    for index, clock in enumerate(["wall", "CPU"]):
        without, with_stage = (statistics.median(pair[side][index] for pair in pairs) for side in (0, 1))
        print(
            f"{clock}: {without:.2f} s without the stage, {with_stage:.2f} s with it: {with_stage / without - 1:+.0%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capture", nargs="?", type=Path)
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        capture = options.capture or Path(directory, "unknown.pcap")
        if not options.capture:
            inputs.write_pcap(capture, inputs.generate_unknown_protocols(np.random.default_rng(inputs.SEED)))
        print_overhead(capture, options.runs)


if __name__ == "__main__":
    main()
