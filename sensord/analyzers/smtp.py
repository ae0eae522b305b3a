"""SMTP (RFC 5321, RFC 3030): a row per mail transaction or STARTTLS, with the envelope and selected headers.

AUTH tokens and message bodies are skipped. Commands are numbered, so that pipelined replies are matched by count.
"""

from sensord.analyzers.analyzer import CLIENT, Analyzer, Signature
from sensord.analyzers.connections import define_struct
from sensord.analyzers.event_loop import dispatch_events
from sensord.analyzers.heap import TEXT, append_byte, append_item_text, copy_text, start_item
from sensord.analyzers.lines import (
    LOGIN,
    MAX_FIELD_BYTES,
    emit_login,
    encode_command,
    find_line_end,
    is_tls_handshake,
    parse_command,
    parse_reply_code,
    set_line_text,
)
from sensord.analyzers.rows import ROW_QUEUE, emit_row, open_row, pop_row, push_row
from sensord.analyzers.scanning import (
    compile_literals,
    contains_literal,
    find_byte,
    has_prefix,
    has_prefix_ignoring_case,
    parse_integer,
    strip_whitespace,
)
from sensord.analyzers.schema import Column, RecordType
from sensord.analyzers.streams import END, GAP, Context, hand_over
from sensord.capture.records import TCP
from sensord.capture.wire import read_u8
from sensord.jit import Array, Record, jit_helper, kernel

MAX_PENDING_TRANSACTIONS = 16  # per connection
MAX_LIST_BYTES = 1 << 14  # of the recipients, or of one header
_COMMANDS, _HEADERS, _BODY = range(3)  # phases of the client
_EHLO, _HELO, _LHLO, _MAIL, _RCPT, _DATA, _BDAT, _RSET, _QUIT = map(
    encode_command, ("EHLO", "HELO", "LHLO", "MAIL", "RCPT", "DATA", "BDAT", "RSET", "QUIT")
)
_HEADER_NAMES = "to", "cc", "date", "from", "reply-to", "message-id", "in-reply-to", "subject", "user-agent", "x-mailer"
_HEADER_NAME_BYTES = 12
_HEADER_TABLE = "".join(f"{name}:".ljust(_HEADER_NAME_BYTES) for name in _HEADER_NAMES).encode()
_HEADER_COUNT = len(_HEADER_NAMES)
_TO, _CC, _DATE, _FROM, _REPLY_TO, _MESSAGE_ID, _IN_REPLY_TO, _SUBJECT = range(1, 9)  # 0: a header that is not logged
_PATH_KEYWORDS = compile_literals(b"from|to:|to ")

SMTP = RecordType(
    "smtp",
    [
        Column("trans_depth", "count"),
        Column("helo", "string"),
        Column("mailfrom", "string"),
        Column("rcptto", "set[string]"),
        Column("date", "string"),
        Column("from", "string"),
        Column("to", "set[string]"),
        Column("cc", "set[string]"),
        *(Column(name, "string") for name in ("reply_to", "msg_id", "in_reply_to", "subject", "last_reply")),
        Column("user_agent", "string"),
        Column("tls", "bool"),
        Column("reply_code", "count", is_logged=False),
        Column("message_bytes", "count", is_logged=False),
        Column("is_authenticated", "bool", is_logged=False),
        Column("last_command_number", "count", is_logged=False),
    ],
)

# `row` is the transaction that the client is sending, and `pending` those that await their last reply.
# `redacted_number` is the number of the latest command whose reply could echo a secret.
_STATE = define_struct(
    helo=TEXT,
    pending=ROW_QUEUE,
    **dict.fromkeys(("row", "phase", "header", "depth", "chunk_bytes"), "i8"),
    **dict.fromkeys(("command_count", "reply_count", "redacted_number", "data_number"), "i8"),
    **dict.fromkeys(("is_chunked", "is_last_chunk", "is_authenticated"), "?"),
)


@kernel
def _analyze_connections(context: Context, states: Array, rows: Array, logins: Array) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count]; the pools are those of SMTP and LOGIN."""
    dispatch_events(context, states, _parse_event, (rows, logins))


@jit_helper
def _parse_event(cursor: Record, heap: Array, data: Array, state: Record, rows: Array, logins: Array) -> int:
    if cursor.event == END:
        _close_transaction(cursor, state, rows)
        while state.pending.head:
            emit_row(cursor, rows, pop_row(rows, state.pending, 0))
        return 0
    if cursor.is_client and (state.chunk_bytes if state.is_chunked else state.phase != _COMMANDS):
        return _parse_message(cursor, heap, data, state, rows)
    if cursor.event == GAP:
        return 0
    if is_tls_handshake(data):
        index = _get_transaction(cursor, heap, state, rows)
        rows[index].tls = 1
        hand_over(cursor)
        return 0
    end = find_line_end(cursor, data)
    if end and cursor.is_client:
        _parse_request(cursor, heap, data[:end], state, rows)
    elif end and read_u8(data, 3) != ord("-"):
        _parse_reply(cursor, heap, data[:end], state, rows, logins)
    return end


@jit_helper
def _get_transaction(cursor: Record, heap: Array, state: Record, rows: Array) -> int:
    """Return the index of the current transaction's row, opening one if there is none."""
    if not state.row:
        state.row, state.depth = open_row(cursor, rows), state.depth + 1
        row = rows[state.row]
        row.trans_depth, row.tls, row.message_bytes, row.is_authenticated = state.depth, 0, 0, state.is_authenticated
        if state.helo.length > 0:
            copy_text(heap, row.helo, state.helo)
    return state.row


