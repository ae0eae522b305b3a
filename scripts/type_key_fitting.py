"""Fit the boosted trees that score how well each candidate offset divides binary messages into their types."""

import lightgbm
import numpy as np

from benchmarks.protocols_corpus import to_messages
from sensord.inference import framing
from sensord.inference.segmentation import tlv, type_key
from sensord.inference.segmentation.trees import Trees

PARAMETERS = {"objective": "l2", "num_iterations": 250, "learning_rate": 0.05, "max_depth": 4, "num_leaves": 16}
PARAMETERS |= {"feature_fraction": 0.3, "min_data_in_leaf": 30, "extra_trees": True, "max_bin": 31}
PARAMETERS |= {"num_threads": 1, "verbose": -1, "deterministic": True}


def compute_v_measure(labels, other_labels):
    """Return scikit-learn's `v_measure_score` of two sequences, without its slow input checks."""

    def compute_entropy(values):
        probabilities = np.unique_counts(values).counts / len(values)
        return -(probabilities * np.log(probabilities)).sum()

    labels, other_labels = (np.unique_inverse(values).inverse_indices for values in (labels, other_labels))
    return 2 - 2 * compute_entropy(labels << 16 | other_labels) / (
        compute_entropy(labels) + compute_entropy(other_labels)
    )


def build_key_examples(rows, weight):
    """Return the features, targets and weights of the candidates in `rows`, or None if there is no choice to learn."""
    payloads = to_messages(rows)
    length_field = framing.find_framing(payloads)
    messages = framing.split_frames(payloads, length_field)[0]
    types = np.unique_inverse([row["type"] for row in rows]).inverse_indices
    offsets = type_key.list_candidates(messages, tlv.assign_tlv_roles(messages), length_field)
    if not types.any() or not offsets:
        return None
    features = type_key.build_candidate_rows(messages, offsets, type_key.compute_candidate_features(messages, offsets))
    prefixes = payloads.get_prefixes(offsets[-1] + 1) + 1
    quality = np.array([compute_v_measure(types, prefixes[:, offset]) for offset in offsets])
    return features, (quality / max(quality.max(), 0.01)) ** 8, weight * np.where(quality == quality.max(), 3, 1)


def fit_key_trees(examples):
    features, targets, weights = map(np.concatenate, zip(*examples, strict=True))
    booster = lightgbm.train(PARAMETERS, lightgbm.Dataset(features, targets, weight=weights))
    dumped = booster.dump_model()["tree_info"]
    shape = len(dumped), 2 ** PARAMETERS["max_depth"]
    trees = Trees(np.zeros(shape, np.uint16), np.full(shape, 255, np.uint8), np.zeros(shape, np.float32))

    def fill_node(tree, node, source):
        if node >= shape[1]:
            trees.leaf[tree, node - shape[1]] = source["leaf_value"]
        elif "leaf_value" in source:
            fill_node(tree, 2 * node, source)
        else:
            trees.feature[tree, node], trees.limit[tree, node] = source["split_feature"], int(source["threshold"])
            fill_node(tree, 2 * node, source["left_child"])
            fill_node(tree, 2 * node + 1, source["right_child"])

    for tree, source in enumerate(dumped):
        fill_node(tree, 1, source["tree_structure"])
    assert np.allclose(trees.score_rows(features[:500]), booster.predict(features[:500]), atol=1e-4)
    return trees
