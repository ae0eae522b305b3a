"""`run` and `watch` continue in the output directories of release 0.1.0, whose files have no ownership tags."""

import json
import shutil
import subprocess
from contextlib import closing

from tests.conftest import ROOT, SENSORD, require_programs, require_root
from tests.daemon.lab import Daemon, Lab, get_metadata
from tests.formats.test_format_1 import DEMO, FIXTURES, copy_fixture
from tests.waiting import TIMEOUT_SECONDS, read_json_lines, wait_until

DAEMON_CONFIG = "[logs]\nconn = true\neve_flows = true\n"
APPENDED_LOGS = "eve.json", "flows.json", "conn.log", "notice.log"


def read_rows(*paths):
    return [line for path in paths for line in path.read_text().splitlines() if not line.startswith("#")]


def test_run_check_accepts_daemon_directory(sensord, tmp_path):
    (config_path := tmp_path / "sensord.toml").write_text(DAEMON_CONFIG)
    directory = copy_fixture("daemon", tmp_path)
    assert "is valid" in sensord("run", "--check", "-i", "lo", "--config", config_path, "--out", directory).stdout


def test_run_appends_to_daemon_directory(tmp_path_factory):
    require_root()
    require_programs("ip")
    with closing(Lab(tmp_path_factory.mktemp("run"))) as lab:
        client, server = lab.add_host_pair()
        client.run_shell("ip address add 10.7.0.3/16 dev eth0")
        daemon = Daemon(server, lab.directory / "sensor", ("-i", "eth0"), DAEMON_CONFIG)
        shutil.copytree(FIXTURES / "daemon", daemon.out)
        daemon.start()
        client.scan_ports("10.7.0.1", source="10.7.0.3")
        wait_until(lambda: any(alert["src_ip"] == "10.7.0.3" for alert in daemon.read_alerts()))
        daemon.stop()
    for name in APPENDED_LOGS:
        stored_rows = read_rows(FIXTURES / "daemon" / name)
        rows = read_rows(*daemon.out.glob(f"{name}.1"), daemon.out / name)  # a log with a footer is rotated
        assert len(rows) > len(stored_rows) > 0, name
        assert rows[: len(stored_rows)] == stored_rows, name
    # incidents.jsonl keeps each incident's last revision, and the stored incident has timed out since it was written.
    (stored,), resumed = read_json_lines(FIXTURES / "daemon/incidents.jsonl"), daemon.read_incidents()[0]
    assert (resumed["revision"], resumed["state"]) == (stored["revision"] + 1, "closed")
    for key in "id", "family", "src", "dst", "first_seen", "last_seen", "flows":
        assert resumed[key] == stored[key], key
    sequences = [int(get_metadata(alert, "sequence")) for alert in daemon.read_alerts()]
    assert sequences == list(range(1, len(sequences) + 1))
    assert daemon.read_summary()["sequence"] == len(sequences)


def test_watch_appends_to_watch_directory(sensord, tmp_path_factory):
    directory = copy_fixture("watch", tmp_path_factory.mktemp("watch"))
    endpoint, stored_alerts = f"ipc://{directory.parent}/alerts", read_json_lines(directory / "eve.json")
    command = [*SENSORD, "watch", endpoint, "--until-done", "--json", "--out", directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as watcher:
        try:
            sensord("analyze", DEMO, "--zmq", endpoint)
            printed_lines = watcher.communicate(timeout=TIMEOUT_SECONDS)[0].splitlines()
        finally:
            watcher.kill()
    assert watcher.returncode == 0
    assert printed_lines
    new_alerts = [{"host": endpoint} | json.loads(line) for line in printed_lines]
    assert read_json_lines(directory / "eve.json") == stored_alerts + new_alerts
    checkpoints = json.loads((directory / "places.json").read_text())["places"]
    assert checkpoints["ipc://alerts"] == {"stream": 236529150412707, "sequence": len(stored_alerts)}
    assert checkpoints[endpoint]["sequence"] == len(new_alerts)
