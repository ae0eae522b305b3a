"""Training of the binary and multiclass forests with LightGBM, and their conversion to `Forest` arrays."""

from typing import Any

import numpy as np
lazy import lightgbm
lazy from lightgbm import Booster

from sensord.detect.forest import Forest, TreeClassifier
from sensord.errors import SensordError
from sensord.training.data.table import Rows
from sensord.training.settings import BINARY_PARAMETERS, MULTICLASS_PARAMETERS, Settings

# Without L2 regularisation and a bounded step, the leaves of rare classes diverge.
_COMMON = {"lambda_l2": 1.0, "max_delta_step": 4.0, "min_data_in_leaf": 10, "max_bin": 255, "min_gain_to_split": 1e-3}
_FIXED = {
    "verbosity": -1,
    "deterministic": True,
    "force_col_wise": True,
    "use_missing": False,
    "feature_pre_filter": False,
}
SINGLE_CLASS_MARGIN = 20.0  # the output of a binary forest that was trained on one class


def fit_trees(
    rows: Rows,
    class_count: int,
    columns: np.ndarray,
    settings: Settings,
    initial: TreeClassifier | None = None,
    scores: np.ndarray | None = None,
) -> TreeClassifier:
    """Fit both forests on `columns` of the inputs.

    With `initial`, keep its trees and fit new ones to the residuals. With `scores`, the binary forest's targets are
    these probabilities instead of 0 and 1.
    """
    binary = fit_binary_forest(rows, columns, settings, initial, scores)
    return TreeClassifier(binary, fit_multiclass_forest(rows, class_count, columns, settings, initial))


def fit_binary_forest(
    rows: Rows, columns: np.ndarray, settings: Settings, initial: TreeClassifier | None, scores: np.ndarray | None
) -> Forest:
    is_attack = rows.labels > 0
    if not 0 < is_attack.sum() < len(is_attack):
        return (
            initial.binary
            if initial
            else Forest.from_bias(np.array([SINGLE_CLASS_MARGIN if is_attack.all() else -SINGLE_CLASS_MARGIN]))
        )
    parameters = (
        {"objective": "binary" if scores is None else "cross_entropy"} | BINARY_PARAMETERS | settings.binary_parameters
    )
    targets = rows._replace(labels=is_attack if scores is None else scores)
    if not initial or not len(initial.binary.trees):
        return _fit_forest(targets, columns, parameters, settings)
    return _append_trees(
        initial.binary, _fit_forest(targets, columns, parameters, settings, initial.compute_attack_margins(rows.inputs))
    )


def fit_multiclass_forest(
    rows: Rows, class_count: int, columns: np.ndarray, settings: Settings, initial: TreeClassifier | None
) -> Forest:
    is_attack = rows.labels > 0
    if class_count <= 2 or not is_attack.any():
        return Forest.from_bias(np.zeros(class_count - 1))
    families, weights = rows.labels[is_attack] - 1, rows.weights[is_attack]
    reweighted = Rows(rows.inputs[is_attack], families, weights / np.sqrt(np.bincount(families, weights))[families])
    parameters = (
        {"objective": "multiclass", "num_class": class_count - 1}
        | MULTICLASS_PARAMETERS
        | settings.multiclass_parameters
    )
    if not initial:
        return _fit_forest(reweighted, columns, parameters, settings)
    # A new class has a bias of 0 and no trees.
    before = initial.multiclass._replace(
        bias=np.pad(initial.multiclass.bias, (0, class_count - 1 - len(initial.multiclass.bias)))
    )
    return _append_trees(
        before, _fit_forest(reweighted, columns, parameters, settings, before.compute_margins(reweighted.inputs))
    )


def _fit_forest(
    rows: Rows, columns: np.ndarray, parameters: dict[str, Any], settings: Settings, margins: np.ndarray | None = None
) -> Forest:
    return to_forest(
        train_booster(rows._replace(inputs=rows.inputs[:, columns]), parameters, settings, margins), columns
    )


def _append_trees(before: Forest, added: Forest) -> Forest:
    """Return `before` with the trees of `added`, which contribute to its first outputs."""
    bias = before.bias + np.pad(added.bias, (0, len(before.bias) - len(added.bias)))
    return Forest(bias, *map(np.concatenate, zip(before[1:], added[1:], strict=True)))


def train_booster(
    rows: Rows, parameters: dict[str, Any], settings: Settings, margins: np.ndarray | None = None
) -> Booster:
    parameters = _COMMON | parameters | _FIXED | {"seed": settings.seed, "num_threads": settings.thread_count}
    rounds = parameters.pop("num_iterations")
    data = lightgbm.Dataset(rows.inputs, rows.labels, weight=rows.weights / rows.weights.mean(), init_score=margins)
    try:
        return lightgbm.train(parameters, data, rounds)
    except (lightgbm.basic.LightGBMError, ValueError, TypeError) as error:  # `settings` may come from a file
        raise SensordError(f"LightGBM cannot fit the trees: {str(error).strip()}") from None


def select_tree_columns(selected_indices: np.ndarray, feature_count: int, settings: Settings) -> np.ndarray:
    """Return the inputs that trees may split on: the selected features, the latent vector, or both."""
    latent_columns = feature_count + np.arange(settings.latent_size)
    return {
        "both": np.concatenate([selected_indices, latent_columns]),
        "features": selected_indices,
        "code": latent_columns,
    }[settings.tree_inputs]


def to_forest(booster: Booster, columns: np.ndarray) -> Forest:
    """Convert `booster`. `columns` maps each of its features to an input column."""
    dump = booster.dump_model()
    bias = np.zeros(dump["num_tree_per_iteration"], np.float32)
    trees = []
    nodes: list[list[Any]] = []
    for index, tree in enumerate(dump["tree_info"]):
        before = len(nodes)
        leftmost = _flatten_tree(tree["tree_structure"], nodes, set())
        if len(nodes) == before:
            bias[index % len(bias)] += leftmost
        else:
            trees.append((index % len(bias), len(nodes) - before))
    table = np.array(nodes, np.float64).reshape(-1, 4)
    rounded = table[:, 1:4].astype(np.float32)
    # Round thresholds down, so that a float32 input takes the same branch as in LightGBM.
    rounded[:, 0] = np.where(rounded[:, 0] > table[:, 1], np.nextafter(rounded[:, 0], -np.inf), rounded[:, 0])
    tested = columns[table[:, 0].astype(np.intp)].astype(np.uint32)
    return Forest(bias, np.array(trees, np.uint32).reshape(-1, 2), tested, rounded)


def _flatten_tree(node: dict[str, Any], nodes: list[list[Any]], used_values: set[np.float32]) -> np.float32:
    """Append the subtree `node` to `nodes` in preorder, make its leaves distinct, and return the leftmost."""
    if "leaf_value" in node:
        value = np.float32(node["leaf_value"])
        while value in used_values:
            value += max(np.spacing(abs(value)), np.float32(1e-9))
        used_values.add(value)
        return value
    entry = [node["split_feature"], node["threshold"]]
    nodes.append(entry)
    entry += (
        _flatten_tree(node["left_child"], nodes, used_values),
        _flatten_tree(node["right_child"], nodes, used_values),
    )
    return entry[2]
