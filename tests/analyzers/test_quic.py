import pytest

from sensord.analyzers import quic
from sensord.analyzers.quic_crypto import VERSION_2, derive_keys
from sensord.analyzers.stage import AnalyzerStage
from tests.analyzers.dialogues import (
    CLIENT,
    DIALOGUES,
    TLS_HELLO,
    Dialogue,
    build_client_hello,
    build_packets,
    build_quic,
    build_quic_frames,
    build_quic_initial,
    collect_records,
    encrypt_quic_dialogue,
    encrypt_quic_initial,
    select_columns,
)


def test_keys_equal_those_of_rfc_9001_appendix_a():
    assert [part.hex() for part in derive_keys(1, bytes.fromhex("8394c8f03e515708"))] == [
        "1f369613dd76d5467730efcbe3b1a22d",
        "fa044b2f42a3fd3b46fb255c",
        "9f50449e04a0e810283a1e9933adedd2",
    ]


@pytest.mark.parametrize("version", [1, VERSION_2, 0xFF00001D, 0xFACEB002])
def test_reordered_and_retransmitted_fragments_give_one_row(version):
    (row,) = collect_records(build_quic(version))["ssl"]
    assert (row["server_name"], row["ja4"][:10], row["established"]) == ("quic.example.org", "q13d0104h3", None)


@pytest.mark.parametrize("version", [1, VERSION_2])
def test_server_hello_completes_the_row(version):
    rows = collect_records(encrypt_quic_dialogue(build_quic_frames(), version))["ssl"]
    assert select_columns(rows, "version", "cipher", "curve", "ssl_history") == [
        ("TLSv13", "TLS_AES_128_GCM_SHA256", "x25519", "Cs")
    ]


def test_tcp_and_quic_rows_share_a_batch():
    tcp_packets = build_packets(Dialogue([(CLIENT, TLS_HELLO), *[(CLIENT, b"\x17\x03\x03\x00\x00" * 5000)]]))
    rows = collect_records(tcp_packets + build_packets(build_quic()))["ssl"]
    assert [(row["server_name"], row["ja4"][0]) for row in rows] == [
        ("mail.example.org", "t"),
        ("quic.example.org", "q"),
    ]


def test_truncated_hello_has_a_name_but_no_fingerprint():
    initial = build_quic_initial([(0, build_client_hello()[:150])])
    rows = collect_records(Dialogue([(CLIENT, initial)], 17))["ssl"]
    assert select_columns(rows, "server_name", "ja4") == [("mail.example.org", None)]


def test_unauthenticated_packet_gives_no_row():
    initial = build_quic_initial([(0, build_client_hello())])
    assert not collect_records(Dialogue([(CLIENT, initial[:-1] + bytes([initial[-1] ^ 1]))], 17))


def test_version_probe_is_decrypted():
    initial = encrypt_quic_initial(build_quic_frames()[0][1], version=0x1A2A3A4A, key_version=0xFF00001D)
    assert select_columns(collect_records(Dialogue([(CLIENT, initial)], 17))["ssl"], "server_name") == [
        ("mail.example.org",)
    ]


@pytest.mark.parametrize("name", ["quic_q039", "quic_q046", "quic_q050"])
def test_google_hello_has_a_name(name):
    rows = collect_records(DIALOGUES[name])["ssl"]
    assert select_columns(rows, "server_name", "ja4") == [("google.example.org", None)]


def test_decryption_is_rate_limited(monkeypatch):
    monkeypatch.setattr(quic, "MAX_DECRYPTIONS_PER_SECOND", 3)
    stage, dialogue = AnalyzerStage(), Dialogue([(CLIENT, build_quic_initial([(0, build_client_hello())]))], 17)
    packets = [build_packets(dialogue, client_port=40000 + index)[0]._replace(time=index // 5) for index in range(10)]
    assert len(collect_records(packets, stage)["ssl"]) == 6
    assert stage.get_counters()["rate_limited_quic_datagrams"] == 4
