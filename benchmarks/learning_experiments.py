"""Run every experiment of docs/experiments.md, print its tables and draw its figure.

    python -m benchmarks.learning_experiments DATASETS RESULTS [--only EXPERIMENT...]

Each result is kept in RESULTS as JSON and not computed again, so a run can be stopped and resumed.
"""

import argparse
import json
import sys
from functools import cache
from pathlib import Path

from matplotlib.figure import Figure

from sensord.training.evaluation import report
from sensord.training.evaluation.experiments import EXPERIMENTS, Dataset
from sensord.training.inputs import TrainingInputs

TABLES = {
    "CICIDS2017 corrected": ["cicids2017-improved/cicids2017_improved_sample.csv.xz"],
    "CICIDS2017 pooled": ["cicids2017/cicids2017_pooled.csv.xz"],
    "NSL-KDD": ["nsl-kdd/KDDTrain+.txt.xz", "nsl-kdd/KDDTest+.txt.xz"],
    "UNSW-NB15": ["unsw-nb15/UNSW_NB15_testing-set.csv.xz"],
    "KDD Cup 99": ["kddcup99/kddcup.data_10_percent.csv.xz"],
}
MAIN_TABLES = list(TABLES)[:4]
PLAN = [  # experiment, tables, seeds
    ("continual", MAIN_TABLES, 5),
    ("baselines", MAIN_TABLES, 5),
    ("soinn", ["CICIDS2017 pooled"], 5),
    ("official", ["NSL-KDD"], 1),
    ("published", MAIN_TABLES, 1),
    ("soinn", ["KDD Cup 99"], 1),
    ("ablations", MAIN_TABLES, 1),
    ("components", MAIN_TABLES[2:], 1),
    ("slots", MAIN_TABLES, 1),
]


@cache
def load_dataset(datasets, name):
    return Dataset.from_tables(TrainingInputs([datasets / file for file in TABLES[name]]).read_tables())


def run_experiment(datasets, results, experiment, name, seeds):
    path = results / f"{experiment}-{name}.json"
    rows = json.loads(path.read_text()) if path.exists() else {}
    for seed in range(min(map(len, rows.values()), default=0), seeds):
        print(f"{name}: {experiment}, seed {seed}", file=sys.stderr)
        load_dataset(datasets, name).tuned |= {
            row: runs[0]["chosen"] for row, runs in rows.items() if "chosen" in runs[0]
        }
        for row, metrics in EXPERIMENTS[experiment](load_dataset(datasets, name), seed):
            rows.setdefault(row, []).append(metrics)
        path.write_text(json.dumps(rows))
    return rows


def draw_forgetting(reports, path):
    figure = Figure((9, 3.2), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 3), ("FM", "ACC", "F1"), strict=True):
        for name in MAIN_TABLES:
            rows = reports[name]["slots"]
            axes.plot(
                list(map(int, rows)), [report.compute_mean(runs, measure) for runs in rows.values()], "o-", label=name
            )
        axes.set(xscale="log", xlabel="slots for each attack", title=f"{measure}, %")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", nargs="+", default=[step[0] for step in PLAN])
    parser.add_argument("--tables", nargs="+", default=[*TABLES], choices=TABLES)
    parser.add_argument("--seeds", type=int, default=5, help="at most")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    reports = {name: {} for name in TABLES}
    for experiment, names, seeds in PLAN:
        for name in (each for each in names if experiment in options.only and each in options.tables):
            reports[name][experiment] = run_experiment(
                options.datasets, options.results, experiment, name, min(seeds, options.seeds)
            )
    for name, table_reports in reports.items():
        print(f"## {name}\n\n{report.format_report(table_reports)}\n")
    if all("slots" in reports[name] for name in MAIN_TABLES):
        draw_forgetting(reports, options.results / "forgetting.png")


if __name__ == "__main__":
    main()
