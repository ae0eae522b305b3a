"""Run the tasks of an analysis whose outputs are not yet in the work directory, and combine their results."""

import hashlib
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import batched, chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import msgspec

from sensord import log
from sensord.capture.inputs import WORK_DIRECTORY
from sensord.capture.points import CaptureFile, CaptureReader
from sensord.cluster import partitions, planning
from sensord.cluster.job import Job, check_environment
from sensord.cluster.lanes import LOGS, LaneSummary, assign_lanes, run_lane
from sensord.cluster.logs import move_logs
from sensord.cluster.main_lane import PROGRESS_FILE, MainLaneContext, MeteredPoint, run_main_lane
from sensord.cluster.messages import DTYPES, read_message, read_messages, write_messages
from sensord.cluster.planning import FileStats
from sensord.cluster.scheduling import Cluster, connect_cluster
from sensord.cluster.slices import InvalidSliceError
from sensord.config import Config
from sensord.detect.model import Model
from sensord.errors import SensordError
from sensord.sinks.output_directory import ResultsDirectory
from sensord.version import __version__

_WORK_DIRECTORY_MODE = 0o700  # deferred packets have their payloads


class _Manifest(NamedTuple):
    """The choices of a run's first attempt, which a resumed run keeps."""

    worker_count: int
    hash_seed: int


@contextmanager
def open_coordinator(
    workers: int | None,
    scheduler: str | None,
    reader: CaptureReader,
    model: Model,
    config: Config,
    results: ResultsDirectory | None,
    is_main_on_client: bool,
    on_progress: Callable[[int, int], None],
) -> Iterator[Coordinator]:
    """The work directory is in `results`, which deletes it on success. Without `results`, it is temporary.

    With `is_main_on_client`, the caller runs the main lane, after `start_lanes`. Otherwise it calls `run_lanes`.
    """
    if reader.scapy_packets or not all(capture.size for capture in reader.pending_files):
        raise SensordError("workers read capture files themselves; they cannot be given packets or a pipe")
    config = msgspec.structs.replace(config, signatures=tuple(str(Path(each).absolute()) for each in config.signatures))
    with ExitStack() as stack:
        root = results.path.absolute() / WORK_DIRECTORY if results else Path(stack.enter_context(TemporaryDirectory()))
        cluster = stack.enter_context(connect_cluster(workers, scheduler))
        directory = root / _compute_fingerprint(reader, model, config, is_main_on_client)
        if (directory / "manifest").exists():
            log.info("resuming an interrupted analysis", directory=str(root))
        else:
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir(_WORK_DIRECTORY_MODE)
            directory.mkdir()
            write_messages(directory / "manifest", [_Manifest(cluster.worker_count, secrets.randbits(63))])
        file_sizes = {capture.path.absolute(): capture.size for capture in reader.pending_files}
        cluster.run_on_workers(check_environment, __version__, directory, file_sizes)
        manifest = read_message(directory / "manifest", _Manifest)
        lanes = assign_lanes(manifest.worker_count, is_main_on_client, bool(results))
        total_bytes = sum(file_sizes.values())
        yield Coordinator(cluster, directory, manifest, lanes, model, config, results, on_progress, total_bytes)


def _compute_fingerprint(reader: CaptureReader, model: Model, config: Config, is_main_on_client: bool) -> str:
    """Return a hash of everything that the intermediate files depend on."""
    paths = [*(capture.path for capture in reader.pending_files), *map(Path, config.signatures)]
    files = [(path.absolute(), (status := path.stat()).st_size, status.st_mtime_ns) for path in paths]
    return _compute_hash(
        __version__, DTYPES, files, model.version, config, reader.window, reader.bpf_filter, is_main_on_client
    )


def _compute_hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


