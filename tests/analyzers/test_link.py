from collections import defaultdict
from tempfile import NamedTemporaryFile

import pytest

from sensord.analyzers.link import MAX_BINDINGS_PER_SECOND, LinkAnalyzer
from sensord.capture.decoder import Decoder
from sensord.capture.inputs import CaptureInput
from sensord.capture.stats import CaptureStats
from tests.analyzers.dialogues import select_columns
from tests.packets import MACS, START, Packet, build_capture, build_pcap


def collect_link_records(content, analyzer=None):
    records, analyzer, stats = defaultdict(list), analyzer or LinkAnalyzer(), CaptureStats()
    with NamedTemporaryFile(buffering=0) as file:
        file.write(content)
        for packets in Decoder(stats).decode_batches(CaptureInput(file.name, stats)):
            for path, batch in analyzer.analyze_packets(packets).items():
                records[path] += batch.to_dicts()
    return records


@pytest.mark.parametrize(("tags", "vlan"), [("", 0), ("81000007", 7)])
def test_arp_has_both_the_frame_source_and_the_claimed_sender(tags, vlan):
    frame = MACS + bytes.fromhex(tags + "0806 0001 0800 0604 0002 02aabbccddee 0a0000fe 020000000002 0a000002")
    names = "operation", "src_mac", "sender_mac", "sender_addr", "target_mac", "target_addr", "vlan"
    assert select_columns(collect_link_records(build_pcap([(START, frame)]))["arp"], *names) == [
        (2, "02:00:00:00:00:01", "02:aa:bb:cc:dd:ee", "10.0.0.254", "02:00:00:00:00:02", "10.0.0.2", vlan)
    ]


@pytest.mark.parametrize("wrapping", ["ethernet", "qinq"])
def test_binding_is_repeated_once_a_minute(wrapping):
    packets = [Packet(0), Packet(1, "fd00::1", "fd00::2"), Packet(59, seq=1), Packet(61, seq=2)]
    rows = collect_link_records(build_capture(packets, wrapping))["mac_binding"]
    assert select_columns(rows, "mac", "addr", "ttl") == [
        ("02:00:00:00:00:01", address, 64) for address in ("10.0.0.1", "fd00::1", "10.0.0.1")
    ]


def test_packet_with_another_ttl_does_not_hide_the_binding():
    """Hosts send multicast with a low TTL, which does not prove that the MAC is theirs."""
    frames = []
    for index, ttl in enumerate([1, 4, 64, 1, 128]):
        packet = Packet(index, seq=index)
        datagram = packet.build_datagram()
        frames.append((packet.micros, MACS + b"\x08\0" + datagram[:8] + bytes([ttl]) + datagram[9:]))
    assert [row["ttl"] for row in collect_link_records(build_pcap(frames))["mac_binding"]] == [1, 64]


@pytest.mark.parametrize("wrapping", ["raw", "sll", "vxlan", "gre"])
def test_no_binding_without_the_senders_mac(wrapping):
    assert not collect_link_records(build_capture([Packet(0)], wrapping))


def test_bindings_are_rate_limited():
    packets = [Packet(0, f"10.1.{index >> 8}.{index & 255}") for index in range(MAX_BINDINGS_PER_SECOND + 5)]
    analyzer = LinkAnalyzer()
    assert len(collect_link_records(build_capture(packets), analyzer)["mac_binding"]) == MAX_BINDINGS_PER_SECOND
    assert analyzer.get_counters() == {"rate_limited_bindings": 5}
