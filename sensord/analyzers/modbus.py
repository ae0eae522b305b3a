"""Modbus/TCP: a row per request and per response, with its function code but not its values."""

from sensord.analyzers.analyzer import EITHER, Analyzer, Signature
from sensord.analyzers.connections import define_struct
from sensord.analyzers.rows import emit_row, open_row
from sensord.analyzers.schema import Column, Labels, RecordType
from sensord.analyzers.streams import DATA, END, NEED_MORE, REJECT, Context, apply_result, get_data, read_next
from sensord.capture.records import TCP
from sensord.capture.wire import read_be16, read_u8
from sensord.jit import Array, Record, jit_helper, kernel

_PORT, _HEADER_BYTES, _MAX_FRAME_BYTES = 502, 8, 260  # the header includes the function code
_EXCEPTION_FLAG, _DIAGNOSTICS = 0x80, 8
# fmt: off
_FUNCTION_NAMES = {
    1: "READ_COILS", 2: "READ_DISCRETE_INPUTS", 3: "READ_HOLDING_REGISTERS", 4: "READ_INPUT_REGISTERS",
    5: "WRITE_SINGLE_COIL", 6: "WRITE_SINGLE_REGISTER", 7: "READ_EXCEPTION_STATUS", 8: "DIAGNOSTICS",
    11: "GET_COMM_EVENT_COUNTER", 12: "GET_COMM_EVENT_LOG", 15: "WRITE_MULTIPLE_COILS", 16: "WRITE_MULTIPLE_REGISTERS",
    17: "REPORT_SLAVE_ID", 20: "READ_FILE_RECORD", 21: "WRITE_FILE_RECORD", 22: "MASK_WRITE_REGISTER",
    23: "READ_WRITE_MULTIPLE_REGISTERS", 24: "READ_FIFO_QUEUE", 43: "ENCAP_INTERFACE_TRANSPORT",
}
_EXCEPTION_NAMES = {
    1: "ILLEGAL_FUNCTION", 2: "ILLEGAL_DATA_ADDRESS", 3: "ILLEGAL_DATA_VALUE", 4: "SLAVE_DEVICE_FAILURE",
    5: "ACKNOWLEDGE", 6: "SLAVE_DEVICE_BUSY", 8: "MEMORY_PARITY_ERROR", 10: "GATEWAY_PATH_UNAVAILABLE",
    11: "GATEWAY_TARGET_DEVICE_FAILED_TO_RESPOND",
}
# fmt: on
_FUNCTION_NAMES |= {code | _EXCEPTION_FLAG: f"{name}_EXCEPTION" for code, name in _FUNCTION_NAMES.items()}
_WRITE_FUNCTIONS = (5, 6, 15, 16, 21, 22, 23)
_CONTROL_DIAGNOSTICS = (1, 3, 4, 10, 20)  # restart, change the delimiter, listen only, clear counters
_ADDRESSED_FUNCTIONS = (1, 2, 3, 4, 5, 6, 15, 16, 22, 23, 24)

MODBUS = RecordType(
    "modbus",
    [
        Column("tid", "count"),
        Column("unit", "count"),
        Column("func", "string", labels=Labels("function_code", _FUNCTION_NAMES)),
        Column("pdu_type", "string", labels=Labels("is_request", {0: "RESP", 1: "REQ"})),
        Column("exception", "string", labels=Labels("exception_code", _EXCEPTION_NAMES)),
        Column("is_write", "bool"),  # the function writes to the device or controls it
        Column("is_request", "bool", is_logged=False),
        *(Column(name, "count", is_logged=False) for name in ("function_code", "exception_code", "address")),
    ],
)

_STATE = define_struct(unused="?")


@kernel
def _analyze_connections(context: Context, _states: Array, rows: Array) -> None:
    """Parse the queued connections. `rows` is the pool of MODBUS."""
    cursor = context.cursors[0]
    while read_next(context):
        apply_result(context, _parse_event(cursor, get_data(context), rows))


@jit_helper
def _parse_event(cursor: Record, data: Array, rows: Array) -> int:
    if cursor.event == END or len(data) < _HEADER_BYTES:
        return NEED_MORE
    length = 6 + read_be16(data, 4)
    if read_be16(data, 2) or not _HEADER_BYTES <= length <= _MAX_FRAME_BYTES:
        return REJECT
    if len(data) < length and cursor.event == DATA:
        return NEED_MORE
    frame, index = data[:length], open_row(cursor, rows)
    row, function = rows[index], read_u8(frame, 7) & ~_EXCEPTION_FLAG
    row.tid, row.unit, row.function_code = read_be16(frame, 0), read_u8(frame, 6), read_u8(frame, 7)
    row.is_request = cursor.is_client != (cursor.orig_p == _PORT != cursor.resp_p)
    row.is_write = function in _WRITE_FUNCTIONS or (
        function == _DIAGNOSTICS and read_be16(frame, 8) in _CONTROL_DIAGNOSTICS
    )
    if row.is_request and function in _ADDRESSED_FUNCTIONS and len(frame) >= 10:
        row.address = read_be16(frame, 8)
    elif not row.is_request and row.function_code & _EXCEPTION_FLAG:
        row.exception_code = read_u8(frame, 8)
    emit_row(cursor, rows, index)
    return length


ANALYZER = Analyzer(
    "modbus",
    _analyze_connections,
    _STATE,
    [MODBUS],
    [
        Signature(TCP, EITHER, rb"..\x00{3}[\x02-\xfe]..", (_PORT,), matches_midstream=True),
        Signature(TCP, EITHER, rb"..\x00{3}\x06.[\x01-\x06]"),
        Signature(TCP, EITHER, rb"..\x00{3}[\x08-\xfe].[\x0f\x10]..[\x00-\x07][\x01-\xff][\x01-\xf6]"),
    ],
)
