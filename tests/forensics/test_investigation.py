"""`hunt`, `inspect` by host and domain, `indicators` and the frames, on the generated infection."""

import hashlib
import json
import re
import shutil
import subprocess
from collections import Counter
from datetime import datetime, timedelta

import polars as pl
import pytest
import stix2
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import sensord
from pcaps.infection import CONTROL_DOMAIN, DOWNLOAD_DOMAIN, EXECUTABLE, HOST_NAME, POPULAR_SITES, USER
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.cli import app
from sensord.config import Config, Logs
from sensord.daemon.state import DETECTORS_FILE
from sensord.engine.sink import Sink
from sensord.formats.zeek.application_logs import ApplicationLog
from sensord.formats.zeek.frames import scan_logs
from sensord.hunting.exports import FORMATTERS
from sensord.hunting.groups import EARLY_FACTOR, MAX_TEXT_BYTES, RecordGroups
from sensord.hunting.indicators import collect_indicators
from sensord.incidents.incident import Indicator
from sensord.storage.tensor_file import write_sections
from tests.analyzers.windows import traffic
from tests.conftest import ROOT, require_programs
from tests.packets import START, Packet, build_conversation, save_capture

INFECTION, VICTIM = ROOT / "pcaps/infection.pcap", "192.168.10.21"
URL, DIGEST = f"http://{DOWNLOAD_DOMAIN}/docs/invoice_0412.jpg", hashlib.sha256(EXECUTABLE).hexdigest()


class StateWriter(Sink):
    """Saves the channel detector as the daemon does."""

    def __init__(self, directory):
        self.path = directory / DETECTORS_FILE

    def end_capture_point(self, point):
        self.path.parent.mkdir(parents=True)
        write_sections(self.path, {"channels": point.channel_detector.save_state()})


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("infection")
    sensord.analyze(INFECTION, directory / "out", parquet=True, sinks=[StateWriter(directory / "daemon/state")])
    return sensord.load_results(directory / "out")


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def hunt_rows(*arguments):
    return [json.loads(line) for line in run_command("hunt", "--json", *arguments).splitlines()]


def test_hunt_ranks_infection_above_channels_below_threshold(results, sensord):
    beacon, download, *others = map(json.loads, sensord("hunt", results.directory, "--json").stdout.splitlines())
    assert [beacon[key] for key in ("src", "server_name", "dst_port")] == [VICTIM, CONTROL_DOMAIN, 8443]
    assert beacon["incident"] == download["incident"] == results.incidents[0].id
    assert beacon["interval"] == pytest.approx(30, abs=3) and beacon["dst"] in beacon["evidence"][0]["text"]
    assert {*POPULAR_SITES} <= {row["server_name"] for row in others if not row["incident"] and row["evidence"]}
    scores = [row["score"] for row in (beacon, download, *others)]
    assert scores == sorted(scores, reverse=True)


def test_hunt_gives_same_channels_for_capture_results_logs_and_state(results):
    def list_scores(rows):
        return sorted((row["src"], row["dst"], row["dst_port"], row["score"]) for row in rows)

    expected = hunt_rows(results.directory)
    assert hunt_rows(INFECTION) == expected
    assert list_scores(hunt_rows(results.directory.with_name("daemon"))) == list_scores(expected)
    assert hunt_rows(*results.directory.glob("*.log"))[0]["server_name"] == CONTROL_DOMAIN


def test_hunt_reads_results_of_first_release():
    assert {row["src"] for row in hunt_rows(ROOT / "tests/formats/format_1/results")} <= {"198.18.4.26"}


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ("beacons", CONTROL_DOMAIN),
        ("rare-servers", DOWNLOAD_DOMAIN),
        ("executables", DIGEST),
        ("dns-zones", "wikipedia.org (popular)"),
        ("fingerprints", "ja4"),
        ("long-connections", "www."),
    ],
)
def test_hunt_view_lists_expected_value(results, view, expected):
    assert expected in run_command("hunt", results.directory, "--view", view)


