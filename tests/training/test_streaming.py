"""Tables are classified block by block, and trained on through a bounded sample."""

from collections import Counter

import numpy as np
import polars as pl
import pytest

import sensord
from sensord.errors import SensordError
from sensord.training.base_model import train_model
from sensord.training.data import sampling, table_reader
from sensord.training.inputs import TrainingInputs
from sensord.training.settings import Settings

CLASS_ROWS = {"normal": 3000, "flood": 1000, "rare": 7, "": 200}


def write_table(path, class_rows=CLASS_ROWS, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat([*class_rows], [*class_rows.values()]))
    columns = {
        "size": rng.normal(100, 10, len(labels)) + 500 * (labels == "flood"),
        "position": np.arange(len(labels)),
        "proto": rng.choice(["tcp", "udp"], len(labels)),
        "label": labels,
    }
    pl.DataFrame(columns).write_csv(path)
    return path


@pytest.fixture
def max_rows(monkeypatch):
    monkeypatch.setattr(table_reader, "_BLOCK_CHARACTERS", 5000)
    monkeypatch.setattr(sampling, "get_max_rows", lambda feature_count: 400)
    return 400


@pytest.mark.parametrize("file_count", [1, 3])
def test_sample_is_uniform_keeps_rare_classes_and_counts_every_row(tmp_path, max_rows, file_count):
    paths, steps = [write_table(tmp_path / f"{seed}.csv", seed=seed) for seed in range(file_count)], []
    tables = TrainingInputs(paths, progress=steps.append).read_tables(is_sampled=True)
    counts = Counter(label for table in tables for label in table.labels.tolist())
    assert max_rows - file_count <= counts.total() <= max_rows
    assert counts["rare"] == 7 * file_count and 2.3 < counts["benign"] / counts["flood"] < 4
    for table in tables:
        assert table.dropped["no label"] == 200 and len(table) + table.dropped["sampled out"] == 4007
        assert 1700 < table.values[:, table.names.index("position")].mean() < 2500
    assert steps[-1] == f"using a random sample of {counts.total()} of the {4007 * file_count:,} rows"


def test_small_table_is_not_changed_by_sampling(tmp_path):
    inputs = TrainingInputs([write_table(tmp_path / "t.csv")])
    (whole,), (sampled,) = inputs.read_tables(), inputs.read_tables(is_sampled=True)
    assert (whole.names, whole.dropped, whole.labels.tolist()) == (
        sampled.names,
        sampled.dropped,
        sampled.labels.tolist(),
    )
    np.testing.assert_array_equal(whole.values, sampled.values)


def test_large_table_without_labels(tmp_path, max_rows):
    path = write_table(tmp_path / "t.csv", {"": 3000})
    with pytest.raises(SensordError, match="has no labels"):
        TrainingInputs([path]).read_tables(is_sampled=True)
    (table,) = TrainingInputs([path], label="scan").read_tables(is_sampled=True)
    assert (len(table), +table.dropped) == (max_rows, {"sampled out": 3000 - max_rows})


def test_classification_is_independent_of_block_size(tmp_path, monkeypatch):
    path = write_table(tmp_path / "t.csv")
    settings = Settings(select="none", encoder_steps=5, max_clusters=4)
    model = train_model(TrainingInputs([path]).read_tables()[0], settings).model
    frame = pl.read_csv(path)  # the label only flags attacks, and another column names them
    frame.with_columns(kind="label", label=pl.col("label").replace({"flood": "1", "rare": "1"})).rename(
        {"kind": "attack_name"}
    ).write_csv(path)
    path.write_text(path.read_text() + "oops,1,tcp,normal,normal\n")
    whole = sensord.classify(path, model)
    assert (whole.row_count, len(whole.verdicts), whole.dropped) == (4208, 4208, {"size is not a number": 1})
    assert {name: score.rows for name, score in whole.scores.items()} == {"benign": 3000, "flood": 1000, "rare": 7}
    assert whole.scores["flood"].named == 1 and sum(whole.predictions.values()) == 4207

    monkeypatch.setattr(table_reader, "_BLOCK_CHARACTERS", 5000)
    blocks = []
    streamed = sensord.classify(path, model, on_verdicts=blocks.append)
    assert len(blocks) > 10 and pl.concat(blocks).equals(whole.verdicts) and streamed.verdicts.is_empty()
    assert (streamed.scores, streamed.predictions, streamed.dropped) == (whole.scores, whole.predictions, whole.dropped)
