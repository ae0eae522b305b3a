"""Select the records that may contain an indicator, in one pass over their text and without a false negative.

A fingerprint hashes a text from right to left. It ignores what normalization may change: letter case, punctuation, and
the digits of ":80". Every suffix after a dot or a slash is looked up, which covers parent domains and URL schemes.
"""

from string import ascii_lowercase

import numpy as np
import polars as pl

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.heap import ITEM_SEPARATOR
from sensord.analyzers.schema import RecordType
from sensord.capture.addresses import mix_hash
from sensord.jit import Array, jit_helper, kernel

_BITMAP_BITS = 1 << 24
_DOT, _SLASH, _COLON = b"./:"
_NO_COLUMN = -1
_SYMBOLS = np.array([f"{ascii_lowercase}12345679".find(chr(byte).lower()) + 1 for byte in range(128)] + [0] * 128)


class CandidateFilter:
    """The fingerprints of the normalized indicators `keys`."""

    def __init__(self, keys: pl.Series) -> None:
        text = np.frombuffer(bytearray(keys.str.join(chr(ITEM_SEPARATOR)).item(), "utf-8"), np.uint8)
        self._fingerprints = np.empty(np.count_nonzero(text == ITEM_SEPARATOR) + 1, np.int64)
        self._bitmap = np.zeros(_BITMAP_BITS // 8, np.uint8)
        _compute_fingerprints(text, self._fingerprints, self._bitmap)
        self._fingerprints.sort()
        self.flag_rows(RecordBatch.from_dicts(RecordType("example", []), []), "uid")  # loads the kernel before capture

    def flag_rows(self, batch: RecordBatch, column: str, prefix_column: str = "", has_port: bool = False) -> np.ndarray:
        """Return whether `column` may match in each row, alone or after `prefix_column`.

        With `has_port`, only the text before the first colon counts.
        """
        word_indices, is_candidate = batch.record_type.word_indices, np.empty(len(batch), bool)
        columns = word_indices[column], word_indices.get(prefix_column, _NO_COLUMN)
        text = np.require(batch.text, requirements=["C", "W"])
        _flag_rows(batch.words, columns, has_port, text, self._bitmap, self._fingerprints, is_candidate)
        return is_candidate


@jit_helper(forceinline=True)
def _extend_hash(state: int, byte: int) -> int:
    symbol = _SYMBOLS[byte]
    return np.int64((np.uint64(state) + np.uint64(symbol)) * np.uint64(0x2545F4914F6CDD1D)) if symbol else state  # type: ignore[return-value]


@kernel
def _compute_fingerprints(text: Array, fingerprints: Array, bitmap: Array) -> None:
    """Write the fingerprint of each item of `text` (uint8) to `fingerprints` (int64), and set its bit in `bitmap`."""
    state = count = 0
    for index in range(len(text) - 1, -2, -1):
        if index >= 0 and text[index] != ITEM_SEPARATOR:
            state = _extend_hash(state, text[index])
            continue
        fingerprints[count] = fingerprint = mix_hash(state)
        bitmap[(fingerprint & _BITMAP_BITS - 1) >> 3] |= 1 << (fingerprint & 7)
        state, count = 0, count + 1


@jit_helper
def _is_listed(bitmap: Array, fingerprints: Array, state: int) -> bool:
    fingerprint, index, count = mix_hash(state), 0, len(fingerprints)
    if not bitmap[(fingerprint & _BITMAP_BITS - 1) >> 3] >> (fingerprint & 7) & 1:
        return False
    while count > 1:
        index += (count >> 1) * (fingerprints[index + (count >> 1)] <= fingerprint)
        count -= count >> 1
    return fingerprints[index] == fingerprint


@kernel
def _flag_rows(
    words: Array,
    columns: tuple[int, int],
    has_port: bool,
    text: Array,
    bitmap: Array,
    fingerprints: Array,
    is_candidate: Array,
) -> None:
    """Set `is_candidate` (bool [n]) for the TEXT fields `columns` of `words` (int64 [n, word_count]).

    A text with a non-ASCII byte is always a candidate, since its lower case may be ASCII.
    """
    for row in range(len(words)):
        state, is_match = 0, False
        for column in columns:
            if column == _NO_COLUMN or words[row, column] < 0:
                continue
            start = words[row, column] & 0xFFFFFFFF
            for index in range(start + (words[row, column] >> 32) - 1, start - 1, -1):
                byte = text[np.uint64(index)]
                if byte in (_DOT, _SLASH, ITEM_SEPARATOR) or byte >= 128:
                    is_match |= byte >= 128 or _is_listed(bitmap, fingerprints, state)
                state = 0 if byte == ITEM_SEPARATOR or (has_port and byte == _COLON) else _extend_hash(state, byte)
            is_match |= _is_listed(bitmap, fingerprints, state)
        is_candidate[row] = is_match
