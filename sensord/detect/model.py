"""A trained model: its input features, its predictions, and its stored header."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from sensord.detect import model_files, schema, scoring
from sensord.detect.encoder import Encoder, scale_features
from sensord.detect.forest import Forest, TreeClassifier
from sensord.detect.memory import UNREACHABLE_SIMILARITY, Memory
from sensord.detect.metadata import ModelMetadata
from sensord.detect.scoring import Predictions
from sensord.detect.serialization import pack_components, unpack_components
from sensord.detect.soinn import Topology
from sensord.errors import SensordError
from sensord.schema.families import NOVEL
from sensord.storage import tensor_file

# Rows with equal values of these flags share tiles; see `scoring.score_rows`.
_GROUPING_FLAGS = ("is_tcp", "is_udp", "is_dns", "is_http", "is_ssl", "failed", "to_group")
schema.check_declared_features(_GROUPING_FLAGS)
_NO_TREES = TreeClassifier(Forest.from_bias(np.array([-1])), Forest.from_bias(np.zeros(0)))

_Number = Annotated[float, msgspec.Meta(ge=-schema.MAX_MAGNITUDE, le=schema.MAX_MAGNITUDE)]


class _Header(msgspec.Struct):
    """Each `name` is the stored key."""

    features: schema.Features = msgspec.field(name="features")
    classes: schema.Classes = msgspec.field(name="classes")
    baseline_percentiles: dict[str, tuple[_Number, _Number, _Number]] = msgspec.field(name="usual")
    key_features: dict[str, tuple[schema.Name, ...]] = msgspec.field(name="key_features")
    metadata: dict[str, Any] = msgspec.field(name="about")


class RebuildRequiredError(SensordError):
    """taught.safetensors is missing, corrupt or unreadable, and can be derived again from lessons.safetensors."""

    def __init__(self, directory: Path, cause: str) -> None:
        path = directory / model_files.TAUGHT_FILE
        super().__init__(f"{path} {cause}; run `sensord model refresh --model {directory}`")
        self.cause = cause


@dataclass(frozen=True, eq=False)
class Model:
    features: tuple[str, ...]
    classes: tuple[str, ...]  # benign first
    encoder: Encoder
    memory: Memory
    classifier: TreeClassifier | Topology
    baseline_percentiles: dict[str, tuple[float, float, float]]  # by feature: percentiles 1, 50 and 99 of benign rows
    key_features: dict[str, tuple[str, ...]]  # by attack class: its most discriminative features, best first
    metadata: ModelMetadata
    input_features: tuple[str, ...] | None = None  # the columns of the matrix passed to `score`, if not `features`

    @classmethod
    def load(cls, folder: str | os.PathLike[str] = model_files.BUNDLED_DIRECTORY) -> Model:
        """Return the model stored in the directory `folder`, with its lessons. Never train, and never omit lessons.

        Raise RebuildRequiredError if the lessons must be applied again, which `sensord.load_model` does.
        """
        directory = Path(folder)
        names = model_files.require_model_files(directory)
        if model_files.TAUGHT_FILE not in names:
            if model_files.LESSONS_FILE in names and (
                model_files.BASE_FILE not in names or tensor_file.read_sections(directory / model_files.LESSONS_FILE)
            ):
                raise RebuildRequiredError(directory, "is missing")
            return cls.read(directory / model_files.BASE_FILE)
        try:
            return cls.read(directory / model_files.TAUGHT_FILE)
        except (tensor_file.CorruptFileError, OSError) as error:
            if model_files.LESSONS_FILE not in names:
                raise
            cause = f"is unreadable ({error.strerror})" if isinstance(error, OSError) else f"is damaged ({error.cause})"
            raise RebuildRequiredError(directory, cause) from None

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels that a flow incident can have: `classes`, then `novel`, which only a restored one has."""
        return (*self.classes, NOVEL)

    @property
    def taught_labels(self) -> set[str]:
        """The labels of the lessons that do not change the classifier."""
        metadata = self.metadata
        return {*(each.label for each in metadata.patterns), *(each["labels"][0] for each in metadata.scopes)}

    @property
    def about(self) -> dict[str, Any]:
        """A copy of `metadata` with its stored keys, as docs/learning.md shows it."""
        return self.metadata.to_stored()

    @property
    def has_class_models(self) -> bool:
        """Whether training added per-class models to the binary forest."""
        return self.metadata.is_detector and isinstance(self.classifier, TreeClassifier) and len(self.classes) > 1

    @cached_property
    def version(self) -> str:
        return tensor_file.compute_digest(self.to_section())

    def replace_metadata(self, **changes: Any) -> Model:
        """Return a copy in which the fields `changes` of `metadata` are replaced."""
        return replace(self, metadata=msgspec.structs.replace(self.metadata, **changes))

    def bind(self, available: Sequence[str]) -> Model:
        """Return a copy that scores matrices whose columns are the features `available`."""
        if missing := [name for name in self.features if name not in available]:
            raise SensordError(
                f"the model needs {len(missing)} features that the input lacks: {', '.join(missing)}; "
                "use a model that was trained on this kind of input"
            )
        return replace(self, input_features=tuple(available))

    def score(self, matrix: np.ndarray, nearest: bool = True) -> Predictions:
        """Classify each row of raw feature values in `matrix`. Thread-safe.

        If `nearest` is false, `slot` and `similarity` are 0 unless the labels depend on the latent vector.
        """
        matrix = self._validate_matrix(matrix)
        if isinstance(self.classifier, TreeClassifier):
            compute_latent = nearest or self._needs_latent_vector
            return scoring.score_rows(
                self.encoder, self.memory, self.classifier, matrix, self._columns, self._flag_columns, compute_latent
            )
        latent_vectors = self.encoder.encode_rows(scale_features(matrix[:, self._columns]))
        label, score = self.classifier.classify_vectors(latent_vectors, len(self.classes))
        return self.find_nearest_prototypes(matrix)._replace(label=label, score=score)

    def find_nearest_prototypes(self, matrix: np.ndarray) -> Predictions:
        """Return predictions in which only `slot` and `similarity` are meaningful."""
        matrix = self._validate_matrix(matrix)
        return scoring.score_rows(
            self.encoder, self.memory, _NO_TREES, matrix, self._columns, self._flag_columns[:0], compute_latent=True
        )

    def _validate_matrix(self, matrix: np.ndarray) -> np.ndarray:
        matrix = np.require(matrix, np.float32, ["C", "W"])
        width = len(self.input_features or self.features)
        if matrix.ndim != 2 or matrix.shape[1] != width:
            raise ValueError(f"`matrix` has shape {matrix.shape}; expected rows of {width} features")
        return matrix

    @cached_property
    def _needs_latent_vector(self) -> bool:
        """Whether a tree splits on the latent vector, or a prototype allows an early exit."""
        forests = [component for component in self.classifier if isinstance(component, Forest)]
        has_latent_split = any((forest.columns >= len(self.features)).any() for forest in forests)
        return has_latent_split or bool((self.memory.min_similarity < UNREACHABLE_SIMILARITY).any())

    @cached_property
    def _flag_columns(self) -> np.ndarray:
        return self._columns[[self.features.index(name) for name in _GROUPING_FLAGS if name in self.features]]

    @cached_property
    def _columns(self) -> np.ndarray:
        """The column of the input matrix for each of `features`."""
        column_indices = {name: index for index, name in enumerate(self.input_features or self.features)}
        return np.array([column_indices[name] for name in self.features], np.uint32)

    def to_section(self) -> tensor_file.Section:
        header = _Header(
            self.features, self.classes, self.baseline_percentiles, self.key_features, self.metadata.to_stored()
        )
        return msgspec.to_builtins(header), pack_components(self.encoder, self.memory, self.classifier)

    def write(self, path: Path) -> None:
        tensor_file.write_sections(path, {model_files.MODEL_SECTION: self.to_section()})

    @classmethod
    def read(cls, path: Path) -> Model:
        with tensor_file.translate_parse_errors(path):
            sections = tensor_file.read_sections(path, model_files.MODEL_SECTION)
            return cls._from_section(*sections[model_files.MODEL_SECTION])

    @classmethod
    def _from_section(cls, stored_header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Model:
        header = msgspec.convert(stored_header, _Header)
        metadata = ModelMetadata.from_stored(header.metadata)
        schema.check_names(header.features, header.classes)
        if missing := [name for name in header.features if name not in header.baseline_percentiles]:
            raise ValueError(f"`usual` lacks the feature {missing[0]!r}")
        components = unpack_components(arrays, metadata.method, len(header.features), len(header.classes))
        return cls(
            header.features, header.classes, *components, header.baseline_percentiles, header.key_features, metadata
        )
