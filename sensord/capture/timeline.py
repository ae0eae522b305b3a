"""Repair invalid timestamps, and derive the monotonic network time.

An *outlier* is a timestamp that jumps away from its neighbours, which then resume. Each packet also gets a *network
time*, which drives every timeout: it advances with packet time, but never decreases.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from sensord.capture.batching import concatenate_frames
from sensord.capture.records import SECOND, Frames
from sensord.capture.stats import CaptureStats
from sensord.jit import Array, Record, jit_helper, kernel

OUTLIER_THRESHOLD = 60 * SECOND  # the minimum distance of an outlier from its neighbours
EXTREME_OUTLIER_THRESHOLD = 86400 * SECOND  # at this distance, a few are outliers even in sparse traffic
REORDER_TOLERANCE = 2 * SECOND  # packets up to this late are only out of order
MAX_OUTLIERS, MAX_EXTREME_OUTLIERS, MAX_OUTLIER_BYTES = 1024, 8, 16 << 20  # in a row
UNKNOWN = -1
_MAX_IDLE_TIMEOUT = 3600 * SECOND  # of any connection
_UNDECIDED = -1

CLOCK = np.dtype([("now", "i8"), ("latest", "i8"), ("now_at_latest", "i8"), ("latest_in_past", "i8")])


def repair_times(batches: Iterable[Frames], stats: CaptureStats) -> Iterator[Frames]:
    first, previous, remaining = UNKNOWN, UNKNOWN, iter(batches)
    pending: list[Frames] = []  # the frames after a jump, until later frames validate them
    while (batch := next(remaining, None)) is not None or pending:
        frames = pending[0] if batch is None else concatenate_frames([*pending, batch]) if pending else batch
        if batch is None and len(frames) == 1 and previous != UNKNOWN:
            stats.repaired_times += _repair_last_time(frames.records, first, previous)
        decided, repaired = _repair_outliers(frames.records, previous, batch is None)
        stats.repaired_times += repaired
        pending = [frames[decided:]] if decided < len(frames) else []
        if decided:
            first = int(frames.records["time"][0]) if first == UNKNOWN else first
            previous = int(frames.records["time"][decided - 1])
            yield frames[:decided]


def _repair_last_time(frame: np.ndarray, first: int, previous: int) -> bool:
    """Repair the last `frame` if its distance from `previous` exceeds a day and the capture's duration."""
    is_outlier = abs(int(frame["time"][0]) - previous) > max(EXTREME_OUTLIER_THRESHOLD, abs(previous - first))
    if is_outlier:
        frame["time"] = previous
    return is_outlier


@kernel
def _repair_outliers(frames: Array, previous: int, ended: bool) -> tuple[int, int]:
    """Repair times in `frames` (FRAME [n]) in place. Return the counts of decided and of repaired frames."""
    repaired = 0
    if previous == UNKNOWN:  # a first time can be known to be wrong only if it lies far in the future
        if len(frames) < 3:
            return (len(frames) if ended else 0), 0
        if (
            frames[0].time - max(frames[1].time, frames[2].time)
            > EXTREME_OUTLIER_THRESHOLD
            > abs(frames[2].time - frames[1].time)
        ):
            frames[0].time, repaired = frames[1].time, 1
        previous = frames[0].time
    for index in range(len(frames)):
        first = frames[index].time
        if abs(first - previous) > OUTLIER_THRESHOLD:
            outlier_count = _count_outliers(frames, index, previous)
            if outlier_count == _UNDECIDED and not ended:
                return index, repaired
            for outlier_index in range(index, index + outlier_count):  # gaps are kept up to `max_offset`
                max_offset = frames[index + outlier_count].time - previous
                frames[outlier_index].time = previous + max(min(frames[outlier_index].time - first, max_offset), 0)
                repaired += 1
        previous = frames[index].time
    return len(frames), repaired


@jit_helper
def _count_outliers(frames: Array, start: int, previous: int) -> int:
    """Return the number of frames from `start` until time jumps back, or 0 if their times may be valid.

    Outliers are one timestamp, a few extreme ones, or a short burst from a second clock.
    """
    earliest = latest = frames[start].time
    is_extreme, size = True, 0
    for count in range(1, MAX_OUTLIERS + 1):
        if start + count == len(frames):
            return _UNDECIDED
        outlier_time, after = frames[start + count - 1].time, frames[start + count].time
        earliest, latest, size = (
            min(earliest, outlier_time),
            max(latest, outlier_time),
            size + frames[start + count - 1].captured,
        )
        is_extreme &= count <= MAX_EXTREME_OUTLIERS and abs(outlier_time - previous) > EXTREME_OUTLIER_THRESHOLD
        if is_extreme and -OUTLIER_THRESHOLD <= after - previous <= _MAX_IDLE_TIMEOUT:
            return count
        if abs(after - previous) <= OUTLIER_THRESHOLD:
            momentary = max(latest - earliest, abs(after - previous)) <= REORDER_TOLERANCE
            jumps_back = abs(after - outlier_time) > OUTLIER_THRESHOLD
            return count if jumps_back and (count == 1 or momentary) else 0
        if size > MAX_OUTLIER_BYTES or (latest - earliest > REORDER_TOLERANCE and not is_extreme):
            break
    return 0


@jit_helper(forceinline=True)
def advance_clock(clock: Record, time: int) -> int:
    """Advance `clock` for a packet at `time`, and return the network time.

    After a backward step, the clock advances by the progress of the earlier timestamps. Late packets among current ones
    cover an interval again, which must not count twice.
    """
    if time >= clock.latest:
        clock.now = clock.now_at_latest = max(clock.now, clock.now_at_latest + time - clock.latest)
        clock.latest, clock.latest_in_past = time, UNKNOWN
    elif time < clock.latest - REORDER_TOLERANCE:
        step = time - clock.latest_in_past
        if 0 < step <= OUTLIER_THRESHOLD and clock.latest_in_past != UNKNOWN:
            clock.now += step
        if not -REORDER_TOLERANCE <= step <= 0:
            clock.latest_in_past = time
    return clock.now
