"""Per-class models: small binary forests that separate one attack from benign flows on a feature subset."""

from collections.abc import Sequence

import numpy as np

from sensord.detect.forest import Forest
from sensord.training.data.table import Rows
from sensord.training.detector.feature_subsets import FeatureSubset, assign_feature_subsets
from sensord.training.methods.boosting import to_forest, train_booster
from sensord.training.settings import Settings

_TREE_PARAMETERS = {
    "objective": "binary",
    "num_iterations": 45,
    "num_leaves": 10,
    "learning_rate": 0.25,
    "lambda_l2": 0.1,
    "max_bin": 63,
    "extra_trees": True,
    "feature_fraction": 0.7,
    "monotone_constraints_method": "intermediate",
}
_BENIGN_WEIGHT = 30.0  # the total weight of benign rows, relative to that of the attack's rows
_EASY_NEGATIVE_MARGIN = -5.5  # benign rows with lower preliminary log-odds are subsampled
_SUBSAMPLING_FACTOR = 8  # one easy negative in this many is kept, with a proportional weight


def fit_class_models(rows: Rows, names: Sequence[str], classes: Sequence[str], settings: Settings) -> Forest:
    """Return a forest with one output for each per-class model."""
    benign, forests = rows.select_rows(np.flatnonzero(rows.labels == 0)), []
    for label, family in enumerate(classes[1:], 1):
        attack = rows.select_rows(np.flatnonzero(rows.labels == label))
        for is_member, subset in assign_feature_subsets(family, attack.inputs, benign.inputs, names):
            forests.append(fit_class_model(attack.select_rows(is_member), benign, subset, settings))
    return Forest.concatenate_outputs(forests)


def fit_class_model(
    attack: Rows, benign: Rows, subset: FeatureSubset, settings: Settings, benign_weight: float = _BENIGN_WEIGHT
) -> Forest:
    columns, count = np.array([*subset]), len(attack.labels)
    parameters = _TREE_PARAMETERS | {"monotone_constraints": [*subset.values()], "min_data_in_leaf": min(10, count)}
    is_attack = np.arange(count + len(benign.labels)) < count
    weights = attack.weights / attack.weights.sum(), benign.weights * benign_weight / benign.weights.sum()
    rows = Rows(np.vstack([attack.inputs[:, columns], benign.inputs[:, columns]]), is_attack, np.concatenate(weights))
    is_sampled = np.random.default_rng(settings.seed).random(len(is_attack)) < 1 / _SUBSAMPLING_FACTOR

    def subsample_rows(is_retained: np.ndarray) -> Rows:
        return rows._replace(weights=rows.weights * np.where(is_retained, 1, _SUBSAMPLING_FACTOR)).select_rows(
            is_retained | is_sampled
        )

    preliminary = to_forest(
        train_booster(subsample_rows(is_attack), parameters | {"num_iterations": 20}, settings), np.arange(len(subset))
    )
    hard = preliminary.compute_margins(rows.inputs)[:, 0] > _EASY_NEGATIVE_MARGIN
    return to_forest(train_booster(subsample_rows(is_attack | hard), parameters, settings), columns)
