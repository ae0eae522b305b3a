"""The meter for a live link: it emits the first snapshots of a fast scan at once, not after FIRST_SNAPSHOT_DELAY.

That delay shows whether a connection is answered. It is needless for a *burst*: many refused connections of one source,
or many unaccepted probes to different ports of one host, or to any hosts if they lack the TCP options of an operating
system. The flow model still decides whether a burst is an attack.
"""

from collections.abc import Iterator

import numpy as np

from sensord.capture.addresses import hash_address, mix_hash
from sensord.capture.records import ACK, PACKET, RST, SYN, TCP, UDP, Packets
from sensord.config import Limits
from sensord.flows import connections, table
from sensord.flows.index import NONE
from sensord.flows.meter import FIRST_SNAPSHOT_DELAY, FlowArrays, Meter, emit_first_snapshot
from sensord.flows.records import PAYLOAD_SEGMENT, STREAM_EVENT, Flows
from sensord.flows.table import FlowTable
from sensord.jit import Array, Record, clear_record, jit_helper, kernel

MIN_REFUSED_COUNT = 16  # of a source, to different hosts or ports
MIN_UNACCEPTED_COUNT = 64  # more than a client of a distant server opens to different ports within a round trip
MIN_CRAFTED_COUNT = 32  # of a source: unaccepted probes without options, to different hosts or ports
BURST_WINDOW = FIRST_SNAPSHOT_DELAY // 2  # in which one of the counts must be reached
MAX_EARLY_SNAPSHOTS = 256  # of a burst; its later connections have the usual delay
_MAX_CRAFTED_HEADER_BYTES = 24  # of TCP: scanners send at most the MSS option
_ACCEPTED_WEIGHT = 4  # an accepted connection cancels this many refused ones, so that a busy client is no burst
_BURST_COUNT = _RECENT_PROBE_COUNT = 4096  # a collision replaces a burst, which then has the usual delay
_RECORDS_PER_BATCH = 3072  # each queued batch has a buffer of this many, which counts against the daemon's memory
_MAX_RECORDS = 1024  # early snapshots for each batch

_BURST = np.dtype(
    [(name, "i8") for name in ("key", "start_time", "last_time", "count", "snapshot_count", "is_triggered")]
    + [("target_bitmap", "i8", 4)]
)
_PROBE = np.dtype([("key", "i8"), ("packet", PACKET)], align=True)  # the key is that of its burst


class LiveMeter(Meter):
    def __init__(self, requested_flags: int, limits: Limits, emit_stream_events: bool) -> None:
        super().__init__(requested_flags, limits, emit_stream_events)
        self._batch_size = min(self._batch_size, _RECORDS_PER_BATCH)
        self._bursts, self._recent_probes = np.zeros(_BURST_COUNT, _BURST), np.zeros(_RECENT_PROBE_COUNT, _PROBE)
        self._probe_count = np.zeros(1, np.int64)

    def process_batch(self, packets: Packets) -> Iterator[Flows]:
        for flows in super().process_batch(packets):
            early_flows = self._collect_early_snapshots(packets) if self.is_batch_complete else None
            if early_flows is None:
                yield flows
                continue
            self.is_batch_complete = False
            yield flows
            self.is_batch_complete = True
            yield early_flows

    def _collect_early_snapshots(self, packets: Packets) -> Flows | None:
        """Return the snapshots of the bursts in `packets`, which the table already includes; None if there are none."""
        if not len(packets.records):
            return None
        progress = self._progress[0]
        progress["records"] = progress["segment_count"] = 0
        progress["network_time"] = packets.network_time
        tables = self._table, self._bursts, self._recent_probes, self._probe_count
        out = self._allocate_output(_MAX_RECORDS)
        _find_bursts(packets.records, *tables, self._progress, out)
        if not progress["records"]:
            return None
        records, statistics = self._trim_output(out)
        segments, events = np.empty(0, PAYLOAD_SEGMENT), np.empty(0, STREAM_EVENT)
        return Flows(records, segments, packets, packets.network_time, events, statistics)


