"""SSH, DHCP, FTP, SMTP and QUIC against Zeek's logs; the industrial protocols and QUIC against tshark."""

import shutil
import subprocess
from collections import Counter

import pytest

from sensord.analyzers.registry import RECORD_TYPES
from tests.analyzers.dialogues import collect_records
from tests.conftest import require_condition
from tests.packets import parse_zeek


def format_row(row, columns):
    """Return the values of `columns` in `row`, ours or Zeek's, in a comparable form."""
    values = []
    for column in columns:
        value = row[column.name]
        if isinstance(value, list):
            value = ",".join(value) or "(empty)"
        text = "-" if value is None else "FT"[value] if isinstance(value, bool) else str(value)
        if column.zeek_type == "interval" and text != "-":
            text = f"{float(text):.6f}"
        if column.zeek_type.startswith("set"):
            text = ",".join(sorted(text.split(",")))
        values.append(text[:39] if column.name == "host_key_fingerprint" else text)  # the baselines have this prefix
    return tuple(values)


@pytest.mark.parametrize(
    ("path", "pattern"),
    [("ssh", "*"), ("dhcp", "*"), ("ftp", "*"), ("smtp", "*"), ("ssl", "quic-*"), ("ssl", "*pop3*")],
)
def test_rows_equal_zeeks(shared, path, pattern):
    logs = sorted((shared / "oracles/zeek/application").glob(f"{pattern}.{path}.log"))
    assert logs
    for log in logs:
        expected = parse_zeek(log.read_text())
        ignored = {"ts", "uid", "uids"}
        if "one-side" in log.name:
            ignored.add("trans_depth")  # Zeek does not count a transaction without a reply
        columns = [
            column for column in RECORD_TYPES[path].logged_columns if column.name in expected[0].keys() - ignored
        ]
        (source,) = log.parent.glob(log.name.removesuffix(f"{path}.log") + "pcap*")
        actual_rows = sorted(format_row(row, columns) for row in collect_records(source)[path])
        assert actual_rows == sorted(format_row(row, columns) for row in expected), log.name


@pytest.mark.parametrize(
    ("name", "path", "columns", "field"),
    [
        (
            "captures-extended/attack/ics_attack/antoine-lemay__modbus_fake_command.pcap.gz",
            "modbus",
            ["tid"],
            "mbtcp.trans_id",
        ),
        ("captures/benign/ndpi__s7comm.pcap", "s7comm", ["pdu_reference"], "s7comm.header.pduref"),
        ("captures/benign/ndpi__dnp3.pcapng", "dnp3", ["request_code", "reply_code"], "dnp3.al.func"),
        ("captures/benign/ndpi__quic_frags_ch_in_multiple_packets.pcapng", "ssl", ["ja3"], "tls.handshake.ja3"),
        ("captures/benign/cisco__quic_reordered_frames.pcap", "ssl", ["ja3"], "tls.handshake.ja3"),
        ("captures/benign/ndpi__quic-27.pcap", "ssl", ["server_name"], "tls.handshake.extensions_server_name"),
        ("captures/benign/ndpi__quic-29.pcap", "ssl", ["ja3"], "tls.handshake.ja3"),
    ],
)
def test_values_equal_tsharks(shared, name, path, columns, field):
    require_condition(shutil.which("tshark"), "needs tshark")
    command = ["tshark", "-r", shared / name, "-Y", "not tcp.analysis.retransmission", "-T", "fields", "-e", field]
    expected = subprocess.run(command, capture_output=True, text=True, check=True).stdout.replace(",", " ").split()
    rows = collect_records(shared / name)[path]
    assert expected
    actual = [str(row[column]) for row in rows for column in columns if row[column] is not None]
    count_values = set if path == "ssl" else Counter  # tshark also reports retransmitted hellos
    assert count_values(actual) == count_values(expected)
