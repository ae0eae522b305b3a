"""QUIC: a row of ssl.log for each ClientHello. The kernel selects Initial datagrams for decryption."""

from itertools import accumulate

import numpy as np

from sensord.analyzers.analyzer import CLIENT, EITHER, Analyzer, Signature
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.collection import RowCollector
from sensord.analyzers.connections import CURSOR, define_struct
from sensord.analyzers.heap import create_heap, set_text
from sensord.analyzers.quic_crypto import GOOGLE_HELLO, VERSION_2, VERSION_2_DRAFT, HelloAssembler
from sensord.analyzers.rate_limits import RateLimiter
from sensord.analyzers.rows import emit_row, open_row, open_row_from
from sensord.analyzers.scanning import has_prefix
from sensord.analyzers.schema import Column, RecordType
from sensord.analyzers.streams import END, STOP, Context, apply_result, get_data, read_next
from sensord.analyzers.tls import CLIENT_HELLO, SERVER_HELLO, SSL, parse_handshake
from sensord.capture.records import UDP
from sensord.capture.wire import read_be32, read_le16, read_u8
from sensord.jit import Array, Record, jit_helper, kernel

MAX_INITIAL_DATAGRAMS = 16  # per direction
MAX_DECRYPTIONS_PER_SECOND = 2000  # datagrams, in packet time
_COST_BYTES = 2048  # a longer datagram counts as several
MAX_INCOMPLETE_HELLOS = 1024
_MAX_GOOGLE_HEADER_BYTES = 48  # before a cleartext CHLO
_MAX_COMPLETED_CONNECTIONS = 1 << 16  # remembered, so that a retransmitted hello is not logged again