def test_hunt_counts_uploads_and_distinct_names(tmp_path):
    query = bytes.fromhex("000101000001000000000000") + b"\3%03d\7example\3com\0\0\1\0\1"
    packets = [Packet(n, sport=2000 + n, dport=53, protocol=17, payload=query % (n % 7)) for n in range(20)]
    packets += build_conversation(30, request=b"\x80" * 12_000, reply=b"\x81", dport=7000)
    save_capture(tmp_path / "a.pcap", packets)
    views = sensord.hunt(tmp_path / "a.pcap")
    assert [(zone.domain, zone.names, zone.queries) for zone in views.dns_zones] == [("example.com", 7, 20)]
    assert [(row.dst_port, row.bytes_sent) for row in views.uploads] == [(7000, 12_000)]


@pytest.mark.parametrize(("content", "message"), [("{", "damaged"), ('{"format": 2}', "newer release")])
def test_hunt_rejects_unreadable_views(tmp_path, content, message):
    (tmp_path / "hunt.json").write_text(content)
    with pytest.raises(sensord.SensordError, match=message):
        sensord.hunt(tmp_path)


def test_inspect_host_gives_identity_then_events_in_order(results):
    lines = run_command("inspect", results.directory, VICTIM).splitlines()
    assert HOST_NAME in lines[0] and USER in lines[0]
    steps = "dhcp", "kerberos", f"A {DOWNLOAD_DOMAIN}", "invoice_0412.jpg", DIGEST, f"A {CONTROL_DOMAIN}"
    positions = [next(index for index, line in enumerate(lines) if step in line) for step in steps]
    assert positions == sorted(positions)
    for target in HOST_NAME.lower(), USER, results.incidents[0].hosts[0].macs[0].upper():
        assert results.trace_activity(target).addresses == [VICTIM]
    merged, repeated = (results.trace_activity(VICTIM, keep_repeats=each).events for each in (False, True))
    assert len(merged) < len(repeated) == merged["count"].sum()


def test_inspect_domain_gives_clients_and_packets(results, tmp_path):
    target = f"hxxps://{CONTROL_DOMAIN.upper().replace('.', '[.]')}/path"
    shown = json.loads(run_command("inspect", results.directory, target, "--json", "--pcap", tmp_path / "a.pcap"))
    connections = results.read_records("conn").filter(pl.col("id.resp_p") == 8443)
    assert shown["addresses"] == [connections["id.resp_h"][0]] and shown["hosts"][0]["users"] == [USER]
    assert sorted(event["log"] for event in shown["events"]) == ["conn", "dns", "incident", "ssl"]
    assert shown["packets_written"] == (connections["orig_pkts"] + connections["resp_pkts"]).sum()
    with pytest.raises(sensord.SensordError, match="no host or domain"):
        results.trace_activity(CONTROL_DOMAIN[1:])


def test_incident_packets_include_download_before_alert(results, tmp_path):
    sensord.inspect(results.directory, results.incidents[0].id).write_packets(tmp_path / "a.pcap")
    content = (tmp_path / "a.pcap").read_bytes()
    assert b"GET /docs/invoice_0412.jpg" in content and CONTROL_DOMAIN.encode() in content
    assert POPULAR_SITES[0].encode() not in content


@pytest.mark.parametrize("output_format", ["plain", "zeek"])
def test_intel_plugin_matches_exported_indicators(results, tmp_path, output_format):
    (tmp_path / "intel").write_text(run_command("indicators", results.directory, "--format", output_format))
    trial = sensord.try_plugin("intel", INFECTION, files=[str(tmp_path / "intel")])
    expected = {each.value.removeprefix("http://") for each in results.list_indicators()}
    assert {row["seen.indicator"] for row in trial.logs["intel"]} == expected >= {CONTROL_DOMAIN, DIGEST, URL[7:]}
    assert {row["id.orig_h"] for row in trial.logs["intel"]} == {VICTIM}


def collect_values(results, **values):
    indicators = [Indicator(name, value) for name, members in values.items() for value in members]
    return collect_indicators([replace(results.incidents[0], indicators=indicators)], ["203.0.113.9"])


def test_popular_and_shared_services_are_excluded(results):
    exported = {"domain": ["a1b2c3.duckdns.org", "a1b2c3.github.io"], "ip": ["203.0.113.8"], "url": [URL]}
    excluded = {
        "domain": ["duckdns.org", "github.io", "raw.github.com", "api.ipify.org", "intranet"],
        "ip": ["10.1.1.1", "8.8.8.8", "104.16.0.1", "2606:4700::1", "17.253.144.10", "203.0.113.9"],
        "url": ["http://user@WWW.Google.com:8080/a.exe"],
    }
    assert not any(each.exclusion for each in collect_values(results, **exported))
    assert all(each.exclusion for each in collect_values(results, **excluded))
    assert {each.type for each in results.list_indicators(keep_shared=True) if each.exclusion} == {"ja3", "ja4"}


