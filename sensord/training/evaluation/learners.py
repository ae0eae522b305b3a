"""sensord's methods as learners: a base model from the first round, and a lesson from each later one."""

from dataclasses import replace

import numpy as np

from sensord.detect.model import Model
from sensord.training.base_model import BaseModel, train_model
from sensord.training.data.table import Table
from sensord.training.incremental.lessons import Lesson, append_lesson
from sensord.training.incremental.replay import apply_lessons
from sensord.training.settings import Settings


class IncrementalLearner:
    base: BaseModel
    model: Model

    def __init__(self, settings: Settings, evaluate_each_round: bool = True) -> None:
        self._settings, self._evaluate_each_round = settings, evaluate_each_round
        self._lessons: list[Lesson] = []

    def learn_round(self, table: Table, is_last: bool) -> None:
        if not hasattr(self, "base"):
            self.base = train_model(table, self._settings)
            self.model = self.base.model
            return
        self._lessons = append_lesson(self._lessons, Lesson.from_table(table, self._settings))
        # The model depends only on the base model and the lessons, so rounds that are not evaluated need no fit.
        if is_last or self._evaluate_each_round:
            settings = (
                self._settings if is_last else replace(self._settings, multiclass_parameters={"num_iterations": 1})
            )
            self.model = apply_lessons(self.base, self._lessons, settings)

    def predict_labels(self, values: np.ndarray) -> np.ndarray:
        return np.array(self.model.classes)[self.model.score(values).label]

    def count_retained_bytes(self) -> int:
        summaries = [self.base.summaries, *filter(None, (lesson.summaries for lesson in self._lessons))]
        sections = [self.model.to_section(), *(each.to_section() for each in summaries)]
        return sum(array.nbytes for _, arrays in sections for array in arrays.values())


class MemorylessLearner(IncrementalLearner):
    """Stores no prototypes or clusters, so each round's model is fitted on that round's rows alone."""

    def learn_round(self, table: Table, is_last: bool) -> None:
        self.base = train_model(table, replace(self._settings, early_exit=False, max_clusters=1))
        self.model = self.base.model


class PublishedLearner(IncrementalLearner):
    """Memory-LGBM with the paper's settings.

    These are the features selected in round one, trees on the latent vector alone, a learning rate of 0.05, and 20
    prototypes per class without variance.
    """

    def __init__(self, seed: int) -> None:
        rate = {"learning_rate": 0.05, "feature_fraction": 1.0}
        super().__init__(
            Settings(seed=seed, tree_inputs="code", max_clusters=20, replay_variance=False, binary_parameters=rate)
        )

    def learn_round(self, table: Table, is_last: bool) -> None:
        if not hasattr(self, "base"):
            self._names = table.names
            self._selected = train_model(table, self._settings).model.metadata.selected_features
            self._settings = replace(self._settings, select="none")
        super().learn_round(table.select_features(self._selected), is_last)

    def predict_labels(self, values: np.ndarray) -> np.ndarray:
        return np.array(self.model.classes)[self.model.bind(self._names).score(values).label]
