"""Compare the network's kernels with their definitions."""

import numpy as np
import pytest

from sensord.inference.segmentation.network import NUMPY_OPERATIONS, WIDTH


@pytest.mark.parametrize("shifts", [(0,), (-1, 0, 1), (-8, 0, 8)])
@pytest.mark.parametrize("lengths", [[1], [3, 1, 2], [20, 9, 1]])
def test_layer_convolves_within_each_message(shifts, lengths):
    rng, message_index = np.random.default_rng(0), np.repeat(np.arange(len(lengths)), lengths)
    source, weights, bias = (
        rng.normal(size=shape).astype(np.float32) for shape in [(sum(lengths), 7), (7 * len(shifts), WIDTH), WIDTH]
    )
    expected = np.tile(bias, (len(source), 1))
    for row in range(len(source)):
        for shift, tap_weights in zip(shifts, np.split(weights, len(shifts)), strict=True):
            if 0 <= row + shift < len(source) and message_index[row + shift] == message_index[row]:
                expected[row] += source[row + shift].clip(0) @ tap_weights
    actual = NUMPY_OPERATIONS.apply_layer(source, message_index, shifts, weights, bias)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_layer_rejects_weights_for_other_inputs():
    source, weights = np.zeros((4, 7), np.float32), np.zeros((8, WIDTH), np.float32)
    with pytest.raises(ValueError, match="do not fit 7 inputs"):
        NUMPY_OPERATIONS.apply_layer(source, np.zeros(4, np.int64), (0,), weights, weights[0])


def test_pooling_replaces_each_row_by_the_mean_of_its_group():
    rows = np.array([[1, 2], [5, 7], [3, 8]], np.float32)
    assert NUMPY_OPERATIONS.compute_group_means(rows, np.array([2, 0, 2])).tolist() == [[2, 5], [5, 7], [2, 5]]
