"""SSH (RFC 4253): a row per connection, with banners, negotiated algorithms and inferred authentication results.

Authentication is inferred from the lengths of the server's encrypted TCP segments, so, unlike the other columns,
`auth_attempts` and `auth_success` depend on segmentation.
"""

import base64
import hashlib

import numpy as np

from sensord.analyzers.analyzer import EITHER, Analyzer, Signature
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.connections import define_struct
from sensord.analyzers.event_loop import dispatch_events
from sensord.analyzers.heap import TEXT, free_text, get_text, set_text
from sensord.analyzers.lines import find_line_end, set_line_text
from sensord.analyzers.rows import emit_row, open_row
from sensord.analyzers.scanning import find_byte, has_prefix
from sensord.analyzers.schema import Column, RecordType
from sensord.analyzers.streams import END, GAP, NEED_MORE, STOP, Context
from sensord.capture.records import TCP
from sensord.capture.wire import read_be32, read_u8
from sensord.jit import Array, Record, jit_helper, kernel

MAX_PACKET_BYTES = 35_000  # RFC 4253, section 6.1
MAX_ALGORITHMS, MAX_ALGORITHM_BYTES = 128, 64  # per name list; per name
MAX_ENCRYPTED_SEGMENTS = 256  # from the server, without an inferred success
_BANNER, _KEY_EXCHANGE, _ENCRYPTED, _UNPARSED = range(4)  # phases of a direction
_KEXINIT, _NEWKEYS, _KEXDH_REPLY, _KEX_DH_GEX_REPLY = 20, 21, 31, 33
_NAME_LISTS_START = 22  # after the packet length, padding length, message type and cookie
# Lengths of encrypted messages, relative to that of SERVICE_ACCEPT
_SUCCESS_DELTA, _TYPICAL_FAILURE_DELTA, _MAX_FAILURE_DELTA, _MIN_BANNER_DELTA = -16, 32, 96, 257


def _add_fingerprints(batches: dict[str, RecordBatch]) -> None:
    """Set `host_key_fingerprint` in OpenSSH's format."""
    batch = batches["ssh"]
    keys, key_indices = batch.get_distinct_values("host_key_blob")
    fingerprints = [
        "SHA256:" + base64.b64encode(hashlib.sha256(key).digest()).decode().rstrip("=") if key else None for key in keys
    ]
    batch.set_values("host_key_fingerprint", fingerprints, key_indices)


SSH = RecordType(
    "ssh",
    [
        Column("version", "count"),
        Column("auth_success", "bool"),
        Column("auth_attempts", "count"),
        *(Column(name, "string") for name in ("client", "server", "cipher_alg", "mac_alg", "compression_alg")),
        *(Column(name, "string") for name in ("kex_alg", "host_key_alg", "host_key_fingerprint")),
        # Unlike `auth_attempts`, includes the first failure: the only one of a client that does not try "none".
        Column("auth_rejections", "count", is_logged=False),
        Column("host_key_blob", "bytes", is_logged=False),
    ],
    create_postprocessor=lambda: _add_fingerprints,
)

# Arrays are indexed by `cursor.is_client`. `versions` are 1, 2, or 3 for "1.99", which supports both.
_STATE = define_struct(
    first_kexinit=TEXT,
    row="i8",
    accept_length="i8",
    failure_length="i8",
    segment_count="i8",
    phases=("i8", 2),
    versions=("i8", 2),
    is_first_kexinit_from_client="?",
    has_encrypted_request="?",
    has_skipped_banner="?",
)


