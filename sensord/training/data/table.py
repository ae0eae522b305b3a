"""Labelled rows of named features: the input of training and incremental updates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from sensord.detect.encoder import Encoder, scale_features
from sensord.errors import SensordError
from sensord.schema.families import BENIGN


@dataclass(eq=False)
class Table:
    names: Sequence[str]  # a text column becomes one feature for each value, named `column=value`
    values: np.ndarray  # float32 [rows, features], raw
    labels: np.ndarray  # a class name per row
    weights: np.ndarray | None = None  # sample weights
    groups: np.ndarray | None = None  # each row's source; validation never splits a group
    dropped: Counter[str] = field(default_factory=Counter)  # rows that were left out, by reason
    priorities: np.ndarray | None = None  # for sampling: see `sampling.py`

    def __post_init__(self) -> None:
        self.names = tuple(self.names)
        self.values = np.ascontiguousarray(self.values, np.float32)
        self.labels = np.asarray(self.labels, str)
        if self.values.shape != (len(self.labels), len(self.names)):
            raise ValueError(f"`values` has shape {self.values.shape}; expected {(len(self.labels), len(self.names))}")

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def classes(self) -> tuple[str, ...]:
        """Benign, even if no row has it, then the attack classes in alphabetical order."""
        return (BENIGN, *sorted(set(np.unique(self.labels).tolist()) - {BENIGN}))

    def encode_labels(self, classes: Sequence[str]) -> np.ndarray:
        present, inverse = np.unique(self.labels, return_inverse=True)
        return np.array([classes.index(name) for name in present], np.int32)[inverse]

    def to_scaled_rows(self, classes: Sequence[str]) -> Rows:
        weights = np.ones(len(self)) if self.weights is None else np.asarray(self.weights, np.float64)
        return Rows(scale_features(self.values), self.encode_labels(classes), weights / weights.mean())

    def select_rows(self, rows: np.ndarray) -> Table:
        extras = self.weights, self.groups, self.priorities
        weights, groups, priorities = (None if extra is None else np.asarray(extra)[rows] for extra in extras)
        return Table(self.names, self.values[rows], self.labels[rows], weights, groups, self.dropped.copy(), priorities)

    def select_features(self, names: Sequence[str]) -> Table:
        """Return the rows with exactly the features `names`. Raise SensordError if a column is missing."""
        if missing := list_missing_columns(names, self.names):
            raise SensordError(
                f"the input lacks {len(missing)} columns that the model needs: {', '.join(missing)}; "
                "use a model that was trained on this kind of input"
            )
        return replace(self, names=names, values=reorder_columns(self.values, self.names, names))

    def drop_duplicates(self) -> Table:
        """Keep the first of each set of rows with equal features and label."""
        # Adding 0 converts -0.0 to 0.0, so that equal values have equal bytes.
        keys = np.column_stack([self.values + np.float32(0), self.encode_labels(self.classes).astype(np.float32)])
        first = np.unique(keys.view(f"V{keys.shape[1] * keys.itemsize}").ravel(), return_index=True)[1]
        return replace(
            self.select_rows(np.sort(first)), dropped=self.dropped + Counter(duplicate=len(self) - len(first))
        )


class Rows(NamedTuple):
    """A table in the numeric form that the learning algorithms take."""

    inputs: np.ndarray  # scaled features, followed by the latent vector for the trees
    labels: np.ndarray  # class indices
    weights: np.ndarray

    def select_rows(self, selected: np.ndarray) -> Rows:
        return Rows(*(column[selected] for column in self))

    def append_latent_vectors(self, encoder: Encoder) -> Rows:
        return self._replace(inputs=np.hstack([self.inputs, encoder.encode_rows(self.inputs)]))


def get_column_name(feature: str) -> str:
    return feature.partition("=")[0]


def list_text_columns(features: Sequence[str]) -> list[str]:
    return [get_column_name(name) for name in features if "=" in name]


def list_missing_columns(requested: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the columns of `requested` that `names` lacks. Any category satisfies a text column."""
    present = {name.partition("=")[:2] for name in names}
    return list(dict.fromkeys(get_column_name(name) for name in requested if name.partition("=")[:2] not in present))


def reorder_columns(values: np.ndarray, names: Sequence[str], requested: Sequence[str]) -> np.ndarray:
    """Return the `requested` columns of `values`, with zeros for those that are not in `names`."""
    positions = {name: index for index, name in enumerate(names)}
    arranged = values.take([positions.get(name, 0) for name in requested], axis=1)
    arranged[:, [name not in positions for name in requested]] = 0
    return arranged


def sample_per_class(
    labels: np.ndarray, limit: int, rng: np.random.Generator, weights: np.ndarray | None = None, benign_factor: int = 1
) -> np.ndarray:
    """Return shuffled indices of at most `limit` rows per class, and `benign_factor` times that for class 0."""
    priority = rng.exponential(size=len(labels)) / (1 if weights is None else weights)
    order = np.argsort(priority)
    selected = [order[labels[order] == label][: limit * (1 if label else benign_factor)] for label in np.unique(labels)]
    return rng.permutation(np.concatenate(selected))


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Return all rows, with the columns that every table has."""
    names = list(dict.fromkeys(name for table in tables for name in table.names))
    unshared = {column for table in tables for column in list_missing_columns(names, table.names)}
    names = [name for name in names if get_column_name(name) not in unshared]
    if not names:
        raise SensordError("the inputs have no column in common; use inputs of one kind")
    values = np.concatenate([reorder_columns(table.values, table.names, names) for table in tables])
    labels = np.concatenate([table.labels for table in tables])
    return Table(names, values, labels, dropped=sum((table.dropped for table in tables), Counter()))


def compute_mean_and_std(scaled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's mean and standard deviation, floored so that near-constant features stay bounded."""
    return scaled.mean(0), np.maximum(scaled.std(0), 0.25)
