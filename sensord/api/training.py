"""Train a model, update it incrementally, and classify a table with it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import msgspec
lazy import polars

from sensord.api.models import resolve_model
from sensord.config import Config
from sensord.detect.model import Model
from sensord.errors import SensordError, build_missing_extra_error
from sensord.incidents.incident import Incident
from sensord.training.base_model import Progress
from sensord.training.incremental import teaching
from sensord.training.incremental.incident_feedback import build_incident_lesson
from sensord.training.incremental.lessons import Lesson
from sensord.training.incremental.scopes import VerdictTerms
from sensord.training.scores import ClassScore, ScoreCallback
from sensord.training.settings import Method, Selector
lazy from sensord.training import classification
lazy from sensord.training.incremental.file_lessons import build_file_lesson
lazy from sensord.training.inputs import TrainingInputs

type DataFrame = polars.DataFrame  # an alias, or the dataclass would import Polars for every job
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Taught:
    model: Model  # with the lesson
    lesson: Lesson
    repeated: bool  # the directory already held this lesson, and is unchanged
    dropped: Mapping[str, int]  # rows of the input, by reason
    channels: Sequence[str] = ()  # a line on each channel that was selected or left out


@dataclass(frozen=True)
class Classified:
    verdicts: DataFrame
    dropped: Mapping[str, int]  # rows that could not be read and have empty verdicts, by reason
    scores: Mapping[str, ClassScore]  # by class; empty if the table has no labels
    row_count: int
    predictions: Mapping[str, int]  # rows by predicted class


def train(
    source: Paths,
    model: str | os.PathLike[str],
    *,
    method: Method = "memory-lgbm",
    select: Selector | None = None,
    label: str = "",
    label_column: str = "",
    benign_labels: str | Iterable[str] = (),
    seed: int = 0,
    on_step: Progress = lambda step: None,
    on_scores: ScoreCallback | None = None,
) -> Model:
    """Train a new model in the directory `model`, from labelled tables, manifests, or captures with a `label`.

    `benign_labels` are further labels, or glob patterns, that mean benign. With `on_scores` and tables, a trial
    model is trained too, and its scores on held-out rows are passed to it.
    """
    if not find_spec("torch"):  # before the inputs are read, which may take minutes
        raise build_missing_extra_error("training a new model", "train")

    settings = {"method": method, "seed": seed} | ({"select": select} if select else {})
    inputs = TrainingInputs(
        _list_paths(source), label, label_column, progress=on_step, benign_labels=_list_labels(benign_labels)
    )
    return teaching.install_base_model(inputs.train_model(on_scores, **settings), Path(model))


def teach(
    source: Paths | Incident,
    model: str | os.PathLike[str],
    *,
    label: str = "",
    label_column: str = "",
    benign_labels: str | Iterable[str] = (),
    labels: Paths = (),
    attackers: Sequence[str] = (),
    victims: Sequence[str] = (),
    config: Config | None = None,
    domain: str = "",
    signature_id: int | None = None,
    reason: str = "",
    expires: date | None = None,
    force: bool = False,
    frozen: bool = False,
    dry_run: bool = False,
    on_step: Progress = lambda step: None,
) -> Taught:
    """Add a lesson to the directory `model`, from the inputs of `train` or from an incident.

    A new directory extends the bundled model. `labels` are eve.json or notice.log files about the captures.
    Captures and logs are analysed with `config`, except for its suppressions.
    With `domain` or `signature_id`, `source` may be empty: the verdict then applies to every host.
    """
    directory, terms = Path(model), VerdictTerms(domain, signature_id, reason, expires)
    incident, paths = (source, []) if isinstance(source, Incident) else (None, _list_paths(source))
    if paths:
        if terms.to_pair() or expires:
            raise SensordError("--domain, --signature-id and --expires apply to a verdict, not to files")
        alerts, patterns = _list_paths(labels), _list_labels(benign_labels)
        config = msgspec.structs.replace(config or Config(), suppress=())  # which would hide the incidents to teach
        inputs = TrainingInputs(paths, label, label_column, attackers, victims, on_step, alerts, patterns, config)
        draft = build_file_lesson(directory, inputs, reason, force)
    elif config:
        raise SensordError("--config applies to captures and logs, not to a verdict")
    else:
        draft = build_incident_lesson(directory, incident, label, terms)
    outcome = teaching.store_lessons(directory, [draft.lesson], force, frozen or not paths, dry_run)
    return Taught(outcome.model, outcome.lesson, outcome.repeated, draft.dropped, draft.channels)


def classify(
    table: str | os.PathLike[str],
    model: Model | str | os.PathLike[str],
    *,
    on_verdicts: Callable[[DataFrame], object] | None = None,
) -> Classified:
    """Classify each row of `table`, which must have the model's columns.

    The result's `verdicts` take 24 bytes a row. With `on_verdicts` they are empty: it receives each block instead.
    """
    classifier, blocks = classification.TableClassifier(Path(table), resolve_model(model)), []
    for verdicts in classifier.classify_blocks():
        if on_verdicts:
            on_verdicts(verdicts)
            blocks = [verdicts.clear()]
        else:
            blocks.append(verdicts)
    predictions = dict(sorted(classifier.prediction_counts.items()))
    scores = classifier.compute_scores()
    return Classified(polars.concat(blocks), classifier.dropped, scores, classifier.row_count, predictions)


def _list_labels(labels: str | Iterable[str]) -> list[str]:
    return [labels] if isinstance(labels, str) else [*map(str, labels)]


def _list_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [*map(Path, paths)]
