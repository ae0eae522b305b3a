"""Sample the first payload segments of connections within quotas, and assemble them into messages."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sensord.capture.records import PSH, SECOND, TCP, UDP
from sensord.flows.records import Flows
from sensord.inference import framing, text_detection
from sensord.inference.messages import Messages, gather_spans
from sensord.jit import Array, kernel, prefetch_element

MAX_SEGMENT_BYTES = 2048
MAX_TURN_BYTES = 16_384
FULL_SEGMENT_BYTES = 1200  # a segment of this size probably continues in the next one
CHANNEL_COUNT = 2 << 16  # a channel is a server's port, plus 65,536 over TCP
QUOTA_PERIOD = 3600 * SECOND

# An `intact` segment was captured completely and shows no sign of being part of a longer message.
SEGMENT = np.dtype(
    [
        *[(name, "i8") for name in ("network_time", "conversation", "seq")],
        *[(name, "i4") for name in ("message", "channel", "service", "start", "size")],  # `message` is in its batch
        *[(name, "?") for name in ("to_server", "first", "intact", "sampled")],
    ],
    align=True,
)
_CONVERSATION = np.dtype([("number", "i8"), ("next_seq", "u4", 2), ("unfinished", "u1", 2)], align=True)
_QUOTA = np.dtype([("period", "i4"), ("used", "i4")])
_STATE = np.dtype([(name, "i8") for name in ("numbered", "tokens", "network_time")])  # a segment costs SECOND tokens


class Quotas(NamedTuple):
    """The limits on the number of sampled segments."""

    per_channel: int  # in each hour
    burst_size: int  # the token bucket's capacity, shared by all channels
    per_second: int  # the token bucket's refill rate


@dataclass(frozen=True)
class Segments:
    records: np.ndarray  # SEGMENT
    data: np.ndarray  # the buffer that `start` indexes

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, selection: np.ndarray | slice) -> Segments:
        return Segments(self.records[selection], self.data)

    def to_messages(self, max_length: int = MAX_SEGMENT_BYTES) -> Messages:
        """Return each segment as one message, truncated to `max_length` bytes."""
        data, offsets = gather_spans(self.data, self.records["start"], self.records["size"].clip(max=max_length))
        return Messages(data, offsets, self.records["to_server"].copy(), self.records["conversation"].copy())

    def drop_withdrawn(self) -> Segments:
        """Drop conversations with an empty segment, which marks a late identification as an unrequested service."""
        conversation = self.records["conversation"]
        return self[~np.isin(conversation, conversation[self.records["size"] == 0], kind="table")]

    @staticmethod
    def concatenate_segments(parts: list[Segments]) -> Segments:
        """Return a compact copy of `parts` that does not reference their buffers."""
        records = np.concatenate([np.empty(0, SEGMENT), *(part.records for part in parts)], dtype=SEGMENT)
        records["start"] = np.cumsum(records["size"]) - records["size"]
        data = (gather_spans(part.data, part.records["start"], part.records["size"])[0] for part in parts)
        return Segments(records, np.concatenate([np.empty(0, np.uint8), *data]))


class Sampler:
    """Selects the segments of the requested services from each batch."""

    def __init__(self, is_requested: np.ndarray, capacity: int, limits: Quotas) -> None:
        self._is_requested, self._limits = is_requested, limits
        self._conversations = np.zeros(capacity, _CONVERSATION)
        self._quotas = np.zeros(CHANNEL_COUNT, _QUOTA)
        self._state = np.array([(0, limits.burst_size * SECOND, 0)], _STATE)

    def select_segments(self, flows: Flows, services: np.ndarray) -> Segments:
        """Return the segments of requested services, with `sampled` set within quota. `services` is per segment."""
        selected = np.empty(len(flows.payload_segments), SEGMENT)
        state = self._conversations, self._quotas, self._state
        count = _select_segments(
            flows.payload_segments, services, flows.packets.records, self._is_requested, self._limits, *state, selected
        )
        return Segments(selected[:count], flows.packets.frames.data)


@kernel
def _select_segments(
    messages: Array,
    services: Array,
    packets: Array,
    is_requested: Array,
    limits: Quotas,
    conversations: Array,
    quotas: Array,
    states: Array,
    selected: Array,
) -> int:
    """Write the segments of requested services to `selected` (SEGMENT [n]), and return their count.

    `messages` is PAYLOAD_SEGMENT [n], `services` is int16 [n] and `is_requested` is bool [service_count].
    `conversations` (_CONVERSATION [capacity]), `quotas` (_QUOTA [CHANNEL_COUNT]) and `states` (_STATE [1]) are updated.
    """
    count, state = 0, states[0]
    for index in range(len(messages)):
        upcoming = messages[min(index + 16, len(messages) - 1)]
        prefetch_element(conversations, upcoming.table_index)
        if is_requested[services[min(index + 16, len(messages) - 1)]]:
            prefetch_element(packets, upcoming.packet)
        message = messages[index]
        conversation = conversations[message.table_index]
        if message.is_first:
            conversation.number = 0
        withdraws = not is_requested[services[index]]
        if withdraws and not conversation.number:
            continue
        packet, segment, side = packets[message.packet], selected[count], message.side
        if packet.protocol not in (TCP, UDP):
            continue
        if not conversation.number:
            state.numbered += 1
            conversation.number = state.numbered
        is_tcp = packet.protocol == TCP
        segment.network_time, segment.conversation, segment.seq = packet.network_time, conversation.number, packet.seq
        segment.message, segment.service, segment.to_server = index, services[index], message.from_originator
        segment.start, segment.size = packet.payload_offset, min(packet.payload_captured, MAX_SEGMENT_BYTES)
        segment.channel = (packet.dst_port if message.from_originator else packet.src_port) + (is_tcp << 16)
        segment.first = message.ordinal == 0
        complete = segment.size == packet.payload_length
        unfinished = is_tcp and (packet.payload_length >= FULL_SEGMENT_BYTES or not packet.flags & PSH)
        follows = is_tcp and message.ordinal > 0
        continues = follows and conversation.unfinished[side] > 0
        in_order = not follows or packet.seq == conversation.next_seq[side]
        segment.intact = complete and in_order and not unfinished and not continues
        conversation.next_seq[side], conversation.unfinished[side] = packet.seq + packet.payload_length, unfinished
        if withdraws:
            conversation.number, segment.size, segment.intact = 0, 0, False
        state.tokens = min(
            state.tokens + (packet.network_time - state.network_time) * limits.per_second, limits.burst_size * SECOND
        )
        state.network_time = packet.network_time
        quota = quotas[segment.channel]
        if quota.period != packet.network_time // QUOTA_PERIOD:
            quota.period, quota.used = packet.network_time // QUOTA_PERIOD, 0
        segment.sampled = (complete or withdraws) and quota.used < limits.per_channel and state.tokens >= SECOND
        quota.used += segment.sampled
        state.tokens -= segment.sampled * SECOND
        count += 1
    return count


def assemble_messages(segments: Segments) -> Messages:
    """Return the messages of one protocol. Consecutive TCP segments are joined if it has a framing or line end."""
    if segments.records["channel"][0] < 1 << 16:
        return segments.to_messages()
    ordered, adjacent = _reassemble_streams(segments)
    segment_messages = ordered.to_messages()
    turns = _join_segments(segment_messages, adjacent)
    if text_detection.find_line_end(turns) if text_detection.is_text(turns) else framing.find_framing(turns):
        return turns
    after_full = np.roll(ordered.records["size"], 1) >= FULL_SEGMENT_BYTES
    return _join_segments(segment_messages, adjacent & after_full)


def _reassemble_streams(segments: Segments) -> tuple[Segments, np.ndarray]:
    """Order each stream by sequence number and remove overlaps. Also return which segments are contiguous."""
    records = segments.records[np.argsort(segments.records["conversation"], kind="stable")]
    side = records["conversation"] * 2 + records["to_server"]
    stream_order = np.argsort(side, kind="stable")
    streams = records[stream_order]
    first = np.flatnonzero(np.diff(side[stream_order], prepend=-1))
    stream = np.searchsorted(first, np.arange(len(streams)), "right") - 1
    streams["seq"] = (streams["seq"] - streams["seq"][first][stream]).astype(np.int32) + (stream << 34)
    streams = streams[np.argsort(streams["seq"], kind="stable")]
    max_end = np.maximum.accumulate(streams["seq"] + streams["size"])
    overlap = np.append(0, max_end[:-1] - streams["seq"][1:]).clip(0, streams["size"])
    for column, sign in ("seq", 1), ("start", 1), ("size", -1):
        streams[column] += sign * overlap
    records[stream_order] = streams
    records = records[records["size"] > 0]
    return Segments(records, segments.data), np.append(False, np.diff(records["seq"]) == records["size"][:-1])


def _join_segments(segment_messages: Messages, joins: np.ndarray) -> Messages:
    """Append each segment marked in `joins` to its predecessor, and truncate the results to MAX_TURN_BYTES."""
    first_indices = np.flatnonzero(~joins)
    joined = Messages(
        segment_messages.data,
        segment_messages.offsets[[*first_indices, -1]],
        segment_messages.to_server[first_indices],
        segment_messages.flow[first_indices],
    )
    return joined.select_messages(np.arange(len(joined)), MAX_TURN_BYTES)
