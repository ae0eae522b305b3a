"""The prototype memory: unit vectors in the latent space, matched by cosine similarity."""

from typing import NamedTuple

import numpy as np

from sensord.jit import Array, jit_helper, kernel
from sensord.jit.lanes import broadcast_float, load_row, multiply_add, select_if_greater, store_row

TAU = 0.85  # a latent vector with a lower similarity to every prototype is novel
ALPHA = 0.9  # the weight of the old prototype in a moving-average update
UNREACHABLE_SIMILARITY = 2.0  # above any cosine similarity


class Memory(NamedTuple):
    prototypes: np.ndarray  # float32 [prototype_count, latent_size], of unit length
    labels: np.ndarray  # int32 [prototype_count]: indices into the model's classes
    min_similarity: np.ndarray  # float32 [prototype_count]: the early-exit threshold for labelling an attack


class OnlinePrototypes:
    """At most `capacity` prototypes, fitted online. `classify` also uses it to group novel rows."""

    def __init__(self, capacity: int, latent_size: int, tau: float = TAU) -> None:
        self._prototypes = np.zeros((capacity, latent_size), np.float32)
        self._prototype_count = 0
        self._tau = tau

    @property
    def prototypes(self) -> np.ndarray:
        return self._prototypes[: self._prototype_count]

    def assign_vectors(self, latent_vectors: np.ndarray) -> np.ndarray:
        """Return the prototype index of each vector, and update that prototype's moving average.

        A vector whose best similarity is below `tau` creates a prototype while capacity remains.
        """
        prototype_indices = np.empty(len(latent_vectors), np.int32)
        self._prototype_count = _assign_vectors(
            self._prototypes, self._prototype_count, normalize_rows(latent_vectors), self._tau, prototype_indices
        )
        return prototype_indices


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` as float32 rows of unit length."""
    lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-20)
    return np.ascontiguousarray(vectors / lengths, np.float32)


@jit_helper
def find_nearest_prototypes(prototypes: Array, latent_tile: Array, nearest: Array) -> None:
    """Match `latent_tile`, float32 [latent_size, LANES], against `prototypes`, float32 [count, latent_size].

    `nearest`, float32 [3, LANES], receives the best prototype's index, its dot product, and the vector's squared norm.
    """
    best, best_index, squared_norm = broadcast_float(-np.inf), broadcast_float(0.0), broadcast_float(1e-20)
    for index in range(len(prototypes)):
        product = broadcast_float(0.0)
        for unit in range(prototypes.shape[1]):
            product = multiply_add(load_row(latent_tile, unit), prototypes[index, unit], product)
        best_index = select_if_greater(product, best, np.float32(index), best_index)
        best = select_if_greater(product, best, product, best)
    for unit in range(prototypes.shape[1]):
        squared_norm = multiply_add(load_row(latent_tile, unit), load_row(latent_tile, unit), squared_norm)
    store_row(nearest, 0, best_index)
    store_row(nearest, 1, best)
    store_row(nearest, 2, squared_norm)


@kernel(fastmath=True)
def _assign_vectors(
    prototypes: Array, prototype_count: int, latent_vectors: Array, tau: float, prototype_indices: Array
) -> int:
    """Implement `OnlinePrototypes.assign_vectors`, and return the new `prototype_count`.

    `prototypes` is float32 [capacity, latent_size], `latent_vectors` is float32 [row_count, latent_size] with unit
    rows, and the output `prototype_indices` is int32 [row_count].
    """
    width = latent_vectors.shape[1]
    for row in range(len(latent_vectors)):
        best, nearest = -UNREACHABLE_SIMILARITY, 0
        for index in range(prototype_count):
            similarity = np.float32(0)
            for unit in range(width):
                similarity += prototypes[index, unit] * latent_vectors[row, unit]
            if similarity > best:
                best, nearest = float(similarity), index
        if best < tau and prototype_count < len(prototypes):
            nearest = prototype_count  # all zeros, so the update and normalisation below yield the vector itself
            prototype_count += 1
        squared_norm = 1e-20
        for unit in range(width):
            prototypes[nearest, unit] = ALPHA * prototypes[nearest, unit] + (1 - ALPHA) * latent_vectors[row, unit]
            squared_norm += prototypes[nearest, unit] ** 2
        for unit in range(width):
            prototypes[nearest, unit] /= np.sqrt(squared_norm)
        prototype_indices[row] = nearest
    return prototype_count
