"""Sort the rows of several logs by start time, in bounded memory."""

from collections import defaultdict
from functools import cache

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.schema import RecordType
from sensord.capture.points import ALL_TIME
from sensord.jit import Array, kernel
from sensord.jit.byte_arrays import copy_bytes
from sensord.sources.logs.conn_rows import ROW
from sensord.sources.logs.record_parser import get_word_index

MAX_BUFFERED_ROWS = 1 << 19  # of connections; a row takes 192 bytes
MAX_BUFFERED_RECORD_BYTES = 128 << 20  # of application records
ROWS_PER_BATCH = 8192  # of all types, approximately
_SAMPLE_STEP = 64
_MAX_RUNS = 256  # more are merged: a followed log adds one at each poll

type Rows = np.ndarray | RecordBatch  # an array is of `conn_rows.ROW`


def get_start_times(rows: Rows) -> np.ndarray:
    return rows.rows["ts"] if isinstance(rows, RecordBatch) else rows["start"]


def _view_words(rows: np.ndarray) -> np.ndarray:
    """Return `rows` as int64 [row, word], which NumPy copies much faster than structured rows."""
    return np.ascontiguousarray(rows).view(np.int64).reshape(len(rows), rows.itemsize // 8)


@cache
def _list_text_words(record_type: RecordType) -> np.ndarray:
    return np.array([get_word_index(record_type.dtype, each.field) for each in record_type.columns if each.is_text])


def concatenate_records(batches: list[RecordBatch]) -> RecordBatch:
    """Return the rows of `batches` in a new batch, whose text has no unused bytes."""
    record_type = batches[0].record_type
    words, text_words = np.concatenate([_view_words(batch.rows) for batch in batches]), _list_text_words(record_type)
    text, first_row, size = np.empty(_count_text_bytes(words, text_words), np.uint8), 0, 0
    for batch in batches:
        size = _move_texts(words[first_row : first_row + len(batch)], text_words, batch.text, text, size)
        first_row += len(batch)
    return RecordBatch(record_type, words.reshape(-1).view(record_type.dtype), text)


@kernel
def _count_text_bytes(words: Array, text_words: Array) -> int:
    """Sum the lengths in the TEXT fields `text_words` (int64) of `words` (int64 [row, word])."""
    size = 0
    for row in range(len(words)):
        for word in text_words:
            size += max(words[row, word] >> 32, 0)
    return size


@kernel
def _move_texts(words: Array, text_words: Array, source: Array, destination: Array, size: int) -> int:
    """Append the texts of `words` in `source` to `destination[:size]` (uint8), update `words`, return the new size."""
    for row in range(len(words)):
        for word in text_words:
            length = words[row, word] >> 32
            if length >= 0:
                copy_bytes(destination, size, source, words[row, word] & 0xFFFFFFFF, length)
                words[row, word], size = length << 32 | size, size + length
    return size


def _merge_rows(parts: list[Rows]) -> Rows:
    """Merge the sorted `parts`, which are of one type, and drop their unused text."""
    order = np.argsort(np.concatenate([*map(get_start_times, parts)]), kind="stable")
    if batches := [part for part in parts if isinstance(part, RecordBatch)]:
        batch = concatenate_records(batches)
        return batch if len(parts) == 1 else RecordBatch(batch.record_type, batch.rows.take(order), batch.text)
    if len(parts) == 1:
        return parts[0]
    words = np.concatenate([_view_words(part) for part in parts if isinstance(part, np.ndarray)])
    return words.take(order, axis=0).reshape(-1).view(ROW)


class _Run:
    """Rows of one type, with the order that sorts them. Rows before `position` in that order have been removed."""

    def __init__(self, rows: Rows) -> None:
        self.rows, self.position = rows, 0
        self.path = rows.record_type.path if isinstance(rows, RecordBatch) else ""
        self.record_bytes = rows.rows.nbytes + len(rows.text) if isinstance(rows, RecordBatch) else 0
        times = np.ascontiguousarray(get_start_times(rows))
        self._order = np.argsort(times, kind="stable")
        self.times = times[self._order]  # of the remaining rows

    def pop_rows(self, max_time: int) -> Rows:
        count = int(self.times.searchsorted(max_time, "right"))
        indices, rows = self._order[self.position : self.position + count], self.rows
        self.position, self.times = self.position + count, self.times[count:]
        if isinstance(rows, RecordBatch):
            return RecordBatch(rows.record_type, rows.rows.take(indices), rows.text)
        return rows.take(indices)


class ReorderBuffer:
    """Holds runs of rows in order of arrival, so that rows with equal times keep their order."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []

    @property
    def connection_count(self) -> int:
        return sum(len(run.times) for run in self._runs if not run.path)

    @property
    def is_full(self) -> bool:
        record_bytes = sum(run.record_bytes for run in self._runs)
        return self.connection_count > MAX_BUFFERED_ROWS or record_bytes > MAX_BUFFERED_RECORD_BYTES

    @property
    def earliest_time(self) -> int:
        return int(min((run.times[0] for run in self._runs), default=ALL_TIME.stop))

    @property
    def latest_time(self) -> int:
        return int(max((run.times[-1] for run in self._runs), default=0))

    def add_rows(self, rows: Rows) -> None:
        if len(rows):
            self._runs.append(_Run(rows))
        if len(self._runs) > _MAX_RUNS:
            self._runs = [*map(_Run, self._pop_rows(ALL_TIME.stop).values())]

    def pop_earliest(self, max_time: int) -> tuple[np.ndarray, dict[str, RecordBatch]]:
        """Remove about ROWS_PER_BATCH rows up to `max_time`. Return the connections, and the records by log path."""
        samples = np.concatenate([run.times[:ROWS_PER_BATCH:_SAMPLE_STEP] for run in self._runs])
        rank = ROWS_PER_BATCH // _SAMPLE_STEP
        if rank < len(samples):
            max_time = min(max_time, np.partition(samples, rank)[rank])
        elif any(len(run.times) > ROWS_PER_BATCH for run in self._runs):
            max_time = min(max_time, samples.max())
        rows = self._pop_rows(max_time)
        records = {path: batch for path, batch in rows.items() if isinstance(batch, RecordBatch)}
        return np.asarray(rows.get("", np.empty(0, ROW))), records

    def _pop_rows(self, max_time: int) -> dict[str, Rows]:
        parts, remaining_runs = defaultdict(list), []
        for run in self._runs:
            if run.times[0] <= max_time:
                parts[run.path].append(run.pop_rows(max_time))
            if 0 < 4 * len(run.times) < len(run.rows):  # free the removed rows
                remaining_runs.append(_Run(_merge_rows([run.pop_rows(ALL_TIME.stop)])))
            elif len(run.times):
                remaining_runs.append(run)
        self._runs = remaining_runs
        return {path: _merge_rows(each) for path, each in parts.items()}
