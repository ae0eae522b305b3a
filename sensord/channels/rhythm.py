"""Statistics of the gaps between a channel's contacts, and of the pauses within its connections."""

from typing import NamedTuple

import numpy as np

from sensord.channels.records import RECENT_CONTACTS
from sensord.jit import Array, jit_helper, kernel

MISSING = -1.0
MIN_GAPS = 3  # for the timing features
_MIN_GAP_SECONDS = np.float32(1e-3)


class Timing(NamedTuple):
    """Statistics of the gaps between each channel's recent contacts; MISSING with fewer than MIN_GAPS."""

    median_gap: np.ndarray  # seconds
    deviation: np.ndarray  # the median absolute deviation, as a fraction of `median_gap`
    steadiness: np.ndarray  # the 15th percentile over the 85th


def compute_timing(channels: np.ndarray) -> Timing:
    statistics = np.full((len(Timing._fields), len(channels)), MISSING, np.float32)
    _fill_timing(np.require(channels, requirements=["C", "W"]), np.empty(RECENT_CONTACTS, np.float32), statistics)
    return Timing(*statistics)


def compute_pause_statistics(channels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean pause within connections, in seconds, and its standard deviation as a fraction of the mean."""
    counts = np.maximum(channels["pause_count"], 1)
    mean = channels["pause_sum"] / counts
    return mean, np.sqrt(np.maximum(channels["pause_squares"] / counts - mean**2, 0)) / np.maximum(mean, 1e-3)


@kernel
def _fill_timing(channels: Array, values: Array, statistics: Array) -> None:
    """Fill `statistics` (float32 [Timing field, n]) for those of `channels` (CHANNEL [n]) that have MIN_GAPS.

    `values` is float32 [RECENT_CONTACTS] of scratch space.
    """
    for row, channel in enumerate(channels):
        gap_count = min(channel.contact_count, RECENT_CONTACTS) - 1
        if gap_count < MIN_GAPS:
            continue
        for index in range(gap_count + 1):
            values[index] = channel.contact_times[index]
        _sort_values(values[: gap_count + 1])
        gaps = values[:gap_count]
        for index in range(gap_count):
            gaps[index] = values[index + 1] - values[index]
        _sort_values(gaps)
        low, high = max(_get_quantile(gaps, 0.15), _MIN_GAP_SECONDS), max(_get_quantile(gaps, 0.85), _MIN_GAP_SECONDS)
        median = max(_get_quantile(gaps, 0.5), _MIN_GAP_SECONDS)
        for index in range(gap_count):
            gaps[index] = abs(gaps[index] - median)
        _sort_values(gaps)
        statistics[0, row], statistics[1, row] = median, _get_quantile(gaps, 0.6) / median
        statistics[2, row] = low / high


@jit_helper
def _sort_values(values: Array) -> None:
    """Insertion sort: numba's own sort allocates."""
    for count in range(1, len(values)):
        value, index = values[count], count
        while index and values[index - 1] > value:
            values[index] = values[index - 1]
            index -= 1
        values[index] = value


@jit_helper(forceinline=True)
def _get_quantile(ordered: Array, quantile: float) -> float:
    return ordered[int(np.rint((len(ordered) - 1) * quantile))]
