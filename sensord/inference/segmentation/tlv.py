"""Find sequences of tag-length-value (TLV) records that extend to the end of binary messages."""

from itertools import product
from typing import NamedTuple

import numpy as np

from sensord.inference.framing import read_integer
from sensord.inference.messages import Messages
from sensord.jit import Array, jit_helper, kernel

# a byte is outside a sequence, starts a part of a record, or is within one
OUTSIDE, TAG, LENGTH, VALUE, WITHIN = range(5)
MAX_START_OFFSET = 320
MIN_MESSAGES, SAMPLE_SIZE = 10, 64


class TlvFormat(NamedTuple):
    tag_size: int
    length_size: int
    is_little_endian: bool
    inclusive: bool  # whether the length counts the tag and itself
    align: int


TLV_FORMATS = [
    TlvFormat(tag, length, little, inclusive, align)
    for tag, length in ((1, 1), (1, 2), (2, 2))
    for little, inclusive, align in product((False, True), (False, True), (1, 4))
    if (length == 2 or not little) and (tag == 2 or align == 1)
]
COMMON_FORMATS = TlvFormat(1, 1, False, False, 1), TlvFormat(2, 2, False, False, 1)


@jit_helper(boundscheck=True)
def _find_record_end(data: Array, start: int, end: int, tlv_format: TlvFormat) -> int:
    """Return the end of the record at `start`, before padding, or a value above `end` if it is invalid."""
    header = tlv_format.tag_size + tlv_format.length_size
    if start + header > end or read_integer(data, start, header, False) == 0:
        return end + 1
    size = read_integer(data, start + tlv_format.tag_size, tlv_format.length_size, tlv_format.is_little_endian)
    size += 0 if tlv_format.inclusive else header
    return start + size if size >= header else end + 1


@jit_helper
def _align_end(start: int, stop: int, tlv_format: TlvFormat) -> int:
    return stop + (start - stop) % tlv_format.align


@kernel(boundscheck=True)
def _count_records(data: Array, offsets: Array, tlv_format: TlvFormat, records: Array) -> None:
    """Set `records` (int32 [byte_count]) to the number of records from each byte to the end or to an end marker.

    `data` is uint8 [byte_count], and `offsets` is int64 [message_count + 1].
    """
    for message_index in range(len(offsets) - 1):
        end = last = offsets[message_index + 1]
        while last > offsets[message_index] and data[last - 1] == 0:
            last -= 1
        for start in range(end - 1, offsets[message_index] - 1, -1):
            stop = _align_end(start, _find_record_end(data, start, end, tlv_format), tlv_format)
            if stop == end or (stop == last - 1 and data[stop] == 0xFF):
                records[start] = 1
            elif stop < end and records[stop]:
                records[start] = records[stop] + 1


@kernel(boundscheck=True)
def _mark_records(
    data: Array, offsets: Array, start_offset: int, tlv_format: TlvFormat, records: Array, roles: Array
) -> None:
    """Fill `roles` (uint8 [byte_count]) for the sequence at `start_offset`, given `records` from `_count_records`."""
    header = tlv_format.tag_size + tlv_format.length_size
    for message_index in range(len(offsets) - 1):
        start, end = offsets[message_index] + start_offset, offsets[message_index + 1]
        if start >= end or not records[start]:
            continue
        while start < end:
            stop = _find_record_end(data, start, end, tlv_format)
            if stop > end or (data[start] == 0xFF and not records[start]):
                for index in range(start, min(start + 2, end)):  # the end mark, and its padding
                    roles[index] = VALUE
                break
            for index in range(start, stop):
                roles[index] = WITHIN
            roles[start], roles[start + tlv_format.tag_size] = TAG, LENGTH
            inner = start + header
            while inner < stop:
                inner = _align_end(inner, _find_record_end(data, inner, stop, tlv_format), tlv_format)
            if stop > start + header:
                roles[start + header] = VALUE
            nested = inner == stop and stop - start > 3 * header
            start = start + header if nested else _align_end(start, stop, tlv_format)


def count_records(messages: Messages, tlv_format: TlvFormat) -> np.ndarray:
    records = np.zeros(len(messages.data), np.int32)
    _count_records(messages.data, messages.offsets, tlv_format, records)
    return records


def assign_tlv_roles(messages: Messages) -> np.ndarray:
    """Return each byte's role in the TLV sequence that most messages of its direction have at a common offset."""
    roles = np.zeros(len(messages.data), np.uint8)
    for in_direction in messages.to_server, ~messages.to_server:
        direction_messages = messages.select_messages(np.flatnonzero(in_direction))
        if len(direction_messages) >= MIN_MESSAGES and (
            found := _find_sequence(direction_messages.select_messages(direction_messages.sample_indices(SAMPLE_SIZE)))
        ):
            roles[in_direction[messages.message_index]] = _compute_roles(direction_messages, *found)
    return roles


def _find_sequence(sample: Messages) -> tuple[int, TlvFormat] | None:
    message_counts = np.bincount(sample.position, minlength=MAX_START_OFFSET)[:MAX_START_OFFSET]
    best_score, best = 0.0, None
    for tlv_format in TLV_FORMATS:
        records = count_records(sample, tlv_format)
        sequence_counts = np.bincount(sample.position, records > 0, MAX_START_OFFSET)[:MAX_START_OFFSET]
        total = np.bincount(sample.position, records, MAX_START_OFFSET)[:MAX_START_OFFSET]
        fraction = sequence_counts / np.maximum(message_counts, 1)
        scores = np.where((fraction > 0.8) & (message_counts > len(sample) / 2), total * fraction**4, 0)
        for start_offset in np.argsort(-scores, kind="stable")[:3].tolist():
            if scores[start_offset] > best_score and _has_varied_records(
                sample, _compute_roles(sample, start_offset, tlv_format)
            ):
                best_score, best = scores[start_offset], (start_offset, tlv_format)
    return best


def _compute_roles(messages: Messages, start_offset: int, tlv_format: TlvFormat) -> np.ndarray:
    roles = np.zeros(len(messages.data), np.uint8)
    _mark_records(messages.data, messages.offsets, start_offset, tlv_format, count_records(messages, tlv_format), roles)
    return roles


def _has_varied_records(messages: Messages, roles: np.ndarray) -> bool:
    """Require several records of varying size: constant bytes and plain length fields also parse as TLV."""
    tags = messages.position[roles == TAG]
    return len(tags) > 1.5 * len(messages) and len(set(np.diff(tags).clip(0).tolist()) - {0}) >= 3
