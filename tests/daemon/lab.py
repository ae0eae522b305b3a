"""Network namespaces with no route out, and real daemons in them. The live benchmarks use it too."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import zmq

from sensord.daemon import changes
from sensord.daemon.control import send_command
from sensord.daemon.state import CHANGE_LOG_FILE
from sensord.daemon.state import SNAPSHOT_FILE as STATE_FILE
from sensord.engine.sink import NumberedAlert
from sensord.storage import tensor_file
from tests.waiting import TIMEOUT_SECONDS, read_json_lines, wait_until

ROOT = Path(__file__).parents[2]
SENSORD = [sys.executable, "-m", "sensord"]

_SCAN = """
import socket, sys, time
source, target, first, count, pause = *sys.argv[1:3], int(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5])
print(time.time())
for port in range(first, first + count):
    with socket.socket() as probe:
        probe.bind((source, 0))
        probe.settimeout(0.2)
        probe.connect_ex((target, port))
    time.sleep(pause)
"""


def get_metadata(alert, key):
    return alert["alert"]["metadata"][key][0]


def append_alert(journal, incident):
    journal.append_alerts([NumberedAlert(incident, journal.sequence + 1, "sensor")])


def read_state(directory):
    return changes.apply_records(
        tensor_file.read_sections(directory / STATE_FILE), changes.read_records(directory / CHANGE_LOG_FILE)
    )


class Host:
    def __init__(self, lab):
        self.lab, self.name = lab, f"sensord-{secrets.token_hex(4)}"
        self.prefix = ["ip", "netns", "exec", self.name]
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        self.run_shell("ip link set lo up; echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6")

    def run(self, *command):
        return subprocess.run(
            [*self.prefix, *map(str, command)], check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT
        ).stdout

    def run_shell(self, script):
        return self.run("sh", "-ec", script)

    def run_python(self, script, *arguments):
        return self.run(sys.executable, "-c", script, *arguments)

    def start(self, *command, **options):
        return self.lab.start(*self.prefix, *command, **options)

    def add_link(self, name, address, other, other_name, other_address):
        self.run_shell(f"ip link add name {name} type veth peer name {other_name} netns {other.name}")
        for host, interface, own in (self, name, address), (other, other_name, other_address):
            host.run_shell(f"ip address add {own} dev {interface}; ip link set {interface} up")
        # The kernel may take a second to notice a carrier, and drops what is sent meanwhile.
        wait_until(lambda: "state UP" in self.run_shell(f"ip link show {name}"))
        wait_until(lambda: "state UP" in other.run_shell(f"ip link show {other_name}"))

    def scan_ports(self, target, source="0.0.0.0", first=1, count=300, pause=0.001):
        """Connect to `count` ports of `target`, and return the start time."""
        return float(self.run_python(_SCAN, source, target, first, count, pause))

    def start_daemon(self, *arguments, config="", name="sensor", **options):
        return Daemon(self, self.lab.directory / name, arguments, config).start(**options)


class Daemon:
    def __init__(self, host, directory, arguments, config):
        directory.mkdir(exist_ok=True)
        self.host, self.directory, self.out, self.config = (
            host,
            directory,
            directory / "out",
            directory / "sensord.toml",
        )
        self.sockets, self.endpoint = directory / "run", f"ipc://{directory}/run/alerts.sock"
        self.config.write_text(config)
        self._arguments = "run", "--config", self.config, "--out", self.out, "--sockets", self.sockets, *arguments

    def start(self, wrapper=(), wait=True, **environment):
        with (self.directory / "log").open("w") as log:
            self.process = self.host.start(
                *wrapper, *SENSORD, *self._arguments, stderr=log, env=os.environ | environment
            )
        if wait:
            wait_until(lambda: '"capturing"' in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        return self

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def get_status(self):
        return send_command(self.sockets, "status")

    def read_alerts(self):
        return read_json_lines(self.out / "eve.json")

    def read_summary(self):
        return json.loads((self.out / "summary.json").read_text())

    def read_incidents(self):
        return list({each["id"]: each for each in read_json_lines(self.out / "incidents.jsonl")}.values())

    def read_saved_sequence(self):
        """Return the sequence number in the saved state."""
        return read_state(self.out / "state")["daemon"][0]["sequence"]

    def reload(self, config):
        before = self.log.count("reloaded")
        self.config.write_text(config)
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.log.count("reloaded") > before)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT_SECONDS) == 0, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()


class Subscriber:
    """A plain SUB socket."""

    def __init__(self, endpoint, topic=b"", **options):
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        for name, value in {"linger": 0, **options}.items():
            setattr(self.socket, name, value)
        self.socket.subscribe(topic)
        self.socket.connect(endpoint)

    def receive(self, seconds=TIMEOUT_SECONDS):
        """Return the next topic and record, or None after `seconds`."""
        if self.socket.poll(1000 * seconds):
            topic, record = self.socket.recv_multipart()
            return topic.decode(), json.loads(record)

    def receive_alert(self, seconds=TIMEOUT_SECONDS):
        deadline = time.monotonic() + seconds
        while message := self.receive(max(deadline - time.monotonic(), 0)):
            if message[0].startswith("alert."):
                return message[1]


class Lab:
    def __init__(self, directory):
        self.directory, self._hosts, self._processes = directory, [], []

    def add_host(self):
        self._hosts.append(Host(self))
        return self._hosts[-1]

    def add_host_pair(self):
        """Return a client at 10.7.0.2 and a server at 10.7.0.1, each with an eth0."""
        client, server = self.add_host(), self.add_host()
        client.add_link("eth0", "10.7.0.2/16", server, "eth0", "10.7.0.1/16")
        return client, server

    def start(self, *command, **options):
        self._processes.append(subprocess.Popen([*map(str, command)], cwd=ROOT, **options))
        return self._processes[-1]

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        for host in self._hosts:
            subprocess.run(["ip", "netns", "delete", host.name], check=True)


_MANY_SCANS = """
import socket, sys, time
for number in range(int(sys.argv[1])):
    for port in range(1, 41):
        with socket.socket() as probe:
            probe.bind((f"10.8.{number // 250}.{1 + number % 250}", 0))
            probe.settimeout(0.2)
            probe.connect_ex((f"10.9.{number // 250}.{1 + number % 250}", port))
    time.sleep(float(sys.argv[2]))
