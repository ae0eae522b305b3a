"""The location of the kernel cache, and the removal of its unused entries.

An entry is a directory of numba's files or an empty marker file, named `<module>-<cache key>`. Its modification time
is the time of its last use.
"""

import os
import re
import stat
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

MAX_UNUSED_SECONDS = 30 * 86_400
_ENTRY_NAME = re.compile(r"sensord[\w.]*-[0-9a-f]{16}(\.[\w.+-]+)?")
_NUMBA_FILE_NAME = re.compile(r".+\.nb[ic](\.tmp\.\w+)?")


@cache
def get_cache_root() -> Path:
    """Return a directory that only this user can write to, since files loaded from it are executed."""
    override, cache_home = os.environ.get("SENSORD_CACHE"), os.environ.get("XDG_CACHE_HOME")
    preferred = None
    with suppress(RuntimeError):  # a container's user may have no home directory
        preferred = Path(override or Path(cache_home or Path.home() / ".cache", "sensord"))
    for directory in filter(None, (preferred, Path(tempfile.gettempdir(), f"sensord-cache-{os.geteuid()}"))):
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            status = directory.stat(follow_symlinks=directory == preferred)
        except OSError:
            continue
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022 and os.access(directory, os.W_OK):
            return directory
    return Path(tempfile.mkdtemp(prefix="sensord-cache-"))


@cache
def acquire_entry(name: str) -> Path:
    """Return the path of the entry `name`, and record its use if it exists."""
    path = get_cache_root() / name
    with suppress(OSError):
        os.utime(path, follow_symlinks=False)
    return path


def prune_cache(root: Path) -> None:
    """Delete this user's entries in `root` that were unused for `MAX_UNUSED_SECONDS`. Links are never followed."""
    cutoff = time.time() - MAX_UNUSED_SECONDS
    for path in root.glob("sensord*"):
        with suppress(OSError):  # another process may prune concurrently
            status = path.lstat()
            if not _ENTRY_NAME.fullmatch(path.name) or status.st_uid != os.geteuid() or status.st_mtime > cutoff:
                continue
            if stat.S_ISDIR(status.st_mode):
                _delete_entry_directory(path)
            elif stat.S_ISREG(status.st_mode) and status.st_size == 0:
                path.unlink()


def _delete_entry_directory(directory: Path) -> None:
    """Delete numba's files in `directory`, then `directory` itself. Raise OSError if it holds anything else."""
    for path in directory.iterdir():
        if _NUMBA_FILE_NAME.fullmatch(path.name) and path.is_file(follow_symlinks=False):
            path.unlink()
    directory.rmdir()
