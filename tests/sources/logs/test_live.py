"""Followed logs and plugins in the real daemon. With no interface it needs no rights, and gets only loopback."""

import json
import socket
import subprocess
import time

import pytest

from sensord import analyze
from sensord.daemon.control import send_command
from tests.conftest import ROOT, SENSORD, require_programs, require_root
from tests.waiting import TIMEOUT_SECONDS, read_json_lines, wait_until

PLUGIN = """
import time
from sensord.hooks import Plugin
class Mine(Plugin):
    def sensord_init(self):
        self._log = self.log_stream("reported", id="string", revision="count")
        self.every(0.2, lambda: self.counts.update(["ticks"]))
    def connection_rejected(self, c):
        self.counts["rejected"] += 1
    def incident(self, incident):
        self._log.write(id=incident.id, revision=incident.revision)
"""
HANGING = """
import time
from sensord.hooks import Plugin
class Hang(Plugin):
    def new_connection(self, c):
        time.sleep(99)
"""
SCAN = "import socket\nfor port in range(1, 400): socket.socket().connect_ex(('127.0.0.2', port))"


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def read_incidents(directory):
    return read_json_lines(directory / "out/incidents.jsonl")


@pytest.fixture
def start(tmp_path):
    started = []
    (tmp_path / "mine.py").write_text(PLUGIN)

    def start(*arguments, config="", wrapper=()):
        (tmp_path / "sensord.toml").write_text(config)
        places = "--out", tmp_path / "out", "--sockets", tmp_path / "run", "--config", tmp_path / "sensord.toml"
        command = [*wrapper, *SENSORD, "run", *places, "--plugin", tmp_path / "mine.py", *arguments]
        with (log := tmp_path / "log").open("w") as file:
            started.append(daemon := subprocess.Popen(command, cwd=ROOT, stderr=file))
        wait_until(lambda: '"capturing"' in log.read_text() or daemon.poll() is not None)
        assert daemon.poll() is None, log.read_text()
        return daemon

    yield start
    for daemon in started:
        daemon.kill()
        daemon.wait()


def test_conn_log_and_notices_are_followed_across_rotation(start, tmp_path):
    scan = next(i for i in analyze(ROOT / "pcaps/demo.pcap", tmp_path / "demo").incidents if i.family == "port_scan")
    lines = (tmp_path / "demo/conn.log").read_text().splitlines(keepends=True)
    conn, notices = tmp_path / "conn.log", tmp_path / "notice.log"
    conn.write_text("".join(lines[:8]))
    with socket.socket(socket.AF_UNIX) as console:
        console.bind(str(tmp_path / "eve"))
        console.listen()
        own = "--follow", tmp_path / "out/eve.json", "--follow", tmp_path / "out/notice.log"
        daemon = start("--follow", conn, "--follow", notices, *own, config=f'[logs]\neve_socket = "{tmp_path}/eve"')
        append_text(conn, "".join(lines[8:400]))
        conn.rename(tmp_path / "conn.1.log")
        conn.write_text("".join(lines[:8] + lines[400:]))
        wait_until(lambda: send_command(tmp_path / "run", "status")["logs"].get("connections") == len(lines) - 9)
        wait_until(lambda: any(incident["family"] == "port_scan" for incident in read_incidents(tmp_path)))
        append_text(
            notices, json.dumps({"ts": scan.last_seen.timestamp(), "note": "Scan::Port_Scan", "src": scan.src}) + "\n"
        )
        wait_until(lambda: any(incident["tools"] == ["sensord", "zeek"] for incident in read_incidents(tmp_path)))
        wait_until(lambda: send_command(tmp_path / "run", "status")["logs"].get("our_own"))
        daemon.terminate()
        assert daemon.wait(TIMEOUT_SECONDS) == 0
        sent = [line for line in console.accept()[0].makefile() if json.loads(line)["event_type"] != "stats"]
        assert "".join(sent) == (tmp_path / "out/eve.json").read_text()

    final, summary = read_incidents(tmp_path), json.loads((tmp_path / "out/summary.json").read_text())
    assert sorted(incident["family"] for incident in final) == sorted(
        i.family for i in analyze(tmp_path / "demo/conn.log").incidents
    )
    assert summary["logs"]["connections"] == len(lines) - 9 and summary["logs"]["our_own"] > 0
    counts = summary["plugins"]["mine"]["counts"]
    assert counts["rejected"] == sum("\tREJ\t" in line for line in lines) and counts["ticks"] > 0
    for name in "notice.log", "reported.log":
        assert all(incident["id"] in (tmp_path / "out" / name).read_text() for incident in final)


def test_merged_incidents_survive_restart_and_blocked_plugin(start, tmp_path):
    require_root()
    require_programs("unshare", "nsenter", "ip")
    (tmp_path / "hang.py").write_text(HANGING)
    eve, alone = tmp_path / "eve.json", ("unshare", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "sh")

    def append_alert(signature):
        arguments = "-i", "lo", "--follow", eve, "--plugin", tmp_path / "hang.py"
        daemon = start(*arguments, config="[limits]\nplugin_seconds = 0.3", wrapper=alone)
        now = time.strftime("%Y-%m-%dT%H:%M:%S.0+0000", time.gmtime())
        alert = {"timestamp": now, "event_type": "alert", "src_ip": "127.0.0.1", "dest_ip": "127.0.0.2"}
        append_text(eve, json.dumps(alert | {"alert": {"signature": signature}}) + "\n")
        subprocess.run(["nsenter", f"--net=/proc/{daemon.pid}/ns/net", SENSORD[0], "-c", SCAN], check=True)
        wait_until(lambda: signature in str(read_incidents(tmp_path)))
        assert "timed out" in wait_until(
            lambda: send_command(tmp_path / "run", "status")["plugins"]["hang"]["switched_off"]
        )
        daemon.terminate()
        assert daemon.wait(TIMEOUT_SECONDS) == 0

    append_alert("First")
    append_alert("Second")
    (incident,) = read_incidents(tmp_path)
    assert incident["tools"] == ["sensord", "suricata"] and {r["name"] for r in incident["reports"]} == {
        "First",
        "Second",
    }
    records = map(json.loads, (tmp_path / "out/eve.json").read_text().splitlines())
    assert [int(record["alert"]["metadata"]["revision"][0]) for record in records] == [
        *range(1, incident["revision"] + 1)
    ]


def test_rows_logged_during_downtime_are_read_once(start, tmp_path):
    def notice(number):
        append_text(log, json.dumps({"ts": 1e9, "note": f"Note::N{number}", "src": f"10.0.0.{number}"}) + "\n")

    log = tmp_path / "notice.log"
    notice(1)
    for number in 2, 3:
        daemon = start("--follow", log)
        if number == 2:
            notice(2)
        wait_until(lambda: send_command(tmp_path / "run", "status")["logs"])
        daemon.terminate()
        assert daemon.wait(200) == 0
        notice(number + 1)
    assert [(each["title"], each["alerts"]) for each in read_incidents(tmp_path)] == [("Note::N2", 1), ("Note::N3", 1)]
