"""Move the emitted rows of a pool, with their texts, into a `RecordBatch`."""

from string import ascii_letters, digits

import numpy as np

from sensord.analyzers.batches import ESCAPED, ESCAPED_ITEMS, MAX_ESCAPED_BYTES, RAW, RecordBatch, copy_escaped
from sensord.analyzers.heap import free_block
from sensord.analyzers.rows import DISCARDED_LIST, EMITTED_LIST, FREE_LIST, MAX_ROWS, OVERFLOW, UNUSED, create_row_pool
from sensord.analyzers.schema import MISSING, RecordType
from sensord.jit import Array, kernel, prefetch_element

_UID_DIGITS = np.frombuffer((digits + ascii_letters).encode(), np.uint8)
_UID_BYTES = 12
_ORDINAL_MASK = (1 << 31) - 1
_SPARE_TEXT_BYTES = 1 << 14  # for labels
_NEXT, _SEQUENCE, _UID, _CONNECTION_ID = 0, 1, 3, 10  # word indices in every `RecordType.dtype`


class RowCollector:
    """Owns the row pool of `record_type`."""

    def __init__(self, record_type: RecordType, heap: np.ndarray, capacity: int = MAX_ROWS) -> None:
        self.record_type, self.rows, self._heap = record_type, create_row_pool(record_type, capacity), heap
        self._words = self.rows.view(np.int64).reshape(len(self.rows), -1)
        self._text_columns = np.array(
            [
                (
                    record_type.word_indices[column.field],
                    RAW if column.zeek_type == "bytes" else ESCAPED_ITEMS if column.item_type else ESCAPED,
                )
                for column in record_type.columns
                if column.is_text
            ]
        )

    @property
    def dropped_row_count(self) -> int:
        return int(self._words[OVERFLOW, _SEQUENCE])

    def collect_batch(self) -> RecordBatch | None:
        """Return the emitted rows in `sequence` order, or None if there are none. Free them and the discarded rows."""
        words = self._words
        if not words[EMITTED_LIST, _NEXT] and not words[DISCARDED_LIST, _NEXT]:
            return None
        indices, keys = np.empty((2, words[UNUSED, _NEXT]), np.int64)
        row_count, text_bytes = _list_emitted_rows(words, self._text_columns, indices, keys)
        keys = keys[:row_count]
        keys.sort()
        rows, text = np.empty((row_count, words.shape[1]), np.int64), np.empty(text_bytes + _SPARE_TEXT_BYTES, np.uint8)
        text_bytes = _move_rows(words, self._text_columns, self._heap, indices, keys, rows, text)
        if not row_count:
            return None
        return RecordBatch(self.record_type, np.frombuffer(rows, self.record_type.dtype), text[:text_bytes], text)


@kernel
def _list_emitted_rows(words: Array, text_columns: Array, indices: Array, keys: Array) -> tuple[int, int]:
    """Write the emitted rows, newest first, to `indices` (int64). Return their count and a bound on their text bytes.

    `words` is the pool as int64 [row_count, word_count]. `text_columns` is int64 [n, 2]: word index, escape mode.
    `keys` (int64) receives sort keys: a row's `sequence`, then the complement of its position in `indices`.
    """
    row_count, text_bytes, index = 0, 0, words[EMITTED_LIST, _NEXT]
    while index:
        for word in range(0, words.shape[1], 8):
            prefetch_element(words, words[index, _NEXT] * words.shape[1] + word)
        indices[row_count], keys[row_count] = index, words[index, _SEQUENCE] << 31 | ~row_count & _ORDINAL_MASK
        for column in range(len(text_columns)):
            length = max(words[index, text_columns[column, 0]] >> 32, 0)
            text_bytes += length if text_columns[column, 1] == RAW else length * MAX_ESCAPED_BYTES
        row_count, index = row_count + 1, words[index, _NEXT]
    return row_count, text_bytes + row_count * _UID_BYTES


@kernel
def _move_rows(
    words: Array, text_columns: Array, heap: Array, indices: Array, keys: Array, output: Array, text: Array
) -> int:
    """Copy rows in the order of `keys` to `output` (int64 [len(keys), word_count]), and their texts to `text` (uint8).

    Free the emitted and discarded rows. Return the number of bytes written to `text`.
    """
    size = 0
    for output_index in range(len(keys)):
        upcoming = words[np.uint64(indices[~keys[min(output_index + 3, len(keys) - 1)] & _ORDINAL_MASK])]
        index = indices[~keys[output_index] & _ORDINAL_MASK]
        source, row = words[np.uint64(index)], output[output_index]
        for word in range(len(row)):
            row[word] = source[word]
        row[_NEXT] = 0
        for column in range(len(text_columns)):
            position = np.uint64(text_columns[column, 0])
            offset, length = source[position] & 0xFFFFFFFF, source[position] >> 32
            prefetch_element(heap, upcoming[position] & 0xFFFFFFFF * (upcoming[position] > 0))
            if length >= 0:
                end = copy_escaped(text, size, heap, offset, length, text_columns[column, 1])
                row[position], size = end - size << 32 | size, end
                free_block(heap, offset, length)
            else:
                row[position] = MISSING  # also if it is LOST
        text[size], rest = ord("C"), np.uint64(row[_CONNECTION_ID])
        for digit in range(size + _UID_BYTES - 1, size, -1):
            text[np.uint64(digit)], rest = _UID_DIGITS[rest % np.uint64(62)], rest // np.uint64(62)
        row[_UID], size = _UID_BYTES << 32 | size, size + _UID_BYTES
        source[_NEXT], words[FREE_LIST, _NEXT] = words[FREE_LIST, _NEXT], index
    words[EMITTED_LIST, _NEXT] = 0
    while words[DISCARDED_LIST, _NEXT]:
        index = words[DISCARDED_LIST, _NEXT]
        words[DISCARDED_LIST, _NEXT] = words[index, _NEXT]
        for column in range(len(text_columns)):
            value = words[index, text_columns[column, 0]]
            free_block(heap, value & 0xFFFFFFFF, value >> 32)
        words[index, _NEXT], words[FREE_LIST, _NEXT] = words[FREE_LIST, _NEXT], index
    return size
