"""conn.log in place of packets."""

import gzip
import json
import re
import shutil
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone
from ipaddress import ip_address

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sensord import analyze
from sensord.capture.addresses import to_halves
from sensord.capture.times import from_datetime
from sensord.config import Config, Logs
from sensord.detect.model import Model
from sensord.errors import SensordError
from sensord.sources.logs import conn_source, reorder_buffer
from sensord.sources.logs.conn_flows import FEATURES, convert_to_flows
from sensord.sources.logs.conn_rows import ConnReader
from tests.conftest import ROOT

DEMO = ROOT / "pcaps/demo.pcap"
ROW = {"ts": 1.0, "id.orig_h": "10.0.0.1", "id.orig_p": 1, "id.resp_h": "10.0.0.2", "id.resp_p": 2, "proto": "tcp"}
ROW |= {"conn_state": "S0", "history": "S", "orig_pkts": 1, "orig_ip_bytes": 60, "resp_pkts": 0, "resp_ip_bytes": 0}


def parse_row(**changes):
    rows = np.concatenate([*ConnReader("log", Counter()).read(json.dumps(ROW | changes).encode() + b"\n")])
    return rows[0] if len(rows) else None


def read_rows(path):
    return sorted(line for line in path.read_text().splitlines() if not line.startswith("#"))


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    analyze(DEMO, folder / "tsv")
    analyze(DEMO, folder / "json", config=Config(logs=Logs(zeek_json=True)))
    return folder / "tsv/conn.log", folder / "json/conn.log"


@settings(max_examples=400)
@given(
    st.ip_addresses().flatmap(lambda address: st.sampled_from([str(address), address.exploded.upper()]))
    | st.lists(st.sampled_from([":", ":", "::", "1", "abc", "12345", "g", "1.2.3.4", ".", "256"]), max_size=16).map(
        "".join
    )
)
def test_address_parser_matches_ipaddress_module(text):
    try:
        expected = to_halves(str(ip_address(text)))
    except ValueError:
        expected = None
    row = parse_row(**{"id.orig_h": text})
    assert (None if row is None else row["hosts"][0].item()) == expected


