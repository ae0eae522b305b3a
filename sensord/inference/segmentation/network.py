"""The convolutional network that scores each byte for the typed model.

Dilated convolutions read a byte's neighbours in its message. Pooling layers average over groups of bytes in all
messages, such as those at one offset, so that each message is segmented with the evidence of the others. The forward
pass accepts NumPy arrays or, for training, PyTorch tensors.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sensord.inference.messages import Messages
from sensord.inference.segmentation.statistics import Groups
from sensord.jit import Array, jit_helper, kernel, vectors

DILATIONS = 1, 2, 4, 8, 2, 1
POOLING_LAYERS = 1, 3  # the indices of the convolutions that a pooling layer follows
WIDTH = 48  # of every layer's output
GROUPING_COUNT = 6
_MAX_OFFSET, _MAX_REMAINING = 17, 9  # larger values share a category

# The first byte value of each symbol. Small numbers and common delimiters have their own symbols.
_SYMBOL_STARTS = sorted(
    {*range(6), 8, 9, 10, 11, 13, 14, 16, 17, 48, 65, 91, 97, 127, 128, 129, 192, 255}
    | {byte + step for byte in b' ",-./:;<=>_{}' for step in (0, 1)}
)
_CATEGORY_COUNTS = len(_SYMBOL_STARTS), _MAX_OFFSET + 1, _MAX_REMAINING + 1
CATEGORY_COUNT = sum(_CATEGORY_COUNTS)
_SYMBOLS = np.searchsorted(_SYMBOL_STARTS, np.arange(256), "right") - 1


class NetworkInput(NamedTuple):
    """Arrays with a row for each byte."""

    values: Any  # float32 [byte, feature + CATEGORY_COUNT]
    message_index: Any  # int64 [byte]
    group_ids: Any  # int64 [byte, GROUPING_COUNT]; no two columns share an id


class Operations(NamedTuple):
    """What differs between NumPy and PyTorch."""

    apply_layer: Callable[..., Any]  # see `_apply_layer`
    compute_group_means: Callable[[Any, Any], Any]  # of rows [n, width] by ids [n], returned for each row


def stack_features(features: Iterable[np.ndarray]) -> np.ndarray:
    """Return uint8 [feature, byte]. Each feature is a mask, or has values from 0 to 255."""
    return np.stack(
        [(row * np.uint8(255) if row.dtype == bool else row.clip(0, 255)).astype(np.uint8) for row in features]
    )


def scale_counts(counts: np.ndarray) -> np.ndarray:
    """Map counts to a feature's range, logarithmically."""
    return _SCALED_COUNTS.take(counts, mode="clip")


_SCALED_COUNTS = (42 * np.log2(1 + np.arange(66))).astype(np.uint8)


def build_input(messages: Messages, features: np.ndarray, line_ids: np.ndarray) -> NetworkInput:
    """`features` is from `stack_features`. `line_ids` numbers the lines of text, or else the messages."""
    data, position = messages.data.astype(np.int64), messages.position
    remaining = messages.lengths[messages.message_index] - position - 1
    values = np.zeros((len(data), len(features) + CATEGORY_COUNT), np.float32)
    np.multiply(features.T, np.float32(1 / 128), out=values[:, : len(features)])
    first_columns = np.arange(len(data)) * values.shape[1] + len(features)
    categories = _SYMBOLS[data], np.minimum(position, _MAX_OFFSET), np.minimum(remaining, _MAX_REMAINING)
    for category, count in zip(categories, _CATEGORY_COUNTS, strict=True):
        values.ravel()[first_columns + category] = 1
        first_columns += count
    shapes = (messages.lengths * 2 + messages.to_server)[messages.message_index]
    trigrams = np.roll(data, 1) << 16 | data << 8 | np.roll(data, -1)
    keys = np.column_stack([position, shapes << 16 | position, remaining, trigrams, line_ids, np.zeros_like(data)])
    group_ids = Groups((keys * 8 + np.arange(GROUPING_COUNT)).ravel()).group_ids
    return NetworkInput(values, messages.message_index, group_ids.reshape(keys.shape))


@kernel
def _average_rows(rows: Array, group_ids: Array, sums: Array, counts: Array) -> None:
    """Replace each of `rows` (float32 [n, width]) by the mean of its group in `group_ids` (int64 [n]).

    `sums` (float32 [group_count, width]) and `counts` (float32 [group_count]) are zeroed scratch.
    """
    for index, group in enumerate(group_ids):
        counts[group] += 1
        for column in range(rows.shape[1]):
            sums[group, column] += rows[index, column]
    for index, group in enumerate(group_ids):
        scale = np.float32(1) / counts[group]
        for column in range(rows.shape[1]):
            rows[index, column] = sums[group, column] * scale


