"""Message delivery in a background thread, so that no handler blocks on the network."""

import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import count

from sensord import log
from sensord.hooks.plugin import Plugin
from sensord.incidents.incident import Incident
from sensord.util.text import escape_unprintable

MAX_QUEUE_LENGTH = 10_000
MAX_BACKOFF, MAX_RETRY_AFTER = 30.0, 3600.0  # seconds
DAEMON_CLOSE_TIMEOUT = 1.0  # seconds, for all couriers together


class RefusedError(Exception):
    """Raised by `deliver` for a permanent error: the message is dropped without a retry."""


class RetryAfterError(OSError):
    """Raise this from a delivery to delay the next attempt by at least `seconds`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class ReceiverError(RetryAfterError):
    """The receiver's response may mean an outage, or that it can never accept this message."""


class Courier:
    """Delivers messages in order, in a thread, with exponential backoff. Each is counted as `sent` or `dropped`."""

    def __init__(self, plugin: Plugin, deliver: Callable[[bytes], None], retries: int = 5, pause: float = 1.0) -> None:
        self.plugin, self._deliver, self._retries, self._pause = plugin, deliver, retries, pause
        self.last_error = ""
        self.queue: deque[tuple[bytes, int]] = deque()  # a message, and its journal sequence number or 0
        self._condition, self._closed = threading.Condition(), threading.Event()
        plugin._hooks.couriers.append(self)
        threading.Thread(target=self._deliver_queue, name=plugin.name, daemon=True).start()

    @property
    def backlog(self) -> int:
        return len(self.queue)

    def send(self, message: bytes, sequence: int = 0) -> None:
        with self._condition:
            if len(self.queue) >= MAX_QUEUE_LENGTH:
                self.count_dropped(1, "the queue is full")
            else:
                self.queue.append((message, sequence))
                self._condition.notify_all()

    def close(self, seconds: float | None = None) -> None:
        """Wait for the queue to drain. `seconds` counts from the start of the shutdown, so timeouts do not add up."""
        hooks = self.plugin._hooks
        timeout = hooks.close_timeout if seconds is None else seconds
        deadline = (hooks.shutdown_time or time.monotonic()) + timeout
        with self._condition:
            self._condition.wait_for(lambda: not self.queue, deadline - time.monotonic())
            self._closed.set()
            self._condition.notify_all()
            if dropped_count := sum(not sequence for _, sequence in self.queue):
                self.count_dropped(dropped_count, self.last_error or "the shutdown timeout expired")
            self.queue = deque(entry for entry in self.queue if entry[1])

    def count_dropped(self, message_count: int, reason: str) -> None:
        with self._condition:
            self.plugin.counts["dropped"] = total = self.plugin.counts["dropped"] + message_count
        if total.bit_length() > (total - message_count).bit_length():
            log.warning("messages were dropped", plugin=self.plugin.name, reason=reason, dropped=total)

    def _deliver_queue(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self.queue or self._closed.is_set())
                if self._closed.is_set():
                    return
                entry = self.queue[0]
            is_sent = self._deliver_with_retries(*entry)
            with self._condition:
                if self._closed.is_set():
                    return
                if is_sent:
                    self.plugin.counts["sent"] += 1
                else:
                    self.count_dropped(1, self.last_error)
                self.queue.popleft()
                self._condition.notify_all()

    def _deliver_with_retries(self, message: bytes, sequence: int) -> bool:
        """A message from the journal has no retry limit, unless the receiver fails on it and accepts a later one."""
        probe_index = 0
        for attempt in count():
            if (error := self._try_delivery(message)) is None:
                return True
            retry_after = min(error.seconds, MAX_RETRY_AFTER) if isinstance(error, RetryAfterError) else 0
            is_last = not isinstance(error, OSError) or (attempt >= self._retries and not sequence)
            is_suspect = isinstance(error, ReceiverError) and attempt >= self._retries and not retry_after
            if is_suspect and not is_last and (later_count := len(self.queue) - 1) > 0:
                probe_index = probe_index % later_count + 1
                if self._deliver_out_of_order(probe_index):
                    return self._try_delivery(message) is None  # an outage may have just ended
            backoff = 0 if is_last else min(self._pause * 2 ** min(attempt, 30), MAX_BACKOFF)
            if self._closed.wait(max(backoff, retry_after)) or is_last:
                break
        return False

    def _deliver_out_of_order(self, index: int) -> bool:
        """Try the message at `index` of the queue once. If it is delivered, remove it and return True."""
        with self._condition:
            if self._closed.is_set():
                return False
            message = self.queue[index][0]
        if self._try_delivery(message) is not None:
            return False
        with self._condition:
            if not self._closed.is_set():
                del self.queue[index]
                self.plugin.counts["sent"] += 1
        return True

    def _try_delivery(self, message: bytes) -> Exception | None:
        """Return the error of one attempt, or None if `message` was delivered."""
        try:
            self._deliver(message)
        except Exception as error:
            if not self.last_error:
                log.warning("delivery failed", plugin=self.plugin.name, error=escape_unprintable(str(error)))
            self.last_error = escape_unprintable(str(error) or type(error).__name__)
            return error
        self.last_error = ""
        return None


class IncidentCourier(Courier):
    """`encode` returns an incident's message, or None. In the daemon, the alert journal is this courier's input."""

    def __init__(
        self,
        plugin: Plugin,
        encode: Callable[[Incident], bytes | None],
        deliver: Callable[[bytes], None],
        retries: int = 5,
        pause: float = 1.0,
    ) -> None:
        self._encode, self.uses_journal = encode, False
        self.read_sequence = self.journal_sequence = 0  # of the last alert enqueued, and of the last journaled
        super().__init__(plugin, deliver, retries, pause)

    @property
    def backlog(self) -> int:
        return len(self.queue) + self.journal_sequence - self.read_sequence

    @property
    def committed_sequence(self) -> int:
        """Every alert up to this sequence number is sent, filtered out or counted as dropped."""
        with self._condition:
            return next((sequence - 1 for _, sequence in self.queue if sequence), self.read_sequence)

    def send_incident(self, incident: Incident) -> None:
        if not self.uses_journal and (message := self._encode(incident)):
            self.send(message)

    def close(self, seconds: float | None = None) -> None:
        if not self.uses_journal:  # otherwise the daemon closes it, after its last alert
            super().close(seconds)

    def enqueue_alert(self, sequence: int, incident: Incident | None) -> None:
        """Alerts between `read_sequence` and `sequence` count as dropped, as does one whose `incident` is None."""
        if missing_count := sequence - self.read_sequence - (incident is not None):
            self.count_dropped(missing_count, "the alerts are no longer in the journal; raise `logs.alerts_mb`")
        try:
            if incident and (message := self._encode(incident)):
                self.send(message, sequence)
        except Exception as error:  # `encode` is a plugin's code
            self.count_dropped(1, escape_unprintable(f"`encode` raised {error!r}"))
        self.read_sequence = sequence
