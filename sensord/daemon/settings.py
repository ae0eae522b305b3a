"""Derive the daemon's directories, table sizes and model from the configuration and the command line."""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sensord import log
from sensord.api.models import check_meter
from sensord.capture.bpf import compile_filter
from sensord.capture.live.interfaces import check_interfaces
from sensord.config import Config, Limits, list_options, load_config
from sensord.detect import model_files
from sensord.detect.model import Model, RebuildRequiredError
from sensord.errors import SensordError
from sensord.hooks.loading import load_plugins
from sensord.incidents.validation import check_suppressions
from sensord.payload.signatures import Signatures
from sensord.schema import features
from sensord.sinks.output_directory import check_daemon_files
from sensord.sinks.registry import list_output_files
from sensord.sinks.zeromq.endpoints import get_default_socket_directory
from sensord.sinks.zeromq.publisher import check_authentication
from sensord.sources.logs.follower import check_followable
from sensord.training.incremental import teaching
from sensord.util.memory import MB, get_available_memory

DEFAULT_MEMORY_MB, MIN_TABLES_MB = 500, 16
PROGRAM_MB = 320  # the interpreter, the libraries, queued batches, protocol inference, and tables of a fixed size
RELOADABLE = "home_nets", "suppress.", "daemon.model", "daemon.name", "zmq.clients", "logs.alerts_mb", "logs.flows_mb"


@dataclass(frozen=True)
class Settings:
    path: Path | None
    overrides: Mapping[str, Mapping[str, Any]]  # by section, from the command line
    plugins: tuple[str, ...] = ()
    force: bool = False  # accept a model that was trained on another meter's tables

    def read_config(self) -> Config:
        """Return the configuration with every default filled in."""
        config = load_config(self.path)
        config = replace(config, plugins={name: {} for name in self.plugins} | config.plugins)
        for name, options in self.overrides.items():
            specified = {key: value for key, value in options.items() if value not in (None, "", ())}
            config = replace(config, **{name: replace(getattr(config, name), **specified)})
        daemon = config.daemon
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        out = daemon.out or str(home / "sensord")
        daemon = replace(
            daemon,
            name=daemon.name or socket.gethostname(),
            out=out,
            state=daemon.state or str(Path(out, "state")),
            sockets=daemon.sockets or str(get_default_socket_directory()),
            memory_mb=daemon.memory_mb or min(DEFAULT_MEMORY_MB, get_available_memory() * 7 // 8 // MB),
        )
        capture = replace(config.capture, ring_mb=min(config.capture.ring_mb, max(daemon.memory_mb // 10, 1)))
        limits = _size_tables(config.limits, daemon.memory_mb - PROGRAM_MB - capture.ring_mb)
        return replace(config, daemon=daemon, capture=capture, limits=limits)


def _size_tables(limits: Limits, megabytes: int) -> Limits:
    """Divide `megabytes` among the tables whose `limits` have their default values."""
    size, defaults = max(megabytes, MIN_TABLES_MB) * MB, Limits()
    fitted = {
        "flows": size * 28 // 100 // 290,
        "active_flows": size * 26 // 100 // 900,
        "context_windows": size * 8 // 100 // 96,
        "channels": min(size * 13 // 100 // 1400, 1 << 24),
        "analyzer_mb": min(max(size * 19 // 100 // MB, 8), 4096),
        "identity_mb": min(size * 6 // 100 // MB, 4096),
    }
    caps = {
        name: min(cap, 1 << 28) if getattr(limits, name) == getattr(defaults, name) else getattr(limits, name)
        for name, cap in fitted.items()
    }
    return replace(limits, **caps | {"flows": max(caps["flows"], caps["active_flows"] + 1)})


def validate_config(config: Config) -> None:
    """Raise SensordError if the daemon could not start with `config`. This has no side effects."""
    if config.capture.interfaces or not config.capture.follow:
        check_interfaces(config.capture.interfaces)
    for path in map(Path, config.capture.follow):
        check_followable(path)
    load_plugins((), config.plugins)
    if config.capture.filter:
        compile_filter(config.capture.filter)
    if config.zmq.endpoint:
        check_authentication(config.zmq)
    Signatures([*map(Path, config.signatures)])
    check_daemon_files(Path(config.daemon.out), list_output_files(config, live=True))


def merge_reloadable_options(running: Config, requested: Config) -> Config:
    """Return `running` with the RELOADABLE options of `requested`."""
    if bool(running.zmq.secret_key) != bool(requested.zmq.secret_key):
        raise SensordError("adding or removing `zmq.secret_key` (CURVE) requires a restart")
    return replace(
        running,
        home_nets=requested.home_nets,
        suppress=requested.suppress,
        daemon=replace(running.daemon, model=requested.daemon.model, name=requested.daemon.name),
        zmq=replace(running.zmq, clients=requested.zmq.clients),
        logs=replace(running.logs, alerts_mb=requested.logs.alerts_mb, flows_mb=requested.logs.flows_mb),
    )


def list_restart_options(running: Config, requested: Config) -> list[str]:
    def get_option(config: Any, name: str) -> Any:
        for part in name.split("."):
            config = getattr(config, part)
        return config

    names = (name for name, _ in list_options(Config) if not name.startswith(RELOADABLE))
    return [name for name in names if get_option(running, name) != get_option(requested, name)]


def get_model_directory(config: Config) -> Path:
    return Path(config.daemon.model or Path(config.daemon.state, "model"))


def get_model_mtimes(config: Config) -> list[int]:
    """Return the modification times of the model files that exist."""
    mtimes = []
    for name in model_files.TAUGHT_FILE, model_files.BASE_FILE:
        with suppress(OSError):
            mtimes.append((get_model_directory(config) / name).stat().st_mtime_ns)
    return mtimes


def load_model(config: Config, force: bool = False, refresh: bool = True) -> Model:
    """Load the site's model, or the bundled one if there is none. `refresh` allows rewriting taught.safetensors.

    `force` accepts a model that was trained on another meter's tables.
    """
    directory = get_model_directory(config)
    is_empty = not (config.daemon.model and (not directory.is_dir() or any(directory.iterdir())))
    model = (
        Model.load()
        if is_empty and not model_files.list_model_files(directory)
        else _load_site_model(directory, refresh)
    )
    model.bind(list(features.ALL))
    if not force:
        check_meter(model)
    check_suppressions(config, model)
    return model


def _load_site_model(directory: Path, refresh: bool) -> Model:
    """Rebuild an unusable or outdated taught.safetensors: on disk if possible, otherwise in memory."""
    try:
        return teaching.load_stored_model(directory)
    except RebuildRequiredError as error:
        if refresh:
            log.warning(f"rebuilding {directory / model_files.TAUGHT_FILE}, which {error.cause}")
            try:
                run_subcommand("model", "refresh", f"--model={directory}")
            except SensordError as job_error:
                log.warning(f"cannot rewrite {directory / model_files.TAUGHT_FILE}: {job_error}")
    try:
        return teaching.load_current_model(directory)
    except SensordError as error:
        log.warning(f"cannot apply the lessons again; trying the stored model: {error}")
        return Model.load(directory)


def run_subcommand(*arguments: str) -> str:
    """Run a sensord command in a process of its own, so that its libraries and memory do not stay in the daemon."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.run(
        [sys.executable, "-m", "sensord", *arguments], capture_output=True, text=True, env=environment
    )
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2].removeprefix("sensord: ")
        raise SensordError(last_line or f"`sensord {arguments[0]}` ended with status {process.returncode}")
    return process.stdout
