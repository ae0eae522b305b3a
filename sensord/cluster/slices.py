"""Read a range of bytes of an uncompressed capture, which has no index of its records."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sensord.capture.containers import ContainerParser
from sensord.capture.files import describe_damage
from sensord.capture.points import CaptureFile
from sensord.capture.records import SECOND, Frames
from sensord.capture.stats import CaptureStats
from sensord.util.buffers import BufferPool

SEARCH_BYTES = 1 << 17  # all records in this many bytes must be valid, for an offset to be taken as a record's start
_MIN_SEARCH_FRAMES = 2
_PCAP_HEADER_BYTES = 24
_PCAPNG_PACKET_BLOCK, _PCAPNG_PACKET_PREFIX_BYTES = 6, 28
_MAX_EARLY_SECONDS, _MAX_LATE_SECONDS = 86_400, 366 * 86_400  # of a record, relative to the start of its file


class InvalidSliceError(Exception):
    """The file `args[0]` must be read whole: it is damaged, its format changes, or its time steps back."""


@dataclass
class CaptureSlice(CaptureFile):
    """`size` bytes from `offset`, which are parsed as if they followed `header`."""

    offset: int = 0
    header: bytes = b""
    is_last: bool = False

    def read_frames(self, stats: CaptureStats, block_bytes: int) -> Iterator[Frames]:
        container, pool, remainder = _parse_header(self.header), BufferPool(), np.empty(0, np.uint8)
        initial_format, position, stop = container.get_format(), self.offset, self.offset + self.size
        packet_count = 0
        with self.path.open("rb", buffering=0) as file:
            while position < stop and not container.is_corrupt:
                block = pool.allocate_array(len(remainder) + min(block_bytes, stop - position), np.uint8)
                block[: len(remainder)] = remainder
                if not (count := os.preadv(file.fileno(), [block[len(remainder) :]], position)):
                    break
                position, size = position + count, len(remainder) + count
                stats.bytes_read += count
                frames, consumed_bytes = container.split_frames(block[:size])
                remainder = block[consumed_bytes:size]
                packet_count += len(frames)
                if len(frames):
                    yield frames
        is_complete = position == stop and not len(remainder)
        if not self.is_last and not (is_complete and container.get_format() == initial_format):
            raise InvalidSliceError(str(self.path))
        if not is_complete:
            stats.add_warning(describe_damage(str(self.path), container, packet_count))


def _parse_header(header: bytes) -> ContainerParser:
    container = ContainerParser()
    container.split_frames(np.frombuffer(bytearray(header), np.uint8))
    return container


def _read_bytes(path: Path, offset: int) -> np.ndarray:
    return np.fromfile(path, np.uint8, SEARCH_BYTES, offset=offset)


def read_header(path: Path) -> bytes | None:
    """Return the bytes before the first packet, or None if `path` is compressed or has no packet near its start."""
    data, container = _read_bytes(path, 0), ContainerParser()
    frames, _ = container.split_frames(data)
    if not len(frames):
        return None
    is_pcap = container.get_format()[0] > 0
    return data[
        : _PCAP_HEADER_BYTES if is_pcap else frames.records["offset"][0] - _PCAPNG_PACKET_PREFIX_BYTES
    ].tobytes()


def find_records(capture: CaptureFile, header: bytes, offset: int) -> tuple[int, np.ndarray] | None:
    """Return the offset of the first record from `offset` on, and the times of the packets in SEARCH_BYTES.

    This is a heuristic. `CaptureSlice.read_frames` verifies it, by ending exactly at that offset.
    """
    data, (record_header_bytes, is_big_endian, _) = (
        _read_bytes(capture.path, offset),
        _parse_header(header).get_format(),
    )
    words = np.ndarray(max(len(data) - 3, 0), ">u4" if is_big_endian else "<u4", data, strides=(1,)).astype(np.int64)
    first_second, last_second = (
        capture.start // SECOND - _MAX_EARLY_SECONDS,
        capture.start // SECOND + _MAX_LATE_SECONDS,
    )
    is_candidate = (
        (words >= first_second) & (words <= last_second) if record_header_bytes else words == _PCAPNG_PACKET_BLOCK
    )
    for start in np.flatnonzero(is_candidate).tolist():
        container = _parse_header(header)
        records = container.split_frames(data[start:])[0].records
        seconds = records["time"] // SECOND
        is_valid = (seconds >= first_second) & (seconds <= last_second) & (records["captured"] > 0)
        if not container.is_corrupt and len(records) >= _MIN_SEARCH_FRAMES and is_valid.all():
            return offset + start, records["time"].copy()
    return None
