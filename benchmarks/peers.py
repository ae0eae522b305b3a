"""Compare sensord with each peer that is installed, on the `mix` and `flood` workloads.

A job runs sensord and its peers in turn, `--pairs` times. A time is the median of whole processes, with the input in
the page cache and the kernels compiled; a speedup is the median of the pairs' ratios; memory is the highest peak.

    python -m benchmarks.peers BENIGN_CAPTURES [--directory DIR] [--pairs 5] [--jobs analyze-mix,small]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.measuring import DEMO, SENSORD, TIMEOUT_SECONDS, Command, ResourceUsage, compile_bytecode, run_once

WORKLOAD_PACKETS = {"mix": 5_000_000, "flood": 2_000_000}
SURICATA_OUTPUTS = {"mix": "application", "flood": "flows"}  # `flood` has no application records
NFSTREAM = (
    "import sys, nfstream; sum(1 for _ in nfstream.NFStreamer(sys.argv[1], statistical_analysis=True, n_dissections=0))"
)
COMPILATION_TIMEOUT_SECONDS = 1800
DEFAULT_JOBS = "analyze-mix,analyze-flood,flows-mix,flows-flood,small"


def build_analyze_arguments(capture: Path) -> Command:
    return ["analyze", capture, "--out", "{}"]


def build_flows_arguments(capture: Path, file_name: str = "x.parquet") -> Command:
    return ["flows", capture, "-o", "{}/" + file_name]


def prepare_workload(name: str, options: argparse.Namespace) -> Path:
    """Return the absolute path of the workload `name`, and generate it if it does not exist."""
    capture = (options.directory / f"{name}.pcap").resolve()
    if not capture.exists():
        capture.parent.mkdir(parents=True, exist_ok=True)
        arguments = name, capture, "--packets", str(WORKLOAD_PACKETS[name]), "--captures", options.captures
        subprocess.run([sys.executable, "-m", "benchmarks.workloads", *arguments], check=True)
    return capture


def compare_commands(
    title: str, build_arguments: Callable[[Path], Command], capture: Path, peers: dict, options: argparse.Namespace
) -> None:
    """Print a table of sensord with `build_arguments(capture)`, and of the installed programs in `peers`."""
    programs = {"sensord": SENSORD}
    if options.baseline:
        programs["baseline"] = ["env", "-C", options.baseline.resolve(), "PYTHONPATH=.", *SENSORD]
    commands = {name: [*program, *build_arguments(capture)] for name, program in programs.items()}
    for command in commands.values():  # compiles the kernels
        run_once(command, timeout_seconds=COMPILATION_TIMEOUT_SECONDS)
    commands |= {name: command for name, command in peers.items() if shutil.which(command[0])}
    usages: dict[str, list[ResourceUsage]] = {name: [] for name in commands}
    for _ in range(options.pairs):
        for name, command in commands.items():
            usages[name].append(run_once(command))
    print(f"\n| {title} | Time | Range | CPU | Memory | Speedup of sensord |\n|---|---|---|---|---|---|")
    for name, runs in usages.items():
        seconds, cpu_seconds, megabytes = zip(*runs, strict=True)
        speedup = median(run.seconds / own.seconds for run, own in zip(runs, usages["sensord"], strict=True))
        print(
            f"| {name} | {'over ' * (median(seconds) >= TIMEOUT_SECONDS)}{median(seconds):.2f} s "
            f"| {min(seconds):.2f} to {max(seconds):.2f} s | {median(cpu_seconds):.1f} s | {max(megabytes):,.0f} MB "
            f"| {'' if name == 'sensord' else f'{speedup:.1f}x'} |",
            flush=True,
        )


def compare_analysis(workload: str, options: argparse.Namespace) -> None:
    capture, outputs = prepare_workload(workload, options), SURICATA_OUTPUTS[workload]
    settings = Path(__file__).with_name(f"suricata-{outputs}.yaml")
    suricata = ["suricata", "-c", settings, "-S", os.devnull, "-k", "none", "-r", capture, "-l", "{}"]
    peers = {f"Suricata, {settings.name}": suricata}
    compare_commands(f"`analyze --out` on `{workload}`", build_analyze_arguments, capture, peers, options)


def compare_flows(workload: str, file_name: str, options: argparse.Namespace) -> None:
    capture = prepare_workload(workload, options)
    peers: dict[str, Command] = {"nfpcapd": ["nfpcapd", "-r", capture, "-w", "{}"]}
    if options.nfstream and workload == "mix":  # it needs minutes for the flood
        peers["NFStream"] = [options.nfstream, "-c", NFSTREAM, capture]
    build_arguments = partial(build_flows_arguments, file_name=file_name)
    compare_commands(f"`flows -o {file_name}` on `{workload}`", build_arguments, capture, peers, options)


def measure_small_capture(options: argparse.Namespace) -> None:
    compare_commands("`analyze --out` on demo.pcap", build_analyze_arguments, DEMO, {}, options)


def measure_first_run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as cache:
        command = ["env", f"SENSORD_CACHE={cache}", *SENSORD, *build_analyze_arguments(DEMO)]
        usage = run_once(command, timeout_seconds=COMPILATION_TIMEOUT_SECONDS)
    print(f"\nThe first `analyze --out` on demo.pcap takes {usage.seconds:.0f} s and {usage.megabytes:,.0f} MB")


def measure_scaling(options: argparse.Namespace) -> None:
    """Run ten copies of `mix`, which take 14 GB of disk."""
    mix = prepare_workload("mix", options)
    repeated_path = mix.with_name("mix-ten-times.pcap")
    script = "import sys, pathlib, benchmarks.inputs as b; one, ten = map(pathlib.Path, sys.argv[1:])"
    subprocess.run([sys.executable, "-c", f"{script}; b.repeat_in_time(one, 10, ten)", mix, repeated_path], check=True)
    print("\n| Ten copies of `mix` | Time | Memory |\n|---|---|---|")
    for name, build_arguments in ("`analyze --out`", build_analyze_arguments), ("`flows`", build_flows_arguments):
        usage = run_once([*SENSORD, *build_arguments(repeated_path)])
        print(f"| {name} | {usage.seconds:.1f} s | {usage.megabytes:,.0f} MB |", flush=True)
    repeated_path.unlink()


JOBS: dict[str, Callable[[argparse.Namespace], None]] = {
    **{f"analyze-{name}": partial(compare_analysis, name) for name in WORKLOAD_PACKETS},
    **{f"flows-{name}": partial(compare_flows, name, "x.parquet") for name in WORKLOAD_PACKETS},
    **{f"csv-{name}": partial(compare_flows, name, "x.csv") for name in WORKLOAD_PACKETS},
    **{f"conn-{name}": partial(compare_flows, name, "conn.log") for name in WORKLOAD_PACKETS},
    "small": measure_small_capture,
    "first-run": measure_first_run,
    "scale": measure_scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captures", type=Path, help="the benign captures that `mix` is made of")
    parser.add_argument("--directory", type=Path, default=Path("build"), help="where the workloads are kept")
    parser.add_argument("--pairs", type=int, default=5, help="runs of each program in each job")
    parser.add_argument("--jobs", default=DEFAULT_JOBS, help=f"any of {', '.join(JOBS)} (default: {DEFAULT_JOBS})")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="another version of sensord to compare with")
    parser.add_argument("--nfstream", metavar="PYTHON", help="an interpreter that has NFStream, for `flows-mix`")
    options = parser.parse_args()
    if unknown_jobs := set(options.jobs.split(",")) - JOBS.keys():
        parser.error(f"--jobs: unknown job {min(unknown_jobs)!r}")
    if options.pairs < 1:
        parser.error("--pairs must be at least 1")
    compile_bytecode()
    for name in options.jobs.split(","):
        JOBS[name](options)


if __name__ == "__main__":
    main()
