"""Incidents for messages that violate a learned profile, aggregated by initiator and reported immediately."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np

from sensord.config import Config
from sensord.detect.model import Model
from sensord.incidents.aggregate_records import CLOSED
from sensord.incidents.aggregates import AggregateTable
from sensord.incidents.correlation import Correlator
from sensord.incidents.explanation import build_revision
from sensord.incidents.incident import Fact, Incident
from sensord.incidents.severity import LOWEST_SEVERITY
from sensord.incidents.snapshots import AggregateSnapshot
from sensord.inference.stage import Violation
from sensord.inference.validation import TYPE_FIELD
from sensord.schema.families import NOVEL

TITLE = "Messages break a learned protocol"
MAX_DISTINCT_FACTS = 65_536  # beyond this, a new fact omits its values
MAX_INCIDENT_FACTS = 4
MAX_REPORTED_CLIENTS = 3  # a message type that more clients send is treated as missing from the profile


class ViolationTracker:
    def __init__(self, model: Model, config: Config, capture_point: int = 1) -> None:
        self._model = model
        # The only sampled feature is an index into `_distinct_facts`.
        self.aggregates = AggregateTable(
            ["benign", NOVEL],
            1,
            config.home_nets,
            config.suppress,
            digest=False,
            score_thresholds={NOVEL: 0},
            feature_dtype=np.int32,
        )
        self._correlator = Correlator(capture_point)
        self._distinct_facts = [Fact("a message breaks its protocol's profile")]
        self._fact_indices: dict[Fact, int] = {}
        self._clients: dict[Fact, set[bytes]] = {}
        self.unreported_count = 0  # flows with unseen types from further clients

    @property
    def open_count(self) -> int:
        return len({incident_state for incident_state, _ in self._correlator.memberships.values()})

    def apply_config(self, model: Model, config: Config) -> None:
        self._model = model
        self.aggregates.set_scopes(["benign", NOVEL], config.home_nets, config.suppress)

    def add_violations(self, flows: np.ndarray, violations: list[Violation], network_time: int) -> Iterator[Incident]:
        if not violations and not self._fact_indices:
            return
        reported = [
            violation for violation in violations if not self._is_common(violation, flows[violation.record_index])
        ]
        violations, self.unreported_count = reported, self.unreported_count + len(violations) - len(reported)
        records = np.array([violation.record_index for violation in violations], np.int64)
        fact_indices = np.array([self._intern_fact(violation) for violation in violations], np.int32).reshape(-1, 1)
        labels_and_scores = (np.ones(len(records), kind) for kind in (np.int32, np.float32))
        for change in self.aggregates.add_predictions(
            flows, records, fact_indices, tuple(labels_and_scores), network_time
        ):
            snapshot = AggregateSnapshot.from_state_change(change, NOVEL)
            incident_state = self._correlator.add_snapshot(
                change.aggregate_index, replace(snapshot, origin=f"{TITLE} {snapshot.origin}")
            )
            if change.kind != CLOSED or incident_state.is_closed:
                incident = build_revision(incident_state, self._model, self._select_facts(incident_state.primary))
                yield msgspec.structs.replace(incident, title=TITLE, severity=LOWEST_SEVERITY)

    def _is_common(self, violation: Violation, flow: np.void) -> bool:
        if violation.field != TYPE_FIELD:
            return False
        clients = self._clients.setdefault(self._distinct_facts[self._intern_fact(violation)], set())
        client = flow["addresses"][flow["connection"]["initiator"]].tobytes()
        if len(clients) < MAX_REPORTED_CLIENTS:
            clients.add(client)
        return client not in clients

    def _intern_fact(self, violation: Violation) -> int:
        fact = Fact(f"{violation.profile}: {violation.description}", f"{violation.profile}.{violation.field}")
        if len(self._distinct_facts) >= MAX_DISTINCT_FACTS and fact not in self._fact_indices:
            fact = Fact(f"{violation.profile}: field {violation.field} is broken", fact.feature)
        if fact not in self._fact_indices and len(self._distinct_facts) < 2 * MAX_DISTINCT_FACTS:
            self._fact_indices[fact] = len(self._distinct_facts)
            self._distinct_facts.append(fact)
        return self._fact_indices.get(fact, 0)

    def _select_facts(self, snapshot: AggregateSnapshot) -> list[Fact]:
        """Return one fact for each of the most frequently violated fields."""
        facts = [self._distinct_facts[fact_index] for fact_index in snapshot.features[:, 0].tolist()]
        fields = Counter(fact.feature for fact in facts).most_common(MAX_INCIDENT_FACTS)
        return [next(fact for fact in facts if fact.feature == field) for field, _ in fields]
