"""Prefetch the flow table's entries for upcoming packets and timers."""

import numpy as np

from sensord.flows import index, table
from sensord.flows.index import NONE
from sensord.flows.table import FlowTable
from sensord.jit import Array, jit_helper, prefetch_element


@jit_helper(forceinline=True)
def prefetch_for_packets(flows: FlowTable, hashes: Array, packet_index: int) -> None:
    """Prefetch a lookup's three dependent loads some packets ahead: cache misses bound the speed."""
    if packet_index + 24 < len(hashes):
        prefetch_element(flows.buckets, index.get_bucket(flows.buckets, hashes[packet_index + 24]))
        prefetch_element(
            flows.entries, index.probe_next(flows.buckets, hashes[packet_index + 12], hashes[packet_index + 12])[0]
        )
        table_index = index.probe_next(flows.buckets, hashes[packet_index + 5], hashes[packet_index + 5])[0]
        if table_index != NONE and hashes[packet_index + 5] != hashes[packet_index + 4]:
            table.prefetch_flow(flows, flows.entries[table_index].flow)


@jit_helper(forceinline=True)
def prefetch_next_tick(flows: FlowTable) -> None:
    """Prefetch one entry of the next tick's timer list per packet, since its traversal is serial."""
    state = flows.state[0]
    if state.prefetch_tick != state.tick:
        state.prefetch_tick, state.prefetch_index = state.tick, flows.wheel[state.tick + 1 & table.WHEEL_TICKS - 1].head
    elif state.prefetch_index != NONE:
        entry = flows.entries[state.prefetch_index]
        state.prefetch_index = entry.next_index
        prefetch_element(flows.buckets, index.get_bucket(flows.buckets, np.int64(entry.hash)))
        if entry.flow != NONE:
            table.prefetch_flow(flows, entry.flow)
    else:
        return
    prefetch_element(flows.entries, state.prefetch_index)


@jit_helper(forceinline=True)
def prefetch_next_due(flows: FlowTable, table_index: int) -> None:
    next_index = flows.entries[table_index].next_index
    if next_index != NONE:
        entry = flows.entries[next_index]
        prefetch_element(flows.entries, entry.next_index)
        prefetch_element(flows.buckets, index.get_bucket(flows.buckets, np.int64(entry.hash)))
        if entry.flow != NONE:
            table.prefetch_flow(flows, entry.flow)
