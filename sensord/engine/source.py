"""The interface through which the engine reads its input."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sensord.batches import SourceBatch
from sensord.capture.stats import CaptureStats
from sensord.config import Config
from sensord.detect.model import Model
from sensord.payload.signatures import Signatures

type Keywords = Mapping[str, Sequence[str]]  # a model's payload keywords, by family


class Source(ABC):
    """An ordered stream of flow records from one capture point. A source is given its input at construction."""

    def __init__(self, config: Config, stats: CaptureStats) -> None:
        self.signatures = Signatures([*map(Path, config.signatures)])
        self.stats = stats
        self.network_time = 0  # of the latest batch, in microseconds
        self.flow_count = 0  # flows in the source's tables
        self.evicted_count = 0  # flows that were ended early because a table was full
        self.analyzer_counters: Mapping[str, int] = {}  # gaps, and how often each cap of the analyzers was reached

    @abstractmethod
    def read_batches(self) -> Iterator[SourceBatch]:
        """Yield the batches in order of network time. At the end of the input, every flow ends."""

    @abstractmethod
    def select_features(self, feature_names: Sequence[str], keywords: Keywords) -> None:
        """Set what later batches must provide. This is called before `read_batches`, and again on each reload."""

    def select_model(self, model: Model) -> Model:
        """Return `model`, or a substitute if this source cannot provide its features."""
        return model

    def get_time(self) -> int:
        """Return the current network time, in microseconds."""
        return self.network_time

    def to_wall_time(self, batch: SourceBatch) -> SourceBatch:
        """Return `batch` with the timestamps to report, if flows are measured on another clock."""
        return batch
