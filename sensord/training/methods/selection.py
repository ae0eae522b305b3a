"""Feature selection by swarm optimisation. Both searches return the fittest subset that they evaluated."""

import math
from collections.abc import Callable

import numpy as np

from sensord.training.data.table import Rows, compute_mean_and_std, sample_per_class

Fitness = Callable[[np.ndarray], float]  # of a boolean mask with at least one member; higher is better
AGENTS, ITERATIONS = 30, 50
_CLANS = 5
_LEVY_INDEX = 1.5
_EVALUATION_ROWS = 2400
_FULL_SET_PENALTY = 0.002  # subtracted from the fitness if all features are selected


def _evaluate_masks(fitness: Fitness, masks: np.ndarray) -> np.ndarray:
    return np.array([fitness(mask) if mask.any() else -np.inf for mask in masks])


def run_dingo_search(fitness: Fitness, size: int, rng: np.random.Generator) -> np.ndarray:
    """Run dingo optimisation. An agent either recombines with 2 to 5 others, or flips 1 to 3 bits of the best."""
    pack = rng.random((AGENTS, size)) < rng.uniform(0.3, 0.9, (AGENTS, 1))
    pack[0] = True
    scores = _evaluate_masks(fitness, pack)
    for _ in range(ITERATIONS):
        alpha = pack[scores.argmax()]
        trials = np.tile(alpha, (AGENTS, 1))
        for agent, trial in enumerate(trials):
            if rng.random() < 0.5:
                party = pack[rng.choice(AGENTS, rng.integers(2, 6), replace=False)]
                trial[:] = rng.random(size) < 0.02 + 0.32 * (party.mean(0) + pack[agent] + alpha)
            else:
                trial[rng.integers(size, size=rng.integers(1, 4))] ^= True
        trial_scores = _evaluate_masks(fitness, trials)
        better = trial_scores > scores
        pack[better], scores[better] = trials[better], trial_scores[better]
    return pack[scores.argmax()]


def _draw_levy_steps(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw heavy-tailed steps by Mantegna's method."""
    index = _LEVY_INDEX
    numerator = math.gamma(1 + index) * math.sin(math.pi * index / 2)
    denominator = math.gamma((1 + index) / 2) * index * 2 ** ((index - 1) / 2)
    return rng.normal(0, (numerator / denominator) ** (1 / index), shape) / np.abs(rng.normal(size=shape)) ** (
        1 / index
    )


def run_elephant_herding(fitness: Fitness, size: int, rng: np.random.Generator) -> np.ndarray:
    """Run elephant herding optimisation. A coordinate above 0.5 selects its feature.

    Agents follow their clan's best (the matriarch) with a Levy flight (equation 6). Each clan's worst agent takes a
    particle-swarm step towards the global best instead.
    """
    herd = rng.random((AGENTS, size))
    herd[0] = 0.75
    scores = _evaluate_masks(fitness, herd > 0.5)
    bests, best_scores, velocity = herd.copy(), scores.copy(), np.zeros_like(herd)
    clans = np.arange(AGENTS).reshape(_CLANS, -1)
    for _ in range(ITERATIONS):
        matriarchs = clans[range(_CLANS), best_scores[clans].argmax(1)].repeat(clans.shape[1])
        worst = clans[range(_CLANS), scores[clans].argmin(1)]
        moved = herd + 0.05 * _draw_levy_steps(herd.shape, rng) + (bests[matriarchs] - herd) * rng.random(herd.shape)
        own, shared = 1.5 * rng.random((2, _CLANS, size))
        pull = own * (bests[worst] - herd[worst]) + shared * (bests[best_scores.argmax()] - herd[worst])
        velocity[worst] = 0.7 * velocity[worst] + pull
        moved[worst] = herd[worst] + velocity[worst]
        herd = moved.clip(0, 1)
        scores = _evaluate_masks(fitness, herd > 0.5)
        better = scores > best_scores
        bests[better], best_scores[better] = herd[better], scores[better]
    return bests[best_scores.argmax()] > 0.5


SEARCHES = {"doa": run_dingo_search, "eho": run_elephant_herding}


def select_features(rows: Rows, groups: np.ndarray | None, search: str, rng: np.random.Generator) -> np.ndarray:
    """Return the feature indices that maximise nearest-neighbour accuracy between two halves of a sample."""
    sample = sample_per_class(rows.labels, _EVALUATION_ROWS // (rows.labels.max() + 3), rng, benign_factor=3)
    mean, std = compute_mean_and_std(rows.inputs[sample])
    points, labels = (rows.inputs[sample] - mean) / std, rows.labels[sample]
    is_query = np.arange(len(sample)) % 2 == 0
    if groups is not None and len(sources := np.unique(groups[sample])) > 1:
        is_query = np.isin(groups[sample], rng.permutation(sources)[::2])
    varying = np.flatnonzero(np.ptp(rows.inputs, axis=0) > 0)
    if len(varying) < 2:
        return np.arange(points.shape[1])
    queries, references = points[is_query][:, varying], points[~is_query][:, varying]
    squares = references**2 / 2

    def compute_fitness(mask: np.ndarray) -> float:
        closeness = queries[:, mask] @ references[:, mask].T
        closeness -= squares @ mask
        return float(
            (labels[~is_query][closeness.argmax(1)] == labels[is_query]).mean() - _FULL_SET_PENALTY * mask.mean()
        )

    return varying[SEARCHES[search](compute_fitness, len(varying), rng)]
