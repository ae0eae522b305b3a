"""Updates of a model directory: install a base model, add a lesson, or remove one.

The lessons file is the source of truth; the taught model is derived from it and the base model. Each file is replaced
atomically, so a concurrent reader loads a complete model, old or new.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from sensord import log
from sensord.detect import model_files
from sensord.detect.encoder import unscale_features
from sensord.detect.model import Model, RebuildRequiredError
from sensord.errors import SensordError
from sensord.storage import tensor_file
from sensord.storage.directories import create_shared_directory, lock_directory
from sensord.training.base_model import BaseModel
from sensord.training.data.table import Table
from sensord.training.incremental.lessons import Lesson, append_lesson, read_lessons, write_lessons
from sensord.training.incremental.replay import apply_lessons, attach_lessons, draw_rows, merge_summaries

MAX_DETECTION_LOSS = 0.05  # the largest drop in a known attack's detection rate that one lesson may cause
_CHECKED_ROWS = 20_000


@dataclass(frozen=True)
class UpdateResult:
    model: Model
    lesson: Lesson
    repeated: bool = False  # the lesson was already stored, and nothing changed


def _find_base_directory(directory: Path) -> Path:
    return (
        directory if model_files.BASE_FILE in model_files.list_model_files(directory) else model_files.BUNDLED_DIRECTORY
    )


def load_base_model(directory: Path) -> BaseModel:
    """Return the base model in `directory`, or the bundled one if it has none."""
    return BaseModel.load(_find_base_directory(directory))


def load_stored_model(directory: Path) -> Model:
    """Return the stored model. Raise RebuildRequiredError unless it matches the current base model and lessons."""
    model = Model.load(directory)
    try:
        lesson_ids = [lesson.id for lesson in _read_complete_lessons(directory)]
    except (SensordError, OSError) as error:
        if not model.metadata.lesson_ids:
            raise
        log.warning(f"using {directory / model_files.TAUGHT_FILE}, which cannot be rebuilt: {error}")
        return model
    if lesson_ids != model.metadata.lesson_ids:
        raise RebuildRequiredError(directory, f"does not match {model_files.LESSONS_FILE}")
    base_version = model.metadata.base_version
    if base_version and base_version != Model.read(_find_base_directory(directory) / model_files.BASE_FILE).version:
        raise RebuildRequiredError(directory, "was derived from another base model")
    return model


def load_current_model(directory: Path) -> Model:
    """Return the stored model, rebuilt in memory if it is unusable or stale. `refresh_model` stores the result."""
    try:
        return load_stored_model(directory)
    except RebuildRequiredError as error:
        model = _rebuild_model(directory, read_lessons(directory))
        log.warning(f"applied the lessons again in memory: {error}")
        return model


def refresh_model(directory: Path) -> Model:
    model_files.require_model_files(directory)
    with _lock_model_directory(directory):
        lessons = _read_complete_lessons(directory)
        _write_taught_model(directory, _rebuild_model(directory, lessons), lessons)
        return Model.load(directory)


def _rebuild_model(directory: Path, lessons: Sequence[Lesson]) -> Model:
    """Apply `lessons` to the base model. Without torch, a SOINN encoder stays frozen, as with `--frozen`."""
    base = load_base_model(directory)
    return apply_lessons(base, lessons, None if find_spec("torch") else replace(base.settings, tune_encoder=False))


def _read_complete_lessons(directory: Path) -> list[Lesson]:
    """Return the lessons. A missing file counts as empty only if the taught model has no lessons either."""
    names = model_files.list_model_files(directory)
    if (
        model_files.TAUGHT_FILE in names
        and model_files.LESSONS_FILE not in names
        and Model.load(directory).metadata.lesson_ids
    ):
        raise SensordError(
            f"{directory / model_files.LESSONS_FILE} is missing; restore it, "
            f"or delete {model_files.TAUGHT_FILE} to discard its lessons"
        )
    return read_lessons(directory)


def _check_lesson_features(directory: Path, features: Sequence[str]) -> None:
    """Raise SensordError if a stored lesson lacks more than half of the columns of `features`."""
    if not all(lesson.has_features(features) for lesson in read_lessons(directory)):
        raise SensordError(f"{directory} holds lessons about another kind of input; train into a new directory")


def install_base_model(base: BaseModel, directory: Path) -> Model:
    """Store `base` in `directory`, and apply the existing lessons to it."""
    with _lock_model_directory(directory):
        _check_lesson_features(directory, base.model.features)
        lessons = _read_complete_lessons(directory)
        model = apply_lessons(base, lessons) if lessons else base.model
        base.save(directory)
        _write_taught_model(directory, model, lessons)
        return model


def summarise_table(directory: Path, table: Table, note: str = "") -> Lesson:
    """Return the lesson of the rows in `table`, for the base model of `directory`."""
    base = load_base_model(directory)
    return Lesson.from_table(table.select_features(base.model.features), base.settings, note)


def add_lesson(
    directory: Path, table: Table, note: str = "", force: bool = False, frozen: bool = False
) -> UpdateResult:
    """Add a lesson from `table`; see `store_lessons`."""
    return store_lessons(directory, [summarise_table(directory, table, note)], force, frozen)


def store_lessons(
    directory: Path, added: Sequence[Lesson], force: bool = False, frozen: bool = False, dry_run: bool = False
) -> UpdateResult:
    """Add those of `added` that are new. Without `force`, reject them if they lower a known attack's detection rate.

    With `frozen`, a SOINN model's encoder is not fine-tuned. With `dry_run`, nothing is written.
    """
    with _lock_model_directory(directory):
        base_model = Model.read(_find_base_directory(directory) / model_files.BASE_FILE)
        updated = lessons = _read_complete_lessons(directory)
        try:
            before = load_stored_model(directory) if lessons else base_model
        except RebuildRequiredError:
            before = _rebuild_model(directory, lessons)
            if not dry_run:
                _write_taught_model(directory, before, lessons)
        for lesson in added:
            if all(lesson.id != each.id for each in updated):
                updated = append_lesson(updated, lesson)
        if updated is lessons:
            return UpdateResult(before, added[-1], repeated=True)
        if any(lesson.replayed_summaries for lesson in updated[len(lessons) :]):
            base = load_base_model(directory)
            after = apply_lessons(base, updated, replace(base.settings, tune_encoder=False) if frozen else None)
            if not force:
                _check_detection_loss(base, lessons, before, after)
        else:
            after = attach_lessons(before, base_model.version, updated)
        if not dry_run:
            write_lessons(directory, updated)
            _write_taught_model(directory, after, updated)
        return UpdateResult(after, added[-1])


def remove_lesson(directory: Path, lesson_id: str = "") -> UpdateResult:
    """Remove the lesson `lesson_id`, or the last one if that is empty."""
    model_files.require_model_files(directory)
    with _lock_model_directory(directory):
        lessons = _read_complete_lessons(directory)
        removed = next((lesson for lesson in reversed(lessons) if lesson_id in ("", lesson.id)), None)
        if removed is None:
            which = f"no lesson {lesson_id}" if lesson_id else "no lessons"
            raise SensordError(f"{directory} has {which}; `sensord model history` lists what can be undone")
        lessons.remove(removed)
        model = _rebuild_model(directory, lessons)
        write_lessons(directory, lessons)
        _write_taught_model(directory, model, lessons)
        return UpdateResult(Model.load(directory), removed)


def _write_taught_model(directory: Path, model: Model, lessons: Sequence[Lesson]) -> None:
    if lessons or not (directory / model_files.BASE_FILE).exists():
        model.write(directory / model_files.TAUGHT_FILE)
    else:
        (directory / model_files.TAUGHT_FILE).unlink(missing_ok=True)


def _check_detection_loss(base: BaseModel, lessons: Sequence[Lesson], before: Model, after: Model) -> None:
    known = merge_summaries(base, lessons)
    rows, _ = draw_rows(known, _CHECKED_ROWS, np.random.default_rng(base.settings.seed + 1))
    values, totals = unscale_features(rows.inputs), np.bincount(rows.labels, rows.weights)
    rate_before, rate_after = (
        np.bincount(rows.labels, rows.weights * (model.score(values).label > 0)) / totals for model in (before, after)
    )
    losses = [
        f"{name} (detected {rate_before[label]:.0%}, then {rate_after[label]:.0%})"
        for label, name in enumerate(known.classes)
        if label and rate_before[label] - rate_after[label] > MAX_DETECTION_LOSS
    ]
    if losses:
        raise SensordError(
            f"lesson refused: it would hide {', '.join(losses)}; "
            "take the attacks out of what it calls benign, or pass --force"
        )


@contextmanager
def _lock_model_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, so that concurrent updates are serialised. Remove a new one left empty."""
    if directory.resolve() == model_files.BUNDLED_DIRECTORY.resolve():
        raise SensordError(f"{directory} is the read-only bundled model; give a new directory, which will build on it")
    created = not directory.exists()
    create_shared_directory(directory)
    with lock_directory(directory, blocking=True):
        try:
            for name in model_files.MODEL_FILES:
                tensor_file.check_replaceable(directory / name)
            yield
        finally:
            if created and not any(directory.iterdir()):
                directory.rmdir()
