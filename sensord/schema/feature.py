"""The declaration of one feature."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Feature:
    """A column of the feature matrix. Its definition never changes, since stored models refer to it by `name`.

    `label` and `note` are display text only. Training and explanation read the typed fields, never text or name.
    """

    name: str
    unit: str
    label: str  # shown in an incident's evidence; for a flag, the condition under which it is 1
    note: str = ""  # shown after the label in docs/features.md
    _: KW_ONLY
    column_aliases: tuple[str, ...] = ()  # CIC column name for each edition; "" where an edition lacks the column
    is_integer_column: bool = False  # typed tables store its CIC column as an integer
    is_flag: bool = False  # 1 or 0
    is_flow_type: bool = False  # given to every per-class model whose feature subset is derived from data
    is_categorical: bool = False  # rounded, with no added variance, in rows that are sampled from an incident
    is_monotonic: bool = False  # a larger value never lowers the attack score
    is_incidental: bool = False  # varies between runs of one attack, so training adds swap noise to it
    is_evidence: bool = True  # may be cited in an incident
    in_detector: bool = True  # an input of the bundled model
    in_conn_log: bool = False  # computable from a row of Zeek's conn.log

    @property
    def description(self) -> str:
        label = f"1 if {self.label}" if self.is_flag else self.label
        return f"{label}; {self.note}" if self.note else label


def make_row_dtype(features: Sequence[Feature], value_dtype: str) -> np.dtype:
    """Return a structured dtype with a `value_dtype` field for each feature, which can be viewed as a matrix row."""
    return np.dtype([(feature.name, value_dtype) for feature in features])
