"""Descriptions of models and lessons, which the commands and the daemon print."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from sensord.util.text import escape_unprintable, format_count
lazy from sensord.api.training import Taught
lazy from sensord.detect.model import Model
lazy from sensord.training.incremental.lessons import Lesson
lazy from sensord.training.scores import ClassScore


def format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(counts).most_common())


def describe_model(model: Model) -> dict[str, Any]:
    return {
        "version": model.version,
        "method": model.metadata.method,
        "classes": model.classes,
        "features": model.features,
        "selected": model.metadata.selected_features,
        "key_features": model.key_features,
        "rows": model.metadata.row_counts,
        "prototypes": len(model.memory.labels),
        "lessons": model.metadata.lesson_ids,
    }


def format_model_summary(model: Model) -> str:
    lesson_count = format_count(len(model.metadata.lesson_ids), "lesson")
    sizes = f"{len(model.classes)} classes, {len(model.features)} features, {lesson_count}"
    return f"model {model.version} ({model.metadata.method}): {sizes}"


def format_scores(scores: Mapping[str, ClassScore], title: str) -> str:
    """Return a table in which `flagged` is the share with any attack's label, and `named` that with their own."""
    names = {name: escape_unprintable(name, 60) for name in scores}
    width = max(map(len, [title, *names.values()]))
    rows = (
        f"{names[name]:{width}}  {each.rows:10,}  {each.flagged:7.1%}  {each.named:7.1%}"
        for name, each in scores.items()
    )
    return "\n".join([f"{title:{width}}  {'rows':>10}  flagged    named", *rows])


def format_lesson(lesson: Lesson) -> str:
    parts = [format_counts(lesson.rows)] if lesson.replayed_summaries else []
    if lesson.patterns:
        parts.append(f"{format_count(len(lesson.patterns), 'channel prototype')} of {lesson.label}")
    if lesson.scope:
        parts.append(f"{lesson.label or 'benign'} for {json.dumps(lesson.scope)}")
    return "; ".join(parts) or "nothing in the input needs excusing"


def format_outcome(outcome: Taught, as_json: bool, dry_run: bool) -> str:
    """Return the output of `sensord teach`, with a final newline."""
    lesson = outcome.lesson
    if as_json:
        details = {"lesson": lesson.id, "taught": lesson.rows, "dropped": outcome.dropped, "scope": lesson.scope}
        return json.dumps(describe_model(outcome.model) | details | {"channels": outcome.channels}) + "\n"
    taught = "already taught" if outcome.repeated else format_lesson(lesson)
    last_line = "dry run: the model is unchanged" if dry_run else format_model_summary(outcome.model)
    return "\n".join([*outcome.channels, f"lesson {lesson.id}: {taught}", last_line, ""])
