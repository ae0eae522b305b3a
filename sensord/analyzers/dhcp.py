"""DHCP (RFC 2131, RFC 2132): an unlogged row per message, and a row of dhcp.log per transaction.

A transaction spans connections, because of broadcasts, so its messages are joined by a postprocessor.
"""

from sensord.analyzers.addresses import set_ipv4_address, set_mac_text
from sensord.analyzers.analyzer import EITHER, Analyzer, Signature
from sensord.analyzers.connections import define_struct
from sensord.analyzers.dhcp_transactions import (
    COMMON_COLUMNS,
    CONNECTION_END,
    CONNECTION_START,
    DHCP,
    TYPE_LABELS,
    TransactionJoiner,
)
from sensord.analyzers.heap import append_byte, append_text, set_text
from sensord.analyzers.rows import emit_row, open_row
from sensord.analyzers.schema import Column, RecordType
from sensord.analyzers.streams import END, REJECT, Context, apply_result, get_data, read_next
from sensord.capture.records import SECOND, UDP
from sensord.capture.wire import read_be32, read_u8
from sensord.jit import Array, Record, jit_helper, kernel

_MAGIC_COOKIE, _OPTIONS_START = 0x63825363, 240
_PAD, _HOST_NAME, _DOMAIN, _REQUESTED_ADDRESS, _LEASE_TIME, _MESSAGE_TYPE = 0, 12, 15, 50, 51, 53
_MESSAGE, _VENDOR_CLASS, _CLIENT_FQDN, _END_OPTION = 56, 60, 81, 255

DHCP_MESSAGE = RecordType(
    "dhcp_message",
    [
        Column("xid", "count"),
        Column("msg_type", "string", labels=TYPE_LABELS),
        Column("msg_type_code", "count"),
        *COMMON_COLUMNS,
    ],
    is_logged=False,
    create_postprocessor=TransactionJoiner,
)

_STATE = define_struct(is_confirmed="?")


@kernel
def _analyze_connections(context: Context, states: Array, rows: Array, _transactions: Array) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count], and `rows` the pool of DHCP_MESSAGE."""
    cursor = context.cursors[0]
    while read_next(context):
        state, data = states[cursor.connection_index], get_data(context)
        is_message = read_be32(data, _OPTIONS_START - 4) == _MAGIC_COOKIE
        if (is_message and not state.is_confirmed) or (cursor.event == END and state.is_confirmed):
            index, state.is_confirmed = open_row(cursor, rows), True
            rows[index].msg_type_code = CONNECTION_START if is_message else CONNECTION_END
            emit_row(cursor, rows, index)
        if is_message:
            index = open_row(cursor, rows)
            _parse_message(cursor, context.heap, data, rows[index])
            emit_row(cursor, rows, index)
        apply_result(context, len(data) if state.is_confirmed else REJECT)


@jit_helper
def _parse_message(cursor: Record, heap: Array, data: Array, row: Record) -> None:
    is_request, sender = read_u8(data, 0) == 1, cursor.orig_h if cursor.is_client else cursor.resp_h
    row.xid, row.msg_type_code = read_be32(data, 4), 0
    set_mac_text(heap, row.mac, data, 28)
    if is_request and sender.low & 0xFFFFFFFF and not read_be32(data, 24):  # a relay agent sets giaddr
        row.client_addr = sender
    if not is_request and read_be32(data, 16):
        row.server_addr = sender
        set_ipv4_address(row.assigned_addr, data, 16)
    offset = _OPTIONS_START
    while offset < len(data) and read_u8(data, offset) != _END_OPTION:
        option, start = read_u8(data, offset), offset + 2
        offset = offset + 1 if option == _PAD else start + read_u8(data, offset + 1)
        if start < offset <= len(data):
            _parse_option(heap, data[start:offset], option, is_request, row)


@jit_helper
def _parse_option(heap: Array, value: Array, option: int, is_request: bool, row: Record) -> None:
    end = len(value)
    while end and not value[end - 1]:
        end -= 1
    if option == _MESSAGE_TYPE:
        row.msg_type_code = value[0]
    elif option == _MESSAGE:
        set_text(heap, row.client_message if is_request else row.server_message, value, 0, end)
    elif not is_request:
        if option == _DOMAIN:
            set_text(heap, row.domain, value, 0, end)
        elif option == _LEASE_TIME and len(value) == 4:
            row.lease_time = read_be32(value, 0) * SECOND
    elif option in (_HOST_NAME, _VENDOR_CLASS):
        set_text(heap, row.host_name if option == _HOST_NAME else row.client_software, value, 0, end)
    elif option == _REQUESTED_ADDRESS and len(value) == 4:
        set_ipv4_address(row.requested_addr, value, 0)
    elif option == _CLIENT_FQDN and not value[0] & 4:
        set_text(heap, row.client_fqdn, value, 3, end)
    elif option == _CLIENT_FQDN and row.client_fqdn.length < 0:  # the E flag: DNS wire format (RFC 4702)
        offset = 3
        while read_u8(value, offset):
            length = read_u8(value, offset)
            if offset > 3:
                append_byte(heap, row.client_fqdn, ord("."))
            append_text(heap, row.client_fqdn, value, offset + 1, offset + 1 + length)
            offset += 1 + length


ANALYZER = Analyzer(
    "dhcp",
    _analyze_connections,
    _STATE,
    [DHCP_MESSAGE, DHCP],
    [Signature(UDP, EITHER, rb"[\x01\x02][\x01\x06]\x06[\x00-\x10].{28}")],
)
