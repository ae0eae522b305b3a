"""Split lines of TSV or JSON into cells, without copying them.

A line's cells are written to `spans` (int64 [MAX_SPANS, 4]). Row c is the first value of column c: its START and END
offsets in the line (both 0 if it has none), the row of its NEXT value, and the row of its LAST one (0 if a JSON array
is empty). Column 0 receives all undeclared cells. The further values of JSON arrays follow the columns.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from sensord.capture.wire import read_integer
from sensord.jit import Array, count_trailing_zeros, jit_helper, kernel
from sensord.jit.byte_arrays import search_range

START, END, NEXT, LAST = range(4)
IGNORED = 0  # a column
MAX_SPANS, MAX_DEPTH = 4096, 64
_PARENTS = MAX_SPANS - MAX_DEPTH - 1  # the rows of `spans` from here on are the stack of JSON objects
_KEY_BUCKETS = 1024
_EACH_BYTE = np.uint64(0x0101010101010101)
_NEWLINE, _SPACE, _HASH, _QUOTE, _BACKSLASH, _COMMA, _COLON, _OPEN, _CLOSE = b'\n #"\\,:{}'
_RETURN, _OPEN_ARRAY, _CLOSE_ARRAY, _NULL = b"\r[]n"


def create_spans() -> np.ndarray:
    return np.zeros((MAX_SPANS, 4), np.int64)


def split_lines(block: bytes) -> Iterator[bytes | np.ndarray]:
    """Yield each `#` line of `block` as bytes, and each run of other lines as int64 [line, 2]: start, end offset.

    Lines are trimmed, and empty ones are omitted.
    """
    data = np.frombuffer(block, np.uint8)
    lines = np.empty((np.count_nonzero(data == _NEWLINE), 2), np.int64)
    lines = lines[: _find_lines(data, lines)]
    first = 0
    for index in np.flatnonzero(data[lines[:, 0]] == _HASH).tolist():
        if index > first:
            yield lines[first:index]
        yield block[lines[index, 0] : lines[index, 1]]
        first = index + 1
    if first < len(lines):
        yield lines[first:]


@kernel
def _find_lines(data: Array, lines: Array) -> int:
    """Write the bounds of the non-empty lines of `data` (uint8) to `lines` (int64 [newline, 2]). Return their count."""
    count, newline = 0, -1
    for _ in range(len(lines)):
        start = newline + 1
        end = newline = search_range(data, start, len(data), _NEWLINE)
        while end > start and data[end - 1] in (_RETURN, _SPACE):
            end -= 1
        while start < end and data[start] == _SPACE:
            start += 1
        lines[count, 0], lines[count, 1] = start, end
        count += start < end
    return count


def build_key_table(columns_by_key: Mapping[str, int]) -> np.ndarray:
    """Return a hash table (int64 [n, 2]: hash, column) in which the key `a.b` also matches {"a": {"b": ...}}."""
    table = np.zeros((_KEY_BUCKETS + 2 * len(columns_by_key) + 1, 2), np.int64)
    for key, column in columns_by_key.items():
        for path in [key], key.split("."):
            path_hash = 0
            for name in path:
                path_hash = compute_key_hash(path_hash, np.frombuffer(name.encode(), np.uint8))
            bucket = path_hash >> 32 & _KEY_BUCKETS - 1
            table[bucket + np.argmin(table[bucket:, 1] != IGNORED)] = path_hash, column
    return table


@kernel
def compute_key_hash(parent_hash: int, key: Array) -> int:
    """Return `hash_key` of all of `key` (uint8)."""
    return hash_key(parent_hash, key, 0, len(key))


@jit_helper(forceinline=True)
def hash_key(parent_hash: int, line: Array, start: int, end: int) -> int:
    """Return a 64-bit hash of `parent_hash` and `line[start:end]`."""
    value = np.uint64(parent_hash) + np.uint64(end - start)  # unsigned: signed overflow is undefined
    for offset in range(start, end, 8):
        size = min(end - offset, 8)
        if offset + 8 <= len(line):
            word = read_integer(line, offset, 8, False) & (-1 if size == 8 else (1 << 8 * size) - 1)
        else:
            word = read_integer(line, offset, size, False)
        value = (value ^ value >> np.uint64(29) ^ np.uint64(word)) * np.uint64(0x2545F4914F6CDD1D)
    return np.int64(value)  # type: ignore[return-value]


@jit_helper(forceinline=True)
def find_column(keys: Array, path_hash: int) -> int:
    """Return the column of `path_hash` in a table from `build_key_table`, or IGNORED."""
    bucket = np.uint64(path_hash >> 32 & _KEY_BUCKETS - 1)
    while keys[bucket, 1] != IGNORED and keys[bucket, 0] != path_hash:
        bucket += np.uint64(1)
    return keys[bucket, 1]


@jit_helper(forceinline=True)
def find_byte(data: Array, offset: int, one: int, other: int) -> int:
    """Return the offset of the next `one` or `other`, or len(data). Tests eight bytes at a time (SWAR)."""
    while offset + 8 <= len(data):
        chunk = read_integer(data, offset, 8, False)
        found = _mask_matching_bytes(chunk, one) | _mask_matching_bytes(chunk, other)
        if found:
            return offset + (count_trailing_zeros(found) >> 3)
        offset += 8
    while offset < len(data) and data[offset] != one and data[offset] != other:
        offset += 1
    return min(offset, len(data))


@jit_helper(forceinline=True)
def _mask_matching_bytes(chunk: int, byte: int) -> np.uint64:
    zeroed = np.uint64(chunk) ^ np.uint64(byte) * _EACH_BYTE
    return (zeroed - _EACH_BYTE) & ~zeroed & _EACH_BYTE << np.uint64(7)


@jit_helper(forceinline=True)
def is_json(line: Array) -> bool:
    return line[0] == _OPEN


@jit_helper(inline="always")
def get_cell(line: Array, spans: Array, row: int) -> Array:
    return line[spans[row, START] : spans[row, END]]


@jit_helper
def split_cells(line: Array, separator: int, tsv_columns: Array, keys: Array, column_count: int, spans: Array) -> bool:
    """Fill `spans` from the non-empty `line`. `tsv_columns` (int64) is each TSV cell's column. Return its validity."""
    for column in range(column_count):
        spans[column, START] = spans[column, END] = spans[column, NEXT] = spans[column, LAST] = 0
    if is_json(line):
        return _split_json(line, keys, column_count, spans)
    start = 0
    for cell in range(len(tsv_columns)):
        end, row = find_byte(line, start, separator, separator), np.uint64(tsv_columns[cell])
        spans[row, START], spans[row, END], start = start, end, end + 1
        if end == len(line):
            return cell == len(tsv_columns) - 1
    return False


