"""Merge a source (files, directories, standard input or Scapy packets) into one stream of frames in time order."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sensord.capture.batching import coalesce_batches, concatenate_frames
from sensord.capture.files import BLOCK_BYTES, STANDARD_INPUT, NotACaptureError, read_file
from sensord.capture.records import Frames
from sensord.capture.stats import CaptureStats, DeferredCaptureStats
from sensord.capture.timeline import repair_times
from sensord.errors import SensordError
lazy from sensord.capture.scapy_packets import to_frames

# A path, several paths, or Scapy packets: a list, a PacketList or a PcapReader.
Source = str | os.PathLike[str] | Iterable[Any]

RESULTS_MANIFEST = ".sensord-results"  # in a results directory: lists the files that an analysis wrote
WORK_DIRECTORY = ".sensord-work"  # in a results directory: the intermediate files of a cluster
MAX_OVERLAPPING_FILES = 900  # each holds a descriptor
_SMALL_BLOCK_BYTES = 256 << 10  # for files that are open together
_PCAP_HEADER = 24  # bytes
_NEVER = np.iinfo(np.int64).max


class CaptureInput:
    """A single-use iterable of frames. `size` is the total size in bytes of the regular files."""

    def __init__(self, source: Source, stats: CaptureStats, block_bytes: int = BLOCK_BYTES) -> None:
        self._stats, self._block_bytes = stats, block_bytes
        self.files, self._scapy_packets = resolve_source(source)
        self.size = sum(path.stat().st_size for path in self.files if path.is_file())

    def __iter__(self) -> Iterator[Frames]:
        if self._scapy_packets is not None:
            return read_packets(self._scapy_packets, self._stats)
        if len(self.files) == 1:
            return self._read_frames(self.files[0], self._block_bytes)
        merged = self._merge_files(deque(sort_by_start_time(self.files, self._stats)))
        return merged if any(map(_is_pipe, self.files)) else coalesce_batches(merged, self._block_bytes)

    def _read_frames(self, path: Path, block_bytes: int) -> Iterator[Frames]:
        return repair_times(read_file(path, self._stats, block_bytes), self._stats)

    def _try_read_frames(self, path: Path, block_bytes: int) -> Iterator[Frames]:
        try:
            yield from self._read_frames(path, block_bytes)
        except SensordError as error:  # a ring buffer may have deleted it since it was listed
            self._stats.add_warning(f"left out {error}")

    def _merge_files(self, pending: deque[tuple[int, Path]]) -> Iterator[Frames]:
        """Concatenate rotated files, and interleave files that overlap in time."""
        cursors: list[_Cursor] = []
        while pending or cursors:
            horizon = min((cursor.last_time for cursor in cursors), default=_NEVER)
            if (
                pending
                and pending[0][0] <= horizon
                and not (len(cursors) == 1 and cursors[0].first_time < pending[0][0])
            ):
                block_bytes = min(self._block_bytes, _SMALL_BLOCK_BYTES) if len(cursors) > 3 else self._block_bytes
                cursors.append(_Cursor(self._try_read_frames(pending.popleft()[1], block_bytes)))
            else:
                horizon = min(horizon, pending[0][0] - 1) if pending else horizon
                yield _interleave_frames(
                    [cursor.take_until(horizon) for cursor in cursors if cursor.first_time <= horizon]
                )
            cursors = [cursor for cursor in cursors if cursor.first_time != _NEVER]
            if sum(cursor.is_open for cursor in cursors) > MAX_OVERLAPPING_FILES:
                raise SensordError(f"over {MAX_OVERLAPPING_FILES} large files overlap in time; read fewer at once")


def resolve_source(source: Source) -> tuple[list[Path], Iterator[Any] | None]:
    source = _get_unread_path(source) or source
    items = iter([source] if isinstance(source, str | os.PathLike) else source)
    first = next(items, None)
    if isinstance(first, str | os.PathLike):
        return _list_files([Path(first), *map(Path, items)]), None
    return [], None if first is None else chain([first], items)


def _get_unread_path(source: Any) -> str | None:
    """Return the path of an unread PcapReader. Our parser supports more formats than Scapy, and is faster."""
    source_type = type(source)
    if source_type.__module__ != "scapy.utils" or source_type.__name__ not in ("PcapReader", "PcapNgReader"):
        return None
    with suppress(OSError, ValueError, TypeError):  # it reads a stream, or is closed
        is_fresh = not source.interfaces if source_type.__name__ == "PcapNgReader" else source.f.tell() == _PCAP_HEADER
        is_same = os.path.samestat(Path(source.filename).stat(), os.fstat(source.fileno()))
        return source.filename if is_fresh and is_same and Path(source.filename).is_file() else None
    return None


def read_packets(scapy_packets: Iterator[Any], stats: CaptureStats) -> Iterator[Frames]:
    return repair_times(to_frames(scapy_packets), stats)


def sort_by_start_time(files: Sequence[Path], stats: CaptureStats) -> list[tuple[int, Path]]:
    """Return (first timestamp, path) pairs in order. Skip non-captures with a warning; raise if all are."""
    starts, errors = [], []
    for path in files:
        if _is_pipe(path):  # it can be read only once
            starts.append((0, path))
            continue
        try:
            with closing(read_file(path, DeferredCaptureStats(), 4096)) as peek:
                repaired = repair_times(peek, DeferredCaptureStats())
                starts.append((next((int(frames.records["time"][0]) for frames in repaired), 0), path))
        except (SensordError, OSError) as error:
            errors.append(str(error))
    if errors and not starts:
        raise NotACaptureError(errors[0])
    for message in errors:
        stats.add_warning(f"left out {message}")
    return sorted(starts)


def _is_pipe(path: Path) -> bool:
    return path == STANDARD_INPUT or (path.exists() and not path.is_file() and not path.is_dir())


class _Cursor:
    """A file being merged. `first_time` and `last_time` bound its buffered frames."""

    def __init__(self, batches: Iterator[Frames]) -> None:
        self._batches = batches
        self._lookahead = next(batches, None)
        self._load_batch()

    @property
    def is_open(self) -> bool:
        return self._lookahead is not None

    def _load_batch(self) -> None:
        self.first_time = self.last_time = _NEVER
        if self._lookahead is not None:
            self._frames, self._lookahead = self._lookahead, next(self._batches, None)
            self._times = np.maximum.accumulate(self._frames.records["time"])
            self.first_time, self.last_time = int(self._times[0]), int(self._times[-1])

    def take_until(self, horizon: int) -> tuple[Frames, np.ndarray]:
        count = int(np.searchsorted(self._times, horizon, "right"))
        taken = self._frames[:count], self._times[:count]
        if count == len(self._times):
            self._load_batch()
        else:
            self._frames, self._times = self._frames[count:], self._times[count:]
            self.first_time = int(self._times[0])
        return taken


def _interleave_frames(parts: Sequence[tuple[Frames, np.ndarray]]) -> Frames:
    if len(parts) == 1:
        return parts[0][0]
    joined = concatenate_frames([frames for frames, _ in parts])
    order = np.argsort(np.concatenate([times for _, times in parts]), kind="stable")
    return Frames(joined.data, joined.records[order])


def _list_files(paths: list[Path]) -> list[Path]:
    files: dict[str, Path] = {}
    for path in paths:
        if path != STANDARD_INPUT and not path.exists():
            raise SensordError(f"{path}: no such file or directory; check the path")
        found = _list_directory(path) if path.is_dir() else [path]
        if not found:
            raise SensordError(f"{path}: the directory is empty; specify a capture, or a directory of captures")
        for file in found:
            files.setdefault(os.path.realpath(file), file)  # a file named twice is read once
    return list(files.values())


def _list_directory(directory: Path) -> list[Path]:
    """List all files but earlier results. Unreadable directories and broken links are listed, to be reported."""
    files: set[Path] = set()
    visited = set()
    for parent, subdirectories, names in os.walk(
        directory, onerror=lambda error: files.add(Path(error.filename)), followlinks=True
    ):
        if (real := Path(parent).resolve()) in visited:
            subdirectories.clear()
        else:
            visited.add(real)
            subdirectories[:] = sorted({*subdirectories} - {WORK_DIRECTORY})
            files.update(path for name in names if not _is_pipe(path := Path(parent, name)))
    for manifest in [file for file in files if file.name == RESULTS_MANIFEST]:
        with suppress(OSError):  # otherwise they are reported as non-captures
            files -= {manifest, *(manifest.parent / name for name in os.fsdecode(manifest.read_bytes()).splitlines())}
    return sorted(files)
