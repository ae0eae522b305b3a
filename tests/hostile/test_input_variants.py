"""Format variants of configuration and intel files."""

import pytest

from sensord import analyze, load_config, try_plugin
from tests.conftest import ROOT
from tests.packets import SERVER, build_conversation, save_capture


def test_config_paths_expand_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    (tmp_path / "c.toml").write_text('signatures = ["~/mine.toml"]\n[daemon]\nout = "~/logs"')
    config = load_config(tmp_path / "c.toml")
    assert (config.signatures, config.daemon.out) == (("/home/me/mine.toml",), "/home/me/logs")


def test_suppression_accepts_family_title(tmp_path):
    (tmp_path / "c.toml").write_text('[[suppress]]\nfamily = "Port scan"')
    analysis = analyze(ROOT / "pcaps/demo.pcap", config=load_config(tmp_path / "c.toml"))
    assert analysis.summary["suppressed"][0] > 0
    assert "port_scan" not in [incident.family for incident in analysis.incidents]


@pytest.mark.parametrize(
    "text",
    [
        '"#fields"\t"indicator"\t"indicator_type"\n"{}"\t"Intel::ADDR"\n',
        '"#fields","indicator","indicator_type"\n"{}","Intel::ADDR"\n',
        "Indicator;Indicator_Type\n{};Intel::ADDR\n;\n",
        '"indicator","indicator_type"\n"{}","Intel::ADDR"\n',
    ],
)
def test_intel_file_accepts_spreadsheet_export(text, tmp_path):
    (tmp_path / "intel").write_text(text.format(SERVER))
    trial = try_plugin("intel", save_capture(tmp_path / "x", build_conversation()), files=[str(tmp_path / "intel")])
    assert [incident.dst for incident in trial.incidents] == [SERVER]
