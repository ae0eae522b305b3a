"""Describe an aggregate's sampled features: as facts for the analyst, and as statistics for `teach`."""

import math
from functools import lru_cache
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from sensord.capture.records import SECOND
from sensord.detect.encoder import scale_features
from sensord.detect.model import Model
from sensord.incidents.incident import Fact
from sensord.jit import Array, kernel
from sensord.schema.families import get_family
from sensord.schema.feature import Feature
from sensord.schema.features import ALL
from sensord.util.text import format_duration

MAX_FEATURE_FACTS = 2


class SampleStatistics(NamedTuple):
    """Each is by feature."""

    medians: list[float]
    scaled_means: list[float]  # rounded to three decimals, as are `scaled_deviations`
    scaled_deviations: list[float]


class _UsualRange(NamedTuple):
    column: int
    low: float
    high: float


_usual_ranges: WeakKeyDictionary[Model, dict[str, _UsualRange]] = WeakKeyDictionary()


def compute_statistics(samples: np.ndarray) -> SampleStatistics:
    """`samples` is float32 [sample_count, feature_count], with at least one row."""
    statistics = np.empty((len(SampleStatistics._fields), samples.shape[1]))
    _compute_statistics(np.array(samples, np.float32, order="C"), scale_features(samples), statistics)
    return SampleStatistics(*statistics.tolist())


@kernel
def _compute_statistics(samples: Array, scaled: Array, statistics: Array) -> None:
    """Fill `statistics` (float64 [3, m]) from `samples` and `scaled` (float32 [n, m]). This sorts each column."""
    row_count, column_count = samples.shape
    for end in range(row_count - 1, 0, -1):  # a bubble sort, whose inner loop is vectorized
        for row in range(end):
            for column in range(column_count):
                one, other = samples[row, column], samples[row + 1, column]
                samples[row, column], samples[row + 1, column] = min(one, other), max(one, other)
    for column in range(column_count):
        total = squares = 0.0
        for row in range(row_count):
            total += scaled[row, column]
        for row in range(row_count):
            squares += (scaled[row, column] - total / row_count) ** 2
        statistics[0, column] = (samples[(row_count - 1) // 2, column] + samples[row_count // 2, column]) / 2
        statistics[1, column] = np.rint(total / row_count * 1000) / 1000
        statistics[2, column] = np.rint(math.sqrt(squares / row_count) * 1000) / 1000


def explain_features(family: str, medians: list[float], model: Model) -> list[Fact]:
    """Describe the features that lie furthest outside their usual range, the family's explanatory ones first."""
    ranges = _get_usual_ranges(model)

    def is_unusual(name: str) -> bool:
        column, low, high = ranges[name]
        return medians[column] >= 0 and not low <= round(medians[column], 4) <= high

    def compute_excess(name: str) -> float:
        column, low, high = ranges[name]
        return max((medians[column] + 1) / (high + 1), (low + 1) / (medians[column] + 1))

    explanatory = dict.fromkeys([*get_family(family).explanatory_features, *model.key_features.get(family, ())])
    names = [*islice((name for name in explanatory if name in ranges and is_unusual(name)), MAX_FEATURE_FACTS)]
    if len(names) < MAX_FEATURE_FACTS:
        others = [name for name, (column, low, high) in ranges.items() if not low <= medians[column] <= high]
        others = [name for name in others if name not in explanatory and is_unusual(name)]
        names += sorted(others, key=compute_excess, reverse=True)[: MAX_FEATURE_FACTS - len(names)]
    return [_build_fact(name, medians[ranges[name].column], *model.baseline_percentiles[name]) for name in names]


def _get_usual_ranges(model: Model) -> dict[str, _UsualRange]:
    """Return the range of each feature that may be cited as evidence."""
    if model not in _usual_ranges:
        _usual_ranges[model] = {
            name: _UsualRange(column, *(round(max(value, 0), 4) for value in model.baseline_percentiles[name][::2]))
            for column, name in enumerate(model.features)
            if ALL[name].is_evidence
        }
    return _usual_ranges[model]


@lru_cache(256, typed=True)
def _build_fact(name: str, value: float, *percentiles: float) -> Fact:
    feature, (low, median, high) = ALL[name], (max(each, 0) for each in percentiles)
    usual = f"up to {_format_amount(high, feature)}" if value > high > 0 else _format_amount(median, feature)
    text = f"{feature.label}: {_format_amount(value, feature)}; usual: {usual}"
    if feature.is_flag:
        answer, usual = ("yes" if each > 0.5 else "no" for each in (value, median))
        text = f"Whether {feature.label}: {answer}; usual: {usual}"
    return Fact(text, name, round(value, 4), (round(low, 4), round(high, 4)), round(median, 4))


def _format_amount(value: float, feature: Feature) -> str:
    if feature.unit == "share":
        return f"{value:.0%}"
    if feature.unit in ("s", "µs"):
        return format_duration(value if feature.unit == "s" else value / SECOND)
    return f"{value:,.0f} {feature.unit}".strip() if abs(value) >= 10 else f"{value:.2g} {feature.unit}".strip()
