"""Merge the parts of several meters into the batches that one `PacketSource` would yield, in the same order."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.analyzers.schema import RecordType
from sensord.batches import SourceBatch
from sensord.capture.points import ALL_TIME
from sensord.capture.records import FRAME, Frames, Packets
from sensord.engine.source import Source
from sensord.flows.records import CIC_STATISTICS, CONNECTION, SNAPSHOT, Flows
from sensord.payload.features import PayloadFeatures
from sensord.sources.split.joining import RecordJoiner
from sensord.sources.split.parts import (
    RECORDS,
    SEGMENTS,
    SNAPSHOTS,
    STATISTICS,
    Part,
    Rows,
    StreamPosition,
    view_opaque,
)

_END = StreamPosition(ALL_TIME.stop, 1 << 62)


class PartStream(NamedTuple):
    """The parts of one meter."""

    parts: Iterator[Part]
    first_table_index: int  # added to its table indices
    first_frame_number: int = 0  # added to its frame numbers
    start_time: int = -1  # a lower bound on its network times; it is not read before then


class _Table(NamedTuple):
    rows: Rows
    first_table_index: int


class MergedSource(Source):
    """The counters are sums over the meters. A subclass decides where the meters run."""

    min_batch_rows = 0  # a batch is yielded once this many rows have been read since the previous one

    @abstractmethod
    def open_streams(self) -> Sequence[PartStream]:
        """Return a stream for each meter."""

    def read_batches(self) -> Iterator[SourceBatch]:
        """Always read from the stream with the lowest watermark, and yield the rows below all watermarks."""
        streams, joiner = self.open_streams(), RecordJoiner()
        watermarks = [StreamPosition(stream.start_time, 0) for stream in streams]
        latest_parts: dict[int, Part] = {}
        pending: defaultdict[str, list[_Table]] = defaultdict(list)
        yielded_watermark, row_count = min(watermarks), 0
        while yielded_watermark != _END:
            index = watermarks.index(min(watermarks))
            stream = streams[index]
            part = next(stream.parts)
            for key, rows in part.tables.items():
                rows = replace(rows, trigger_frame_number=rows.trigger_frame_number + stream.first_frame_number)
                pending[key].append(_Table(rows, stream.first_table_index))
            row_count += sum(map(len, part.tables.values()))
            time, frame_number = part.watermark
            position = StreamPosition(time, frame_number + stream.first_frame_number) if time < ALL_TIME.stop else _END
            previous_watermark = watermarks[index]
            watermarks[index], latest_parts[index] = max(position, previous_watermark), replace(part, tables={})
            # As in one meter, the last batch has only what the end of the input completes.
            is_last = min(watermarks) == _END
            for watermark in (previous_watermark, _END) if is_last else (min(watermarks),):
                if watermark <= yielded_watermark or (row_count < self.min_batch_rows and not is_last):
                    continue
                ready = {key: _remove_earlier_rows(tables, watermark) for key, tables in pending.items()}
                yielded_watermark, row_count, self.network_time = watermark, 0, watermark.network_time
                records = joiner.join_records(_merge_application_records(ready))
                self._sum_counters([*latest_parts.values()])
                yield replace(self._merge_flows(ready), application_records=records)

    def _sum_counters(self, parts: Sequence[Part]) -> None:
        self.evicted_count = sum(part.evicted_count for part in parts)
        self.flow_count = sum(part.flow_count for part in parts)
        names = parts[0].analyzer_counters
        self.analyzer_counters = {name: sum(part.analyzer_counters[name] for part in parts) for name in names}

    def _merge_flows(self, tables: Mapping[str, list[_Table]]) -> SourceBatch:
        flow_rows, flow_sources = _interleave_rows(tables[RECORDS])
        segment_rows, segment_sources = _interleave_rows(tables[SEGMENTS])
        (records, services), (segments, segment_services, packets) = flow_rows.columns, segment_rows.columns
        for rows, key, sources in (records, RECORDS, flow_sources), (segments, SEGMENTS, segment_sources):
            rows["table_index"] += np.array([table.first_table_index for table in tables[key]], np.int32)[sources]
        payloads, payload_starts = _concatenate_data(tables[SEGMENTS])
        packets["payload_offset"] += payload_starts[segment_sources]
        segments["packet"] = np.arange(len(segments))
        records["preceding_segment_count"] = np.clip(
            segment_rows.trigger_frame_number.searchsorted(flow_rows.trigger_frame_number),
            segment_rows.network_time.searchsorted(flow_rows.network_time),
            segment_rows.network_time.searchsorted(flow_rows.network_time, "right"),
        )
        packet_batch = Packets(Frames(payloads, np.empty(0, FRAME)), packets, self.network_time)
        flags = records["record_flags"].copy()
        snapshot_indices, ended_indices = np.flatnonzero(flags & SNAPSHOT), np.flatnonzero(flags & CONNECTION)
        payload_columns = _interleave_rows(tables[SNAPSHOTS])[0].columns
        statistics = None
        if STATISTICS in tables:
            statistics = np.empty(len(records), CIC_STATISTICS)
            view_opaque(statistics)[snapshot_indices] = view_opaque(_interleave_rows(tables[STATISTICS])[0].columns[0])
        flows = Flows(records, segments, packet_batch, self.network_time, cic_statistics=statistics)
        return SourceBatch(
            flows, services, segment_services, snapshot_indices, ended_indices, PayloadFeatures(*payload_columns)
        )


def _remove_earlier_rows(tables: list[_Table], position: StreamPosition) -> list[_Table]:
    """Remove the rows before `position` from `tables`, and return them. Each list keeps at least one table."""
    earlier, later = [], []
    for table in tables:
        rows = table.rows
        start, stop = rows.network_time.searchsorted([position.network_time, position.network_time + 1]).tolist()
        count = start + np.count_nonzero(rows.trigger_frame_number[start:stop] < position.trigger_frame_number)
        if count:
            earlier.append(table._replace(rows=rows[:count]))
        if count < len(rows):
            later.append(table._replace(rows=rows[count:]))
    empty = [table._replace(rows=table.rows[:0]) for table in tables[-1:]]  # it has the columns' types
    tables[:] = later or empty
    return earlier or empty


def _merge_application_records(tables: Mapping[str, list[_Table]]) -> dict[str, RecordBatch]:
    return {
        path: _merge_records(tables[path], record_type)
        for path, record_type in RECORD_TYPES.items()
        if any(len(table.rows) for table in tables.get(path, ()))
    }


def _merge_records(tables: Sequence[_Table], record_type: RecordType) -> RecordBatch:
    merged, sources = _interleave_rows(tables)
    (rows,), (text, text_starts) = merged.columns, _concatenate_data(tables)
    if len(tables) > 1:
        shifts = text_starts[sources]
        for column in record_type.columns:
            if column.is_text:
                values = rows[column.field]
                values["offset"] += (values["length"] >= 0) * shifts
    return RecordBatch(record_type, rows, text)


def _concatenate_data(tables: Sequence[_Table]) -> tuple[np.ndarray, np.ndarray]:
    """Return the `data` of `tables` as one array, and the offset of each in it."""
    buffers = [table.rows.data for table in tables if table.rows.data is not None]
    return np.concatenate(buffers), np.cumsum([0, *map(len, buffers)], dtype=np.int32)


def _interleave_rows(tables: Sequence[_Table]) -> tuple[Rows, np.ndarray]:
    """Sort the rows of `tables`, copying each once. Return them, and the index of each one's table."""
    network_time = np.concatenate([table.rows.network_time for table in tables])
    frame_number = np.concatenate([table.rows.trigger_frame_number for table in tables])
    order = np.lexsort((frame_number, network_time))
    target_indices = np.empty_like(order)
    target_indices[order] = np.arange(len(order))
    merged = []
    for pieces in zip(*(table.rows.columns for table in tables), strict=True):
        column, start = np.empty((len(order), *pieces[0].shape[1:]), pieces[0].dtype), 0
        for piece in pieces:
            view_opaque(column)[target_indices[start : start + len(piece)]] = view_opaque(piece)
            start += len(piece)
        merged.append(column)
    sources = np.repeat(np.arange(len(tables)), [len(table.rows) for table in tables])[order]
    return Rows(network_time[order], frame_number[order], tuple(merged)), sources
