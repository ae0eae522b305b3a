"""Application of lessons to a base model by generative replay from the summaries of both."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sensord.detect.encoder import unscale_features
from sensord.detect.forest import TreeClassifier
from sensord.detect.memory import UNREACHABLE_SIMILARITY, Memory
from sensord.detect.metadata import LessonScope
from sensord.detect.model import Model
from sensord.detect.patterns import LessonPatterns
from sensord.detect.soinn import Topology
from sensord.training.base_model import SAMPLE_ROWS, BaseModel, check_class_count
from sensord.training.data.table import Rows, compute_mean_and_std, get_column_name, reorder_columns, sample_per_class
from sensord.training.incremental.detector_updates import find_parent_families, update_detector
from sensord.training.incremental.lessons import Lesson
from sensord.training.methods.boosting import fit_trees, select_tree_columns
from sensord.training.methods.feature_statistics import select_key_features
from sensord.training.methods.oversampling import TARGET_ROW_COUNT
from sensord.training.methods.prototypes import fit_prototypes
from sensord.training.methods.summaries import Summaries
from sensord.training.methods.topology import fit_topology
from sensord.training.settings import Settings

_MAX_DRAWS_PER_CLUSTER = 30  # on average, at most


def merge_summaries(base: BaseModel, lessons: Sequence[Lesson]) -> Summaries:
    """Return the clusters of `base`, then those of unscoped `lessons`. Class names are case-insensitive."""
    classes = {name.casefold(): name for name in base.model.classes}
    labels, counts, statistics = [base.summaries.labels], [base.summaries.counts], [base.summaries.statistics]
    for summaries in filter(None, (lesson.replayed_summaries for lesson in lessons)):
        for name in summaries.classes:
            classes.setdefault(name.casefold(), name)
        indices = np.array([list(classes).index(name.casefold()) for name in summaries.classes], np.int32)
        labels.append(indices[summaries.labels])
        counts.append(summaries.counts)
        statistics.append(_align_features(base.summaries, summaries))
    check_class_count(list(classes))
    return Summaries(base.model.features, tuple(classes.values()), *map(np.concatenate, (labels, counts, statistics)))


def _align_features(base: Summaries, lesson: Summaries) -> np.ndarray:
    """Return `lesson`'s statistics in `base`'s features. A missing one is imputed from the nearest base cluster."""
    statistics = reorder_columns(lesson.statistics.reshape(-1, len(lesson.features)), lesson.features, base.features)
    statistics = statistics.reshape(len(lesson), 4, -1)
    columns = set(map(get_column_name, lesson.features))
    known = np.array([get_column_name(name) in columns for name in base.features])
    if not known.all():
        mean, std = compute_mean_and_std(base.statistics[:, 0, known])
        base_points, lesson_points = (
            (clusters[:, 0, known] - mean) / std for clusters in (base.statistics, statistics)
        )
        nearest = ((base_points**2).sum(1) - 2 * lesson_points @ base_points.T).argmin(1)
        statistics[:, :, ~known] = base.statistics[nearest][:, :, ~known]
    return statistics


def draw_rows(summaries: Summaries, max_row_count: int, rng: np.random.Generator) -> tuple[Rows, np.ndarray]:
    """Return rows whose weights sum to their clusters' counts, and each row's cluster index.

    Small clusters and classes are oversampled, since their distributions are the least certain.
    """
    fraction = np.sqrt(summaries.counts) / np.bincount(summaries.labels)[summaries.labels] ** 0.3
    draws = np.ceil(fraction / fraction.sum() * min(max_row_count, _MAX_DRAWS_PER_CLUSTER * len(summaries))).astype(
        np.intp
    )
    clusters = np.arange(len(summaries)).repeat(draws)
    return Rows(
        summaries.draw_rows(clusters, rng), summaries.labels[clusters], (summaries.counts / draws)[clusters]
    ), clusters


def attach_lessons(model: Model, base_version: str, lessons: Sequence[Lesson]) -> Model:
    """Return `model` with the ids, scopes and patterns of `lessons` in its metadata, and the same classifier."""
    scopes: list[LessonScope] = [
        {"id": each.id, "labels": [each.label] if each.label else list(each.rows), **each.scope}
        for each in lessons
        if each.scope
    ]
    patterns = [LessonPatterns(each.id, each.label, [*each.patterns]) for each in lessons if each.patterns]
    lesson_ids = [lesson.id for lesson in lessons]
    return model.replace_metadata(base_version=base_version, lesson_ids=lesson_ids, scopes=scopes, patterns=patterns)


def apply_lessons(base: BaseModel, lessons: Sequence[Lesson], settings: Settings | None = None) -> Model:
    """Return the updated model. It depends only on `base` and `lessons`, so a rollback restores the earlier one."""
    settings = settings or base.settings
    model, merged = base.model, merge_summaries(base, lessons)
    model = attach_lessons(model, model.version, lessons)
    if len(merged) == len(base.summaries):
        return model
    rng = np.random.default_rng(settings.seed)
    rows, clusters = draw_rows(merged, settings.replay_row_count, rng)
    if not settings.replay_variance:
        rows = rows._replace(inputs=merged.statistics[clusters, 0])
    is_replayed = clusters < len(base.summaries)
    if settings.balance != "none":  # as in training, weight a rare attack as TARGET_ROW_COUNT rows
        totals = np.bincount(rows.labels, rows.weights)
        rows = rows._replace(
            weights=rows.weights * np.maximum(1, min(TARGET_ROW_COUNT, totals.max()) / totals)[rows.labels]
        )
    sampled = sample_per_class(rows.labels, SAMPLE_ROWS // 4, rng, rows.weights, benign_factor=8)
    sample = rows.select_rows(sampled)
    key_features = (
        select_key_features(model.features, sample.inputs, sample.labels, merged.classes) | model.key_features
    )

    classifier: TreeClassifier | Topology
    if isinstance(model.classifier, Topology):
        encoder, classifier = fit_topology(
            model.encoder, rows, len(merged.classes), settings, model.classifier.first, is_replayed
        )
        memory = fit_prototypes(encoder.encode_rows(sample.inputs), sample.labels, settings.tau)
    else:
        trees = model.classifier
        if model.has_class_models:
            parents = find_parent_families(model, rows.select_rows(~is_replayed), merged.classes)
            model = model.replace_metadata(parent_families=parents)
        refit = update_detector if model.has_class_models else _refit_trees
        encoder, classifier = model.encoder, refit(model, trees, rows, is_replayed, len(merged.classes), settings)
        memory = _append_prototypes(model, rows.select_rows(rng.permutation(np.flatnonzero(~is_replayed))), settings)
    return Model(
        model.features,
        merged.classes,
        encoder,
        memory,
        classifier,
        model.baseline_percentiles,
        key_features,
        model.metadata,
    )


def _refit_trees(
    model: Model, trees: TreeClassifier, rows: Rows, is_replayed: np.ndarray, class_count: int, settings: Settings
) -> TreeClassifier:
    """Append corrective trees if most rows are replayed from the base model; otherwise fit new forests."""
    columns = select_tree_columns(np.arange(len(model.features)), len(model.features), settings)
    if is_replayed.mean() < 0.5:
        return fit_trees(rows.append_latent_vectors(model.encoder), class_count, columns, settings)
    # Distil the base model on replayed rows, so that predictions change only near the lessons.
    predictions = model.score(unscale_features(rows.inputs))
    scores = np.where(is_replayed, predictions.score, rows.labels > 0)
    rows = rows._replace(labels=np.where(is_replayed, predictions.label, rows.labels))
    binary, multiclass = (
        settings.binary_parameters | {"num_iterations": 80},
        settings.multiclass_parameters | {"num_iterations": 12},
    )
    reduced_settings = replace(settings, binary_parameters=binary, multiclass_parameters=multiclass)
    return fit_trees(rows.append_latent_vectors(model.encoder), class_count, columns, reduced_settings, trees, scores)


def _append_prototypes(model: Model, lesson_rows: Rows, settings: Settings) -> Memory:
    """Append prototypes for `lesson_rows`. Disable the early exit, since a lesson may be near any prototype."""
    added = fit_prototypes(model.encoder.encode_rows(lesson_rows.inputs), lesson_rows.labels, settings.tau)
    memory = Memory(*map(np.concatenate, zip(model.memory, added, strict=True)))
    return memory._replace(min_similarity=np.full_like(memory.min_similarity, UNREACHABLE_SIMILARITY))
