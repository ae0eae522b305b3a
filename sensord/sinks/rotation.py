"""Rotating logs that stay within a size budget, contain only complete lines, and tolerate a full disk."""

import errno
import mmap
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sensord import log
from sensord.formats.zeek import log as zeek
from sensord.sinks.owners import get_daemon_log_owner
from sensord.storage.atomic import FILE_MODE, sync_directory
from sensord.storage.ownership import Owner

FILE_COUNT = 8  # the size budget is divided among this many files
_READER_DRAIN_SECONDS = 3  # Zeek polls a followed file each second


class RotatingLog:
    """`NAME` is written; when it is full it becomes `NAME.1`, then `NAME.2` and so on, and the oldest is removed.

    Only files that belong to `owner`, by default the daemon, are appended to, renamed or removed.
    """

    def __init__(self, path: Path, budget: int, owner: Owner | None = None) -> None:
        self.path, self.budget, self.owner = path, budget, owner or get_daemon_log_owner(path.name)
        self.lost_line_count = 0  # lines that `write` failed to write
        self._descriptor, self._size, self._is_failing = -1, 0, False

    def list_files(self) -> list[Path]:
        return [*(path for path in list_log_files(self.path)[:-1] if not self.owner.find_conflict(path)), self.path]

    def check_ownership(self) -> None:
        """Raise OwnershipError if the log or one of its rotated files does not belong to `owner`."""
        for path in list_log_files(self.path):
            self.owner.check_file(path)

    def format_header(self) -> bytes:
        return b""

    def format_footer(self) -> bytes:
        return b""

    def create_file(self) -> None:
        """Create the log file if it is missing. Ignore errors."""
        with suppress(OSError):
            self.append(b"")

    def append(self, lines: bytes | memoryview, durably: bool = False) -> None:
        """Write all of `lines`, or write nothing and raise OSError. With `durably`, call fdatasync."""
        if self._descriptor < 0:
            self._open_file()
        if self._size and self._is_rotation_due(len(lines)):
            self.rotate_file()
            self._open_file()
        self._size = start = os.fstat(self._descriptor).st_size
        try:
            for part in (b"" if start else self.format_header(), lines):
                remaining = memoryview(part)
                while remaining:
                    remaining = remaining[os.write(self._descriptor, remaining) :]
                self._size += len(part)
            if durably:
                os.fdatasync(self._descriptor)
        except OSError:
            self._size = start
            os.ftruncate(self._descriptor, start)
            raise

    def write(self, lines: bytes | memoryview) -> None:
        """Append `lines`. On failure, add them to `lost_line_count` instead of raising."""
        try:
            if len(lines):
                self.append(lines)
                self._is_failing = False
        except OSError as error:
            self.lost_line_count += bytes(lines).count(b"\n")
            if not self._is_failing:
                log.warning(f"cannot write: {error.strerror}; lines are lost and counted", file=str(self.path))
            self._is_failing = True

    def rotate_file(self) -> None:
        if self._descriptor >= 0:
            with suppress(OSError):
                os.write(self._descriptor, self.format_footer())
        self.close()
        older, rotated_paths = self.list_files()[:-1], list_log_files(self.path)[:-1]
        number = int(rotated_paths[-1].suffix[1:]) + 1 if rotated_paths else 1
        with suppress(FileNotFoundError):  # another process moved the file
            if not self.owner.find_conflict(self.path):
                older.append(self.path.rename(f"{self.path}.{number}"))
        while older and sum(path.stat().st_size for path in older) > self.budget - self.budget // FILE_COUNT:
            older.pop(0).unlink()

    def remove_oldest_file(self) -> bool:
        """Remove the oldest file to free disk space for a higher-priority log. Return whether one was removed."""
        oldest = self.list_files()[0]
        if oldest == self.path:
            self.close()
        with suppress(OSError):
            if not self.owner.find_conflict(oldest):
                oldest.unlink()
                return True
        return False

    def close(self) -> None:
        """Close the descriptor without writing a footer. The next write reopens the file by its path."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _is_rotation_due(self, byte_count: int) -> bool:
        return self._size + byte_count > self.budget // FILE_COUNT

    def _open_file(self) -> None:
        """Truncate an incomplete last line. A file that ends in a footer is rotated: readers stop at the footer."""
        if conflict := self.owner.find_conflict(self.path):
            raise FileExistsError(errno.EEXIST, f"the file {conflict}", str(self.path))
        with map_file(self.path) as content:
            self._size = content.rfind(b"\n") + 1
            last_line_offset = content.rfind(b"\n", 0, max(self._size - 1, 0)) + 1
            has_footer = content[last_line_offset : last_line_offset + 7] == b"#close\t"
        if has_footer:
            self.rotate_file()
            self._size = 0
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, FILE_MODE)
        os.ftruncate(self._descriptor, self._size)
        self.owner.write_tag(self.path)
        sync_directory(self.path.parent)


class RotatingZeekLog(RotatingLog):
    """The output file of a `ZeekLog`. Each file starts with the header and gets the footer on rotation."""

    _header = b""

    def write(self, lines: bytes | memoryview) -> None:
        if lines[:10] == b"#separator":
            self._header = bytes(lines)
            self.create_file()
        elif lines[:7] != b"#close\t":
            super().write(lines)

    def format_header(self) -> bytes:
        return re.sub(rb"#open\t.*\n", self.format_footer().replace(b"#close", b"#open"), self._header)

    def format_footer(self) -> bytes:
        return zeek.format_footer() if self._header else b""

    def _is_rotation_due(self, byte_count: int) -> bool:
        """Rotate early during a pause: Zeek switches to a new file without reading the rest of the old one."""
        if 4 * self._size > 3 * (self.budget // FILE_COUNT):
            idle_seconds = time.time() - os.fstat(self._descriptor).st_mtime
            if idle_seconds > _READER_DRAIN_SECONDS:
                return True
        return super()._is_rotation_due(byte_count)


def list_log_files(log_path: Path) -> list[Path]:
    """Return the rotated files of `log_path`, oldest first, followed by `log_path`."""
    candidates = log_path.parent.glob(f"{log_path.name}.*")
    older = [path for path in candidates if path.stem == log_path.name and path.suffix[1:].isdecimal()]
    return [*sorted(older, key=lambda path: int(path.suffix[1:])), log_path]


@contextmanager
def map_file(path: Path) -> Iterator[bytes | mmap.mmap]:
    """Memory-map `path` read-only. Yield empty bytes if the file is missing or empty."""
    if not path.exists() or not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        yield content
