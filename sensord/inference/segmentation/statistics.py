"""Grouped statistics and run lengths over arrays with one element for each byte."""

from collections.abc import Iterator

import numpy as np

from sensord.inference.messages import Messages
from sensord.jit import Array, kernel


@kernel
def _assign_group_ids(keys: Array, buckets: Array, first_indices: Array, group_ids: Array) -> int:
    """Fill `group_ids` and `first_indices` (int64 [n]) for `keys` (int64 [n]). Return the group count.

    `buckets` is an int32 hash table, filled with -1, whose size is a power of two.
    """
    mask, group_count = len(buckets) - 1, 0
    for index in range(len(keys)):
        key = keys[index]
        bucket = ((key ^ key >> 29) * 0x2545F4914F6CDD1D >> 32) & mask
        while buckets[bucket] >= 0 and keys[first_indices[buckets[bucket]]] != key:
            bucket = (bucket + 1) & mask
        if buckets[bucket] < 0:
            buckets[bucket] = group_count
            first_indices[group_count] = index
            group_count += 1
        group_ids[index] = buckets[bucket]
    return group_count


class Groups:
    """Elements grouped by an integer key. Every statistic is returned for each element."""

    def __init__(self, keys: np.ndarray) -> None:
        buckets = np.full(2 << len(keys).bit_length(), -1, np.int32)
        first_indices, self.group_ids = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
        self.first_indices = first_indices[
            : _assign_group_ids(keys.astype(np.int64), buckets, first_indices, self.group_ids)
        ]
        self.sizes = np.bincount(self.group_ids)

    @property
    def size(self) -> np.ndarray:
        return self.sizes[self.group_ids]

    def split_groups(self, values: np.ndarray) -> Groups:
        return Groups(self.group_ids << 32 | values)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        return (np.bincount(self.group_ids, values) / self.sizes)[self.group_ids]

    def compute_entropies(self, subgroups: Groups) -> np.ndarray:
        """Return the entropy, in bits, of each group's partition into `subgroups` from `split_groups`."""
        group = self.group_ids[subgroups.first_indices]
        probability = subgroups.sizes / self.sizes[group]
        return np.bincount(group, -probability * np.log2(probability))[self.group_ids]


def compute_column_entropies(columns: np.ndarray) -> np.ndarray:
    """Return the entropy, in bits, of each column of bytes in `columns` (int [row_count, column_count])."""
    row_count, column_count = columns.shape
    counts = np.bincount((columns + 256 * np.arange(column_count)).ravel(), minlength=256 * column_count)
    information = counts * np.log2(np.maximum(counts, 1))
    return np.log2(row_count) - information.reshape(column_count, 256).sum(1) / row_count


def compute_entropy(data: np.ndarray) -> float:
    """Return the entropy of the bytes in `data`, in bits."""
    return float(compute_column_entropies(data[:, None])[0])


def count_run_prefix(mask: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """Return the length of the run of `mask` that ends at each element. Runs restart at `is_first`."""
    index = np.arange(len(mask))
    return index - np.maximum.accumulate(np.where(mask, np.where(is_first, index - 1, -1), index))


def count_run_suffix(mask: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """Return the length of the run of `mask` that starts at each element."""
    return count_run_prefix(mask[::-1], np.roll(is_first, -1)[::-1])[::-1]


def rank_within_groups(keys: np.ndarray) -> np.ndarray:
    """Return the number of earlier elements with the same key, for each of `keys`."""
    order, ranks = np.argsort(keys, kind="stable"), np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks


def split_chunks(messages: Messages, chunk_bytes: int) -> Iterator[tuple[Messages, slice]]:
    """Yield consecutive messages of about `chunk_bytes` in all, with their range in `messages.data`."""
    chunk_count = min(len(messages), len(messages.data) // chunk_bytes + 1)
    for indices in np.array_split(np.arange(len(messages)), chunk_count):
        yield messages.select_messages(indices), slice(messages.offsets[indices[0]], messages.offsets[indices[-1] + 1])


def is_printable(data: np.ndarray) -> np.ndarray:
    return (data >= 32) & (data < 127)
