"""Baselines from scikit-learn and XGBoost."""

from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from xgboost import XGBClassifier

from sensord.detect.encoder import scale_features
from sensord.detect.model import Model
from sensord.training.data.table import Table, compute_mean_and_std, concatenate_tables
from sensord.training.methods.boosting import select_tree_columns
from sensord.training.methods.oversampling import balance_classes
from sensord.training.settings import Settings


class KnnSvm:
    """KNN-SVM: use five neighbours if they agree, and otherwise an SVM. Support vectors carry over between rounds."""

    def __init__(self) -> None:
        self._support_tables: list[Table] = []

    def learn_round(self, table: Table, is_last: bool) -> None:
        if not self._support_tables:
            self._mean, self._std = compute_mean_and_std(scale_features(table.values))
        table = concatenate_tables([*self._support_tables, table])
        points = self._standardise_rows(table.values)
        self._svm = SVC(C=100).fit(points, table.labels)
        self._support_tables = [table.select_rows(self._svm.support_)]
        self._neighbours = KNeighborsClassifier(5).fit(points, table.labels)

    def _standardise_rows(self, values: np.ndarray) -> np.ndarray:
        return (scale_features(values) - self._mean) / self._std

    def predict_labels(self, values: np.ndarray) -> np.ndarray:
        points = self._standardise_rows(values)
        votes = self._neighbours.predict_proba(points)
        predicted = self._neighbours.classes_[votes.argmax(1)]
        if (is_ambiguous := votes.max(1) < 1).any():
            predicted[is_ambiguous] = self._svm.predict(points[is_ambiguous])
        return predicted

    def count_retained_bytes(self) -> int:
        return self._support_tables[0].values.nbytes


def predict_with_other_classifiers(
    model: Model, settings: Settings, train: Table, test: Table
) -> dict[str, np.ndarray]:
    """Return the predictions of a random forest and of XGBoost, trained on the same inputs as `model`'s trees."""
    selected_indices = np.array([model.features.index(name) for name in model.metadata.selected_features])
    columns = select_tree_columns(selected_indices, len(model.features), settings)
    rows = balance_classes(
        train.to_scaled_rows(model.classes), True, False, np.random.default_rng(settings.seed)
    ).append_latent_vectors(model.encoder)
    scaled = scale_features(test.values)
    test_inputs = np.hstack([scaled, model.encoder.encode_rows(scaled)])[:, columns]
    classifiers: dict[str, Any] = {
        "Random forest for LightGBM": RandomForestClassifier(30, random_state=settings.seed),
        "XGBoost for LightGBM": XGBClassifier(
            n_estimators=30, colsample_bytree=0.5, n_jobs=1, random_state=settings.seed
        ),
    }
    return {
        name: np.array(model.classes)[classifier.fit(rows.inputs[:, columns], rows.labels).predict(test_inputs)]
        for name, classifier in classifiers.items()
    }
