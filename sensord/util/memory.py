"""The memory that this process may use, and that it uses."""

import os
from contextlib import suppress
from pathlib import Path

MB = 1 << 20


def get_available_memory() -> int:
    """Return the physical memory in bytes, or the lowest control group limit if that is less."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        for directory in group, *group.parents:
            with suppress(OSError, ValueError):
                sizes.append(int(Path("/sys/fs/cgroup", directory, "memory.max").read_text()))
    return min(sizes)


def get_resident_memory(include_files: bool = True) -> int:
    """Return the resident memory in bytes, or 0 without /proc. The kernel can reclaim the pages of mapped files."""
    with suppress(OSError):
        resident_pages, file_pages = map(int, Path("/proc/self/statm").read_text().split()[1:3])
        return (resident_pages - (0 if include_files else file_pages)) * os.sysconf("SC_PAGE_SIZE")
    return 0
