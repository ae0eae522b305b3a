"""Select the files of a capture point before they are read, and divide them into partitions of equal work."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from sensord.capture.points import CaptureFile, CaptureReader
from sensord.capture.records import SECOND
from sensord.capture.timeline import OUTLIER_THRESHOLD
from sensord.cluster.slices import SEARCH_BYTES, CaptureSlice, find_records, read_header
from sensord.flows.connections import TCP_IDLE_TIMEOUT

MIN_PARTITION_BYTES = 16 << 20
MIN_PARTITION_DURATION = TCP_IDLE_TIMEOUT  # in a shorter one, no TCP connection is known to be new
PREFERRED_PARTITION_DURATION = 4 * TCP_IDLE_TIMEOUT  # unless a worker would have no partition
_DEFERRED_DURATION = 200 * SECOND  # the work that an edge defers to the previous partition, as time of all traffic
MAX_PARTITIONS_PER_WORKER = 8
_MIN_PROBED_BYTES = 64 * SEARCH_BYTES
_SIZE_TOLERANCE = 0.02  # of a partition's size: an edge moves this far to coincide with the start of a file


class FileStats(NamedTuple):
    """The fields of a CaptureFile that reading it fills."""

    packets: int
    earliest: int
    latest: int
    end: int
    problem: str = ""

    @classmethod
    def from_capture(cls, capture: CaptureFile) -> FileStats:
        return cls(capture.packets, capture.earliest, capture.latest, capture.end, capture.problem)


class _Edge(NamedTuple):
    file_index: int
    offset: int = 0
    start_time: int = 0  # of the record at a nonzero `offset`, which `header` must precede
    header: bytes = b""


def estimate_file_stats(capture: CaptureFile) -> FileStats:
    """Return the times near the end of a large uncompressed file. If `end` is in doubt, it is the file's start."""
    with suppress(OSError):  # the worker reports it
        if (
            capture.size >= _MIN_PROBED_BYTES
            and (header := read_header(capture.path))
            and (found := find_records(capture, header, max(capture.size - SEARCH_BYTES, len(header))))
        ):
            times = np.sort(found[1])
            may_have_outliers = times[-1] - times[0] > OUTLIER_THRESHOLD
            end = capture.start if may_have_outliers else int(found[1][-1])
            return FileStats(len(times), capture.start, int(times[len(times) // 2]), end)
    return FileStats(1, capture.start, capture.start, capture.start)


def select_point_files(
    reader: CaptureReader, stats: Mapping[str, FileStats]
) -> list[tuple[CaptureReader, list[CaptureFile]]]:
    """Return each capture point's reader as if it had read files with `stats`, and the files that it read."""
    points = []
    copy: CaptureReader | None = CaptureReader([*map(replace, reader.pending_files)], reader.window)
    while copy:
        selected = []
        for _, capture in copy.select_files():
            vars(capture).update(stats[capture.name]._asdict())
            selected.append(capture)
        points.append((copy, selected))
        copy = copy.create_next_reader()
    return points


def divide_files(
    files: Sequence[CaptureFile], worker_count: int, whole_names: Collection[str]
) -> list[list[CaptureFile]]:
    """Return consecutive partitions of `files`. A large uncompressed file is sliced, unless it is in `whole_names`."""
    if not files:
        return [[]]
    starts = [0, *accumulate(capture.size for capture in files)]
    duration = max(files[-1].latest - next((each.start for each in files if each.start), 0), 1)  # 0: an empty file
    per_worker = min(max(duration // (worker_count * PREFERRED_PARTITION_DURATION), 1), MAX_PARTITIONS_PER_WORKER)
    count = min(per_worker * worker_count, starts[-1] // MIN_PARTITION_BYTES, duration // MIN_PARTITION_DURATION) or 1
    deferred_bytes = min(starts[-1] * _DEFERRED_DURATION // duration, starts[-1] // count // 2)
    edges = {_Edge(0), _Edge(len(files))}
    for position in (starts[-1] * number // count - deferred_bytes for number in range(1, count)):
        index = bisect_right(starts, position) - 1
        capture, offset = files[index], position - starts[index]
        is_inside = min(offset, capture.size - offset) > _SIZE_TOLERANCE * starts[-1] / count
        edge = _find_edge(capture, index, offset) if is_inside and capture.name not in whole_names else None
        edges.add(edge or _Edge(index + (2 * offset > capture.size)))
    return [_list_slices(files, *pair) for pair in pairwise(sorted(edges))]


def _find_edge(capture: CaptureFile, file_index: int, offset: int) -> _Edge | None:
    with suppress(OSError):
        if (header := read_header(capture.path)) and (found := find_records(capture, header, max(offset, len(header)))):
            return _Edge(file_index, found[0], int(found[1][0]), header)
    return None


def _list_slices(files: Sequence[CaptureFile], first: _Edge, last: _Edge) -> list[CaptureFile]:
    slices: list[CaptureFile] = []
    for index in range(first.file_index, last.file_index + (last.offset > 0)):
        capture = files[index]
        path, start = capture.path.absolute(), first if index == first.file_index else _Edge(index)
        is_last = index < last.file_index
        if is_last and not start.offset:
            slices.append(CaptureFile(path, capture.start, capture.size))
        else:
            header = start.header or last.header
            offset = start.offset or len(header)
            size = (capture.size if is_last else last.offset) - offset
            time = start.start_time if start.offset else capture.start
            slices.append(CaptureSlice(path, time, size, offset=offset, header=header, is_last=is_last))
    return slices
