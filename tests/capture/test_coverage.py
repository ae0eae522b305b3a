"""Packets that cannot be analysed are reported, and a filter never drops packets silently."""

import json
import subprocess

import pytest

from sensord import analyze
from tests.conftest import require_programs
from tests.packets import (
    MACS,
    START,
    Packet,
    build_conversation,
    build_ethernet,
    build_ip,
    build_pcap,
    export_flows,
    read_connections,
    save_capture,
)


def test_a_short_snap_length_is_reported_in_terminal_summary_and_report(sensord, tmp_path):
    require_programs("editcap")
    packets = build_conversation(request=bytes(142), reply=bytes(242))
    subprocess.run(["editcap", "-s", "96", save_capture(tmp_path / "whole", packets), tmp_path / "cut"], check=True)
    process = sensord("analyze", tmp_path / "cut", "--out", tmp_path / "results")
    summary = json.loads((tmp_path / "results/summary.json").read_text())
    assert (summary["truncated_packets"], summary["truncated_bytes"]) == (2, 300)
    for text in process.stderr, summary["warnings"][0], (tmp_path / "results/report.html").read_text():
        assert "2 of 8 packets are truncated to 96 bytes" in text


def test_a_long_snap_length_is_counted_without_a_warning(sensord, tmp_path):
    frame = build_ethernet(Packet(0, payload=bytes(1000)).build_datagram())[:500]
    process = sensord("flows", save_capture(tmp_path / "input", build_pcap([(START, frame)])))
    assert "Payload not fully analysed: 1 truncated packets" in process.stderr
    assert "may be missed" not in process.stderr


def test_a_capture_without_readable_ip_has_a_warning(tmp_path):
    path = save_capture(tmp_path / "input", build_pcap([(START, MACS + b"\xab\xcd" + bytes(50))]))
    assert "no readable IP header" in export_flows(path, "csv")[1].warnings[0]


@pytest.mark.parametrize("expression", ["not outbound", "inbound", "tcp and ifindex 2"])
def test_a_filter_on_socket_metadata_is_refused(expression, sensord, tmp_path):
    process = sensord("flows", save_capture(tmp_path / "input", build_conversation()), "--filter", expression, status=1)
    assert "`inbound`, `outbound` or `ifindex`" in process.stderr


def test_a_filter_that_matches_nothing_has_a_warning(tmp_path):
    counts = export_flows(save_capture(tmp_path / "input", build_conversation()), "csv", bpf_filter="udp")[1]
    assert counts.warnings == ["the filter matched none of the 8 packets"]


@pytest.mark.parametrize("header_count", [0, 1, 5])
def test_protochain_follows_extension_headers(header_count, tmp_path):
    protocols = [60] * header_count + [6]
    headers = b"".join(bytes([protocol]) + bytes(7) for protocol in protocols[1:])
    datagram = build_ip("2001:db8::1", "2001:db8::2", protocols[0], headers + Packet(0).build_transport())
    path = save_capture(tmp_path / "input", build_pcap([(START, build_ethernet(datagram))]))
    expressions = "ip6 protochain 6", "ip6 protochain 17", "not ip6 protochain 17"
    assert [len(read_connections(path, bpf_filter=expression)) for expression in expressions] == [1, 0, 1]


@pytest.mark.parametrize(
    "case", ["udp_encapsulation", "unsupported_link_type", "vendor_ethertype", "mislabeled_link_type"]
)
def test_the_reference_scans_are_found(case, shared):
    analysis = analyze(next((shared / "cases" / case).glob("input.*")))
    assert [(i.family, i.src, i.dst) for i in analysis.incidents] == [("port_scan", "192.168.20.50", "192.168.20.10")]
    assert (analysis.summary["flows"], analysis.summary["warnings"]) == (200, [])


def test_the_reference_duplicates_count_once(shared):
    actual = read_connections(shared / "cases/duplicate_packets/input.pcap")
    assert sorted((row["orig_pkts"], row["resp_pkts"]) for row in actual) == [("1", "1"), ("6", "5")]


def test_reference_one_sided_connections_are_not_split(shared):
    path = shared / "cases/asymmetric_flow_split/input.pcap"
    assert len(read_connections(path)) == 200
    assert analyze(path).incidents == []
