"""Export and import of lessons, in the format of lessons.safetensors."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sensord.detect import model_files
from sensord.detect.metadata import HostPair, Scope
from sensord.detect.patterns import Pattern
from sensord.detect.prototypes.descriptors import IDENTIFYING_TOKENS
from sensord.errors import SensordError
from sensord.schema.families import BENIGN
from sensord.storage import tensor_file
from sensord.training.incremental import teaching
from sensord.training.incremental.lessons import Lesson, read_lesson_file, read_lessons

_SITE_TERMS = {"src", "dst", "domain"}


def _remove_site_data(lesson: Lesson) -> Lesson | None:
    """Return `lesson` without hosts, names and free text, or None if nothing else is left. Its id stays.

    A term with a host is dropped whole: without the host it would apply everywhere.
    """
    scope: Scope | None = None
    pairs: list[HostPair] = lesson.scope.get("pairs", []) if lesson.scope else []
    if lesson.scope and (pairs := [pair for pair in pairs if not _SITE_TERMS & pair.keys()]):
        scope = Scope(pairs=pairs) | (Scope(expires=lesson.scope["expires"]) if "expires" in lesson.scope else Scope())
    patterns = list(lesson.patterns)
    if lesson.label == BENIGN:
        patterns = [
            Pattern(each.features, {key: value for key, value in each.tokens.items() if key not in IDENTIFYING_TOKENS})
            for each in patterns
        ]
    summaries = lesson.replayed_summaries
    if not (scope or patterns or summaries):
        return None
    return replace(lesson, note="imported", summaries=summaries, scope=scope, patterns=patterns)


def export_lessons(directory: Path, path: Path, include_site_data: bool) -> tuple[int, int]:
    """Write the lessons of `directory` to the new file `path`. Return how many were written, and how many omitted."""
    model_files.require_model_files(directory)
    lessons = read_lessons(directory)
    exported = lessons if include_site_data else [*filter(None, map(_remove_site_data, lessons))]
    if not exported:
        advice = "; those that name hosts or domains need --include-site-data" if lessons else ""
        raise SensordError(f"{directory} has no lesson to export{advice}")
    if path.exists():
        raise SensordError(f"{path} exists; remove it, or choose another name")
    tensor_file.write_sections(path, {lesson.id: lesson.to_section() for lesson in exported})
    return len(exported), len(lessons) - len(exported)


def import_lessons(directory: Path, path: Path, force: bool, dry_run: bool) -> Sequence[Lesson]:
    """Add the lessons in `path` that `directory` lacks, and return them."""
    known_ids, features = (
        {each.id for each in read_lessons(directory)},
        teaching.load_base_model(directory).model.features,
    )
    lessons = [each for each in read_lesson_file(path) if each.id not in known_ids]
    for lesson in lessons:
        if lesson.replayed_summaries and not lesson.has_features(features):
            raise SensordError(f"lesson {lesson.id} in {path} is about another kind of input than the model")
    if lessons:
        teaching.store_lessons(directory, lessons, force, frozen=True, dry_run=dry_run)
    return lessons
