"""Count the top hosts, host pairs and services of a capture point in fixed-size hash tables.

A key maps to a bucket of _BUCKET_SIZE slots, which is one cache line. When the bucket is full, the entry with the
lowest weight is evicted. Entries are allocated in order, so memory is committed as the tables fill.
"""

from typing import NamedTuple

import numpy as np

from sensord.capture.addresses import hash_address, is_same_address, mix_hash
from sensord.capture.records import ADDRESS
from sensord.flows.summaries import UNSET
from sensord.jit import Array, Record, clear_record, jit_helper, kernel, prefetch_element
from sensord.jit.intrinsics import CACHE_LINE_BYTES
from sensord.payload.signatures import UNKNOWN
from sensord.sinks.report.activity import ActivityState, EncodedActivity, HostActivity, add_flow_activity

TABLE_SIZES = 1 << 18, 1 << 15, 1 << 14  # the entries for hosts, pairs and services
_TABLE_STARTS = 0, TABLE_SIZES[0], sum(TABLE_SIZES[:2])
MAX_PLOTTED_HOSTS = 1 << 14  # the busiest have a time series
TOP_COUNT = 50  # services selected by bytes, and again by flows
NO_PAYLOAD = -1  # the service index of TCP flows without payload
_BUCKET_SIZE = 4
_FLOW_WEIGHT = 1000  # the weight of one flow, in bytes
_TABLE_INDICES = (0, 0, 1, 2)  # the table of a flow's client, server, pair and service entry
_PREFETCH_DISTANCE = 8

# A host entry uses `address`. A pair entry has the client in `address` and the server in `peer_address`. `sent` counts
# the bytes from `address`.
ENTRY = np.dtype(
    [
        *[("address", ADDRESS), ("peer_address", ADDRESS), ("service", "i2"), ("protocol", "i2"), ("port", "i4")],
        *[("flows", "i8"), ("sent", "i8"), ("received", "i8")],
    ]
)
_SLOT = np.dtype([("weight", "i8"), ("tag", "i4"), ("entry_index", "i4")])  # unused if its weight is 0
_PENDING_UPDATE = np.dtype([("entry", ENTRY), ("bucket_start", "i8"), ("tag", "i8")])


class TopEntries(NamedTuple):
    hosts: np.ndarray  # ENTRY, sorted by bytes in descending order
    pairs: np.ndarray
    services: np.ndarray
    activity: EncodedActivity  # of the first MAX_PLOTTED_HOSTS `hosts`
    is_exact: bool  # False after an eviction: the counts are then lower bounds


