"""Timers in network time."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from sensord.capture.records import SECOND

MAX_TIMERS = 1_000_000  # of each plugin
MIN_DELAY = SECOND // 1000
MAX_OVERDUE_TIME = 3600 * SECOND  # a repeating timer that is overdue by more skips its missed calls


class Timer(NamedTuple):
    due_time: int
    sequence: int
    interval: int  # 0 unless it repeats
    plugin: str
    function: Callable[..., object]
    arguments: tuple[object, ...]


class Timers:
    def __init__(self) -> None:
        self.now = 0
        self.pending: list[Timer] = []  # a heap
        self._sequences = count()
        self._timer_counts: Counter[str] = Counter()

    def add_timer(
        self, plugin: str, seconds: float, function: Callable[..., object], arguments: tuple[object, ...], repeat: bool
    ) -> None:
        if self._timer_counts[plugin] >= MAX_TIMERS:
            raise RuntimeError(f"plugin {plugin} has reached the limit of {MAX_TIMERS:,} timers")
        delay = max(round(seconds * SECOND), MIN_DELAY)
        heapq.heappush(
            self.pending, Timer(self.now + delay, next(self._sequences), delay * repeat, plugin, function, arguments)
        )
        self._timer_counts[plugin] += 1

    def set_start_time(self, network_time: int) -> None:
        """Shift the timers that were scheduled before a capture point's first packet to start at `network_time`."""
        self.pending[:] = [timer._replace(due_time=timer.due_time - self.now + network_time) for timer in self.pending]
        self.now = network_time

    def advance_time(self, network_time: int) -> Iterator[Timer]:
        while self.pending and self.pending[0].due_time <= network_time:
            timer = heapq.heappop(self.pending)
            self.now = max(
                self.now, timer.due_time if network_time - timer.due_time < MAX_OVERDUE_TIME else network_time
            )
            if timer.interval:
                heapq.heappush(self.pending, timer._replace(due_time=self.now + timer.interval))
            else:
                self._timer_counts[timer.plugin] -= 1
            yield timer
        self.now = max(self.now, network_time)

    def list_one_shot_timers(self) -> list[Timer]:
        """Return the pending one-shot timers, which fire at the end of the input, as in Zeek."""
        return sorted(timer for timer in self.pending if not timer.interval)
