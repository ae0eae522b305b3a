"""Find the field that contains a message's length, and use it to split coalesced messages."""

from collections.abc import Iterator

import numpy as np

from sensord.inference.messages import Messages
from sensord.inference.profile import Endian, Framing
from sensord.jit import Array, jit_helper, kernel

SEARCHED_BYTES = 32
MAX_ADJUSTMENT = 64
MIN_AGREEMENT = 0.85  # below 1, because captures also contain partial messages
INTEGER_FORMATS: list[tuple[int, Endian]] = [(1, "big"), (2, "big"), (2, "little"), (4, "big"), (4, "little")]


@jit_helper(boundscheck=True)
def read_integer(data: Array, start: int, size: int, is_little_endian: bool) -> int:
    value = 0
    for index in range(size):
        value = value << 8 | data[start + (size - 1 - index if is_little_endian else index)]
    return value


@jit_helper
def read_frame_length(
    payload: Array, start: int, offset: int, size: int, is_little_endian: bool, adjustment: int
) -> int:
    """Return the declared length of the frame at `start`, or the header size if the length field is truncated."""
    if start + offset + size > len(payload):
        return offset + size
    return read_integer(payload, start + offset, size, is_little_endian) + adjustment


@kernel(boundscheck=True)
def _mark_frames(
    data: Array,
    offsets: Array,
    offset: int,
    size: int,
    is_little_endian: bool,
    adjustment: int,
    starts: Array,
    is_fully_framed: Array,
) -> None:
    """Mark frame starts in `starts` (bool [byte_count]), and fill `is_fully_framed` (bool [message_count]).

    `data` is uint8 [byte_count], and `offsets` is int64 [message_count + 1].
    """
    for message_index in range(len(is_fully_framed)):
        end = offsets[message_index + 1]
        for is_marking_pass in range(2):  # the first pass verifies the lengths
            start = offsets[message_index]
            while start < end:
                length = read_frame_length(data[:end], start, offset, size, is_little_endian, adjustment)
                if length < offset + size:
                    break
                if is_marking_pass:
                    starts[start] = True
                start += length
            is_fully_framed[message_index] = start == end
            if start != end:
                break


def find_frames(messages: Messages, framing: Framing) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the bytes that start a frame, and a mask of the payloads that consist of complete frames."""
    starts, is_fully_framed = messages.position == 0, np.zeros(len(messages), bool)
    is_little_endian = framing.endian == "little"
    _mark_frames(
        messages.data,
        messages.offsets,
        framing.offset,
        framing.size,
        is_little_endian,
        framing.adjustment,
        starts,
        is_fully_framed,
    )
    return starts, is_fully_framed


def decode_integers(columns: np.ndarray, endian: Endian) -> np.ndarray:
    """Read each row of bytes, along the last axis, as one integer."""
    weights = 1 << np.arange(0, 8 * columns.shape[-1], 8)
    return columns @ (weights if endian == "little" else weights[::-1])


def find_framing(messages: Messages) -> Framing | None:
    sample = messages.select_messages(messages.sample_indices(300))
    prefixes = sample.get_prefixes(SEARCHED_BYTES + 4)
    candidates = []
    for offset, size, endian, adjustment in _list_length_fields(prefixes, sample.lengths):
        framing = Framing(offset, size, endian, adjustment)  # type: ignore[arg-type]
        agreement = find_frames(sample, framing)[1].mean()
        if agreement >= MIN_AGREEMENT:
            candidates.append(((round(agreement, 2), *_rank_framing(framing)), framing))
    return max(candidates, key=lambda pair: pair[0])[1] if candidates else None


def _list_length_fields(prefixes: np.ndarray, lengths: np.ndarray) -> Iterator[tuple[int, int, Endian, int]]:
    """Yield the offset, size, byte order and adjustment of each integer that gives a fifth of `lengths`, and varies."""
    offsets, min_count = np.arange(SEARCHED_BYTES), 0.2 * len(lengths)
    for size, endian in INTEGER_FORMATS:
        values = decode_integers(prefixes[:, offsets[:, None] + np.arange(size)], endian)
        differences = lengths[:, None] - values
        is_plausible = (lengths[:, None] >= offsets + size) & (differences >= 0) & (differences <= MAX_ADJUSTMENT)
        bins = (offsets * (MAX_ADJUSTMENT + 1) + differences)[is_plausible]
        counts = np.bincount(bins, minlength=SEARCHED_BYTES * (MAX_ADJUSTMENT + 1)).reshape(SEARCHED_BYTES, -1)
        adjustments = counts.argmax(1)
        is_exact = is_plausible & (differences == adjustments)
        varies = (is_exact & (lengths[:, None] != lengths[is_exact.argmax(0)])).any(0)
        for offset in np.flatnonzero(varies & (counts.max(1) >= min_count)).tolist():
            yield offset, size, endian, int(adjustments[offset])


def _rank_framing(framing: Framing) -> tuple[int, ...]:
    """Return a sort key that prefers an aligned field that counts the body or the whole frame.

    Zero bytes next to a small length make the field's width ambiguous.
    """
    has_typical_adjustment = framing.adjustment in (0, framing.offset + framing.size)
    aligned = framing.offset % framing.size == 0
    width = {1: 0, 2: 2, 4: 3 if framing.offset == 0 else 1}[framing.size]
    return has_typical_adjustment, framing.size > 1, aligned, width, framing.endian == "big", -framing.offset


def split_frames(messages: Messages, framing: Framing | None, line_end: bytes = b"") -> tuple[Messages, np.ndarray]:
    """Split coalesced messages. Return them with the index of the payload that contained each."""
    starts = find_frames(messages, framing)[0] if framing else messages.position == 0
    if line_end:
        starts[1:] |= messages.data[:-1] == line_end[-1]
    offsets = np.flatnonzero(starts)
    payload_indices = messages.message_index[offsets]
    parts = Messages(
        messages.data,
        np.append(offsets, len(starts)),
        messages.to_server[payload_indices],
        messages.flow[payload_indices],
    )
    return parts, payload_indices
