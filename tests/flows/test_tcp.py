"""Each TCP packet sequence gives one connection with the expected state, and one CIC row."""

import pytest

from tests.packets import (
    ACK,
    FIN,
    PSH,
    RST,
    SYN,
    Packet,
    build_conversation,
    read_cic_rows,
    read_connections,
    save_capture,
)

CONVERSATION = build_conversation()
SYN_PACKET = CONVERSATION[0]


def reassign_times(packets):
    return [packet._replace(time=number / 100) for number, packet in enumerate(packets)]


@pytest.mark.parametrize(
    ("packets", "state", "history", "sent"),
    [
        (CONVERSATION, "SF", "ShADdFf", 18),
        (build_conversation(isn=2**32 - 5), "SF", "ShADdFf", 18),
        ([CONVERSATION[1], CONVERSATION[0], *CONVERSATION[2:]], "SF", "^hSADdFf", 18),
        (CONVERSATION[1:], "SF", "^hADdFf", 18),
        (CONVERSATION[3:], "SF", "DdFf", 18),
        (CONVERSATION[:6], "S2", "ShADdF", 18),
        ([*CONVERSATION[:5], CONVERSATION[6]._replace(ack=119)], "S3", "ShADdf", 18),
        ([*CONVERSATION[:4], CONVERSATION[3], *CONVERSATION[4:]], "SF", "ShADTdFf", 18),
        ([*CONVERSATION[:3], *CONVERSATION[4:]], "SF", "ShAdGFf", 18),
        ([packet for packet in CONVERSATION for _ in range(2)], "SF", "ShADTdtFf", 18),
        ([*CONVERSATION[:5], CONVERSATION[5]._replace(flags=RST)], "RSTO", "ShADdR", 18),
        ([SYN_PACKET, SYN_PACKET.build_reply(0, flags=RST | ACK, ack=101)], "REJ", "Sr", 0),
        ([SYN_PACKET, SYN_PACKET], "S0", "S", 0),
    ],
)
def test_tcp_sequence_yields_one_connection_and_one_cic_row(packets, state, history, sent, tmp_path):
    path = save_capture(tmp_path / "x", reassign_times(packets))
    (connection,), (row,) = read_connections(path), read_cic_rows(path)
    assert (connection["conn_state"], connection["history"].removesuffix("A"), connection["orig_bytes"]) == (
        state,
        history,
        str(sent),
    )
    assert connection["id.resp_p"] == str(row["Dst Port"]) == "80"
    assert row["Total Fwd Packet"] + row["Total Bwd packets"] == len(packets)


def test_half_closed_connection_stays_open(tmp_path):
    late = [
        CONVERSATION[4]._replace(time=60, seq=520, flags=PSH | ACK),
        CONVERSATION[6]._replace(time=61, seq=539, flags=FIN | ACK),
    ]
    (connection,) = read_connections(save_capture(tmp_path / "x", [*CONVERSATION[:6], *late]))
    assert (connection["conn_state"], connection["resp_bytes"]) == ("SF", "38")


def test_reused_ports_make_new_flows(tmp_path):
    path = save_capture(tmp_path / "x", [*CONVERSATION, *build_conversation(1, isn=9000), Packet(2, flags=SYN, seq=7)])
    assert [row["history"] for row in read_connections(path)] == ["ShADdFf", "ShADdFf", "S"]
    assert [row["Total Fwd Packet"] for row in read_cic_rows(path)] == [5, 5, 1]


def test_cic_flow_and_connection_time_out_independently(tmp_path):
    path = save_capture(tmp_path / "udp", [Packet(time, protocol=17) for time in (0, 70)])
    assert (len(read_cic_rows(path)), len(read_connections(path))) == (1, 2)
    path = save_capture(
        tmp_path / "tcp", [*CONVERSATION[:4], *(CONVERSATION[4]._replace(time=130 * n) for n in (1, 2))]
    )
    assert [(row["Src Port"], row["Total Connection Flow Time"]) for row in read_cic_rows(path)][1:] == [
        (40000, 130e6),
        (40000, 260e6),
    ]
    assert len(read_connections(path)) == 1


@pytest.mark.parametrize("port", [40000, 80])
def test_one_captured_direction_is_one_connection(port, tmp_path):
    packets = [packet._replace(time=index * 15) if index > 2 else packet for index, packet in enumerate(CONVERSATION)]
    packets = [packet for packet in packets if packet.sport == port]
    (connection,) = read_connections(save_capture(tmp_path / "x", packets))
    assert int(connection["orig_pkts"]) + int(connection["resp_pkts"]) == len(packets)


def test_an_unanswered_syn_still_times_out(tmp_path):
    assert len(read_connections(save_capture(tmp_path / "x", [SYN_PACKET, SYN_PACKET._replace(time=6)]))) == 2
