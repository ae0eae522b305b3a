"""Run under an address space limit (`ulimit -v`), which native libraries do not all report as a MemoryError."""

import os
import resource
import sys
from pathlib import Path
lazy import ctypes

from sensord.util.memory import MB

# By package: the address space that it maps for a small input. With less, it aborts or crashes the process.
_REQUIRED_BYTES = {"numpy": 110 * MB, "pyarrow": 200 * MB, "polars": 400 * MB}
_M_ARENA_MAX = -8  # a parameter of mallopt(3)
_LIMIT_BYTES_PER_ARENA = 2000 * MB  # glibc reserves 64 MB for each, and by default makes one for each thread


def get_address_space_limit() -> int:
    """Return RLIMIT_AS in bytes, or 0 if it is unlimited."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return 0 if limit == resource.RLIM_INFINITY else limit


def adapt_to_address_space_limit() -> None:
    """Under a limit on Linux, reserve less address space, and refuse to import a package that would not fit."""
    if (limit := get_address_space_limit()) and sys.platform == "linux":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # it raises SIGINT if it cannot start a thread
        if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
            set_option(_M_ARENA_MAX, 1 + limit // _LIMIT_BYTES_PER_ARENA)
        sys.meta_path.insert(0, _ImportCheck())


class _ImportCheck:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Raise MemoryError if too little address space is left for the package `name`. Other finders then find it."""
        if name in _REQUIRED_BYTES:
            mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            if mapped_bytes + _REQUIRED_BYTES[name] > get_address_space_limit():
                raise MemoryError(f"{name} needs {_REQUIRED_BYTES[name] // MB} MB of address space")
