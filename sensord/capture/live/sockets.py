"""Packet sockets, opened by Scapy: one with a ring for all interfaces, or else Scapy's own capture on each."""

import ctypes
import errno
import os
import select
import socket
import struct
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import scapy.arch
import scapy.layers.l2  # noqa: F401 (names the link types)
from scapy.config import conf

from sensord.capture.bpf import INSTRUCTION
from sensord.capture.live.ring import BLOCK_BYTES, SOL_PACKET, Ring
from sensord.capture.records import FRAME, SECOND

ANY = "any"
BATCH_BYTES = 4 << 20  # of the ring. A batch costs milliseconds of CPU time, so it grows until a timer is due
_ALL_PROTOCOLS, _ATTACH_FILTER, _STATISTICS, _ADD_MEMBERSHIP, _PROMISCUOUS = 3, 26, 6, 1, 1
_RAW_IP = 101

# The bytes, the frames, and each frame's tap: twice its interface's index, plus 1 if it was leaving
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


class Sockets(Protocol):
    def listen_on(self, interfaces: Mapping[str, int]) -> None:
        """Capture on `interfaces`, a mapping from name to index."""

    def wait_for_batch(self, seconds: float) -> None:
        """Block until a batch is large enough to read, or for `seconds`."""

    def read(self) -> tuple[Batch, bool]:
        """Return a batch, and whether it drained the buffer."""

    def get_utilization(self) -> float:
        """Return the used fraction of the buffer before the last read."""

    def read_drop_count(self) -> int:
        """Return the number of packets that Linux dropped since the last call."""


class NoSockets:
    """Yields only empty batches, for a sensor that reads only logs."""

    def listen_on(self, interfaces: Mapping[str, int]) -> None:
        pass

    def wait_for_batch(self, seconds: float) -> None:
        time.sleep(seconds)

    def read(self) -> tuple[Batch, bool]:
        return (np.empty(0, np.uint8), np.empty(0, FRAME), np.empty(0, np.int32)), True

    def get_utilization(self) -> float:
        return 0.0

    def read_drop_count(self) -> int:
        return 0


class RingSocket:
    """One socket serves all interfaces, so their packets come in the order in which the kernel saw them."""

    def __init__(self, size: int, promiscuous: bool) -> None:
        # receives nothing until it is rebound
        self._scapy = conf.L2listen(iface=conf.loopback_name, type=0, promisc=False)
        self._socket, self._promiscuous = self._scapy.ins, promiscuous
        self._ring, self._utilization = Ring(self._socket, size), 0.0
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def listen_on(self, interfaces: Mapping[str, int]) -> None:
        _attach_interface_filter(self._socket, None if ANY in interfaces else list(interfaces.values()))
        _bind_socket(self._socket, next(iter(interfaces.values())) if len(interfaces) == 1 else 0)
        for name, index in interfaces.items():
            if self._promiscuous and name != ANY:
                self._socket.setsockopt(SOL_PACKET, _ADD_MEMBERSHIP, struct.pack("IHH8x", index, _PROMISCUOUS, 0))

    def wait_for_batch(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        if any(events & select.POLLERR for _, events in self._poll.poll(1000 * seconds)):
            self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)  # the interface went down; reading clears it
        while (remaining := deadline - time.monotonic()) > 0:
            blocks, _, size = self._ring.count_ready(BATCH_BYTES)
            if size >= BATCH_BYTES or 4 * blocks >= self._ring.block_count:
                break
            time.sleep(min(remaining, 0.01))

    def read(self) -> tuple[Batch, bool]:
        self._utilization = self._ring.utilization
        blocks, frames, size = self._ring.count_ready(BATCH_BYTES)
        return self._ring.read(blocks, frames, size), size < BATCH_BYTES

    def get_utilization(self) -> float:
        return self._utilization

    def read_drop_count(self) -> int:
        return _read_drop_count(self._socket)


