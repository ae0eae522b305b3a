"""Other tools' alerts: reading them, joining them to incidents, and learning from them."""

import json
import subprocess
from collections import Counter

import pytest
from msgspec.structs import replace

from sensord import analyze
from sensord.capture.records import SECOND
from sensord.capture.times import from_datetime
from sensord.config import Config, Logs, Suppression
from sensord.incidents import alert_correlation
from sensord.incidents.alert_correlation import PENDING_TIMEOUT, AlertCorrelator, matches_incident
from sensord.incidents.alerts import Alert
from sensord.sources.logs.alert_families import infer_family
from tests.conftest import ROOT, require_programs

DEMO = ROOT / "pcaps/demo.pcap"
SETTINGS = """%YAML 1.1
---
outputs:
  - eve-log: {enabled: yes, filetype: regular, filename: eve.json, community-id: true, types: [alert, flow]}
"""


@pytest.fixture(scope="module")
def ours():
    return {incident.family: incident for incident in analyze(DEMO).incidents}


@pytest.fixture(scope="module")
def suricata(tmp_path_factory):
    require_programs("suricata")
    folder = tmp_path_factory.mktemp("suricata")
    (folder / "settings.yaml").write_text(SETTINGS)
    every_other = "threshold:type threshold, track by_src, count 2, seconds 600"
    rule = f'alert tcp any any -> any 22 (msg:"TEST a knock at SSH"; flags:S; {every_other}; sid:1000001;)'
    (folder / "rules").write_text(rule + "\n")
    command = ["suricata", "-c", "settings.yaml", "-S", "rules", "-k", "none", "--runmode", "single", "-r", DEMO]
    subprocess.run([*command, "-l", "."], cwd=folder, check=True, capture_output=True)
    return folder / "eve.json"


def build_alert(incident, **changes):
    time = from_datetime(incident.first_seen)
    fields = {"tool": "suricata", "name": "Rule", "first_seen": time, "last_seen": time}
    fields |= {"src": incident.src, "dst": incident.dst}
    return Alert(**fields | changes)


def test_one_attack_seen_by_three_tools_is_one_incident(ours, suricata, tmp_path):
    guessing = ours["brute_force"]
    notice = {"ts": guessing.last_seen.timestamp(), "note": "SSH::Password_Guessing", "src": guessing.src}
    (tmp_path / "notice.log").write_text(json.dumps(notice))
    inputs = DEMO, suricata, tmp_path / "notice.log"
    analysis = analyze(inputs, tmp_path / "out", config=Config(logs=Logs(eve_flows=True)))

    theirs, mine = ([*map(json.loads, path.read_text().splitlines())] for path in (suricata, tmp_path / "out/eve.json"))
    their_flows, our_flows = (
        {r["community_id"] for r in lines if r["event_type"] == "flow" and r["proto"] != "IGMP"}
        for lines in (theirs, mine)
    )
    assert their_flows == our_flows and len(our_flows) > 2000
    assert {incident.id for incident in analysis.incidents} == {incident.id for incident in ours.values()}
    joined = next(incident for incident in analysis.incidents if incident.id == guessing.id)
    assert joined.tools == ("sensord", "suricata", "zeek")
    alerts = sum(record["event_type"] == "alert" for record in theirs)
    assert {(report.signature_id, report.count) for report in joined.reports} == {(1000001, alerts), (None, 1)}


def test_teach_uses_signature_alerts_as_labels(suricata, tmp_path, sensord):
    lesson = json.loads(sensord("teach", DEMO, "--labels", suricata, "--model", tmp_path / "model", "--json").stdout)
    assert list(lesson["taught"]) == ["TEST a knock at SSH"] and lesson["dropped"]["without an alert"] > 2000
    assert 20 <= lesson["taught"]["TEST a knock at SSH"] <= 80  # 20 connections, each with a few looks
    (tmp_path / "eve.json").write_text(suricata.read_text().replace("2022-07-15", "2022-07-16"))
    refused = sensord("teach", DEMO, "--labels", tmp_path / "eve.json", "--model", tmp_path / "model", status=1)
    assert "no alert in" in refused.stderr


@pytest.mark.parametrize("as_json", [False, True])
def test_sensord_alerts_in_input_are_ignored(ours, tmp_path, as_json):
    analyze(DEMO, tmp_path, config=Config(logs=Logs(zeek_json=as_json)))
    again = analyze([tmp_path / "eve.json", tmp_path / "notice.log"])
    assert again.incidents == [] and again.summary["logs"]["our_own"] == 4 + sum(i.revision for i in ours.values())


def test_conn_log_with_capture_duplicates_no_incident(ours, tmp_path):
    flows = analyze(DEMO, tmp_path).summary["flows"]
    both = analyze([DEMO, tmp_path / "conn.log"])
    assert both.summary["flows"] == flows and {i.id for i in both.incidents} == {i.id for i in ours.values()}
    assert next(i for i in both.incidents if i.family == "port_scan").tools == ("sensord", "conn.log")


