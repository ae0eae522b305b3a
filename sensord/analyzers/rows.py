"""Pools of rows under construction. `rows` is an array of one `RecordType.dtype`, and a row is an index into it."""

import numpy as np

from sensord.analyzers.heap import reserve_array
from sensord.analyzers.schema import RecordType
from sensord.jit import Array, Record, jit_helper, prefetch_element

MAX_ROWS = 1 << 20  # per record type: open rows, plus those emitted in the current batch
# The first rows are sentinels. TEMPLATE has every column missing. The `next` of FREE_LIST, EMITTED_LIST and
# DISCARDED_LIST is the head of that list, and that of UNUSED is the first row never used. OVERFLOW stands in for every
# row that does not fit and is never emitted; its `sequence` counts them.
TEMPLATE, FREE_LIST, EMITTED_LIST, DISCARDED_LIST, UNUSED, OVERFLOW = range(6)


def create_row_pool(record_type: RecordType, capacity: int = MAX_ROWS) -> np.ndarray:
    """Reserve a pool for `capacity` rows. Pages are touched only when rows are opened."""
    rows = reserve_array(OVERFLOW + 1 + capacity, record_type.dtype)
    sentinels = rows[: OVERFLOW + 1]
    sentinels.view(np.int64)[:] = -1
    sentinels["next"] = sentinels["sequence"] = 0
    sentinels["next"][UNUSED] = OVERFLOW + 1
    return rows


@jit_helper
def open_row(cursor: Record, rows: Array) -> int:
    """Return the index of a new row with the time and connection of `cursor`, `next` 0 and all else missing."""
    index = rows[FREE_LIST].next
    if index:
        rows[FREE_LIST].next = rows[index].next
        prefetch_element(rows, rows[index].next)
    elif rows[UNUSED].next < len(rows):
        index = rows[UNUSED].next
        rows[UNUSED].next += 1
    else:
        rows[OVERFLOW].sequence += 1
        rows[OVERFLOW].next = 0
        return OVERFLOW
    rows[index] = rows[TEMPLATE]
    row = rows[index]
    row.ts, row.connection_id = cursor.time, cursor.connection_id
    row.orig_h, row.orig_p, row.resp_h, row.resp_p = cursor.orig_h, cursor.orig_p, cursor.resp_h, cursor.resp_p
    return index


@jit_helper
def open_row_from(cursor: Record, rows: Array, source: Record) -> int:
    """Like `open_row`, with the time and connection of the row `source`, which are first copied to `cursor`."""
    cursor.time, cursor.connection_id = source.ts, source.connection_id
    cursor.orig_h, cursor.orig_p = source.orig_h, source.orig_p
    cursor.resp_h, cursor.resp_p = source.resp_h, source.resp_p
    return open_row(cursor, rows)


@jit_helper
def emit_row(cursor: Record, rows: Array, index: int) -> None:
    """Move row `index` to the current batch; this overwrites its `next`. An `index` of 0 is ignored."""
    if index > OVERFLOW:
        rows[index].sequence, rows[index].next = cursor.sequence, rows[EMITTED_LIST].next
        rows[EMITTED_LIST].next = index


@jit_helper
def discard_row(rows: Array, index: int) -> None:
    """Free row `index` without emitting it; this overwrites its `next`. An `index` of 0 is ignored."""
    if index > OVERFLOW:
        rows[index].next = rows[DISCARDED_LIST].next
        rows[DISCARDED_LIST].next = index


# A FIFO of open rows, linked through `next`, for an analyzer's state
ROW_QUEUE = np.dtype([("head", "i4"), ("tail", "i4"), ("length", "i4")], align=True)


@jit_helper
def push_row(rows: Array, queue: Record, index: int) -> None:
    """Append row `index` to the ROW_QUEUE `queue`."""
    if index > OVERFLOW:
        if queue.head:
            rows[queue.tail].next = index
        else:
            queue.head = index
        rows[index].next, queue.tail = 0, index
        queue.length += 1


@jit_helper
def pop_row(rows: Array, queue: Record, previous: int) -> int:
    """Remove and return the row after row `previous` in `queue`, or its head if `previous` is 0. Return 0 if none."""
    index = rows[previous].next if previous else np.int64(queue.head)
    if index:
        if previous:
            rows[previous].next = rows[index].next
        else:
            queue.head = rows[index].next
        if queue.tail == index:
            queue.tail = previous
        queue.length -= 1
    return index  # type: ignore[return-value]
