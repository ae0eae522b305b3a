"""The offline driver: it chooses a source for each capture point, and returns the ranked incidents."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from sensord import log
from sensord.api.models import ModelSource, check_meter, resolve_model
from sensord.api.summary import describe_input, merge_summaries
from sensord.capture.coverage import check_coverage
from sensord.capture.inputs import Source as Captures
from sensord.capture.inputs import resolve_source
from sensord.capture.points import ALL_TIME, CaptureFile, CaptureReader
from sensord.capture.records import SECOND
from sensord.capture.stats import CaptureStats, DeferredCaptureStats
from sensord.capture.times import from_datetime, to_datetime
from sensord.config import Config
from sensord.detect.channels import ChannelDetector
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.engine.extensions import Extensions
from sensord.engine.router import Router, convert_results_to_alerts
from sensord.engine.sink import CapturePointResult, Sink
from sensord.engine.source import Source
from sensord.errors import SensordError
from sensord.formats.eve.alerts import build_stats_record
from sensord.incidents.incident import Incident
from sensord.incidents.validation import check_suppressions
from sensord.payload.signatures import Service, Signatures
from sensord.sinks.base import RegisteredSink, SinkContext
from sensord.sinks.output_directory import open_results
from sensord.sinks.parquet import ParquetSink
from sensord.sinks.registry import SINKS, list_output_files, open_sinks
from sensord.sources.logs.stored import StoredLogs
from sensord.sources.packets import PacketSource
from sensord.util.resident_memory import release_library_pages
lazy from sensord.cluster.coordinator import Coordinator, open_coordinator
lazy from sensord.cluster.engine import MainEngine
lazy from sensord.cluster.logs import LOG_SINKS
lazy from sensord.cluster.main_lane import MainLaneContext
lazy from sensord.hooks.loading import PluginSpecifier

_WARM_UP_BATCHES = 32  # by then, nearly every kernel that an input needs has been loaded


@dataclass(frozen=True)
class Analysis:
    incidents: list[Incident]  # the last revision of each, in ranked order
    summary: dict[str, Any]


def analyze(
    source: Captures,
    out: str | os.PathLike[str] | None = None,
    *,
    model: ModelSource = None,
    config: Config | None = None,
    plugins: Sequence[PluginSpecifier] = (),
    bpf_filter: str = "",
    since: datetime | None = None,
    until: datetime | None = None,
    hash_inputs: bool = False,
    force: bool = False,
    parquet: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    zmq: str | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    sinks: Sequence[Sink] = (),
) -> Analysis:
    """Analyse captures, Zeek and Suricata logs, directories or Scapy packets. With `out`, write the results there.

    Only packets from `since` and before `until` count; a time without a zone is in UTC. `workers` starts a local
    Dask cluster, and `scheduler` is the address of an existing one. `zmq` is an endpoint to publish the alerts on.
    `force` accepts a model that was trained on another meter's tables.
    `parquet` adds the frames of `load_results` to `out`. `sinks` is internal: they receive the results too.
    """
    if parquet and not out:
        raise SensordError("--parquet needs a results directory; pass --out")
    model, config, stats = resolve_model(model), config or Config(), CaptureStats()
    check_suppressions(config, model)
    if not force:
        check_meter(model)
    files, scapy_packets = resolve_source(source)
    logs = StoredLogs.from_paths(files, _get_time_range(since, until))
    packets = scapy_packets or logs.select_captures(files, stats)
    if bpf_filter and logs.kinds and not packets:
        raise SensordError("--filter selects packets, but no input is a capture")
    reader = CaptureReader.from_source(packets, logs.time_range, bpf_filter, stats)
    services = Signatures([*map(Path, config.signatures)]).services
    # The sinks are closed last, so that the results are in place when subscribers learn of the end.
    with ExitStack() as sink_stack, ExitStack() as stack:
        directory = None
        if out:
            directory = stack.enter_context(open_results(Path(out), list_output_files(config, live=False), files))
        context = SinkContext(config, services, directory, zmq_endpoint=zmq or "", writes_parquet=parquet)
        run = _Run(model, config, logs, stats, bool(packets), hash_inputs)
        if not ((workers is not None or scheduler) and packets):
            run.open_outputs(context, sink_stack, SINKS, plugins, sinks)
            run.analyse_capture_point(reader, on_progress)
            while next_reader := reader.create_next_reader():
                run.analyse_capture_point(reader := next_reader, on_progress)
            return run.finish_analysis()

        # Plugins, sockets and other tools' logs are in this process, so the main lane must be too.
        is_main_here = bool(plugins or config.plugins or zmq or config.logs.eve_socket or sinks or logs.kinds)
        if is_main_here:
            run.open_outputs(context, sink_stack, [each for each in SINKS if each not in LOG_SINKS], plugins, sinks)
            if (hooks := run.router.extensions.hooks) and hooks.has_packet_handlers:
                raise SensordError("a plugin handles `packet`, but workers emit only flows; run it without workers")
        coordinator = stack.enter_context(
            open_coordinator(workers, scheduler, reader, model, config, directory, is_main_here, on_progress)
        )
        if not is_main_here:
            return _delegate_analysis(run, reader, coordinator, context)
        run.analyse_metered_points(coordinator.start_lanes(reader))
        coordinator.install_logs()
        return run.finish_analysis()


def _delegate_analysis(run: _Run, reader: CaptureReader, coordinator: Coordinator, context: SinkContext) -> Analysis:
    """Let a worker complete `run`. The Parquet files are written here, from the files of all lanes."""
    logged_count, run.stats = len(run.stats.warnings), DeferredCaptureStats(**vars(run.stats))
    excluded = ParquetSink, *(LOG_SINKS if coordinator.writes_logs else ())
    sink_classes = [each for each in SINKS if each not in excluded]
    analysis = coordinator.run_lanes(reader, partial(_complete_analysis, run, context.services, sink_classes))
    coordinator.install_logs()
    for message in analysis.summary["warnings"][logged_count:]:
        log.warning(message)
    if ParquetSink.is_enabled(context):
        ParquetSink(context).end_analysis(analysis.incidents, analysis.summary)
    return analysis


def _complete_analysis(
    run: _Run, services: Sequence[Service], sink_classes: Sequence[type[RegisteredSink]], lane: MainLaneContext
) -> Analysis:
    run.config = lane.points[0].job.config  # its paths are absolute
    with ExitStack() as stack:
        run.open_outputs(SinkContext(run.config, services, lane.results), stack, sink_classes)
        run.analyse_metered_points(lane)
        return run.finish_analysis()


def _get_time_range(since: datetime | None, until: datetime | None) -> range:
    if since and until and from_datetime(since) >= from_datetime(until):
        raise SensordError(f"the time range is empty: {since} is not before {until}")
    return range(from_datetime(since) if since else ALL_TIME.start, from_datetime(until) if until else ALL_TIME.stop)


@dataclass
class _Run:
    """The state of one analysis. Each capture point has its own engine, and all share `router`."""

    model: Model
    config: Config
    logs: StoredLogs
    stats: CaptureStats  # of the logs and the completed capture points
    has_packets: bool
    hash_inputs: bool
    router: Router = field(init=False)
    incidents: list[Incident] = field(default_factory=list)
    inputs: list[dict[str, Any]] = field(default_factory=list)
    point_summaries: list[dict[str, Any]] = field(default_factory=list)
    earliest_time: int = ALL_TIME.stop  # of the flows' last packets
    latest_time: int = 0

    def open_outputs(
        self,
        context: SinkContext,
        stack: ExitStack,
        sink_classes: Sequence[type[RegisteredSink]],
        plugins: Sequence[PluginSpecifier] = (),
        extra_sinks: Sequence[Sink] = (),
    ) -> None:
        sinks = [*open_sinks(context, stack, sink_classes), *extra_sinks]
        extensions = Extensions(self.config, self.model, context.services, plugins, joining=bool(self.logs.kinds))
        self.router = Router(extensions, sinks)

    def analyse_metered_points(self, lane: MainLaneContext) -> None:
        for job, reader in lane.points:
            self.analyse_capture_point(
                reader, lane.on_progress, partial(MainEngine, job, reader.stats, lane.wait_for_output)
            )

    def analyse_capture_point(
        self,
        reader: CaptureReader,
        on_progress: Callable[[int, int], None],
        create_engine: Callable[[], Engine] | None = None,
    ) -> None:
        router, extensions, point = self.router, self.router.extensions, len(self.point_summaries) + 1
        total_bytes = self.stats.bytes_read + sum(file.size for file in reader.pending_files)
        last_revisions: dict[str, Incident] = {}

        def record_revisions(incidents: list[Incident]) -> None:
            last_revisions.update((incident.id, incident) for incident in incidents)

        if point == 1:
            total_bytes += sum(path.stat().st_size for path in self.logs.kinds)
            record_revisions(router.publish_incidents(self._read_alert_logs()))
        else:
            extensions.enricher.reset_store()
        if create_engine:
            engine = create_engine()
        else:
            engine = Engine(self._create_source(reader), self.model, self.config, capture_point=point)
        for batch_index, result in enumerate(engine.run()):
            if batch_index == _WARM_UP_BATCHES:
                release_library_pages()
            record_revisions(router.route_result(result))
            if len(times := result.batch.flows.records["last"]):
                self.earliest_time = min(self.earliest_time, int(times.min()))
                self.latest_time = max(self.latest_time, int(times.max()))
            on_progress(self.stats.bytes_read + reader.stats.bytes_read, total_bytes)
        ranked = sorted(last_revisions.values(), key=Incident.get_sort_key)
        engine.protocols.learn_ports((each.proto, each.dst_port) for each in ranked if each.port_count == 1)
        record_revisions(router.publish_incidents(extensions.add_profiles(engine.protocols.profiles)))
        if not reader.pending_files:
            record_revisions(router.publish_incidents(extensions.flush_incidents()))

        enricher = extensions.enricher
        incidents = [
            _attach_files(enricher.complete_hosts(each), reader.finished_files) for each in last_revisions.values()
        ]
        self.incidents += incidents
        self.inputs += [describe_input(capture, point, self.hash_inputs) for capture in reader.finished_files]
        self.point_summaries.append(engine.get_summary())
        self.stats.merge_stats(reader.stats)
        detector, profiles = engine.detectors.by_name[ChannelDetector.name], engine.protocols.profiles
        assert isinstance(detector, ChannelDetector)
        del engine  # the report reuses the memory of its tables
        for sink in router.sinks:
            sink.end_capture_point(
                CapturePointResult(point, incidents, reader.histograms, profiles, enricher.store, detector)
            )

    def _create_source(self, reader: CaptureReader) -> Source:
        if not self.has_packets and self.logs.list_record_logs():
            return self._create_conn_log_source()
        return PacketSource(reader.read_packets(), self.config, reader.stats)

    def _create_conn_log_source(self) -> Source:
        return self.logs.create_source(self.config, self.stats, self.router.extensions.log_counts, self.has_packets)

    def _read_alert_logs(self) -> list[Incident]:
        """Pass the logs' alerts to the correlator. Beside packets, the incidents in conn.log count as alerts too."""
        for path in self.logs.kinds:
            self.inputs.append(describe_input(CaptureFile(path, 0, path.stat().st_size), 1, self.hash_inputs))
        alerts = self.logs.read_alerts(self.stats, self.router.extensions.log_counts)
        if self.has_packets and self.logs.list_record_logs(has_packets=True):
            results = Engine(self._create_conn_log_source(), self.model, self.config).run()
            alerts = chain(alerts, convert_results_to_alerts(results, live=False))
        return self.router.extensions.add_alerts(alerts)

    def finish_analysis(self) -> Analysis:
        check_coverage(self.stats)
        if (point_count := len(self.point_summaries)) > 1:
            self.stats.add_warning(f"files overlap in time, so they were kept apart as {point_count} capture points")
        summary = merge_summaries(self.point_summaries, self.stats, self.inputs) | self.router.extensions.get_summary()
        incidents = sorted(self.incidents, key=Incident.get_sort_key)
        duration = max(self.latest_time - self.earliest_time, 0) / SECOND
        stats_record = build_stats_record(to_datetime(self.latest_time), duration, summary)
        for sink in self.router.sinks:
            sink.write_stats(stats_record)
            sink.end_analysis(incidents, summary)
            sink.write_summary(summary)
        return Analysis(incidents, summary)


def _attach_files(incident: Incident, captures: Sequence[CaptureFile]) -> Incident:
    """Return `incident` with the names of the `captures` that overlap it in time. A pipe (size 0) is left out."""
    first, last = from_datetime(incident.first_seen), from_datetime(incident.last_seen)
    names = [
        each.name for each in captures if each.size and each.packets and each.earliest <= last and first <= each.latest
    ]
    return msgspec.structs.replace(incident, files=names)
