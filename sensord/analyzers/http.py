"""HTTP/1 (RFC 9112): a row per transaction, and a file per body. Messages are parsed one line at a time."""

import numpy as np

from sensord.analyzers.analyzer import CLIENT, SERVER, Analyzer, Signature
from sensord.analyzers.connections import define_struct
from sensord.analyzers.files import (
    DEFLATED,
    FILE_BLOCK,
    FILE_STATE,
    FILES,
    OPAQUE,
    VERBATIM,
    append_file_data,
    close_file,
    open_file,
)
from sensord.analyzers.heap import append_literal, append_text, copy_text, set_text
from sensord.analyzers.http_headers import AUTHENTICATION_HEADERS, parse_header
from sensord.analyzers.http_record import BODY_SAMPLE_BYTES, HTTP, RESPONSE_SAMPLE_BYTES
from sensord.analyzers.redaction import append_redacted_uri
from sensord.analyzers.rows import OVERFLOW, ROW_QUEUE, emit_row, open_row, pop_row, push_row
from sensord.analyzers.scanning import (
    FNV_OFFSET,
    find_byte,
    find_ignoring_case,
    has_prefix,
    parse_integer,
    strip_whitespace,
    to_lower,
)
from sensord.analyzers.schema import MISSING
from sensord.analyzers.streams import (
    DATA,
    END,
    NEED_MORE,
    REJECT,
    Context,
    apply_result,
    get_data,
    hand_over,
    read_next,
)
from sensord.analyzers.windows.http_authentication import (
    HTTP_AUTHENTICATION,
    apply_response_status,
    parse_authentication_header,
)
from sensord.analyzers.windows.kerberos import KERBEROS
from sensord.analyzers.windows.ntlm import NTLM
from sensord.capture.records import TCP
from sensord.capture.wire import read_u8
from sensord.jit import Array, Record, jit_helper, kernel, prefetch_element
from sensord.jit.intrinsics import CACHE_LINE_BYTES

MAX_LINE_BYTES = 1 << 14  # the rest of a longer line is skipped
MAX_PENDING_REQUESTS = 256  # per connection
_MAX_METHOD_BYTES = 20
_PREFETCHED_BYTES = 640  # about the size of a header
_STATUS_PREFIX = np.frombuffer(b"HTTP/", np.uint8)

_START, _HEADERS, _BODY, _CHUNK_DATA, _UNTIL_CLOSE, _CHUNK_SIZE, _TRAILERS = range(7)
_MESSAGE = define_struct(
    file=FILE_STATE,
    remaining="i8",  # bytes of the body or chunk
    content_length="i8",
    row_index="i4",  # OVERFLOW, a write-only row, once the transaction has been emitted
    status="i2",
    phase="i1",
    is_chunked="?",
    encoding="i1",
    is_skipping_line="?",
    is_desynchronized="?",
)
# `messages` is the response, then the request.
_STATE = define_struct(
    messages=(_MESSAGE, 2),
    authentication=HTTP_AUTHENTICATION,
    pending=ROW_QUEUE,
    depth="i4",
    file_count="i4",
    awaits_tunnel="?",
)


@kernel
def _analyze_connections(
    context: Context, states: Array, blocks: Array, files: Array, rows: Array, ntlm: Array, kerberos: Array
) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count]; the rest are the record types' row pools."""
    cursor, heap = context.cursors[0], context.heap
    while read_next(context):
        state, data, count = states[cursor.connection_index], get_data(context), 0
        message = state.messages[int(cursor.is_client)]
        if cursor.event == END:
            apply_response_status(cursor, MISSING, state.authentication, ntlm, kerberos)
            for is_request in (True, False):
                is_complete = state.messages[int(is_request)].phase == _UNTIL_CLOSE
                _finish_message(cursor, heap, state, is_request, is_complete, rows, files, blocks)
            while state.pending.head:
                _emit_transaction(cursor, state, rows)
        elif _BODY <= message.phase <= _UNTIL_CLOSE:
            count = _parse_body(cursor, heap, data, state, rows, files, blocks)
        else:
            count = _parse_lines(cursor, heap, data, state, rows, files, blocks, ntlm, kerberos)
        apply_result(context, count)


