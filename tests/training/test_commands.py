"""train, teach, classify, model and evaluate, through the executable."""

import csv
import json
import os

import numpy as np
import pytest

from sensord.detect.model import Model
from sensord.training.evaluation.protocol import build_rounds, run_stages, split_table
from sensord.training.incremental import teaching


def test_train_teach_classify_and_rollback(sensord, make_rows, write_csv, tmp_path):
    model = "--model", tmp_path / "model"
    trained = sensord("train", write_csv(tmp_path / "old.csv", make_rows(benign=300, scan=100)), *model, "--json")
    assert json.loads(trained.stdout)["key_features"]["scan"] == ["peers"]
    held_out = json.loads(trained.stdout)["held_out"]
    assert [each["rows"] for each in held_out.values()] == [90, 30]
    assert held_out["benign"]["flagged"] < 0.1 < 0.9 < held_out["scan"]["named"]
    assert "selecting features (doa)" in trained.stderr

    (tmp_path / "torch.py").write_text("raise ImportError")
    without_torch = os.environ | {"PYTHONPATH": str(tmp_path)}
    lesson = write_csv(tmp_path / "new.csv", make_rows(1, upload=200))
    sensord("teach", lesson, "--label", "leak", *model, env=without_torch)
    assert (
        "pip install '.[train]'"
        in sensord("train", tmp_path / "old.csv", *model, "--select", "none", env=without_torch, status=1).stderr
    )
    assert [entry["rows"] for entry in json.loads(sensord("model", "history", *model, "--json").stdout)] == [
        {"leak": 200}
    ]

    query_path = write_csv(tmp_path / "ask.csv", make_rows(2, upload=2, benign=2, scan=2))
    query_path.write_text(query_path.read_text() + "1,2,three,4,5,6,7,8,benign\n")
    process = sensord("classify", query_path, *model, "-o", tmp_path / "out.csv")
    predictions = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["prediction"] for row in predictions] == ["leak", "leak", "benign", "benign", "scan", "scan", ""]
    assert [round(float(row["score"])) for row in predictions[:-1]] == [1, 1, 0, 0, 1, 1]
    assert "not judged: 1 rate is not a number" in process.stderr
    assert ["upload", "2", "100.0%", "0.0%"] in [line.split() for line in process.stderr.splitlines()]

    query_path.write_text("packets,size,age,noise_a,noise_b,noise_c,label\n1,2,3,4,5,6,x\n")
    for command in "classify", "teach":
        assert "needs: rate, peers;" in sensord(command, query_path, *model, status=1).stderr
    sensord("model", "rollback", *model)
    assert json.loads(trained.stdout)["version"] in sensord("model", "show", *model).stdout


def test_unlabelled_novel_rows_are_grouped(sensord, base_model, make_rows, write_csv, tmp_path):
    teaching.install_base_model(base_model, tmp_path)
    table = make_rows(1, benign=100, upload=100, slow=100)
    predictions = csv.DictReader(
        sensord("classify", write_csv(tmp_path / "t.csv", table), "--model", tmp_path).stdout.split()
    )
    groups = np.array([row["novel"] for row in predictions])
    modal_groups = {
        label: max(found := groups[table.labels == label].tolist(), key=found.count) for label in table.classes
    }
    assert modal_groups["benign"] == ""
    assert len(set(modal_groups.values())) == 3


def test_model_trained_on_cic_table_runs_in_analyze_if_forced(sensord, shared, tmp_path):
    table = shared / "datasets/cse-cic-ids2018/sql_injection.csv.xz"
    sensord("train", table, "--model", tmp_path / "model", "--method", "soinn", "--select", "none")
    assert "another meter" in sensord("analyze", "pcaps/demo.pcap", "--model", tmp_path / "model", status=1).stderr
    sensord("analyze", "pcaps/demo.pcap", "--model", tmp_path / "model", "--out", tmp_path / "out", "--force")
    assert json.loads((tmp_path / "out/summary.json").read_text())["model"] == Model.load(tmp_path / "model").version
    check = "run", "--check", "-i", "lo", "--model", tmp_path / "model"
    assert "another meter" in sensord(*check, status=1).stderr and "is valid" in sensord(*check, "--force").stdout
    sensord("flows", "pcaps/demo.pcap", "-o", tmp_path / "flows.csv")
    output = sensord("classify", tmp_path / "flows.csv", "--model", tmp_path / "model").stdout
    assert len(output.splitlines()) == len((tmp_path / "flows.csv").read_text().splitlines())


def test_teach_into_new_directory_uses_bundled_base(sensord, shared, tmp_path):
    capture = min((shared / "captures/benign").glob("*.pcap*"), key=lambda path: abs(path.stat().st_size - 200_000))
    assert "with --label" in sensord("teach", capture, "--model", tmp_path / "site", status=1).stderr
    assert not (tmp_path / "site").exists()
    sensord("teach", capture, "--label", "Normal", "--model", tmp_path / "site")
    taught = Model.load(tmp_path / "site")
    assert (taught.classes, taught.about["base"]) == (Model.load().classes, Model.load().version)


def test_evaluate_prints_tables_and_saves_json_and_plots(sensord, make_rows, write_csv, tmp_path):
    table = write_csv(tmp_path / "t.csv", make_rows(benign=300, scan=150, flood=150))
    process = sensord("evaluate", table, "--seeds", 1, "-e", "continual", "-e", "baselines", "--out", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["continual"]["Memory-LGBM"][0]["ACC"] > 97
    assert results["baselines"]["ER"][0]["ACC"] > 97
    assert "| Seq-FT" in process.stdout
    assert (tmp_path / "continual.png").read_bytes().startswith(b"\x89PNG")


class ForgetfulLearner:
    """Predicts only the attack of the latest round."""

    def __init__(self, truth):
        self.truth = truth

    def learn_round(self, table, is_last):
        self.known = table.classes

    def predict_labels(self, values):
        return np.where(np.isin(self.truth, self.known), self.truth, "benign")

    def count_retained_bytes(self):
        return 0


def test_evaluation_protocol_computes_metrics(make_rows):
    train, test = split_table(make_rows(benign=1000, scan=200, flood=100, slow=50), 0)
    assert np.unique(test.labels, return_counts=True)[1].tolist() == [300, 30, 60, 15]
    stages = [["scan"], ["slow"], ["flood"]]
    row_keys = [row.tobytes() for table in (*build_rounds(train, stages), test) for row in table.values]
    assert len(row_keys) == len(set(row_keys)) == 1350
    metrics = run_stages(ForgetfulLearner(test.labels), train, test, stages)
    assert [metrics[name] for name in ("ACC", "FM", "LA", "FPR")] == [75, 50, 100, 0]
    assert metrics["F1"] == pytest.approx(100 * 60 / 135)
    assert metrics["untaught"] == {"slow": 0, "flood": 0}
