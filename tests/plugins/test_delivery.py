"""Delivery across an outage, chat bodies, intel metadata and block renewal."""

import json
import subprocess
import sys
import time

import pytest
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import IP, UDP

from plugins.webhook import build_discord_body, build_slack_body, parse_retry_after
from sensord import try_plugin
from tests.conftest import ROOT, require_programs, require_root
from tests.daemon.conftest import lab, short_tmp_path  # noqa: F401
from tests.waiting import read_json_lines, wait_until

RECEIVER = """
import http.server, json, socketserver
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        print(json.dumps([self.headers["Authorization"], body["revision"]]), flush=True)
        self.send_response(204)
        self.end_headers()
socketserver.TCPServer(("127.0.0.1", 8080), Handler).serve_forever()
"""
RENEWAL = """
import subprocess
from plugins.nftables import Nftables
plugin = Nftables()
plugin.enforce, plugin.log_stream = True, lambda *_, **__: None
plugin.sensord_init()
subprocess.run(["nft", "flush", "ruleset"], check=True)
for plugin.seconds in 10, 600:
    plugin._pending_hosts = {"192.0.2.1"}
    plugin._flush_blocks()
subprocess.run(["nft", "list", "ruleset"], check=True)
"""


def test_alerts_survive_an_outage_and_a_restart(lab):  # noqa: F811
    client, server = lab.add_host_pair()
    daemon = server.start_daemon("-i", "eth0", config='[plugins.webhook]\nurl = "http://u:s3cret@127.0.0.1:8080/t0ken"')
    client.scan_ports("10.7.0.1")
    wait_until(lambda: daemon.get_status()["delivery_backlog"]["webhook"])
    daemon.stop()
    assert "s3cret" not in daemon.log and "t0ken" not in daemon.log
    with (lab.directory / "posts").open("w") as output:
        server.start(sys.executable, "-c", RECEIVER, stdout=output)
    daemon.start()
    wait_until(lambda: not daemon.get_status()["delivery_backlog"]["webhook"])
    expected = [["Basic dTpzM2NyZXQ=", index + 1] for index in range(len(daemon.read_alerts()))]
    assert expected and read_json_lines(lab.directory / "posts") == expected


def test_chat_bodies_escape_markup_and_retry_after_is_parsed():
    assert build_slack_body("<!channel>")["text"] == "&lt;!channel&gt;"
    assert json.dumps(build_discord_body("``` @everyone")).count("`") == 6
    date = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(time.time() + 600))
    assert [*map(parse_retry_after, ("7", "x", date))] == [7, 0, pytest.approx(600, abs=60)]


@pytest.mark.parametrize("separator", ["\t", ",", " "])
def test_intel_metadata_and_mismatched_separators(tmp_path, separator):
    header = "#fields indicator indicator_type meta.source meta.whitelist meta.remove meta.if_in\n".replace(" ", "\t")
    rows = ["indicator-a.test a", "indicator-a.test b", "w.test a", "w.test b T", "r.test a", "r.test a F T"]
    rows = [row.replace(" ", " Intel::DOMAIN ", 1) for row in [*rows, "i.test a F F HTTP::IN_HOST_HEADER"]]
    (tmp_path / "intel").write_text(header + "\n".join(rows).replace(" ", separator))
    transport = IP(src="10.0.0.1", dst="10.0.0.53") / UDP(sport=5000, dport=53)
    names = "indicator-a.test", "w.test", "r.test", "i.test"
    packets = [transport / DNS(qd=DNSQR(qname=name)) for name in names]
    trial = try_plugin("intel", packets, files=[str(tmp_path / "intel")])
    sources = {row["seen.indicator"]: row["sources"] for row in trial.logs["intel"]}
    assert sources == {"indicator-a.test": ["a", "b"], "i.test": ["a"]} and len(trial.notices) == 1


def test_check_rejects_a_missing_intel_file(sensord, tmp_path):
    (tmp_path / "sensord.toml").write_text(f'[plugins.intel]\nfiles = ["{tmp_path}/absent"]')
    result = sensord("run", "-i", "lo", "--check", "--config", tmp_path / "sensord.toml", status=1)
    assert "absent: No such file" in result.stderr


def test_nftables_recreates_its_table_and_resets_the_timeout():
    require_root()
    require_programs("nft", "unshare")
    ruleset = subprocess.check_output(["unshare", "--net", sys.executable, "-c", RENEWAL], cwd=ROOT, text=True)
    assert "192.0.2.1 timeout 10m" in ruleset and ruleset.count(" drop") == 2
