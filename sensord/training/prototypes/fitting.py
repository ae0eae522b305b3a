"""Fit the bundled memory on labelled channels."""

from collections.abc import Sequence

import numpy as np

from sensord.detect.prototypes.descriptors import IDENTIFYING_TOKENS, TOKEN_NAMES, Descriptors
from sensord.detect.prototypes.embedding import Embedding, compute_token_keys, select_leaders
from sensord.detect.prototypes.shipped import ShippedMemory
from sensord.training.prototypes.metric import Sample, fit_embedding

BENIGN_TAU, MAX_BENIGN_PROTOTYPES = 0.85, 3000
_UNMATCHED_TOKEN = 2  # real tokens are odd


def _remove_identifiers(embedding: Embedding, descriptors: Descriptors) -> Descriptors:
    """Replace each identifying token that only one group has."""
    is_rare = ~np.isin(compute_token_keys(descriptors.tokens), embedding.common_keys) & (descriptors.tokens > 0)
    is_removed = is_rare & np.isin(TOKEN_NAMES, IDENTIFYING_TOKENS)
    return Descriptors(descriptors.features, np.where(is_removed, np.uint32(_UNMATCHED_TOKEN), descriptors.tokens))


def build_memory(embedding: Embedding, malicious: Sequence[Sample], benign: Sequence[Sample]) -> ShippedMemory:
    rows = Descriptors.concatenate([each.descriptors for each in benign])
    rows = rows[select_leaders(embedding.embed_channels(rows), BENIGN_TAU, MAX_BENIGN_PROTOTYPES)]
    named = [each for each in malicious if each.family]
    malware = Descriptors.concatenate([each.descriptors for each in named])
    names = tuple(each.family for each in named for _ in range(len(each.descriptors)))
    return ShippedMemory(
        embedding, _remove_identifiers(embedding, rows), _remove_identifiers(embedding, malware), names
    )


def fit_memory(malicious: Sequence[Sample], benign: Sequence[Sample]) -> ShippedMemory:
    return build_memory(fit_embedding(malicious, benign), malicious, benign)
