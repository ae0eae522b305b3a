"""Fitting of the prototype memory, and calibration of its early exit, which skips the multiclass forest."""

from dataclasses import replace

import numpy as np

from sensord.detect.memory import UNREACHABLE_SIMILARITY, Memory, OnlinePrototypes
from sensord.detect.model import Model

BENIGN_PROTOTYPES = 96
ATTACK_PROTOTYPES = 16  # per class
_MIN_EARLY_EXIT_SIMILARITY = 0.98  # the lower bound of `Memory.min_similarity`
_MIN_SUPPORT = 50  # rows on which the prototype must agree with the trees


def fit_prototypes(latent_vectors: np.ndarray, labels: np.ndarray, tau: float) -> Memory:
    """Fit prototypes for each class. Rows should be shuffled, so that frequent behaviours get prototypes first."""
    prototypes, prototype_labels = [], []
    for label in np.unique(labels):
        class_prototypes = OnlinePrototypes(
            ATTACK_PROTOTYPES if label else BENIGN_PROTOTYPES, latent_vectors.shape[1], tau
        )
        class_prototypes.assign_vectors(latent_vectors[labels == label])
        prototypes.append(class_prototypes.prototypes)
        prototype_labels += [label] * len(class_prototypes.prototypes)
    return Memory(
        np.concatenate(prototypes),
        np.array(prototype_labels, np.int32),
        np.full(len(prototype_labels), UNREACHABLE_SIMILARITY, np.float32),
    )


def calibrate_early_exit(model: Model, values: np.ndarray) -> Model:
    """Set each prototype's `min_similarity` halfway to the nearest row of `values` with another attack label."""
    label, _, nearest, similarity = model.score(values)
    agrees = label == model.memory.labels[nearest]
    differs = (label > 0) & ~agrees
    min_similarity = np.full(len(model.memory.labels), _MIN_EARLY_EXIT_SIMILARITY, np.float32)
    np.maximum.at(min_similarity, nearest[differs], (1 + similarity[differs]) / 2 + 1e-6)
    support = np.bincount(
        nearest[(label > 0) & agrees & (similarity >= min_similarity[nearest])], minlength=len(min_similarity)
    )
    min_similarity[support < _MIN_SUPPORT] = UNREACHABLE_SIMILARITY
    return replace(model, memory=model.memory._replace(min_similarity=min_similarity))
