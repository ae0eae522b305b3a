"""Fit the two bundled flow models, for packets and for conn.log, with score thresholds from cross-validation.

    python -m pcaps training build/generated
    python -m benchmarks.flow_training build/generated --cache build/features [--held-out DIRECTORY]

Each capture of the development split, and each set of logs, is scored by a model that was fitted without its fold.
A family's score threshold then rises from its default until the incidents in real benign traffic are within a budget.
"""

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.detection import print_table
from benchmarks.flow_corpus import (
    CONN_LOG,
    GENERATED,
    LOGS,
    PACKETS,
    REAL,
    Recording,
    Variant,
    read_recordings,
)
from benchmarks.held_out import get_held_out_path
from benchmarks.splits import FOLD_COUNT, TEST_FOLD
from sensord.capture.points import ALL_TIME
from sensord.detect import model_files
from sensord.detect.model import Model
from sensord.incidents.aggregates import OPENED, AggregateTable
from sensord.schema.families import BENIGN, get_family
from sensord.storage import tensor_file
from sensord.training.base_model import BaseModel
from sensord.training.data.captures import UNLABELLED
from sensord.training.data.table import Table
from sensord.training.detector import fitting
from sensord.training.settings import Settings

# A third of the whole sensor's budget of false incidents: 1 in 10,000 flows, and 1 for each network's logs
FLOWS_PER_FALSE_INCIDENT, FALSE_INCIDENTS_PER_LOG_SET = 30_000, 1 / 3
_THRESHOLD_STEP = 1.25
_FOLD_SETTINGS = replace(fitting.SETTINGS, encoder_steps=1, max_clusters=4)  # only the trees are used


class Alerts(NamedTuple):
    """The snapshots of `recording` that a model has flagged."""

    recording: Recording
    classes: tuple[str, ...]
    snapshot_indices: np.ndarray
    labels: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_model(cls, recording: Recording, model: Model) -> Alerts:
        predictions = model.score(recording.matrix, nearest=False)
        indices = np.flatnonzero(predictions.label)
        return cls(recording, model.classes, indices, predictions.label[indices], predictions.score[indices])

    def list_families(self, thresholds: Mapping[str, float]) -> list[str]:
        """Return the family of each aggregate that the engine would report with `thresholds`."""
        if not len(self.labels):
            return []
        changes = AggregateTable(self.classes, 0, (), (), False, thresholds).add_predictions(
            self.recording.snapshots,
            self.snapshot_indices,
            np.empty((len(self.labels), 0), np.float32),
            (self.labels, self.scores),
            ALL_TIME.stop,
        )
        return [self.classes[change.aggregate["label"]] for change in changes if change.kind == OPENED]


def fit_model(recordings: Sequence[Recording], variant: Variant, settings: Settings) -> BaseModel:
    """A long benign recording of real traffic gives several tables, so that all its rows may be hard negatives."""
    sources, tables = [], []
    for recording in recordings:
        table = Table(variant.features, recording.matrix, recording.labels).select_rows(recording.labels != UNLABELLED)
        is_divided = recording.origin != GENERATED and recording.capture.label == BENIGN
        step = fitting.BENIGN_POOL if is_divided else max(len(table), 1)
        for start in range(0, len(table), step):
            sources.append(recording.capture.path.name if recording.origin == LOGS else recording.capture.source)
            tables.append(fitting.sample_rows(table.select_rows(np.arange(start, min(start + step, len(table))))))
    return fitting.fit_detector(sources, tables, settings, lambda step: None)


def fit_fold_model(recordings: Sequence[Recording], variant: Variant, fold: int) -> BaseModel:
    """Fit a model on `recordings` without those of `fold`."""
    return fit_model([each for each in recordings if each.fold != fold], variant, _FOLD_SETTINGS)


def fit_score_thresholds(alerts: Sequence[Alerts], variant: Variant) -> dict[str, float]:
    """Raise the threshold of the family with the most false incidents, until all of them are within the budget."""
    benign = [each for each in alerts if each.recording.capture.label == BENIGN]
    captures, log_sets = ([each for each in benign if each.recording.origin == origin] for origin in (REAL, LOGS))
    flow_count = sum(each.recording.flow_count for each in captures)
    budget = flow_count / FLOWS_PER_FALSE_INCIDENT + len(log_sets) * FALSE_INCIDENTS_PER_LOG_SET
    defaults = {label: float(get_family(label).score_threshold) for label in sorted(variant.labels - {BENIGN})}
    thresholds = dict(defaults)
    while True:
        counts = Counter(family for each in (*captures, *log_sets) for family in each.list_families(thresholds))
        if counts.total() <= budget:
            return thresholds
        family = max(counts, key=lambda name: (counts[name], defaults[name] / thresholds[name]))
        thresholds[family] = round(thresholds[family] * _THRESHOLD_STEP, 1)


def report_folds(alerts: Sequence[Alerts], thresholds: Mapping[str, float]) -> None:
    """Print, by label and origin, the recordings in which an incident opens: any in benign ones, else of the label."""
    totals: Counter[tuple[str, str]] = Counter()
    reported: Counter[tuple[str, str]] = Counter()
    for each in alerts:
        label, families = each.recording.capture.label, each.list_families(thresholds)
        totals[label, each.recording.origin] += 1
        reported[label, each.recording.origin] += bool(families) if label == BENIGN else label in families
    rows = [(*key, thresholds.get(key[0], ""), f"{reported[key]} of {totals[key]}") for key in sorted(totals)]
    print_table(["Label", "Origin", "Score threshold", "With an incident, out of fold"], rows)


def save_model(base: BaseModel, thresholds: dict[str, float], variant: Variant, directory: Path) -> None:
    """The model for conn.log takes no lessons, so it needs no summaries. Package data is world-readable."""
    model = base.model.replace_metadata(score_thresholds=thresholds)
    sections = {model_files.MODEL_SECTION: model.to_section()}
    if variant is CONN_LOG:
        directory /= CONN_LOG.name
    else:
        sections[model_files.SUMMARIES_SECTION] = base.summaries.to_section()
    directory.mkdir(parents=True, exist_ok=True)
    tensor_file.write_sections(directory / model_files.BASE_FILE, sections, permissions=0o644)
    print(f"model {model.version} is in {directory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("generated", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="a directory for the extracted features")
    parser.add_argument("--held-out", type=Path, help="also save the models of each fold and of the test split here")
    parser.add_argument("--only", choices=[PACKETS.name, CONN_LOG.name])
    args = parser.parse_args()
    for variant in (each for each in (PACKETS, CONN_LOG) if args.only in (None, each.name)):
        recordings = list(read_recordings(variant, args.generated, args.cache))
        development = [each for each in recordings if each.fold != TEST_FOLD]
        models = {fold: fit_fold_model(development, variant, fold) for fold in range(FOLD_COUNT)}
        alerts = [Alerts.from_model(each, models[each.fold].model) for each in development]
        thresholds = fit_score_thresholds(alerts, variant)
        report_folds(alerts, thresholds)
        if args.held_out:
            models[TEST_FOLD] = fit_fold_model(development, variant, TEST_FOLD)
            for fold, model in models.items():
                save_model(model, thresholds, variant, get_held_out_path(args.held_out, fold))
        save_model(fit_model(recordings, variant, fitting.SETTINGS), thresholds, variant, model_files.BUNDLED_DIRECTORY)


if __name__ == "__main__":
    main()
