"""A capped byte heap for kernels, and growable texts in it.

`heap` is uint8 [HEAP_BYTES]. A TEXT owns one block, whose size is the power of two that fits its length, so only
these routines may change its fields. An append that does not fit is counted, and its text becomes LOST: a text with a
part missing would be a wrong name or fingerprint, or a secret without the name that has it redacted.
"""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from sensord.capture.wire import read_be16, read_u8
from sensord.jit import Array, Record, count_trailing_zeros, get_bit_length, jit_helper
from sensord.jit.byte_arrays import copy_bytes, load_word, store_word

TEXT = np.dtype([("offset", "i4"), ("length", "i4")], align=True)  # length -1: missing; no block unless length > 0
LOST = -2  # the length of a text that reads as missing, and ignores appends until it is freed
ITEM_SEPARATOR = 0x1F  # between the items of a vector or set
HEAP_BYTES = 256 << 20
_MIN_SIZE_CLASS, _MAX_SIZE_CLASS = 5, 20  # log2 of a block's size
# A smaller block is a part of a slab of equal blocks, so that consecutive allocations share cache lines and pages.
_SLAB_CLASS = 10
# The header is int64 words: the counters at these offsets, then at 8 * each size class the head of a list. It lists
# free blocks, or below _SLAB_CLASS the descriptors of the slabs that have some. A descriptor for each slab of the heap
# follows: a mask of its free blocks, and the next descriptor.
_TOP, _FAILURE_COUNT, _USED_BYTES = range(0, 24, 8)
_HEADER_BYTES, _DESCRIPTOR_BYTES = 192, 16
_HUGE_PAGE_BYTES = 2 << 20
HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_POWERS_OF_TEN = 10 ** np.arange(19)


