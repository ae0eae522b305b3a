"""Published tables, and the format variants that spreadsheets write."""

import gzip

import numpy as np
import polars as pl
import pytest

from sensord.errors import SensordError
from sensord.schema.cic_features import CIC
from sensord.training.data import table_reader
from sensord.training.data.table import concatenate_tables
from sensord.training.data.table_reader import read_table

CLEAN = """Src IP,Src Port,Timestamp,Flow Duration,Flow Bytes/s,kind,seen,Label
10.0.0.1,4000,2017-07-03 11:57:51,1.5,Infinity,tcp,2017-07-03,BENIGN
10.0.0.2,4001,2017-07-03 11:57:52,20,3e2,udp,2017-07-04,Web Attack - XSS
10.0.0.3,4002,2017-07-03 11:57:53,,NaN,tcp,2017-07-05,Web Attack - XSS
"""
HEADER, _, BODY = CLEAN.partition("\n")
FORMS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("1.5", "1,5"),
    "tabs": CLEAN.replace(",", "\t"),
    "title and empty rows": "Flows, July\n\n" + CLEAN.replace("BENIGN\n", "BENIGN\n,,,,,,,\n\n"),
    "other case and padding": HEADER.upper().replace(",", ", ") + "\n" + BODY.replace("tcp", " TCP ", 1),
    "other spellings": CLEAN.replace("Bytes/s", "Byts/s")
    .replace("Src Port", "Source Port")
    .replace("BENIGN", "normal."),
    "mangled dashes": CLEAN.replace(" - ", " \ufffd ", 1).replace("k - XSS", "k \x96 xss"),
    "repeated header": CLEAN + HEADER + "\n",
    "repeated column": "".join(f"{line},{line.split(',')[3]}\n" for line in CLEAN.splitlines()),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
}


def read_labelled_table(path):
    return read_table(path).select_labelled_rows(path)


def assert_clean(table):
    assert table.names == ("duration", "byte_rate", "kind=tcp", "kind=udp")
    assert table.values.tolist() == [[1.5, -1, 1, 0], [20, 300, 0, 1], [0, -1, 1, 0]]
    assert table.labels.tolist() == ["benign", "Web Attack - XSS", "Web Attack - XSS"]


@pytest.mark.parametrize("form", FORMS)
def test_format_variants_give_same_table(tmp_path, form):
    (tmp_path / "t.csv").write_bytes(FORMS[form].encode())
    assert_clean(read_labelled_table(tmp_path / "t.csv"))


