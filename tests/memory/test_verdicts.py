"""Verdicts and suppressions on the incidents of every detector, of logs, of Suricata and of plugins."""

import json
from datetime import date

import pytest

from sensord import Config, analyze, teach
from sensord.config import Suppression, load_config
from sensord.errors import SensordError
from sensord.schema.families import get_family
from sensord.storage import tensor_file
from sensord.training.incremental.exchange import import_lessons
from sensord.training.incremental.lessons import Lesson
from tests.channels.traffic import DOMAIN, HOST, build_beacon, build_check_in, save_packets
from tests.conftest import ROOT

DEMO = ROOT / "pcaps/demo.pcap"
NOTICE_PLUGIN = """
from sensord.hooks import Plugin

class Notes(Plugin):
    def connection_state_remove(self, c):
        for note in "First", "Second":
            self.notice(note, "text", conn=c)
        self.notice("Third", "text", src=c.id.orig_h)
"""


def list_families(source, **options):
    return sorted(incident.family for incident in analyze(source, **options).incidents)


def save_alerts(path, *alerts):
    records = [
        {
            "timestamp": f"2024-05-01T10:{index:02}:00.000000+0000",
            "event_type": "alert",
            "src_ip": src,
            "src_port": 4000,
            "dest_ip": "203.0.113.5",
            "dest_port": 80,
            "proto": "TCP",
            "alert": {"signature_id": signature_id, "signature": f"Rule {signature_id}", "severity": 2},
            "http": {"hostname": "www.example.net", "url": "/"},
        }
        for index, (src, signature_id) in enumerate(alerts)
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def list_signatures(path, **options):
    incidents = analyze(path, **options).incidents
    return sorted((each.src, report.signature_id) for each in incidents for report in each.reports)


def test_verdict_on_suricata_alert_covers_its_hosts_and_signature(tmp_path):
    (incident,) = analyze(save_alerts(tmp_path / "eve.json", ("10.0.0.1", 7))).incidents
    model = teach(incident, tmp_path / "model", label="benign").model
    path = save_alerts(tmp_path / "eve.json", ("10.0.0.1", 7), ("10.0.0.1", 8), ("10.0.0.2", 7))
    assert list_signatures(path, model=model) == [("10.0.0.1", 8), ("10.0.0.2", 7)]


def test_label_on_suricata_alert_renames_its_signature_on_any_host(tmp_path):
    (incident,) = analyze(save_alerts(tmp_path / "eve.json", ("10.0.0.1", 7))).incidents
    model = teach(incident, tmp_path / "model", label="our_drill").model
    incidents = analyze(save_alerts(tmp_path / "eve.json", ("10.0.0.2", 7)), model=model).incidents
    assert [(each.family, each.also) for each in incidents] == [("our_drill", [incident.family])]
    assert list_families(save_alerts(tmp_path / "eve.json", ("10.0.0.2", 8)), model=model) == [incident.family]


def test_verdict_without_incident_takes_signature_reason_and_expiry(sensord, tmp_path):
    path = save_alerts(tmp_path / "eve.json", ("10.0.0.1", 7), ("10.0.0.2", 8))
    options = "--label", "benign", "--model", tmp_path / "model", "--reason", "vendor ticket"
    assert "dry run" in sensord("teach", *options, "--signature-id", "7", "--dry-run").stdout
    assert not (tmp_path / "model").exists()
    sensord("teach", *options, "--signature-id", "7", "--expires", "2024-05-02")
    teach((), tmp_path / "model", label="benign", signature_id=8, expires=date(2024, 5, 1))
    assert list_signatures(path, model=tmp_path / "model") == [("10.0.0.2", 8)]
    assert "vendor ticket" in sensord("model", "history", "--model", tmp_path / "model").stdout


@pytest.mark.parametrize(("domain", "expected_count"), [("Example.NET.", 0), ("*.example.net", 0), ("ample.net", 1)])
def test_domain_rule_matches_whole_labels(tmp_path, domain, expected_count):
    config = Config(suppress=(Suppression(domain=domain),))
    assert len(list_signatures(save_alerts(tmp_path / "eve.json", ("10.0.0.1", 7)), config=config)) == expected_count


@pytest.mark.parametrize("domain", ["http://example.net/", "10.0.0.1", "*", "a b"])
def test_invalid_domain_is_refused(tmp_path, domain):
    with pytest.raises(SensordError, match="expected an ASCII name"):
        teach((), tmp_path / "model", label="benign", domain=domain)


def test_rule_expires_by_traffic_time_and_takes_own_signature_ids(tmp_path):
    (tmp_path / "sensord.toml").write_text(
        '[[suppress]]\nfamily = "syn_flood"\nexpires = 2022-07-15\n'
        '[[suppress]]\nfamily = "brute_force"\nexpires = 2022-07-16\nreason = "drill"\n'
        '[[suppress]]\ndomain = "unrelated.example"\n'
        f"[[suppress]]\nsignature_id = {get_family('port_scan').signature_id}\n"
    )
    assert list_families(DEMO, config=load_config(tmp_path / "sensord.toml")) == ["dns_tunnel", "syn_flood"]


def test_verdict_on_infection_follows_its_domain_and_not_its_address(tmp_path):
    def save_beacon(name, server):
        return save_packets(tmp_path / "x.pcap", build_beacon(servers=(server,), request=build_check_in(name)))

    (incident,) = analyze(save_beacon(f"a.{DOMAIN}", "198.18.7.2")).incidents
    model = teach(incident, tmp_path / "model", label="benign").model
    assert list_families(save_beacon(f"b.{DOMAIN}", "198.18.9.9"), model=model) == []
    (other,) = analyze(save_beacon("quarrybankpottery.org", incident.dst), model=model).incidents
    assert (other.family, other.src) == ("botnet_c2", HOST)


def test_verdicts_on_incidents_from_logs(tmp_path):
    analyze(DEMO, tmp_path / "out")
    log = tmp_path / "out/conn.log"
    incidents = {each.family: each for each in analyze(log).incidents}
    teach(incidents.pop("port_scan"), tmp_path / "model", label="benign")
    teach(incidents.pop("syn_flood"), tmp_path / "model", label="load_test")
    assert list_families(log, model=tmp_path / "model") == sorted([*incidents, "load_test"])


def test_verdict_on_plugin_notice_covers_only_its_note(tmp_path):
    (plugin := tmp_path / "notes.py").write_text(NOTICE_PLUGIN)
    capture = save_packets(tmp_path / "x.pcap", build_beacon(1, request=b"hello"))
    notices = {each.note: each for each in analyze(capture, plugins=[plugin]).incidents}
    teach(notices["Third"], tmp_path / "model", label="benign")  # it has no `dst`
    model = teach(notices["First"], tmp_path / "model", label="benign").model
    assert [each.note for each in analyze(capture, plugins=[plugin], model=model).incidents] == ["Second"]


def test_imported_verdict_that_matches_all_traffic_is_refused(tmp_path):
    lesson = Lesson.from_memory("benign", "", {"pairs": [{"family": ""}]})
    tensor_file.write_sections(tmp_path / "lessons", {lesson.id: lesson.to_section()})
    with pytest.raises(SensordError, match="matches all traffic"):
        import_lessons(tmp_path / "model", tmp_path / "lessons", force=False, dry_run=False)
