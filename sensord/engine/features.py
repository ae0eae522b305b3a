"""The feature extractor, for detection and for training alike."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sensord.batches import SourceBatch
from sensord.config import Config
from sensord.engine.source import Keywords, Source
from sensord.flows.columns import ColumnSelector
from sensord.flows.context import WindowAggregator
from sensord.inference.stage import ConformanceResult, ProtocolInferenceStage
from sensord.schema import features
from sensord.util.threads import prefetch_in_thread

_CONFORMANCE_FIELDS = "profile", "keywords", "likelihood", "broken"  # in the order of `features.PROFILE`


class FeatureBatch(NamedTuple):
    batch: SourceBatch
    protocols: ConformanceResult
    matrix: np.ndarray  # float32 [snapshot, selected feature]


class FeatureExtractor:
    """Computes the named features of each snapshot. Its stages are stateful: they need every batch, in order."""

    def __init__(self, source: Source, config: Config, feature_names: Sequence[str], keywords: Keywords) -> None:
        self._source = source
        self.protocols = ProtocolInferenceStage(len(source.signatures.services), config.limits.flows)
        self.context = WindowAggregator(config.limits.context_windows)
        self.select_features(feature_names, keywords)

    def select_features(self, feature_names: Sequence[str], keywords: Keywords) -> None:
        """Set the columns of later matrices, and the keywords that the payload features count."""
        self._source.select_features(feature_names, keywords)
        self._column_selector = ColumnSelector(feature_names)
        self._profile_columns = [
            (feature_names.index(feature.name), field)
            for feature, field in zip(features.PROFILE, _CONFORMANCE_FIELDS, strict=True)
            if feature.name in feature_names
        ]

    def extract_batches(self, threaded: bool = True) -> Iterator[FeatureBatch]:
        """Yield the features of each batch of the source. With `threaded`, they are computed in another thread."""
        batches = map(self.extract_batch, self._source.read_batches())
        return prefetch_in_thread(batches) if threaded else batches

    def extract_batch(self, batch: SourceBatch) -> FeatureBatch:
        protocols = self.protocols.process_flows(batch.flows, batch.segment_services)
        return FeatureBatch(batch, protocols, self._build_matrix(batch, protocols))

    def _build_matrix(self, batch: SourceBatch, protocols: ConformanceResult) -> np.ndarray:
        records, indices, payload = batch.flows.records, batch.snapshot_indices, batch.payload_features
        context = self.context.extract_features(records, indices, payload.subjects)
        matrix = self._column_selector.build_matrix(batch.flows, indices, context, payload.features)
        for column, field in self._profile_columns:
            values = protocols.conformance[field][indices]
            matrix[:, column] = values > 0 if field == "profile" else values  # the profile's number becomes a flag
        return matrix
