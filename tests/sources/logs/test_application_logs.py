"""Zeek's application logs and Suricata's events as input."""

import gzip
import json
import random
import subprocess
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sensord import analyze
from sensord.analyzers.registry import RECORD_TYPES
from sensord.capture.stats import CaptureStats
from sensord.config import Config, Logs
from sensord.sources.logs import reorder_buffer
from sensord.sources.logs.conn_source import ConnLogSource
from sensord.sources.logs.eve_records import EveRecordReader
from sensord.sources.logs.files import detect_kind_from_text
from sensord.sources.logs.followed import FollowedLogs
from sensord.sources.logs.zeek_records import ZeekRecordReader
from tests.conftest import ROOT, require_programs
from tests.sources.logs.test_conn_log import ROW, read_rows

UID = "CVvreZ2AGtqjnP3nnl"
COMMON = {"ts": 10.5, "uid": UID, "id.orig_h": "10.0.0.1", "id.orig_p": 5000, "id.resp_h": "10.0.0.2", "id.resp_p": 53}
EVENT = {"timestamp": "2020-01-01T01:00:00.000000+0100", "flow_id": 77, "proto": "UDP"}
EVENT |= {"src_ip": "10.0.0.1", "src_port": 5000, "dest_ip": "10.0.0.2", "dest_port": 53}


