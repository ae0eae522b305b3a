"""Decompression bombs."""

import bz2
import gzip
import random

import pytest

from sensord import analyze
from sensord.errors import SensordError
from sensord.inference.messages import read_messages
from sensord.training.data.table_reader import read_table
from sensord.util.compression import DecompressedFile
from tests.packets import Packet, build_capture, build_conversation, export_flows, save_capture

MB = 1 << 20


def build_compression_bomb(head, repeated):
    return bz2.compress(head) + bz2.compress(repeated * (4 * MB // len(repeated))) * 250


@pytest.mark.parametrize(("size", "limit"), [(1000, "5,000 times its size"), (0, "20 packets a byte")])
def test_capture_is_read_up_to_decompression_limit(size, limit, tmp_path):
    content = build_capture([Packet(0, payload=bytes(size))])
    counts = export_flows(save_capture(tmp_path / "x", build_compression_bomb(content, content[24:])), "csv")[1]
    assert limit in counts.warnings[0]
    assert 8 * MB < counts.packets * len(content[24:]) < 400 * MB  # of 1,000


def test_trailing_zeros_are_not_parsed_as_packets(tmp_path):
    counts = export_flows(save_capture(tmp_path / "x", build_capture(build_conversation()) + bytes(4096)), "csv")[1]
    assert (counts.packets, counts.repaired_times) == (8, 0)
    assert "damaged; the 8 packets before that were read" in counts.warnings[0]


def test_log_is_read_up_to_decompression_limit(tmp_path):
    notice = b'{"ts":1600000000,"note":"Scan::Port_Scan","src":"10.0.0.1"}\n'
    analysis = analyze(save_capture(tmp_path / "x", build_compression_bomb(notice, b" ")))
    assert "unpacks to over 500 times its size" in analysis.summary["warnings"][0]
    assert [incident.src for incident in analysis.incidents] == ["10.0.0.1"]


@pytest.mark.parametrize(("read", "head"), [(read_table, b"a,b\n"), (read_messages, b'{"hex":"00"}\n')])
def test_oversized_tables_and_messages_are_rejected(read, head, tmp_path):
    with pytest.raises(SensordError, match="unpacks to over 500 times"):
        read(save_capture(tmp_path / "x", build_compression_bomb(head, b" " * 999 + b"\n")))
    with pytest.raises(SensordError, match="a line is over 16 MB long"):
        read(save_capture(tmp_path / "x", head + b"1" * 20 * MB))
    corrupted = gzip.compress(head * 99)[:10] + random.Random(0).randbytes(99)
    with pytest.raises(SensordError, match="unreadable"):
        read(save_capture(tmp_path / "x", corrupted))


@pytest.mark.parametrize("codec", [bz2, gzip])
def test_decompressor_read_ahead_does_not_raise_limit(codec, tmp_path):
    with DecompressedFile(save_capture(tmp_path / "x", codec.compress(b"1,x\n" * MB) * 3000)) as file:
        assert 8 * MB < len(file.readall()) < 18 * MB and "500 times" in file.error
