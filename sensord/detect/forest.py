"""Boosted trees, evaluated for one tile of rows at a time.

All rows visit a tree's nodes together, in preorder, without branching. A row's state is the leftmost leaf that it can
still reach. A node moves each row whose state is the node's leftmost leaf, and whose input exceeds the threshold, to
the leftmost leaf of the right child. Leaves are stored as their values, which are distinct within a tree.

For scoring, each input is replaced by its *rank*, the number of its thresholds that it exceeds, and each leaf by an
index. Both fit in 16 bits, so an instruction processes twice as many rows, with identical results. A split on which all
rows of a tile agree, as in a flood, is evaluated once.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sensord.jit import Array, jit_helper, kernel, lanes, vectors
from sensord.jit.lanes import LANES, PERMUTE_WIDTH, allocate_tiles, broadcast_float, load_row, store_row

MAX_RANK = np.iinfo(np.int16).max  # limits the thresholds of one input and the leaves of one tree


class RankedForest(NamedTuple):
    """A forest in the layout that the kernels read."""

    bias: np.ndarray
    trees: np.ndarray  # int64 [tree_count, 3]: output index, end index in `nodes`, end index in `leaves`
    columns: np.ndarray
    nodes: np.ndarray  # int16 [node_count, 4]: rank, leftmost leaf, right child's leftmost leaf, right child's offset
    leaves: np.ndarray  # float32 [row_count, PERMUTE_WIDTH]: each tree starts a new row
    thresholds: np.ndarray  # float32: grouped by input, ascending
    threshold_offsets: np.ndarray  # uint32 [input_count + 1]: each input's start index in `thresholds`


class _ForestArrays(NamedTuple):
    bias: np.ndarray  # float32 [output_count]
    trees: np.ndarray  # uint32 [tree_count, 2]: output index, node count (at least 1)
    columns: np.ndarray  # uint32 [node_count]: the input on which each node splits
    nodes: np.ndarray  # float32 [node_count, 3]: threshold, leftmost leaf, right child's leftmost leaf


class Forest(_ForestArrays):
    @classmethod
    def from_bias(cls, bias: np.ndarray) -> Forest:
        """Return a forest without trees, whose outputs are the constants `bias`."""
        no_trees = np.zeros((0, 2), np.uint32), np.zeros(0, np.uint32), np.zeros((0, 3), np.float32)
        return cls(bias.astype(np.float32), *no_trees)

    @classmethod
    def concatenate_outputs(cls, forests: Sequence[Forest]) -> Forest:
        """Return one forest whose outputs are those of all `forests`, in order."""
        output_offsets = np.cumsum([0, *(len(forest.bias) for forest in forests)])
        shifted = [
            f._replace(trees=f.trees + np.array([offset, 0], np.uint32))
            for f, offset in zip(forests, output_offsets, strict=False)
        ]
        return cls(*map(np.concatenate, zip(cls.from_bias(np.zeros(0)), *shifted, strict=True)))

    def scale_outputs(self, factor: float) -> Forest:
        """Multiply all outputs by `factor`, which must be a power of two so that a tree's leaves stay distinct."""
        return self._replace(
            bias=self.bias * np.float32(factor), nodes=self.nodes * np.array([1, factor, factor], np.float32)
        )

    @cached_property
    def ranked(self) -> RankedForest:
        node_counts = self.trees[:, 1].astype(np.intp)
        root_indices = np.cumsum(node_counts) - node_counts
        tree_indices = np.repeat(np.arange(len(node_counts)), node_counts)
        thresholds, left_values, right_values = self.nodes.T

        # Leaf 0 is the root's leftmost. Leaf n is the leftmost of the right child of the tree's n-th node.
        right_leaves = np.arange(len(tree_indices)) - root_indices[tree_indices] + 1
        left_keys = _pack_pairs(tree_indices, left_values)
        right_keys = _pack_pairs(tree_indices, right_values)
        order = np.argsort(right_keys)
        # A node's ancestor here is the one whose right child has the same leftmost leaf. Nodes with leaf 0 have none.
        ancestors = order[np.searchsorted(right_keys, left_keys, sorter=order) % max(len(tree_indices), 1)]
        has_ancestor = right_keys[ancestors] == left_keys
        left_leaves = np.where(has_ancestor, right_leaves[ancestors], 0)
        right_offsets = np.full(len(tree_indices), MAX_RANK)  # past all nodes if the right child is a leaf
        distances = (right_leaves - right_leaves[ancestors])[has_ancestor].clip(1)
        np.minimum.at(right_offsets, ancestors[has_ancestor], distances)

        row_counts = node_counts // PERMUTE_WIDTH + 1
        leaf_offsets = (np.cumsum(row_counts) - row_counts) * PERMUTE_WIDTH
        leaves = np.zeros(row_counts.sum() * PERMUTE_WIDTH, np.float32)
        leaves[leaf_offsets] = left_values[root_indices]
        leaves[leaf_offsets[tree_indices] + right_leaves] = right_values

        splits, split_indices = np.unique(_pack_pairs(self.columns, thresholds), return_inverse=True)
        threshold_offsets = np.cumsum([0, *np.bincount(splits.real.astype(np.intp))])
        ranks = split_indices - threshold_offsets[self.columns]
        return RankedForest(
            self.bias,
            np.column_stack([self.trees[:, 0], np.cumsum(node_counts), np.cumsum(row_counts)]),
            self.columns,
            np.column_stack([ranks, left_leaves, right_leaves, right_offsets]).astype(np.int16),
            leaves.reshape(-1, PERMUTE_WIDTH),
            splits.imag.astype(np.float32),
            threshold_offsets.astype(np.uint32),
        )

    def compute_margins(self, inputs: np.ndarray) -> np.ndarray:
        """Return the raw outputs, float32 [row_count, output_count], bit-identical to those that scoring computes."""
        margins = np.empty((len(inputs), len(self.bias)), np.float32)
        columns = np.arange(inputs.shape[1], dtype=np.uint32)
        inputs = np.ascontiguousarray(inputs, np.float32)
        tiles = allocate_tiles(len(columns)), RankBuffers.allocate_buffers(len(columns)), allocate_tiles(len(self.bias))
        _compute_row_margins(self.ranked, inputs, np.arange(len(inputs)), columns, *tiles, margins)
        return margins