@kernel
def _analyze_connections(context: Context, states: Array, rows: Array) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count], and `rows` the pool of SSH."""
    dispatch_events(context, states, _parse_event, (rows,))


@jit_helper
def _parse_event(cursor: Record, heap: Array, data: Array, state: Record, rows: Array) -> int:
    if cursor.event == END:
        emit_row(cursor, rows, state.row)
        return 0
    if not state.row:
        state.row = open_row(cursor, rows)
        rows[state.row].auth_attempts = rows[state.row].auth_rejections = 0
    row, side = rows[state.row], int(cursor.is_client)
    phase = state.phases[side]
    if phase == _UNPARSED:
        return STOP if state.phases[1 - side] == _UNPARSED else len(data)
    if phase == _ENCRYPTED:
        if cursor.is_client:
            state.has_encrypted_request = True
        elif cursor.event == GAP or _infer_authentication(cursor, heap, len(data), state, row):
            return STOP
        return len(data)
    if phase == _BANNER:
        return _parse_banner(cursor, heap, data, state, row)
    length = 4 + read_be32(data, 0)
    if len(data) < 6 and cursor.event != GAP:
        return NEED_MORE
    if not 6 <= length <= MAX_PACKET_BYTES or (cursor.event == GAP and len(data) + cursor.gap_length > length):
        state.phases[side] = _UNPARSED
        return len(data)
    if cursor.event == GAP:
        return length
    if len(data) < length:
        return NEED_MORE
    message_type = read_u8(data, 5)
    if message_type == _NEWKEYS:
        state.phases[side] = _ENCRYPTED
    elif message_type == _KEXINIT and state.first_kexinit.length <= 0:
        set_text(heap, state.first_kexinit, data, 0, length)
        state.is_first_kexinit_from_client = cursor.is_client
    elif message_type == _KEXINIT and state.is_first_kexinit_from_client != cursor.is_client:
        if cursor.is_client:
            _negotiate_algorithms(heap, row, data[:length], get_text(heap, state.first_kexinit))
        else:
            _negotiate_algorithms(heap, row, get_text(heap, state.first_kexinit), data[:length])
        free_text(heap, state.first_kexinit)
    elif message_type in (_KEXDH_REPLY, _KEX_DH_GEX_REPLY) and not cursor.is_client:
        # KEX_DH_GEX_GROUP has the number of KEXDH_REPLY, but does not start with a key type name.
        key_end = 10 + read_be32(data, 6)
        if 0 < read_be32(data, 10) <= MAX_ALGORITHM_BYTES and key_end <= length:
            set_text(heap, row.host_key_blob, data, 10, key_end)
    return length


@jit_helper
def _parse_banner(cursor: Record, heap: Array, data: Array, state: Record, row: Record) -> int:
    """Consume one line. A server may send other lines before its identification string."""
    end, side = find_line_end(cursor, data), int(cursor.is_client)
    if end and has_prefix(data, 0, b"SSH-"):
        set_line_text(heap, row.client if cursor.is_client else row.server, data, 0, end)
        state.versions[side] = 3 if has_prefix(data, 4, b"1.99") else 2 if read_u8(data, 4) == ord("2") else 1
        state.phases[side] = _UNPARSED if state.versions[side] == 1 else _KEY_EXCHANGE
        common_versions = state.versions[0] & state.versions[1]
        if common_versions:
            row.version = min(common_versions, 2)
    return end


@jit_helper
def _negotiate_algorithms(heap: Array, row: Record, client: Array, server: Array) -> None:
    """Set the algorithms of `row` from both KEXINIT packets. Directional ones are those from server to client."""
    _select_algorithm(heap, row.kex_alg, client, server, 0)
    _select_algorithm(heap, row.host_key_alg, client, server, 1)
    _select_algorithm(heap, row.cipher_alg, client, server, 3)
    _select_algorithm(heap, row.mac_alg, client, server, 5)
    _select_algorithm(heap, row.compression_alg, client, server, 7)


@jit_helper
def _find_name_list(packet: Array, list_index: int) -> tuple[int, int]:
    """Return the bounds of name list `list_index` in a KEXINIT `packet`."""
    offset = _NAME_LISTS_START
    for _ in range(list_index):
        offset += 4 + read_be32(packet, offset)
    return offset + 4, min(offset + 4 + read_be32(packet, offset), len(packet))


@jit_helper
def _find_name_end(packet: Array, start: int, list_end: int) -> int:
    comma = find_byte(packet, start, list_end, ord(","))
    return list_end if comma < 0 else comma


@jit_helper
def _select_algorithm(heap: Array, text: Record, client: Array, server: Array, list_index: int) -> None:
    """Set `text` to the client's first name in list `list_index` that the server also lists."""
    start, list_end = _find_name_list(client, list_index)
    for _ in range(MAX_ALGORITHMS):
        length = _find_name_end(client, start, list_end) - start
        if not 0 < length <= MAX_ALGORITHM_BYTES:
            return
        server_start, server_list_end = _find_name_list(server, list_index)
        while server_start < server_list_end:
            server_end, index = _find_name_end(server, server_start, server_list_end), 0
            while index < length and read_u8(client, start + index) == read_u8(server, server_start + index):
                index += 1
            if index == length == server_end - server_start:
                set_text(heap, text, client, start, start + length)
                return
            server_start = server_end + 1
        start += length + 1


@jit_helper
def _infer_authentication(cursor: Record, heap: Array, length: int, state: Record, row: Record) -> bool:
    """Classify an encrypted server segment of `length` bytes. Return True if there is nothing more to infer.

    The first reply is SERVICE_ACCEPT. The next is the USERAUTH_FAILURE for the method "none", which is not an attempt.
    """
    state.segment_count += 1
    if state.segment_count > MAX_ENCRYPTED_SEGMENTS:
        cursor.truncated_messages += 1
        return True
    if has_prefix(get_text(heap, row.compression_alg), 0, b"zlib"):
        return True
    delta = length - state.accept_length
    if not state.accept_length:
        state.accept_length = length * np.int64(state.has_encrypted_request)
    elif delta == _SUCCESS_DELTA:
        row.auth_attempts, row.auth_success = row.auth_attempts + 1, 1
        return True
    elif not state.failure_length and delta >= _MIN_BANNER_DELTA and not state.has_skipped_banner:
        state.has_skipped_banner = True
    elif not state.failure_length:
        state.failure_length, row.auth_rejections = length, 1
    elif length == state.failure_length or (
        # The first failure shared its segment with EXT_INFO or a banner.
        state.failure_length - state.accept_length > _MAX_FAILURE_DELTA and 0 <= delta <= _TYPICAL_FAILURE_DELTA
    ):
        state.failure_length, row.auth_attempts, row.auth_success = length, row.auth_attempts + 1, 0
        row.auth_rejections += 1
    return False


ANALYZER = Analyzer(
    "ssh", _analyze_connections, _STATE, [SSH], [Signature(TCP, EITHER, rb"SSH-[12]\.", matches_midstream=True)]
)
