from datetime import UTC, datetime

from tests.analyzers.windows import traffic
from tests.analyzers.windows.traffic import analyze_dialogue, analyze_packets, build_kerberos_exchange, select_columns
from tests.packets import Packet


def analyze_datagrams(*dialogue):
    request = Packet(0, dport=7001, protocol=17)
    packets = [
        (request if is_client else request.build_reply(0))._replace(time=number, payload=message)
        for number, (is_client, message) in enumerate(dialogue)
    ]
    return analyze_packets(packets)[0]["kerberos"]


def test_each_exchange_of_a_tcp_connection_has_a_row():
    rows = analyze_dialogue(traffic.build_kerberos_dialogue())["kerberos"]
    assert select_columns(rows, "request_type", "client", "service", "success", "error_msg", "cipher") == [
        ("AS", "alice/LAB", "krbtgt/LAB", False, "KDC_ERR_PREAUTH_FAILED", None),
        ("TGS", "alice/LAB", "MSSQLSvc/db", True, None, "rc4-hmac"),
    ]
    assert select_columns(rows, "client_name", "hostname", "offered_ciphers", "has_preauthentication") == [
        ("alice", "DESK7", [18], True),
        ("alice", "DESK7", [23], None),
    ]
    assert rows[0]["till"] == datetime(2028, 2, 29, 12, 34, 56, tzinfo=UTC).timestamp()


def test_a_retransmitted_datagram_adds_no_row():
    request, reply = build_kerberos_exchange()
    rows = analyze_datagrams((True, request), (True, request), (False, reply))
    assert select_columns(rows, "client", "success") == [("alice/LAB", True)]


def test_one_direction_alone_has_a_row():
    request, reply = build_kerberos_exchange()
    assert select_columns(analyze_datagrams((True, request)), "client", "success") == [("alice/LAB", None)]
    assert select_columns(analyze_datagrams((False, reply)), "client", "id.resp_p") == [("alice/LAB", 7001)]


def test_the_servers_error_text_is_logged_with_the_code_beside_it():
    rows = analyze_datagrams(*traffic.build_exchange(*build_kerberos_exchange(error=6, error_text=b"no such user")))
    assert select_columns(rows, "error_msg", "error_code") == [("no such user", 6)]
