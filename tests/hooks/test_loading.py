"""Finding, refusing and containing plugins."""

import json
import os

import pytest

from sensord import analyze
from sensord.config import Config, Limits
from sensord.errors import SensordError
from sensord.hooks.events import EVENTS
from sensord.hooks.loading import load_plugins
from sensord.hooks.record_events import BATCH_EVENTS
from sensord.hooks.watchdog import MAX_ERRORS
from tests.conftest import ROOT

DEMO = ROOT / "pcaps/demo.pcap"
COUNTER = "step: int = 1\n    def connection_state_remove(self, c): self.counts['flows'] += self.step"


def write_plugin(path, body):
    path.write_text(f"import sys, time\nfrom sensord.hooks import Plugin, event\nclass Mine(Plugin):\n    {body}\n")
    return path


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def conection_establised(self, c): pass", "did you mean `connection_established`"),
        ("def zeek_init(self): pass", "did you mean `sensord_init`"),
        ("def flow_scored(self, c): pass", r"def flow_scored\(self, c, verdict\)"),
        ("async def incident(self, incident): pass", "plain method"),
        ("def packet(self, packet): pass", "needs a BPF filter"),
        ("@event(filter='tcp prot 80')\n    def packet(self, packet): pass", "cannot compile the filter"),
        ("@event(priority='high')\n    def incident(self, incident): pass", "`priority` must be an integer"),
        ("x = 1 / 0", "line 4: ZeroDivisionError"),
        ("def (", "invalid syntax"),
        ("port: int", "missing required field `port`"),
    ],
)
def test_invalid_plugin_is_rejected_at_load(tmp_path, body, message):
    with pytest.raises(SensordError, match=message):
        analyze(DEMO, plugins=[write_plugin(tmp_path / "mine.py", body)])


def test_options_are_typed_and_names_are_checked(tmp_path):
    path = write_plugin(tmp_path / "mine.py", COUNTER)
    assert (
        load_plugins([path], {"mine": {"step": 3}})[0].step == load_plugins([], {str(path): {"step": 3}})[0].step == 3
    )
    for settings, message in (
        ({"mine": {"step": "3"}}, "Expected `int`"),
        ({"mine": {"stride": 3}}, "its options are: step"),
        ({"webhok": {}}, "did you mean webhook"),
    ):
        with pytest.raises(SensordError, match=message):
            load_plugins([path], settings)


def test_directories_and_entry_points_are_listed_and_run(tmp_path, sensord):
    for folder in "site/mine-1.dist-info", "folder":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "site/mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "site/mine-1.dist-info/entry_points.txt").write_text("[sensord.plugins]\ninstalled = mine:Mine\n")
    for name in "site/mine.py", "folder/one.py", "folder/two.py":
        write_plugin(tmp_path / name, COUNTER)
    (tmp_path / "sensord.toml").write_text("[plugins.installed]\nstep = 3\n[plugins.two]\nstep = 2\n")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}

    listed = json.loads(sensord("plugins", "--json", env=env).stdout)
    assert [plugin["name"] for plugin in listed] == ["installed", "intel", "nftables", "syslog", "webhook"]
    done = sensord(
        "analyze", DEMO, "--json", "--plugin", tmp_path / "folder", "--config", tmp_path / "sensord.toml", env=env
    )
    summary = json.loads(done.stdout)["summary"]
    steps = {name: plugin["counts"]["flows"] / summary["flows"] for name, plugin in summary["plugins"].items()}
    assert steps == {"one": 1, "two": 2, "installed": 3}


@pytest.mark.parametrize(
    ("body", "errors", "why"),
    [
        ("def new_connection(self, c): raise KeyError(c.uid)", MAX_ERRORS, "raised 20 times"),
        ("def new_connection(self, c): sys.exit(3)", MAX_ERRORS, "raised 20 times"),
        ("def sensord_init(self): 1 / 0\n    def incident(self, incident): 1 / 0", 1, "sensord_init raised"),
        ("def new_connection(self, c): time.sleep(60)", 1, "new_connection timed out"),
        ("def notice_policy(self, incident):\n        while True: incident.severity = 9", 1, "notice_policy timed out"),
        ("def sensord_init(self): self.every(9, time.sleep, 60)", 1, "a timer timed out"),
    ],
)
def test_plugin_error_or_timeout_is_isolated(tmp_path, body, errors, why):
    plugins = write_plugin(tmp_path / "bad.py", body), write_plugin(tmp_path / "good.py", COUNTER)
    limits = Limits(plugin_seconds=1) if "timed out" in why else Limits()
    analysis = analyze(DEMO, plugins=plugins, config=Config(limits=limits))
    bad, good = analysis.summary["plugins"].values()
    assert bad["errors"] == errors and why in bad["switched_off"]
    assert good["counts"]["flows"] == analysis.summary["flows"]
    assert analysis.incidents == analyze(DEMO).incidents


def test_invalid_policy_modification_is_discarded(tmp_path):
    spoiler = write_plugin(tmp_path / "bad.py", "def notice_policy(self, incident): incident.severity = 'high'")
    analysis = analyze(DEMO, plugins=[spoiler])
    assert analysis.summary["plugins"]["bad"]["errors"] >= 4 and analysis.incidents == analyze(DEMO).incidents


def test_manual_documents_every_event():
    manual = (ROOT / "docs/plugins.md").read_text()
    derived = {*BATCH_EVENTS, *(f"log_{path}" for path in BATCH_EVENTS.values())}
    signatures = [f"`{name}({', '.join(event.arguments)})`" for name, event in EVENTS.items() if name not in derived]
    assert [each for each in [*signatures, "`log_<path>(rec)`", "`<path>_batch(batch)`"] if each not in manual] == []
