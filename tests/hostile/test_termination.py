"""A command that is terminated, or exceeds a file size limit, reports it and leaves no temporary file."""

import resource
import signal
import subprocess
import time

import pytest

from tests.conftest import ROOT, SENSORD
from tests.packets import build_capture, build_conversation


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize(("arguments", "expected_files"), [("flows - -o {}/x.csv", []), ("analyze - --out {}", [])])
def test_signal_leaves_no_temporary_file(arguments, expected_files, signal_number, tmp_path):
    command, reset_signal_handler = (
        [*SENSORD, *arguments.format(tmp_path).split()],
        lambda: signal.signal(signal_number, signal.SIG_DFL),
    )
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT, preexec_fn=reset_signal_handler) as process:
        process.stdin.write(
            build_capture(build_conversation()) * 2000
        )  # exceeds the pipe's buffer, so reading has begun
        process.stdin.flush()
        while not any(path.name not in expected_files for path in tmp_path.iterdir()):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal_number)
        assert process.wait(300) == -signal_number
    assert [path.name for path in tmp_path.iterdir()] == expected_files


@pytest.mark.parametrize("name", ["x.csv", "x.parquet", "conn.log"])
def test_file_size_error_names_output_file(name, sensord, tmp_path):
    arguments = ("analyze", "--out", tmp_path) if name == "conn.log" else ("flows", "-o", tmp_path / name)
    sensord(*arguments, "pcaps/demo.pcap")  # writes the kernel cache before the limit applies
    before = (tmp_path / name).read_bytes()
    process = sensord(
        *arguments,
        "pcaps/demo.pcap",
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000,) * 2),
    )
    assert process.stderr == f"sensord: {tmp_path / name}: File too large\n"
    assert (tmp_path / name).read_bytes() == before
