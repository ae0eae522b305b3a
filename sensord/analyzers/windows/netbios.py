"""The NetBIOS datagram service (RFC 1002, section 4.4): an unlogged row with the name of each sender."""

from sensord.analyzers.analyzer import EITHER, Analyzer, Signature
from sensord.analyzers.connections import define_struct
from sensord.analyzers.heap import append_byte
from sensord.analyzers.rows import emit_row, open_row
from sensord.analyzers.schema import Column, RecordType
from sensord.analyzers.streams import END, Context, apply_result, get_data, read_next
from sensord.capture.records import UDP
from sensord.capture.wire import read_be32, read_u8
from sensord.jit import Array, jit_helper, kernel

_PORT, _SOURCE_ADDRESS_OFFSET, _NAME_OFFSET, _NAME_BYTES = 138, 4, 15, 15  # a 16th byte is the name's suffix
_MACHINE_SUFFIXES = 0x00, 0x20  # the workstation and the server service

NETBIOS_DATAGRAM = RecordType(
    "netbios_datagram", [Column("sender", "addr"), Column("source_name", "string")], is_logged=False
)
_STATE = define_struct(has_client_row="?", has_server_row="?")


@kernel
def _analyze_connections(context: Context, states: Array, rows: Array) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count], and `rows` the pool of NETBIOS_DATAGRAM."""
    cursor = context.cursors[0]
    while read_next(context):
        state, data = states[cursor.connection_index], get_data(context)
        sender = cursor.orig_h if cursor.is_client else cursor.resp_h
        has_row = state.has_client_row if cursor.is_client else state.has_server_row
        is_direct = read_be32(data, _SOURCE_ADDRESS_OFFSET) == sender.low & 0xFFFFFFFF  # not relayed
        if cursor.event != END and not has_row and is_direct and _has_machine_name(data):
            index = open_row(cursor, rows)
            rows[index].sender = sender
            for position in range(_NAME_BYTES):
                append_byte(context.heap, rows[index].source_name, _decode_byte(data, position))
            emit_row(cursor, rows, index)
            state.has_client_row |= cursor.is_client
            state.has_server_row |= not cursor.is_client
        apply_result(context, len(data))


@jit_helper
def _decode_byte(data: Array, position: int) -> int:
    """Return byte `position` of the source name, whose nibbles are the letters A to P; -1 if they are not."""
    high, low = read_u8(data, _NAME_OFFSET + 2 * position) - 65, read_u8(data, _NAME_OFFSET + 2 * position + 1) - 65
    return high << 4 | low if 0 <= high < 16 and 0 <= low < 16 else -1


@jit_helper
def _has_machine_name(data: Array) -> bool:
    is_valid = read_u8(data, _NAME_OFFSET - 1) == 32 and _decode_byte(data, _NAME_BYTES) in _MACHINE_SUFFIXES
    for position in range(_NAME_BYTES):
        is_valid &= _decode_byte(data, position) >= 32
    return is_valid


ANALYZER = Analyzer(
    "netbios_dgm",
    _analyze_connections,
    _STATE,
    [NETBIOS_DATAGRAM],
    [Signature(UDP, EITHER, rb"[\x10-\x12].{13}\x20[A-P]{16}", (_PORT,))],
)
