"""The bundled channel model on the routine traffic of real networks, and on the implants that resemble it."""

import random

import pytest

from sensord import analyze
from sensord.api.flows import FlowReader
from sensord.config import Config
from sensord.detect.channels import ChannelDetector
from sensord.detect.detector import DetectorContext
from sensord.detect.model import Model
from sensord.sources.packets import PacketSource
from tests.analyzers.dialogues import add_length, build_client_hello
from tests.channels.traffic import CONTROLLER, DOMAIN, HOST, REPLY, SERVICE_NAMES, build_lookup, save_packets
from tests.packets import ACK, PSH, build_conversation

INSIDE_SERVER = "192.168.7.9"
CURL = "User-Agent: curl/8.5.0\r\nAccept: */*\r\n"
GO_CLIENT = "User-Agent: Go-http-client/1.1\r\nAccept-Encoding: gzip\r\n"
FALSE_BROWSER = "User-Agent: Mozilla/5.0 (Windows NT 6.1; WOW64; Trident/7.0; rv:11.0) like Gecko\r\n"
JSON_BODY, OPAQUE_BODY = b'{"status": "ok", "uptime": 86400}', bytes(range(128, 192))
TLS_HELLO = b"\x16\x03\x01" + add_length(build_client_hello(f"agent.{DOMAIN}".encode()), 2)
TLS_REPLY = b"\x16\x03\x03" + add_length(b"\2" + add_length(b"\3\3" + bytes(33) + b"\x13\1\0\0\6\0\x2b\0\2\3\4", 3), 2)
TLS_REPLY += b"\x17\x03\x03" + add_length(bytes(900), 2)
MQTT_CONNECT = b"\x10\x12\0\4MQTT\4\2\0\x3c\0\6sensor"
SSH_BANNER = b"SSH-2.0-OpenSSH_9.6\r\n"


def build_request(host, headers, path="/status", body=b""):
    length = f"Content-Length: {len(body)}\r\n" if body else ""
    return f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: {host}\r\n{headers}{length}\r\n".encode() + body


def build_calls(request, reply=REPLY, *, count=70, period=60, jitter=0, src=HOST, dst=CONTROLLER, dport=80):
    """Return `count` connections, `period` seconds apart within the fraction `jitter`, plus a varying latency."""
    generator, packets, time = random.Random(0), [], 1
    for index in range(count):
        packets += build_conversation(time, 20000 + index, request, reply, src=src, dst=dst, dport=dport)
        time += period * generator.uniform(1 - jitter, 1 + jitter) + generator.uniform(0, 0.3)
    return packets


def build_dialogue(lines, dport, pause=0.2):
    """Return one connection in which the server and the client take turns to send `lines`, of which "" is omitted."""
    packets, sequences = build_conversation(1, src=HOST, dst=CONTROLLER, dport=dport)[:3], [501, 101]
    for index, line in enumerate(lines):
        side, payload = index % 2, f"{line}\r\n".encode() * bool(line)
        fields = {"flags": PSH | ACK, "seq": sequences[side], "ack": sequences[1 - side], "payload": payload}
        time = 1.1 + (index + 1) // 2 * pause + (1 - side) * 0.05
        packets.append(packets[0]._replace(time=time, **fields) if side else packets[0].build_reply(time, **fields))
        sequences[side] += len(payload)
    return packets


def list_findings(tmp_path, packets, resolved_name=f"agent.{DOMAIN}", resolved_address=CONTROLLER):
    """Return the findings that open or uphold an incident, when `packets` follow one DNS answer."""
    path = save_packets(tmp_path / "input.pcap", build_lookup(0, resolved_name, resolved_address) + packets)
    detector = ChannelDetector(DetectorContext(Config(), Model.load(), SERVICE_NAMES, None))
    batches = PacketSource.from_captures(path, Config()).read_batches()
    findings = [finding for batch in batches for finding in detector.process_batch(batch)]
    return [finding for finding in (*findings, *detector.flush_findings()) if not finding.is_supporting]


