"""A capped table of the texts that addresses were observed with, and the time range of each.

A tenure is the time from an address's change of MAC to its next. No entry spans two tenures.
"""

from typing import NamedTuple

import numpy as np

from sensord.capture.addresses import hash_address, is_same_address, mix_hash
from sensord.capture.records import ADDRESS
from sensord.jit import Array, Record, jit_helper, kernel, prefetch_element
from sensord.jit.byte_arrays import copy_bytes
from sensord.util.text import escape_unprintable

MAC, HOSTNAME, USER, SERVER_NAME, PRESENCE = range(5)  # kinds
MAX_VALUES = 16  # for one address and kind; the least recently observed is replaced

# `offset` and `length` locate the value in a uint8 array. `sequence` is that of the record.
OBSERVATION = np.dtype(
    [("address", ADDRESS), *((name, "i8") for name in ("kind", "time", "sequence", "offset", "length"))]
)
_ENTRY = np.dtype(
    [
        ("address", ADDRESS),
        *((name, "i8") for name in ("first", "last", "sequence")),
        ("next", "i4"),  # in the bucket; index 0 means none
        ("length", "i2"),
        ("kind", "i1"),
        ("is_referenced", "?"),  # since the eviction cursor passed it
    ]
)
_STATE = np.dtype([(name, "i8") for name in ("hash_seed", "used", "cursor", "evicted")])


class Attribute(NamedTuple):
    kind: int
    value: str
    first: int  # microseconds
    last: int
    sequence: int  # of the first record


