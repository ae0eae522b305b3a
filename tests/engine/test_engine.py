"""The sink registry, and the guarantees of the engine that both drivers rely on."""

import json
import subprocess
import sys
from collections import Counter
from tempfile import TemporaryDirectory

import numpy as np
import pytest

import sensord
from sensord.capture.records import SECOND
from sensord.config import Config
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.errors import SensordError
from sensord.incidents import persistence
from sensord.sinks import registry
from sensord.sinks.base import RegisteredSink
from sensord.sources.logs.conn_source import BUNDLED_MODEL_DIRECTORY
from sensord.sources.logs.followed import FollowedLogs
from sensord.sources.packets import PacketSource
from tests.conftest import ROOT
from tests.daemon.test_components import Replay
from tests.waiting import wait_until

DEMO = ROOT / "pcaps/demo.pcap"


class SequenceSink(RegisteredSink):
    def __init__(self, context):
        self._file = context.get_directory().open_log("sequences.txt")

    @classmethod
    def list_files(cls, config, live):
        return ["sequences.txt"]

    def write_alerts(self, alerts):
        for alert in alerts:
            self._file.write(f"{alert.sequence} {alert.incident.id}\n".encode())


def assert_sequences_match_eve(directory):
    records = map(json.loads, (directory / "eve.json").read_text().splitlines())
    metadata = [record["alert"]["metadata"] for record in records if record["event_type"] == "alert"]
    expected = [f"{each['sequence'][0]} {each['incident_id'][0]}" for each in metadata]
    assert expected and (directory / "sequences.txt").read_text().splitlines() == expected


def test_registered_sink_writes_in_analyze_and_its_file_name_is_checked(tmp_path, request):
    registry.SINKS.append(SequenceSink)
    request.addfinalizer(registry.SINKS.pop)
    sensord.analyze(DEMO, tmp_path / "out")
    assert_sequences_match_eve(tmp_path / "out")

    (tmp_path / "sequences.txt").write_text("another program's\n")
    with pytest.raises(SensordError, match=r"sequences\.txt"):
        sensord.analyze(DEMO, tmp_path)


def test_registered_sink_writes_in_the_daemon(tmp_path):
    sensord.analyze(DEMO, tmp_path / "analysis")
    (conn_log := tmp_path / "conn.log").touch()
    program = f"from {__name__} import *; registry.SINKS.append(SequenceSink); from sensord.cli import main; main()"
    with TemporaryDirectory() as sockets, (tmp_path / "log").open("w") as log:
        arguments = "run", "--follow", conn_log, "--out", tmp_path / "out", "--sockets", sockets
        daemon = subprocess.Popen([sys.executable, "-c", program, *arguments], cwd=ROOT, stderr=log)
        try:
            wait_until(lambda: "capturing" in (tmp_path / "log").read_text() or daemon.poll() is not None)
            assert daemon.poll() is None, (tmp_path / "log").read_text()
            conn_log.write_bytes((tmp_path / "analysis/conn.log").read_bytes())
            wait_until(lambda: (tmp_path / "out/sequences.txt").exists())
        finally:
            daemon.terminate()
            assert daemon.wait() == 0
    assert_sequences_match_eve(tmp_path / "out")


def test_threaded_and_live_engines_compute_the_same_features():
    def compute_features(live):
        engine = Engine(PacketSource.from_captures(DEMO, Config(), 50_000), Model.load(), Config(), live=live)
        return np.concatenate([result.features for result in engine.run()])

    np.testing.assert_array_equal(compute_features(live=True), compute_features(live=False))


def test_reload_replaces_the_model_of_followed_logs():
    engine = Engine(FollowedLogs([], Config(), Counter(), {}), Model.load(), Config(), live=True)
    new_model = Model.load(BUNDLED_MODEL_DIRECTORY)
    assert engine.reload(new_model, Config()) == set()
    assert [result.model is new_model for result in engine.run()] == [True]


def test_failed_reload_keeps_the_model_and_the_open_incidents(monkeypatch):
    def raise_error(*arguments):
        raise ValueError("cannot restore")

    replay = Replay()
    incident_ids, model = {incident.id for incident in replay.collect_incidents()}, replay.engine.model
    monkeypatch.setattr(persistence, "restore_tracker", raise_error)
    with pytest.raises(ValueError, match="cannot restore"):
        replay.engine.reload(Model.load(), Config())
    assert replay.engine.model is model
    assert incident_ids and replay.engine.get_open_ids() == incident_ids


def test_conversion_to_wall_time_leaves_the_source_batch_unchanged():
    source, shifted_count = Replay(step=3600 * SECOND).engine.source, 0
    for batch in source.read_batches():
        original = batch.flows.records["last"].copy()
        shifted_count += np.count_nonzero(source.to_wall_time(batch).flows.records["last"] == original + 3600 * SECOND)
        np.testing.assert_array_equal(batch.flows.records["last"], original)
    assert shifted_count
