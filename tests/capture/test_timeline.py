"""Invalid timestamps do not affect other flows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord import analyze
from sensord.capture.inputs import CaptureInput
from sensord.capture.stats import CaptureStats
from tests.packets import (
    CLIENT,
    SERVER,
    START,
    Packet,
    build_capture,
    build_conversation,
    build_pcapng,
    export_flows,
    read_cic_rows,
    read_connections,
    save_capture,
)

YEAR = 365 * 86400


@pytest.mark.parametrize("jump", [10 * YEAR, -10 * YEAR, 400])
def test_single_timestamp_outlier_does_not_change_flows(jump, tmp_path):
    conversation = build_conversation()
    path = save_capture(tmp_path / "x", [*conversation[:4], Packet(jump, dport=9, protocol=17), *conversation[4:]])
    assert [(row["history"], row["conn_state"]) for row in read_connections(path)] == [("ShADdFf", "SF"), ("D", "S0")]
    assert export_flows(path, "csv")[1].repaired_times == 1


def test_flows_continue_after_backward_clock_step(tmp_path):
    past = [packet for n in range(20) for packet in build_conversation(-YEAR + 30 * n, sport=n + 2000)]
    path = save_capture(tmp_path / "x", [*build_conversation(), *past])
    assert [row["history"] for row in read_connections(path)] == ["ShADdFf"] * 21
    assert [row["Flow Duration"] for row in read_cic_rows(path)] == [70_000] * 21


def test_sections_that_overlap_in_time_keep_their_connections(tmp_path):
    first, second = (
        [p for n in range(5) for p in build_conversation(100 * n, sport=base + n)] for base in (2000, 3000)
    )
    path = save_capture(
        tmp_path / "x", build_capture(first, container=build_pcapng) + build_capture(second, container=build_pcapng)
    )
    assert [row["history"] for row in read_connections(path)] == ["ShADdFf"] * 10


def test_packets_out_of_order_make_no_negative_gap(tmp_path):
    (row,) = read_cic_rows(save_capture(tmp_path / "x", [Packet(time, protocol=17) for time in (1.0, 1.2, 1.1, 1.3)]))
    assert (row["Flow IAT Min"], row["Flow Duration"]) == (0, 300_000)


def test_the_time_zone_changes_nothing(sensord, tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert ",2020-09-13 12:26:40.000000," in sensord("flows", save_capture(tmp_path / "x", build_conversation())).stdout


def read_histories(source):
    return sorted(row["history"] for row in read_connections(source))


@pytest.mark.parametrize("jumps", [(YEAR, YEAR + 1), (YEAR, -YEAR, 3 * YEAR), [900 + n / 1000 for n in range(500)]])
def test_consecutive_outliers_do_not_change_flows(jumps, tmp_path):
    conversation = build_conversation()
    path = save_capture(
        tmp_path / "x", [*conversation[:4], *(Packet(jump, dport=9, protocol=17) for jump in jumps), *conversation[4:]]
    )
    assert read_histories(path) == ["D", "ShADdFf"]
    assert export_flows(path, "csv")[1].repaired_times == len(jumps)


def test_outlier_in_sparse_traffic_does_not_change_flows(tmp_path):
    conversation = build_conversation()
    later = [packet._replace(time=packet.time + 200) for packet in conversation[4:]]
    assert read_histories(
        save_capture(tmp_path / "x", [*conversation[:4], Packet(YEAR, dport=9, protocol=17), *later])
    ) == [
        "D",
        "ShADdFf",
    ]


def test_outlier_in_first_packet_does_not_change_file_order(tmp_path):
    conversation = build_conversation()
    save_capture(tmp_path / "a", [Packet(YEAR, dport=9, protocol=17), *conversation[:4]])
    save_capture(tmp_path / "b", conversation[4:])
    assert read_histories(tmp_path) == ["D", "ShADdFf"]


def test_sparse_and_joined_captures_keep_their_times(tmp_path):
    times = [0, 950, 951, 5, 100, 5000, 3 * 86400, 3 * 86400 + 1, *range(3 * 86400 - 500, 3 * 86400 + 100, 50)]
    path = save_capture(tmp_path / "x", [Packet(time, sport=n, protocol=17) for n, time in enumerate(times)])
    assert [float(row["ts"]) - START / 1e6 for row in read_connections(path)] == sorted(times)


@pytest.mark.parametrize("offset", [-37, 37, -3600, 3600, YEAR])
def test_two_interleaved_clocks_split_no_flow(offset, tmp_path):
    ticks = [
        Packet(second + n / 10 + offset * (port == 2), sport=port, protocol=17)
        for second in range(100)
        for port, burst in ((1, 1 + second % 2), (2, 1 + second % 3))
        for n in range(burst)
    ]
    for second in 1, 50, 99:  # within its time-out of 60 s
        at = next(at for at, packet in enumerate(ticks) if packet[:4] == (second, CLIENT, SERVER, 1))
        ticks.insert(at, Packet(second, sport=3, dport=9, protocol=17))
    # outliers are detected from subsequent packets
    path = save_capture(tmp_path / "x", [*ticks, Packet(100, sport=1, protocol=17)])
    assert sorted((row["id.orig_p"], row["orig_pkts"]) for row in read_connections(path)) == [
        ("1", "151"),
        ("2", "199"),
        ("3", "3"),
    ]


@given(st.lists(st.sampled_from([0, 1, 30, 100, 900, 901, YEAR, -YEAR]), min_size=1, max_size=30), st.integers(24, 400))
def test_repairs_do_not_depend_on_the_size_of_batches(tmp_path_factory, times, block_bytes):
    path = save_capture(
        tmp_path_factory.getbasetemp() / "strays", [Packet(time, sport=n) for n, time in enumerate(times)]
    )

    def read_times(size):
        return [
            (time, frames.data[offset:][:captured].tobytes())
            for frames in CaptureInput(path, CaptureStats(), size)
            for time, offset, captured, *_ in frames.records.tolist()
        ]

    assert read_times(block_bytes) == read_times(1 << 20)
    assert len(read_times(block_bytes)) == len(times)


@pytest.mark.parametrize("jump", [YEAR, -YEAR, 2 * 86400])
def test_outlier_in_last_packet_does_not_separate_next_file(jump, tmp_path):
    conversation = build_conversation()
    save_capture(tmp_path / "a", [*conversation[:4], Packet(jump, dport=9, protocol=17)])
    save_capture(tmp_path / "b", conversation[4:])
    assert read_histories(tmp_path) == ["D", "ShADdFf"]
    summary = analyze(tmp_path).summary
    assert (summary["repaired_times"], summary["capture_points"]) == (1, 1)


@pytest.mark.parametrize("days", [(0, 400), (0, 3, 6, 9), (0, 0.001, 0.002, 0.9)])
def test_the_last_time_of_a_sparse_capture_is_kept(days, tmp_path):
    path = save_capture(tmp_path / "x", [Packet(86400 * day, protocol=17) for day in days])
    assert export_flows(path, "csv")[1].repaired_times == 0
