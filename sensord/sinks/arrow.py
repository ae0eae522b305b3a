"""Write the CICFlowMeter table with typed columns, as Arrow batches or as Parquet."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from sensord.formats.layout import INTEGER, NUMBER, TIME, Field, Layout
from sensord.jit import Array, kernel
from sensord.schema.cic_features import CIC
from sensord.sinks.cic_rows import KEY, Rows, list_columns
from sensord.util.buffers import BufferPool

BATCH_ROWS = 1 << 14
_IS_INTEGER = np.array([feature.is_integer_column for feature in CIC])
_PADDING = 8  # extra rows, so that the columns map to different cache sets


class ArrowBatchBuilder:
    """Accumulates rows into batches of BATCH_ROWS rows, which are also the Parquet row groups."""

    def __init__(self, edition: str) -> None:
        self._columns = list_columns(edition)
        self.schema = pa.schema(
            [pa.field(name, _get_arrow_type(fields[0]), nullable=False) for name, fields in self._columns]
        )
        self._text_layouts = {
            name: Layout(KEY, fields, end="") for name, fields in self._columns if fields[0].kind != NUMBER
        }

    def build_batches(self, batches: Iterable[Rows]) -> Iterator[pa.RecordBatch]:
        row_count, pool = 0, BufferPool()
        for keys, features in batches:
            while len(keys):
                if row_count == 0:
                    all_keys = np.empty(BATCH_ROWS, KEY)
                    by_column = pool.allocate_array(len(CIC) * (BATCH_ROWS + _PADDING), float).reshape(len(CIC), -1)
                count = min(len(keys), BATCH_ROWS - row_count)
                free_bytes = all_keys[row_count:].view(np.uint8)
                free_bytes[: count * KEY.itemsize] = keys[:count].view(np.uint8)
                _transpose_rows(features[:count], _IS_INTEGER, by_column, by_column.view(np.int64), row_count)
                keys, features, row_count = keys[count:], features[count:], (row_count + count) % BATCH_ROWS
                if row_count == 0:
                    yield self._make_batch(all_keys, by_column)
        if row_count:
            yield self._make_batch(all_keys[:row_count], by_column)

    def _make_batch(self, keys: np.ndarray, by_column: np.ndarray) -> pa.RecordBatch:
        arrays = []
        for (name, (field, *_)), arrow_type in zip(self._columns, self.schema.types, strict=True):
            if arrow_type == pa.string():
                buffers = [array.copy() for array in reversed(self._text_layouts[name].render_records(keys))]
            else:
                buffers = [by_column[field.source] if field.kind == NUMBER else keys[field.source].copy()]
            arrays.append(pa.Array.from_buffers(arrow_type, len(keys), [None, *map(pa.py_buffer, buffers)]))
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)


def write_parquet(file: BinaryIO, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """Write `batches` to `file` as Parquet.

    Dictionary encoding and most statistics are disabled: they double the write time and reduce the size by a third.
    """
    options = {"use_dictionary": False, "write_statistics": ["Timestamp"], "write_batch_size": BATCH_ROWS}
    with ParquetWriter(file, schema, **options) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _get_arrow_type(field: Field) -> pa.DataType:
    if field.kind == NUMBER:
        return pa.int64() if _IS_INTEGER[int(field.source)] else pa.float64()
    return {INTEGER: pa.int64(), TIME: pa.timestamp("us", "UTC")}.get(field.kind, pa.string())


@kernel
def _transpose_rows(rows: Array, is_integer: Array, floats: Array, integers: Array, start: int) -> None:
    """Copy `rows` (float64 [row_count, column_count]) into column-major storage, from row index `start`.

    `floats` (float64) and `integers` (int64) are views of one [column_count, capacity] buffer. `is_integer` (bool
    [column_count]) selects the view for each column.
    """
    for block in range(0, len(rows), 32):
        for column in range(len(is_integer)):
            for row in range(block, min(block + 32, len(rows))):
                if is_integer[column]:
                    integers[column, np.uint64(start + row)] = rows[np.uint64(row), column]
                else:
                    floats[column, np.uint64(start + row)] = rows[np.uint64(row), column]
