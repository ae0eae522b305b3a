"""Registered domains, their popularity, and the character model of generated names.

A name table is a sorted int64 array. Each entry is the hash of a name, with flags in its lowest 8 bits.
"""

from typing import NamedTuple

import numpy as np

from sensord.capture.addresses import mix_hash
from sensord.jit import Array, jit_helper, kernel

FLAG_MASK = 0xFF
SUFFIX, WILDCARD, EXCEPTION, SHARED_HOSTING, DYNAMIC_DNS = (1 << bit for bit in range(5))  # in `suffixes`
IN_TRANCO, IN_CRUX, IN_TOP_LIST, ADDRESS_LOOKUP = (1 << bit for bit in range(4))  # in `domains`
NGRAM_BUCKETS = 1 << 15
MAX_LABEL_BYTES = 63
NAME_WEIGHT_COUNT = NGRAM_BUCKETS + MAX_LABEL_BYTES + 1  # the n-grams' weights, then a bias for each label length
_DOT, _COLON, _NEWLINE, _BRACKET = b".:\n["


class NameTables(NamedTuple):
    suffixes: np.ndarray
    domains: np.ndarray
    weights: np.ndarray  # float32 [NAME_WEIGHT_COUNT]


@jit_helper(forceinline=True)
def to_lower_case(byte: int) -> int:
    return byte + 32 if 65 <= byte <= 90 else byte + 0


@jit_helper(forceinline=True)
def _extend_hash(state: int, byte: int) -> int:
    return (state ^ to_lower_case(byte)) * 0x100000001B3 + 1


@jit_helper
def hash_name(text: Array, start: int, end: int) -> int:
    """Return the case-insensitive hash of `text[start:end]` (uint8), with the flag bits cleared."""
    state = 0
    for index in range(end - 1, start - 1, -1):
        state = _extend_hash(state, text[index])
    return mix_hash(state) & ~FLAG_MASK


@jit_helper
def find_flags(table: Array, name_hash: int) -> int:
    """Return the flags of `name_hash` in the name table `table`, or 0 if it is absent."""
    low, high = 0, len(table)
    while low < high:
        middle = (low + high) >> 1
        if table[middle] < name_hash:
            low = middle + 1
        else:
            high = middle
    return table[low] & FLAG_MASK if low < len(table) and table[low] & ~FLAG_MASK == name_hash else 0


@jit_helper
def find_host_end(text: Array, start: int, end: int) -> int:
    """Return the end of the name in `text[start:end]` without a port or final dot, or `start` for an address."""
    for index in range(start, end):
        if text[index] == _COLON:
            end = index
            break
    if end > start and text[end - 1] == _DOT:
        end -= 1
    if end <= start or text[start] == _BRACKET:
        return start
    for index in range(start, end):
        if text[index] != _DOT and not 48 <= text[index] <= 57:
            return end
    return start


@jit_helper
def find_registered_domain(suffixes: Array, text: Array, start: int, end: int) -> tuple[int, int]:
    """Return the start of the registered domain of `text[start:end]`, and its suffix's flags (0 if not public)."""
    state = suffix_flags = parent_flags = 0
    domain_start, is_after_suffix = start, True
    for index in range(end - 1, start - 1, -1):
        state = _extend_hash(state, text[index])
        if index > start and text[index - 1] != _DOT:
            continue
        flags = find_flags(suffixes, mix_hash(state) & ~FLAG_MASK)
        if parent_flags & WILDCARD and not flags & EXCEPTION:
            flags |= SUFFIX | parent_flags & SHARED_HOSTING
        if flags & (SUFFIX | WILDCARD) and index > start:
            suffix_flags, is_after_suffix = flags, True
        elif is_after_suffix:
            domain_start, is_after_suffix = index, False
        parent_flags = flags
    return (domain_start, suffix_flags) if suffix_flags else (start, 0)


@jit_helper(forceinline=True)
def _get_ngram_bucket(window: int, length: int) -> int:
    return mix_hash(window & (1 << 8 * length) - 1 | length << 40) & NGRAM_BUCKETS - 1


@jit_helper
def score_label(weights: Array, text: Array, start: int, end: int) -> float:
    """Return the log-odds that the first label of `text[start:end]` is generated."""
    window, total, length = _DOT, 0.0, 0
    while True:
        is_end = start + length >= end or text[start + length] == _DOT or length == MAX_LABEL_BYTES
        window = window << 8 | (_DOT if is_end else to_lower_case(text[start + length]))
        for ngram_length in range(1, 4):
            total += weights[_get_ngram_bucket(window, ngram_length)]
        if is_end:
            return total + weights[NGRAM_BUCKETS + length]
        length += 1


@kernel
def list_weight_indices(label: Array, indices: Array) -> None:
    """Write the weights that `score_label` sums for `label` (uint8 [n]) to `indices` (int64 [3 * n + 4])."""
    window = _DOT
    for index in range(len(label) + 1):
        window = window << 8 | (_DOT if index == len(label) else to_lower_case(label[index]))
        for ngram_length in range(1, 4):
            indices[3 * index + ngram_length - 1] = _get_ngram_bucket(window, ngram_length)
    indices[-1] = NGRAM_BUCKETS + len(label)


@kernel
def hash_lines(suffixes: Array, text: Array, hashes: Array) -> None:
    """Hash the registered domain of each line of `text` (uint8) into `hashes` (int64 [line_count]).

    With an empty name table `suffixes`, the whole line is hashed.
    """
    start = row = 0
    for end in range(len(text)):
        if text[end] == _NEWLINE:
            hashes[row] = hash_name(text, find_registered_domain(suffixes, text, start, end)[0], end)
            start, row = end + 1, row + 1
