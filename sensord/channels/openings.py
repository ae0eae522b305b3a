"""Events from the first segments of connections whose protocol is unknown: shells, staged code, framing and tokens."""

import numpy as np

from sensord.capture.addresses import is_private
from sensord.capture.records import TCP, UDP
from sensord.capture.wire import read_integer, read_u8
from sensord.channels import tokens, traits
from sensord.channels.events import EventRing, append_event, hash_endpoints
from sensord.channels.tokens import set_token
from sensord.flows.records import Flows
from sensord.jit import Array, Record, jit_helper, kernel
from sensord.payload.message_tokens import compute_message_tokens
from sensord.payload.signatures import ENCRYPTED, UNKNOWN

MAX_SEGMENTS_PER_SIDE, MAX_OPENING_BYTES = 4, 128
OPENING = np.dtype(
    [(name, "i8") for name in ("key", "time", "network_time", "length", "ordinal")]
    + [("is_from_client", "i4"), ("has_only_tokens", "i4")]  # a datagram or an encrypted segment sets no trait
    + [("data", "u1", MAX_OPENING_BYTES)]
)


def _build_patterns(*patterns: bytes) -> np.ndarray:
    """Return a uint8 table in which each row is a length and that many bytes."""
    return np.array([[len(pattern), *pattern.ljust(31)] for pattern in patterns], np.uint8)


# What cmd.exe, PowerShell, POSIX shells and `id` print
_SHELL_OUTPUT = _build_patterns(
    b"Microsoft Windows [", b"Microsoft Windows XP [", b"Windows PowerShell", b"PS C:\\", b"\nC:\\",
    b"no job control", b"can't access tty", b"terminal process group", b") gid=",
)  # fmt: skip
_PROMPT_ENDS = _build_patterns(b"$ ", b"# ")
_USER_AT_HOST = _build_patterns(b"@")
# The first request of Stratum, and of its variants for Ethereum and Monero
_MINING_LOGINS = _build_patterns(
    b'"mining.subscribe"', b'"eth_submitLogin"', b'"params":{"login":', b'"params": {"login":'
)
_EXECUTABLE_HEADERS = _build_patterns(b"This program cannot be run", b"This program must be run", b"\x7fELF")


def copy_openings(flows: Flows, segment_services: np.ndarray) -> np.ndarray:
    """Return OPENING rows for the payload segments of `flows` that no service's signature matches."""
    segments = flows.payload_segments
    rows = np.flatnonzero((segment_services <= ENCRYPTED) & (segments["ordinal"] < MAX_SEGMENTS_PER_SIDE))
    openings = np.zeros(len(rows), OPENING)
    if not len(rows):
        return openings
    frame_data = np.require(flows.packets.frames.data, requirements=["C", "W"])
    count = _copy_segments(segments[rows], segment_services[rows], flows.packets.records, frame_data, openings)
    return openings[:count]


@kernel
def _copy_segments(segments: Array, services: Array, packets: Array, frame_data: Array, openings: Array) -> int:
    """Copy `segments` (PAYLOAD_SEGMENT, into `packets` and `frame_data`) to `openings`. Return their count.

    `services` is int16 [len(segments)]. Datagrams count only if their client has a private address, so that a flood
    from outside does not overwrite the events of other connections.
    """
    count = 0
    for row in range(len(segments)):
        segment, opening = segments[row], openings[count]
        packet = packets[segment.packet]
        has_traits = packet.protocol == TCP and services[row] == UNKNOWN
        is_inside_udp = packet.protocol == UDP and is_private(packet.src if segment.from_originator else packet.dst)
        if has_traits or (segment.ordinal == 0 and (packet.protocol == TCP or is_inside_udp)):
            opening.key = hash_endpoints(packet.src, packet.src_port, packet.dst, packet.dst_port)
            opening.time, opening.network_time, opening.length = packet.time, packet.network_time, packet.payload_length
            opening.ordinal, opening.is_from_client = segment.ordinal, segment.from_originator
            opening.has_only_tokens = not has_traits
            for index in range(min(packet.payload_captured, MAX_OPENING_BYTES)):
                opening.data[index] = read_u8(frame_data, packet.payload_offset + index)
            count += 1
    return count


@jit_helper
def _contains_pattern(data: Array, start: int, end: int, patterns: Array) -> bool:
    for pattern in range(len(patterns)):
        length = np.int64(patterns[pattern, 0])
        for offset in range(max(start, 0), end - length + 1):
            matched = 0
            while matched < length and data[offset + matched] == patterns[pattern, matched + 1]:
                matched += 1
            if matched == length:
                return True
    return False


@jit_helper
def _has_length_prefix(data: Array, length: int) -> bool:
    """Return whether one of the first 32-bit integers of `data` (uint8) is its `length`, less a short header."""
    for offset in range(10):
        for is_big_endian in (False, True):
            value = read_integer(data, offset, 4, is_big_endian)
            if value >= 8 and 0 <= length - value <= offset + 8:
                return True
    return False


@jit_helper
def _compute_traits(opening: Record) -> int:
    data, end, text_count, found = opening.data, min(opening.length, MAX_OPENING_BYTES), 0, 0
    for index in range(end):
        text_count += 32 <= data[index] < 127 or data[index] in (7, 9, 10, 13, 27)
    if opening.is_from_client and opening.ordinal == 0:
        found |= traits.TEXT_PAYLOAD if text_count >= 0.9 * end else 0
        found |= traits.LENGTH_PREFIX if _has_length_prefix(data, opening.length) else 0
    if opening.is_from_client and text_count == end:
        is_prompt = opening.length == end and _contains_pattern(data, end - 2, end, _PROMPT_ENDS)
        is_prompt &= end == 2 or _contains_pattern(data, 0, end, _USER_AT_HOST)
        if is_prompt or _contains_pattern(data, 0, end, _SHELL_OUTPUT):
            found |= traits.SHELL_OUTPUT
        elif opening.ordinal == 0 and data[0] == ord("{") and _contains_pattern(data, 0, end, _MINING_LOGINS):
            found |= traits.MINING_LOGIN
    elif not opening.is_from_client and _contains_pattern(data, 0, end, _EXECUTABLE_HEADERS):
        found |= traits.RAW_EXECUTABLE
    return found


@jit_helper
def _set_message_tokens(event: Record, opening: Record) -> None:
    keyword, fields, shape = compute_message_tokens(opening.data, opening.length)
    if keyword:
        set_token(event, tokens.CLIENT_KEYWORD if opening.is_from_client else tokens.SERVER_KEYWORD, keyword)
    set_token(event, tokens.CLIENT_SHAPE if opening.is_from_client else tokens.SERVER_SHAPE, shape)
    if opening.is_from_client:
        set_token(event, tokens.CLIENT_LENGTH, opening.length)
        if fields:
            set_token(event, tokens.CLIENT_FIELDS, fields)


@kernel
def extract_opening_events(openings: Array, ring: EventRing) -> None:
    """Add an event for each of `openings` (OPENING) that has a trait, or is its sender's first."""
    for opening in openings:
        found = 0 if opening.has_only_tokens else _compute_traits(opening)
        if found or opening.ordinal == 0:
            event = append_event(ring, opening.key, opening.time, ring.text, 0, 0)
            event.traits, event.completion_time = found, opening.network_time
            if opening.ordinal == 0:
                _set_message_tokens(event, opening)
