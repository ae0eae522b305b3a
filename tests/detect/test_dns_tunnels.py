"""The DNS tunnel detector, through the engine."""

import json
import random
from base64 import b32encode

import pytest

from sensord import analyze
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.dns import DNS
from sensord.config import Config
from sensord.detect.dns_tunnels.detector import DnsTunnelDetector
from sensord.detect.model import Model
from sensord.detect.model_files import BUNDLED_DIRECTORY
from sensord.engine.engine import Engine
from sensord.sources.packets import PacketSource
from tests.channels.traffic import build_lookup
from tests.packets import save_capture

CLIENT, SERVER = "10.0.0.5", "198.18.0.53"
TYPES = {"A": 1, "NULL": 10, "PTR": 12, "TXT": 16}


def encode_label(index, length):
    return b32encode(random.Random(index).randbytes(40)).decode().lower()[:length]


def analyze_queries(tmp_path, build_name, type_name="A", answer=None, count=200, interval=5):
    endpoints = {"id.orig_h": CLIENT, "id.resp_h": SERVER, "id.resp_p": 53, "proto": "udp"}
    rows = [
        {"ts": 1.7e9 + index * interval, "uid": f"C{index}", "id.orig_p": 20_000 + index, **endpoints}
        | {"query": build_name(index), "qtype": TYPES[type_name], "qtype_name": type_name}
        | ({"rcode": 0, "answers": [answer]} if answer and index % 4 == 3 else {"rcode": 3})
        for index in range(count)
    ]
    (path := tmp_path / "dns.log").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return analyze(path).incidents


def test_tunnel_is_one_incident_with_exact_counts(tmp_path):
    (incident,) = analyze_queries(
        tmp_path, lambda index: f"{encode_label(index, 60)}.t.qzv-test.co.uk", "TXT", "x" * 40
    )
    assert (incident.family, incident.severity, incident.src, incident.dst) == ("dns_tunnel", 1, CLIENT, SERVER)
    assert "200 distinct names under qzv-test.co.uk" in incident.evidence[0].text
    assert "12,000 bytes" in incident.evidence[0].text
    assert ("domain", "qzv-test.co.uk") in [(each.type, each.value) for each in incident.indicators]


@pytest.mark.parametrize(
    ("template", "length", "type_name", "answer", "interval"),
    [
        ("{}.qzv-test.com", 18, "TXT", "x" * 18, 60),  # idle polling
        ("{}.qzv-test.com", 60, "A", None, 600),
        ("{}.qzv-test.com", 60, "A", "127.0.0.1", 5),
        ("{}.{}.qzv-test.com", 60, "A", "127.0.0.2", 5),  # too long for a list's entry
        ("{}.{}.{}.google.com", 60, "TXT", None, 5),  # a forged popular domain
        ("{}.download.qzv-test.com", 4, "TXT", "x" * 200, 1),
        ("tunnel.{}", 40, "NULL", None, 1),  # no domain
    ],
)
def test_tunnel_variant_is_found(tmp_path, template, length, type_name, answer, interval):
    incidents = analyze_queries(
        tmp_path,
        lambda index: template.format(*(encode_label(3 * index + part, length) for part in range(3))),
        type_name,
        answer,
        interval=interval,
    )
    assert [incident.family for incident in incidents] == ["dns_tunnel"]


@pytest.mark.parametrize(
    ("build_name", "type_name", "answer"),
    [
        (lambda index: f"{encode_label(index, 52)}.files.qzv-test.com", "A", "127.0.0.2"),
        (lambda index: f"{index}.2.0.192.blocklist.qzv-test.com", "TXT", "listed for spam"),
        (lambda index: f"{encode_label(index, 32)}.safeframe.googlesyndication.com", "A", "192.0.2.1"),
        (lambda index: f"{encode_label(index, 20)}.eu-west-1.qzv-test.com", "A", "192.0.2.1"),
        (lambda index: ".".join(f"{index:032x}") + ".ip6.arpa", "PTR", "host.qzv-test.com"),
        (lambda index: f"{encode_label(index % 3, 60)}.qzv-test.com", "TXT", "x" * 40),
        (lambda index: f"{encode_label(index, 32)}.keys.qzv-test.com", "TXT", "TXT 255 v=DKIM1; p=" + "x" * 240),
    ],
    ids=["reputation", "blocklist", "popular", "cloud", "reverse", "repeated", "mail policy"],
)
def test_benign_names_raise_no_incident(tmp_path, build_name, type_name, answer):
    assert analyze_queries(tmp_path, build_name, type_name, answer) == []


def test_slow_tunnel_is_found_across_restarts():
    columns = {"id.orig_h": CLIENT, "id.resp_h": SERVER, "id.resp_p": 53, "qtype": TYPES["TXT"]}
    names = [f"{encode_label(index // 2, 30)}.qzv-test.com" for index in range(50)]  # each is retried once
    queries = RecordBatch.from_dicts(
        DNS, [columns | {"ts": 1.7e9 + index, "query": name} for index, name in enumerate(names)]
    )
    uninterrupted, detector, findings = DnsTunnelDetector(None), DnsTunnelDetector(None), []
    for start in range(0, len(queries), 5):
        findings += detector.process_queries(queries[start : start + 5])
        (header, arrays), detector = detector.save_state(), DnsTunnelDetector(None)
        detector.restore_state((json.loads(json.dumps(header)), arrays))
    expected = [*uninterrupted.process_queries(queries), *uninterrupted.flush_findings()]
    assert expected
    assert findings + detector.flush_findings() == expected


@pytest.mark.parametrize("block_bytes", [2048, 1 << 20])
@pytest.mark.parametrize("clock_step", [0, -600])
def test_counts_include_the_queries_that_time_out_after_the_last_packet(tmp_path, clock_step, block_bytes):
    packets = [build_lookup(700 + index / 10, f"{encode_label(index, 60)}.qzv-test.com")[0] for index in range(70)]
    packets[20:] = [packet._replace(time=packet.time + clock_step) for packet in packets[20:]]
    source = PacketSource.from_captures(save_capture(tmp_path / "input.pcap", packets), Config(), block_bytes)
    results = Engine(source, Model.load(BUNDLED_DIRECTORY), Config()).run()
    *_, incident = (each for result in results for each in result.incidents if each.stages)
    assert "70 distinct names" in incident.stages[0].text
