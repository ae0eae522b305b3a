"""The bundled plugins, against servers and a network namespace that the tests make."""

import json
import re
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from msgspec.structs import replace
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6

from sensord import analyze, try_plugin
from sensord.config import Config
from sensord.errors import SensordError
from sensord.hooks import Fact, Plugin
from sensord.schema.families import FAMILIES
from tests.conftest import ROOT, SENSORD, require_programs, require_root
from tests.waiting import TIMEOUT_SECONDS

DEMO = ROOT / "pcaps/demo.pcap"


@pytest.fixture(scope="module")
def incidents():
    return {incident.family: incident for incident in analyze(DEMO).incidents}


def build_dns_query(name, ip=None):
    packet = (ip or IP(src="10.0.0.1", dst="10.0.0.53")) / UDP(sport=5000, dport=53) / DNS(qd=DNSQR(qname=name))
    packet.time = 1_600_000_000
    return packet


@pytest.mark.parametrize(("separator", "end"), [("\t", "\n"), (",", "\r\n")])
def test_intel_matches_addresses_subnets_and_domains(tmp_path, separator, end):
    rows = [
        "#fields indicator indicator_type meta.source meta.do_notice",
        "192.0.2.7 Intel::ADDR feed -",
        "",
        "2001:db8:bad::/48 Intel::SUBNET feed F",
        "Evil.example Intel::DOMAIN feed T",
        "a@b.example Intel::EMAIL feed -",
        "192.0.2.300 Intel::ADDR feed -",
    ]
    (tmp_path / "intel.dat").write_text(end.join(rows).replace(" ", separator))
    packets = [
        build_dns_query("a\tb.EVIL.example"),
        build_dns_query("notevil.example"),
        build_dns_query("x", IP(src="10.0.0.1", dst="192.0.2.7")),
    ]
    packets += [
        build_dns_query("x", IPv6(src=host, dst="2001:db8::53")) for host in ("2001:db8:bad::1", "2001:db8:bae::1")
    ]
    trial = try_plugin("intel", packets, files=[str(tmp_path / "intel.dat")])
    assert {(row["seen.indicator"], row["seen.where"]) for row in trial.logs["intel"]} == {
        ("a\\x09b.evil.example", "DNS::IN_REQUEST"),
        ("192.0.2.7", "Conn::IN_RESP"),
        ("2001:db8:bad::1", "Conn::IN_ORIG"),
    }
    assert sorted(notice.dst for notice in trial.notices) == ["10.0.0.53", "192.0.2.7"]
    assert trial.counts["indicators of other types"] == trial.counts["invalid indicators"] == 1


def test_intel_reads_zeek_example_file(shared, tmp_path):
    trial = try_plugin("intel", [build_dns_query("a.b.com")], files=[str(shared / "oracles/zeek/intel/intel.dat")])
    assert "Name used for data exfiltration" in trial.notices[0].evidence[0].text
    with pytest.raises(SensordError, match="No such file"):
        try_plugin("intel", DEMO, files=[str(tmp_path / "absent")])


