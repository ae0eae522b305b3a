"""Test eve.json, the EVE socket and the Zeek logs with the programs that read them."""

import io
import json
import select
import socket
import subprocess
import threading

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from zat.log_to_dataframe import LogToDataFrame
from zat.zeek_log_reader import ZeekLogReader

from sensord import analyze
from sensord.config import Config, Logs
from sensord.errors import SensordError
from sensord.formats.zeek.log import ZeekLog
from sensord.hooks import Plugin
from sensord.sinks.eve import socket as eve_socket
from sensord.sources.logs.zeek_header import Header
from tests.conftest import ROOT, require_programs
from tests.waiting import TIMEOUT_SECONDS, wait_until

DEMO = ROOT / "pcaps/demo.pcap"
HOSTILE = b'a\tb\nc\r\x1b[2J\x00\xff\xc3(\xe2\x80\xae"\\<script>alert(1)</script>'


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Hostile(Plugin):
    def sensord_init(self):
        self.log_stream("mine", text="string", tags="set[string]").write(text=HOSTILE, tags=[HOSTILE, "a,b"])

    def connection_rejected(self, c):
        self.notice(HOSTILE.decode(errors="surrogateescape"), HOSTILE, conn=c, identifier=1)
        self.notice("Nobody", "about no host", family=HOSTILE.decode("latin-1"))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    analyze(
        DEMO, directory := tmp_path_factory.mktemp("out"), plugins=[Hostile], config=Config(logs=Logs(eve_flows=True))
    )
    return directory


def test_every_event_type_validates_against_suricata_schema(out, shared):
    validator = jsonschema.Draft7Validator(json.loads((shared / "oracles/suricata/schema.json").read_text()))
    lines = read_records(out / "eve.json")
    assert {line["event_type"] for line in lines} == {"alert", "flow", "stats"}
    for line in lines:
        validator.validate(line)
    assert not validator.is_valid(lines[0] | {"extra": 1})


def test_alert_flow_id_references_matching_flow_record(out):
    lines = read_records(out / "eve.json")
    flows = {line["flow_id"]: line for line in lines if line["event_type"] == "flow"}
    alerts = [line for line in lines if line["event_type"] == "alert" and "flow_id" in line]
    assert len(alerts) > 8 and lines[-1]["stats"]["flow"]["total"] == len(flows)
    for alert in alerts:
        for key in "community_id", "src_ip", "src_port", "dest_ip", "dest_port", "proto":
            assert alert[key] == flows[alert["flow_id"]][key]


def test_zat_reads_the_logs_and_they_join_by_uid(out):
    conn, notice = (LogToDataFrame().create_dataframe(str(out / f"{name}.log")) for name in ("conn", "notice"))
    joined = notice.merge(conn, on=["uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "community_id"])
    assert (len(notice), len(joined)) == (6, 5)
    assert {"Sensord::Port_Scan", "Sensord::Nobody"} < {
        row["note"] for row in ZeekLogReader(str(out / "notice.log")).readrows()
    }


def test_json_logs_equal_tsv_logs(out, tmp_path):
    analyze(DEMO, tmp_path, plugins=[Hostile], config=Config(logs=Logs(zeek_json=True)))
    for name in "conn.log", "notice.log":
        header, lines = Header(), (out / name).read_bytes().splitlines()
        for line in lines[:8]:
            header.parse_line(line)
        for line, record in zip(lines[8:-1], read_records(tmp_path / name), strict=True):
            formatters = {bool: lambda value: "FT"[value], float: "{:.6f}".format, list: ",".join}
            assert header.parse_row(line) == {k: formatters.get(type(v), str)(v) for k, v in record.items() if v != []}


def test_notice_log_starts_with_zeeks_columns(out, shared):
    actual, expected = (
        [line for line in path.read_text().splitlines() if line.startswith(("#fields", "#types"))]
        for path in (out / "notice.log", shared / "oracles/zeek/notice/host-only.notice.log")
    )
    assert all(line.startswith(other) for line, other in zip(actual, expected, strict=True))


def test_control_bytes_are_escaped_in_every_file(out):
    for name in "eve.json", "incidents.jsonl", "notice.log", "mine.log", "report.html":
        text = (out / name).read_bytes().decode()
        assert "x1b[2J" in text and text.replace("\n", "").replace("\t", "").isprintable()
    assert "<script>alert" not in (out / "report.html").read_text()


@given(st.text() | st.sampled_from(["-", "(empty)", "#close", "\\x09", '"']))
def test_any_text_round_trips_through_tsv_cell(text):
    ZeekLog(file := io.BytesIO(), "test", [("text", "string"), ("n", "count")]).write_row({"text": text, "n": 1})
    header, (*head, line) = Header(), file.getvalue().decode().splitlines()
    for header_line in head:
        header.parse_line(header_line.encode())
    assert not line.startswith("#") and header.parse_row(line.encode()) == {"n": "1"} | ({"text": text} if text else {})


def create_listener(path):
    server = socket.socket(socket.AF_UNIX)
    server.bind(str(path))
    server.listen()
    server.settimeout(TIMEOUT_SECONDS)
    return server


def test_socket_output_equals_file_output(tmp_path):
    config, received = Config(logs=Logs(eve_flows=True, eve_socket=str(tmp_path / "eve"))), []
    with pytest.raises(SensordError, match="start the program that listens"):
        analyze(DEMO, config=config)
    with create_listener(tmp_path / "eve") as server:
        reader = threading.Thread(target=lambda: received.append(server.accept()[0].makefile("rb").read()))
        reader.start()
        analyze(DEMO, tmp_path / "out", config=config)
        reader.join()
    assert received == [(tmp_path / "out/eve.json").read_bytes()]


def test_live_socket_buffers_without_listener_and_counts_dropped_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(eve_socket, "MAX_BACKLOG", 10)
    sender = eve_socket.EveSocket(str(tmp_path / "eve"), live=True)
    for line in b"one\n", b"two\n", b"three\n":
        sender.write(line)
    with create_listener(tmp_path / "eve") as server:
        sender.close()
        assert (server.accept()[0].makefile("rb").read(), sender.dropped_line_count) == (b"one\ntwo\n", 1)


def parse_alerts(lines):
    return {json.dumps(record["alert"]) for record in map(json.loads, lines.split(b"\n")[:-1]) if "alert" in record}


def test_fever_accepts_and_forwards_alerts(tmp_path):
    require_programs("fever")
    input_socket, output_socket = tmp_path / "in", tmp_path / "out"
    command = [
        "fever",
        "run",
        "--dummy",
        "-i",
        input_socket,
        "-o",
        output_socket,
        "--mgmt-socket",
        tmp_path / "management",
    ]
    analyze(DEMO, tmp_path / "results")
    expected, received = parse_alerts((tmp_path / "results/eve.json").read_bytes()), bytearray()

    def send_and_collect():
        analyze(DEMO, config=Config(logs=Logs(eve_socket=str(input_socket))))
        while select.select([forwarded], [], [], 0.3)[0] and (data := forwarded.recv(1 << 20)):
            received.extend(data)
        return len(parse_alerts(received)) >= len(expected)

    def is_listening():
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(input_socket)) == 0

    with (
        create_listener(output_socket) as server,
        subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as fever,
    ):
        try:
            forwarded = server.accept()[0]
            wait_until(is_listening)
            wait_until(send_and_collect)  # fever drops whatever comes while its forwarder is starting or busy
        finally:
            fever.kill()
    assert parse_alerts(received) == expected != set()
