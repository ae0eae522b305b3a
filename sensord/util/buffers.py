"""A pool of memory for large batches.

The C allocator returns a freed large block to the operating system, which must then fault in and zero the next one page
by page.
"""

import weakref

import numpy as np
from numpy.typing import DTypeLike

_MIN_POOLED_BYTES = 64 << 10  # the C allocator pools smaller blocks itself


class BufferPool:
    """Retains at most as many blocks as were in use at the same time."""

    def __init__(self) -> None:
        self._free: list[memoryview] = []

    def allocate_array(self, count: int, dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialised array, like `numpy.empty`. Call it from one thread only.

        The memory returns to the pool, from any thread, when the last view of the array is released.
        """
        size = count * np.dtype(dtype).itemsize
        if size <= _MIN_POOLED_BYTES:
            return np.empty(count, dtype)
        block = self._free.pop() if self._free else None
        if block is None or len(block) < size:
            block = np.empty(size + size // 16, np.uint8).data
        array = np.frombuffer(block, dtype, count)
        weakref.finalize(array, self._free.append, block).atexit = False
        return array
