"""TLS handshakes: a row per connection. QUIC uses `parse_handshake` for its hellos."""

import numpy as np

from sensord.analyzers.analyzer import CLIENT, SERVER, Analyzer, Signature
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.column_cache import ColumnCache
from sensord.analyzers.connections import define_struct
from sensord.analyzers.heap import (
    TEXT,
    append_byte,
    append_hexadecimal,
    append_integer,
    append_item,
    append_literal,
    append_text,
    free_text,
    get_text,
    set_text,
)
from sensord.analyzers.rows import emit_row, open_row
from sensord.analyzers.scanning import FNV_OFFSET, has_prefix, update_hash
from sensord.analyzers.schema import Column, Labels, RecordType
from sensord.analyzers.streams import DATA, END, NEED_MORE, STOP, Context, apply_result, get_data, read_next
from sensord.analyzers.tls_fingerprints import compute_fingerprints
from sensord.analyzers.tls_names import ALERT_NAMES, CIPHER_NAMES, CURVE_NAMES, VERSION_NAMES
from sensord.analyzers.x509 import X509, CertificateCache
from sensord.capture.records import TCP
from sensord.capture.wire import read_be16, read_be32, read_u8
from sensord.jit import Array, Record, jit_helper, kernel

MAX_HANDSHAKE_BYTES = 1 << 17  # of one direction's pending handshake messages
MAX_RECORDS, MAX_HISTORY = 4096, 100
CLIENT_HELLO, SERVER_HELLO, _CERTIFICATE, _SERVER_KEY_EXCHANGE, _CLIENT_KEY_EXCHANGE = 1, 2, 11, 12, 16
_CHANGE_CIPHER_SPEC, _ALERT, _HANDSHAKE, _APPLICATION_DATA, _HEARTBEAT = range(20, 25)
_SERVER_NAME, _GROUPS, _POINT_FORMATS, _SIGNATURE_ALGORITHMS, _ALPN = 0, 10, 11, 13, 16
_SESSION_TICKET, _PRE_SHARED_KEY, _SUPPORTED_VERSIONS, _KEY_SHARE = 35, 41, 43, 51
_TDS_PRELOGIN, _TDS_HEADER_BYTES = 0x12, 8
_HISTORY_LETTERS = np.frombuffer(b"HCSVTEJZOZZXKRNYGZZZFWUAPZ", np.uint8)  # by handshake type


class _SslPostprocessor:
    """Fills the fingerprint and certificate columns of the ssl batch, and adds the x509 batch."""

    def __init__(self) -> None:
        self._fingerprints, self._certificates = (
            ColumnCache(SSL, ["hello_summary"], ["ja3", "ja4"]),
            CertificateCache(SSL),
        )
        self.limiters = {"rate_limited_certificates": self._certificates.limiter}

    def __call__(self, batches: dict[str, RecordBatch]) -> None:
        self._fingerprints.fill_columns(batches["ssl"], lambda _, summary: compute_fingerprints(summary))
        if certificates := self._certificates.resolve_chains(batches["ssl"]):
            batches["x509"] = certificates


SSL = RecordType(
    "ssl",
    [
        Column("version", "string", labels=Labels("version_number", VERSION_NAMES)),
        Column("cipher", "string", labels=Labels("cipher_number", CIPHER_NAMES)),
        Column("curve", "string", labels=Labels("curve_number", CURVE_NAMES)),
        Column("server_name", "string"),
        Column("resumed", "bool"),
        Column("last_alert", "string", labels=Labels("alert_number", ALERT_NAMES)),
        Column("next_protocol", "string"),
        Column("established", "bool"),
        Column("ssl_history", "string"),
        Column("cert_chain_fps", "vector[string]"),
        Column("client_cert_chain_fps", "vector[string]"),
        Column("sni_matches_cert", "bool"),
        Column("ja3", "string"),
        Column("ja4", "string"),
        Column("client_alpn", "vector[string]", is_logged=False),
        Column("hello_summary", "string", is_logged=False),  # see `compute_fingerprints`
        *(Column(name, "string", is_logged=False) for name in ("subject", "issuer")),  # of the server's certificate
        *(Column(name, "time", is_logged=False) for name in ("not_valid_before", "not_valid_after")),
        *(Column(name, "bytes", is_logged=False) for name in ("chain", "client_chain")),  # missing after postprocessing
        *(Column(f"{name}_number", "count", is_logged=False) for name in ("version", "cipher", "curve", "alert")),
        *(Column(name, "count", is_logged=False) for name in ("client_version", "cipher_count", "extension_count")),
        Column("session_id_hash", "count", is_logged=False),
        Column("offers_ticket", "bool", is_logged=False),  # until a key exchange shows that it was not accepted
    ],
    create_postprocessor=_SslPostprocessor,
)