class TopTalkers:
    def __init__(self) -> None:
        self._tables = np.zeros(sum(TABLE_SIZES), ENTRY)
        slots = np.zeros(sum(TABLE_SIZES) + _BUCKET_SIZE, _SLOT)
        self._slots = slots[-slots.ctypes.data % CACHE_LINE_BYTES // _SLOT.itemsize :]
        self._table_ends = np.array(_TABLE_STARTS)
        self._activity = HostActivity(TABLE_SIZES[0])
        self._evicted_count = 0

    def add_connections(self, summaries: np.ndarray) -> None:
        if len(summaries):
            self._activity.extend_range(*_find_time_range(summaries))
            pending_updates = np.empty((_PREFETCH_DISTANCE, len(_TABLE_INDICES)), _PENDING_UPDATE)
            tables = self._slots, self._tables, self._table_ends
            self._evicted_count += _count_connections(summaries, *tables, self._activity.arrays, pending_updates)

    def get_top_entries(self) -> TopEntries:
        """Return every host and pair in the tables, and the top services."""
        tables = [self._tables[start:end] for start, end in zip(_TABLE_STARTS, self._table_ends, strict=True)]
        host_slots, pair_slots, service_slots = map(_sort_slots, tables)
        hosts, pairs, services = map(np.take, tables, (host_slots, pair_slots, service_slots), strict=True)
        is_top = np.arange(len(services)) < TOP_COUNT
        is_top[np.argsort(-services["flows"], kind="stable")[:TOP_COUNT]] = True
        activity = self._activity.encode_hosts(
            host_slots[:MAX_PLOTTED_HOSTS], (hosts["sent"] + hosts["received"])[:MAX_PLOTTED_HOSTS]
        )
        return TopEntries(hosts, pairs, services[is_top], activity, not self._evicted_count)


def _sort_slots(table: np.ndarray) -> np.ndarray:
    """Return the indices of the entries of `table`, by bytes in descending order."""
    return np.argsort(-(table["sent"] + table["received"]), kind="stable")


@kernel
def _find_time_range(summaries: Array) -> tuple[int, int]:
    """Return the earliest and the latest time in `summaries` (SUMMARY [n], n > 0)."""
    first = last = summaries[0].start
    for flow in summaries:
        first, last = min(first, flow.start), max(last, flow.start, flow.end)
    return first, last


@kernel
def _count_connections(
    summaries: Array, slots: Array, tables: Array, table_ends: Array, activity: ActivityState, pending_updates: Array
) -> int:
    """Add `summaries` (SUMMARY [flow_count]) to `tables` (ENTRY, one after another). Return the eviction count.

    `slots` (_SLOT) has the same layout, and `table_ends` (int64 [3]) is the end of each table's used entries.
    `pending_updates` (_PENDING_UPDATE [_PREFETCH_DISTANCE, 4]) is a ring buffer that delays each flow's updates while
    its buckets and then its entries are prefetched.
    """
    evicted_count = 0
    for flow_index in range(len(summaries) + _PREFETCH_DISTANCE):
        prefetch_element(summaries, flow_index + 4)
        row = pending_updates[flow_index % _PREFETCH_DISTANCE]
        for column in range(len(row) if flow_index >= _PREFETCH_DISTANCE else 0):
            update, table_index = row[column], _TABLE_INDICES[column]
            slot = _select_slot(slots, update)
            if not slot.weight:
                slot.entry_index = table_ends[table_index]
                table_ends[table_index] += 1
            evicted_count += _update_entry(slot, tables[slot.entry_index], update)
            if table_index == 0:
                flow = summaries[flow_index - _PREFETCH_DISTANCE]
                add_flow_activity(activity, np.int64(slot.entry_index), tables[slot.entry_index], flow)
        if flow_index < len(summaries):
            _fill_entries(summaries[flow_index], row)
            for column in range(len(row)):
                update, table_index = row[column], _TABLE_INDICES[column]
                entry = update.entry
                hashed = mix_hash(
                    hash_address(entry.address, _pack_service_key(entry)) + 3 * hash_address(entry.peer_address, 0)
                )
                update.bucket_start = _TABLE_STARTS[table_index] + (hashed & TABLE_SIZES[table_index] - _BUCKET_SIZE)
                update.tag = hashed >> 32
                prefetch_element(slots, update.bucket_start)
        if 0 <= flow_index - _PREFETCH_DISTANCE // 2 < len(summaries):
            for update in pending_updates[(flow_index - _PREFETCH_DISTANCE // 2) % _PREFETCH_DISTANCE]:
                entry_index = _select_slot(slots, update).entry_index
                prefetch_element(tables, entry_index)
                prefetch_element(activity.slots, min(entry_index, TABLE_SIZES[0]))
    return evicted_count


@jit_helper(forceinline=True)
def _fill_entries(flow: Record, row: Array) -> None:
    for update in row:
        clear_record(update)
        update.entry.sent, update.entry.received = flow.orig_frame_bytes, flow.resp_frame_bytes
    client, server, pair, service = row[0].entry, row[1].entry, row[2].entry, row[3].entry
    client.address, pair.address, pair.peer_address = flow.orig_h, flow.orig_h, flow.resp_h
    server.address, server.sent, server.received = flow.resp_h, client.received, client.sent
    service.service, service.protocol, service.port = flow.service, flow.protocol, flow.dst_port
    if flow.service == UNKNOWN and flow.flags != UNSET and flow.orig_bytes + flow.resp_bytes <= 0:
        service.service, service.port = NO_PAYLOAD, UNSET  # otherwise a scan adds an entry for each port


@jit_helper(forceinline=True)
def _select_slot(slots: Array, update: Record) -> Record:
    """Return the slot of the bucket of `update` that has its tag, or else the one with the lowest weight."""
    selected, min_weight = 0, 1 << 62
    for position in range(_BUCKET_SIZE):
        slot = slots[np.uint64(update.bucket_start + position)]
        weight = -1 if slot.tag == update.tag else slot.weight
        selected, min_weight = position if weight < min_weight else selected, min(weight, min_weight)
    return slots[np.uint64(update.bucket_start + selected)]


@jit_helper(forceinline=True)
def _update_entry(slot: Record, entry: Record, update: Record) -> bool:
    """Add the counts of `update` to `entry`, the entry of `slot`. Return whether another key was evicted from it."""
    key, was_used = update.entry, slot.weight > 0
    is_same = (
        was_used
        and is_same_address(entry.address, key.address)
        and is_same_address(entry.peer_address, key.peer_address)
        and _pack_service_key(entry) == _pack_service_key(key)
    )
    if not is_same:
        entry.address, entry.peer_address, entry.service = key.address, key.peer_address, key.service
        entry.protocol, entry.port, entry.flows, entry.sent, entry.received = key.protocol, key.port, 0, 0, 0
    entry.flows += 1
    entry.sent += key.sent
    entry.received += key.received
    slot.tag, slot.weight = update.tag, max(entry.sent + entry.received, 0) + _FLOW_WEIGHT * entry.flows
    return was_used and not is_same


@jit_helper(forceinline=True)
def _pack_service_key(entry: Record) -> int:
    return (entry.service << 48) + (entry.protocol << 32) + entry.port
