"""Add host names, indicators and an example transaction to each revision of an incident."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from msgspec.structs import replace

from sensord.analyzers.batches import RecordBatch
from sensord.capture.records import SECOND
from sensord.capture.times import from_datetime
from sensord.config import Config
from sensord.identity.indicators import MAX_HOSTS, IncidentRecords
from sensord.identity.store import END_OF_TIME, IdentityStore, Period
from sensord.incidents.incident import MAX_INDICATORS_PER_TYPE, Host, Incident, Indicator, Transaction

MAX_OPEN_INCIDENTS = 1 << 14  # whose earlier findings are carried to their next revision
_CLOSING_MARGIN = 600 * SECOND  # an unanswered request is complete only when its connection has timed out


class IncidentEnricher:
    """A revision keeps what its predecessors had, since the records may have left `store` meanwhile."""

    def __init__(self, config: Config) -> None:
        self._config, self.store = config, IdentityStore(config)
        self._previous: dict[str, tuple[list[Host], list[Indicator], Transaction | None]] = {}
        self._previous_counters: Counter[str] = Counter()  # of earlier capture points
        self._skew = 0  # network time minus packet time

    def apply_config(self, config: Config) -> None:
        self._config = config
        self.store.apply_config(config)

    def reset_store(self) -> None:
        """Start another capture point, at which the same addresses may be other hosts."""
        self._previous_counters.update(self.store.get_counters())
        self.store, self._skew = IdentityStore(self._config), 0

    def get_counters(self) -> dict[str, int]:
        """Return the entries that each table has evicted, at all capture points."""
        return {name: count + self._previous_counters[name] for name, count in self.store.get_counters().items()}

    def add_records(self, records: Mapping[str, RecordBatch], flow_records: np.ndarray) -> None:
        if records:
            self.store.add_records(records)
        if len(flow_records):
            self._skew = int(flow_records["skew"].max())

    def remember_incident(self, incident: Incident) -> None:
        self._previous[incident.id] = incident.hosts, incident.indicators, incident.transaction
        if len(self._previous) > MAX_OPEN_INCIDENTS:
            del self._previous[next(iter(self._previous))]

    def enrich_incident(self, incident: Incident) -> Incident:
        """Return the next revision `incident`, enriched. Its own indicators replace derived ones of the same type."""
        first, last = from_datetime(incident.first_seen), from_datetime(incident.last_seen)
        period = Period(first, last, last + self._skew + (_CLOSING_MARGIN if incident.state == "closed" else 0))
        hosts, indicators, transaction = self._previous.pop(incident.id, ([], [], None))
        records = IncidentRecords(self.store, incident, period)
        own_types = {indicator.type for indicator in incident.indicators}
        derived = (each for each in records.generate_indicators() if each.type not in own_types)
        incident = replace(
            incident,
            hosts=self._describe_hosts(incident, period, hosts, records),
            indicators=_merge_indicators([*incident.indicators, *indicators, *derived]),
            transaction=incident.transaction or records.get_transaction() or transaction,
        )
        if incident.state != "closed":
            self.remember_incident(incident)
        return incident

    def complete_hosts(self, incident: Incident) -> Incident:
        """Return the last revision `incident` with the names and users that were observed only after it."""
        period = Period(from_datetime(incident.first_seen), from_datetime(incident.last_seen), END_OF_TIME)
        return replace(incident, hosts=self._describe_hosts(incident, period, incident.hosts))

    def _describe_hosts(
        self, incident: Incident, period: Period, known: list[Host], records: IncidentRecords | None = None
    ) -> list[Host]:
        previous, targets, hosts = {host.ip: host for host in known}, incident.dst_hosts[:MAX_HOSTS], []
        for address in dict.fromkeys([*incident.src_hosts[:MAX_HOSTS], *targets]):
            host, earlier = self.store.describe_host(address, period), previous.get(address, Host(address))
            server_name = earlier.server_name or (
                records.get_server_name(address) if records and address in targets else ""
            )
            host = Host(
                address,
                host.macs or earlier.macs,
                host.hostnames or earlier.hostnames,
                host.users or earlier.users,
                server_name,
            )
            if host != Host(address):
                hosts.append(host)
        return hosts


def _merge_indicators(indicators: Iterable[Indicator]) -> list[Indicator]:
    """Return the first MAX_INDICATORS_PER_TYPE distinct `indicators` of each type."""
    counts: Counter[str] = Counter()
    merged = []
    for indicator in dict.fromkeys(indicators):
        counts[indicator.type] += 1
        if counts[indicator.type] <= MAX_INDICATORS_PER_TYPE:
            merged.append(indicator)
    return merged
