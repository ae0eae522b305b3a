"""Propose the fields of binary messages to the typed model."""

import numpy as np

from sensord.inference.messages import Messages
from sensord.inference.segmentation.field_model import stack_proposals
from sensord.inference.segmentation.statistics import count_run_suffix

_INTEGER_SIZES = 1, 2, 3, 4, 8, 16
_MIN_OPAQUE_BYTES = 5


def propose_binary_fields(messages: Messages, is_string: np.ndarray) -> np.ndarray:
    """Return `Evidence.sizes`."""
    data, position, is_first = messages.data.astype(np.int64), messages.position, messages.position == 0
    remaining, is_zero = messages.lengths[messages.message_index] - position, data == 0
    string_sizes, zero_sizes = count_run_suffix(is_string, is_first), count_run_suffix(is_zero, is_first)
    string_sizes *= string_sizes > 2
    is_terminated = (string_sizes > 0) & np.append(is_zero, False)[np.arange(len(data)) + string_sizes]
    declared_sizes = _read_preceding_lengths(data, position, remaining)
    sizes: list[np.ndarray | int] = [
        *_INTEGER_SIZES,
        string_sizes,
        (string_sizes + 1) * is_terminated,
        zero_sizes * (zero_sizes >= _MIN_OPAQUE_BYTES),  # padding
        declared_sizes * (declared_sizes > 1),
        remaining * (remaining >= _MIN_OPAQUE_BYTES),
        _MIN_OPAQUE_BYTES,
        1,
    ]
    return stack_proposals(messages, sizes)


def _read_preceding_lengths(data: np.ndarray, position: np.ndarray, remaining: np.ndarray) -> np.ndarray:
    """Return the value of the integer that ends before each byte. Zero bytes indicate its width and byte order."""
    last, second_last, third_last, fourth_last = (np.roll(data, shift) * (position >= shift) for shift in range(1, 5))
    big_endian = second_last << 8 | last
    return np.select(
        [(last > 0) & (big_endian <= remaining), last > 0, second_last > 0, third_last == 0],
        [big_endian, last, second_last, fourth_last],
    )
