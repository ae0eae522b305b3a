"""Classification of each row of a table, one block at a time."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from sensord.detect.encoder import scale_features
from sensord.detect.memory import OnlinePrototypes
from sensord.detect.model import Model
from sensord.detect.schema import MAX_CLASSES
from sensord.training.data.column_layout import LABEL, READABLE, ColumnLayout
from sensord.training.data.table_reader import read_blocks
from sensord.training.scores import ClassScore, compute_scores

MAX_NOVEL_GROUPS = 64
MAX_LABEL_GROUPS = 50_000  # combinations of the label columns and the prediction; beyond it, there are no scores
_MAX_REPRESENTATIVE_ROWS = 200_000  # from which the class of each combination is decided
_PREDICTION, _COUNT = "\0prediction", "\0count"


class TableClassifier:
    """The counts are complete once `classify_blocks` is exhausted."""

    def __init__(self, path: Path, model: Model) -> None:
        self._path, self._model = path, model
        self.row_count = 0
        self.dropped: Counter[str] = Counter()  # by reason
        self.prediction_counts: Counter[str] = Counter()
        self._prototypes = OnlinePrototypes(MAX_NOVEL_GROUPS, len(model.encoder.latent_bias), model.metadata.tau)
        self._label_counts: _LabelCounts | None = None

    def classify_blocks(self) -> Iterator[pl.DataFrame]:
        """Yield one output row per input row.

        The columns are `prediction`, `score`, and `novel`: a group number for a row that matches no prototype. All are
        null for an unreadable row.
        """
        for layout, block in read_blocks(self._path, self.dropped, model_features=self._model.features):
            verdicts = self._classify_rows(layout.select_model_features(block), block[READABLE])
            self.row_count += len(verdicts)
            self.prediction_counts.update(dict(verdicts["prediction"].drop_nulls().value_counts().rows()))
            self._label_counts = self._label_counts or _LabelCounts(layout)
            self._label_counts.add_rows(block, verdicts["prediction"])
            yield verdicts

    def _classify_rows(self, values: np.ndarray, readable: pl.Series) -> pl.DataFrame:
        model = self._model
        predictions = model.score(values)
        novel = (predictions.similarity < model.metadata.tau) & readable.to_numpy()
        groups = np.zeros(len(values), np.int32)
        groups[novel] = 1 + self._prototypes.assign_vectors(model.encoder.encode_rows(scale_features(values[novel])))
        frame = pl.DataFrame(
            {
                "prediction": pl.Series(model.classes).gather(predictions.label),
                "score": predictions.score,
                "novel": pl.Series(groups).replace(0, None),
            }
        )
        return frame.select(pl.when(readable).then(pl.col(name)).alias(name) for name in frame.columns)

    def compute_scores(self) -> dict[str, ClassScore]:
        """Return the score of each class that the table's labels name."""
        return self._label_counts.compute_scores() if self._label_counts else {}


class _LabelCounts:
    """The row count of each combination of prediction and possible label columns, which all rows decide among."""

    def __init__(self, layout: ColumnLayout) -> None:
        self._layout, self._detail_columns = layout, layout.list_detail_columns()
        self._groups = pl.DataFrame()
        self._has_overflowed = False

    def add_rows(self, block: pl.DataFrame, predictions: pl.Series) -> None:
        if self._has_overflowed:
            return
        rows = block.select(
            LABEL, *self._detail_columns, predictions.alias(_PREDICTION), pl.lit(1, pl.Int64).alias(_COUNT)
        )
        groups = pl.concat([self._groups, rows.filter(block[READABLE])], how="diagonal")
        self._detail_columns = [name for name in self._detail_columns if groups[name].n_unique() < MAX_CLASSES]
        groups = groups.group_by(LABEL, *self._detail_columns, _PREDICTION, maintain_order=True).agg(pl.sum(_COUNT))
        while len(groups) > MAX_LABEL_GROUPS and self._detail_columns:
            self._detail_columns.pop()
            groups = groups.group_by(LABEL, *self._detail_columns, _PREDICTION, maintain_order=True).agg(pl.sum(_COUNT))
        # A copy in Python, since a gathered string would keep its whole block's buffer alive.
        self._groups = pl.DataFrame(groups.to_dict(as_series=False), groups.schema)
        self._has_overflowed = len(groups) > MAX_LABEL_GROUPS

    def compute_scores(self) -> dict[str, ClassScore]:
        if self._has_overflowed or not len(self._groups):
            return {}
        counts = self._groups[_COUNT].to_numpy()
        repeats = np.ceil(counts * min(_MAX_REPRESENTATIVE_ROWS / counts.sum(), 1)).astype(np.int64)
        rows = self._groups[np.repeat(np.arange(len(counts)), repeats)].with_columns(pl.lit(True).alias(READABLE))
        classes = self._layout.resolve_labels(rows).classes[np.cumsum(repeats) - 1]
        return compute_scores(classes, self._groups[_PREDICTION].to_numpy().astype(str), counts)
