"""Publisher, subscriber and `watch`, over real sockets."""

import json
import socket
import subprocess
import time

import pytest
import zmq

from sensord.config import Zmq
from sensord.sinks.zeromq.endpoints import make_keys, read_key
from sensord.sinks.zeromq.publisher import Publisher
from sensord.sinks.zeromq.subscriber import AlertSubscriber, Checkpoint, receive_alerts
from tests.conftest import ROOT, SENSORD
from tests.daemon.lab import Subscriber, get_metadata
from tests.waiting import TIMEOUT_SECONDS, read_json_lines, wait_until

DEMO = ROOT / "pcaps/demo.pcap"


class Alerts:
    """A publisher whose archive is a list."""

    def __init__(self, endpoint, stream=1, **options):
        self.stream, self.sequence, self.oldest = stream, 0, 1
        self.publisher = Publisher(Zmq(endpoint, **options), self)

    def build_record(self, number):
        return json.dumps({"event_type": "alert", "alert": {"metadata": {"sequence": [str(number)]}}, "": "x" * 900})

    def read_records_after(self, sequence, count):
        numbers = range(max(sequence + 1, self.oldest), self.sequence + 1)[:count]
        return [self.build_record(number).encode() for number in numbers]

    def publish_alerts(self, count):
        for _ in range(count):
            self.sequence += 1
            self.publisher.publish_alert("port_scan", self.build_record(self.sequence).encode())

    def deliver_alerts(self, feed, count):
        """Return the sequence numbers of the next alerts that the subscriber yields."""
        numbers, deadline = [], time.monotonic() + TIMEOUT_SECONDS
        self.publisher.serve_requests()
        for alerts in receive_alerts([feed]):
            numbers += [int(get_metadata(record, "sequence")) for _, record in alerts]
            if (len(numbers) >= count and feed.checkpoint.stream == self.stream) or time.monotonic() > deadline:
                return numbers
            self.publisher.wait_for_requests()
            self.publisher.send_heartbeat()


def read_alerts(path):
    return [record for record in read_json_lines(path) if record["event_type"] == "alert"]


@pytest.fixture
def analysis_arguments(short_tmp_path):
    """Return the arguments of an analysis that waits for its subscriber, however slowly that starts."""
    (short_tmp_path / "patient.toml").write_text(f"[zmq]\nwait = {TIMEOUT_SECONDS}")
    return "analyze", DEMO, "--config", short_tmp_path / "patient.toml", "--out", short_tmp_path / "out"


def test_analyze_loses_nothing_to_a_late_subscriber(short_tmp_path, analysis_arguments):
    endpoint = f"ipc://{short_tmp_path}/alerts"
    analysis = subprocess.Popen([*SENSORD, *analysis_arguments, "--zmq", endpoint], cwd=ROOT)
    wait_until((short_tmp_path / "alerts").exists)
    time.sleep(2)  # the later the subscriber, the more it could lose
    assert (short_tmp_path / "alerts").stat().st_mode & 0o007 == 0
    subscriber, messages = Subscriber(endpoint), []
    while not messages or not messages[-1][1].get("metadata", {}).get("flowints", {}).get("done"):
        messages.append(subscriber.receive())
    assert analysis.wait(TIMEOUT_SECONDS) == 0
    alerts = [
        (f"alert.{get_metadata(alert, 'family')}", alert) for alert in read_alerts(short_tmp_path / "out/eve.json")
    ]
    assert len(alerts) >= 4
    assert [message for message in messages if message[0] != "stats"] == alerts


def test_analyze_times_out_without_subscriber(short_tmp_path, sensord):
    (short_tmp_path / "c.toml").write_text("[zmq]\nwait = 0.2")
    done = sensord("analyze", DEMO, "--zmq", f"ipc://{short_tmp_path}/alerts", "--config", short_tmp_path / "c.toml")
    assert "no subscriber came" in done.stderr
    assert "port_scan" in done.stdout


def test_watch_merges_two_publishers_and_ends_with_them(short_tmp_path, sensord, analysis_arguments):
    endpoints = [f"ipc://{short_tmp_path}/{name}" for name in "ab"]
    command = [*SENSORD, "watch", *endpoints, "--until-done", "--out", short_tmp_path / "merged"]
    watcher = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    for endpoint in endpoints:
        sensord(*analysis_arguments, "--zmq", endpoint)
    alerts = read_alerts(short_tmp_path / "out/eve.json")
    assert len(watcher.communicate(timeout=TIMEOUT_SECONDS)[0].splitlines()) == 2 * len(alerts)
    assert read_json_lines(short_tmp_path / "merged/eve.json") == [
        {"host": host} | each for host in endpoints for each in alerts
    ]


