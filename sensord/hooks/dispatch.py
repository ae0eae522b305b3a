"""Dispatch each batch's events to the plugins, in network time. Events without a handler are not generated."""

import heapq
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.batches import DetectionResult, SourceBatch
from sensord.capture.points import ALL_TIME
from sensord.capture.records import Packets
from sensord.config import Config
from sensord.flows.records import Flows
from sensord.flows.summaries import SUMMARY
from sensord.hooks.delivery import DAEMON_CLOSE_TIMEOUT, Courier
from sensord.hooks.events import EVENTS, UnknownProtocol, Verdict
from sensord.hooks.flows import FLOW_EVENTS, NEW, SCORED, ConnectionConverter, ConnectionEventTracker, FlowBatch
from sensord.hooks.notices import Notices, sanitize_incident
from sensord.hooks.packets import PacketFilter, dissect_frame
from sensord.hooks.plugin import Plugin
from sensord.hooks.record_events import BATCH_EVENTS, RECORD_EVENTS
from sensord.hooks.records import RecordColumns, load_record_kernels
from sensord.hooks.streams import Streams
from sensord.hooks.timers import Timer, Timers
from sensord.hooks.watchdog import Call, Handler, PluginStatus, Watchdog
from sensord.incidents.alerts import HomeNetworks, SuppressionRules
from sensord.incidents.identity import Identity
from sensord.incidents.incident import Incident
from sensord.inference.profile import Profile
from sensord.payload.signatures import Service

LIFECYCLE_TIMEOUT_FACTOR = 10  # multiplies the handler timeout for sensord_init and sensord_done

_TimedEvent = tuple[int, Sequence[tuple[Handler, int]], tuple[Any, ...]]  # network time, handlers, arguments


