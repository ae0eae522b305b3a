"""All format variants of a manifest list the same captures."""

import pytest

from sensord.errors import SensordError
from sensord.training.data.captures import LabelledCapture, read_manifest
from sensord.training.data.manifests import is_manifest


@pytest.mark.parametrize(
    "text",
    [
        "file\tlabel\tattacker_ips\tbackground\na.pcap\tscan\t10.0.0.1,10.0.0.2\tbenign\n",
        '\ufeff"File","Label","Attacker IPs","Background"\r\na.pcap, scan,"10.0.0.1, 10.0.0.2",Benign\r\n,,,\r\n',
        "Our captures;;;\n\nFILE ;label;attacker_ips;background;\n\na.pcap ;scan;10.0.0.1 10.0.0.2;benign;\n",
    ],
)
def test_manifest_variants_give_same_entries(text, tmp_path):
    (path := tmp_path / "list.csv").write_bytes(text.encode())
    assert is_manifest(path)
    assert read_manifest(path) == [LabelledCapture(tmp_path / "a.pcap", "scan", ("10.0.0.1", "10.0.0.2"), (), True)]


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("", "some rows"),
        ('a.pcap,"port\nscan"', "control character"),
        ("a.pcap,scan,10.0.0.0/8", "line 2: '10.0.0.0/8'"),
        ("a.pcap,scan,10.0.0.1,10.0.0.2", "line 2: the row has more cells"),
        ("a.pcap,scan\n,scan", "line 3: the row names no file"),
    ],
)
def test_manifest_error_reports_line_number(rows, expected_message, tmp_path):
    (path := tmp_path / "list.csv").write_text(f"file,label,attacker_ips\n{rows}\n")
    with pytest.raises(SensordError, match=expected_message):
        read_manifest(path)


def test_feature_table_with_file_column_is_not_a_manifest(tmp_path):
    (path := tmp_path / "flows.csv").write_text(",".join(["File", *(f"feature {n}" for n in range(40)), "Label"]))
    assert not is_manifest(path)
