import struct

from pcaps.protocols import directory, rpc
from pcaps.wire.random_source import RandomSource
from sensord.analyzers.windows.smb_shares import MAX_FILES
from tests.analyzers.windows import traffic
from tests.analyzers.windows.traffic import (
    RELATED_FILE,
    analyze_dialogue,
    build_create,
    build_smb2_exchange,
    build_tree_connect,
    select_columns,
)


def test_smb2_program_copy_and_service_creation():
    records = analyze_dialogue(traffic.build_smb2_dialogue())
    assert select_columns(records["ntlm"], "username", "server_nb_computer_name", "success") == [("alice", "LAB", True)]
    assert select_columns(records["smb_mapping"], "path", "share_type") == [
        (r"\\srv\ADMIN$", "DISK"),
        (r"\\srv\IPC$", "PIPE"),
    ]
    assert select_columns(records["smb_files"], "action", "path", "name", "size", "times.modified") == [
        ("SMB::FILE_OPEN", r"\\srv\ADMIN$", "tool.exe", 42, 1.6e9),
        ("SMB::FILE_WRITE", r"\\srv\ADMIN$", "tool.exe", 42, 1.6e9),
        ("SMB::PIPE_OPEN", r"\\srv\IPC$", "svcctl", 42, 1.6e9),
    ]
    assert select_columns(records["dce_rpc"], "endpoint", "operation", "status") == [("svcctl", "CreateServiceW", 0)]


def test_smb1_logon_pipe_and_path_commands():
    records = analyze_dialogue(traffic.build_smb1_dialogue())
    assert select_columns(records["ntlm"], "username", "domainname", "success") == [("bob", "LAB", False)]
    assert select_columns(records["smb_mapping"], "path", "service", "native_file_system", "share_type") == [
        (r"\\srv\IPC$", "IPC", None, "PIPE"),
        (r"\\srv\C$", "A:", "NTFS", "DISK"),
    ]
    assert select_columns(records["smb_files"], "action", "name", "prev_name") == [
        ("SMB::PIPE_OPEN", r"\atsvc", None),
        ("SMB::FILE_RENAME", "b.txt", "a.txt"),
        ("SMB::FILE_DELETE", "b.txt", None),
    ]
    assert select_columns(records["dce_rpc"], "operation", "status") == [("NetrJobAdd", 0)]


def test_each_logon_attempt_has_a_row():
    token = directory.build_kerberos_token(RandomSource(1), "LAB", "cifs")
    dialogue = traffic.build_ntlm_logon("bob", traffic.LOGON_FAILURE) + traffic.build_ntlm_logon("zoë\U00020000", 0)
    records = analyze_dialogue(dialogue + build_smb2_exchange(traffic.build_session_setup(token, b"", 0)))
    assert select_columns(records["ntlm"], "username", "success", "status") == [
        ("bob", False, traffic.LOGON_FAILURE),
        ("zoë\U00020000", True, 0),
    ]
    assert select_columns(records["kerberos"], "request_type", "service", "success") == [("AP", "cifs/lab", True)]


def test_interleaved_logons_keep_their_own_results():
    failed = traffic.build_ntlm_logon("bob", traffic.LOGON_FAILURE, first_id=1, session_id=1)
    accepted = traffic.build_ntlm_logon("eve", 0, first_id=2, session_id=2)
    rows = analyze_dialogue([*failed[:3], *accepted, failed[3]])["ntlm"]
    assert select_columns(rows, "username", "success") == [("eve", True), ("bob", False)]


