"""Logistic regression on character n-grams, which tells generated domain names from chosen ones."""

from collections.abc import Sequence

import numpy as np
lazy from scipy.sparse import csr_array
lazy from sklearn.linear_model import LogisticRegression

from sensord.channels import names

_PREFIXES = "www", "mail"


def _list_indices(domain: str) -> np.ndarray:
    labels = domain.split(".")
    label = labels[labels[0] in _PREFIXES and len(labels) > 2][: names.MAX_LABEL_BYTES].encode("ascii", "replace")
    indices = np.empty(3 * len(label) + 4, np.int64)
    names.list_weight_indices(np.frombuffer(bytearray(label), np.uint8), indices)
    return indices


def fit_name_weights(generated: Sequence[str], ordinary: Sequence[str]) -> np.ndarray:
    """Return float16 [NAME_WEIGHT_COUNT] for `names.score_label`."""
    rows = [*map(_list_indices, [*generated, *ordinary])]
    indices, offsets = np.concatenate(rows).astype(np.int32), np.cumsum([0, *map(len, rows)], dtype=np.int32)
    matrix = csr_array((np.ones(len(indices)), indices, offsets), (len(rows), names.NAME_WEIGHT_COUNT))
    regression = LogisticRegression(alpha=10, max_iter=1000, tol=1e-3).fit(
        matrix, np.arange(len(rows)) < len(generated)
    )
    weights = regression.coef_[0].copy()
    weights[names.NGRAM_BUCKETS :] += regression.intercept_[0]
    return weights.astype(np.float16)
