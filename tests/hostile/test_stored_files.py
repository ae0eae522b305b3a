"""Stored files with a valid checksum and invalid content."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

from sensord import analyze
from sensord.api.inspection import inspect
from sensord.capture.live.clock import SteadyClock
from sensord.config import Config
from sensord.daemon.state import SNAPSHOT_FILE, State
from sensord.detect import model_files
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.errors import SensordError
from sensord.incidents import persistence
from sensord.sources.live import LiveSource
from sensord.storage import tensor_file
from sensord.training.base_model import BaseModel
from tests.conftest import ROOT


def rewrite_sections(source, path, change):
    sections = tensor_file.read_sections(source)
    change(sections)
    tensor_file.write_sections(path, sections)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0]["classes"].__setitem__(1, "\x1b[2J"),
        lambda model: model[0]["usual"].clear(),
        lambda model: model[0]["about"].update(scopes=[{"src": "nowhere"}]),
        lambda model: model[0]["about"]["settings"]["gate"].update(forcedsplits_filename="splits.json"),
        lambda model: model[0]["about"]["settings"]["gate"].update(num_machines=2),
        lambda model: model[0]["about"]["settings"].update(replayed=10**12),
        lambda model: model[1].update({"memory.labels": model[1]["memory.labels"].astype(np.float16)}),
        lambda model: model[1].update({"encoder.code_bias": model[1]["encoder.code_bias"] * np.nan}),
    ],
)
def test_model_with_invalid_content_is_rejected(change, tmp_path):
    rewrite_sections(
        model_files.BUNDLED_DIRECTORY / model_files.BASE_FILE,
        tmp_path / model_files.BASE_FILE,
        lambda sections: change(sections["model"]),
    )
    with pytest.raises(SensordError, match="is damaged"):
        BaseModel.load(tmp_path)


def test_summaries_exceeding_declared_size_are_rejected(tmp_path):
    bomb = np.frombuffer(zlib.compress(bytes(50 << 20)), np.uint8)
    rewrite_sections(
        model_files.BUNDLED_DIRECTORY / model_files.BASE_FILE,
        tmp_path / model_files.BASE_FILE,
        lambda each: each["summaries"][1].update(shapes=bomb),
    )
    with pytest.raises(SensordError, match="is damaged"):
        BaseModel.load(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state["cases"][1]["case.label"].fill(999),
        lambda state: state["cases"][1]["case.alerts"].fill(0),
        lambda state: state["protocols"][0]["known"][0].update(channels=[1 << 40]),
        lambda state: state.pop("protocols"),
    ],
)
def test_invalid_state_is_quarantined_without_partial_restore(change, tmp_path):
    rewrite_sections(ROOT / "tests/daemon/state-format-1.safetensors", tmp_path / SNAPSHOT_FILE, change)
    state, pipeline = (
        State(tmp_path),
        Engine(LiveSource([], Config(), SteadyClock()), Model.load(), Config(), live=True),
    )
    state.restore_engine(pipeline, {})
    assert (state.sequence, persistence.get_open_ids(pipeline.tracker), pipeline.protocols.protocols) == (7, set(), [])
    assert [path.name for path in tmp_path.iterdir()] == ["state.damaged"]


def test_inspect_ignores_partial_last_incident_line(tmp_path):
    incident = analyze(ROOT / "pcaps/demo.pcap", tmp_path).incidents[0]
    with (tmp_path / "incidents.jsonl").open("a") as file:
        file.write('{"id":"abc","revis')
    assert inspect(tmp_path, incident.id).incident == incident
    shutil.copy(Path(__file__), tmp_path / "conn.log")
    with pytest.raises(SensordError, match="is not as sensord wrote it"):
        inspect(tmp_path, incident.id).flows()
