"""Linux's TPACKET_V3 ring: the kernel fills blocks of shared memory, and a compiled loop copies their frames out."""

import mmap
import socket
import struct

import numpy as np

from sensord.capture.records import FRAME, SECOND
from sensord.jit import Array, jit_helper, kernel, load_acquire, store_release
from sensord.util.buffers import BufferPool

SOL_PACKET, _RX_RING, _VERSION, _V3 = 263, 5, 10, 2
BLOCK_BYTES = 256 << 10  # also the longest frame; offloading makes them up to 64 kB, or more with BIG TCP
RETIRE_MS = 10  # Linux retires a block after this time, even if it is not full

_WORDS_PER_BLOCK = BLOCK_BYTES // 4
_STATUS, _PACKETS, _FIRST, _LENGTH = 2, 3, 4, 5  # words of a block's header
_READY, _HAS_VLAN, _HAS_VLAN_TYPE = 0x01, 0x10, 0x40
_ARPHRD_ETHER, _ARPHRD_LOOPBACK, _ARPHRD_RADIOTAP = 1, 772, 803
_ETHERNET, _RAW_IP, _RADIOTAP = 1, 101, 127
_OUTGOING = 4

# struct tpacket3_hdr, and the struct sockaddr_ll that follows it
_HEADER = np.dtype(
    [(name, "u4") for name in ("next", "seconds", "nanoseconds", "captured", "length", "status")]
    + [("link", "u2"), ("network", "u2"), ("hash", "u4"), ("vlan", "u4"), ("vlan_type", "u2"), ("padding", "u1", 14)]
    + [("interface", "i4"), ("hardware", "u2"), ("kind", "u1")]
)


class Ring:
    def __init__(self, packet_socket: socket.socket, size: int) -> None:
        self.block_count = max(size // BLOCK_BYTES, 4)
        packet_socket.setsockopt(SOL_PACKET, _VERSION, _V3)
        self._data_pool = BufferPool()
        request = struct.pack("7I", BLOCK_BYTES, self.block_count, BLOCK_BYTES, self.block_count, RETIRE_MS, 0, 0)
        packet_socket.setsockopt(SOL_PACKET, _RX_RING, request)
        memory = mmap.mmap(packet_socket.fileno(), self.block_count * BLOCK_BYTES)
        self._bytes = np.frombuffer(memory, np.uint8)
        self._heads = self._bytes.view(np.uint32).reshape(self.block_count, _WORDS_PER_BLOCK)[:, : _LENGTH + 1]
        # A header may start at any multiple of 8 bytes.
        self._headers = np.ndarray((len(memory) - _HEADER.itemsize) // 8, _HEADER, memory, strides=8)
        self._words = self._bytes.view(np.uint32)
        self._next = 0

    @property
    def utilization(self) -> float:
        """The fraction of blocks that are ready to be read."""
        return int(np.count_nonzero(self._heads[:, _STATUS] & _READY)) / self.block_count

    def count_ready(self, byte_limit: int) -> tuple[int, int, int]:
        """Return the counts of readable blocks, frames and bytes, stopping at `byte_limit`."""
        return _count_ready_blocks(self._words, self._next, byte_limit)

    def read(self, blocks: int, count: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Copy and release the blocks that `count_ready` found. Return the bytes, the frames and their taps."""
        data = self._data_pool.allocate_array(size, np.uint8)
        frames, taps = np.empty(count, FRAME), np.empty(count, np.int32)
        used = _copy_frames(self._bytes, self._heads, self._headers, self._next, blocks, data, frames, taps)
        _release_blocks(self._words, self._next, blocks)
        self._next = (self._next + blocks) % self.block_count
        return data[:used], frames, taps


@kernel
def _count_ready_blocks(words: Array, first: int, byte_limit: int) -> tuple[int, int, int]:
    """Count the ready blocks, frames and bytes from block `first` of the ring `words` (uint32 [n]).

    The acquire load keeps a weakly ordered CPU, such as aarch64, from reading a block before its status.
    """
    capacity = len(words) // _WORDS_PER_BLOCK
    block_count = frame_count = byte_count = 0
    while block_count < capacity and byte_count < byte_limit:
        header = (first + block_count) % capacity * _WORDS_PER_BLOCK
        if not load_acquire(words, header + _STATUS) & _READY:
            break
        block_count += 1
        frame_count += words[header + _PACKETS]
        byte_count += words[header + _LENGTH]
    return block_count, frame_count, byte_count


@kernel
def _release_blocks(words: Array, first: int, block_count: int) -> None:
    """Return blocks of `words` (uint32 [n]) to Linux. The release store completes all earlier reads first."""
    for number in range(first, first + block_count):
        store_release(words, (number * _WORDS_PER_BLOCK) % len(words) + _STATUS, 0)


@kernel
def _copy_frames(
    ring: Array, heads: Array, headers: Array, first: int, blocks: int, data: Array, frames: Array, taps: Array
) -> int:
    """Copy `blocks` blocks of `ring` (uint8) into `data` (uint8), `frames` (FRAME) and `taps` (int32).

    `heads` (uint32 [blocks, 6]) and `headers` (_HEADER) are views of `ring`. A frame's ring header is larger than a
    VLAN tag, so `data` has capacity for the reinserted tags. Return the number of bytes written.
    """
    used = count = 0
    for number in range(first, first + blocks):
        block = number % len(heads)
        offset = block * BLOCK_BYTES + heads[block, _FIRST]
        for _ in range(heads[block, _PACKETS]):
            header, frame = headers[offset // 8], frames[count]
            start, end = offset + header.link, offset + header.link + header.captured
            frame.time, frame.offset = np.int64(header.seconds) * SECOND + header.nanoseconds // 1000, used
            if header.hardware in (_ARPHRD_ETHER, _ARPHRD_LOOPBACK):
                frame.link_type = _ETHERNET
                if header.status & _HAS_VLAN and end - start >= 12:
                    used = _copy_bytes(ring, start, start + 12, data, used)
                    tag = (header.vlan_type if header.status & _HAS_VLAN_TYPE else 0x8100) << 16 | header.vlan & 0xFFFF
                    for byte in range(4):
                        data[used + byte] = tag >> 24 - 8 * byte & 255
                    start, used = start + 12, used + 4
            elif header.hardware == _ARPHRD_RADIOTAP:
                frame.link_type = _RADIOTAP
            else:  # tun, PPP, WireGuard and the like: the kernel says where the IP header is
                frame.link_type, start = _RAW_IP, min(offset + header.network, end)
            used = _copy_bytes(ring, start, end, data, used)
            frame.captured = used - frame.offset
            frame.length = frame.captured + header.length - header.captured
            taps[count] = 2 * header.interface + (header.kind == _OUTGOING)
            offset, count = offset + header.next, count + 1
    return used


@jit_helper(forceinline=True)
def _copy_bytes(source: Array, start: int, end: int, target: Array, offset: int) -> int:
    for byte in range(end - start):
        target[np.uint64(offset + byte)] = source[np.uint64(start + byte)]
    return offset + end - start