@given(st.datetimes(datetime(2002, 1, 1), datetime(2200, 1, 1), timezones=st.just(UTC)), st.integers(-700, 800))
def test_all_timestamp_formats_parse_to_same_value(time, minutes):
    micros, zoned = from_datetime(time), time.astimezone(timezone(timedelta(minutes=minutes)))
    for spelling in f"{micros // 10**6}.{micros % 10**6:06}", f"{time:%Y-%m-%dT%H:%M:%S.%fZ}", zoned.isoformat():
        assert parse_row(ts=spelling)["start"] == micros
    assert parse_row(ts=micros // 1000)["start"] == micros // 1000 * 1000


@given(st.floats(0, 1e6))
def test_durations_may_have_exponents(seconds):
    assert abs(parse_row(duration=seconds)["duration"] - seconds * 1e6) <= 0.501


@pytest.mark.parametrize("fields", [{"ts": "9999-12-99T00:00:00Z"}, {"ts": 1.6e9, "duration": 9.99e10}])
def test_row_with_out_of_range_end_time_is_unreadable(fields):
    assert parse_row(**fields) is None


@settings(max_examples=300)
@given(st.integers(0, 250), st.integers(0, 9), st.binary(max_size=6) | st.sampled_from([b'"', b"\\", b":", b"{"]))
def test_corrupt_line_is_parsed_or_counted(at, cut, junk):
    line, counts = json.dumps(ROW).encode(), Counter()
    line = b"{" + (line[1:at] + junk + line[at + cut :]).replace(b"\n", b"")
    assert sum(map(len, ConnReader("log", counts).read(line + b"\n"))) == counts["connections"]
    assert counts.total() == 1


def test_attacks_are_detected_and_rows_round_trip(logs, tmp_path):
    analysis = analyze(logs[0], tmp_path)
    assert {"port_scan", "syn_flood", "brute_force"} <= {incident.family for incident in analysis.incidents}
    assert read_rows(tmp_path / "conn.log") == read_rows(logs[0])
    assert set(Model.load(conn_source.BUNDLED_MODEL_DIRECTORY).features) <= set(FEATURES)


def test_beacon_is_detected(tmp_path):
    beacon = ROW | {"id.resp_h": "203.0.113.9", "id.resp_p": 8443, "conn_state": "SF", "history": "ShADadFf"}
    beacon |= {"duration": 0.21, "orig_bytes": 310, "resp_bytes": 120, "orig_pkts": 6, "resp_pkts": 5}
    beacon |= {"orig_ip_bytes": 630, "resp_ip_bytes": 388}
    rows = (beacon | {"ts": 1.6e9 + 30 * n + n * 7 % 5 / 10, "id.orig_p": 50000 + n} for n in range(120))
    (tmp_path / "conn.log").write_text("\n".join(map(json.dumps, rows)))
    assert [(incident.family, incident.src) for incident in analyze(tmp_path / "conn.log").incidents] == [
        ("botnet_c2", "10.0.0.1")
    ]


def test_file_format_variants_give_same_result(logs, tmp_path):
    tsv, as_json = (path.read_bytes() for path in logs)
    lines = tsv.splitlines(keepends=True)
    variants = {
        "json": [as_json],
        "gzipped": [gzip.compress(tsv)],
        "windows": [b"\xef\xbb\xbf" + tsv.replace(b"\n", b"\r\n\r\n")],
        "bars": [tsv.replace(b"\t", b"|").replace(b"\\x09", b"|")],
        "nested": [re.sub(rb'("id.orig_h".*?),"proto"', rb'"id": {\1}, "proto"', as_json).replace(b'"id.', b'"')],
        "rotated": [b"".join(lines[:8] + lines[1000:]), b"".join(lines[:1000])],
        "joined": [b"".join(lines[:1000] + lines[:8] + lines[1000:])],
    }
    expected = analyze(logs[0]).incidents
    for name, files in variants.items():
        (tmp_path / name).mkdir()
        for number, content in enumerate(files):
            (tmp_path / name / str(number)).write_bytes(content)
        analysis = analyze(tmp_path / name)
        assert (analysis.incidents, analysis.summary["warnings"]) == (expected, []), name


def test_input_directory_may_contain_other_logs_and_results(logs, tmp_path):
    shutil.copytree(logs[0].parent, tmp_path / "day", ignore=shutil.ignore_patterns(".*"))
    (tmp_path / "day/dns.log").write_text("#separator \\x09\n#fields\tts\tquery\n1.0\texample.org\n")
    analysis = analyze(tmp_path / "day")
    other_logs = [path for path in logs[0].parent.glob("*.log") if path.name != "dns.log"]
    assert analysis.incidents == analyze(other_logs).incidents and "left out" in analysis.summary["warnings"][0]


def test_rows_delayed_beyond_reorder_buffer_are_counted(logs, monkeypatch, tmp_path):
    monkeypatch.setattr(reorder_buffer, "MAX_BUFFERED_ROWS", 100)
    monkeypatch.setattr("sensord.sources.logs.files.BLOCK_BYTES", 10_000)
    assert {"port_scan", "syn_flood"} <= {incident.family for incident in analyze(logs[0], tmp_path).incidents}
    assert read_rows(tmp_path / "conn.log") == read_rows(logs[0])


def test_invalid_logs_are_counted_or_rejected(logs, tmp_path):
    (tmp_path / "cut.log").write_bytes(logs[0].read_bytes()[:-100])
    assert analyze(tmp_path / "cut.log").summary["logs"]["unreadable"] == 1
    (tmp_path / "cut.gz").write_bytes(gzip.compress(logs[0].read_bytes())[:-2000])
    assert "unreadable" in analyze(tmp_path / "cut.gz").summary["warnings"][0]
    for path, message in zip(logs, ("lacks the columns orig_pkts", "no line has the fields"), strict=True):
        (tmp_path / "lacking.log").write_text(path.read_text().replace("orig_pkts", "other"))
        with pytest.raises(SensordError, match=message):
            analyze(tmp_path / "lacking.log")


def test_zeek_reference_logs_round_trip(shared, tmp_path):
    expected = Counter()
    kept = "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "conn_state", "orig_pkts", "resp_ip_bytes"

    def split_cells(text):
        names = re.search("#fields\t(.*)", text)[1].split("\t")
        rows = (dict(zip(names, line.split("\t"), strict=True)) for line in text.splitlines() if line[0] != "#")
        return Counter(tuple(row[name] for name in kept) for row in rows)

    (tmp_path / "in").mkdir()
    for path in (shared / "oracles/zeek/conn").glob("*.conn.log"):
        (tmp_path / "in" / path.name).write_text(text := path.read_text().replace("XXXXXXXXXX.XXXXXX", "1600000000.5"))
        expected += split_cells(text)
    analyze(tmp_path / "in", tmp_path / "out")
    assert expected.total() > 200 and split_cells((tmp_path / "out/conn.log").read_text()) == expected


@pytest.mark.parametrize(
    ("kind", "sent", "received", "actor"), [(8, 3, 3, 0), (0, 3, 2, 1), (0, 3, 0, 0), (8, 0, 3, 1)]
)
def test_icmp_initiator_is_echo_request_sender(kind, sent, received, actor):
    row = parse_row(proto="icmp", orig_pkts=sent, resp_pkts=received, **{"id.orig_p": kind, "id.resp_p": 8 - kind})
    assert convert_to_flows(np.array([row]), 0)[0]["connection"]["initiator"].tolist() == [actor]


def test_bare_header_and_floats_parse_and_json_array_is_rejected(logs, tmp_path):
    expected, lines = analyze(logs[0]).incidents, logs[0].read_text().splitlines(keepends=True)
    (tmp_path / "bare").write_text("".join([lines[6].removeprefix("#fields\t"), *lines[8:-1]]))
    assert analyze(tmp_path / "bare").incidents == expected
    assert parse_row(**{"id.resp_p": 2.0, "orig_pkts": 1.0})["counts"].tolist() == parse_row()["counts"].tolist()
    assert parse_row(orig_pkts=1.5) is None
    (tmp_path / "array").write_text(json.dumps([ROW], indent=1))
    with pytest.raises(SensordError, match="a record a line"):
        analyze(tmp_path / "array")