@jit_helper(forceinline=True)
def _split_json(line: Array, keys: Array, span_count: int, spans: Array) -> bool:
    """Strings are given without their quotes, and null is omitted. Only the nesting of objects is validated."""
    offset = depth = parent_hash = path_hash = column = 0
    while offset < len(line):
        byte, start = line[np.uint64(offset)], offset
        offset += 1
        if byte == _QUOTE:
            start, end = offset, find_byte(line, offset, _QUOTE, _BACKSLASH)
            while end < len(line) and line[np.uint64(end)] == _BACKSLASH:
                end = find_byte(line, end + 2, _QUOTE, _BACKSLASH)
            offset = end + 1
            while offset < len(line) and line[np.uint64(offset)] <= _SPACE:
                offset += 1
            if offset < len(line) and line[np.uint64(offset)] == _COLON:
                path_hash, offset = hash_key(parent_hash, line, start, end), offset + 1
                column = find_column(keys, path_hash)
            elif column:
                span_count = _add_value(spans, span_count, column, start, end)
        elif byte in (_COMMA, _CLOSE_ARRAY) or byte <= _SPACE:
            continue
        elif byte == _OPEN:
            if depth == MAX_DEPTH:
                return False
            spans[_PARENTS + depth, START], parent_hash, depth, column = parent_hash, path_hash, depth + 1, IGNORED
        elif byte == _CLOSE:
            depth -= 1
            if not depth:
                return offset == len(line)
            path_hash, parent_hash, column = parent_hash, spans[_PARENTS + depth, START], IGNORED
        elif byte == _OPEN_ARRAY:
            if not spans[column, END]:
                spans[column, START] = spans[column, END] = offset
        else:
            while offset < len(line) and line[np.uint64(offset)] not in (_COMMA, _CLOSE, _SPACE, _CLOSE_ARRAY):
                offset += 1
            if column and byte != _NULL:
                span_count = _add_value(spans, span_count, column, start, offset)
    return False


@jit_helper(forceinline=True)
def _add_value(spans: Array, span_count: int, column: int, start: int, end: int) -> int:
    """Append a value to `column`, unless `spans` is full. Return the new number of used rows."""
    row = column
    if spans[column, LAST]:
        if span_count == _PARENTS:
            return span_count
        row, span_count = span_count, span_count + 1
        spans[spans[column, LAST], NEXT] = row
    spans[row, START], spans[row, END], spans[row, NEXT], spans[column, LAST] = start, end, 0, row
    return span_count
