"""The lesson log. Lessons are summaries that are independent of any model, and so remain valid after an upgrade."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np

from sensord.detect import model_files, schema
from sensord.detect.metadata import Scope, check_scope
from sensord.detect.patterns import LessonPatterns, Pattern
from sensord.errors import SensordError
from sensord.incidents.verdicts import check_rules
from sensord.storage import tensor_file
from sensord.training.data.table import Table, list_missing_columns
from sensord.training.methods.summaries import Summaries, summarise_rows
from sensord.training.settings import Settings

MAX_LESSONS, MAX_TOTAL_PATTERNS = 1000, 4096
MAX_TOTAL_CLUSTERS = 12_000  # above this, the clusters of the largest lessons are merged


@dataclass(frozen=True, eq=False)
class Lesson:
    id: str  # a digest of the content
    time: str
    note: str
    summaries: Summaries | None  # of flows
    scope: Scope | None = None  # the incidents that it suppresses or renames
    label: str = ""  # of `scope` and `patterns`; empty in a lesson of flows alone, and in format 1
    patterns: Sequence[Pattern] = ()  # of channels

    @classmethod
    def from_memory(
        cls,
        label: str,
        note: str,
        scope: Scope | None = None,
        patterns: Sequence[Pattern] = (),
        summaries: Summaries | None = None,
    ) -> Lesson:
        """Return a lesson whose id is the digest of its content."""
        header, arrays = cls("", "", "", summaries, scope, label, patterns).to_section()
        del header["time"], header["note"]
        name = tensor_file.compute_digest((header, arrays))[:8]
        return cls(name, datetime.now(UTC).isoformat(timespec="seconds"), note, summaries, scope, label, patterns)

    @classmethod
    def from_table(cls, table: Table, settings: Settings, note: str = "") -> Lesson:
        if not len(table):
            raise SensordError("the input has no labelled row to learn from")
        rng = np.random.default_rng(settings.seed)
        summaries = summarise_rows(
            table.names, table.classes, table.to_scaled_rows(table.classes), settings.max_clusters, rng
        )
        return cls.from_memory("", note, summaries=summaries)

    @property
    def replayed_summaries(self) -> Summaries | None:
        """The summaries that change the classifier. Those of a verdict of format 1 do not."""
        return self.summaries if self.label or not self.scope else None

    def has_features(self, features: Sequence[str]) -> bool:
        """Return whether its summaries, if any, have at least half of the columns of `features`."""
        missing = list_missing_columns(features, self.summaries.features if self.summaries else features)
        return 2 * len(missing) <= len(list_missing_columns(features, ()))

    def to_section(self) -> tensor_file.Section:
        header, arrays = self.summaries.to_section() if self.summaries else ({}, {})
        header |= {"time": self.time, "note": self.note, "scope": self.scope}
        if self.label:
            header |= {"label": self.label, "patterns": msgspec.to_builtins([*self.patterns])}
        return header, arrays

    @property
    def rows(self) -> dict[str, int]:
        """The number of source rows by class: flows, or else channels, or 1 for a verdict."""
        if not self.summaries:
            return {self.label: len(self.patterns) or 1}
        counts = np.bincount(self.summaries.labels, self.summaries.counts)
        return {self.summaries.classes[label]: round(counts[label]) for label in np.flatnonzero(counts).tolist()}


@dataclass(frozen=True)
class LessonDraft:
    """A lesson that is not yet stored, and what the user is told about its selection."""

    lesson: Lesson
    channels: Sequence[str] = ()
    dropped: Mapping[str, int] = field(default_factory=dict)


def read_lessons(directory: Path) -> list[Lesson]:
    """Return the lessons in `directory`, oldest first."""
    if model_files.LESSONS_FILE not in model_files.list_model_files(directory):
        return []
    return read_lesson_file(directory / model_files.LESSONS_FILE)


def read_lesson_file(path: Path) -> list[Lesson]:
    with tensor_file.translate_parse_errors(path):
        sections = tensor_file.read_sections(path)
        if len(sections) > MAX_LESSONS:
            raise ValueError(f"it has {len(sections):,} lessons; the limit is {MAX_LESSONS:,}")
        if (
            cluster_count := sum(len(arrays.get("labels", ())) for _, arrays in sections.values())
        ) > MAX_TOTAL_CLUSTERS:
            raise ValueError(f"it has {cluster_count:,} clusters; the limit is {MAX_TOTAL_CLUSTERS:,}")
        return [_parse_lesson(name, section) for name, section in sections.items()]


def _parse_lesson(name: str, section: tensor_file.Section) -> Lesson:
    time, note, scope = (section[0][key] for key in ("time", "note", "scope"))
    msgspec.convert((name, time, scope), tuple[schema.Name, schema.Name, Scope | None])
    if scope:
        check_scope(scope)
        check_rules(scope)
    if "label" not in section[0]:
        return Lesson(name, time, str(note), Summaries.from_section(section), scope)
    content = msgspec.convert(section[0] | {"id": name}, LessonPatterns)
    summaries = Summaries.from_section(section) if section[1] else None
    return Lesson(name, time, str(note), summaries, scope, content.label, content.patterns)


def write_lessons(directory: Path, lessons: Sequence[Lesson]) -> None:
    tensor_file.write_sections(directory / model_files.LESSONS_FILE, {each.id: each.to_section() for each in lessons})


def append_lesson(lessons: Sequence[Lesson], lesson: Lesson) -> list[Lesson]:
    """Return `lessons` with `lesson` appended, merging clusters to stay within MAX_TOTAL_CLUSTERS."""
    if len(lessons) >= MAX_LESSONS:
        raise SensordError(f"a model holds at most {MAX_LESSONS} lessons; undo some with `sensord model rollback`")
    updated = [*lessons, lesson]
    if sum(len(entry.patterns) for entry in updated) > MAX_TOTAL_PATTERNS:
        raise SensordError(
            f"the lessons exceed {MAX_TOTAL_PATTERNS:,} channel prototypes; undo some with `sensord model rollback`"
        )
    while sum(sizes := [len(entry.summaries or ()) for entry in updated]) > MAX_TOTAL_CLUSTERS:
        largest = sizes.index(max(sizes))
        summaries = updated[largest].summaries
        assert summaries
        coarser = summaries.merge_clusters()
        if len(coarser) == sizes[largest]:
            raise SensordError(
                f"the lessons exceed {MAX_TOTAL_CLUSTERS:,} clusters; undo some with `sensord model rollback`"
            )
        updated[largest] = replace(updated[largest], summaries=coarser)
    return updated