"""


def scan_from_many(client, server, count, pause):
    """Start `count` scans in the background, each between a different pair of addresses."""
    client.run_shell("ip route add local 10.8.0.0/16 dev lo; ip route add 10.9.0.0/16 via 10.7.0.1")
    server.run_shell("ip route add local 10.9.0.0/16 dev lo; ip route add 10.8.0.0/16 via 10.7.0.2")
    return client.start(sys.executable, "-c", _MANY_SCANS, count, pause)


def kill_repeatedly(lab, times, rng):
    """SIGKILL a daemon at random moments among alerts, and check its files. Return the received alert count."""
    client, server = lab.add_host_pair()
    daemon = server.start_daemon("-i", "eth0")
    subscriber, received, streams = Subscriber(daemon.endpoint, reconnect_ivl=10), [], set()
    scan_from_many(client, server, 7000, 0.1)

    def receive_message(seconds):
        """Return the topic of the next message, or an empty string."""
        topic, record = subscriber.receive(seconds) or ("", None)
        if topic == "stats":
            streams.add(record["metadata"]["flowints"]["stream"])
        elif topic:
            received.append(record)
        return topic

    for _ in range(times):
        wait_until(lambda: receive_message(1).startswith("alert."))
        wait_until(daemon.read_saved_sequence)
        time.sleep(rng.uniform(0, 1))
        daemon.kill()
        while receive_message(0.05):
            pass
        assert "damaged" not in daemon.start().log
        on_disk = daemon.read_alerts()
        assert [int(get_metadata(alert, "sequence")) for alert in on_disk] == list(range(1, len(on_disk) + 1))
        assert all(on_disk[int(get_metadata(alert, "sequence")) - 1] == alert for alert in received)
    revisions = [(get_metadata(alert, "incident_id"), get_metadata(alert, "revision")) for alert in on_disk]
    assert len(set(revisions)) == len(revisions)
    assert len(streams) == 1
    assert daemon.get_status()["open_incidents"] > 0
    return len(received)
