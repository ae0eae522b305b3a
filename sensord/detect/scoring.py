"""The kernels that classify a matrix of raw features."""

from functools import lru_cache
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from sensord.detect.encoder import Encoder, encode_tile, scale_in_place
from sensord.detect.forest import RankBuffers, RankedForest, TreeClassifier, sum_tree_outputs
from sensord.detect.memory import Memory, find_nearest_prototypes
from sensord.jit import Array, jit_helper, kernel, prefetch_element
from sensord.jit.intrinsics import CACHE_LINE_BYTES
from sensord.jit.lanes import LANES, allocate_tiles, fill_tile, load_row, select_if_greater, store_row


class Predictions(NamedTuple):
    """Arrays with one element per row."""

    label: np.ndarray  # int32: an index into the model's classes; 0 is benign
    score: np.ndarray  # float32: the probability of not being benign
    slot: np.ndarray  # int32: the index of the nearest prototype
    similarity: np.ndarray  # float32: the cosine similarity to that prototype


class _Scratch(NamedTuple):
    inputs: np.ndarray  # a tile of scaled features and latent vectors
    hidden: np.ndarray
    nearest: np.ndarray
    margins: np.ndarray
    attacks: np.ndarray  # the inputs of attack rows, buffered until the multiclass forest has a full tile
    attack_rows: np.ndarray
    ranks: RankBuffers


def score_rows(
    encoder: Encoder,
    memory: Memory,
    trees: TreeClassifier,
    matrix: np.ndarray,
    columns: np.ndarray,
    flags: np.ndarray,
    compute_latent: bool,
) -> Predictions:
    """Classify each row of `matrix`, whose `columns` are the model's features.

    Rows with equal values in the columns `flags` (at most 8) share tiles, since they mostly take the same branches. The
    encoder and the memory are skipped unless `compute_latent` is true.
    """
    predictions = Predictions(*(np.zeros(len(matrix), key) for key in (np.int32, np.float32, np.int32, np.float32)))
    widths = (
        len(columns) + len(encoder.latent_bias),
        len(encoder.hidden_bias),
        max(len(forest.bias) for forest in trees),
    )
    scratch = _get_scratch(get_ident(), *widths)
    group_keys = np.empty(len(matrix), np.uint8)
    _compute_group_keys(matrix, flags, group_keys)
    order = group_keys.argsort(kind="stable")
    _score_rows(
        encoder,
        memory,
        *(forest.ranked for forest in trees),
        matrix,
        order,
        columns,
        compute_latent,
        scratch,
        predictions,
    )
    return predictions


@lru_cache(16)
def _get_scratch(thread: int, inputs: int, hidden: int, outputs: int) -> _Scratch:
    """Return buffers that are cached per `thread` and size."""
    tiles = map(allocate_tiles, (inputs, hidden, 3, outputs, inputs))
    return _Scratch._make([*tiles, np.empty(LANES, np.int64), RankBuffers.allocate_buffers(inputs)])


@kernel
def _compute_group_keys(matrix: Array, flags: Array, group_keys: Array) -> None:
    """Pack the columns `flags` (uint32) of the float32 `matrix` into the bits of `group_keys`, uint8 [row_count]."""
    for row in range(len(matrix)):
        key = 0
        for column in flags:
            key = 2 * key + (matrix[row, column] > 0.5)
        group_keys[row] = key


@jit_helper(forceinline=True)
def _compute_max_margin(margins: Array, first: int, end: int, best: Any) -> Any:
    """Return the lane-wise maximum of `best` and `margins[first:end]`; `margins` is float32 [output_count, LANES]."""
    for output in range(first, end):
        margin = load_row(margins, output)
        best = select_if_greater(margin, best, margin, best)
    return best


@jit_helper
def _compute_attack_margins(binary: RankedForest, incremental: RankedForest, scratch: _Scratch) -> None:
    """Write the attack log-odds of the tile `scratch.inputs` to `scratch.margins[0]`."""
    margins = scratch.margins
    sum_tree_outputs(binary, scratch.inputs, scratch.ranks, margins)
    log_odds = load_row(margins, 0)
    if len(binary.bias) > 1:
        log_odds = log_odds + _compute_max_margin(margins, 2, len(binary.bias), load_row(margins, 1))
    if len(incremental.bias):
        sum_tree_outputs(incremental, scratch.inputs, scratch.ranks, margins)
        log_odds = _compute_max_margin(margins, 0, len(incremental.bias), log_odds)
    store_row(margins, 0, log_odds)


@jit_helper
def _classify_attacks(multiclass: RankedForest, scratch: _Scratch, count: int, labels: Array) -> None:
    """Write the classes of the first `count` lanes of `scratch.attacks` to `labels`, int32 [row_count]."""
    margins = scratch.margins
    sum_tree_outputs(multiclass, scratch.attacks, scratch.ranks, margins)
    for lane in range(count):
        best = 0
        for output in range(1, len(multiclass.bias)):
            if margins[output, lane] > margins[best, lane]:
                best = output
        labels[scratch.attack_rows[lane]] = best + 1


@kernel
def _score_rows(
    encoder: Encoder,
    memory: Memory,
    binary: RankedForest,
    multiclass: RankedForest,
    incremental: RankedForest,
    matrix: Array,
    order: Array,
    columns: Array,
    compute_latent: bool,
    scratch: _Scratch,
    predictions: Predictions,
) -> None:
    """Fill `predictions` for `matrix`, float32 [row_count, column_count].

    `order`, int64 [row_count], gives the processing order. `columns`, uint32 [feature_count], selects the features.
    """
    inputs, nearest, attacks = scratch.inputs, scratch.nearest, scratch.attacks
    pending_count = 0
    for first in range(0, len(matrix), LANES):
        rows = order[first : first + LANES]
        fill_tile(inputs, matrix, rows, columns)
        scale_in_place(inputs[: len(columns)])
        if compute_latent:
            encode_tile(encoder, inputs, scratch.hidden)
            find_nearest_prototypes(memory.prototypes, inputs[len(columns) :], nearest)
            for lane, row in enumerate(rows):
                predictions.slot[row] = nearest[0, lane]
                predictions.similarity[row] = nearest[1, lane] / np.sqrt(nearest[2, lane])
        _compute_attack_margins(binary, incremental, scratch)
        for lane, row in enumerate(rows):
            upcoming = matrix[order[min(first + LANES + lane, len(order) - 1)]]
            for column in range(0, len(upcoming), CACHE_LINE_BYTES // 4):
                prefetch_element(upcoming, column)
            predictions.score[row] = np.float32(1) / (np.float32(1) + np.exp(-scratch.margins[0, lane]))
        for lane, row in enumerate(rows):  # a second pass, since `_classify_attacks` overwrites the margins
            prototype_index = predictions.slot[row]
            if predictions.score[row] <= 0.5:
                predictions.label[row] = 0
            elif predictions.similarity[row] >= memory.min_similarity[prototype_index]:  # early exit
                predictions.label[row] = memory.labels[prototype_index]
            else:
                for column in range(len(inputs)):
                    attacks[column, pending_count] = inputs[column, lane]
                scratch.attack_rows[pending_count] = row
                pending_count += 1
                if pending_count == LANES:
                    _classify_attacks(multiclass, scratch, pending_count, predictions.label)
                    pending_count = 0
    if pending_count:
        _classify_attacks(multiclass, scratch, pending_count, predictions.label)