@dataclass
class Coordinator:
    cluster: Cluster
    directory: Path
    manifest: _Manifest
    lanes: list[list[str]]  # the main lane first
    model: Model
    config: Config
    results: ResultsDirectory | None
    on_progress: Callable[[int, int], None]  # the partitions are its first half, and the lanes its second
    total_bytes: int
    _points: list[MeteredPoint] = field(default_factory=list)
    _file_stats: dict[str, FileStats] = field(default_factory=dict)  # estimates, until `_is_surveyed`
    _is_surveyed: bool = False
    _whole_names: set[str] = field(default_factory=set)  # of the files that cannot be sliced

    @property
    def writes_logs(self) -> bool:
        """Whether the LOG_SINKS are in a lane other than the main one."""
        return LOGS in chain(*self.lanes[1:])

    def start_lanes(self, reader: CaptureReader) -> MainLaneContext:
        """Meter all files of `reader`, and start the lanes other than the main one."""
        self._meter_points(reader)
        for call in self._list_lane_calls():
            self.cluster.submit_task(*call)
        return MainLaneContext(self._points, self.results, self.cluster.wait_for_output, self._report_lane_progress)

    def run_lanes[Result](self, reader: CaptureReader, function: Callable[[MainLaneContext], Result]) -> Result:
        """Meter all files of `reader`, and run every lane. Return the result of `function` on the main lane."""
        self._meter_points(reader)
        (progress_path := self.directory / PROGRESS_FILE).unlink(missing_ok=True)

        def read_progress() -> None:
            with suppress(OSError):
                self._report_lane_progress(int(progress_path.read_bytes()), self.total_bytes)

        main_call = run_main_lane, function, self._points, self.directory, self.results and self.results.path
        calls = self._list_lane_calls()
        main_index = 0 if self.cluster.worker_count > 1 else len(calls)  # it waits for the other lanes
        calls.insert(main_index, main_call)
        result, write_path = self.cluster.run_tasks(calls, read_progress, main_index)
        self.on_progress(self.total_bytes, self.total_bytes)
        if self.results:
            for path in write_path.iterdir():
                path.rename(self.results.write_path / path.name)
        return result

    def _report_lane_progress(self, done: int, total: int) -> None:
        self.on_progress(min((self.total_bytes + done) // 2, self.total_bytes), self.total_bytes)

    def _list_lane_calls(self) -> list[tuple[Any, ...]]:
        lanes = ((job, index) for job, _ in self._points for index in range(len(job.lanes)))
        return [(run_lane, job, index) for job, index in lanes if not job.get_path("lane", index).exists()]

    def _meter_points(self, reader: CaptureReader) -> None:
        """Plan the capture points of `reader` and meter them. A task that refutes the plan causes a new one."""
        self._file_stats = {each.name: planning.estimate_file_stats(each) for each in reader.pending_files}
        while True:
            plans = planning.select_point_files(reader, self._file_stats)
            jobs = [self._create_job(reader, files, number) for number, (_, files) in enumerate(plans, 1)]
            try:
                self._meter_partitions(jobs)
                break
            except InvalidSliceError as error:
                self._whole_names.add(CaptureFile(Path(error.args[0]), 0, 0).name)
                self.cluster.cancel_tasks()
            except partitions.OverlapError:
                self.cluster.cancel_tasks()
                self._survey_files(reader.pending_files)
        for job, (point_reader, files) in zip(jobs, plans, strict=True):
            _update_reader(point_reader, files, job)
            self._points.append(MeteredPoint(job, point_reader))

    def _create_job(self, reader: CaptureReader, files: Sequence[CaptureFile], capture_point: int) -> Job:
        divided = planning.divide_files(files, self.manifest.worker_count, self._whole_names)
        directory = self.directory / _compute_hash(capture_point, divided)
        directory.mkdir(exist_ok=True)
        options = reader.window, reader.bpf_filter, self.manifest.hash_seed, self._is_surveyed
        return Job(directory, self.model, self.config, capture_point, divided, self.lanes[0], self.lanes[1:], *options)

    def _meter_partitions(self, jobs: Sequence[Job]) -> None:
        """A partition needs files of the next one, so the last starts first."""
        tasks = [(job, index) for job in jobs for index in reversed(range(len(job.partitions)))]
        total_bytes = _count_bytes(tasks)

        def remove_completed_tasks() -> None:
            tasks[:] = [(job, index) for job, index in tasks if not job.get_path("summary", index).exists()]
            self.on_progress((total_bytes - _count_bytes(tasks)) // 2, self.total_bytes)

        remove_completed_tasks()
        self.cluster.run_tasks([(partitions.meter_partition, *task) for task in tasks], remove_completed_tasks)

    def _survey_files(self, captures: Sequence[CaptureFile]) -> None:
        """Read `captures` for their true times, which decide the capture point of each."""
        files = [CaptureFile(each.path.absolute(), each.start, each.size) for each in captures]
        group_size = len(files) // (self.manifest.worker_count * planning.MAX_PARTITIONS_PER_WORKER) + 1
        groups = {self.directory / _compute_hash(each): each for each in batched(files, group_size, strict=False)}
        calls = [(partitions.survey_files, group, path) for path, group in groups.items() if not path.exists()]
        self.cluster.run_tasks(calls, lambda: None)
        stats = chain.from_iterable(read_messages(path, FileStats) for path in groups)
        self._file_stats, self._is_surveyed = dict(zip((each.name for each in files), stats, strict=True)), True

    def install_logs(self) -> None:
        """Move the lanes' logs into the results, once every capture point is complete."""
        for job, _ in self._points if self.writes_logs else ():
            assert self.results
            path = job.get_path("lane", next(index for index, stages in enumerate(job.lanes) if LOGS in stages))
            log_directory = job.directory / read_message(path, LaneSummary).log_directory_name
            path.unlink()  # a resumed run has to write the logs again
            move_logs(log_directory, self.results.write_path, self.config.logs.zeek_json)


def _count_bytes(tasks: Sequence[tuple[Job, int]]) -> int:
    return sum(capture.size for job, index in tasks for capture in job.partitions[index])


def _update_reader(reader: CaptureReader, files: Sequence[CaptureFile], job: Job) -> None:
    """Give `reader` and its `files` the statistics of the partitions of `job`."""
    slice_stats: dict[str, list[FileStats]] = {}
    for index, slices in enumerate(job.partitions):
        summary = read_message(job.get_path("summary", index), partitions.PartitionSummary)
        reader.stats.merge_stats(partitions.restore_capture_stats(summary.capture_stats))
        reader.histograms += map(partitions.restore_histogram, summary.histograms)
        for capture, stats in zip(slices, summary.files, strict=True):
            slice_stats.setdefault(capture.name, []).append(stats)
    for capture in files:
        packet_counts, earliest_times, latest_times, _, _ = zip(*slice_stats[capture.name], strict=True)
        last = slice_stats[capture.name][-1]
        capture.packets, capture.earliest, capture.latest = sum(packet_counts), min(earliest_times), max(latest_times)
        capture.end = last.end
        capture.problem = last.problem.replace(f"the {last.packets} packets", f"the {capture.packets} packets")
        warning = f"{capture.path.absolute()}: {last.problem}"
        if warning in reader.stats.warnings:
            reader.stats.warnings[reader.stats.warnings.index(warning)] = f"{capture.path}: {capture.problem}"
    reader.stats.bytes_read = sum(capture.size for capture in files)
    for capture in reader.finished_files:
        capture.path = capture.path.absolute()  # a worker has another working directory
