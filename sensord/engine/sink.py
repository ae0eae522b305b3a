"""The interface through which results leave the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sensord.batches import DetectionResult
from sensord.capture.histogram import TrafficHistogram
from sensord.config import Config
from sensord.detect.channels import ChannelDetector
from sensord.formats.zeek.plugin_logs import LogRow
from sensord.identity.store import IdentityStore
from sensord.incidents.incident import Incident
from sensord.inference.profile import Profile


class NumberedAlert(NamedTuple):
    """One published revision of an incident."""

    incident: Incident
    sequence: int  # its position among all alerts, from 1
    host: str  # the sensor's name; empty in an analysis


@dataclass(frozen=True)
class CapturePointResult:
    number: int  # from 1
    incidents: Sequence[Incident]  # the last revision of each
    histograms: Sequence[TrafficHistogram]
    profiles: Sequence[Profile]
    identity: IdentityStore
    channel_detector: ChannelDetector


class Sink:
    """An output. Every method does nothing by default, and all are called from one thread at a time.

    In the daemon, `write_batch` and `write_alerts` are called several times a second, also on an idle link.
    """

    def write_batch(self, result: DetectionResult) -> None:
        """Write the records of `result`. The incidents that it causes follow in `write_alerts`."""

    def write_alerts(self, alerts: Sequence[NumberedAlert]) -> None:
        """Write incident revisions, after correlation and plugins. `alerts` may be empty."""

    def write_log_rows(self, rows: Sequence[LogRow]) -> None:
        """Write the rows that plugins have logged."""

    def write_stats(self, record: Mapping[str, Any]) -> None:
        """Write an EVE stats record: at the end of an analysis, and each minute in the daemon."""

    def write_heartbeat(self, counts: Mapping[str, Any]) -> None:
        """Signal that the daemon is running. `counts` is the `stats` member of an EVE stats record."""

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Write the run's counters: at the end of an analysis; in the daemon, each minute and after `close`."""

    def end_capture_point(self, point: CapturePointResult) -> None:
        """Complete one capture point of an analysis."""

    def end_analysis(self, incidents: Sequence[Incident], summary: dict[str, Any]) -> None:
        """Complete the output of a successful analysis. `incidents` are the last revisions, in ranked order."""

    def apply_config(self, config: Config) -> None:
        """Apply the options that the daemon has reloaded."""

    def get_status(self) -> dict[str, Any]:
        """Return entries for the daemon's status."""
        return {}

    def close(self) -> None:
        """Release sockets and threads. This is also called after an error."""
