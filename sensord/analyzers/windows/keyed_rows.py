"""Look-ups in a ROW_QUEUE whose rows have an integer column `key`."""

import numpy as np

from sensord.analyzers.rows import pop_row
from sensord.jit import Array, Record, jit_helper


@jit_helper
def find_row(rows: Array, queue: Record, key: int) -> int:
    """Return the index of the oldest row in `queue` with `key`, or 0."""
    index = np.int64(queue.head)
    while index and rows[index].key != key:
        index = rows[index].next
    return index  # type: ignore[return-value]


@jit_helper
def remove_row(rows: Array, queue: Record, key: int) -> int:
    """Remove the oldest row with `key` from `queue`. Return its index, or 0."""
    previous, index = np.int64(0), np.int64(queue.head)
    while index and rows[index].key != key:
        previous, index = index, rows[index].next
    return pop_row(rows, queue, previous) if index else 0
