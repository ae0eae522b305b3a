"""Read Suricata's flow, dns, http, tls and fileinfo events as connections and application records."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sensord.analyzers import dns
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.analyzers.schema import MISSING, Column, RecordType
from sensord.flows.identity import UID_WIDTH, write_uid
from sensord.jit import Array, kernel
from sensord.sources.logs import cells
from sensord.sources.logs.derived_columns import derive_columns
from sensord.sources.logs.eve_flows import FLOW_EVENT, FLOW_FIELDS, convert_flow_events
from sensord.sources.logs.record_parser import LOWER_CASE, URI, Field, RecordParser
from sensord.sources.logs.reorder_buffer import Rows, concatenate_records
from sensord.sources.logs.zeek_header import Header
from sensord.sources.logs.zeek_records import extend_record_type, truncate_rows

MAX_PENDING_QUERIES = 1 << 16
MAX_KNOWN_CERTIFICATES = 1 << 16
_EVENT_TYPE_KEY = np.frombuffer(b'"event_type"', np.uint8)
_QUOTE = ord('"')
_UNSEEN_URI = "/libhtp::request_uri_not_seen"
_DNS_PORTS = 53, 5353, 5355
_TLS_VERSIONS = {"TLSv1": "TLSv10", "TLS 1.1": "TLSv11", "TLS 1.2": "TLSv12", "TLS 1.3": "TLSv13", "UNDETERMINED": None}


class _Event(NamedTuple):
    """The events of `event_type` become rows of the log `path`, with `extra_columns` until they are converted."""

    event_type: str
    path: str
    fields: list[Field]
    extra_columns: tuple[Column, ...] = ()


def _map_members(parent: str, **keys: str) -> list[Field]:
    return [Field(column, (f"{parent}.{key}",)) for column, key in keys.items()]


# fmt: off
_EVENTS = (
    _Event("flow", "conn", FLOW_FIELDS),
    _Event("dns", "dns", [
        Field("proto", ("proto",), LOWER_CASE),
        Field("query", ("dns.rrname", "dns.queries.rrname"), LOWER_CASE),  # versions 2 and 3
        Field("qtype_name", ("dns.rrtype", "dns.queries.rrtype")),
        *_map_members("dns", trans_id="id", opcode="opcode", rcode_name="rcode", AA="aa", TC="tc", RD="rd", RA="ra",
                      answers="answers.rdata", TTLs="answers.ttl", message_type="type"),
    ], (Column("message_type", "string"),)),
    _Event("http", "http", [
        Field("host", ("http.hostname",), URI), Field("uri", ("http.url",), URI),
        Field("referrer", ("http.http_refer",), URI), Field("trans_depth", ("tx_id",)),
        *_map_members("http", raw_uri="url", method="http_method", user_agent="http_user_agent", version="protocol",
                      content_type="http_content_type", status_code="status", response_body_len="length"),
    ]),
    _Event("tls", "ssl", _map_members(
        "tls", server_name="sni", version="version", resumed="session_resumed", subject="subject", issuer="issuerdn",
        not_valid_before="notbefore", not_valid_after="notafter", ja3="ja3.hash", ja4="ja4", client_alpn="client_alpns",
        next_protocol="server_alpns", sha1="fingerprint", serial="serial",
    ), (Column("sha1", "string"), Column("serial", "string"))),
    _Event("fileinfo", "files", [
        Field("filename", ("fileinfo.filename",), URI), Field("source", ("app_proto",)),
        *_map_members("fileinfo", sha256="sha256", seen_bytes="size"),
    ]),
)
# fmt: on


@cache
def _create_parser(event_type: str) -> RecordParser:
    event = next(event for event in _EVENTS if event.event_type == event_type)
    fields = [
        Field("connection_id", ("flow_id",)),
        *(Field(side, (key,), is_required=True) for side, key in (("orig_h", "src_ip"), ("resp_h", "dest_ip"))),
        *(
            Field(side, (key,), None, event_type != "flow")
            for side, key in (("orig_p", "src_port"), ("resp_p", "dest_port"))
        ),
        *event.fields,
    ]
    if event_type == "flow":
        return RecordParser(FLOW_EVENT, fields)
    record_type = extend_record_type(RECORD_TYPES[event.path], *event.extra_columns)
    return RecordParser(record_type, [Field("ts", ("timestamp",), is_required=True), *fields])


class EveRecordReader:
    """Parses blocks of complete lines, except the events whose log path is in `skipped_paths`.

    The alert reader counts these lines as `other_records`. This reader moves them to their own entries in `counts`.
    """

    def __init__(self, counts: Counter[str], skipped_paths: Container[str]) -> None:
        self._counts, self._skipped_paths = counts, skipped_paths
        self._pending_queries: list[RecordBatch] = []
        self._known_certificates: set[str] = set()

    def read(self, block: bytes) -> Iterator[Rows]:
        for lines in cells.split_lines(block):
            if isinstance(lines, bytes):
                continue
            type_hashes = np.zeros(len(lines), np.int64)
            _hash_event_types(np.frombuffer(block, np.uint8), lines, type_hashes)
            for event in (event for event in _EVENTS if event.path not in self._skipped_paths):
                type_hash = cells.compute_key_hash(0, np.frombuffer(event.event_type.encode(), np.uint8))
                if len(selected := lines[type_hashes == type_hash]):
                    batches = [*_create_parser(event.event_type).parse_lines(block, selected, Header())]
                    row_count = sum(map(len, batches))
                    self._counts["connections" if event.path == "conn" else "application_records"] += row_count
                    self._counts.update(other_records=-len(selected), unreadable=len(selected) - row_count)
                    for batch in filter(len, batches):
                        yield from self._convert_events(batch)

    def flush(self) -> Iterator[Rows]:
        """Yield the DNS queries that have had no response."""
        pending, self._pending_queries = self._pending_queries, []
        return map(_finish_records, pending)

    def _convert_events(self, batch: RecordBatch) -> Iterator[Rows]:
        rows = batch.rows
        match batch.record_type.path:
            case "conn":
                yield convert_flow_events(batch)
                return
            case "dns":
                batch = self._pair_queries(_normalize_dns(batch))
            case "http":
                rows["trans_depth"] += rows["trans_depth"] != MISSING
                _clear_unseen_uris(batch)
                _convert_texts(batch, "version", lambda version: version.removeprefix("HTTP/"))
            case "ssl":
                _convert_texts(batch, "version", lambda version: _TLS_VERSIONS.get(version, version))
                for name in "subject", "issuer":
                    _convert_texts(batch, name, _convert_distinguished_name)
                if "x509" not in self._skipped_paths and len(certificates := self._list_new_certificates(batch)):
                    yield _finish_records(certificates)
            case "files":  # `src_ip` is the sender of the file. The server is assumed to have the lower port.
                rows["is_orig"] = rows["orig_p"] >= rows["resp_p"]
                _swap_endpoints(rows, rows["is_orig"] == 0)
                _convert_texts(batch, "source", str.upper)
        if len(batch):
            yield _finish_records(batch)

    def _pair_queries(self, events: RecordBatch) -> RecordBatch:
        """Merge each response into the preceding query with its flow and id. Retain the recent queries without one."""
        batch = concatenate_records([*self._pending_queries, events])
        rows = batch.rows
        is_response, keys = rows["rejected"] != MISSING, rows["connection_id"] * 65537 + rows["trans_id"]
        order = np.argsort(keys, kind="stable")
        queries, responses = order[:-1], order[1:]
        is_pair = (keys[queries] == keys[responses]) & ~is_response[queries] & is_response[responses]
        is_pair &= rows["ts"][responses] - rows["ts"][queries] <= dns.QUERY_TIMEOUT
        queries, responses = queries[is_pair], responses[is_pair]
        rows["rtt"][responses] = np.maximum(rows["ts"][responses] - rows["ts"][queries], 0)
        rows["ts"][responses] = rows["ts"][queries]
        is_unanswered = ~is_response
        is_unanswered[queries] = False
        pending = np.flatnonzero(is_unanswered & (rows["ts"] > rows["ts"][-1] - dns.QUERY_TIMEOUT))[
            -MAX_PENDING_QUERIES:
        ]
        self._pending_queries = [concatenate_records([batch[pending]])] if len(pending) else []
        is_unanswered[pending] = False
        return RecordBatch(batch.record_type, rows.take(np.flatnonzero(is_response | is_unanswered)), batch.text)

    def _list_new_certificates(self, ssl: RecordBatch) -> RecordBatch:
        """Return an x509 row for each server certificate in `ssl` that has not been seen recently."""
        if len(self._known_certificates) > MAX_KNOWN_CERTIFICATES:
            self._known_certificates.clear()
        fingerprints, indices = ssl.get_distinct_values("sha1")
        new_rows = []
        for fingerprint, row in zip(fingerprints, np.unique(indices, return_index=True)[1].tolist(), strict=True):
            if fingerprint and fingerprint not in self._known_certificates:
                self._known_certificates.add(fingerprint)
                new_rows.append(row)
        sources, record_type = ssl.rows[new_rows], RECORD_TYPES["x509"]
        x509 = RecordBatch(record_type, RecordBatch.from_dicts(record_type, [{}] * len(sources)).rows, ssl.text)
        for field in "ts", "orig_h", "orig_p", "resp_h", "resp_p", "connection_id", "sha1":
            x509.rows[field] = sources[field]
        for field in "serial", "subject", "issuer", "not_valid_before", "not_valid_after":
            x509.rows[f"certificate_{field}"] = sources[field]
        x509.rows["host_cert"], x509.rows["client_cert"] = True, False
        x509 = concatenate_records([x509])
        for name in "sha1", "certificate.serial":
            _convert_texts(x509, name, lambda text: text.replace(":", ""))
        return x509


def _convert_distinguished_name(name: str) -> str:
    """Convert Suricata's `C=US, CN=example` to RFC 4514's `CN=example,C=US`."""
    return ",".join(part.replace(",", r"\,") for part in reversed(re.split(r", (?=[\w.]+=)", name)))


def _convert_texts(batch: RecordBatch, name: str, convert: Callable[[str], Any], destination: str = "") -> None:
    """Set the column `destination`, by default `name`, to `convert` of each present value of the column `name`."""
    texts, indices = batch.get_distinct_values(name)
    batch.set_values(destination or name, [None if text is None else convert(text) for text in texts], indices)


def _clear_unseen_uris(http: RecordBatch) -> None:
    """Make the URI missing where it is Suricata's placeholder for a request that it did not see."""
    rows = np.flatnonzero(http.rows["uri"]["length"] == len(_UNSEEN_URI))
    uris, indices = http[rows].get_distinct_values("uri")
    rows = rows[np.array([uri == _UNSEEN_URI for uri in uris], bool)[indices]]
    http.rows["uri"][rows] = http.rows["raw_uri"][rows] = MISSING, MISSING


