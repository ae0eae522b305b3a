"""Limits on the work of Python postprocessors. They use packet time, so results do not depend on the machine."""

import numpy as np

from sensord.capture.records import SECOND

_MAX_SECONDS = 4096  # with a stored total; a row can be emitted long after its timestamp


class RateLimiter:
    """Admits a total cost of `limit` in each second."""

    def __init__(self, limit: int) -> None:
        self.rejected_count = 0
        self._limit = limit
        self._totals: dict[int, int] = {}

    def admit_cost(self, time: int, cost: int = 1) -> bool:
        """Add `cost` to the second of `time`, in microseconds. Return False if its total exceeds the limit."""
        second = time // SECOND
        total = self._totals[second] = self._totals.get(second, 0) + cost
        if len(self._totals) > _MAX_SECONDS:
            del self._totals[next(iter(self._totals))]
        self.rejected_count += total > self._limit
        return total <= self._limit

    def select_rows(self, times: np.ndarray) -> np.ndarray:
        """Return the indices of the admitted `times` (int64 [n]), each of which costs 1."""
        return np.flatnonzero(np.fromiter(map(self.admit_cost, times.tolist()), bool, len(times)))
