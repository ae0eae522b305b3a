"""The bounded flow table: a seeded hash index, a timer wheel and an eviction policy.

An *entry* is small, and holds only the flow's first packet. A full flow record is allocated from a second pool at the
second packet, so that a flood of one-packet flows stays cheap.
"""

import secrets
from typing import NamedTuple

import numpy as np

from sensord.capture.addresses import hash_address, is_same_address, mix_hash
from sensord.capture.records import PACKET
from sensord.flows import index
from sensord.flows.index import NONE
from sensord.flows.records import CIC_STATISTICS, FLOW
from sensord.jit import Record, jit_helper, prefetch_element

TICK_BITS = 17  # timers have a resolution of 131 ms
WHEEL_TICKS = 1 << 15  # 71 minutes, more than the longest timeout
_EVICTION_CANDIDATES = 16  # entries compared for each eviction
_ESTABLISHED_PRIORITY = 1 << 40  # added to an established connection's retention priority

ENTRY = np.dtype(
    [
        ("first", PACKET),
        ("tick", "i8"),  # of its timer
        ("hash", "i4"),
        ("flow", "i4"),  # in the pool of flows; NONE for a one-packet flow
        ("previous_index", "i4"),  # neighbours in its tick's list
        ("next_index", "i4"),
        ("emitted_flags", "i4"),  # the record flags that a one-packet flow has emitted
        ("trigger_frame_number", "u4"),  # see FLOW
    ],
    align=True,
)
_LIST = np.dtype([("head", "i4"), ("tail", "i4")])
_POOL = np.dtype([("used", "i8"), ("high_water_mark", "i8"), ("free", "i8"), ("scan_cursor", "i8")])
# `prefetch_index` is an entry of the timer list that follows `prefetch_tick`.
_STATE = np.dtype(
    [
        ("entries", _POOL),
        ("flows", _POOL),
        *((name, "i8") for name in ("hash_seed", "tick", "prefetch_index", "prefetch_tick")),
    ]
)


class FlowTable(NamedTuple):
    state: np.ndarray
    buckets: np.ndarray  # of the hash index
    entries: np.ndarray
    flows: np.ndarray
    wheel: np.ndarray
    cic_statistics: np.ndarray  # parallel to `flows`; empty unless they are kept


def allocate_table(max_flows: int, max_active: int) -> FlowTable:
    """Reserve the table's memory. Pages are committed as they are used, and the caller must grow `buckets`."""
    state = np.zeros(1, _STATE)
    state["hash_seed"] = secrets.randbits(63)
    state["entries"]["free"] = state["flows"]["free"] = state["prefetch_index"] = NONE
    wheel = np.full(WHEEL_TICKS, NONE, _LIST)
    entries, flows = np.empty(max_flows, ENTRY), np.empty(max_active, FLOW)
    return FlowTable(state, index.allocate_index(1), entries, flows, wheel, np.empty(0, CIC_STATISTICS))


@jit_helper(forceinline=True)
def hash_packet(packet: Record, hash_seed: int) -> int:
    """Return a direction-independent hash. A port multiplies the seed: an IPv6 prefix could cancel a sum."""
    src_hash = hash_address(packet.src, hash_seed * (packet.src_port + 1))
    dst_hash = hash_address(packet.dst, hash_seed * (packet.dst_port + 1))
    return mix_hash(src_hash + dst_hash + packet.protocol) & index.HASH_BITS


@jit_helper(forceinline=True)
def find_entry(table: FlowTable, packet: Record, hash_value: int) -> tuple[int, int]:
    """Return the table index of the flow of `packet` or NONE, and the side that sent it."""
    table_index, bucket = index.probe_next(table.buckets, hash_value, hash_value)
    while table_index != NONE:
        first = table.entries[table_index].first
        if first.protocol == packet.protocol:
            if _has_endpoints(packet, first.src, first.src_port, first.dst, first.dst_port):
                return table_index, 0
            if _has_endpoints(packet, first.dst, first.dst_port, first.src, first.src_port):
                return table_index, 1
        table_index, bucket = index.probe_next(table.buckets, hash_value, bucket)
    return NONE, 0


@jit_helper(forceinline=True)
def _has_endpoints(packet: Record, src: Record, src_port: int, dst: Record, dst_port: int) -> bool:
    ports = packet.src_port == src_port and packet.dst_port == dst_port
    return ports and is_same_address(packet.src, src) and is_same_address(packet.dst, dst)


@jit_helper
def insert_entry(table: FlowTable, packet: Record, hash_value: int, due_time: int) -> int:
    pool = table.state[0].entries
    table_index = _allocate_from_pool(pool, table.entries[pool.free].next_index)
    prefetch_element(table.entries, pool.high_water_mark if pool.free == NONE else pool.free)
    entry = table.entries[table_index]
    entry.first, entry.hash, entry.flow, entry.emitted_flags = packet, hash_value, NONE, 0
    _link_timer(table, table_index, due_time)
    index.insert_entry(table.buckets, hash_value, table_index)
    return table_index


