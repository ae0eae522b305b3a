"""From traffic to few, explained incidents, with the shipped model."""

import json
import random
from itertools import accumulate

import pytest

from sensord import analyze
from sensord.config import Config, Suppression
from sensord.training.data.captures import LabelledCapture, build_capture_table
from tests.conftest import ROOT
from tests.packets import ACK, PSH, RST, SYN, Packet, build_conversation, save_capture

DEMO = ROOT / "pcaps/demo.pcap"
ATTACKS = {
    ("port_scan", "192.168.10.26", "192.168.10.11"),
    ("brute_force", "198.18.4.26", "192.168.10.13"),
    ("syn_flood", "198.18.8.77", "192.168.10.12"),
    ("dns_tunnel", "192.168.10.23", "198.18.12.53"),
}


def list_families_and_hosts(incidents):
    return {(incident.family, incident.src, incident.dst) for incident in incidents}


def build_scan(src="10.0.0.1", dst="10.0.0.2", ports=1000, start=0, gap=0.01):
    for number, port in enumerate(random.Random(0).sample(range(1, 10_000), ports)):
        probe = Packet(start + number * gap, src, dst, dport=port, flags=SYN)
        yield from (probe, probe.build_reply(probe.time + gap / 10, flags=RST | ACK, ack=1))


def test_demo_yields_exactly_its_attacks():
    first, second = analyze(DEMO), analyze(DEMO)
    assert list_families_and_hosts(first.incidents) == ATTACKS
    assert [incident.severity for incident in first.incidents] == sorted(i.severity for i in first.incidents)
    assert first.incidents == second.incidents


def test_scan_yields_one_incident_with_evidence(tmp_path):
    (incident,) = analyze(save_capture(tmp_path / "x", [*build_scan()])).incidents
    assert (incident.family, incident.technique, incident.direction) == ("port_scan", "T1046", "internal")
    assert incident.also == []  # its first probes look like a flood's, but must not open one
    assert 950 <= incident.flows == incident.port_count <= 1000
    assert f"{incident.flows} ports on one host" in incident.evidence[0].text
    assert incident.evidence[1].observed > incident.evidence[1].usual[1]


def test_a_flood_from_many_sources_is_one_bounded_incident(tmp_path):
    flood = [
        Packet(n / 1e5, f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}", "192.168.0.1", 1024 + n % 9000, flags=SYN)
        for n in range(100_000)
    ]
    analyze(save_capture(tmp_path / "x", flood), tmp_path / "out")
    (line,) = (tmp_path / "out/incidents.jsonl").read_text().splitlines()
    incident = json.loads(line)
    assert (incident["family"], incident["dst"], incident["state"]) == ("syn_flood", "192.168.0.1", "closed")
    assert incident["flows"] > 99_000
    assert incident["src_count"] == pytest.approx(100_000, rel=0.1)
    assert len(line) < 20_000
    alerts = [r["alert"]["metadata"] for r in map(json.loads, (tmp_path / "out/eve.json").open()) if "alert" in r]
    assert [alert["revision"] for alert in alerts] == [[str(n + 1)] for n in range(incident["revision"])]
    assert 3 <= len(alerts) <= 8


def test_different_hosts_or_times_yield_separate_incidents(tmp_path):
    packets = [*build_scan(), *build_scan(src="10.0.0.9", start=0.001), *build_scan(start=7200)]
    assert len({incident.id for incident in analyze(save_capture(tmp_path / "x", sorted(packets))).incidents}) == 3


def test_ordinary_requests_raise_nothing(tmp_path):
    packets = [
        p
        for n in range(30)
        for p in build_conversation(n**1.5, 40000 + n, dst=f"10.0.1.{n % 5}", reply=bytes(40 * n + 1))
    ]
    assert analyze(save_capture(tmp_path / "x", packets)).incidents == []


def test_direction_sets_severity_and_home_nets_set_direction(tmp_path):
    path = save_capture(tmp_path / "x", [*build_scan(src="2001:db8:1::1", dst="2001:db8:2::1")])
    (inbound,) = analyze(path, config=Config(home_nets=("2001:db8:2::/48",))).incidents
    (outbound,) = analyze(path, config=Config(home_nets=("2001:db8:1::/48",))).incidents
    assert (inbound.direction, inbound.severity, outbound.direction, outbound.severity) == ("inbound", 3, "outbound", 2)


def test_suppressions_are_narrow_and_counted():
    rules = Suppression(src="192.168.10.0/24", family="port_scan"), Suppression(dst="192.168.10.13", port=23)
    analysis = analyze(DEMO, config=Config(suppress=rules))
    assert {family for family, _, _ in list_families_and_hosts(analysis.incidents)} == {
        "brute_force",
        "syn_flood",
        "dns_tunnel",
    }
    assert analysis.summary["suppressed"][0] > 400
    assert analysis.summary["suppressed"][1] == 0


