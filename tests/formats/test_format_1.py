"""Files written by release 0.1.0 open completely, with the values that safetensors and json read from them."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy

import sensord
from sensord.capture.records import SECOND, TCP, UDP
from sensord.daemon.state import State
from sensord.detect.metadata import ModelMetadata
from sensord.errors import SensordError
from sensord.inference.profile import Profile
from sensord.sinks.zeromq.merged import MergedEveLog
from sensord.storage import tensor_file
from sensord.training.base_model import BaseModel
from sensord.training.incremental import teaching
from sensord.training.incremental.lessons import read_lessons, write_lessons
from tests.conftest import ROOT
from tests.daemon.test_components import Replay
from tests.packets import Packet, build_capture, read_connections, save_capture
from tests.training.conftest import generate_table

FIXTURES = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
DEMO = ROOT / "pcaps/demo.pcap"


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


def read_stored(path):
    """Return the header of each section, and each array's dtype and values."""
    with safetensors.safe_open(path, "numpy") as file:
        sections = json.loads(file.metadata()["sensord"])["sections"]
    arrays = {key: (array.dtype, array.tolist()) for key, array in safetensors.numpy.load_file(path).items()}
    return {name: section["header"] for name, section in sections.items()}, arrays


def flatten_json(value, path=""):
    """Return the scalars and empty containers in `value` by their path."""
    if not value or not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf: scalar for key, item in items for leaf, scalar in flatten_json(item, f"{path}/{key}").items()}


def assert_contains(actual, expected):
    """Allow a later format to add keys, and to omit null ones."""
    actual, expected = flatten_json(actual), flatten_json(expected)
    assert {path: actual.get(path) for path in expected} == expected


def describe_lessons(directory):
    return [
        {
            "id": lesson.id,
            "time": lesson.time,
            "note": lesson.note,
            "scope": lesson.scope,
            "rows": lesson.rows,
            "statistics_sum": pytest.approx(lesson.summaries.statistics.sum(dtype=np.float64), rel=1e-12),
        }
        for lesson in read_lessons(directory)
    ]


@pytest.mark.parametrize("name", ["table_model", "soinn_model"])
def test_model_has_same_version_and_predictions(name):
    model, expected = sensord.load_model(FIXTURES / name), EXPECTED[name]
    predictions = model.score(np.array(EXPECTED["rows"]))
    assert model.version == expected["version"]
    assert [model.classes[label] for label in predictions.label] == expected["labels"]
    assert predictions.score == pytest.approx(expected["scores"], abs=1e-4)
    assert predictions.similarity == pytest.approx(expected["similarities"], abs=1e-4)
    assert describe_lessons(FIXTURES / name) == expected["lessons"]


@pytest.mark.parametrize("name", ["table_model", "soinn_model"])
def test_base_model_round_trips(name, tmp_path):
    base = BaseModel.load(FIXTURES / name)
    base.save(tmp_path)
    stored_headers, _ = stored = read_stored(FIXTURES / name / "base.safetensors")
    assert read_stored(tmp_path / "base.safetensors") == stored
    assert base.settings.to_stored() == stored_headers["model"]["about"]["settings"]
    assert (base.settings.hidden_size, base.settings.latent_size, base.settings.replay_row_count) == (8, 4, 600)


def test_model_accepts_new_lesson_and_rollback(tmp_path):
    directory = copy_fixture("table_model", tmp_path)
    assert teaching.add_lesson(directory, generate_table(2, slow=60), force=True).model.classes[-2:] == (
        "upload",
        "slow",
    )
    teaching.remove_lesson(directory)
    assert teaching.remove_lesson(directory).model.version == EXPECTED["table_model"]["base_version"]


@pytest.mark.parametrize(
    ("key_path", "key"),
    [
        ((0,), "usual"),
        ((0, "about"), "rows"),
        ((0, "about", "settings"), "replayed"),
        ((1,), "memory.sure"),
        ((1,), "gate.bias"),
        ((1,), "taught.nodes"),
    ],
)
def test_missing_model_key_is_named(key_path, key, tmp_path):
    sections = tensor_file.read_sections(FIXTURES / "table_model/base.safetensors")
    container = sections["model"]
    for step in key_path:
        container = container[step]
    del container[key]
    tensor_file.write_sections(tmp_path / "base.safetensors", sections)
    with pytest.raises(SensordError, match=f"missing .*{key}"):
        BaseModel.load(tmp_path)


def test_lessons_round_trip(tmp_path):
    write_lessons(tmp_path, read_lessons(FIXTURES / "site_model"))
    assert read_stored(tmp_path / "lessons.safetensors") == read_stored(FIXTURES / "site_model/lessons.safetensors")
    assert describe_lessons(FIXTURES / "site_model") == EXPECTED["site_model"]["lessons"]