def test_related_commands_of_a_compound_refer_to_the_created_file():
    rename = traffic.build_set_info(RELATED_FILE, 10, struct.pack("<16xI", 6) + directory.encode_utf16("new"))
    delete, close = traffic.build_set_info(RELATED_FILE, 13, b"\1"), traffic.build_close(RELATED_FILE)
    dialogue = build_smb2_exchange(build_tree_connect("docs", 1))
    dialogue += build_smb2_exchange(build_create("old", b"1"), rename, close)
    dialogue += build_smb2_exchange(build_create("junk", b"2"), delete, close)
    dialogue += build_smb2_exchange(build_create("temporary", b"3", options=0x1000), close)
    dialogue += build_smb2_exchange(build_create("absent", b"4", status=0xC0000034), close)
    rows = analyze_dialogue(dialogue)["smb_files"]
    assert {row["path"] for row in rows} == {r"\\srv\docs"}
    assert sorted(select_columns(rows, "name", "action", "prev_name")) == [
        ("junk", "SMB::FILE_DELETE", None),
        ("junk", "SMB::FILE_OPEN", None),
        ("new", "SMB::FILE_RENAME", "old"),
        ("old", "SMB::FILE_OPEN", None),
        ("temporary", "SMB::FILE_DELETE", None),
        ("temporary", "SMB::FILE_OPEN", None),
    ]


def test_an_unchanged_file_is_logged_once_in_three_minutes():
    packets = traffic.build_packets(build_smb2_exchange(build_create("a", b"1")) * 3)
    packets[-2:] = [packet._replace(time=packet.time + 200) for packet in packets[-2:]]
    assert len(traffic.analyze_packets(packets)[0]["smb_files"]) == 2


def test_a_pipe_opened_before_the_capture_is_analyzed():
    commands = [
        traffic.build_transceive(b"p", *pdus) for pdus in (rpc.build_bind(rpc.SERVICES), traffic.build_call(2, 19))
    ]
    packets = traffic.build_packets([message for command in commands for message in build_smb2_exchange(command)])
    assert select_columns(traffic.analyze_packets(packets[2:])[0]["dce_rpc"], "operation") == [("StartServiceW",)]


def test_analysis_resumes_after_large_encrypted_and_lost_messages():
    dialogue = build_smb2_exchange(build_tree_connect("docs", 1)) + build_smb2_exchange(build_create("a", b"1"))
    dialogue += build_smb2_exchange(traffic.build_write(b"1", bytes(300_000)))
    dialogue += [(True, traffic.add_length(b"\xfdSMB" + bytes(5000)))]
    dialogue += build_smb2_exchange(traffic.build_write(b"1", b"lost" + bytes(5000)))
    dialogue += build_smb2_exchange(build_create("b", b"2"))
    packets = [packet for packet in traffic.build_packets(dialogue) if b"lost" not in packet.payload]
    records, counters = traffic.analyze_packets(packets)
    assert [row["name"] for row in records["smb_files"]] == ["a", "a", "b"]
    assert {name for name, count in counters.items() if count} == {"gaps"}


def test_open_files_beyond_the_cap_are_counted_and_logged():
    creates = [build_create(f"file{number}", number.to_bytes(2)) for number in range(MAX_FILES + 3)]
    packets = traffic.build_packets([message for create in creates for message in build_smb2_exchange(create)])
    records, counters = traffic.analyze_packets(packets)
    assert (len(records["smb_files"]), counters["evicted_transactions"]) == (MAX_FILES + 3, 3)


def test_smb1_transaction_requests_are_recorded():
    transaction2 = struct.pack("<HH22xBxH", 12, 4096, 1, 0x0E)
    nt_transact = struct.pack("<3xII24xBH", 30, 66512, 0, 5)
    requests = (0x32, transaction2), (0xA0, nt_transact), (0x33, struct.pack("<HH14x", 0, 4096))
    dialogue = [message for code, words in requests for message in traffic.build_smb1_exchange(code, (words, b""))]
    rows = analyze_dialogue(dialogue)["smb1_transaction"]
    assert select_columns(rows, "command", "subcommand", "total_data_count") == [
        (0x32, 0x0E, 4096),
        (0xA0, 5, 66512),
        (0x33, None, 4096),
    ]
