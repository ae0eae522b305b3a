"""IMAP (RFC 9051) and POP3 (RFC 1939): no records, only the hand-over to TLS after STARTTLS or STLS."""

from sensord.analyzers.analyzer import SERVER, Analyzer, Signature
from sensord.analyzers.connections import define_struct
from sensord.analyzers.lines import find_line_end, is_tls_handshake
from sensord.analyzers.streams import DATA, STOP, Context, apply_result, get_data, hand_over, read_next
from sensord.capture.records import TCP
from sensord.jit import Array, kernel

MAX_LINES = 128  # before the TLS handshake, which must precede authentication

_STATE = define_struct(line_count="i8")


@kernel
def _analyze_connections(context: Context, states: Array) -> None:
    """Skip the lines of the queued connections until TLS starts. `states` is _STATE [connection_count]."""
    cursor = context.cursors[0]
    while read_next(context):
        state, data, result = states[cursor.connection_index], get_data(context), 0
        if cursor.event == DATA and is_tls_handshake(data):
            hand_over(cursor)
        elif cursor.event == DATA:
            result = find_line_end(cursor, data)
            state.line_count += result > 0
        apply_result(context, STOP if state.line_count > MAX_LINES else result)


ANALYZER = Analyzer(
    "mailbox",
    _analyze_connections,
    _STATE,
    [],
    [Signature(TCP, SERVER, rb"\* OK"), Signature(TCP, SERVER, rb"\+OK[ \r]")],
)