def test_benign_lesson_suppresses_only_its_host_and_rolls_back(sensord, tmp_path):
    ours, theirs = (save_capture(tmp_path / host, [*build_scan(src=host)]) for host in ("10.0.0.1", "10.0.0.9"))
    (incident,) = analyze(ours, tmp_path / "out").incidents
    model = tmp_path / "model"
    sensord("teach", "--from", tmp_path / "out", "--incident", incident.id, "--label", "benign", "--model", model)
    assert analyze(ours, model=model).incidents == []
    assert list_families_and_hosts(analyze(theirs, model=model).incidents) == {("port_scan", "10.0.0.9", "10.0.0.2")}
    sensord("model", "rollback", "--model", model)
    assert len(analyze(ours, model=model).incidents) == 1


@pytest.mark.parametrize("family", ["port_scan", "dns_tunnel"])
def test_taught_label_is_assigned_to_later_incident(sensord, tmp_path, family):
    incidents = {incident.family: incident for incident in analyze(DEMO, tmp_path / "out").incidents}
    arguments = "--from", tmp_path / "out", "--incident", incidents[family].id, "--model", tmp_path / "m"
    sensord("teach", *arguments, "--label", "ours")
    families = {incident.family for incident in analyze(DEMO, model=tmp_path / "m").incidents}
    assert families == incidents.keys() - {family} | {"ours"}


def test_teach_excludes_background_flows_of_capture(sensord, tmp_path):
    done = sensord("teach", DEMO, "--label", "hammering", "--model", tmp_path / "m")
    assert "from 198.18.8.77 to 192.168.10.12" in done.stderr
    families = {incident.family for incident in analyze(DEMO, model=tmp_path / "m").incidents}
    assert families == {"hammering", "port_scan", "brute_force", "dns_tunnel"}


def test_slow_ramp_is_detected(tmp_path):
    """Over three hours, one probe in five minutes becomes one a second."""
    times = accumulate(300 * 0.973**n + 1 for n in range(1000))
    ports = random.Random(0).sample(range(1, 10_000), 1000)
    probes = [Packet(time, dport=port, flags=SYN) for time, port in zip(times, ports, strict=True)]
    assert list_families_and_hosts(analyze(save_capture(tmp_path / "x", probes)).incidents) == {
        ("port_scan", "10.0.0.1", "10.0.0.2")
    }


def test_late_responses_do_not_make_flooded_server_the_source(tmp_path):
    packets = []
    for number in range(800):
        syn = Packet(number / 40, "10.0.0.1", "10.0.0.2", 20_000 + number, flags=SYN, seq=100)
        request = syn._replace(time=syn.time + 12, flags=PSH | ACK, seq=101, ack=501, payload=b"GET / HTTP/1.1\r\n\r\n")
        packets += [syn, syn.build_reply(syn.time + 7, flags=SYN | ACK, seq=500, ack=101), request]
    capture = save_capture(tmp_path / "x", sorted(packets))
    assert {(incident.src, incident.dst) for incident in analyze(capture).incidents} == {("10.0.0.1", "10.0.0.2")}
    table = build_capture_table(LabelledCapture(capture, "benign"), {})
    sent, received = table.select_features(["bytes_sent", "bytes_received"]).values.T
    assert sent.max() == 18 and not received.any()


@pytest.mark.parametrize(("port", "expected"), [(5353, [1, 0]), (53, [0, 1])])
def test_unicast_mdns_is_treated_as_multicast(tmp_path, port, expected):
    capture = save_capture(tmp_path / "x", [Packet(0, sport=5353, dport=port, protocol=17, payload=bytes(20))])
    table = build_capture_table(LabelledCapture(capture, "benign"), {})
    assert table.select_features(["to_group", "failed"]).values.tolist() == [expected]


def test_attack_without_family_indicators_can_be_taught(sensord, tmp_path):
    capture = save_capture(
        tmp_path / "x.pcap", [p for n in range(9) for p in build_conversation(n, 40_000 + n, b"a", b"b", dport=7001)]
    )
    assert not len(build_capture_table(LabelledCapture(capture, "web_attack"), {}))
    sensord("teach", capture, "--label", "web_attack", "--model", tmp_path / "m")
    assert [incident.family for incident in analyze(capture, model=tmp_path / "m").incidents] == ["web_attack"]


def test_every_feature_fact_differs_from_baseline():
    facts = [fact for incident in analyze(DEMO).incidents for fact in incident.evidence[1:]]
    assert len(facts) >= 4
    for fact in facts:
        observed, usual = fact.text.rpartition(": ")[0].removesuffix("; usual"), fact.text.rpartition(": ")[2]
        assert not observed.endswith(f": {usual}")