def _swap_endpoints(rows: np.ndarray, is_swapped: np.ndarray) -> None:
    for orig, resp in ("orig_h", "resp_h"), ("orig_p", "resp_p"):
        rows[orig][is_swapped], rows[resp][is_swapped] = rows[resp][is_swapped], rows[orig][is_swapped]


def _normalize_dns(batch: RecordBatch) -> RecordBatch:
    """Orient the rows from client to server, and set `rejected` in exactly the responses."""
    rows = batch.rows
    _convert_texts(
        batch, "qtype_name", lambda name: "*" if name == "ANY" else f"query-{name}" if name.isdigit() else name
    )
    _convert_texts(batch, "message_type", lambda name: False if name in ("answer", "response") else None, "rejected")
    is_response = rows["rejected"] != MISSING
    _swap_endpoints(rows, is_response & np.isin(rows["orig_p"], _DNS_PORTS) & ~np.isin(rows["resp_p"], _DNS_PORTS))
    for flag in "AA", "TC", "RD", "RA":  # Suricata omits a flag that is false
        rows[flag][is_response & (rows[flag] == MISSING)] = 0
    rows["rcode_name"][~is_response] = MISSING, MISSING  # version 3 has NOERROR in requests
    return batch


def _finish_records(batch: RecordBatch) -> RecordBatch:
    """Convert `batch` to its declared record type, and fill `uid` and the derived columns."""
    record_type: RecordType = RECORD_TYPES[batch.record_type.path]
    batch, uid_bytes = truncate_rows(batch, record_type), 1 + UID_WIDTH
    rows, uids = batch.rows, np.empty((len(batch), uid_bytes), np.uint8)
    _write_uids(rows["connection_id"], uids)
    rows["uid"]["offset"] = len(batch.text) + uid_bytes * np.arange(len(batch))
    rows["uid"]["length"] = np.where(rows["connection_id"] == MISSING, MISSING, uid_bytes)
    batch.text = np.concatenate([batch.text, uids.reshape(-1)])
    derive_columns(batch)
    if record_type.path == "dns":
        rows["qtype"] = rows["qtype_key"]
        rows["rejected"] = np.where(
            rows["rcode"] == MISSING, MISSING, (rows["rcode"] > 0) & (rows["answer_count"] <= 0)
        )
    return batch


