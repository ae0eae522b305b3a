"""Aggregate packets into flow records. Decisions depend only on packet time, so results do not depend on batch size."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sensord.capture.batching import NO_FRAMES
from sensord.capture.records import ARP, PACKET, RST, SECOND, TCP, Packets
from sensord.config import Limits
from sensord.flows import cic_flows, connections, table, tcp
from sensord.flows.behaviour import has_failed
from sensord.flows.index import NONE
from sensord.flows.index_growth import grow_index
from sensord.flows.prefetching import prefetch_for_packets, prefetch_next_due, prefetch_next_tick
from sensord.flows.records import (
    CIC_FLOW,
    CIC_STATISTICS,
    CONNECTION,
    EVICTED,
    FLOW,
    PAYLOAD_SEGMENT,
    SHUT_DOWN,
    SNAPSHOT,
    STREAM_EVENT,
    TIMED_OUT,
    Flows,
)
from sensord.flows.stream_events import emit_end_events, emit_payload_event
from sensord.flows.table import FlowTable
from sensord.jit import Array, Record, jit_helper, kernel, prefetch_element
from sensord.util.buffers import BufferPool

FIRST_SNAPSHOT_DELAY = SECOND  # long enough to see whether a connection is answered
MAX_SNAPSHOT_INTERVAL = 60 * SECOND  # the interval between snapshots grows up to this
MAX_SEGMENTS_PER_SIDE = 32  # later segments all have this ordinal
LATER_PERIOD, LATER_RUN = 32, 8  # after MAX_SEGMENTS_PER_SIDE, a run of a side's segments is emitted in each period
RECORDS_PER_BATCH = 8192  # at most; fewer with a small table, since each queued batch has a buffer of this many
_RECORDS_PER_STEP = 2  # the maximum that one packet or timer emits
_NEVER = 1 << 62

_PROGRESS = np.dtype(
    [
        (name, "i8")
        for name in ("requested_flags", "packet", "records", "segment_count", "network_time", "reason", "evicted")
    ]
    + [("frames", "i8"), ("trigger_frame_number", "i8")]  # those of earlier batches; see FLOW
    + [("event_count", "i8")]
)


class FlowArrays(NamedTuple):
    records: np.ndarray  # FLOW
    cic_statistics: np.ndarray  # parallel to `records`; empty unless they are kept


class Meter:
    """Emits the record types in `requested_flags`. Unless CIC flows are requested, they end with their connection.

    `emit_stream_events` fills `Flows.stream_events`, and requires CONNECTION records.
    """

    def __init__(self, requested_flags: int, limits: Limits = Limits(), emit_stream_events: bool = False) -> None:  # noqa: B008
        self._emit_stream_events, self._event_pool = emit_stream_events, BufferPool()
        self._table = table.allocate_table(limits.flows, limits.active_flows)
        self._progress = np.zeros(1, _PROGRESS)
        self._progress["requested_flags"] = requested_flags
        self._record_pool, self._statistics_pool = BufferPool(), BufferPool()
        self._batch_size = min(max(limits.flows // 32, 1024), RECORDS_PER_BATCH)
        self.is_batch_complete = True  # whether the latest records were the last for their batch of packets
        if requested_flags & CIC_FLOW:
            self.keep_cic_statistics()

    def keep_cic_statistics(self) -> None:
        """Fill `Flows.cic_statistics` also without CIC_FLOW records. The first call must precede the first packet."""
        if not len(self._table.cic_statistics):
            self._table = self._table._replace(cic_statistics=np.empty(len(self._table.flows), CIC_STATISTICS))

    @property
    def evicted(self) -> int:
        """The number of flows that were ended early because the table was full."""
        return int(self._progress["evicted"][0])

    @property
    def in_use(self) -> int:
        return int(self._table.state["entries"]["used"][0])

    def process_batches(self, batches: Iterable[Packets]) -> Iterator[Flows]:
        for packets in batches:
            yield from self.process_batch(packets)
        yield from self.flush_flows()

    def process_batch(self, packets: Packets) -> Iterator[Flows]:
        progress = self._progress[0]
        hashes = np.empty(len(packets.records), np.int64)
        max_entry_count = min(self.in_use + len(packets.records), len(self._table.entries))
        self._table = self._table._replace(buckets=grow_index(self._table.buckets, max_entry_count))
        progress["packet"] = 0
        self.is_batch_complete = False
        while not self.is_batch_complete:
            out = self._allocate_output(self._batch_size)
            segments = np.empty(len(packets.records) - progress["packet"], PAYLOAD_SEGMENT)
            event_capacity = len(segments) + self._batch_size if self._emit_stream_events else 0
            events = self._event_pool.allocate_array(event_capacity, STREAM_EVENT)
            self.is_batch_complete = _process_packets(
                packets.records, packets.network_time, hashes, self._progress, *self._table, *out, segments, events
            )
            network_time = packets.network_time if self.is_batch_complete else int(progress["network_time"])
            stream_events = events[: progress["event_count"]] if self._emit_stream_events else None
            records, statistics = self._trim_output(out)
            yield Flows(
                records, segments[: progress["segment_count"]], packets, network_time, stream_events, statistics
            )
        progress["frames"] += len(packets.frames)

    def flush_flows(self) -> Iterator[Flows]:
        """End every flow, in the order in which they would have timed out."""
        self._progress["reason"] = SHUT_DOWN
        return self.process_batch(Packets(NO_FRAMES, np.empty(0, PACKET), _NEVER))

    def _allocate_output(self, size: int) -> FlowArrays:
        statistics_count = size if len(self._table.cic_statistics) else 0
        return FlowArrays(
            self._record_pool.allocate_array(size, FLOW),
            self._statistics_pool.allocate_array(statistics_count, CIC_STATISTICS),
        )

    def _trim_output(self, out: FlowArrays) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the `records` and `cic_statistics` of `Flows`, after a kernel has written to `out`."""
        count = self._progress["records"][0]
        return out.records[:count], out.cic_statistics[:count] if len(out.cic_statistics) else None


