"""sensord evaluate"""

import json
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from sensord.cli.common import (
    PATH,
    UNCHECKED_PATH,
    benign_labels_option,
    create_progress_logger,
    json_option,
    label_column_option,
)
from sensord.errors import build_missing_extra_error
lazy from sensord.sinks.owners import EVALUATE
lazy from sensord.storage.atomic import DIRECTORY_MODE
lazy from sensord.storage.ownership import check_not_input, write_output
lazy from sensord.training.evaluation import report
lazy from sensord.training.inputs import TrainingInputs

EXPERIMENTS = "continual", "baselines", "published", "ablations", "components", "slots", "official", "soinn"


@click.command("evaluate")
@click.argument(
    "tables", nargs=-1, required=True, type=UNCHECKED_PATH, help="Labelled tables of one kind, which are pooled."
)
@click.option(
    "--experiment",
    "-e",
    "experiments",
    type=click.Choice(EXPERIMENTS),
    multiple=True,
    default=["continual", "baselines"],
    help="Repeatable; else continual and baselines.",
)
@click.option(
    "--seeds",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    metavar="N",
    help="How many splits and orders of attacks.",
)
@click.option("--out", type=PATH, metavar="DIR", help="Also write results.json and plots here.")
@label_column_option
@benign_labels_option
@json_option
def evaluate_tables(
    tables: tuple[Path, ...],
    experiments: tuple[str, ...],
    seeds: int,
    out: Path | None,
    label_column: str,
    benign_labels: tuple[str, ...],
    as_json: bool,
) -> None:
    """Run the papers' experiments on labelled tables.

    Attacks are learned one at a time, and what is forgotten is measured.
    """
    if not all(map(find_spec, ("torch", "sklearn", "xgboost", "matplotlib"))):
        raise build_missing_extra_error("running the experiments", "train")

    progress = create_progress_logger()
    experiment_names = [*dict.fromkeys(experiments)]
    output_paths = (
        [out / name for name in (*(f"{each}.png" for each in experiment_names), "results.json")] if out else []
    )
    check_not_input(output_paths, tables)
    for path in output_paths:  # fail before the experiments, which may take hours
        EVALUATE.check_file(path)
        path.parent.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
    results = report.run_experiments(
        TrainingInputs(tables, label_column=label_column, benign_labels=benign_labels, progress=progress).read_tables(),
        experiment_names,
        seeds,
        progress,
    )
    if out:
        _write_report(results, output_paths)
    print(json.dumps(results) if as_json else report.format_report(results))


def _write_report(results: report.Report, output_paths: list[Path]) -> None:
    with TemporaryDirectory() as temporary_directory:
        report.write_report(results, Path(temporary_directory))
        for path in output_paths:
            if (rendered_path := Path(temporary_directory, path.name)).exists():
                with write_output(path, EVALUATE) as file:
                    file.write(rendered_path.read_bytes())
