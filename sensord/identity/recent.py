"""A ring of the latest records of one type, in which those of an address pair can be found.

An entry is the position of its bucket's previous entry, then the words of its row. A word is a byte count and that many
bytes; a TEXT is its length as a word, then its bytes. A position counts all bytes that were ever added, from 1.
"""

from collections.abc import Sequence

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.schema import MISSING, RecordType
from sensord.capture.addresses import mix_hash
from sensord.jit import Array, get_bit_length, jit_helper, kernel, prefetch_element
from sensord.jit.byte_arrays import copy_bytes, load_word, store_word

MAX_TEXT_BYTES = 2048  # of one value; a longer one is stored as missing
_MAX_WORD_BYTES = 9
_BYTES_PER_BUCKET = 256
_INITIAL_ROWS = 64  # of the result of a search, which is repeated if it has more


class RecentRecords:
    """Stores the implicit columns and `column_names` of the rows of `source_type`, in about `size` bytes."""

    def __init__(self, source_type: RecordType, column_names: Sequence[str], size: int) -> None:
        columns = [source_type.get_column(name) for name in column_names]
        self._record_type = record_type = RecordType(source_type.path, columns)
        # For each stored word: its index in a source row, its index in a result row, and whether it is TEXT.
        text_fields = {column.field for column in columns if column.is_text}
        self._layout = np.array(
            [
                (source_type.word_indices[name] + half, record_type.word_indices[name] + half, name in text_fields)
                for name in record_type.dtype.names or ()
                for half in range(record_type.dtype[name].itemsize // 8)
                if name not in ("next", "uid")
            ]
        )
        self._address_words = np.array([record_type.word_indices[name] for name in ("orig_h", "resp_h")])
        # An entry starts within the first `_capacity` bytes of the ring, and may end after them.
        max_entry_bytes = _MAX_WORD_BYTES * (len(self._layout) + 1) + MAX_TEXT_BYTES * len(text_fields)
        self._capacity, self._end = max(size, 2 * max_entry_bytes), 1
        self._ring = np.empty(self._capacity + max_entry_bytes, np.uint8)
        self._buckets = np.zeros(1 << (self._capacity // _BYTES_PER_BUCKET).bit_length(), np.int64)

    def add_records(self, batch: RecordBatch) -> None:
        text = batch.text if batch.text.flags.carray else batch.text.copy()
        ring = self._ring, self._capacity, self._end, self._buckets
        self._end = _append_rows(*ring, self._layout, self._address_words, batch.words, text)

    def find_records(self, pairs: np.ndarray) -> RecordBatch | None:
        """Return the rows between `pairs` (int64 [n, 4]: two addresses), in either direction, oldest first.

        The result has no `uid`, and is valid until the next `add_records`.
        """
        if self._end == 1:
            return None
        ring, row_count = (self._ring, self._capacity, self._end, self._buckets), _INITIAL_ROWS
        while True:
            words = np.full((row_count + 1, self._record_type.dtype.itemsize // 8), MISSING)
            row_count = _find_rows(*ring, self._layout, self._address_words, pairs, words)
            if row_count < len(words):
                break
        if not row_count:
            return None
        order = np.unique(words[:row_count, 0], return_index=True)[1]
        return RecordBatch(self._record_type, np.frombuffer(words[order], self._record_type.dtype), self._ring)


@jit_helper(forceinline=True)
def _hash_pair(words: Array, first: int, second: int) -> int:
    """Return a symmetric 64-bit hash of the addresses that start at the indices `first` and `second` of `words`."""
    return mix_hash(mix_hash(words[first]) ^ words[first + 1]) + mix_hash(mix_hash(words[second]) ^ words[second + 1])


@jit_helper(forceinline=True)
def _write_word(ring: Array, offset: int, value: int) -> int:
    """Write `value` at `offset`, in 1 byte if it is MISSING. Return the end offset."""
    byte_count = get_bit_length(value + 1) + 7 >> 3 if value >= MISSING else 8
    ring[np.uint64(offset)] = byte_count
    store_word(ring, offset + 1, value + 1)
    return offset + 1 + byte_count


@jit_helper(forceinline=True)
def _read_word(ring: Array, offset: int) -> tuple[int, int]:
    """Return the value at `offset` and its end offset."""
    byte_count = np.int64(ring[offset])
    mask = (1 << 8 * byte_count) - 1 if byte_count < 8 else -1
    return (load_word(ring, offset + 1) & mask) - 1, offset + 1 + byte_count  # type: ignore[return-value]


@kernel
def _append_rows(
    ring: Array, capacity: int, end: int, buckets: Array, layout: Array, address_words: Array, rows: Array, text: Array
) -> int:
    """Append `rows` (int64 [n, word_count]) and their `text` (uint8) at position `end` of `ring`. Return the new end.

    `buckets` (int64) holds the latest position for each hash of an address pair. `layout` is int64 [word, 3].
    """
    offset = end % capacity
    for index, row in enumerate(rows):
        upcoming = rows[min(index + 4, len(rows) - 1)]
        prefetch_element(buckets, _hash_pair(upcoming, address_words[0], address_words[1]) & len(buckets) - 1)
        bucket, start = _hash_pair(row, address_words[0], address_words[1]) & len(buckets) - 1, offset
        offset = _write_word(ring, offset, buckets[bucket])
        for word in range(len(layout)):
            value = row[np.uint64(layout[word, 0])]
            if layout[word, 2]:
                length = value >> 32 if value >> 32 <= MAX_TEXT_BYTES else MISSING
                offset = _write_word(ring, offset, length)
                copy_bytes(ring, offset, text, value & 0xFFFFFFFF, length)
                offset += max(length, 0)
            else:
                offset = _write_word(ring, offset, value)
        buckets[bucket], end = end, end + min(offset, capacity) - start
        offset *= offset < capacity
    return end


@kernel
def _find_rows(
    ring: Array, capacity: int, end: int, buckets: Array, layout: Array, address_words: Array, pairs: Array, rows: Array
) -> int:
    """Write the intact entries of `pairs` (int64 [n, 4]) to `rows` (int64), each with its position as its first word.

    Return their count. They have all been written if it is less than `len(rows)`.
    """
    count = 0
    for pair in pairs:
        pair_hash = _hash_pair(pair, 0, 2)
        position = buckets[pair_hash & len(buckets) - 1]
        while position > max(end + _MAX_WORD_BYTES - capacity, 0):  # `_write_word` may overwrite bytes after the end
            row = rows[min(count, len(rows) - 1)]
            row[0] = position
            position, offset = _read_word(ring, position % capacity)
            for word in range(len(layout)):
                value, offset = _read_word(ring, offset)
                if layout[word, 2] and value >= 0:
                    value, offset = value << 32 | offset, offset + value
                row[layout[word, 1]] = value
            count += _hash_pair(row, address_words[0], address_words[1]) == pair_hash
    return count
