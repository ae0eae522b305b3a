"""One-shot teaching, groups, benign captures, and the exchange of lessons."""

import json

import numpy as np
import pytest

from pcaps.infection import CONTROL_DOMAIN, DOWNLOAD_DOMAIN
from sensord import Config, analyze, inspect, teach
from sensord.channels.features import compute_channel_features
from sensord.config import Suppression
from sensord.detect.model import Model
from sensord.errors import SensordError
from sensord.training.incremental import exchange, teaching
from sensord.training.incremental.incident_feedback import create_selector
from sensord.training.incremental.lessons import read_lessons
from sensord.training.prototypes.selection import ScoredChannels
from tests.channels.traffic import DOMAIN, HOST, add_capture, build_beacon, build_check_in, create_table, save_packets
from tests.conftest import ROOT
from tests.packets import build_conversation

DEMO = ROOT / "pcaps/demo.pcap"


def build_tool_run(src, dst, port, name, count):
    request = (
        f"GET /api/v2/tasks.ashx?agent={src[-2:]}8f3a HTTP/1.1\r\nX-Session: 1\r\nHost: {name}\r\n"
        "Accept: */*\r\nUser-Agent: InventoryAgent/3.1\r\n\r\n"
    )
    return build_beacon(count, servers=(dst,), request=request.encode(), src=src, dport=port)


def build_browsing(src=HOST):
    request = b"GET / HTTP/1.1\r\nHost: www.google.com\r\nUser-Agent: Mozilla/5.0\r\nAccept: */*\r\n\r\n"
    return build_conversation(3, 5000, request, b"HTTP/1.1 204 No Content\r\n\r\n", src=src, dst="198.18.3.3")


