"""Plugins while a receiver is unavailable, and while a blocked attack continues."""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from scapy.layers.inet import IP, UDP

from plugins.webhook import Webhook
from sensord import try_plugin
from sensord.hooks import delivery
from tests.conftest import ROOT, require_programs
from tests.daemon.conftest import lab, short_tmp_path  # noqa: F401
from tests.waiting import wait_until

DEMO = ROOT / "pcaps/demo.pcap"
SYSLOG_RECEIVER = """
import socket
for line in socket.create_server(("127.0.0.1", 5514)).accept()[0].makefile():
    print(line, end="", flush=True)
"""
REJECTING_RECEIVER = """
import http.server, socketserver
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(400)
        self.end_headers()
socketserver.TCPServer(("127.0.0.1", 8080), Handler).serve_forever()
"""
SLOW_SCAN = """
import socket, time
for port in range(1, 6000):
    with socket.socket() as probe:
        probe.settimeout(0.05)
        probe.connect_ex(("198.18.0.1", port))
    time.sleep(0.01)
"""
READ_METRICS = "import urllib.request; print(urllib.request.urlopen('http://127.0.0.1:9469').read().decode())"
OUTAGE_CONFIG = """
[daemon]
metrics = "127.0.0.1:9469"
[plugins.syslog]
address = "tcp://127.0.0.1:5514"
[plugins.webhook]
url = "http://127.0.0.1:8080/"
"""


def test_syslog_backlog_is_delivered_and_webhook_losses_are_reported(lab, sensord):  # noqa: F811
    client, server = lab.add_host_pair()
    daemon = server.start_daemon("-i", "eth0", config=OUTAGE_CONFIG)
    client.scan_ports("10.7.0.1")
    wait_until(lambda: all(daemon.get_status()["delivery_backlog"].values()))
    daemon.stop()
    assert "did not finish" not in daemon.log  # dead receivers do not use up the plugins' stop timeout

    output_path = lab.directory / "syslog"
    with output_path.open("w") as output:
        server.start(sys.executable, "-c", SYSLOG_RECEIVER, stdout=output)
    server.start(sys.executable, "-c", REJECTING_RECEIVER)
    daemon.start()
    wait_until(lambda: not any(daemon.get_status()["delivery_backlog"].values()))
    alert_count = len(daemon.read_alerts())
    wait_until(lambda: output_path.read_text().count("|port_scan|") == alert_count)
    assert f'sensord_delivery_dropped_total{{plugin="webhook"}} {alert_count}.0' in server.run_python(READ_METRICS)
    assert f"dropped: webhook: {alert_count}" in sensord("status", "--sockets", daemon.sockets).stdout


def test_webhook_waits_for_retry_after_and_posts_a_teams_card():
    request_times, bodies = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request_times.append(time.monotonic())
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(429 if len(bodies) == 1 else 204)
            self.send_header("Retry-After", "1")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/"
            counts = try_plugin("webhook", DEMO, url=url, pause=0.01, format="teams").counts
        finally:
            server.shutdown()
    assert request_times[1] - request_times[0] >= 1
    assert bodies[0] == bodies[1] and counts == {"sent": len(bodies) - 1}
    (attachment,) = bodies[0]["attachments"]
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    assert "Port scan" in attachment["content"]["body"][0]["inlines"][0]["text"]


def test_nftables_blocks_again_after_a_flush_while_the_attack_continues(lab):  # noqa: F811
    require_programs("nft")
    attacker, server = lab.add_host(), lab.add_host()
    attacker.add_link("eth0", "198.18.0.2/24", server, "eth0", "198.18.0.1/24")
    server.run_shell("ip route add default via 198.18.0.2")  # so this subnet is the provider's, and not home
    config = '[plugins.nftables]\nenforce = true\nseconds = 8\nfamilies = ["port_scan"]'
    daemon = server.start_daemon("-i", "eth0", config=config)
    attacker.start(sys.executable, "-c", SLOW_SCAN)
    wait_until(lambda: daemon.get_status()["plugins"]["nftables"]["counts"].get("renewed"))
    server.run_shell("nft flush ruleset")
    wait_until(lambda: "198.18.0.2 timeout 8s" in server.run_shell("nft list ruleset"))


@pytest.mark.parametrize(
    ("rejected_bodies", "outage_request_count", "expected_bodies", "expected_counts"),
    [
        ({b"1", b"2"}, 0, [b"0", b"3", b"4"], {"sent": 3, "dropped": 2}),
        (set(), 20, [b"0", b"1", b"2", b"3", b"4"], {"sent": 5}),
        (set(), 21, [b"0", b"1", b"2", b"3", b"4"], {"sent": 5}),
    ],
)
def test_webhook_drops_only_messages_that_always_get_status_500(
    rejected_bodies, outage_request_count, expected_bodies, expected_counts, monkeypatch
):
    requests, accepted_bodies = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(body := self.rfile.read(int(self.headers["Content-Length"])))
            is_accepted = len(requests) > outage_request_count and body not in rejected_bodies
            accepted_bodies.extend([body] * is_accepted)
            self.send_response(204 if is_accepted else 500)
            self.end_headers()

    class JournaledWebhook(Webhook):
        def sensord_init(self):
            super().sensord_init()
            for number in range(5):
                self._courier.send(b"%d" % number, sequence=number + 1)

        def incident(self, incident):
            pass

    monkeypatch.setattr(delivery, "MAX_BACKOFF", 0.001)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            counts = try_plugin(JournaledWebhook, [IP() / UDP()], url=f"http://127.0.0.1:{server.server_port}/").counts
        finally:
            server.shutdown()
    assert (sorted(accepted_bodies), counts) == (expected_bodies, expected_counts)
