"""When the analyzers' heap is full, a text is complete or missing: it never lacks a part."""

import pytest

from sensord.analyzers import stage
from sensord.analyzers.registry import RECORD_TYPES
from sensord.config import Limits
from tests.analyzers.dialogues import CLIENT, DIALOGUES, SECRET, Dialogue, add_length, build_packets, collect_records

HEAP_SIZES = range(2 << 10, 13 << 10, 1 << 10)  # each size class of small blocks takes 1 kB
CONNECTION_COUNT = 12
# As after a gap, TLS's history has only the messages that were parsed, and an FTP path may lack its directory.
PARTIAL_COLUMNS = "ssl_history", "arg"


def build_long_hello():
    """Return a ClientHello whose summary passes through several size classes."""
    ciphers = b"".join(number.to_bytes(2) for number in range(0xC001, 0xC040))
    body = b"\x03\x03" + bytes(33) + add_length(ciphers, 2) + b"\x01\x00" + add_length(b"\x00\x17\x00\x00", 2)
    return Dialogue([(CLIENT, b"\x16\x03\x01" + add_length(b"\x01" + add_length(body, 3), 2))])


CASES = DIALOGUES | {
    "long hello": build_long_hello(),
    "secret": Dialogue([(CLIENT, b"GET /a?%bpassword=%b HTTP/1.1\r\nHost: a.test\r\n\r\n" % (b"x" * 200, SECRET))]),
}


def collect_texts(packets, analyzer_stage):
    return {
        (path, column.name, row[column.name])
        for path, rows in collect_records(packets, analyzer_stage).items()
        for column in RECORD_TYPES[path].logged_columns
        for row in rows
        if column.zeek_type == "string" and row.get(column.name) and column.name not in PARTIAL_COLUMNS
    }


@pytest.mark.parametrize("name", CASES)
def test_texts_are_complete_or_missing(name, monkeypatch):
    connections = (build_packets(CASES[name], client_port=40000 + index) for index in range(CONNECTION_COUNT))
    packets = sorted((packet for each in connections for packet in each), key=lambda packet: packet.time)
    limits, failure_count = Limits(flows=1024, active_flows=512, analyzer_mb=1), 0
    expected = collect_texts(packets, stage.AnalyzerStage(limits))
    for size in HEAP_SIZES:
        monkeypatch.setattr(stage, "HEAP_BYTES_PER_MB", size)
        analyzer_stage = stage.AnalyzerStage(limits)
        assert collect_texts(packets, analyzer_stage) <= expected
        failure_count += analyzer_stage.get_counters()["failed_allocations"]
    assert failure_count or name not in ("long hello", "secret")
