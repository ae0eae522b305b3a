"""On random traffic, the kernels equal the reference implementation and are independent of batch boundaries."""

import math
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sensord.config import Config, Limits
from sensord.engine.features import FeatureExtractor
from sensord.flows.cic import STATISTICAL_FEATURES
from sensord.schema.features import ALL
from sensord.sources.packets import PacketSource
from tests.flows import reference
from tests.packets import ACK, CWR, ECE, FIN, PSH, RST, SYN, URG, Packet, read_cic_rows, read_connections, save_capture

SMALL = Config(limits=Limits(flows=256, active_flows=128, context_windows=1024))
FLAGS = [SYN, SYN | ACK, ACK, ACK, ACK, PSH | ACK, PSH | ACK, FIN | ACK, RST, URG | ECE | CWR | ACK, FIN | SYN, 0]
GAPS = [0, 1e-6, 0.01, 0.01, 0.01, 0.3, 1, 1.000001, 5, 5.000001, 59, 119]


@st.composite
def draw_traffic(draw, gaps=GAPS):
    steps = st.tuples(
        st.sampled_from(gaps),
        st.sampled_from([(40000, 6), (40000, 6), (40001, 6), (40000, 17)]),
        st.sampled_from([False, False, True]),
        st.sampled_from(FLAGS),
        st.sampled_from([0, 1, 100, 1460]),
        st.integers(0, 3),
    )
    drawn = draw(st.lists(steps, min_size=1, max_size=60))
    packets = []
    for time, (_, (port, protocol), back, flags, size, number) in zip(
        accumulate(s[0] for s in drawn), drawn, strict=True
    ):
        packet = Packet(time, sport=port, protocol=protocol)
        packet = packet.build_reply(time) if back else packet
        packet = packet._replace(identification=len(packets) + 1)  # so that none is a mirror's duplicate
        packets.append(packet._replace(flags=flags * (protocol == 6), payload=bytes(size), seq=number, window=number))
    return packets


@given(draw_traffic())
@settings(max_examples=150)
def test_rows_equal_the_reference(tmp_path_factory, packets):
    actual = read_cic_rows(save_capture(tmp_path_factory.getbasetemp() / "random", packets), config=SMALL)
    expected = reference.split_cic_flows(packets)
    assert len(actual) == len(expected)
    for members in expected:
        first = members[0]
        candidates = [
            row
            for row in actual
            if (round(row["Timestamp"].timestamp() * 1e6), row["Protocol"]) == (first.micros, first.protocol)
            and {row["Src Port"], row["Dst Port"]} == {first.sport, first.dport}
        ]
        described = [(row, reference.compute_features(members, row["Src IP"])) for row in candidates]
        assert any({name: row[name] for name in values} == pytest.approx(values, 1e-9) for row, values in described)


@given(draw_traffic())
@settings(max_examples=80)
def test_connections_count_every_packet_once(tmp_path_factory, packets):
    counted, expected = Counter(), Counter()
    for row in read_connections(save_capture(tmp_path_factory.getbasetemp() / "random", packets), config=SMALL):
        for side in "orig", "resp":
            sender = row[f"id.{side}_h"], int(row["ip_proto"])
            counted.update(
                {(*sender, "packets"): int(row[f"{side}_pkts"]), (*sender, "bytes"): int(row[f"{side}_ip_bytes"])}
            )
    for packet in packets:
        sender = packet.src, packet.protocol
        expected.update({(*sender, "packets"): 1, (*sender, "bytes"): len(packet.build_datagram())})
    assert counted == expected


def read_snapshots(path, block_bytes, names=tuple(ALL)):
    extractor = FeatureExtractor(PacketSource.from_captures(path, SMALL, block_bytes), SMALL, names, {})
    return np.concatenate([batch.matrix for batch in extractor.extract_batches(threaded=False)])


@given(draw_traffic([*GAPS, 400, 1e7, -1, -400]), st.integers(24, 3000))
@settings(max_examples=80)
def test_features_do_not_depend_on_batch_size(tmp_path_factory, packets, block_bytes):
    path = save_capture(tmp_path_factory.getbasetemp() / "random", packets)
    whole = read_snapshots(path, 1 << 20)
    assert np.isfinite(whole).all()
    assert np.array_equal(read_snapshots(path, block_bytes), whole)


@given(draw_traffic([*GAPS, 400, -1]))
@settings(max_examples=40)
def test_other_features_do_not_depend_on_whether_cic_statistics_are_kept(tmp_path_factory, packets):
    path = save_capture(tmp_path_factory.getbasetemp() / "random", packets)
    names = [name for name in ALL if name not in STATISTICAL_FEATURES]
    expected = read_snapshots(path, 1 << 20)[:, [list(ALL).index(name) for name in names]]
    assert np.array_equal(read_snapshots(path, 1 << 20, names), expected)


@given(
    st.lists(st.tuples(st.sampled_from([0.2, 3, 20]), st.integers(2, 5), st.integers(1, 4)), min_size=1, max_size=40)
)
@settings(max_examples=40)
def test_window_features_equal_exponentially_decayed_counts(tmp_path_factory, probes):
    times = accumulate(gap for gap, _, _ in probes)
    packets = [
        Packet(time, dst=f"10.0.0.{host}", sport=2000 + number, dport=port, flags=SYN)
        for number, (time, (_, host, port)) in enumerate(zip(times, probes, strict=True))
    ]
    row = dict(
        zip(
            ALL,
            read_snapshots(save_capture(tmp_path_factory.getbasetemp() / "random", packets), 1 << 20)[-1],
            strict=True,
        )
    )
    last = packets[-1]

    def compute_decayed_count(selected, key):
        return sum(math.exp((p.time - last.time) / 600) for p in {key(p): p for p in selected}.values())

    expected = {
        "src_flows": compute_decayed_count(packets, lambda p: p),
        "src_peers": compute_decayed_count(packets, lambda p: p.dst),
        "pair_peers": compute_decayed_count([p for p in packets if p.dst == last.dst], lambda p: p.dport),
        "src_service_failed_peers": compute_decayed_count(
            [p for p in packets if p.dport == last.dport], lambda p: p.dst
        ),
        "dst_failed": 1,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, 0.02)
