"""Describe the byte offsets that could identify the type of a binary message.

A candidate's features measure how its equality over message pairs correlates with their similarity in other respects.
The network reads these. Boosted trees, which select the key, also read statistics of the candidate's values.
"""

import numpy as np

from sensord.inference.messages import Messages
from sensord.inference.profile import Framing
from sensord.inference.segmentation import tlv
from sensord.inference.segmentation.statistics import Groups, is_printable

HEADER_BYTES = 64
MAX_CANDIDATES = 20
MAX_TYPE_COUNT = 64
SAMPLE_SIZE, COLUMN_SAMPLE_SIZE = 96, 512
CORRELATION_COUNT = 11
FEATURE_COUNT = 2 * CORRELATION_COUNT + 2


def list_candidates(messages: Messages, roles: np.ndarray, framing: Framing | None) -> list[int]:
    """Return the offsets with few distinct values, in the header or at the first value of a TLV sequence."""
    values = messages.position[roles == tlv.VALUE]
    first_value = [int(values.min())] if len(values) else []
    columns = np.array(sorted({*range(HEADER_BYTES), *first_value}))
    sample = messages.select_messages(messages.sample_indices(4096))
    prefixes = np.sort(sample.get_prefixes(columns[-1] + 1)[:, columns], 0)
    distinct_counts = (np.diff(prefixes, axis=0, prepend=-1) > 0).sum(0)
    is_candidate = (distinct_counts >= 2) & (distinct_counts <= min(MAX_TYPE_COUNT, len(sample) / 2.5))
    is_candidate &= (prefixes >= 0).mean(0) > 0.7
    if framing:
        is_candidate[framing.offset : framing.offset + framing.size] = False
    offsets = columns[is_candidate].tolist()
    return sorted({*offsets[:MAX_CANDIDATES], *(offset for offset in first_value if offset in offsets)})


def compute_candidate_features(messages: Messages, offsets: list[int]) -> np.ndarray:
    """Return uint8 [FEATURE_COUNT, offset], up to one offset beyond the last candidate. Other offsets have zeros."""
    table = np.zeros((FEATURE_COUNT, max(offsets, default=0) + 2), np.uint8)
    if not offsets:
        return table
    sample = messages.select_messages(messages.sample_indices(SAMPLE_SIZE))
    left, right = np.triu_indices(len(sample), 1)
    prefixes = sample.get_prefixes(max(HEADER_BYTES, offsets[-1] + 1)).astype(np.int16)
    is_equal, is_zero = prefixes[left] == prefixes[right], prefixes[:, :HEADER_BYTES] == 0
    agreement = is_equal[:, offsets].T
    same_flow = sample.flow[left] == sample.flow[right]
    same_direction = sample.to_server[left] == sample.to_server[right]
    similarity = np.array(
        [
            sample.lengths[left] == sample.lengths[right],
            -np.abs(np.log(sample.lengths[left] / sample.lengths[right])),
            np.count_nonzero(is_equal[:, :HEADER_BYTES], 1),
            np.count_nonzero(is_zero[left] == is_zero[right], 1),
            same_flow,
            same_direction,
        ]
    )
    correlations = np.vstack(
        [
            _compute_correlations(similarity, agreement),
            _compute_correlations(similarity[:4, same_direction], agreement[:, same_direction]),
            _compute_correlations(similarity[:1, ~same_flow], agreement[:, ~same_flow]),
        ]
    )
    best = correlations.max(1, keepdims=True)
    max_earlier_correlation = np.tril(_compute_correlations(agreement, agreement), -1).max(1)
    rows = 64 + 190 * correlations, 254 + 400 * (correlations - best), 254 * max_earlier_correlation
    table[:, offsets] = np.vstack([*rows, 254 / np.arange(1, len(offsets) + 1)]).clip(0, 255)
    return table


