"""Application records, host names and indicators in every output of the real executable."""

import hashlib
import json
import subprocess
import unicodedata

import jsonschema
import pytest
from zat.log_to_dataframe import LogToDataFrame

from sensord import analyze
from sensord.analyzers.registry import RECORD_TYPES
from tests.conftest import ROOT, SENSORD
from tests.daemon.lab import Subscriber
from tests.identity import traffic
from tests.packets import parse_zeek, save_capture
from tests.waiting import TIMEOUT_SECONDS, read_json_lines

EVENT_TYPES = {"dns", "http", "tls", "fileinfo", "ssh", "dhcp", "krb5", "smb", "dcerpc", "ftp", "smtp"}


def prepare_analysis(directory, packets, config=""):
    """Return the arguments of an analysis of `packets` that raises a notice for each connection."""
    (directory / "plugin.py").write_text(traffic.PLUGIN)
    (directory / "config.toml").write_text(traffic.CONFIG + config)
    options = "--out", directory / "out", "--config", directory / "config.toml", "--plugin", directory / "plugin.py"
    return "analyze", save_capture(directory / "traffic.pcap", packets), *options


def assert_schema_accepts(shared, events):
    validator = jsonschema.Draft7Validator(json.loads((shared / "oracles/suricata/schema.json").read_text()))
    for event in events:
        validator.validate(event)


@pytest.fixture(scope="module")
def secret_run(tmp_path_factory):
    """Return the output directory, and the bytes of the terminal and of ZeroMQ."""
    directory = tmp_path_factory.mktemp("s")
    arguments = prepare_analysis(directory, traffic.build_secret_packets(), f"[zmq]\nwait = {TIMEOUT_SECONDS}\n")
    subscriber = Subscriber(endpoint := f"ipc://{directory}/alerts")
    terminal = subprocess.check_output([*SENSORD, *arguments, "--zmq", endpoint], cwd=ROOT, stderr=subprocess.STDOUT)
    messages = list(iter(lambda: subscriber.receive(0.2), None))
    return directory / "out", {"terminal": terminal, "zeromq": json.dumps(messages).encode()}


