"""A bounded random sample of the rows of tables that are too large to train on whole.

Each row gets a random priority, and the lowest are kept, so rows can be discarded while the input is read.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from sensord.training.data.column_layout import LABEL, READABLE, ColumnLayout
from sensord.training.data.table import Table

MAX_SAMPLE_CELLS = 50_000_000  # training needs about 25 bytes for each
MIN_CLASS_ROWS = 10_000  # are kept of each class, as long as those fill at most a quarter of the sample
SAMPLED_OUT = "sampled out"  # the reason in `Table.dropped`
_PRIORITY = "\0priority"
_ROW_OVERHEAD_CELLS = 48  # a row's label, weight and latent vector


def get_max_rows(feature_count: int) -> int:
    return MAX_SAMPLE_CELLS // (feature_count + _ROW_OVERHEAD_CELLS)


def select_sample(classes: np.ndarray, priorities: np.ndarray, max_rows: int) -> np.ndarray:
    """Return a mask of the `max_rows` lowest `priorities`, in which the lowest of each of `classes` come first."""
    order = np.lexsort((priorities, classes))
    _, class_starts, class_counts = np.unique(classes[order], return_index=True, return_counts=True)
    rank_in_class = np.arange(len(order)) - np.repeat(class_starts, class_counts)
    is_reserved = np.empty(len(order), bool)
    is_reserved[order] = rank_in_class < min(MIN_CLASS_ROWS, max_rows // 4 // max(len(class_counts), 1))
    is_selected = np.zeros(len(order), bool)
    is_selected[np.lexsort((priorities, ~is_reserved))[:max_rows]] = True
    return is_selected


class BlockSampler:
    """Samples the converted blocks of one table after another. A table within the limit is returned unchanged.

    From a larger one, the unreadable rows are removed first, and with `requires_labels` the unlabelled ones.
    """

    def __init__(self, benign_labels: Sequence[str], requires_labels: bool) -> None:
        self._benign_labels, self._requires_labels = benign_labels, requires_labels
        self._rng = np.random.default_rng(0)
        self._blocks: list[pl.DataFrame] = []
        self._max_rows = 0

    def add_block(self, block: pl.DataFrame, layout: ColumnLayout, dropped: Counter[str]) -> None:
        if not self._blocks:
            self._max_rows = get_max_rows(layout.count_features(block))
        block = _compact_strings(block)
        self._blocks.append(block.with_columns(pl.Series(_PRIORITY, self._rng.random(len(block)))))
        if sum(map(len, self._blocks)) > 1.5 * self._max_rows:
            self._blocks = [self._reduce_blocks(layout, dropped)]

    def pop_sample(self, layout: ColumnLayout, dropped: Counter[str]) -> tuple[pl.DataFrame, np.ndarray]:
        """Return the sample of the current table, and its priorities."""
        frame = self._reduce_blocks(layout, dropped)
        return frame.drop(_PRIORITY), frame[_PRIORITY].to_numpy()

    def _reduce_blocks(self, layout: ColumnLayout, dropped: Counter[str]) -> pl.DataFrame:
        frame, self._blocks = pl.concat(self._blocks), []
        if len(frame) <= self._max_rows:
            return frame
        is_kept = frame[READABLE].to_numpy(writable=True)
        if self._requires_labels:
            labels = frame.select(pl.col(LABEL).unique())
            missing_labels = labels[LABEL].filter(layout.get_classes(labels, self._benign_labels) == "")
            is_unlabelled = is_kept & frame[LABEL].is_in(missing_labels.to_list()).to_numpy()
            is_unlabelled[is_unlabelled.argmax()] = False  # one remains, so that a table without labels is recognised
            dropped["no label"] += int(is_unlabelled.sum())
            is_kept &= ~is_unlabelled
        indices = np.flatnonzero(is_kept)
        classes = frame.select(pl.struct(layout.list_label_columns()).hash()).to_series().to_numpy()[indices]
        indices = indices[select_sample(classes, frame[_PRIORITY].to_numpy()[indices], self._max_rows)]
        dropped[SAMPLED_OUT] += int(is_kept.sum()) - len(indices)
        return _compact_strings(frame[indices if len(indices) else [0]])


def _compact_strings(frame: pl.DataFrame) -> pl.DataFrame:
    """Copy the text of `frame`: a selected string would keep the buffer of its whole block alive."""
    return frame.with_columns(pl.col(pl.String) + "")


def sample_tables(tables: Sequence[Table]) -> list[Table]:
    """Return `tables`, which have `priorities`, reduced to one sample."""
    max_rows = get_max_rows(len({name for table in tables for name in table.names}))
    if sum(map(len, tables)) <= max_rows:
        return [*tables]
    classes = np.unique(np.concatenate([table.labels for table in tables]), return_inverse=True)[1]
    priorities = np.concatenate([np.asarray(table.priorities) for table in tables])
    masks = np.split(select_sample(classes, priorities, max_rows), np.cumsum([*map(len, tables)])[:-1])
    return [
        replace(table.select_rows(mask), dropped=table.dropped + Counter({SAMPLED_OUT: int((~mask).sum())}))
        for table, mask in zip(tables, masks, strict=True)
    ]
