"""The interface of the detectors that run on flow and application records, from packets and from logs alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.config import Config
from sensord.detect.findings import Finding
from sensord.detect.model import Model
from sensord.flows.records import Flows
from sensord.payload.features import PayloadFeatures
from sensord.storage.tensor_file import Section


class TrafficBatch(Protocol):
    """The members of a `SourceBatch` that detectors read. No detector modifies them."""

    @property
    def flows(self) -> Flows: ...

    @property
    def services(self) -> np.ndarray: ...

    @property
    def segment_services(self) -> np.ndarray: ...

    @property
    def uids(self) -> np.ndarray | None: ...

    @property
    def snapshot_indices(self) -> np.ndarray: ...

    @property
    def ended_indices(self) -> np.ndarray: ...

    @property
    def payload_features(self) -> PayloadFeatures: ...

    @property
    def application_records(self) -> Mapping[str, RecordBatch]: ...


@dataclass(frozen=True)
class DetectorContext:
    config: Config
    model: Model
    service_names: Sequence[str]  # by service index
    is_home: Callable[[np.ndarray], np.ndarray]  # ADDRESS [n] to bool [n]
    is_live: bool = False


class Detector(ABC):
    """A stateful detector. One thread calls it with every batch, in order. Each of its tables has a cap."""

    name: ClassVar[str]  # the key of its counters and of its saved state

    def __init__(self, context: DetectorContext) -> None:
        self.context = context

    @abstractmethod
    def process_batch(self, batch: TrafficBatch) -> Iterable[Finding]:
        """Return the findings that are new or have grown. The daemon calls this several times a second."""

    def flush_findings(self) -> Iterable[Finding]:
        """Return the findings whose totals have changed since they were reported, at the end of the input."""
        return ()

    def apply_context(self, context: DetectorContext) -> None:
        """Continue with the configuration and model that the daemon has reloaded."""
        self.context = context

    def get_counters(self) -> dict[str, int]:
        """Return counters for summary.json and `status`, among them how often each cap was reached."""
        return {}

    def save_state(self) -> Section:
        """Return a copy of the state: a JSON header, and arrays of plain (not structured) dtypes.

        The daemon calls this every few minutes and when it stops, and writes the result in another thread.
        """
        return {}, {}

    def restore_state(self, section: Section) -> None:  # noqa: B027 (a detector may be stateless)
        """Continue from `section`, before the first batch. If it is invalid, raise ValueError and change nothing."""
