"""Mutate dialogues and cut them into segments, in a kernel, so that the analyzers get most of the fuzzer's time."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sensord.analyzers.connections import define_struct
from sensord.capture.addresses import mix_hash
from sensord.capture.records import IPV4_MAPPED, PACKET, SECOND, TCP
from sensord.flows.records import CONNECTION_END, STREAM_EVENT
from sensord.jit import Array, Record, jit_helper, kernel
from sensord.jit.byte_arrays import copy_bytes
from tests.analyzers.dialogues import Dialogue
from tests.packets import START

MAX_MESSAGE_BYTES = 1 << 18  # after mutation; above the analyzers' cap
_MAX_DATAGRAM_BYTES = 65_000
_EDGE_BYTES = np.frombuffer(
    b'\0\0\0\1\2\4\x1f\x20\x30\x3f\x40\x7f\x80\x81\x82\x84\xc0\xfe\xff\xff\r\n%/:=&."<>-9f', np.uint8
)
_SEGMENT_BYTES = np.array([1, 2, 7, 40, 40, 300, 1400, 1400])
_DIALOGUE = define_struct(protocol="i8", port="i8", first_message="i8", message_count="i8")
_MESSAGE = define_struct(side="i8", start="i8", length="i8")
_STATE = define_struct(
    **dict.fromkeys(("random", "time", "data_bytes", "event_count", "dialogue_count", "start_time"), "i8"),
    **dict.fromkeys(("protocol", "port", "split_percent", "fault_percent", "has_syn"), "i8"),
    origins=("i8", 2),
    sequences=("i8", 2),
)


class Seeds(NamedTuple):
    dialogues: np.ndarray  # _DIALOGUE
    messages: np.ndarray  # _MESSAGE, into `data`
    data: np.ndarray  # uint8


class Segments(NamedTuple):
    """The meter's output for some dialogues. Unless it ends a connection, event i has packet i."""

    events: np.ndarray  # STREAM_EVENT
    packets: np.ndarray  # PACKET, into `data`
    data: np.ndarray  # uint8


def pack_seeds(dialogues: Sequence[Dialogue]) -> Seeds:
    firsts = accumulate((len(dialogue.messages) for dialogue in dialogues), initial=0)
    rows = [
        (each.protocol, each.port, first, len(each.messages)) for each, first in zip(dialogues, firsts, strict=False)
    ]
    senders, payloads = zip(*(message for dialogue in dialogues for message in dialogue.messages), strict=True)
    lengths = [*map(len, payloads)]
    messages = [*zip((not is_client for is_client in senders), accumulate(lengths, initial=0), lengths, strict=False)]
    data = np.frombuffer(bytearray().join(payloads), np.uint8)
    return Seeds(np.array(rows, _DIALOGUE), np.array(messages, _MESSAGE), data)


class SegmentGenerator:
    """Fills buffers of `event_count` events. A result is valid until the next one."""

    def __init__(self, event_count: int) -> None:
        data = np.empty(128 * event_count + 4 * MAX_MESSAGE_BYTES, np.uint8)
        self._buffers = Segments(np.zeros(event_count, STREAM_EVENT), np.zeros(event_count, PACKET), data)

    def generate_segments(self, seeds: Seeds, ports: Sequence[int], random_seed: int) -> tuple[Segments, int]:
        """Return mutated `seeds`, some of them moved to one of `ports`, and the number of dialogues."""
        states = np.zeros(1, _STATE)
        states["random"], states["time"] = random_seed, START
        _generate_dialogues(states, seeds, np.array(ports, np.int64), self._buffers)
        events, packets, data = self._buffers
        event_count, data_bytes, dialogue_count = states[["event_count", "data_bytes", "dialogue_count"]].item()
        return Segments(events[:event_count], packets[:event_count], data[:data_bytes]), dialogue_count


@jit_helper(forceinline=True)
def _draw_integer(state: Record, limit: int) -> int:
    """Return a random integer from 0 to `limit` - 1; 0 if `limit` is 0."""
    state.random = state.random * 6364136223846793005 + 1442695040888963407
    return (state.random >> 33 & 0x7FFFFFFF) * limit >> 31


@kernel
def _generate_dialogues(states: Array, seeds: Seeds, ports: Array, output: Segments) -> None:
    """Append dialogues to `output` until it is full. `states` is _STATE [1], and `ports` is int64."""
    state = states[0]
    while _has_space(state, output):
        dialogue = seeds.dialogues[_draw_integer(state, len(seeds.dialogues))]
        state.time += 10 if _draw_integer(state, 20_000) else 40 * SECOND
        state.protocol, state.port, state.start_time = dialogue.protocol, dialogue.port, state.time
        if len(ports) and not _draw_integer(state, 4):
            state.port = ports[_draw_integer(state, len(ports))]
        state.split_percent, state.fault_percent = (
            50 * (_draw_integer(state, 8) == 0),
            10 * (_draw_integer(state, 4) == 0),
        )
        state.has_syn, mutation_rate = _draw_integer(state, 8) > 0, 4 << _draw_integer(state, 4)
        for side in range(2):
            state.origins[side] = state.sequences[side] = mix_hash(state.random + side) & 0xFFFFFFFF
        for message in seeds.messages[dialogue.first_message :][: dialogue.message_count]:
            _add_message(state, seeds, message, output, _draw_integer(state, 2 * mutation_rate))
        _add_event(state, output, 0).packet_index = CONNECTION_END
        state.dialogue_count += 1


