"""Scores of a model on labelled rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sensord.schema.families import BENIGN
from sensord.training.base_model import train_model
from sensord.training.data.table import Table, sample_per_class
from sensord.training.evaluation.protocol import split_table
from sensord.training.settings import Settings

MAX_TRIAL_ROWS = 10_000  # per attack class, of the model whose held-out scores `train` prints


@dataclass(frozen=True)
class ClassScore:
    rows: int
    flagged: float  # the share of the rows that got any attack's label; for benign rows, the false positive rate
    named: float  # the share that got their own label


type ScoreCallback = Callable[[dict[str, ClassScore]], None]


def compute_scores(
    labels: np.ndarray, predicted: np.ndarray, counts: np.ndarray | None = None
) -> dict[str, ClassScore]:
    """Return the score of each class in `labels`, benign first. An element stands for `counts` rows, by default 1.

    Rows with an empty label are skipped.
    """
    counts = np.ones(len(labels), np.int64) if counts is None else counts
    is_named = np.strings.lower(labels) == np.strings.lower(predicted)
    names, class_indices = np.unique(labels, return_inverse=True)
    totals = [np.bincount(class_indices, counts * mask).tolist() for mask in (True, predicted != BENIGN, is_named)]
    scores = {
        name: ClassScore(int(rows), flagged / rows, named / rows)
        for name, rows, flagged, named in zip(names.tolist(), *totals, strict=True)
    }
    return {name: scores[name] for name in sorted(scores.keys() - {""}, key=lambda name: (name != BENIGN, name))}


def compute_held_out_scores(table: Table, settings: Settings) -> dict[str, ClassScore]:
    """Train a trial model on 70% of a sample of the distinct rows of `table`, and score it on the others."""
    rng = np.random.default_rng(settings.seed)
    rows = sample_per_class(table.encode_labels(table.classes), MAX_TRIAL_ROWS, rng, benign_factor=8)
    train, test = split_table(table.select_rows(rows).drop_duplicates(), settings.seed)
    if not len(test):
        return {}
    model = train_model(train, settings).model
    return compute_scores(test.labels, np.array(model.classes)[model.score(test.values).label])
