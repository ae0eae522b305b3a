"""Fit the embedding with a metric loss.

Of two captures of one malware, the most similar pair of channels should lie above the threshold. The most similar
benign channel, and the most similar one of other malware, should lie below it. One weight is learned for each feature
and each type of token, and one factor for all flags and one for all quantities.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import numpy as np
lazy import torch

from sensord.detect.prototypes.descriptors import FEATURE_NAMES, FLAG_NAMES, QUANTITY_NAMES, TOKEN_NAMES, Descriptors
from sensord.detect.prototypes.embedding import (
    DIMENSION_FEATURES,
    Embedding,
    Vectors,
    compute_token_keys,
    expand_features,
)

TARGET_SIMILARITY, TEMPERATURE = 0.4, 0.05
PENALTY = 0.1  # on the squared log weights: there are few families, and without it bare channels come to match
FACTOR_PENALTY = 0.01
STEP_COUNT, LEARNING_RATE = 150, 0.05
# Too few reference families have a protocol of their own to learn these from. A program's keywords and field names are
# constant, whereas a length varies and a server's first bytes are often ciphertext. Any other prior weight is 1.
PRIOR_WEIGHTS = {"client_keyword": 3, "client_fields": 2, "client_length": 0.5, "server_keyword": 0.5}
_PAIRS_PER_BAG = 32
# For each weight, the index of its factor. That of the tokens and the private dimension is constant.
_FACTOR_INDICES = np.repeat(range(3), [len(FLAG_NAMES), len(QUANTITY_NAMES), len(TOKEN_NAMES) + 1])
_FEATURE_SUMS = np.eye(len(FEATURE_NAMES), dtype=np.float32)[DIMENSION_FEATURES]


class Sample(NamedTuple):
    """The channels of one capture: all of a benign one, or those that a lesson would store."""

    family: str  # empty if it is benign, or if the malware is unknown
    group: str  # see benchmarks/splits.py
    descriptors: Descriptors


def measure_rarities(samples: Sequence[Sample]) -> Embedding:
    """Return an embedding with the prior weights. A dimension's scale falls with the share of groups that use it."""
    groups: dict[str, list[Descriptors]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample.descriptors)
    merged = [*map(Descriptors.concatenate, groups.values())]
    dimension_counts = np.sum([(expand_features(each.features) > 0.5).any(0) for each in merged], axis=0)
    feature_counts = np.sum([each.features.any(0) for each in merged], axis=0)
    feature_counts[: len(FLAG_NAMES)] = len(merged)  # an absent flag is a value, and an absent quantity is missing
    keys = np.concatenate([np.unique(compute_token_keys(each.tokens)[each.tokens > 0]) for each in merged])
    keys, key_counts = np.unique(keys, return_counts=True)
    group_counts = np.sum([each.tokens.any(0) for each in merged], axis=0)

    def compute_rarity(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
        return (1 - np.log(counts.clip(1)) / np.log(totals + 2)).astype(np.float32)

    is_common = key_counts > 1
    return Embedding(
        compute_rarity(dimension_counts, feature_counts[DIMENSION_FEATURES]),
        np.sqrt([PRIOR_WEIGHTS.get(name, 1) for name in TOKEN_NAMES], dtype=np.float32),
        keys[is_common],
        compute_rarity(key_counts, group_counts[keys >> 32])[is_common],
        np.ones(1, np.float32),
    )


def _multiply_rows(first: Vectors, second: Vectors) -> np.ndarray:
    """Return what each feature and token adds to the dot product of row i of `first` and row i of `second`."""
    token_terms = first.token_values * second.token_values * (first.tokens == second.tokens)
    return np.hstack([first.dense * second.dense @ _FEATURE_SUMS, token_terms])


def _build_bag(
    base: Embedding, current: Embedding, first: Descriptors, second: Descriptors, unit: Vectors
) -> np.ndarray:
    """Return float32 [3, _PAIRS_PER_BAG, weight_count]: the terms of the dot product and of both squared lengths.

    The pairs are the most similar under `current`, in which `unit` is the embedding of `second`.
    """
    similarities = current.embed_channels(first).compute_similarities(unit).ravel()
    count = min(_PAIRS_PER_BAG, len(similarities))
    best = np.resize(np.argpartition(-similarities, count - 1)[:count], _PAIRS_PER_BAG)
    left, right = base.scale_channels(first[best // len(second)]), base.scale_channels(second[best % len(second)])
    return np.stack([_multiply_rows(left, right), _multiply_rows(left, left), _multiply_rows(right, right)])


def fit_embedding(malicious: Sequence[Sample], benign: Sequence[Sample]) -> Embedding:
    """Fit the weights twice: the second time on the pairs that the first weights make most similar."""
    base = current = measure_rarities([*malicious, *benign])
    negatives = Descriptors.concatenate([each.descriptors for each in benign])
    pairs = [(a, b) for a, b in permutations(malicious, 2) if a.family and a.family == b.family]
    families = [first.family for first, _ in pairs]
    pair_weights = np.array([families.count(name) ** -0.5 for name in families])
    for _ in range(2):
        unit = current.embed_channels(negatives)
        positive_bags = [
            _build_bag(base, current, a.descriptors, b.descriptors, current.embed_channels(b.descriptors))
            for a, b in pairs
        ]
        negative_bags = [_build_bag(base, current, each.descriptors, negatives, unit) for each in malicious]
        for sample in (each for each in malicious if each.family):
            others = [each.descriptors for each in malicious if each.family not in ("", sample.family)]
            rows = Descriptors.concatenate(others)
            negative_bags.append(_build_bag(base, current, sample.descriptors, rows, current.embed_channels(rows)))
        weights = _minimise_loss(np.stack(positive_bags), np.stack(negative_bags), pair_weights / pair_weights.sum())
        current = replace(
            base,
            dimension_scales=base.dimension_scales * np.sqrt(weights[DIMENSION_FEATURES]),
            token_scales=base.token_scales * np.sqrt(weights[len(FEATURE_NAMES) : -1]),
            private_weight=weights[-1:],
        )
    return current


def _minimise_loss(positive_bags: np.ndarray, negative_bags: np.ndarray, pair_weights: np.ndarray) -> np.ndarray:
    """Return the weights of the features, of the tokens and of the private dimension."""
    bags, positive_count = torch.from_numpy(np.concatenate([positive_bags, negative_bags])), len(positive_bags)
    log_weights = torch.zeros(len(FEATURE_NAMES) + len(TOKEN_NAMES) + 1, requires_grad=True)
    log_factors, factor_indices = torch.zeros(2, requires_grad=True), torch.from_numpy(_FACTOR_INDICES)
    optimiser = torch.optim.Adam([log_weights, log_factors], LEARNING_RATE)
    for _ in range(STEP_COUNT):
        weights = (log_weights + torch.cat([log_factors, torch.zeros(1)])[factor_indices]).exp()
        products, left, right = (bags @ weights[:-1]).unbind(1)
        similarities = (products / ((left + weights[-1]) * (right + weights[-1])).sqrt()).amax(1)
        scores = ((similarities - TARGET_SIMILARITY) / TEMPERATURE).sigmoid()  # bounded, as some pairs share nothing
        loss = ((1 - scores[:positive_count]) * torch.from_numpy(pair_weights)).sum() + scores[positive_count:].mean()
        optimiser.zero_grad()
        (loss + PENALTY * log_weights.square().sum() + FACTOR_PENALTY * log_factors.square().sum()).backward()
        optimiser.step()
    return weights.detach().numpy()
