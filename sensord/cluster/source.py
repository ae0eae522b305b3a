"""The source of every lane: the stored parts of all partitions, merged."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from sensord.batches import SourceBatch
from sensord.capture.records import ARP
from sensord.capture.stats import CaptureStats
from sensord.cluster.job import Job
from sensord.cluster.messages import read_message, read_messages
from sensord.cluster.partitions import PartitionSummary
from sensord.engine.source import Keywords
from sensord.flows.records import CONNECTION
from sensord.jit import Array, jit_helper, kernel
from sensord.sources.split.merging import MergedSource, PartStream
from sensord.sources.split.parts import Part


class PartitionSource(MergedSource):
    """Its batches are the same in every process. Their table indices are below `limits.flows`."""

    min_batch_rows = 1 << 15

    def __init__(self, job: Job, stats: CaptureStats) -> None:
        super().__init__(job.config, stats)
        self._job = job
        self.summaries = [
            read_message(job.get_path("summary", index), PartitionSummary) for index in range(len(job.partitions))
        ]
        self._read_part_count = 0

    @property
    def progress(self) -> float:
        """The fraction of the parts that has been read."""
        return self._read_part_count / sum(summary.part_count for summary in self.summaries)

    def select_features(self, feature_names: Sequence[str], keywords: Keywords) -> None:
        """The partitions were metered for the job's model."""

    def open_streams(self) -> list[PartStream]:
        table_indices = [0, *accumulate(summary.table_size for summary in self.summaries)]
        frame_numbers = [0, *accumulate(summary.frame_count for summary in self.summaries)]
        return [
            PartStream(self._read_parts(index), table_indices[index], frame_numbers[index], summary.start_time)
            for index, summary in enumerate(self.summaries)
        ]

    def _read_parts(self, index: int) -> Iterator[Part]:
        for part in read_messages(self._job.get_path("parts", index), Part):
            self._read_part_count += 1
            yield part

    def read_batches(self) -> Iterator[SourceBatch]:
        slots = np.zeros(sum(summary.table_size for summary in self.summaries), np.int32)
        free_slots = np.arange(self._job.config.limits.flows, 0, -1, dtype=np.int32)
        free_count = len(free_slots) - 1  # the highest is shared by the flows that find no other
        for batch in super().read_batches():
            flows = batch.flows
            free_count = _renumber_flows(flows.records, flows.payload_segments, slots, free_slots, free_count)
            yield batch


@kernel
def _renumber_flows(records: Array, segments: Array, slots: Array, free_slots: Array, free_count: int) -> int:
    """Replace each `table_index` of `records` (FLOW) and `segments` (PAYLOAD_SEGMENT) with that of a single table.

    `slots` (int32) has 1 + the new index for each old one, or 0. `free_slots[1:]` (int32) is a stack of `free_count`
    such values, and `free_slots[0]` is the shared one. Return the new `free_count`.
    """
    start = 0
    for index in range(len(records) + 1):
        stop = max(records[index].preceding_segment_count, start) if index < len(records) else len(segments)
        for segment in segments[start:stop]:
            free_count = _assign_slot(segment.table_index, slots, free_slots, free_count)
            segment.table_index = slots[segment.table_index] - 1
        start = stop
        if index < len(records):
            record = records[index]
            old_index = record.table_index
            free_count = _assign_slot(old_index, slots, free_slots, free_count)
            record.table_index = slots[old_index] - 1
            if record.record_flags & CONNECTION or record.protocol == ARP:
                if slots[old_index] != free_slots[0]:
                    free_count += 1
                    free_slots[free_count] = slots[old_index]
                slots[old_index] = 0
    return free_count


@jit_helper(forceinline=True)
def _assign_slot(old_index: int, slots: Array, free_slots: Array, free_count: int) -> int:
    if slots[old_index]:
        return free_count
    slots[old_index] = free_slots[free_count]
    return max(free_count - 1, 0)
