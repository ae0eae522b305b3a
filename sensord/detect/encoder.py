"""Feature scaling, and the encoder that maps scaled features to a latent vector.

Scaling is the same for every model, so summaries of scaled features remain valid for another model. Standardisation,
which depends on the training data, is folded into the encoder's first layer.
"""

from typing import NamedTuple

import numpy as np

from sensord.jit import Array, jit_helper, kernel
from sensord.jit.lanes import (
    LANES,
    allocate_tiles,
    broadcast_float,
    drain_tile,
    fill_tile,
    load_row,
    multiply_add,
    select_if_greater,
    store_row,
)

MAX_FEATURE_VALUE = np.float32(2.0**40)  # larger magnitudes, including infinity, are clamped to this
_ONE = np.float32(1)
_ONE_BITS = int(_ONE.view(np.int32))
_MANTISSA_STEP = np.float32(2.0**-23)


class Encoder(NamedTuple):
    """Two dense layers, with a ReLU after the first. Weights are float32 [output_count, input_count]."""

    hidden_weights: np.ndarray
    hidden_bias: np.ndarray
    latent_weights: np.ndarray
    latent_bias: np.ndarray

    def encode_rows(self, scaled: np.ndarray) -> np.ndarray:
        """Return the latent vector of each row of `scaled`, bit-identical to the one that scoring computes."""
        scaled = np.ascontiguousarray(scaled, np.float32)
        latent_vectors = np.empty((len(scaled), len(self.latent_bias)), np.float32)
        columns = np.arange(scaled.shape[1], dtype=np.uint32)
        tile = allocate_tiles(len(columns) + len(self.latent_bias))
        _encode_rows(
            self, scaled, np.arange(len(scaled)), columns, tile, allocate_tiles(len(self.hidden_bias)), latent_vectors
        )
        return latent_vectors


def scale_features(values: np.ndarray) -> np.ndarray:
    """Return sign(x) log2(1 + |x|), interpolated linearly between powers of two. NaN becomes 0."""
    scaled = np.array(values, np.float32, order="C")
    _scale_rows(scaled)
    return scaled


def unscale_features(scaled: np.ndarray) -> np.ndarray:
    """Invert `scale_features`."""
    bits = np.rint(np.abs(scaled, dtype=np.float64) / _MANTISSA_STEP).astype(np.int32) + _ONE_BITS
    return np.copysign(bits.view(np.float32) - _ONE, scaled, dtype=np.float32)


@jit_helper
def scale_in_place(matrix: Array) -> None:
    """Apply `scale_features` to `matrix`, which is float32 with two axes."""
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            value = matrix[row, column]
            magnitude = min(abs(value), MAX_FEATURE_VALUE) if value == value else np.float32(0)
            # A float's bit pattern, read as an integer, is a piecewise linear logarithm.
            scaled = np.float32(np.int32(np.float32(magnitude + _ONE).view(np.int32) - _ONE_BITS)) * _MANTISSA_STEP
            matrix[row, column] = -scaled if value < 0 else scaled


@jit_helper
def _apply_dense_layer(weights: Array, bias: Array, min_output: float, inputs: Array, outputs: Array) -> None:
    """Write max(weights @ inputs + bias, min_output) to `outputs`. Both are tiles: float32 [unit_count, LANES]."""
    for unit in range(len(bias)):
        total = broadcast_float(bias[unit])
        for column in range(weights.shape[1]):
            total = multiply_add(load_row(inputs, column), weights[unit, column], total)
        store_row(outputs, unit, select_if_greater(total, min_output, total, min_output))


@jit_helper
def encode_tile(encoder: Encoder, tile: Array, hidden: Array) -> None:
    """Append the latent vectors to the scaled features in `tile`, float32 [feature_count + latent_size, LANES].

    `hidden` is scratch space, float32 [hidden_size, LANES].
    """
    _apply_dense_layer(encoder.hidden_weights, encoder.hidden_bias, 0.0, tile, hidden)
    _apply_dense_layer(
        encoder.latent_weights, encoder.latent_bias, -np.inf, hidden, tile[encoder.hidden_weights.shape[1] :]
    )


@kernel
def _scale_rows(matrix: Array) -> None:
    """Call `scale_in_place` on `matrix`, float32 [row_count, feature_count]."""
    scale_in_place(matrix)


@kernel
def _encode_rows(
    encoder: Encoder, scaled: Array, rows: Array, columns: Array, tile: Array, hidden: Array, latent_vectors: Array
) -> None:
    """Encode `scaled`, float32 [row_count, feature_count], into `latent_vectors`, float32 [row_count, latent_size].

    `rows` (int64) and `columns` (uint32) index `scaled`. `tile` and `hidden` are scratch space for `encode_tile`.
    """
    for first_row in range(0, len(scaled), LANES):
        fill_tile(tile, scaled, rows[first_row:], columns)
        encode_tile(encoder, tile, hidden)
        drain_tile(tile[len(columns) :], latent_vectors, first_row)
