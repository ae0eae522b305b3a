"""A mirror's duplicates count once; retransmissions, floods and traceroute count in full."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sensord.capture.decoder import Decoder
from sensord.capture.inputs import CaptureInput
from sensord.capture.stats import CaptureStats
from tests.packets import (
    START,
    Packet,
    build_conversation,
    build_ethernet,
    build_ip,
    build_pcap,
    export_flows,
    read_cic_rows,
    read_connections,
    save_capture,
)

TRAFFIC = [
    *build_conversation(),
    *build_conversation(1, src="2001:db8::1", dst="2001:db8::2"),
    Packet(2, dport=53, protocol=17, payload=b"query"),
]


def set_ttl(datagram, ttl):
    index = 8 if datagram[0] >> 4 == 4 else 7
    return datagram[:index] + bytes([ttl]) + datagram[index + 1 :]


def route_datagram(datagram):
    return build_ethernet(set_ttl(datagram, 63), bytes.fromhex("8100001e"))


# name: (link type, a function from an IP datagram to all of its frames)
MIRRORS = {
    "ingress and egress": (1, lambda d: [build_ethernet(d)] * 2),
    "two vlans": (1, lambda d: [build_ethernet(d), route_datagram(d)]),
    "egress first": (1, lambda d: [route_datagram(d), build_ethernet(d)]),
    "both": (1, lambda d: [build_ethernet(d)] * 2 + [route_datagram(d)] * 2),
    "raw ip": (101, lambda d: [d, set_ttl(d, 63)]),
    "any interface": (
        276,
        lambda d: [build_ethernet(d)[12:14] + bytes(5) + bytes([n]) + bytes(12) + d for n in (1, 2, 3)],
    ),
}


def write_mirror(path, name, datagrams):
    link_type, mirror = MIRRORS[name]
    frames = [(time + 20 * n, frame) for time, datagram in datagrams for n, frame in enumerate(mirror(datagram))]
    return save_capture(path, build_pcap(frames, link_type))


@pytest.mark.parametrize("name", MIRRORS)
def test_duplicates_count_once_and_a_retransmission_remains(name, tmp_path):
    packets = [*TRAFFIC[:4], TRAFFIC[3]._replace(time=0.035, identification=2), *TRAFFIC[4:]]
    path = write_mirror(tmp_path / "input", name, [(packet.micros, packet.build_datagram()) for packet in packets])
    plain, counts = save_capture(tmp_path / "plain", packets), export_flows(path, "csv")[1]
    assert (read_cic_rows(path), read_connections(path)) == (read_cic_rows(plain), read_connections(plain))
    assert read_connections(path)[0]["history"] == "ShADTdFf"
    assert counts.skipped == {"seen twice": counts.packets - len(packets)}


@pytest.mark.parametrize("name", MIRRORS)
def test_duplicate_fragments_count_once(name, tmp_path):
    body = Packet(0, dport=5000, protocol=17, payload=bytes(1592)).build_transport()
    fragments = [build_ip("10.0.0.1", "10.0.0.2", 17, body[n * 800 :][:800], (n < 1) << 13 | n * 100) for n in range(2)]
    (row,) = read_cic_rows(write_mirror(tmp_path / "input", name, zip((START, START + 100), fragments, strict=True)))
    assert (row["Total Fwd Packet"], row["Total Length of Fwd Packet"]) == (2, 1592)


@given(st.lists(st.sampled_from([0, 1, 900, 1100, 50_000]), min_size=3, max_size=40), st.integers(24, 2000))
@settings(max_examples=60)
def test_identical_flood_packets_are_retained_at_any_batch_size(tmp_path_factory, gaps, block_bytes):
    times, frame = (
        (START + np.cumsum(gaps)).tolist(),
        build_ethernet(Packet(0, protocol=17, payload=b"flood").build_datagram()),
    )
    path, stats = (
        save_capture(tmp_path_factory.getbasetemp() / "flood", build_pcap([(time, frame) for time in times])),
        CaptureStats(),
    )
    batches = Decoder(stats).decode_batches(CaptureInput(path, stats, block_bytes))
    assert [time for batch in batches for time in batch.records["time"].tolist()] == times
    assert not stats.skipped


def test_a_flood_on_two_vlans_counts_once(tmp_path):
    datagram = Packet(0, protocol=17, payload=b"flood").build_datagram()
    path = write_mirror(tmp_path / "input", "two vlans", [(START + 50 * n, datagram) for n in range(500)])
    assert read_cic_rows(path)[0]["Total Fwd Packet"] == 500


def test_a_repeated_broadcast_is_a_duplicate_only_among_other_duplicates(tmp_path):
    broadcast = (
        b"\xff" * 6 + build_ethernet(Packet(0, dst="10.0.0.255", protocol=17, payload=b"hello").build_datagram())[6:]
    )
    for frames, expected_count in ([broadcast], 0), ([build_ethernet(TRAFFIC[0].build_datagram()), broadcast], 2):
        path = save_capture(tmp_path / "input", build_pcap([(START, frame) for frame in frames for _ in range(2)]))
        assert export_flows(path, "csv")[1].skipped["seen twice"] == expected_count


@pytest.mark.parametrize(
    "datagrams",
    [
        [TRAFFIC[10].build_datagram()] * 2,
        [set_ttl(TRAFFIC[-1].build_datagram(), ttl) for ttl in range(1, 9)],
        [Packet(0, protocol=17, payload=b"again", identification=n).build_datagram() for n in (1, 2)],
    ],
    ids=["ipv6 duplicate ack", "traceroute", "sent twice"],
)
def test_packets_that_a_host_repeats_are_kept(datagrams, tmp_path):
    path = save_capture(
        tmp_path / "input", build_pcap([(START + 20 * n, build_ethernet(d)) for n, d in enumerate(datagrams)])
    )
    assert export_flows(path, "csv")[1].skipped == {}
