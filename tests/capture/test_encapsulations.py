"""Vendors' encapsulations give the flows of the plain capture, and TShark agrees on the test inputs."""

import struct
import subprocess

import pytest

from tests.conftest import require_programs
from tests.packets import (
    MACS,
    START,
    Packet,
    build_conversation,
    build_ethernet,
    build_pcap,
    build_ppp,
    build_snap,
    encapsulate_in_ip,
    encapsulate_in_udp,
    export_flows,
    get_ether_type,
    read_connections,
    save_capture,
)

TRAFFIC = [*build_conversation(), *build_conversation(1, src="2001:db8::1", dst="2001:db8::2", dport=8080)]
decode_hex = bytes.fromhex


def build_wifi(datagram, frame_control="0801"):
    return decode_hex(frame_control + "2c00") + MACS + MACS[:6] + bytes(2) + build_snap(datagram)


def use_tag(tag):
    return 1, lambda datagram: build_ethernet(datagram, decode_hex(tag))


def use_prefix(link_type, header, build_inner=build_ethernet):
    return link_type, lambda datagram: decode_hex(header) + build_inner(datagram)


def use_udp(port, header, build_inner=build_ethernet):
    return 1, lambda datagram: encapsulate_in_udp(port, decode_hex(header), build_inner(datagram))


def use_ip(protocol, header, build_inner=build_ethernet):
    return 1, lambda datagram: encapsulate_in_ip(protocol, decode_hex(header) + build_inner(datagram))


def build_isl(datagram):
    inner = build_ethernet(datagram) + bytes(4)
    header = decode_hex("01000c000000") + MACS[:6] + struct.pack("!H", len(inner) + 12)
    return header + decode_hex("aaaa03 00000c 000e 0000 0000") + inner


def build_pflog(datagram):
    return bytes([61, 2 if datagram[0] >> 4 == 4 else 24]) + bytes(62) + datagram


def build_juniper_without_l2(datagram):
    return b"MGC\x02" + struct.pack("<I", 2 if datagram[0] >> 4 == 4 else 6) + datagram


PKTAP = struct.pack("<III96x", 108, 1, 1).hex()
# name: (link type, a function from an IP datagram to a frame)
TSHARK_DECODES = {
    "tzsp": use_udp(37008, "01000001 00 0a01c8 01"),
    "tzsp 802.11": use_udp(37008, "01000012 01", build_wifi),
    "capwap": use_udp(5247, "00100200 00000000"),
    "capwap cisco 802.11": use_udp(5247, "00200320 00000000 04000000 00000000", lambda d: build_wifi(d, "0108")),
    "vxlan-gpe": use_udp(4790, "0c000003 00000100"),
    "mpls in udp": use_udp(6635, "00001140", bytes),
    "gre in udp": use_udp(4754, "00006558"),
    "l2tp": use_udp(1701, "0002 0001 0001 ff03", build_ppp),
    "juniper mirror": use_udp(30030, "00000001 00000002", bytes),
    "etherip": use_ip(97, "3000"),
    "mpls in ip": use_ip(137, "00001140", bytes),
    "aruba gre": use_ip(47, "00008200", build_wifi),
    "cisco metadata": use_tag("8909 0101 0001 0005"),
    "cisco vn-tag": use_tag("8926 00000000"),
    "cisco isl": (1, build_isl),
    "802.1br": use_tag("893f 000000010000"),
    "802.1cb": use_tag("f1c1 00000001"),
    "hsr": use_tag("892f 00340001"),
    "arista 64": use_tag("d28b 0001 0010 0000000100000002"),
    "arista 48": use_tag("d28b 0001 0020 000100000002"),
    "802.1ah": use_prefix(1, MACS.hex() + "88e7 00000001"),
    "trill": use_prefix(1, MACS.hex() + "22f3 0020 0001 0002"),
    "nsh": use_prefix(1, MACS.hex() + "894f 0fc2 0203 000001ff"),
    "pktap": use_prefix(258, PKTAP),
    "juniper ethernet": use_prefix(178, "4d474380 0003 030101"),
    "juniper without l2": (178, build_juniper_without_l2),
    "avs": use_prefix(163, "80211001 00000040" + "00" * 56, build_wifi),
    "prism": use_prefix(119, "44000000 90000000" + "00" * 136, build_wifi),
    "pflog": (117, build_pflog),
    "atm": (100, build_snap),
}
ENCAPSULATIONS = TSHARK_DECODES | {
    "cisco time tag": use_tag("8988 a0b0f416f280"),
    "macsec": use_tag("88e5 2000 00000001 0200000000010001"),
    "wccp": use_ip(47, "0000883e 00000000", bytes),
    "pktap as user 2": use_prefix(149, PKTAP),
    "broadcom tag": (281, lambda d: MACS + bytes(4) + get_ether_type(d) + d),
    "pktmon 802.11": (1, build_wifi),
    "pktmon decrypted 802.11": (1, lambda d: build_wifi(d, "0841")),
    "pktmon raw ip": (1, bytes),
}


