"""Training of a detector, such as the bundled model, from labelled captures."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sensord.detect.forest import Forest, TreeClassifier
from sensord.schema import features
from sensord.schema.families import BENIGN
from sensord.training.base_model import BaseModel, train_model
from sensord.training.data.captures import LabelledCapture, build_capture_table
from sensord.training.data.table import Table
from sensord.training.detector.class_models import fit_class_models
from sensord.training.settings import Settings

FEATURES = tuple(name for name, feature in features.ALL.items() if feature.in_detector)
_SWAP_PROBABILITY = 0.15

# Random thresholds give smoother decision boundaries, which generalise far better to other networks.
_TREE_PARAMETERS = {"extra_trees": True, "max_bin": 63, "feature_fraction": 0.3}
_BINARY_PARAMETERS = {"num_iterations": 100, "learning_rate": 0.3, "max_depth": 12, "lambda_l2": 0.1}
SETTINGS = Settings(
    select="none",
    balance="none",
    tree_inputs="features",
    max_clusters=100,
    early_exit=False,
    binary_parameters=_TREE_PARAMETERS | _BINARY_PARAMETERS | {"monotone_constraints_method": "intermediate"},
    multiclass_parameters=_TREE_PARAMETERS | {"num_iterations": 20, "learning_rate": 0.3},
)
_ATTACK_ROWS, _BENIGN_ROWS, BENIGN_POOL = 120, 100, 4000  # per capture
_BENIGN_WEIGHT = 10.0  # the total weight of benign rows, relative to that of attack rows
_HARD_NEGATIVE_SCORE = 0.2  # benign rows with a higher preliminary score are added


def sample_rows(table: Table) -> Table:
    """Return a bounded, shuffled sample of a capture's flow snapshots."""
    rng, benign = np.random.default_rng(len(table)), table.labels == BENIGN
    selected = [
        rng.permutation(np.flatnonzero(rows))[:max_count]
        for rows, max_count in ((~benign, _ATTACK_ROWS), (benign, BENIGN_POOL))
    ]
    return table.select_rows(np.concatenate(selected))


def train_detector(
    captures: Sequence[LabelledCapture],
    settings: Settings = SETTINGS,
    progress: Callable[[str], None] = lambda step: None,
) -> BaseModel:
    progress("metering captures")
    tables = [sample_rows(build_capture_table(capture, {})).select_features(FEATURES) for capture in captures]
    return fit_detector([capture.source for capture in captures], tables, settings, progress)


def fit_detector(
    sources: Sequence[str], tables: Sequence[Table], settings: Settings, progress: Callable[[str], None]
) -> BaseModel:
    """Fit a model whose attack log-odds are the mean of a general forest and the highest per-class model.

    The two have different errors. The general forest is fitted twice, the second time with the first's false positives.
    `sources` names the network or tool of each of `tables`.
    """
    labels = np.concatenate([table.labels for table in tables])
    weights = _compute_row_weights(sources, tables)
    pool = Table(tables[0].names, np.concatenate([table.values for table in tables]), labels, weights)
    positions = np.concatenate([np.cumsum(table.labels == BENIGN) for table in tables])
    selected = positions <= _BENIGN_ROWS
    if settings.select == "none":
        constraints = [int(features.ALL[name].is_monotonic) for name in pool.names]
        settings = replace(
            settings, binary_parameters=settings.binary_parameters | {"monotone_constraints": constraints}
        )
    preliminary_settings: dict[str, Any] = {
        "binary_parameters": settings.binary_parameters | {"num_iterations": 40},
        "multiclass_parameters": {"num_iterations": 1},
        "encoder_steps": 1,
    }
    first = train_model(pool.select_rows(selected), replace(settings, max_clusters=4, **preliminary_settings), progress)
    selected |= (labels == BENIGN) & (first.model.score(pool.values).score > _HARD_NEGATIVE_SCORE)
    base = train_model(
        _add_swap_noise(pool.select_rows(selected), np.random.default_rng(settings.seed)), settings, progress
    )
    model = base.model.replace_metadata(detector_marker={})
    if isinstance(trees := model.classifier, TreeClassifier) and len(model.classes) > 1:
        progress("fitting the specialists")
        class_models = fit_class_models(pool.to_scaled_rows(model.classes), pool.names, model.classes, settings)
        model = replace(
            model,
            classifier=trees._replace(
                binary=Forest.concatenate_outputs([trees.binary, class_models]).scale_outputs(0.5)
            ),
        )
    return replace(base, model=model)


def _add_swap_noise(table: Table, rng: np.random.Generator) -> Table:
    """Replace some incidental values in `table` with those of other rows: real attacks vary more than ours."""
    for column, name in enumerate(table.names):
        if features.ALL[name].is_incidental:
            swapped = np.flatnonzero(rng.random(len(table)) < _SWAP_PROBABILITY)
            table.values[swapped, column] = rng.choice(table.values[:, column], len(swapped))
    return table


def _compute_row_weights(sources: Sequence[str], tables: Sequence[Table]) -> np.ndarray:
    """Weight each family by its source count, and within it each source by the square root of its table count."""
    parts = [(index, label, table.labels == label) for index, table in enumerate(tables) for label in table.classes]
    parts = [part for part in parts if part[2].any()]
    sizes = Counter((sources[index], label) for index, label, _ in parts)
    totals: Counter[str] = Counter()
    weights = [np.zeros(len(table)) for table in tables]
    for index, label, rows in parts:
        counted = min(rows.sum(), _BENIGN_ROWS if label == BENIGN else _ATTACK_ROWS)
        fraction = sizes[sources[index], label] ** -0.5 * min(1, counted / 8) ** 0.5
        weights[index][rows] = fraction / counted
        totals[label] += fraction
    class_weights = {
        label: float(count) for label, count in Counter(label for _, label in sizes).items() if label != BENIGN
    }
    class_weights[BENIGN] = _BENIGN_WEIGHT * sum(class_weights.values()) or 1
    for index, label, rows in parts:
        weights[index][rows] *= class_weights[label] / totals[label]
    return np.concatenate(weights)
