"""Compare the semi-Markov lattice with an enumeration of all paths."""

from itertools import pairwise

import numpy as np
import pytest

from sensord.inference.segmentation.lattice import compute_posterior


def enumerate_paths(sizes, start, end):
    """Yield each division of the bytes from `start` to `end` as a list of (offset, state)."""
    if start == end:
        yield []
        return
    for state in np.flatnonzero(sizes[start]):
        for rest in enumerate_paths(sizes, start + sizes[start, state], end):
            yield [(start, state), *rest]


@pytest.mark.parametrize("seed", range(10))
def test_posterior_equals_brute_force(seed):
    rng, offsets = np.random.default_rng(seed), np.array([0, 6, 7, 12])
    remaining = np.concatenate([np.arange(length, 0, -1) for length in np.diff(offsets)])
    sizes = np.minimum(rng.integers(0, 4, (12, 3)), remaining[:, None]).astype(np.int32)
    sizes[:, 0] = 1
    scores, transitions = rng.normal(0, 3, sizes.shape).astype(np.float32), rng.normal(0, 1, (3, 3))
    transitions[0, 2] = -np.inf
    expected_fields, expected_transitions = np.zeros(sizes.shape), np.zeros((3, 3))
    for start, end in pairwise(offsets):
        paths = list(enumerate_paths(sizes, start, end))
        steps = [list(pairwise(state for _, state in path)) for path in paths]
        weights = np.exp([sum(float(scores[field]) for field in path) for path in paths])
        weights *= np.exp([sum(transitions[step] for step in path_steps) for path_steps in steps])
        for path, path_steps, probability in zip(paths, steps, weights / weights.sum(), strict=True):
            for field in path:
                expected_fields[field] += probability
            for step in path_steps:
                expected_transitions[step] += probability
    posterior = compute_posterior(offsets, sizes, scores, transitions)
    np.testing.assert_allclose(posterior.fields, expected_fields, atol=1e-5)
    np.testing.assert_allclose(posterior.transitions, expected_transitions, atol=1e-5)
