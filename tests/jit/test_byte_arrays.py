import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord.jit import kernel
from sensord.jit.byte_arrays import copy_bytes, is_printable, search_range

texts = st.lists(st.sampled_from(b"aaaaaaaaaaaaaaaaaaaaaaaa ~\\,\x00\x1f\x7f\x80\xff"), min_size=1, max_size=120)


@kernel(boundscheck=True)
def check_printable(data, start, end):
    return is_printable(data, start, end, ord("\\"), ord(","))


@kernel(boundscheck=True)
def find_comma(data, start, end):
    return search_range(data, start, end, ord(","))


@kernel(boundscheck=True)
def copy_within(data, offset, start, count):
    copy_bytes(data, offset, data, start, count)


@given(texts, st.integers(0, 119), st.integers(1, 120))
def test_searches_agree_with_python(values, start, count):
    data, start = np.array(values, np.uint8), start % len(values)
    end = min(start + count, len(values))
    expected = all(32 <= byte <= 126 and byte not in b"\\," for byte in values[start:end])
    assert check_printable(data, start, end) == expected
    assert find_comma(data, start, end) == bytes(values).find(b",", start, end)


@pytest.mark.parametrize("position", range(70))
def test_one_unprintable_byte_is_found_only_within_range(position):
    data = np.full(70, ord("a"), np.uint8)
    data[position] = 0x7F
    assert not check_printable(data, 0, 70)
    assert check_printable(data, 0, position)
    assert check_printable(data, position + 1, 70)


def test_copy_allows_overlap_and_ignores_negative_count():
    data = np.arange(6, dtype=np.uint8)
    copy_within(data, 1, 0, 4)
    copy_within(data, 0, 3, -1)
    assert data.tolist() == [0, 0, 1, 2, 3, 5]


@pytest.mark.parametrize(("offset", "start"), [(3, 0), (0, 3)])
def test_bounds_check_covers_whole_copy(offset, start):
    with pytest.raises(IndexError):
        copy_within(np.zeros(6, np.uint8), offset, start, 4)
