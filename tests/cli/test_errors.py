"""Each error gives one line that names its cause and remedy, and preserves existing output."""

import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from sensord.training.base_model import train_model
from sensord.training.data.table import Table
from sensord.training.settings import Settings
from tests.conftest import ROOT, SENSORD, require_programs
from tests.packets import build_conversation, build_pcap, save_capture

DEMO = ROOT / "pcaps/demo.pcap"


@pytest.mark.parametrize("command", ["analyze", "flows"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"time,source,destination\n1,2,3\n" * 9, "not a pcap or pcapng capture"),
        (build_pcap([(1, bytes(20))], link_type=187), "link type 187"),
    ],
)
def test_invalid_input_gives_one_line_error(command, content, words, sensord, tmp_path):
    path = tmp_path / "x\x1b[2J.pcap"
    if content is not None:
        path.write_bytes(content)
    (line,) = sensord(command, path, status=1).stderr.splitlines()
    assert words in line
    assert "; " in line
    assert line.isprintable()


def test_unreadable_file_gives_permission_error(tmp_path):
    require_programs("setpriv")
    path = save_capture(tmp_path / "x.pcap", build_conversation())
    path.chmod(0)
    drop_capabilities = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    process = subprocess.run([*drop_capabilities, *SENSORD, "flows", path], capture_output=True, text=True, cwd=ROOT)
    assert process.returncode == 1
    assert process.stderr.splitlines() == [f"sensord: {path}: permission denied; make it readable, or run as its owner"]


def test_invalid_options_are_rejected(sensord, tmp_path):
    assert "cannot compile the filter" in sensord("flows", DEMO, "--filter", "prot 80", status=1).stderr
    assert ".parquet" in sensord("flows", DEMO, "-o", tmp_path / "x.xls", status=1).stderr
    assert "holds no model" in sensord("analyze", DEMO, "--model", tmp_path, status=1).stderr


def test_failed_run_preserves_previous_output(sensord, tmp_path):
    sensord("flows", DEMO, "-o", output := tmp_path / "flows.csv")
    before = output.read_bytes()
    sensord("flows", tmp_path / "missing.pcap", "-o", output, status=1)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
    assert not output.stat().st_mode & stat.S_IRWXO


def test_model_with_unknown_features_is_rejected(sensord, tmp_path):
    values = np.random.default_rng(0).random((60, 2))
    table = Table(["duration", "root_shell"], values, np.where(values[:, 1] > 0.5, "benign", "attack"))
    train_model(table, Settings(select="none", encoder_steps=2)).save(tmp_path)
    assert "lacks: root_shell" in sensord("analyze", DEMO, "--model", tmp_path, status=1).stderr


def test_analyze_imports_no_training_library(tmp_path):
    script = f"import sys, sensord; sensord.analyze({str(DEMO)!r}, {str(tmp_path)!r}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=ROOT)
    assert not {"torch", "lightgbm", "sklearn", "dask", "polars", "zmq"} & set(loaded.stdout.split())
