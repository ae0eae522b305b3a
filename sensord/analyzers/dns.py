"""DNS over UDP and TCP (RFC 1035), with mDNS (RFC 6762), LLMNR (RFC 4795) and NBNS (RFC 1002): a row per question."""

from sensord.analyzers.analyzer import CLIENT, EITHER, SERVER, Analyzer, Signature
from sensord.analyzers.connections import define_struct
from sensord.analyzers.dns_record import ANY, CNAME, DNS, LLMNR, MDNS, NB, NBNS, NETBIOS, SRV, UNICAST, UPDATE
from sensord.analyzers.dns_wire import (
    MAX_ANSWER_BYTES,
    append_name,
    append_record_data,
    append_type_name,
    find_label,
    hash_name,
    read_record,
    skip_name,
)
from sensord.analyzers.event_loop import dispatch_events
from sensord.analyzers.heap import (
    append_byte,
    append_integer,
    append_ipv4,
    append_literal,
    start_item,
)
from sensord.analyzers.rows import ROW_QUEUE, emit_row, open_row, pop_row, push_row
from sensord.analyzers.schema import MISSING
from sensord.analyzers.streams import DATA, END, NEED_MORE, REJECT, Context
from sensord.capture.records import SECOND, TCP, UDP
from sensord.capture.wire import read_be16, read_be32, read_u8
from sensord.jit import Array, Record, jit_helper, kernel

MAX_PENDING_QUERIES = 256  # per connection
MAX_QUESTIONS = 32  # logged per message
MAX_ANSWERS = 256  # logged per row
MAX_CNAME_DEPTH = 8
QUERY_TIMEOUT = 30 * SECOND
_HEADER_BYTES = 12

_STATE = define_struct(pending=ROW_QUEUE, is_confirmed="?")