ROUTINE_TRAFFIC = {
    "loop of curl": lambda: build_calls(build_request(DOMAIN, CURL), period=2),
    "cron job": lambda: build_calls(build_request(DOMAIN, CURL, "/cron.php"), period=300),
    "health check of an address": lambda: build_calls(build_request(CONTROLLER, GO_CLIENT, "/healthz")),
    "health check of a service that is down": lambda: build_calls(
        build_request(DOMAIN, CURL), b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n"
    ),
    "telemetry": lambda: build_calls(build_request(DOMAIN, GO_CLIENT, "/v1/metrics", JSON_BODY)),
    "agent over TLS": lambda: build_calls(TLS_HELLO, TLS_REPLY, dport=443),
    "MQTT": lambda: build_calls(MQTT_CONNECT, b"\x20\2\0\0", dport=1883),
    "backup over SSH": lambda: build_calls(SSH_BANNER, SSH_BANNER, period=3600, dport=22),
    "scrape of an inside name": lambda: build_calls(
        build_request("node.cluster.local:9100", GO_CLIENT, "/metrics"), period=15, dst=INSIDE_SERVER, dport=9100
    ),
    "inside log shipper": lambda: build_calls(
        build_request(f"{INSIDE_SERVER}:3100", GO_CLIENT, "/api/v1/push", OPAQUE_BODY), dst=INSIDE_SERVER, dport=3100
    ),
    "inside script of PowerShell": lambda: build_calls(
        build_request(INSIDE_SERVER, "User-Agent: Mozilla/5.0 (Windows NT 10.0; en-US) WindowsPowerShell/5.1\r\n"),
        dst=INSIDE_SERVER,
    ),
    "telemetry with jitter": lambda: build_calls(build_request(DOMAIN, GO_CLIENT, "/v1/up", JSON_BODY), jitter=0.2),
    "loop of curl with jitter": lambda: build_calls(build_request(DOMAIN, CURL), jitter=0.3),
    "MQTT with jitter": lambda: build_calls(MQTT_CONNECT, b"\x20\2\0\0", jitter=0.2, dport=1883),
    "connectivity check": lambda: build_calls(build_request(DOMAIN, "Accept: */*\r\n", "/"), period=300),
    "Telnet without its start": lambda: build_dialogue(["x", "Microsoft Windows [Version 6.1]", "dir"], 23)[4:],
    "outside web scanner": lambda: build_calls(
        build_request(CONTROLLER, FALSE_BROWSER, "/shell.php", OPAQUE_BODY),
        b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n",
        period=3,
        src="45.33.32.9",
    ),
}


@pytest.mark.parametrize("name", ROUTINE_TRAFFIC)
def test_routine_traffic_with_an_unlisted_server_raises_nothing(tmp_path, name):
    assert list_findings(tmp_path, ROUTINE_TRAFFIC[name]()) == []


def test_library_with_jitter_is_reported_if_it_calls_a_bare_address(tmp_path):
    packets = build_calls(build_request(CONTROLLER, GO_CLIENT), jitter=0.2)
    assert list_findings(tmp_path, packets, resolved_address="203.0.113.5")[-1].stage == "beacon"


def test_executable_outside_a_protocol_is_reported_only_if_the_client_answers(tmp_path):
    lines = "MZ This program cannot be run in DOS mode", "\x01\x02\x03"
    assert list_findings(tmp_path, build_dialogue(lines[:1], 50123)) == []  # as in the data connection of FTP
    assert list_findings(tmp_path, build_dialogue(lines, 50123))[-1].stage == "download"


@pytest.mark.parametrize(("method", "expected"), [("mining.subscribe", {"mining"}), ("chain.subscribe", set())])
def test_login_to_a_mining_pool_is_reported(tmp_path, method, expected):
    lines = "", f'{{"id": 1, "method": "{method}", "params": []}}', '{"id": 1, "result": true}'
    assert {each.stage for each in list_findings(tmp_path, build_dialogue(lines, 3333), "pool.github.com")} == expected


@pytest.mark.parametrize(("server_name", "expected"), [(b"", {"exfiltration"}), (DOMAIN.encode(), set())])
def test_bulk_upload_over_tls_is_reported_only_if_the_server_has_no_name(tmp_path, server_name, expected):
    hello = b"\x16\x03\x01" + add_length(build_client_hello(server_name), 2)
    record = b"\x17\x03\x03" + add_length(bytes(16_000), 2)
    packets = build_conversation(1, 20000, hello, TLS_REPLY, src=HOST, dst=CONTROLLER, dport=443)[:5]
    sequence, acknowledgement = packets[4].ack, packets[4].seq + len(TLS_REPLY)
    packets += (
        packets[3]._replace(
            time=2 + index / 100, seq=sequence + index * len(record), ack=acknowledgement, payload=record
        )
        for index in range(600)
    )
    assert {each.family for each in list_findings(tmp_path, packets, resolved_address="203.0.113.5")} == expected