def test_lessons_apply_to_bundled_model():
    model = sensord.load_model(FIXTURES / "site_model")
    assert model.about["scopes"] == EXPECTED["site_model"]["scopes"]
    assert ModelMetadata.from_stored(model.about) == model.metadata
    # Without the lessons, the first is dns_tunnel, and there is also a port_scan.
    families = [incident.family for incident in sensord.analyze(DEMO, model=model).incidents]
    assert sorted(families) == ["brute_force", "site_attack", "syn_flood"]


def test_profile_round_trips():
    path = FIXTURES / "profiles/tcp_7411.json"
    assert json.loads(Profile.load(path).encode_json()) == json.loads(path.read_text())


def test_signatures_identify_services(tmp_path):
    cases = [
        (TCP, b"\xca\xf3\x80\x02\x00ab", "plant"),
        (TCP, b"\xca\xf3\x80\x00\x02ab", "-"),  # big-endian length
        (TCP, b"\xca\xf3\x7f\x02\x00ab", "-"),  # bit pattern
        (UDP, b"BYE unit=4", "plant"),
        (UDP, b"BYE node=4", "-"),
        (UDP, b"..VLT.....", "vault"),
        (UDP, b"..VLT..", "-"),  # below min_size
        (UDP, b"..VLT........", "-"),  # above max_size
    ]
    packets = [
        Packet(index, protocol=protocol, sport=40000 + index, dport=7000, payload=payload)
        for index, (protocol, payload, _) in enumerate(cases)
    ]
    config = sensord.Config(signatures=(str(FIXTURES / "signatures.toml"),))
    connections = read_connections(save_capture(tmp_path / "x.pcap", build_capture(packets)), config=config)
    connections.sort(key=lambda connection: connection["id.orig_p"])
    assert [connection["service"] for connection in connections] == [service for *_, service in cases]


def resolve_model_indices(headers, arrays, feature_names):
    """Replace label indices with names, and keep the columns `feature_names`: each model has its own order."""
    labels, stored_names = headers["cases"].pop("labels"), headers["cases"].pop("features")
    arrays["cases/case.label"] = [labels[index] for index in arrays["cases/case.label"][1]]
    columns = [stored_names.index(name) for name in feature_names]
    snapshot_keys = [
        f"cases/{incident['id']}.{index}"
        for incident in headers["cases"]["incidents"]
        for index in range(len(incident["findings"]))
    ]
    for key in "cases/features", *snapshot_keys:
        dtype, values = arrays[key]
        arrays[key] = dtype, np.array(values)[..., columns].tolist()


def test_daemon_state_round_trips(tmp_path):
    directory = copy_fixture("state", tmp_path)
    state, engine = State(directory), Replay(boot=600 * SECOND).engine
    state.restore_engine(engine, {})
    state.save_engine(engine, state.sequence, state.checkpoints, wait=True)

    expected_headers, expected_arrays = read_stored(FIXTURES / "state/state.safetensors")
    headers, arrays = read_stored(directory / "state.safetensors")
    assert headers["daemon"].pop("format") > expected_headers["daemon"].pop("format")  # the file was written again
    assert headers["cases"].pop("clock") >= expected_headers["cases"].pop("clock")
    del expected_headers["daemon"]["drift"]  # of the thresholds of rules that no longer exist
    # The bundled model no longer has the keyword features.
    feature_names = [name for name in expected_headers["cases"]["features"] if not name.startswith("keywords_")]
    resolve_model_indices(headers, arrays, feature_names)
    resolve_model_indices(expected_headers, expected_arrays, feature_names)
    assert_contains(headers, expected_headers)
    assert len(headers["cases"]["incidents"]) == len(EXPECTED["state"]["incidents"])
    del expected_arrays["cases/head.key"]  # depends on a per-process hash seed
    assert {key: arrays.get(key) for key in expected_arrays} == expected_arrays


def test_watch_resumes_from_checkpoint(tmp_path):
    directory = copy_fixture("watch", tmp_path)
    merged_log = MergedEveLog(directory)
    checkpoint = merged_log.get_checkpoint("ipc://alerts")
    assert (checkpoint.stream, checkpoint.sequence) == (236529150412707, 3)
    merged_log.add_alerts([])
    for name in "eve.json", "places.json":
        assert (directory / name).read_bytes() == (FIXTURES / "watch" / name).read_bytes()


def test_results_directory_can_be_inspected_and_replaced(tmp_path):
    directory = copy_fixture("results", tmp_path)
    (stored,) = map(json.loads, (directory / "incidents.jsonl").read_text().splitlines())
    inspection = sensord.inspect(directory, stored["id"], captures=DEMO.parent)
    assert_contains(json.loads(msgspec.json.encode(inspection.incident)), stored)
    counts = {"flow_count": inspection.flows()[1], "packet_count": inspection.write_packets(tmp_path / "x.pcap")}
    assert counts == EXPECTED["results"][stored["id"]]
    incidents = sensord.analyze(DEMO, directory).incidents
    assert len((directory / "incidents.jsonl").read_text().splitlines()) == len(incidents) > 1
