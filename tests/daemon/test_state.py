"""The state's change log: its size per alert, its equivalence to a snapshot, and the order of a stop."""

import re
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest

from sensord.config import Config
from sensord.daemon import state as state_module
from sensord.daemon.state import CHANGE_LOG_FILE, DETECTORS_FILE, SNAPSHOT_FILE, State
from sensord.incidents import persistence
from sensord.incidents.aggregates import IDLE_TIMEOUT
from tests.daemon.lab import read_state, scan_from_many
from tests.daemon.test_components import Replay
from tests.daemon.test_unit import get_unit_values
from tests.waiting import wait_until

BLOCKING_PLUGIN = """
import time
from pathlib import Path
from sensord.hooks import Plugin

class Blocking(Plugin):
    def sensord_done(self):
        Path(__file__).with_name("stopping").touch()
        time.sleep(600)
"""


def normalize_cases(section):
    """Return the alert aggregates in a form that is independent of the order of rows and incidents."""
    header, arrays = section
    keys = arrays["head.key"].tolist()
    names = [name for name in arrays if name.startswith(("head.", "case.", "features"))]
    cases = {key: {name: arrays[name][row].tobytes() for name in names} for row, key in enumerate(keys)}
    incidents = {
        each["id"]: (
            msgspec.json.encode(each | {"places": sorted((keys[row], index) for row, index in each["places"])}),
            [arrays[f"{each['id']}.{index}"].tobytes() for index in range(len(each["findings"]))],
        )
        for each in header["incidents"]
    }
    return cases, incidents


@pytest.mark.parametrize("min_compaction_bytes", [0, 1 << 30])
def test_the_change_log_reproduces_every_snapshot(tmp_path, monkeypatch, min_compaction_bytes):
    monkeypatch.setattr(state_module, "MIN_COMPACTION_BYTES", min_compaction_bytes)
    replay, state, random, snapshot_ids = Replay(), State(tmp_path), np.random.default_rng(1), set()
    engine = replay.engine

    def save_and_compare(complete):
        assert state.save_engine(engine, 1, {}, complete=complete)
        state._writing.result()
        saved = read_state(tmp_path)
        snapshot_ids.add(saved["daemon"][0]["snapshot_id"])
        (cases, incidents), expected = normalize_cases(saved["cases"]), normalize_cases(engine.save_incidents())
        assert incidents == expected[1]
        assert cases == expected[0] if complete else cases.keys() <= expected[0].keys()
        return len(incidents)

    for result in engine.run():
        batch = result.batch
        save_and_compare(complete=random.random() < 0.3)
    assert save_and_compare(complete=True) >= 4
    no_snapshots = np.empty(0, np.int64)
    predictions, features = (np.empty(0, np.int32), np.empty(0, np.float32)), np.empty((0, 1), np.float32)
    list(
        engine.tracker.add_predictions(
            batch.flows.records, no_snapshots, features, predictions, replay.now + 2 * IDLE_TIMEOUT
        )
    )
    assert save_and_compare(complete=False) == 0
    assert (len(snapshot_ids) > 1) == (min_compaction_bytes == 0)


def test_findings_and_detectors_continue_after_a_restart(tmp_path):
    replay, state = Replay(), State(tmp_path)
    state.save_engine(replay.engine, 1, {}, wait=True)
    (guessing,) = (incident for incident in replay.collect_incidents() if incident.family == "brute_force")
    state.save_engine(replay.engine, 2, {}, wait=True)
    state.save_detectors(replay.engine, DETECTORS_FILE).result()
    reopened, engine = State(tmp_path), Replay().engine
    reopened.restore_engine(engine, {})
    reopened.restore_detectors(engine, DETECTORS_FILE)
    assert engine.get_open_ids() == replay.engine.get_open_ids()
    (logins,) = (each for each in engine.detectors.by_name["guessing"].sources if each.src == guessing.src)
    (continued,) = engine.findings.add_findings(
        [msgspec.structs.replace(logins.report_finding(0), is_successful=True)], logins.last_seen
    )
    assert (continued.id, continued.revision, continued.severity) == (guessing.id, guessing.revision + 1, 1)

    (tmp_path / DETECTORS_FILE).write_bytes(b"damaged")
    reopened.restore_detectors(engine, DETECTORS_FILE)
    assert (tmp_path / "detectors.damaged").exists()


