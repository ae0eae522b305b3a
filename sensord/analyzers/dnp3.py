"""DNP3 (IEEE 1815) over TCP and UDP: a row per request with its response, or per unsolicited response."""

from sensord.analyzers.analyzer import EITHER, Analyzer, Signature
from sensord.analyzers.connections import define_struct
from sensord.analyzers.rows import emit_row, open_row
from sensord.analyzers.schema import Column, Labels, RecordType
from sensord.analyzers.streams import DATA, END, NEED_MORE, REJECT, Context, apply_result, get_data, read_next
from sensord.capture.records import TCP, UDP
from sensord.capture.wire import read_be16, read_le16, read_u8
from sensord.jit import Array, Record, jit_helper, kernel

_START_BYTES, _HEADER_BYTES, _FIRST_SEGMENT = 0x0564, 10, 0x40
_CONFIRM, _RESPONSE, _UNSOLICITED_RESPONSE, _AUTHENTICATE_RESPONSE = 0, 0x81, 0x82, 0x83
# fmt: off
_FUNCTION_NAMES = dict(enumerate((
    "CONFIRM", "READ", "WRITE", "SELECT", "OPERATE", "DIRECT_OPERATE", "DIRECT_OPERATE_NR", "IMMED_FREEZE",
    "IMMED_FREEZE_NR", "FREEZE_CLEAR", "FREEZE_CLEAR_NR", "FREEZE_AT_TIME", "FREEZE_AT_TIME_NR", "COLD_RESTART",
    "WARM_RESTART", "INITIALIZE_DATA", "INITIALIZE_APPL", "START_APPL", "STOP_APPL", "SAVE_CONFIG",
    "ENABLE_UNSOLICITED", "DISABLE_UNSOLICITED", "ASSIGN_CLASS", "DELAY_MEASURE", "RECORD_CURRENT_TIME", "OPEN_FILE",
    "CLOSE_FILE", "DELETE_FILE", "GET_FILE_INFO", "AUTHENTICATE_FILE", "ABORT_FILE", "ACTIVATE_CONFIG",
    "AUTHENTICATE_REQ", "AUTHENTICATE_REQ_NR",
))) | dict(enumerate(("RESPONSE", "UNSOLICITED_RESPONSE", "AUTHENTICATE_RESP"), _RESPONSE))
# fmt: on
_WRITE_FUNCTIONS = (*range(2, 23), 27, 31)

DNP3 = RecordType(
    "dnp3",
    [
        Column("fc_request", "string", labels=Labels("request_code", _FUNCTION_NAMES)),
        Column("fc_reply", "string", labels=Labels("reply_code", _FUNCTION_NAMES)),
        Column("iin", "count"),
        Column("is_write", "bool"),  # the request writes to the device or controls it
        *(Column(name, "count", is_logged=False) for name in ("request_code", "reply_code", "outstation")),
    ],
)

_STATE = define_struct(request="i8")  # the row that awaits its response


@kernel
def _analyze_connections(context: Context, states: Array, rows: Array) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count], and `rows` the pool of DNP3."""
    cursor = context.cursors[0]
    while read_next(context):
        state, data = states[cursor.connection_index], get_data(context)
        offset = length = _parse_frame(cursor, data, state, rows)
        while not cursor.is_tcp and length > 0:  # a datagram may contain several frames
            length = _parse_frame(cursor, data[offset:], state, rows)
            offset += max(length, 0)
        apply_result(context, offset)


@jit_helper
def _compute_header_crc(data: Array) -> int:
    crc = 0
    for index in range(_HEADER_BYTES - 2):
        crc ^= read_u8(data, index)
        for _ in range(8):
            crc = crc >> 1 ^ 0xA6BC * (crc & 1)
    return crc ^ 0xFFFF


@jit_helper
def _parse_frame(cursor: Record, data: Array, state: Record, rows: Array) -> int:
    if cursor.event == END:
        emit_row(cursor, rows, state.request)
        return 0
    if len(data) < _HEADER_BYTES:
        return NEED_MORE
    user_bytes = read_u8(data, 2) - 5
    if read_be16(data, 0) != _START_BYTES or user_bytes < 0 or read_le16(data, 8) != _compute_header_crc(data):
        return REJECT
    length = _HEADER_BYTES + user_bytes + 2 * (user_bytes + 15 >> 4)  # a CRC follows every 16 bytes
    if len(data) < length and cursor.event == DATA and cursor.is_tcp:
        return NEED_MORE
    if user_bytes < 3 or len(data) < _HEADER_BYTES + 3 or not read_u8(data, 10) & _FIRST_SEGMENT:
        return length
    function = read_u8(data, 12)
    is_response = _RESPONSE <= function <= _AUTHENTICATE_RESPONSE
    if is_response and function != _UNSOLICITED_RESPONSE and state.request:
        index, state.request = state.request, 0
    else:
        index = open_row(cursor, rows)
        rows[index].is_write, rows[index].outstation = (
            function in _WRITE_FUNCTIONS,
            read_le16(data, 6 if is_response else 4),
        )
    if is_response:
        rows[index].reply_code, rows[index].iin = function, read_be16(data, 13)
    else:
        rows[index].request_code = function
        if function != _CONFIRM:
            index, state.request = state.request, index
    emit_row(cursor, rows, index)
    return length


_PATTERN = rb"\x05\x64[\x05-\xff].{7}"
ANALYZER = Analyzer(
    "dnp3",
    _analyze_connections,
    _STATE,
    [DNP3],
    [Signature(TCP, EITHER, _PATTERN, matches_midstream=True), Signature(UDP, EITHER, _PATTERN)],
)
