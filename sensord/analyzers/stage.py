"""The pipeline stage that runs reassembly, protocol detection and the analyzers on the meter's batches."""

from collections.abc import Iterator, Sequence

import numpy as np

from sensord.analyzers.analyzer import Analyzer
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.collection import RowCollector
from sensord.analyzers.connections import CHUNK, CONNECTION_ENTRY, COUNTERS, CURSOR, SEGMENT, STATE_BYTES, Context
from sensord.analyzers.detection import build_signature_table, detect_protocols
from sensord.analyzers.heap import TEXT, create_heap, get_heap_counters, reserve_array
from sensord.analyzers.reassembly import (
    CHUNKS_PER_SEGMENT,
    MAX_SEGMENTS,
    REASSEMBLY_STATE,
    free_batch_entries,
    reassemble_streams,
)
from sensord.analyzers.registry import ANALYZERS
from sensord.capture.decoder import Decoder
from sensord.capture.files import BLOCK_BYTES
from sensord.capture.inputs import CaptureInput, Source
from sensord.capture.stats import CaptureStats
from sensord.config import Limits
from sensord.flows.meter import RECORDS_PER_BATCH, Meter
from sensord.flows.records import CONNECTION, Flows

# For each MB of `limits.analyzer_mb`. Each takes about a third of it when full; the rows do so for each record type.
HEAP_BYTES_PER_MB, CONNECTIONS_PER_MB, ROWS_PER_MB = 1 << 18, 1024, 1024


