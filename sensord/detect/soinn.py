"""The classifier of SOINN and Deep-SOINN: nearest-node classification in the latent space."""

from typing import NamedTuple

import numpy as np

from sensord.jit import Array, kernel
from sensord.jit.lanes import (
    LANES,
    allocate_tiles,
    broadcast_float,
    drain_tile,
    fill_tile,
    load_row,
    multiply_add,
    select_if_greater,
    store_row,
)

_MAX_DISTANCE = 1e6  # the squared distance to a class that has no node
_MAX_DISTANCE_GAP = 12.0  # distance gaps in the second layer's inputs are clamped to this


class Layer(NamedTuple):
    nodes: np.ndarray  # float32 [node_count, input_count]
    labels: np.ndarray  # int32 [node_count]

    @classmethod
    def create_empty(cls, input_count: int) -> Layer:
        return cls(np.zeros((0, input_count), np.float32), np.zeros(0, np.int32))

    def compute_distances(self, points: np.ndarray, class_count: int) -> np.ndarray:
        """Return the squared distance to each class's nearest node, float32 [row_count, class_count]."""
        distances = np.empty((len(points), class_count), np.float32)
        columns = np.arange(points.shape[1], dtype=np.uint32)
        points = np.ascontiguousarray(points, np.float32)
        _compute_distances(
            self,
            points,
            np.arange(len(points)),
            columns,
            allocate_tiles(len(columns)),
            allocate_tiles(class_count),
            distances,
        )
        return distances

    def compute_outputs(self, latent_vectors: np.ndarray, class_count: int) -> np.ndarray:
        """Return the second layer's inputs: the latent vector, and each class's distance minus the smallest one."""
        distances = self.compute_distances(latent_vectors, class_count)
        return np.hstack(
            [latent_vectors, np.minimum(distances - distances.min(1, keepdims=True), _MAX_DISTANCE_GAP) / 4]
        )


class Topology(NamedTuple):
    first: Layer
    second: Layer  # has nodes only in Deep-SOINN

    def classify_vectors(self, latent_vectors: np.ndarray, class_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's class index, and a score that exceeds 0.5 if the nearest node is an attack's."""
        if len(self.second.nodes):
            distances = self.second.compute_distances(
                self.first.compute_outputs(latent_vectors, class_count), class_count
            )
        else:
            distances = self.first.compute_distances(latent_vectors, class_count)
        distance_gap = distances[:, 0] - distances[:, 1:].min(1, initial=_MAX_DISTANCE)
        return distances.argmin(1).astype(np.int32), (1 + np.tanh(distance_gap / 2)) / 2


@kernel
def _compute_distances(
    layer: Layer, points: Array, rows: Array, columns: Array, tile: Array, nearest: Array, distances: Array
) -> None:
    """Fill `distances`, float32 [row_count, class_count], for `points`, float32 [row_count, input_count].

    `rows` (int64) and `columns` (uint32) index `points`. `tile` and `nearest` are scratch tiles.
    """
    for first in range(0, len(points), LANES):
        fill_tile(tile, points, rows[first:], columns)
        for label in range(len(nearest)):
            store_row(nearest, label, broadcast_float(_MAX_DISTANCE))
        for node in range(len(layer.nodes)):
            squared_distance = broadcast_float(0.0)
            for column in range(len(columns)):
                difference = multiply_add(load_row(tile, column), -1.0, layer.nodes[node, column])
                squared_distance = multiply_add(difference, difference, squared_distance)
            best = load_row(nearest, layer.labels[node])
            store_row(nearest, layer.labels[node], select_if_greater(best, squared_distance, squared_distance, best))
        drain_tile(nearest, distances, first)
