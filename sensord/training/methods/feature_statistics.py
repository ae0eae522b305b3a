"""Statistics for explanations: each feature's benign percentiles, and each attack's key features."""

from collections.abc import Sequence

import numpy as np

from sensord.detect.encoder import MAX_FEATURE_VALUE

MAX_KEY_FEATURES = 6
_MAX_CORRELATION = 0.9  # a feature is redundant above this correlation with a selected one


def compute_baseline_percentiles(names: Sequence[str], benign: np.ndarray) -> dict[str, tuple[float, float, float]]:
    finite = np.clip(np.nan_to_num(benign), -MAX_FEATURE_VALUE, MAX_FEATURE_VALUE)
    percentiles = np.percentile(finite, [1, 50, 99], axis=0, method="nearest").T.tolist()
    return {name: (low, median, high) for name, (low, median, high) in zip(names, percentiles, strict=True)}


def select_key_features(
    names: Sequence[str], scaled: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    """Return, for each attack class, the features whose mean percentile among benign rows is most extreme."""
    benign = np.sort(scaled[labels == 0], axis=0).T
    ranks = np.column_stack(
        [
            (np.searchsorted(baseline, column, "left") + np.searchsorted(baseline, column, "right"))
            / max(1, len(baseline))
            - 1
            for baseline, column in zip(benign, scaled.T, strict=True)
        ]
    )
    centred = scaled - scaled.mean(0)
    centred /= np.maximum(np.linalg.norm(centred, axis=0), 1e-9)
    redundant = np.abs(centred.T @ centred) > _MAX_CORRELATION
    key_features = {}
    for label in np.unique(labels[labels > 0]):
        separation = np.abs(ranks[labels == label].mean(0))
        selected: list[int] = []
        for feature in np.argsort(-separation, kind="stable"):
            if separation[feature] > 0.1 and not redundant[feature, selected].any():
                selected.append(int(feature))
        key_features[classes[label]] = tuple(names[feature] for feature in selected[:MAX_KEY_FEATURES])
    return key_features