@kernel
def _process_packets(
    packets: Array,
    until: int,
    hashes: Array,
    progresses: Array,
    state: Array,
    buckets: Array,
    entries: Array,
    pool: Array,
    wheel: Array,
    cic_statistics: Array,
    out_records: Array,
    out_statistics: Array,
    segments: Array,
    events: Array,
) -> bool:
    """Process `packets` (PACKET [n]) and timers up to `until`. Return False if the output filled up first.

    `hashes` is int64 [n] of scratch space, and `progresses` is _PROGRESS [1]. `state` to `cic_statistics` are a
    FlowTable's arrays. The outputs are a FlowArrays' two, `segments` (PAYLOAD_SEGMENT [n]) and `events` (STREAM_EVENT,
    or empty).
    """
    progress, flows = progresses[0], FlowTable(state, buckets, entries, pool, wheel, cic_statistics)
    out = FlowArrays(out_records, out_statistics)
    progress.records = progress.segment_count = progress.event_count = 0
    if progress.packet == 0:
        for packet_index in range(len(packets)):
            hashes[packet_index] = table.hash_packet(packets[packet_index], state[0].hash_seed)

    while progress.records + _RECORDS_PER_STEP <= len(out_records):
        packet_index, record_count = progress.packet, progress.records
        network_time = packets[packet_index].network_time if packet_index < len(packets) else until
        table_index = table.find_next_due(flows, network_time >> table.TICK_BITS)
        if table_index != NONE:
            progress.network_time, progress.trigger_frame_number = (
                state[0].tick << table.TICK_BITS,
                entries[table_index].trigger_frame_number,
            )
            prefetch_next_due(flows, table_index)
            _handle_timer(flows, table_index, False, progress, out)
            if len(events):
                emit_end_events(out_records, record_count, progress, events)
        elif packet_index < len(packets):
            progress.network_time, progress.trigger_frame_number = (
                network_time,
                progress.frames + packets[packet_index].frame,
            )
            prefetch_for_packets(flows, hashes, packet_index)
            prefetch_next_tick(flows)
            table_index, side = _process_packet(
                flows, packets[packet_index], hashes[packet_index], progress, out, segments
            )
            if len(events):
                emit_end_events(out_records, record_count, progress, events)
                emit_payload_event(flows, packets[packet_index], table_index, side, progress, events)
            progress.packet += 1
        else:
            return True
    return False


