"""Match channels against the prototypes of lessons."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sensord.channels.features import TOP_POPULARITY
from sensord.detect.patterns import LessonPatterns
from sensord.detect.prototypes.descriptors import FEATURE_NAMES, Descriptors
from sensord.detect.prototypes.embedding import Vectors
from sensord.detect.prototypes.shipped import SUSPECT_TAU, TAU, ShippedMemory
from sensord.schema.families import BENIGN

SAME_SERVER_TAU, OTHER_SERVER_TAU = 0.3, 0.8  # the similarities from which a benign lesson covers a channel
CLEARED_DISTANCE = 3.0  # a channel whose margin is this far below the trees' threshold needs the similarity TAU


class Match(NamedTuple):
    lesson_id: str
    label: str
    similarity: float


def _find_top_domains(descriptors: Descriptors) -> np.ndarray:
    return descriptors.features[:, FEATURE_NAMES.index("popularity")] >= TOP_POPULARITY


class LessonPrototypes:
    def __init__(self, memory: ShippedMemory, lessons: Sequence[LessonPatterns]) -> None:
        self.lessons, self._memory = lessons, memory
        benign = [pattern for lesson in lessons if lesson.label == BENIGN for pattern in lesson.patterns]
        attacks = [(lesson, pattern) for lesson in lessons if lesson.label != BENIGN for pattern in lesson.patterns]
        self._benign = memory.embedding.embed_channels(Descriptors.from_patterns(benign))
        self._benign_directions = memory.embedding.embed_directions(Descriptors.from_patterns(benign))
        self._server_keys = np.array([int(each.server_key or "0", 16) for each in benign], np.uint64).view(np.int64)
        attack_descriptors = Descriptors.from_patterns([each for _, each in attacks])
        self._attacks = memory.embedding.embed_channels(attack_descriptors)
        self._has_top_domain = _find_top_domains(attack_descriptors)
        self._owners = [lesson for lesson, _ in attacks]
        self._thresholds = self.compute_thresholds(self._attacks)

    def compute_thresholds(self, prototypes: Vectors) -> np.ndarray:
        return self._memory.compute_thresholds(prototypes, self._benign)

    def find_matches(self, descriptors: Descriptors, distances: np.ndarray) -> dict[int, Match]:
        """Return the most similar prototype of an attack, for each row that matches one. The newest wins a tie.

        `distances` is how far each row's margin is below the trees' threshold. A suspicious row needs less similarity.
        An unflagged row with a top domain matches only a prototype with one, since malware shares its TLS library.
        """
        if not self._owners:
            return {}
        similarities = self._memory.embedding.embed_channels(descriptors).compute_similarities(self._attacks)
        row_thresholds = np.interp(distances, (0, CLEARED_DISTANCE), (SUSPECT_TAU, TAU))[:, None]
        is_matched, matches = (similarities >= self._thresholds) & (similarities >= row_thresholds), {}
        is_matched[_find_top_domains(descriptors) & (distances > 0)] &= self._has_top_domain
        for row in np.flatnonzero(is_matched.any(1)).tolist():
            rounded = np.where(is_matched[row], similarities[row], 0).astype(float).round(2)
            lesson = self._owners[np.flatnonzero(rounded == rounded.max())[-1]]
            matches[row] = Match(lesson.id, lesson.label, float(rounded.max()))
        return matches

    def find_benign(self, descriptors: Descriptors, server_keys: np.ndarray, is_confident: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that a benign lesson covers. A confident one must have that lesson's server."""
        directions = self._memory.embedding.embed_directions(descriptors)
        similarities = directions.compute_similarities(self._benign_directions)
        is_same_server = (server_keys[:, None] == self._server_keys) & (similarities >= SAME_SERVER_TAU)
        return is_same_server.any(1) | ((similarities >= OTHER_SERVER_TAU).any(1) & ~is_confident)