@jit_helper
def _close_transaction(cursor: Record, state: Record, rows: Array) -> None:
    """Queue the current transaction until the latest command has its reply, and emit the completed ones."""
    if state.row:
        rows[state.row].last_command_number = state.command_count
        push_row(rows, state.pending, state.row)
    state.row, state.phase, state.is_chunked, state.chunk_bytes = 0, _COMMANDS, False, 0
    _emit_completed(cursor, state, rows)


@jit_helper
def _emit_completed(cursor: Record, state: Record, rows: Array) -> None:
    while state.pending.head:
        if state.pending.length > MAX_PENDING_TRANSACTIONS:
            cursor.evicted_transactions += 1
        elif rows[state.pending.head].last_command_number > state.reply_count:
            return
        emit_row(cursor, rows, pop_row(rows, state.pending, 0))


@jit_helper
def _find_mailbox(line: Array) -> tuple[int, int]:
    """Return the bounds of the address in a MAIL or RCPT `line`, without its angle brackets and parameters."""
    start, end = strip_whitespace(line, max(find_byte(line, 0, len(line), ord(":")) + 1, 5), len(line))
    is_bracketed = read_u8(line, start) == ord("<")
    delimiter = find_byte(line, start, end, ord(">") if is_bracketed else ord(" "))
    return start + is_bracketed, min(end if delimiter < 0 else delimiter, start + MAX_FIELD_BYTES)


@jit_helper
def _parse_request(cursor: Record, heap: Array, line: Array, state: Record, rows: Array) -> None:
    command, start = parse_command(line)
    if command in (_MAIL, _RCPT) and not contains_literal(line, start, start + 8, _PATH_KEYWORDS):
        command = 0  # a body line, if DATA was in a gap
    if command in (_EHLO, _HELO, _LHLO, _MAIL, _RSET, _QUIT):
        _close_transaction(cursor, state, rows)
    state.command_count += 1
    if command in (_EHLO, _HELO, _LHLO):
        set_line_text(heap, state.helo, line, start, len(line))
    elif command in (_MAIL, _RCPT):
        row = rows[_get_transaction(cursor, heap, state, rows)]
        start, end = _find_mailbox(line)
        if command == _MAIL:
            set_line_text(heap, row.mailfrom, line, start, end)
        elif row.rcptto.length < MAX_LIST_BYTES:
            start_item(heap, row.rcptto)
            append_item_text(heap, row.rcptto, line, start, end)
        else:
            cursor.truncated_messages += 1
    elif command == _DATA:
        _get_transaction(cursor, heap, state, rows)
        state.phase, state.header, state.is_chunked, state.data_number = _HEADERS, 0, False, state.command_count
    elif command == _BDAT:
        _get_transaction(cursor, heap, state, rows)
        end = strip_whitespace(line, 0, len(line))[1]
        state.is_chunked, state.is_last_chunk = True, has_prefix_ignoring_case(line, end - 4, b"last")
        state.chunk_bytes = max(parse_integer(line, start + 1, end, 10), 0)
        if state.phase == _COMMANDS:
            state.phase, state.header = _HEADERS, 0
        if state.is_last_chunk and not state.chunk_bytes:
            _close_transaction(cursor, state, rows)
    elif has_prefix_ignoring_case(line, 0, b"starttls"):
        _get_transaction(cursor, heap, state, rows)
    else:
        state.redacted_number = state.command_count


@jit_helper
def _parse_reply(cursor: Record, heap: Array, line: Array, state: Record, rows: Array, logins: Array) -> None:
    code = parse_reply_code(line)
    if not code or (code == 220 and not state.row):  # the greeting
        return
    is_in_message = state.phase != _COMMANDS and not state.is_chunked
    if is_in_message and state.reply_count == state.command_count:  # the terminator was in a gap
        state.command_count += 1
        _close_transaction(cursor, state, rows)
    state.reply_count = min(state.reply_count + 1, state.command_count)
    if code == 354 and state.phase == _COMMANDS and state.data_number != state.reply_count:  # DATA was in a gap
        _get_transaction(cursor, heap, state, rows)
        state.phase = _BODY
    elif code >= 400 and is_in_message and state.reply_count == state.data_number:
        state.phase = _COMMANDS
    elif code in (235, 534, 535):
        state.is_authenticated = code == 235
        emit_login(cursor, heap, logins, b"smtp", code == 235)
    index = state.pending.head if state.pending.head else state.row
    if index:
        rows[index].reply_code = code
        may_echo_secret = state.reply_count <= state.redacted_number or code in (334, 534, 535)
        set_line_text(heap, rows[index].last_reply, line, 0, 3 if may_echo_secret else len(line))
    _emit_completed(cursor, state, rows)


