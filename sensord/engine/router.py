"""Pass the engine's results through alert correlation and the plugins, number the alerts, and write to every sink."""

from collections.abc import Iterable, Iterator, Sequence

from sensord.batches import DetectionResult
from sensord.engine.extensions import Extensions
from sensord.engine.sink import NumberedAlert, Sink
from sensord.incidents.alerts import Alert, convert_to_alert
from sensord.incidents.incident import Incident


class Router:
    """Owns the sequence counter, which continues after `sequence`. `host` is the sensor's name in EVE records."""

    def __init__(self, extensions: Extensions, sinks: Sequence[Sink], sequence: int = 0, host: str = "") -> None:
        self.extensions, self.sinks, self.sequence, self.host = extensions, sinks, sequence, host

    def route_result(self, result: DetectionResult) -> list[Incident]:
        """Write the records and incidents of `result`. Return the revisions that were published."""
        for sink in self.sinks:
            sink.write_batch(result)
        return self.publish_incidents(self.extensions.process_result(result))

    def publish_incidents(self, incidents: list[Incident]) -> list[Incident]:
        """Write `incidents`, which a method of `extensions` returned, and the plugins' log rows. Return `incidents`."""
        alerts = [NumberedAlert(each, number, self.host) for number, each in enumerate(incidents, self.sequence + 1)]
        self.sequence += len(alerts)
        rows = self.extensions.drain_log_rows()
        for sink in self.sinks:
            sink.write_alerts(alerts)
            sink.write_log_rows(rows)
        return incidents


def convert_results_to_alerts(results: Iterable[DetectionResult], live: bool) -> Iterator[Alert]:
    """Yield the incidents that an engine found in conn.log as external alerts, for correlation with those in packets.

    An analysis uses each incident's closing revision. A live sensor cannot wait for that, and uses the others.
    """
    for result in results:
        for incident in result.incidents:
            if (incident.state != "closed") if live else (incident.state == "closed"):
                yield convert_to_alert(incident)
