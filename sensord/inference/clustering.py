"""Cluster sampled conversations into protocols by server port and by message prefix.

A cluster is summarised by its prefix histogram: the frequency of each byte value at each of the first PREFIX_BYTES
offsets. A port is split where the cosine similarity of histograms is low, and ports are merged where it is high.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sensord.inference.messages import Messages
from sensord.inference.sampling import Segments
from sensord.inference.segmentation.statistics import Groups
from sensord.inference.text_detection import classify_text_messages
from sensord.jit import Array, jit_helper, kernel
from sensord.payload.signatures import ENCRYPTED

PREFIX_BYTES = 8
SAME_PORT_SIMILARITY, OTHER_PORT_SIMILARITY = 0.3, 0.7  # the minimum cosine similarity for a merge
MIN_SPLIT_SEGMENTS = 20  # a smaller cluster is not split from its port
MAX_CLUSTERS = 256
_BIN_COUNT = PREFIX_BYTES * 256
# Zero bytes occur in all binary protocols, so they have a low weight.
_WEIGHTS = np.where(np.arange(_BIN_COUNT) % 256, 1, 0.3).astype(np.float32)


def compute_prefix_bins(messages: Messages) -> np.ndarray:
    """Return the histogram bin of each prefix byte: int [message_count, PREFIX_BYTES]. Pad short messages with 0."""
    return messages.get_prefixes(PREFIX_BYTES).clip(0) + 256 * np.arange(PREFIX_BYTES)


class Category(NamedTuple):
    """The attributes that two clusters must share to be merged."""

    is_tcp: int  # 1 for TCP, 0 for UDP
    service: int
    is_text: bool


@dataclass
class Cluster:
    indices: np.ndarray  # of its segments, ascending
    category: Category
    counts: np.ndarray  # weighted, for each bin

    @property
    def size(self) -> int:
        return len(self.indices)

    @cached_property
    def histogram(self) -> np.ndarray:
        return _normalize_histogram(self.counts)


def cluster_segments(segments: Segments, min_segments: int = 1) -> list[Cluster]:
    """Return the clusters with at least `min_segments` segments, largest first. No conversation is split."""
    if not len(segments):
        return []
    records, prefixes = segments.records, segments.to_messages(48)
    conversations, bins = Groups(records["conversation"]), compute_prefix_bins(prefixes)
    is_text = conversations.compute_means(classify_text_messages(prefixes)) > 0.5
    service = np.zeros(len(conversations.sizes), np.int64)
    np.maximum.at(service, conversations.group_ids, records["service"])
    service = service[conversations.group_ids]
    channel = records["channel"][conversations.first_indices][conversations.group_ids]
    categories = np.column_stack([channel >> 16, service, is_text & (service <= ENCRYPTED)])

    labels, label_count = np.empty(len(records), np.int64), 0
    for port in _partition_indices(service << 20 | channel << 1 | is_text):
        labels[port] = label_count
        if service[port[0]] <= ENCRYPTED and len(port) >= 2 * MIN_SPLIT_SEGMENTS:
            labels[port] += _split_port(bins[port], conversations.group_ids[port], categories[port])
        label_count = labels[port].max() + 1
    clusters = []
    for indices in _partition_indices(_merge_clusters(bins, labels, categories, OTHER_PORT_SIMILARITY)):
        if len(indices) >= min_segments:
            transport, service_id, textual = categories[indices[0]].tolist()
            clusters.append(
                Cluster(indices, Category(transport, service_id, bool(textual)), _build_histogram(bins[indices]))
            )
    return clusters


def _partition_indices(keys: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each distinct value of `keys`, in ascending key order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _build_histogram(bins: np.ndarray) -> np.ndarray:
    return np.bincount(bins.ravel(), minlength=_BIN_COUNT).astype(np.float32) * _WEIGHTS


def _normalize_histogram(counts: np.ndarray) -> np.ndarray:
    return counts / np.linalg.norm(counts)


def _split_port(bins: np.ndarray, conversations: np.ndarray, categories: np.ndarray) -> np.ndarray:
    """Return a protocol index for each segment of one port."""
    labels = _merge_clusters(
        bins, _merge_clusters(bins, conversations, categories, SAME_PORT_SIMILARITY), categories, SAME_PORT_SIMILARITY
    )
    protocol = np.zeros(len(bins), np.int64)
    if np.count_nonzero(labels == 1) < MIN_SPLIT_SEGMENTS:  # label 1 is the second largest cluster
        return protocol

    def is_separate_protocol(cluster: np.ndarray) -> bool:
        """Require a minimum size, 3 conversations, and constant bytes (binary) or several commands (text).

        With fewer conversations a session id looks constant, and one rare command is not a protocol.
        """
        if len(cluster) < MIN_SPLIT_SEGMENTS or (conversation_count := len(set(conversations[cluster].tolist()))) < 3:
            return False
        frequencies = (_build_histogram(bins[cluster]) / len(cluster)).reshape(PREFIX_BYTES, 256)[:, 1:]
        if not categories[0, 2]:
            return bool((frequencies.max(1) > 0.9).sum() >= 2)
        return len(set(bins[cluster, 0].tolist())) >= 4 and len(cluster) >= 4 * conversation_count

    protocols: list[np.ndarray] = []
    remaining_clusters = []
    for cluster in _partition_indices(labels):
        if is_separate_protocol(cluster):
            protocol[cluster] = len(protocols)
            protocols.append(_build_histogram(bins[cluster]))
        else:
            remaining_clusters.append(cluster)
    for cluster in remaining_clusters if len(protocols) > 1 else ():
        counts = _build_histogram(bins[cluster])
        protocol[cluster] = most_similar = np.argmax([_normalize_histogram(other) @ counts for other in protocols])
        protocols[most_similar] += counts
    return protocol


def _merge_clusters(bins: np.ndarray, labels: np.ndarray, categories: np.ndarray, min_similarity: float) -> np.ndarray:
    """Merge each cluster, largest first, into the most similar one of its category. Return labels by size."""
    labels = _relabel_by_size(labels)
    order, offsets = np.argsort(labels, kind="stable"), np.append(0, np.cumsum(np.bincount(labels)))
    capacity = min(len(offsets), MAX_CLUSTERS + 1)
    buffers = _MergeBuffers(
        np.zeros((capacity, _BIN_COUNT)),
        np.zeros(capacity),
        np.empty(capacity, np.int64),
        np.empty(_BIN_COUNT, np.int64),
    )
    assignments = np.empty(len(offsets) - 1, np.int64)
    _assign_clusters(bins[order], offsets, categories[order[offsets[:-1]]], min_similarity, buffers, assignments)
    return _relabel_by_size(assignments[labels])


def _relabel_by_size(labels: np.ndarray) -> np.ndarray:
    """Renumber `labels` by descending cluster size. Ties keep their order."""
    _, numbers, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-sizes, kind="stable"))[numbers]


class _MergeBuffers(NamedTuple):
    """One row for each merged cluster, and a last row for the current cluster."""

    counts: np.ndarray
    squared_norms: np.ndarray  # of each row of `counts`
    representatives: np.ndarray
    nonzero_bins: np.ndarray  # of the current cluster


@kernel
def _assign_clusters(
    bins: Array, offsets: Array, categories: Array, min_similarity: float, buffers: _MergeBuffers, assignments: Array
) -> None:
    """Set `assignments` (int64 [cluster_count]) to the representative that each cluster is merged into.

    Cluster `i` has the rows `offsets[i] : offsets[i + 1]` of `bins` (int64 [segment_count, PREFIX_BYTES]). `categories`
    is int64 [cluster_count, 3]. Clusters of one known service are always merged.
    """
    current, merged_count = buffers.counts[-1], 0
    for cluster in range(len(assignments)):
        nonzero_bins = buffers.nonzero_bins[
            : _count_bins(bins[offsets[cluster] : offsets[cluster + 1]], current, buffers.nonzero_bins)
        ]
        norm, best, row = np.sqrt(_compute_dot_product(current, current, nonzero_bins)), 0.0, merged_count
        for other in range(merged_count):
            left, right = categories[cluster], categories[buffers.representatives[other]]
            if left[0] == right[0] and left[1] == right[1] and left[2] == right[2]:
                similarity = (
                    _compute_dot_product(current, buffers.counts[other], nonzero_bins)
                    / norm
                    / np.sqrt(buffers.squared_norms[other])
                )
                similarity += left[1] > ENCRYPTED
                if similarity >= min_similarity and similarity > best:
                    best, row = similarity, other
        if row == merged_count:  # at MAX_CLUSTERS this is the current cluster's row, which is cleared below
            buffers.representatives[row], merged_count = cluster, min(merged_count + 1, MAX_CLUSTERS)
        assignments[cluster] = buffers.representatives[row]
        buffers.squared_norms[row] += norm**2 + 2 * _compute_dot_product(current, buffers.counts[row], nonzero_bins)
        for bin_index in nonzero_bins:
            buffers.counts[row, bin_index] += current[bin_index]
            current[bin_index] = 0


@jit_helper
def _count_bins(bins: Array, counts: Array, nonzero_bins: Array) -> int:
    distinct_count = 0
    for segment in range(len(bins)):
        for bin_index in bins[segment]:
            if not counts[bin_index]:
                nonzero_bins[distinct_count], distinct_count = bin_index, distinct_count + 1
            counts[bin_index] += _WEIGHTS[bin_index]
    return distinct_count


@jit_helper
def _compute_dot_product(left: Array, right: Array, bins: Array) -> float:
    total = 0.0
    for bin_index in bins:
        total += left[bin_index] * right[bin_index]
    return total
