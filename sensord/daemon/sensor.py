"""The live driver. One thread owns the engine and the sinks; other threads submit tasks to it."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock, Timer
from typing import Any

import msgspec
import numpy as np

from sensord import log
from sensord.capture.live.interfaces import LiveInput
from sensord.capture.records import SECOND
from sensord.config import Config
from sensord.daemon import systemd
from sensord.daemon.log_input import LogInput
from sensord.daemon.networks import InterfaceNetworks
from sensord.daemon.state import DETECTORS_FILE, LOG_DETECTORS_FILE, State
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.engine.extensions import Extensions
from sensord.engine.router import Router
from sensord.formats.eve.alerts import build_stats_record
from sensord.incidents.identity import close_incident
from sensord.incidents.incident import Incident
from sensord.sinks.base import SinkContext
from sensord.sinks.journal import Journal
from sensord.sinks.output_directory import LogDirectory
from sensord.sinks.registry import list_output_files, open_sinks
from sensord.sources.live import LiveSource
from sensord.util.memory import get_resident_memory
from sensord.util.resident_memory import release_free_memory
from sensord.version import __version__

HEARTBEAT_INTERVAL, TRIM_INTERVAL = 2, 10  # seconds
SAVE_INTERVAL = 60  # seconds between complete saves; the incident of an alert is saved within a second
DETECTOR_SAVE_INTERVAL = 900  # seconds
PLUGIN_STOP_TIMEOUT = 8  # seconds for all plugins together; the unit's TimeoutStopSec is 15
_LATENCY_SAMPLE_COUNT = 2048  # batches that the percentiles cover
_TASK_TIMEOUT = 20  # seconds


class Sensor:
    def __init__(self, config: Config, model: Model, capture: LiveInput) -> None:
        self.config, self._capture = config, capture
        self._start_time = time.monotonic()
        self._tasks: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._latencies: deque[int] = deque(maxlen=_LATENCY_SAMPLE_COUNT)
        self._elapsed_seconds = self._saved_sequence = self._evicted_count = 0
        self._is_evicting = self._complete_save_due = False
        self._interfaces = InterfaceNetworks()
        self._interface_networks = self._interfaces.networks
        config = self._add_interface_networks(config)

        self._source = LiveSource(capture, config, capture.clock, capture.sockets.get_utilization)
        self.engine = Engine(self._source, model, config, live=True)
        self._state = state = State(Path(config.daemon.state))
        self._directory = directory = LogDirectory(config, list_output_files(config, live=True))
        services, follows_logs = self._source.signatures.services, bool(config.capture.follow)
        self._extensions = Extensions(config, model, services, joining=follows_logs, live=True)
        self._log_input = LogInput(config, model, self._extensions, state.checkpoints) if follows_logs else None
        budget = config.logs.alerts_mb << 20
        self._journal = journal = Journal(
            directory.path, budget, state.stream, state.sequence, directory.free_disk_space
        )
        journal.reopen_files()
        state.restore_engine(self.engine, journal.read_revisions())
        self._detector_engines = {DETECTORS_FILE: self.engine}  # by the name of their state file
        if self._log_input:
            self._detector_engines[LOG_DETECTORS_FILE] = self._log_input.engine
        for file_name, engine in self._detector_engines.items():
            state.restore_detectors(engine, file_name)
        self._save_state(wait=True)  # the stream id must be on disk before a subscriber learns it
        self._sink_stack = ExitStack()
        couriers = self._extensions.hooks.couriers if self._extensions.hooks else []
        context = SinkContext(config, services, directory, journal, couriers, self._extensions.enricher.store)
        self._sinks = open_sinks(context, self._sink_stack)
        self._router = Router(self._extensions, self._sinks, journal.sequence, config.daemon.name)
        open_incidents = journal.read_open_incidents()
        self._extensions.restore_incidents(open_incidents.values())
        self._close_orphaned_incidents(open_incidents.keys() - self.engine.get_open_ids())

    def run(self, on_each_second: Callable[[], None]) -> None:
        """Process batches until the capture is stopped, then shut down."""
        for result in self.engine.run():
            _log_new_incidents(self._router.route_result(result))
            if self._log_input:
                self._publish_incidents(self._log_input.poll_incidents())
            self._latencies.append(self._source.get_time() - result.batch.flows.network_time)
            if self._interfaces.networks != self._interface_networks:
                self.apply_config(self.config, self.engine.model)
                log.info("the interfaces' home networks changed", networks=self._interface_networks)
            while self._tasks:
                _execute_task(*self._tasks.popleft())
            if (seconds := int(time.monotonic() - self._start_time)) > self._elapsed_seconds:
                self._run_periodic_tasks(seconds)
                on_each_second()
        self._shut_down()

    def _publish_incidents(self, incidents: list[Incident]) -> None:
        _log_new_incidents(self._router.publish_incidents(incidents))

    def _close_orphaned_incidents(self, ids: Iterable[str]) -> None:
        """Close the incidents in `ids`, which no engine continues, with their last published content."""
        open_incidents = self._journal.read_open_incidents() if ids else {}
        orphans = [open_incidents[incident_id] for incident_id in sorted(ids) if incident_id in open_incidents]
        self._publish_incidents(self._extensions.close_orphans([*map(close_incident, orphans)]))

    def _run_periodic_tasks(self, seconds: int) -> None:
        def is_due(interval: int) -> bool:
            return seconds // interval > self._elapsed_seconds // interval

        systemd.send_notification("WATCHDOG=1")
        self._journal.flush()
        self._complete_save_due |= is_due(SAVE_INTERVAL)
        if self._complete_save_due or self._state.failing or self._journal.sequence > self._saved_sequence:
            self._save_state()
        if is_due(SAVE_INTERVAL):
            self._write_summary()
            self._log_evictions()
            record = self._build_stats_record()
            for sink in self._sinks:
                sink.write_stats(record)
        if is_due(DETECTOR_SAVE_INTERVAL):
            self._save_detectors()
        if is_due(TRIM_INTERVAL):
            release_free_memory()
        if is_due(HEARTBEAT_INTERVAL):
            self._write_heartbeat()
        self._elapsed_seconds = seconds

    def _log_evictions(self) -> None:
        """Warn once for each run of consecutive intervals with evictions."""
        new_count = self._source.evicted_count - self._evicted_count
        if new_count and not self._is_evicting:
            log.warning("the flow table is full; unless this is a flood, raise `daemon.memory_mb`", flows=new_count)
        self._evicted_count += new_count
        self._is_evicting = new_count > 0

    def _save_state(self, wait: bool = False) -> None:
        complete = wait or self._complete_save_due
        checkpoints = self._log_input.source.checkpoints if self._log_input else {}
        if self._state.save_engine(self.engine, self._journal.sequence, checkpoints, wait, complete):
            self._saved_sequence, self._complete_save_due = self._journal.sequence, False

    def _save_detectors(self) -> None:
        for file_name, engine in self._detector_engines.items():
            self._state.save_detectors(engine, file_name)

    def _build_stats_record(self) -> dict[str, Any]:
        capture = self._capture
        record = build_stats_record(datetime.now(UTC), time.monotonic() - self._start_time, self.engine.get_summary())
        capture_counts = {"kernel_packets": capture.captured + capture.dropped, "kernel_drops": capture.dropped}
        return record | {"stats": record["stats"] | {"capture": capture_counts}, "host": self.config.daemon.name}

    def _write_heartbeat(self) -> None:
        counts = self._build_stats_record()["stats"]
        for sink in self._sinks:
            sink.write_heartbeat(counts)

    def _write_summary(self) -> None:
        summary = self.engine.get_summary() | self.get_status()
        for sink in self._sinks:
            sink.write_summary(summary)

    def _shut_down(self) -> None:
        """Save the state before any step that waits for a plugin or a receiver, and again after them."""
        incidents = self.engine.publish_pending_revisions()
        self._save_state(wait=True)
        self._save_detectors()
        outputs_lock = Lock()

        def exit_without_plugins() -> None:
            with outputs_lock:
                log.warning(f"the plugins did not finish within {PLUGIN_STOP_TIMEOUT} s; stopping without them")
                self._close_outputs()
                os._exit(0)

        self._publish_incidents(self._extensions.add_incidents(incidents))
        timer = Timer(PLUGIN_STOP_TIMEOUT, exit_without_plugins)
        timer.daemon = True
        timer.start()
        incidents = self._log_input.flush_incidents() if self._log_input else []
        incidents += self._extensions.flush_incidents()
        outputs_lock.acquire()  # never released: only one thread closes the outputs
        timer.cancel()
        self._publish_incidents(incidents)
        self._close_outputs()

    def _close_outputs(self) -> None:
        self._write_heartbeat()
        self._sink_stack.close()
        self._directory.close()
        self._save_state(wait=True)
        self._write_summary()

    def run_task[Result](self, task: Callable[[], Result]) -> Result:
        """From another thread, run `task` between two batches and return its result."""
        future: Future[Result] = Future()
        self._tasks.append((task, future))
        return future.result(_TASK_TIMEOUT)

    def apply_config(self, config: Config, model: Model) -> None:
        """Continue with `model` and the reloadable options of `config`."""
        for sink in reversed(self._sinks):  # an unreadable client key must be rejected before the journal changes
            sink.apply_config(config)
        self._interface_networks = self._interfaces.networks
        effective_config = self._add_interface_networks(config)
        orphan_ids = self.engine.reload(model, effective_config)
        if self._log_input:
            orphan_ids |= self._log_input.engine.reload(model, effective_config)
        self._close_orphaned_incidents(orphan_ids)
        self._extensions.apply_config(effective_config, model)
        self._directory.apply_config(config)
        self.config, self._router.host = config, config.daemon.name

    def _add_interface_networks(self, config: Config) -> Config:
        return msgspec.structs.replace(config, home_nets=(*config.home_nets, *self._interface_networks))

    def reopen_logs(self) -> None:
        self._directory.close()
        self._journal.reopen_files()

    def get_status(self) -> dict[str, Any]:
        engine, source, capture, limits = self.engine, self._source, self._capture, self.config.limits
        summary, headers = engine.get_summary(), engine.tracker.aggregates.table.headers
        latencies = np.percentile([*self._latencies] or [0], (50, 99)) / SECOND
        lost_lines = {each.path.name: each.lost_line_count for each in self._directory.logs}
        return {
            "name": self.config.daemon.name,
            "version": __version__,
            "model": engine.model.version,
            "uptime_seconds": round(time.monotonic() - self._start_time, 1),
            "endpoint": self.config.zmq.endpoint,
            "out": self.config.daemon.out,
            "interfaces": dict(capture.states),
            "home_nets": [*self.config.home_nets, *self._interface_networks],
            **{key: summary[key] for key in ("packets", "skipped", "flows", "incidents", "evicted", "analyzers")},
            "detectors": summary["detectors"],
            **self._extensions.get_summary(),
            "lost_to_socket": 0,  # unless a sink reports it
            **{key: value for sink in self._sinks for key, value in sink.get_status().items()},
            "kernel_drops": capture.dropped,
            "overloaded": source.is_shedding,
            "payloads_shed": source.shed_payload_count,
            "open_incidents": len(engine.get_open_ids()) + engine.violations.open_count,
            "sequence": self._router.sequence,
            "suppressed": dict(engine.get_suppression_counts()),
            "learned_protocols": len(engine.protocols.protocols),
            "table_used": {
                "flows": source.flow_count,
                "context": engine.feature_extractor.context.in_use,
                "cases": int(np.count_nonzero(headers["key"])),
            },
            "table_size": {"flows": limits.flows, "context": limits.context_windows, "cases": len(headers)},
            "queues": {
                "ring_share": round(capture.sockets.get_utilization(), 3),
                "batches": source.pending_batch_count,
                "unsaved_alerts": self._journal.unsaved_count,
            },
            "latency_seconds": dict(zip(("50", "99"), latencies.round(4).tolist(), strict=True)),
            "lost_lines": {"eve.json": self._journal.lost_count} | lost_lines,
            "memory_bytes": get_resident_memory(),
        }


def _log_new_incidents(incidents: Iterable[Incident]) -> None:
    for incident in incidents:
        if incident.revision == 1:
            log.info("incident", id=incident.id, family=incident.family, severity=incident.severity)


def _execute_task(task: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(task())
    except Exception as error:
        future.set_exception(error)