class AnalyzerStage:
    """Analyzes every batch of one meter, in order. The meter needs the same `limits`, and `emit_stream_events`.

    The caller must run the postprocessors of the record types in `deferred_paths`.
    """

    def __init__(
        self,
        limits: Limits = Limits(),  # noqa: B008
        analyzers: Sequence[Analyzer] = ANALYZERS,
        deferred_paths: Sequence[str] = (),
    ) -> None:
        self._cursors, self._states = np.zeros(1, CURSOR), np.zeros(1, REASSEMBLY_STATE)
        self._counters = self._cursors[list(COUNTERS)]
        # A connection that has ended keeps its entry until the end of the batch.
        connection_count = min(limits.flows, limits.analyzer_mb * CONNECTIONS_PER_MB)
        self._connections = np.empty(1 + connection_count + RECORDS_PER_BATCH, CONNECTION_ENTRY)
        self._connection_indices = np.zeros(limits.flows, np.int32)
        self._segments, self._chunks = reserve_array(MAX_SEGMENTS, SEGMENT), np.empty(0, CHUNK)
        self._chunk_counts = np.empty(0, np.int64)
        self._heap = create_heap(limits.analyzer_mb * HEAP_BYTES_PER_MB)
        self._signature_tables = build_signature_table(analyzers)
        record_types = dict.fromkeys(record_type for analyzer in analyzers for record_type in analyzer.record_types)
        self._collectors = {
            record_type.path: RowCollector(record_type, self._heap, limits.analyzer_mb * ROWS_PER_MB)
            for record_type in record_types
        }
        self._postprocessors = {
            record_type.path: record_type.create_postprocessor()
            for record_type in record_types
            if record_type.create_postprocessor and record_type.path not in deferred_paths
        }
        self._kernel_calls = [(detect_protocols, [self._signature_tables])]
        for number, analyzer in enumerate(analyzers, 1):
            pools = [self._collectors[record_type.path].rows for record_type in analyzer.record_types]
            self._kernel_calls.append((analyzer.kernel, [self._view_states(analyzer), *pools]))
            signature_indices = np.flatnonzero(self._signature_tables["analyzers"][0] == number)
            self._cursors["signature_masks"][0, number] = (1 << signature_indices).sum()
            text_offsets = _list_text_offsets(analyzer.state_dtype)
            if any(offset % TEXT.itemsize for offset in text_offsets):
                raise ValueError(f"the TEXT fields of {analyzer.name}'s state must be at multiples of 8 bytes")
            self._cursors["state_text_masks"][0, number] = sum(1 << offset // TEXT.itemsize for offset in text_offsets)

    def analyze_batch(self, flows: Flows) -> dict[str, RecordBatch]:
        """Return the records completed in `flows`, keyed by log path. A type without rows is absent."""
        events, packets = flows.stream_events, flows.packets
        if events is None:
            raise ValueError("flows.stream_events is None; create the Meter with emit_stream_events=True")
        if not len(events):
            return {}
        chunk_capacity = 1 + CHUNKS_PER_SEGMENT * (len(events) + int(self._states["segments"]["used"][0]))
        if len(self._chunks) < chunk_capacity:
            self._chunks = np.empty(2 * chunk_capacity, CHUNK)
        frame_data = np.require(packets.frames.data, requirements=["C", "W"])  # one array type, so one compilation
        context = Context(self._cursors, self._connections, self._chunks, self._heap, frame_data)
        self._chunk_counts = np.empty(len(events), np.int64)
        reassemble_streams(
            context,
            self._states,
            self._segments,
            self._connection_indices,
            self._signature_tables,
            events,
            packets.records,
            self._chunk_counts,
        )
        queues = self._cursors["queues"][0]
        while queues.any():  # a hand-over may refill the queue of an earlier analyzer
            for number, (analyze, arguments) in enumerate(self._kernel_calls):
                if queues[number]:
                    self._cursors["analyzer"] = number
                    analyze(context, *arguments)
        free_batch_entries(context, self._states, self._segments)
        return self._collect_batches()

    @property
    def chunk_counts(self) -> np.ndarray:
        """For each stream event of the latest batch, the highest `sequence` that an earlier event can give a row."""
        return self._chunk_counts

    def load_kernels(self) -> None:
        """Compile or load the kernel of every analyzer, which otherwise happens at its first connection."""
        context = Context(self._cursors, self._connections, self._chunks, self._heap, np.empty(0, np.uint8))
        for number, (analyze, arguments) in enumerate(self._kernel_calls):
            self._cursors["analyzer"] = number
            analyze(context, *arguments)

    def get_counters(self) -> dict[str, int]:
        """Return how often each cap was reached, and the number of gaps. A postprocessor adds its `limiters`."""
        counters = dict(zip(COUNTERS, self._counters.item(), strict=True))
        for postprocessor in self._postprocessors.values():
            counters |= {name: item.rejected_count for name, item in getattr(postprocessor, "limiters", {}).items()}
        return counters | {
            "dropped_rows": sum(collector.dropped_row_count for collector in self._collectors.values()),
            "failed_allocations": get_heap_counters(self._heap)[1],
        }

    @property
    def heap_bytes(self) -> int:
        """The bytes allocated for segments, incomplete messages and the text of open rows."""
        return get_heap_counters(self._heap)[0]

    def _view_states(self, analyzer: Analyzer) -> np.ndarray:
        """Return the `state` field of the connections as an array of `analyzer.state_dtype`."""
        dtype = analyzer.state_dtype
        if dtype.itemsize > STATE_BYTES:
            raise ValueError(f"the state of {analyzer.name} has {dtype.itemsize} bytes; the maximum is {STATE_BYTES}")
        offset = self._connections.dtype.fields["state"][1]
        return np.ndarray(len(self._connections), dtype, self._connections.data, offset, self._connections.strides)

    def _collect_batches(self) -> dict[str, RecordBatch]:
        batches = {path: batch for path, collector in self._collectors.items() if (batch := collector.collect_batch())}
        for path, postprocess in self._postprocessors.items():
            if path in batches:
                postprocess(batches)
        batches = {path: batch for path, batch in batches.items() if len(batch) and not batch.record_type.is_internal}
        for batch in batches.values():
            batch.fill_labels()
        return batches


def _list_text_offsets(dtype: np.dtype, start: int = 0) -> list[int]:
    """Return the byte offset of every TEXT in `dtype`, plus `start`."""
    if dtype == TEXT:
        return [start]
    if dtype.subdtype:
        parts = [(dtype.base, offset) for offset in range(0, dtype.itemsize, dtype.base.itemsize)]
    else:
        parts = [field[:2] for field in (dtype.fields or {}).values()]
    return [offset for part, part_start in parts for offset in _list_text_offsets(part, start + part_start)]


def analyze_capture(
    source: Source, stage: AnalyzerStage | None = None, block_bytes: int = BLOCK_BYTES
) -> Iterator[dict[str, RecordBatch]]:
    """Read, decode, meter and analyze `source` in this thread. Yield the result of `stage` for each batch."""
    stats, stage = CaptureStats(), stage or AnalyzerStage()
    packet_batches = Decoder(stats).decode_batches(CaptureInput(source, stats, block_bytes))
    return map(stage.analyze_batch, Meter(CONNECTION, emit_stream_events=True).process_batches(packet_batches))