def test_planted_secrets_are_in_no_output(secret_run):
    out, streams = secret_run
    outputs = streams | {path.name: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert all(secret in (out.parent / "traffic.pcap").read_bytes() for secret in traffic.SECRET_FORMS[:3])
    for name in "terminal", "zeromq", "http.log", "eve.json", "incidents.jsonl", "report.html":
        assert b"password=REDACTED" in outputs[name], name
    assert [name for name, content in outputs.items() if any(each in content for each in traffic.SECRET_FORMS)] == []


def test_every_application_event_validates_against_suricata_schema(secret_run, shared):
    events = read_json_lines(secret_run[0] / "eve.json")
    assert {event["event_type"] for event in events} == EVENT_TYPES | {"alert", "stats"}
    alerts = [event for event in events if event["event_type"] == "alert" and "app_proto" in event]
    assert {alert["app_proto"] for alert in alerts} == {"http", "tls", "dns"}
    assert_schema_accepts(shared, events)
    transactions = [event[event["event_type"]] for event in events if event["event_type"] in ("http", "tls", "dns")]
    assert all(alert[alert["app_proto"]] in transactions for alert in alerts)


def test_zat_reads_every_log_and_its_rows_join_conn_log(secret_run):
    out = secret_run[0]
    uids = {row["uid"] for row in parse_zeek((out / "conn.log").read_text())}
    for path, record_type in RECORD_TYPES.items():
        assert (out / f"{path}.log").exists() == record_type.is_logged
        if record_type.is_logged:
            frame = LogToDataFrame().create_dataframe(str(out / f"{path}.log"))
            assert len(frame) == len(parse_zeek((out / f"{path}.log").read_text())) > 0
            assert set(frame.get("uid", ())) <= uids
            assert (out / f"{path}.log").stat().st_mode & 0o007 == 0


def test_json_logs_have_the_values_of_tsv_logs(secret_run, sensord, tmp_path):
    def format_cell(value):
        if isinstance(value, list):
            return ",".join(format_cell(item).replace(",", "\\x2c") for item in value) or "(empty)"
        if isinstance(value, str):
            return value.replace("\\", "\\\\").replace('"', "\\x22", value.startswith('"')) or "(empty)"
        return "FT"[value] if isinstance(value, bool) else f"{value:.6f}" if isinstance(value, float) else str(value)

    sensord(*prepare_analysis(tmp_path, traffic.build_secret_packets(), "zeek_json = true\n"))
    for name in (f"{path}.log" for path, record_type in RECORD_TYPES.items() if record_type.is_logged):
        rows = parse_zeek((secret_run[0] / name).read_text())
        expected = [{key: cell for key, cell in row.items() if cell != "-"} for row in rows]
        actual = read_json_lines(tmp_path / "out" / name)
        assert [{key: format_cell(value) for key, value in row.items()} for row in actual] == expected


def test_hostile_names_stay_text(sensord, tmp_path, shared):
    terminal = sensord(*prepare_analysis(tmp_path, traffic.build_hostile_packets())).stdout
    out = tmp_path / "out"
    outputs = {"terminal": terminal} | {path.name: path.read_bytes().decode() for path in out.iterdir()}
    for name in "terminal", "dns.log", "http.log", "ssl.log", "dhcp.log", "eve.json", "hosts.jsonl", "incidents.jsonl":
        assert "<script>x" in outputs[name], name
    assert "<script>x" not in outputs["report.html"] and "&lt;script&gt;x" in outputs["report.html"]
    for name, text in outputs.items():
        unsafe = {character for character in text if unicodedata.category(character) in ("Cc", "Cf", "Zl")}
        assert unsafe <= {"\n", "\t"}, name
    (row,) = parse_zeek(outputs["http.log"])
    assert row["user_agent"] == r'a\x09\x1b[2J\x00\xff\xc3(\xe2\x80\xae\xe2\x80\xa8"\\,<script>x</script>'
    assert (row["referrer"], row["origin"], row["resp_filenames"]) == (r"\x2d", r"\x28empty)", r"a\x2cb")
    assert row["host"].startswith(r"\x23a")
    assert_schema_accepts(shared, read_json_lines(out / "eve.json"))


def test_incidents_name_their_hosts_and_carry_indicators(sensord, tmp_path):
    download = traffic.build_http(b"/a.exe", b"Files.example.org:80", reply_body=traffic.EXECUTABLE)
    login = traffic.Dialogue(traffic.alternate_senders(*traffic.windows.build_kerberos_exchange()), 17, 88)
    packets = traffic.join_dialogues([download, traffic.build_tls(b"c2.example.org"), login], "198.51.100.7")
    sensord(*prepare_analysis(tmp_path, packets))
    incidents = {incident["dst_port"]: incident for incident in read_json_lines(tmp_path / "out/incidents.jsonl")}
    (ssl,) = parse_zeek((tmp_path / "out/ssl.log").read_text())
    indicators = {port: {each["type"]: each["value"] for each in incidents[port]["indicators"]} for port in (80, 443)}
    assert indicators[80] == {
        "ip": "198.51.100.7",
        "domain": "files.example.org",
        "url": "http://Files.example.org:80/a.exe",
        "sha256": hashlib.sha256(traffic.EXECUTABLE).hexdigest(),
    }
    assert indicators[443] == {
        "ip": "198.51.100.7",
        "domain": "c2.example.org",
        "ja3": ssl["ja3"],
        "ja4": ssl["ja4"],
        "certificate": ssl["cert_chain_fps"],
    }
    client = {"ip": "10.0.0.1", "macs": ["02:00:00:00:00:01"], "hostnames": ["DESK7"], "users": ["alice"]}
    assert incidents[443]["hosts"] == [client, {"ip": "198.51.100.7", "server_name": "c2.example.org"}]
    (line,) = read_json_lines(tmp_path / "out/hosts.jsonl")
    assert sorted(line.pop("incidents")) == sorted(incident["id"] for incident in incidents.values())
    assert line == client | {"first_seen": "2020-09-13T12:26:40.000000Z", "last_seen": "2020-09-13T12:26:42.020000Z"}


@pytest.mark.parametrize(("signature", "expected_sender"), [("SQL injection", "client"), ("Exfiltration", "server")])
def test_files_that_the_victim_sends_are_not_indicators(tmp_path, signature, expected_sender):
    files = {sender: traffic.EXECUTABLE + sender.encode() for sender in ("client", "server")}
    exchange = traffic.build_http(b"/files", body=files["client"], reply_body=files["server"])
    capture = save_capture(tmp_path / "traffic.pcap", traffic.join_dialogues([exchange]))
    alert = {"event_type": "alert", "alert": {"signature": signature}}
    endpoints = {"src_ip": "10.0.0.1", "src_port": 40000, "dest_ip": "10.0.0.2", "dest_port": 80, "proto": "TCP"}
    alerts = (alert | endpoints | {"timestamp": f"2020-09-13T12:26:{second}+0000"} for second in (39, 42))
    (tmp_path / "eve.json").write_text("".join(f"{json.dumps(each)}\n" for each in alerts))
    (incident,) = analyze([capture, tmp_path / "eve.json"]).incidents
    hashes = [each.value for each in incident.indicators if each.type == "sha256"]
    assert hashes == [hashlib.sha256(files[expected_sender]).hexdigest()]


def test_dns_tunnel_shows_its_domain_and_no_resolver(sensord):
    incidents = json.loads(sensord("analyze", "pcaps/demo.pcap", "--json").stdout)["incidents"]
    (tunnel,) = (incident for incident in incidents if incident["family"] == "dns_tunnel")
    assert tunnel["indicators"] == [{"type": "domain", "value": "example.net"}]


def test_foreign_dns_log_is_not_replaced(sensord, tmp_path):
    (tmp_path / "dns.log").write_text("#separator \\x09\n")
    assert "dns.log" in sensord("analyze", "pcaps/demo.pcap", "--out", tmp_path, status=1).stderr
    assert (tmp_path / "dns.log").read_text() == "#separator \\x09\n"
