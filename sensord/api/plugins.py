"""List the available plugins, and test one on a capture."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from sensord.api.analysis import analyze
from sensord.capture.inputs import Source
from sensord.config import Config, Logs
from sensord.errors import SensordError
from sensord.hooks.loading import PluginDefinition, PluginSpecifier, find_plugins, list_available_plugins
from sensord.incidents.incident import Incident


@dataclass(frozen=True)
class Option:
    name: str
    required: bool
    default: Any
    help: str


@dataclass(frozen=True)
class Description:
    name: str
    origin: str
    summary: str
    events: list[str]
    options: list[Option]


@dataclass(frozen=True)
class Trial:
    counts: dict[str, int]  # the plugin's counters
    notices: list[Incident]  # raised by the plugin, in time order
    incidents: list[Incident]  # all incidents, in ranked order
    logs: dict[str, list[dict[str, Any]]]  # the rows of conn.log, notice.log and the plugin's logs


def describe_plugins(specifiers: Sequence[PluginSpecifier] = ()) -> list[Description]:
    """Load plugins without starting them; by default, the bundled and installed ones."""
    return [
        _describe_plugin(definition)
        for item in specifiers or sorted(list_available_plugins())
        for definition in find_plugins(item)
    ]


def _describe_plugin(definition: PluginDefinition) -> Description:
    options = []
    for field in msgspec.structs.fields(definition.options):
        descriptions = [getattr(note, "description", None) for note in getattr(field.type, "__metadata__", ())]
        default = getattr(definition.plugin, field.name, None)
        options.append(Option(field.name, field.required, default, " ".join(filter(None, descriptions))))
    summary = definition.plugin.__doc__ or getattr(inspect.getmodule(definition.plugin), "__doc__", "") or ""
    return Description(
        definition.name, definition.origin, summary.strip().partition("\n")[0], [*definition.handlers], options
    )


def try_plugin(plugin: PluginSpecifier, source: Source, /, config: Config | None = None, **options: Any) -> Trial:
    """Run `plugin` with `options` on a capture or Scapy packets. Raise AssertionError if a handler fails."""
    definition, *others = find_plugins(plugin)
    if others:
        raise SensordError(f"{plugin} defines {len(others) + 1} plugins; `try_plugin` takes one")
    config = msgspec.structs.replace(config or Config(), logs=Logs(zeek_json=True), plugins={definition.name: options})
    with TemporaryDirectory() as out:
        analysis = analyze(source, out, config=config, plugins=[plugin])
        logs = {path.stem: msgspec.json.Decoder().decode_lines(path.read_bytes()) for path in Path(out).glob("*.log")}
    health = analysis.summary["plugins"][definition.name]
    if errors := health["errors"]:
        raise AssertionError(f"the plugin {definition.name} failed {errors} times; the log on standard error says how")
    notices = sorted(
        (incident for incident in analysis.incidents if incident.note), key=lambda notice: notice.last_seen
    )
    return Trial(health["counts"], notices, analysis.incidents, logs)
