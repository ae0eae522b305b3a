"""Merge what a flow record, its application records and earlier DNS answers show of one connection."""

import numpy as np

from sensord.capture.records import RST, SECOND, SYN, UDP
from sensord.channels import traits
from sensord.channels.events import NEVER, EventRing, get_event, get_text_start, hash_endpoints, is_retained
from sensord.channels.extraction import get_answer_key
from sensord.channels.names import find_registered_domain, hash_name, to_lower_case
from sensord.channels.tokens import copy_tokens
from sensord.flows.records import CONNECTION
from sensord.jit import Array, Record, clear_record, jit_helper

TIME_TOLERANCE = SECOND // 1000
MAX_CHAIN_STEPS, MAX_ANSWER_STEPS = 4096, 256
DELAYED = 0x80  # in `record_flags`: the record of a log row, whose application records follow it
_CLIENT_DATA, _SERVER_DATA = ord("D"), ord("d")


@jit_helper(forceinline=True)
def take_event(ring: EventRing, flow: Record, newer: int) -> tuple[int, int]:
    """Unlink the next event of `flow` in the chain after the event `newer` (0: from the start of the chain).

    Return its sequence number, or 0 if there is none, and the next value of `newer`.
    """
    key = hash_endpoints(flow.addresses[0], flow.ports[0], flow.addresses[1], flow.ports[1])
    bucket = key & len(ring.buckets) - 1
    completion_limit = NEVER if flow.record_flags & (CONNECTION | DELAYED) == CONNECTION else flow.network_time
    start, end = flow.connection.start - TIME_TOLERANCE, flow.connection.last + TIME_TOLERANCE
    sequence = get_event(ring, newer).previous if newer else ring.buckets[bucket]
    for _ in range(MAX_CHAIN_STEPS):
        if not is_retained(ring, sequence):
            break
        event = get_event(ring, sequence)
        if event.key == key and start <= event.time <= end and event.completion_time < completion_limit:
            if newer:
                get_event(ring, newer).previous = event.previous
            else:
                ring.buckets[bucket] = event.previous
            return sequence, newer
        newer, sequence = sequence, event.previous
    return 0, 0


@jit_helper
def copy_name(target: Record, text: Array, start: int, length: int) -> None:
    target.name_length = length
    for index in range(length):
        target.name[index] = to_lower_case(text[start + index])


@jit_helper(forceinline=True)
def merge_events(ring: EventRing, flow: Record, observation: Record) -> None:
    """Fill `observation` from the events of `flow`: the earliest name, and the sample of a download or the earliest."""
    clear_record(observation)
    observation.name_time = observation.sample_rank = NEVER
    for measure in range(traits.MEASURE_COUNT):
        observation.measures[measure] = -1
    sequence, newer = take_event(ring, flow, 0)
    while sequence:
        event = get_event(ring, sequence)
        observation.traits |= event.traits
        copy_tokens(observation, event)
        observation.request_count += event.traits & traits.HTTP != 0
        for measure in range(traits.MEASURE_COUNT):
            observation.measures[measure] = max(observation.measures[measure], event.measures[measure])
        start = get_text_start(ring, event)
        if start >= 0 and event.name_length and event.time <= observation.name_time:
            observation.name_time = event.time
            copy_name(observation, ring.text, start, np.int64(event.name_length))
        rank = event.time - (NEVER if event.traits & traits.EXECUTABLE else 0)
        if start >= 0 and event.sample_length and rank <= observation.sample_rank:
            observation.sample_rank, observation.sample_length = rank, event.sample_length
            observation.sample_start = start + event.name_length
        sequence, newer = take_event(ring, flow, newer)


@jit_helper(forceinline=True)
def apply_answers(answers: EventRing, suffixes: Array, server: Record, time: int, observation: Record) -> None:
    """Compare the name of `observation` with those that resolved to `server` before `time`, or take the latest."""
    if answers.counters[0].first_time > time or observation.traits & traits.PROXIED:
        return
    key, length = get_answer_key(server.high, server.low), observation.name_length
    domain_hash = hash_name(observation.name, find_registered_domain(suffixes, observation.name, 0, length)[0], length)
    observation.traits |= traits.DNS_VISIBLE | traits.UNRESOLVED
    sequence = answers.buckets[key & len(answers.buckets) - 1]
    for _ in range(MAX_ANSWER_STEPS):
        if not is_retained(answers, sequence):
            return
        answer = get_event(answers, sequence)
        sequence, start = answer.previous, get_text_start(answers, answer)
        if answer.key != key or answer.time > time or start < 0:
            continue
        observation.traits &= ~traits.UNRESOLVED
        end = start + answer.name_length
        if not length:
            copy_name(observation, answers.text, start, end - start)
        elif hash_name(answers.text, find_registered_domain(suffixes, answers.text, start, end)[0], end) != domain_hash:
            continue
        observation.traits |= traits.NAME_CONFIRMED
        return


@jit_helper
def get_flow_traits(flow: Record) -> int:
    connection = flow.connection
    client, server = connection.sides[connection.originator], connection.sides[1 - connection.originator]
    if flow.protocol == UDP:
        return 0 if server.packets else traits.FAILED
    result = traits.RESET if (client.flags | server.flags) & RST else 0
    if not client.flags & SYN:
        return result | traits.MIDSTREAM
    if not server.flags & SYN and not client.payload_bytes and not server.payload_bytes:
        return result | traits.FAILED
    for letter in connection.history:
        if letter in (_CLIENT_DATA, _SERVER_DATA):
            return result | (traits.SERVER_FIRST if letter == _SERVER_DATA else 0)
    return result