class AttributeTable:
    """Takes at most `size` bytes. A value above `max_value_bytes` is ignored. When full, an idle entry is evicted."""

    def __init__(self, size: int, max_value_bytes: int) -> None:
        capacity = max(size // (_ENTRY.itemsize + max_value_bytes + 8), 2)
        self._state, self._buckets = np.zeros(1, _STATE), np.zeros(1 << capacity.bit_length(), np.int32)
        self._entries, self._values = np.empty(capacity, _ENTRY), np.empty((capacity, max_value_bytes), np.uint8)
        self._state["hash_seed"] = np.random.default_rng().integers(1 << 62)

    @property
    def evicted_count(self) -> int:
        return int(self._state["evicted"][0])

    @property
    def entries(self) -> np.ndarray:
        """The entries in use, with the fields `address`, `first` and `last`."""
        return self._entries[1 : 1 + int(self._state["used"][0])]

    def add_observations(self, observations: np.ndarray, text: np.ndarray) -> None:
        """Add `observations` (OBSERVATION [n]), whose values are in `text` (uint8)."""
        text = text if text.flags.carray else text.copy()
        _add_observations(self._state, self._buckets, self._entries, self._values, observations, text)

    def find_attributes(self, address: tuple[int, int]) -> list[Attribute]:
        """Return the attributes of `address` (its halves), oldest first."""
        indices = np.empty((PRESENCE + 1) * MAX_VALUES, np.int64)
        count = _find_entries(self._state, self._buckets, self._entries, np.array([address], ADDRESS), indices)
        found = [(int(self._entries["first"][index]), index) for index in indices[:count].tolist()]
        return [self._read_entry(index) for _, index in sorted(found)]

    def hash_values(self, addresses: np.ndarray) -> np.ndarray:
        """Return an int64 hash of the kinds and values of each of `addresses` (ADDRESS [n]); 0 if it has none."""
        hashes = np.zeros(len(addresses), np.int64)
        _hash_values(self._state, self._buckets, self._entries, self._values, addresses, hashes)
        return hashes

    def _read_entry(self, index: int) -> Attribute:
        _, first, last, sequence, _, length, kind, _ = self._entries[index].item()
        return Attribute(kind, escape_unprintable(self._values[index, :length].tobytes()), first, last, sequence)


@jit_helper(forceinline=True)
def _get_bucket(state: Record, buckets: Array, address: Record) -> int:
    return hash_address(address, state.hash_seed) & len(buckets) - 1


@kernel
def _find_entries(states: Array, buckets: Array, entries: Array, addresses: Array, indices: Array) -> int:
    """Write the entries of `addresses[0]` (ADDRESS [1]) to `indices` (int64), and return their count."""
    count, index = 0, buckets[_get_bucket(states[0], buckets, addresses[0])]
    while index:
        if is_same_address(entries[index].address, addresses[0]):
            indices[count], count = index, count + 1
        index = entries[index].next
    return count


@kernel
def _hash_values(states: Array, buckets: Array, entries: Array, values: Array, addresses: Array, hashes: Array) -> None:
    """Mix the kinds and values of each of `addresses` (ADDRESS [n]) into `hashes` (int64 [n])."""
    for row, address in enumerate(addresses):
        index = buckets[_get_bucket(states[0], buckets, address)]
        while index:
            if is_same_address(entries[index].address, address):
                value_hash = mix_hash(hashes[row] ^ states[0].hash_seed ^ entries[index].kind)
                for position in range(entries[index].length):
                    value_hash = mix_hash(value_hash ^ values[index, position])
                hashes[row] = value_hash
            index = entries[index].next


@jit_helper
def _allocate_entry(state: Record, buckets: Array, entries: Array) -> int:
    """Return the index of an entry that is in no bucket. A full table evicts by the second-chance algorithm."""
    if state.used + 1 < len(entries):
        state.used += 1
        return state.used
    while True:
        index = state.cursor = state.cursor % state.used + 1
        if not entries[index].is_referenced:
            break
        entries[index].is_referenced = False
    state.evicted += 1
    if index + 16 <= state.used:  # the cursor's next victims
        prefetch_element(buckets, _get_bucket(state, buckets, entries[index + 16].address))
        prefetch_element(entries, buckets[_get_bucket(state, buckets, entries[index + 8].address)])
    bucket = _get_bucket(state, buckets, entries[index].address)
    if buckets[bucket] == index:
        buckets[bucket] = entries[index].next
        return index
    previous = buckets[bucket]
    while entries[previous].next != index:
        previous = entries[previous].next
    entries[previous].next = entries[index].next
    return index


@jit_helper
def _find_tenure_start(entries: Array, index: int, address: Record) -> int:
    """Return the time of the latest change of MAC of `address`, or 0. `index` is the head of its bucket."""
    start = mac_count = 0
    while index:
        if entries[index].kind == MAC and is_same_address(entries[index].address, address):
            start, mac_count = max(start, entries[index].first), mac_count + 1
        index = entries[index].next
    return start if mac_count > 1 else 0


@jit_helper(forceinline=True)
def _has_value(value: Array, text: Array, offset: int, length: int) -> bool:
    difference = np.uint8(0)
    for position in range(length):
        difference |= value[np.uint64(position)] ^ text[np.uint64(offset + position)]
    return not difference


@kernel
def _add_observations(
    states: Array, buckets: Array, entries: Array, values: Array, observations: Array, text: Array
) -> None:
    """Extend or create an entry for each of `observations` (OBSERVATION [n], into the uint8 `text`).

    `states` is _STATE [1], `buckets` int32, `entries` _ENTRY [capacity] and `values` uint8 [capacity, max_value_bytes].
    """
    state = states[0]
    for row, observation in enumerate(observations):
        if row + 16 < len(observations):
            prefetch_element(buckets, _get_bucket(state, buckets, observations[row + 16].address))
            upcoming = buckets[_get_bucket(state, buckets, observations[row + 8].address)]
            prefetch_element(entries, upcoming)
            prefetch_element(values, upcoming * values.shape[1])
            prefetch_element(text, observations[row + 8].offset)
        address, time, length = observation.address, observation.time, observation.length
        if not 0 <= length <= values.shape[1]:
            continue
        bucket = _get_bucket(state, buckets, address)
        index = 0 + buckets[bucket]  # as int64
        tenure_start = _find_tenure_start(entries, index, address) if observation.kind <= USER else 0
        value_count = oldest = 0
        while index:
            entry = entries[index]
            if entry.kind == observation.kind and is_same_address(entry.address, address):
                is_same_tenure = (entry.first >= tenure_start) == (time >= tenure_start)
                if (
                    is_same_tenure
                    and entry.length == length
                    and _has_value(values[index], text, observation.offset, length)
                ):
                    break
                value_count += 1
                if not oldest or entry.last < entries[oldest].last:
                    oldest = index
            index = entry.next
        if index:
            entry = entries[index]
            entry.first, entry.last, entry.is_referenced = min(entry.first, time), max(entry.last, time), True
            entry.sequence = min(entry.sequence, observation.sequence)
            continue
        index = oldest
        if value_count < MAX_VALUES:
            index = _allocate_entry(state, buckets, entries)
            entries[index].next, buckets[bucket] = buckets[bucket], index
        entry = entries[index]
        entry.address, entry.kind, entry.length, entry.is_referenced = address, observation.kind, length, False
        entry.first, entry.last, entry.sequence = time, time, observation.sequence
        copy_bytes(values[index], 0, text, observation.offset, length)
