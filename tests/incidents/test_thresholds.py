"""What the flow model's alerts must reach before an incident opens."""

from dataclasses import replace

import numpy as np
import pytest
from scapy.layers.inet import ICMP, IP

from pcaps.scenarios import ATTACK_SCENARIOS, BENIGN_SCENARIOS
from pcaps.training import write_capture
from sensord import analyze
from sensord.detect.forest import Forest
from sensord.detect.model import Model
from tests.packets import SYN, Packet, save_capture

UNTRAINED_SEED = 11


def build_constant_model(family, score_threshold=1, log_odds=9):
    """Return a model that labels every flow as `family`, with `log_odds`."""
    model = Model.load()
    multiclass = Forest.from_bias(np.array([float(name == family) for name in model.classes[1:]]))
    classifier = model.classifier._replace(binary=Forest.from_bias(np.array([log_odds])), multiclass=multiclass)
    return replace(model, classifier=classifier).replace_metadata(score_thresholds={family: score_threshold})


def list_families(tmp_path, model, flow_count, host_count=1, port_count=1, interval=0.01):
    packets = [
        Packet(n * interval, "10.0.0.1", f"10.0.1.{1 + n % host_count}", 20_000 + n, 8000 + n % port_count, flags=SYN)
        for n in range(flow_count)
    ]
    return [incident.family for incident in analyze(save_capture(tmp_path / "x", packets), model=model).incidents]


@pytest.mark.parametrize(
    ("family", "below", "above"),
    [
        ("host_sweep", {"flow_count": 50}, {"flow_count": 50, "host_count": 5}),
        ("port_scan", {"flow_count": 50, "port_count": 3}, {"flow_count": 50, "port_count": 4}),
        ("syn_flood", {"flow_count": 99}, {"flow_count": 100}),
        ("syn_flood", {"flow_count": 200, "interval": 10}, {"flow_count": 200, "interval": 1}),
        ("amplification", {"flow_count": 200, "interval": 1}, {"flow_count": 200, "interval": 0.1}),
    ],
)
def test_incident_needs_its_familys_extent(tmp_path, family, below, above):
    model = build_constant_model(family)
    assert list_families(tmp_path, model, **below) == []
    assert list_families(tmp_path, model, **above) == [family]


@pytest.mark.parametrize(("icmp_type", "expected"), [(8, ["icmp_tunnel"]), (3, []), (11, [])])
def test_icmp_errors_are_no_tunnel(tmp_path, icmp_type, expected):
    packets = [IP(src="10.0.0.1", dst="10.0.1.1") / ICMP(type=icmp_type) / bytes(40) for _ in range(20)]
    assert [each.family for each in analyze(packets, model=build_constant_model("icmp_tunnel")).incidents] == expected


@pytest.mark.parametrize(("log_odds", "expected_severity"), [(9, 1), (3, 2), (1.5, 4)])
def test_severity_follows_the_mean_score(tmp_path, log_odds, expected_severity):
    packets = [Packet(n / 10, "10.0.0.1", "10.0.1.1", 20_000 + n, 8000, flags=SYN) for n in range(20)]
    model = build_constant_model("dns_tunnel", log_odds=log_odds)
    (incident,) = analyze(save_capture(tmp_path / "x", packets), model=model).incidents
    assert incident.severity == expected_severity


def test_stored_score_threshold_replaces_the_familys(tmp_path):
    build_constant_model("brute_force", score_threshold=100).write(tmp_path / "model")
    model = Model.read(tmp_path / "model")
    assert list_families(tmp_path, model, flow_count=11) == []
    assert list_families(tmp_path, model, flow_count=12) == ["brute_force"]


def analyze_scenario(tmp_path, name, index):
    (scenario,) = (each for each in (*BENIGN_SCENARIOS, *ATTACK_SCENARIOS) if each.name == name)
    return analyze(tmp_path / write_capture(tmp_path, scenario, index, UNTRAINED_SEED).file).incidents


@pytest.mark.parametrize(
    "name",
    [
        "blocklists",
        "broadcast_stream",
        "closed_collector",
        "file_reputation",
        "request_loop",
        "retry_storm",
        "service_checks",
        "unreachable_peers",
        "unused_addresses",
    ],
)
def test_benign_look_alike_raises_no_incident(tmp_path, name):
    assert [each.family for index in range(3) for each in analyze_scenario(tmp_path, name, index)] == []


@pytest.mark.parametrize("index", range(3))
def test_dense_scan_is_not_a_flood(tmp_path, index):
    assert [incident.family for incident in analyze_scenario(tmp_path, "dense_scan", index)] == ["port_scan"]
