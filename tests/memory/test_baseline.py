"""The baseline that the daemon learns unattended, and what it makes stand out on industrial protocols."""

import json
import struct

import numpy as np
import pytest

from sensord import Config, analyze
from sensord.capture.records import SECOND
from sensord.channels.features import compute_channel_features
from sensord.detect.activities.roles import RoleDetector
from sensord.detect.channel_findings import build_finding
from sensord.detect.channel_model import ChannelModel
from sensord.detect.detector import DetectorContext
from sensord.detect.host_evidence import ScoredChannel
from sensord.detect.model import Model
from sensord.detect.prototypes.baseline import MAX_OPENED_PER_HOST, WARM_UP
from sensord.detect.prototypes.channel_memory import ChannelMemory
from sensord.detect.prototypes.shipped import load_shipped_memory
from sensord.engine.engine import Engine
from sensord.incidents.alerts import HomeNetworks
from sensord.sources.packets import PacketSource
from tests.channels.traffic import DOMAIN, build_beacon, extract_channels, save_packets
from tests.packets import build_conversation

MODEL = ChannelModel.load()
START, LATER = 10**15, 10**15 + WARM_UP + SECOND
BELOW, ABOVE, CONFIDENT = MODEL.threshold - 1, MODEL.threshold + 0.1, MODEL.threshold + 10


class Site:
    """Scores copies of one channel with given margins."""

    def __init__(self, channel, stored=None):
        self.channel, self.memory = channel, ChannelMemory(load_shipped_memory(), MODEL, [], True, stored)

    def is_flagged(self, host, time, margin, seed=0):
        channels = np.array([self.channel])
        channels["client"]["low"] += host
        channels["key"], channels["update_time"] = host, time
        channels["tokens"] += np.uint32(2 * seed) * (channels["tokens"] > 0)
        (margin,) = self.memory.adjust_margins(channels, compute_channel_features(channels), np.array([margin]))
        if margin >= MODEL.threshold:
            scored = ScoredChannel(channels[0], margin, time, incident_margin=margin)
            self.memory.annotate_finding(build_finding(MODEL, scored, time), channels[0])
        return margin >= MODEL.threshold


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    return extract_channels(tmp_path_factory.mktemp("channel"), build_beacon(8))[DOMAIN]


def test_shared_behaviour_is_lowered_after_warm_up_and_restart_unless_confident(channel):
    site = Site(channel)
    for host in range(3):
        site.is_flagged(host, START, BELOW)
    assert site.is_flagged(5, START + WARM_UP // 4, ABOVE)
    assert site.memory.get_counters()["warm_up_seconds_left"] == 18 * 3600
    site = Site(channel, json.loads(json.dumps(site.memory.save_state())))
    assert not site.is_flagged(6, LATER, ABOVE)
    assert site.memory.get_counters()["established_site_prototypes"] == 1
    assert site.is_flagged(7, LATER, ABOVE, seed=1)
    assert site.is_flagged(8, LATER, CONFIDENT)


@pytest.mark.parametrize("host_count", [1, 3, 8])
def test_slow_ramp_is_flagged_at_the_usual_threshold(channel, host_count):
    site = Site(channel)
    for day, margin in enumerate(np.linspace(BELOW - 1, ABOVE, 20)):
        flags = [site.is_flagged(host, START + day * WARM_UP, margin) for host in range(host_count)]
        assert flags == [margin >= MODEL.threshold] * host_count


def test_infection_on_several_hosts_from_the_start_is_not_learned(channel):
    site = Site(channel)
    for time, margin in (START, BELOW), (START + 600 * SECOND, ABOVE), (START + 900 * SECOND, BELOW):
        for host in range(4):
            site.is_flagged(host, time, margin)
    assert site.is_flagged(9, LATER, ABOVE)


def test_one_host_opens_a_bounded_number_of_prototypes(channel):
    site = Site(channel)
    for seed in range(3 * MAX_OPENED_PER_HOST):
        site.is_flagged(0, START + seed, BELOW, seed)
    assert site.memory.get_counters()["site_prototypes"] == MAX_OPENED_PER_HOST


def build_request(time, src, function, dst="10.0.5.1"):
    frame = struct.pack("!3H2B2H", 1, 0, 6, 1, function, 0, 1)
    return build_conversation(time, 30_000 + int(time * 10), frame, frame, src=src, dst=dst, dport=502)


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([(20, "10.0.5.8", 3), (30, "10.0.5.9", 6), (201, "10.0.5.9", 5)], []),
        ([(200, "10.0.5.7", 3)], [("10.0.5.7", 4, ["new master"])]),
        ([(200, "10.0.5.7", 3), (201, "10.0.5.7", 6)], [("10.0.5.7", 2, ["new master", "first write"])]),
        ([(202, "10.0.5.9", 6)], [("10.0.5.9", 4, ["first write"])]),
        ([(1 + code / 2, "10.0.5.7", code) for code in range(1, 40)], [("10.0.5.7", 3, ["function scan"])]),
    ],
)
def test_industrial_requests_that_the_device_has_never_had(tmp_path, requests, expected):
    polling = [(time, "10.0.5.9", 3) for time in range(0, 300, 3)]
    packets = [packet for request in polling + requests for packet in build_request(*request)]
    incidents = analyze(save_packets(tmp_path / "x.pcap", packets)).incidents
    actual = [(each.src, each.severity, [stage.name for stage in each.stages]) for each in incidents]
    assert actual == expected and all(each.family == "ics_attack" for each in incidents)


@pytest.mark.parametrize(("poll_count", "incident_count"), [(49, 0), (50, 1)])
@pytest.mark.parametrize("block_bytes", [4096, 1 << 20])
def test_warm_up_of_a_device_needs_enough_requests(tmp_path, poll_count, incident_count, block_bytes):
    requests = [*((time * 4, "10.0.5.9", 3) for time in range(poll_count)), (250, "10.0.5.7", 6)]
    packets = [packet for request in requests for packet in build_request(*request)]
    packets += (packet for time in range(60) for packet in build_request(time + 0.5, "10.0.5.9", 3, "10.0.5.2"))
    source = PacketSource.from_captures(save_packets(tmp_path / "x.pcap", packets), Config(), block_bytes)
    incidents = [each for result in Engine(source, Model.load(), Config()).run() for each in result.incidents]
    assert len({each.id for each in incidents}) == incident_count


@pytest.mark.parametrize(("days", "expected"), [(6, []), (8, ["first outbound connection", "first remote service"])])
def test_host_that_changes_its_role_after_the_warm_up_is_reported_once(tmp_path, days, expected):
    server, workstation, outside, later = "10.0.0.5", "10.0.0.60", "198.51.100.1", days * 86_400
    connections = [(0, workstation, server, 445), (1, workstation, outside, 443)]
    connections += [(later, server, outside, 443), (later + 1, server, workstation, 3389)]
    connections += [(later + 900, server, outside, 80), (later + 901, workstation, server, 22)]
    packets = [
        packet
        for index, (time, src, dst, port) in enumerate(connections)
        for packet in build_conversation(time, 40_000 + index, b"a", b"b", src=src, dst=dst, dport=port)
    ]
    source = PacketSource.from_captures(save_packets(tmp_path / "x.pcap", packets), Config())
    detector = RoleDetector(DetectorContext(Config(), None, [], HomeNetworks([]).contains_addresses, is_live=True))
    findings = [finding for batch in source.read_batches() for finding in detector.process_batch(batch)]
    assert [(each.stage, each.src, each.severity) for each in findings] == [(stage, server, 4) for stage in expected]
