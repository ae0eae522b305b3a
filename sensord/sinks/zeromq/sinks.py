"""The sinks that publish alerts over ZeroMQ."""

from collections.abc import Mapping, Sequence
from typing import Any

from sensord.config import Config
from sensord.engine.sink import NumberedAlert
from sensord.formats.eve.alerts import build_alert_record
from sensord.sinks.base import RegisteredSink, SinkContext
from sensord.sinks.eve.encoding import encode_alert
lazy from sensord.sinks.zeromq.publisher import BufferedPublisher, Publisher


class DaemonZmqSink(RegisteredSink):
    """Never waits for a subscriber: one that misses alerts requests them from the journal."""

    def __init__(self, context: SinkContext) -> None:
        assert context.journal
        self._publisher = Publisher(context.config.zmq, context.journal)

    @classmethod
    def is_enabled(cls, context: SinkContext) -> bool:
        return context.live

    def write_alerts(self, alerts: Sequence[NumberedAlert]) -> None:
        self._publisher.serve_requests()
        for alert in alerts:
            self._publisher.publish_alert(alert.incident.family, encode_alert(alert))

    def write_heartbeat(self, counts: Mapping[str, Any]) -> None:
        self._publisher.counts = counts
        self._publisher.send_heartbeat()

    def apply_config(self, config: Config) -> None:
        self._publisher.set_allowed_clients(config.zmq.clients)

    def close(self) -> None:
        self._publisher.close(linger=1)


class AnalysisZmqSink(RegisteredSink):
    """Buffers the alerts until the first subscriber has connected."""

    def __init__(self, context: SinkContext) -> None:
        self._publisher = BufferedPublisher(context.zmq_endpoint, context.config.zmq)

    @classmethod
    def is_enabled(cls, context: SinkContext) -> bool:
        return bool(context.zmq_endpoint)

    def write_alerts(self, alerts: Sequence[NumberedAlert]) -> None:
        for alert in alerts:
            self._publisher.add_alert(alert.incident.family, build_alert_record(alert.incident, alert.sequence))
        self._publisher.flush()

    def write_stats(self, record: Mapping[str, Any]) -> None:
        self._publisher.finish_publishing(record["stats"])

    def close(self) -> None:
        self._publisher.close()
