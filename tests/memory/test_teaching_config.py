"""`teach --config` analyses its inputs as the site's sensor does."""

import pytest

from sensord import Config, analyze, teach
from sensord.config import Suppression
from sensord.errors import SensordError
from sensord.training.inputs import TrainingInputs
from tests.channels.traffic import save_packets
from tests.incidents.test_incidents import build_scan
from tests.memory.test_unknown_protocols import build_run, build_text_messages


@pytest.fixture
def scan_capture(tmp_path):
    return save_packets(tmp_path / "scan.pcap", [*build_scan(src="2001:db8:1::1", dst="2001:db8:2::1", ports=200)])


def test_benign_lesson_keeps_a_scan_that_home_nets_make_outbound(scan_capture, sensord, tmp_path):
    (tmp_path / "c.toml").write_text('home_nets = ["2001:db8:1::/48"]')
    options = "--label", "benign", "--model", tmp_path / "model", "--config", tmp_path / "c.toml"
    assert "still reported" in sensord("teach", scan_capture, *options, "--dry-run").stdout


def test_benign_lesson_covers_an_external_scan_despite_a_suppression(scan_capture, tmp_path):
    config = Config(suppress=(Suppression(family="port_scan"),))
    taught = teach(scan_capture, tmp_path / "model", label="benign", config=config, dry_run=True)
    assert "no longer reported: port_scan from 2001:db8:1::1 to 2001:db8:2::1" in taught.channels


def test_signatures_apply_to_channels_and_flows(tmp_path):
    (tmp_path / "s.toml").write_text('version = 1\n[agent]\ntcp = [{ text = ["HELO|", "WAIT "] }]')
    config = Config(signatures=(str(tmp_path / "s.toml"),))
    capture = save_packets(tmp_path / "x.pcap", build_run(build_text_messages, "192.168.7.20", "198.51.100.9", 4781))
    options = {"label": "agent", "attackers": ["192.168.7.20"]}
    default, taught = (
        teach(capture, tmp_path / name, config=each, **options) for name, each in [("a", None), ("b", config)]
    )
    assert default.lesson.id != taught.lesson.id
    assert [each.family for each in analyze(capture, model=taught.model, config=config).incidents] == ["agent"]

    for each, expected in (Config(), 0), (config, 1):
        table = TrainingInputs([capture], "benign", config=each).load_labelled_rows(taught.model)
        assert table.values[:, table.names.index("is_known")].max() == expected


def test_config_with_a_verdict_is_refused(tmp_path):
    with pytest.raises(SensordError, match="--config applies to captures and logs"):
        teach((), tmp_path / "model", label="benign", domain="example.org", config=Config())
