"""The clock of a live capture. It starts at wall-clock time, and stays continuous when the wall clock is stepped."""

import time
from collections.abc import Callable

import numpy as np

from sensord import log
from sensord.capture.records import SECOND

MIN_CLOCK_STEP = SECOND // 2  # smaller changes are not compensated


class SteadyClock:
    def __init__(self, wall: Callable[[], int] = time.time_ns, steady: Callable[[], int] = time.monotonic_ns) -> None:
        self._wall, self._steady = wall, steady
        self._origin = wall() - steady()
        self._previous_offset = 0
        self.offset = 0  # the wall clock minus this clock

    def now(self) -> int:
        before, wall, after = self._steady(), self._wall(), self._steady()
        offset = (wall - after - self._origin) // 1000
        if abs(offset - self.offset) > MIN_CLOCK_STEP + (after - before) // 1000:
            log.warning("the system's clock was set; flows go on undisturbed", seconds=(offset - self.offset) / SECOND)
            self._previous_offset, self.offset = self.offset, offset
        return wall // 1000 - self.offset

    def adjust_timestamps(self, times: np.ndarray) -> None:
        """Convert Linux's timestamps in place. They may predate or follow the latest step."""
        now = self.now()
        if self.offset or self._previous_offset:
            since, before = times - self.offset, times - self._previous_offset
            times[:] = np.where(abs(since - now) <= abs(before - now), since, before)
