"""An incident's display filter, given to tshark, selects the packets that `inspect --pcap` writes."""

import subprocess

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, fragment
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6EchoRequest,
    IPv6,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    fragment6,
)
from scapy.layers.l2 import ARP, GRE, Dot1Q, Ether
from scapy.layers.vxlan import VXLAN
from scapy.utils import RawPcapReader, wrpcap

from pcaps import training
from pcaps.scenarios import ATTACK_SCENARIOS
from sensord.api.analysis import analyze
from sensord.api.inspection import inspect
from sensord.capture.files import read_file
from sensord.capture.records import ARP as ARP_NUMBER
from sensord.capture.records import SECOND
from sensord.capture.stats import CaptureStats
from sensord.incidents.matching import FrameMatcher
from sensord.incidents.selection import Selection, build_display_filter, remove_covered_selections
from tests.conftest import require_programs

A, B, C, A6, B6 = "10.0.0.1", "10.0.0.2", "10.0.0.3", "fd00::1", "fd00::2"
ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
TUNNEL = IP(src="192.0.2.1", dst="192.0.2.2")
SSH, NTP = IP(src=A, dst=B) / TCP(sport=5000, dport=22), IP(src=A, dst=B) / UDP(sport=5000, dport=123)
NTP6 = IPv6(src=A6, dst=B6) / UDP(sport=5000, dport=123)
PACKETS = {
    "ssh": [SSH],
    "reply": [IP(src=B, dst=A) / TCP(sport=22, dport=5000, flags="SA")],
    "web": [IP(src=A, dst=C) / TCP(sport=5000, dport=80)],
    "ntp": [NTP],
    "tagged": [Dot1Q(vlan=7) / SSH],
    "gre": [TUNNEL / GRE() / SSH],
    "vxlan": [TUNNEL / UDP(sport=9, dport=4789) / VXLAN(flags=8) / ETHER / SSH],
    "6in4": [TUNNEL / NTP6],
    "fragments": fragment(NTP / bytes(100), 48),
    "orphan": [IP(src=A, dst=B, proto=17, id=9, frag=10) / bytes(8)],
    "tiny": fragment(IP(src=A, dst=B, id=3) / TCP(sport=5000, dport=22), 8),
    "fragments6": fragment6(
        IPv6(src=A6, dst=B6) / IPv6ExtHdrFragment(id=1) / UDP(sport=5000, dport=123) / bytes(2000), 1280
    ),
    "options6": [IPv6(src=A6, dst=B6) / IPv6ExtHdrHopByHop() / TCP(sport=5000, dport=22)],
    "unreachable": [IP(src=C, dst=A) / ICMP(type=3, code=1) / NTP],
    "unreachable6": [IPv6(src=B6, dst=A6) / ICMPv6DestUnreach() / NTP6],
    "ping": [IP(src=A, dst=B) / ICMP() / bytes(IP(src=C, dst=C) / UDP(sport=1, dport=123))],
    "ping6": [IPv6(src=A6, dst=B6) / ICMPv6EchoRequest()],
    "arp": [ARP(psrc=A, pdst=C, hwsrc=ETHER.src)],
}
CASES = [
    ([Selection((A, B), 6, 22)], "ssh reply tagged gre vxlan tiny"),
    ([Selection((A,), 6, None)], "ssh reply web tagged gre vxlan tiny"),
    ([Selection((B,), 17, 123)], "ntp fragments orphan unreachable"),
    ([Selection((B,), 17, None)], "ntp fragments orphan unreachable"),
    ([Selection((A,), 1, None)], "unreachable ping"),
    ([Selection((A,), ARP_NUMBER, None)], "arp"),
    ([Selection((C,), None, None)], "web unreachable arp"),
    ([Selection((A6, B6), 17, 123)], "6in4 fragments6 unreachable6"),
    ([Selection((A6,), 6, None), Selection((A, C), 6, 80)], "options6 web"),
    ([Selection((B6,), 58, None)], "unreachable6 ping6"),
    ([Selection((A, B), 6, None), Selection((A, C), 6, None)], "ssh reply web tagged gre vxlan tiny"),
    ([Selection((B,), 6, None, "10.0.0.0/31")], "ssh reply tagged gre vxlan tiny"),
    ([Selection((A,), 6, None, "10.0.0.0/31")], ""),
    ([Selection((A,), ARP_NUMBER, None, "10.0.0.2/31")], "arp"),
    ([Selection((A6,), 6, None, "fd00::/126")], "options6"),
    ([Selection((), 6, 22)], "ssh reply tagged gre vxlan tiny options6"),
]


def run_tshark(capture, expression, *arguments):
    require_programs("tshark")
    command = ["tshark", "-n", "-r", capture, "-Y", expression, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def edge_case_capture(tmp_path_factory):
    """Return a capture with one packet per second, and the name of each packet."""
    names = [name for name, packets in PACKETS.items() for _ in packets]
    frames = [ETHER / packet for packets in PACKETS.values() for packet in packets]
    for second, frame in enumerate(frames):
        frame.time = second
    path = tmp_path_factory.mktemp("awkward") / "awkward.pcap"
    wrpcap(str(path), frames)
    return path, names


@pytest.mark.parametrize(("selections", "expected"), CASES)
def test_matcher_agrees_with_tshark_on_tunnels_fragments_icmp_errors_and_arp(edge_case_capture, selections, expected):
    capture, names = edge_case_capture
    expected_indices = [second for second, name in enumerate(names) if name in expected.split()]
    matcher = FrameMatcher(selections, 0, 100 * SECOND)
    assert [
        time // SECOND
        for frames in read_file(capture, CaptureStats())
        for time in matcher.select_frames(frames).records["time"]
    ] == expected_indices
    numbers = run_tshark(capture, build_display_filter(selections, 0, 100 * SECOND), "-Tfields", "-eframe.number")
    assert [int(number) - 1 for number in numbers.split()] == expected_indices


def test_covered_selection_is_removed():
    narrow, wide, other = Selection((A, B), 6, 22), Selection((B,), 6, None), Selection((B,), 17, None)
    assert remove_covered_selections([narrow, other, wide, narrow]) == [other, wide]


def read_frames(path):
    with RawPcapReader(str(path)) as reader:
        return [(data, metadata.sec, metadata.usec) for data, metadata in reader]


def list_captures(family, shared, directory):
    """Yield the reference captures of `family`, smallest first, then generated ones in case none is detected."""
    yield from sorted((shared / "captures/attack").glob(f"{family}/*"), key=lambda path: path.stat().st_size)
    for seed in range(5):
        for scenario in (scenario for scenario in ATTACK_SCENARIOS if scenario.family == family):
            builder = training._create_builder(str(seed), 1, family)
            training._generate_attack(builder, scenario)
            with (directory / "generated.pcap").open("wb") as file:
                builder.flush(file)
            yield directory / "generated.pcap"


@pytest.mark.parametrize("family", sorted({scenario.family for scenario in ATTACK_SCENARIOS}))
def test_extracted_packets_match_display_filter_for_each_family(shared, family, tmp_path):
    captures = list_captures(family, shared, tmp_path)
    found = ((capture, incidents) for capture in captures if (incidents := analyze(capture, tmp_path).incidents))
    capture, incidents = next(found)
    written = inspect(tmp_path, incidents[0].id).write_packets(tmp_path / "ours.pcap")
    run_tshark(capture, incidents[0].filter, "-F", "pcap", "-w", tmp_path / "theirs.pcap")
    assert written > 0
    assert read_frames(tmp_path / "ours.pcap") == read_frames(tmp_path / "theirs.pcap")
