"""Atomic file replacement. By default only the user and the group of a file can read it."""

import io
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from sensord.errors import SensordError, attach_filename

FILE_MODE, SECRET_FILE_MODE, DIRECTORY_MODE = 0o640, 0o600, 0o750


class _NamedFile(io.FileIO):
    """Sets `filename` on the OSError of a failed write."""

    reported_path: Path

    def write(self, data: Any) -> int:
        with attach_filename(self.reported_path):
            return super().write(data)


def open_private(
    path: Path, mode: str = "wb", reported_path: Path | None = None, permissions: int = FILE_MODE
) -> BinaryIO:
    """Open `path` for writing. Write errors name `reported_path`, the destination of a temporary file."""
    file = _NamedFile(path, mode, opener=partial(os.open, mode=permissions))
    file.reported_path = reported_path or path
    return io.BufferedRandom(file) if "+" in mode else io.BufferedWriter(file)


@contextmanager
def write_atomically(
    path: Path,
    durably: bool = False,
    permissions: int = FILE_MODE,
    before_rename: Callable[[Path], None] | None = None,
) -> Iterator[BinaryIO]:
    """Yield a temporary file, `.NAME.RANDOM`, that replaces `path` if the block succeeds. Failures raise OSError.

    `durably` syncs the file and its directory. `before_rename` receives the complete temporary file's path.
    A FIFO or device is written to directly. For a path that the user names, call `ownership.write_output`.
    """
    if path.exists() and not path.is_file():
        with open_private(path) as stream:
            yield stream
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        file = open_private(temporary_path, "xb", path, permissions)
    except OSError as error:
        raise UnwritableDirectoryError(error, path.parent) from None
    try:
        with file:
            yield file
            if durably:
                file.flush()
                with attach_filename(path):
                    os.fsync(file.fileno())
        if before_rename:
            before_rename(temporary_path)
        temporary_path.replace(path)
        if durably:
            sync_directory(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


class UnwritableDirectoryError(SensordError, OSError):
    """An OSError with `errno` and `strerror` for callers that retry, and a complete message for the user."""

    def __init__(self, cause: OSError, directory: Path) -> None:
        self.errno, self.strerror, self._directory = cause.errno, cause.strerror, directory

    def __str__(self) -> str:
        return f"cannot write to {self._directory}: {self.strerror}; choose another directory"


def sync_directory(directory: Path) -> None:
    """Make the entries of `directory` durable."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