def build_candidate_rows(messages: Messages, offsets: list[int], table: np.ndarray) -> np.ndarray:
    """Return the trees' features, uint8 [candidate, feature]. `table` is from `compute_candidate_features`."""
    correlations = table[:CORRELATION_COUNT, offsets].astype(np.int64)
    best_earlier = np.maximum.accumulate(np.pad(correlations, ((0, 0), (1, 0)))[:, :-1], 1)
    pair_count = (len(messages) + 1) // 2  # pairs are sampled, so that requests keep their responses
    pairs = np.unique(np.linspace(0, pair_count - 1, COLUMN_SAMPLE_SIZE // 2).astype(np.int64))
    indices = np.argsort(messages.flow, kind="stable")[
        np.unique((2 * pairs[:, None] + [0, 1]).clip(max=len(messages) - 1))
    ]
    columns = _compute_column_features(messages.select_messages(indices), np.array(offsets))
    rows = np.vstack([table[:, offsets], 127 + correlations - best_earlier, *columns]).T
    return rows.clip(0, 254).astype(np.uint8, order="C")


def _compute_entropies(columns: np.ndarray) -> np.ndarray:
    """Return the entropy of each column of `columns` (int [row, column]), in bits."""
    column_indices = np.arange(columns.size) % columns.shape[1]
    groups = Groups(columns.ravel() << 8 | column_indices)
    probabilities = groups.sizes / max(len(columns), 1)
    return np.bincount(column_indices[groups.first_indices], -probabilities * np.log2(probabilities), columns.shape[1])


def _compute_explained_entropies(values: np.ndarray, conditions: np.ndarray) -> np.ndarray:
    """Return the fraction of the entropy of each column of `values` that the same column of `conditions` explains."""
    entropies = _compute_entropies(values)
    shared = entropies + _compute_entropies(conditions) - _compute_entropies(values << 9 | conditions)
    return shared / (entropies + 0.05)


def _compute_column_features(messages: Messages, offsets: np.ndarray) -> list[np.ndarray]:
    """Return statistics of the bytes at `offsets`. `messages` is sorted by flow."""
    prefixes = messages.get_prefixes(offsets[-1] + 2) + 1  # 0 for a missing byte
    columns, lengths, is_request = prefixes[:, offsets], messages.lengths[:, None], messages.to_server
    entropies, length_entropy = _compute_entropies(columns), _compute_entropies(lengths)
    side_entropies = np.array([_compute_entropies(columns[is_request == side]) for side in (False, True)])
    answered = np.flatnonzero((np.diff(messages.flow) == 0) & is_request[:-1] & ~is_request[1:])
    requests, responses = columns[answered], columns[answered + 1]
    order = np.lexsort((is_request, messages.flow))
    steps = np.diff(columns[order], axis=0)[np.diff(messages.flow[order]) == 0]
    counts = np.bincount((columns + 257 * np.arange(len(offsets))).ravel(), minlength=257 * len(offsets)).reshape(
        -1, 257
    )
    distinct_counts, flows = np.count_nonzero(counts, 1), Groups(messages.flow).group_ids[:, None]
    masks = columns == 1, columns == 0, is_printable(columns - 1), columns % 2 == 1, requests == responses, steps == 0
    return [
        40 * np.vstack([entropies, side_entropies, side_entropies.min(0), np.ptp(side_entropies, 0)]),
        *(
            254 * _compute_explained_entropies(lengths[is_request == side], columns[is_request == side])
            for side in (0, 1)
        ),
        254 * _compute_explained_entropies(responses, requests),
        254 * _compute_explained_entropies(requests, responses),
        *(254 * mask.sum(0) / max(len(mask), 1) for mask in (*masks, steps == 1)),
        np.vstack([254 * (counts == 1).sum(1) / distinct_counts, 254 * counts.max(1) / len(columns)]),
        np.vstack([columns.max(0), offsets, 4 * distinct_counts]),
        np.where(offsets > 0, 40 * _compute_entropies(prefixes[:, offsets - 1]), 254),
        40 * _compute_entropies(prefixes[:, offsets + 1]),
        127 + 40 * (_compute_entropies(lengths - columns) - length_entropy),
        127 + 40 * (_compute_entropies(lengths << 9 | columns) - length_entropy),
        127 + 40 * (_compute_entropies(flows << 9 | columns) - _compute_entropies(flows) - entropies),
    ]


def _compute_correlations(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    def standardize_rows(table: np.ndarray) -> np.ndarray:
        centred = table.astype(np.float32, order="C")
        centred -= centred.sum(1, keepdims=True) / max(table.shape[1], 1)
        return centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-9)

    return np.einsum("ap,bp->ab", standardize_rows(rows), standardize_rows(others))  # BLAS would wake threads
