"""A hidden semi-Markov model of messages, in which each segment is a field.

A field in state `k` that has reached age `a` (0 at its first byte) ends with probability `hazard[a, k]`. So
every duration below the number of ages is explicit, and the last age repeats as a geometric tail. A byte's
emission depends on the state and on its age, whose last row repeats likewise. The last field of a message is
censored: it need not end. `odds[t]` multiplies each path that starts a field at byte `t`, which is how
evidence from outside the model enters. Kernels hold all states in one vector, padded with impossible ones.
"""

from typing import NamedTuple

import numpy as np

from sensord.inference.messages import Messages
from sensord.inference.profile import HsmmTables
from sensord.jit import Array, jit_helper, kernel, vectors
from sensord.jit.vectors import store_row

DEFAULT_STATE_COUNT, MAX_STATES = 12, 16
AGE_COUNT = 10
EMISSION_AGE_COUNT = 2
DEDICATED_SYMBOL_COUNT = 16  # the most frequent bytes have their own symbols; the others share one per class
EM_ITERATIONS = 6
_CLASS_STARTS = [0, 1, 8, 32, 33, 48, 58, 65, 91, 97, 123, 128, 192, 255]

load, repeat = vectors.make_row_loader(MAX_STATES), vectors.make_broadcaster(np.float64, MAX_STATES)


class Tables(NamedTuple):
    """Probabilities, or the expected counts that they are estimated from."""

    initial: np.ndarray  # [state]
    transition: np.ndarray  # [state, next state]
    hazard: np.ndarray  # [age, state]
    emission: np.ndarray  # [symbol, age, state]

    def pad_states(self) -> Tables:
        return Tables(*map(_pad_states, self))


def _pad_states(table: np.ndarray) -> np.ndarray:
    """Pad the last axis of `table` to MAX_STATES with zeros."""
    padded = np.zeros((*table.shape[:-1], MAX_STATES))
    padded[..., : table.shape[-1]] = table
    return padded


class _Workspace(NamedTuple):
    alpha: np.ndarray
    ended: np.ndarray  # [t, state]: the mass of fields that end just before t
    scale: np.ndarray
    beta: np.ndarray  # [age, state], for one t


@jit_helper
def _run_forward_pass(model: Tables, symbols: Array, odds: Array, alpha: Array, ended: Array, scale: Array) -> float:
    """Fill `alpha[t, age, state]`, of which each `t` sums to `scale[t]`; return the log-likelihood."""
    age_count, likelihood = len(model.hazard), 0.0
    for t in range(len(symbols)):
        now, emission = alpha[t], model.emission[symbols[t]]
        entered, leaving, surviving, total_mass = (
            load(model.initial, 0) * (1.0 * (t == 0)),
            repeat(0),
            repeat(0),
            repeat(0),
        )
        for age in range(age_count - 1, -1, -1):
            mass = load(alpha[t - 1], age) * (1 / scale[t - 1]) if t else repeat(0)
            leaving = leaving + mass * load(model.hazard, age)
            surviving = surviving + mass * (1 - load(model.hazard, age))
            if age < age_count - 1:  # the last age is reached from the one before, and from itself
                surviving = surviving * load(emission, min(age + 1, len(emission) - 1))
                store_row(now, age + 1, surviving)
                total_mass, surviving = total_mass + surviving, repeat(0)
        store_row(ended, t, leaving)
        for state in range(len(model.transition)):
            entered = entered + load(model.transition, state) * (ended[t, state] * odds[t])
        store_row(now, 0, entered * load(emission, 0))
        scale[t] = vectors.sum_lanes(total_mass + load(now, 0))
        likelihood += np.log(scale[t])
    return likelihood


@jit_helper(forceinline=True)
def _add_to_row(table: Array, row: int, vector: Array) -> None:
    store_row(table, row, load(table, row) + vector)