@kernel
def _analyze_connections(context: Context, states: Array, rows: Array) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count], and `rows` the pool of DNS."""
    dispatch_events(context, states, _parse_event, (rows,))


@jit_helper
def _parse_event(cursor: Record, heap: Array, data: Array, state: Record, rows: Array) -> int:
    if cursor.event == END:
        while state.pending.head:
            emit_row(cursor, rows, pop_row(rows, state.pending, 0))
        return 0
    length, message = len(data), data
    if cursor.is_tcp:
        length = 2 + read_be16(data, 0)
        if len(data) < length and cursor.event == DATA:
            return NEED_MORE
        message = data[2:length]
    answers_start = _skip_questions(message)
    if answers_start < 0:
        return REJECT if cursor.event == DATA and (cursor.is_tcp or not state.is_confirmed) else length * (length > 2)
    state.is_confirmed = True
    pending = state.pending
    while pending.head and cursor.time - rows[pending.head].ts > QUERY_TIMEOUT:
        emit_row(cursor, rows, pop_row(rows, pending, 0))
    if read_u8(message, 2) & 0x80:
        _parse_response(cursor, heap, message, answers_start, pending, rows)
    else:
        _parse_query(cursor, heap, message, answers_start, pending, rows)
    return length


@jit_helper(forceinline=True)
def _get_variant(cursor: Record) -> int:
    if cursor.resp_p == 53:
        return UNICAST
    ports = cursor.orig_p, cursor.resp_p
    return NBNS if 137 in ports else MDNS if 5353 in ports else LLMNR if 5355 in ports else UNICAST


@jit_helper
def _skip_questions(message: Array) -> int:
    """Return the offset after the last complete question, or -1 if the header or the first entry is malformed."""
    offset = _HEADER_BYTES
    for index in range(read_be16(message, 4)):
        end = skip_name(message, offset) + 4
        if not _HEADER_BYTES < end <= len(message):
            return offset if index else -1
        offset = end
    has_only_records = read_be16(message, 4) == 0 and len(message) > offset
    if offset > len(message) or (has_only_records and read_record(message, offset)[2] < 0):
        return -1
    return offset


@jit_helper(forceinline=True)
def _decode_netbios_byte(message: Array, offset: int) -> int:
    return (read_u8(message, offset) - 1 & 15) << 4 | read_u8(message, offset + 1) - 1 & 15


@jit_helper
def _set_query(heap: Array, row: Record, message: Array, offset: int) -> None:
    """Set `row.query` to the name at `offset`. An NBNS name is decoded, without its padding and suffix."""
    start, length, _ = find_label(message, offset, 0)
    if row.variant != NBNS or length != 32:
        append_name(heap, row.query, message, offset)
        return
    row.netbios_suffix, length = _decode_netbios_byte(message, start + 30), 15
    while length and _decode_netbios_byte(message, start + 2 * length - 2) in (0, 32):
        length -= 1
    for index in range(length):
        append_byte(heap, row.query, _decode_netbios_byte(message, start + 2 * index))


@jit_helper
def _open_transaction(cursor: Record, message: Array, rows: Array) -> int:
    index = open_row(cursor, rows)
    row = rows[index]
    row.ip_protocol, row.variant = TCP if cursor.is_tcp else UDP, _get_variant(cursor)
    row.trans_id, row.opcode = read_be16(message, 0), read_u8(message, 2) >> 3 & 15
    row.opcode_key = row.opcode + NETBIOS * (row.variant == NBNS and 0x83E1 >> row.opcode & 1)
    row.AA = row.TC = row.RD = row.RA = row.Z = row.rejected = 0
    return index


@jit_helper
def _parse_query(cursor: Record, heap: Array, message: Array, answers_start: int, pending: Record, rows: Array) -> None:
    """Queue a row for each question. mDNS responses do not refer to a query, so mDNS rows are emitted at once."""
    offset, flags = _HEADER_BYTES, read_be16(message, 2)
    cursor.truncated_messages += read_be16(message, 4) > MAX_QUESTIONS
    for _ in range(min(read_be16(message, 4), MAX_QUESTIONS)):
        if offset >= answers_start:  # the message is truncated
            break
        index = _open_transaction(cursor, message, rows)
        row = rows[index]
        is_update = row.opcode == UPDATE and row.variant != NBNS  # its question is the zone, not the updated name
        _set_query(heap, row, message, answers_start if is_update and read_be32(message, 6) else offset)
        offset = skip_name(message, offset) + 4
        row.query_bytes, row.TC, row.RD, row.Z = len(message), flags >> 9 & 1, flags >> 8 & 1, flags >> 4 & 7
        if is_update:
            _append_updates(heap, row, message, answers_start)
        else:
            row.qtype, row.qclass = read_be16(message, offset - 4), read_be16(message, offset - 2)
            row.qtype_key = row.qtype + NETBIOS * (row.variant == NBNS and row.qtype in (NB, SRV))
        if row.variant == NBNS and row.opcode:
            record_type, start, end = read_record(message, answers_start)
            if record_type == NB and start < end:
                row.is_group_name = read_u8(message, start) >> 7
        if row.variant == MDNS:
            emit_row(cursor, rows, index)
            continue
        push_row(rows, pending, index)
        if pending.length > MAX_PENDING_QUERIES:
            cursor.evicted_transactions += 1
            emit_row(cursor, rows, pop_row(rows, pending, 0))


@jit_helper
def _parse_response(
    cursor: Record, heap: Array, message: Array, answers_start: int, pending: Record, rows: Array
) -> None:
    """Complete and emit a row for each question: the oldest pending one with the transaction ID, or else a new one."""
    offset, flags, question_count = _HEADER_BYTES, read_be16(message, 2), read_be16(message, 4)
    for _ in range(min(max(question_count, 1), MAX_QUESTIONS)):
        previous, index = 0, 0 + pending.head
        while index and rows[index].trans_id != read_be16(message, 0):
            previous, index = index, rows[index].next
        if index:
            pop_row(rows, pending, previous)
        else:
            index = _open_transaction(cursor, message, rows)
            if question_count or read_be16(message, 6):
                _set_query(heap, rows[index], message, offset)
        row = rows[index]
        row.rcode, row.response_bytes, row.answer_count = flags & 15, len(message), read_be16(message, 6)
        row.TC |= flags >> 9 & 1
        row.rejected = row.rcode != 0 and (question_count == 0 or read_be32(message, 6) + read_be16(message, 10) == 0)
        if (row.answer_count or row.answers.length > 0) and cursor.time > row.ts:
            row.rtt = cursor.time - row.ts
        if row.answer_count and (row.opcode != UPDATE or row.variant == NBNS):
            row.AA, row.RA = flags >> 10 & 1, flags >> 7 & 1
            selection = _select_answers(message, offset, answers_start) if question_count > 1 else -1
            _append_answers(cursor, heap, row, message, answers_start, selection)
        emit_row(cursor, rows, index)
        offset = skip_name(message, offset) + 4
        if offset >= answers_start:
            break


@jit_helper
def _select_answers(message: Array, question: int, answers_start: int) -> int:
    """Return a bit mask of those of the first 63 answers that belong to the question at offset `question`."""
    selection, name_hash, qtype = 0, hash_name(message, question), read_be16(message, skip_name(message, question))
    for _ in range(MAX_CNAME_DEPTH):
        offset, target_hash = answers_start, name_hash
        for index in range(min(read_be16(message, 6), 63)):
            record_type, start, end = read_record(message, offset)
            if end < 0:
                break
            if (qtype in (record_type, ANY) or record_type == CNAME) and hash_name(message, offset) == name_hash:
                selection |= 1 << index
                if record_type == CNAME:
                    target_hash = hash_name(message, start)
            offset = end
        if target_hash == name_hash:
            break
        name_hash = target_hash
    return selection


@jit_helper
def _start_answer(heap: Array, row: Record, ttl: int) -> None:
    start_item(heap, row.answers)
    start_item(heap, row.TTLs)
    append_integer(heap, row.TTLs, ttl)
    append_literal(heap, row.TTLs, b".000000")


@jit_helper
def _append_answers(cursor: Record, heap: Array, row: Record, message: Array, offset: int, selection: int) -> None:
    """Append the answers at `offset` whose bit is set in `selection`; -1 selects all."""
    for index in range(read_be16(message, 6)):
        record_type, start, end = read_record(message, offset)
        if end < 0:
            return
        if index == MAX_ANSWERS or row.answers.length > MAX_ANSWER_BYTES:
            cursor.truncated_messages += 1
            return
        if selection >> min(index, 63) & 1 and not (row.variant == NBNS and record_type != NB):
            ttl = read_be32(message, start - 6)
            row.min_ttl = ttl if row.min_ttl == MISSING else min(row.min_ttl, ttl)
            _start_answer(heap, row, ttl)
            if row.variant == NBNS:
                append_ipv4(heap, row.answers, message, start + 2)
            else:
                append_record_data(heap, row.answers, message, offset)
        offset = end


@jit_helper
def _append_updates(heap: Array, row: Record, message: Array, offset: int) -> None:
    """Describe the prerequisites and updates (RFC 2136) at `offset` in `row.answers`."""
    text, prerequisite_count = row.answers, read_be16(message, 6)
    for index in range(min(prerequisite_count + read_be16(message, 8), MAX_ANSWERS)):
        record_type, start, end = read_record(message, offset)
        if end < 0 or text.length > MAX_ANSWER_BYTES:
            return
        record_class, is_prerequisite = read_be16(message, start - 8), index < prerequisite_count
        _start_answer(heap, row, read_be32(message, start - 6))
        append_literal(heap, text, b"pre: " if is_prerequisite else b"del: " if record_class >= 254 else b"add: ")
        if start == end:
            append_literal(heap, text, b"NoRRSet " if record_class == 254 else b"RRSet ")
        append_type_name(heap, text, record_type)
        if is_prerequisite or start < end:
            append_byte(heap, text, ord(" "))
            append_name(heap, text, message, offset)
        if start < end:
            append_byte(heap, text, ord(" "))
            append_record_data(heap, text, message, offset)
        offset = end


_PORTS = (53, 137, 5353, 5355)
_QUERY = rb"..[\x00\x01][\x00\x10\x20\x30]\x00\x01\x00{5}[\x00-\x02][\x00-\x3f]"
_RESPONSE = rb"..[\x80-\x87][\x00-\x05\x80-\x85\x90-\x95\xa0-\xa5]\x00\x01\x00.\x00.\x00.[\x01-\x3f]"

ANALYZER = Analyzer(
    "dns",
    _analyze_connections,
    _STATE,
    [DNS],
    [
        Signature(UDP, EITHER, rb".{4}\x00.{7}", _PORTS),
        Signature(UDP, CLIENT, _QUERY),
        Signature(UDP, SERVER, _RESPONSE),
        Signature(TCP, EITHER, rb".{6}\x00[\x00-\x04].{6}", _PORTS, matches_midstream=True),
        Signature(TCP, CLIENT, rb"[\x00-\x03]." + _QUERY),
    ],
)
