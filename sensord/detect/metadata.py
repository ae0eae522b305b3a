"""A model's metadata: its training provenance, and the state that the engine reads besides the arrays."""

from collections.abc import Mapping
from datetime import date
from ipaddress import ip_network
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta, Struct, field

from sensord.config import Suppression
from sensord.detect.patterns import LessonPatterns
from sensord.detect.schema import MAX_MAGNITUDE, Name

Method = Literal["memory-lgbm", "soinn", "deep-soinn"]
_HexString = Annotated[str, Meta(pattern=r"\A[0-9a-f]+\Z")]
_Threshold = Annotated[float, Meta(ge=1, le=MAX_MAGNITUDE)]


class HostPair(TypedDict, total=False):
    """The terms of a `Suppression`. An absent key matches any value."""

    src: str
    dst: str
    port: Annotated[int, Meta(ge=0, le=65535)] | None
    domain: str
    signature_id: Annotated[int, Meta(ge=1, le=1 << 32)]
    note: str
    family: str  # replaces the scope's `families`; empty matches any


class Scope(HostPair, total=False):
    """The traffic to which a verdict applies."""

    families: list[Name]
    pairs: list[HostPair]  # if not empty, these replace `src`, `dst` and `port`
    reason: str
    expires: str  # an ISO 8601 date


class LessonScope(Scope):
    id: str
    labels: Annotated[list[Name], Meta(min_length=1)]


def check_scope(scope: Scope) -> None:
    """Raise ValueError if `scope` has an invalid address, network, domain or date."""
    if "expires" in scope:
        date.fromisoformat(scope["expires"])
    for pair in [scope, *scope.get("pairs", ())]:
        for network in filter(None, (pair.get("src"), pair.get("dst"))):
            ip_network(network, strict=False)
        if "domain" in pair:
            Suppression(domain=pair["domain"])


class _InferenceSettings(Struct):
    method: Method
    tau: Annotated[float, Meta(ge=-1, le=1)]


class ModelMetadata(Struct, frozen=True, kw_only=True):
    """Each `name` is the field's key in the stored header."""

    stored_settings: dict[str, Any] = field(name="settings")  # parsed in full by `Settings.from_stored`
    row_counts: dict[str, int] = field(name="rows")  # training rows by class
    selected_features: list[str] = field(name="selected")
    dropped_counts: dict[str, int] = field(name="dropped")  # excluded rows by reason

    # Only in a detector, which is a model trained on captures
    keywords: dict[str, list[_HexString]] = field(name="keywords", default_factory=dict)  # by family
    # Its presence marks a detector. What 0.1.0 stored in it is unused, but is part of that model's version.
    detector_marker: dict[str, dict[str, _Threshold]] | None = field(name="ceilings", default=None)
    score_thresholds: dict[Name, _Threshold] = field(name="thresholds", default_factory=dict)  # by family

    # Only in a model that was derived from a base model and lessons
    base_version: str = field(name="base", default="")
    lesson_ids: list[str] = field(name="lessons", default_factory=list)
    scopes: list[LessonScope] = field(name="scopes", default_factory=list)
    patterns: list[LessonPatterns] = field(name="patterns", default_factory=list)
    # By taught class: the family that the base model gives most of its rows
    parent_families: dict[Name, Name] = field(name="parents", default_factory=dict)

    def __post_init__(self) -> None:
        msgspec.convert(self.stored_settings, _InferenceSettings)
        for scope in self.scopes:
            check_scope(scope)

    @property
    def method(self) -> Method:
        return self.stored_settings["method"]

    @property
    def tau(self) -> float:
        """The cosine similarity below which a latent vector matches no prototype."""
        return self.stored_settings["tau"]

    @property
    def is_detector(self) -> bool:
        return self.detector_marker is not None

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> ModelMetadata:
        return msgspec.convert(stored, cls)

    def to_stored(self) -> dict[str, Any]:
        """Return the header entry. Groups that do not apply are omitted: the model's version is a digest of it."""
        stored = msgspec.to_builtins(self)
        if not self.is_detector:
            del stored["keywords"], stored["ceilings"]
        if not self.score_thresholds:
            del stored["thresholds"]
        if not self.patterns:
            del stored["patterns"]
        if not self.parent_families:
            del stored["parents"]
        if not self.base_version:
            del stored["base"], stored["lessons"], stored["scopes"]
        return stored
