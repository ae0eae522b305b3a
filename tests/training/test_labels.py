"""Public tables: secondary label columns, spellings of benign, labelled Zeek logs and hexadecimal ports."""

import json
from collections import Counter

import pytest

from sensord.errors import SensordError
from sensord.training.data import table_reader
from sensord.training.data.labels import get_class_name
from sensord.training.data.table_reader import read_table
from sensord.training.inputs import TrainingInputs


@pytest.fixture
def write_table(tmp_path):
    def write_columns(**columns):
        columns = {"size": [10, 20, 30, 40]} | columns
        rows = [columns, *zip(*columns.values(), strict=True)]
        (tmp_path / "table.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return tmp_path / "table.csv"

    return write_columns


@pytest.mark.parametrize(
    ("name", "values", "attack_classes"),
    [
        ("type", ["normal", "normal", "DoS", "scan"], ["DoS", "scan"]),
        ("remark", ["Benign", "Benign", "DoS", "scan"], ["DoS", "scan"]),
        ("detailed-label", ["-", "-", "DoS", "-"], ["DoS", "1"]),
        ("subcategory", ["Normal", "Normal", "TCP", "UDP"], ["TCP", "UDP"]),
        ("family", ["", "", "Mirai", "Okiru"], ["Mirai", "Okiru"]),
        ("type", [3, 3, 1, 2], ["1", "1"]),
        ("is_attack", [0, 0, 1, 1], ["1", "1"]),
        ("malicious", [False, False, True, True], ["1", "1"]),
    ],
)
def test_secondary_label_is_never_a_feature(write_table, name, values, attack_classes):
    parsed = read_table(write_table(label=[0, 0, 1, 1], **{name: values}))
    assert (parsed.table.names, parsed.ignored) == (("size",), [name.replace("-", "_")])
    assert parsed.table.labels.tolist() == ["benign", "benign", *attack_classes]


def test_explicit_label_column_is_not_refined(write_table):
    table = read_table(write_table(label=[0, 0, 1, 1], type=["normal", "normal", "a", "b"]), "label").table
    assert (table.names, table.labels.tolist()) == (("size",), ["benign", "benign", "1", "1"])


def test_features_that_resemble_labels_are_kept(write_table):
    path = write_table(type=[8, 0, 8, 3], flow_label=[5, 7, 0, 0], state=["SF", "SF", "S0", "S0"], label=[0, 0, 1, 1])
    messages = []
    (table,) = TrainingInputs([path], progress=messages.append).read_tables()
    assert table.names == ("size", "type", "flow_label", "state=s0", "state=sf")
    assert "is a feature: state; remove any that is a label" in messages[-1]


def test_columns_of_a_stored_model_are_kept(write_table):
    path = write_table(type=["normal", "normal", "a", "a"], is_attack=[0, 0, 1, 1], label=[0, 0, 1, 1])
    names = read_table(path, model_features=["size", "is_attack", "type=a"]).table.names
    assert names == ("size", "is_attack", "type=a", "type=normal")


@pytest.mark.parametrize(
    ("expected", "labels"),
    [
        ("benign", ["BenignTraffic", "Normal Traffic", "legitimate", "Non-Attack", "False", "0.0", "Benign_DNS"]),
        ("benign", ["flow=From-Normal-V42-Grill", "flow=To-Normal-V42-UDP-NTP-server"]),
        ("Botnet", ["flow=From-Botnet-V42-TCP-Attempt", "flow=From-Botnet-V42-UDP-DNS"]),
        ("", ["flow=Background-UDP-Established", "flow=To-Background-CVUT-Proxy", "-", "(empty)"]),
        (None, ["abnormal", "Not normal", "non-benign", "Normalizer", "Cleanup", "-1"]),
    ],
)
def test_label_spellings(expected, labels):
    assert [get_class_name(label) for label in labels] == (labels if expected is None else [expected] * len(labels))


@pytest.mark.parametrize(
    ("labels", "patterns", "expected"),
    [
        (["Web", "VoIP-1", "voip-2", "dos"], ["web", "voip-*"], ["benign", "benign", "benign", "dos"]),
        ([1, 1, 0, 0], ["1"], ["benign", "benign", "0", "0"]),
        (["ok[1]", "normal", "a", "a"], ["ok[1]"], ["benign", "benign", "a", "a"]),
    ],
)
def test_benign_labels_option(write_table, labels, patterns, expected):
    assert (
        TrainingInputs([write_table(label=labels)], benign_labels=patterns).read_tables()[0].labels.tolist() == expected
    )


def test_errors_list_the_labels(write_table, tmp_path, sensord):
    path = write_table(label=["web", "web", "web", "dos"])
    with pytest.raises(SensordError, match=r"--benign-label\. The labels are: web, dos"):
        TrainingInputs([path]).train_model()
    error = sensord("train", path, "--model", tmp_path / "model", "--benign-label", "wbe", status=1).stderr
    assert "'wbe' matches no label. The labels are: dos, web" in error


def test_hexadecimal_ports_are_numbers(write_table):
    table = read_table(write_table(dport=["0x0044", "0XAC52", "0xff", 80], label=[0, 0, 1, 1])).table
    assert (table.values[:, 1].tolist(), table.dropped) == ([68, 44114, 255, 80], {})


@pytest.mark.parametrize("block_size", [150, 1 << 20])
@pytest.mark.parametrize("label_separator", ["\t", "   "])
def test_labelled_zeek_log(tmp_path, monkeypatch, label_separator, block_size):
    monkeypatch.setattr(table_reader, "_BLOCK_CHARACTERS", block_size)
    log = (
        "#separator \\x09\n#path\tconn\n#fields\tts\tid.orig_h\tduration\tservice|label|detailed-label\n"
        "#types\ttime\taddr\tinterval\tstring|string|string\n"
        "1.5\t10.0.0.1\t1.250\tquic,ssl|Benign|-\n"
        "2.5\t10.0.0.2\t-\t(empty)|Malicious|C&C\n"
        "#close\t2026-01-01-10-00-00\n"
    ).replace("|", label_separator)
    path = tmp_path / "conn.log.labeled"
    path.write_text(log * 2)
    table = read_table(path).select_labelled_rows(path)
    assert (table.names, table.dropped) == (("duration", "service=-", "service=quic,ssl"), {})
    assert (table.values.tolist(), table.labels.tolist()) == ([[1.25, 0, 1], [0, 1, 0]] * 2, ["benign", "C&C"] * 2)
    path.write_text(log + log.replace("duration", "orig_bytes"))
    with pytest.raises(SensordError, match="different columns"):
        read_table(path)


@pytest.mark.parametrize("name", ["benign_label_alias/input.binetflow", "labeled_zeek_log/conn.log.labeled"])
def test_reference_tables_have_200_rows_of_each_class(shared, name):
    (table,) = TrainingInputs([shared / "cases" / name]).read_tables()
    assert (Counter((table.labels == "benign").tolist()), +table.dropped) == ({True: 200, False: 200}, {})
    assert not any("label" in feature for feature in table.names)


def test_reference_model_classifies_a_table_without_either_label(shared, tmp_path, sensord):
    case_directory = shared / "cases/label_leakage"
    model = json.loads(sensord("train", case_directory / "train.csv", "--model", tmp_path, "--json").stdout)
    assert model["classes"] == ["benign", "dos", "scanning"]
    assert not any(feature.startswith("type") for feature in model["features"])
    predictions = sensord("classify", case_directory / "unlabeled.csv", "--model", tmp_path).stdout.splitlines()[1:]
    assert Counter(line.startswith("benign") for line in predictions) == {True: 200, False: 200}