@jit_helper
def _run_backward_pass(
    model: Tables, incoming: Array, symbols: Array, odds: Array, workspace: _Workspace, counts: Tables, exposure: Array
) -> None:
    """Add one message's expected counts to `counts`. The caller multiplies the transition counts by the model's.

    `incoming` is the transposed transition table. `exposure` [age, state] is the denominator of the hazard.
    """
    age_count, alpha, beta = len(model.hazard), workspace.alpha, workspace.beta
    for age in range(age_count):
        store_row(beta, age, repeat(1))
    for t in range(len(symbols) - 1, -1, -1):
        emission, emitted, inverse_scale = (
            model.emission[symbols[t]],
            counts.emission[symbols[t]],
            1 / workspace.scale[t],
        )
        if t == 0:
            _add_to_row(counts.initial, 0, load(alpha[0], 0) * load(beta, 0) * inverse_scale)
        for age in range(age_count):
            row, scaled_beta = min(age, len(emission) - 1), load(beta, age) * inverse_scale
            _add_to_row(emitted, row, load(alpha[t], age) * scaled_beta)
            store_row(beta, age, scaled_beta * load(emission, row))
        if t == 0:
            break
        entering = repeat(0)  # the weight of all that follows the end of a field
        for state in range(len(incoming)):
            entering = entering + load(incoming, state) * (beta[0, state] * odds[t])
            _add_to_row(counts.transition, state, load(beta, 0) * (workspace.ended[t, state] * odds[t]))
        for age in range(age_count):
            hazard, mass = load(model.hazard, age), load(alpha[t - 1], age) * (1 / workspace.scale[t - 1])
            store_row(beta, age, hazard * entering + (1 - hazard) * load(beta, min(age + 1, age_count - 1)))
            _add_to_row(counts.hazard, age, mass * hazard * entering)
            _add_to_row(exposure, age, mass * load(beta, age))


@kernel
def _run_expectation_step(
    model: Tables,
    incoming: Array,
    symbols: Array,
    offsets: Array,
    odds: Array,
    workspace: _Workspace,
    counts: Tables,
    exposure: Array,
) -> float:
    """Add the expected counts of all messages to `counts` and `exposure`. Return the total log-likelihood.

    `symbols` is uint8 [byte_count], `odds` is float64 [byte_count] and `offsets` is int64 [message_count + 1]. All
    tables are float64, padded to MAX_STATES.
    """
    likelihood = 0.0
    for message in range(len(offsets) - 1):
        start, end = offsets[message], offsets[message + 1]
        likelihood += _run_forward_pass(
            model, symbols[start:end], odds[start:end], workspace.alpha, workspace.ended, workspace.scale
        )
        _run_backward_pass(model, incoming, symbols[start:end], odds[start:end], workspace, counts, exposure)
    return likelihood


@kernel
def _score_messages(
    models: Tables,
    model_indices: Array,
    symbols: Array,
    offsets: Array,
    unit_odds: Array,
    workspace: _Workspace,
    log_likelihoods: Array,
) -> None:
    """Fill `log_likelihoods` (float64 [n]), using the stacked model `model_indices[i]` for message `i`.

    `symbols` is uint8 [byte_count], `offsets` is int64 [n + 1] and `unit_odds` is float64 [max_length], all 1.
    """
    for message in range(len(log_likelihoods)):
        model_index = model_indices[message]
        model = Tables(
            models.initial[model_index],
            models.transition[model_index],
            models.hazard[model_index],
            models.emission[model_index],
        )
        log_likelihoods[message] = _run_forward_pass(
            model,
            symbols[offsets[message] : offsets[message + 1]],
            unit_odds,
            workspace.alpha,
            workspace.ended,
            workspace.scale,
        )


