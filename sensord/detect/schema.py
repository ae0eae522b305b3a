"""Validation of stored names and arrays. A checksum proves that a file is intact, not that sensord wrote it.

Each check raises ValueError, which `tensor_file.translate_parse_errors` reports as a corrupt file.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from sensord.schema import features

MAX_FEATURES = 20_000
MAX_CLASSES = 256
MAX_MAGNITUDE = 1e15

# Names are written to terminals and logs, so control characters and surrogates are rejected.
Name = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f\ud800-\udfff]+\Z")]
Features = Annotated[tuple[Name, ...], Meta(min_length=1, max_length=MAX_FEATURES)]
Classes = Annotated[tuple[Name, ...], Meta(min_length=1, max_length=MAX_CLASSES)]


def check_names(feature_names: tuple[str, ...], class_names: tuple[str, ...]) -> None:
    for key, names in ("features", feature_names), ("classes", class_names):
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"`{key}` contains {duplicates[0]!r} more than once")
    if class_names[0] != "benign":
        raise ValueError(f"the first class is {class_names[0]!r}; expected 'benign'")


def check_declared_features(names: Iterable[str]) -> None:
    """Reject a name that no feature has. A model may lack a declared feature, which would hide a misspelling."""
    if undeclared := sorted(set(names) - features.ALL.keys()):
        raise ValueError(f"undeclared features: {', '.join(undeclared)}")


def check_array(
    name: str, array: np.ndarray, dtype: Any, axis_count: int, max_magnitude: float = MAX_MAGNITUDE
) -> None:
    if array.dtype != dtype:
        raise ValueError(f"{name} has dtype {array.dtype}; expected {np.dtype(dtype)}")
    if array.ndim != axis_count:
        raise ValueError(f"{name} has shape {array.shape}; expected {axis_count} axes")
    if not (np.abs(array) <= max_magnitude).all():
        raise ValueError(f"{name} contains NaN or a magnitude above {max_magnitude:g}")


def check_shape(name: str, array: np.ndarray, expected_shape: tuple[int, ...]) -> None:
    if array.shape != expected_shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {expected_shape}")


def check_range(name: str, array: np.ndarray, start: int, stop: int) -> None:
    if len(outliers := array[(array < start) | (array >= stop)]):
        raise ValueError(f"{name} contains {outliers[0]}; expected values in [{start}, {stop})")
