"""Boosted trees over byte-sized features, stored as complete binary trees and evaluated without LightGBM."""

from typing import NamedTuple

import numpy as np


class Trees(NamedTuple):
    """Node 1 is a tree's root, and node `n` leads to `2n`, or to `2n + 1` if its feature exceeds its limit."""

    feature: np.ndarray
    limit: np.ndarray
    leaf: np.ndarray

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the leaf sum of each of `rows` (uint8 [row, feature])."""
        trees, nodes = np.arange(len(self.leaf)), np.ones((len(rows), len(self.leaf)), np.int64)
        while nodes[0, 0] < self.leaf.shape[1]:
            nodes = 2 * nodes + (np.take_along_axis(rows, self.feature[trees, nodes], 1) > self.limit[trees, nodes])
        return self.leaf[trees, nodes - self.leaf.shape[1]].sum(1)
