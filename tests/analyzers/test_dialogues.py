"""SSH, DHCP, FTP, SMTP, IMAP, POP3, Modbus, S7 and DNP3 on generated traffic, on a port that is not theirs."""

from random import Random

import pytest

from sensord.analyzers import dhcp_transactions, ftp, mailbox
from sensord.analyzers.stage import AnalyzerStage
from tests.analyzers.dialogues import (
    CLIENT,
    DIALOGUES,
    SECRET,
    SERVER,
    TLS_HELLO,
    Dialogue,
    alternate_senders,
    build_dhcp_message,
    build_packets,
    build_ssh,
    collect_records,
    select_columns,
)
from tests.packets import Packet


@pytest.mark.parametrize("name", [name for name, dialogue in DIALOGUES.items() if dialogue.protocol == 6])
def test_records_are_independent_of_segmentation(name):
    expected = collect_records(DIALOGUES[name])
    for seed in range(10):
        assert collect_records(build_packets(DIALOGUES[name], Random(seed))) == expected


@pytest.mark.parametrize("name", ["ftp", "smtp", "mailbox"])
def test_secrets_are_in_no_record_when_any_message_is_lost(name):
    packets = build_packets(DIALOGUES[name])
    assert any(SECRET in packet.payload for packet in packets)
    for lost_index in range(2, len(packets) + 1):
        assert SECRET.decode() not in repr(collect_records(packets[:lost_index] + packets[lost_index + 1 :]))


def test_ssh_negotiates_the_first_common_algorithm():
    names = "version", "client", "server", "cipher_alg", "kex_alg", "auth_success"
    assert select_columns(collect_records(DIALOGUES["ssh"])["ssh"], *names) == [
        (2, "SSH-2.0-client", "SSH-1.99-server 1", "aes256-ctr", "curve25519-sha256", None)
    ]


@pytest.mark.parametrize(
    ("reply_lengths", "compression", "expected"),
    [
        ((44, 52), b"none", (0, None, 1)),
        ((44, 52, 52, 52), b"none", (2, False, 3)),
        ((44, 52, 52, 28, 52), b"none", (2, True, 2)),
        ((44, 900, 52, 52, 28), b"none", (2, True, 2)),
        ((44, 264, 52, 52), b"none", (2, False, 3)),
        ((44, 52, 28), b"zlib", (0, None, 0)),
    ],
)
def test_ssh_infers_authentication(reply_lengths, compression, expected):
    rows = collect_records(build_ssh(reply_lengths, compression))["ssh"]
    assert select_columns(rows, "auth_attempts", "auth_success", "auth_rejections") == [expected]


def test_tls_is_found_after_binary_data_that_resembles_rpc():
    resembling = b"\5\0\0\0\0\0\0\0\0\x20" + b"\xaa" * 100
    messages = [(CLIENT, b"\xaa" * 100), (CLIENT, resembling), (CLIENT, b"\xaa" * 100), (SERVER, TLS_HELLO)]
    assert select_columns(collect_records(Dialogue(messages))["ssl"], "server_name") == [("mail.example.org",)]


def test_hand_overs_without_progress_are_capped():
    calls = []
    analyzer = mailbox.ANALYZER._replace(kernel=lambda *arguments: calls.append(mailbox.ANALYZER.kernel(*arguments)))
    messages = [(SERVER, b"* OK\r\n"), (SERVER, b"* OK, an incomplete line"), (CLIENT, b"\x16\x03 is not a hello")]
    collect_records(Dialogue(messages), AnalyzerStage(analyzers=[analyzer]))
    assert 1 < len(calls) <= 64


def test_tls_inside_tds_has_the_same_row():
    columns = "server_name", "ja3", "cipher", "cert_chain_fps", "ssl_history"
    plain, inside = (select_columns(collect_records(DIALOGUES[name])["ssl"], *columns) for name in ("tls", "tls_tds"))
    assert inside == plain
    assert plain[0][-1] == "Csx"


def test_dhcp_joins_broadcast_and_unicast_messages():
    (_, request), (_, reply) = DIALOGUES["dhcp"].messages
    packets = [
        Packet(0, "0.0.0.0", "255.255.255.255", 68, 67, 17, payload=request),
        Packet(1, "10.0.0.2", "10.0.0.9", 67, 68, 17, payload=reply),
        Packet(20, "0.0.0.0", "255.255.255.255", 68, 67, 17, payload=request),
    ]
    records = collect_records(packets)
    names = "mac", "host_name", "client_fqdn", "server_addr", "assigned_addr", "lease_time", "msg_types"
    assert select_columns(records["dhcp"], *names) == [
        ("02:aa:bb:cc:dd:ee", "desk", "desk.lan", "10.0.0.2", "10.0.0.9", 3600, ["REQUEST", "ACK"]),
        ("02:aa:bb:cc:dd:ee", "desk", "desk.lan", None, None, None, ["REQUEST"]),
    ]
    assert len(records["dhcp_message"]) == 3


def test_dhcp_emits_evicted_transactions(monkeypatch):
    monkeypatch.setattr(dhcp_transactions, "MAX_TRANSACTIONS", 4)
    messages = [(CLIENT, build_dhcp_message(1, xid)) for xid in [*range(9), 0, 8]]
    assert [len(row["msg_types"]) for row in collect_records(Dialogue(messages, 17))["dhcp"]] == [1] * 9 + [2]


