"""The compiled scorer against NumPy and LightGBM, and the model file."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from sensord.detect import model_files
from sensord.detect.encoder import Encoder, scale_features, unscale_features
from sensord.detect.forest import TreeClassifier
from sensord.detect.memory import UNREACHABLE_SIMILARITY, Memory, OnlinePrototypes, normalize_rows
from sensord.detect.metadata import ModelMetadata
from sensord.detect.model import Model
from sensord.detect.soinn import Layer
from sensord.errors import SensordError
from sensord.storage import tensor_file
from sensord.training.data.table import Rows
from sensord.training.methods.boosting import to_forest, train_booster
from sensord.training.settings import Settings

NAMES = tuple("abcdef")
RNG = np.random.default_rng(0)
VALUES = RNG.lognormal(2, 2, (3001, 6)).round().astype(np.float32)
ENCODER = Encoder(*(RNG.normal(size=shape).astype(np.float32) for shape in [(9, 6), 9, (4, 9), 4]))


@pytest.fixture(scope="module")
def inputs():
    return np.hstack([scale_features(VALUES), ENCODER.encode_rows(scale_features(VALUES))])


@pytest.fixture(scope="module")
def boosters(inputs):
    labels = (VALUES[:, 0] > 5) * (1 + (VALUES[:, 1:4] + np.random.default_rng(1).normal(0, 3, (3001, 3))).argmax(1))
    rows, common = Rows(inputs, labels, np.ones(len(labels))), {"num_iterations": 25, "num_leaves": 70}
    attacks = rows.select_rows(labels > 0)
    noisy = (labels > 0) ^ (np.arange(len(labels)) % 9 == 0)
    return (
        train_booster(rows._replace(labels=noisy), common | {"objective": "binary"}, Settings()),
        train_booster(
            attacks._replace(labels=attacks.labels - 1),
            common | {"objective": "multiclass", "num_class": 3},
            Settings(),
        ),
    )


@pytest.fixture(scope="module")
def model(inputs, boosters):
    memory = Memory(
        normalize_rows(inputs[:20, 6:]),
        np.arange(20, dtype=np.int32) % 4,
        np.full(20, UNREACHABLE_SIMILARITY, np.float32),
    )
    trees = TreeClassifier(*(to_forest(booster, np.arange(10)) for booster in boosters))
    baseline = dict.fromkeys(NAMES, (0.0, 1.0, 2.0))
    settings = Settings().to_stored()
    metadata = ModelMetadata(stored_settings=settings, row_counts={}, selected_features=[], dropped_counts={})
    return Model(NAMES, ("benign", "x", "y", "z"), ENCODER, memory, trees, baseline, {"x": ("b",)}, metadata)


def test_trees_agree_with_lightgbm(model, boosters, inputs):
    predictions, (binary, family) = model.score(VALUES), (booster.predict(inputs) for booster in boosters)
    assert predictions.score == pytest.approx(binary, abs=1e-5)
    assert (predictions.label == np.where(binary > 0.5, 1 + family.argmax(1), 0)).all()
    assert set(predictions.label) == {0, 1, 2, 3}


def test_uniform_tiles_agree_with_lightgbm(model, boosters, inputs):
    rows = inputs[:40].repeat(128, axis=0)
    for tile in range(1, 40):  # some columns vary in each tile, and none in the first
        varying = np.random.default_rng(tile).choice(10, tile % 3 + 1)
        rows[128 * tile : 128 * (tile + 1), varying] = inputs[tile : tile + 128, varying]
    for forest, booster in zip(model.classifier[:2], boosters, strict=True):
        assert forest.compute_margins(rows).squeeze() == pytest.approx(booster.predict(rows, raw_score=True), abs=1e-4)


def test_row_grouping_and_skipping_prototypes_preserve_predictions():
    bundled = Model.load()
    rows = np.random.default_rng(0).choice([0, 0, 1, 1, 30, 900], (5000, len(bundled.features))).astype(np.float32)
    full, without_nearest = bundled.score(rows), bundled.score(rows, nearest=False)
    assert 0.05 < (full.label > 0).mean() < 1 and (full.label == without_nearest.label).all()
    assert np.log(without_nearest.score) == pytest.approx(
        -np.logaddexp(0, -bundled.classifier.compute_attack_margins(scale_features(rows))), abs=1e-4
    )
    assert (
        bundled.find_nearest_prototypes(rows).similarity == full.similarity
    ).all() and not without_nearest.similarity.any()


def test_encoder_and_memory_agree_with_numpy(model, inputs):
    hidden = np.maximum(inputs[:, :6] @ ENCODER.hidden_weights.T + ENCODER.hidden_bias, 0)
    latent_vectors = hidden @ ENCODER.latent_weights.T + ENCODER.latent_bias
    assert inputs[:, 6:] == pytest.approx(latent_vectors, abs=1e-3)
    similarities, predictions = normalize_rows(latent_vectors) @ model.memory.prototypes.T, model.score(VALUES)
    assert predictions.similarity == pytest.approx(similarities.max(1), abs=1e-5)
    assert similarities[np.arange(len(latent_vectors)), predictions.slot] == pytest.approx(
        similarities.max(1), abs=1e-5
    )


def test_node_distances_agree_with_numpy(inputs):
    layer = Layer(inputs[:30].copy(), np.arange(30, dtype=np.int32) % 3)
    squares = ((inputs[:, None] - layer.nodes) ** 2).sum(2)
    expected = np.column_stack([squares[:, layer.labels == label].min(1) for label in range(3)])
    assert layer.compute_distances(inputs, 3) == pytest.approx(expected, rel=1e-4)


@given(st.integers(0, 3000), st.integers(0, 400))
def test_predictions_are_independent_of_batch_size(model, start, size):
    for full, part in zip(model.score(VALUES), model.score(VALUES[start : start + size]), strict=True):
        assert np.array_equal(full[start : start + size], part)


def test_early_exit_labels_attacks_and_never_suppresses_them(model):
    memory = model.memory._replace(labels=np.full(20, 2, np.int32), min_similarity=np.full(20, -2, np.float32))
    assert (replace(model, memory=memory).score(VALUES).label == 2 * (model.score(VALUES).label > 0)).all()


@given(st.lists(st.floats(width=32), min_size=6, max_size=6))
def test_any_float_input_gives_finite_score(model, row):
    predictions = model.score(np.array([row]))
    assert 0 <= predictions.score[0] <= 1
    assert abs(predictions.similarity[0]) < 1.001


@given(st.lists(st.floats(-(2.0**40), 2.0**40, width=32), min_size=1))
def test_scaling_is_monotonic_and_invertible(values):
    values = np.sort([values])
    assert (np.diff(scale_features(values)) >= 0).all()
    assert unscale_features(scale_features(values)) == pytest.approx(values, rel=1e-5, abs=1e-6)


def test_scaling_matches_stored_format():
    assert scale_features([[0, 1, 2, 7, -3, np.nan, np.inf]]).tolist() == [[0, 1, 1.5, 3, -2, 0, 40]]


def test_bind_features_reorders_columns_and_reports_missing_ones(model):
    wider = np.hstack([VALUES[:, ::-1], VALUES[:, :1]])
    assert np.array_equal(model.bind([*NAMES[::-1], "extra"]).score(wider).score, model.score(VALUES).score)
    with pytest.raises(SensordError, match="lacks: b, f;"):
        model.bind(list("acde"))
    with pytest.raises(ValueError, match="6 features"):
        model.score(wider)


def test_prototypes_are_created_below_tau_updated_by_ema_and_capped():
    prototypes = OnlinePrototypes(2, 2, tau=0.8)
    assert prototypes.assign_vectors(np.array([[5, 0], [0.96, 0.28], [0, 2]])).tolist() == [0, 0, 1]
    assert prototypes.prototypes == pytest.approx(normalize_rows(np.array([[0.996, 0.028], [0, 1]])))
    assert prototypes.assign_vectors(np.array([[-1.0, 0.1]])).tolist() == [1]


def save_model(model, directory):
    tensor_file.write_sections(directory / model_files.BASE_FILE, {"model": model.to_section()})
    return directory


def test_saved_model_round_trips_and_scores_without_training_libraries(model, tmp_path):
    loaded = Model.load(save_model(model, tmp_path))
    assert (loaded.version, loaded.baseline_percentiles, loaded.key_features) == (
        model.version,
        model.baseline_percentiles,
        model.key_features,
    )
    assert replace(model, classes=("benign", "x", "y", "w")).version != model.version
    assert np.array_equal(loaded.score(VALUES).score, model.score(VALUES).score)
    script = (
        "import sys; from sensord.detect.model import Model; Model.load(sys.argv[1]).score([[1] * 6]);"
        "print({'torch', 'lightgbm', 'polars', 'scipy.linalg', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "set()\n"


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"\x55", lambda data: b"text"])
def test_corrupt_file_is_rejected(model, tmp_path, damage):
    path = save_model(model, tmp_path) / model_files.BASE_FILE
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SensordError, match="damaged"):
        Model.load(tmp_path)


def test_out_of_bounds_indices_are_rejected(model, tmp_path):
    binary = model.classifier.binary._replace(columns=model.classifier.binary.columns + 10)
    with pytest.raises(SensordError, match=r"gate.columns contains 1\d; expected values in \[0, 10\)"):
        Model.load(save_model(replace(model, classifier=model.classifier._replace(binary=binary)), tmp_path))


def test_missing_model_and_newer_format_are_rejected(tmp_path):
    with pytest.raises(SensordError, match="holds no model"):
        Model.load(tmp_path)
    safetensors.numpy.save_file(
        {}, tmp_path / model_files.BASE_FILE, {"sensord": json.dumps({"format": tensor_file.FORMAT_VERSION + 1})}
    )
    with pytest.raises(SensordError, match="newer release"):
        Model.load(tmp_path)
