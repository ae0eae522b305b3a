"""The table of commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from sensord.cli.completion import install_completion_option, show_completion_option
from sensord.version import __version__

# By the name of a command, which is also the name of its module
_FUNCTION_NAMES = {
    "analyze": "analyze_inputs",
    "run": "run_daemon",
    "status": "print_status",
    "watch": "watch_alerts",
    "keys": "create_keys",
    "flows": "meter_flows",
    "hunt": "rank_channels",
    "inspect": "inspect_target",
    "indicators": "print_indicators",
    "plugins": "list_plugins",
    "train": "train_model",
    "teach": "teach_model",
    "classify": "classify_table",
    "evaluate": "evaluate_tables",
    "protocols": "manage_protocols",
    "model": "manage_model",
}


@contextmanager
def _exit_on_interrupt() -> Iterator[None]:
    """Exit before click prints "Aborted!" for a KeyboardInterrupt, since `unwind_on_signals` reports it."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(130) from None


class _LazyGroup(click.Group):
    """A group that imports a command's module on first use."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_FUNCTION_NAMES]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """An unknown `cmd_name` loads every command, so that click can suggest the closest one."""
        for name in [cmd_name] if cmd_name in _FUNCTION_NAMES else _FUNCTION_NAMES:
            self.add_command(getattr(import_module(f"sensord.cli.{name}"), _FUNCTION_NAMES[name]))
        return super().get_command(ctx, cmd_name)

    @_exit_on_interrupt()
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args)

    @_exit_on_interrupt()
    def invoke(self, ctx: click.Context) -> Any:
        return super().invoke(ctx)


@click.group("sensord", cls=_LazyGroup)
@click.version_option(__version__, message="sensord %(version)s", help="Print the version.")
@install_completion_option
@show_completion_option
def app() -> None:
    """A network sensor: flows, unknown protocols and explained incidents, from captures or a live link."""
