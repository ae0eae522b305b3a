"""Siemens S7 over ISO-on-TCP (RFC 1006): a row per PDU, with its function code but not its values."""

from sensord.analyzers.analyzer import EITHER, Analyzer, Signature
from sensord.analyzers.connections import define_struct
from sensord.analyzers.rows import emit_row, open_row
from sensord.analyzers.schema import Column, Labels, RecordType
from sensord.analyzers.streams import DATA, END, NEED_MORE, REJECT, Context, apply_result, get_data, read_next
from sensord.capture.records import TCP
from sensord.capture.wire import read_be16, read_u8
from sensord.jit import Array, Record, jit_helper, kernel

_PDU_START, _COTP_DATA, _PROTOCOL_ID = 7, 0x02F0, 0x32
_JOB, _ACK, _ACK_DATA, _USER_DATA = 1, 2, 3, 7
_GROUP = 0x100  # added to the function group of a user data PDU
# fmt: off
_FUNCTION_NAMES = {
    0x00: "CPU Services", 0x04: "Read Variable", 0x05: "Write Variable", 0x1A: "Request Download",
    0x1B: "Download Block", 0x1C: "Download Ended", 0x1D: "Start Upload", 0x1E: "Upload", 0x1F: "End Upload",
    0x28: "PLC Control", 0x29: "PLC Stop", 0xF0: "Setup Communication",
    _GROUP: "Mode Transition", _GROUP + 1: "Programmer Commands", _GROUP + 2: "Cyclic Services",
    _GROUP + 3: "Block Functions", _GROUP + 4: "CPU Functions", _GROUP + 5: "Security", _GROUP + 6: "PBC BSEND",
    _GROUP + 7: "Time Functions",
}
# fmt: on
_ROSCTR_NAMES = {_JOB: "Job-Request", _ACK: "ACK", _ACK_DATA: "ACK-Data", _USER_DATA: "User-Data"}
_WRITE_FUNCTIONS = (0x05, 0x1A, 0x1B, 0x1C, 0x28, 0x29)
_WRITE_SUBFUNCTIONS = (0x0108, 0x0109, 0x0702, 0x0704)  # group and subfunction: modify or force a variable, set clock

S7COMM = RecordType(
    "s7comm",
    [
        Column("is_orig", "bool"),
        Column("rosctr_code", "count"),
        Column("rosctr_name", "string", labels=Labels("rosctr_code", _ROSCTR_NAMES)),
        Column("pdu_reference", "count"),
        Column("function_code", "count"),  # of a user data PDU: the function group
        Column("function_name", "string", labels=Labels("function_key", _FUNCTION_NAMES)),
        Column("subfunction_code", "count"),
        Column("error_class", "count"),
        Column("error_code", "count"),
        Column("is_write", "bool"),  # the function writes to the device or controls it
        Column("is_request", "bool", is_logged=False),
        Column("function_key", "count", is_logged=False),
    ],
)

_STATE = define_struct(is_continuation=("u1", 2))  # by `cursor.is_client`: the previous TPDU did not end its PDU


@kernel
def _analyze_connections(context: Context, states: Array, rows: Array) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count], and `rows` the pool of S7COMM."""
    cursor = context.cursors[0]
    while read_next(context):
        apply_result(context, _parse_event(cursor, get_data(context), states[cursor.connection_index], rows))


@jit_helper
def _parse_event(cursor: Record, data: Array, state: Record, rows: Array) -> int:
    if cursor.event == END or len(data) < _PDU_START:
        return NEED_MORE
    length, side = read_be16(data, 2), int(cursor.is_client)
    if read_be16(data, 0) != 0x0300 or length < _PDU_START:
        return REJECT
    if len(data) < length and cursor.event == DATA:
        return NEED_MORE
    pdu = data[_PDU_START:length]
    if read_be16(data, 4) == _COTP_DATA and len(pdu):
        if read_u8(pdu, 0) == _PROTOCOL_ID and len(pdu) >= 10 and not state.is_continuation[side]:
            index = open_row(cursor, rows)
            rows[index].is_orig = cursor.is_client
            _parse_pdu(pdu, rows[index])
            emit_row(cursor, rows, index)
        state.is_continuation[side] = read_u8(data, 6) < 0x80
    return length


@jit_helper
def _parse_pdu(pdu: Array, row: Record) -> None:
    row.rosctr_code, row.pdu_reference, start = read_u8(pdu, 1), read_be16(pdu, 4), 10
    row.is_request, row.is_write = row.rosctr_code == _JOB, 0
    if row.rosctr_code in (_ACK, _ACK_DATA):
        row.error_class, row.error_code, start = read_u8(pdu, 10), read_u8(pdu, 11), 12
    parameters = pdu[start : start + read_be16(pdu, 6)]
    if row.rosctr_code == _USER_DATA and len(parameters) >= 7:
        row.function_code, row.subfunction_code = read_u8(parameters, 5) & 0x3F, read_u8(parameters, 6)
        row.function_key, row.is_request = _GROUP + row.function_code, read_u8(parameters, 5) >> 6 == 1
        row.is_write = (row.function_code << 8 | row.subfunction_code) in _WRITE_SUBFUNCTIONS
    elif row.rosctr_code != _USER_DATA and len(parameters):
        row.function_code = row.function_key = read_u8(parameters, 0)
        row.is_write = row.function_code in _WRITE_FUNCTIONS


# The COTP connection request is not specific to S7, so detection starts at the first data TPDU.
_SIGNATURE = Signature(TCP, EITHER, rb"\x03\x00..\x02\xf0[\x00\x80]\x32[\x01-\x03\x07]", matches_midstream=True)
ANALYZER = Analyzer("s7comm", _analyze_connections, _STATE, [S7COMM], [_SIGNATURE])
