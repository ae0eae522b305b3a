"""Incremental updates of a detector. Each new attack gets per-class models, so known attacks keep their scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sensord.detect.encoder import unscale_features
from sensord.detect.forest import Forest, TreeClassifier
from sensord.detect.model import Model
from sensord.training.data.table import Rows
from sensord.training.detector.class_models import fit_class_model
from sensord.training.detector.feature_subsets import FeatureSubset, infer_feature_subset, select_similar_rows
from sensord.training.methods.boosting import fit_binary_forest, fit_multiclass_forest
from sensord.training.settings import Settings

_VARIANT_COUNT = 1500  # per taught attack
_INTENSITY = 0.55, 1.4  # a variant's distance from the baseline, relative to the lesson's
_SUBSTITUTION_PROBABILITY = 0.6  # for each feature outside the subset
_BENIGN_WEIGHT = 100.0  # higher than in training: summaries cover less benign variation than the rows did


def update_detector(
    model: Model, trees: TreeClassifier, rows: Rows, is_replayed: np.ndarray, class_count: int, settings: Settings
) -> TreeClassifier:
    """Return updated `trees`. Rows `is_replayed` come from the base summaries; their targets are `model`'s outputs."""
    rng, columns = np.random.default_rng(settings.seed), np.arange(len(model.features))
    settings = replace(
        settings,
        binary_parameters=settings.binary_parameters | {"num_iterations": 80},
        multiclass_parameters=settings.multiclass_parameters | {"num_iterations": 20},
    )
    predictions, attack = model.score(unscale_features(rows.inputs)), rows.labels > 0
    relabelled = rows._replace(labels=np.where(is_replayed, predictions.label, rows.labels))
    if (~is_replayed & ~attack).any():
        is_retained = is_replayed | ~attack
        binary = fit_binary_forest(
            relabelled.select_rows(is_retained),
            columns,
            settings,
            trees,
            np.where(is_replayed, predictions.score, 0)[is_retained],
        )
        trees = trees._replace(binary=binary)
    if not (~is_replayed & attack).any():
        return trees

    benign, known_attacks, class_models, multiclass_rows = (
        rows.select_rows(~attack),
        rows.inputs[is_replayed & attack],
        [],
        [relabelled],
    )
    for label in np.unique(rows.labels[~is_replayed & attack]):
        lesson = rows.select_rows(~is_replayed & (rows.labels == label))
        subset = infer_feature_subset(lesson.inputs, benign.inputs, model.features)
        exact = dict.fromkeys(columns.tolist(), 0)
        class_models.append(fit_class_model(lesson, benign, exact, settings, _BENIGN_WEIGHT))
        if any(subset.values()):
            variants = _generate_variants(lesson, subset, benign.inputs, known_attacks, model.features, rng)
            class_models.append(fit_class_model(variants, benign, subset, settings, _BENIGN_WEIGHT))
            generated = variants, _substitute_features(variants, subset, known_attacks, rng)
            multiclass_rows[0] = _relabel_covered_rows(model, lesson, subset, multiclass_rows[0])
            multiclass_rows += (_keep_other_families(model, lesson, each) for each in generated)
    multiclass = fit_multiclass_forest(
        Rows(*map(np.concatenate, zip(*multiclass_rows, strict=True))), class_count, columns, settings, trees
    )
    return TreeClassifier(trees.binary, multiclass, Forest.concatenate_outputs(class_models))


def find_parent_families(model: Model, rows: Rows, classes: Sequence[str]) -> dict[str, str]:
    """Return the attack that `model` most often sees in the `rows` of each class that it lacks."""
    predicted, parents = model.score(unscale_features(rows.inputs)).label, {}
    for label in range(len(model.classes), len(classes)):
        if len(attacks := predicted[(rows.labels == label) & (predicted > 0)]):
            parents[classes[label]] = model.classes[np.bincount(attacks).argmax()]
    return parents


def _relabel_covered_rows(model: Model, lesson: Rows, subset: FeatureSubset, rows: Rows) -> Rows:
    """Give the label of `lesson` to the `rows` of its parent family that are within its discriminative features' range.

    Otherwise they would outweigh a lesson that only gives a name to one kind of a known attack.
    """
    parent = np.bincount(model.score(unscale_features(lesson.inputs)).label).argmax()
    columns = [column for column, direction in subset.items() if direction]
    values, taught = rows.inputs[:, columns], lesson.inputs[:, columns]
    is_covered = ((values >= taught.min(0)) & (values <= taught.max(0))).all(1) & (rows.labels == parent) & (parent > 0)
    return rows._replace(labels=np.where(is_covered, lesson.labels[0], rows.labels))


def _keep_other_families(model: Model, lesson: Rows, generated: Rows) -> Rows:
    """Give a `generated` row the label that `model` predicts, if that is an attack that it does not see in `lesson`."""
    seen, predicted = (model.score(unscale_features(each.inputs)).label for each in (lesson, generated))
    is_other = (predicted > 0) & (np.bincount(seen, minlength=len(model.classes))[predicted] < 0.1 * (seen > 0).sum())
    return generated._replace(labels=np.where(is_other, predicted, generated.labels))


def _generate_variants(
    lesson: Rows,
    subset: FeatureSubset,
    benign: np.ndarray,
    known_attacks: np.ndarray,
    names: Sequence[str],
    rng: np.random.Generator,
) -> Rows:
    """Return augmented rows of `lesson`, with varied intensity and other attacks' non-discriminative features."""
    rows = lesson.select_rows(rng.choice(len(lesson.labels), _VARIANT_COUNT, p=lesson.weights / lesson.weights.sum()))
    discriminative_columns = [column for column, direction in subset.items() if direction]
    baseline = np.median(select_similar_rows(lesson.inputs, benign, names), axis=0)[discriminative_columns]
    intensity = rng.uniform(*_INTENSITY, (_VARIANT_COUNT, 1)) * rng.normal(
        1, 0.15, (_VARIANT_COUNT, len(discriminative_columns))
    )
    rows.inputs[:, discriminative_columns] = baseline + (rows.inputs[:, discriminative_columns] - baseline) * intensity
    is_substituted = rng.random(rows.inputs.shape) < _SUBSTITUTION_PROBABILITY
    is_substituted[:, [*subset]] = False
    others = rng.choice(
        select_similar_rows(lesson.inputs, np.vstack([known_attacks, lesson.inputs]), names), _VARIANT_COUNT
    )
    return Rows(
        np.where(is_substituted, others, rows.inputs),
        rows.labels,
        np.full(_VARIANT_COUNT, lesson.weights.sum() / _VARIANT_COUNT),
    )


def _substitute_features(
    variants: Rows, subset: FeatureSubset, known_attacks: np.ndarray, rng: np.random.Generator
) -> Rows:
    """Return known attacks with the discriminative features of `variants`, so that these determine the class."""
    discriminative_columns = [column for column, direction in subset.items() if direction]
    inputs = rng.choice(np.vstack([known_attacks, variants.inputs]), _VARIANT_COUNT)
    inputs[:, discriminative_columns] = variants.inputs[:, discriminative_columns]
    return variants._replace(inputs=inputs)
