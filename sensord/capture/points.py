"""Partition capture files by observation point: consecutive files are concatenated, and the rest kept separate.

A file's end time is known only after it is read, so each partition is determined while reading.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sensord.capture.batching import NO_FRAMES, coalesce_batches
from sensord.capture.decoder import Decoder
from sensord.capture.files import BLOCK_BYTES, STANDARD_INPUT, read_file
from sensord.capture.histogram import MAX_GAP, MAX_HISTOGRAMS, TrafficHistogram
from sensord.capture.inputs import Source, read_packets, resolve_source, sort_by_start_time
from sensord.capture.records import Frames, Packets
from sensord.capture.stats import CaptureStats, DeferredCaptureStats
from sensord.capture.timeline import OUTLIER_THRESHOLD, REORDER_TOLERANCE, repair_times
from sensord.errors import SensordError

ALL_TIME = range(1 << 62)
_MAX_COMPARED_FILES = 32  # the latest files of other points with which a name is compared


@dataclass
class CaptureFile:
    """A file and its statistics. Times are packet timestamps."""

    path: Path
    start: int
    size: int  # 0 for a pipe
    packets: int = 0
    earliest: int = 0
    latest: int = 0
    end: int = 0  # of the last packet
    problem: str = ""

    @property
    def name(self) -> str:
        """The absolute path, as valid Unicode."""
        path = self.path if self.path == STANDARD_INPUT else self.path.absolute()
        return os.fsencode(path).decode(errors="backslashreplace")

    def read_frames(self, stats: CaptureStats, block_bytes: int) -> Iterator[Frames]:
        return read_file(self.path, stats, block_bytes)


@dataclass
class CaptureReader:
    """Reads the packets of one observation point, moving files from `pending_files` to `finished_files`."""

    pending_files: list[CaptureFile]  # by start
    window: range = ALL_TIME  # packets at other times are skipped
    bpf_filter: str = ""
    scapy_packets: Iterator[Any] | None = None  # in place of files
    finished_files: list[CaptureFile] = field(default_factory=list)
    stats: CaptureStats = field(default_factory=DeferredCaptureStats)
    histograms: list[TrafficHistogram] = field(default_factory=lambda: [TrafficHistogram()])

    @classmethod
    def from_source(cls, source: Source, window: range, bpf_filter: str, stats: CaptureStats) -> CaptureReader:
        files, scapy_packets = resolve_source(source)
        starts = sort_by_start_time(files, stats)
        captures = [CaptureFile(path, start, path.stat().st_size if path.is_file() else 0) for start, path in starts]
        return cls(captures, window, bpf_filter, scapy_packets)

    def create_next_reader(self) -> CaptureReader | None:
        """Return the reader of the next observation point, once this one is exhausted."""
        return CaptureReader(self.pending_files, self.window, self.bpf_filter) if self.pending_files else None

    def read_packets(self, block_bytes: int = BLOCK_BYTES) -> Iterator[Packets]:
        decoder = Decoder(self.stats, self.bpf_filter)
        for packets in map(decoder.decode_batch, self.read_frames(block_bytes)):
            self.histograms[-1].add_packets(packets.records)
            yield packets

    def read_frames(self, block_bytes: int = BLOCK_BYTES) -> Iterator[Frames]:
        frames = (
            read_packets(self.scapy_packets, self.stats)
            if self.scapy_packets
            else self._read_consecutive_files(block_bytes)
        )
        has_pipe = not all(capture.size for capture in self.pending_files)
        frames = coalesce_batches(frames, 0 if has_pipe else block_bytes)
        return frames if self.window == ALL_TIME else self._filter_time_window(frames)

    def _read_consecutive_files(self, block_bytes: int) -> Iterator[Frames]:
        for previous, capture in self.select_files():
            if previous and capture.start - previous.latest > MAX_GAP and len(self.histograms) < MAX_HISTOGRAMS:
                yield NO_FRAMES  # flush, so that the previous histogram is complete
                self.histograms.append(TrafficHistogram())
            yield from self._read_capture(capture, block_bytes)

    def select_files(self) -> Iterator[tuple[CaptureFile | None, CaptureFile]]:
        """Yield each file of this point after its predecessor. The caller sets its statistics before the next."""
        previous, others = None, list[CaptureFile]()
        for capture in self.pending_files:
            if capture.start > self.window.stop + OUTLIER_THRESHOLD:
                capture.problem = "not read: it starts after the time range"
            elif previous and not is_continuation(previous, capture, others[-_MAX_COMPARED_FILES:]):
                others.append(capture)
                continue
            else:
                yield previous, capture
                previous = capture if capture.packets else previous
            self.finished_files.append(capture)
        self.pending_files = others

    def _read_capture(self, capture: CaptureFile, block_bytes: int) -> Iterator[Frames]:
        warning_count = len(self.stats.warnings)
        for frames in repair_times(self._try_read_file(capture, block_bytes), self.stats):
            times = frames.records["time"]
            capture.earliest = min(int(times.min()), capture.earliest if capture.packets else ALL_TIME.stop)
            capture.latest, capture.end = max(int(times.max()), capture.latest), int(times[-1])
            capture.packets += len(frames)
            yield frames
        capture.problem = "".join(self.stats.warnings[warning_count:]).removeprefix(f"{capture.path}: ")

    def _try_read_file(self, capture: CaptureFile, block_bytes: int) -> Iterator[Frames]:
        try:
            yield from capture.read_frames(self.stats, block_bytes)
        except (SensordError, OSError) as error:
            if len(self.pending_files) == 1 and not capture.size:  # a pipe could not be tried beforehand
                raise
            self.stats.add_warning(str(error))  # a ring buffer may have deleted it since

    def _filter_time_window(self, batches: Iterable[Frames]) -> Iterator[Frames]:
        for frames in batches:
            times = frames.records["time"]
            inside = np.flatnonzero((times >= self.window.start) & (times < self.window.stop))
            if outside := len(frames) - len(inside):
                self.stats.packets += outside
                self.stats.skipped["outside_time_range"] += outside
            if len(inside):
                yield Frames(frames.data, frames.records.take(inside))


def is_continuation(previous: CaptureFile, capture: CaptureFile, others: Sequence[CaptureFile] = ()) -> bool:
    """Return whether `capture` follows `previous`. If two taps rotate together, the more similar path wins."""
    tolerance = min(REORDER_TOLERANCE, (previous.latest - previous.earliest) // 10)
    if capture.start < previous.end - tolerance:
        return False
    similarity = _count_common_words(previous.path, capture.path)
    return all(_count_common_words(other.path, capture.path) <= similarity for other in others)


def _count_common_words(first: Path, second: Path) -> int:
    """Return the number of words that two paths have at the same index."""
    words = (re.split(r"[\W_]", str(path)) for path in (first, second))
    return sum(left == right for left, right in zip(*words, strict=False))