@pytest.fixture(scope="module")
def tool_model(sensord, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tool")
    packets = build_tool_run(HOST, "198.51.100.9", 80, DOMAIN, 3) + build_browsing()
    options = "--label", "our_implant", "--attacker", HOST, "--model", directory / "model"
    output = sensord("teach", save_packets(directory / "drill.pcap", packets), *options).stdout
    assert f"selected: {HOST} called {DOMAIN}" in output and "google" not in output
    return directory / "model"


def test_another_run_is_named_although_the_trees_miss_it(tool_model, tmp_path):
    packets = build_tool_run("10.9.8.77", "203.0.113.50", 8081, "files.example.org", 2) + build_browsing("10.9.8.78")
    capture = save_packets(tmp_path / "x.pcap", packets)
    assert analyze(capture).incidents == []
    (incident,) = analyze(capture, model=tool_model).incidents
    assert (incident.family, incident.also, incident.src) == ("our_implant", ["botnet_c2"], "10.9.8.77")
    (fact,) = [each for each in incident.evidence if each.feature == "similarity"]
    assert fact.observed > 0.6 and read_lessons(tool_model)[0].id in fact.text
    assert (
        analyze(capture, model=tool_model, config=Config(suppress=(Suppression(family="our_implant"),))).incidents == []
    )
    (other,) = analyze(save_packets(tmp_path / "y.pcap", build_beacon()), model=tool_model).incidents
    assert other.family == "botnet_c2"


def test_stored_model_equals_the_rebuilt_one(tool_model):
    assert Model.load(tool_model).version == teaching.refresh_model(tool_model).version


def test_unclear_or_ordinary_capture_is_refused(tmp_path):
    packets = build_beacon() + build_beacon(src="192.168.7.21", start=1)
    with pytest.raises(SensordError, match=r"several hosts; choose with --attacker: .*192\.168\.7\.21"):
        teach(save_packets(tmp_path / "x.pcap", packets), tmp_path / "model", label="implant")
    with pytest.raises(SensordError, match="no channel differs from benign traffic"):
        teach(save_packets(tmp_path / "x.pcap", build_browsing()), tmp_path / "model", label="implant")
    assert not (tmp_path / "model").exists()


def test_one_tool_on_five_hosts_is_one_group_that_one_command_labels(sensord, tmp_path):
    packets = build_tool_run("192.168.7.99", "198.51.100.99", 80, "quarrybankpottery.org", 60)
    for index in range(5):
        request = build_check_in(f"harbour{'lantern' * (index % 2)}works{'abcde'[index]}.net")
        packets += build_beacon(
            start=index, servers=(f"198.51.100.{index + 1}",), request=request, src=f"192.168.7.{index + 1}"
        )
    capture = save_packets(tmp_path / "x.pcap", packets)
    groups = {each.src: each.group for each in analyze(capture, tmp_path / "out").incidents}
    other_group = groups.pop("192.168.7.99")
    (group,) = {*groups.values()}
    assert len(groups) == 5 and group != other_group
    assert analyze(save_packets(tmp_path / "y.pcap", build_beacon())).incidents[0].group == group
    assert inspect(tmp_path / "out", group).incident.src in groups
    sensord("teach", "--from", tmp_path / "out", "--group", group, "--label", "gate", "--model", tmp_path / "model")
    incidents = analyze(capture, model=tmp_path / "model").incidents
    assert {each.src for each in incidents if each.family == "gate"} == groups.keys()


def test_attack_lesson_omits_the_infected_hosts_visits_to_top_domains(tmp_path):
    capture = ROOT / "pcaps/infection.pcap"
    (incident,) = analyze(capture, model=teach(capture, tmp_path / "model", label="loader").model).incidents
    assert incident.family == "loader"
    assert [stage.server for stage in incident.stages] == [DOWNLOAD_DOMAIN, CONTROL_DOMAIN]


def test_attack_lesson_on_a_top_domain_names_that_channel(tmp_path):
    capture = save_packets(tmp_path / "x.pcap", build_tool_run(HOST, "198.51.100.30", 80, "www.wikipedia.org", 3))
    assert analyze(capture).incidents == []
    model = teach(capture, tmp_path / "model", label="agent", victims=["198.51.100.30"]).model
    assert [each.family for each in analyze(capture, model=model).incidents] == ["agent"]


def test_benign_logs_excuse_a_poller_but_not_a_confident_infection(tmp_path):
    poller = build_tool_run("192.168.7.30", "198.51.100.30", 80, "quarrybankpottery.org", 8)
    analyze(save_packets(tmp_path / "x.pcap", poller + build_beacon()), tmp_path / "out")
    logs = [tmp_path / "out/conn.log", tmp_path / "out/http.log"]
    scores = {each.src: each.score for each in analyze(logs).incidents}
    assert scores.keys() == {HOST, "192.168.7.30"}
    outcome = teach(logs, tmp_path / "model", label="benign")
    assert {each.src for each in analyze(logs, model=outcome.model).incidents} == {HOST}, scores
    assert any("seems infected" in line and HOST in line for line in outcome.channels)
    assert analyze(logs, model=teach(logs, tmp_path / "model", label="benign", force=True).model).incidents == []


@pytest.mark.parametrize(("host_count", "expected_count"), [(1, 1), (3, 0), (8, 0)])
def test_benign_lesson_excuses_a_long_beacon_only_if_hosts_share_it(tmp_path, host_count, expected_count):
    hosts = [f"192.168.7.{30 + index}" for index in range(host_count)]
    packets = [packet for host in hosts for packet in build_tool_run(host, "198.51.100.30", 80, DOMAIN, 70)]
    channels = add_capture(create_table(), save_packets(tmp_path / "x.pcap", packets))
    selector = create_selector(tmp_path / "model")
    scored = ScoredChannels(
        channels, compute_channel_features(channels), np.full(len(channels), selector.model.threshold)
    )
    patterns, lines = selector.select_benign(scored, force=False)
    assert sum("seems infected" in line for line in lines) == expected_count == (not patterns)
    assert sum("no longer reported: 192.168.7." in line for line in lines) == host_count - expected_count
    assert selector.select_benign(scored, force=True).patterns


def test_export_holds_no_site_data_and_import_merges(sensord, tmp_path):
    capture = save_packets(tmp_path / "secret-host.pcap", build_beacon())
    (incident,) = analyze(capture).incidents
    teach(capture, tmp_path / "ours", label="gate", reason="seen by alice")
    teach(incident, tmp_path / "ours", label="benign")
    teach((), tmp_path / "ours", label="benign", signature_id=7, reason="asked by alice")
    path = tmp_path / "lessons.safetensors"
    assert "wrote 2 lessons" in sensord("model", "export", path, "--model", tmp_path / "ours").stdout
    assert not any(text.encode() in path.read_bytes() for text in (HOST, DOMAIN, incident.dst, "alice", "secret"))
    teach((), tmp_path / "theirs", label="benign", signature_id=8)
    assert "imported 2 lessons" in sensord("model", "import", path, "--model", tmp_path / "theirs").stdout
    assert exchange.import_lessons(tmp_path / "theirs", path, force=False, dry_run=False) == []
    assert len(read_lessons(tmp_path / "theirs")) == 3
    assert [each.family for each in analyze(capture, model=tmp_path / "theirs").incidents] == ["gate"]
    with pytest.raises(SensordError, match="exists"):
        exchange.export_lessons(tmp_path / "ours", path, include_site_data=True)
    assert exchange.export_lessons(tmp_path / "ours", tmp_path / "all", include_site_data=True) == (3, 0)
    assert HOST in json.dumps([each.scope for each in exchange.read_lesson_file(tmp_path / "all")])
    with pytest.raises(SensordError, match="not a sensord file"):
        exchange.import_lessons(tmp_path / "theirs", capture, force=False, dry_run=False)


def test_excused_scan_does_not_return_under_a_taught_label(tmp_path):
    incidents = {each.family: each for each in analyze(DEMO).incidents}
    teach(incidents.pop("port_scan"), tmp_path / "model", label="benign")
    guessing = incidents.pop("brute_force")
    after = analyze(DEMO, model=teach(guessing, tmp_path / "model", label="drill").model).incidents
    assert sorted(each.family for each in after) == sorted([*incidents, "drill"])
    assert [each.src for each in after if each.family == "drill"] == [guessing.src]
