"""The daemon's lifecycle: start-up, signals, reloads and lessons."""

import os
import signal
from dataclasses import asdict
from datetime import date
from functools import partial
from pathlib import Path
from threading import Lock, Thread
from typing import Any

from msgspec.structs import replace

from sensord import log
from sensord.capture.live.interfaces import LiveInput
from sensord.config import Config
from sensord.daemon import settings, systemd
from sensord.daemon.control import ControlServer
from sensord.daemon.sensor import Sensor
from sensord.daemon.settings import Settings
from sensord.daemon.state import try_lock_directory
from sensord.daemon.warmup import load_kernels
from sensord.errors import SensordError
from sensord.flows.table import TICK_BITS
from sensord.sinks.zeromq.endpoints import get_default_endpoint, get_default_socket_directory
from sensord.storage.atomic import DIRECTORY_MODE
lazy from sensord.api.descriptions import format_outcome
lazy from sensord.api.inspection import inspect
lazy from sensord.api.training import teach
lazy from sensord.daemon.metrics import serve_metrics
lazy from sensord.training.incremental.incident_feedback import is_flow_lesson
lazy from sensord.training.incremental.scopes import VerdictTerms


class Service:
    def __init__(self, initial_settings: Settings) -> None:
        os.umask(0o027)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        self._settings, self._change_lock = initial_settings, Lock()
        self._startup_config = config = initial_settings.read_config()
        settings.validate_config(config)
        capture = config.capture
        self._source = LiveInput(capture.interfaces, capture.ring_mb << 20, capture.promiscuous, 1 << TICK_BITS)
        with systemd.extend_start_timeout("Compiling kernels"):
            config = _lock_directories(config)
            model = settings.load_model(config, self._settings.force)
            self._model_mtimes = settings.get_model_mtimes(config)
            load_kernels(config, model, self._source)
            self._sensor = sensor = Sensor(config, model, self._source)
        status = partial(sensor.run_task, sensor.get_status)
        commands: Any = {
            "status": status,
            "reload": self.reload,
            "teach": self.teach_incident,
            "rollback": self.rollback_lesson,
        }
        self._control = ControlServer(Path(config.daemon.sockets), commands)
        if config.daemon.metrics:
            serve_metrics(config.daemon.metrics, status)

    def run(self) -> None:
        """Capture until SIGTERM or SIGINT."""
        signal.signal(signal.SIGHUP, lambda *_: self._reload_in_thread(include_config=True))
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, self._handle_stop_signal)
        self._source.start()
        config = self._sensor.config
        locations = {"out": config.daemon.out, "endpoint": config.zmq.endpoint, "sockets": config.daemon.sockets}
        log.info(
            "capturing", interfaces=config.capture.interfaces, model=self._sensor.engine.model.version, **locations
        )
        systemd.send_notification("READY=1", f"STATUS=Capturing on {', '.join(config.capture.interfaces)}")
        self._sensor.run(self._poll_model_files)
        self._control.path.unlink(missing_ok=True)
        log.info("stopped", packets=self._source.captured, kernel_drops=self._source.dropped)

    def _handle_stop_signal(self, *_: object) -> None:
        systemd.send_notification("STOPPING=1")
        self._source.stop()

    def reload(self, include_config: bool = True) -> str:
        """Reload the model and, with `include_config`, the configuration and log files. An error changes nothing."""
        sensor = self._sensor
        with self._change_lock:
            config, restart_options = sensor.config, []
            if include_config:
                sensor.run_task(sensor.reopen_logs)
                requested = self._settings.read_config()
                config, restart_options = (
                    settings.merge_reloadable_options(config, requested),
                    settings.list_restart_options(self._startup_config, requested),
                )
            model_mtimes = settings.get_model_mtimes(config)
            if not include_config:
                self._model_mtimes = model_mtimes  # so that a rejected model is not retried each second
            model = settings.load_model(config, self._settings.force)
            sensor.run_task(lambda: sensor.apply_config(config, model))
            self._model_mtimes = model_mtimes
        log.info("reloaded", model=model.version)
        if restart_options:
            log.warning("some changes take effect only after a restart", options=restart_options)
        return model.version

    def teach_incident(
        self,
        incident: str,
        label: str = "",
        force: bool = False,
        as_json: bool = False,
        dry_run: bool = False,
        domain: str = "",
        signature_id: int | None = None,
        reason: str = "",
        expires: str = "",
    ) -> str:
        """Store a verdict or prototypes in this process. A lesson that refits the trees runs in another."""
        config = self._sensor.config
        source = inspect(config.daemon.out, str(incident)).incident if incident else None
        terms = VerdictTerms(domain, signature_id, reason, date.fromisoformat(expires) if expires else None)
        if source and not expires and is_flow_lesson(source, str(label), terms):
            options = f"--from={config.daemon.out}", f"--incident={incident}", f"--label={label}", f"--reason={reason}"
            flags = {"--force": force, "--json": as_json, "--dry-run": dry_run}
            return self._change_model("teach", *options, *(flag for flag, is_set in flags.items() if is_set))
        with self._change_lock:
            directory = settings.get_model_directory(config)
            outcome = teach(source or (), directory, label=str(label), dry_run=bool(dry_run), **asdict(terms))
        self.reload(include_config=False)
        return format_outcome(outcome, as_json, dry_run)

    def rollback_lesson(self, lesson: str = "") -> str:
        return self._change_model("model", "rollback", last=("--", str(lesson)))

    def _change_model(self, *command: str, last: tuple[str, ...] = ()) -> str:
        with self._change_lock:
            report = settings.run_subcommand(
                *command, f"--model={settings.get_model_directory(self._sensor.config)}", *last
            )
        self.reload(include_config=False)
        return report

    def _poll_model_files(self) -> None:
        if not self._change_lock.locked() and settings.get_model_mtimes(self._sensor.config) != self._model_mtimes:
            self._reload_in_thread(include_config=False)

    def _reload_in_thread(self, include_config: bool) -> None:
        def try_reload() -> None:
            try:
                self.reload(include_config)
            except (SensordError, OSError, MemoryError) as error:
                log.warning(f"not reloaded, so the old configuration and model stay: {str(error) or 'out of memory'}")

        Thread(target=try_reload, daemon=True).start()


def _lock_directories(config: Config) -> Config:
    """Lock the daemon's directories. If the default socket directory is locked, use the state directory instead."""
    daemon = config.daemon
    directory_modes = {Path(daemon.state).resolve(): 0o700, Path(daemon.out).resolve(): DIRECTORY_MODE}
    for directory in sorted(directory_modes):
        if not try_lock_directory(directory, directory_modes[directory]):
            raise SensordError(f"another sensord uses the directory {directory}; stop it, or choose another with --out")
    sockets = Path(daemon.sockets)
    if sockets.resolve() not in directory_modes and not try_lock_directory(sockets, DIRECTORY_MODE):
        if sockets != get_default_socket_directory():
            raise SensordError(f"another sensord has its sockets in {sockets}; choose another with --sockets")
        sockets = Path(daemon.state)
        log.warning(f"another sensord uses the default socket directory; reach this one with --sockets {sockets}")
    zmq = replace(config.zmq, endpoint=config.zmq.endpoint or get_default_endpoint(sockets))
    return replace(config, daemon=replace(daemon, sockets=str(sockets)), zmq=zmq)
