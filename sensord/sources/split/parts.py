"""Meter a subset of the connections, and label each result with its position in the whole stream.

A meter emits records and payload segments in the order of (network time, trigger frame number). Neither value depends
on the other connections, so `merging.py` can restore the order of a single meter.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sensord.batches import SourceBatch
from sensord.capture.records import Packets
from sensord.capture.stats import CaptureStats
from sensord.config import Config
from sensord.flows.meter import Meter
from sensord.jit import Array, kernel
from sensord.payload.services import MAX_IDENTIFICATION_SEGMENTS
from sensord.payload.signatures import ENCRYPTED
from sensord.sources.application import ApplicationOutput, ApplicationStage
from sensord.sources.packets import PacketSource
from sensord.sources.split.joining import DEFERRED_PATHS


class StreamPosition(NamedTuple):
    """A point in the order of the whole stream."""

    network_time: int
    trigger_frame_number: int


@dataclass(frozen=True, slots=True)
class Rows:
    """Parallel columns, with each row's stream position."""

    network_time: np.ndarray
    trigger_frame_number: np.ndarray
    columns: tuple[np.ndarray, ...]
    data: np.ndarray | None = None  # the bytes that offsets in `columns` refer to

    def __len__(self) -> int:
        return len(self.network_time)

    def __getitem__(self, part: slice) -> Rows:
        columns = tuple(column[part] for column in self.columns)
        return Rows(self.network_time[part], self.trigger_frame_number[part], columns, self.data)


# The keys of `Part.tables`. Any other is a log path, whose table has the rows and the text of a RecordBatch.
RECORDS = "#records"  # FLOW, service
SNAPSHOTS = "#snapshots"  # the columns of PayloadFeatures
STATISTICS = "#statistics"  # the CIC_STATISTICS of each snapshot, if the meter keeps them
SEGMENTS = "#segments"  # PAYLOAD_SEGMENT, service, PACKET; with the payloads


@dataclass(frozen=True, slots=True)
class Part:
    """One batch of one meter, as columns that do not refer to the packets."""

    tables: dict[str, Rows]
    watermark: StreamPosition  # no later part of the meter has an earlier position
    evicted_count: int
    flow_count: int
    analyzer_counters: dict[str, int]


class PartMeter:
    """Meters and analyzes the packets of `batches`.

    Each item is a batch that holds only this meter's packets but all frames, and the batch whose link-layer records
    this meter emits, if any. With `is_compact`, only the payloads of unknown protocols are emitted.
    """

    def __init__(
        self,
        batches: Iterable[tuple[Packets, Packets | None]],
        config: Config,
        meter_type: type[Meter] = Meter,
        is_compact: bool = False,
    ) -> None:
        self._is_compact = is_compact
        self.source = PacketSource(self._analyze_links(batches), config, CaptureStats(), meter_type)
        self.table_size = 0  # above every `table_index` so far
        self._frame_count = 0  # in the batches before the current one
        self._application_stage = ApplicationStage(config.limits, DEFERRED_PATHS)
        self._link_outputs: list[ApplicationOutput] = []  # of the current batch of packets, until they are packed

    def read_parts(self) -> Iterator[Part]:
        return map(self._pack_batch, self.source.read_flow_batches())

    def _analyze_links(self, batches: Iterable[tuple[Packets, Packets | None]]) -> Iterator[Packets]:
        for packets, link_packets in batches:
            if link_packets:
                self._link_outputs = [self._application_stage.analyze_links(link_packets, self._frame_count)]
            yield packets
            self._frame_count += len(packets.frames)

    def _pack_batch(self, batch: SourceBatch) -> Part:
        flows, meter = batch.flows, self.source.meter
        records, frames = flows.records, self._frame_count + len(flows.packets.frames)
        outputs = [self._application_stage.analyze_streams(flows, self._frame_count), *self._link_outputs]
        self._link_outputs = []
        tables = {
            path: Rows(each.rows["sequence"].copy(), _unwrap_numbers(numbers[path], frames), (each.rows,), each.text)
            for batches, numbers in outputs
            for path, each in batches.items()
        }
        self.table_size = max(self.table_size, int(records["table_index"].max(initial=0)) + 1)
        network_time, indices = records["network_time"].copy(), batch.snapshot_indices
        frame_number = _unwrap_numbers(records["trigger_frame_number"], frames)
        snapshots = tables[SNAPSHOTS] = Rows(network_time[indices], frame_number[indices], (*batch.payload_features,))
        if flows.cic_statistics is not None:
            tables[STATISTICS] = replace(snapshots, columns=(flows.cic_statistics.take(indices),))
        tables[RECORDS] = Rows(network_time, frame_number, (records, batch.services))
        tables[SEGMENTS] = self._pack_segments(batch)
        watermark = StreamPosition(flows.network_time, frames if meter.is_batch_complete else 0)
        return Part(tables, watermark, meter.evicted, meter.in_use, dict(self._application_stage.get_counters()))

    def _pack_segments(self, batch: SourceBatch) -> Rows:
        segments, services, packet_batch = batch.flows.payload_segments, batch.segment_services, batch.flows.packets
        with_payload = (services <= ENCRYPTED) | (not self._is_compact)
        may_identify_service = segments["ordinal"] < MAX_IDENTIFICATION_SEGMENTS
        retained = np.flatnonzero(with_payload | may_identify_service)
        segments = segments.take(retained)
        packets = packet_batch.records.take(segments["packet"])
        packets["payload_captured"] *= with_payload[retained]
        payloads = copy_payloads(packets, packet_batch.frames.data)
        frame_number = self._frame_count + packets["frame"].astype(np.int64)
        return Rows(packets["network_time"].copy(), frame_number, (segments, services[retained], packets), payloads)


def _unwrap_numbers(frame_numbers: np.ndarray, frame_count: int) -> np.ndarray:
    """Restore `frame_numbers` from their low 32 bits, given that `frame_count` frames have been read."""
    return frame_count - (frame_count - frame_numbers.astype(np.int64)) % (1 << 32)


def view_opaque(array: np.ndarray) -> np.ndarray:
    """Return a view of a structured `array` whose elements NumPy copies at once, not field by field."""
    return array.view(f"V{array.itemsize}") if array.dtype.names else array


def copy_payloads(packets: np.ndarray, data: np.ndarray) -> np.ndarray:
    """Return the payloads of `packets` (PACKET) in `data`, concatenated, and point their offsets at the copy."""
    payloads = np.empty(packets["payload_captured"].sum(), np.uint8)
    _move_payloads(packets, data, payloads)
    return payloads


@kernel
def _move_payloads(packets: Array, data: Array, payloads: Array) -> None:
    """Concatenate the payloads of `packets` (PACKET [n]) from `data` in `payloads` (uint8), updating the offsets."""
    end = 0
    for packet in packets:
        source, target = data[packet.payload_offset :], payloads[end:]
        for offset in range(packet.payload_captured):
            target[offset] = source[offset]
        packet.payload_offset = end
        end += packet.payload_captured
