"""Compare the HsMM with hmmlearn and with an enumeration of all segmentations."""

from itertools import pairwise, product

import numpy as np
import pytest
from hmmlearn.hmm import CategoricalHMM
from hypothesis import given
from hypothesis import strategies as st

from sensord.inference.hsmm import Hsmm, Tables, compute_log_likelihoods
from sensord.inference.messages import Messages
from tests.inference.synthetic import Beacon, generate_conversations, to_messages

SYMBOLS = 3


def make_random_model(seed, states, ages):
    rng = np.random.default_rng(seed)
    initial, *transition = rng.dirichlet(np.ones(states), states + 1)
    emission = np.ascontiguousarray(rng.dirichlet(np.ones(SYMBOLS), (2, states)).transpose(2, 0, 1))
    tables = Tables(initial, np.array(transition), rng.uniform(0.05, 0.95, (ages, states)), emission)
    return Hsmm((np.arange(256) % SYMBOLS).astype(np.uint8), tables)


def make_single_message(payload):
    return Messages.from_payloads([bytes(payload)], [True], [0])


def enumerate_paths(tables, symbols, odds):
    """Yield each segmentation with its weight. It has each field's state at its first byte, and -1 at the others."""
    for cuts in product([False, True], repeat=len(symbols) - 1):
        offsets = [0, *(np.flatnonzero(cuts) + 1), len(symbols)]
        for states in product(range(len(tables.initial)), repeat=len(offsets) - 1):
            weight = tables.initial[states[0]] * np.prod([tables.transition[step] for step in pairwise(states)])
            path = [-1] * len(symbols)
            for state, (start, end) in zip(states, pairwise(offsets), strict=True):
                path[start] = state
                for age, offset in enumerate(range(start, end)):
                    weight *= tables.emission[symbols[offset], min(age, 1), state]
                    hazard = tables.hazard[min(age, len(tables.hazard) - 1), state]
                    if offset + 1 < len(symbols):
                        weight *= hazard * odds[end] if offset + 1 == end else 1 - hazard
            yield path, weight


given_small_model = given(
    st.integers(0, 999), st.integers(2, 4), st.lists(st.integers(0, SYMBOLS - 1), min_size=1, max_size=6)
)


@given_small_model
def test_likelihood_equals_brute_force(seed, ages, symbols):
    model, odds = make_random_model(seed, 2, ages), np.random.default_rng(seed).uniform(0.2, 3, len(symbols))
    weights = {tuple(path): weight for path, weight in enumerate_paths(model.tables, symbols, odds)}
    assert model.run_em_iteration(make_single_message(symbols), odds) == pytest.approx(np.log(sum(weights.values())))


@given_small_model
def test_em_iteration_equals_brute_force(seed, ages, symbols):
    model, odds = make_random_model(seed, 2, ages), np.random.default_rng(seed).uniform(0.2, 3, len(symbols))
    paths = list(enumerate_paths(model.tables, symbols, odds))
    total = sum(weight for _, weight in paths)
    initial, transition, ended, emission = (np.full_like(table, 0.1) for table in model.tables)
    exposure = np.full_like(ended, 0.2)
    for path, weight in paths:
        posterior, state, age = weight / total, path[0], 0
        initial[state] += posterior
        for offset, symbol in enumerate(symbols):
            if offset:
                exposure[min(age, ages - 1), state] += posterior
                if path[offset] >= 0:
                    ended[min(age, ages - 1), state] += posterior
                    transition[state, path[offset]] += posterior
                state, age = (path[offset], 0) if path[offset] >= 0 else (state, age + 1)
            emission[symbol, min(age, 1), state] += posterior
    model.run_em_iteration(make_single_message(symbols), odds, smoothing=0.1)
    expected = (
        initial / initial.sum(),
        transition / transition.sum(1)[:, None],
        ended / exposure,
        emission / emission.sum(0),
    )
    for table, expected_table in zip(model.tables, expected, strict=True):
        np.testing.assert_allclose(table, expected_table)


@pytest.mark.parametrize("seed", range(5))
def test_likelihood_with_geometric_durations_equals_hmmlearn(seed):
    model = make_random_model(seed, states=4, ages=5)
    initial, transition, hazard, emission = model.tables
    hazard[:], emission[:, 1] = hazard[0], emission[:, 0]
    reference = CategoricalHMM(4)
    reference.startprob_, reference.emissionprob_ = initial, emission[:, 0].T
    reference.transmat_ = np.diag(1 - hazard[0]) + hazard[0][:, None] * transition
    symbols = np.random.default_rng(seed).integers(SYMBOLS, size=3000)
    actual = compute_log_likelihoods(
        Hsmm.stack_models([model]), np.zeros(1, np.int64), make_single_message(symbols.tolist())
    )
    assert actual[0] == pytest.approx(reference.score(symbols[:, None]))


def test_em_never_lowers_the_likelihood():
    messages = to_messages(generate_conversations(Beacon(), 10))
    unit_odds = np.ones(len(messages.data))
    model = Hsmm.fit(messages, unit_odds)
    assert (np.diff([model.run_em_iteration(messages, unit_odds, smoothing=1e-9) for _ in range(8)]) > 0).all()
