"""The sink for the HTML report of an analysis, and for the hunting files that share its summaries."""

from collections.abc import Sequence
from typing import Any

import msgspec

from sensord.batches import DetectionResult
from sensord.config import Config
from sensord.engine.sink import CapturePointResult
from sensord.hunting.views import CHANNELS_FILE, HUNT_FILE
from sensord.incidents.incident import Incident
from sensord.sinks.base import RegisteredSink, SinkContext
lazy from sensord.sinks.channels import write_channel_lines
lazy from sensord.sinks.hunting import ViewCollector
lazy from sensord.sinks.report.page import Report


class ReportSink(RegisteredSink):
    def __init__(self, context: SinkContext) -> None:
        self._directory = context.get_directory()
        self._report, self._collector = Report(self._directory.path, context.services), ViewCollector()
        self._channels_file = self._directory.open_log(CHANNELS_FILE)

    @classmethod
    def list_files(cls, config: Config, live: bool) -> Sequence[str]:
        return () if live else ("report.html", HUNT_FILE, CHANNELS_FILE)

    def write_batch(self, result: DetectionResult) -> None:
        self._report.add_batch(result.batch)
        self._collector.write_batch(result)

    def end_capture_point(self, point: CapturePointResult) -> None:
        channels, records = self._collector.summarize_point(point)
        write_channel_lines(channels.columns, self._channels_file)
        self._report.close_point(point, channels, records)

    def end_analysis(self, incidents: Sequence[Incident], summary: dict[str, Any]) -> None:
        views = self._collector.get_views()
        self._directory.write_file(HUNT_FILE, msgspec.json.encode(views) + b"\n")
        self._directory.write_file("report.html", self._report.render_html(incidents, summary, views))