class _HelloDecrypter:
    """Turns QUIC_INITIAL rows into SSL rows. A row without a datagram marks the end of a connection."""

    def __init__(self) -> None:
        self._limiter = RateLimiter(MAX_DECRYPTIONS_PER_SECOND)
        self.limiters = {"rate_limited_quic_datagrams": self._limiter}
        self._heap, self._cursors = create_heap(), np.zeros(1, CURSOR)
        self._collector = RowCollector(SSL, self._heap)
        # By connection ID, oldest first: the client's and server's assemblers, and the first QUIC_INITIAL row's bytes.
        self._incomplete: dict[int, tuple[HelloAssembler, HelloAssembler, bytes]] = {}
        self._completed: dict[int, None] = {}
        self._hellos: list[tuple[bytes, int, bytes, bytes]] = []  # a first row, a sequence, both hellos

    def __call__(self, batches: dict[str, RecordBatch]) -> None:
        initials = batches["quic_initial"]
        words, text = initials.words, initials.text.tobytes()
        for index, (time, sequence, connection_id, is_client, datagram) in enumerate(words[:, _READ_WORDS].tolist()):
            start, length = datagram & 0xFFFFFFFF, datagram >> 32
            if length < 0:
                self._finish_handshake(connection_id, sequence)
                self._completed.pop(connection_id, None)
            elif (
                connection_id not in self._completed
                and (is_client or connection_id in self._incomplete)
                and self._limiter.admit_cost(time, 1 + length // _COST_BYTES)
            ):
                if connection_id not in self._incomplete:
                    client = HelloAssembler()
                    self._incomplete[connection_id] = client, HelloAssembler(client), words[index].tobytes()
                client, server, _ = self._incomplete[connection_id]
                (client if is_client else server).add_datagram(text[start : start + length])
                if not is_client and server.is_complete:
                    self._finish_handshake(connection_id, sequence)
                elif len(self._incomplete) > MAX_INCOMPLETE_HELLOS:
                    self._finish_handshake(next(iter(self._incomplete)), sequence)
        if self._hellos and (hellos := self._parse_handshakes()):
            batches["ssl"] = _merge_batches(batches["ssl"], hellos) if "ssl" in batches else hellos

    def _finish_handshake(self, connection_id: int, sequence: int) -> None:
        """Queue the possibly truncated hello of `connection_id`, if it has one."""
        if connection_id not in self._incomplete:
            return
        client, server, first_row = self._incomplete.pop(connection_id)
        if (hello := client.get_hello()).startswith((CLIENT_HELLO.to_bytes(), GOOGLE_HELLO)):
            self._hellos.append((first_row, sequence, hello, server.get_hello()))
            self._completed[connection_id] = None
            if len(self._completed) > _MAX_COMPLETED_CONNECTIONS:
                del self._completed[next(iter(self._completed))]

    def _parse_handshakes(self) -> RecordBatch | None:
        first_rows, sequences, client_hellos, server_hellos = zip(*self._hellos, strict=True)
        initials = np.frombuffer(bytearray().join(first_rows), QUIC_INITIAL.dtype)
        initials["sequence"], self._hellos = sequences, []
        hellos = client_hellos + server_hellos
        data, bounds = np.frombuffer(bytearray().join(hellos), np.uint8), np.array([0, *accumulate(map(len, hellos))])
        _parse_hellos(self._cursors, self._heap, self._collector.rows, initials, data, bounds)
        return self._collector.collect_batch()


def _merge_batches(first: RecordBatch, second: RecordBatch) -> RecordBatch:
    """Return the rows of two SSL batches in `sequence` order. Both arguments are overwritten."""
    words = second.words
    words[:, _SSL_TEXT_WORDS] += len(first.text) * (words[:, _SSL_TEXT_WORDS] >= 0)
    first.append_bytes(second.text)
    rows = np.frombuffer(np.concatenate([first.words, words]), SSL.dtype)
    first.rows = rows.take(rows["sequence"].argsort(kind="stable"))
    return first


QUIC_INITIAL = RecordType(
    "quic_initial",
    [Column("datagram", "bytes", is_logged=False), Column("is_client", "bool")],
    is_internal=True,
    create_postprocessor=_HelloDecrypter,
)

_READ_WORDS = np.array(
    [QUIC_INITIAL.word_indices[name] for name in ("ts", "sequence", "connection_id", "is_client", "datagram")]
)
_SSL_TEXT_WORDS = np.array([SSL.word_indices[column.field] for column in SSL.columns if column.is_text])
_STATE = define_struct(datagram_counts=("i8", 2))  # indexed by `cursor.is_client`


@kernel
def _analyze_connections(context: Context, states: Array, rows: Array, ssl_rows: Array) -> None:
    """Copy Initial datagrams to `rows`, the pool of QUIC_INITIAL. `states` is _STATE [connection_count].

    A cleartext hello of Google's QUIC is added directly to `ssl_rows`, the pool of SSL.
    """
    cursor = context.cursors[0]
    while read_next(context):
        state, data = states[cursor.connection_index], get_data(context)
        # In version 1, the types are 0: Initial, 1: 0-RTT, 2: Handshake. Version 2 adds 1.
        packet_type = (read_u8(data, 0) >> 4) - (read_be32(data, 1) in (VERSION_2, VERSION_2_DRAFT)) & 3
        is_long_header, is_finished = read_u8(data, 0) >= 0x80, False
        hello_start = -1 if state.datagram_counts[1] else _find_google_hello(data)
        if cursor.event == END:
            emit_row(cursor, rows, open_row(cursor, rows))
        elif cursor.is_client and hello_start >= 0:
            index, is_finished = open_row(cursor, ssl_rows), True
            _parse_google_hello(context.heap, data[hello_start:], ssl_rows[index])
            emit_row(cursor, ssl_rows, index)
        elif cursor.is_client and (not is_long_header or packet_type == 2):
            is_finished = True
        elif is_long_header and packet_type == 0:
            index, side = open_row(cursor, rows), int(cursor.is_client)
            rows[index].is_client = cursor.is_client
            set_text(context.heap, rows[index].datagram, data, 0, len(data))
            emit_row(cursor, rows, index)
            state.datagram_counts[side] += 1
            is_finished = state.datagram_counts[side] == MAX_INITIAL_DATAGRAMS
            cursor.truncated_messages += is_finished
        apply_result(context, STOP if is_finished else len(data))


@jit_helper
def _find_google_hello(data: Array) -> int:
    """Return the offset of the CHLO message in the first datagram `data` of a version up to Q046, or -1."""
    if has_prefix(data, 1 if read_u8(data, 0) >= 0x80 else 9, b"Q0"):
        for offset in range(_MAX_GOOGLE_HEADER_BYTES):
            if has_prefix(data, offset, GOOGLE_HELLO):
                return offset
    return -1


@jit_helper
def _parse_google_hello(heap: Array, message: Array, row: Record) -> None:
    """Set `server_name` from a CHLO `message`: a count, a tag and an end offset for each value, and the values."""
    values_start = start = 8 + 8 * read_le16(message, 4)
    for offset in range(8, min(values_start, len(message)), 8):
        end = values_start + read_le16(message, offset + 4)
        if has_prefix(message, offset, b"SNI\0") and start < end <= len(message):
            set_text(heap, row.server_name, message, start, end)
            return
        start = end


@kernel
def _parse_hellos(cursors: Array, heap: Array, rows: Array, initials: Array, data: Array, bounds: Array) -> None:
    """Emit a row of `rows`, the pool of SSL, for each of `initials` (QUIC_INITIAL [n]). `cursors` is CURSOR [1].

    `data` (uint8) has the n hellos of the clients, then those of the servers; `bounds` (int64 [2 * n + 1]) splits it.
    """
    cursor = cursors[0]
    for number, initial in enumerate(initials):
        client_hello = data[bounds[number] : bounds[number + 1]]
        server_hello = data[bounds[len(initials) + number] : bounds[len(initials) + number + 1]]
        cursor.sequence, cursor.is_client, cursor.is_tcp = initial.sequence, True, False
        index = open_row_from(cursor, rows, initial)
        row = rows[index]
        if has_prefix(client_hello, 0, GOOGLE_HELLO):
            _parse_google_hello(heap, client_hello, row)
        else:
            parse_handshake(cursor, heap, client_hello, row)
            if read_u8(server_hello, 0) == SERVER_HELLO:
                cursor.is_client, row.resumed, row.established = False, 0, 0
                parse_handshake(cursor, heap, server_hello, row)
        emit_row(cursor, rows, index)


_RESERVED_VERSION = b"[%b]{4}" % b"".join(b"\\x%xa" % digit for digit in range(16))
ANALYZER = Analyzer(
    "quic",
    _analyze_connections,
    _STATE,
    [QUIC_INITIAL, SSL],
    [
        Signature(UDP, EITHER, rb"[\x80-\x8f\xc0-\xcf][\x00\xff]\x00\x00[\x01\x16-\x22][\x08-\x14].{26}"),
        Signature(UDP, EITHER, rb"[\xc0-\xcf]" + _RESERVED_VERSION + rb"[\x08-\x14].{26}"),
        Signature(UDP, EITHER, rb"[\xc0-\xcf][QT]0[45][0-9].{27}"),
        Signature(UDP, CLIENT, rb"[\x09\x0d].{8}Q0[2-4][0-9].{19}"),
        Signature(UDP, EITHER, rb"[\x80-\xdf][\x6b\x70\xfa][\x33\x9a\xce][\x43\x50\xb0][\xcf\xc4\x01\x02\x0e].{27}"),
    ],
)
