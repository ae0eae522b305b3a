"""Frames from network interfaces, with periodic empty batches that advance time on an idle link."""

import difflib
import fcntl
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from sensord import log
from sensord.capture.live.clock import SteadyClock
from sensord.capture.live.ring import RETIRE_MS
from sensord.capture.live.sockets import ANY, NoSockets, RingSocket, ScapySockets, Sockets
from sensord.capture.records import SECOND, Frames
from sensord.errors import SensordError

UP = "up"
DELIVERY_DELAY = (2 * RETIRE_MS + 5) * 1000  # microseconds after which a captured packet is readable
_IDLE_THRESHOLD = 5 * SECOND  # after this idle time, batches are yielded only once a second
_DRAIN_TIMEOUT = SECOND // 4  # after `stop`: on a busy host, Linux retires the last block late
_GET_FLAGS, _IS_UP, _IS_RUNNING = 0x8913, 0x01, 0x40


@dataclass(frozen=True, slots=True)
class LiveFrames(Frames):
    # Where each frame was seen: twice the interface's index, plus 1 if it was leaving
    taps: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))


class LiveInput:
    """A single-use iterable of frames, valid after `start`. After `stop`, it drains the buffer and ends."""

    def __init__(self, interfaces: Sequence[str], ring_bytes: int, promiscuous: bool, tick: int) -> None:
        """A batch is yielded promptly after each multiple of `tick` microseconds, when timers expire."""
        if interfaces:
            check_interfaces(interfaces)
        self.clock, self._tick = SteadyClock(), tick
        self.states = dict.fromkeys(interfaces, UP)
        self.captured = self.dropped = 0
        self._indices: dict[str, int] = {}
        self._stop_at: int | None = None
        with _explain_permission_error():
            self.sockets = _open_sockets(ring_bytes, promiscuous) if interfaces else NoSockets()

    def start(self) -> None:
        with _explain_permission_error():
            self._refresh_interfaces()

    def stop(self) -> None:
        self._stop_at = self._stop_at or self.clock.now() + _DRAIN_TIMEOUT

    def __iter__(self) -> Iterator[LiveFrames]:
        watermark = next_check = last_packet_time = 0
        while self._stop_at is None or watermark < self._stop_at:
            due = (watermark // self._tick + 1) * self._tick + DELIVERY_DELAY
            self.sockets.wait_for_batch(min(max(due - self.clock.now(), 0), self._tick) / SECOND)
            now = self.clock.now()
            (data, records, taps), drained = self.sockets.read()
            self.clock.adjust_timestamps(records["time"])
            watermark = max(watermark, now - DELIVERY_DELAY if drained else int(records["time"][-1]))
            self.captured += len(records)
            last_packet_time = now if len(records) else last_packet_time
            if now < next_check and now - last_packet_time > _IDLE_THRESHOLD:
                continue
            if now >= next_check:
                next_check = now + SECOND
                self.dropped += self.sockets.read_drop_count()
                self._refresh_interfaces()
            yield LiveFrames(data, records, watermark, taps)
        self.dropped += self.sockets.read_drop_count()

    def _refresh_interfaces(self) -> None:
        """Log state changes, and rebind if needed: a recreated interface has a new index."""
        indices = {}
        for name, previous_state in self.states.items():
            index, state = (0, UP) if name == ANY else _get_interface_state(name)
            if state != previous_state:
                self.states[name] = state
                if state == UP:
                    log.info("capturing again", interface=name)
                else:
                    log.warning(f"the interface is {state}; waiting for it", interface=name)
            if index is not None:
                indices[name] = index
        if indices != self._indices or isinstance(self.sockets, ScapySockets):
            try:
                self.sockets.listen_on(indices)
                self._indices = indices
            except PermissionError:
                raise
            except OSError as error:  # the interface was removed concurrently
                log.warning(f"cannot capture: {error.strerror}; trying again", interfaces=list(indices))


def check_interfaces(names: Sequence[str]) -> None:
    present = [*(name for _, name in socket.if_nameindex()), ANY]
    if not names:
        raise SensordError(f"no interface to capture on; give -i with one of: {', '.join(present)}")
    for name in names:
        if name not in present:
            close_matches = difflib.get_close_matches(name, present, 8, 0)
            raise SensordError(f"there is no interface {name}; choose one of: {', '.join(close_matches)}")


@contextmanager
def _explain_permission_error() -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise SensordError(
            "capturing needs the capability CAP_NET_RAW; run as root, or as the systemd service"
        ) from None


def _open_sockets(ring_bytes: int, promiscuous: bool) -> Sockets:
    if ring_bytes and sys.platform == "linux":
        try:
            return RingSocket(ring_bytes, promiscuous)
        except PermissionError:
            raise
        except OSError as error:
            log.warning(f"cannot make a capture ring ({error.strerror}); using Scapy's slower capture")
    return ScapySockets(promiscuous)


def _get_interface_state(name: str) -> tuple[int | None, str]:
    try:
        index = socket.if_nametoindex(name)
        if sys.platform != "linux":
            return index, UP
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as handle:
            flags = struct.unpack_from("16xH", fcntl.ioctl(handle, _GET_FLAGS, struct.pack("16s24x", name.encode())))[0]
    except OSError:
        return None, "gone"
    return index, "down" if not flags & _IS_UP else UP if flags & _IS_RUNNING else "without a carrier"
