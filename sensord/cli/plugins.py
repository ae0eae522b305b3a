"""sensord plugins"""

from collections.abc import Iterator

import click
lazy import msgspec

from sensord.cli.common import PATH_TEXT, json_option
from sensord.util.text import escape_unprintable
lazy from sensord.api.plugins import Description, describe_plugins
lazy from sensord.hooks.events import EVENTS


@click.command("plugins")
@click.argument("named", nargs=-1, type=PATH_TEXT, help="Files, directories or names; by default, all available.")
@click.option("--events", is_flag=True, help="List the events instead.")
@json_option
def list_plugins(named: tuple[str, ...], events: bool, as_json: bool) -> None:
    """List and check plugins, with their events and options."""
    if as_json:
        listed = {name: event._asdict() for name, event in EVENTS.items()} if events else describe_plugins(named)
        print(_encode_json(listed))
    elif events:
        for name, event in EVENTS.items():
            signature = f"{name}({', '.join(event.arguments)})"
            print(f"{signature:30} {event.meaning}")
    else:
        for plugin in describe_plugins(named):
            print(*map(escape_unprintable, _format_plugin(plugin)), "", sep="\n")


def _format_plugin(plugin: Description) -> Iterator[str]:
    yield f"{plugin.name}: {plugin.summary}"
    yield f"  from {plugin.origin}"
    yield f"  on {', '.join(plugin.events)}"
    for option in plugin.options:
        value = "(required)" if option.required else f"= {_encode_json(option.default)}"
        yield f"  {option.name} {value}" + (f"  # {option.help}" if option.help else "")


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()
