"""Test the human-readable terminal output."""

import sys

from sensord import analyze
from sensord.cli.terminal import format_summary, print_incidents
from tests.conftest import ROOT

DEMO = ROOT / "pcaps/demo.pcap"


def test_piped_output_is_unstyled_unwrapped_and_names_report(sensord, tmp_path):
    output = sensord("analyze", DEMO, "--out", tmp_path).stdout
    for incident in analyze(DEMO).incidents:
        assert f"{incident.title}: {incident.src} → {incident.dst}" in output and f"id {incident.id}" in output
        assert all(f"  {item.text}\n" in output for item in incident.evidence)
    assert f"{tmp_path}/report.html" in output and "\x1b" not in output and " \n" not in output


def test_evidence_is_wrapped_to_terminal_width(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_incidents(incidents := analyze(DEMO).incidents)
    evidence = [line for line in capsys.readouterr().out.splitlines() if "\x1b" not in line]
    assert max(map(len, evidence)) <= 50 and incidents[0].evidence[1].text in " ".join(" ".join(evidence).split())


def test_summary_omits_zero_counts():
    counts = {"packets": 1200, "flows": 1, "skipped": {"arp": 3, "not_ip": 0}, "repaired_times": 0}
    plugins = {"mine": {"counts": {"a\x1b": 2}, "errors": 0, "switched_off": "it hung"}}
    assert format_summary(counts | {"evicted": {"flows": 7}, "plugins": plugins}).splitlines() == [
        "1,200 packets, 1 flow",
        "Packets in no flow: 3 ARP",
        "Ended early for lack of room: 7 of the flows table",
        "Plugin mine: 2 a\\x1b",
        "Plugin mine was switched off: it hung",
    ]