def write_capture(path, name):
    link_type, encapsulate = ENCAPSULATIONS[name]
    return save_capture(
        path, build_pcap([(packet.micros, encapsulate(packet.build_datagram())) for packet in TRAFFIC], link_type)
    )


@pytest.mark.parametrize("name", ENCAPSULATIONS)
def test_an_encapsulation_gives_the_plain_flows(name, tmp_path):
    path, expected = (
        write_capture(tmp_path / "input", name),
        read_connections(save_capture(tmp_path / "plain", TRAFFIC)),
    )
    assert read_connections(path) == expected
    assert read_connections(path, bpf_filter="tcp port 80") == expected[:1]
    assert export_flows(path, "csv")[1].warnings == []


def test_tshark_decodes_the_same_segments(tmp_path):
    require_programs("tshark")
    paths = [write_capture(tmp_path / f"{index}.pcap", name) for index, name in enumerate(TSHARK_DECODES)]
    subprocess.run(["mergecap", "-a", "-w", tmp_path / "all.pcapng", *paths], check=True)
    command = ["tshark", "-r", tmp_path / "all.pcapng", "-Tfields", "-etcp.dstport", "-etcp.seq_raw"]
    lines = subprocess.check_output(command, text=True).splitlines()
    expected = [f"{packet.dport}\t{packet.seq}" for packet in TRAFFIC]
    actual = {name: lines[index * len(TRAFFIC) :][: len(TRAFFIC)] for index, name in enumerate(TSHARK_DECODES)}
    assert [name for name, segments in actual.items() if segments != expected] == []


@pytest.mark.parametrize(
    ("frame", "expected_count"),
    [
        (
            encapsulate_in_udp(
                4789,
                decode_hex("0800000000000100"),
                build_ethernet(TRAFFIC[0].build_datagram(), decode_hex("abcd0000")),
            ),
            1,
        ),
        (encapsulate_in_udp(5247, decode_hex("01000000"), bytes(60)), 1),
        (encapsulate_in_ip(47, decode_hex("0000abcd") + bytes(40)), 1),
        (encapsulate_in_ip(4, bytes(40)), 1),
        (encapsulate_in_udp(4789, decode_hex("0800000000000100"), MACS + decode_hex("88cc") + bytes(40)), 0),
        (encapsulate_in_udp(37008, b"", b"not a mirror, but an ephemeral port"), 0),
        (encapsulate_in_udp(30030, decode_hex("80000001 00000000 45000040"), bytes(160)), 0),
        (build_ethernet(Packet(0, sport=53, dport=6635, protocol=17, payload=b"\x45" * 80).build_datagram()), 0),
    ],
    ids=["unknown tag", "dtls", "unknown gre type", "malformed ip", "lldp", "ephemeral port", "rtp", "dns reply"],
)
def test_an_undecodable_tunnel_payload_stays_in_the_outer_flow_and_is_counted(frame, expected_count, tmp_path):
    path = save_capture(tmp_path / "input", build_pcap([(START, frame)]))
    counts, (connection,) = export_flows(path, "csv")[1], read_connections(path)
    assert connection["id.orig_h"] in ("192.0.2.1", "10.0.0.2") and connection["proto"] != "tcp"
    assert counts.undecoded_tunnel_packets == sum("tunnel" in text for text in counts.warnings) == expected_count
