"""Read files whose compression is detected from their content, with a limit on the compression ratio."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen

from sensord.errors import SensordError

MAX_CAPTURE_RATIO, MAX_TEXT_RATIO = 5000, 500  # compression ratios of captures, and of logs or tables
MAX_PACKETS_PER_BYTE = 20  # real packets differ at least in their timestamps
MAX_LINE_BYTES = 16 << 20
_UNCHECKED_BYTES = 8 << 20
_CHUNK_BYTES, _MAX_READ_BYTES = 1 << 20, 16 << 10


def check_compression_ratio(
    decompressed_bytes: int, compressed_bytes: int, max_ratio: int, packet_count: int = 0
) -> str:
    """Return an error message if the sizes indicate a decompression bomb, else an empty string."""
    if decompressed_bytes <= _UNCHECKED_BYTES:
        return ""
    if packet_count > MAX_PACKETS_PER_BYTE * compressed_bytes:
        return f"unpacks to over {MAX_PACKETS_PER_BYTE} packets a byte (if it is genuine, unpack it first)"
    if decompressed_bytes > max_ratio * compressed_bytes:
        return f"unpacks to over {max_ratio:,} times its size (if it is genuine, unpack it first)"
    return ""


class _ChunkedReader(io.BufferedReader):
    """Limits the size of reads, so that the file position tracks what the decompressor has consumed."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, _MAX_READ_BYTES))

    def readinto(self, buffer: Any, /) -> int:
        return super().readinto(memoryview(buffer)[:_MAX_READ_BYTES])


class DecompressedFile(io.RawIOBase):
    """The decompressed bytes of a text file. On failure, the stream ends and `error` holds the cause."""

    def __init__(self, path: Path) -> None:
        self.error, self._decompressed_bytes = "", 0
        file = io.FileIO(path)
        file.name = file.fileno()  # otherwise xopen detects the format from the file name
        self.compressed_file = _ChunkedReader(file)
        self._stream: Any = xopen(self.compressed_file, "rb", threads=0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = 0 if self.error else self._stream.readinto1(buffer)
        except Exception as error:  # each decompressor has its own exception type
            self.error = f"unreadable ({error})"
            return 0
        self._decompressed_bytes += count
        if not self.error and self.compressed_file.seekable():
            self.error = check_compression_ratio(self._decompressed_bytes, self.compressed_file.tell(), MAX_TEXT_RATIO)
        return count

    def close(self) -> None:
        if hasattr(self, "_stream"):
            self._stream.close()
            self.compressed_file.close()
        super().close()


class _StrictDecompressedFile(DecompressedFile):
    """Raises on any error and on an overlong line, for readers that need the complete file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path, self._line_bytes = path, 0

    def readinto(self, buffer: Any) -> int:
        data = bytes(buffer[: super().readinto(buffer)])
        self._line_bytes = 0 if b"\n" in data or b"\r" in data else self._line_bytes + len(data)
        if self.error or self._line_bytes > MAX_LINE_BYTES:
            raise SensordError(f"{self._path}: {self.error or f'a line is over {MAX_LINE_BYTES >> 20} MB long'}")
        return len(data)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open `path` as UTF-8 with universal newlines. Reading raises SensordError on corruption or at a limit."""
    with io.TextIOWrapper(
        io.BufferedReader(_StrictDecompressedFile(path), _CHUNK_BYTES), "utf-8-sig", "replace"
    ) as text:
        yield text
