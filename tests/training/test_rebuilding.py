"""taught.safetensors is derived from the lessons: every loader rebuilds it, and none drops a lesson."""

import json
import shutil

import pytest

import sensord as package
from sensord.config import Config, Daemon
from sensord.daemon import settings
from sensord.detect import model_files
from sensord.detect.model import Model, RebuildRequiredError
from sensord.errors import SensordError
from sensord.training.incremental import teaching
from sensord.training.incremental.lessons import read_lessons
from tests.conftest import ROOT


def make_unreadable(path):
    """A symlink loop fails to open for root too."""
    path.unlink()
    path.symlink_to(path.name)


CORRUPTIONS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "wrong checksum": lambda path: path.write_bytes(path.read_bytes()[:-8] + b"corrupt!"),
    "unreadable": make_unreadable,
}


@pytest.fixture(scope="module")
def template(base_model, make_rows, tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    teaching.install_base_model(base_model, directory)
    return directory, teaching.add_lesson(directory, make_rows(1, upload=300)).model.version


@pytest.fixture
def directory(template, tmp_path):
    return shutil.copytree(template[0], tmp_path / "model")


@pytest.mark.parametrize("fault", CORRUPTIONS)
def test_unusable_taught_file_is_rebuilt(fault, directory, template):
    CORRUPTIONS[fault](directory / model_files.TAUGHT_FILE)
    assert package.load_model(directory).version == template[1]
    with pytest.raises(RebuildRequiredError, match="sensord model refresh"):
        Model.load(directory)  # load_model wrote nothing, so it works in a read-only directory
    teaching.refresh_model(directory)
    assert Model.load(directory).version == template[1]


def test_teach_and_rollback_rebuild_the_taught_file(directory, template, make_rows, base_model):
    CORRUPTIONS["empty"](directory / model_files.TAUGHT_FILE)
    assert teaching.add_lesson(directory, make_rows(1, upload=300)).repeated
    assert Model.load(directory).version == template[1]
    CORRUPTIONS["empty"](directory / model_files.TAUGHT_FILE)
    assert teaching.remove_lesson(directory).model.version == base_model.model.version


def test_taught_file_that_predates_a_lesson_is_rebuilt(directory, template, make_rows):
    expected = teaching.add_lesson(directory, make_rows(2, slow=300)).model.version
    shutil.copy(template[0] / model_files.TAUGHT_FILE, directory)
    assert package.load_model(directory).version == expected


@pytest.mark.parametrize("fault", ["missing", "truncated", "unreadable"])
def test_unusable_lessons_file_never_discards_lessons(fault, directory, template, make_rows, base_model):
    CORRUPTIONS[fault](directory / model_files.LESSONS_FILE)
    for change_model in (
        lambda: teaching.refresh_model(directory),
        lambda: teaching.add_lesson(directory, make_rows(2, slow=300)),
        lambda: teaching.install_base_model(base_model, directory),
    ):
        with pytest.raises((SensordError, OSError), match=model_files.LESSONS_FILE):
            change_model()
    assert package.load_model(directory).version == template[1]
    CORRUPTIONS["empty"](directory / model_files.TAUGHT_FILE)
    with pytest.raises((SensordError, OSError)):
        package.load_model(directory)


@pytest.fixture(scope="module")
def site_template(tmp_path_factory):
    """A directory with a benign lesson on the bundled model, the model's version, and the suppressed incident's id."""
    directory, incident = tmp_path_factory.mktemp("site"), package.analyze(ROOT / "pcaps/demo.pcap").incidents[0]
    return directory, package.teach(incident, directory, label="benign").model.version, incident.id


def test_commands_apply_lessons_without_the_taught_file(site_template, tmp_path, sensord):
    template_directory, version, incident_id = site_template
    shutil.copy(template_directory / model_files.LESSONS_FILE, tmp_path)
    analysis = package.analyze(ROOT / "pcaps/demo.pcap", model=tmp_path)
    assert analysis.summary["model"] == version
    assert incident_id not in [incident.id for incident in analysis.incidents]
    history = sensord("model", "history", "--model", tmp_path, "--json")
    assert [lesson["id"] for lesson in json.loads(history.stdout)] == [read_lessons(tmp_path)[0].id]
    assert "taught.safetensors is missing" in history.stderr


@pytest.mark.parametrize("is_writable", [True, False])
def test_daemon_rebuilds_the_taught_file(site_template, tmp_path, monkeypatch, is_writable):
    def fail_job(*arguments):
        raise SensordError("Read-only file system")

    directory = shutil.copytree(site_template[0], tmp_path / "model")
    CORRUPTIONS["missing"](directory / model_files.TAUGHT_FILE)
    if not is_writable:  # root ignores file modes
        monkeypatch.setattr(settings, "run_subcommand", fail_job)
    assert settings.load_model(Config(daemon=Daemon(state=str(tmp_path)))).version == site_template[1]
    assert (directory / model_files.TAUGHT_FILE).exists() == is_writable