def test_ftp_matches_pipelined_commands_with_replies():
    records = collect_records(DIALOGUES["ftp"])
    names = "command", "arg", "reply_code", "file_size", "data_channel.resp_h", "data_channel.resp_p"
    assert select_columns(records["ftp"], *names) == [
        ("PASV", None, 227, None, "10.0.0.2", 1025),
        ("RETR", "ftp://10.0.0.2/pub/b c.txt", 226, 77, None, None),
        ("EPRT", "|2|fd00::1|5000|", 200, None, "fd00::1", 5000),
        ("STOR", "ftp://10.0.0.2/x", None, None, None, None),
    ]
    assert select_columns(records["login"], "service", "user", "success") == [
        ("ftp", "alice", False),
        ("ftp", "alice", True),
    ]


def test_ftp_caps_pending_commands():
    stage, dialogue = AnalyzerStage(), Dialogue([(SERVER, b"220 Ready\r\n"), (CLIENT, b"DELE a\r\n" * 100)])
    assert len(collect_records(dialogue, stage)["ftp"]) == 100
    assert stage.get_counters()["evicted_transactions"] == 100 - ftp.MAX_PENDING_COMMANDS


def test_smtp_logs_data_and_bdat_transactions():
    records = collect_records(DIALOGUES["smtp"])
    assert select_columns(records["smtp"], "trans_depth", "mailfrom", "rcptto", "last_reply") == [
        (1, "a@example.org", ["b@example.org", "c@example.org"], "250 Queued 1"),
        (2, "d@example.org", None, "250 Queued 2"),
    ]
    expected = "desk", ['"B, b" <b@example.org>', "c@example.org"], "first second", True
    assert select_columns(records["smtp"], "helo", "to", "subject", "is_authenticated") == [expected] * 2
    assert select_columns(records["login"], "service", "success") == [("smtp", False), ("smtp", True)]


@pytest.mark.parametrize(
    "lines",
    [
        (b"220 Ready\r\n", b"AUTH TLS\r\n", b"234 OK\r\n"),
        (b"220 Ready\r\n", b"EHLO desk\r\n", b"250 OK\r\n", b"STARTTLS\r\n", b"220 OK\r\n"),
        (b"* OK\r\n", b"a STARTTLS\r\n", b"a OK\r\n"),
        (b"+OK\r\n", b"STLS\r\n", b"+OK\r\n"),
    ],
)
def test_starttls_hands_over_to_tls(lines):
    for seed in range(5):
        records = collect_records(
            build_packets(Dialogue(alternate_senders(*lines, TLS_HELLO, first=SERVER)), Random(seed))
        )
        assert select_columns(records["ssl"], "server_name") == [("mail.example.org",)]
        assert select_columns(records["smtp"], "tls") == [(True,)] * (b"EHLO desk\r\n" in lines)


def test_modbus_marks_writes_and_exceptions():
    assert select_columns(
        collect_records(DIALOGUES["modbus"])["modbus"], "func", "pdu_type", "exception", "is_write"
    ) == [
        ("READ_HOLDING_REGISTERS", "REQ", None, False),
        ("READ_HOLDING_REGISTERS", "RESP", None, False),
        ("WRITE_SINGLE_COIL", "REQ", None, True),
        ("DIAGNOSTICS", "REQ", None, True),
        ("WRITE_SINGLE_COIL_EXCEPTION", "RESP", "ILLEGAL_DATA_ADDRESS", True),
    ]


def test_s7comm_marks_control_functions():
    assert select_columns(
        collect_records(DIALOGUES["s7comm"])["s7comm"], "function_name", "is_request", "is_write"
    ) == [
        ("Read Variable", True, False),
        ("Read Variable", False, False),
        ("PLC Stop", True, True),
        ("Time Functions", True, True),
    ]


@pytest.mark.parametrize("name", ["dnp3", "dnp3_udp"])
def test_dnp3_pairs_requests_with_responses(name):
    assert select_columns(collect_records(DIALOGUES[name])["dnp3"], "fc_request", "fc_reply", "iin", "is_write") == [
        ("READ", "RESPONSE", 0x8000, False),
        (None, "UNSOLICITED_RESPONSE", 0, False),
        ("DIRECT_OPERATE", None, None, True),
    ]


def test_dnp3_requires_the_header_crc():
    frame = DIALOGUES["dnp3"].messages[0][1]
    assert not collect_records(Dialogue([(CLIENT, frame[:8] + b"\0\0" + frame[10:])]))


def test_ftp_url_has_no_user_information():
    messages = alternate_senders(b"220 Ready\r\n", b"RETR ftp://a:" + SECRET + b"@example.org/b\r\n", first=SERVER)
    assert collect_records(Dialogue(messages))["ftp"][0]["arg"].endswith("/./example.org/b")


def test_smtp_body_after_a_lost_data_command_is_not_logged():
    messages = b"MAIL FROM:<a@example.org>\r\n", b"DATA\r\n", b"Mail password: " + SECRET + b"\r\n"
    packets = build_packets(Dialogue([(CLIENT, message) for message in messages]))
    del packets[3]
    assert select_columns(collect_records(packets)["smtp"], "mailfrom") == [("a@example.org",)]