@jit_helper
def _parse_message(cursor: Record, heap: Array, data: Array, state: Record, rows: Array) -> int:
    """Consume a header line, body lines or the rest of a BDAT chunk."""
    row, end = rows[state.row], find_line_end(cursor, data)
    is_chunk_end = state.is_chunked and len(data) >= state.chunk_bytes and not 0 < end <= state.chunk_bytes
    if cursor.event == GAP or is_chunk_end:
        state.phase, end = _BODY, len(data) + cursor.gap_length
    if state.is_chunked and state.phase == _BODY:
        end = state.chunk_bytes
    elif cursor.event != GAP and end:
        if not state.is_chunked and _is_terminator(data, 0):
            state.command_count += 1
            _close_transaction(cursor, state, rows)
            return end
        if state.phase == _HEADERS:
            _parse_header(heap, data[:end], state, row)
        else:
            end = _skip_body_lines(data, end)
    row.message_bytes += end
    if state.is_chunked:
        state.chunk_bytes -= end
        if state.is_last_chunk and not state.chunk_bytes:
            _close_transaction(cursor, state, rows)
    return end


@jit_helper
def _is_terminator(data: Array, offset: int) -> bool:
    return has_prefix(data, offset, b".\r\n") or has_prefix(data, offset, b".\n")


@jit_helper
def _skip_body_lines(data: Array, offset: int) -> int:
    """Return the offset of the first terminator or incomplete line at or after the line start `offset`."""
    while not _is_terminator(data, offset):
        line_feed = find_byte(data, offset, len(data), 10)
        if line_feed < 0:
            break
        offset = line_feed + 1
    return offset


@jit_helper
def _identify_header(line: Array, colon: int) -> int:
    """Return the position, from 1, of the name `line[:colon]` in _HEADER_NAMES; 0 if it is not there."""
    for header in range(_HEADER_COUNT if colon < _HEADER_NAME_BYTES else 0):
        index = 0
        while index <= colon and read_u8(line, index) | 32 == _HEADER_TABLE[header * _HEADER_NAME_BYTES + index]:
            index += 1
        if index > colon and _HEADER_TABLE[header * _HEADER_NAME_BYTES + colon] == ord(":"):
            return header + 1
    return 0


@jit_helper
def _get_header_text(row: Record, header: int) -> Record:
    if header <= _FROM:
        return row.to if header == _TO else row.cc if header == _CC else row.date if header == _DATE else row.from_
    if header <= _IN_REPLY_TO:
        return row.reply_to if header == _REPLY_TO else row.msg_id if header == _MESSAGE_ID else row.in_reply_to
    return row.subject if header == _SUBJECT else row.user_agent


@jit_helper
def _parse_header(heap: Array, line: Array, state: Record, row: Record) -> None:
    """Append a header line or its continuation to its column. Any other line starts the body."""
    is_continuation, colon = read_u8(line, 0) in (32, 9), -1
    if not is_continuation:
        colon = find_byte(line, 0, len(line), ord(":"))
        if colon <= 0:
            state.phase = _BODY
            return
        state.header = _identify_header(line, colon)
    text, is_list = _get_header_text(row, state.header), state.header in (_TO, _CC)
    if not is_list and not is_continuation and text.length > 0:  # a repeated header
        state.header = 0
    start, end = strip_whitespace(line, colon + 1, min(len(line), MAX_LIST_BYTES - text.length))
    if not state.header or start >= end:
        return
    if is_list and not is_continuation:
        start_item(heap, text)
    elif text.length > 0 and heap[text.offset + text.length - 1] > 32:
        append_byte(heap, text, ord(" "))
    is_quoted = False
    for index in range(start, end if is_list else start):
        is_quoted ^= line[index] == ord('"')
        if line[index] == ord(",") and not is_quoted:
            append_item_text(heap, text, line, start, index)
            start_item(heap, text)
            start = strip_whitespace(line, index + 1, end)[0]
    append_item_text(heap, text, line, start, end)


ANALYZER = Analyzer(
    "smtp",
    _analyze_connections,
    _STATE,
    [SMTP, LOGIN],
    [
        Signature(TCP, CLIENT, rb"[EeHhLl][EeHh][Ll][Oo][ \r]"),
        Signature(TCP, CLIENT, rb"[Mm][Aa][Ii][Ll] [Ff][Rr][Oo][Mm]:", matches_midstream=True),
    ],
)
