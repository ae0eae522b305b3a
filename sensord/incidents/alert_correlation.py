"""Merge other tools' alerts into sensord's incidents, by Community ID or by endpoints and time.

Unmatched alerts form external incidents: at the end of the input for files, and after PENDING_TIMEOUT in the daemon.
A later internal incident that matches an external one inherits its id.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter
from typing import Any

from msgspec.structs import asdict, replace

from sensord.capture.records import SECOND
from sensord.capture.times import from_datetime
from sensord.config import Config
from sensord.incidents.aggregates import IDLE_TIMEOUT, MAX_AGGREGATES
from sensord.incidents.alerts import Alert, HomeNetworks, SuppressionRules, convert_to_incident, list_other_pairs
from sensord.incidents.finding_groups import INFECTION, INFECTION_IDLE_TIMEOUT
from sensord.incidents.identity import Identity
from sensord.incidents.incident import Fact, Incident
from sensord.incidents.merged_incident import MAX_ALERT_FACTS, MAX_HOSTS, MergedIncident
from sensord.schema.families import NOVEL, get_family

MAX_TIME_GAP = 60 * SECOND  # between an alert and an incident, if only their endpoints agree
PENDING_TIMEOUT = 10 * SECOND
MAX_PENDING_ALERTS = 250_000  # after those of one kind, hosts and minute have been merged


def matches_incident(alert: Alert, incident: Incident, ongoing: bool = False) -> bool:
    """Return whether `alert` belongs to `incident`. With `ongoing`, `incident.last_seen` is no upper bound."""
    early = from_datetime(incident.first_seen) - alert.last_seen
    gap = early if ongoing else max(early, alert.first_seen - from_datetime(incident.last_seen))
    if alert.community_id in incident.community_ids:
        return gap <= IDLE_TIMEOUT
    if incident.stages and incident.src in (alert.src, alert.dst) and _matches_stages(alert, incident, gap):
        return True
    if gap > MAX_TIME_GAP or not (alert.src or alert.dst):
        return False
    if not (alert.src and alert.dst):
        return alert.src == incident.src if alert.src else alert.dst == incident.dst
    if {alert.src, alert.dst} == {incident.src, incident.dst}:
        return True
    # One of many hosts. Another kind of attack on the same port must not be hidden by a flood.
    if alert.family != NOVEL and get_family(alert.family).group != get_family(incident.family).group:
        return False
    return any(
        ((src == incident.src and incident.dst_count > 1) or (dst == incident.dst and incident.src_count > 1))
        and (incident.port_count != 1 or port == incident.dst_port)
        for src, dst, port in ((alert.src, alert.dst, alert.dst_port), (alert.dst, alert.src, alert.src_port))
    )


def _matches_stages(alert: Alert, incident: Incident, gap: int) -> bool:
    """Match an alert on `incident.src` by its other host or, for an infection, by its family."""
    is_infection = incident.family == INFECTION
    if is_infection and get_family(alert.family).group == get_family(INFECTION).group:
        # The other host is a resolver or a server, and either may have sent the packet that matched.
        return gap <= INFECTION_IDLE_TIMEOUT and (alert.src == incident.src or alert.src in incident.dst_hosts)
    peer = alert.dst if alert.src == incident.src else alert.src
    return peer in incident.dst_hosts and gap <= (INFECTION_IDLE_TIMEOUT if is_infection else MAX_TIME_GAP)


def _get_alert_keys(alert: Alert) -> set[Any]:
    """Return index keys, at least one of which any matching incident also has."""
    return {frozenset((alert.src, alert.dst)), alert.src, alert.dst, alert.community_id} - {""}


def _get_incident_keys(incident: Incident) -> set[Any]:
    src, dst = incident.src, incident.dst
    pairs = {frozenset(pair) for pair in ((src, dst), (src, ""), (dst, ""))}
    return {
        *pairs,
        *incident.community_ids,
        src if incident.dst_count > 1 or incident.stages else "",
        dst if incident.src_count > 1 else "",
    } - {""}


class _MultiKeyIndex:
    """An index of items by several keys each. Results are in insertion order."""

    def __init__(self) -> None:
        self._items: defaultdict[Hashable, dict[Hashable, int]] = defaultdict(dict)
        self._insertion_count = 0

    def add(self, item: Hashable, keys: Iterable[Hashable]) -> None:
        self._insertion_count += 1
        for key in keys:
            self._items[key].setdefault(item, self._insertion_count)

    def remove(self, item: Hashable, keys: Iterable[Hashable]) -> None:
        for key in keys:
            del self._items[key][item]
            if not self._items[key]:
                del self._items[key]

    def find_items(self, keys: Iterable[Hashable]) -> list[Any]:
        found: dict[Hashable, int] = {}
        for key in keys:
            if key in self._items:
                found |= self._items[key]
        return sorted(found, key=found.__getitem__) if len(found) > 1 else [*found]


class AlertCorrelator:
    """`now` is monotonic time in the daemon, and 0 for files."""

    def __init__(self, config: Config, counts: Counter[str]) -> None:
        self.apply_config(config)
        self._counts = counts
        self._pending: OrderedDict[Hashable, tuple[Alert, int]] = OrderedDict()
        self._internal: dict[str, MergedIncident] = {}  # those that are open
        self._external: OrderedDict[MergedIncident, None] = OrderedDict()  # least recently updated first
        self._delayed: dict[MergedIncident, None] = {}  # those with a new host that is delayed by the rate limit
        self._pending_index: _MultiKeyIndex | None = None  # built for the first internal incident, as it is costly
        self._internal_index = _MultiKeyIndex()
        self._external_index = _MultiKeyIndex()

    def apply_config(self, config: Config) -> None:
        self._home, self._suppressions = HomeNetworks(config.home_nets), SuppressionRules(config.suppress)

    def restore_incident(self, incident: Incident) -> None:
        """Restore an open incident after a restart, with the kinds and counts of its merged alerts."""
        own = incident.evidence[: len(incident.evidence) - min(len(incident.reports), MAX_ALERT_FACTS)]
        identity = Identity(incident.id, incident.revision)
        merged = MergedIncident(
            replace(incident, evidence=own), identity, is_internal=True, keys=_get_incident_keys(incident)
        )
        time = from_datetime(incident.first_seen)
        for report in incident.reports:
            merged.merge_alert(Alert(**asdict(report), severity=incident.severity, first_seen=time, last_seen=time))
        if incident.reports:
            merged.add_pairs(list_other_pairs(incident))
        self._internal[incident.id] = merged
        self._internal_index.add(merged, merged.keys)

    def remove_incidents(self, ids: Iterable[str]) -> None:
        for merged in filter(None, (self._internal.pop(name, None) for name in ids)):
            self._internal_index.remove(merged, merged.keys)
            self._delayed.pop(merged, None)

    def add_alerts(self, alerts: Iterable[Alert], now: int = 0) -> list[Incident]:
        """Add `alerts`, expire timeouts, and return a revision of each incident that changed."""
        changed: dict[MergedIncident, None] = {}
        closed: list[Incident] = []
        for alert in alerts:
            if self._suppressions.is_suppressed(alert):
                self._counts["suppressed"] += 1
            elif self._internal and (merged := self._find_internal_incident(alert)):
                self._merge_alert(merged, alert, changed)
            else:
                self._enqueue_alert(alert, now)
            if len(self._pending) > MAX_PENDING_ALERTS:
                self._counts["stopped_waiting"] += 1
                closed += self._add_external_alert(self._dequeue_alert(next(iter(self._pending))), now, changed)
        while now and self._pending and next(iter(self._pending.values()))[1] + PENDING_TIMEOUT <= now:
            closed += self._add_external_alert(self._dequeue_alert(next(iter(self._pending))), now, changed)
        while now and self._external and next(iter(self._external)).last_update_time + IDLE_TIMEOUT < now:
            closed.append(self._close_external_incident(next(iter(self._external))))
        for merged in [merged for merged in self._delayed if now and merged.publish_time <= now]:
            del self._delayed[merged]
            if merged.has_unpublished_host:
                merged.restart_publish_delay(now)
                changed[merged] = None
        return closed + [
            merged.build_revision(closed=False) for merged in changed if merged.is_internal or merged in self._external
        ]

    def _merge_alert(self, merged: MergedIncident, alert: Alert, changed: dict[MergedIncident, None]) -> None:
        if merged.merge_alert(alert):
            changed[merged] = None
        elif merged.has_unpublished_host:
            self._delayed[merged] = None

    def merge_incident(self, incident: Incident) -> Iterator[Incident]:
        """Yield `incident` with its matching alerts, then the closing revision of each incident that it supersedes."""
        merged = self._internal.pop(incident.id, None) or MergedIncident(
            incident, Identity(incident.id), is_internal=True
        )
        self._internal_index.remove(merged, merged.keys)
        merged.base, merged.keys = incident, _get_incident_keys(incident)
        if self._pending_index is None:
            self._pending_index = _MultiKeyIndex()
            for key, (alert, _) in self._pending.items():
                self._pending_index.add(key, _get_alert_keys(alert))
        for key in self._pending_index.find_items(merged.keys):
            if matches_incident(self._pending[key][0], incident):
                merged.merge_alert(self._dequeue_alert(key))
        superseded = []
        for other in self._external_index.find_items(merged.keys):
            if all(matches_incident(alert, incident) for alert in other.alerts.values()):
                for alert in other.alerts.values():
                    merged.merge_alert(alert)
                merged.add_pairs(other.pairs)
                if merged.identity.revision:
                    closing = self._close_external_incident(other)
                    reference = Fact(f"Continued as {merged.identity.id}")
                    superseded.append(replace(closing, evidence=[*closing.evidence, reference]))
                else:  # not yet published, so it continues the external incident's id and revisions
                    self._remove_external_incident(other)
                    merged.identity = other.identity
        if incident.state != "closed":
            self._internal[incident.id] = merged
            self._internal_index.add(merged, merged.keys)
        yield merged.build_revision(incident.state == "closed")
        yield from superseded

    def flush_alerts(self) -> list[Incident]:
        closed, alerts = [], sorted((alert for alert, _ in self._pending.values()), key=attrgetter("first_seen"))
        self._pending, self._pending_index = OrderedDict(), None
        for alert in alerts:
            closed += self._add_external_alert(alert, 0, {})
        return closed + [self._close_external_incident(merged) for merged in list(self._external)]

    def _find_internal_incident(self, alert: Alert) -> MergedIncident | None:
        candidates = self._internal_index.find_items(_get_alert_keys(alert))
        return next((merged for merged in candidates if matches_incident(alert, merged.base, ongoing=True)), None)

    def _enqueue_alert(self, alert: Alert, now: int) -> None:
        key = alert.tool, alert.name, alert.src, alert.dst, alert.first_seen // MAX_TIME_GAP
        if key in self._pending:
            self._pending[key][0].merge_alert(alert)
        else:
            self._pending[key] = alert, now
            if self._pending_index:
                self._pending_index.add(key, _get_alert_keys(alert))

    def _dequeue_alert(self, key: Hashable) -> Alert:
        alert = self._pending.pop(key)[0]
        if self._pending_index:
            self._pending_index.remove(key, _get_alert_keys(alert))
        return alert

    def _add_external_alert(self, alert: Alert, now: int, changed: dict[MergedIncident, None]) -> list[Incident]:
        """Group `alert` by its host pair, or by its kind and one host. Return the incidents that this closes."""
        pair = frozenset((alert.src, alert.dst))
        by_kind = (alert.name, alert.tool, "src", alert.src), (alert.name, alert.tool, "dst", alert.dst or alert.src)
        lookup_keys: tuple[Hashable, ...] = by_kind
        if alert.src:
            lookup_keys += pair, frozenset((alert.src, "")) if alert.dst else ("src", alert.src)
        closed, merged = [], None
        for candidate in self._external_index.find_items(lookup_keys):
            if alert.first_seen - candidate.last_alert_time > IDLE_TIMEOUT:
                closed.append(self._close_external_incident(candidate))
            else:
                merged = merged or candidate
        keys: set[Any] = {pair}
        if not merged:
            if len(self._external) >= MAX_AGGREGATES:
                closed.append(self._close_external_incident(next(iter(self._external))))
            base = convert_to_incident(alert, self._home)
            merged = MergedIncident(base, Identity(base.id), is_internal=False)
            keys = {*by_kind, ("src", alert.src), *_get_alert_keys(alert)}
        if len(merged.keys) < MAX_HOSTS:
            merged.keys |= keys
            self._external_index.add(merged, keys)
        merged.last_update_time, self._external[merged] = now, None
        self._external.move_to_end(merged)
        self._merge_alert(merged, alert, changed)
        return closed

    def _close_external_incident(self, merged: MergedIncident) -> Incident:
        self._remove_external_incident(merged)
        return merged.build_revision(closed=True)

    def _remove_external_incident(self, merged: MergedIncident) -> None:
        del self._external[merged]
        self._delayed.pop(merged, None)
        self._external_index.remove(merged, merged.keys)
