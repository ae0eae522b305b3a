"""Read Zeek's application logs. Their columns are those of the record declarations, under any of their names."""

from collections import Counter
from collections.abc import Iterator
from functools import cache

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.analyzers.schema import MISSING, Column, RecordType
from sensord.sources.logs import cells
from sensord.sources.logs.derived_columns import derive_columns
from sensord.sources.logs.record_parser import DECODED_URI, FIRST_ITEM, URI, Field, RecordParser
from sensord.sources.logs.zeek_header import Header

# The names in older releases of Zeek, by log path and column
_FORMER_NAMES = {
    ("dhcp", "assigned_addr"): ("assigned_ip",),
    ("dhcp", "host_name"): ("hostname",),
    ("files", "uid"): ("conn_uids",),
    ("ssl", "issuer"): ("issuer_subject",),
}
_KINDS = {("http", "uri"): DECODED_URI, ("files", "uid"): FIRST_ITEM}
_KINDS |= {("http", name): URI for name in ("host", "referrer", "origin")}
# Before Zeek 5.1, files.log has sets of senders, receivers and connections instead of `id` and `uid`.
_FORMER_FILE_COLUMNS = Column("tx_hosts", "addr"), Column("rx_hosts", "addr")


def extend_record_type(record_type: RecordType, *columns: Column) -> RecordType:
    """Return a record type with `columns` appended, whose rows `truncate_rows` converts to `record_type`."""
    common_count = len(RecordType("", []).columns)
    return RecordType(record_type.path, [*record_type.columns[common_count:], *columns])


def truncate_rows(batch: RecordBatch, record_type: RecordType) -> RecordBatch:
    words = batch.rows.view(np.int64).reshape(len(batch), batch.rows.itemsize // 8)[
        :, : record_type.dtype.itemsize // 8
    ]
    return RecordBatch(record_type, np.ascontiguousarray(words).reshape(-1).view(record_type.dtype), batch.text)


@cache
def _create_parser(path: str) -> RecordParser:
    record_type = RECORD_TYPES[path]
    has_endpoints = record_type.get_column("id.orig_h").is_logged and path != "files"
    if path == "files":
        record_type = extend_record_type(record_type, *_FORMER_FILE_COLUMNS)
    fields = []
    for column in record_type.columns:
        name = column.name
        if not column.is_sensitive and column.zeek_type != "bytes" and name != "connection_id":
            keys = tuple(dict.fromkeys((name, name.replace(".", "_"), *_FORMER_NAMES.get((path, name), ()))))
            is_required = name == "ts" or (has_endpoints and name.startswith("id."))
            fields.append(Field(name, keys, _KINDS.get((path, name)), is_required))
    if path == "http":
        fields.append(Field("raw_uri", ("uri",)))
    elif path == "dhcp":
        fields.append(Field("uid", ("uids",), FIRST_ITEM))
    return RecordParser(record_type, fields)


class ZeekRecordReader:
    """Parses blocks of complete lines of the log `path`. `counts` records the outcome of each line."""

    def __init__(self, path: str, counts: Counter[str]) -> None:
        self._path, self._counts, self._header = path, counts, Header()

    def read(self, block: bytes) -> Iterator[RecordBatch]:
        for lines in cells.split_lines(block):
            if isinstance(lines, bytes):
                self._header.parse_line(lines)
                continue
            batches = [*_create_parser(self._path).parse_lines(block, lines, self._header)]
            row_count = sum(map(len, batches))
            self._counts.update(application_records=row_count, unreadable=len(lines) - row_count)
            for batch in filter(len, batches):
                if self._path == "files":
                    batch = _orient_former_files(batch)
                derive_columns(batch)
                yield batch

    def flush(self) -> Iterator[RecordBatch]:
        """Yield nothing: this reader retains no rows."""
        return iter(())


def _orient_former_files(batch: RecordBatch) -> RecordBatch:
    rows = batch.rows
    is_former, is_orig = rows["orig_h"]["high"] == MISSING, rows["is_orig"] == 1
    rows["orig_h"][is_former] = np.where(is_orig, rows["tx_hosts"], rows["rx_hosts"])[is_former]
    rows["resp_h"][is_former] = np.where(is_orig, rows["rx_hosts"], rows["tx_hosts"])[is_former]
    return truncate_rows(batch, RECORD_TYPES["files"])
