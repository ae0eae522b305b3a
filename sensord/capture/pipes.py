"""Read a capture from a pipe, where Ctrl-C is the usual way to end the input and must not lose data."""

import fcntl
import io
import math
import select
import signal
import sys
import termios
import time
from typing import Any

_DRAIN_TIMEOUT = 1.0  # seconds after SIGINT for the writer to flush its buffer
_POLL_TIMEOUT = 0.05  # seconds


class Pipe(io.RawIOBase):
    """Wraps a file, and returns end-of-file shortly after SIGINT even if the writer continues."""

    in_use = False
    deadline = math.inf

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._poll = file, select.poll()
        self._poll.register(file, select.POLLIN)
        self.interrupted, self.received_bytes = False, 0
        self._remaining_bytes = 0  # bytes still to be read after the interrupt
        Pipe.in_use = True

    def readable(self) -> bool:
        return True

    def is_idle(self) -> bool:
        return not self._poll.poll(1000 * _POLL_TIMEOUT)

    def readinto(self, buffer: Any) -> int:
        while time.monotonic() < Pipe.deadline:
            if not self.is_idle() and (count := self._file.readinto(buffer)) is not None:
                self.received_bytes += count
                return count
        if not self.interrupted:  # drain the bytes that were written before the deadline
            self.interrupted = True
            self._remaining_bytes = int.from_bytes(fcntl.ioctl(self._file, termios.FIONREAD, bytes(4)), sys.byteorder)
        count = self._file.readinto(memoryview(buffer)[: self._remaining_bytes]) or 0
        self._remaining_bytes -= count
        return count


def end_pipes_on_interrupt() -> None:
    """Make the first SIGINT end the input if a pipe is being read. Any other raises KeyboardInterrupt."""

    def handle_interrupt(*_: object) -> None:
        if not Pipe.in_use or Pipe.deadline < math.inf:
            raise KeyboardInterrupt
        Pipe.deadline = time.monotonic() + _DRAIN_TIMEOUT

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, handle_interrupt)
