"""An incident lists its hosts, publishes new ones, and a benign lesson covers only those."""

import json
from collections import Counter

import msgspec
import pytest

from sensord import analyze
from sensord.capture.records import SECOND
from sensord.config import Config
from sensord.incidents.alert_correlation import PENDING_TIMEOUT, AlertCorrelator
from sensord.incidents.alerts import Alert
from tests.forensics.test_selection import read_frames, run_tshark
from tests.incidents.test_incidents import build_scan
from tests.packets import SYN, Packet, build_conversation, parse_zeek, save_capture

SCANNER, VICTIM = "10.0.0.1", "192.168.0.1"
TARGETS = ["10.0.0.2", "10.0.0.3", "10.0.0.4"]


def build_flood(src, start, packet_count):
    return [Packet(start + index / 2000, src, VICTIM, 1024 + index, flags=SYN) for index in range(packet_count)]


def build_sweep(prefix, host_count=250, gap=0.02):
    return [Packet(index * gap, SCANNER, f"{prefix}.{index + 1}", dport=445, flags=SYN) for index in range(host_count)]


def build_scans(targets):
    return [packet for index, dst in enumerate(targets) for packet in build_scan(SCANNER, dst, 300, start=20 * index)]


def read_json_lines(path):
    return [*map(json.loads, path.read_text().splitlines())]


def run_analysis(sensord, directory, packets, *options):
    """Return the incidents and the `alert.metadata` of each revision."""
    directory.mkdir()
    sensord("analyze", save_capture(directory / "x.pcap", sorted(packets)), "--out", directory / "out", *options)
    revisions = [each["alert"]["metadata"] for each in read_json_lines(directory / "out/eve.json") if "alert" in each]
    return read_json_lines(directory / "out/incidents.jsonl"), revisions


def teach_benign(sensord, directory, incident, model_directory, status=0):
    options = "--incident", incident["id"], "--label", "benign", "--model", model_directory
    return sensord("teach", "--from", directory / "out", *options, status=status)


def extract_packets(sensord, directory, incident):
    """Return the output of `inspect --json`, after comparing `--pcap` with tshark's result for the filter."""
    result = sensord("inspect", directory / "out", incident["id"], "--json", "--pcap", directory / "actual.pcap")
    run_tshark(directory / "x.pcap", incident["filter"], "-F", "pcap", "-w", directory / "expected.pcap")
    assert read_frames(directory / "actual.pcap") == read_frames(directory / "expected.pcap")
    return json.loads(result.stdout)


def test_second_flooder_is_published_and_listed(sensord, tmp_path):
    flooders = ["198.18.0.1", "198.18.0.2"]
    packets = [*build_flood(flooders[0], 0, 6000), *build_flood(flooders[1], 20, 2000)]
    (incident,), revisions = run_analysis(sensord, tmp_path / "a", packets)
    assert (incident["src_hosts"], incident["src_count"], incident["dst_hosts"]) == (flooders, 2, [VICTIM])
    first_revision = next(revision for revision in revisions if flooders[1] in revision["src_hosts"])
    assert first_revision["state"] == ["escalated"]
    assert int(first_revision["flows"][0]) <= 6001  # published with the second flooder's first alert
    assert ",".join(flooders) in [row["src_hosts"] for row in parse_zeek((tmp_path / "a/out/notice.log").read_text())]
    assert ", ".join(flooders) in (tmp_path / "a/out/report.html").read_text()


def test_further_targets_are_published_and_selected(sensord, tmp_path):
    unrelated_packets = build_conversation(10, src=SCANNER, dst="10.0.0.99")
    (incident,), revisions = run_analysis(sensord, tmp_path / "a", [*build_scans(TARGETS), *unrelated_packets])
    assert sorted(incident["dst_hosts"]) == TARGETS
    assert {len(each["dst_hosts"]) for each in revisions if each["state"] != ["closed"]} == {1, 2, 3}
    inspection = extract_packets(sensord, tmp_path / "a", incident)
    assert inspection["packets_written"] > 1700
    assert not run_tshark(tmp_path / "a/actual.pcap", "ip.addr == 10.0.0.99")


def test_sweep_is_rate_limited_and_bounded_by_its_network(sensord, tmp_path):
    unrelated_packets = build_conversation(30, src="10.9.0.1", dst=SCANNER, dport=445)
    (incident,), revisions = run_analysis(
        sensord, tmp_path / "a", [*build_sweep("10.0.1", gap=0.2), *unrelated_packets]
    )
    assert len(incident["dst_hosts"]) == 100 < incident["dst_count"]
    assert 5 <= len(revisions) <= 10
    assert "10.0.1.250" in revisions[-2]["dst_hosts"]
    inspection = extract_packets(sensord, tmp_path / "a", incident)
    assert inspection["packets_written"] == inspection["flow_count"] == incident["flows"]

    teach_benign(sensord, tmp_path / "a", incident, tmp_path / "model")
    assert analyze(tmp_path / "a/x.pcap", model=tmp_path / "model").incidents == []
    assert (
        len(analyze(save_capture(tmp_path / "other", build_sweep("10.0.2")), model=tmp_path / "model").incidents) == 1
    )


