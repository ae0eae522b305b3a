"""Decide whether a command may replace, append to or delete an existing file.

Each output carries an ownership tag, an extended attribute that names the command that wrote it and, unless it is a
log, its size and modification time. A file without a tag (written by 0.1.0, copied, or on a file system without
extended attributes) is identified by its content. Any command may use an empty file without a tag.
"""

import filecmp
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sensord.errors import SensordError
from sensord.storage.atomic import FILE_MODE, write_atomically

TAG_ATTRIBUTE = "user.sensord.owner"
_PREFIX_BYTES = 64 << 10

type ContentCheck = Callable[[Path], bool]


class OwnershipError(SensordError):
    """An output path holds an input, or a file that the command did not write."""


def match_prefix(pattern: bytes) -> ContentCheck:
    """Return a check that searches the first 64 KiB of a file for the regular expression `pattern`."""

    def is_match(path: Path) -> bool:
        with path.open("rb") as file:
            return re.search(pattern, file.read(_PREFIX_BYTES)) is not None

    return is_match


def read_tag(path: Path) -> str:
    """Return the ownership tag of `path`, or "" if it has none."""
    try:
        return os.getxattr(path, TAG_ATTRIBUTE).decode(errors="replace")
    except OSError:
        return ""


@dataclass(frozen=True)
class Owner:
    """A command as the writer of one type of file. `is_own_content` identifies its files that have no tag."""

    command: str
    is_own_content: ContentCheck = lambda path: False
    appends: bool = False  # the file is a log, so its tag omits the size and the modification time

    def write_tag(self, path: Path) -> None:
        with suppress(OSError):  # unsupported by the file system, or no space: `is_own_content` applies instead
            os.setxattr(path, TAG_ATTRIBUTE, self._compute_tag(path).encode())

    def find_conflict(self, path: Path) -> str:
        """Return the reason why the command must not modify `path`, or "" if it may."""
        if not path.is_file():
            return ""
        tag = read_tag(path)
        tagged_command = tag.partition(":")[0]
        if not path.stat().st_size and tagged_command in ("", self.command):
            return ""
        if tag == self._compute_tag(path) or (not tag and self.is_own_content(path)):
            return ""
        if tagged_command == self.command:
            return f"was modified after `sensord {self.command}` wrote it"
        return f"is not an output of `sensord {self.command}`"

    def check_file(self, path: Path) -> None:
        """Raise OwnershipError unless the command may modify `path`."""
        if conflict := self.find_conflict(path):
            raise OwnershipError(f"{path} {conflict}; move or delete it, or choose another output path")

    def _compute_tag(self, path: Path) -> str:
        status = path.stat()
        return self.command if self.appends else f"{self.command}:{status.st_size}:{status.st_mtime_ns}"


def check_not_input(output_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    """Raise OwnershipError if an output is the same file as an input, under any name or link."""
    existing_outputs = {_get_file_id(path): path for path in output_paths if path.is_file()}
    for input_path in input_paths if existing_outputs else ():
        with suppress(OSError, ValueError):  # the reader reports an input that is missing
            if output_path := existing_outputs.get(_get_file_id(input_path)):
                raise OwnershipError(f"{output_path} is an input of this command; choose another output path")


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def write_output(
    path: Path,
    owner: Owner,
    input_paths: Iterable[Path] = (),
    permissions: int = FILE_MODE,
    accept_identical: bool = False,
) -> Iterator[BinaryIO]:
    """Like `write_atomically`, but raise OwnershipError if `path` is in `input_paths` or does not belong to `owner`.

    `accept_identical` is for a format whose content does not identify its writer: the check is deferred until the
    new file is complete, and an existing file with the same bytes passes it.
    """
    check_not_input([path], input_paths)
    if not accept_identical:
        owner.check_file(path)

    def check_and_tag(temporary_path: Path) -> None:
        if not (accept_identical and path.is_file() and filecmp.cmp(path, temporary_path, shallow=False)):
            owner.check_file(path)  # it may have been created or modified during the write
        owner.write_tag(temporary_path)

    with write_atomically(path, permissions=permissions, before_rename=check_and_tag) as file:
        yield file
