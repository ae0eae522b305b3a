"""Grow a hash index with its table. A full-size index would be committed at once, and would not fit the CPU cache."""

import numpy as np

from sensord.flows.index import allocate_index, insert_entry
from sensord.jit import Array, kernel


def grow_index(index: np.ndarray, entry_count: int) -> np.ndarray:
    """Return `index`, or a larger copy if `entry_count` entries would fill more than half of it."""
    if 2 * entry_count <= len(index):
        return index
    grown = allocate_index(entry_count)
    _copy_entries(index, grown)
    return grown


@kernel
def _copy_entries(index: Array, grown: Array) -> None:
    """Insert every entry of `index` into `grown`; both are int64 [2**n]."""
    for bucket in index:
        if bucket:
            insert_entry(grown, bucket >> 32, (bucket & 0xFFFFFFFF) - 1)
