"""Compare the rows with the logs that Zeek writes for the same captures."""

import pytest

from sensord.analyzers.registry import RECORD_TYPES
from tests.analyzers.windows.traffic import analyze_source
from tests.packets import parse_zeek


def parse_value(text, zeek_type):
    if text == "-":
        return None
    if zeek_type in ("time", "interval"):
        return pytest.approx(float(text), abs=2e-6)  # Zeek converts a FILETIME in floating point
    if zeek_type in ("count", "port"):
        return int(text)
    return text == "T" if zeek_type == "bool" else text.replace("\\\\", "\\")


@pytest.mark.parametrize("path", ["kerberos", "ntlm", "dce_rpc", "smb_files", "smb_mapping"])
def test_every_row_agrees_with_zeek(shared, path):
    logs = sorted((shared / "oracles/zeek/application").glob(f"*.{path}.log"))
    columns = [column for column in RECORD_TYPES[path].logged_columns if column.name not in ("ts", "uid")]
    assert logs
    for log in logs:
        [source] = log.parent.glob(log.name.removesuffix(f"{path}.log") + "pcap*")
        expected = [
            {column.name: parse_value(row[column.name], column.zeek_type) for column in columns}
            for row in parse_zeek(log.read_text())
        ]
        rows = analyze_source(source)[0][path]
        assert [{column.name: row[column.name] for column in columns} for row in rows] == expected, log.name
