"""Convert detectors' findings to incidents, one for each host and group of families, and publish all incidents.

The flow model's incidents pass through unchanged, unless they are merged with findings or into a digest.
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from ipaddress import ip_address
from typing import Any

import msgspec
from msgspec.structs import replace

from sensord.capture.times import from_datetime
from sensord.config import Config
from sensord.detect.findings import Fact, Finding
from sensord.detect.model import Model
from sensord.incidents.aggregate_records import DIGEST_PUBLISH_INTERVAL, ESCALATION_FACTOR
from sensord.incidents.alerts import HomeNetworks, SuppressionRules
from sensord.incidents.digests import Digest, Exposure, get_digest_key, get_exposure_key, get_noise_category
from sensord.incidents.explanation import DraftRevision, complete_revision
from sensord.incidents.finding_groups import (
    INFECTION_IDLE_TIMEOUT,
    FindingGroup,
    build_incident,
    get_category,
    is_infection,
    list_targets,
)
from sensord.incidents.identity import Identity, close_incident, compute_incident_id
from sensord.incidents.incident import MAX_LISTED_HOSTS, Incident
from sensord.incidents.peers import compute_publish_interval
from sensord.incidents.severity import LOWEST_SEVERITY
from sensord.incidents.tracker import TimedRevision
from sensord.schema.families import get_family

MAX_ENTRIES = 4096  # groups, digests and exposures together
_NEVER = 1 << 63  # after the network time that marks the end of the input

type _Entry = FindingGroup | Digest | Exposure


def get_network_time(finding: Finding) -> int:
    return finding.network_time or finding.last_seen


def _get_idle_timeout(finding: Finding) -> int:
    return max(finding.idle_timeout, INFECTION_IDLE_TIMEOUT * is_infection(finding.family))


def _get_group_key(family: str, src: str) -> str:
    return f"{get_category(family)} {src}"


def _get_expiry_time(entry: _Entry) -> int:
    return _NEVER if isinstance(entry, FindingGroup) and entry.has_open_flow_incident else entry.expiry_time


def _get_due_time(entry: _Entry) -> int:
    if isinstance(entry, Exposure):
        return entry.expiry_time
    is_delayed = entry.has_unpublished_update if isinstance(entry, Digest) else entry.id and entry.has_unpublished_stage
    return min(_get_expiry_time(entry), entry.publish_time if is_delayed else _NEVER)


def _rank_for_eviction(entry: _Entry) -> tuple[int, int]:
    """Return a key that sorts unpublished entries first, then those of the lowest severity and earliest expiry."""
    if isinstance(entry, FindingGroup):
        return -entry.published_rank[0] if entry.id else -LOWEST_SEVERITY - 1, entry.expiry_time
    return 0 if isinstance(entry, Digest) or entry.is_exposed else -LOWEST_SEVERITY - 1, entry.expiry_time


class FindingTracker:
    def __init__(self, config: Config, model_version: str, capture_point: int = 1) -> None:
        self._capture_point = capture_point
        self.entries: dict[str, _Entry] = {}
        self._unmerged: dict[str, Incident] = {}  # the open incidents of the flow model that pass through, by id
        self._unmerged_ids: dict[str, str] = {}  # by group key
        self._merged_keys: dict[str, str] = {}  # the group key of each merged open incident of the flow model, by id
        self._changed_keys: set[str] | None = None  # of `entries`; recorded once `collect_changes` has been called
        self._closed_until: dict[tuple[str, str], int] = {}  # by the keys of a closed group and of its finding
        self._timers: list[tuple[int, str]] = []  # a heap of due times and keys; outdated items are skipped
        self.parent_families: Mapping[str, str] = {}  # a taught class shares an incident with findings of its parent
        self.dropped_count = 0  # findings and entries that exceeded a cap
        self.apply_config(config, model_version)

    def apply_config(self, config: Config, model_version: str) -> None:
        self._home, self.suppressions = HomeNetworks(config.home_nets), SuppressionRules(config.suppress)
        self._model_version = model_version

    def add_findings(
        self,
        findings: Iterable[Finding],
        network_time: int,
        flow_revisions: Iterable[TimedRevision] = (),
        model: Model | None = None,
    ) -> Iterator[Incident]:
        """Yield each incident that opens, escalates or closes up to `network_time`. Drafts need their `model`."""
        ordered = sorted(findings, key=lambda each: (get_network_time(each), each.family, each.src, each.key))
        timed_findings = ((get_network_time(finding), finding) for finding in ordered)
        events: Iterable[tuple[int, Incident | DraftRevision | Finding]] = heapq.merge(
            flow_revisions, timed_findings, key=lambda event: event[0]
        )
        for time, event in events:
            now = min(time, network_time)
            yield from self._expire_timers(now)
            if len(self.entries) >= MAX_ENTRIES:
                yield from self._evict_entries()
            if isinstance(event, DraftRevision):
                assert model
                incident = event.incident if self._is_digested(event.incident) else complete_revision(event, model)
                yield from self._add_flow_revision(incident, now)
            elif isinstance(event, Incident):
                yield from self._add_flow_revision(event, now)
            elif finding := self._apply_suppressions(event):
                yield from self._add_finding(finding, now)
        yield from self._expire_timers(network_time)

    def publish_pending_revisions(self) -> Iterator[Incident]:
        """Yield a revision of each open incident that has changed since its last revision."""
        for entry in self.entries.values():
            if not isinstance(entry, Exposure) and entry.id and entry.has_unpublished_update:
                yield self._publish_entry(entry)

    def get_open_ids(self) -> set[str]:
        own_ids = (entry.id for entry in self.entries.values() if not isinstance(entry, Exposure))
        return {*filter(None, own_ids), *self._unmerged}

    def _apply_suppressions(self, finding: Finding) -> Finding | None:
        """Return `finding` without its suppressed targets, or None if all are suppressed."""
        targets = list_targets(finding)[:MAX_LISTED_HOSTS] or [""]
        port = finding.dst_port if finding.port_count == 1 else None
        names = [finding.server_name, *(value for kind, value in finding.indicators if kind == "domain")]
        kept = targets
        for family in filter(None, (finding.family, finding.label)):
            subject = port, family, finding.last_seen, [get_family(family).signature_id], names
            kept = [each for each in kept if not self.suppressions.matches_rule(finding.src, each, *subject)]
        if not kept:
            return None
        if kept[0] != finding.dst:
            finding = replace(finding, dst=kept[0], connection_id=0, community_ids=())
        dst_count = max(finding.dst_count - len(targets) + len(kept), len(kept))
        return replace(finding, dst_hosts=tuple(kept[1:]), dst_count=dst_count, network_time=0)

    def _get_flow_key(self, incident: Incident) -> str:
        return _get_group_key(self.parent_families.get(incident.family, incident.family), incident.src)

    def _get_group(self, key: str) -> FindingGroup:
        """Return the group with `key`, or a new one that is not yet stored."""
        group = self.entries.get(key)
        return group if isinstance(group, FindingGroup) else FindingGroup(key=key)

    def _add_finding(self, finding: Finding, now: int) -> Iterator[Incident]:
        group = self._get_group(_get_group_key(finding.family, finding.src))
        if finding.last_seen < self._closed_until.get((group.key, finding.key), 0):
            return  # the final totals of an activity whose incident has closed
        if get_noise_category(finding.family) and not (finding.is_successful or finding.is_supporting or group.id):
            incident = build_incident(FindingGroup(key="", findings=[finding]), self._home, self._model_version)
            yield from self._count_exposure(incident, now)
            if self._is_noise(incident) or (incident.severity == LOWEST_SEVERITY and get_exposure_key(incident)):
                yield from self._add_digest_member(incident, now)
                return
        self.dropped_count += not group.add_finding(finding)
        group.expiry_time = max(group.expiry_time, now + _get_idle_timeout(finding))
        if not group.id and not finding.is_supporting:
            origin = f"{group.key} {finding.key} {finding.first_seen} {now}"
            group.id = compute_incident_id(origin, self._capture_point)
            if flow_id := self._unmerged_ids.get(group.key):  # its id and revisions continue
                group.flow_incident, self._merged_keys[flow_id] = self._remove_unmerged(flow_id), group.key
                group.id, group.revision = flow_id, group.flow_incident.revision
        if group.id and (
            group.published_rank != group.compute_rank(self._home)
            or group.flow_count >= ESCALATION_FACTOR * max(group.published_flow_count, 1)
            or (group.has_unpublished_stage and group.publish_time <= now)
        ):
            self._restart_publish_delay(group, now)
            yield self._publish_entry(group)
        self._store_entry(group)

    def _add_flow_revision(self, incident: Incident, now: int) -> Iterator[Incident]:
        is_closed = incident.state == "closed"
        if incident.id in self._unmerged:
            self._remove_unmerged(incident.id)
            yield self._pass_revision(incident)
            return
        group = self._get_group(self._merged_keys.get(incident.id) or self._get_flow_key(incident))
        if incident.id not in self._merged_keys:
            if not group.is_successful:
                yield from self._count_exposure(incident, now)
                if self._is_noise(incident):
                    yield from self._add_digest_member(incident, now)
                    return
            is_mergeable = group.findings and (group.id or is_infection(incident.family)) and not group.flow_incident
            if not is_mergeable and incident.revision == 1:
                yield self._pass_revision(incident)
                return
            if not is_mergeable:  # it has left a digest, so its revisions start again
                group = self._get_group(f"flow {incident.id}")
            group.id = group.id or compute_incident_id(f"{group.key} {incident.id}")
        group.flow_incident, group.has_unpublished_update = incident, True
        self._merged_keys[incident.id] = group.key
        if is_closed:
            del self._merged_keys[incident.id]
        else:
            yield self._publish_entry(group)
        self._store_entry(group)

    def _pass_revision(self, incident: Incident) -> Incident:
        if incident.state != "closed":
            self._unmerged[incident.id] = incident
            if incident.severity < LOWEST_SEVERITY:
                self._unmerged_ids.setdefault(self._get_flow_key(incident), incident.id)
        return incident

    def _remove_unmerged(self, incident_id: str) -> Incident:
        incident = self._unmerged.pop(incident_id)
        if self._unmerged_ids.get(key := self._get_flow_key(incident)) == incident_id:
            del self._unmerged_ids[key]
        return incident

    def _is_digested(self, incident: Incident) -> bool:
        """Return whether `_add_flow_revision` will only count `incident` in a digest."""
        if incident.id in self._unmerged or incident.id in self._merged_keys or not self._is_noise(incident):
            return False
        return not self._get_group(self._get_flow_key(incident)).is_successful

    def _is_noise(self, incident: Incident) -> bool:
        exposure = self.entries.get(get_exposure_key(incident))
        return isinstance(exposure, Exposure) and exposure.is_exposed

    def _count_exposure(self, incident: Incident, now: int) -> Iterator[Incident]:
        """Count the source of `incident`. If that exposes its target, move the open incidents on it to digests."""
        if not (key := get_exposure_key(incident)):
            return
        exposure = self.entries.get(key)
        exposure = exposure if isinstance(exposure, Exposure) else Exposure(key=key)
        was_exposed = exposure.is_exposed
        exposure.add_source(incident.src, now)
        self._store_entry(exposure)
        if was_exposed or not exposure.is_exposed:
            return
        earlier = [each for each in self._unmerged.values() if get_exposure_key(each) == key]
        closed = [close_incident(self._remove_unmerged(each.id)) for each in earlier]
        for group in [*self.entries.values()]:
            if not isinstance(group, FindingGroup) or not group.id or group.is_successful:
                continue
            if get_exposure_key(self._build_incident(group)) == key:
                closed += self._remove_entry(group)
        for each in closed:
            yield from self._add_digest_member(each, now)
            digest = self.entries[get_digest_key(each)]
            assert isinstance(digest, Digest)
            yield replace(each, severity=LOWEST_SEVERITY, evidence=[*each.evidence, Fact(f"Continued as {digest.id}")])

    def _add_digest_member(self, incident: Incident, now: int) -> Iterator[Incident]:
        digest = self.entries.get(key := get_digest_key(incident))
        if not isinstance(digest, Digest):
            digest_id, time = (
                compute_incident_id(f"{key} {now}", self._capture_point),
                from_datetime(incident.first_seen),
            )
            digest = Digest(key=key, id=digest_id, example=incident, first_seen=time, last_seen=time)
        digest.add_member(incident, now)
        if digest.publish_time <= now:
            self._restart_publish_delay(digest, now)
            yield self._publish_entry(digest)
        self._store_entry(digest, is_changed=False)  # it is large, so it is saved only with each revision

    def _store_entry(self, entry: _Entry, is_changed: bool = True) -> None:
        self.entries[entry.key] = entry
        if is_changed:
            self._mark_changed(entry)
        heapq.heappush(self._timers, (_get_due_time(entry), entry.key))
        if len(self._timers) > 4 * MAX_ENTRIES:
            self._rebuild_timers()

    def _rebuild_timers(self) -> None:
        self._timers = sorted((_get_due_time(entry), key) for key, entry in self.entries.items())

    def _evict_entries(self) -> Iterator[Incident]:
        for entry in sorted(self.entries.values(), key=_rank_for_eviction)[: MAX_ENTRIES // 16]:
            self.dropped_count += 1
            yield from self._remove_entry(entry)

    def _expire_timers(self, now: int) -> Iterator[Incident]:
        while self._timers and self._timers[0][0] <= now:
            time, key = heapq.heappop(self._timers)
            entry = self.entries.get(key)
            if entry is None or _get_due_time(entry) != time:
                continue
            if isinstance(entry, Exposure) or time == _get_expiry_time(entry):
                self._remember_closed_findings(entry)
                yield from self._remove_entry(entry)
            else:
                self._restart_publish_delay(entry, time)
                yield self._publish_entry(entry)

    def _remember_closed_findings(self, entry: _Entry) -> None:
        for finding in entry.findings if isinstance(entry, FindingGroup) and entry.id else ():
            self._closed_until[entry.key, finding.key] = finding.last_seen + _get_idle_timeout(finding)
        while len(self._closed_until) > 4 * MAX_ENTRIES:
            del self._closed_until[next(iter(self._closed_until))]

    def _restart_publish_delay(self, entry: FindingGroup | Digest, now: int) -> None:
        if isinstance(entry, Digest):
            entry.publish_time = now + DIGEST_PUBLISH_INTERVAL
        else:
            entry.publish_interval = compute_publish_interval.py_func(entry.publish_interval, now - entry.publish_time)
            entry.publish_time = now + entry.publish_interval

    def _remove_entry(self, entry: _Entry) -> Iterator[Incident]:
        if not isinstance(entry, Exposure) and entry.id:
            yield self._publish_entry(entry, is_closed=True)
        if isinstance(entry, FindingGroup) and entry.flow_incident:
            self._merged_keys.pop(entry.flow_incident.id, None)
        self._mark_changed(self.entries.pop(entry.key))

    def _build_incident(self, entry: FindingGroup | Digest) -> Incident:
        if isinstance(entry, Digest):
            return entry.build_incident()
        return build_incident(entry, self._home, self._model_version)

    def _publish_entry(self, entry: FindingGroup | Digest, is_closed: bool = False) -> Incident:
        incident = Identity(entry.id, entry.revision).issue_revision(self._build_incident(entry), is_closed)
        entry.revision, entry.has_unpublished_update = incident.revision, False
        if isinstance(entry, FindingGroup):
            entry.published_rank, entry.published_flow_count = entry.compute_rank(self._home), incident.flows
            entry.has_unpublished_stage = False
        self._store_entry(entry)
        return incident

    def _mark_changed(self, entry: _Entry) -> None:
        if self._changed_keys is not None:
            self._changed_keys.add(entry.key)

    def collect_changes(self, all_entries: bool) -> dict[str, Any]:
        """Return all entries, or those that changed since the last call, as JSON values. A removed entry is None."""
        keys, self._changed_keys = self.entries if all_entries else self._changed_keys or (), set()
        return {key: msgspec.to_builtins(self.entries.get(key)) for key in keys}

    def restore_entries(self, stored: Mapping[str, Any], revisions: Mapping[str, int]) -> None:
        """Continue the entries in `stored` after the published `revisions`. Raise, unchanged, if one is invalid."""
        entries = [*filter(None, msgspec.convert([*stored.values()], list[_Entry | None]))]
        for entry in entries:
            if isinstance(entry, Exposure):
                continue
            if entry.id:
                incident = self._build_incident(entry)
                for host in *incident.src_hosts, *incident.dst_hosts:
                    ip_address(host)
            entry.revision = max(entry.revision, revisions.get(entry.id, 0))
        self.entries = {entry.key: entry for entry in entries}
        self._rebuild_timers()

    def restore_flow_incidents(self, incidents: Iterable[Incident]) -> None:
        """Continue with the flow model's open `incidents`, after a restart or a reload."""
        open_incidents = {incident.id: incident for incident in incidents}
        self._unmerged, self._unmerged_ids, self._merged_keys = {}, {}, {}
        for entry in self.entries.values():
            if isinstance(entry, FindingGroup) and entry.flow_incident and entry.has_open_flow_incident:
                if open_incidents.pop(entry.flow_incident.id, None):
                    self._merged_keys[entry.flow_incident.id] = entry.key
                else:
                    entry.flow_incident = close_incident(entry.flow_incident)
        for incident in open_incidents.values():
            if not self._is_noise(incident):
                self._pass_revision(incident)
        self._rebuild_timers()
