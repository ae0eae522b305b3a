"""Every container, link type and tunnel gives the same flows, and every packet is accounted for."""

import contextlib
import csv
import gzip
import lzma
import struct
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.all import IP, TCP, PcapReader, rdpcap
from xopen import xopen

from sensord import FlowReader
from sensord.capture.decoder import MAX_TUNNELS
from sensord.errors import SensordError
from tests.conftest import require_programs
from tests.packets import (
    LINK_ENCODERS,
    START,
    Packet,
    build_capture,
    build_conversation,
    build_ethernet,
    build_ip,
    build_pcap,
    build_pcapng,
    export_flows,
    read_cic_rows,
    read_connections,
    save_capture,
)

TRAFFIC = [
    *build_conversation(),
    *build_conversation(1, src="2001:db8::1", dst="2001:db8::2", dport=8080),
    Packet(2, dport=53, protocol=17, payload=b"query"),
]


def test_counts_equal_the_manifest(shared):
    refused = []
    for entry in csv.DictReader((shared / "formats/manifest.tsv").read_text().splitlines(), delimiter="\t"):
        if entry["packets"] == "-":
            continue
        reader = FlowReader(shared / "formats" / entry["file"])
        try:
            in_flows = sum((frame["Total Fwd Packet"] + frame["Total Bwd packets"]).sum() for frame in reader)
        except SensordError as error:
            refused.append(str(error))
            continue
        counts = reader.counts
        assert (counts.packets, counts.ip_packets) == (int(entry["packets"]), int(entry["ip_packets"])), entry["file"]
        assert in_flows + counts.skipped.total() == counts.packets, entry["file"]
    assert [error.split(";")[0] for error in refused] == [
        "cannot read link type 253 (NETLINK)",
        "cannot read link type 230 (IEEE802_15_4_NOFCS)",
    ]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    plain = save_capture(tmp_path_factory.mktemp("plain") / "plain.pcap", TRAFFIC)
    assert len(read_cic_rows(plain)) == 3
    return read_cic_rows(plain), read_connections(plain)


@pytest.mark.parametrize("wrapping", LINK_ENCODERS)
def test_link_type_does_not_change_flows_or_filter_results(wrapping, expected, tmp_path):
    path = save_capture(tmp_path / "x", build_capture(TRAFFIC, wrapping))
    assert (read_cic_rows(path), read_connections(path)) == expected
    assert read_cic_rows(path, bpf_filter="tcp port 80") == expected[0][:1]
    assert read_cic_rows(path, bpf_filter="not port 80") == expected[0][1:]


@pytest.mark.parametrize("container", [build_pcap, build_pcapng])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("nano", [False, True])
def test_any_container_gives_the_same_flows(container, order, nano, expected, tmp_path):
    assert (
        read_cic_rows(save_capture(tmp_path / "x", build_capture(TRAFFIC, container=container, order=order, nano=nano)))
        == expected[0]
    )


@pytest.mark.parametrize("ending", ["gz", "xz", "zst"])
def test_compression_is_detected_from_content(ending, expected, tmp_path):
    with xopen(tmp_path / f"x.{ending}", "wb", threads=0) as file:
        file.write(build_capture(TRAFFIC))
    assert read_cic_rows((tmp_path / f"x.{ending}").rename(tmp_path / "x.pcap")) == expected[0]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_capture_is_read_from_standard_input(compress, sensord):
    process = sensord("flows", "-", input=compress(build_capture(TRAFFIC)), text=False)
    assert len(process.stdout.splitlines()) == 4


def test_scapy_sources_yield_same_flows_as_file(expected, tmp_path):
    path = save_capture(tmp_path / "x.pcap", TRAFFIC)
    with PcapReader(str(path)) as reader:
        assert read_cic_rows(reader) == read_cic_rows(rdpcap(str(path))) == expected[0]
    assert read_cic_rows([IP(src="10.0.0.1", dst="10.0.0.2") / TCP(dport=22)])[0]["Dst Port"] == 22
    assert read_cic_rows([]) == []


def test_rotated_files_are_one_stream_whatever_their_names(expected, tmp_path):
    for name, start in zip("zbya", range(0, 20, 5), strict=True):
        save_capture(tmp_path / name, TRAFFIC[start : start + 5])
    (tmp_path / "notes.txt").write_text("not a capture, though long enough to be one")
    assert read_cic_rows(tmp_path) == expected[0]
    assert "notes.txt" in export_flows(tmp_path, "csv")[1].warnings[0]


def test_files_of_two_directions_are_interleaved(expected, tmp_path):
    halves = [
        save_capture(tmp_path / str(side), [p for p in TRAFFIC if (p.sport == 40000) == side]) for side in (True, False)
    ]
    assert read_cic_rows(halves) == expected[0]