class ScapySockets:
    """Some tens of thousands of packets a second, wherever Scapy can capture."""

    _BATCH_FRAMES = 1024

    def __init__(self, promiscuous: bool) -> None:
        self._promiscuous = promiscuous
        self._sockets: dict[Any, int] = {}

    def listen_on(self, interfaces: Mapping[str, int]) -> None:
        conf.ifaces.reload()
        requested = {name: index for index, name in socket.if_nameindex()} if ANY in interfaces else interfaces
        for stale in [known for known, index in self._sockets.items() if index not in requested.values()]:
            del self._sockets[stale]
        for name, index in requested.items():
            if index not in self._sockets.values():
                with _suppress_interface_down():
                    opened = conf.L2listen(iface=name, promisc=self._promiscuous and ANY not in interfaces)
                    if sys.platform == "linux":
                        _attach_interface_filter(opened.ins, None)
                    self._sockets[opened] = index

    def _select_ready(self, seconds: float) -> list[Any]:
        return conf.L2listen.select(list(self._sockets), seconds)

    def wait_for_batch(self, seconds: float) -> None:
        if self._select_ready(seconds):
            time.sleep(min(seconds, 0.005))

    def read(self) -> tuple[Batch, bool]:
        data, taps = bytearray(), []
        frames: list[tuple[int, ...]] = []
        while (ready := self._select_ready(0)) and len(frames) < self._BATCH_FRAMES:
            for source in ready:
                with _suppress_interface_down():
                    layer, frame, seconds = source.recv_raw()
                    if frame:
                        link_type = conf.l2types.layer2num.get(layer, _RAW_IP)
                        frames.append(
                            (round((seconds or time.time()) * SECOND), len(data), len(frame), len(frame), link_type)
                        )
                        taps.append(2 * self._sockets[source])
                        data += frame
        records = np.array(frames, FRAME)
        order = np.argsort(records["time"], kind="stable")
        return (np.frombuffer(data, np.uint8), records[order], np.array(taps, np.int32)[order]), not ready

    def get_utilization(self) -> float:
        return 0.0

    def read_drop_count(self) -> int:
        return sum(_read_drop_count(source.ins) for source in self._sockets) if sys.platform == "linux" else 0


@contextmanager
def _suppress_interface_down() -> Iterator[None]:
    """Ignore the one socket error of an interface that goes down; `LiveInput` logs it."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENETDOWN, errno.ENODEV, errno.ENXIO):
            raise


def _bind_socket(packet_socket: socket.socket, index: int) -> None:
    """Bind to the interface `index`. Index 0 is every interface, which `socket.bind` cannot express."""
    address = struct.pack("HHi12x", socket.AF_PACKET, socket.htons(_ALL_PROTOCOLS), index)
    if ctypes.CDLL(None, use_errno=True).bind(packet_socket.fileno(), address, len(address)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _read_drop_count(packet_socket: socket.socket) -> int:
    return struct.unpack_from("II", packet_socket.getsockopt(SOL_PACKET, _STATISTICS, 12))[1]


def _attach_interface_filter(packet_socket: socket.socket, indices: list[int] | None) -> None:
    """Accept only packets of `indices` (None: all), and one of the two copies on loopback."""
    load, if_equal, return_constant = 0x20, 0x15, 0x06
    packet_type, interface, hardware = (0xFFFFF000 + offset for offset in (4, 8, 28))  # linux/filter.h: SKF_AD_*
    accept, reject = (return_constant, 0, 0, BLOCK_BYTES), (return_constant, 0, 0, 0)
    program = [(load, 0, 0, hardware), (if_equal, 0, 3, 772), (load, 0, 0, packet_type), (if_equal, 0, 1, 4), reject]
    program.append((load, 0, 0, interface))
    for index in indices or ():
        program += [(if_equal, 0, 1, index), accept]
    code = np.array([*program, accept if indices is None else reject], INSTRUCTION)
    packet_socket.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, struct.pack("HP", len(code), code.ctypes.data))
