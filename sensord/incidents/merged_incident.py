"""An incident with the alerts of other tools that were merged into it."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from sensord.capture.times import from_datetime, to_datetime
from sensord.incidents.aggregate_records import MAX_SAMPLES
from sensord.incidents.alerts import Alert
from sensord.incidents.hosts import MAX_SELECTIONS
from sensord.incidents.identity import Identity
from sensord.incidents.incident import MAX_LISTED_HOSTS, Fact, Incident, Report
from sensord.incidents.peers import compute_publish_interval
from sensord.incidents.selection import Selection, build_display_filter, remove_covered_selections
from sensord.schema.families import NOVEL, get_family

MAX_REPORTS = 32  # kinds of alert in an incident
MAX_HOSTS = 1024  # distinct host pairs in an incident
MAX_ALERT_FACTS = 8


@dataclass(eq=False)
class MergedIncident:
    """An incident and the alerts that were merged into it."""

    base: Incident  # the internal incident, or one converted from the first alert
    identity: Identity
    is_internal: bool
    last_update_time: int = 0
    last_alert_time: int = 0
    alerts: dict[tuple[str, str], Alert] = field(default_factory=dict)
    community_ids: dict[str, None] = field(default_factory=dict)
    pairs: OrderedDict[tuple[str, str], None] = field(default_factory=OrderedDict)  # the latest MAX_HOSTS (src, dst)
    has_unpublished_host: bool = False
    publish_time: int = 0  # the earliest time at which a new host may cause a revision
    publish_interval: int = 0
    keys: set[Hashable] = field(default_factory=set)

    def merge_alert(self, alert: Alert) -> bool:
        """Merge `alert`, and return whether its kind is new to the incident."""
        if (kind := alert.kind) not in self.alerts and len(self.alerts) >= MAX_REPORTS:
            kind = alert.tool, "Others"
        if new := kind not in self.alerts:
            self.alerts[kind] = replace(alert, name=kind[1], count=0)
        self.alerts[kind].merge_alert(alert)
        self.last_alert_time = max(self.last_alert_time, alert.last_seen)
        if alert.community_id and len(self.community_ids) < MAX_SAMPLES:
            self.community_ids[alert.community_id] = None
        self.add_pairs([(alert.src, alert.dst), *alert.other_pairs])
        return new

    def add_pairs(self, pairs: Iterable[tuple[str, str]]) -> None:
        for pair in pairs:
            if pair not in self.pairs and pair[::-1] not in self.pairs:
                self.has_unpublished_host = self.has_unpublished_host or not all(map(self._is_in_base, pair))
                self.pairs[pair] = None
                if len(self.pairs) > MAX_HOSTS:
                    self.pairs.popitem(last=False)

    def restart_publish_delay(self, now: int) -> None:
        self.publish_interval = compute_publish_interval.py_func(self.publish_interval, now - self.publish_time)
        self.publish_time = now + self.publish_interval

    def _is_in_base(self, host: str) -> bool:
        return not host or host in self.base.src_hosts or host in self.base.dst_hosts

    def _list_hosts(self, incident: Incident) -> None:
        """Add the alerts' hosts to `incident`, the latest first, so that a full list includes a new host."""
        base = self.base
        base_sources, base_targets = set(base.src_hosts), set(base.dst_hosts)
        pairs = [
            (dst, src) if src not in base_sources and (dst in base_sources or src in base_targets) else (src, dst)
            for src, dst in reversed(self.pairs)
        ]
        sources, targets = (
            [*filter(None, dict.fromkeys([first_host, *(pair[side] for pair in pairs), *base_hosts]))]
            for side, first_host, base_hosts in ((0, base.src, base.src_hosts), (1, base.dst, base.dst_hosts))
        )
        incident.src_hosts, incident.src_count = sources[:MAX_LISTED_HOSTS], max(base.src_count, len(sources))
        incident.dst_hosts, incident.dst_count = targets[:MAX_LISTED_HOSTS], max(base.dst_count, len(targets))
        if self.is_internal:
            pairs = [
                (src, dst) for src, dst in pairs if src and dst and not (src in base_sources and dst in base_targets)
            ]
        elif len(pairs) > MAX_SELECTIONS and 1 in (len(sources), len(targets)):
            pairs = [(sources[0] if len(sources) == 1 else targets[0], "")]
        # The filter groups selections by their first host, so that is the host that they share.
        ordered_pairs = (pair if len(sources) <= len(targets) else pair[::-1] for pair in pairs[:MAX_SELECTIONS])
        selections = [Selection(tuple(dict.fromkeys(filter(None, pair))), None, None) for pair in ordered_pairs]
        if selections:
            incident.selections = remove_covered_selections(
                [*(base.selections if self.is_internal else ()), *selections]
            )
            first, last = from_datetime(incident.first_seen), from_datetime(incident.last_seen)
            incident.filter = build_display_filter(incident.selections, first, last)

    def build_revision(self, closed: bool) -> Incident:
        """Return the next revision, as a copy: `base` is not modified."""
        self.has_unpublished_host = False
        incident = self.identity.issue_revision(self.base, closed)
        if not self.alerts:
            return incident
        alerts = sorted(self.alerts.values(), key=lambda alert: (alert.severity, alert.family == NOVEL, -alert.count))
        incident.tools = tuple(dict.fromkeys([*incident.tools, *sorted(alert.tool for alert in alerts)]))
        incident.reports = tuple(Report(alert.tool, alert.name, alert.signature_id, alert.count) for alert in alerts)
        incident.indicators = [*incident.indicators, *(each for alert in alerts for each in alert.indicators)]
        incident.severity = min(incident.severity, alerts[0].severity)
        incident.evidence = (incident.evidence if self.is_internal else []) + [
            Fact(_describe_alert(alert)) for alert in alerts[:MAX_ALERT_FACTS]
        ]
        own = incident.community_ids  # the first is that of the incident's ports
        incident.community_ids = [*dict.fromkeys([*own[:1], *self.community_ids, *own])][:MAX_SAMPLES]
        if self.is_internal:
            self._list_hosts(incident)
        else:
            self._summarize_alerts(incident, alerts)
        incident.also = sorted({*incident.also, *(alert.family for alert in alerts)} - {incident.family, NOVEL})
        return incident

    def _summarize_alerts(self, incident: Incident, alerts: list[Alert]) -> None:
        first, last = min(alert.first_seen for alert in alerts), max(alert.last_seen for alert in alerts)
        incident.title = alerts[0].name
        incident.family = next((alert.family for alert in alerts if alert.family != NOVEL), NOVEL)
        incident.technique = get_family(incident.family).technique
        incident.first_seen, incident.last_seen = to_datetime(first), to_datetime(last)
        self._list_hosts(incident)
        incident.src = incident.src or min(incident.src_hosts, default="")
        incident.dst = incident.dst or min(incident.dst_hosts, default="")
        incident.alerts = sum(alert.count for alert in alerts)
        incident.flows = max(len(self.community_ids), incident.src_count * bool(incident.dst_count), incident.dst_count)


def _describe_alert(alert: Alert) -> str:
    signature = "" if alert.signature_id is None else f" (sid {alert.signature_id})"
    hosts = (f" from {alert.src}" if alert.src else "") + (f" to {alert.dst}" if alert.dst else "")
    times = f", {alert.count:,} times, first" if hosts and alert.count > 1 else ""
    return f"{alert.tool}: {alert.name}{signature}{times}{hosts}" + (f": {alert.message}" if alert.message else "")
