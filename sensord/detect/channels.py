"""Detection of infected hosts from their channels."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from sensord.channels.features import compute_channel_features
from sensord.channels.openings import copy_openings
from sensord.channels.records import CHANNEL
from sensord.channels.table import CHUNK_ROWS, ChannelInput, ChannelTable, join_channel_fields
from sensord.detect.channel_findings import build_finding, is_popular_support
from sensord.detect.channel_model import ChannelModel
from sensord.detect.detector import Detector, DetectorContext, TrafficBatch
from sensord.detect.findings import Finding
from sensord.detect.host_evidence import SUPPORT_RANGE, HostEvidence, HostEvidenceTable, ScoredChannel
from sensord.detect.prototypes.channel_memory import ChannelMemory
from sensord.detect.prototypes.shipped import load_shipped_memory
from sensord.storage.structured_arrays import split_fields
from sensord.storage.tensor_file import Section

_SCORES = np.dtype([("margin", "f8"), ("is_reported", "?"), ("incident_margin", "f8")])


def to_channel_input(batch: TrafficBatch) -> ChannelInput:
    openings = copy_openings(batch.flows, batch.segment_services)
    log_time = None if batch.uids is None else batch.flows.network_time
    return ChannelInput(batch.flows.records, batch.services, batch.application_records, openings, log_time)


class ChannelDetector(Detector):
    """`table.channels` holds every channel, also those below the threshold: see `score_channels`."""

    name = "channels"

    def __init__(self, context: DetectorContext) -> None:
        super().__init__(context)
        self.model = ChannelModel.load()
        self.table, self._evidence = self._create_tables()
        self._memory = self._create_memory()
        if context.is_live:
            self.table.load_kernels()
            score_channels(self.model, np.empty(0, CHANNEL))

    def _create_tables(self) -> tuple[ChannelTable, HostEvidenceTable]:
        table = ChannelTable(self.context.service_names, self.model.name_weights, self.context.config.limits.channels)
        return table, HostEvidenceTable(self.model.threshold - SUPPORT_RANGE)

    def _create_memory(self, stored: Any = None) -> ChannelMemory:
        lessons = self.context.model.metadata.patterns
        return ChannelMemory(load_shipped_memory(), self.model, lessons, self.context.is_live, stored)

    def apply_context(self, context: DetectorContext) -> None:
        super().apply_context(context)
        self._memory.apply_lessons(context.model.metadata.patterns)

    def process_batch(self, batch: TrafficBatch) -> Iterator[Finding]:
        return self._detect_findings(self.table.add_batch(to_channel_input(batch)))

    def flush_findings(self) -> Iterator[Finding]:
        return self._detect_findings(self.table.flush_channels(), self.table.network_time)

    def _detect_findings(self, chunks: Iterable[np.ndarray], network_time: int = 0) -> Iterator[Finding]:
        for channels in chunks:
            features = compute_channel_features(channels)
            margins = self._memory.adjust_margins(channels, features, self.model.compute_margins(features))
            if not self.context.is_live:
                self.table.set_margins(channels, margins)
            for host, scored in self._evidence.add_channels(channels, margins):
                for each in self._select_reported(host, scored):
                    each.is_reported = True
                    if is_popular_support(self.model, each):
                        continue
                    finding = build_finding(self.model, each, network_time or scored.update_time)
                    yield self._memory.annotate_finding(finding, each.channel)

    def _select_reported(self, host: HostEvidence, updated: ScoredChannel) -> list[ScoredChannel]:
        """Return the channels of `host` whose finding is new or has changed, now that `updated` has been scored."""
        margin, recent = host.combine_channels(updated.update_time)
        if margin < self.model.threshold:
            return [updated] if updated.is_reported else []
        updated.incident_margin = max(updated.incident_margin, updated.margin)
        strongest = recent[0]
        has_risen = margin > strongest.incident_margin + 0.5 or strongest.incident_margin < self.model.threshold
        if has_risen:
            strongest.incident_margin = margin
        return [each for each in recent if each is updated or not each.is_reported or (each is strongest and has_risen)]

    def get_counters(self) -> dict[str, int]:
        return (
            self.table.get_counters() | {"evicted_suspects": self._evidence.evicted_count} | self._memory.get_counters()
        )

    def save_state(self) -> Section:
        suspects = [each for host in self._evidence.hosts.values() for each in host.channels.values()]
        channels = np.array([each.channel for each in suspects], CHANNEL)
        scores = np.array([(each.margin, each.is_reported, each.incident_margin) for each in suspects], _SCORES)
        header = {"memory": self._memory.save_state()}
        return header, self.table.to_arrays() | split_fields("suspects", channels) | split_fields("scores", scores)

    def restore_state(self, section: Section) -> None:
        arrays, (table, evidence) = section[1], self._create_tables()
        table.restore_arrays(arrays)
        scores = (arrays[f"scores.{name}"].tolist() for name in _SCORES.names or ())
        for channel, margin, is_reported, incident_margin in zip(
            join_channel_fields("suspects", arrays), *scores, strict=True
        ):
            host = evidence.open_host(channel["client"].item())
            scored = host.add_channel(channel.copy(), margin)
            scored.is_reported, scored.incident_margin = is_reported, incident_margin
            host.combine_channels(scored.update_time)
        self.table, self._evidence, self._memory = table, evidence, self._create_memory(section[0].get("memory"))


def score_channels(model: ChannelModel, channels: np.ndarray) -> np.ndarray:
    """Return the calibrated confidence of each of `channels` (CHANNEL). `explain_channel` gives its evidence."""
    chunks = np.split(channels, range(CHUNK_ROWS, len(channels), CHUNK_ROWS))
    margins = [model.compute_margins(compute_channel_features(chunk)) for chunk in chunks]
    return model.to_confidence(np.concatenate(margins))
