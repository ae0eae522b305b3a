"""Decide which partition meters each connection, so that one meter sees all of its packets.

A partition *defers* the packets that may continue a connection from before its start: it stores them and does not meter
them. The deferred packets of one 5-tuple in one partition are a *continuation*. It is offered to each earlier
partition in turn, until one *claims* it, because it owns the 5-tuple or because no earlier connection can still be
open. The first partition claims the rest. So each packet is metered exactly once.

A SYN is deferred like any packet: it continues an open connection if it repeats its sequence number.
"""

import numpy as np

from sensord.capture.addresses import hash_address, is_multicast, mix_hash
from sensord.capture.records import SECOND, UDP
from sensord.capture.timeline import REORDER_TOLERANCE
from sensord.flows import connections
from sensord.jit import Array, Record, jit_helper, kernel, prefetch_element

TIMEOUT_MARGIN = REORDER_TOLERANCE + SECOND  # also covers the resolution of the meter's timers

# The fields of a continuation, which is a row of int64. A packet is described in the same way.
KEY, FIRST_TIME, LAST_TIME, TIMEOUT, PARTITION = range(5)
FIELD_COUNT = 5
_EMPTY_KEY, _OWNED = 0, -1
_ENTRY = np.dtype([("key", "i8"), ("last_time", "i8")])  # of the latest deferred packet, or _OWNED
_STATE = np.dtype([(name, "i8") for name in ("start_time", "max_used", "used", "overflow_count")])


class OwnershipTable:
    """The 5-tuples that a partition has seen within their idle timeout of `start_time`.

    Beyond `max_entries`, a 5-tuple is owned without an entry, and counted in `overflow_count`.
    """

    def __init__(self, start_time: int, max_entries: int) -> None:
        self._state = np.array([(start_time, max_entries, 0, 0)], _STATE)
        self._entries = np.zeros(1 << 10, _ENTRY)

    @property
    def overflow_count(self) -> int:
        return int(self._state["overflow_count"][0])

    def claim_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return whether this partition meters each of `rows`: its packets, and then later continuations, in order."""
        state = self._state[0]
        entry_count = int(min(state["used"] + len(rows), state["max_used"]))
        if 2 * entry_count > len(self._entries):
            previous, self._entries = self._entries, np.zeros(1 << (2 * entry_count).bit_length(), _ENTRY)
            _copy_entries(previous, self._entries)
        is_claimed = np.empty(len(rows), bool)
        _claim_rows(rows, self._state, self._entries, is_claimed)
        return is_claimed


def describe_packets(packets: np.ndarray, hash_seed: int, partition: int) -> np.ndarray:
    """Return a continuation for each of `packets` (PACKET)."""
    rows = np.empty((len(packets), FIELD_COUNT), np.int64)
    _describe_packets(packets, hash_seed, partition, rows)
    return rows


def combine_continuations(rows: np.ndarray) -> np.ndarray:
    """Return one row for each key of `rows`, which are in time order for each key: the first, with the last time."""
    _, first_indices, key_indices = np.unique(rows[:, KEY], return_index=True, return_inverse=True)
    combined = rows[first_indices]
    np.maximum.at(combined[:, LAST_TIME], key_indices, rows[:, LAST_TIME])
    return combined


@kernel
def _describe_packets(packets: Array, hash_seed: int, partition: int, rows: Array) -> None:
    """Fill `rows` (int64 [n, FIELD_COUNT]) from `packets` (PACKET [n]). The key is the same in both directions."""
    for index, packet in enumerate(packets):
        src_hash = hash_address(packet.src, hash_seed * (packet.src_port + 1))
        dst_hash = hash_address(packet.dst, hash_seed * (packet.dst_port + 1))
        row = rows[index]
        row[KEY] = mix_hash(src_hash + dst_hash + packet.protocol) | 1
        row[FIRST_TIME] = row[LAST_TIME] = packet.network_time
        row[TIMEOUT] = _get_max_idle_timeout(packet) + TIMEOUT_MARGIN
        row[PARTITION] = partition


@jit_helper(forceinline=True)
def _get_max_idle_timeout(packet: Record) -> int:
    """Return the longest idle timeout that the connection of `packet` can have, whichever side is its responder."""
    src_timeout = connections.get_port_idle_timeout(packet.protocol, packet.src_port)
    dst_timeout = connections.get_port_idle_timeout(packet.protocol, packet.dst_port)
    is_src_server = connections.is_server_port(packet.protocol, packet.src_port)
    is_dst_server = connections.is_server_port(packet.protocol, packet.dst_port)
    if packet.protocol == UDP and is_src_server != is_dst_server and not is_multicast(packet.dst):
        return src_timeout if is_src_server else dst_timeout
    return max(src_timeout, dst_timeout)


@jit_helper(forceinline=True)
def _find_entry(entries: Array, key: int) -> Record:
    """Return the entry of `key`, or the empty entry where it belongs."""
    index = key >> 1 & len(entries) - 1
    while entries[index].key != key and entries[index].key != _EMPTY_KEY:
        index = index + 1 & len(entries) - 1
    return entries[index]


@kernel
def _copy_entries(source: Array, target: Array) -> None:
    """Insert the entries of `source` in `target` (both _ENTRY, with lengths that are powers of two)."""
    for entry in source:
        if entry.key != _EMPTY_KEY:
            copy = _find_entry(target, entry.key)
            copy.key, copy.last_time = entry.key, entry.last_time


@kernel
def _claim_rows(rows: Array, states: Array, entries: Array, is_claimed: Array) -> None:
    """Fill `is_claimed` (bool [n]) for `rows` (int64 [n, FIELD_COUNT]), and update `states` and `entries`."""
    state = states[0]
    for index in range(len(rows)):
        prefetch_element(entries, rows[min(index + 8, len(rows) - 1), KEY] >> 1 & len(entries) - 1)
        row = rows[index]
        entry = _find_entry(entries, row[KEY])
        if entry.key != _EMPTY_KEY:
            is_claimed[index] = entry.last_time == _OWNED or row[FIRST_TIME] > entry.last_time + row[TIMEOUT]
        elif row[FIRST_TIME] > state.start_time + row[TIMEOUT]:
            is_claimed[index] = True
            continue
        elif state.used == state.max_used:
            is_claimed[index] = True
            state.overflow_count += 1
            continue
        else:
            is_claimed[index] = False
            entry.key = row[KEY]
            state.used += 1
        entry.last_time = _OWNED if is_claimed[index] else max(entry.last_time, row[LAST_TIME])