@jit_helper
def _parse_lines(
    cursor: Record,
    heap: Array,
    data: Array,
    state: Record,
    rows: Array,
    files: Array,
    blocks: Array,
    ntlm: Array,
    kerberos: Array,
) -> int:
    """Parse the lines of `data` up to a body, the end of a message or an incomplete line. Return the bytes consumed."""
    message, start, is_finished = state.messages[int(cursor.is_client)], 0, False
    if cursor.is_client and state.awaits_tunnel and message.phase == _START:  # CONNECT, whose response was not seen
        hand_over(cursor)
        return 0
    for offset in range(0, min(len(data), _PREFETCHED_BYTES), CACHE_LINE_BYTES):
        prefetch_element(data, offset)
    while start < len(data) and not is_finished and not _BODY <= message.phase <= _UNTIL_CLOSE:
        limit = start + MAX_LINE_BYTES
        newline = find_byte(data, max(start, cursor.resume_offset), limit, 10)
        end = newline + 1 if newline >= 0 else min(limit, len(data))
        line = data[start:end]
        if message.is_skipping_line:
            message.is_skipping_line, start = newline < 0, end
            continue
        if message.phase == _START and not _may_start_message(line, cursor.is_client):
            if not state.depth:
                return REJECT
            message.is_desynchronized |= read_u8(line, 0) not in (10, 13)
            start = start + cursor.resume_offset if start == 0 < cursor.resume_offset else end
            return start
        if newline < 0 and end < limit and cursor.event == DATA:
            return start or NEED_MORE
        message.is_skipping_line = newline < 0 and end == limit
        cursor.truncated_messages += message.is_skipping_line
        length = len(line)
        while length and read_u8(line, length - 1) in (10, 13):
            length -= 1
        line, rest, start = line[:length], data[start:], end
        if message.phase == _START:
            if not cursor.is_client:
                _parse_status_line(cursor, heap, line, state, rows)
            elif not _parse_request_line(cursor, heap, line, newline >= 0, state, rows) and not state.depth:
                return REJECT
        elif message.phase == _HEADERS and length:
            header = parse_header(heap, rest, length, cursor.is_client, message, rows[message.row_index])
            if header in AUTHENTICATION_HEADERS:
                parse_authentication_header(cursor, heap, line, state.authentication, ntlm, kerberos)
        elif message.phase == _HEADERS:
            if not cursor.is_client:
                apply_response_status(cursor, np.int64(message.status), state.authentication, ntlm, kerberos)
            is_finished = _finish_headers(cursor, heap, state, rows[message.row_index])
        elif message.phase == _TRAILERS:
            is_finished = length == 0
        elif length:  # a chunk's size; the empty line before it ends the previous chunk
            message.remaining = parse_integer(line, 0, length, 16)
            message.phase = _CHUNK_DATA if message.remaining > 0 else _TRAILERS
            is_finished = message.remaining < 0
    if cursor.event != DATA:
        is_response_lost = message.phase == _START and not cursor.is_client and not message.is_desynchronized
        if is_response_lost and cursor.gap_length:
            _emit_transaction(cursor, state, rows)
        message.is_desynchronized, message.is_skipping_line = True, False
    if is_finished or cursor.event != DATA:
        is_complete = is_finished and message.remaining == 0
        _finish_message(cursor, heap, state, cursor.is_client, is_complete, rows, files, blocks)
    return start


@jit_helper
def _may_start_message(line: Array, is_request: bool) -> bool:
    """Return whether `line` is the beginning of a request line or status line."""
    for index in range(min(len(line), _MAX_METHOD_BYTES + 1 if is_request else 5)):
        byte = read_u8(line, index)
        if not is_request:
            if byte != _STATUS_PREFIX[index]:
                return False
        elif byte == 32 and index >= 3:
            return True
        elif index == _MAX_METHOD_BYTES or not (97 <= to_lower(byte) <= 122 or byte in (45, 95)):
            return False
    return True


