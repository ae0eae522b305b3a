"""The sink for EVE records, in a file and on the socket `logs.eve_socket`."""

from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import msgspec

from sensord.batches import DetectionResult
from sensord.config import Config
from sensord.engine.sink import NumberedAlert
from sensord.formats.eve.application import EventFormatter
from sensord.formats.eve.flows import build_flow_layout
from sensord.sinks.base import RegisteredSink, SinkContext
from sensord.sinks.eve.encoding import encode_alert
from sensord.sinks.eve.socket import EveSocket


class EveSink(RegisteredSink):
    """The socket and the eve.json of an analysis get every record. The daemon's eve.json is the journal, which holds
    only alerts, so its flows go to flows.json, and its application records to application.json.
    """

    def __init__(self, context: SinkContext) -> None:
        logs, directory = context.config.logs, context.directory
        self._socket = EveSocket(logs.eve_socket, context.live) if logs.eve_socket else None
        sockets = [self._socket] if self._socket else []
        names = self.list_files(context.config, context.live)
        files = {name: directory.open_log(name) for name in names} if directory else {}

        def list_outputs(daemon_file_name: str) -> list[BinaryIO | EveSocket]:
            return [*(file for name, file in files.items() if name in ("eve.json", daemon_file_name)), *sockets]

        self._event_outputs, self._flow_outputs = list_outputs(""), list_outputs("flows.json")
        self._application_outputs = list_outputs("application.json")
        self._formatter = EventFormatter() if logs.eve_application else None
        self._flow_layout = build_flow_layout(context.services, with_detection=True) if logs.eve_flows else None

    @classmethod
    def list_files(cls, config: Config, live: bool) -> Sequence[str]:
        if live:
            files = {"flows.json": config.logs.eve_flows, "application.json": config.logs.eve_application}
            return [name for name, is_enabled in files.items() if is_enabled]
        return ("eve.json",)

    @classmethod
    def is_enabled(cls, context: SinkContext) -> bool:
        return bool(context.config.logs.eve_socket) or super().is_enabled(context)

    def write_batch(self, result: DetectionResult) -> None:
        for lines in self._formatter.render_events(result.batch.application_records) if self._formatter else ():
            for output in self._application_outputs:
                output.write(lines)
        if self._flow_layout:
            lines = self._flow_layout.render_records(result.batch.connections)[0].data
            for output in self._flow_outputs:
                output.write(lines)

    def write_alerts(self, alerts: Sequence[NumberedAlert]) -> None:
        for alert in alerts if self._event_outputs else ():
            self._write_event(encode_alert(alert))
        if self._socket:
            self._socket.flush()

    def write_stats(self, record: Mapping[str, Any]) -> None:
        self._write_event(msgspec.json.encode(record))

    def get_status(self) -> dict[str, Any]:
        return {"lost_to_socket": self._socket.dropped_line_count} if self._socket else {}

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def _write_event(self, record: bytes) -> None:
        for output in self._event_outputs:
            output.write(record + b"\n")
