"""Running experiments over seeds, and showing the results as tables and plots."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
lazy from matplotlib.figure import Figure

from sensord.training.base_model import Progress
from sensord.training.data.table import Table
from sensord.training.evaluation.protocol import Metrics
lazy from sensord.training.evaluation.experiments import EXPERIMENTS, Dataset

Report = dict[str, dict[str, list[Metrics]]]  # by experiment, then by row: the metrics of each seed
_COLUMNS = ("ACC", "FM", "LA", "F1", "macro-F1", "FPR", "seconds", "MB")


def run_experiments(
    tables: Sequence[Table], experiments: Sequence[str], seeds: int = 5, progress: Progress = lambda step: None
) -> Report:
    """Run the named experiments on the pooled tables."""
    data = Dataset.from_tables(tables)
    progress(f"{len(data.table):,} rows, after dropping {data.table.dropped['duplicate']:,} duplicates")
    report: Report = {}
    for experiment in experiments:
        for seed in range(seeds):
            progress(f"{experiment}, seed {seed + 1} of {seeds}")
            for row, metrics in EXPERIMENTS[experiment](data, seed):
                report.setdefault(experiment, {}).setdefault(row, []).append(metrics)
    return report


def compute_mean(runs: Sequence[Metrics], metric: str) -> float:
    return float(np.mean([run[metric] for run in runs]))


def format_cell(values: Sequence[float]) -> str:
    """Format the mean of `values`, with the standard deviation if there are several."""
    if not values:
        return ""
    digits = 2 if abs(np.mean(values)) < 10 else 1
    return f"{np.mean(values):.{digits}f}" + (f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else "")


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |" for line in lines)


def format_report(report: Report) -> str:
    parts = []
    for experiment, rows in report.items():
        own = (key for runs in rows.values() for key, value in runs[0].items() if isinstance(value, float))
        columns = list(dict.fromkeys([*_COLUMNS, *own]))
        columns = [column for column in columns if any(column in runs[0] for runs in rows.values())]
        lines = [
            [name, *(format_cell([run[key] for run in runs if key in run]) for key in columns)]
            for name, runs in rows.items()
        ]
        parts.append(format_markdown_table([[experiment, *columns], *lines]))
    if "continual" in report:
        parts.append(format_attack_table(report["continual"]["Memory-LGBM"]))
    return "\n\n".join(parts)


def format_attack_table(runs: Sequence[Metrics]) -> str:
    columns = {"Detected before taught": "untaught", "Detected at the end": "detected", "Named at the end": "named"}
    lines = [
        [attack, *(format_cell([run[key][attack] for run in runs if attack in run[key]]) for key in columns.values())]
        for attack in runs[0]["detected"]
    ]
    return format_markdown_table([["Attack", *columns], *lines])


def write_report(report: Report, directory: Path) -> None:
    """Write results.json and a plot for each experiment to `directory`."""

    (directory / "results.json").write_text(json.dumps(report, indent=1))
    for experiment, rows in report.items():
        shown = [column for column in _COLUMNS if any(column in runs[0] for runs in rows.values())]
        figure = Figure((2 + 1.7 * len(shown), 1 + 0.4 * len(rows)), layout="constrained")
        for axes, column in zip(figure.subplots(1, len(shown), sharey=True), shown, strict=True):
            for row_index, runs in enumerate(rows.values()):
                values = [run[column] for run in runs if column in run]
                axes.plot(values, [-row_index] * len(values), "o", color="C0", alpha=0.6)
            axes.set(title=column, yticks=range(0, -len(rows), -1), yticklabels=list(rows))
            axes.grid(alpha=0.3)
        figure.savefig(directory / f"{experiment}.png")