@pytest.mark.parametrize("container", [build_pcap, build_pcapng])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress])
def test_truncated_capture_yields_preceding_packets(container, compress, tmp_path):
    whole = compress(
        build_capture([Packet(n, sport=n, payload=bytes([n]) * n) for n in range(200)], container=container)
    )
    _, counts = export_flows(save_capture(tmp_path / "x", whole[: len(whole) * 3 // 4]), "csv")
    assert 50 < counts.packets == counts.flows < 200
    assert f"the {counts.packets} packets before that were read" in counts.warnings[0]


def test_a_tag_on_one_direction_does_not_split_a_connection(tmp_path):
    frames = [
        (p.micros, LINK_ENCODERS["vlan" if p.sport == 80 else "ethernet"][1](p.build_datagram()))
        for p in build_conversation()
    ]
    path = save_capture(tmp_path / "x", build_pcap(frames))
    for bpf_filter in "", "port 80":
        assert [row["history"] for row in read_connections(path, bpf_filter=bpf_filter)] == ["ShADdFf"]
    assert [row["Total Fwd Packet"] + row["Total Bwd packets"] for row in read_cic_rows(path, bpf_filter="vlan 7")] == [
        3
    ]


@pytest.mark.parametrize(
    "expression",
    [
        "tcp[tcpflags] & tcp-syn != 0",
        "ip6 or udp",
        "greater 70",
        "ip[2:2] - 20 * 2 > 10",
        "ip6 protochain 6",
        "ip[8] % 7 = 1 and net 10.0.0.0/8",
    ],
)
def test_filters_agree_with_tcpdump(expression, tmp_path):
    require_programs("tcpdump")
    listing = subprocess.run(
        ["tcpdump", "-nr-", expression], input=build_capture(TRAFFIC), capture_output=True, check=True
    )
    counts = export_flows(save_capture(tmp_path / "x", TRAFFIC), "csv", bpf_filter=expression)[1]
    assert 0 < counts.packets - counts.skipped["filtered"] == len(listing.stdout.splitlines())


def test_an_offloaded_frame_has_its_real_size(tmp_path):
    datagram = bytearray(Packet(0, payload=bytes(100)).build_datagram() + bytes(70_000))
    datagram[2:4] = bytes(2)
    assert (
        read_cic_rows(save_capture(tmp_path / "x", build_pcap([(START, build_ethernet(bytes(datagram)))])))[0][
            "Total Length of Fwd Packet"
        ]
        == 70_100
    )


@given(st.permutations(range(4)))
@settings(max_examples=24)
def test_fragments_count_to_their_flow_in_any_order(tmp_path_factory, order):
    body = Packet(0, dport=5000, protocol=17, payload=bytes(3192)).build_transport()
    pieces = [build_ip("10.0.0.1", "10.0.0.2", 17, body[n * 800 :][:800], (n < 3) << 13 | n * 100) for n in order]
    path = save_capture(
        tmp_path_factory.mktemp("f") / "x", build_pcap([(START + n, build_ethernet(p)) for n, p in enumerate(pieces)])
    )
    (row,), (connection,) = read_cic_rows(path), read_connections(path)
    assert (row["Dst Port"], row["Total Fwd Packet"], row["Total Length of Fwd Packet"]) == (5000, 4, 3192)
    assert (connection["orig_pkts"], connection["orig_ip_bytes"]) == ("1", "3220")


def test_orphan_fragments_are_counted(tmp_path):
    frames = [
        (START + n, build_ethernet(build_ip("10.0.0.1", "10.0.0.2", 17, bytes(8), 0x2001, n % 7))) for n in range(5000)
    ]
    assert export_flows(save_capture(tmp_path / "x", build_pcap(frames)), "csv")[1].skipped == {
        "fragment_without_first": 5000
    }


def test_tunnels_are_followed_to_a_stated_depth(tmp_path):
    datagram = TRAFFIC[0].build_datagram()
    for depth in range(1, 40):
        datagram = build_ip(f"192.0.2.{depth}", "192.0.2.200", 4, datagram)
        (row,) = read_cic_rows(save_capture(tmp_path / "x", build_pcap([(START, build_ethernet(datagram))])))
        assert row["Src IP"] == ("10.0.0.1" if depth <= MAX_TUNNELS else f"192.0.2.{depth - MAX_TUNNELS}")


def test_invalid_record_length_allocates_nothing(tmp_path):
    _, counts = export_flows(
        save_capture(tmp_path / "x", build_capture(TRAFFIC) + struct.pack("<IIII", 1, 0, 2**32 - 1, 60) + bytes(60)),
        "csv",
    )
    assert counts.packets == len(TRAFFIC)
    assert "damaged" in counts.warnings[0]


@given(st.sampled_from(list(LINK_ENCODERS)), st.sampled_from([build_pcap, build_pcapng]), st.data())
@settings(max_examples=150)
def test_mutated_capture_accounts_for_every_packet(tmp_path_factory, wrapping, container, data):
    content = bytearray(build_capture(TRAFFIC, wrapping, container))
    for at, byte in data.draw(st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255)), max_size=60)):
        content[at] = byte
    reader = FlowReader(save_capture(tmp_path_factory.getbasetemp() / "mangled", bytes(content)))
    with contextlib.suppress(SensordError):
        in_flows = sum((frame["Total Fwd Packet"] + frame["Total Bwd packets"]).sum() for frame in reader)
        assert in_flows + reader.counts.skipped.total() == reader.counts.packets
