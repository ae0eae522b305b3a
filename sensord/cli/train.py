"""sensord train"""

import json
from pathlib import Path
from typing import Any

import click
import msgspec

import sensord
from sensord.api.descriptions import describe_model, format_model_summary, format_scores
from sensord.cli.common import (
    benign_labels_option,
    create_progress_logger,
    json_option,
    label_column_option,
    label_option,
    labelled_inputs_argument,
    model_directory_option,
)


@click.command("train")
@labelled_inputs_argument(required=True)
@model_directory_option(required=True)
@click.option(
    "--method",
    type=click.Choice(["memory-lgbm", "soinn", "deep-soinn"]),
    default="memory-lgbm",
    show_default=True,
    help="The classifier.",
)
@click.option(
    "--select",
    type=click.Choice(["doa", "eho", "none"]),
    help="Feature selection by dingo or elephant herding optimisation; else doa, or none for captures.",
)
@label_option
@label_column_option
@benign_labels_option
@click.option(
    "--seed",
    type=click.IntRange(0, 2**31 - 2),
    default=0,
    show_default=True,
    metavar="N",
    help="The same seed and inputs give the same model.",
)
@json_option
def train_model(inputs: tuple[Path, ...], directory: Path, as_json: bool, **options: Any) -> None:
    """Make a new model from labelled tables or captures."""
    scores: dict[str, Any] = {}
    model = sensord.train(inputs, directory, on_step=create_progress_logger(), on_scores=scores.update, **options)
    if as_json:
        details = {"dropped": model.metadata.dropped_counts, "held_out": msgspec.to_builtins(scores)}
        print(json.dumps(describe_model(model) | details))
        return
    print(format_model_summary(model))
    if scores:
        print(format_scores(scores, "held out"))