@jit_helper
def _open_transaction(cursor: Record, state: Record, rows: Array) -> int:
    if state.pending.length >= MAX_PENDING_REQUESTS:
        cursor.evicted_transactions += 1
        _emit_transaction(cursor, state, rows)
    index = open_row(cursor, rows)
    state.depth += 1
    rows[index].trans_depth, rows[index].request_body_len, rows[index].response_body_len = state.depth, 0, 0
    push_row(rows, state.pending, index)
    return index


@jit_helper
def _emit_transaction(cursor: Record, state: Record, rows: Array) -> None:
    """Emit the oldest pending transaction, if any."""
    index = pop_row(rows, state.pending, 0)
    emit_row(cursor, rows, index)
    for message in state.messages:
        if message.row_index == index:
            message.row_index = OVERFLOW


@jit_helper
def _start_message(message: Record, row_index: int) -> None:
    message.row_index, message.phase, message.content_length, message.remaining = row_index, _HEADERS, MISSING, 0
    message.is_chunked, message.is_desynchronized, message.encoding = False, False, VERBATIM


@jit_helper
def _parse_request_line(cursor: Record, heap: Array, line: Array, is_whole: bool, state: Record, rows: Array) -> bool:
    """Open a transaction if `line` is a request line, or the start of one. Return whether it is."""
    method_end, version, end = find_byte(line, 0, len(line), 32), MISSING, strip_whitespace(line, 0, len(line))[1]
    if find_ignoring_case(line, end - 9, end, b" http/") == end - 9 >= 0:
        version, end = 10 * (read_u8(line, end - 3) & 15) + (read_u8(line, end - 1) & 15), end - 9
    start, end = strip_whitespace(line, method_end + 1, end)
    if version == MISSING:
        has_target = read_u8(line, start) == ord("/") or has_prefix(line, start, b"http://")
        if method_end < 0 or not has_target or (is_whole and not has_prefix(line, 0, b"GET /")):
            return False
        version = 9 if is_whole else MISSING
    _start_message(state.messages[1], _open_transaction(cursor, state, rows))
    row = rows[state.messages[1].row_index]
    set_text(heap, row.method, line, 0, method_end)
    set_text(heap, row.raw_uri, line, start, end)
    append_redacted_uri(heap, row.uri, line, start, end)
    row.request_version, row.uri_length, row.header_order_hash = version, max(end - start, 0), FNV_OFFSET
    row.header_count = row.request_headers = row.cookie_length = 0
    return True


@jit_helper
def _parse_status_line(cursor: Record, heap: Array, line: Array, state: Record, rows: Array) -> None:
    start, end = strip_whitespace(line, 8, len(line))
    status, message = parse_integer(line, start, start + 3, 10), state.messages[0]
    if status < 0:
        return
    _start_message(message, np.int64(state.pending.head) or _open_transaction(cursor, state, rows))
    row, message.status = rows[message.row_index], status
    start, end = strip_whitespace(line, start + 3, end)
    set_text(heap, row.version, line, 5, 8)
    if 100 <= status < 200:
        row.info_code = status
        set_text(heap, row.info_msg, line, start, end)
    if not 100 <= status < 200 or status == 101:
        row.status_code = status
        set_text(heap, row.status_msg, line, start, end)
    row.response_header_count = row.response_headers = 0
    if row.method.length > 0:
        row.response_delay = max(cursor.time - row.ts, 0)


@jit_helper
def _finish_headers(cursor: Record, heap: Array, state: Record, row: Record) -> bool:
    """Select the framing of the body. Return whether the message ends here."""
    message = state.messages[int(cursor.is_client)]
    method = heap[max(row.method.offset, 0) : max(row.method.offset + row.method.length, 0)]
    is_connect = has_prefix(method, 0, b"CONNECT")
    state.awaits_tunnel = is_connect and cursor.is_client
    if not cursor.is_client:
        if message.status == 101 or (is_connect and 200 <= message.status < 300):
            hand_over(cursor)
            return True
        if 100 <= message.status < 200:
            message.phase = _START
            return False
        if message.status in (204, 304) or has_prefix(method, 0, b"HEAD"):
            return True
    if message.is_chunked:
        message.phase, message.content_length = _CHUNK_SIZE, MISSING
    elif message.content_length > 0:
        message.phase, message.remaining = _BODY, message.content_length
    elif message.content_length < 0 and not cursor.is_client:
        message.phase, message.remaining = _UNTIL_CLOSE, 1 << 62
    return message.phase == _HEADERS