@pytest.mark.parametrize(("statuses", "attempts", "dropped"), [([503, 429], 3, 0), ([500] * 3, 3, 1), ([400], 1, 1)])
def test_webhook_retries_only_transient_errors(incidents, statuses, attempts, dropped):
    posts, answers = [], iter(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(
                (self.headers["Authorization"], json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            self.send_response(next(answers, 204))
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/"
            counts = try_plugin(
                "webhook", DEMO, url=url, retries=2, pause=0.01, headers={"Authorization": "key"}
            ).counts
        finally:
            server.shutdown()
    assert posts.count(posts[0]) == attempts and posts[0][0] == "key" and counts.get("dropped", 0) == dropped
    assert sum(counts.values()) == sum(incident.revision for incident in incidents.values())
    assert {body["id"] for _, body in posts} == {incident.id for incident in incidents.values()}


@pytest.mark.parametrize("transport", ["udp", "tcp", "unix"])
def test_syslog_sends_one_line_of_cef_for_each_revision(incidents, tmp_path, transport):
    class Hostile(Plugin):
        def notice_policy(self, incident):
            incident.title, incident.evidence = "a|b\\\n", [Fact("src=1.1.1.1\r\n<1>")]

    family = socket.AF_UNIX if transport == "unix" else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM if transport == "tcp" else socket.SOCK_DGRAM) as server:
        server.bind(str(tmp_path / "log") if transport == "unix" else ("127.0.0.1", 0))
        server.settimeout(TIMEOUT_SECONDS)
        address = server.getsockname() if transport == "unix" else f"{transport}://127.0.0.1:{server.getsockname()[1]}"
        if transport == "tcp":
            server.listen()
        analysis = analyze(
            DEMO, plugins=[Hostile], config=Config(plugins={"syslog": {"address": address, "severity": 1}})
        )
        sent = analysis.summary["plugins"]["syslog"]["counts"]["sent"]
        lines = server.accept()[0].makefile().read().splitlines() if transport == "tcp" else []
        lines = lines or [server.recv(4096).decode() for _ in range(sent)]
    assert len(lines) == sent >= incidents["dns_tunnel"].revision
    line = next(line for line in lines if "|dns_tunnel|" in line)
    assert re.match(r"<130>(sensord:|1 \S+\+00:00 \S+ sensord - - -) CEF:0\|sensord\|sensord\|", line)
    assert rf"|a\|b\\\\n|10|externalId={incidents['dns_tunnel'].id} " in line
    assert line.endswith(r" msg=src\=1.1.1.1\\r\\n<1>") and f" src={incidents['dns_tunnel'].src} " in line


@pytest.mark.parametrize(("enforce", "recent"), [(True, True), (False, True), (True, False)])
def test_nftables_blocks_only_with_enforce_and_sets_timeout(incidents, tmp_path, enforce, recent):
    require_root()
    require_programs("nft", "unshare", "editcap")
    shift = round(time.time() - incidents["brute_force"].last_seen.timestamp()) * recent
    subprocess.run(["editcap", "-t", str(shift), DEMO, tmp_path / "shifted.pcap"], check=True)
    (tmp_path / "sensord.toml").write_text("[plugins.nftables]\nseconds = 600\n" + "enforce = true\n" * enforce)
    analysis = [*SENSORD, "analyze", tmp_path / "shifted.pcap", "--config", tmp_path / "sensord.toml"]
    script = ["unshare", "--net", "sh", "-c", '"$@" >&2 && nft --json list ruleset', "sh", *analysis]
    ruleset = json.loads(subprocess.run(script, cwd=ROOT, capture_output=True, check=True).stdout)["nftables"]
    blocked = [entry["elem"] for item in ruleset for entry in item.get("set", {}).get("elem", ())]
    assert [(entry["val"], entry["timeout"]) for entry in blocked] == [
        (incidents["brute_force"].src, 600)
    ] * enforce * recent
    assert sum("rule" in item for item in ruleset) == 2 * enforce


def test_nftables_exempts_home_and_spoofable_sources(incidents):
    def collect_actions(change=lambda incident: incident.src == attacker, config=None, **options):
        policy = type("Change", (Plugin,), {"notice_policy": lambda self, incident: change(incident)})
        settings = replace(config or Config(), plugins={"nftables": options})
        return set(analyze(DEMO, plugins=[policy], config=settings).summary["plugins"]["nftables"]["counts"])

    def relabel_flood(incident):
        flood, incident.family, incident.also = incident.family == "syn_flood", "http_flood", []
        return flood

    attacker = incidents["brute_force"].src
    assert collect_actions(min_score=0) == {"would block"}
    assert collect_actions(min_score=1) == {"spared as uncertain"}
    assert "would block" in collect_actions()
    assert (
        collect_actions(config=Config(home_nets=(attacker,))) == collect_actions(never=[attacker]) == {"spared as ours"}
    )
    assert collect_actions(lambda incident: None, families=["port_scan"]) == {
        "spared as ours"
    }  # the demo's scanner is inside
    assert collect_actions(relabel_flood) == {"spared as forgeable"}
    with pytest.raises(SensordError, match="may be forged"):
        collect_actions(families=["syn_flood"])


def test_zeek_package_parses_and_matches_notice_log_columns(tmp_path):
    import zeekscript

    scripts = ROOT / "plugins/zeek/scripts"
    (tmp_path / "broken.zeek").write_text((scripts / "main.zeek").read_text().replace("NOTICE(info);", "NOTICE(info"))
    parsed = [
        zeekscript.Script(path).parse()
        for path in (scripts / "main.zeek", scripts / "__load__.zeek", tmp_path / "broken.zeek")
    ]
    assert parsed == [True, True, False]

    analyze(DEMO, tmp_path / "out")
    columns = re.search(r"#fields\t(.*)", (tmp_path / "out/notice.log").read_text())[1].split("\t")
    source = (scripts / "main.zeek").read_text()
    assert set(re.findall(r'row\["(\w+)"\]', source)) < set(columns)
    assert "$reader=Input::READER_RAW" in source  # the ASCII reader never reopens a rotated file
    assert set(re.findall(r'"Sensord::(\w+)"', source)) == {family.title() for family in FAMILIES}