def test_compressed_and_parquet_files_give_same_table(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    pl.read_csv(CLEAN.encode()).write_parquet(tmp_path / "t.parquet")
    assert_clean(read_labelled_table(tmp_path / "t.csv.gz"))
    assert_clean(read_labelled_table(tmp_path / "t.parquet"))


def test_result_is_independent_of_block_size(tmp_path, monkeypatch):
    monkeypatch.setattr(table_reader, "_BLOCK_CHARACTERS", 100)
    (tmp_path / "t.csv").write_text(CLEAN)
    assert_clean(read_labelled_table(tmp_path / "t.csv"))


def test_header_only_first_block_does_not_end_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr(table_reader, "_BLOCK_CHARACTERS", 10)
    (tmp_path / "t.csv").write_text("first,second,label\n1,2,x\n")
    assert read_labelled_table(tmp_path / "t.csv").values.tolist() == [[1, 2]]


def test_totals_row_is_dropped(tmp_path):
    (tmp_path / "t.csv").write_text("id,size,label\n1,5,1\n2,6,1\nTotal,11,2\n")
    table = read_labelled_table(tmp_path / "t.csv")
    assert (table.labels.tolist(), table.dropped) == (["1", "1"], {"totals row": 1})


def test_dropped_rows_are_counted_by_reason(tmp_path):
    faulty = ["a,b,label", *["1,2,x"] * 3, "1,oops,x", "1,2,x,9", "1,2,", "1,2", "a,b,label"]
    (tmp_path / "t.csv").write_text("\n".join(faulty))
    table = read_labelled_table(tmp_path / "t.csv")
    assert len(table) == 3
    assert table.dropped == {"b is not a number": 1, "too many cells": 1, "no label": 2, "repeated header": 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no rows"),
        (b"a,b,label\n", "no rows"),
        (b"a,b\n1,2\n", "no labels"),
        (b"1,2,x\n", "no header"),
        (b"id,label\n1,x\n", "only identifiers"),
        (b'a,label\n"3,607,565.0",x\n', "thousands separators"),
        (b"a;label\n3.607.565,0;x\n", "thousands separators"),
        (b"a;b;label\n12.345;0,5;x\n", "12.345 may be thousands"),
        (b"a\tb\tlabel\n12,345\t7\tx\n", "12,345 may be thousands"),
        (b"just words\n", "not a table"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN.encode())[:-20], "unreadable"),
    ],
)
def test_parse_error_names_cause(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(SensordError, match=cause):
        read_labelled_table(tmp_path / "t.csv")


def test_concatenation_retains_shared_columns_and_all_categories(tmp_path):
    (tmp_path / "a.csv").write_text("n,extra,kind,label\n1,5,tcp,x\n")
    (tmp_path / "b.csv").write_text("kind,n,label\nudp,2,y\n")
    pooled = concatenate_tables([read_labelled_table(tmp_path / "a.csv"), read_labelled_table(tmp_path / "b.csv")])
    assert (pooled.names, pooled.values.tolist()) == (("n", "kind=tcp", "kind=udp"), [[1, 1, 0], [2, 0, 1]])


def test_text_column_does_not_satisfy_numeric_feature(tmp_path):
    (tmp_path / "t.csv").write_text("n,kind,label\nmany,tcp,x\n")
    assert read_labelled_table(tmp_path / "t.csv").select_features(["kind=udp"]).values.tolist() == [[0]]
    with pytest.raises(SensordError, match="needs: n;"):
        read_labelled_table(tmp_path / "t.csv").select_features(["n", "kind=tcp"])


@pytest.mark.parametrize(
    ("name", "rows", "label", "count"),
    [
        ("cicids2017/parts/thursday_web_attacks.csv.xz", 10180, "Web Attack - XSS", 652),
        ("cicids2017/parts/with_ips_xss.csv.xz", 652, "Web Attack - XSS", 652),
        ("cicids2017/parts/head_monday.csv.xz", 999, "benign", 999),
        ("cicids2017/parts/heartbleed_numbered_columns.csv.xz", 8011, "benign", 8000),
        ("cicids2017-improved/cicids2017_improved_sample.csv.xz", 43419, "Botnet", 736),
        ("cse-cic-ids2018/sql_injection.csv.xz", 286, "benign", 199),
    ],
)
def test_cic_table_features_are_subset_of_meter_features(shared, name, rows, label, count):
    table = read_labelled_table(shared / "datasets" / name)
    assert (len(table), (table.labels == label).sum()) == (rows, count)
    assert len(table.names) >= 75
    assert set(table.names) <= {feature.name for feature in CIC}
    window = table.values[:, table.names.index("fwd_first_window")]
    assert window.max() <= 65535
    assert 29200 in window or 8192 in window
    assert np.isfinite(table.values).all()


@pytest.mark.parametrize(
    ("name", "benign", "columns"),
    [
        ("nsl-kdd/KDDTest+.txt.xz", 9711, 41),
        ("unsw-nb15/UNSW_NB15_testing-set.csv.xz", 37000, 42),
        ("unsw-nb15/raw_part1_rows_0-10k.csv.xz", 9327, 42),
    ],
)
def test_published_tables_have_expected_columns(shared, name, benign, columns):
    table = read_labelled_table(shared / "datasets" / name)
    assert (table.labels == "benign").sum() == benign
    assert len({name.partition("=")[0] for name in table.names}) == columns


@pytest.mark.parametrize(
    "text",
    [
        "a;b;c;kind;label\n12,345;-0,5;1;tcp;caf\u00e9\n",
        "a\tb\tc\tkind\tlabel\n12.345\t-0.5\t1\ttcp\tcafe\u0301\n",
        "a,b,c,kind,label\n12.345,\u22120.5,\uff11,\uff54cp,caf\u00e9\n",
        "a,b,c,kind,label,Label\n12.345,-0.5,1,tcp,NeedManualLabel,caf\u00e9\n",
    ],
)
def test_row_variants_parse_identically(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    table = read_table(tmp_path / "t.csv").table
    assert (table.names, table.labels.tolist()) == (("a", "b", "c", "kind=tcp"), ["caf\u00e9"])
    assert table.values.tolist() == [pytest.approx([12.345, -0.5, 1, 1])]


def test_footer_is_not_parsed_as_row_or_category(tmp_path):
    (tmp_path / "t.csv").write_text("id,a,b,c,kind\n1,1,2,3,tcp\n2,1,2,3,udp\nExported today\n")
    sheet = read_table(tmp_path / "t.csv")
    assert (sheet.table.names[3:], sheet.readable.tolist()) == (("kind=tcp", "kind=udp"), [True, True, False])
