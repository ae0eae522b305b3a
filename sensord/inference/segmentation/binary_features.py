"""Compute the network's features of each byte of binary messages. Each is a mask, or has values from 0 to 255."""

from collections.abc import Iterator

import numpy as np

from sensord.inference.messages import Messages
from sensord.inference.segmentation import tlv
from sensord.inference.segmentation.network import scale_counts
from sensord.inference.segmentation.statistics import Groups, count_run_prefix, count_run_suffix, is_printable

MIN_GROUP_SIZE = 5  # statistics of a smaller group of aligned bytes are unreliable


def compute_byte_features(messages: Messages, strings: np.ndarray) -> Iterator[np.ndarray]:
    """`strings` is from `find_strings`."""
    remaining = messages.lengths[messages.message_index] - messages.position
    after_string = count_run_prefix(~strings, messages.position == 0)
    yield from _compute_local_features(messages, remaining, strings, after_string)
    yield from _compute_column_features(messages, remaining, after_string)
    yield from _compute_repetition_features(messages)


def find_strings(messages: Messages) -> np.ndarray:
    """Return a mask of the bytes in strings: single-byte, two-byte, or length-prefixed labels."""
    data, is_first = messages.data, messages.position == 0
    is_narrow = is_printable(data)
    left = count_run_suffix(is_narrow, is_first)
    counts = ~is_narrow & (data > 0) & (np.roll(left, -1) == data)
    follows_label = np.zeros(len(data) + 1, bool)
    follows_label[(np.flatnonzero(counts) + data[counts] + 1).clip(max=len(data))] = True
    leads_label = counts & counts[(np.arange(len(data)) + data + 1).clip(max=len(data) - 1)]
    is_narrow |= leads_label | (counts & follows_label[:-1])
    is_wide = is_narrow & (np.roll(data, -1) == 0)
    is_wide |= np.roll(is_wide, 1)
    return _is_in_run(is_narrow, is_first, 5) | _is_in_run(is_wide, is_first, 8)


def _is_in_run(inside: np.ndarray, is_first: np.ndarray, min_length: int) -> np.ndarray:
    return count_run_prefix(inside, is_first) + count_run_suffix(inside, is_first) > min_length


def _compute_local_features(
    messages: Messages, remaining: np.ndarray, strings: np.ndarray, after_string: np.ndarray
) -> Iterator[np.ndarray]:
    data, offset, is_first, is_zero = messages.data, messages.position, messages.position == 0, messages.data == 0
    yield from (data, scale_counts(data), strings, messages.to_server[messages.message_index])
    for distance in offset, remaining, after_string:
        yield scale_counts(distance)
        yield from ((distance & mask) == 0 for mask in (1, 3))
    yield from ((offset & 3) == 2, (offset & 7) == 0)
    for inside in is_zero, strings:
        yield from (scale_counts(count_run(inside, is_first)) for count_run in (count_run_prefix, count_run_suffix))
    yield scale_counts(np.abs(data.astype(np.int16) - np.roll(data, 1)))
    yield data == np.roll(data, 4)
    # A byte may be the size of the rest of the message, or of the string after it.
    yield (remaining - data >= 1) & (remaining - data <= 4) & ~is_zero
    yield (data == remaining - 1) & ~is_zero
    yield (data > 2) & (data == np.roll(count_run_suffix(is_printable(data), is_first), -1))
    for tlv_format in tlv.COMMON_FORMATS:
        yield 2 * scale_counts(tlv.count_records(messages, tlv_format)).astype(np.int16)
    for is_edge in is_zero & ~np.roll(is_zero, -1), ~is_zero & np.roll(is_zero, -1):
        # A protocol with aligned integers has the same zero pattern every four bytes.
        rates = np.bincount(offset & 3, is_edge) / np.bincount(offset & 3)
        yield (64 * rates / (is_edge.mean() + 0.002))[offset & 3]
    zero_fractions = np.bincount(messages.message_index, is_zero) / messages.lengths
    yield 127 + 250 * (
        Groups(messages.message_index * 4 + (offset & 3)).compute_means(is_zero)
        - zero_fractions[messages.message_index]
    )


