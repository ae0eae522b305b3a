"""Parse lines of conn.log, in TSV or JSON, into numeric rows."""

from collections import Counter
from collections.abc import Iterator
from functools import cache

import numpy as np

from sensord.capture.address_parsing import parse_address
from sensord.capture.addresses import is_ipv4
from sensord.capture.records import ADDRESS, ICMP, ICMP6, TCP, UDP
from sensord.errors import SensordError
from sensord.flows.identity import MAX_UID_BYTES
from sensord.flows.records import MAX_HISTORY
from sensord.jit import Array, Record, jit_helper, kernel
from sensord.sources.logs import cells, values
from sensord.sources.logs.zeek_header import Header

# The counts come first, in the order of a row's `counts`. Those before `missed_bytes` must be set in every row.
# fmt: off
_FIELDS = (
    "orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes", "id.orig_p", "id.resp_p", "missed_bytes", "orig_bytes",
    "resp_bytes", "ip_proto", "ts", "duration", "id.orig_h", "id.resp_h", "proto", "conn_state", "history", "service",
    "uid",
)
# fmt: on
PACKETS, IP_BYTES, PORTS, MISSED, BYTES = 0, 2, 4, 6, 7  # indices in `counts`; of a pair, the originator's
_IP_PROTO, _TS, _DURATION, _ORIG_H, _RESP_H, _PROTO, _STATE, _HISTORY, _SERVICE, _UID = range(9, len(_FIELDS))
_FIELD_COUNT = len(_FIELDS)
_OPTIONAL = {"missed_bytes", "ip_proto", "service", "uid"}

ROW = np.dtype(
    [(name, "i8") for name in ("start", "duration", "connection_id", "state", "service")]  # the last two are hashes
    + [("hosts", ADDRESS, 2), ("counts", "i8", _IP_PROTO), ("history", "u1", MAX_HISTORY), ("protocol", "u1")]
    + [("uid", "u1", MAX_UID_BYTES)]  # NUL-padded; empty if the row has none
)


def hash_text(text: str) -> int:
    return values.hash_cell.py_func(text.encode())


# The dots of a name are an option of Zeek's, and some tools make an object of `id`.
_COLUMN_ALIASES = {
    spelling: column
    for column, name in enumerate(_FIELDS, 1)
    for spelling in (name, name.replace(".", "_"), name.removeprefix("id."))
}
_TCP, _UDP, _ICMP = map(hash_text, ("tcp", "udp", "icmp"))
# Services that Zeek reports inside another one, outermost first. Any service that is not listed precedes them.
_NESTED_SERVICES = np.array([*map(hash_text, ("http", "dce_rpc", "ssl", "websocket", "krb", "ntlm", "gssapi"))])
_COMMA, _MINUS = b",-"


class ConnReader:
    """Parses blocks of complete lines of one log. `counts` records the outcome of each line."""

    def __init__(self, name: str, counts: Counter[str]) -> None:
        self._name, self._counts = name, counts
        self._header, self._tsv_columns = Header(), np.empty(0, np.int64)

    def read(self, block: bytes) -> Iterator[np.ndarray]:
        for lines in cells.split_lines(block):
            if isinstance(lines, bytes):
                self._read_header(lines)
                continue
            rows, separator = np.empty(len(lines), ROW), self._header.separator[0]
            data, spans, scratch = np.frombuffer(block, np.uint8), cells.create_spans(), np.empty(8, np.int64)
            count = _parse_lines(data, lines, separator, self._tsv_columns, _build_keys(), spans, scratch, rows)
            self._counts.update(connections=count, unreadable=len(lines) - count)
            yield rows[:count]

    def flush(self) -> Iterator[np.ndarray]:
        """Yield nothing: this reader retains no rows."""
        return iter(())

    def _read_header(self, line: bytes) -> None:
        self._header.parse_line(line)
        if line.startswith(b"#fields"):
            columns = [_COLUMN_ALIASES.get(name, cells.IGNORED) for name in self._header.fields]
            if missing := [name for name in _FIELDS if _COLUMN_ALIASES[name] not in columns and name not in _OPTIONAL]:
                raise SensordError(
                    f"{self._name} lacks the columns {', '.join(missing)}; expected an unmodified conn.log"
                )
            self._tsv_columns = np.array(columns)