def test_benign_lesson_covers_only_the_listed_targets(sensord, tmp_path):
    (incident,), _ = run_analysis(sensord, tmp_path / "a", build_scans(TARGETS))
    teach_benign(sensord, tmp_path / "a", incident, tmp_path / "model")
    packets = build_scans([*TARGETS, "10.0.0.5"])
    (remaining,), _ = run_analysis(sensord, tmp_path / "b", packets, "--model", tmp_path / "model")
    assert remaining["dst_hosts"] == ["10.0.0.5"]


def test_benign_lesson_covers_only_each_targets_port(sensord, tmp_path):
    def build_channels(endpoints):
        return [
            packet
            for index in range(120)
            for dst, port in endpoints
            for packet in build_conversation(
                10 * index + port / 1e4, 30_000 + index, b"a" * 40, b"b" * 9, dst=dst, dport=port
            )
        ]

    def list_targets(endpoints):
        capture = save_capture(tmp_path / "y.pcap", sorted(build_channels(endpoints)))
        return {host for each in analyze(capture, model=tmp_path / "model").incidents for host in each.dst_hosts}

    endpoints = [("198.18.0.1", 7001), ("198.18.0.2", 7002), ("198.18.0.3", 7003)]
    capture = save_capture(tmp_path / "x.pcap", sorted(build_channels(endpoints)))
    sensord("teach", capture, "--label", "botnet_c2", "--attacker", SCANNER, "--model", tmp_path / "model")
    (incident,), _ = run_analysis(sensord, tmp_path / "a", build_channels(endpoints), "--model", tmp_path / "model")
    assert (incident["family"], incident["dst_count"]) == ("botnet_c2", 3)
    teach_benign(sensord, tmp_path / "a", incident, tmp_path / "model")
    assert list_targets(endpoints) == set()
    assert list_targets([*endpoints, ("198.18.0.4", 7001)]) == {"198.18.0.4"}
    assert list_targets([("198.18.0.1", 7002)]) == {"198.18.0.1"}


def test_format_1_incident_opens_and_is_not_taught_for_unlisted_hosts(sensord, tmp_path):
    (incident,), _ = run_analysis(sensord, tmp_path / "a", build_scans(TARGETS))
    del incident["src_hosts"], incident["dst_hosts"]
    incident["selections"] = [{"hosts": [SCANNER], "protocol": 6, "port": None}]
    (tmp_path / "a/out/incidents.jsonl").write_text(json.dumps(incident) + "\n")
    inspection = json.loads(sensord("inspect", tmp_path / "a/out", incident["id"], "--json").stdout)
    assert inspection["incident"]["dst_hosts"] == [incident["dst"]]
    result = teach_benign(sensord, tmp_path / "a", incident, tmp_path / "model", status=1)
    assert "lists 1 of its 3 `dst` hosts" in result.stderr


@pytest.mark.parametrize("is_joined", [False, True])
def test_new_host_of_another_tools_alerts_is_published(tmp_path, is_joined):
    (incident,) = analyze(save_capture(tmp_path / "x", build_flood("198.18.0.1", 0, 2000))).incidents
    time, joiner = int(incident.last_seen.timestamp()) * SECOND, AlertCorrelator(Config(), Counter())
    if is_joined:
        list(joiner.merge_incident(msgspec.structs.replace(incident, state="open", src_count=2)))

    def add_alert(src, now):
        alert = Alert(tool="suricata", name="Rule", first_seen=time, last_seen=time, src=src, dst=VICTIM, dst_port=80)
        return joiner.add_alerts([alert], now)

    revisions = [each for index in range(50) for each in add_alert(f"198.18.1.{index}", (100 + index) * SECOND)]
    revisions += joiner.add_alerts([], 150 * SECOND + PENDING_TIMEOUT) + joiner.add_alerts([], 300 * SECOND)
    assert 5 <= len(revisions) <= 8
    assert len({each.id for each in revisions}) == 1
    assert {f"198.18.1.{index}" for index in range(50)} <= set(revisions[-1].src_hosts)
    assert "198.18.1.49" in revisions[-1].filter
    (revision,) = add_alert("198.18.2.1", 600 * SECOND) + joiner.add_alerts([], 600 * SECOND + PENDING_TIMEOUT)
    assert "198.18.2.1" in revision.src_hosts
