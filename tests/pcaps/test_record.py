"""Run the recording laboratory for one short round."""

import csv
import subprocess
import sys
from pathlib import Path

from scapy.layers.inet import IP
from scapy.utils import rdpcap

from pcaps.record import PACKAGES
from sensord import analyze
from sensord.training.data.captures import read_manifest
from tests.conftest import ROOT, require_programs, require_root


def read_machine_state():
    commands = ("ip -brief link", "ip netns list", "cat /etc/passwd /etc/group /proc/self/mounts")
    outputs = [subprocess.check_output(command.split(), text=True) for command in commands]
    return [
        line
        for output in outputs
        for line in output.splitlines()
        if "lab" in line or "wire" in line or "guest" in line or line.startswith("servers")
    ]


def test_recording_labels_traffic_and_restores_machine_state(tmp_path):
    require_root()
    require_programs(*PACKAGES)
    before = read_machine_state()
    subprocess.run(
        [sys.executable, "-m", "pcaps", "record", tmp_path, "--rounds=1", "--seconds=2"], cwd=ROOT, check=True
    )
    assert read_machine_state() == before
    assert not Path("/run/lab").exists()
    with (tmp_path / "manifest.tsv").open() as file:
        entries = list(csv.DictReader(file, delimiter="\t"))
    assert {entry["label"] for entry in entries} >= {"benign", "brute_force", "slow_dos", "http_flood", "exfiltration"}
    for entry in entries:
        packets = rdpcap(str(tmp_path / entry["file"]), count=40)
        (pair,) = {frozenset((packet[IP].src, packet[IP].dst)) for packet in packets}
        assert len(packets) > 10
        assert entry["label"] == "benign" or pair == {entry["attacker_ips"], entry["victim_ips"]}


def test_masscan_is_recorded_and_detected(tmp_path):
    require_root()
    require_programs(*PACKAGES, "nft", "masscan")
    before = read_machine_state()
    subprocess.run(
        [sys.executable, "-m", "pcaps", "tools", tmp_path, "--only=masscan", "--seconds=8"], cwd=ROOT, check=True
    )
    assert read_machine_state() == before
    captures = read_manifest(tmp_path / "manifest.tsv")
    assert [capture.label for capture in captures] == ["host_sweep", "port_scan"]
    for capture in captures:
        assert [(i.family, i.src) for i in analyze(capture.path).incidents] == [(capture.label, *capture.attackers)]