@cache
def _build_keys() -> np.ndarray:
    return cells.build_key_table(_COLUMN_ALIASES)


@kernel
def _parse_lines(
    data: Array,
    lines: Array,
    separator: int,
    tsv_columns: Array,
    keys: Array,
    spans: Array,
    scratch: Array,
    rows: Array,
) -> int:
    """Parse the valid `lines` of `data` (uint8) into `rows` (ROW [len(lines)]), and return their count.

    `scratch` is int64 [8]. For the other arguments, see `cells.split_cells`.
    """
    count = 0
    for index in range(len(lines)):
        line = data[lines[index, 0] : lines[index, 1]]
        if cells.split_cells(line, separator, tsv_columns, keys, _FIELD_COUNT + 1, spans):
            count += _fill_row(line, spans, scratch, rows[count])
    return count


@jit_helper(inline="always")
def _get_cell(line: Array, spans: Array, field_index: int) -> Array:
    return cells.get_cell(line, spans, field_index + 1)


@jit_helper
def _select_service(cell: Array) -> int:
    """The outermost service of a list such as `quic,ssl`, in any order, which is the one that the meter reports.

    A leading minus marks an analyzer that Zeek removed after a protocol violation.
    """
    service, best_rank, start = 0, len(_NESTED_SERVICES) + 1, 0
    while start < len(cell):
        end = cells.find_byte(cell, start, _COMMA, _COMMA)
        candidate, rank = values.hash_cell(cell[start:end]), 0
        for index in range(len(_NESTED_SERVICES)):
            if _NESTED_SERVICES[index] == candidate:
                rank = index + 1
        if end > start and cell[start] != _MINUS and rank < best_rank:
            service, best_rank = candidate, rank
        start = end + 1
    return service


@jit_helper
def _fill_row(line: Array, spans: Array, scratch: Array, row: Record) -> bool:
    row.start = values.parse_time(_get_cell(line, spans, _TS))
    row.duration = min(max(values.parse_microseconds(_get_cell(line, spans, _DURATION)), 0), values.MAX_VALUE)
    valid = 0 <= row.start < values.MAX_VALUE - row.duration
    for column in range(_IP_PROTO):
        row.counts[column] = values.parse_integer(_get_cell(line, spans, column))
        valid &= column >= MISSED or row.counts[column] >= 0
    for direction in range(2):
        valid &= parse_address(_get_cell(line, spans, _ORIG_H + direction), scratch, row.hosts[direction])
        valid &= row.counts[PORTS + direction] <= 0xFFFF

    transport = values.hash_cell(_get_cell(line, spans, _PROTO))
    if transport in (_TCP, _UDP, _ICMP):
        row.protocol = (
            TCP if transport == _TCP else UDP if transport == _UDP else ICMP if is_ipv4(row.hosts[0]) else ICMP6
        )
    else:
        row.protocol = values.parse_integer(_get_cell(line, spans, _IP_PROTO)) & 255  # if unset, the reserved number
    row.state = values.hash_cell(_get_cell(line, spans, _STATE))
    row.service = _select_service(_get_cell(line, spans, _SERVICE))
    row.history[:] = 0
    letters = 0
    for byte in _get_cell(line, spans, _HISTORY):
        if letters < MAX_HISTORY and (97 <= byte | 32 <= 122 or byte == 94):  # a letter or ^
            row.history[letters], letters = byte, letters + 1
    _fill_uid(_get_cell(line, spans, _UID), row)
    return valid


@jit_helper(forceinline=True)
def _fill_uid(cell: Array, row: Record) -> None:
    """Copy `cell` to `row.uid` if it is alphanumeric and fits: it is written to logs without escaping."""
    row.connection_id = values.parse_uid(cell)
    is_valid = len(cell) <= MAX_UID_BYTES
    for index in range(MAX_UID_BYTES):
        byte = cell[index] if index < len(cell) else 0
        row.uid[index] = byte
        is_valid &= index >= len(cell) or 48 <= byte <= 57 or 97 <= byte | 32 <= 122
    row.uid[0] *= is_valid
