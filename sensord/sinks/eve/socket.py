"""Send EVE lines to a listening Unix stream socket, like Suricata's `unix_stream` output."""

import socket
import time

from sensord import log
from sensord.errors import SensordError

MAX_BACKLOG = 16 << 20  # bytes buffered while the listener is disconnected or slow
SEND_TIMEOUT_SECONDS = 5.0
_RETRY_INTERVAL_SECONDS = 1.0


class EveSocket:
    """With `live`, sends never block. Otherwise they block until the first SEND_TIMEOUT_SECONDS timeout."""

    def __init__(self, path: str, live: bool) -> None:
        self.dropped_line_count = 0
        self._path, self._timeout = path, 0.0 if live else SEND_TIMEOUT_SECONDS
        self._socket: socket.socket | None = None
        self._backlog = bytearray()
        self._sent_byte_count = 0  # of the first buffered line, which is resent in full after a reconnection
        self._next_retry_time = 0.0
        try:
            self._connect_socket()
        except OSError as error:
            message = f"cannot connect to {path}: {error.strerror or error}"
            if not live:
                raise SensordError(f"{message}; start the program that listens there") from None
            log.warning(f"{message}; retrying")

    def write(self, lines: bytes | memoryview) -> None:
        if len(self._backlog) + len(lines) > MAX_BACKLOG:
            self.dropped_line_count += bytes(lines).count(b"\n")
        else:
            self._backlog += lines
        self.flush()

    def flush(self) -> None:
        try:
            if self._backlog and not self._socket and time.monotonic() >= self._next_retry_time:
                self._connect_socket()
            while self._backlog and self._socket:
                self._sent_byte_count += self._socket.send(
                    self._backlog[self._sent_byte_count : self._sent_byte_count + (1 << 18)]
                )
                complete_byte_count = self._backlog.rfind(b"\n", 0, self._sent_byte_count) + 1
                del self._backlog[:complete_byte_count]
                self._sent_byte_count -= complete_byte_count
        except BlockingIOError, TimeoutError:
            self._set_timeout(0.0)
        except OSError:
            self._close_socket()

    def close(self) -> None:
        self._next_retry_time = 0.0
        self._set_timeout(1.0)
        self.flush()
        self._close_socket()
        self.dropped_line_count += self._backlog.count(b"\n")
        self._backlog.clear()
        if self.dropped_line_count:
            log.warning(
                "dropped EVE lines that could not be sent to the socket", path=self._path, lines=self.dropped_line_count
            )

    def _set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        if self._socket:
            self._socket.settimeout(seconds)

    def _connect_socket(self) -> None:
        self._next_retry_time = time.monotonic() + _RETRY_INTERVAL_SECONDS
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(self._timeout)
        try:
            self._socket.connect(self._path)
        except OSError:
            self._close_socket()
            raise

    def _close_socket(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._sent_byte_count = None, 0
