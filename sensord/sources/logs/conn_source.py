"""Sources of the flow records and application records in logs, sorted by start time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.batches import SourceBatch
from sensord.capture.points import ALL_TIME
from sensord.capture.records import FRAME, PACKET, Frames, Packets
from sensord.capture.stats import CaptureStats
from sensord.config import Config
from sensord.detect import model_files
from sensord.detect.model import Model
from sensord.engine.source import Keywords, Source
from sensord.flows.context import PAYLOAD_FINGERPRINTS
from sensord.flows.records import CONNECTION, PAYLOAD_SEGMENT, Flows
from sensord.payload.features import PayloadFeatures
from sensord.payload.signatures import UNKNOWN
from sensord.schema import features
from sensord.schema.feature import make_row_dtype
from sensord.sources.logs.certificates import CertificateIndex
from sensord.sources.logs.conn_flows import FEATURES, convert_to_flows
from sensord.sources.logs.conn_rows import ROW, hash_text
from sensord.sources.logs.readers import interleave_files
from sensord.sources.logs.reorder_buffer import ROWS_PER_BATCH, ReorderBuffer, Rows, get_start_times

BUNDLED_MODEL_DIRECTORY = model_files.BUNDLED_DIRECTORY / "conn-log"
_PAYLOAD = make_row_dtype(features.PAYLOAD, "f4")


class ConnRowSource(Source):
    """The base class of stored and followed logs. `flow_count` is the number of buffered connections."""

    def __init__(self, config: Config, stats: CaptureStats) -> None:
        super().__init__(config, stats)
        self._buffer, self._certificates = ReorderBuffer(), CertificateIndex()
        hashes = np.array([hash_text(service.name) for service in self.signatures.services])
        self._service_indices = np.argsort(hashes).astype(np.int16)
        self._service_hashes = hashes[self._service_indices]

    def select_features(self, feature_names: Sequence[str], keywords: Keywords) -> None:
        """A row has no payload to search for keywords, and always gives the same features."""

    def select_model(self, model: Model) -> Model:
        """Return `model` if a log has all its features, and otherwise the bundled model for logs."""
        return model if set(model.features) <= set(FEATURES) else Model.load(BUNDLED_MODEL_DIRECTORY)

    def _add_rows(self, rows: Rows) -> Iterator[SourceBatch]:
        """Buffer `rows`, and yield the earliest rows while the buffer is over its capacity."""
        if isinstance(rows, RecordBatch) and rows.record_type.path == "x509":
            self._certificates.add_certificates(rows)
        self._buffer.add_rows(rows)
        while self._buffer.is_full:
            yield from self._release_earliest(ALL_TIME.stop)
        self.flow_count = self._buffer.connection_count

    def _release_rows(self, retained_time: int = 0) -> Iterator[SourceBatch]:
        """Yield the buffered rows in order, except those of the last `retained_time` microseconds."""
        max_time = self._buffer.latest_time - retained_time
        while self._buffer.earliest_time <= max_time:
            yield from self._release_earliest(max_time)
        self.flow_count = self._buffer.connection_count

    def _release_earliest(self, max_time: int) -> Iterator[SourceBatch]:
        rows, records = self._buffer.pop_earliest(max_time)
        self._certificates.describe_servers(records)
        for batch in records.values():
            batch.rows["sequence"] = np.maximum(batch.rows["ts"], self.network_time)
        while len(rows) > ROWS_PER_BATCH * 2:  # their start times are equal
            yield self._build_batch(rows[:ROWS_PER_BATCH], {})
            rows = rows[ROWS_PER_BATCH:]
        yield self._build_batch(rows, records)

    def _flush_rows(self) -> Iterator[SourceBatch]:
        """Yield all buffered rows, then an empty batch whose time closes every incident."""
        yield from self._release_rows()
        self.network_time = ALL_TIME.stop
        yield self._build_batch(np.empty(0, ROW), {})

    def _build_batch(self, rows: np.ndarray, application_records: dict[str, RecordBatch]) -> SourceBatch:
        records, row_indices = convert_to_flows(rows, self.network_time)
        if record_count := len(records):
            self.network_time = int(records["network_time"][-1])
        for batch in application_records.values():
            self.network_time = max(self.network_time, int(batch.rows["sequence"][-1]))
        packets = Packets(Frames(np.empty(0, np.uint8), np.empty(0, FRAME)), np.empty(0, PACKET), self.network_time)
        hashes = rows["service"][row_indices]
        nearest = np.searchsorted(self._service_hashes, hashes).clip(max=len(self._service_hashes) - 1)
        services = np.where(self._service_hashes[nearest] == hashes, self._service_indices[nearest], np.int16(UNKNOWN))
        payload = np.zeros(record_count, _PAYLOAD)  # a model for logs uses only the service flags
        for service in features.FLAGGED_SERVICES:
            payload[f"is_{service}"] = hashes == hash_text(service)
        matrix = payload.view(np.float32).reshape(record_count, len(features.PAYLOAD))
        payload_features = PayloadFeatures(matrix, np.zeros(record_count, PAYLOAD_FINGERPRINTS))
        flows = Flows(records, np.empty(0, PAYLOAD_SEGMENT), packets, self.network_time)
        ended_indices = np.flatnonzero(records["record_flags"] & CONNECTION)
        return SourceBatch(
            flows,
            services,
            np.empty(0, np.int16),
            np.arange(record_count),
            ended_indices,
            payload_features,
            application_records=application_records,
            uids=rows["uid"][row_indices],
        )


class ConnLogSource(ConnRowSource):
    """The rows of the logs `paths` that start in `time_range`. `counts` receives the line counts."""

    def __init__(
        self,
        paths: Sequence[Path],
        config: Config,
        stats: CaptureStats,
        counts: Counter[str],
        time_range: range = ALL_TIME,
    ) -> None:
        super().__init__(config, stats)
        self._paths, self._counts, self._time_range = paths, counts, time_range

    def read_batches(self) -> Iterator[SourceBatch]:
        for rows in interleave_files(self._paths, self.stats, self._counts):
            times = get_start_times(rows)
            is_in_range = (times >= self._time_range.start) & (times < self._time_range.stop)
            if not is_in_range.all():
                self._counts["outside_time_range"] += int((~is_in_range).sum())
                rows = rows[is_in_range]
            yield from self._add_rows(rows)
        yield from self._flush_rows()