class Hsmm:
    def __init__(self, symbols: np.ndarray, tables: Tables) -> None:
        self.symbols = symbols  # the symbol of each byte value
        self.tables = tables

    @classmethod
    def fit(cls, messages: Messages, odds: np.ndarray, states: int = DEFAULT_STATE_COUNT) -> Hsmm:
        """Run expectation-maximisation from a fixed initial model whose states favour common field sizes."""
        symbols = np.searchsorted(_CLASS_STARTS, np.arange(256), "right") - 1
        frequent_bytes = np.argsort(-np.bincount(messages.data, minlength=256), kind="stable")[:DEDICATED_SYMBOL_COUNT]
        symbols[frequent_bytes] = len(_CLASS_STARTS) + np.arange(DEDICATED_SYMBOL_COUNT)
        hazard = np.full((AGE_COUNT, states), 0.05)
        for state, size in enumerate(np.resize([1, 2, 0, 4, 1, 2, 0, 4, 8], states)):
            hazard[size - 1, state] = 0.8 if size else 0.05
        emission = np.random.RandomState(0).gamma(
            4, size=(len(_CLASS_STARTS) + DEDICATED_SYMBOL_COUNT, EMISSION_AGE_COUNT, states)
        )
        uniform = np.full(states, 1 / states)
        model = cls(
            symbols.astype(np.uint8), Tables(uniform, np.tile(uniform, (states, 1)), hazard, emission / emission.sum(0))
        )
        for _ in range(EM_ITERATIONS):
            model.run_em_iteration(messages, odds)
        return model

    def run_em_iteration(self, messages: Messages, odds: np.ndarray, smoothing: float = 0.3) -> float:
        """Run one EM iteration. Return the log-likelihood before the update."""
        model, incoming, workspace = (
            self.tables.pad_states(),
            _pad_states(self.tables.transition.T),
            _allocate_workspace(messages, self.tables),
        )
        counts, exposure, states = Tables(*map(np.zeros_like, model)), np.zeros_like(model.hazard), len(incoming)
        symbols = self.symbols[messages.data]
        likelihood: float = _run_expectation_step(
            model, incoming, symbols, messages.offsets, odds, workspace, counts, exposure
        )
        counts.transition[:] *= model.transition
        initial, transition, ended, emission = (table[..., :states] + smoothing for table in counts)
        self.tables = Tables(
            initial / initial.sum(),
            transition / transition.sum(1, keepdims=True),
            ended / (exposure[:, :states] + 2 * smoothing),
            emission / emission.sum(0),
        )
        return likelihood

    @classmethod
    def stack_models(cls, models: list[Hsmm]) -> Hsmm:
        """Stack `models` of equal shape along a new first axis, for `compute_log_likelihoods`."""
        tables = zip(*(model.tables for model in models), strict=True)
        return cls(np.stack([model.symbols for model in models]), Tables(*map(np.stack, tables)).pad_states())

    def to_stored(self) -> HsmmTables:
        return HsmmTables(self.symbols.tolist(), *(table.round(4).tolist() for table in self.tables))

    @classmethod
    def from_stored(cls, stored: HsmmTables) -> Hsmm:
        """Build a model from `stored`. Raise ValueError for inconsistent shapes, which the kernels do not check."""
        raw = stored.initial, stored.transition, stored.hazard, stored.emission
        tables, states = Tables(*(np.clip(table, 5e-5, 1 - 5e-5) for table in raw)), len(stored.initial)
        shapes = (
            (states,),
            (states, states),
            (len(stored.hazard), states),
            (len(stored.emission), EMISSION_AGE_COUNT, states),
        )
        if tuple(table.shape for table in tables) != shapes or len(stored.hazard) < 2:
            raise ValueError(f"the tables have shapes {[table.shape for table in tables]}; expected {shapes}, 2+ ages")
        if states > MAX_STATES:
            raise ValueError(f"the model has {states} states; the maximum is {MAX_STATES}")
        if len(stored.symbols) != 256 or max(stored.symbols) >= len(stored.emission):
            raise ValueError(f"`symbols` must have 256 entries, each below {len(stored.emission)}")
        return cls(np.array(stored.symbols, np.uint8), tables)


def compute_log_likelihoods(stack: Hsmm, model_indices: np.ndarray, messages: Messages) -> np.ndarray:
    """Return the log-likelihood of each message under the model of `stack` that `model_indices` selects."""
    log_likelihoods, workspace = np.empty(len(messages)), _allocate_workspace(messages, stack.tables)
    symbols = stack.symbols[model_indices[messages.message_index], messages.data]
    _score_messages(
        stack.tables,
        model_indices,
        symbols,
        messages.offsets,
        np.ones_like(workspace.scale),
        workspace,
        log_likelihoods,
    )
    return log_likelihoods


def _allocate_workspace(messages: Messages, tables: Tables) -> _Workspace:
    max_length, age_count = int(messages.lengths.max(initial=0)), tables.hazard.shape[-2]
    shapes = (max_length, age_count, MAX_STATES), (max_length, MAX_STATES), (max_length,), (age_count, MAX_STATES)
    return _Workspace(*(np.empty(shape) for shape in shapes))