@jit_helper(forceinline=True)
def prefetch_flow(table: FlowTable, flow_index: int) -> None:
    prefetch_element(table.flows, flow_index)
    if len(table.cic_statistics):
        prefetch_element(table.cic_statistics, flow_index)


@jit_helper
def attach_flow(table: FlowTable, table_index: int) -> None:
    pool = table.state[0].flows
    table.entries[table_index].flow = _allocate_from_pool(pool, table.flows[max(pool.free, 0)].table_index)
    prefetch_flow(table, pool.high_water_mark if pool.free == NONE else pool.free)


@jit_helper(forceinline=True)
def _allocate_from_pool(pool: Record, next_free: int) -> int:
    pool.used += 1
    if pool.free == NONE:
        pool.high_water_mark += 1
        return pool.high_water_mark - 1
    taken, pool.free = pool.free, next_free
    return taken


@jit_helper
def remove_entry(table: FlowTable, table_index: int) -> None:
    state, entry = table.state[0], table.entries[table_index]
    _unlink_timer(table, entry)
    index.remove_entry(table.buckets, np.int64(entry.hash), table_index)
    if entry.flow != NONE:
        table.flows[entry.flow].table_index, state.flows.free = state.flows.free, entry.flow
        state.flows.used -= 1
    entry.next_index, state.entries.free = state.entries.free, table_index
    state.entries.used -= 1


@jit_helper(forceinline=True)
def get_next_tick(network_time: int) -> int:
    return (network_time >> TICK_BITS) + 1


@jit_helper
def reschedule_timer(table: FlowTable, table_index: int, due_time: int) -> None:
    _unlink_timer(table, table.entries[table_index])
    _link_timer(table, table_index, due_time)


@jit_helper(forceinline=True)
def _link_timer(table: FlowTable, table_index: int, due_time: int) -> None:
    entry, now = table.entries[table_index], table.state[0].tick
    entry.tick = min(max(get_next_tick(due_time), now + 1), now + WHEEL_TICKS - 1)
    timer_list = table.wheel[entry.tick & WHEEL_TICKS - 1]
    entry.previous_index, entry.next_index = timer_list.tail, NONE
    if timer_list.tail == NONE:
        timer_list.head = table_index
    else:
        table.entries[timer_list.tail].next_index = table_index
    timer_list.tail = table_index


@jit_helper(forceinline=True)
def _unlink_timer(table: FlowTable, entry: Record) -> None:
    timer_list = table.wheel[entry.tick & WHEEL_TICKS - 1]
    if entry.previous_index == NONE:
        timer_list.head = entry.next_index
    else:
        table.entries[entry.previous_index].next_index = entry.next_index
    if entry.next_index == NONE:
        timer_list.tail = entry.previous_index
    else:
        table.entries[entry.next_index].previous_index = entry.previous_index


@jit_helper(forceinline=True)
def find_next_due(table: FlowTable, until: int) -> int:
    """Advance the wheel towards tick `until`. Return the first expired entry's index, or NONE at `until`."""
    state = table.state[0]
    while table.wheel[state.tick & WHEEL_TICKS - 1].head == NONE and state.tick < until:
        state.tick = state.tick + 1 if state.entries.used else until
    return table.wheel[state.tick & WHEEL_TICKS - 1].head


@jit_helper
def select_entry_victim(table: FlowTable) -> int:
    """Return the next one-packet flow, round-robin. A full table has many, as the flow pool is smaller."""
    pool = table.state[0].entries
    while True:
        table_index, pool.scan_cursor = pool.scan_cursor, (pool.scan_cursor + 1) % len(table.entries)
        if table.entries[table_index].flow == NONE:
            return table_index


@jit_helper
def select_flow_victim(table: FlowTable) -> int:
    """Return the table index of the lowest-priority flow among the next `_EVICTION_CANDIDATES`.

    An established connection is selected only if 64 times as many candidates include no other flow.
    """
    pool = table.state[0].flows
    victim_index, min_priority = 0, 2 * _ESTABLISHED_PRIORITY
    for compared in range(64 * _EVICTION_CANDIDATES):
        if compared >= _EVICTION_CANDIDATES and min_priority < _ESTABLISHED_PRIORITY:
            break
        flow_index, pool.scan_cursor = pool.scan_cursor, (pool.scan_cursor + 1) % len(table.flows)
        priority = _get_retention_priority(table.flows[flow_index])
        if priority < min_priority:
            victim_index, min_priority = flow_index, priority
            if priority <= 2:
                break
    return table.flows[victim_index].table_index


@jit_helper(forceinline=True)
def _get_retention_priority(flow: Record) -> int:
    """Rank by packet count, and above all others an open connection with more than a handshake."""
    first_side, second_side = flow.connection.sides[0], flow.connection.sides[1]
    if not flow.connection.open or flow.connection.deadline:
        return 0
    packets = first_side.packets + second_side.packets
    return packets + _ESTABLISHED_PRIORITY * (first_side.packets > 0 and second_side.packets > 0 and packets > 3)