def test_fingerprints_are_exported_only_on_request(results, tmp_path):
    """A daemon's directory has no record of the fingerprints that were used with popular services."""
    shutil.copy(results.directory / "incidents.jsonl", tmp_path)
    fingerprints = {each.value for each in results.incidents[0].indicators if each.type in ("ja3", "ja4")}
    default, requested = ({*run_command("indicators", tmp_path, *each).split()} for each in ([], ["--fingerprints"]))
    assert len(fingerprints) == 2 and requested - default == fingerprints
    assert fingerprints <= {*sensord.load_results(tmp_path).export_indicators(include_fingerprints=True).split()}
    assert fingerprints.isdisjoint(results.export_indicators(include_fingerprints=True).split())


def test_zeek_intel_lists_certificate_as_file_hash_too(results):
    rows = FORMATTERS["zeek"](collect_values(results, certificate=[DIGEST])).splitlines()[1:]
    assert [row.split("\t")[:2] for row in rows] == [[DIGEST, "Intel::CERT_HASH"], [DIGEST, "Intel::FILE_HASH"]]


def test_exports_keep_hostile_value_in_one_field(results):
    indicators = results.list_indicators(keep_shared=True)
    indicators += collect_values(results, url=["http://a1b2c3.net/']\t\\\n\u202e x"], ip=["2001:db8::1"])
    assert len(FORMATTERS["plain"](indicators).split()) == len(indicators)
    assert [line.count("\t") for line in FORMATTERS["zeek"](indicators).splitlines()[1:]] == [3] * len(indicators)
    bundle = stix2.parse(FORMATTERS["stix"](indicators))  # this validates each pattern
    assert len(bundle.objects) == len(indicators) and bundle.objects[-2].pattern == "[ipv6-addr:value = '2001:db8::1']"
    assert stix2.parse(FORMATTERS["stix"]([]), version="2.1").type == "bundle"


def test_frames_join_by_uid_and_equal_parquet_and_json_logs(results, tmp_path):
    sensord.analyze(INFECTION, tmp_path, config=Config(logs=Logs(zeek_json=True)))
    frames = {kind: results.read_records(kind) for kind in results.list_record_kinds()}
    assert frames.keys() >= {"conn", "dns", "http", "ssl", "files", "dhcp", "kerberos"}
    for kind, frame in frames.items():
        assert frame.equals(sensord.load_results(tmp_path).read_records(kind)), kind
    frames |= {"channels": results.read_channels(), "hosts": results.read_hosts()}
    for kind, frame in frames.items():
        assert frame.equals(pl.read_parquet(results.directory / f"parquet/{kind}.parquet")), kind
    joined = frames["channels"].join(frames["files"], ["uid", "community_id"]).drop_nulls("sha256")
    assert joined.select("server_name", "sha256").rows() == [(DOWNLOAD_DOMAIN, DIGEST)]
    assert frames["channels"]["uid"].null_count() == 0 and results.read_records("ssh").is_empty()
    assert frames["http"]["ts"][0] - results.incidents[0].first_seen < timedelta(seconds=1)


def test_damaged_log_gives_error_that_names_directory(results, tmp_path):
    shutil.copytree(results.directory, tmp_path / "out")
    (tmp_path / "out/dns.log").write_text("edited\n")
    with pytest.raises(sensord.SensordError, match=r"not as sensord wrote it \(dns.log"):
        sensord.load_results(tmp_path / "out").trace_activity(VICTIM)


