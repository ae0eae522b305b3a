"""Compute lexical statistics of the names in DNS queries."""

import numpy as np

from sensord.capture.addresses import mix_hash
from sensord.capture.wire import read_be16, read_u8
from sensord.jit import Array, Record, jit_helper

# Sums over a connection's queries. The label of a name is its longest one. `zone_hash` is that of the last query.
NAME_STATISTICS = np.dtype(
    [(name, "f4") for name in ("name_length", "label_length", "label_count", "digit_fraction", "vowel_fraction")]
    + [(name, "f4") for name in ("class_change_fraction", "consonant_run", "label_position")]
    + [("zone_hash", "i4")]
    + [(f"{name}_count", "i2") for name in ("rare_type", "raw_type", "zone_change", "truncated", "query")]
)


def _build_class_table(*groups: bytes) -> np.ndarray:
    table = np.zeros(256, np.uint8)
    for number, group in enumerate(groups, 1):
        table[list(group)] = number
    return table


_CHARACTER_CLASS = _build_class_table(b"0123456789", bytes(range(65, 91)), bytes(range(97, 123)) + b"-_")
_VOWEL = _build_class_table(b"aeiouyAEIOUY-_")
_DIGIT = 1
_HEADER_BYTES = 12


@jit_helper
def add_query_name(query: Array, size: int, statistics: Record) -> int:
    """Add the name in `query`, a possibly truncated DNS query of `size` bytes, to `statistics`. Return its hash."""
    offset = longest_offset = _HEADER_BYTES
    label_count = max_length = labels_after_longest = name_hash = 0
    last = second_last = third_last = 0  # the last labels, each as its hash << 8 | its length
    while 0 < read_u8(query, offset) < 64:
        length, label_hash = read_u8(query, offset), 0
        labels_after_longest += 1
        if length > max_length:
            max_length, longest_offset, labels_after_longest = length, offset + 1, 0
        for position in range(offset + 1, offset + length + 1):
            label_hash = label_hash * 31 + (read_u8(query, position) | 32)
        last, second_last, third_last = label_hash << 8 | length, last, second_last
        name_hash = mix_hash(name_hash + last)
        offset, label_count = offset + length + 1, label_count + 1
    has_second_level_suffix = last & 255 == 2 and second_last & 255 <= 3 and label_count > 2  # as in example.co.uk
    zone = np.int32(mix_hash(mix_hash(last) + second_last * 3 + third_last * has_second_level_suffix) | 1)
    statistics.zone_change_count += statistics.query_count > 0 and zone != statistics.zone_hash
    statistics.zone_hash = zone
    statistics.query_count += 1
    statistics.name_length += (offset if offset < len(query) else max(offset, size - 5)) - 13
    statistics.truncated_count += offset >= len(query) and len(query) < size
    statistics.label_length += max_length
    statistics.label_count += label_count
    statistics.label_position += labels_after_longest
    query_type = read_be16(query, offset + 1)
    statistics.rare_type_count += query_type in (5, 10, 15, 16, 25, 255) or query_type >= 65280
    statistics.raw_type_count += query_type in (10, 25) or query_type >= 65280
    _add_label(query[longest_offset : longest_offset + max_length], statistics)
    return name_hash


@jit_helper(forceinline=True)
def _add_label(label: Array, statistics: Record) -> None:
    digit_count = vowel_count = change_count = run_length = max_run_length = 0
    for offset in range(len(label)):
        digit_count += _CHARACTER_CLASS[label[offset]] == _DIGIT
        vowel_count += _VOWEL[label[offset]] != 0
        change_count += offset > 0 and _CHARACTER_CLASS[label[offset]] != _CHARACTER_CLASS[label[offset - 1]]
        run_length = 0 if _VOWEL[label[offset]] else run_length + 1
        max_run_length = max(max_run_length, run_length)
    size = max(len(label), 1)
    statistics.digit_fraction += digit_count / size
    statistics.vowel_fraction += vowel_count / size
    statistics.class_change_fraction += change_count / size
    statistics.consonant_run += max_run_length