# `tds_bytes` remain of the current TDS packet, in which SQL Server sends the records of its handshake.
_DIRECTION = define_struct(
    handshake=TEXT, parsed_bytes="i4", tds_bytes="i8", is_encrypted="?", is_finished="?", has_gap="?"
)
_STATE = define_struct(directions=(_DIRECTION, 2), row_index="i8", record_count="i8")


@kernel
def _analyze_connections(context: Context, states: Array, rows: Array, _x509_rows: Array) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count], and `rows` the pool of SSL."""
    cursor = context.cursors[0]
    while read_next(context):
        state, data = states[cursor.connection_index], get_data(context)
        direction = state.directions[int(cursor.is_client)]
        if not direction.tds_bytes and read_u8(data, 0) == _TDS_PRELOGIN:
            count = _TDS_HEADER_BYTES if len(data) >= _TDS_HEADER_BYTES else NEED_MORE
            direction.tds_bytes = max(read_be16(data, 2) - count, 0) if count else 0
        else:
            count = _parse_record(cursor, context.heap, data[: direction.tds_bytes or len(data)], state, rows)
            direction.tds_bytes = max(direction.tds_bytes - max(count, 0), 0)
        apply_result(context, count)


@jit_helper
def _parse_record(cursor: Record, heap: Array, data: Array, state: Record, rows: Array) -> int:
    if cursor.event == END:
        emit_row(cursor, rows, state.row_index)
        return 0
    direction = state.directions[int(cursor.is_client)]
    is_truncated = cursor.event != DATA or len(data) == direction.tds_bytes  # a record is not followed across packets
    if len(data) < 5:
        return len(data) if is_truncated else NEED_MORE
    if not state.row_index:
        state.row_index = open_row(cursor, rows)
        rows[state.row_index].resumed = rows[state.row_index].established = rows[state.row_index].offers_ticket = 0
    row = rows[state.row_index]
    content_type, length = read_u8(data, 0), 5 + read_be16(data, 3)
    if content_type & 0x80 and read_u8(data, 2) == CLIENT_HELLO and not state.record_count:  # in SSLv2's format
        state.record_count, row.client_version = 1, read_be16(data, 3)
        _append_history(cursor, heap, row, ord("C"))
        return 2 + (read_be16(data, 0) & 0x7FFF)
    if (
        not _CHANGE_CIPHER_SPEC <= content_type <= _HEARTBEAT
        or read_u8(data, 1) != 3
        or state.record_count > MAX_RECORDS
    ):
        direction.has_gap = True
        return STOP if state.directions[1 - cursor.is_client].has_gap or state.record_count > MAX_RECORDS else 1 << 60
    is_tls13 = row.version_number >= 0x304
    is_encrypted = content_type == _APPLICATION_DATA or (direction.is_encrypted and not is_tls13)
    if not is_encrypted and len(data) < length and not is_truncated:
        return NEED_MORE
    state.record_count += 1
    if is_encrypted:
        direction.is_finished = direction.is_encrypted or is_tls13
        row.established = state.directions[0].is_finished and state.directions[1].is_finished
        return STOP if row.established else length
    if content_type == _CHANGE_CIPHER_SPEC:
        direction.is_encrypted = row.version_number >= 0 or not cursor.is_client or row.ssl_history.length > 1
        row.resumed |= cursor.is_client and row.offers_ticket and 0 <= row.version_number < 0x304
        _append_history(cursor, heap, row, ord("I"))
    elif content_type == _ALERT and len(data) > 6:
        row.alert_number = read_u8(data, 6)
        _append_history(cursor, heap, row, ord("L"))
    elif content_type == _HANDSHAKE and not direction.has_gap:
        append_text(heap, direction.handshake, data, 5, length)
        direction.has_gap = len(data) < length or not 0 <= direction.handshake.length <= MAX_HANDSHAKE_BYTES
        cursor.truncated_messages += direction.handshake.length > MAX_HANDSHAKE_BYTES
        pending, start = get_text(heap, direction.handshake), np.int64(direction.parsed_bytes)
        while start + 4 <= len(pending):
            end = start + 4 + (read_be32(pending, start) & 0xFFFFFF)
            if end > len(pending) and not direction.has_gap:
                break
            parse_handshake(cursor, heap, pending[start:end], row)
            start = end
        direction.parsed_bytes = start
        if start >= len(pending):
            free_text(heap, direction.handshake)
            direction.parsed_bytes = 0
    return length


@jit_helper
def _append_history(cursor: Record, heap: Array, row: Record, letter: int) -> None:
    if row.ssl_history.length < MAX_HISTORY:
        append_byte(heap, row.ssl_history, letter if cursor.is_client else letter | 32)


@jit_helper
def parse_handshake(cursor: Record, heap: Array, message: Array, row: Record) -> None:
    """Add one handshake `message` (uint8, with its 4-byte header; possibly truncated) to the SSL `row`."""
    message_type, letter = read_u8(message, 0), np.int64(_HISTORY_LETTERS[min(read_u8(message, 0), 25)])
    if message_type == CLIENT_HELLO:
        _parse_client_hello(cursor, heap, message, row)
    elif message_type == SERVER_HELLO:
        _parse_server_hello(heap, message, row)
        if has_prefix(message, 6, b"\xcf\x21\xad\x74\xe5\x9a\x61\x11"):  # the `random` of a HelloRetryRequest
            letter = np.int64(ord("J"))
    elif message_type == _CERTIFICATE:
        set_text(heap, row.client_chain if cursor.is_client else row.chain, message, 7, len(message))
        if not cursor.is_client and row.client_chain.length < 0:
            row.client_chain.length = 0
    elif message_type == _SERVER_KEY_EXCHANGE and read_u8(message, 4) == 3 and row.cipher_number >= 0xC000:
        row.curve_number = read_be16(message, 5)
    elif message_type == _CLIENT_KEY_EXCHANGE:
        row.offers_ticket = 0
    _append_history(cursor, heap, row, letter)


@jit_helper(forceinline=True)
def _is_grease(value: int) -> bool:
    return value & 0x0F0F == 0x0A0A and value >> 8 == value & 255


@jit_helper
def _hash_session_id(message: Array) -> int:
    value = FNV_OFFSET
    for index in range(read_u8(message, 38)):
        value = update_hash(value, read_u8(message, 39 + index))
    return value if read_u8(message, 38) else -1


@jit_helper
def _find_extension(message: Array, offset: int, extension_type: int) -> tuple[int, int]:
    """Return the bounds of the data of `extension_type` in the list at `offset`; (0, 0) if absent or truncated."""
    while offset + 4 <= len(message):
        end = offset + 4 + read_be16(message, offset + 2)
        if read_be16(message, offset) == extension_type and end <= len(message):
            return offset + 4, end
        offset = end
    return 0, 0


@jit_helper
def _append_numbers(heap: Array, text: Record, message: Array, start: int, end: int, width: int) -> int:
    """Append the numbers of `width` bytes in `message[start:end]`, joined by "-", without GREASE. Return the count."""
    count = 0
    for offset in range(start, min(end, len(message)) - width + 1, width):
        value = read_be16(message, offset) if width == 2 else read_u8(message, offset)
        if not _is_grease(value):
            if count:
                append_byte(heap, text, ord("-"))
            append_integer(heap, text, value)
            count += 1
    return count


@jit_helper
def _parse_client_hello(cursor: Record, heap: Array, message: Array, row: Record) -> None:
    ciphers_start = 41 + read_u8(message, 38)
    ciphers_end = ciphers_start + read_be16(message, ciphers_start - 2)
    extensions = ciphers_end + 3 + read_u8(message, ciphers_end)
    start, end = _find_extension(message, extensions, _SERVER_NAME)
    if end > start + 5:
        set_text(heap, row.server_name, message, start + 5, min(end, start + 5 + read_be16(message, start + 3)))
    if row.hello_summary.length > 0 or len(message) < max(4 + (read_be32(message, 0) & 0xFFFFFF), ciphers_end):
        return  # fingerprints describe the first hello, and only a complete one
    start, end = _find_extension(message, extensions, _SESSION_TICKET)
    row.offers_ticket, row.session_id_hash, row.client_version = (
        end > start,
        _hash_session_id(message),
        read_be16(message, 4),
    )

    text = row.hello_summary
    append_integer(heap, text, row.client_version)
    append_byte(heap, text, ord(","))
    row.cipher_count, row.extension_count = _append_numbers(heap, text, message, ciphers_start, ciphers_end, 2), 0
    append_byte(heap, text, ord(","))
    offset = extensions
    while offset + 4 <= len(message):
        if row.extension_count and not _is_grease(read_be16(message, offset)):
            append_byte(heap, text, ord("-"))
        row.extension_count += _append_numbers(heap, text, message, offset, offset + 2, 2)
        offset += 4 + read_be16(message, offset + 2)
    for extension_type, width in ((_GROUPS, 2), (_POINT_FORMATS, 1)):
        append_byte(heap, text, ord(","))
        start, end = _find_extension(message, extensions, extension_type)
        _append_numbers(heap, text, message, start + width, end, width)

    append_literal(heap, text, b"|t|" if cursor.is_tcp else b"|q|")
    start, end = _find_extension(message, extensions, _SUPPORTED_VERSIONS)
    for offset in range(start + 1, end - 1, 2):
        if not _is_grease(read_be16(message, offset)):
            row.client_version = max(row.client_version, read_be16(message, offset))
    append_integer(heap, text, row.client_version)
    append_byte(heap, text, ord("|"))
    start, end = _find_extension(message, extensions, _ALPN)
    for offset in range(start + 3, min(end, start + 3 + read_u8(message, start + 2))):
        append_hexadecimal(heap, text, read_u8(message, offset), 2)
    offset = start + 2
    while offset < end:
        append_item(heap, row.client_alpn, message, offset + 1, min(end, offset + 1 + read_u8(message, offset)))
        offset += 1 + read_u8(message, offset)
    append_byte(heap, text, ord("|"))
    start, end = _find_extension(message, extensions, _SIGNATURE_ALGORITHMS)
    _append_numbers(heap, text, message, start + 2, end, 2)


@jit_helper
def _parse_server_hello(heap: Array, message: Array, row: Record) -> None:
    cipher_offset = 39 + read_u8(message, 38)
    if cipher_offset + 2 > len(message):
        return
    extensions = cipher_offset + 5
    start, end = _find_extension(message, extensions, _SUPPORTED_VERSIONS)
    row.version_number, row.cipher_number = read_be16(message, start if end else 4), read_be16(message, cipher_offset)
    start, end = _find_extension(message, extensions, _KEY_SHARE)
    if end:
        row.curve_number = read_be16(message, start)
    start, end = _find_extension(message, extensions, _ALPN)
    if end:
        set_text(heap, row.next_protocol, message, start + 3, end)
    if row.version_number >= 0x304:
        row.resumed = _find_extension(message, extensions, _PRE_SHARED_KEY)[1] > 0
    else:
        row.resumed = row.session_id_hash >= 0 and row.session_id_hash == _hash_session_id(message)


ANALYZER = Analyzer(
    "tls",
    _analyze_connections,
    _STATE,
    [SSL, X509],
    [
        Signature(TCP, CLIENT, rb"\x16\x03[\x00-\x04][\x00-\x40].\x01", matches_midstream=True),
        Signature(TCP, SERVER, rb"\x16\x03[\x00-\x04][\x00-\x40].\x02\x00..\x03", matches_midstream=True),
        Signature(TCP, CLIENT, rb"\x12[\x00\x01].{6}\x16\x03[\x00-\x04][\x00-\x40].\x01", matches_midstream=True),
        Signature(TCP, CLIENT, rb"[\x80-\x83].\x01\x03[\x00-\x03][\x00-\x02].\x00[\x00\x10]\x00[\x10-\x20]"),
    ],
)