@jit_helper(forceinline=True)
def _has_space(state: Record, output: Segments) -> bool:
    return state.event_count + 2 < len(output.events) and state.data_bytes + MAX_MESSAGE_BYTES <= len(output.data)


@jit_helper
def _add_message(state: Record, seeds: Seeds, message: Record, output: Segments, action: int) -> None:
    """Add `message` mutated (`action` 0 to 3), repeated or omitted (4), or replaced by that of any dialogue (5)."""
    if not _has_space(state, output):
        return
    if action == 5:
        message = seeds.messages[_draw_integer(state, len(seeds.messages))]
    side, start, length = message.side ^ (_draw_integer(state, 64) == 0), state.data_bytes, message.length
    buffer = output.data[start : start + MAX_MESSAGE_BYTES]
    copy_bytes(buffer, 0, seeds.data, message.start, length)
    for _ in range(1 + _draw_integer(state, 4) if action < 4 else 0):
        length = _mutate_bytes(state, buffer, length, seeds.data)
    state.data_bytes += length
    for _ in range(_draw_integer(state, 4 if _draw_integer(state, 200) else 600) if action == 4 else 1):
        _add_segments(state, output, side, start, length)


@jit_helper
def _mutate_bytes(state: Record, buffer: Array, length: int, other_bytes: Array) -> int:
    """Mutate `buffer[:length]` once, more often near its start. Return the new length."""
    if not length:
        return 0
    offset, action = (
        _draw_integer(state, length if _draw_integer(state, 3) else min(length, 128)),
        _draw_integer(state, 16),
    )
    count = min(1 + _draw_integer(state, 1 << _draw_integer(state, 8)), length - offset)
    if action < 5:
        buffer[offset : offset + min(count, 1 + _draw_integer(state, 4))] = _EDGE_BYTES[
            _draw_integer(state, len(_EDGE_BYTES))
        ]
    elif action < 8:
        buffer[offset] = buffer[offset] + _draw_integer(state, 17) - 8 & 255
    elif action < 11:
        buffer[offset] = _draw_integer(state, 256)
    elif action == 11:
        count = min(count, len(other_bytes))
        copy_bytes(buffer, offset, other_bytes, _draw_integer(state, len(other_bytes) - count), count)
    elif action == 12:
        return offset
    elif action == 13:
        copy_bytes(buffer, offset, buffer, offset + count, length - offset - count)
        return length - count
    else:
        repeat_count = 1 if _draw_integer(state, 50) else 1 << _draw_integer(state, 14)
        added_bytes = count * min(repeat_count, (len(buffer) - length) // count)
        copy_bytes(buffer, offset + added_bytes, buffer, offset, length - offset)
        for position in range(offset, offset + added_bytes, count):
            copy_bytes(buffer, position, buffer, offset + added_bytes, count)
        return length + added_bytes
    return length


@jit_helper
def _add_event(state: Record, output: Segments, side: int) -> Record:
    event = output.events[state.event_count]
    event.start_time, event.packet_index, event.table_index = state.start_time, state.event_count, state.dialogue_count
    event.side, event.originator, event.has_syn = side, 0, state.has_syn
    for index in range(2):
        event.origins[index], event.acknowledged[index] = state.origins[index], state.sequences[index] & 0xFFFFFFFF
    state.event_count += 1
    return event


@jit_helper
def _add_segments(state: Record, output: Segments, side: int, start: int, length: int) -> None:
    """Add the message `output.data[start : start + length]`, with segments lost, truncated, displaced or reordered."""
    is_tcp, offset = state.protocol == TCP, 0
    is_split = is_tcp and _draw_integer(state, 100) < state.split_percent
    while offset < length and state.event_count + 2 < len(output.events):
        size = _SEGMENT_BYTES[_draw_integer(state, len(_SEGMENT_BYTES))] if is_split else _MAX_DATAGRAM_BYTES
        size = min(size, length - offset)
        fault = _draw_integer(state, 4) if _draw_integer(state, 100) < state.fault_percent else -1
        if fault != 0:
            event = _add_event(state, output, side)
            packet, state.time = output.packets[event.packet_index], state.time + 1
            packet.src.low, packet.dst.low = IPV4_MAPPED | 0x0A000001 + side, IPV4_MAPPED | 0x0A000002 - side
            packet.src_port, packet.dst_port = (state.port, 40_000) if side else (40_000, state.port)
            packet.protocol, packet.time, packet.network_time = state.protocol, state.time, state.time
            displacement = _draw_integer(state, 64) - 32 if fault == 1 else 0
            packet.seq = state.sequences[side] + offset + displacement & 0xFFFFFFFF
            packet.payload_offset, packet.payload_length = start + offset, size
            packet.payload_captured = _draw_integer(state, size) if fault == 2 else size
            if offset and (fault == 3 or not _draw_integer(state, 3)):
                previous = output.events[event.packet_index - 1]
                if previous.packet_index != CONNECTION_END and previous.side == side:
                    previous.packet_index, event.packet_index = event.packet_index, previous.packet_index
        offset += size
    state.sequences[side] += length