@kernel
def _write_uids(connection_ids: Array, uids: Array) -> None:
    """Write the uid of each of `connection_ids` (int64 [n]) to `uids` (uint8 [n, 1 + UID_WIDTH])."""
    for row in range(len(uids)):
        write_uid(connection_ids[row], uids[row])


@kernel
def _hash_event_types(data: Array, lines: Array, type_hashes: Array) -> None:
    """Write the `cells.hash_key` of the first `event_type` in each of `lines` to `type_hashes` (int64 [n])."""
    key_size = len(_EVENT_TYPE_KEY)
    key_hash = cells.hash_key(0, _EVENT_TYPE_KEY, 0, key_size)
    for index in range(len(lines)):
        line = data[lines[index, 0] : lines[index, 1]]
        offset = cells.find_byte(line, 0, _QUOTE, _QUOTE)
        while offset + key_size < len(line):
            if (
                line[offset + 1] == _EVENT_TYPE_KEY[1]
                and cells.hash_key(0, line, offset, offset + key_size) == key_hash
            ):
                start = min(cells.find_byte(line, offset + key_size, _QUOTE, _QUOTE) + 1, len(line))
                type_hashes[index] = cells.hash_key(0, line, start, cells.find_byte(line, start, _QUOTE, _QUOTE))
                break
            offset = cells.find_byte(line, offset + 1, _QUOTE, _QUOTE)
