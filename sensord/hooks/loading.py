"""Find plugins in files, directories and entry points, validate them, and set their options."""

import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from difflib import get_close_matches
from importlib import metadata, util
from os import PathLike, fspath
from pathlib import Path
from typing import Any, ClassVar, get_origin, get_type_hints

import msgspec

from sensord.errors import SensordError
from sensord.hooks.events import EVENTS
from sensord.hooks.plugin import Plugin
from sensord.util.resources import get_resource_directory

ENTRY_POINTS = "sensord.plugins"

PluginSpecifier = str | PathLike[str] | type[Plugin]  # a file, a directory, a plugin name or a class


@dataclass(frozen=True)
class PluginDefinition:
    name: str
    origin: str
    plugin: type[Plugin]

    @property
    def handlers(self) -> dict[str, Any]:
        public = inspect.getmembers(self.plugin, inspect.isfunction)
        return {name: f for name, f in public if not name.startswith("_") and f is not getattr(Plugin, name, None)}

    @property
    def options(self) -> type[msgspec.Struct]:
        fields: list[Any] = []
        for name, kind in get_type_hints(self.plugin, include_extras=True).items():
            if not name.startswith("_") and get_origin(kind) is not ClassVar and name not in Plugin.__annotations__:
                default = getattr(self.plugin, name, msgspec.NODEFAULT)
                fresh = msgspec.field(default_factory=lambda default=default: deepcopy(default))  # type: ignore[misc]
                fields.append((name, kind) if default is msgspec.NODEFAULT else (name, kind, fresh))
        return msgspec.defstruct("Options", fields, kw_only=True, forbid_unknown_fields=True)

    def check_handlers(self) -> None:
        """Raise ValueError for a handler that would never be called, or whose signature is wrong."""
        for name, function in self.handlers.items():
            if name not in EVENTS:
                nearest = get_close_matches(name, EVENTS, 1, 0)[0]
                raise ValueError(f"there is no event `{name}`; did you mean `{nearest}`? A helper's name starts with _")
            if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
                raise ValueError(f"`{name}` must be a plain method, without async or yield")
            arguments = "self", *EVENTS[name].arguments
            try:
                inspect.signature(function).bind(*arguments)
            except TypeError:
                raise ValueError(f"write `def {name}({', '.join(arguments)})`") from None
            if bool(getattr(function, "filter", "")) != (name == "packet"):
                raise ValueError('`packet`, and no other event, needs a BPF filter: @event(filter="udp port 53")')

    def create_plugin(self, settings: Mapping[str, Any]) -> Plugin:
        try:
            options = msgspec.convert(settings, self.options, dec_hook=lambda kind, value: kind(value))
        except msgspec.ValidationError as error:
            known = ", ".join(self.options.__struct_fields__) or "none"
            raise SensordError(f"[plugins.{self.name}]: {error}; its options are: {known}") from None
        plugin = self.plugin()
        vars(plugin).update(msgspec.structs.asdict(options), name=self.name, counts=Counter())
        if check_options := getattr(plugin, "sensord_check", None):
            check_options()
        return plugin


def list_available_plugins() -> dict[str, Path | metadata.EntryPoint]:
    """Return the bundled and installed plugins by name, without loading them."""
    installed = {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINTS)}
    return {**installed, **{path.stem: path for path in _list_plugin_files(get_resource_directory("plugins"))}}


def load_plugins(specifiers: Sequence[PluginSpecifier], settings: Mapping[str, Mapping[str, Any]]) -> list[Plugin]:
    """Load `specifiers`, and any further plugin that has a table of options in `settings`."""
    found: dict[str, PluginDefinition] = {}
    options = dict(settings)
    paths_first = sorted(settings, key=lambda key: not _is_path(key))
    for index, specifier in enumerate([*specifiers, *paths_first]):
        for definition in [] if index >= len(specifiers) and specifier in found else find_plugins(specifier):
            if found.setdefault(definition.name, definition).origin != definition.origin:
                origins = f"{found[definition.name].origin} and {definition.origin}"
                raise SensordError(f"two plugins have the name {definition.name}: {origins}; rename one")
            if index >= len(specifiers):
                options.setdefault(definition.name, settings[str(specifier)])
    return [
        _run_load_step(definition.origin, definition.create_plugin, options.get(name, {}))
        for name, definition in found.items()
    ]


def find_plugins(specifier: PluginSpecifier) -> Iterator[PluginDefinition]:
    if isinstance(specifier, type):
        yield _run_load_step(
            specifier.__name__, _build_definition, specifier.__name__, specifier.__qualname__, specifier
        )
        return
    text = fspath(specifier)
    names = {} if _is_path(text) else list_available_plugins()
    source = names.get(text) or Path(text).resolve()
    if not isinstance(source, Path):
        yield _run_load_step(source.value, lambda: _build_definition(text, source.value, source.load()))
    elif not source.exists():
        hint = f"did you mean {get_close_matches(text, names, 1, 0)[0]}?" if names else "check the path"
        raise SensordError(f"there is no plugin {text}; {hint}")
    elif paths := _list_plugin_files(source) if source.is_dir() else [source]:
        yield from (
            _run_load_step(
                str(path), _build_definition, path.stem, str(path), _run_load_step(str(path), _import_module, path)
            )
            for path in paths
        )
    else:
        raise SensordError(f"{text}: the directory contains no *.py plugin file")


def _is_path(text: str) -> bool:
    return "/" in text or text.endswith(".py")


def _list_plugin_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!_.]*.py"))


def _import_module(path: Path) -> Any:
    spec = util.spec_from_file_location(f"sensord_plugin_{path.stem}", path)
    if not spec or not spec.loader:
        raise ValueError("the name of a plugin file must end in .py")
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build_definition(name: str, origin: str, source: Any) -> PluginDefinition:
    """Build the definition from `source`: a Plugin subclass, or a module that defines one."""
    members: Iterable[Any] = [source]
    if inspect.ismodule(source):
        members = [
            m for key, m in vars(source).items() if key[0] != "_" and getattr(m, "__module__", "") == source.__name__
        ]
    classes = [member for member in members if inspect.isclass(member) and issubclass(member, Plugin)]
    if len(classes) != 1:
        raise ValueError(f"it must define one subclass of sensord.hooks.Plugin, not {len(classes)}")
    definition = PluginDefinition(name, origin, classes[0])
    definition.check_handlers()
    return definition


def _run_load_step(origin: str, step: Any, *arguments: object) -> Any:
    """Call `step`, and convert any exception from the plugin's code to SensordError."""
    try:
        return step(*arguments)
    except SensordError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == origin]
        cause = f"line {lines[-1]}: {type(error).__name__}: {error}" if lines else error
        raise SensordError(f"cannot load the plugin {origin}: {cause}") from None