def encode_json(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def encode_tsv(row):
    return ("#fields\t" + "\t".join(row) + "\n" + "\t".join(map(str, row.values())) + "\n").encode()


def parse_record(path, content):
    (batch,) = ZeekRecordReader(path, Counter()).read(content)
    return {column.name: batch.get_values(column.name)[0] for column in batch.record_type.columns}


def collect_records(batches):
    records = defaultdict(list)
    for batch in batches:
        records["conn"] += batch.connections["id"].tolist()
        for path, each in batch.application_records.items():
            records[path] += each.to_dicts()
    return records


def read_records(*paths):
    return collect_records(ConnLogSource(paths, Config(), CaptureStats(), Counter()).read_batches())


def assert_subset(record, **expected):
    assert {name: record[name] for name in expected} == expected


@pytest.mark.parametrize("as_json", [False, True])
def test_own_logs_round_trip(tmp_path, as_json):
    config = Config(logs=Logs(zeek_json=as_json))
    analyze(ROOT / "pcaps/demo.pcap", tmp_path / "first", config=config)
    paths = [path for path in (tmp_path / "first").glob("*.log") if path.name != "notice.log"]
    summary = analyze(paths, tmp_path / "second", config=config).summary
    assert {"conn.log", "dns.log", "http.log"} <= {path.name for path in paths} and not summary["warnings"]
    for path in paths:
        assert read_rows(tmp_path / "second" / path.name) == read_rows(path), path.name


def test_zeek_reference_logs_are_detected_and_read(shared):
    paths = [*(shared / "oracles/zeek/application").glob("*.log")]
    paths = [path for path in paths if path.name.split(".")[-2] in RECORD_TYPES]
    for path in paths:
        content, counts = path.read_bytes().replace(b"XXXXXXXXXX.XXXXXX", b"1600000000.5"), Counter()
        kind = path.name.split(".")[-2]
        assert detect_kind_from_text(content) == kind
        assert detect_kind_from_text(content.replace(b"#path", b"#other")) in (kind, "")
        assert sum(map(len, ZeekRecordReader(kind, counts).read(content))) and not counts["unreadable"], path
    assert len(paths) > 20


def test_uid_is_kept_and_joins_records_to_connections(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/conn.log").write_bytes(encode_json(ROW | COMMON))
    (tmp_path / "in/dns.log.gz").write_bytes(gzip.compress(encode_tsv(COMMON | {"query": "a.example"})))
    records = read_records(*(tmp_path / "in").iterdir())
    assert records["conn"] == [records["dns"][0]["connection_id"]]
    analyze(tmp_path / "in", tmp_path / "out")
    assert [read_rows(tmp_path / f"out/{name}.log")[0].split("\t")[1] for name in ("conn", "dns")] == [UID, UID]


def test_incident_has_uid_of_conn_log(tmp_path):
    rows = [
        ROW | {"ts": 1.6e9 + port / 100, "uid": f"CVvreZ2AGtqjnP{port:04}", "id.resp_p": port} for port in range(500)
    ]
    (tmp_path / "conn.log").write_bytes(encode_json(*rows))
    (incident,) = analyze(tmp_path / "conn.log", tmp_path / "out").incidents
    assert incident.uid == rows[incident.connection.resp_p]["uid"]
    assert {row.split("\t")[1] for row in read_rows(tmp_path / "out/notice.log")} <= {row["uid"] for row in rows}


def test_suricata_alert_keeps_its_sid_names_and_fingerprints(tmp_path):
    alert = EVENT | {"event_type": "alert", "alert": {"signature": "ET MALWARE CnC Beacon", "signature_id": 2020001}}
    http = {"http": {"hostname": "Bad.example", "url": "/gate?token=hunter2"}}
    tls = {"tls": {"sni": "tls.example", "ja3": {"hash": "ab" * 16}, "fingerprint": "01:02"}}
    (tmp_path / "eve.json").write_bytes(encode_json(alert | http, alert | tls, alert | {"tls": 1}))
    (incident,) = analyze(tmp_path / "eve.json", tmp_path / "out").incidents
    expected = {"bad.example", "http://Bad.example/gate?token=REDACTED", "tls.example", "ab" * 16, "0102"}
    assert {indicator.value for indicator in incident.indicators} == expected and incident.alerts == 3
    assert '"signature_ids":["2020001"]' in (tmp_path / "out/eve.json").read_text()


def test_absent_columns_are_missing_and_derived_columns_are_filled():
    row = COMMON | {"proto": "udp", "qtype": 1, "rcode": 0, "AA": "T", "answers": r"a\x2cb,10.0.0.9", "TTLs": "60,7.5"}
    record = parse_record("dns", encode_tsv(row | {"query": "-", "qtype_name": "(empty)"}))
    assert_subset(record, query=None, qtype_name="", rtt=None, RD=None, AA=True, query_bytes=None, ip_protocol=17)
    assert_subset(record, answers=["a,b", "10.0.0.9"], TTLs=[60, 7.5], answer_count=2, min_ttl=7, variant=0)
    assert parse_record("dns", encode_json(COMMON | {"TTLs": ["x", 1e3], "answers": []}))["TTLs"] == [1000]


def test_former_files_log_is_oriented():
    row = {"ts": 1, "fuid": "F1", "tx_hosts": "10.0.0.2,10.0.0.3", "rx_hosts": "10.0.0.1", "conn_uids": f"{UID},C2"}
    record = parse_record("files", encode_tsv(row | {"is_orig": "F", "mime_type": "application/x-dosexec"}))
    assert (record["uid"], record["id.orig_h"], record["id.resp_h"]) == (UID, "10.0.0.1", "10.0.0.2")
    assert record["mime_number"] is not None


@given(st.text(max_size=30), st.booleans())
def test_json_text_equals_stored_python_text(text, is_ascii):
    line = json.dumps(COMMON | {"user_agent": text}, ensure_ascii=is_ascii).encode() + b"\n"
    expected = reorder_buffer.RecordBatch.from_dicts(RECORD_TYPES["http"], [{"user_agent": text}])
    assert [parse_record("http", line)["user_agent"]] == expected.get_values("user_agent")


@settings(max_examples=300)
@given(st.integers(0, 300), st.integers(0, 9), st.binary(max_size=6) | st.sampled_from([*map(str.encode, '"\\:{}[],')]))
def test_corrupt_line_is_parsed_or_counted(offset, removed_count, inserted):
    line, counts = json.dumps(COMMON | {"uri": "/?pw=%41\u00e9", "resp_fuids": ["a", "b"]}).encode(), Counter()
    line = b"{" + (line[1:offset] + inserted + line[offset + removed_count :]).replace(b"\n", b"")
    records = [row for batch in ZeekRecordReader("http", counts).read(line + b"\n") for row in batch.to_dicts()]
    assert len(records) == counts["application_records"] and counts.total() == 1


def test_secrets_in_logs_are_in_no_output(tmp_path):
    uri = "/login?user=a%20b&password=hunter2"
    row = COMMON | {"uri": uri, "referrer": "http://a:hunter2@b/?token=hunter2", "password": "hunter2"}
    assert_subset(parse_record("http", encode_tsv(row)), raw_uri=uri.encode(), uri=uri[:-7] + "REDACTED")
    (tmp_path / "http.log").write_bytes(encode_tsv(row))
    (tmp_path / "eve.json").write_bytes(encode_json(EVENT | {"event_type": "http", "http": {"url": uri}}))
    for name in "http.log", "eve.json":
        analyze(tmp_path / name, output_directory := tmp_path / f"out-{name}")
        assert b"REDACTED" in (output_directory / "http.log").read_bytes()
        assert not any(b"hunter2" in path.read_bytes() for path in output_directory.rglob("*") if path.is_file())


def test_x509_log_describes_servers_in_ssl_log(tmp_path):
    (tmp_path / "ssl.log").write_bytes(
        encode_json(COMMON | {"cert_chain_fps": ["aa", "bb"]}, COMMON | {"subject": "B"})
    )
    (tmp_path / "x509.log").write_bytes(encode_json({"ts": 11, "fingerprint": "aa", "certificate.subject": "CN=a"}))
    assert [row["subject"] for row in read_records(*tmp_path.iterdir())["ssl"]] == ["CN=a", "B"]


def test_rotated_unsorted_logs_are_merged_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(reorder_buffer, "MAX_BUFFERED_RECORD_BYTES", 600_000)
    monkeypatch.setattr(reorder_buffer, "ROWS_PER_BATCH", 256)
    monkeypatch.setattr("sensord.sources.logs.files.BLOCK_BYTES", 10_000)
    generator = random.Random(0)
    for hour in range(6):
        for path, row in ("conn", ROW), ("dns", COMMON):
            times = [3600 * hour + 4 * index + generator.uniform(0, 60) for index in range(900)]
            (tmp_path / f"{path}.{5 - hour}.log").write_bytes(
                encode_json(*(row | {"ts": ts, "query": f"{ts:.3f}"} for ts in times))
            )
    source, times, end_time = ConnLogSource([*tmp_path.iterdir()], Config(), CaptureStats(), Counter()), [], 0
    for batch in source.read_batches():
        assert source.flow_count < 3000
        batch_times = [*batch.connections["start"]]
        if dns := batch.application_records.get("dns"):
            assert np.allclose([*map(float, dns.get_values("query"))], dns.get_values("ts"), 0, 1e-3)
            batch_times += [*dns.rows["ts"]]
        assert min(batch_times, default=end_time) >= end_time
        times, end_time = times + batch_times, batch.flows.network_time
    assert len(times) == 2 * 6 * 900


@pytest.mark.parametrize("version", [2, 3])
def test_eve_query_and_response_are_one_record_across_blocks(version):
    question = {"rrname": "A.example", "rrtype": "AAAA"}
    message = {"version": version, "id": 9} | (
        question if version == 2 else {"queries": [question], "rcode": "NOERROR"}
    )
    query = EVENT | {"event_type": "dns", "dns": message | {"type": "query" if version == 2 else "request"}}
    answers = [{"rrname": "x", "ttl": 5, "rdata": "b.example"}, {"rrname": "y", "ttl": 3, "rdata": "::1"}]
    message |= {"type": "answer" if version == 2 else "response", "rcode": "NOERROR", "ra": True, "answers": answers}
    response = query | {"timestamp": "2020-01-01T00:00:00.250000+0000", "dns": message}
    if version == 3:
        response |= {"src_ip": "10.0.0.2", "src_port": 53, "dest_ip": "10.0.0.1", "dest_port": 5000}
    reader = EveRecordReader(Counter(), ())
    batches = [*reader.read(encode_json(query, query | {"flow_id": 78})), *reader.read(encode_json(response))]
    answered, unanswered = (row for batch in [*batches, *reader.flush()] for row in batch.to_dicts())
    assert_subset(answered, ts=1577836800, rtt=0.25, query="a.example", qtype=28, rcode=0, RA=True, AA=False)
    assert_subset(answered, answers=["b.example", "::1"], min_ttl=3, connection_id=77, **{"id.resp_p": 53})
    assert_subset(unanswered, connection_id=78, rcode=None, answers=None)


def test_eve_tls_and_fileinfo_become_ssl_x509_and_files_records():
    tls = {"sni": "a.example", "version": "TLS 1.2", "subject": "O=A, Inc., CN=a.example", "fingerprint": "0a:0b"}
    download = {"src_ip": "10.0.0.2", "src_port": 80, "dest_ip": "10.0.0.1", "dest_port": 5000, "app_proto": "http"}
    hello = EVENT | {"event_type": "tls", "tls": tls | {"notafter": "2020-01-01T00:00:00"}}
    events = hello, hello, EVENT | download | {"event_type": "fileinfo", "fileinfo": {"sha256": "ab", "size": 9}}
    batches = EveRecordReader(Counter(), ()).read(encode_json(*events))
    records = {batch.record_type.path: batch.to_dicts() for batch in batches}
    (certificate,), (file,) = records["x509"], records["files"]
    assert_subset(records["ssl"][1], version="TLSv12", version_number=0x303, subject=r"CN=a.example,O=A\, Inc.")
    assert (certificate["sha1"], certificate["certificate.not_valid_after"]) == ("0a0b", 1577836800)
    assert_subset(file, sha256="ab", seen_bytes=9, is_orig=False, source="HTTP", **{"id.orig_h": "10.0.0.1"})


def test_suricata_events_agree_with_packets(tmp_path):
    require_programs("suricata")
    types = "[flow, dns, {http: {extended: yes}}, {tls: {extended: yes}}, files]"
    (tmp_path / "suricata.yaml").write_text(
        f"%YAML 1.1\n---\noutputs:\n  - eve-log: {{enabled: yes, filename: eve.json, types: {types}}}\n"
    )
    capture = ROOT / "pcaps/demo.pcap"
    arguments = ["-c", tmp_path / "suricata.yaml", "-r", capture, "-l", tmp_path, "-k", "none", "--runmode", "single"]
    subprocess.run(["suricata", *arguments], check=True, capture_output=True)
    analysis = analyze(tmp_path / "eve.json", tmp_path / "events")
    assert {"port_scan", "syn_flood", "brute_force"} <= {incident.family for incident in analysis.incidents}
    assert "unreadable" not in analysis.summary["logs"]
    analyze(capture, tmp_path / "packets")
    actual, expected = (read_records(*(tmp_path / name).glob("[cdhs]*.log")) for name in ("events", "packets"))
    compared = {"dns": ("query", "qtype", "rcode"), "http": ("host", "uri", "method"), "ssl": ("server_name",)}
    for path, names in compared.items():
        actual_rows, expected_rows = (
            Counter(
                tuple(row[name] for name in ("id.orig_h", "id.orig_p", *names))
                for row in records[path]
                if row["id.resp_p"] in (53, 80, 443) and row[names[0]]
            )
            for records in (actual, expected)
        )
        # Suricata logs only some of this capture's HTTP and TLS transactions.
        assert actual_rows and actual_rows <= expected_rows, (path, actual_rows - expected_rows)
        assert path != "dns" or actual_rows.total() >= 0.95 * expected_rows.total(), path
        assert {row["connection_id"] for row in actual[path]} <= set(actual["conn"])


def test_followed_logs_give_records_and_zeek_takes_precedence_over_eve(tmp_path):
    paths, counts = [tmp_path / "dns.log", tmp_path / "eve.json"], Counter()
    source = FollowedLogs(paths, Config(), counts, {})
    paths[0].write_bytes(encode_tsv(COMMON | {"query": "a.example"}))
    events = {"event_type": "dns", "dns": {"type": "answer"}}, {"event_type": "tls", "tls": {"sni": "b.example"}}
    paths[1].write_bytes(encode_json(*(EVENT | event for event in events)))
    source.poll_logs()
    source.close()
    records = collect_records(source.read_batches())
    assert [row["query"] for row in records["dns"]] == ["a.example"] and records["ssl"][0]["server_name"] == "b.example"
    assert +counts == {"application_records": 2, "other_records": 1}
