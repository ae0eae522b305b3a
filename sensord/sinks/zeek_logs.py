"""The sinks for logs in Zeek's format."""

from collections.abc import Sequence
from typing import Any

from sensord.batches import DetectionResult
from sensord.config import Config
from sensord.engine.sink import NumberedAlert
from sensord.formats.zeek.application_logs import LOGGED_PATHS, ApplicationLog
from sensord.formats.zeek.conn_log import ConnLog
from sensord.formats.zeek.notices import NoticeLog
from sensord.formats.zeek.plugin_logs import LogRow, PluginLogs
from sensord.incidents.incident import Incident
from sensord.sinks.base import RegisteredSink, SinkContext


class ConnLogSink(RegisteredSink):
    def __init__(self, context: SinkContext) -> None:
        file = context.get_directory().open_log("conn.log")
        self._log = ConnLog(file, context.services, context.config.logs.zeek_json)

    @classmethod
    def list_files(cls, config: Config, live: bool) -> Sequence[str]:
        return ("conn.log",) if config.logs.conn or not live else ()

    def write_batch(self, result: DetectionResult) -> None:
        self._log.write(result.batch.connections)

    def end_analysis(self, incidents: Sequence[Incident], summary: dict[str, Any]) -> None:
        self._log.close()


class ApplicationLogSink(RegisteredSink):
    """dns.log, http.log and the other application logs. Each is opened at its first row."""

    def __init__(self, context: SinkContext) -> None:
        super().__init__(context)
        self._logs: dict[str, ApplicationLog] = {}

    @classmethod
    def list_files(cls, config: Config, live: bool) -> Sequence[str]:
        return [f"{path}.log" for path in LOGGED_PATHS] if config.logs.application or not live else ()

    def write_batch(self, result: DetectionResult) -> None:
        for path, batch in result.batch.application_records.items():
            if batch.record_type.is_logged:
                if path not in self._logs:
                    file = self.context.get_directory().open_log(f"{path}.log")
                    self._logs[path] = ApplicationLog(file, batch.record_type, self.context.config.logs.zeek_json)
                self._logs[path].write(batch)

    def end_analysis(self, incidents: Sequence[Incident], summary: dict[str, Any]) -> None:
        for log in self._logs.values():
            log.close()


class NoticeLogSink(RegisteredSink):
    """An analysis writes each incident's last revision. The daemon writes those that open or escalate an incident."""

    def __init__(self, context: SinkContext) -> None:
        super().__init__(context)
        self._log = NoticeLog(context.get_directory().open_log("notice.log"), context.config.logs.zeek_json)

    @classmethod
    def list_files(cls, config: Config, live: bool) -> Sequence[str]:
        return ("notice.log",)

    def write_alerts(self, alerts: Sequence[NumberedAlert]) -> None:
        if self.context.live:
            for alert in alerts:
                if alert.incident.state != "closed" or alert.incident.revision == 1:
                    self._log.write(alert.incident)

    def end_analysis(self, incidents: Sequence[Incident], summary: dict[str, Any]) -> None:
        for incident in sorted(incidents, key=lambda incident: incident.last_seen):
            self._log.write(incident)
        self._log.close()


class PluginLogSink(RegisteredSink):
    """The plugins' logs, whose names are not known before their first rows."""

    def __init__(self, context: SinkContext) -> None:
        self._logs = PluginLogs(context.get_directory().open_log, context.config.logs.zeek_json)

    @classmethod
    def is_enabled(cls, context: SinkContext) -> bool:
        return bool(context.directory)

    def write_log_rows(self, rows: Sequence[LogRow]) -> None:
        self._logs.write(rows)

    def end_analysis(self, incidents: Sequence[Incident], summary: dict[str, Any]) -> None:
        self._logs.close()
