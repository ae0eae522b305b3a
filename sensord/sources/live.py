"""The source for a live link: it removes duplicate packets, sheds load, and measures flows on a steady clock."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from sensord import log
from sensord.analyzers.batches import RecordBatch
from sensord.batches import SourceBatch
from sensord.capture.decoder import Decoder
from sensord.capture.live.clock import SteadyClock
from sensord.capture.live.deduplication import PacketDeduplicator
from sensord.capture.live.interfaces import LiveFrames
from sensord.capture.records import Packets
from sensord.capture.stats import CaptureStats
from sensord.config import Config
from sensord.engine.source import Keywords, Source
from sensord.flows.probe_bursts import LiveMeter
from sensord.schema import features
from sensord.sources.packets import PacketSource
from sensord.sources.split.threads import ThreadedSource
from sensord.util.threads import prefetch_in_thread

START_SHEDDING_FILL, STOP_SHEDDING_FILL = 0.5, 0.1  # fractions of the capture ring


class _SerialPacketSource(PacketSource):
    """Runs in one thread, beside that of detection. Each further thread would queue two more batches of memory."""

    def read_batches(self) -> Iterator[SourceBatch]:
        return self.add_application_records(self.read_flow_batches())


class LiveSource(Source):
    """When `frames` end, every flow ends, but network time does not advance, so incidents stay open."""

    def __init__(
        self,
        frames: Iterable[LiveFrames],
        config: Config,
        clock: SteadyClock,
        get_ring_fill: Callable[[], float] = lambda: 0.0,
    ) -> None:
        super().__init__(config, CaptureStats())
        self._clock, self._get_ring_fill = clock, get_ring_fill
        self._decoder = Decoder(self.stats, config.capture.filter)
        self._pending_times: deque[int] = deque()  # of the batches that are decoded but not yet yielded
        self._decoded_time = 0
        self.is_shedding, self.shed_payload_count = False, 0
        packets = self._read_packets(frames)
        self._flow_source: Source
        if (thread_count := config.daemon.workers) > 1:
            self._flow_source = ThreadedSource(prefetch_in_thread(packets), config, self.stats, thread_count, LiveMeter)
        else:
            self._flow_source = _SerialPacketSource(packets, config, self.stats, LiveMeter)

    @property
    def pending_batch_count(self) -> int:
        return len(self._pending_times)

    def select_features(self, feature_names: Sequence[str], keywords: Keywords) -> None:
        """Open flows keep the state for all features, since a reload may select any."""
        self._flow_source.select_features([*features.ALL], keywords)

    def get_time(self) -> int:
        return self._clock.now()

    def read_batches(self) -> Iterator[SourceBatch]:
        for batch in prefetch_in_thread(self._flow_source.read_batches()):
            self.network_time = batch.flows.network_time
            self.flow_count, self.evicted_count = self._flow_source.flow_count, self._flow_source.evicted_count
            self.analyzer_counters = self._flow_source.analyzer_counters
            while self._pending_times and self._pending_times[0] <= self.network_time:
                self._pending_times.popleft()
            yield batch

    def to_wall_time(self, batch: SourceBatch) -> SourceBatch:
        """The records are copied only after the system's clock has been set, and at the end of the input."""
        # The meter ends the last flows by advancing its time past the last packet.
        offset, network_time = self._clock.offset, min(batch.flows.network_time, self._decoded_time)
        if not offset and network_time == batch.flows.network_time:
            return batch
        records = batch.flows.records.copy()
        for times in (records["last"], *(records["connection"][name] for name in ("start", "end", "last"))):
            times += offset
        records["skew"] -= offset
        records["network_time"] = np.minimum(records["network_time"], network_time)
        return replace(
            batch,
            flows=replace(batch.flows, records=records, network_time=network_time),
            application_records={path: _shift_times(rows, offset) for path, rows in batch.application_records.items()},
        )

    def _read_packets(self, frames: Iterable[LiveFrames]) -> Iterator[Packets]:
        decoded = ((self._decode_frames(batch), batch.taps) for batch in frames)
        yield from PacketDeduplicator(self.stats).deduplicate_batches(decoded)

    def _decode_frames(self, frames: LiveFrames) -> Packets:
        is_overloaded = self._get_ring_fill() > (STOP_SHEDDING_FILL if self.is_shedding else START_SHEDDING_FILL)
        packets = self._decoder.decode_batch(frames)
        self._decoded_time = packets.network_time
        self._pending_times.append(packets.network_time)
        if is_overloaded and not self.is_shedding:
            log.warning("overloaded: payloads are not inspected until capture has caught up")
        elif self.is_shedding and not is_overloaded:
            log.info("caught up: payloads are inspected again", payloads_shed=self.shed_payload_count)
        self.is_shedding = is_overloaded
        if is_overloaded:
            self.shed_payload_count += int(np.count_nonzero(packets.records["payload_captured"]))
            packets.records["payload_captured"] = 0
        return packets


def _shift_times(batch: RecordBatch, offset: int) -> RecordBatch:
    """Return a copy of `batch` with `offset` microseconds added to `ts`. Its other times are the packets' content."""
    rows = batch.rows.copy()
    rows["ts"] += offset
    return RecordBatch(batch.record_type, rows, batch.text)