@settings(max_examples=30)
@given(st.lists(st.text('-,#"\\(emptyé)', min_size=1) | st.sampled_from(["(empty)", "-"]), min_size=1, max_size=4))
def test_frame_has_text_that_was_logged(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "dns.log"
    with path.open("wb") as file:
        rows = [{"ts": 1, "query": text, "answers": texts} for text in texts]
        ApplicationLog(file, RECORD_TYPES["dns"]).write(RecordBatch.from_dicts(RECORD_TYPES["dns"], rows))
    assert scan_logs("dns", [path]).select("query", "answers").collect().rows() == [(text, texts) for text in texts]


@given(st.lists(st.lists(st.tuples(st.text("ab", max_size=9), st.text("cé", max_size=2)), min_size=1), max_size=3))
def test_groups_count_rows_and_members_up_to_capacity(batches):
    groups = RecordGroups(RECORD_TYPES["http"], 8, "host", member="uri", member_capacity=64)
    for batch in batches:
        groups.add_records(RecordBatch.from_dicts(RECORD_TYPES["http"], [{"host": h, "uri": u} for h, u in batch]))
    rows = [row for batch in batches for row in batch if row[0]]
    counts, members = Counter(host for host, _ in rows), Counter(host for host, _ in set(rows))
    actual = [*zip(*map(groups.get_groups().get_values, ("host", "count", "member_count")), strict=True)]
    assert actual == [(host, count, members[host]) for host, count in counts.items()][:8]
    assert groups.refused_count == sum([*counts.values()][8:])


def test_one_pair_cannot_fill_groups_and_long_text_is_cut():
    groups = RecordGroups(RECORD_TYPES["http"], 1024, "uri", max_per_pair=2)
    rows = [{"id.orig_h": "10.0.0.1", "uri": f"/{number}"} for number in range(2000)]
    rows.append({"id.orig_h": "10.0.0.2", "uri": "/" + "é" * MAX_TEXT_BYTES})
    groups.add_records(RecordBatch.from_dicts(RECORD_TYPES["http"], rows))
    *first, last = groups.get_groups().get_values("uri")
    assert len(first) == 2 * EARLY_FACTOR and last == "/" + "é" * (MAX_TEXT_BYTES // 2 - 1)


def test_host_is_named_by_netbios_datagram_and_untyped_download_is_hashed(tmp_path):
    name = bytes(65 + nibble for byte in b"OFFICE-PC".ljust(15) + b"\0" for nibble in divmod(byte, 16))
    datagram = b"\x11\2\0\1" + bytes([10, 0, 0, 1]) + b"\0\x8a\0\x44\0\0" + (b" " + name + b"\0") * 2
    packets = [Packet(0, dst="10.0.0.255", sport=138, dport=138, protocol=17, payload=datagram)]
    packets.append(packets[0]._replace(src="10.0.0.9"))  # relayed: its header names another sender
    body = bytes(range(256)) * 80
    for port, size in (40000, len(body)), (40001, 1000):
        packets += build_conversation(
            1, port, reply=b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size + body[:size]
        )
    save_capture(tmp_path / "a.pcap", sorted(packets))
    sensord.analyze(tmp_path / "a.pcap", tmp_path / "out")
    results = sensord.load_results(tmp_path / "out")
    assert results.trace_activity("office-pc").addresses == ["10.0.0.1"]
    assert results.read_records("files")["sha256"].drop_nulls().to_list() == [hashlib.sha256(body).hexdigest()]


def test_story_has_failed_login_and_other_port_of_control_server(results, tmp_path):
    require_programs("mergecap")
    control = next(row for row in hunt_rows(results.directory) if row["server_name"] == CONTROL_DOMAIN)
    dialogue = traffic.build_exchange(*map(traffic.add_length, traffic.build_kerberos_exchange(error=24)))
    packets = [*traffic.build_packets(dialogue), *build_conversation(1, 40001, reply=b"reply")]
    seconds = (datetime.fromisoformat(control["first_seen"]).timestamp() + 900) - START / 10**6
    for index, packet in enumerate(packets):
        server = control["dst"] if 40001 in (packet.sport, packet.dport) else "192.168.10.2"
        src, dst = (VICTIM, server) if packet.sport in (40000, 40001) else (server, VICTIM)
        packets[index] = packet._replace(time=seconds + index / 100, src=src, dst=dst)
    save_capture(tmp_path / "extra.pcap", packets)
    subprocess.run(["mergecap", "-w", tmp_path / "a.pcap", INFECTION, tmp_path / "extra.pcap"], check=True)
    sensord.analyze(tmp_path / "a.pcap", tmp_path / "out")
    story = re.search(r"<article.*?</article>", (tmp_path / "out/report.html").read_text(), re.DOTALL)[0]
    assert "1 wrong Kerberos password for " in story and "at 192.168.10.2" in story
    assert f"{control['dst']}) on tcp/80" in story