@jit_helper(forceinline=True)
def _process_packet(
    flows: FlowTable, packet: Record, hash_value: int, progress: Record, out: FlowArrays, segments: Array
) -> tuple[int, int]:
    """Add `packet` to its flow. Return the flow's table index and the side that sent `packet`."""
    table_index, side = table.find_entry(flows, packet, hash_value)
    if table_index == NONE:
        if flows.state[0].entries.used == len(flows.entries):
            _handle_timer(flows, table.select_entry_victim(flows), True, progress, out)
        table_index = table.insert_entry(
            flows, packet, hash_value, packet.network_time + _get_first_timer_delay(packet, progress.requested_flags)
        )
        flows.entries[table_index].trigger_frame_number = progress.trigger_frame_number
        if _has_payload_segment(packet):
            _emit_payload_segment(segments, progress, table_index, 0, 0, not connections.is_from_server(packet), True)
        return table_index, 0

    entry = flows.entries[table_index]
    if entry.flow == NONE:
        if flows.state[0].flows.used == len(flows.flows):
            _handle_timer(flows, table.select_flow_victim(flows), True, progress, out)
        table.attach_flow(flows, table_index)
        _expand_entry(entry, table_index, flows.flows[entry.flow], flows.cic_statistics[entry.flow :][:1])
    flow, statistics = flows.flows[entry.flow], flows.cic_statistics[entry.flow :][:1]
    connection = flow.connection

    ended = CONNECTION if connection.open and connections.ends_before(flow, packet, side) else 0
    if flow.cic_flow.open and (
        cic_flows.ends_before(flow.cic_flow, packet) or (ended and not progress.requested_flags & CIC_FLOW)
    ):
        ended |= CIC_FLOW
    if ended:
        _emit_record(flow, statistics, ended, TIMED_OUT, progress, out)
    was_reported = not connection.snapshot_pending
    if _add_packet(flow, statistics, packet, side):
        sender, other = connection.sides[side], connection.sides[1 - side]
        is_first = sender.segment_count == 1 and other.segment_count == 0
        _emit_payload_segment(
            segments, progress, table_index, sender.segment_count - 1, side, side == connection.originator, is_first
        )
    due_time = _get_next_timer(flow, progress.requested_flags)
    # A later timer can wait until the current one fires. But a snapshot's timer is always set by a packet, so that
    # the snapshots of a tick are ordered by `trigger_frame_number`.
    tick = table.get_next_tick(due_time)
    if tick < entry.tick or (progress.requested_flags & SNAPSHOT and (was_reported or tick > entry.tick)):
        table.reschedule_timer(flows, table_index, due_time)
        entry.trigger_frame_number = progress.trigger_frame_number
    return table_index, side


@jit_helper(forceinline=True)
def _has_payload_segment(packet: Record) -> bool:
    return packet.payload_captured > 0 and not packet.flags & RST


@jit_helper(forceinline=True)
def _emit_payload_segment(
    segments: Array, progress: Record, table_index: int, ordinal: int, side: int, from_originator: bool, is_first: bool
) -> None:
    segment = segments[progress.segment_count]
    segment.packet, segment.table_index, segment.ordinal = progress.packet, table_index, ordinal
    segment.side, segment.from_originator, segment.is_first = side, from_originator, is_first
    progress.segment_count += 1


