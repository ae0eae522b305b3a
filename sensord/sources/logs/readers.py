"""Create the reader of each kind of log, and interleave the blocks of several files by time."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.capture.stats import CaptureStats
from sensord.sources.logs.conn_rows import ConnReader
from sensord.sources.logs.eve_records import EveRecordReader
from sensord.sources.logs.files import CONNECTIONS, EVE, count_lines, detect_log_kind, read_blocks, read_head
from sensord.sources.logs.reorder_buffer import ReorderBuffer, Rows
from sensord.sources.logs.zeek_records import ZeekRecordReader
from sensord.util.threads import prefetch_in_thread

type RowReader = ConnReader | EveRecordReader | ZeekRecordReader


def create_reader(path: Path, kind: str, counts: Counter[str], all_kinds: Container[str]) -> RowReader:
    """Return a reader for the log `path`. An EVE reader skips the record types that Zeek logs in `all_kinds` have."""
    if kind == EVE:
        return EveRecordReader(counts, all_kinds)
    return ConnReader(str(path), counts) if kind == CONNECTIONS else ZeekRecordReader(kind, counts)


def load_reader_kernels() -> None:
    """Read a row of each kind, so that no kernel is compiled during live capture."""
    line = b'{"ts":1,"id":{"orig_h":"::","orig_p":1,"resp_h":"::","resp_p":1},"event_type":""}\n'
    buffer, counts = ReorderBuffer(), Counter[str]()
    for kind in EVE, CONNECTIONS, "dns":
        for rows in create_reader(Path(), kind, counts, ()).read(line):
            buffer.add_rows(rows)
    buffer.pop_earliest(buffer.latest_time)


def interleave_files(paths: Sequence[Path], stats: CaptureStats, counts: Counter[str]) -> Iterator[Rows]:
    """Yield the rows of `paths`, each time from the file whose time is earliest. A file is opened when it is due."""
    kinds = {path: detect_log_kind(path) for path in paths}
    all_kinds = set(kinds.values())
    readers = {path: _read_rows(path, kinds[path], all_kinds, stats, counts) for path in paths}
    progress = {path: _read_first_time(path, kinds[path], all_kinds) for path in paths}
    while progress:
        path = min(progress, key=progress.__getitem__)
        if (rows := next(readers[path], None)) is None:
            del progress[path]
        else:
            progress[path] = int(np.median(_get_write_times(rows)))
            yield rows


def _read_rows(
    path: Path, kind: str, all_kinds: Container[str], stats: CaptureStats, counts: Counter[str]
) -> Iterator[Rows]:
    """Each file is parsed in a thread of its own: until the reorder buffer is full, no other stage has work."""
    # The alert reader has already counted the bytes of eve.json, and raised if no line is readable.
    read_stats = CaptureStats() if kind == EVE else stats
    with count_lines(path, stats, counts, is_required=kind != EVE) as file_counts:
        reader = create_reader(path, kind, file_counts, all_kinds)
        for block_rows in prefetch_in_thread([*reader.read(block)] for block in read_blocks(path, read_stats)):
            yield from filter(len, block_rows)
        yield from filter(len, reader.flush())


def _read_first_time(path: Path, kind: str, all_kinds: Container[str]) -> int:
    head = read_head(path)
    first_rows = create_reader(path, kind, Counter(), all_kinds).read(head[: head.rfind(b"\n") + 1])
    return min((int(_get_write_times(rows).min()) for rows in first_rows if len(rows)), default=0)


def _get_write_times(rows: Rows) -> np.ndarray:
    """Estimate when `rows` were logged: a connection is logged after its end."""
    return rows.rows["ts"] if isinstance(rows, RecordBatch) else rows["start"] + rows["duration"]