@jit_helper
def _parse_body(
    cursor: Record, heap: Array, data: Array, state: Record, rows: Array, files: Array, blocks: Array
) -> int:
    """Account for the bytes of `data`, or of the gap, that belong to the current body or chunk."""
    message = state.messages[int(cursor.is_client)]
    row, file, count = rows[message.row_index], message.file, min(len(data), message.remaining)
    gap_length = min(cursor.gap_length, message.remaining - count)
    if not file.row_index:
        state.file_count += 1
        encoding = np.int64(message.encoding) if cursor.is_client or message.status != 206 else OPAQUE
        open_file(cursor, heap, file, files, np.int64(state.file_count), encoding)
        file_row = files[file.row_index]
        if encoding == DEFLATED and not cursor.is_client:
            row.encoded_file_id = file_row.file_id
        file_row.total_bytes = message.content_length
        append_literal(heap, file_row.source, b"HTTP")
        copy_text(heap, file_row.filename, row.orig_filenames if cursor.is_client else row.resp_filenames)
        copy_text(heap, row.orig_fuids if cursor.is_client else row.resp_fuids, file_row.fuid)
    append_file_data(cursor, heap, file, files, blocks, data[:count], gap_length)
    if cursor.is_client:
        append_text(heap, row.body_sample, data, 0, min(count, BODY_SAMPLE_BYTES - max(row.request_body_len, 0)))
        row.request_body_len += count + gap_length
    else:
        if row.response_body_len < RESPONSE_SAMPLE_BYTES and message.encoding == VERBATIM:
            append_text(heap, row.response_sample, data, 0, min(count, RESPONSE_SAMPLE_BYTES - row.response_body_len))
        row.response_body_len += count + gap_length
    message.remaining -= count + gap_length
    message.is_desynchronized = cursor.gap_length > gap_length
    if not message.remaining:
        if message.phase == _CHUNK_DATA and not message.is_desynchronized:
            message.phase = _CHUNK_SIZE
        else:
            _finish_message(cursor, heap, state, cursor.is_client, message.phase == _BODY, rows, files, blocks)
    return count


@jit_helper
def _finish_message(
    cursor: Record,
    heap: Array,
    state: Record,
    is_request: bool,
    is_complete: bool,
    rows: Array,
    files: Array,
    blocks: Array,
) -> None:
    """Close the current request or response, if any. A response also ends its transaction."""
    message = state.messages[int(is_request)]
    if message.phase == _START:
        return
    message.phase = _START
    if message.file.row_index:
        mime_number = close_file(cursor, heap, message.file, files, blocks, is_complete)
        if is_request:
            rows[message.row_index].orig_mime_number = mime_number
        else:
            rows[message.row_index].resp_mime_number = mime_number
    if not is_request and message.row_index != OVERFLOW:
        _emit_transaction(cursor, state, rows)


ANALYZER = Analyzer(
    "http",
    _analyze_connections,
    _STATE,
    [FILE_BLOCK, FILES, HTTP, NTLM, KERBEROS],  # in the order of their postprocessors
    [
        Signature(TCP, SERVER, rb"HTTP/1\.", matches_midstream=True),
        Signature(TCP, CLIENT, rb"[GPgp][EUeu][Tt] ", matches_midstream=True),
        Signature(TCP, CLIENT, rb"[PHph][OEoe][SAsa][TDtd] ", matches_midstream=True),
        Signature(TCP, CLIENT, rb"[A-Z]{4}[ A-Z_-]"),
    ],
)