def _compute_column_features(
    messages: Messages, remaining: np.ndarray, after_string: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield statistics of aligned bytes across messages, aligned by start, by length and direction, and by end."""
    data, offset, message_index = messages.data, messages.position, messages.message_index
    shapes = (messages.lengths * 2 + messages.to_server)[message_index]
    by_start = Groups(np.where(after_string > offset, offset + (1 << 16), after_string))  # or by a string's end
    for column in by_start, Groups(shapes << 16 | offset), Groups(remaining):
        same = column.split_groups(data)
        size, entropy = column.size, column.compute_entropies(same)
        yield scale_counts(size)
        yield 254 * entropy / np.log2(size.clip(2, 256))
        yield (size >= MIN_GROUP_SIZE) & (same.size == size)
        yield 254 * column.compute_means(data == 0)
        if column is by_start:
            yield from _compute_dependence_features(messages, column, same, entropy)
    for previous in _find_previous_messages(messages):
        earlier = previous[message_index]
        is_comparable = (offset < messages.lengths[earlier]) & (earlier != message_index)
        step = data - data[np.where(is_comparable, messages.offsets[earlier] + offset, 0)]
        is_changed = is_comparable & (step != 0)
        change_rate = by_start.compute_means(is_changed)
        yield 254 * np.sqrt(change_rate)
        yield 254 * by_start.compute_means(is_changed & (step < 4)) / (change_rate + 0.01)
        either_rate = by_start.compute_means(is_changed | np.roll(is_changed, 1))
        yield 254 * by_start.compute_means(is_changed & np.roll(is_changed, 1)) / (either_rate + 0.002)


def _compute_dependence_features(
    messages: Messages, column: Groups, same: Groups, entropy: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield how the values of each `column` depend on the previous byte, the length, the direction and the flow."""
    data, message_index = messages.data, messages.message_index
    yield from (40 * entropy, 254 * same.size / column.size, column.compute_means(data))
    shared = entropy + np.roll(entropy, 1) - column.compute_entropies(same.split_groups(np.roll(data, 1)))
    yield 254 * shared / (np.minimum(entropy, np.roll(entropy, 1)) + 0.05)
    length_gaps = (messages.lengths[message_index] - data) & 255
    yield 254 * (1 - (column.compute_entropies(column.split_groups(length_gaps)) + 0.05) / (entropy + 0.05))
    for condition in messages.to_server, Groups(messages.flow).group_ids:
        values = condition[message_index]
        joint, marginal = (column.compute_entropies(groups.split_groups(values)) for groups in (same, column))
        yield 254 * (entropy + marginal - joint) / (entropy + 0.05)


def _find_previous_messages(messages: Messages) -> Iterator[np.ndarray]:
    """Yield the index of the previous message of each message's direction, then of its flow in either direction."""
    for order in np.lexsort((messages.flow, messages.to_server)), np.argsort(messages.flow, kind="stable"):
        previous = np.arange(len(messages))
        previous[order[1:]] = order[:-1]
        yield previous


def _compute_repetition_features(messages: Messages) -> Iterator[np.ndarray]:
    """Yield branching entropies and n-gram recurrence counts, both of which indicate field boundaries."""
    data = messages.data.astype(np.int64)
    pair = data << 8 | np.roll(data, -1)
    pairs, quad = Groups(pair), pair << 16 | np.roll(pair, -2)
    scale = 254 / np.log2(pairs.size.clip(2, 256))
    yield np.roll(pairs.compute_entropies(pairs.split_groups(np.roll(data, -2))) * scale, 2)
    yield pairs.compute_entropies(pairs.split_groups(np.roll(data, 1))) * scale
    for gram, groups in (pair, pairs), (quad, Groups(quad)):
        yield 40 * groups.compute_entropies(groups.split_groups(messages.position)) * (gram != 0)
        yield scale_counts(groups.split_groups(messages.message_index).size - 1) * (gram != 0)
