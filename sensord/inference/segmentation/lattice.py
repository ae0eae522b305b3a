"""Forward-backward over a semi-Markov lattice, in which each state proposes at most one field at each byte."""

from typing import NamedTuple

import numpy as np

from sensord.jit import Array, jit_helper, kernel

IMPOSSIBLE = -1e30  # a log-weight
_NEGLIGIBLE = -25.0  # relative to the largest term of a sum of log-weights
_MAX_EXPONENT = 300.0


class Posterior(NamedTuple):
    fields: np.ndarray  # float32 [byte, state]: the probability of the field that the state proposes at the byte
    transitions: np.ndarray  # [state, next state]: expected counts


class _Workspace(NamedTuple):
    """Log-weights of paths, for one message. Each array is float64 [max_length + 1, state] unless noted."""

    ended: np.ndarray  # of the paths up to t whose last field has the state
    entered: np.ndarray  # of the paths up to t, times the transition to the state
    remaining: np.ndarray  # of the paths from t, after a field with the state
    terms: np.ndarray  # [state]: linear weights, for one t


def compute_posterior(offsets: np.ndarray, sizes: np.ndarray, scores: np.ndarray, transitions: np.ndarray) -> Posterior:
    """Sum over all divisions of each message into proposed fields, of which there must be at least one.

    `sizes` (0 for no proposal) and `scores` are [byte, state]. `scores` and `transitions` are log-weights.
    """
    shape = int(np.diff(offsets).max()) + 1, sizes.shape[1]
    workspace = _Workspace(np.empty(shape), np.empty(shape), np.empty(shape), np.empty(shape[1]))
    posterior = Posterior(np.zeros(sizes.shape, np.float32), np.zeros(transitions.shape))
    weights = np.exp(transitions, dtype=np.float64)
    _run_forward_backward(offsets, sizes, scores, weights, workspace, posterior)
    return Posterior(posterior.fields, posterior.transitions * weights)


@jit_helper
def _add_logs(left: float, right: float) -> float:
    larger, difference = max(left, right), -abs(left - right)
    return larger if difference < _NEGLIGIBLE else larger + np.log(1 + np.exp(difference))


@jit_helper
def _exponentiate(log_weights: Array, terms: Array) -> float:
    """Set `terms` to the exponentials of `log_weights` less their maximum, and return the maximum."""
    largest = IMPOSSIBLE
    for log_weight in log_weights:
        largest = max(largest, log_weight)
    for state in range(len(terms)):
        difference = log_weights[state] - largest
        terms[state] = np.exp(difference) if difference > -_MAX_EXPONENT else 0
    return largest


@jit_helper
def _run_forward_pass(sizes: Array, scores: Array, weights: Array, workspace: _Workspace) -> float:
    """Fill `workspace.ended` and `workspace.entered` for one message. Return the log-weight of all paths."""
    ended, entered, terms = workspace.ended, workspace.entered, workspace.terms
    for t in range(len(sizes) + 1):
        for state in range(len(terms)):
            ended[t, state] = IMPOSSIBLE
    for t in range(len(sizes)):
        scale = _exponentiate(ended[t], terms)
        for state in range(len(terms)):
            if sizes[t, state]:
                total = 0.0
                for previous in range(len(terms)):
                    total += terms[previous] * weights[previous, state]
                entered[t, state] = scale + np.log(total) if t else 0
                end = t + sizes[t, state]
                ended[end, state] = _add_logs(ended[end, state], entered[t, state] + scores[t, state])
    total = IMPOSSIBLE
    for log_weight in ended[len(sizes)]:
        total = _add_logs(total, log_weight)
    return total


@kernel
def _run_forward_backward(
    offsets: Array, sizes: Array, scores: Array, weights: Array, workspace: _Workspace, posterior: Posterior
) -> None:
    """Fill `posterior`. The caller multiplies its transition counts by `weights` (float64 [state, state]).

    `offsets` is int64 [message_count + 1], `sizes` is int32 [byte_count, state] and `scores` is float32 of that shape.
    """
    remaining, terms = workspace.remaining, workspace.terms
    for message in range(len(offsets) - 1):
        first, end = offsets[message], offsets[message + 1]
        total = _run_forward_pass(sizes[first:end], scores[first:end], weights, workspace)
        for state in range(len(terms)):
            remaining[end - first, state] = 0
        for t in range(end - first - 1, -1, -1):
            for state in range(len(terms)):
                remaining[t, state] = IMPOSSIBLE
                size = sizes[first + t, state]
                if size:
                    remaining[t, state] = scores[first + t, state] + remaining[t + size, state]
                    log_probability = workspace.entered[t, state] + remaining[t, state] - total
                    posterior.fields[first + t, state] = np.exp(log_probability) if log_probability > _NEGLIGIBLE else 0
            scale = _exponentiate(remaining[t], terms)
            for previous in range(len(terms)):
                remaining[t, previous] = IMPOSSIBLE
                if workspace.ended[t, previous] > IMPOSSIBLE / 2:
                    following, factor = 0.0, np.exp(min(workspace.ended[t, previous] + scale - total, _MAX_EXPONENT))
                    for state in range(len(terms)):
                        following += weights[previous, state] * terms[state]
                        posterior.transitions[previous, state] += factor * terms[state]
                    remaining[t, previous] = scale + np.log(following)
