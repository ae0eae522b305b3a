"""The command group: lazy loading, usage errors, interrupts and the installation of shell completion."""

import re
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from sensord.cli import app
from sensord.errors import SensordError
from tests.conftest import ROOT

COMMAND_NAMES = app.list_commands(click.Context(app))


def invoke_app(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_help_lists_every_command_with_a_summary():
    result = invoke_app("--help")
    assert re.findall(r"(?m)^  (\w+)  +[A-Z]", result.stdout) == COMMAND_NAMES and len(COMMAND_NAMES) == 16


def test_a_command_imports_only_its_own_module():
    program = f"""
import sys
from sensord.cli import app
for name in {COMMAND_NAMES}:
    app([name, "--help"], standalone_mode=False)
    imported = [each for each in {COMMAND_NAMES} if sys.modules.pop("sensord.cli." + each, None)]
    assert imported == [name], imported
assert not {{"numpy", "polars", "rich", "shellingham"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "Commands:"),
        ("model", "Commands:"),
        ("analyse", "Did you mean 'analyze'?"),
        ("analyze", "Missing argument 'INPUTS...'"),
        ("analyze x --sinse 3", "No such option '--sinse'"),
        ("analyze x --workers many", "Invalid value for '--workers'"),
        ("hunt x --limit 101", "Invalid value for '--limit'"),
        ("hunt x --view long", "'long-connections'"),
        ("analyze ''", "the path is empty"),
        ("analyze x --out ''", "'--out': the path is empty"),
        ("train x", "Missing option '--model'"),
    ],
)
def test_usage_error_has_status_2_and_names_the_cause(arguments, expected):
    result = invoke_app(*shlex.split(arguments))
    assert (result.exit_code, result.stdout) == (2, "") and expected in result.stderr


@pytest.mark.parametrize(
    ("function_name", "argument"),
    [("sensord.cli.commands.import_module", "--help"), ("sensord.cli.status.send_daemon_command", "status")],
)
def test_click_prints_nothing_on_interrupt(function_name, argument, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(function_name, raise_interrupt)
    result = invoke_app(argument)
    assert (result.exit_code, result.output) == (130, "")


@pytest.mark.parametrize(
    ("shell", "script_name", "startup_names"),
    [
        ("bash", ".bash_completions/sensord.sh", [".bashrc"]),
        ("zsh", ".zfunc/_sensord", [".zshrc"]),
        ("fish", ".config/fish/completions/sensord.fish", []),
    ],
)
def test_installing_completion_again_replaces_only_the_script(shell, script_name, startup_names, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("shellingham.detect_shell", lambda: (shell, shell))
    for name in startup_names:
        (tmp_path / name).write_bytes(b"# caf\xe9")
    assert invoke_app("--install-completion").exit_code == 0
    (tmp_path / script_name).write_text("an earlier release's script")
    assert invoke_app("--install-completion").exit_code == 0

    script = (tmp_path / script_name).read_text()
    assert f"_SENSORD_COMPLETE={shell}_complete" in script and script == invoke_app("--show-completion").stdout
    for name in startup_names:
        original_line, added_line = (tmp_path / name).read_bytes().splitlines()
        assert original_line == b"# caf\xe9" and script_name.split("/")[0].encode() in added_line


def test_completion_for_an_unsupported_shell_is_refused(monkeypatch):
    monkeypatch.setattr("shellingham.detect_shell", lambda: ("tcsh", "/bin/tcsh"))
    with pytest.raises(SensordError, match="not for tcsh"):
        invoke_app("--show-completion")
