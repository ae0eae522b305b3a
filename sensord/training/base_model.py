"""Training of a base model from a labelled table."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sensord.detect import model_files
from sensord.detect.forest import TreeClassifier
from sensord.detect.metadata import ModelMetadata
from sensord.detect.model import Model
from sensord.detect.schema import MAX_CLASSES, check_shape
from sensord.detect.soinn import Topology
from sensord.errors import SensordError
from sensord.schema.families import BENIGN
from sensord.storage import tensor_file
from sensord.training.data.table import Table, sample_per_class
from sensord.training.methods.boosting import fit_trees, select_tree_columns
from sensord.training.methods.feature_statistics import compute_baseline_percentiles, select_key_features
from sensord.training.methods.oversampling import balance_classes
from sensord.training.methods.prototypes import calibrate_early_exit, fit_prototypes
from sensord.training.methods.selection import select_features
from sensord.training.methods.summaries import Summaries, summarise_rows
from sensord.training.methods.topology import fit_topology
from sensord.training.settings import Settings
lazy from sensord.training.methods.autoencoder import fit_encoder

Progress = Callable[[str], None]
SAMPLE_ROWS = 2000  # per attack class, for all steps but the classifier; benign has eight times as many


@dataclass(frozen=True)
class BaseModel:
    """A trained model, with the summaries that incremental updates replay."""

    model: Model
    summaries: Summaries

    def save(self, directory: str | os.PathLike[str]) -> None:
        tensor_file.write_sections(
            Path(directory, model_files.BASE_FILE),
            {
                model_files.MODEL_SECTION: self.model.to_section(),
                model_files.SUMMARIES_SECTION: self.summaries.to_section(),
            },
        )

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> BaseModel:
        path = Path(directory, model_files.BASE_FILE)
        with tensor_file.translate_parse_errors(path):
            sections = tensor_file.read_sections(path, model_files.SUMMARIES_SECTION)
            base = cls(Model.read(path), Summaries.from_section(sections[model_files.SUMMARIES_SECTION]))
            base._check_consistency()
        return base

    def _check_consistency(self) -> None:
        if self.summaries.features != self.model.features:
            raise ValueError("summaries.features differs from model.features")
        if self.summaries.classes != self.model.classes:
            raise ValueError("summaries.classes differs from model.classes")
        if 0 not in self.summaries.labels:
            raise ValueError("summaries.labels has no benign cluster")
        check_shape("encoder.code_bias", self.model.encoder.latent_bias, (self.settings.latent_size,))

    @property
    def settings(self) -> Settings:
        return Settings.from_stored(self.model.metadata.stored_settings)


def train_model(table: Table, settings: Settings = Settings(), progress: Progress = lambda step: None) -> BaseModel:  # noqa: B008
    """Fit a model on all rows of `table`. Call `progress` with the name of each step as it starts."""

    if table.weights is not None:
        table = table.select_rows(np.asarray(table.weights) > 0)
    classes, names = table.classes, tuple(table.names)
    if BENIGN not in table.labels:
        raise SensordError("no row is labelled benign or normal; a model needs ordinary traffic to compare with")
    check_class_count(classes)
    rng = np.random.default_rng(settings.seed)
    rows = table.to_scaled_rows(classes)
    sampled = sample_per_class(rows.labels, SAMPLE_ROWS, rng, rows.weights, benign_factor=8)
    sample = rows.select_rows(sampled)

    selected_indices = np.arange(len(names))
    if settings.select != "none" and len(classes) > 1:
        progress(f"selecting features ({settings.select})")
        groups = None if table.groups is None else np.asarray(table.groups)[sampled]
        selected_indices = select_features(sample, groups, settings.select, rng)
    selected = [names[index] for index in selected_indices.tolist()]

    progress("summarising")
    summaries = summarise_rows(names, classes, rows, settings.max_clusters, rng)
    baseline_percentiles = compute_baseline_percentiles(names, table.values[sampled[sample.labels == 0]])
    key_features = select_key_features(selected, sample.inputs[:, selected_indices], sample.labels, classes)

    progress("fitting the encoder")
    encoder = fit_encoder(sample.inputs, settings)
    if settings.balance != "none":
        rows = balance_classes(rows, settings.balance == "adasyn", table.weights is not None, rng)

    classifier: TreeClassifier | Topology
    if settings.method == "memory-lgbm":
        progress("fitting the trees")
        columns = select_tree_columns(selected_indices, len(names), settings)
        classifier = fit_trees(rows.append_latent_vectors(encoder), len(classes), columns, settings)
    else:
        progress("growing the topology")
        encoder, classifier = fit_topology(encoder, rows, len(classes), settings)
    memory = fit_prototypes(encoder.encode_rows(sample.inputs), sample.labels, settings.tau)
    counts = np.bincount(table.encode_labels(classes)).tolist()
    metadata = ModelMetadata(
        stored_settings=settings.to_stored(),
        row_counts=dict(zip(classes, counts, strict=True)),
        selected_features=selected,
        dropped_counts=dict(table.dropped),
    )
    model = Model(names, classes, encoder, memory, classifier, baseline_percentiles, key_features, metadata)
    return BaseModel(calibrate_early_exit(model, table.values) if settings.early_exit else model, summaries)


def check_class_count(classes: Sequence[str]) -> None:
    if len(classes) > MAX_CLASSES:
        raise SensordError(f"{len(classes)} labels are more than the {MAX_CLASSES} allowed; is the label column right?")
