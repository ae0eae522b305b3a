"""Create and lock output directories. All commands use one lock, `flock` on the directory itself."""

import fcntl
import grp
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from sensord.errors import SensordError
from sensord.storage.atomic import DIRECTORY_MODE, UnwritableDirectoryError

SERVICE_GROUP = "sensord"  # of systemd/sensord.sysusers


class DirectoryLockedError(SensordError):
    """Another process holds the lock."""


def acquire_lock(directory: Path, permissions: int = DIRECTORY_MODE, blocking: bool = False) -> int:
    """Create `directory` and lock it exclusively. The lock lasts until the returned descriptor is closed."""
    try:
        directory.mkdir(permissions, parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise UnwritableDirectoryError(error, directory) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        raise DirectoryLockedError(
            f"another sensord writes to {directory}; wait for it, stop it, or choose another directory"
        ) from None
    return descriptor


@contextmanager
def lock_directory(directory: Path, permissions: int = DIRECTORY_MODE, blocking: bool = False) -> Iterator[None]:
    """Hold the lock of `acquire_lock` for the duration of the block."""
    descriptor = acquire_lock(directory, permissions, blocking)
    try:
        yield
    finally:
        os.close(descriptor)


def create_shared_directory(directory: Path) -> None:
    """Create `directory` and its missing parents, and apply `inherit_user_and_group` to each."""
    for path in reversed((directory, *directory.parents)):
        if not path.is_dir():
            path.mkdir(DIRECTORY_MODE, exist_ok=True)
            inherit_user_and_group(path)


def inherit_user_and_group(path: Path) -> None:
    """Change the user and group of `path`, as far as permitted, so that the service can read it.

    Root uses those of the nearest ancestor that belongs to another user. Otherwise the group is that of the parent
    directory or, if that is the process's own, SERVICE_GROUP. Nothing is inherited through a world-writable directory.
    """
    ancestors = list(takewhile(lambda status: not status.st_mode & stat.S_IWOTH, map(os.stat, path.resolve().parents)))
    user_id, group_id = -1, ancestors[0].st_gid if ancestors else os.getegid()
    if os.geteuid() == 0 and (ancestor := next((status for status in ancestors if status.st_uid), None)):
        user_id, group_id = ancestor.st_uid, group_id or ancestor.st_gid
    if group_id == os.getegid():
        with suppress(KeyError):
            group_id = grp.getgrnam(SERVICE_GROUP).gr_gid
    with suppress(OSError):  # the process is not a member of the group
        os.chown(path, user_id, group_id, follow_symlinks=False)
