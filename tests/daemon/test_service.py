"""The daemon's lifecycle: reloads, lessons, restarts, crashes, overload and a full disk."""

import random
import re
import signal
import subprocess

from tests.daemon.lab import SENSORD, Subscriber, kill_repeatedly
from tests.waiting import read_json_lines, wait_until

BURST = """
import socket, sys
sender = socket.socket(type=socket.SOCK_DGRAM)
for _ in range(int(sys.argv[1])):
    sender.sendto(bytes(1000), ("10.7.0.1", 5000))
"""


def test_incidents_and_suppressions_persist_across_reload_and_restart(lab):
    client, server = lab.add_host_pair()
    client.run_shell("ip address add 10.7.0.3/16 dev eth0")
    rule = '[capture]\nfilter = "tcp"\n[[suppress]]\nsrc = "10.7.0.3"\n'
    daemon = server.start_daemon("-i", "eth0", config='[capture]\nfilter = "tcp"')
    watcher = lab.start(*SENSORD, "watch", daemon.endpoint, "--all", "--out", lab.directory / "merged")
    client.scan_ports("10.7.0.1")
    (incident,) = wait_until(daemon.read_incidents)
    daemon.reload(rule)
    daemon.reload("[capture]\nfliter = 1")
    assert "the old configuration and model stay" in daemon.log
    client.scan_ports("10.7.0.1", source="10.7.0.3")
    matches = wait_until(lambda: (count := daemon.get_status()["suppressed"]["src=10.7.0.3"]) > 250 and count)

    daemon.config.write_text(rule)
    wait_until(
        lambda: read_json_lines(lab.directory / "merged/eve.json")
    )  # alerts in a moved file can no longer be fetched
    (daemon.out / "eve.json").rename(daemon.out / "moved")
    reloader = lab.start("sh", "-c", f"for _ in 1 2 3 4 5; do kill -HUP {daemon.process.pid}; sleep 0.1; done")
    client.scan_ports("10.7.0.1", first=301, pause=0.002)
    reloader.wait()
    wait_until(lambda: (daemon.out / "eve.json").exists())
    daemon.stop()
    summary = daemon.read_summary()
    assert summary["packets"] - summary["skipped"].get("filtered", 0) == 2 * 900
    wait_until(
        lambda: (
            read_json_lines(lab.directory / "merged/eve.json")
            == read_json_lines(daemon.out / "moved") + daemon.read_alerts()
        )
    )
    watcher.kill()
    watcher.wait()

    daemon.start()
    assert daemon.get_status()["suppressed"]["src=10.7.0.3"] >= matches
    client.scan_ports("10.7.0.1", first=601)
    daemon.stop()
    (last,) = read_json_lines(daemon.out / "incidents.jsonl")
    assert last["id"] == incident["id"]
    assert last["flows"] > 800

    daemon.start()  # `watch` was disconnected during the last alert
    lab.start(*SENSORD, "watch", daemon.endpoint, "--out", lab.directory / "merged")
    everything = read_json_lines(daemon.out / "moved") + daemon.read_alerts()
    wait_until(lambda: read_json_lines(lab.directory / "merged/eve.json") == everything)


def test_teach_and_rollback_apply_without_restart(lab, sensord):
    client, server = lab.add_host_pair()
    daemon = server.start_daemon("-i", "eth0", config='[daemon]\nmetrics = "127.0.0.1:9469"')
    client.scan_ports("10.7.0.1")
    (incident,), daemon_options = wait_until(daemon.read_incidents), ("--daemon", "--sockets", daemon.sockets)
    assert (
        "no incident has the id"
        in sensord("teach", *daemon_options, "--incident", "zz", "--label", "x", status=1).stderr
    )
    sensord("teach", *daemon_options, "--incident", incident["id"], "--label", "benign")
    assert daemon.get_status()["model"] != incident["model"]
    client.scan_ports("10.7.0.1", first=301)
    wait_until(lambda: sum(daemon.get_status()["suppressed"].values()) > 250)
    sensord("model", "rollback", *daemon_options)
    assert daemon.get_status()["suppressed"] == {}

    assert "eth0 (up)" in sensord("status", "--sockets", daemon.sockets).stdout
    assert (daemon.sockets / "control.sock").stat().st_mode & 0o777 == 0o660
    page = server.run_python(
        "import urllib.request as web; print(web.urlopen('http://127.0.0.1:9469').read().decode())"
    )
    assert float(re.findall(r"(?m)^sensord_packets_total (.*)", page)[0]) >= 1200
    assert daemon.get_status()["model"] in page


def test_sigkill_loses_no_published_alert(lab):
    assert kill_repeatedly(lab, 2, random.Random(1)) > 0


def test_overload_sheds_payloads_and_counts_drops(lab):
    client, server = lab.add_host_pair()
    daemon = server.start_daemon("-i", "eth0", config="[capture]\nring_mb = 8")
    daemon.process.send_signal(signal.SIGSTOP)
    client.run_python(BURST, 30_000)
    daemon.process.send_signal(signal.SIGCONT)
    status = wait_until(lambda: (now := daemon.get_status())["packets"] + now["kernel_drops"] >= 30_000 and now)
    assert status["kernel_drops"] > 0
    assert status["payloads_shed"] > 0
    assert "overloaded" in daemon.log
    wait_until(lambda: not daemon.get_status()["overloaded"])


def test_a_full_disk_stops_neither_alerts_nor_the_state(lab):
    client, server = lab.add_host_pair()
    out = lab.directory / "sensor/out"
    out.mkdir(parents=True)
    small_disk = "sh", "-c", f'mount -t tmpfs -o size=1m none {out} && exec "$@"', "-"  # seen only by the daemon
    daemon = server.start_daemon("-i", "eth0", wrapper=small_disk)
    daemon.out = type(out)(f"/proc/{daemon.process.pid}/root{out}")
    subscriber, state = Subscriber(daemon.endpoint), (daemon.out / "state/state.safetensors").read_bytes()
    assert subscriber.receive()[0] == "stats"
    subprocess.run(["dd", "if=/dev/zero", f"of={daemon.out}/filler", "count=4096"], capture_output=True)
    client.scan_ports("10.7.0.1")
    alert = subscriber.receive_alert()
    wait_until(lambda: "cannot save the state" in daemon.log)
    assert daemon.get_status()["queues"]["unsaved_alerts"] > 0
    assert (daemon.out / "state/state.safetensors").read_bytes() == state
    (daemon.out / "filler").unlink()
    assert wait_until(daemon.read_alerts)[0] == alert
    wait_until(lambda: (daemon.out / "state/state.safetensors").read_bytes() != state)
