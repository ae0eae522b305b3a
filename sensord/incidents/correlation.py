"""Group the aggregates that belong to one attack into one incident."""

import math
from dataclasses import dataclass, field

from sensord.capture.records import SECOND
from sensord.incidents.identity import Identity, compute_incident_id
from sensord.incidents.snapshots import AggregateSnapshot
from sensord.schema.families import NOVEL, get_family

MAX_DISSIMILARITY = 1.25  # aggregates below this are correlated
MAX_COMPARED = 32  # candidate incidents for each host, and aggregates in each incident
_TIME_SCALE = 60 * SECOND


@dataclass(eq=False)
class IncidentState(Identity):
    """The latest snapshot of each aggregate of one incident."""

    snapshots: list[AggregateSnapshot] = field(default_factory=list)

    @property
    def is_closed(self) -> bool:
        return all(snapshot.is_closed for snapshot in self.snapshots)

    @property
    def primary(self) -> AggregateSnapshot:
        """The aggregate with the highest score sum; one that is `novel` or a victim's responses ranks last."""
        if len(self.snapshots) == 1:
            return self.snapshots[0]
        request_pairs = {
            (snapshot.src, snapshot.dst)
            for snapshot in self.snapshots
            if snapshot.src_count == snapshot.dst_count == 1 and not snapshot.is_response
        }

        def compute_priority(snapshot: AggregateSnapshot) -> tuple[bool, bool, float]:
            is_victim_response = snapshot.is_response and (snapshot.dst, snapshot.src) in request_pairs
            return not is_victim_response, snapshot.family != NOVEL, snapshot.alert_count * snapshot.score

        return max(self.snapshots, key=compute_priority)


def compute_dissimilarity(one: AggregateSnapshot, other: AggregateSnapshot) -> float:
    """Compute Xu's mixed dissimilarity from the time gap and the categorical differences of two aggregates.

    Hosts are compared in both directions, so that a victim's responses are correlated with the attack.
    """
    host_distance = min(
        _compute_host_distance(one.src, one.src_count, src, src_count)
        + _compute_host_distance(one.dst, one.dst_count, dst, dst_count)
        for src, src_count, dst, dst_count in (
            (other.src, other.src_count, other.dst, other.dst_count),
            (other.dst, other.dst_count, other.src, other.src_count),
        )
    )
    is_same_group = get_family(one.family).group == get_family(other.family).group
    if (
        is_same_group
        and get_family(one.family).is_keyed_by_target
        and one.dst == other.dst
        and max(one.src_count, other.src_count) > 1
    ):
        host_distance = 0  # any source may be one of a flood's many
    symbolic = 2 * host_distance + 0.8 * (not is_same_group) + 0.3 * (one.primary_protocol != other.primary_protocol)
    gap = max(one.first_network_time - other.last_network_time, other.first_network_time - one.last_network_time, 0)
    numeric = (gap / _TIME_SCALE / (10 if is_same_group else 1)) ** 2
    return math.sqrt((numeric**2 + symbolic**2) / (numeric + symbolic)) if numeric + symbolic else 0.0


def _compute_host_distance(host: str, count: int, other_host: str, other_count: int) -> float:
    """Return 0 for equal hosts. The distance between different heavy hitters falls as the host counts rise."""
    if host == other_host:
        return 0.0
    return (1 / count + 1 / other_count) / 2 if min(count, other_count) > 1 else 1.0


class Correlator:
    def __init__(self, capture_point: int = 1) -> None:
        self._capture_point = capture_point
        self.memberships: dict[int, tuple[IncidentState, int]] = {}  # incident and snapshot index, by aggregate index
        self._by_host: dict[str, dict[IncidentState, None]] = {}
        self._hosts: dict[IncidentState, set[str]] = {}

    def add_snapshot(self, aggregate_index: int, snapshot: AggregateSnapshot) -> IncidentState:
        """Assign `snapshot` to an existing or new incident, and return that incident."""
        if aggregate_index not in self.memberships:
            incident_state = self._find_nearest_incident(snapshot) or IncidentState(
                compute_incident_id(f"{snapshot.family} {snapshot.origin}", self._capture_point)
            )
            incident_state.snapshots.append(snapshot)
            self.register_aggregate(aggregate_index, incident_state, len(incident_state.snapshots) - 1)
        incident_state, snapshot_index = (
            self.memberships.pop(aggregate_index) if snapshot.is_closed else self.memberships[aggregate_index]
        )
        incident_state.snapshots[snapshot_index] = snapshot
        if incident_state.is_closed:
            for host in self._hosts.pop(incident_state):
                del self._by_host[host][incident_state]
                if not self._by_host[host]:
                    del self._by_host[host]
        return incident_state

    def register_aggregate(self, aggregate_index: int, incident_state: IncidentState, snapshot_index: int) -> None:
        """Record that the open aggregate `aggregate_index` belongs to `incident_state` at `snapshot_index`."""
        self.memberships[aggregate_index] = incident_state, snapshot_index
        for host in incident_state.snapshots[snapshot_index].src, incident_state.snapshots[snapshot_index].dst:
            self._by_host.setdefault(host, {})[incident_state] = None
            self._hosts.setdefault(incident_state, set()).add(host)

    def _find_nearest_incident(self, snapshot: AggregateSnapshot) -> IncidentState | None:
        nearest, min_distance = None, MAX_DISSIMILARITY
        for host in () if snapshot.is_digest else (snapshot.src, snapshot.dst):
            for incident_state in list(self._by_host.get(host, ()))[-MAX_COMPARED:]:
                distance = min(compute_dissimilarity(snapshot, member) for member in incident_state.snapshots)
                if (
                    distance < min_distance
                    and len(incident_state.snapshots) < MAX_COMPARED
                    and not incident_state.snapshots[0].is_digest
                ):
                    nearest, min_distance = incident_state, distance
        return nearest