def _pack_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the pairs (first, second) as complex numbers, which NumPy sorts lexicographically."""
    return np.column_stack([first, second]).astype(np.float64).view(np.complex128)[:, 0]


class TreeClassifier(NamedTuple):
    """The classifier of Memory-LGBM. Each forest's inputs are the scaled features, followed by the latent vector."""

    binary: Forest  # the attack log-odds are output 0 plus the maximum of the per-class outputs, if any
    multiclass: Forest  # one output per attack class; evaluated only for rows that `binary` classifies as attacks
    # Per-class models from lessons. The final log-odds are the maximum of these outputs and those of `binary`.
    incremental: Forest = Forest.from_bias(np.zeros(0))

    def compute_attack_margins(self, inputs: np.ndarray) -> np.ndarray:
        margins = self.binary.compute_margins(inputs)
        return margins[:, 0] + (margins[:, 1:].max(1) if margins.shape[1] > 1 else 0)


class RankBuffers(NamedTuple):
    """Scratch space for the ranks of one tile."""

    tile: np.ndarray
    extremes: np.ndarray  # int16 [input_count, 2]: the minimum and maximum rank in `tile`

    @classmethod
    def allocate_buffers(cls, input_count: int) -> RankBuffers:
        return cls(allocate_tiles(input_count, dtype=np.int16), np.zeros((input_count, 2), np.int16))


