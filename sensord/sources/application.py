"""The stage that adds application and link-layer records to the batches of a packet source."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.link import LinkAnalyzer
from sensord.analyzers.stage import AnalyzerStage
from sensord.capture.records import TCP, UDP, Packets
from sensord.config import Limits
from sensord.flows.records import CONNECTION, CONNECTION_END, Flows
from sensord.jit import Array, kernel, prefetch_element


class ApplicationOutput(NamedTuple):
    """Records by log path. A row's `sequence` is the network time at which it was completed."""

    records: dict[str, RecordBatch]
    trigger_frame_numbers: dict[str, np.ndarray]  # int64 [row]: as in FLOW, modulo 2**32


class ApplicationStage:
    """Runs the analyzers on every batch of one meter, in order. See `AnalyzerStage` for `deferred_paths`."""

    def __init__(self, limits: Limits, deferred_paths: tuple[str, ...] = ()) -> None:
        self._analyzers, self._link_analyzer = AnalyzerStage(limits, deferred_paths=deferred_paths), LinkAnalyzer()

    def analyze_streams(self, flows: Flows, first_frame_number: int = 0) -> ApplicationOutput:
        """Return the records that `flows` completes. `first_frame_number` is that of `flows.packets.frames[0]`."""
        output = ApplicationOutput(self._analyzers.analyze_batch(flows), {})
        if output.records:
            assert flows.stream_events is not None
            chunk_counts = self._analyzers.chunk_counts
            sources = np.empty(chunk_counts[-1] + 2, np.int32)
            _list_chunk_sources(flows.stream_events, chunk_counts, flows.records, sources)
            inputs = sources, flows.packets.records, flows.records, first_frame_number
            for path, batch in output.records.items():
                frame_numbers = output.trigger_frame_numbers[path] = np.empty(len(batch), np.int64)
                _locate_rows(*inputs, batch.words, batch.record_type.word_indices["sequence"], frame_numbers)
        return output

    def analyze_links(self, packets: Packets, first_frame_number: int = 0) -> ApplicationOutput:
        """Return the link-layer records of `packets`. Call this once for each batch of the decoder."""
        output = ApplicationOutput(self._link_analyzer.analyze_packets(packets) if len(packets.records) else {}, {})
        for path, batch in output.records.items():
            packet_indices = batch.rows["sequence"].copy()
            frame_indices = packets.records["frame"][packet_indices].astype(np.int64)
            batch.rows["sequence"] = packets.records["network_time"][packet_indices]
            output.trigger_frame_numbers[path] = first_frame_number + frame_indices
        return output

    def get_counters(self) -> Mapping[str, int]:
        return self._analyzers.get_counters() | self._link_analyzer.get_counters()


@kernel
def _list_chunk_sources(events: Array, chunk_counts: Array, records: Array, sources: Array) -> None:
    """Set `sources` (int32 [chunk]) to the event of each chunk: a packet's index, or ~index in `records` (FLOW).

    `events` is STREAM_EVENT [n], and `chunk_counts` int64 [n]. The last source stands for all chunks of the last event.
    """
    record_index, start = 0, 0
    for event_index in range(len(events)):
        source = np.int64(events[event_index].packet_index)
        if source == CONNECTION_END:
            while not (
                records[record_index].record_flags & CONNECTION and records[record_index].protocol in (TCP, UDP)
            ):
                record_index += 1
            source, record_index = np.int64(~record_index), record_index + 1
        end = chunk_counts[event_index + 1] + 1 if event_index + 1 < len(events) else len(sources)
        for chunk_index in range(start, end):
            sources[chunk_index] = source
        start = end


@kernel
def _locate_rows(
    sources: Array,
    packets: Array,
    records: Array,
    first_frame_number: int,
    words: Array,
    sequence_word: int,
    frame_numbers: Array,
) -> None:
    """Replace the `sequence` of each row of `words` (int64 [n, word_count]) with the network time of its event.

    `frame_numbers` (int64 [n]) receives the trigger frame numbers. `sources` is from `_list_chunk_sources`.
    """
    for index, row in enumerate(words):
        source = frame_numbers[index] = sources[min(max(row[sequence_word], 0), len(sources) - 1)]
        if source >= 0:
            prefetch_element(packets, source)
    for index, row in enumerate(words):  # a second pass, so that the cache misses overlap
        source = frame_numbers[index]
        if source >= 0:
            row[sequence_word] = packets[source].network_time
            frame_numbers[index] = first_frame_number + packets[source].frame
        else:
            row[sequence_word] = records[~source].network_time
            frame_numbers[index] = records[~source].trigger_frame_number
