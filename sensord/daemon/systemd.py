"""Report the service's state to systemd (sd_notify). Without systemd, nothing is sent."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

_EXTEND_INTERVAL, _EXTENSION, _MAX_START_TIME = 5, 30, 1800  # seconds


def send_notification(*lines: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            target = "\0" + address[1:] if address.startswith("@") else address
            channel.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, target)


@contextmanager
def extend_start_timeout(status: str) -> Iterator[None]:
    """Extend the start timeout periodically until the block ends, and report `status`."""
    done = Event()

    def send_extensions() -> None:
        for _ in range(_MAX_START_TIME // _EXTEND_INTERVAL):
            send_notification(f"EXTEND_TIMEOUT_USEC={_EXTENSION * 1_000_000}", f"STATUS={status}")
            if done.wait(_EXTEND_INTERVAL):
                return

    thread = Thread(target=send_extensions, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()  # or its status could follow READY, and stay
