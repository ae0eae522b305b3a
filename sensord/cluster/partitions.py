"""The task that reads one partition, and meters and analyzes the connections that it owns (see `edges.py`).

It writes these files. `head` has its first frames, which the previous partition decodes as its last, so that fragments
and duplicates are matched across the edge. `deferred` has packets for earlier partitions, and `offer` the continuations
that neither it nor a later partition has claimed. `parts` and `cic` have its records, and `summary` marks it as
complete.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sensord.capture.batching import NO_FRAMES, concatenate_frames
from sensord.capture.decoder import Decoder
from sensord.capture.histogram import TrafficHistogram
from sensord.capture.points import CaptureFile, CaptureReader, is_continuation
from sensord.capture.records import FRAME, PACKET, Frames, Packets
from sensord.capture.stats import CaptureStats, DeferredCaptureStats
from sensord.cluster import edges
from sensord.cluster.job import Job
from sensord.cluster.messages import append_message, create_message_file, read_message, read_messages, write_messages
from sensord.cluster.planning import FileStats
from sensord.cluster.scheduling import CurrentTask
from sensord.cluster.slices import InvalidSliceError
from sensord.sources.split.parts import PartMeter, copy_payloads
from sensord.util.threads import prefetch_in_thread

MAX_HEAD_FRAMES = 4096
OWNERSHIP_ENTRIES_PER_FLOW = 8  # times `limits.flows`
_DEFERRED_BATCHES_PER_BATCH = 8
_MAX_UNCOMBINED_BATCHES = 64
_NO_PACKETS = np.empty(0, PACKET)
_DECODER_COUNTS = "packets", "ip_packets", "truncated_packets", "truncated_bytes", "undecoded_tunnel_packets"


class OverlapError(Exception):
    """Two files that were assumed to be consecutive overlap in time."""


class PartitionSummary(NamedTuple):
    start_time: int  # a lower bound on the network times of its records
    frame_count: int  # from the end of its head to the end of the next
    table_size: int
    part_count: int
    files: list[FileStats]
    capture_stats: dict[str, Any]  # the fields of CaptureStats
    histograms: list[tuple[int, int, np.ndarray]]  # the fields of each TrafficHistogram


class _DeferredBatch(NamedTuple):
    packets: np.ndarray  # PACKET
    keys: np.ndarray  # int64, parallel to `packets`
    payloads: np.ndarray
    frame_count: int  # of the batch that the packets were in
    network_time: int


class _Offer(NamedTuple):
    continuations: np.ndarray  # ordered by partition
    frame_counts: list[int]  # of this partition and each later one
    end_time: int  # the network time at the end of the last partition


@dataclass
class _PartitionReader(CaptureReader):
    """Reads all of `pending_files`, and verifies that the coordinator was right to take them as consecutive."""

    next_capture: CaptureFile | None = None  # the first of the next partition
    is_surveyed: bool = False

    def select_files(self) -> Iterator[tuple[CaptureFile | None, CaptureFile]]:
        previous = None
        for capture in self.pending_files:
            self._check_continuation(previous, capture)
            yield previous, capture
            previous = capture if capture.packets else previous
        self._check_continuation(previous, self.next_capture)

    def _check_continuation(self, previous: CaptureFile | None, capture: CaptureFile | None) -> None:
        if previous and capture and not is_continuation(previous, capture):
            if previous.path == capture.path:
                raise InvalidSliceError(str(capture.path))
            if not self.is_surveyed:
                raise OverlapError


def survey_files(files: Sequence[CaptureFile], path: Path) -> None:
    """Read `files`, and write the FileStats of each to `path`."""
    reader, task = _PartitionReader([*files], is_surveyed=True), CurrentTask()
    for _ in reader.read_frames():
        task.check_cancellation()
    write_messages(path, map(FileStats.from_capture, files))


def meter_partition(job: Job, index: int) -> None:
    _PartitionTask(job, index).write_outputs()


class _PartitionTask:
    def __init__(self, job: Job, index: int) -> None:
        self._job, self._index, self._is_last = job, index, index == len(job.partitions) - 1
        self._task = CurrentTask()
        files, next_capture = deepcopy(job.partitions[index]), None if self._is_last else job.partitions[index + 1][0]
        self._reader = _PartitionReader(files, job.window, next_capture=next_capture, is_surveyed=job.is_surveyed)
        self._decoder_stats, self._head_stats = DeferredCaptureStats(), DeferredCaptureStats()
        self._decoder = Decoder(self._decoder_stats, job.bpf_filter)
        self._start_time = self._network_time = -1 << 60  # so the first partition claims every packet
        self._frame_count = 0

    def write_outputs(self) -> None:
        job = self._job
        meter = PartMeter(self._generate_batches(), job.config, is_compact=True)
        meter.source.select_features(job.model.features, job.model.metadata.keywords)
        part_count = 0
        with create_message_file(job.get_path("parts", self._index)) as parts_file:
            for part in meter.read_parts():
                self._task.check_cancellation()
                append_message(parts_file, part)
                part_count += 1
        stats, head_stats = self._decoder_stats, self._head_stats
        for name in _DECODER_COUNTS:
            setattr(stats, name, getattr(stats, name) - getattr(head_stats, name))
        stats.skipped -= head_stats.skipped
        stats.merge_stats(self._reader.stats)
        summary = PartitionSummary(
            self._start_time,
            self._frame_count,
            meter.table_size,
            part_count,
            [*map(FileStats.from_capture, self._reader.pending_files)],
            vars(stats) | {"skipped": dict(stats.skipped)},
            [(histogram.shift, histogram.first, histogram.counts) for histogram in self._reader.histograms],
        )
        write_messages(job.get_path("summary", self._index), [summary])

    def _wait_for_input(self, kind: str) -> Path:
        """Return the next partition's file `kind`, once it exists."""
        path = self._job.get_path(kind, self._index + 1)
        self._task.wait_for_input(path)
        return path

    def _generate_batches(self) -> Iterator[tuple[Packets, Packets | None]]:
        job, index = self._job, self._index
        frames = self._remove_head(prefetch_in_thread(self._reader.read_frames()))
        table = edges.OwnershipTable(self._start_time, OWNERSHIP_ENTRIES_PER_FLOW * job.config.limits.flows)
        continuations = [np.empty((0, edges.FIELD_COUNT), np.int64)]
        with create_message_file(job.get_path("deferred", index)) as file:
            for packets in self._decode_frames(frames):
                rows = edges.describe_packets(packets.records, job.hash_seed, index)
                is_claimed = table.claim_rows(rows)
                deferred_indices = np.flatnonzero(~is_claimed)
                deferred, rows = packets.records.take(deferred_indices), rows.take(deferred_indices, axis=0)
                payloads = copy_payloads(deferred, packets.frames.data)
                batch = _DeferredBatch(
                    deferred, rows[:, edges.KEY], payloads, len(packets.frames), packets.network_time
                )
                append_message(file, batch, is_compressed=False)
                continuations.append(rows)
                if len(continuations) > _MAX_UNCOMBINED_BATCHES:
                    continuations = [edges.combine_continuations(np.concatenate(continuations))]
                claimed = packets.records.compress(is_claimed) if len(deferred) else packets.records
                yield replace(packets, records=claimed), packets

        later = _Offer(continuations[0][:0], [], self._network_time)
        if not self._is_last:
            later = read_message(self._wait_for_input("offer"), _Offer)
        is_claimed = table.claim_rows(later.continuations.copy())
        unclaimed = np.concatenate(
            [edges.combine_continuations(np.concatenate(continuations)), later.continuations[~is_claimed]]
        )
        offer = _Offer(unclaimed, [self._frame_count, *later.frame_counts], max(later.end_time, self._network_time))
        write_messages(job.get_path("offer", index), [offer])
        if table.overflow_count:
            self._reader.stats.add_warning(
                "a partition had too many connections at its start, so one that crosses it may be logged twice; "
                "raise `limits.flows`"
            )
        for packets in self._read_claimed_packets(later.continuations[is_claimed], later.frame_counts):
            yield packets, None
        yield Packets(NO_FRAMES, _NO_PACKETS, max(offer.end_time, self._network_time)), None

    def _remove_head(self, batches: Iterator[Frames]) -> Iterator[Frames]:
        """Store the first frames of `batches` and prime the decoder with them. Return the remaining frames."""
        if self._index == 0:
            return batches
        first = next(batches, NO_FRAMES)
        count = min((len(first) + 3) // 4, MAX_HEAD_FRAMES)
        head = concatenate_frames([first[:count]]) if count else NO_FRAMES
        write_messages(self._job.get_path("head", self._index), [head], is_compressed=False)
        self._start_time = self._job.partitions[self._index][0].start
        if count:
            self._start_time = self._decoder.decode_batch(head).network_time
        self._network_time, self._head_stats = self._start_time, deepcopy(self._decoder_stats)
        return chain([first[count:]], batches)

    def _decode_frames(self, batches: Iterable[Frames]) -> Iterator[Packets]:
        """Decode `batches`, and then the next partition's head."""

        def read_next_head() -> Iterator[Frames]:
            if not self._is_last:
                self._reader.histograms.append(TrafficHistogram())  # it may be much later
                yield read_message(self._wait_for_input("head"), Frames)

        for frames in filter(len, chain(batches, read_next_head())):
            packets = self._decoder.decode_batch(frames)
            self._reader.histograms[-1].add_packets(packets.records)
            self._frame_count, self._network_time = self._frame_count + len(frames), packets.network_time
            yield packets

    def _read_claimed_packets(self, continuations: np.ndarray, frame_counts: Sequence[int]) -> Iterator[Packets]:
        """Yield the packets of `continuations`, in batches that count all frames, so that frame numbers continue."""
        last_index = int(continuations[:, edges.PARTITION].max(initial=0))
        for index, frame_count in zip(range(self._index + 1, last_index + 1), frame_counts, strict=False):
            keys = np.sort(continuations[continuations[:, edges.PARTITION] == index, edges.KEY])
            if not len(keys):
                yield _build_packets(_NO_PACKETS, NO_FRAMES.data, frame_count, self._network_time)
                continue
            stored = read_messages(self._job.get_path("deferred", index), _DeferredBatch)
            for batches in batched(stored, _DEFERRED_BATCHES_PER_BATCH, strict=False):
                yield self._select_packets(batches, keys)

    def _select_packets(self, batches: Sequence[_DeferredBatch], keys: np.ndarray) -> Packets:
        """Return the packets of `batches` that have one of `keys`, which are sorted."""
        selected, payloads, frame_count, payload_bytes = [], [], 0, 0
        for batch in batches:
            packets = batch.packets.compress(keys.take(keys.searchsorted(batch.keys), mode="clip") == batch.keys)
            payloads.append(copy_payloads(packets, batch.payloads))
            packets["payload_offset"] += payload_bytes
            packets["frame"] += frame_count
            selected.append(packets)
            frame_count, payload_bytes = frame_count + batch.frame_count, payload_bytes + len(payloads[-1])
        records = np.concatenate(selected, dtype=PACKET)
        # After a backward step of the timestamps, this partition's clock is ahead of the later ones.
        records["network_time"] = np.maximum(records["network_time"], self._network_time)
        self._network_time = max(self._network_time, batches[-1].network_time)
        return _build_packets(records, np.concatenate(payloads), frame_count, self._network_time)


def _build_packets(records: np.ndarray, payloads: np.ndarray, frame_count: int, network_time: int) -> Packets:
    """The meter only counts the frames, so they need no memory."""
    return Packets(Frames(payloads, np.broadcast_to(np.zeros(1, FRAME), frame_count)), records, network_time)


def restore_capture_stats(fields: dict[str, Any]) -> CaptureStats:
    return replace(CaptureStats(**fields), skipped=Counter(fields["skipped"]))


def restore_histogram(fields: tuple[int, int, np.ndarray]) -> TrafficHistogram:
    histogram = TrafficHistogram()
    histogram.shift, histogram.first, histogram.counts[:] = fields
    return histogram
