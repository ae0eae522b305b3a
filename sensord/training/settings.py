"""The hyperparameters of training, their defaults, and their stored form."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from sensord.detect.memory import TAU
from sensord.detect.metadata import Method

Selector = Literal["doa", "eho", "none"]

# LightGBM's parameters. The binary forest is the first paper's. The multiclass forest has a tree per class in each
# iteration, so it is smaller.
BINARY_PARAMETERS = {
    "num_iterations": 100,
    "num_leaves": 31,
    "max_depth": 8,
    "learning_rate": 0.12,
    "feature_fraction": 0.5,
}
MULTICLASS_PARAMETERS = {
    "num_iterations": 30,
    "num_leaves": 12,
    "max_depth": 6,
    "learning_rate": 0.25,
    "feature_fraction": 0.5,
}
_ALLOWED_STRINGS = "basic", "intermediate", "advanced"  # the only non-numeric values of stored parameters
_MAX_PARAMETER_MAGNITUDE = 5000

# By field. Fields may be renamed; stored keys may not.
_STORED_KEYS = {
    "method": "method",
    "select": "select",
    "balance": "balance",
    "seed": "seed",
    "thread_count": "threads",
    "binary_parameters": "gate",
    "multiclass_parameters": "family",
    "tree_inputs": "tree_inputs",
    "hidden_size": "hidden",
    "latent_size": "code",
    "encoder_steps": "encoder_steps",
    "tau": "tau",
    "early_exit": "quick_path",
    "max_clusters": "slots",
    "replay_variance": "spread",
    "replay_row_count": "replayed",
    "tune_encoder": "tune_encoder",
}
_STORED_RANGES = {
    "seed": range(2**63),
    "threads": range(-1, 1025),
    "slots": range(1, 10**6),
    "replayed": range(1, 10**7),
}


@dataclass(frozen=True)
class Settings:
    method: Method = "memory-lgbm"
    select: Selector = "doa"
    balance: Literal["adasyn", "smote", "none"] = "adasyn"
    seed: int = 0
    thread_count: int = 1  # for LightGBM
    binary_parameters: dict[str, Any] = field(default_factory=dict)  # overrides of BINARY_PARAMETERS
    multiclass_parameters: dict[str, Any] = field(default_factory=dict)  # overrides of MULTICLASS_PARAMETERS
    tree_inputs: Literal["both", "features", "code"] = "both"  # "code" is the latent vector
    hidden_size: int = 48
    latent_size: int = 16
    encoder_steps: int = 900
    tau: float = TAU
    early_exit: bool = True
    max_clusters: int = 600  # per attack class, in the base model and in each lesson; benign has four times as many
    replay_variance: bool = True  # False replays only the cluster means, as in the first paper
    replay_row_count: int = 40_000  # drawn from the summaries when lessons are applied
    tune_encoder: bool = True  # SOINN only: lessons also update the encoder, which requires torch

    def to_stored(self) -> dict[str, Any]:
        return {key: getattr(self, field_name) for field_name, key in _STORED_KEYS.items()}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Settings:
        """Parse the settings of an untrusted model. Raise KeyError for a missing key and ValueError for a bad value."""
        settings = msgspec.convert({field_name: stored[key] for field_name, key in _STORED_KEYS.items()}, cls)
        for name, value in (*settings.binary_parameters.items(), *settings.multiclass_parameters.items()):
            _check_lightgbm_parameter(name, value)
        for key, allowed in _STORED_RANGES.items():
            if stored[key] not in allowed:
                raise ValueError(f"settings.{key} is {stored[key]}; expected {allowed.start} to {allowed.stop - 1}")
        return settings


def _check_lightgbm_parameter(name: str, value: Any) -> None:
    """Reject free text and the parameters that name files, hosts or threads."""
    is_safe_name = re.fullmatch(r"\w+", name) and not re.search(r"machine|file|output|port|thread|jobs", name)
    is_safe_value = all(
        item in _ALLOWED_STRINGS or (isinstance(item, int | float) and abs(item) <= _MAX_PARAMETER_MAGNITUDE)
        for item in (value if isinstance(value, list) else [value])
    )
    if not (is_safe_name and is_safe_value):
        raise ValueError(f"the LightGBM parameter {name} = {value} is not allowed")
