"""sensord inspect, through the executable."""

import asyncio
import json
import os
import shutil
import subprocess

import pytest

from sensord.api.inspection import inspect
from tests.conftest import ROOT, require_programs


@pytest.fixture(scope="module")
def analyzed_demo(sensord, tmp_path_factory):
    """Return the results directory for a copy of the demo capture, and its brute_force incident."""
    directory = tmp_path_factory.mktemp("case")
    capture = shutil.copy(ROOT / "pcaps/demo.pcap", directory / "de\x1b[2Jmo.pcap")
    incidents = json.loads(sensord("analyze", capture, "--out", directory, "--json").stdout)["incidents"]
    return directory, next(incident for incident in incidents if incident["family"] == "brute_force")


def test_inspect_prints_evidence_flows_and_dissection(sensord, analyzed_demo):
    require_programs("tshark")
    directory, incident = analyzed_demo
    output = sensord("inspect", directory, incident["id"][:6], "--dissect", "--limit", 2).stdout
    for expected in (
        incident["filter"],
        incident["evidence"][0]["text"],
        "2 of 40 flows",
        "Destination Port: 22",
        "Packet 2",
    ):
        assert expected in output
    assert "\x1b" not in output


def test_pcap_and_pcapng_contain_same_packets(sensord, analyzed_demo, tmp_path):
    require_programs("tcpdump")
    directory, incident = analyzed_demo
    dumps = []
    for name in "a.pcap", "a.pcapng":
        result = json.loads(sensord("inspect", directory, incident["id"], "--pcap", tmp_path / name, "--json").stdout)
        dumps.append(subprocess.check_output(["tcpdump", "-nr", tmp_path / name, "port 22"], stderr=subprocess.DEVNULL))
        assert len(dumps[-1].splitlines()) == result["packets_written"] > 0
    assert dumps[0] == dumps[1]


def test_flows_are_read_from_json_conn_log(sensord, analyzed_demo, tmp_path):
    directory, incident = analyzed_demo
    (tmp_path / "config.toml").write_text("[logs]\nzeek_json = true\n")
    sensord("analyze", ROOT / "pcaps/demo.pcap", "--out", tmp_path, "--config", tmp_path / "config.toml")
    tabs, objects = (
        json.loads(sensord("inspect", results, incident["id"], "--json").stdout) for results in (directory, tmp_path)
    )
    assert tabs["flow_count"] == objects["flow_count"] == 40
    assert [flow["uid"] for flow in tabs["flows"]] == [flow["uid"] for flow in objects["flows"]]


def test_errors_name_the_cause(sensord, analyzed_demo, tmp_path):
    directory, incident = analyzed_demo
    assert "no incident has the id" in sensord("inspect", directory, "zz", status=1).stderr
    assert "holds no incidents.jsonl" in sensord("inspect", tmp_path, "zz", status=1).stderr
    arguments = "inspect", directory, incident["id"], "--pcap"
    assert "is an input of this command" in sensord(*arguments, incident["files"][0], status=1).stderr
    assert "--captures" in sensord(*arguments, tmp_path / "a.pcap", "--captures", tmp_path, status=1).stderr
    assert not list(tmp_path.iterdir())
    assert "install it" in sensord(*arguments[:-1], "--dissect", status=1, env=os.environ | {"PATH": ""}).stderr


def test_incident_with_invalid_address_is_rejected(sensord, analyzed_demo, tmp_path):
    incident = analyzed_demo[1] | {"selections": [{"hosts": [""], "protocol": None, "port": None}]}
    (tmp_path / "incidents.jsonl").write_text(json.dumps(incident))
    arguments = "inspect", tmp_path, incident["id"], "--pcap", tmp_path / "a.pcap"
    assert "incidents.jsonl is damaged" in sensord(*arguments, status=1).stderr


def test_dissect_works_inside_running_event_loop(analyzed_demo):
    require_programs("tshark")
    directory, incident = analyzed_demo

    async def cell():
        return inspect(directory, incident["id"]).dissect(3)

    assert [packet.transport_layer for packet in asyncio.run(cell())] == ["TCP"] * 3
