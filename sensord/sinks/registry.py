"""The outputs of `analyze` and `run`. To add one, subclass `base.RegisteredSink` and list the class in `SINKS`."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

from sensord.config import Config
from sensord.engine.sink import Sink
from sensord.sinks.base import RegisteredSink, SinkContext
from sensord.sinks.delivery import DeliverySink
from sensord.sinks.eve.sink import EveSink
from sensord.sinks.hosts import HostSink
from sensord.sinks.live_hosts import LiveHostSink
from sensord.sinks.parquet import ParquetSink
from sensord.sinks.report.sink import ReportSink
from sensord.sinks.results import IncidentSink, JournalSink, ProfileSink, SummarySink
from sensord.sinks.zeek_logs import ApplicationLogSink, ConnLogSink, NoticeLogSink, PluginLogSink
from sensord.sinks.zeromq.sinks import AnalysisZmqSink, DaemonZmqSink

# Sinks are called in this order. The journal is first, so that an alert is on disk before it is published.
SINKS: list[type[RegisteredSink]] = [
    JournalSink,
    DaemonZmqSink,
    AnalysisZmqSink,
    EveSink,
    ConnLogSink,
    ApplicationLogSink,
    NoticeLogSink,
    PluginLogSink,
    IncidentSink,
    HostSink,
    LiveHostSink,
    ProfileSink,
    ReportSink,
    ParquetSink,
    SummarySink,
    DeliverySink,
]


def list_output_files(config: Config, live: bool) -> list[str]:
    """Return the file names that the registered sinks declare."""
    return [name for sink_class in SINKS for name in sink_class.list_files(config, live)]


def open_sinks(
    context: SinkContext, stack: ExitStack, sink_classes: Sequence[type[RegisteredSink]] = SINKS
) -> list[Sink]:
    """Create the sinks that `context` enables. `stack` closes them, in reverse order."""
    return [stack.enter_context(closing(each(context))) for each in sink_classes if each.is_enabled(context)]
