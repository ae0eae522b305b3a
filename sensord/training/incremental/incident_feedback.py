"""Conversion of an analyst's label for an incident into a lesson."""

from pathlib import Path

import numpy as np

from sensord.detect import model_files
from sensord.detect.channel_model import ChannelModel
from sensord.detect.encoder import unscale_features
from sensord.detect.prototypes.lessons import LessonPrototypes
from sensord.detect.prototypes.shipped import load_shipped_memory
from sensord.errors import SensordError
from sensord.incidents.incident import Incident
from sensord.schema.families import BENIGN
from sensord.schema.features import ALL
from sensord.training.data.columns import to_class_name
from sensord.training.data.table import Table, list_missing_columns
from sensord.training.incremental import teaching
from sensord.training.incremental.lessons import Lesson, LessonDraft
from sensord.training.incremental.scopes import VerdictTerms, build_scope, list_alert_types
from sensord.training.prototypes.selection import ChannelSelector

_ROW_COUNT = 300  # drawn from an incident's feature means and standard deviations
_RELATIVE_NOISE = 0.15  # added to the standard deviation, as a fraction of the mean, to generalise


def parse_label(label: str) -> str:
    if not (name := to_class_name(label)):
        raise SensordError(f"--label is {label!r}; expected benign, or a class name for the attack")
    return name


def create_selector(directory: Path) -> ChannelSelector:
    """Return a selector that checks channels against the bundled benign prototypes and those of `directory`."""
    memory, has_model = load_shipped_memory(), model_files.list_model_files(directory)
    lessons = teaching.load_current_model(directory).metadata.patterns if has_model else []
    benign_lessons = [each for each in lessons if each.label == BENIGN]
    return ChannelSelector(ChannelModel.load(), memory, LessonPrototypes(memory, benign_lessons))


def build_incident_lesson(directory: Path, incident: Incident | None, label: str, terms: VerdictTerms) -> LessonDraft:
    """Return the lesson that gives `label` to `incident`, or without one, to the domain or signature in `terms`.

    `benign` suppresses the incident's scope. Another label is learned by the memory or the flow model, whichever
    detected the incident, and otherwise renames the incidents with the same signature, note or scope.
    """
    name, note = parse_label(label), f"incident {incident.id}" if incident else "verdict"
    if name == BENIGN or not incident or terms.to_pair():
        return LessonDraft(Lesson.from_memory(name, note, build_scope(incident, terms)))
    if incident.patterns or (is_flow_lesson(incident, name, terms) and _has_flow_features(directory, incident)):
        if terms.expires:
            raise SensordError("--expires applies to verdicts; what a model learns stays until `model rollback`")
        note = f"{note}: {terms.reason}" if terms.reason else note
        if not is_flow_lesson(incident, name, terms):
            patterns, lines = create_selector(directory).select_patterns(incident)
            return LessonDraft(Lesson.from_memory(name, note, patterns=patterns), lines)
        return LessonDraft(teaching.summarise_table(directory, _draw_incident_rows(incident, name), note))
    if alert_types := list_alert_types(incident):
        return LessonDraft(Lesson.from_memory(name, note, terms.annotate_scope({"pairs": alert_types})))
    return LessonDraft(Lesson.from_memory(name, note, build_scope(incident, terms)))


def is_flow_lesson(incident: Incident, label: str, terms: VerdictTerms) -> bool:
    """Return whether the lesson refits the flow model's trees, provided that `incident` has its features."""
    has_channels = bool(incident.patterns) and (bool(incident.group) or not incident.behaviour)
    return bool(incident.behaviour) and not has_channels and parse_label(label) != BENIGN and not terms.to_pair()


def _has_flow_features(directory: Path, incident: Incident) -> bool:
    """Return whether `incident` has every feature of the model in `directory`. One from logs does not."""
    assert incident.behaviour
    return not list_missing_columns(teaching.load_base_model(directory).model.features, [*incident.behaviour.mean])


def _draw_incident_rows(incident: Incident, label: str) -> Table:
    assert incident.behaviour
    names = list(incident.behaviour.mean)
    mean, std = (
        np.array([part[name] for name in names]) for part in (incident.behaviour.mean, incident.behaviour.spread)
    )
    is_categorical = np.array([name in ALL and ALL[name].is_categorical for name in names])
    std = std + _RELATIVE_NOISE * np.maximum(mean, 0) * ~is_categorical
    scaled = np.random.default_rng(0).normal(mean, std, (_ROW_COUNT, len(names))).clip(np.where(mean < 0, -1, 0))
    return Table(
        names,
        unscale_features(np.where(is_categorical, scaled.round(), scaled).astype(np.float32)),
        np.full(_ROW_COUNT, label),
    )
