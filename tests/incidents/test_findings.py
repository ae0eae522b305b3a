"""Findings become incidents: grouping, stages, severity, suppressions, timeouts and stored state."""

import json
from collections import Counter

import pytest
from msgspec.structs import replace

from sensord.capture.points import ALL_TIME
from sensord.capture.records import SECOND, TCP
from sensord.config import Config, Suppression
from sensord.detect.findings import Fact, Finding
from sensord.hunting.channels import list_tunnels
from sensord.incidents import finding_tracker
from sensord.incidents.alert_correlation import AlertCorrelator
from sensord.incidents.alerts import Alert
from sensord.incidents.finding_tracker import FindingTracker
from sensord.incidents.incident import Indicator

START, HOUR, END = 1_700_000_000 * SECOND, 3600 * SECOND, ALL_TIME.stop


def build_finding(seconds=0, **fields):
    time = START + seconds * SECOND
    defaults = {"family": "botnet_c2", "key": "beacon", "stage": "beacon", "confidence": 0.95, "protocol": TCP}
    defaults |= {"src": "10.0.0.5", "dst": "203.0.113.9", "dst_port": 443, "first_seen": time, "last_seen": time}
    return Finding(evidence=(Fact(f"text of {fields.get('key', 'beacon')}"),), **defaults | fields)


def track_findings(findings, **options):
    return list(FindingTracker(Config(**options), "model").add_findings(findings, END))


def test_one_infection_is_one_incident_with_ordered_stages():
    download = build_finding(key="download", stage="download", dst="198.51.100.1", dst_port=80, is_supporting=True)
    beacon = build_finding(600, server_name="example.net", indicators=(("domain", "example.net"),))
    upload = build_finding(9000, family="exfiltration", key="upload", stage="exfiltration", confidence=0.99)
    revisions = track_findings([upload, beacon, download])
    assert [(each.revision, each.state) for each in revisions] == [(1, "open"), (2, "escalated"), (3, "closed")]
    incident = revisions[-1]
    assert {each.id for each in revisions} == {incident.id}
    assert (incident.family, incident.also, incident.severity) == ("botnet_c2", ["exfiltration"], 1)
    assert (incident.src, incident.direction, incident.dst_count) == ("10.0.0.5", "outbound", 2)
    assert [(stage.name, stage.server) for stage in incident.stages] == [
        ("download", "198.51.100.1"),
        ("beacon", "example.net"),
        ("exfiltration", "203.0.113.9"),
    ]
    assert "tcp.port == 80" in incident.stages[0].filter
    assert "tcp.port == 80" not in incident.stages[1].filter
    assert incident.indicators == [Indicator("domain", "example.net")]
    assert incident.first_seen == incident.stages[0].time


def test_a_supporting_finding_opens_no_incident():
    assert track_findings([build_finding(is_supporting=True)]) == []


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, 2),
        ({"confidence": 0.7}, 3),
        ({"is_successful": True}, 1),
        ({"src": "10.0.0.5"}, 2),
        ({"src": "10.0.0.5", "confidence": 0.98}, 1),
        ({"src": "10.0.0.5", "confidence": 0.98, "family": "amplification"}, 2),
        ({"severity": 4}, 4),
    ],
)
def test_severity_follows_confidence_success_and_home_networks(fields, expected):
    finding = build_finding(**{"family": "brute_force", "src": "203.0.113.7", "dst": "10.0.0.9"} | fields)
    assert track_findings([finding])[-1].severity == expected


def test_a_suppression_removes_only_its_targets():
    finding = build_finding(dst_hosts=("203.0.113.10",), dst_count=2)
    incident = track_findings([finding], suppress=(Suppression(dst="203.0.113.9"),))[-1]
    assert (incident.dst, incident.dst_hosts, incident.dst_count) == ("203.0.113.10", ["203.0.113.10"], 1)
    assert track_findings([finding], suppress=(Suppression(family="botnet_c2"),)) == []


def test_an_idle_incident_closes_and_a_later_finding_opens_another():
    findings = [build_finding(seconds, family="web_attack") for seconds in (0, 3000, 7000)]
    revisions = track_findings(findings)
    assert [each.state for each in revisions] == ["open", "closed", "open", "closed"]
    assert revisions[0].id == revisions[1].id != revisions[2].id


def test_final_totals_do_not_reopen_a_closed_incident():
    tracker = FindingTracker(Config(), "model")
    assert len(list(tracker.add_findings([build_finding()], START + 48 * HOUR))) == 2
    assert list(tracker.add_findings([build_finding(600, flow_count=3)], END)) == []


def test_final_totals_do_not_join_a_later_incident():
    tracker, later = FindingTracker(Config(), "model"), build_finding(48 * 3600, key="second")
    assert len(list(tracker.add_findings([build_finding(), later], later.last_seen))) == 3
    (closed,) = tracker.add_findings([build_finding(600, flow_count=3)], END)
    assert [stage.text for stage in closed.stages] == ["text of second"]


def test_revisions_do_not_depend_on_batch_size():
    findings = [build_finding(index * 7, key=f"server {index % 40}", flow_count=index + 1) for index in range(200)]
    tracker = FindingTracker(Config(), "model")
    revisions = [revision for each in findings for revision in tracker.add_findings([each], each.last_seen)]
    assert [*revisions, *tracker.add_findings([], END)] == track_findings(findings)
    assert len(revisions) < 30


def test_stored_groups_continue_their_incidents():
    tracker, restored = FindingTracker(Config(), "model"), FindingTracker(Config(), "model")
    (opened,) = tracker.add_findings([build_finding()], START)
    restored.restore_entries(json.loads(json.dumps(tracker.collect_changes(all_entries=True))), {opened.id: 3})
    (continued,) = restored.add_findings([build_finding(3600, key="second")], START + HOUR)
    assert (continued.id, continued.revision, len(continued.stages)) == (opened.id, 4, 2)
    assert tracker.collect_changes(all_entries=False) == {}


