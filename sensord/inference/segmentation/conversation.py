"""Model the order of message types within a conversation with a hidden Markov model."""

import logging
from importlib.util import find_spec

import numpy as np
lazy from hmmlearn.hmm import CategoricalHMM

from sensord.inference.profile import Conversation

MAX_STATES = 8
MAX_MESSAGES = 2000
MAX_STEPS_PER_FLOW = 64
MIN_TRANSITION_PROBABILITY = 0.05  # the typical order ends when no transition is more probable


def can_learn_conversation() -> bool:
    """Return whether hmmlearn, which the extra `order` provides, is installed."""
    return find_spec("hmmlearn") is not None


def learn_conversation(types: np.ndarray, flow: np.ndarray, names: list[str]) -> Conversation | None:
    """`types` indexes `names` for each message, in order. States start from the commonest types."""
    order = np.argsort(flow, kind="stable")
    sequences = [
        sequence[:MAX_STEPS_PER_FLOW] for sequence in np.split(types[order], np.flatnonzero(np.diff(flow[order])) + 1)
    ]
    sequences = [sequence for sequence in sequences if len(sequence) > 1]
    sequences = sequences[: np.searchsorted(np.cumsum([len(sequence) for sequence in sequences]), MAX_MESSAGES)]
    if not sequences or not can_learn_conversation():
        return None
    steps = np.concatenate(sequences)
    counts = np.bincount(steps, minlength=len(names))
    states = min(MAX_STATES, int(np.count_nonzero(counts)))
    emission = np.eye(len(names))[np.argsort(-counts, kind="stable")[:states]] + 0.01
    priors = dict.fromkeys(["startprob_prior", "transmat_prior", "emissionprob_prior"], 1.01)
    model = CategoricalHMM(states, n_features=len(names), n_iter=12, init_params="", implementation="scaling", **priors)
    model.startprob_, model.transmat_ = np.full(states, 1 / states), np.full((states, states), 1 / states)
    model.emissionprob_ = emission / emission.sum(1, keepdims=True)
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)  # the priors handle the small samples it warns of
    model.fit(steps[:, None], [len(sequence) for sequence in sequences])

    path = [int(model.startprob_.argmax())]
    off_diagonal = model.transmat_ * (1 - np.eye(states))
    while (next_state := int(off_diagonal[path[-1]].argmax())) not in path and off_diagonal[
        path[-1], next_state
    ] > MIN_TRANSITION_PROBABILITY:
        path.append(next_state)
    tables = model.startprob_, model.transmat_, model.emissionprob_
    initial, transition, emitted = (table.round(3).tolist() for table in tables)
    return Conversation(initial, transition, emitted, [names[model.emissionprob_[state].argmax()] for state in path])
