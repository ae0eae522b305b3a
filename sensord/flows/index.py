"""A hash index from 31-bit hashes to table indices, with linear probing.

A bucket is an int64: the hash in the upper half, and the table index plus 1 in the lower half.
"""

import numpy as np

from sensord.jit import Array, jit_helper

NONE = -1
HASH_BITS = 0x7FFFFFFF


def allocate_index(capacity: int) -> np.ndarray:
    return np.zeros(1 << (2 * capacity - 1).bit_length(), np.int64)


@jit_helper(forceinline=True)
def get_bucket(index: Array, position: int) -> int:
    return position & len(index) - 1


@jit_helper(forceinline=True)
def probe_next(index: Array, hash_value: int, start: int) -> tuple[int, int]:
    """Return the next table index with `hash_value` or NONE, and the next `start`. The first `start` is the hash."""
    bucket = get_bucket(index, start)
    while index[bucket] and index[bucket] >> 32 != hash_value:
        bucket = get_bucket(index, bucket + 1)
    return (index[bucket] & 0xFFFFFFFF) - 1, bucket + 1


@jit_helper(forceinline=True)
def insert_entry(index: Array, hash_value: int, table_index: int) -> None:
    bucket = get_bucket(index, hash_value)
    while index[bucket]:
        bucket = get_bucket(index, bucket + 1)
    index[bucket] = hash_value << 32 | table_index + 1


@jit_helper(forceinline=True)
def remove_entry(index: Array, hash_value: int, table_index: int) -> None:
    hole = get_bucket(index, hash_value)
    while index[hole] & 0xFFFFFFFF != table_index + 1:
        hole = get_bucket(index, hole + 1)
    bucket = get_bucket(index, hole + 1)
    while index[bucket]:  # backward-shift deletion, which needs no tombstones
        if get_bucket(index, bucket - (index[bucket] >> 32)) >= get_bucket(index, bucket - hole):
            index[hole], hole = index[bucket], bucket
        bucket = get_bucket(index, bucket + 1)
    index[hole] = 0
