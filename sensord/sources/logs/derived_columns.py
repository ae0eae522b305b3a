"""Fill the columns that the analyzers compute from packets and that follow from a log's columns."""

from collections.abc import Callable
from functools import cache

import numpy as np

from sensord.analyzers import dns_record
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.heap import ITEM_SEPARATOR
from sensord.analyzers.schema import MISSING, RecordType
from sensord.capture.records import SECOND
from sensord.jit import Array, kernel
from sensord.sources.logs import cells, values


def derive_columns(batch: RecordBatch) -> None:
    """Fill `connection_id`, the numbers behind labels, and the derived columns of the batch's record type."""
    rows = batch.rows
    _fill_connection_ids(rows["uid"], batch.text, rows["connection_id"])
    for name, source, keys, numbers in _build_label_tables(batch.record_type):
        _fill_label_sources(rows[name], batch.text, keys, numbers, rows[source])
    if derive := _DERIVATIONS.get(batch.record_type.path):
        derive(batch)


@cache
def _build_label_tables(record_type: RecordType) -> list[tuple[str, str, np.ndarray, np.ndarray]]:
    """Return, for each labelled column: its field, its source field, a key table of its labels, and their numbers."""
    tables = []
    for column in record_type.columns:
        if labels := column.labels:
            numbers = {name: number for number, name in reversed([*labels.names.items()]) if name}
            keys = cells.build_key_table({name: index for index, name in enumerate(numbers, 1)})
            tables.append((column.field, labels.source, keys, np.array([MISSING, *numbers.values()])))
    return tables


@kernel
def _fill_label_sources(labels: Array, text: Array, keys: Array, numbers: Array, sources: Array) -> None:
    """Set each missing `sources[i]` (int64 [n]) to the number of the first item of `labels[i]` (TEXT [n])."""
    for row in range(len(labels)):
        if sources[row] == MISSING and labels[row].length > 0:
            start = np.int64(labels[row].offset)
            end = cells.find_byte(text[: start + labels[row].length], start, ITEM_SEPARATOR, ITEM_SEPARATOR)
            sources[row] = numbers[cells.find_column(keys, cells.hash_key(0, text, start, end))]


@kernel
def _fill_connection_ids(uids: Array, text: Array, connection_ids: Array) -> None:
    """Set `connection_ids` (int64 [n]) in the rows that have one of `uids` (TEXT [n], into `text`)."""
    for row in range(len(uids)):
        if uids[row].length > 0:
            connection_ids[row] = values.parse_uid(text[uids[row].offset : uids[row].offset + uids[row].length])


@kernel
def _summarise_ttls(ttls: Array, text: Array, counts: Array, minimums: Array) -> None:
    """Write the item count and the minimum in seconds of each present `ttls[i]` (TEXT [n]) to the int64 arrays."""
    for row in range(len(ttls)):
        start, count = np.int64(ttls[row].offset), 0
        items = text[: max(start + ttls[row].length, 0)]
        while 0 <= start < len(items):
            end = cells.find_byte(items, start, ITEM_SEPARATOR, ITEM_SEPARATOR)
            ttl = values.parse_microseconds(items[start:end]) // SECOND
            minimums[row] = min(minimums[row], ttl) if count else ttl
            start, count = end + 1, count + 1
            counts[row] = count


def _derive_dns(batch: RecordBatch) -> None:
    rows = batch.rows
    server_ports, client_ports = rows["resp_p"].copy(), rows["orig_p"].copy()
    variants = np.full(len(rows), dns_record.UNICAST)
    for port, variant in (5355, dns_record.LLMNR), (5353, dns_record.MDNS), (137, dns_record.NBNS):
        variants[(server_ports != 53) & ((server_ports == port) | (client_ports == port))] = variant
    rows["variant"] = variants
    for field in "qtype", "opcode":
        np.copyto(rows[f"{field}_key"], rows[field], where=rows[f"{field}_key"] == MISSING)
    rows["answer_count"] = np.where(rows["rcode"] == MISSING, MISSING, 0)
    _summarise_ttls(rows["TTLs"], batch.text, rows["answer_count"], rows["min_ttl"])


def _derive_http(batch: RecordBatch) -> None:
    batch.rows["uri_length"] = batch.rows["raw_uri"]["length"]


_DERIVATIONS: dict[str, Callable[[RecordBatch], None]] = {"dns": _derive_dns, "http": _derive_http}
