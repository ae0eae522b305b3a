"""Compare one process, one Dask worker and two on an archive, each held to one core, and then kill a worker.

The archive is consecutive copies of a capture, one file each, and then the demo's attacks. Every process is
warmed up on the demo first. The client and the scheduler may use every core.
"""

import argparse
import hashlib
import os
import shutil
import struct
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import psutil
from distributed import Client

from benchmarks.measuring import DEMO
from sensord.api.analysis import analyze
from sensord.capture.files import read_file
from sensord.capture.inputs import WORK_DIRECTORY
from sensord.capture.records import SECOND
from sensord.capture.stats import CaptureStats
from tests.cluster.lab import kill_on_progress, start_dask_cluster

PCAP_HEADER_BYTES, RECORD_HEADER_BYTES = 24, 16
WORK_FILE_KINDS = "parts", "deferred"
KILL_FRACTIONS = {"in a partition": 0.1, "in a lane": 0.7}  # of the progress


class Results(NamedTuple):
    incidents: Counter[tuple[Any, ...]]  # the family and hosts of each
    files: dict[str, tuple[int, int]]  # the row count and an order-independent hash of each file


def write_shifted_copy(capture: Path, output_path: Path, start_second: int, max_packets: int | None) -> int:
    """Copy a little-endian pcap so that it starts at `start_second`. Return the second after its last packet."""
    shift, end_second = None, start_second
    with output_path.open("wb") as output, capture.open("rb") as original:
        output.write(original.read(PCAP_HEADER_BYTES))
        for frames in read_file(capture, CaptureStats()):
            if not len(records := frames.records[:max_packets]):
                break
            shift = start_second - records["time"][0] // SECOND if shift is None else shift
            headers, seconds = (
                records["offset"] - RECORD_HEADER_BYTES,
                (records["time"] // SECOND + shift).astype("<u4"),
            )
            frames.data[headers[:, None] + np.arange(4)] = seconds.view(np.uint8).reshape(-1, 4)
            output.write(frames.data[headers[0] : records["offset"][-1] + records["captured"][-1]])
            max_packets, end_second = max_packets and max_packets - len(records), int(seconds.max()) + 1
    return end_second


def write_archive(capture: Path, directory: Path, copies: int, max_packets: int | None) -> None:
    directory.mkdir()
    with capture.open("rb") as file:
        (second,) = struct.unpack_from("<I", file.read(PCAP_HEADER_BYTES + 4), PCAP_HEADER_BYTES)
    for number, source in enumerate([*[capture] * copies, DEMO]):
        second = write_shifted_copy(source, directory / f"{number:03}.pcap", second, max_packets)


def summarize_file(path: Path) -> tuple[int, int]:
    row_count = digest = 0
    with path.open("rb") as file:
        for line in file:
            if not line.startswith(b"#"):
                row_count, digest = row_count + 1, digest + int.from_bytes(hashlib.blake2s(line).digest()[:8])
    return row_count, digest


def time_analysis(
    name: str, archive: Path, out: Path, cluster: Any = None, on_progress: Callable[[int, int], None] | None = None
) -> tuple[float, Results]:
    """Print the resources that one run takes, and return its duration and results."""
    workers = [psutil.Process(worker.pid) for worker in cluster.workers] if cluster and not on_progress else []
    processes = [psutil.Process(), *([psutil.Process(cluster.scheduler.pid)] if workers else []), *workers]
    work_sizes: dict[str, int] = {}
    partition_end_times: list[float] = []

    def read_usage() -> np.ndarray:
        return np.array([(sum(each.cpu_times()[:2]), each.io_counters().read_chars) for each in processes])

    def record_work_sizes(done: int, total: int) -> None:
        if done >= total // 2 and not work_sizes:
            partition_end_times.append(time.perf_counter())
            for kind in WORK_FILE_KINDS:
                work_sizes[kind] = sum(path.stat().st_size for path in (out / WORK_DIRECTORY).glob(f"*/*/{kind}-*"))

    before, started = read_usage(), time.perf_counter()
    analysis = analyze(
        archive, out, scheduler=cluster and cluster.address, on_progress=on_progress or record_work_sizes
    )
    seconds, (cpu_seconds, read_bytes) = time.perf_counter() - started, (read_usage() - before).T
    print(f"{name}: {seconds:.1f} s", flush=True)
    if not on_progress:
        print(f"  CPU {cpu_seconds.sum():.1f} s")
    if workers:
        archive_bytes = sum(path.stat().st_size for path in archive.iterdir())
        parts, deferred = (work_sizes[kind] / archive_bytes for kind in WORK_FILE_KINDS)
        partition_seconds = partition_end_times[0] - started
        print(f"  partitions {partition_seconds:.1f} s + lanes {seconds - partition_seconds:.1f} s")
        print(f"  client and scheduler {cpu_seconds[:2].sum() / cpu_seconds.sum():.1%} of the CPU time")
        print(f"  workers {', '.join(f'{each:.1f} s' for each in cpu_seconds[2:])}")
        print(f"  read by all processes: {read_bytes.sum() / archive_bytes:.3f} times the archive")
        print(f"  memory-mapped work files, not in that figure: records {parts:.3f}, which every lane reads, ", end="")
        print(f"deferred packets {deferred:.3f}")
    incidents = Counter((each.family, *map(tuple, (each.src_hosts, each.dst_hosts))) for each in analysis.incidents)
    files = {path.name: summarize_file(path) for pattern in ("*.log", "*.jsonl") for path in out.glob(pattern)}
    shutil.rmtree(out)
    return seconds, Results(incidents, files)


def print_differences(expected: Results, actual: Results) -> None:
    print(
        f"  {expected.incidents.total()} incidents; equal families and hosts: {actual.incidents == expected.incidents}"
    )
    for name in sorted(expected.files.keys() | actual.files.keys()):
        if (expected_file := expected.files.get(name, (0, 0))) != (actual_file := actual.files.get(name, (0, 0))):
            print(f"  {name} differs: {actual_file[0]:,} rows, and {expected_file[0]:,} in one process")


def prepare_workers(cluster: Any, cores: Sequence[int], out: Path) -> None:
    """Hold each worker to one of `cores`, and load the kernels on all."""
    for worker, core in zip(cluster.workers, cores, strict=False):
        for thread in psutil.Process(worker.pid).threads():
            os.sched_setaffinity(thread.id, {core})
    with Client(cluster.address, set_as_default=False) as client:
        client.gather([client.submit(analyze, DEMO, workers=address, pure=False) for address in client.nthreads()])
    analyze(DEMO, out, scheduler=cluster.address)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("capture", type=Path, help="a little-endian pcap, such as mix")
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--packets", type=int, help="of each copy; by default, all")
    parser.add_argument("--runs", default="one,two,killed", help="the cluster runs; by default, %(default)s")
    args = parser.parse_args()
    cores, runs = sorted(os.sched_getaffinity(0)), args.runs.split(",")
    with TemporaryDirectory() as name:
        directory = Path(name)
        archive, out = directory / "archive", directory / "out"
        write_archive(args.capture, archive, args.copies, args.packets)
        os.sync()
        analyze(DEMO, out)
        os.sched_setaffinity(0, cores[:1])
        durations = {}
        durations["one process"], expected = time_analysis("one process", archive, out)
        os.sched_setaffinity(0, cores)
        plans = [("one", "one worker", 1, None), ("two", "two workers", 2, None)]
        plans += [("killed", f"one of two killed {when}", 2, fraction) for when, fraction in KILL_FRACTIONS.items()]
        for _, title, worker_count, kill_fraction in (plan for plan in plans if plan[0] in runs):
            (cluster_directory := directory / title).mkdir()
            with start_dask_cluster(cluster_directory, worker_count) as cluster:
                prepare_workers(cluster, cores, out)
                on_progress = kill_on_progress(cluster.workers[0], kill_fraction) if kill_fraction else None
                durations[title], results = time_analysis(title, archive, out, cluster, on_progress)
                assert not kill_fraction or cluster.workers[0].poll() is not None, "the worker was not killed"
            print_differences(expected, results)
    for title in ("one worker", "one process") if "two workers" in durations else ():
        if title in durations:
            print(f"two workers against {title}: {durations[title] / durations['two workers']:.2f}x")


if __name__ == "__main__":
    main()