def test_a_truncated_corrupt_or_stale_change_log_keeps_the_preceding_state(tmp_path):
    replay, state, change_log = Replay(), State(tmp_path), tmp_path / CHANGE_LOG_FILE
    state.save_engine(replay.engine, 1, {}, wait=True)
    incident_ids = {incident.id for incident in replay.collect_incidents()}
    state.save_engine(replay.engine, 2, {}, wait=True)
    first_record = change_log.read_bytes()
    state.save_engine(replay.engine, 3, {}, wait=True)
    content = change_log.read_bytes()
    corrupt = content[:-20] + bytes([content[-20] ^ 1]) + content[-19:]
    for damaged in corrupt, first_record + bytes(4096), *(content[:end] for end in (-1, len(first_record) + 2)):
        change_log.write_bytes(damaged)
        reopened, engine = State(tmp_path), Replay().engine
        reopened.restore_engine(engine, {})
        assert (reopened.sequence, persistence.get_open_ids(engine.tracker)) == (2, incident_ids)

    replay.engine.reload(replay.engine.model, Config())
    state.save_engine(replay.engine, 4, {}, wait=True)
    change_log.write_bytes(content)  # as after a crash between the new snapshot and the truncation of the log
    assert State(tmp_path).sequence == 4


def test_an_alert_writes_kilobytes_however_many_incidents_are_open(lab):
    client, server = lab.add_host_pair()
    client.run_shell("ip address add 10.7.0.3/16 dev eth0")
    daemon = server.start_daemon("-i", "eth0")
    scan_from_many(client, server, 150, 0.002).wait()
    daemon.stop()
    daemon.start()
    assert (daemon.out / "state" / SNAPSHOT_FILE).stat().st_size > 2 << 20

    def count_written_bytes():
        return int(re.findall(r"wchar: (\d+)", Path(f"/proc/{daemon.process.pid}/io").read_text())[0])

    byte_count, alert_count = count_written_bytes(), len(daemon.read_alerts())
    client.scan_ports("10.7.0.1", source="10.7.0.3")
    wait_until(lambda: daemon.read_saved_sequence() == len(daemon.read_alerts()) > alert_count)
    byte_count, alert_count = count_written_bytes() - byte_count, len(daemon.read_alerts()) - alert_count
    assert (daemon.out / "state" / CHANGE_LOG_FILE).stat().st_size < 16_000 * alert_count
    assert byte_count < 50_000 * alert_count  # to all files

    open_count = daemon.get_status()["open_incidents"]
    daemon.kill()
    assert daemon.start().get_status()["open_incidents"] == open_count > 100


def test_a_stop_saves_the_state_first_and_abandons_a_blocked_plugin(lab):
    client, server = lab.add_host_pair()
    (lab.directory / "blocking.py").write_text(BLOCKING_PLUGIN)
    daemon = server.start_daemon(
        "-i", "eth0", "--plugin", lab.directory / "blocking.py", config="[limits]\nplugin_seconds = 60"
    )
    client.scan_ports("10.7.0.1")
    daemon.process.terminate()
    wait_until((lab.directory / "stopping").exists)
    (saved,) = read_state(daemon.out / "state")["cases"][0]["incidents"]
    assert daemon.process.wait(int(get_unit_values("TimeoutStopSec")[0])) == 0
    assert "the plugins did not finish" in daemon.log
    (published,) = daemon.read_incidents()
    assert (saved["id"], saved["revision"]) == (published["id"], published["revision"])
    assert saved["findings"][0]["flows"] == published["flows"] > 250


def test_a_stop_with_dead_receivers_ends_well_within_the_units_timeout(lab):
    client, server = lab.add_host_pair()
    server.run_shell("ip neighbour add 10.7.0.99 lladdr 02:00:00:00:00:99 dev eth0")  # packets to it are never answered
    config = '[plugins.webhook]\nurl = "http://10.7.0.99/"\n[plugins.syslog]\naddress = "tcp://10.7.0.99:514"'
    daemon = server.start_daemon("-i", "eth0", config=config)
    client.scan_ports("10.7.0.1")
    wait_until(daemon.read_alerts)
    start_time = time.monotonic()
    daemon.stop()
    assert time.monotonic() - start_time < int(get_unit_values("TimeoutStopSec")[0]) - 3
    assert daemon.read_saved_sequence() == len(daemon.read_alerts())
