"""The configuration, logs, clock and state, without a network."""

import re
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord import analyze
from sensord.capture.files import read_file
from sensord.capture.live.clock import SteadyClock
from sensord.capture.live.interfaces import LiveFrames
from sensord.capture.records import SECOND
from sensord.capture.stats import CaptureStats
from sensord.config import Config, list_options, load_config
from sensord.daemon import settings
from sensord.daemon.state import SNAPSHOT_FILE, State
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.errors import SensordError
from sensord.incidents import persistence
from sensord.sinks.journal import Journal
from sensord.sinks.rotation import RotatingLog
from sensord.sources.live import LiveSource
from tests.conftest import ROOT
from tests.daemon.lab import append_alert, get_metadata

DEMO = ROOT / "pcaps/demo.pcap"
YEAR = 365 * 86400 * SECOND


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[capture]\ninterface = ['a']", "no option `capture.interface`; the nearest is `capture.interfaces`"),
        ("workers = 2", "the nearest is `daemon.workers`"),
        ("[[suppress]]\nfamly = 'x'", "the nearest is `suppress.family`"),
        ("[capture]\ninterfaces = 'eth0'", 'the nearest valid value is ["eth0"]'),
        ("[daemon]\nworkers = 0", "the nearest valid value is 1"),
        ("[daemon]\nworkers = '4'", "the nearest valid value is 4"),
        ("[[suppress]]\nport = 70000", "the nearest valid value is 65535"),
        ("[daemon]\nmetrics = '9000'", "`daemon.metrics` cannot be '9000'"),
        ("plugins = 3", "`plugins` cannot be 3"),
        ("home_nets = ['10.0.0.0/40']", "10.0.0.0/40"),
        ("capture = 3", "`capture`"),
        ("[capture", "Expected ']'"),
    ],
)
def test_config_error_names_nearest_valid_option_or_value(tmp_path, text, expected_message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(SensordError, match=re.escape(expected_message)):
        load_config(tmp_path / "c.toml")


def test_manual_documents_every_option():
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [name for name, _ in list_options(Config) if f"`{name}`" not in manual] == []


def test_table_sizes_scale_with_available_memory(monkeypatch):
    def get_limits(megabytes):
        monkeypatch.setattr(settings, "get_available_memory", lambda: megabytes << 20)
        return settings.Settings(None, {}).read_config().limits

    assert get_limits(256).flows < get_limits(512).flows < get_limits(4096).flows == get_limits(65536).flows


@given(st.lists(st.integers(0, 90), min_size=1, max_size=150))
def test_rotating_log_retains_complete_lines_within_budget(tmp_path_factory, sizes):
    log, lines = RotatingLog(tmp_path_factory.mktemp("log") / "x.json", 800), [b"x" * size + b"\n" for size in sizes]
    for line in lines:
        log.append(line)
    log.close()
    retained = b"".join(path.read_bytes() for path in log.list_files())
    assert min(sum(sizes), 400) <= len(retained) <= 800
    assert retained == b"".join(lines[-retained.count(b"\n") :])


def test_journal_replays_across_files_and_repairs_truncated_line(tmp_path, sensord):
    incident = analyze(DEMO).incidents[0]
    journal = Journal(tmp_path, 1 << 20, 1, 0, bool)
    for number in range(60):
        append_alert(journal, msgspec.structs.replace(incident, id=f"{number:012}"))
    with (tmp_path / "eve.json").open("ab") as torn:
        torn.write(b'{"metadata":{"sequence":["61"],')
    journal = Journal(tmp_path, 1 << 20, 1, 0, bool)
    append_alert(journal, incident)
    assert (tmp_path / "eve.json.1").exists()
    for after in range(62):
        served = [
            int(get_metadata(msgspec.json.decode(line), "sequence")) for line in journal.read_records_after(after, 25)
        ]
        assert served == list(range(after + 1, 62))[:25]
    assert (tmp_path / "incidents.jsonl.1").exists()
    sensord("teach", "--from", tmp_path, "--incident", "0" * 12, "--label", "benign", "--model", tmp_path / "model")


class Replay:
    """The demo capture as a live link, whose wall clock is set by `step` a third of the way through."""

    def __init__(self, step=0, boot=0):
        (self.frames,) = read_file(DEMO, CaptureStats(), 1 << 24)
        self.frames.records["time"] += boot
        self.now, self.lead, self.step = int(self.frames.records["time"][0]), 0, step
        self.clock = SteadyClock(lambda: 1000 * (self.now + self.lead), lambda: 1000 * self.now)
        source = LiveSource(self.generate_batches(), Config(), self.clock)
        self.engine = Engine(source, Model.load(), Config(), live=True)

    def generate_batches(self):
        for start in range(0, len(self.frames), 100):
            records = self.frames.records[start : start + 100].copy()
            self.now = int(records["time"][-1])
            stepped = np.arange(start, start + len(records)) >= 150
            records["time"] += self.step * stepped
            self.lead = self.step * int(stepped[-1])
            self.clock.adjust_timestamps(records["time"])
            yield LiveFrames(self.frames.data, records, self.now, np.zeros(len(records), np.int32))

    def collect_incidents(self):
        incidents = [incident for result in self.engine.run() for incident in result.incidents]
        incidents += self.engine.publish_pending_revisions()
        return list({incident.id: incident for incident in incidents}.values())


@pytest.mark.parametrize("step", [20 * YEAR, -20 * YEAR])
def test_clock_step_changes_only_reported_times(step):
    even, stepped = Replay().collect_incidents(), Replay(step).collect_incidents()
    assert len(even) >= 4
    assert [(each.family, each.src, each.flows) for each in stepped] == [(e.family, e.src, e.flows) for e in even]
    assert (stepped[-1].last_seen - even[-1].last_seen).total_seconds() == step / SECOND


@pytest.mark.parametrize("boot", [600 * SECOND, -20 * YEAR])
def test_incidents_resume_after_restart_with_clock_offset(tmp_path, boot):
    first, second = Replay(), Replay(boot=boot)
    before = {each.id: each.flows for each in first.collect_incidents()}
    State(tmp_path).save_engine(first.engine, 7, {}, wait=True)
    State(tmp_path).restore_engine(second.engine, {})
    after = {each.id: each.flows for each in second.collect_incidents()}
    assert after.keys() == before.keys()
    assert all(after[name] > before[name] for name in before)


def test_format_1_state_loads_completely(tmp_path):
    shutil.copy(Path(__file__).with_name("state-format-1.safetensors"), tmp_path / SNAPSHOT_FILE)
    state, engine = State(tmp_path), Replay().engine
    state.restore_engine(engine, {})
    assert (state.sequence, len(persistence.get_open_ids(engine.tracker))) == (7, 4)
    assert [profile.name for profile in engine.protocols.profiles] == ["udp_7001", "udp_7002"]


def test_corrupt_state_is_quarantined(tmp_path):
    (tmp_path / SNAPSHOT_FILE).write_bytes(b"nonsense")
    assert State(tmp_path).sequence == 0
    assert (tmp_path / "state.damaged").read_bytes() == b"nonsense"
