"""The daemon's second input: the logs in `capture.follow`."""

import time
from collections.abc import Mapping
from pathlib import Path

from sensord.config import Config
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.engine.extensions import Extensions
from sensord.engine.router import convert_results_to_alerts
from sensord.incidents.incident import Incident
from sensord.sources.logs.followed import FollowedLogs
from sensord.sources.logs.follower import Checkpoint


class LogInput:
    """Runs followed conn.log files through an engine, and passes its incidents and the logs' alerts to `extensions`."""

    def __init__(
        self, config: Config, model: Model, extensions: Extensions, checkpoints: Mapping[str, Checkpoint]
    ) -> None:
        self._extensions, self._has_packets = extensions, bool(config.capture.interfaces)
        self.source = FollowedLogs([*map(Path, config.capture.follow)], config, extensions.log_counts, checkpoints)
        self.engine = Engine(self.source, model, config, live=True)
        list(self.engine.run())  # the first batch is empty: it loads the kernels before capture starts

    def poll_incidents(self) -> list[Incident]:
        """Read the new lines without blocking. Return the incidents to publish."""
        alerts = self.source.poll_logs()
        return self._process_connections() + self._extensions.add_alerts(alerts, _get_monotonic_time())

    def flush_incidents(self) -> list[Incident]:
        """Close the logs and process the buffered rows. Return the incidents to publish."""
        self.source.close()
        return self._process_connections()

    def _process_connections(self) -> list[Incident]:
        results = self.engine.run()
        if self._has_packets:  # packets show more, so the incidents in conn.log count as external alerts
            return self._extensions.add_alerts(convert_results_to_alerts(results, live=True), _get_monotonic_time())
        return [incident for result in results for incident in self._extensions.process_result(result)]


def _get_monotonic_time() -> int:
    return time.monotonic_ns() // 1000
