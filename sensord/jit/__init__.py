"""Compilation with numba. No other package imports numba or llvmlite.

`@kernel` marks a function that Python calls: it releases the GIL and is cached on disk.
`@jit_helper` marks one that only compiled code calls: it has no Python wrapper, so it compiles faster.

Both take numba's options, such as `boundscheck=True` for code that reads packet bytes. Neither may allocate arrays:
without numba's allocator there is no reference counting, and less to load.

With `NUMBA_DISABLE_JIT=1`, both run as plain Python (interpreter.py). SIMD types are in vectors.py and lanes.py.
"""

from sensord.jit.cache import get_marker_path, has_compiled
from sensord.jit.decorators import Array, Record, jit_helper, kernel
from sensord.jit.intrinsics import (
    clear_record,
    count_bits,
    count_trailing_zeros,
    get_bit_length,
    load_acquire,
    prefetch_element,
    store_release,
)

__all__ = [
    "Array",
    "Record",
    "clear_record",
    "count_bits",
    "count_trailing_zeros",
    "get_bit_length",
    "get_marker_path",
    "has_compiled",
    "jit_helper",
    "kernel",
    "load_acquire",
    "prefetch_element",
    "store_release",
]
