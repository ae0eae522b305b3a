"""sensord --install-completion, sensord --show-completion"""

import os
from pathlib import Path

import click
lazy import shellingham
lazy from click.shell_completion import BashComplete, FishComplete, ZshComplete

from sensord.errors import SensordError

# By shell, relative to the home directory
_SCRIPT_PATHS = {
    "bash": ".bash_completions/sensord.sh",
    "zsh": ".zfunc/_sensord",
    "fish": ".config/fish/completions/sensord.fish",
}
# By shell: a start-up file and the line in it that loads the script. fish needs none.
_STARTUP_LINES = {
    "bash": (".bashrc", "source '{script_path}'"),
    "zsh": (".zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit"),
}


def _detect_shell() -> str:
    try:
        shell, _ = shellingham.detect_shell()
    except shellingham.ShellDetectionFailure:
        shell = "a process without a parent shell"
    if shell not in _SCRIPT_PATHS:
        raise SensordError(f"completion is available for bash, zsh and fish, not for {shell}")
    return shell


def _generate_script(context: click.Context, shell: str) -> str:
    completion_class = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}[shell]
    return completion_class(context.command, {}, "sensord", "_SENSORD_COMPLETE").source()


def _append_missing_line(path: Path, line: bytes) -> None:
    with path.open("a+b") as file:
        file.seek(0)
        if line not in file.read().splitlines():
            file.write(b"\n" + line + b"\n")


def _install_completion(context: click.Context, parameter: click.Parameter, is_set: bool) -> None:
    if not is_set or context.resilient_parsing:
        return
    shell = _detect_shell()
    script_path = Path.home() / _SCRIPT_PATHS[shell]
    script_path.parent.mkdir(parents=True, exist_ok=True)
    script_path.write_text(_generate_script(context, shell))
    if shell in _STARTUP_LINES:
        file_name, line = _STARTUP_LINES[shell]
        _append_missing_line(Path.home() / file_name, os.fsencode(line.format(script_path=script_path)))
    print(f"{shell} completion installed in {script_path}; it takes effect in a new shell")
    context.exit()


def _show_completion(context: click.Context, parameter: click.Parameter, is_set: bool) -> None:
    if is_set and not context.resilient_parsing:
        print(_generate_script(context, _detect_shell()), end="")
        context.exit()


install_completion_option = click.option(
    "--install-completion",
    is_flag=True,
    expose_value=False,
    callback=_install_completion,
    help="Install completion for the current shell.",
)
show_completion_option = click.option(
    "--show-completion",
    is_flag=True,
    expose_value=False,
    callback=_show_completion,
    help="Show completion for the current shell, to copy it or customize the installation.",
)
