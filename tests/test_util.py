"""The buffer pool and the threaded iterator."""

import numpy as np
import pytest

from sensord.util.buffers import BufferPool
from sensord.util.threads import prefetch_in_thread

SIZE = 100_000


def test_buffer_is_reused_only_after_last_view_is_released():
    pool = BufferPool()
    first = pool.allocate_array(SIZE, np.int64)
    first[:], address = 7, first.ctypes.data
    views = [first[10:20].view(np.uint8)[8:], first[:5].data]
    del first
    while views:
        other = pool.allocate_array(SIZE, np.int64)
        other[:] = 0
        assert bytes(views[0])[0] == 7
        views.pop()
    assert pool.allocate_array(SIZE, np.int64).ctypes.data == address


def test_a_block_that_is_too_small_is_replaced():
    pool = BufferPool()
    for count in SIZE, 5 * SIZE, 0, SIZE:
        assert pool.allocate_array(count, np.int32).shape == (count,)


@pytest.mark.parametrize("depth", [1, 3])
def test_producer_stays_within_its_depth_and_its_exception_comes_last(depth):
    produced, consumed = [], []

    def produce_numbers():
        for number in range(500):
            produced.append(number)
            yield number
        raise ValueError("the last")

    with pytest.raises(ValueError, match="the last"):
        for number in prefetch_in_thread(produce_numbers(), depth):
            consumed.append(number)
            assert len(produced) <= len(consumed) + depth
    assert consumed == produced
