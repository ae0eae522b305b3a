"""Connection-oriented DCE-RPC (C706, MS-RPCE) over TCP and named pipes: a row per call. Arguments are not copied."""

from typing import NamedTuple

import numpy as np

from sensord.analyzers.analyzer import CLIENT, SERVER, Analyzer, Signature
from sensord.analyzers.column_cache import ColumnCache
from sensord.analyzers.connections import define_struct
from sensord.analyzers.heap import (
    append_byte,
    append_hexadecimal,
    append_text,
    copy_text,
    free_block,
    free_text,
    get_text,
)
from sensord.analyzers.rows import ROW_QUEUE, discard_row, emit_row, open_row, pop_row, push_row
from sensord.analyzers.scanning import has_prefix
from sensord.analyzers.schema import MISSING, Column, Postprocessor, RecordType
from sensord.analyzers.streams import DATA, END, GAP, NEED_MORE, REJECT, Context, apply_result, get_data, read_next
from sensord.analyzers.windows.authentication import AUTHENTICATION, finish_authentication, parse_security_token
from sensord.analyzers.windows.fields import set_string
from sensord.analyzers.windows.kerberos import KERBEROS
from sensord.analyzers.windows.keyed_rows import remove_row
from sensord.analyzers.windows.ntlm import NTLM
from sensord.analyzers.windows.rpc_interfaces import get_interface
from sensord.capture.records import TCP
from sensord.capture.wire import read_be16, read_be32, read_integer, read_u8
from sensord.jit import Array, Record, jit_helper, kernel

MAX_PENDING_CALLS = 64  # per connection
MAX_CONTEXTS = 256  # presentation contexts per association; the older half is then dropped
REQUEST, RESPONSE, FAULT, BIND, BIND_ACK, BIND_NAK, ALTER_CONTEXT, AUTH3 = 0, 2, 3, 11, 12, 13, 14, 16  # PDU types
PACKET_PRIVACY = 6  # the `auth_level` that encrypts arguments
_FIRST_FRAGMENT, _LAST_FRAGMENT, _HAS_OBJECT = 1, 2, 0x80
_HEADER_BYTES, _CALL_HEADER_BYTES, _UUID_TEXT_BYTES = 16, 24, 36
_CONTEXT_BYTES = 2 + _UUID_TEXT_BYTES


def _get_names(_row_index: int, uuid: str, opnum: int) -> tuple[str, str]:
    interface = get_interface(uuid)
    return interface.name, interface.operations.get(opnum) or f"unknown-{opnum}"


def _create_postprocessor() -> Postprocessor:
    cache = ColumnCache(DCE_RPC, ["interface_uuid", "opnum"], ["endpoint", "operation"])
    return lambda batches: cache.fill_columns(batches["dce_rpc"], _get_names)


DCE_RPC = RecordType(
    "dce_rpc",
    [
        Column("rtt", "interval"),
        Column("named_pipe", "string"),
        Column("endpoint", "string"),
        Column("operation", "string"),
        Column("interface_uuid", "string", is_logged=False),
        Column("opnum", "count", is_logged=False),
        Column("status", "count", is_logged=False),  # 0 for a response, a fault's status, or missing without either
        Column("auth_level", "count", is_logged=False),  # missing if the request has no verifier
        Column("request_bytes", "count", is_logged=False),  # of the arguments in the first fragment
        # NetrServerReqChallenge only: the first 5 bytes are equal, which MS-NRPC 3.1.4.1 forbids (CVE-2020-1472)
        Column("has_weak_challenge", "bool", is_logged=False),
        Column("key", "int", is_logged=False),  # the association and the call ID
    ],
    create_postprocessor=_create_postprocessor,
)

# The state of a TCP connection or of a named pipe. Its rows are never emitted.
ASSOCIATION = RecordType(
    "dce_rpc_association",
    [
        Column("named_pipe", "string"),
        Column("contexts", "bytes", is_logged=False),  # each a big-endian 16-bit ID and the text of a UUID
        Column("client_buffer", "bytes", is_logged=False, is_sensitive=True),  # an incomplete PDU from a pipe
        Column("server_buffer", "bytes", is_logged=False, is_sensitive=True),
        Column("number", "count"),  # unique within the connection
    ],
    is_internal=True,
)

RPC_STATE = define_struct(authentication=AUTHENTICATION, association_count="i8", pending_calls=ROW_QUEUE)
_STATE = define_struct(rpc=RPC_STATE, association_index="i8", pdu_count="i8", has_gap="?")


class RpcPools(NamedTuple):
    """The row pools of RPC_RECORD_TYPES."""

    calls: Array
    associations: Array
    ntlm: Array
    kerberos: Array


RPC_RECORD_TYPES = (DCE_RPC, ASSOCIATION, NTLM, KERBEROS)


