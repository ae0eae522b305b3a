"""The class of each table row, and the secondary label columns that would leak it into the features."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
import polars as pl

from sensord.detect.schema import MAX_CLASSES
from sensord.schema.families import BENIGN
from sensord.training.data.columns import normalize_label, to_class_name

_BENIGN_LABEL = re.compile(
    r"(benign|normal|legit|legitimate|harmless)(traffic)?([\W_].*)?|no[nt]?[\W_]?(attack|malicious)|clean"
    r"|(flow=)?(from|to)-normal\b.*",  # CTU-13
    re.IGNORECASE,
)
_NEGATIVE_LABELS = {"0", "false", "no"}  # benign, unless the user names the benign labels
_POSITIVE_LABELS = {"1", "true", "yes", "attack", "malicious", "malware", "anomaly", "anomalous", "abnormal"}
# CTU-13's labels are reliable only for flows from a bot and for those of its normal hosts.
_CTU_BOTNET_LABEL = re.compile(r"flow=from-botnet\b.*", re.IGNORECASE)
_UNKNOWN_LABEL = re.compile(r"flow=((from-|to-)?background|to-botnet)\b.*|-|\(empty\)|\?|unlabell?ed", re.IGNORECASE)
# Names that a feature may have too, such as `type`, so the column's values decide.
_AMBIGUOUS_COLUMN = re.compile(
    r"(sub_?)?(type|cat)|(.*_)?(attack|threat|malware|malicious|anomaly|intrusion|benign|normal)(_.*)?"
    r"|(.*_)?(label|class|category|family|stage|activity|tactic|technique|outcome|result|verdict|y)"
)
_MAX_LABEL_NOISE = 0.01  # the fraction of a class's rows in which two label columns may disagree
_MAX_FLAG_VALUES = 2


def matches_any_pattern(label: str, patterns: Sequence[str]) -> bool:
    """Return whether `label` equals one of `patterns` or matches it as a glob, ignoring case."""
    label = normalize_label(label).casefold()
    normalized = (normalize_label(pattern).casefold() for pattern in patterns)
    return bool(label) and any(label == pattern or fnmatchcase(label, pattern) for pattern in normalized)


def get_class_name(label: str, benign_labels: Sequence[str] = ()) -> str:
    """Return the class of a table's `label`, or an empty string if the row is unlabelled."""
    name = normalize_label(label)
    if matches_any_pattern(name, benign_labels) or _BENIGN_LABEL.fullmatch(name):
        return BENIGN
    if name.casefold() in _NEGATIVE_LABELS:
        return name if benign_labels else BENIGN
    if _CTU_BOTNET_LABEL.fullmatch(name):
        return "Botnet"
    return "" if _UNKNOWN_LABEL.fullmatch(name) else to_class_name(name)


def get_class_names(column: pl.Series, benign_labels: Sequence[str] = ()) -> np.ndarray:
    """Return the class of each row. Labels that differ only in case are one class, in its first spelling."""
    spellings: dict[str, str] = {}
    labels = column.unique(maintain_order=True)
    names = [get_class_name(label, benign_labels) for label in labels]
    names = [spellings.setdefault(name.casefold(), name) for name in names]
    return np.array(names)[column.replace_strict(labels, range(len(names))).to_numpy()]


def refine_class_names(class_names: np.ndarray, label_columns: Sequence[pl.Series]) -> np.ndarray:
    """If `class_names` only flag attacks, take their names from the first of `label_columns` that has names."""
    is_attack = (class_names != BENIGN) & (class_names != "")
    if not is_attack.any() or not {name.casefold() for name in np.unique(class_names[is_attack])} <= _POSITIVE_LABELS:
        return class_names
    for column in label_columns:
        if column.dtype == pl.String and column.n_unique() < MAX_CLASSES:
            details = get_class_names(column)
            is_named = is_attack & (details != BENIGN) & (details != "")
            if any(not name.isdigit() and name.casefold() not in _POSITIVE_LABELS for name in set(details[is_named])):
                return np.where(is_named, details, class_names)
    return class_names


class LeakageDetector:
    """Compares a column with the classes of the labelled rows."""

    def __init__(self, class_names: np.ndarray, readable: np.ndarray) -> None:
        self._is_benign = pl.Series(readable & (class_names == BENIGN))
        self._is_attack = pl.Series(readable & (class_names != BENIGN) & (class_names != ""))
        self._has_both_classes = self._is_benign.any() and self._is_attack.any()

    def is_label_column(self, column: pl.Series) -> bool:
        """Whether it spells out "benign" on the benign rows alone, or is named like a label and implies the class."""
        is_text = column.dtype == pl.String
        if is_text and self._is_benign.any():
            is_benign = column.is_in([value for value in column.unique() if _BENIGN_LABEL.fullmatch(value)])
            if self._equals_benign_rows(is_benign):
                return True
        if not _AMBIGUOUS_COLUMN.fullmatch(column.name):
            return False
        if self._has_both_classes:
            return self._separates_classes(column)
        return is_text and self._is_attack.any() and column.name == "type"  # TON_IoT's files of a single attack

    def is_suspicious_flag(self, column: pl.Series) -> bool:
        """Whether a column of two values equals the class: a label of unknown name, or a decisive feature."""
        if not self._has_both_classes or column.head(1000).n_unique() > _MAX_FLAG_VALUES:
            return False
        return column.n_unique() == _MAX_FLAG_VALUES and self._separates_classes(column)

    def _separates_classes(self, column: pl.Series) -> bool:
        """Whether the benign rows share one value that the attack rows lack."""
        return self._equals_benign_rows(column.eq_missing(column.filter(self._is_benign).mode().sort()[0]))

    def _equals_benign_rows(self, mask: pl.Series) -> bool:
        return all(
            int((rows & mismatches).sum()) <= _MAX_LABEL_NOISE * int(rows.sum())
            for rows, mismatches in ((self._is_benign, ~mask), (self._is_attack, mask))
        )
