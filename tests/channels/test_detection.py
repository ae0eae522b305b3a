"""The bundled channel model, through the engine and the executable."""

import random
import string

import pytest

from sensord.config import Config
from sensord.detect.channel_findings import explain_channel
from sensord.detect.channels import score_channels
from sensord.detect.model import Model
from sensord.detect.model_files import BUNDLED_DIRECTORY
from sensord.engine.engine import Engine
from sensord.sources.packets import PacketSource
from sensord.storage import tensor_file
from tests.channels.traffic import (
    CONTROLLER,
    DOMAIN,
    HOST,
    build_beacon,
    build_lookup,
    build_session,
    save_packets,
)
from tests.packets import build_conversation
from tests.waiting import read_json_lines

BROWSER_HEADERS = (
    "User-Agent: Mozilla/4.0 (compatible; MSIE 6.0; Windows NT 5.1; SV1)\r\nAccept: */*\r\nAccept-Language: en\r\n"
    "Accept-Encoding: gzip\r\n"
)


def create_engine(tmp_path, packets, **options):
    source = PacketSource.from_captures(save_packets(tmp_path / "input.pcap", packets), Config(), **options)
    return Engine(source, Model.load(BUNDLED_DIRECTORY), Config())


def list_revisions(engine):
    """Return the incident revisions that channels cause."""
    incidents = [incident for result in engine.run() for incident in result.incidents]
    return [incident for incident in incidents if incident.stages and incident.family in ("botnet_c2", "exfiltration")]


def build_infection():
    executable = b"MZ" + bytes(1000)
    reply = b"HTTP/1.1 200 OK\r\nContent-Type: image/png\r\nContent-Length: 1002\r\n\r\n" + executable
    request = b"GET /a/logo.png HTTP/1.1\r\nHost: quarrybankpottery.org\r\n\r\n"
    return build_conversation(0, 5000, request, reply, src=HOST, dst="203.0.113.77") + build_beacon(43, start=20)


def test_infection_is_one_incident_with_stages_counts_and_indicators(sensord, tmp_path):
    sensord("analyze", save_packets(tmp_path / "input.pcap", build_infection()), "--out", tmp_path / "results")
    (incident,) = [each for each in read_json_lines(tmp_path / "results" / "incidents.jsonl") if each.get("stages")]
    assert (incident["family"], incident["src"], incident["flows"]) == ("botnet_c2", HOST, 44)
    assert [stage["name"] for stage in incident["stages"]] == ["download", "beacon"]
    assert incident["stages"][1]["text"].startswith(f"called {DOMAIN} ({CONTROLLER}) on tcp/80 43 times in ")
    values = {indicator["value"] for indicator in incident["indicators"]}
    assert {DOMAIN, CONTROLLER, "http://quarrybankpottery.org/a/logo.png"} <= values


def test_incidents_do_not_depend_on_the_batch_size(tmp_path):
    expected = list_revisions(create_engine(tmp_path, build_infection()))
    assert expected
    assert list_revisions(create_engine(tmp_path, build_infection(), block_bytes=2048)) == expected


def test_reverse_shell_is_found(tmp_path):
    packets = build_session([b"bash: no job control in this shell\n", b"uid=33(www) gid=33(www)\n"], 4)
    assert list_revisions(create_engine(tmp_path, packets))[-1].stages[0].name == "remote shell"


def test_generated_names_are_found(tmp_path):
    generator = random.Random(0)
    domains = ("".join(generator.choices(string.ascii_lowercase, k=14)) + ".com" for _ in range(60))
    packets = [packet for index, name in enumerate(domains) for packet in build_lookup(index * 2, name)]
    incident = list_revisions(create_engine(tmp_path, packets))[-1]
    assert incident.stages[0].text.startswith("made 60 queries for non-existent domains")


@pytest.mark.parametrize(
    ("name", "server", "count", "headers"),
    [
        ("api.github.com", CONTROLLER, 200, "User-Agent: curl/8.5.0\r\nAccept: */*\r\n"),
        ("192.168.7.9", "192.168.7.9", 200, "User-Agent: kube-probe/1.30\r\nAccept: */*\r\n"),
        (DOMAIN, CONTROLLER, 3, BROWSER_HEADERS),
    ],
    ids=["loop of curl", "health check", "old browser on a small site"],
)
def test_benign_traffic_raises_nothing_and_stays_retrievable(tmp_path, name, server, count, headers):
    request = f"GET /status HTTP/1.1\r\nHost: {name}\r\n{headers}\r\n".encode()
    engine = create_engine(tmp_path, build_beacon(count, 10, servers=[server], request=request))
    assert list_revisions(engine) == []
    detector = engine.detectors.by_name["channels"]
    (score,) = score_channels(detector.model, detector.table.channels)
    assert 0 < score < detector.model.to_confidence(detector.model.threshold)
    assert f"{count} times" in explain_channel(detector.model, detector.table.channels[0])[0].text


def test_counts_continue_after_a_restart(tmp_path):
    first = create_engine(tmp_path, build_beacon(20))
    list_revisions(first)
    tensor_file.write_sections(tmp_path / "state", first.detectors.save_states())
    second = create_engine(tmp_path, build_beacon(15, start=600))
    second.detectors.restore_states(tensor_file.read_sections(tmp_path / "state"))
    assert list_revisions(second)[-1].flows == 35


def test_invalid_state_is_rejected_without_effect(tmp_path):
    engine = create_engine(tmp_path, build_beacon(5))
    list_revisions(engine)
    detector = engine.detectors.by_name["channels"]
    header, arrays = detector.save_state()
    arrays["channels.server_count"][:] = 200
    with pytest.raises(ValueError, match="server_count"):
        detector.restore_state((header, arrays))
    assert detector.table.channels["server_count"].tolist() == [1]


@pytest.mark.parametrize(
    ("case", "expected_hosts"),
    [
        ("proxied_beacon", {"192.168.20.31"}),
        ("round_robin_beacon", {"192.168.20.31"}),
        ("health_check_false_positive", set()),
        ("dnsbl_false_positive", set()),
        ("reputation_lookup_false_positive", set()),
    ],
)
def test_reference_cases(shared, case, expected_hosts):
    source = PacketSource.from_captures(shared / "cases" / case / "input.pcap", Config())
    revisions = list_revisions(Engine(source, Model.load(BUNDLED_DIRECTORY), Config()))
    assert {incident.src for incident in revisions} == expected_hosts
    assert len({incident.id for incident in revisions}) == len(expected_hosts)


def test_logs_give_the_channels_that_packets_give(sensord, tmp_path):
    sensord("analyze", save_packets(tmp_path / "input.pcap", build_infection()), "--out", tmp_path / "packets")
    sensord("analyze", *(tmp_path / "packets" / name for name in ("conn.log", "http.log")), "--out", tmp_path / "logs")
    from_packets, from_logs = (
        [stage["text"] for each in read_json_lines(tmp_path / name / "incidents.jsonl") for stage in each["stages"]]
        for name in ("packets", "logs")
    )
    assert from_packets
    assert set(from_packets) <= set(from_logs)