@kernel
def _analyze_connections(
    context: Context, states: Array, calls: Array, associations: Array, ntlm: Array, kerberos: Array
) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count]; the rest are pools of RPC_RECORD_TYPES."""
    cursor, pools = context.cursors[0], RpcPools(calls, associations, ntlm, kerberos)
    while read_next(context):
        state, data, result = states[cursor.connection_index], get_data(context), NEED_MORE
        length = measure_pdu(data, 0)
        state.has_gap |= cursor.event == GAP
        if cursor.event == END:
            finish_calls(cursor, state.rpc, pools)
            discard_row(associations, state.association_index)
        elif length and (length <= len(data) or cursor.event != DATA):
            state.association_index = state.association_index or open_association(cursor, state.rpc, associations)
            _parse_pdu(cursor, context.heap, data[:length], state.rpc, associations[state.association_index], pools)
            result, state.pdu_count = length, state.pdu_count + 1
        elif not length and len(data) >= _HEADER_BYTES and state.pdu_count < 2 and not state.has_gap:
            result = REJECT  # the signature also occurs by chance, at the start of a segment of binary data
        elif not length and cursor.event == DATA:  # after a gap: skip to the next header
            while result + _HEADER_BYTES <= len(data) and not measure_pdu(data, result):
                result += 1
        apply_result(context, result)


@jit_helper
def _read_integer(pdu: Array, offset: int, size: int) -> int:
    """Return the integer of `size` bytes at `offset`, in the byte order that the header of `pdu` declares."""
    return read_integer(pdu, offset, size, read_u8(pdu, 4) & 0x10 == 0)


@jit_helper
def measure_pdu(data: Array, start: int) -> int:
    """Return the length of the PDU at `start`; 0 if its header is incomplete or invalid."""
    if (
        read_be16(data, start) & 0xFFFE != 0x0500
        or read_u8(data, start + 2) > 20
        or read_be32(data, start + 4) & 0xEEFCFFFF
    ):
        return 0
    length = _read_integer(data[start:], 8, 2)
    return length if min(length, len(data) - start) >= _HEADER_BYTES else 0


@jit_helper
def open_association(cursor: Record, state: Record, associations: Array) -> int:
    """Return the index of a new ASSOCIATION row of the connection with the RPC_STATE `state`."""
    index = open_row(cursor, associations)
    associations[index].number = state.association_count = state.association_count + 1
    return index


@jit_helper
def finish_calls(cursor: Record, state: Record, pools: RpcPools) -> None:
    """Emit the open rows of the RPC_STATE `state` at the end of its connection."""
    finish_authentication(cursor, state.authentication, pools.ntlm, pools.kerberos, MISSING, MISSING)
    while state.pending_calls.head:
        emit_row(cursor, pools.calls, pop_row(pools.calls, state.pending_calls, 0))


@jit_helper
def _drop_prefix(heap: Array, text: Record, count: int) -> None:
    """Remove the first `count` bytes of `text`."""
    offset, length = np.int64(text.offset), np.int64(text.length)
    text.length = 0
    append_text(heap, text, heap, offset + count, offset + length)
    free_block(heap, offset, length)


@jit_helper
def parse_pipe_data(
    cursor: Record, heap: Array, data: Array, buffer: Record, state: Record, association: Record, pools: RpcPools
) -> None:
    """Parse `data` (uint8), the next bytes of one direction of a named pipe, after the incomplete PDU in `buffer`."""
    append_text(heap, buffer, data, 0, len(data))
    data, offset = get_text(heap, buffer), 0
    length = measure_pdu(data, 0)
    while 0 < length <= len(data) - offset:
        _parse_pdu(cursor, heap, data[offset : offset + length], state, association, pools)
        offset += length
        length = measure_pdu(data, offset)
    if not length and (len(data) - offset >= _HEADER_BYTES or read_u8(data, offset) != 5):
        free_text(heap, buffer)
    elif offset:
        _drop_prefix(heap, buffer, offset)


@jit_helper
def _add_contexts(cursor: Record, heap: Array, pdu: Array, contexts: Record) -> None:
    """Append the presentation contexts of the bind or alter_context `pdu` to `contexts`."""
    offset = 28
    for _ in range(read_u8(pdu, 24)):
        if offset + 24 > len(pdu):
            return
        if contexts.length >= MAX_CONTEXTS * _CONTEXT_BYTES:
            cursor.truncated_messages += 1
            _drop_prefix(heap, contexts, MAX_CONTEXTS // 2 * _CONTEXT_BYTES)
        context_id = _read_integer(pdu, offset, 2)
        append_byte(heap, contexts, context_id >> 8)
        append_byte(heap, contexts, context_id)
        start = offset + 4
        for size in (4, 2, 2, 2, 6):  # the last two groups of a UUID are byte strings
            if start > offset + 4:
                append_byte(heap, contexts, ord("-"))
            value = _read_integer(pdu, start, size) if start < offset + 12 else read_integer(pdu, start, size, True)
            append_hexadecimal(heap, contexts, value, 2 * size)
            start += size
        offset += 24 + 20 * read_u8(pdu, offset + 2)


@jit_helper
def _open_call(cursor: Record, heap: Array, pdu: Array, trailer: int, association: Record, calls: Array) -> int:
    """Return a new row for the request `pdu`, whose verifier is at offset `trailer`; 0 if its bind was not seen."""
    contexts, context_id = get_text(heap, association.contexts), _read_integer(pdu, 20, 2)
    offset = len(contexts) - _CONTEXT_BYTES
    while offset >= 0 and read_be16(contexts, offset) != context_id:
        offset -= _CONTEXT_BYTES
    if offset < 0:
        cursor.unbound_rpc_calls += 1
        return 0
    index = open_row(cursor, calls)
    row, stub_end = calls[index], trailer
    set_string(heap, row.interface_uuid, contexts, offset + 2, offset + _CONTEXT_BYTES, False)
    if row.interface_uuid.length < 0:  # the heap is full
        discard_row(calls, index)
        return 0
    copy_text(heap, row.named_pipe, association.named_pipe)
    if trailer < len(pdu):
        row.auth_level, stub_end = read_u8(pdu, trailer + 1), trailer - read_u8(pdu, trailer + 2)
    row.opnum = _read_integer(pdu, 22, 2)
    row.request_bytes = max(stub_end - _CALL_HEADER_BYTES - (16 if read_u8(pdu, 3) & _HAS_OBJECT else 0), 0)
    is_readable = row.auth_level != PACKET_PRIVACY and read_u8(pdu, 3) & _LAST_FRAGMENT and 32 <= stub_end <= len(pdu)
    if row.opnum == 4 and is_readable and has_prefix(contexts, offset + 2, b"12345678-1234-abcd-ef00-01234567cffb"):
        row.has_weak_challenge = read_be32(pdu, stub_end - 8) == read_be32(pdu, stub_end - 7)
    return index


@jit_helper
def _parse_pdu(cursor: Record, heap: Array, pdu: Array, state: Record, association: Record, pools: RpcPools) -> None:
    """Parse `pdu` (uint8), which has a valid header and may be truncated. `state` is an RPC_STATE."""
    pdu_type, token_length, pending = read_u8(pdu, 2), _read_integer(pdu, 10, 2), state.pending_calls
    trailer = max(_read_integer(pdu, 8, 2) - (token_length + 8 if token_length else 0), _HEADER_BYTES)
    key = (association.number & 0x7FFFFFFF) << 32 | _read_integer(pdu, 12, 4)
    success = status = MISSING
    if pdu_type == REQUEST:
        if read_u8(pdu, 3) & _FIRST_FRAGMENT and len(pdu) >= _CALL_HEADER_BYTES:
            index = _open_call(cursor, heap, pdu, trailer, association, pools.calls)
            if index:
                pools.calls[index].key = key
                push_row(pools.calls, pending, index)
            if pending.length > MAX_PENDING_CALLS:
                cursor.evicted_transactions += 1
                emit_row(cursor, pools.calls, pop_row(pools.calls, pending, 0))
    elif pdu_type in (RESPONSE, FAULT):
        status = _read_integer(pdu, 24, 4) if pdu_type == FAULT else 0
        index = remove_row(pools.calls, pending, key)
        if index:
            row = pools.calls[index]
            row.status, row.rtt = status, cursor.time - row.ts if cursor.time > row.ts else MISSING
            emit_row(cursor, pools.calls, index)
    elif BIND <= pdu_type <= AUTH3:
        if pdu_type in (BIND, ALTER_CONTEXT):
            _add_contexts(cursor, heap, pdu, association.contexts)
        elif pdu_type == BIND_ACK and _read_integer(pdu, 24, 2) > 1:
            set_string(heap, association.named_pipe, pdu, 26, 25 + _read_integer(pdu, 24, 2), False)
        if token_length and pdu_type != BIND_NAK:
            token = pdu[trailer + 8 :]
            success = parse_security_token(cursor, heap, token, state.authentication, pools.ntlm, pools.kerberos)
    if max(success, status) != MISSING:
        finish_authentication(cursor, state.authentication, pools.ntlm, pools.kerberos, success, status)


_HEADER = rb"\x05[\x00\x01]%b.[\x00\x10]\x00\x00\x00"

ANALYZER = Analyzer(
    "dce_rpc",
    _analyze_connections,
    _STATE,
    RPC_RECORD_TYPES,
    [
        Signature(TCP, CLIENT, _HEADER % rb"[\x00\x0b\x0e]", matches_midstream=True),
        Signature(TCP, SERVER, _HEADER % rb"[\x02\x0c\x0f]"),
    ],
)