def test_reference_logs_parse_completely(shared, tmp_path):
    for path in (shared / "oracles/zeek/notice").iterdir():
        (tmp_path / path.name).write_text(path.read_text().replace("XXXXXXXXXX.XXXXXX", "1600000000.5"))
    analysis = analyze([tmp_path, *(shared / "oracles/suricata").glob("*.eve.json")])
    assert analysis.summary["logs"] == {"alerts": 69, "connections": 42}
    assert sum(report.count for incident in analysis.incidents for report in incident.reports) == 69
    assert {"brute_force", "host_sweep"} < {incident.family for incident in analysis.incidents}
    assert "Co.\\,Ltd." in "".join(fact.text for incident in analysis.incidents for fact in incident.evidence)


def test_malformed_lines_are_counted_and_control_characters_escaped(tmp_path, sensord):
    line = b'{"timestamp":"%s","event_type":"alert","src_ip":"%s","dest_ip":"::1","alert":{"signature":"%s"}}\n'
    time, host = b"2020-01-01T10:00:00.000000+0200", b"2001:0db8:0000:0000:0000:0000:0000:0001"
    lines = [line % (time, host, b"\\u001b[2J\\n\\t\xff"), line % (b"soon", host, b""), line % (time, b"$(id)", b"")]
    (tmp_path / "eve.json").write_bytes(b"".join(lines) + lines[0][:-9])
    shown = sensord("analyze", tmp_path / "eve.json", "--out", tmp_path / "out").stdout
    assert "\\x1b[2J\\n\\t\ufffd" in shown and "\x1b" not in shown and "3 unreadable" in shown
    assert "2001:db8::1 → ::1" in shown and "2020-01-01 08:00:00 UTC" in shown


def test_alert_matches_incident_by_community_id_or_endpoints(ours):
    incident = replace(ours["syn_flood"], src_count=500)
    late = from_datetime(incident.last_seen) + 600 * SECOND
    assert matches_incident(build_alert(incident, src=incident.dst, dst=incident.src), incident)
    assert matches_incident(build_alert(incident, src="192.0.2.1", dst_port=incident.dst_port), incident)
    assert matches_incident(
        build_alert(incident, src="192.0.2.1", first_seen=late, last_seen=late, community_id=incident.community_ids[3]),
        incident,
    )
    assert not matches_incident(build_alert(incident, first_seen=late, last_seen=late), incident)
    assert not matches_incident(build_alert(incident, src="192.0.2.1", dst_port=incident.dst_port + 1), incident)
    assert not matches_incident(
        build_alert(incident, src="192.0.2.1", dst_port=incident.dst_port, family="web_attack"), incident
    )
    assert not matches_incident(build_alert(incident, dst="192.0.2.1"), incident)


def test_internal_incident_inherits_id_of_external_incident(ours):
    incident, joiner = replace(ours["brute_force"], revision=1, state="open"), AlertCorrelator(Config(), Counter())
    assert joiner.add_alerts([build_alert(incident)], now=1) == []
    told = joiner.add_alerts([], now=1 + PENDING_TIMEOUT)
    told += joiner.merge_incident(incident)
    told += joiner.add_alerts([build_alert(incident), build_alert(incident, tool="zeek")], now=2 + PENDING_TIMEOUT)
    told += joiner.add_alerts([build_alert(incident)], now=3 + PENDING_TIMEOUT)
    told += joiner.merge_incident(replace(incident, state="closed"))
    assert len({each.id for each in told}) == 1 and joiner.flush_alerts() == []
    assert [(each.revision, each.state, len(each.tools)) for each in told] == [
        (1, "open", 1),
        (2, "escalated", 2),
        (3, "escalated", 3),
        (4, "closed", 3),
    ]
    assert [report.count for report in told[-1].reports] == [3, 1]


def test_full_tables_lose_no_alert_and_suppressions_apply(ours, monkeypatch):
    monkeypatch.setattr(alert_correlation, "MAX_PENDING_ALERTS", 10)
    monkeypatch.setattr(alert_correlation, "MAX_AGGREGATES", 5)
    counts = Counter()
    joiner = AlertCorrelator(Config(suppress=(Suppression(src="10.1.0.0/30"),)), counts)
    told = joiner.add_alerts(
        build_alert(ours["port_scan"], name=f"Rule {n % 20}", src=f"10.1.0.{n}") for n in range(100)
    )
    closed = [incident for incident in told + joiner.flush_alerts() if incident.state == "closed"]
    assert (sum(incident.alerts for incident in closed), counts["suppressed"]) == (96, 4)


@pytest.mark.parametrize(
    ("name", "category", "family"),
    [
        ("Scan::Address_Scan", "", "host_sweep"),
        ("Scan::Port_Scan", "", "port_scan"),
        ("HTTP::SQL_Injection_Attacker", "", "web_attack"),
        ("SCAN SSH BruteForce Tool", "Detection of a Network Scan", "brute_force"),
        ("Some family", "A Network Trojan was detected", "botnet_c2"),
        ("SSL::Invalid_Server_Cert", "", "novel"),
    ],
)
def test_family_is_inferred_from_name_and_category(name, category, family):
    assert infer_family(name, category) == family
