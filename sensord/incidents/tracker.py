"""Convert predictions to incidents: aggregate, correlate, explain."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sensord.config import Config
from sensord.detect.model import Model
from sensord.detect.scoring import Predictions
from sensord.incidents.aggregate_records import CLOSED
from sensord.incidents.aggregates import IDLE_TIMEOUT, AggregateTable
from sensord.incidents.correlation import Correlator
from sensord.incidents.explanation import DraftRevision, build_revision, draft_revision
from sensord.incidents.incident import Incident
from sensord.incidents.snapshots import AggregateSnapshot

type TimedRevision = tuple[int, Incident | DraftRevision]  # with the network time at which it was issued


class Tracker:
    def __init__(self, model: Model, config: Config, live: bool, capture_point: int = 1) -> None:
        self.model = model
        self.aggregates = AggregateTable(
            model.labels, len(model.features), config.home_nets, config.suppress, live, model.metadata.score_thresholds
        )
        self.correlator = Correlator(capture_point)

    def add_predictions(
        self,
        flows: np.ndarray,
        snapshot_indices: np.ndarray,
        features: np.ndarray,
        predictions: Predictions,
        network_time: int,
    ) -> Iterator[TimedRevision]:
        """Yield each incident that opens, escalates or closes up to `network_time`."""
        for change in self.aggregates.add_predictions(flows, snapshot_indices, features, predictions, network_time):
            incident_state = self.correlator.add_snapshot(
                change.aggregate_index,
                AggregateSnapshot.from_state_change(change, self.model.labels[change.aggregate["label"]]),
            )
            if change.kind != CLOSED or incident_state.is_closed:
                time = change.network_time + IDLE_TIMEOUT * (change.kind == CLOSED)
                yield time, draft_revision(incident_state, self.model)

    def list_open_incidents(self) -> list[Incident]:
        """Return each open incident with the number of its last revision, without issuing one."""
        states = dict.fromkeys(incident_state for incident_state, _ in self.correlator.memberships.values())
        return [build_revision(replace(each, revision=each.revision - 1), self.model) for each in states]