def reserve_array(count: int, dtype: DTypeLike, header_bytes: int = 0) -> np.ndarray:
    """Return a zeroed array with huge pages only from 2 MB after its header, so that a rarely used pool stays small."""
    memory = mmap.mmap(-1, count * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    start = (header_bytes // mmap.PAGESIZE) * mmap.PAGESIZE + _HUGE_PAGE_BYTES
    if len(memory) > start:
        with suppress(AttributeError, OSError):  # the platform has no transparent huge pages
            memory.madvise(mmap.MADV_HUGEPAGE, start)
    return np.frombuffer(memory, dtype)


def create_heap(size: int = HEAP_BYTES) -> np.ndarray:
    """Reserve a heap of `size` bytes. Pages are touched only when they are allocated."""
    header_bytes = _HEADER_BYTES + _DESCRIPTOR_BYTES * (size >> _SLAB_CLASS)
    heap = reserve_array(size, np.uint8, header_bytes)
    heap[:_HEADER_BYTES].view(np.int64)[_TOP // 8] = (header_bytes >> _SLAB_CLASS) + 1 << _SLAB_CLASS
    return heap


def get_heap_counters(heap: np.ndarray) -> tuple[int, int]:
    """Return the number of allocated bytes and the number of failed allocations."""
    header = heap[:_HEADER_BYTES].view(np.int64)
    return int(header[_USED_BYTES // 8]), int(header[_FAILURE_COUNT // 8])


@jit_helper(forceinline=True)
def _add_to_counter(heap: Array, counter: int, value: int) -> None:
    store_word(heap, counter, load_word(heap, counter) + value)


@jit_helper(forceinline=True)
def _get_size_class(length: int) -> int:
    """Return the size class for the positive `length`."""
    return get_bit_length(length - 1 | (1 << _MIN_SIZE_CLASS) - 1)


@jit_helper(forceinline=True)
def _push_block(heap: Array, offset: int, size_class: int) -> None:
    store_word(heap, offset, load_word(heap, 8 * size_class))
    store_word(heap, 8 * size_class, offset)


@jit_helper
def _allocate_large_block(heap: Array, size_class: int, limit: int) -> int:
    """Return the offset of a free block, a new block below `limit` or a part of a larger free block; else 0."""
    for source_class in range(size_class, _MAX_SIZE_CLASS + 1):
        offset, top = load_word(heap, 8 * source_class), load_word(heap, _TOP)
        if offset:
            store_word(heap, 8 * source_class, load_word(heap, offset))
            for remainder_class in range(size_class, source_class):
                _push_block(heap, offset + (1 << remainder_class), remainder_class)
            return offset
        if top + (1 << size_class) <= limit:
            store_word(heap, _TOP, top + (1 << size_class))
            return top
    return 0


@jit_helper(forceinline=True)
def _get_descriptor(offset: int) -> int:
    return _HEADER_BYTES + _DESCRIPTOR_BYTES * (offset >> _SLAB_CLASS)


@jit_helper(forceinline=True)
def _allocate_small_block(heap: Array, size_class: int) -> int:
    """Return the offset of the first free block in a slab, or 0."""
    descriptor = load_word(heap, 8 * size_class)
    if not descriptor:
        slab = _allocate_large_block(heap, _SLAB_CLASS, len(heap))
        if not slab:
            return 0
        descriptor = _get_descriptor(slab)
        store_word(heap, descriptor, (1 << (1 << _SLAB_CLASS - size_class)) - 1)
    mask = load_word(heap, descriptor)
    store_word(heap, descriptor, mask & mask - 1)
    store_word(heap, 8 * size_class, descriptor if mask & mask - 1 else load_word(heap, descriptor + 8))
    slab = (descriptor - _HEADER_BYTES) // _DESCRIPTOR_BYTES << _SLAB_CLASS
    return slab + (count_trailing_zeros(mask) << size_class)


@jit_helper
def _allocate_block(heap: Array, size_class: int) -> int:
    """Return the offset of a block, or 0. Large blocks leave the last quarter of the heap to slabs."""
    if size_class < _SLAB_CLASS:
        offset = _allocate_small_block(heap, size_class)
    else:
        offset = _allocate_large_block(heap, size_class, len(heap) - (len(heap) >> 2))
    if offset:
        _add_to_counter(heap, _USED_BYTES, 1 << size_class)
    else:
        _add_to_counter(heap, _FAILURE_COUNT, 1)
    return offset


@jit_helper
def free_block(heap: Array, offset: int, length: int) -> None:
    """Free the block of a text with `offset` and `length`."""
    if length <= 0:
        return
    size_class, descriptor = _get_size_class(length), _get_descriptor(offset)
    _add_to_counter(heap, _USED_BYTES, -1 << size_class)
    if size_class >= _SLAB_CLASS:
        _push_block(heap, offset, size_class)
        return
    mask = load_word(heap, descriptor)
    store_word(heap, descriptor, mask | 1 << ((offset & (1 << _SLAB_CLASS) - 1) >> size_class))
    if not mask:
        store_word(heap, descriptor + 8, load_word(heap, 8 * size_class))
        store_word(heap, 8 * size_class, descriptor)


@jit_helper(forceinline=True)
def free_text(heap: Array, text: Record) -> None:
    """Free `text` and make it missing."""
    free_block(heap, np.int64(text.offset), np.int64(text.length))
    text.offset = text.length = -1


@jit_helper(forceinline=True)
def extend_text(heap: Array, text: Record, count: int) -> int:
    """Lengthen `text` by `count` bytes. Return their offset in `heap`, or 0 if `count` is 0 or `text` is now LOST."""
    offset = _try_extend_text(heap, text, count)
    if not offset and count > 0:
        free_text(heap, text)
        text.length = LOST
    return offset


@jit_helper(forceinline=True)
def _try_extend_text(heap: Array, text: Record, count: int) -> int:
    """Like `extend_text`, but leave `text` unchanged if the heap is full."""
    length = np.int64(text.length)
    if length <= 0 or count <= 0 or (length + count - 1) >> _get_size_class(length):
        return _reallocate_text(heap, text, count)
    text.length = length + count
    return text.offset + length


@jit_helper
def _reallocate_text(heap: Array, text: Record, count: int) -> int:
    """Like `_try_extend_text`, if `text` has no block with space for `count` more bytes."""
    if text.length == LOST:
        return 0
    length = np.int64(max(text.length, 0))
    if count <= 0:
        text.length = length
        return 0
    offset = _allocate_block(heap, _get_size_class(length + count))
    if not offset:
        return 0
    copy_bytes(heap, offset, heap, np.int64(text.offset), length)
    free_block(heap, np.int64(text.offset), length)
    text.offset, text.length = offset, length + count
    return offset + length


@jit_helper(inline="always")  # numba lets only an inlined function return a slice
def get_text(heap: Array, text: Record) -> Array:
    """Return the bytes of `text`, valid until it is changed; empty if it is missing."""
    return heap[max(text.offset, 0) : max(text.offset + text.length, 0)]


@jit_helper
def append_text(heap: Array, text: Record, data: Array, start: int, end: int) -> None:
    """Append `data[start:end]`, clipped to `data`, to `text`. A missing `text` becomes present."""
    start = max(start, 0)
    count = min(end, len(data)) - start
    offset = extend_text(heap, text, count)
    if offset:
        copy_bytes(heap, offset, data, start, count)


@jit_helper
def try_append_bytes(heap: Array, text: Record, data: Array) -> None:
    """Append all of `data` to `text`, or leave `text` unchanged if the heap is full."""
    offset = _try_extend_text(heap, text, len(data))
    if offset:
        copy_bytes(heap, offset, data, 0, len(data))


@jit_helper
def set_text(heap: Array, text: Record, data: Array, start: int, end: int) -> None:
    """Replace `text` with `data[start:end]`, which must not be a part of `text`."""
    free_text(heap, text)
    append_text(heap, text, data, start, end)


@jit_helper
def copy_text(heap: Array, destination: Record, source: Record) -> None:
    """Replace `destination` with a copy of `source`, which may be missing."""
    free_text(heap, destination)
    if source.length >= 0:
        append_text(heap, destination, get_text(heap, source), 0, np.int64(source.length))


@jit_helper
def append_literal(heap: Array, text: Record, literal: bytes) -> None:
    """Append a bytes constant, such as b"SPF "."""
    offset = extend_text(heap, text, len(literal))
    if offset:
        copy_bytes(heap, offset, literal, 0, len(literal))


@jit_helper
def append_byte(heap: Array, text: Record, value: int) -> None:
    offset = extend_text(heap, text, 1)
    if offset:
        heap[offset] = value & 255


@jit_helper
def start_item(heap: Array, text: Record) -> None:
    """Start the next item of the vector or set `text`. Append untrusted bytes to it with `append_item_text`."""
    if text.length > 0:
        append_byte(heap, text, ITEM_SEPARATOR)
    elif text.length != LOST:
        text.length = 0


@jit_helper
def append_item_text(heap: Array, text: Record, data: Array, start: int, end: int) -> None:
    """Append `data[start:end]` to the current item of `text`, escaping ITEM_SEPARATOR."""
    for index in range(max(start, 0), min(end, len(data))):
        if data[np.uint64(index)] == ITEM_SEPARATOR:
            append_text(heap, text, data, start, index)
            append_literal(heap, text, b"\\x1f")
            start = index + 1
    append_text(heap, text, data, start, end)


@jit_helper
def append_item(heap: Array, text: Record, data: Array, start: int, end: int) -> None:
    """Append `data[start:end]` as a new item of the vector or set `text`."""
    start_item(heap, text)
    append_item_text(heap, text, data, start, end)


@jit_helper
def append_hexadecimal(heap: Array, text: Record, value: int, min_width: int) -> None:
    """Append the non-negative `value` in lower case, zero-padded to `min_width`."""
    width = max(get_bit_length(value) + 3 >> 2, min_width)
    offset = extend_text(heap, text, width)
    if offset:
        for index in range(width):
            heap[np.uint64(offset + index)] = HEX_DIGITS[value >> 4 * (width - 1 - index) & 15]


@jit_helper
def append_integer(heap: Array, text: Record, value: int) -> None:
    """Append the non-negative `value` in decimal."""
    estimate = get_bit_length(value) * 1233 >> 12  # log10(2) is about 1233 / 4096
    width = estimate + ((value | 1) >= _POWERS_OF_TEN[estimate])
    offset, rest = extend_text(heap, text, width), np.uint64(value)
    if offset:
        for index in range(offset + width - 1, offset - 1, -1):
            heap[np.uint64(index)], rest = np.uint64(48) + rest % np.uint64(10), rest // np.uint64(10)


@jit_helper
def append_ipv4(heap: Array, text: Record, data: Array, start: int) -> None:
    """Append the 4 bytes at `start` in dotted-decimal notation."""
    for index in range(4):
        if index:
            append_byte(heap, text, ord("."))
        append_integer(heap, text, read_u8(data, start + index))


@jit_helper
def append_ipv6(heap: Array, text: Record, data: Array, start: int) -> None:
    """Append the 16 bytes at `start` in the notation of RFC 5952."""
    zeros_start, zeros_length, run_length = -1, 1, 0
    for group in range(8):
        run_length = 0 if read_be16(data, start + 2 * group) else run_length + 1
        if run_length > zeros_length:
            zeros_start, zeros_length = group + 1 - run_length, run_length
    zeros_end = zeros_start + zeros_length
    for group in range(8):
        if group == zeros_start:
            append_literal(heap, text, b"::")
        elif not zeros_start < group < zeros_end:
            if group and group != zeros_end:
                append_byte(heap, text, ord(":"))
            append_hexadecimal(heap, text, read_be16(data, start + 2 * group), 1)
