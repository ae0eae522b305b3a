"""Stream the frames of one capture file, compressed or not, or of standard input."""

import gzip
import io
import os
import stat
import sys
import zlib
from collections.abc import Generator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from xopen import xopen

from sensord.capture.containers import ContainerParser
from sensord.capture.pipes import Pipe
from sensord.capture.records import Frames
from sensord.capture.stats import CaptureStats
from sensord.errors import SensordError
from sensord.util.buffers import BufferPool
from sensord.util.compression import MAX_CAPTURE_RATIO, check_compression_ratio

BLOCK_BYTES = 8 << 20  # amortises the Python code that runs once per batch
STANDARD_INPUT = Path("-")


class NotACaptureError(SensordError):
    pass


def read_file(path: Path, stats: CaptureStats, block_bytes: int = BLOCK_BYTES) -> Generator[Frames]:
    """Yield all readable frames of `path`. A corrupt or truncated file ends with a warning."""
    name = "standard input" if path == STANDARD_INPUT else str(path)
    with _open_capture(path) as file, ExitStack() as stack:
        pipe = None if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else Pipe(file)
        compressed_file = io.BufferedReader(pipe or file)
        stream = stack.enter_context(xopen(compressed_file, "rb", threads=0))
        container, block_pool, remainder = ContainerParser(), BufferPool(), np.empty(0, np.uint8)
        position = consumed_total = packet_count = 0
        ended, error_message = False, ""
        while not ended and not container.is_corrupt:
            block = block_pool.allocate_array(len(remainder) + max(block_bytes, len(remainder)), np.uint8)
            block[: len(remainder)] = remainder
            size, ended, error_message = _fill_block(block, len(remainder), stream, pipe)
            if error_message and not pipe:
                size = _recover_gzip_tail(block, size, compressed_file, consumed_total)
            frames, consumed_bytes = container.split_frames(block[:size])
            remainder, consumed_total = block[consumed_bytes:size], consumed_total + consumed_bytes
            if not pipe:
                stats.bytes_read += compressed_file.tell() - position
            position = pipe.received_bytes if pipe else compressed_file.tell()
            if not ended and (
                error_message := check_compression_ratio(consumed_total, position, MAX_CAPTURE_RATIO, packet_count)
            ):
                ended = True
            packet_count += len(frames)
            if len(frames):
                yield frames
    if pipe and pipe.interrupted:
        error_message = "interrupted"
    if not container.is_recognised:
        cause = error_message or ("not a pcap or pcapng capture" if len(remainder) else "empty")
        raise NotACaptureError(f"{name}: {cause}; give a capture written by tcpdump, dumpcap or Wireshark")
    if container.is_corrupt or error_message or len(remainder):
        stats.add_warning(describe_damage(name, container, packet_count, error_message))


def describe_damage(name: str, container: ContainerParser, packet_count: int, error_message: str = "") -> str:
    cause = "damaged" if container.is_corrupt else error_message or "cut off in the middle of a packet"
    return f"{name}: {cause}; the {packet_count} packets before that were read"


def _open_capture(path: Path) -> io.FileIO:
    """Open `path` without a file name, so that compression is detected from the content alone."""
    if path == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise SensordError("nothing is piped to standard input; pipe a capture in, or name a file")
        return io.FileIO(sys.stdin.fileno(), closefd=False)
    try:
        file = io.FileIO(path)
    except FileNotFoundError:
        raise SensordError(f"{path}: no such file; check the path") from None
    except PermissionError:
        raise SensordError(f"{path}: permission denied; make it readable, or run as its owner") from None
    file.name = file.fileno()
    return file


def _fill_block(block: np.ndarray, size: int, stream: Any, pipe: Pipe | None) -> tuple[int, bool, str]:
    """Read until `block` is full or `pipe` is idle. Return the size, whether the input ended, and any error."""
    while size < len(block):
        try:
            count = stream.readinto1(block[size:].data)
        except Exception as error:  # each decompressor has its own exception type
            return size, True, f"unreadable ({error})"
        if not count:
            return size, True, ""
        size += count
        if pipe and pipe.is_idle():
            break
    return size, False, ""


def _recover_gzip_tail(block: np.ndarray, size: int, compressed_file: Any, start: int) -> int:
    """Reread with the standard library's gzip: on an error, the fast reader discards its last output."""
    compressed_file.seek(0)
    with suppress(OSError, EOFError, zlib.error), gzip.open(compressed_file) as stream:
        stream.seek(start + size)
        while chunk := stream.read1(8192):
            block[size : size + len(chunk)] = np.frombuffer(chunk, np.uint8)[: len(block) - size]
            size = min(size + len(chunk), len(block))
    return size
