"""A ring of events derived from application records, which wait there for the flow record of their connection.

Events are joined to flows by endpoints and time, which packets and logs both have. The oldest is overwritten first.
"""

from typing import NamedTuple

import numpy as np

from sensord.capture.addresses import hash_address
from sensord.channels.tokens import TOKEN_COUNT
from sensord.channels.traits import MEASURE_COUNT
from sensord.jit import Array, Record, jit_helper

MAX_NAME_BYTES, MAX_SAMPLE_BYTES = 80, 112
TEXT_BYTES_PER_EVENT = 64  # on average; the text of an older event is overwritten
NEVER = 1 << 62

EVENT = np.dtype(
    [
        ("key", "i8"),
        ("previous", "i8"),  # the sequence number of the previous event in the same bucket
        ("time", "i8"),
        ("completion_time", "i8"),  # the network time at which the record was completed
        ("traits", "i8"),
        ("text_position", "i8"),  # of the name, which the sample follows; counted from the first byte ever written
        ("tokens", "u4", TOKEN_COUNT),
        ("measures", "i2", MEASURE_COUNT),
        ("name_length", "u1"),
        ("sample_length", "u1"),
    ],
    align=True,
)
_COUNTERS = np.dtype([("event_count", "i8"), ("text_position", "i8"), ("first_time", "i8")])


class EventRing(NamedTuple):
    events: np.ndarray  # EVENT [capacity], indexed by sequence number modulo capacity; the first number is 1
    buckets: np.ndarray  # int64 [capacity]: the sequence number of each bucket's latest event
    text: np.ndarray  # uint8 [capacity * TEXT_BYTES_PER_EVENT]
    counters: np.ndarray  # _COUNTERS [1]

    @classmethod
    def allocate_ring(cls, capacity: int) -> EventRing:
        """Return an empty ring. `capacity` is a power of two."""
        text, counters = np.zeros(capacity * TEXT_BYTES_PER_EVENT, np.uint8), np.array([(0, 0, NEVER)], _COUNTERS)
        return cls(np.zeros(capacity, EVENT), np.zeros(capacity, np.int64), text, counters)


@jit_helper(forceinline=True)
def hash_endpoints(first: Record, first_port: int, second: Record, second_port: int) -> int:
    return hash_address(first, np.int64(first_port)) + hash_address(second, np.int64(second_port))


@jit_helper(forceinline=True)
def is_retained(ring: EventRing, sequence: int) -> bool:
    return sequence > max(ring.counters[0].event_count - len(ring.events), 0)


@jit_helper(forceinline=True)
def get_event(ring: EventRing, sequence: int) -> Record:
    return ring.events[sequence & len(ring.events) - 1]


@jit_helper(forceinline=True)
def get_text_start(ring: EventRing, event: Record) -> int:
    """Return the index of the name of `event` in `ring.text`, or -1 if it has been overwritten."""
    is_overwritten = ring.counters[0].text_position - event.text_position > len(ring.text)
    return -1 if is_overwritten else event.text_position & len(ring.text) - 1


@jit_helper(forceinline=True)
def append_event(ring: EventRing, key: int, time: int, text: Array, name_start: int, name_end: int) -> Record:
    """Add an event whose name is the last MAX_NAME_BYTES of `text[name_start:name_end]` (uint8), and return it."""
    counters, bucket = ring.counters[0], key & len(ring.buckets) - 1
    counters.event_count += 1
    counters.first_time = min(counters.first_time, time)
    remaining_bytes = len(ring.text) - (counters.text_position & len(ring.text) - 1)
    if remaining_bytes < MAX_NAME_BYTES + MAX_SAMPLE_BYTES:
        counters.text_position += remaining_bytes
    event = get_event(ring, counters.event_count)
    event.key, event.previous, event.time, event.traits = key, ring.buckets[bucket], time, 0
    event.text_position, event.sample_length, event.completion_time = counters.text_position, 0, -1
    for measure in range(MEASURE_COUNT):
        event.measures[measure] = -1
    for index in range(TOKEN_COUNT):
        event.tokens[index] = 0
    event.name_length = _append_text(ring, text, max(name_start, name_end - MAX_NAME_BYTES), name_end)
    ring.buckets[bucket] = counters.event_count
    return event


@jit_helper(forceinline=True)
def set_sample(ring: EventRing, event: Record, text: Array, start: int, end: int) -> None:
    """Store `text[start:end]` (uint8) with `event`, the latest one, unless it exceeds MAX_SAMPLE_BYTES."""
    if end - start <= MAX_SAMPLE_BYTES:
        event.sample_length = _append_text(ring, text, start, end)


@jit_helper(forceinline=True)
def _append_text(ring: EventRing, text: Array, start: int, end: int) -> int:
    offset, length = ring.counters[0].text_position & len(ring.text) - 1, max(end - start, 0)
    for index in range(length):
        ring.text[np.uint64(offset + index)] = text[np.uint64(start + index)]
    ring.counters[0].text_position += length
    return length