def test_a_stalled_subscriber_blocks_nothing_and_then_fetches_its_gap(short_tmp_path):
    alerts, feed = (
        Alerts(f"ipc://{short_tmp_path}/a"),
        AlertSubscriber(f"ipc://{short_tmp_path}/a", Checkpoint(), backlog=False),
    )
    plain = Subscriber(f"ipc://{short_tmp_path}/a")
    assert alerts.deliver_alerts(feed, 0) == []
    wait_until(lambda: alerts.publisher.serve_requests() or plain.socket.poll(0))
    alerts.publish_alerts(6000)  # exceeds the capacity of all queues
    assert alerts.deliver_alerts(feed, 6000) == list(range(1, 6001))
    alerts.publisher.counts, topics = {"last": 1}, []
    for topic, record in iter(plain.receive, None):
        if record.get("stats"):
            break
        topics.append(topic)
        alerts.publisher.send_heartbeat()
    assert set(topics) == {"stats", "alert.port_scan"}  # and none of the other's answers
    assert topics.count("alert.port_scan") < 6000
    alerts.publisher.close(0)


def test_subscription_survives_sequence_reset_and_expired_alerts(short_tmp_path):
    alerts, feed = (
        Alerts(f"ipc://{short_tmp_path}/a"),
        AlertSubscriber(f"ipc://{short_tmp_path}/a", Checkpoint(1, 2), backlog=False),
    )
    alerts.sequence, alerts.oldest = 9, 6
    assert alerts.deliver_alerts(feed, 4) == [6, 7, 8, 9]
    alerts.publisher.close(0)
    alerts = Alerts(f"ipc://{short_tmp_path}/a", stream=2)
    alerts.sequence = 3
    assert alerts.deliver_alerts(feed, 3) == [1, 2, 3]
    alerts.publisher.close(0)


def test_only_a_client_with_an_allowed_key_receives(short_tmp_path, sensord):
    sensord("keys", *(short_tmp_path / name for name in ("sensor", "friend", "stranger")))
    assert (short_tmp_path / "friend.secret").stat().st_mode & 0o777 == 0o600
    assert "exists" in sensord("keys", short_tmp_path / "sensor", status=1).stderr
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    alerts = Alerts(
        endpoint, secret_key=f"{short_tmp_path}/sensor.secret", clients=(f"{short_tmp_path}/friend.public",)
    )
    server, secret = read_key(short_tmp_path / "sensor.public"), read_key(short_tmp_path / "stranger.secret")
    keys = {"curve_secretkey": secret, "curve_publickey": zmq.curve_public(secret), "curve_serverkey": server}
    refused = Subscriber(endpoint), Subscriber(endpoint, **keys)
    authorized = AlertSubscriber(endpoint, Checkpoint(), True, (read_key(short_tmp_path / "friend.secret"), server))
    for number in 1, 2:
        alerts.publish_alerts(1)
        assert alerts.deliver_alerts(authorized, 1) == [number]
    assert [subscriber.receive(0.3) for subscriber in refused] == [None, None]
    alerts.publisher.close(0)


@pytest.mark.parametrize(
    ("endpoint", "words"), [("tcp://*:5555", "needs `secret_key`"), ("127.0.0.1:5555", "invalid endpoint")]
)
def test_unauthenticated_or_malformed_endpoint_is_rejected(sensord, endpoint, words):
    assert words in sensord("run", "-i", "lo", "--check", "--zmq", endpoint, status=1).stderr


def test_a_connected_client_whose_key_is_withdrawn_receives_no_more(short_tmp_path):
    for name in "sensor", "stays", "goes":
        make_keys(short_tmp_path / name)
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    clients, server = (
        (f"{short_tmp_path}/stays.public", f"{short_tmp_path}/goes.public"),
        read_key(short_tmp_path / "sensor.public"),
    )
    alerts = Alerts(endpoint, secret_key=f"{short_tmp_path}/sensor.secret", clients=clients)
    retained, revoked = (
        AlertSubscriber(endpoint, Checkpoint(), True, (read_key(short_tmp_path / f"{n}.secret"), server))
        for n in ("stays", "goes")
    )
    alerts.publish_alerts(1)
    assert alerts.deliver_alerts(retained, 1) == alerts.deliver_alerts(revoked, 1) == [1]
    alerts.publisher.set_allowed_clients(clients[:1])
    for number in 2, 3:
        alerts.publish_alerts(1)
        assert alerts.deliver_alerts(retained, 1) == [number]
    while revoked.socket.poll(300):
        assert revoked.receive_alert() is None
    alerts.publisher.close(0)