def test_supporting_findings_cannot_evict_an_incident(monkeypatch):
    monkeypatch.setattr(finding_tracker, "MAX_ENTRIES", 32)
    tracker = FindingTracker(Config(), "model")
    flood = [build_finding(1, src=f"10.1.0.{index}", is_supporting=True) for index in range(200)]
    (opened,) = tracker.add_findings([build_finding(), *flood], START + SECOND)
    assert tracker.get_open_ids() == {opened.id}
    assert len(tracker.entries) <= 32
    assert tracker.dropped_count >= 169


def build_guessing(seconds, source_number, **fields):
    ends = {"src": f"203.0.113.{source_number}", "dst": "198.51.100.5", "dst_port": 22}
    return build_finding(seconds, family="brute_force", key="ssh", flow_count=20, **ends | fields)


def get_last_revisions(revisions):
    by_id = {}
    for each in revisions:
        assert each.revision == (by_id[each.id].revision + 1 if each.id in by_id else 1)
        by_id[each.id] = each
    assert {each.state for each in by_id.values()} <= {"closed"}
    return sorted(by_id.values(), key=lambda each: (each.severity, -each.src_count))


def test_prevalent_guessing_is_one_digest_unless_a_source_succeeds():
    noise = [build_guessing(300 * index, index) for index in range(200)]
    breach, digest, *earlier = get_last_revisions(track_findings([*noise, build_guessing(9000, 7, is_successful=True)]))
    assert (breach.src, breach.severity) == ("203.0.113.7", 1)
    assert (digest.severity, digest.src_count, digest.flows, digest.dst_port) == (4, 200, 4000, 22)
    assert "203.0.113.199" in digest.src_hosts
    assert [(each.severity, each.evidence[-1].text) for each in earlier] == [(4, f"Continued as {digest.id}")] * 2


@pytest.mark.parametrize(
    "findings",
    [
        [build_guessing(index, index) for index in range(6)],
        [build_guessing(300 * index, index, dst=f"198.51.100.{index}") for index in range(6)],
        [build_guessing(300 * index, index, src=f"10.0.0.{index}") for index in range(6)],
    ],
    ids=["together", "different servers", "inside sources"],
)
def test_other_guessing_is_not_digested(findings):
    assert [each.severity < 4 for each in get_last_revisions(track_findings(findings))] == [True] * 6


@pytest.mark.parametrize("finding_seconds", [0, 200])
def test_the_flow_model_and_a_detector_share_one_incident(finding_seconds):
    opened, closed = track_findings([build_guessing(100, 1, dst="198.51.100.6")])
    flow_revisions = [
        (START + 100 * SECOND, replace(opened, stages=[])),
        (START + 9 * HOUR, replace(closed, stages=[])),
    ]
    revisions = FindingTracker(Config(), "model").add_findings(
        [build_guessing(finding_seconds, 1)], END, flow_revisions
    )
    (incident,) = get_last_revisions(revisions)
    assert (incident.id == opened.id) == (finding_seconds > 100)
    assert (incident.dst_hosts, len(incident.stages)) == (["198.51.100.6", "198.51.100.5"], 1)


def test_a_finding_keeps_its_family_when_the_flow_model_changes_its_own():
    opened, closed = track_findings([build_finding(family="lateral_movement")])
    flow_revisions = [(START, opened), (START + HOUR, replace(closed, family="brute_force"))]
    findings = [build_finding(1, family="lateral_movement")]
    (incident,) = get_last_revisions(FindingTracker(Config(), "model").add_findings(findings, END, flow_revisions))
    assert (incident.family, incident.also) == ("lateral_movement", ["brute_force"])


def test_alerts_on_any_stage_join_an_infection():
    download = build_finding(key="download", dst="198.51.100.1", is_supporting=True)
    correlator, ends = AlertCorrelator(Config(), Counter()), {"first_seen": START - HOUR, "last_seen": START - HOUR}
    correlator.add_alerts(
        [
            Alert(tool="suricata", name="executable", src="198.51.100.1", dst="10.0.0.5", **ends),
            Alert(tool="zeek", name="lookup", family="botnet_c2", src="10.0.0.5", dst="10.0.0.53", **ends),
            Alert(tool="suricata", name="unrelated", src="10.0.0.5", dst="198.51.100.99", **ends),
        ]
    )
    (incident,) = correlator.merge_incident(track_findings([download, build_finding(60)])[-1])
    assert {report.name for report in incident.reports} == {"executable", "lookup"}
    assert [each.title for each in correlator.flush_alerts()] == ["unrelated"]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_channel_that_changes_its_family_is_one_stage_of_an_infection(is_reversed):
    versions = [{}, {"family": "exfiltration", "stage": "exfiltration"}][:: -1 if is_reversed else 1]
    incident = track_findings([build_finding(60 * index, **each) for index, each in enumerate(versions)])[-1]
    assert incident.family == "botnet_c2"
    assert [stage.name for stage in incident.stages] == ["beacon" if is_reversed else "exfiltration"]


@pytest.mark.parametrize(("dst_port", "expected_count"), [(53, 1), (443, 0)])
def test_exfiltration_over_dns_is_a_row_of_hunt_since_it_forms_no_channel(dst_port, expected_count):
    incident = track_findings([build_finding(family="exfiltration", dst_port=dst_port)])[-1]
    assert [row.dst for row in list_tunnels([incident])] == [incident.dst] * expected_count
