"""Postprocessors under floods: rows beyond a limit are counted, and keep the columns that kernels fill."""

from sensord.analyzers import files, ftp, x509
from sensord.analyzers.stage import AnalyzerStage
from tests.analyzers.dialogues import (
    CLIENT,
    DIALOGUES,
    SERVER,
    Dialogue,
    add_length,
    collect_records,
    select_columns,
)


def analyze_flood(dialogue):
    stage = AnalyzerStage()
    return collect_records(dialogue, stage), stage.get_counters()


def test_ftp_arguments(monkeypatch):
    monkeypatch.setattr(ftp, "MAX_RESOLVED_PER_SECOND", 1)
    records, counters = analyze_flood(Dialogue([(SERVER, b"220 Ready\r\n"), (CLIENT, b"RETR /a\r\nRETR /b\r\n")]))
    assert [row["arg"][:6] for row in records["ftp"]] == ["ftp://", "/b"]
    assert counters["rate_limited_ftp_commands"] == 1


def test_file_hashes(monkeypatch):
    monkeypatch.setattr(files, "MAX_HASHED_FILES_PER_SECOND", 1)
    records, counters = analyze_flood(Dialogue([(SERVER, b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nMZ" * 2)]))
    assert [row["sha256"] is None for row in records["files"]] == [False, True]
    assert counters["rate_limited_files"] == 1


def test_certificates(monkeypatch):
    monkeypatch.setattr(x509, "MAX_PARSED_BYTES_PER_SECOND", 2048)
    message = b"\x0b" + add_length(add_length(add_length(b"first", 3) + add_length(b"second", 3), 3), 3)
    hello = DIALOGUES["tls"].messages[0]
    records, counters = analyze_flood(Dialogue([hello, (SERVER, b"\x16\3\3" + add_length(message, 2))]))
    assert select_columns(records["x509"], "fingerprint") == [(records["ssl"][0]["cert_chain_fps"][0],)]
    assert (len(records["ssl"][0]["cert_chain_fps"]), counters["rate_limited_certificates"]) == (2, 1)
