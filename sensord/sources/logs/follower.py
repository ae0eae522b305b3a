"""Follow a log as it grows, across rotation by renaming or by truncation."""

import glob
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

from msgspec import Meta

from sensord import log
from sensord.errors import SensordError
from sensord.sources.logs.files import BLOCK_BYTES, LineBuffer, detect_kind_from_text, extract_header

_MARK_BYTES = 512  # at least one line, since all lines may have the same suffix
_HEADER_BYTES = 1 << 16


def check_followable(path: Path) -> None:
    """Raise SensordError unless `path` is a supported log or absent: Zeek creates notice.log on first use."""
    if not path.exists():
        return
    if not path.is_file():
        raise SensordError(f"cannot follow {path}: it is not a regular file; give the path of the log")
    with path.open("rb") as file:
        head = file.read(_HEADER_BYTES)
    if head.strip() and not detect_kind_from_text(head, path.name):
        raise SensordError(f"cannot follow {path}: it is not an uncompressed eve.json or a supported Zeek log")


class Checkpoint(NamedTuple):
    """A file offset, and the preceding bytes in hexadecimal, which identify the file after a rename."""

    position: Annotated[int, Meta(ge=0, le=1 << 62)] = 0
    mark: Annotated[str, Meta(pattern=r"\A([0-9a-f]{2})*\Z")] = ""

    def matches_file(self, file: BinaryIO) -> bool:
        mark = bytes.fromhex(self.mark)
        return os.pread(file.fileno(), len(mark), max(self.position - len(mark), 0)) == mark


class _Tail:
    """An open log. Each read verifies the preceding bytes, to detect a file that was truncated and has regrown."""

    def __init__(self, file: BinaryIO, position: int) -> None:
        """Reading returns the file's header, then continues at the start of the line that contains `position`."""
        self.file, self._lines = file, LineBuffer()
        start = max(position - _HEADER_BYTES, 0)
        recent = os.pread(file.fileno(), position - start, start)
        recent = recent[: recent.rfind(b"\n") + 1]
        self._position, self._mark = start + len(recent), recent[-_MARK_BYTES:]
        self._lines.remainder = extract_header(os.pread(file.fileno(), min(_HEADER_BYTES, self._position), 0))

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._position, self._mark.hex())

    def read(self) -> bytes | None:
        """Return the new complete lines, or None if the file has not grown."""
        data = os.pread(self.file.fileno(), len(self._mark) + BLOCK_BYTES, self._position - len(self._mark))
        if not data.startswith(self._mark):
            self._position, self._mark = 0, b""
            return self._lines.flush() + (self.read() or b"")
        new = data[len(self._mark) :]
        self._position, self._mark = self._position + len(new), data[-_MARK_BYTES:]
        return self._lines.split_complete_lines(new) if new else None

    def close(self) -> bytes:
        self.file.close()
        return self._lines.flush()


class LogFollower:
    """Starts at `checkpoint`, or at the end of an existing file. A rotated-in file is read from its start."""

    def __init__(self, path: Path, checkpoint: Checkpoint | None = None) -> None:
        self.path = path
        self._last_error = ""
        self._tail = (
            self._open_file(from_end=True)
            if checkpoint is None
            else self._find_checkpoint_file(checkpoint) or self._open_file(from_end=False)
        )

    @property
    def checkpoint(self) -> Checkpoint:
        return self._tail.checkpoint if self._tail else Checkpoint()

    def read_new_lines(self) -> bytes:
        """Return up to one block of new complete lines, without blocking."""
        if self._tail and (lines := self._tail.read()) is not None:
            return lines
        if self._tail and not self._is_replaced(self._tail):
            return b""
        next_tail = self._open_file(from_end=False)
        if not next_tail:
            return b""
        rest = (self._tail.read() or b"") + self._tail.close() if self._tail else b""
        self._tail = next_tail
        return rest + (next_tail.read() or b"")

    def close(self) -> None:
        if self._tail:
            self._tail.close()

    def _find_checkpoint_file(self, checkpoint: Checkpoint) -> _Tail | None:
        """Open the file that matches `checkpoint`, among those whose names start with the log's stem."""
        if not checkpoint.position:
            return None
        for path in self.path, *sorted(self.path.parent.glob(f"{glob.escape(self.path.stem)}*")):
            with suppress(OSError), ExitStack() as stack:
                if path.is_file() and checkpoint.matches_file(file := stack.enter_context(path.open("rb"))):
                    stack.pop_all()
                    return _Tail(file, checkpoint.position)
        log.warning(
            "a followed log was rotated away while the sensor was down; its end is not read", path=str(self.path)
        )
        return None

    def _is_replaced(self, tail: _Tail) -> bool:
        """Return whether `path` is a new, non-empty file. Until then, the writer may still use the renamed one."""
        try:
            status = self.path.stat()
        except OSError:
            return False
        return status.st_size > 0 and not os.path.samestat(status, os.fstat(tail.file.fileno()))

    def _open_file(self, from_end: bool) -> _Tail | None:
        try:
            file = self.path.open("rb")
            tail = _Tail(file, os.fstat(file.fileno()).st_size * from_end)
        except OSError as error:
            if self._last_error != error.strerror:
                log.warning("cannot read a followed log; waiting for it", path=str(self.path), reason=error.strerror)
            self._last_error = error.strerror or ""
            return None
        self._last_error = ""
        return tail
