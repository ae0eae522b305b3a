"""The logs among an analysis's inputs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sensord.capture.files import NotACaptureError
from sensord.capture.inputs import sort_by_start_time
from sensord.capture.points import ALL_TIME
from sensord.capture.stats import CaptureStats, DeferredCaptureStats
from sensord.config import Config
from sensord.engine.source import Source
from sensord.incidents.alerts import Alert
from sensord.sources.logs.alerts import AlertReader
from sensord.sources.logs.files import (
    CONNECTIONS,
    EVE,
    NOTICES,
    count_lines,
    detect_log_kind,
    find_duplicate_logs,
    read_blocks,
)
lazy from sensord.sources.logs.conn_source import ConnLogSource


@dataclass
class StoredLogs:
    kinds: dict[Path, str]
    time_range: range = ALL_TIME  # rows at other times are skipped

    @classmethod
    def from_paths(cls, files: Sequence[Path], time_range: range = ALL_TIME) -> StoredLogs:
        return cls({path: kind for path in files if (kind := detect_log_kind(path))}, time_range)

    def select_captures(self, files: Sequence[Path], stats: CaptureStats) -> list[Path]:
        """Return the other `files`, or none if no capture is among them: Zeek writes many more kinds of log."""
        others = [path for path in files if path not in self.kinds]
        try:
            if self.kinds:
                sort_by_start_time(others, DeferredCaptureStats())
        except NotACaptureError:
            stats.add_warning(f"left out {len(others):,} files of unsupported types, such as {others[0]}")
            return []
        return others

    def list_record_logs(self, has_packets: bool = False) -> list[Path]:
        """Return the logs to read connections and application records from. Beside packets, only Zeek's are read."""
        if has_packets and CONNECTIONS not in self.kinds.values():
            return []
        excluded_kinds = (NOTICES, EVE) if has_packets else (NOTICES,)
        return [path for path, kind in self.kinds.items() if kind not in excluded_kinds]

    def read_alerts(self, stats: CaptureStats, counts: Counter[str]) -> Iterator[Alert]:
        duplicate_logs = find_duplicate_logs(self.kinds)
        for path in duplicate_logs:
            stats.add_warning(f"skipped {path}: its rows are duplicates of rows in notice.log")
        for path in (
            path for path, kind in self.kinds.items() if kind in (EVE, NOTICES) and path not in duplicate_logs
        ):
            with count_lines(path, stats, counts) as file_counts:
                reader = AlertReader(file_counts)
                for block in read_blocks(path, stats):
                    for alert in reader.read(block):
                        if alert.first_seen in self.time_range:
                            yield alert
                        else:
                            file_counts["outside_time_range"] += 1

    def create_source(
        self, config: Config, stats: CaptureStats, counts: Counter[str], has_packets: bool = False
    ) -> Source:
        """Return a source of the records in `list_record_logs`."""
        return ConnLogSource(self.list_record_logs(has_packets), config, stats, counts, self.time_range)
