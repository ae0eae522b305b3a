"""Settings that would match every alert, or none, are refused."""

import json

import pytest

from tests.incidents.test_incidents import DEMO


@pytest.mark.parametrize(
    ("config_text", "expected_message"),
    [
        ("[[suppress]]", "matches all traffic"),
        ('[[suppress]]\nsrc = ""\ndst = "0.0.0.0/0"', "matches all traffic"),
        ('[[suppress]]\nsrc = "10.0.0.1"\ndst = "fd00::1"', "IP versions differ"),
        ('[[suppress]]\nfamily = "portscan"', "the nearest is `port_scan`"),
        ('[[suppress]]\nport = 1\n[[suppress]]\nfamily = "benign"', "rule 2: there is no family 'benign'"),
        ('[[suppress]]\nfamily = "icmp_flood"\nport = 80', "has no ports"),
        ('home_nets = ["::/0"]', "matches every address"),
    ],
)
def test_analyze_rejects_invalid_suppression(sensord, tmp_path, config_text, expected_message):
    (tmp_path / "c.toml").write_text(config_text)
    result = sensord("analyze", DEMO, "--config", tmp_path / "c.toml", "--out", tmp_path / "out", status=1)
    assert expected_message in result.stderr
    assert not (tmp_path / "out").exists()


def test_taught_label_is_a_family_only_with_its_model(sensord, tmp_path):
    sensord("teach", DEMO, "--label", "Load test", "--model", tmp_path / "model")
    (tmp_path / "c.toml").write_text('[[suppress]]\nfamily = "load_test"')
    options = "--config", tmp_path / "c.toml"
    check_command = "run", "--check", "-i", "lo", "--out", tmp_path / "daemon", *options
    assert "there is no family 'load_test'" in sensord(*check_command, status=1).stderr
    sensord(*check_command, "--model", tmp_path / "model")
    sensord("analyze", DEMO, *options, "--model", tmp_path / "model", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/summary.json").read_text())["suppressed"][0] > 0
