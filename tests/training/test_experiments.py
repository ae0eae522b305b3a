"""The optional experiments of `evaluate`, on a small table with short training."""

from functools import partial

import pytest

from sensord.training.evaluation import experiments, learners, networks, report
from sensord.training.methods import selection
from sensord.training.settings import Settings


@pytest.mark.parametrize(
    ("experiment", "row", "count"),
    [
        ("ablations", "XGBoost for LightGBM", 10),
        ("published", "The paper's setting", 2),
        ("components", "Without the encoder", 3),
        ("official", "Memory-LGBM", 2),
        ("slots", "100", 4),
    ],
)
def test_experiment_learns_separable_table(experiment, row, count, make_rows, monkeypatch):
    for module in experiments, learners:
        monkeypatch.setattr(module, "Settings", partial(Settings, encoder_steps=20, replay_row_count=500))
    monkeypatch.setattr(selection, "ITERATIONS", 0)
    monkeypatch.setattr(selection, "_FULL_SET_PENALTY", -1)  # select all features, since later rounds need them
    monkeypatch.setattr(networks, "STEPS", 20)
    tables = [make_rows(seed, benign=150, scan=55, flood=55) for seed in (0, 1)]
    results = report.run_experiments(tables, [experiment], seeds=1)
    assert len(results[experiment]) == count
    assert results[experiment][row][0]["ACC"] > 85
    if experiment == "components":
        assert results[experiment]["Without the memory"][0]["FM"] > 10 > results[experiment][row][0]["FM"]
    assert f"| {row}" in report.format_report(results)
