"""Packets and bytes over time, in a fixed number of bins that widen as the span grows."""

from collections.abc import Iterable

import numpy as np

from sensord.capture.records import SECOND
from sensord.jit import Array, kernel

BIN_COUNT = 1024
MAX_GAP = 86_400 * SECOND  # captures further apart than this are not drawn on one axis
MAX_HISTOGRAMS = 6  # the last one holds the remainder


class TrafficHistogram:
    """Bin `i` holds the times `t` with `t >> shift == first + i`, so the result does not depend on the order."""

    def __init__(self) -> None:
        self.shift = self.first = 0
        self.counts = np.zeros((BIN_COUNT, 2), np.int64)  # packets, bytes

    @property
    def span(self) -> range:
        times, _ = self.get_nonempty_bins()
        return range(int(times[0]), int(times[-1]) + (1 << self.shift)) if len(times) else range(0)

    def add_packets(self, packets: np.ndarray) -> None:
        done = 0
        while (done := _count_packets(packets, done, self.shift, self.first, self.counts)) < len(packets):
            self._rebin_counts(packets["time"][done : done + 1], np.zeros((1, 2), np.int64), self.shift)

    def merge_histogram(self, other: TrafficHistogram) -> None:
        times, counts = other.get_nonempty_bins()
        if len(times):
            self._rebin_counts(times, counts, max(self.shift, other.shift))

    def get_nonempty_bins(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the start time and the counts of each bin that has packets."""
        used = np.flatnonzero(self.counts[:, 0])
        return self.first + used << self.shift, self.counts[used]

    def _rebin_counts(self, times: np.ndarray, counts: np.ndarray, shift: int) -> None:
        times, counts = (np.concatenate(parts) for parts in zip(self.get_nonempty_bins(), (times, counts), strict=True))
        earliest, latest = int(times.min()), int(times.max())
        while (latest >> shift) - (earliest >> shift) >= BIN_COUNT:
            shift += 1
        self.shift, self.first = shift, earliest >> shift
        self.counts[:] = 0
        np.add.at(self.counts, (times >> shift) - self.first, counts)


def merge_histograms(histograms: Iterable[TrafficHistogram]) -> list[TrafficHistogram]:
    """Sort `histograms` by time, and merge those that are within `MAX_GAP` of each other."""
    merged: list[TrafficHistogram] = []
    for histogram in sorted(
        (histogram for histogram in histograms if histogram.span), key=lambda histogram: histogram.span.start
    ):
        if not merged or (histogram.span.start - merged[-1].span.stop > MAX_GAP and len(merged) < MAX_HISTOGRAMS):
            merged.append(TrafficHistogram())
        merged[-1].merge_histogram(histogram)
    return merged


@kernel
def _count_packets(packets: Array, start: int, shift: int, first: int, counts: Array) -> int:
    """Add `packets[start:]` (PACKET) to `counts` (int64 [BIN_COUNT, 2]). Return the first index without a bin."""
    for packet_index in range(start, len(packets)):
        bin_index = (packets[packet_index].time >> shift) - first
        if not 0 <= bin_index < len(counts):
            return packet_index
        counts[bin_index, 0] += 1
        counts[bin_index, 1] += packets[packet_index].frame_length
    return len(packets)
