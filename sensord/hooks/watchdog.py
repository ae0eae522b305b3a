"""Run handlers in a worker thread, so that an exception or a timeout affects only the handler's plugin."""

import ctypes
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from sensord import log
from sensord.capture.records import SECOND
from sensord.errors import SensordError
from sensord.hooks.timers import Timers
from sensord.util.text import escape_unprintable

MAX_ERRORS, ERROR_WINDOW = 20, 60 * SECOND  # this error rate, in network time, disables a plugin
_POLL_INTERVAL = 0.1  # seconds; counting polls, not time, keeps a suspended process from looking like a hang


@dataclass(eq=False)
class PluginStatus:
    plugin: str
    error_count: int = 0
    disabled_reason: str = ""  # empty while the plugin is enabled
    error_times: deque[int] = field(default_factory=lambda: deque(maxlen=MAX_ERRORS))


class Handler(NamedTuple):
    status: PluginStatus
    event: str
    function: Callable[..., Any]


Call = tuple[Handler, tuple[Any, ...]]


class _HandlerTimeout(BaseException):
    """Raised asynchronously in a worker whose handler has timed out."""


class Watchdog:
    """`result` is the return value of the latest call, and `error` its exception."""

    def __init__(self, timers: Timers, live: bool, on_disable: Callable[[str], None]) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self._timers, self._live, self._on_disable = timers, live, on_disable
        self._running: dict[int, Handler] = {}  # the thread that pops a call id continues after that call
        self._call_count = 0
        self._finished: SimpleQueue[BaseException | None] = SimpleQueue()
        self._start_worker()

    def run_calls(self, calls: Iterator[Call], timeout: float) -> None:
        """Execute `calls`. `timeout` (seconds) applies to each call; in the daemon, to a plugin's calls in total."""
        self._jobs.put(calls)
        polls: Counter[object] = Counter()
        while True:
            with suppress(Empty):
                if internal_error := self._finished.get(timeout=_POLL_INTERVAL):
                    raise internal_error
                return
            for call_id, handler in self._running.copy().items():
                timeout_key = handler.status if self._live else call_id
                polls[timeout_key] += 1
                if polls[timeout_key] * _POLL_INTERVAL >= timeout and self._running.pop(call_id, None) is not None:
                    self._interrupt_handler(handler, timeout)
                    self._jobs.put(calls)

    def close(self) -> None:
        self._jobs.put(None)

    def _start_worker(self) -> None:
        self._jobs: SimpleQueue[Iterator[Call] | None] = SimpleQueue()
        self._worker = threading.Thread(target=self._run_worker, args=(self._jobs,), name="plugins", daemon=True)
        self._worker.start()

    def _run_worker(self, jobs: SimpleQueue[Iterator[Call] | None]) -> None:
        with suppress(_HandlerTimeout):
            while calls := jobs.get():
                try:
                    self._invoke_handlers(calls)
                except Exception as internal_error:  # raised by sensord, not by a plugin
                    self._finished.put(internal_error)
                else:
                    self._finished.put(None)

    def _invoke_handlers(self, calls: Iterator[Call]) -> None:
        running = self._running
        for handler, arguments in calls:
            result = error = None
            if not handler.status.disabled_reason:
                self._call_count = call_id = self._call_count + 1
                running[call_id] = handler
                try:
                    result = handler.function(*arguments)
                except BaseException as raised:  # even sys.exit() ends only the call
                    error = raised
                if not running.pop(call_id, None):
                    raise _HandlerTimeout
                if error is not None:
                    self._record_error(handler, error)
            self.result, self.error = result, error

    def _record_error(self, handler: Handler, error: BaseException) -> None:
        status = handler.status
        if handler.event == "sensord_init" and isinstance(error, SensordError):
            raise SensordError(f"plugin {status.plugin}: {error}")
        status.error_count += 1
        status.error_times.append(self._timers.now)
        if status.error_count.bit_count() == 1:
            trace = [escape_unprintable(line) for line in "".join(traceback.format_exception(error)[2:]).splitlines()]
            log.warning(
                "a plugin handler raised an exception",
                plugin=status.plugin,
                handler=handler.event,
                errors=status.error_count,
                trace=trace,
            )
        if handler.event == "sensord_init":
            self._disable_plugin(status, "sensord_init raised an exception")
        elif len(status.error_times) == MAX_ERRORS and status.error_times[-1] - status.error_times[0] <= ERROR_WINDOW:
            self._disable_plugin(status, f"its handlers raised {MAX_ERRORS} times in a minute")

    def _interrupt_handler(self, handler: Handler, timeout: float) -> None:
        thread = self._worker.ident or 0
        frame = sys._current_frames().get(thread)
        location = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_HandlerTimeout))
        handler.status.error_count += 1
        self._disable_plugin(handler.status, f"{handler.event} timed out after {timeout:g} s{location}")
        self.result = self.error = None
        self._start_worker()

    def _disable_plugin(self, status: PluginStatus, reason: str) -> None:
        status.disabled_reason = escape_unprintable(reason)
        log.warning("a plugin was disabled", plugin=status.plugin, reason=status.disabled_reason)
        self._on_disable(status.plugin)
