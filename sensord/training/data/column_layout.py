"""The roles of a table's columns, and the conversion of its cells to features and classes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from sensord.errors import SensordError
from sensord.schema.families import BENIGN
from sensord.training.data.columns import LABEL_COLUMNS, is_identifier, is_label_name, normalize_column_names
from sensord.training.data.labels import LeakageDetector, get_class_names, refine_class_names
from sensord.training.data.table import Table, get_column_name, list_text_columns

MAX_CATEGORIES = 200  # a text column with more values is an identifier
# No column of a file can collide with these.
OVERFLOW = "\0"  # of a block of cells: the excess cells of rows that are longer than the header
LABEL, READABLE = "\0label", "\0readable"  # of a converted block
_MISSING = ["", "-", "na", "n/a", "null", "none", "?"]
_GROUPED_DIGITS = r"^-?\d{1,3}([,.'\s]\d{3})+([.,]\d+)?$"
_HEXADECIMAL = r"^0[xX]([0-9a-fA-F]{1,15})$"  # Argus writes ICMP's ports, and some others, like this
_IPV4 = r"^\d+\.\d+\.\d+\.\d+"
_ADDRESS_OR_TIME = _IPV4 + r"|:[0-9a-f]*:|^\d+[-/.]\d+[-/.]\d+|\d:\d\d"
_RATES = ("byte_rate", "packet_rate")  # Infinity or NaN in the published tables where our meter writes -1


class ResolvedLabels(NamedTuple):
    classes: np.ndarray  # of each row; empty if it has none
    leaking_columns: list[str]  # further label columns, which must not be features
    suspicious_columns: list[str]  # of two values that equal the class, and so may be labels


def _parse_numbers(cells: pl.Series) -> pl.Series:
    """Parse decimal or hexadecimal `cells` as Float64, with null for any other text."""
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        return numbers.fill_null(cells.str.extract(_HEXADECIMAL).str.to_integer(base=16).cast(pl.Float64))
    return numbers


class ColumnLayout:
    """The numeric, text and label columns of a file, inferred from its first block."""

    def __init__(self, path: Path, block: pl.DataFrame, label: str, model_features: Sequence[str]) -> None:
        requested = normalize_column_names([label]) if label else LABEL_COLUMNS
        self._label = next((name for name in requested if name in block.columns), "")
        if label and not self._label:
            raise SensordError(f"{path} has no column {label}; it has {', '.join(block.columns[:-1])}")
        self._columns = block.columns[:-1]
        self._is_label_explicit = bool(label)
        self._model_columns, self._keep_texts = (
            set(map(get_column_name, model_features)),
            set(list_text_columns(model_features)),
        )
        self._secondary_labels = [
            name for name in self._columns if is_label_name(name) and name not in {self._label, *self._model_columns}
        ]
        self._numbers: list[str] = []
        self._texts: list[str] = []
        for name in self._columns:
            if name == self._label or (is_identifier(name) and name not in self._model_columns):
                continue
            present = block[name].gather_every(1 + block.height // 2000).str.to_lowercase()
            present = present.filter(~present.is_in(_MISSING))
            unparsed = present.filter(_parse_numbers(present).is_null() & ~present.str.contains(_IPV4))
            if len(grouped := unparsed.filter(unparsed.str.contains(_GROUPED_DIGITS))):
                raise SensordError(f"{path}: {name} holds {grouped[0]}; save the table without thousands separators")
            if name in self._keep_texts:
                self._texts.append(name)
            elif _parse_numbers(present).null_count() <= len(present) / 2:
                self._numbers.append(name)
            elif present.str.contains(_ADDRESS_OR_TIME).sum() <= len(present) / 2:
                self._texts.append(name)
        self._path, self._model_features = path, model_features
        self._check_has_features([*self._numbers, *self._texts])

    def _check_has_features(self, names: Sequence[str]) -> None:
        if not names:
            raise SensordError(f"{self._path} has only identifiers and labels, and no feature column")

    def convert_block(self, block: pl.DataFrame, dropped: Counter[str]) -> pl.DataFrame:
        numbers = pl.DataFrame([_parse_numbers(block[name]).cast(pl.Float32) for name in self._numbers])
        invalid_rows = {"too many cells": block[OVERFLOW] != ""}
        if self._columns[0] not in (self._label, *self._texts):
            invalid_rows["totals row"] = block[self._columns[0]].str.contains(r"(?i)^((grand |sub)?totals?|sum):?$")
        for name in self._numbers:
            if numbers[name].has_nulls():
                invalid_rows[f"{name} is not a number"] = numbers[name].is_null() & ~block[
                    name
                ].str.to_lowercase().is_in(_MISSING)
        if len(self._numbers) > 2:  # a note or footer, which would be scored as a row of zeros
            invalid_rows["no numbers"] = numbers.select(pl.all_horizontal(pl.all().is_null())).to_series()
        readable = np.ones(block.height, bool)
        for reason, rows in invalid_rows.items():
            dropped += Counter({reason: int((rows.to_numpy() & readable).sum())})
            readable &= ~rows.to_numpy()
        label = block[self._label] if self._label else pl.repeat("", block.height, eager=True)
        texts = [block[name] for name in (*self._texts, *self._secondary_labels)]
        return pl.DataFrame([*numbers, *texts, label.alias(LABEL), pl.Series(READABLE, readable)])

    def list_label_columns(self) -> list[str]:
        """Return the columns of a converted block that are named like labels."""
        return [LABEL, *self._secondary_labels]

    def list_detail_columns(self) -> list[str]:
        """Return the columns that may name the attacks that the label only flags, the likeliest first."""
        return [*self._secondary_labels, *(name for name in self._texts if name not in self._model_columns)]

    def count_features(self, block: pl.DataFrame) -> int:
        """Return about how many features the converted `block` has."""
        categories = (block[name].n_unique() for name in self._texts)
        return len(self._numbers) + sum(count if count <= MAX_CATEGORIES else 4 for count in categories)

    def get_classes(self, frame: pl.DataFrame, benign_labels: Sequence[str]) -> np.ndarray:
        """Return the class that the label column alone gives each converted row, or an empty string."""
        classes = get_class_names(frame[LABEL], benign_labels)
        if self._label == "attack_cat":  # UNSW-NB15's raw files leave it empty for normal flows
            return np.where(classes == "", BENIGN, classes)
        return classes

    def resolve_labels(self, frame: pl.DataFrame, benign_labels: Sequence[str] = ()) -> ResolvedLabels:
        """Compare the columns of the converted rows `frame`, which may lack any but LABEL and READABLE."""
        classes = self.get_classes(frame, benign_labels)
        detector = LeakageDetector(classes, frame[READABLE].to_numpy())
        candidates = [
            name for name in (*self._numbers, *self._texts) if name in frame and name not in self._model_columns
        ]
        leaking = [name for name in candidates if detector.is_label_column(frame[name])]
        suspicious = [name for name in candidates if name not in leaking and detector.is_suspicious_flag(frame[name])]
        if not self._is_label_explicit:
            secondary = [
                name for name in self._columns if name in frame and name in (*self._secondary_labels, *leaking)
            ]
            classes = refine_class_names(classes, [frame[name] for name in secondary])
        return ResolvedLabels(classes, leaking, suspicious)

    def build_table(self, frame: pl.DataFrame, labels: ResolvedLabels) -> Table:
        features = self._build_features(frame, labels.leaking_columns)
        self._check_has_features([*features])
        values = frame.select(**features).cast(pl.Float32).to_numpy(order="c", writable=True)
        return Table(list(features), values, labels.classes)

    def list_ignored_columns(self, features: Sequence[str]) -> list[str]:
        used = {self._label, *map(get_column_name, features)}
        return [name for name in self._columns if name not in used and not name.startswith("unnamed_")]

    def select_model_features(self, block: pl.DataFrame) -> np.ndarray:
        """Return the model's features of the converted `block`. Raise SensordError if the table lacks a column."""
        other_columns = [name for name in self._columns if name not in self._model_columns]
        features = self._build_features(block, other_columns)
        values = (
            block.select(**features).cast(pl.Float32).to_numpy(order="c") if features else np.empty((len(block), 0))
        )
        return Table(list(features), values, np.full(len(block), "")).select_features(self._model_features).values

    def _build_features(self, frame: pl.DataFrame, excluded: Sequence[str]) -> dict[str, pl.Expr]:
        features = {name: pl.col(name).fill_nan(0).fill_null(0) for name in self._numbers if name not in excluded}
        for name in set(_RATES) & set(features):
            features[name] = pl.when(pl.col(name).is_finite()).then(name).otherwise(-1)
        for name in (name for name in self._texts if name not in excluded):
            cells = frame[name].str.to_lowercase()
            values = sorted(cells.filter(frame[READABLE] & (cells != "")).unique().head(MAX_CATEGORIES + 1)) or [""]
            if len(values) > MAX_CATEGORIES:  # an identifier, unless the model has some of its values
                values = [each.partition("=")[2] for each in self._model_features if each.startswith(f"{name}=")]
            features |= {f"{name}={value}": pl.lit(cells) == value for value in values}
        return features