@kernel
def _find_bursts(
    packets: Array,
    flows: FlowTable,
    bursts: Array,
    probes: Array,
    probe_count: Array,
    progresses: Array,
    out: FlowArrays,
) -> None:
    """Count `packets` (PACKET [n]), which `flows` already includes, and append early snapshots to `out`.

    `bursts` (_BURST) is a direct-mapped table. `probes` (_PROBE) is a ring with `probe_count` (int64 [1]) insertions.
    """
    seed = flows.state[0].hash_seed
    for packet in packets:
        if packet.payload_length or packet.trailing or packet.protocol not in (TCP, UDP):
            continue
        if packet.flags & (SYN | ACK | RST) == SYN | ACK:
            client_key = hash_address(packet.dst, seed)
            _discount_burst(bursts, client_key, _ACCEPTED_WEIGHT, packet)
            _discount_burst(bursts, mix_hash(client_key + hash_address(packet.src, ~seed)), 1, packet)
            _discount_burst(bursts, mix_hash(client_key), 1, packet)
            continue
        is_probe = not packet.flags & (ACK | RST)
        if is_probe and packet.protocol == TCP and 0 < packet.header_length <= _MAX_CRAFTED_HEADER_BYTES:
            key = mix_hash(hash_address(packet.src, seed))
            target, min_count = mix_hash(hash_address(packet.dst, seed) + packet.dst_port), MIN_CRAFTED_COUNT
        elif is_probe:
            key = mix_hash(hash_address(packet.src, seed) + hash_address(packet.dst, ~seed))
            target, min_count = mix_hash(seed + packet.dst_port), MIN_UNACCEPTED_COUNT
        elif packet.flags & RST and _is_refusal(flows, packet):
            key = hash_address(packet.dst, seed)
            target, min_count = mix_hash(hash_address(packet.src, seed) + packet.src_port), MIN_REFUSED_COUNT
        else:
            continue

        burst = _get_burst(bursts, key, packet.network_time)
        if burst.is_triggered:
            _emit_probe(flows, packet, burst, progresses[0], out)
            continue
        probe = probes[probe_count[0] % len(probes)]
        probe.key, probe.packet = key, packet
        probe_count[0] += 1
        word, bit = target >> 6 & 3, 1 << (target & 63)
        burst.count += not burst.target_bitmap[word] & bit
        burst.target_bitmap[word] |= bit
        if burst.count >= min_count:
            burst.is_triggered = True
            for number in range(max(probe_count[0] - len(probes), 0), probe_count[0]):
                if probes[number % len(probes)].key == key:
                    _emit_probe(flows, probes[number % len(probes)].packet, burst, progresses[0], out)


@jit_helper
def _get_burst(bursts: Array, key: int, network_time: int) -> Record:
    """A triggered burst lasts until all its connections have had a snapshot, so that these are in order of time."""
    burst = bursts[key & len(bursts) - 1]
    expiry_time = burst.last_time + FIRST_SNAPSHOT_DELAY if burst.is_triggered else burst.start_time + BURST_WINDOW
    if burst.key != key or network_time > expiry_time:
        clear_record(burst)
        burst.key, burst.start_time = key, network_time
    burst.last_time = network_time
    return burst


@jit_helper(forceinline=True)
def _discount_burst(bursts: Array, key: int, weight: int, packet: Record) -> None:
    burst = bursts[key & len(bursts) - 1]
    if burst.key == key and packet.network_time <= burst.start_time + BURST_WINDOW:
        burst.count -= weight


@jit_helper
def _find_table_index(flows: FlowTable, packet: Record) -> int:
    return table.find_entry(flows, packet, table.hash_packet(packet, flows.state[0].hash_seed))[0]


@jit_helper
def _is_refusal(flows: FlowTable, packet: Record) -> bool:
    table_index = _find_table_index(flows, packet)
    if table_index == NONE or flows.entries[table_index].flow == NONE:
        return False
    return connections.get_conn_state(flows.flows[flows.entries[table_index].flow]) == connections.REJ


@jit_helper
def _emit_probe(flows: FlowTable, packet: Record, burst: Record, progress: Record, out: FlowArrays) -> None:
    if progress.records == len(out.records):
        burst.snapshot_count = MAX_EARLY_SNAPSHOTS
    if burst.snapshot_count < MAX_EARLY_SNAPSHOTS:
        burst.snapshot_count += 1
        table_index = _find_table_index(flows, packet)
        if table_index != NONE:
            emit_first_snapshot(flows, table_index, progress, out)
