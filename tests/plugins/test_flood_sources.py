"""Host lists of floods with several sources, as plugins and subscribers receive them."""

import json
import subprocess
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from sensord import analyze
from sensord.config import Config
from sensord.errors import SensordError
from sensord.hooks import Plugin
from sensord.hooks.loading import load_plugins
from sensord.incidents.alerts import Alert, HomeNetworks, convert_to_incident
from sensord.incidents.incident import Behaviour, Endpoints
from tests.conftest import ROOT, SENSORD
from tests.incidents.test_findings import build_guessing, track_findings
from tests.incidents.test_hosts import TARGETS, build_scans
from tests.packets import save_capture

DEMO = ROOT / "pcaps/demo.pcap"


def test_nftables_rejects_misspelt_family():
    with pytest.raises(SensordError, match="no family 'brute_froce'; the nearest is `brute_force`"):
        analyze(DEMO, config=Config(plugins={"nftables": {"families": ["brute_froce"]}}))


def start_nftables():
    """Return the plugin, and the list that receives the rows of its log."""
    rows, (plugin,) = [], load_plugins(["nftables"], {})
    log_stream = SimpleNamespace(write=lambda **row: rows.append(row))
    streams = SimpleNamespace(create_stream=lambda *_: log_stream)
    plugin._hooks = SimpleNamespace(timers=SimpleNamespace(now=0), streams=streams, home=HomeNetworks(()))
    plugin.sensord_init()
    return plugin, rows


@pytest.mark.parametrize(("confidence", "expected"), [(0.95, "would block"), (0.7, "spared as uncertain")])
def test_nftables_blocks_a_finding_after_a_handshake_and_only_with_high_confidence(confidence, expected):
    plugin, rows = start_nftables()
    incident = track_findings([build_guessing(0, 1, confidence=confidence)])[0]
    plugin.incident(incident)
    plugin.new_connection(SimpleNamespace(id=Endpoints(incident.src, 1024, incident.dst, 22), history="ShAD"))
    assert [row["action"] for row in rows] == ["spared as forgeable", expected]


@pytest.mark.parametrize("family", ["http_flood", "slow_dos"])
def test_nftables_exempts_low_rate_source_of_application_flood(family):
    flooder, late_flooder, client, target = "198.18.0.1", "198.18.0.2", "198.18.0.3", "10.0.0.1"
    plugin, rows = start_nftables()

    def open_connections(host, count):
        for port in range(count):
            plugin.new_connection(SimpleNamespace(id=Endpoints(host, 1024 + port, target, 80), history="ShAD"))

    def list_blocked_hosts():
        return [row["src"] for row in rows if row["action"] == "would block"]

    for host, count in (flooder, 200), (late_flooder, 1), (client, 6):
        open_connections(host, count)
    alert = Alert(tool="sensord", name=family, family=family, first_seen=0, last_seen=0, src=flooder, dst=target)
    incident = replace(convert_to_incident(alert, HomeNetworks(())), src_hosts=[flooder, late_flooder, client])
    plugin.incident(replace(incident, src_count=3, behaviour=Behaviour(207, [family], {"established": 1}, {})))
    assert list_blocked_hosts() == [flooder]
    open_connections(late_flooder, 50)
    open_connections(client, 6)
    assert list_blocked_hosts() == [flooder, late_flooder]


def test_zeromq_subscriber_receives_host_lists(sensord, tmp_path):
    endpoint = f"ipc://{tmp_path}/s"
    command = [*SENSORD, "watch", endpoint, "--until-done", "--json"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            incidents = json.loads(sensord("analyze", DEMO, "--zmq", endpoint, "--json").stdout)["incidents"]
            lines = watcher.communicate(timeout=60)[0].splitlines()
        finally:
            watcher.kill()
    records = [json.loads(line)["alert"]["metadata"] for line in lines]
    received = {record["incident_id"][0]: (record["src_hosts"], record["dst_hosts"]) for record in records}
    assert received == {incident["id"]: (incident["src_hosts"], incident["dst_hosts"]) for incident in incidents} != {}


def test_plugin_receives_host_lists(tmp_path):
    received = {}

    class Recorder(Plugin):
        def incident(self, incident):
            received[incident.id] = incident.src_hosts, incident.dst_hosts

    incidents = analyze(save_capture(tmp_path / "x.pcap", sorted(build_scans(TARGETS))), plugins=[Recorder]).incidents
    assert received == {incident.id: (incident.src_hosts, incident.dst_hosts) for incident in incidents}
    assert [sorted(targets) for _, targets in received.values()] == [TARGETS]
