"""Training and lessons: incremental updates, rollback, and replay onto a new base model."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from sensord.detect import model_files
from sensord.detect.model import Model
from sensord.errors import SensordError
from sensord.training.base_model import train_model
from sensord.training.incremental import lessons, teaching
from sensord.training.incremental.lessons import Lesson, read_lessons

ALL = ("benign", "flood", "scan", "upload", "slow")


@pytest.fixture
def model_directory(base_model, tmp_path):
    teaching.install_base_model(base_model, tmp_path)
    return tmp_path


def test_model_predicts_classes_and_lists_key_features(base_model, measure_recalls):
    assert min(measure_recalls(base_model.model, "benign", "flood", "scan").values()) > 0.98
    assert (base_model.model.key_features["flood"][0], base_model.model.key_features["scan"][0]) == ("rate", "peers")
    assert base_model.model.baseline_percentiles["rate"] == pytest.approx(
        np.exp(2 + 0.7 * np.array([-2.33, 0, 2.33])), rel=0.2
    )


def test_training_is_deterministic_for_seed(base_model, make_rows, fast_settings):
    table = make_rows(benign=1500, flood=400, scan=400)
    assert train_model(table, fast_settings).model.version == base_model.model.version
    assert not np.array_equal(
        train_model(table, replace(fast_settings, seed=1)).model.encoder[0], base_model.model.encoder[0]
    )


def test_weights_resolve_conflicting_labels(make_rows, fast_settings):
    table = make_rows(benign=1000)
    table.labels = np.array(["benign", "twin"] * 500)
    for weights, expected_fraction in ([9, 1], 0), ([1, 9], 1):
        model = train_model(replace(table, weights=np.tile(weights, 500)), fast_settings).model
        assert model.score(make_rows(1, benign=500).values).label.mean() == pytest.approx(expected_fraction, abs=0.2)


def test_training_requires_benign_rows(make_rows, fast_settings):
    with pytest.raises(SensordError, match="no row is labelled benign"):
        train_model(make_rows(scan=50), fast_settings)


@pytest.mark.parametrize("method", ["memory-lgbm", "soinn", "deep-soinn"])
def test_incremental_updates_retain_earlier_classes(method, make_rows, fast_settings, measure_recalls, tmp_path):
    teaching.install_base_model(
        train_model(make_rows(benign=1500, flood=400, scan=400), replace(fast_settings, method=method)), tmp_path
    )
    assert measure_recalls(Model.load(tmp_path), "upload")["upload"] == 0
    teaching.add_lesson(tmp_path, make_rows(1, upload=300))
    teaching.add_lesson(tmp_path, make_rows(2, slow=300, benign=1500))
    model = Model.load(tmp_path)
    assert model.classes == ALL
    assert min(measure_recalls(model, *ALL).values()) > 0.95
    predictions = model.score(make_rows(3, benign=50, slow=50).values)
    assert ((predictions.score > 0.5) == (predictions.label > 0)).all()


@pytest.mark.parametrize("first", [{"benign": 500}, {"benign": 500, "scan": 1}, {"benign": 500, "scan": 100}])
def test_minimal_bases_and_lessons_are_learned(first, make_rows, fast_settings, measure_recalls, tmp_path):
    teaching.install_base_model(train_model(make_rows(**first), fast_settings), tmp_path)
    teaching.add_lesson(tmp_path, make_rows(1, slow=1))
    model = teaching.add_lesson(tmp_path, make_rows(1, upload=40)).model
    assert min(measure_recalls(model, "benign", "upload").values()) > 0.8


def test_any_lesson_can_be_rolled_back(model_directory, base_model, make_rows):
    before = (model_directory / model_files.BASE_FILE).read_bytes()
    first = teaching.add_lesson(model_directory, make_rows(1, upload=200))
    teaching.add_lesson(model_directory, make_rows(2, slow=200))
    assert teaching.remove_lesson(model_directory).model.version == first.model.version
    teaching.add_lesson(model_directory, make_rows(2, slow=200))
    assert teaching.remove_lesson(model_directory, first.lesson.id).model.classes == (*base_model.model.classes, "slow")
    assert teaching.remove_lesson(model_directory).model.version == base_model.model.version
    assert (model_directory / model_files.BASE_FILE).read_bytes() == before
    with pytest.raises(SensordError, match="no lessons"):
        teaching.remove_lesson(model_directory)


def test_lessons_are_idempotent_and_labels_case_insensitive(model_directory, base_model, make_rows):
    table = replace(make_rows(1, scan=100), labels=np.full(100, "SCAN"))
    first, second = teaching.add_lesson(model_directory, table), teaching.add_lesson(model_directory, table)
    assert (first.repeated, second.repeated, len(read_lessons(model_directory))) == (False, True, 1)
    assert second.model.classes == base_model.model.classes


def test_lesson_reducing_detection_is_rejected_unless_scoped_or_forced(
    model_directory, base_model, make_rows, measure_recalls
):
    mislabelled = replace(make_rows(1, scan=3000), labels=np.full(3000, "benign"))
    with pytest.raises(SensordError, match=r"would hide scan \(detected 100%"):
        teaching.add_lesson(model_directory, mislabelled)
    assert (Model.load(model_directory).version, read_lessons(model_directory)) == (base_model.model.version, [])
    scoped = teaching.store_lessons(model_directory, [Lesson.from_memory("benign", "", {"src": "10.0.0.9"})])
    assert Model.load(model_directory).about["scopes"] == [
        {"id": scoped.lesson.id, "labels": ["benign"], "src": "10.0.0.9"}
    ]
    assert measure_recalls(scoped.model, "scan")["scan"] > 0.98
    assert measure_recalls(teaching.add_lesson(model_directory, mislabelled, force=True).model, "scan")["scan"] < 0.5


def test_lessons_apply_to_bundled_model_with_new_encoder_and_feature(
    make_rows, fast_settings, measure_recalls, tmp_path, monkeypatch
):
    monkeypatch.setattr(model_files, "BUNDLED_DIRECTORY", tmp_path / "bundled")
    table = make_rows(benign=1500, flood=400, scan=400)
    train_model(table.select_features([name for name in table.names if name != "peers"]), fast_settings).save(
        model_files.BUNDLED_DIRECTORY
    )
    teaching.add_lesson(tmp_path / "site", make_rows(1, upload=300))
    assert sorted(path.name for path in (tmp_path / "site").iterdir()) == [
        model_files.LESSONS_FILE,
        model_files.TAUGHT_FILE,
    ]
    train_model(table, replace(fast_settings, seed=5, latent_size=8)).save(model_files.BUNDLED_DIRECTORY)
    upgraded = teaching.load_current_model(tmp_path / "site")
    assert min(measure_recalls(upgraded, "benign", "flood", "scan", "upload").values()) > 0.95
    assert teaching.refresh_model(tmp_path / "site").version == upgraded.version


def test_retraining_retains_lessons_and_rejects_incompatible_features(
    model_directory, make_rows, fast_settings, measure_recalls
):
    teaching.add_lesson(model_directory, make_rows(1, upload=300))
    table = make_rows(7, benign=800, slow=200)
    assert (
        min(
            measure_recalls(
                teaching.install_base_model(train_model(table, fast_settings), model_directory), "upload", "slow"
            ).values()
        )
        > 0.95
    )
    with pytest.raises(SensordError, match="another kind of input"):
        teaching.install_base_model(train_model(replace(table, names=list("abcdefgh")), fast_settings), model_directory)


def test_lesson_count_and_size_are_capped(model_directory, make_rows, measure_recalls, monkeypatch):
    monkeypatch.setattr(lessons, "MAX_TOTAL_CLUSTERS", 50)
    teaching.add_lesson(model_directory, make_rows(1, upload=400))
    model = teaching.add_lesson(model_directory, make_rows(2, slow=400)).model
    stored_lessons = read_lessons(model_directory)
    assert sum(len(lesson.summaries) for lesson in stored_lessons) <= 50
    assert [lesson.rows for lesson in stored_lessons] == [{"upload": 400}, {"slow": 400}]
    assert min(measure_recalls(model, *ALL).values()) > 0.95


def test_concurrent_lessons_are_both_stored(model_directory, make_rows):
    with ThreadPoolExecutor() as threads:
        list(
            threads.map(
                lambda table: teaching.add_lesson(model_directory, table),
                [make_rows(1, upload=99), make_rows(2, slow=99)],
            )
        )
    assert set(Model.load(model_directory).classes) == set(ALL)


def test_lesson_preserves_scores_of_unrelated_rows(base_model, make_rows, tmp_path):
    trees = base_model.model.classifier
    shift = trees.binary.compute_margins(
        make_rows(5, flood=200).to_scaled_rows(ALL).append_latent_vectors(base_model.model.encoder).inputs
    ).mean()
    low_confidence = replace(
        base_model.model, classifier=trees._replace(binary=trees.binary._replace(bias=trees.binary.bias - shift - 1))
    )
    teaching.install_base_model(replace(base_model, model=low_confidence), tmp_path)
    taught, floods = teaching.add_lesson(tmp_path, make_rows(1, benign=100)).model, make_rows(6, flood=200).values
    assert taught.score(floods).score.mean() == pytest.approx(low_confidence.score(floods).score.mean(), abs=0.05)
