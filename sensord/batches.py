"""The batches that pass from a source, through the engine, to plugins and sinks. No consumer modifies them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.detect.model import Model
from sensord.detect.scoring import Predictions
from sensord.flows.records import Flows
from sensord.flows.summaries import summarise_connections
from sensord.incidents.incident import Incident
from sensord.inference.profile import Profile
from sensord.payload.features import PayloadFeatures


@dataclass(frozen=True)
class SourceBatch:
    """The records that a source emits for one interval of network time."""

    flows: Flows
    services: np.ndarray  # the service index of each flow record
    segment_services: np.ndarray  # the service index of each payload segment
    snapshot_indices: np.ndarray  # of the flow records that the detector scores
    ended_indices: np.ndarray  # of the flow records whose connection has ended
    payload_features: PayloadFeatures  # a row for each snapshot
    # By log path; a type without rows is absent. From packets, a row's `sequence` is its network time of completion.
    application_records: Mapping[str, RecordBatch] = field(default_factory=dict, kw_only=True)
    uids: np.ndarray | None = field(default=None, kw_only=True)  # from logs: uint8 [flow record, MAX_UID_BYTES]

    @cached_property
    def connections(self) -> np.ndarray:
        """A summary of each connection that has ended."""
        return self.summarise_records(self.ended_indices)

    def summarise_records(self, record_indices: np.ndarray) -> np.ndarray:
        """Return a SUMMARY for each of `record_indices` into `flows.records`, with the log's uid if it has one."""
        summaries = summarise_connections(self.flows.records, record_indices, self.services)
        if self.uids is not None:
            uids = self.uids[record_indices]
            np.copyto(summaries["uid"], uids, where=uids[:, :1] != 0)
        return summaries


@dataclass(frozen=True, slots=True)
class DetectionResult:
    """The engine's output for one `SourceBatch`."""

    model: Model
    batch: SourceBatch
    features: np.ndarray  # float32 [snapshot, model feature]
    conformance: np.ndarray  # of each flow record to its learned protocol
    predictions: Predictions  # without the nearest prototypes
    incidents: list[Incident]  # the revisions that opened, escalated or closed an incident
    profiles: list[Profile]  # of the unknown protocols that have been learned
