"""ADASYN and SMOTE: synthetic rows for rare attack classes, interpolated between neighbours of the same class.

imbalanced-learn's ADASYN rejects a class with fewer than six rows, and one without neighbours from another class.
"""

import numpy as np

from sensord.training.data.table import Rows, compute_mean_and_std, sample_per_class

NEIGHBOUR_COUNT = 5
TARGET_ROW_COUNT = 300  # a rare class is oversampled to this, or to the largest class's size if that is smaller
_CONTEXT_ROWS = 1000  # per class: the sample that is searched for neighbours


def _find_nearest_neighbours(queries: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of each query's `count` nearest `rows`, excluding the nearest, which is the query."""
    distances = (rows**2).sum(1) - 2 * queries @ rows.T
    nearest = np.argpartition(distances, range(count + 1), axis=1)
    return nearest[:, 1 : count + 1]


def synthesize_rows(
    scaled: np.ndarray, labels: np.ndarray, adaptive: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return synthetic rows and each one's source index. With `adaptive` (ADASYN), favour class boundaries."""
    counts = np.bincount(labels)
    target = min(TARGET_ROW_COUNT, int(counts.max()))
    context = sample_per_class(labels, _CONTEXT_ROWS, rng, benign_factor=4)
    mean, std = compute_mean_and_std(scaled[context])
    context_points = (scaled[context] - mean) / std
    synthetic, origins = [scaled[:0]], [np.zeros(0, np.intp)]
    for label in np.flatnonzero((counts > 1) & (counts < target)):
        members = np.flatnonzero(labels == label)
        class_points = (scaled[members] - mean) / std
        difficulty = np.full(len(members), 1e-9)  # uniform if no row has a neighbour from another class
        if adaptive:
            difficulty += (
                labels[
                    context[
                        _find_nearest_neighbours(
                            class_points, context_points, min(NEIGHBOUR_COUNT, len(context_points) - 1)
                        )
                    ]
                ]
                != label
            ).mean(1)
        starts = rng.choice(len(members), target - len(members), p=difficulty / difficulty.sum())
        class_neighbours = _find_nearest_neighbours(class_points, class_points, min(NEIGHBOUR_COUNT, len(members) - 1))
        ends = class_neighbours[starts, rng.integers(class_neighbours.shape[1], size=len(starts))]
        start, end = scaled[members[starts]], scaled[members[ends]]
        synthetic.append(start + rng.random((len(starts), 1), np.float32) * (end - start))
        origins.append(members[starts])
    return np.concatenate(synthetic), np.concatenate(origins)


def balance_classes(rows: Rows, adaptive: bool, keep_class_weights: bool, rng: np.random.Generator) -> Rows:
    """Append synthetic rows to `rows`. With `keep_class_weights`, preserve each class's total weight."""
    synthetic, origins = synthesize_rows(rows.inputs, rows.labels, adaptive, rng)
    labels, weights = (np.concatenate([column, column[origins]]) for column in (rows.labels, rows.weights))
    if keep_class_weights:
        weights *= (np.bincount(rows.labels, rows.weights) / np.bincount(labels, weights))[labels]
    return Rows(np.concatenate([rows.inputs, synthetic]), labels, weights)
