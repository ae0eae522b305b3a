"""Ctrl-C and exhausted memory end a command with one line, also while its threads run."""

import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT, SENSORD
from tests.waiting import wait_until

OUT_OF_MEMORY = r"sensord: out of memory; raise the address space limit of [\d,]+ MB \(ulimit -v\), .*\n"
PLUGIN = """
import pathlib, time
from sensord.hooks import Plugin
class Slow(Plugin):
    def connection_state_remove(self, c):
        pathlib.Path(__file__).with_name("running").touch()
        time.sleep(0.01)
"""


def start_command(command):
    def reset_signal_handler():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it

    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT, preexec_fn=reset_signal_handler)


def read_messages(process):
    return re.sub(r".*compiling kernels.*\n", "", process.communicate(timeout=600)[1])


def build_program(statements):
    """Return a command that runs `statements` in place of a subcommand."""
    program = "import signal, threading, time, weakref\nfrom sensord import cli\n"
    program += f"def run_statements():\n    {statements}\ncli.app = run_statements\ncli.main()"
    return [sys.executable, "-c", program]


def test_interrupt_while_the_stages_run(tmp_path):
    (tmp_path / "slow.py").write_text(PLUGIN)
    options = "--out", tmp_path / "out", "--plugin", tmp_path / "slow.py"
    with start_command([*SENSORD, "analyze", "pcaps/demo.pcap", *options]) as process:
        wait_until(lambda: (tmp_path / "running").exists() or process.poll() is not None, 600)
        assert len([*Path(f"/proc/{process.pid}/task").iterdir()]) > 2
        process.send_signal(signal.SIGINT)
        assert (read_messages(process), process.returncode) == ("sensord: interrupted\n", -signal.SIGINT)
    assert not [*tmp_path.glob("out/*")]


def test_interrupt_in_a_finalizer_is_not_lost():
    statements = "weakref.finalize(set(), signal.raise_signal, signal.SIGINT); time.sleep(30); print('continued')"
    with start_command(build_program(statements)) as process:
        process.wait(20)
        assert (read_messages(process), process.returncode) == ("sensord: interrupted\n", -signal.SIGINT)


@pytest.mark.parametrize(
    ("arguments", "megabytes"),
    [
        ("analyze pcaps/demo.pcap --out {}", 40),  # NumPy cannot be loaded
        ("analyze pcaps/demo.pcap --out {}", 100),  # OpenBLAS would abort
        ("analyze pcaps/demo.pcap --out {}", 250),  # LLVM cannot be loaded
        ("analyze pcaps/demo.pcap --out {}", 1300),
        ("hunt pcaps/demo.pcap", 1300),
        ("flows pcaps/demo.pcap -o {}/flows.csv", 600),
    ],
)
def test_address_space_limit(arguments, megabytes, sensord, tmp_path):
    def limit_address_space():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20,) * 2)

    process = sensord(*arguments.format(tmp_path).split(), status=1, preexec_fn=limit_address_space)
    assert re.fullmatch(OUT_OF_MEMORY, process.stderr)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(("megabytes", "expected"), [(150, OUT_OF_MEMORY), (350, OUT_OF_MEMORY), (600, "")])
def test_polars_either_fits_in_the_address_space_or_is_refused(megabytes, expected):
    """Otherwise it aborts, crashes, or imports without its binary."""
    statements = "import polars; assert polars.scan_csv(b'a\\n1').collect(engine='streaming').item() == 1"
    command = ["prlimit", f"--as={megabytes << 20}", "env", "POLARS_MAX_THREADS=4", *build_program(statements)]
    with start_command(command) as process:
        assert re.fullmatch(expected, read_messages(process))
        assert process.returncode == bool(expected)


def test_failed_allocation_in_a_thread():
    statements = "threading.Thread(target=bytearray, args=[1 << 60]).start(); time.sleep(30)"
    with start_command(build_program(statements)) as process:
        assert re.fullmatch(r"sensord: out of memory; .*\n", read_messages(process))
        assert process.returncode == 1


def test_warning_near_the_control_group_limit():
    command = build_program("block = b'x' * (100 << 20); time.sleep(0.5)")
    command[-1] = "from sensord.util import memory\nmemory.get_available_memory = lambda: 100 << 20\n" + command[-1]
    with start_command(command) as process:
        (line,) = read_messages(process).splitlines()
    assert "almost out of memory: the kernel kills this process at 100 MB" in line