@jit_helper(forceinline=True)
def _rank_inputs(forest: RankedForest, tile: Array, ranks: RankBuffers) -> None:
    """Write the rank of each value of `tile`, float32 [input_count, LANES], to `ranks`."""
    for column in range(len(forest.threshold_offsets) - 1):
        thresholds = forest.thresholds[forest.threshold_offsets[column] : forest.threshold_offsets[column + 1]]
        value = lanes.select_if_greater(
            load_row(tile, column), -np.inf, load_row(tile, column), -np.inf
        )  # NaN exceeds nothing
        min_value, max_value, lowest, highest = vectors.min_lanes(value), vectors.max_lanes(value), 0, len(thresholds)
        while lowest < highest and min_value > thresholds[lowest]:
            lowest += 1
        while lowest < highest and max_value <= thresholds[highest - 1]:
            highest -= 1
        rank = broadcast_float(lowest)
        for passed in range(lowest, highest):
            rank = lanes.select_if_greater(value, thresholds[np.uint64(passed)], passed + 1, rank)
        store_row(ranks.tile, column, lanes.to_int16(rank))
        ranks.extremes[column, 0], ranks.extremes[column, 1] = lowest, highest


@jit_helper(forceinline=True)
def _descend_tree(forest: RankedForest, node_index: int, end: int, extremes: Array) -> tuple[int, int, int]:
    """Follow a tree while all rows take the same branch. `extremes` is that of `RankBuffers`.

    Return the start and end index of the nodes of the subtree reached, and its leftmost leaf.
    """
    leaf = 0
    while node_index < end:
        node, column = forest.nodes[np.uint64(node_index)], forest.columns[np.uint64(node_index)]
        if extremes[column, 0] > node[0]:
            node_index, leaf = min(node_index + node[3], end), node[2]
        elif extremes[column, 1] <= node[0]:
            node_index, end = node_index + 1, min(node_index + node[3], end)
        else:
            break
    return node_index, end, leaf


@jit_helper
def sum_tree_outputs(forest: RankedForest, tile: Array, ranks: RankBuffers, margins: Array) -> None:
    """Write each output's sum for `tile`, float32 [input_count, LANES], to `margins`, float32 [output_count, LANES]."""
    _rank_inputs(forest, tile, ranks)
    for output in range(len(forest.bias)):
        store_row(margins, output, broadcast_float(forest.bias[output]))
    first_node = first_row = 0
    for tree in range(len(forest.trees)):
        output, end_node, end_row = forest.trees[tree, 0], forest.trees[tree, 1], forest.trees[tree, 2]
        start, end, leftmost = _descend_tree(forest, first_node, end_node, ranks.extremes)
        leaf_values = broadcast_float(forest.leaves[first_row + leftmost // PERMUTE_WIDTH, leftmost % PERMUTE_WIDTH])
        if start < end:
            leaf = lanes.to_int16(broadcast_float(leftmost))
            for node_index in range(np.uint64(start), np.uint64(end)):
                threshold_rank, left_leaf, right_leaf = (
                    forest.nodes[node_index, 0],
                    forest.nodes[node_index, 1],
                    forest.nodes[node_index, 2],
                )
                leaf = lanes.advance_nodes(
                    leaf, left_leaf, load_row(ranks.tile, forest.columns[node_index]), threshold_rank, right_leaf
                )
            for row in range(first_row, end_row):
                leaf_values = lanes.gather_values(
                    forest.leaves, row, leaf, (row - first_row) * PERMUTE_WIDTH, leaf_values
                )
        store_row(margins, output, leaf_values + load_row(margins, output))
        first_node, first_row = end_node, end_row


@kernel
def _compute_row_margins(
    forest: RankedForest,
    inputs: Array,
    rows: Array,
    columns: Array,
    tile: Array,
    ranks: RankBuffers,
    sums: Array,
    margins: Array,
) -> None:
    """Evaluate `inputs`, float32 [row_count, input_count], into `margins`, float32 [row_count, output_count].

    `rows` (int64) and `columns` (uint32) index `inputs`. `tile`, `ranks` and `sums` are scratch space.
    """
    for first in range(0, len(inputs), LANES):
        lanes.fill_tile(tile, inputs, rows[first:], columns)
        sum_tree_outputs(forest, tile, ranks, sums)
        lanes.drain_tile(sums, margins, first)