@jit_helper
def _add_packet(flow: Record, statistics: Array, packet: Record, side: int) -> bool:
    """Add `packet` to both lifecycles, opening them if needed. Return whether to emit it as a payload segment.

    Here and below, `statistics` is the CIC_STATISTICS [1] of `flow`, or empty if they are not kept.
    """
    connection, opens_cic_flow = flow.connection, not flow.cic_flow.open
    if opens_cic_flow:
        recent = abs(packet.time - flow.last) <= cic_flows.CIC_FLOW_TIMEOUT and flow.cic_flow.start != _NEVER
        continues = connection.open and not flow.cic_flow.closed if flow.protocol == TCP else recent
        cic_flows.open_flow(flow.cic_flow, statistics, packet, side, continues)
    if not connection.open:
        connections.open_connection(connection, packet, side)
        connection.next_snapshot_time = packet.time + FIRST_SNAPSHOT_DELAY
    has_new_payload, is_retransmission = connections.add_packet(connection, packet, side, len(statistics) > 0)
    if packet.protocol == TCP:
        cic_flows.track_flags(flow.cic_flow, packet.flags, side, opens_cic_flow)
    if len(statistics):
        cic_flows.add_to_statistics(flow.cic_flow, statistics[0], packet, side, is_retransmission)
    if not connection.snapshot_pending:
        connection.snapshot_pending, connection.next_snapshot_time = (
            True,
            max(connection.next_snapshot_time, packet.time + FIRST_SNAPSHOT_DELAY // 2),
        )
    flow.last, flow.skew = connection.last, packet.network_time - connection.last
    sender = connection.sides[side]
    is_due = sender.segment_count < MAX_SEGMENTS_PER_SIDE or sender.data_packets % LATER_PERIOD < LATER_RUN
    sampled = has_new_payload and _has_payload_segment(packet) and is_due
    sender.segment_count += sampled and sender.segment_count <= MAX_SEGMENTS_PER_SIDE
    return sampled


@jit_helper
def _expand_entry(entry: Record, table_index: int, flow: Record, statistics: Array) -> None:
    """Build the full record of a one-packet flow."""
    first = entry.first
    flow.addresses[0], flow.addresses[1] = first.src, first.dst
    flow.ports[0], flow.ports[1] = first.src_port, first.dst_port
    flow.protocol, flow.vlan, flow.icmp_code, flow.table_index = (
        first.protocol,
        first.vlan,
        first.icmp_code,
        table_index,
    )
    flow.connection.open = flow.cic_flow.open = False
    flow.last, flow.cic_flow.start = first.time, _NEVER
    _add_packet(flow, statistics, first, 0)
    _mark_emitted(flow, entry.emitted_flags)


@jit_helper(forceinline=True)
def _get_first_timer_delay(packet: Record, requested_flags: int) -> int:
    """Return the minimum time until a one-packet flow can emit a record."""
    if requested_flags & SNAPSHOT:
        return FIRST_SNAPSHOT_DELAY
    if requested_flags & CONNECTION:
        return tcp.LINGER_TIMEOUT if packet.protocol == TCP else connections.DNS_IDLE_TIMEOUT
    return cic_flows.CIC_FLOW_TIMEOUT


@jit_helper(forceinline=True)
def _get_next_timer(flow: Record, requested_flags: int) -> int:
    """Return the network time at which `flow` next emits a record, or can be removed."""
    due_time = _NEVER
    if flow.connection.open and (requested_flags != CIC_FLOW or not flow.cic_flow.open):
        due_time = connections.get_expiry_time(flow)
    if requested_flags & SNAPSHOT and flow.connection.snapshot_pending:
        due_time = min(due_time, flow.connection.next_snapshot_time)
    if requested_flags & CIC_FLOW and flow.cic_flow.open:
        due_time = min(due_time, flow.cic_flow.start + cic_flows.CIC_FLOW_TIMEOUT)
    if due_time == _NEVER:  # the next CIC flow may still continue this one
        due_time = flow.last + (
            cic_flows.CIC_FLOW_TIMEOUT if requested_flags & CIC_FLOW and flow.protocol != TCP else 0
        )
    return due_time + flow.skew


@jit_helper(inline="always")
def _get_statistics(flows: FlowTable, entry: Record, progress: Record, out: FlowArrays) -> Array:
    """Return the statistics of the flow that `_load_flow` returns."""
    return (out.cic_statistics[progress.records :] if entry.flow == NONE else flows.cic_statistics[entry.flow :])[:1]


@jit_helper(forceinline=True)
def _load_flow(flows: FlowTable, table_index: int, progress: Record, out: FlowArrays) -> Record:
    """Return the flow of an entry. A one-packet flow is built in the next element of `out`."""
    entry = flows.entries[table_index]
    if entry.flow != NONE:
        return flows.flows[entry.flow]
    _expand_entry(entry, table_index, out.records[progress.records], _get_statistics(flows, entry, progress, out))
    return out.records[progress.records]


@jit_helper
def _handle_timer(flows: FlowTable, table_index: int, evict: bool, progress: Record, out: FlowArrays) -> None:
    """Emit the expired parts of a flow, then reschedule or remove it."""
    entry, flow = flows.entries[table_index], _load_flow(flows, table_index, progress, out)
    statistics = _get_statistics(flows, entry, progress, out)
    now = _NEVER if evict else progress.network_time - flow.skew
    ended = CONNECTION if flow.connection.open and now > connections.get_expiry_time(flow) else 0
    if flow.cic_flow.open and (
        now > flow.cic_flow.start + cic_flows.CIC_FLOW_TIMEOUT if progress.requested_flags & CIC_FLOW else ended != 0
    ):
        ended |= CIC_FLOW
    if flow.connection.snapshot_pending and now > flow.connection.next_snapshot_time:
        ended |= SNAPSHOT
    if ended:
        reason = EVICTED if evict else progress.reason
        entry.emitted_flags |= _emit_record(flow, statistics, ended, reason, progress, out)
    progress.evicted += evict and ended != 0
    due_time = _get_next_timer(flow, progress.requested_flags)
    if evict or due_time < progress.network_time:
        table.remove_entry(flows, table_index)
    else:
        table.reschedule_timer(flows, table_index, due_time)


@jit_helper
def emit_first_snapshot(flows: FlowTable, table_index: int, progress: Record, out: FlowArrays) -> None:
    """Emit a failed connection's first snapshot before its timer expires. Other connections are unaffected."""
    entry, flow = flows.entries[table_index], _load_flow(flows, table_index, progress, out)
    statistics = _get_statistics(flows, entry, progress, out)
    if flow.connection.open and not flow.connection.snapshot_count and has_failed(flow):
        entry.emitted_flags |= _emit_record(flow, statistics, SNAPSHOT, progress.reason, progress, out)


@jit_helper
def _emit_record(
    flow: Record, statistics: Array, record_flags: int, reason: int, progress: Record, out: FlowArrays
) -> int:
    """Append `flow` to `out`, with a final snapshot if one is pending. Return the flags that are now emitted."""
    connection = flow.connection
    if connection.snapshot_pending:
        record_flags |= SNAPSHOT
        other = connection.sides[1 - connection.initiator]
        if other.packets and (connection.snapshot_count == 0 or (flow.protocol == TCP and other.data_packets)):
            connection.initiator = connections.get_requesting_side(flow)
    _mark_emitted(flow, record_flags)
    flow.record_flags = record_flags & progress.requested_flags & (SNAPSHOT if flow.protocol == ARP else ~0)
    if flow.record_flags:
        flow.reason, flow.network_time, flow.preceding_segment_count = (
            reason,
            progress.network_time,
            progress.segment_count,
        )
        flow.trigger_frame_number = progress.trigger_frame_number
        out.records[progress.records] = flow
        prefetch_element(out.records, progress.records + 2)
        if len(statistics):
            out.cic_statistics[progress.records] = statistics[0]
            prefetch_element(out.cic_statistics, progress.records + 2)
        progress.records += 1
    return record_flags


@jit_helper(forceinline=True)
def _mark_emitted(flow: Record, record_flags: int) -> None:
    connection = flow.connection
    connection.open &= not record_flags & CONNECTION
    flow.cic_flow.open &= not record_flags & CIC_FLOW
    if record_flags & SNAPSHOT:
        connection.snapshot_count += 1
        connection.snapshot_pending = False
        connection.next_snapshot_time = connection.last + min(
            3 * (connection.last - connection.start + FIRST_SNAPSHOT_DELAY), MAX_SNAPSHOT_INTERVAL
        )