class Dispatcher:
    def __init__(self, plugins: Sequence[Plugin], config: Config, services: Sequence[Service], live: bool) -> None:
        self.plugins, self.home = plugins, HomeNetworks(config.home_nets)
        self.timers, self.streams = Timers(), Streams()
        self.notices = Notices(self.home, SuppressionRules(config.suppress))
        self.enrich_notice: Callable[[Incident], Incident] = lambda notice: notice
        self.couriers: list[Courier] = []
        self.shutdown_time, self.close_timeout = 0.0, DAEMON_CLOSE_TIMEOUT if live else 10.0
        self._timeout = config.limits.plugin_seconds
        self._converter, self._event_tracker = (
            ConnectionConverter(services),
            ConnectionEventTracker(config.limits.flows),
        )
        self._converter.to_objects(np.empty(0, SUMMARY))  # compile now, outside the handler timeout
        self._statuses = {plugin.name: PluginStatus(plugin.name) for plugin in plugins}
        self._handlers = {event: self._collect_handlers(event) for event in EVENTS}
        self._index_handlers()
        if self._record_events or any(self._handlers[event] for event in BATCH_EVENTS):  # likewise
            load_record_kernels()
        self._published: dict[str, Identity] = {}  # of each open incident, by id
        self._protocols: set[str] = set()
        self._started = False  # whether a capture point is being processed
        self._packets: Packets | None = None
        self._matches: deque[tuple[int, int, Handler]] = deque()
        self._last_packet_time = 0  # flows that are flushed at the end of the input have later times
        for plugin in plugins:
            plugin._hooks = self
        self._watchdog = Watchdog(self.timers, live, self.disable_handlers)
        self._watchdog.run_calls(self._generate_calls("sensord_init"), LIFECYCLE_TIMEOUT_FACTOR * self._timeout)
        self._filters = {h.status: PacketFilter(h.function.filter) for h in self._handlers["packet"]}  # type: ignore[attr-defined]

    def dispatch_batch(self, result: DetectionResult) -> None:
        batch, event_bits = result.batch, np.empty(0, np.uint8)
        if self._handled_bits or self._handlers["new_connection_batch"]:
            event_bits = self._event_tracker.find_events(batch.flows.records)
        calls = self._generate_timed_calls(result, event_bits)
        if self._handled_bits or self._record_events or self.timers.pending or self._handlers["packet"]:
            self._watchdog.run_calls(calls, self._timeout)
        else:
            deque(calls, 0)  # yields no calls, but advances the timers
        if batch_calls := [*self._generate_batch_calls(batch, event_bits)]:
            self._watchdog.run_calls(iter(batch_calls), self._timeout)

    def dispatch_protocols(self, profiles: Sequence[Profile]) -> None:
        for profile in profiles if self._handlers["unknown_protocol"] else ():
            if profile.name not in self._protocols:
                self._protocols.add(profile.name)
                protocol = msgspec.convert(profile.get_summary(), UnknownProtocol)
                self._watchdog.run_calls(self._generate_calls("unknown_protocol", protocol), self._timeout)

    def publish_incidents(self, incidents: Sequence[Incident]) -> list[Incident]:
        """Return the `incidents` that no `notice_policy` vetoes, followed by the plugins' notices."""
        published: list[Incident] = []
        notices = [*map(self.enrich_notice, self.notices.queue)]
        self.notices.queue.clear()
        self.notices.queue.extend([*incidents, *notices])
        if self.notices.queue:
            self._watchdog.run_calls(self._generate_incident_calls(published), self._timeout)
        return published

    def stop_plugins(self) -> list[Incident]:
        self._watchdog.run_calls(map(self._build_timer_call, self.timers.list_one_shot_timers()), self._timeout)
        published = self.publish_incidents([])
        self.shutdown_time = time.monotonic()
        for call in self._generate_calls("sensord_done"):
            self._watchdog.run_calls(iter([call]), LIFECYCLE_TIMEOUT_FACTOR * self._timeout)
            self.disable_handlers(call[0].status.plugin)
            published += self.publish_incidents([])
        self._watchdog.close()
        return published

    def restore_incident(self, incident: Incident) -> None:
        self._published[incident.id] = Identity(incident.id, incident.revision)

    def apply_config(self, config: Config) -> None:
        self.home.networks = HomeNetworks(config.home_nets).networks
        self.notices.suppressions = SuppressionRules(config.suppress)

    def disable_handlers(self, plugin: str, event: str = "") -> None:
        """Remove the plugin's handler of `event`, or all of its handlers if `event` is empty."""
        for name in [event] if event else EVENTS:
            self._handlers[name] = [handler for handler in self._handlers[name] if handler.status.plugin != plugin]
        self._index_handlers()

    def get_summary(self) -> dict[str, dict[str, Any]]:
        return {
            plugin.name: {
                "errors": status.error_count,
                "switched_off": status.disabled_reason,
                "counts": _filter_integer_counts(dict(plugin.counts)),
            }
            for plugin, status in zip(self.plugins, self._statuses.values(), strict=True)
        }

    @property
    def has_packet_handlers(self) -> bool:
        return bool(self._handlers["packet"])

    def _collect_handlers(self, event: str) -> list[Handler]:
        handlers = [
            Handler(self._statuses[plugin.name], event, getattr(plugin, event))
            for plugin in self.plugins
            if hasattr(plugin, event)
        ]
        return sorted(handlers, key=lambda handler: -getattr(handler.function, "priority", 0))

    def _index_handlers(self) -> None:
        """Precompute the handlers and their argument counts for each log path and each combination of event bits."""
        record_events = defaultdict(list)
        for name, event in RECORD_EVENTS.items():
            if handlers := [(handler, len(EVENTS[name].arguments)) for handler in self._handlers[name]]:
                record_events[event.path].append((event.generate_arguments, handlers))
        self._record_events = dict(record_events)
        event_handlers = [[(h, len(EVENTS[event].arguments)) for h in self._handlers[event]] for event in FLOW_EVENTS]
        self._handlers_by_bits = [
            [entry for bit, entries in enumerate(event_handlers) if bits >> bit & 1 for entry in entries]
            for bits in range(1 << len(event_handlers))
        ]
        self._handled_bits = sum(1 << bit for bit, entries in enumerate(event_handlers) if entries)

    def _generate_calls(self, event: str, *arguments: object) -> Iterator[Call]:
        yield from zip(self._handlers[event], repeat(arguments))

    def _build_timer_call(self, timer: Timer) -> Call:
        return Handler(self._statuses[timer.plugin], "a timer", timer.function), timer.arguments

    def _generate_batch_calls(self, batch: SourceBatch, event_bits: np.ndarray) -> Iterator[Call]:
        if self._handlers["new_connection_batch"] and len(new_indices := np.flatnonzero(event_bits & NEW)):
            new_connections = FlowBatch(batch.summarise_records(new_indices), self._converter)
            yield from self._generate_calls("new_connection_batch", new_connections)
        for event, path in BATCH_EVENTS.items():
            if self._handlers[event] and (records := batch.application_records.get(path)):
                yield from self._generate_calls(event, RecordColumns(records))
        if self._handlers["flow_batch"] and len(batch.ended_indices):
            yield from self._generate_calls("flow_batch", FlowBatch(batch.connections, self._converter))

    def _generate_timed_calls(self, result: DetectionResult, event_bits: np.ndarray) -> Iterator[Call]:
        flows, timers = result.batch.flows, self.timers
        self._update_network_time(result.batch)
        # At equal times, records precede `connection_state_remove`.
        streams = [
            self._generate_record_events(records)
            for path in self._record_events
            if (records := result.batch.application_records.get(path))
        ]
        if self._handled_bits:
            streams.append(self._generate_flow_events(result, event_bits & self._handled_bits))
        if self._handlers["packet"]:
            streams.append(self._generate_packet_events(flows))
        timed_events = streams[0] if len(streams) == 1 else heapq.merge(*streams, key=itemgetter(0))
        pending = timers.pending
        for network_time, handlers, arguments in timed_events:
            if pending and pending[0].due_time <= network_time:
                yield from map(self._build_timer_call, timers.advance_time(network_time))
            timers.now = network_time
            for handler, count in handlers:
                yield handler, arguments[:count]
        yield from map(self._build_timer_call, timers.advance_time(min(flows.network_time, self._last_packet_time)))

    def _update_network_time(self, batch: SourceBatch) -> None:
        flows = batch.flows
        if flows.packets.network_time >= ALL_TIME.stop:
            self._started &= flows.network_time < ALL_TIME.stop
            return
        self._last_packet_time = max(flows.packets.network_time, self._last_packet_time * self._started)
        if self._last_packet_time and not self._started:
            network_times = (
                flows.packets.records["network_time"] if len(flows.packets.records) else flows.records["network_time"]
            )
            first_times = [
                *network_times[:1],
                *(each.rows["sequence"][0] for each in batch.application_records.values() if each),
            ]
            self.timers.set_start_time(int(min(first_times, default=self._last_packet_time)))
            self._started = True

    def _generate_record_events(self, records: RecordBatch) -> Iterator[_TimedEvent]:
        events = self._record_events.get(records.record_type.path, [])
        network_times = records.rows["sequence"].clip(self.timers.now, self._last_packet_time).tolist()
        for network_time, record in zip(network_times, RecordColumns(records).records(), strict=True):
            for generate_arguments, handlers in events:
                for arguments in generate_arguments(record):
                    yield network_time, handlers, arguments

    def _generate_flow_events(self, result: DetectionResult, events: np.ndarray) -> Iterator[_TimedEvent]:
        batch, predictions, model = result.batch, result.predictions, result.model
        records = batch.flows.records
        selected_indices = np.flatnonzero(events)
        are_ended = np.array_equal(selected_indices, batch.ended_indices)
        arguments: list[Any] = [
            self._converter.to_objects(batch.connections if are_ended else batch.summarise_records(selected_indices))
        ]
        if self._handled_bits & SCORED and len(batch.snapshot_indices):
            snapshot_rows = np.searchsorted(batch.snapshot_indices, selected_indices).clip(
                max=len(batch.snapshot_indices) - 1
            )
            families = map(model.labels.__getitem__, predictions.label[snapshot_rows].tolist())
            similarities = model.find_nearest_prototypes(result.features).similarity[snapshot_rows].tolist()
            arguments.append(
                map(Verdict, families, predictions.score[snapshot_rows].tolist(), similarities, strict=True)
            )
        network_times = records["network_time"][selected_indices].clip(self.timers.now, self._last_packet_time).tolist()
        return zip(
            network_times,
            map(self._handlers_by_bits.__getitem__, events[selected_indices].tolist()),
            zip(*arguments, strict=True),
            strict=True,
        )

    def _generate_packet_events(self, flows: Flows) -> Iterator[_TimedEvent]:
        """Yield the packet events up to `flows.network_time`. A packet batch may span several flow batches."""
        packets = flows.packets
        if packets is not self._packets:
            found = [
                (*match, h) for h in self._handlers["packet"] for match in self._filters[h.status].find_matches(packets)
            ]
            self._packets, self._matches = packets, deque(sorted(found, key=itemgetter(1)))
        while self._matches and self._matches[0][0] <= flows.network_time:
            network_time, frame, handler = self._matches.popleft()
            if not handler.status.disabled_reason:
                yield network_time, [(handler, 1)], (dissect_frame(packets.frames, frame),)

    def _generate_incident_calls(self, published: list[Incident]) -> Iterator[Call]:
        """Yield the handler calls, each with a copy of the incident. A published incident's closing has no veto."""
        while self.notices.queue:
            incident = self.notices.queue.popleft()
            incident_id, closed, vetoed = incident.id, incident.state == "closed", None
            for handler in self._handlers["notice_policy"]:
                yield handler._replace(function=partial(_apply_policy, handler.function)), (incident,)
                if self._watchdog.result is False:
                    vetoed = handler.status.plugin
                    break
                incident = self._watchdog.result or incident
            if vetoed and not (closed and incident_id in self._published):
                next(plugin for plugin in self.plugins if plugin.name == vetoed).counts["vetoed"] += 1
                continue
            identity = self._published.pop(incident_id, None) or Identity(incident_id)
            incident = identity.issue_revision(incident, closed)
            if not closed:
                self._published[incident_id] = identity
            published.append(incident)
            for handler in self._handlers["incident"]:
                yield handler, (deepcopy(incident),)


def _apply_policy(policy: Any, incident: Incident) -> Incident | bool:
    modified = deepcopy(incident)
    return False if policy(modified) is False else incident if modified == incident else sanitize_incident(modified)


def _filter_integer_counts(counts: dict[Any, Any]) -> dict[str, Any]:
    return {ascii(key).strip("'"): int(count) for key, count in counts.items() if isinstance(count, int | np.integer)}
