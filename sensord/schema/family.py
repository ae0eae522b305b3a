"""The declaration of one attack family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

type ColumnGetter = Callable[[str], np.ndarray]  # a feature's name to its values in a table


class AlertPattern(NamedTuple):
    """A regular expression that assigns another tool's alert to a family by its lower-case name or category."""

    priority: int  # the lowest that matches applies, so specific patterns come before general ones
    expression: str


class FeatureSubset(NamedTuple):
    """The inputs of one per-class model.

    `terms` are feature names. The suffix `+` or `-` constrains the attack score to rise or fall with the feature.
    With `required_flag`, the model is fitted only to the family's rows in which that feature is set.
    """

    terms: str
    required_flag: str = ""


class Extent(NamedTuple):
    """What a family's flagged flows must cover, by its definition, before an incident opens."""

    target_count: int = 0
    port_count: int = 0
    packet_count: int = 0  # a lower bound: the latest flow's packets, and one for each other flow
    packet_rate: int = 0  # of those packets, per second


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    title: str
    signature_id: int  # in Suricata's local range; it never changes
    severity: int  # 1 is highest
    technique: str  # of MITRE ATT&CK
    tactic: str
    category: str  # one of Suricata's classifications
    group: str  # shared by families that a classifier easily confuses

    # Incidents
    is_keyed_by_target: bool = False  # alerts are aggregated by `dst`, not by `src`
    score_threshold: float = 1.5  # the sum of log-odds at which an incident opens, unless the model has its own
    min_mean_score: float = 0  # of the flow model's alerts; below it, their incident has the lowest severity
    is_src_reflector: bool = False  # `src` is a server that an attacker abuses, or a spoofed address
    min_extent: Extent = Extent()  # noqa: RUF009 (a tuple is immutable)
    min_duration_seconds: int = 0  # before this, only a multiple of `score_threshold` opens an incident
    explanatory_features: tuple[str, ...] = ()  # cited first in the evidence
    alert_pattern: AlertPattern | None = None

    # Training. A capture's label applies only to flows that pass `label_filter` and reach one of `onset_thresholds`.
    label_filter: Callable[[ColumnGetter], np.ndarray] | None = None
    onset_thresholds: Mapping[str, float] = field(default_factory=dict)
    feature_subsets: tuple[FeatureSubset, ...] = ()  # if empty, a subset is derived from the training rows
