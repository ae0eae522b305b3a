"""Meter a live link in several threads, divided by address pair. Kernels release the GIL, so each can use a core."""

import secrets
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from sensord.capture.addresses import hash_address, mix_hash
from sensord.capture.records import PACKET, Packets
from sensord.capture.stats import CaptureStats
from sensord.config import Config
from sensord.engine.source import Keywords
from sensord.errors import SensordError
from sensord.flows.meter import Meter
from sensord.jit import Array, kernel
from sensord.sources.split.merging import MergedSource, PartStream
from sensord.sources.split.parts import PartMeter
from sensord.util.threads import broadcast_items, prefetch_in_thread


class ThreadedSource(MergedSource):
    """The threads' tables add up to the configured limits."""

    def __init__(
        self,
        packets: Iterable[Packets],
        config: Config,
        stats: CaptureStats,
        thread_count: int,
        meter_type: type[Meter] = Meter,
    ) -> None:
        super().__init__(config, stats)
        total = config.limits
        if thread_count > total.flows // 2:
            raise SensordError(f"the number of workers must be from 1 to {total.flows // 2}, not {thread_count}")
        self._thread_count, self._table_size = thread_count, total.flows // thread_count
        self._hash_seed = secrets.randbits(63)  # keeps a sender from overloading one thread
        limits = replace(
            total,
            flows=self._table_size,
            active_flows=min(max(total.active_flows // thread_count, 1), self._table_size - 1),
            analyzer_mb=max(total.analyzer_mb // thread_count, 8),
        )
        self._meters = [
            PartMeter(self._select_packets(batches, index), replace(config, limits=limits), meter_type)
            for index, batches in enumerate(broadcast_items(packets, thread_count))
        ]

    def select_features(self, feature_names: Sequence[str], keywords: Keywords) -> None:
        for meter in self._meters:
            meter.source.select_features(feature_names, keywords)

    def open_streams(self) -> list[PartStream]:
        return [
            PartStream(prefetch_in_thread(meter.read_parts()), index * self._table_size)
            for index, meter in enumerate(self._meters)
        ]

    def _select_packets(self, batches: Iterable[Packets], index: int) -> Iterator[tuple[Packets, Packets | None]]:
        for packets in batches:
            selected = np.empty(len(packets.records), PACKET)
            count = _select_address_pairs(packets.records, self._hash_seed, self._thread_count, index, selected)
            yield Packets(packets.frames, selected[:count], packets.network_time), packets if index == 0 else None


@kernel
def _select_address_pairs(packets: Array, hash_seed: int, thread_count: int, thread_index: int, selected: Array) -> int:
    """Copy the `packets` of thread `thread_index` to `selected` (both PACKET [n]), and return their count.

    The hash is symmetric and uses only addresses, so a flow's fragments and replies reach the same thread.
    """
    count = 0
    for packet in packets:
        pair = mix_hash(hash_address(packet.src, hash_seed) + hash_address(packet.dst, hash_seed))
        if (pair & 0xFFFFFFFF) * thread_count >> 32 == thread_index:
            selected[count] = packet
            count += 1
    return count
