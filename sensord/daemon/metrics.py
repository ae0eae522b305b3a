"""The daemon's status, for Prometheus."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from sensord.errors import SensordError

# By status key: the metric class, the help text, and the label name if the value is a dictionary.
METRICS: dict[str, tuple[Any, str, str]] = {
    "uptime_seconds": (GaugeMetricFamily, "Time since the start", ""),
    "packets": (CounterMetricFamily, "Packets captured", ""),
    "kernel_drops": (CounterMetricFamily, "Packets for which the ring had no room", ""),
    "skipped": (CounterMetricFamily, "Packets that are in no flow", "reason"),
    "payloads_shed": (CounterMetricFamily, "Payloads not looked at under overload", ""),
    "overloaded": (GaugeMetricFamily, "Whether payloads are being shed", ""),
    "flows": (CounterMetricFamily, "Connections that have ended", ""),
    "incidents": (CounterMetricFamily, "Incidents opened", ""),
    "open_incidents": (GaugeMetricFamily, "Incidents open now", ""),
    "suppressed": (CounterMetricFamily, "Alerts that a rule took", "rule"),
    "table_used": (GaugeMetricFamily, "Entries in use", "table"),
    "table_size": (GaugeMetricFamily, "The cap on entries", "table"),
    "evicted": (CounterMetricFamily, "Entries given up for lack of room", "table"),
    "analyzers": (CounterMetricFamily, "Gaps in streams, and caps that the analyzers reached", "counter"),
    "queues": (GaugeMetricFamily, "What waits to be handled", "queue"),
    "latency_seconds": (GaugeMetricFamily, "From a batch's time to its alerts being published", "percentile"),
    "lost_lines": (CounterMetricFamily, "Lines that could not be written", "log"),
    "delivery_backlog": (GaugeMetricFamily, "Messages not yet delivered", "plugin"),
    "delivery_dropped": (CounterMetricFamily, "Messages that will never be delivered", "plugin"),
    "memory_bytes": (GaugeMetricFamily, "Resident memory", ""),
}


class _StatusCollector(Collector):
    def __init__(self, get_status: Callable[[], dict[str, Any]]) -> None:
        self._get_status = get_status

    def collect(self) -> Iterator[Metric]:
        status = self._get_status()
        yield InfoMetricFamily("sensord", "Versions", {name: status[name] for name in ("version", "model")})
        up = GaugeMetricFamily("sensord_interface_up", "Whether it can be captured on", labels=["interface"])
        for name, state in status["interfaces"].items():
            up.add_metric([name], state == "up")
        yield up
        for key, (metric_class, help_text, label) in METRICS.items():
            metric = metric_class(f"sensord_{key}", help_text, labels=[label] if label else [])
            for name, value in status[key].items() if label else [("", status[key])]:
                metric.add_metric([name] if label else [], value)
            yield metric


def serve_metrics(address: str, get_status: Callable[[], dict[str, Any]]) -> None:
    host, _, port = address.rpartition(":")
    registry = CollectorRegistry()
    registry.register(_StatusCollector(get_status))
    try:
        start_http_server(int(port), host.strip("[]"), registry)
    except (OSError, OverflowError) as error:
        raise SensordError(f"cannot serve metrics on {address}: {error}; change `daemon.metrics`") from None
