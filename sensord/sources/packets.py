"""The source for decoded packets: flow metering, service identification, payload features and analyzers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from sensord.batches import SourceBatch
from sensord.capture.decoder import Decoder
from sensord.capture.files import BLOCK_BYTES
from sensord.capture.inputs import CaptureInput
from sensord.capture.inputs import Source as Captures
from sensord.capture.records import Packets
from sensord.capture.stats import CaptureStats
from sensord.config import Config
from sensord.engine.source import Keywords, Source
from sensord.flows.cic import STATISTICAL_FEATURES
from sensord.flows.meter import Meter
from sensord.flows.records import CONNECTION, SNAPSHOT
from sensord.payload.features import PayloadFeatureExtractor
from sensord.payload.keywords import build_keyword_table
from sensord.payload.services import ServiceIdentifier
from sensord.sources.application import ApplicationStage
from sensord.util.threads import prefetch_in_thread


class PacketSource(Source):
    """Its state is per connection, so `sources.split` can run several on disjoint parts of the traffic."""

    def __init__(
        self, packets: Iterable[Packets], config: Config, stats: CaptureStats, meter_type: type[Meter] = Meter
    ) -> None:
        super().__init__(config, stats)
        self._packets, self._limits = packets, config.limits
        self.meter = meter_type(SNAPSHOT | CONNECTION, config.limits, emit_stream_events=True)
        self._service_identifier = ServiceIdentifier(self.signatures, config.limits.flows)
        self._payload_extractor = PayloadFeatureExtractor(self.signatures, {}, config.limits.flows)

    @classmethod
    def from_captures(cls, captures: Captures, config: Config, block_bytes: int = BLOCK_BYTES) -> PacketSource:
        """Read `captures` as one capture point, `block_bytes` at a time."""
        stats = CaptureStats()
        return cls(Decoder(stats).decode_batches(CaptureInput(captures, stats, block_bytes)), config, stats)

    def select_features(self, feature_names: Sequence[str], keywords: Keywords) -> None:
        """This is safe while another thread reads batches, if the first call included all STATISTICAL_FEATURES used."""
        if not STATISTICAL_FEATURES.isdisjoint(feature_names):
            self.meter.keep_cic_statistics()
        self._payload_extractor.keywords = build_keyword_table(keywords)

    def read_batches(self) -> Iterator[SourceBatch]:
        """The analyzers run in the caller's thread, and the meter in another."""
        return self.add_application_records(prefetch_in_thread(self.read_flow_batches()))

    def add_application_records(self, batches: Iterable[SourceBatch]) -> Iterator[SourceBatch]:
        """`batches` are those of `read_flow_batches`."""
        stage, previous_packets = ApplicationStage(self._limits), None
        for batch in batches:
            records = stage.analyze_streams(batch.flows).records
            if batch.flows.packets is not previous_packets:  # the meter may emit several batches for one of packets
                previous_packets = batch.flows.packets
                records |= stage.analyze_links(previous_packets).records
            self.analyzer_counters = stage.get_counters()
            yield replace(batch, application_records=records)

    def read_flow_batches(self) -> Iterator[SourceBatch]:
        """Yield the batches without their application records."""
        for flows in self.meter.process_batches(self._packets):
            record_flags = flows.records["record_flags"].copy()
            snapshot_indices = np.flatnonzero(record_flags & SNAPSHOT)
            ended_indices = np.flatnonzero(record_flags & CONNECTION)
            services = self._service_identifier.identify_services(flows)
            payload_features = self._payload_extractor.extract_features(flows, len(snapshot_indices), *services)
            self.network_time = flows.network_time
            self.flow_count, self.evicted_count = self.meter.in_use, self.meter.evicted
            yield SourceBatch(flows, *services, snapshot_indices, ended_indices, payload_features)
