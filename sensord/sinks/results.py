"""The sinks for sensord's own formats: incidents, protocol profiles and the summary."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from sensord.config import Config
from sensord.engine.sink import CapturePointResult, NumberedAlert
from sensord.incidents.incident import Incident
from sensord.sinks.base import RegisteredSink, SinkContext


class IncidentSink(RegisteredSink):
    """incidents.jsonl of an analysis: the last revision of each incident, in ranked order."""

    @classmethod
    def list_files(cls, config: Config, live: bool) -> Sequence[str]:
        return () if live else ("incidents.jsonl",)

    def end_analysis(self, incidents: Sequence[Incident], summary: dict[str, Any]) -> None:
        self.context.get_directory().write_file("incidents.jsonl", msgspec.json.Encoder().encode_lines(incidents))


class JournalSink(RegisteredSink):
    """eve.json and incidents.jsonl of the daemon: every revision, synced to disk."""

    def __init__(self, context: SinkContext) -> None:
        assert context.journal
        self._journal = context.journal

    @classmethod
    def list_files(cls, config: Config, live: bool) -> Sequence[str]:
        return ("eve.json", "incidents.jsonl") if live else ()

    def write_alerts(self, alerts: Sequence[NumberedAlert]) -> None:
        if alerts:
            self._journal.append_alerts(alerts)

    def apply_config(self, config: Config) -> None:
        self._journal.set_budget(config.logs.alerts_mb << 20)

    def close(self) -> None:
        self._journal.close()


class ProfileSink(RegisteredSink):
    """protocols/NAME.json of an analysis, in protocols-N for later capture points. Only the owner can read them."""

    @classmethod
    def is_enabled(cls, context: SinkContext) -> bool:
        return bool(context.directory)

    def end_capture_point(self, point: CapturePointResult) -> None:
        name = "protocols" if point.number == 1 else f"protocols-{point.number}"
        directory = self.context.get_directory().write_path / name
        for profile in point.profiles:
            directory.mkdir(0o700, exist_ok=True)
            profile.save(directory / f"{profile.name}.json")


class SummarySink(RegisteredSink):
    @classmethod
    def list_files(cls, config: Config, live: bool) -> Sequence[str]:
        return ("summary.json",)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        content = msgspec.json.format(msgspec.json.encode(summary)) + b"\n"
        self.context.get_directory().write_file("summary.json", content)
