"""The bytes of each host over time, for the chart that follows the report's search."""

from typing import NamedTuple

import numpy as np

from sensord.jit import Array, Record, jit_helper, kernel

BIN_COUNT = 128
MAX_SERIES = 1 << 13  # a further host's bytes are spread evenly between its first and last packet
LEVEL_COUNT, ZERO_LEVEL = 90, ord("#")
# `series` is 1 + the index of the slot's series, negated while it holds an evicted host's bytes, or 0 if there is none.
# A host gets a series at its second flow, so a flood allocates none.
SLOT = np.dtype([("first", "i8"), ("last", "i8"), ("series", "i8")])
_STATE = np.dtype([("shift", "i8"), ("series_count", "i8")])


class ActivityState(NamedTuple):
    slots: np.ndarray  # SLOT, parallel to the table of hosts
    series: np.ndarray  # float32 [MAX_SERIES + 1 spare, BIN_COUNT]: time t is in bin (t >> shift) % BIN_COUNT
    state: np.ndarray  # _STATE [1]


class EncodedActivity(NamedTuple):
    """Bin `offsets[i] + j` of host i has `peaks[i] * (ord(levels[i][j]) - ZERO_LEVEL) / LEVEL_COUNT` bytes."""

    start: int  # of bin 0, in microseconds like `step`
    step: int
    offsets: list[int]
    peaks: list[int]
    levels: list[str]


class HostActivity:
    def __init__(self, slot_count: int) -> None:
        series = np.zeros((MAX_SERIES + 1, BIN_COUNT), np.float32)
        self.arrays = ActivityState(np.zeros(slot_count, SLOT), series, np.zeros(1, _STATE))
        self._first_time, self._last_time = 1 << 62, 0

    def extend_range(self, first_time: int, last_time: int) -> None:
        """Widen the bins until they also cover the times from `first_time` to `last_time`."""
        state = self.arrays.state[0]
        shift = new_shift = int(state["shift"])
        bins = (self._first_time >> shift) + np.arange(BIN_COUNT)
        self._first_time, self._last_time = min(self._first_time, first_time), max(self._last_time, last_time)
        while (self._last_time >> new_shift) - (self._first_time >> new_shift) >= BIN_COUNT:
            new_shift += 1
        if new_shift > shift:
            series = self.arrays.series[: state["series_count"]]
            new_bins, starts = np.unique(bins >> new_shift - shift, return_index=True)
            sums = np.add.reduceat(series.take(bins % BIN_COUNT, 1), starts, 1)
            series[:] = 0
            series[:, new_bins % BIN_COUNT] = sums
            state["shift"] = new_shift

    def encode_hosts(self, slot_indices: np.ndarray, byte_counts: np.ndarray) -> EncodedActivity:
        shift = int(self.arrays.state["shift"][0])
        levels, peaks = np.empty((len(slot_indices), BIN_COUNT), np.uint8), np.empty(len(slot_indices), np.int64)
        _quantize_series(self.arrays, slot_indices, byte_counts, self._first_time >> shift, levels, peaks)
        texts = np.strings.strip(levels.view(f"S{BIN_COUNT}").ravel(), bytes([ZERO_LEVEL])).tolist()
        offsets = (levels != ZERO_LEVEL).argmax(1).tolist()
        start = self._first_time >> shift << shift
        return EncodedActivity(start, 1 << shift, offsets, peaks.tolist(), [*map(bytes.decode, texts)])


@jit_helper(forceinline=True)
def _spread_bytes(series: Array, shift: int, first: int, last: int, byte_count: int) -> None:
    """Add `byte_count` to the bins of `series` (float32 [BIN_COUNT]), evenly over the times `first` to `last`."""
    for index in range(first >> shift, (last >> shift) + 1):
        overlap = min(last + 1, index + 1 << shift) - max(first, index << shift)
        series[index % BIN_COUNT] += byte_count * (overlap / (last + 1 - first))


@jit_helper(forceinline=True)
def add_flow_activity(activity: ActivityState, slot_index: int, host: Record, flow: Record) -> None:
    """Add `flow` (SUMMARY) to the series of `host` (ENTRY), whose counts already include it."""
    slot, state = activity.slots[slot_index], activity.state[0]
    byte_count, end = flow.orig_frame_bytes + flow.resp_frame_bytes, max(flow.start, flow.end)
    if host.flows == 1:
        slot.first, slot.last, slot.series = flow.start, end, -abs(slot.series)
        return
    if host.flows == 2:
        if not slot.series and state.series_count < MAX_SERIES:
            state.series_count += 1
            slot.series = state.series_count
        slot.series = abs(slot.series)
        if slot.series:
            first_byte_count = host.sent + host.received - byte_count
            activity.series[slot.series - 1][:] = 0
            _spread_bytes(activity.series[slot.series - 1], state.shift, slot.first, slot.last, first_byte_count)
    slot.first, slot.last = min(slot.first, flow.start), max(slot.last, end)
    if slot.series:
        _spread_bytes(activity.series[slot.series - 1], state.shift, flow.start, end, byte_count)


@kernel
def _quantize_series(
    activity: ActivityState, slot_indices: Array, byte_counts: Array, first_bin: int, levels: Array, peaks: Array
) -> None:
    """Fill `levels` (uint8 [n, BIN_COUNT]) and `peaks` (int64 [n]) for `slot_indices` and `byte_counts` (int64 [n])."""
    spare = activity.series[MAX_SERIES]
    for row in range(len(slot_indices)):
        slot = activity.slots[slot_indices[row]]
        series = activity.series[slot.series - 1] if slot.series > 0 else spare
        if slot.series <= 0:
            series[:] = 0
            _spread_bytes(series, activity.state[0].shift, slot.first, slot.last, byte_counts[row])
        peak = 1
        for value in series:
            peak = max(peak, int(np.ceil(value)))
        peaks[row] = peak
        for index in range(BIN_COUNT):
            levels[row, index] = ZERO_LEVEL + int(np.ceil(series[(first_bin + index) % BIN_COUNT] / peak * LEVEL_COUNT))
