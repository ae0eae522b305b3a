"""Return memory that this process no longer uses to the kernel."""

import ctypes
import mmap
import re
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of mallopt(3)
# In /proc/self/smaps: a read-only mapping of a shared library, none of whose pages has been copied on write
_CLEAN_LIBRARY_MAPPING = r"(?m)^(\w+)-(\w+) r-.p .*\.so[.\d]*\n(?:(?!Anonymous:).*\n)*Anonymous: +0 kB"


def limit_heap_fragmentation(min_mapped_bytes: int) -> None:
    """Fix glibc's mmap threshold. It otherwise rises to 32 MB, and large freed arrays stay resident in the heap."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, min_mapped_bytes)
        set_option(_M_TRIM_THRESHOLD, 2 * min_mapped_bytes)  # the ratio that glibc keeps by itself


def release_free_memory() -> None:
    """Call malloc_trim: otherwise glibc retains the memory of large freed batches in each thread's arena."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def release_library_pages() -> None:
    """Unmap the libraries' unmodified pages. Those in use return from the page cache; LLVM's 45 MB do not."""
    with suppress(OSError):
        for start, end in re.findall(_CLEAN_LIBRARY_MAPPING, Path("/proc/self/smaps").read_text(errors="replace")):
            address, size = int(start, 16), int(end, 16) - int(start, 16)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