def _compute_group_means(rows: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    counts = np.zeros(group_ids.max() + 1, np.float32)
    _average_rows(rows, group_ids, np.zeros((len(counts), rows.shape[1]), np.float32), counts)
    return rows


_load_lanes = vectors.make_row_loader(WIDTH // 3)  # LLVM is slow with a vector whose width is not a power of two
_BLOCK_ROWS = 4
_Row = tuple[Array, Array, Array]


@jit_helper(forceinline=True)
def _load_row(table: Array, row: int) -> _Row:
    return _load_lanes(table, 3 * row), _load_lanes(table, 3 * row + 1), _load_lanes(table, 3 * row + 2)


@jit_helper(forceinline=True)
def _add_scaled(total: _Row, row: _Row, factor: float) -> _Row:
    return (
        vectors.multiply_add(row[0], factor, total[0]),
        vectors.multiply_add(row[1], factor, total[1]),
        vectors.multiply_add(row[2], factor, total[2]),
    )


@jit_helper(forceinline=True)
def _gather_taps(source: Array, message_index: Array, row: int, shifts: Array, taps: Array) -> None:
    """Concatenate the rectified rows of `source` at `row + shifts` in `taps`. Rows of another message are zero."""
    width = source.shape[1]
    for tap, shift in enumerate(shifts):
        other = min(max(row + shift, 0), len(source) - 1)
        scale = np.float32(other == row + shift and message_index[other] == message_index[row])
        values, target = source[other], taps[tap * width : (tap + 1) * width]
        for column in range(width):
            target[column] = scale * (values[column] if values[column] > 0 else np.float32(0))


@kernel
def _multiply_taps(
    source: Array, message_index: Array, shifts: Array, weights: Array, bias: Array, taps: Array, result: Array
) -> None:
    """Fill `result` (float32 [n rounded up to _BLOCK_ROWS, WIDTH]) with the product of each row's taps and `weights`.

    `source` is float32 [n, width], `message_index` is int64 [n] and `shifts` is int64 [tap_count]. `weights` is
    float32 [tap_count * width, WIDTH] and `bias` is float32 [WIDTH]. `taps` is float32 [_BLOCK_ROWS, len(weights)].
    """
    for row in range(0, len(source), _BLOCK_ROWS):
        for index in range(_BLOCK_ROWS):
            _gather_taps(source, message_index, min(row + index, len(source) - 1), shifts, taps[index])
        first = second = third = fourth = _load_row(bias, 0)  # several rows share each load of weights
        for column in range(len(weights)):
            weight = _load_row(weights, column)
            first, second = _add_scaled(first, weight, taps[0, column]), _add_scaled(second, weight, taps[1, column])
            third, fourth = _add_scaled(third, weight, taps[2, column]), _add_scaled(fourth, weight, taps[3, column])
        for index, total in enumerate((first, second, third, fourth)):
            for part, lanes in enumerate(total):
                vectors.store_row(result, (row + index) * len(total) + part, lanes)


def _apply_layer(
    source: np.ndarray, message_index: np.ndarray, shifts: tuple[int, ...], weights: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Rectify `source` and convolve it within each message. BLAS is not used, since it would wake threads."""
    if weights.shape != (len(shifts) * source.shape[1], WIDTH):
        raise ValueError(f"weights of shape {weights.shape} do not fit {source.shape[1]} inputs and shifts {shifts}")
    result = np.empty((len(source) + _BLOCK_ROWS, WIDTH), np.float32)
    taps = np.empty((_BLOCK_ROWS, len(weights)), np.float32)
    _multiply_taps(source, message_index, np.array(shifts), weights, bias, taps, result)
    return result[: len(source)]


NUMPY_OPERATIONS = Operations(_apply_layer, _compute_group_means)


def run_network(weights: Mapping[str, Any], inputs: NetworkInput, operations: Operations = NUMPY_OPERATIONS) -> Any:
    """Return the outputs, [byte, WIDTH]. `weights` has a matrix `NAME` and a vector `NAME_bias` for each layer."""

    def apply_layer(name: str, source: Any, shifts: tuple[int, ...] = (0,)) -> Any:
        return operations.apply_layer(source, inputs.message_index, shifts, weights[name], weights[f"{name}_bias"])

    hidden = apply_layer("input", inputs.values)
    for layer, dilation in enumerate(DILATIONS):
        hidden = hidden + apply_layer(f"convolution_{layer}", hidden, (-dilation, 0, dilation))
        if layer in POOLING_LAYERS:
            rows = apply_layer(f"projection_{layer}", hidden).reshape(-1, WIDTH // GROUPING_COUNT)
            means = operations.compute_group_means(rows, inputs.group_ids.reshape(-1))
            hidden = hidden + apply_layer(f"pooled_{layer}", means.reshape(-1, WIDTH))
    return apply_layer("output", hidden)