def test_beacon_within_one_http_connection_is_found(tmp_path):
    request = build_request(DOMAIN, FALSE_BROWSER + "Accept: */*\r\nAccept-Encoding: gzip\r\n").decode()
    packets = build_dialogue(["", *[request[:-2], REPLY.decode().replace(": 2", ": 4")] * 40], 80, pause=10)
    assert list_findings(tmp_path, packets)[-1].stage == "beacon"


@pytest.mark.parametrize(
    ("count", "period", "jitter", "is_reported"),
    [(30, 60, 0.2, True), (70, 60, 0, True), (30, 60, 0, False), (70, 900, 0.2, False)],
)
def test_frequent_beacon_is_found_in_conn_log_alone(tmp_path, count, period, jitter, is_reported):
    packets = build_calls(TLS_HELLO, TLS_REPLY, count=count, period=period, jitter=jitter, dport=443)
    FlowReader(save_packets(tmp_path / "input.pcap", packets)).write(tmp_path / "conn.log")
    incidents = [(each.family, each.severity) for each in analyze(tmp_path / "conn.log").incidents]
    assert incidents == [("botnet_c2", 3)] * is_reported


def test_rhythm_alone_is_medium_and_needs_many_contacts(tmp_path):
    assert list_findings(tmp_path, build_calls(TLS_HELLO, TLS_REPLY, count=10, jitter=0.2, dport=443)) == []
    findings = list_findings(tmp_path, build_calls(TLS_HELLO, TLS_REPLY, jitter=0.2, dport=443))
    assert {(finding.stage, finding.severity) for finding in findings} == {("beacon", 3)}
    assert max(finding.confidence for finding in findings) < 0.9


def test_odd_client_with_a_rhythm_is_never_critical(tmp_path):
    findings = list_findings(tmp_path, build_calls(build_request(DOMAIN, FALSE_BROWSER, "/gate.php", OPAQUE_BODY)))
    assert min(finding.severity for finding in findings) == 2


def test_popular_host_counts_only_if_dns_confirms_it(tmp_path):
    packets = build_calls(build_request("www.amazon.com", FALSE_BROWSER + "Accept: */*\r\n"), jitter=0.2)
    assert list_findings(tmp_path, packets, "www.amazon.com") == []
    finding = list_findings(tmp_path, packets, "www.amazon.com", "203.0.113.5")[-1]
    assert finding.indicators == (("ip", CONTROLLER),)
    assert any(fact.text.startswith("it names www.amazon.com, but no DNS answer") for fact in finding.evidence)


def test_implant_with_an_inside_server_is_found(tmp_path):
    request = build_request(INSIDE_SERVER, FALSE_BROWSER, "/news.php", OPAQUE_BODY)
    finding = list_findings(tmp_path, build_calls(request, period=5, dst=INSIDE_SERVER))[-1]
    assert (finding.family, finding.dst) == ("botnet_c2", INSIDE_SERVER)


MAIL_LINES = (
    "220 mail ESMTP", "EHLO pc", "250-mail\r\n250 AUTH PLAIN", "AUTH PLAIN AGEAYg==", "235 ok",
    "MAIL FROM:<a@example.org>", "250 ok", "RCPT TO:<b@example.org>", "250 ok",
    "DATA", "354 go", "Subject: x\r\n\r\ntext\r\n.", "250 ok",
)  # fmt: skip
FTP_LINES = "220 FTP server", "USER a", "331 password", "PASS b", "230 ok", "STOR x.html", "150 ok\r\n226 done"


@pytest.mark.parametrize(("lines", "port"), [(MAIL_LINES, 587), (FTP_LINES, 21)], ids=["mail", "FTP"])
def test_plaintext_upload_is_exfiltration_only_to_an_unlisted_server(tmp_path, lines, port):
    finding = list_findings(tmp_path, build_dialogue(lines, port))[-1]
    assert (finding.family, finding.severity) == ("exfiltration", 3)
    assert list_findings(tmp_path, build_dialogue(lines, port), "mail.yahoo.com") == []
