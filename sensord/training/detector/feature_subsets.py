"""The feature subset of each per-class model.

A forest with access to all features overfits the training attacks. A subset gives only the inputs and their monotone
constraints: `+` if a larger value never lowers the score, `-` if it never raises it. Thresholds are learned.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from sensord.detect.schema import check_declared_features
from sensord.schema.families import get_family
from sensord.schema.features import ALL

FeatureSubset = dict[int, int]  # by column, the monotone constraint: 1, -1 or 0

_TRANSPORT = "is_tcp is_udp is_icmp is_arp to_group"
_PROTOCOLS = ("is_tcp", "is_udp", "is_icmp", "is_arp", "is_dns", "is_http", "is_ssl", "is_ssh")
check_declared_features(_PROTOCOLS)
_MAX_DISCRIMINATIVE_FEATURES = 10  # in an inferred subset
_RARE = 0.05  # the fraction of similar benign rows that may reach a discriminative feature's value


def assign_feature_subsets(
    family: str, attack: np.ndarray, benign: np.ndarray, names: Sequence[str]
) -> Iterator[tuple[np.ndarray, FeatureSubset]]:
    """Yield a row mask and a subset for each per-class model of `family`, with the features that are in `names`."""
    is_unassigned = np.ones(len(attack), bool)
    for subset_terms, flag in get_family(family).feature_subsets:
        check_declared_features([flag] if flag else [])
        if not flag or flag in names:
            is_member = is_unassigned & (attack[:, names.index(flag)] > 0.5) if flag else is_unassigned
            signs = {"+": 1, "-": -1}
            terms = {term.rstrip("+-"): signs.get(term[-1], 0) for term in f"{_TRANSPORT} {subset_terms}".split()}
            check_declared_features(terms)
            if is_member.any():
                yield is_member, {names.index(term): sign for term, sign in terms.items() if term in names}
            is_unassigned = is_unassigned & ~is_member
    if is_unassigned.any():
        yield is_unassigned, infer_feature_subset(attack, benign, names)


def select_similar_rows(attack: np.ndarray, benign: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the rows of `benign` that match the attack's protocol flags, as far as 100 rows remain."""
    for name in (name for name in _PROTOCOLS if name in names):
        column = names.index(name)
        fraction = (attack[:, column] > 0.5).mean()
        same = (benign[:, column] > 0.5) == (fraction > 0.5)
        if abs(fraction - 0.5) > 0.3 and same.sum() >= 100:
            benign = benign[same]
    return benign


def infer_feature_subset(attack: np.ndarray, benign: np.ndarray, names: Sequence[str]) -> FeatureSubset:
    """Return the flow-type flags, and the features in which `attack` exceeds almost all similar benign rows."""
    flags = [index for index, name in enumerate(names) if name in ALL and ALL[name].is_flow_type]
    baseline, typical = select_similar_rows(attack, benign, names), np.quantile(attack, 0.6, axis=0)
    reached = (baseline >= typical - 0.05).mean(0)
    order = np.lexsort([np.median(baseline, axis=0) - typical, reached.round(2)])
    discriminative_columns = [int(column) for column in order if reached[column] < _RARE][:_MAX_DISCRIMINATIVE_FEATURES]
    return dict.fromkeys(flags, 0) | dict.fromkeys(discriminative_columns, 1)
