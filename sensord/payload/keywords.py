"""Find a model's keywords in a payload.

A keyword is an n-gram of NGRAM_BYTES bytes of a request, after case folding, URL decoding and removal of NUL bytes
(which also decodes ASCII in UTF-16).
"""

from collections.abc import Mapping, Sequence

import numpy as np

from sensord.errors import SensordError
from sensord.jit import Array, jit_helper, kernel
from sensord.schema.features import KEYWORD_FAMILIES

NGRAM_BYTES = 6
MAX_KEYWORDS = 128  # for each family; two share each of the 64 bits that a connection has for them
SEARCHED_BYTES = 512
_NGRAM_MASK = (1 << 8 * NGRAM_BYTES) - 1
_TABLE_BITS = 13

_FOLDED = np.frombuffer(bytes(range(256)).lower().replace(b"+", b" "), np.uint8)
_HEX = np.array([int(chr(byte), 16) if chr(byte) in "0123456789abcdefABCDEF" else -1 for byte in range(256)], np.int8)


def build_keyword_table(keywords: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Return a hash table of `keywords` (hexadecimal, by family). An entry is `ngram << 8 | bit_index`.

    Without keywords, the table has length 0.
    """
    table = np.zeros(1 << _TABLE_BITS if any(keywords.values()) else 0, np.int64)
    for family_index, family in enumerate(KEYWORD_FAMILIES):
        ngrams = [int(keyword, 16) for keyword in keywords.get(family, ())]
        if len(ngrams) > MAX_KEYWORDS or not all(0 < ngram <= _NGRAM_MASK for ngram in ngrams):
            raise SensordError(
                f"a model may have {MAX_KEYWORDS} keywords of {NGRAM_BYTES} bytes for {family}; train it again"
            )
        for keyword_index, ngram in enumerate(ngrams):
            bucket = _hash_ngram.py_func(ngram)
            while table[bucket]:
                bucket = (bucket + 1) % len(table)
            table[bucket] = ngram << 8 | family_index * 64 + keyword_index % 64
    return table


@jit_helper(forceinline=True)
def _hash_ngram(ngram: int) -> int:
    return ngram * 0x2545F4914F6CDD1D >> 64 - _TABLE_BITS & (1 << _TABLE_BITS) - 1


@jit_helper(forceinline=True)
def read_normalized_byte(message: Array, offset: int) -> tuple[int, int]:
    """Return the normalised byte at `offset`, and the next offset."""
    byte = np.int64(message[np.uint64(offset)])
    if byte == 37 and offset + 2 < len(message) and _HEX[message[offset + 1]] >= 0 and _HEX[message[offset + 2]] >= 0:
        return _FOLDED[_HEX[message[offset + 1]] << 4 | _HEX[message[offset + 2]]], offset + 3
    return _FOLDED[np.uint64(byte)], offset + 1


@jit_helper
def find_keywords(table: Array, message: Array, match_masks: Array) -> None:
    """Set a bit in `match_masks` (int64 [family_count]) for each keyword of `table` in `message` (uint8)."""
    offset = ngram = 0
    while len(table) and offset < min(len(message), SEARCHED_BYTES):
        character, offset = read_normalized_byte(message, offset)
        ngram = (ngram << 8 | character) & _NGRAM_MASK if character else ngram
        bucket = _hash_ngram(ngram)
        while table[np.uint64(bucket)]:
            if table[bucket] >> 8 == ngram:
                match_masks[table[bucket] >> 6 & 3] |= 1 << (table[bucket] & 63)
            bucket = bucket + 1 & len(table) - 1


@kernel
def list_ngrams(message: Array, ngrams: Array) -> int:
    """Write the candidate keywords of `message` (uint8) to `ngrams` (int64), and return their count."""
    offset = ngram = count = 0
    while offset < min(len(message), SEARCHED_BYTES):
        character, offset = read_normalized_byte(message, offset)
        if character:
            ngram = (ngram << 8 | character) & _NGRAM_MASK
            ngrams[count] = ngram
            count += ngram >> 8 * (NGRAM_BYTES - 1) != 0
    return count
