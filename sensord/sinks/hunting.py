"""The sink that collects the hunting views."""

from sensord.batches import DetectionResult
from sensord.engine.sink import CapturePointResult, Sink
from sensord.hunting.channels import ScoredChannels
from sensord.hunting.records import RecordSummary
from sensord.hunting.summary import build_views, merge_views
from sensord.hunting.views import Views


class ViewCollector(Sink):
    def __init__(self) -> None:
        self._records = RecordSummary()
        self._views: list[Views] = []  # of each capture point

    def write_batch(self, result: DetectionResult) -> None:
        self._records.add_records(result.batch.application_records)

    def end_capture_point(self, point: CapturePointResult) -> None:
        self.summarize_point(point)

    def summarize_point(self, point: CapturePointResult) -> tuple[ScoredChannels, RecordSummary]:
        """Add the views of `point`, and return what they were built from."""
        records, self._records = self._records, RecordSummary()
        model, table = point.channel_detector.model, point.channel_detector.table
        channels = ScoredChannels(model, table.channels, model.to_confidence(table.margins))
        self._views.append(build_views(channels, records, point.incidents))
        return channels, records

    def get_views(self) -> Views:
        return merge_views(self._views)
