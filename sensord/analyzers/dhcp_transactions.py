"""Join DHCP messages by transaction ID and MAC into the rows of dhcp.log. A transaction spans connections."""

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.collection import RowCollector
from sensord.analyzers.connections import CURSOR, define_struct
from sensord.analyzers.heap import (
    append_integer,
    append_literal,
    append_text,
    create_heap,
    get_text,
    reserve_array,
    set_text,
    start_item,
)
from sensord.analyzers.rows import OVERFLOW, emit_row, open_row_from
from sensord.analyzers.scanning import read_word
from sensord.analyzers.schema import MISSING, Column, Labels, RecordType
from sensord.capture.addresses import mix_hash
from sensord.capture.records import SECOND
from sensord.jit import Array, Record, jit_helper, kernel

MAX_TRANSACTIONS, MAX_MESSAGES = 4096, 50  # open at one time; per transaction
IDLE_TIMEOUT, MAX_DURATION = 10 * SECOND, 30 * SECOND  # of a transaction
CONNECTION_START, CONNECTION_END = 1, -1  # the `msg_type_code` of a marker: a message row without `xid`
_HEAP_BYTES, _MAX_ROWS, _BUCKET_COUNT = 64 << 20, 1 << 17, 1 << 13
_UID_STRIDE = 13  # a uid and a separator
_TYPE_NAMES = dict(enumerate(("BOOTP", "DISCOVER", "OFFER", "REQUEST", "DECLINE", "ACK", "NAK", "RELEASE", "INFORM")))
TYPE_LABELS = Labels("msg_type_code", _TYPE_NAMES, "unknown-message-type-{}")
_TYPE_NAME_BYTES = np.array([[len(name), *name.encode().ljust(8)] for name in _TYPE_NAMES.values()], np.uint8)

COMMON_COLUMNS = (
    Column("client_addr", "addr"),
    Column("server_addr", "addr"),
    *(Column(name, "string") for name in ("mac", "host_name", "client_fqdn", "domain")),
    Column("requested_addr", "addr"),
    Column("assigned_addr", "addr"),
    Column("lease_time", "interval"),
    Column("client_message", "string"),
    Column("server_message", "string"),
    Column("client_software", "string", is_logged=False),  # the vendor class identifier
)
DHCP = RecordType(
    "dhcp",
    [
        Column("uids", "set[string]"),
        *COMMON_COLUMNS,
        Column("msg_types", "vector[string]"),
        Column("duration", "interval"),
    ],
    logs_connection=False,
)

# An open transaction, at the index of its row. `older` and `newer` form a circular list through entry 0.
_ENTRY = define_struct(key="i8", older="i4", newer="i4", next="i4", message_count="i4")
_STATE = define_struct(
    **dict.fromkeys(("hash_seed", "max_transactions", "transaction_count", "connection_count"), "i8"),
    buckets=("i4", _BUCKET_COUNT),
)


class TransactionJoiner:
    """The postprocessor of `dhcp_message`. It removes the markers."""

    def __init__(self) -> None:
        self._heap, self._cursors, self._states = create_heap(_HEAP_BYTES), np.zeros(1, CURSOR), np.zeros(1, _STATE)
        self._states["hash_seed"], self._states["max_transactions"] = hash(DHCP.path), MAX_TRANSACTIONS
        self._collector = RowCollector(DHCP, self._heap, _MAX_ROWS)
        self._entries = reserve_array(len(self._collector.rows), _ENTRY)

    def __call__(self, batches: dict[str, RecordBatch]) -> None:
        batch = batches["dhcp_message"]
        state = self._cursors, self._states, self._entries, self._heap, self._collector.rows
        _join_messages(*state, batch.rows, batch.text)
        if transactions := self._collector.collect_batch():
            transactions.rows["sequence"] = batch.rows["sequence"][transactions.rows["sequence"]]
            batches["dhcp"] = transactions
        batch.rows = batch[batch.rows["xid"] != MISSING].rows


@kernel
def _join_messages(
    cursors: Array, states: Array, entries: Array, heap: Array, rows: Array, messages: Array, text: Array
) -> None:
    """Add `messages` (rows of `dhcp_message`, into the uint8 `text`) to `rows`, the pool of DHCP.

    An emitted row's `sequence` is an index in `messages`. `cursors` is CURSOR [1], `states` is _STATE [1], and
    `entries` is _ENTRY [len(rows)].
    """
    cursor, state = cursors[0], states[0]
    for message_index, message in enumerate(messages):
        cursor.sequence = message_index
        if message.xid != MISSING:
            _add_message(cursor, state, entries, heap, rows, message, text)
        else:
            state.connection_count = max(state.connection_count + message.msg_type_code, 0)
            if message.msg_type_code == CONNECTION_START:
                continue
        while entries[0].newer:
            oldest = np.int64(entries[0].newer)
            is_idle = message.ts - rows[oldest].ts - rows[oldest].duration > IDLE_TIMEOUT
            if state.connection_count and not is_idle and state.transaction_count <= state.max_transactions:
                break
            _emit_transaction(cursor, state, entries, rows, oldest)


@jit_helper(forceinline=True)
def _unlink_entry(entries: Array, index: int) -> None:
    entry = entries[index]
    entries[entry.older].newer, entries[entry.newer].older = entry.newer, entry.older


@jit_helper
def _emit_transaction(cursor: Record, state: Record, entries: Array, rows: Array, index: int) -> None:
    bucket = entries[index].key & _BUCKET_COUNT - 1
    previous = state.buckets[bucket]
    if previous == index:
        state.buckets[bucket] = entries[index].next
    else:
        while entries[previous].next != index:
            previous = entries[previous].next
        entries[previous].next = entries[index].next
    _unlink_entry(entries, index)
    state.transaction_count -= 1
    emit_row(cursor, rows, index)


@jit_helper
def _add_message(
    cursor: Record, state: Record, entries: Array, heap: Array, rows: Array, message: Record, text: Array
) -> None:
    mac, key = get_text(text, message.mac), mix_hash(state.hash_seed ^ message.xid)
    for offset in range(0, len(mac), 8):
        key = mix_hash(key ^ read_word(mac, offset))
    index = np.int64(state.buckets[key & _BUCKET_COUNT - 1])
    while index and entries[index].key != key:
        index = np.int64(entries[index].next)
    if index:
        is_expired = message.ts - rows[index].ts > min(MAX_DURATION, rows[index].duration + IDLE_TIMEOUT)
        if is_expired or entries[index].message_count == MAX_MESSAGES:
            _emit_transaction(cursor, state, entries, rows, index)
            index = np.int64(0)
    if index:
        _unlink_entry(entries, index)
    else:
        index = open_row_from(cursor, rows, message)
        if index == OVERFLOW:
            return
        entries[index].key, entries[index].message_count = key, 0
        entries[index].next, state.buckets[key & _BUCKET_COUNT - 1] = state.buckets[key & _BUCKET_COUNT - 1], index
        state.transaction_count += 1
    entry = entries[index]
    entry.older, entry.newer, entry.message_count = entries[0].older, 0, entry.message_count + 1
    entries[entry.older].newer = entries[0].older = index
    _update_row(heap, rows[index], message, text)


@jit_helper
def _update_row(heap: Array, row: Record, message: Record, text: Array) -> None:
    """Overwrite the columns of the DHCP `row` with those that `message` has, and append its type and uid."""
    for destination, source in (
        (row.mac, message.mac),
        (row.host_name, message.host_name),
        (row.client_fqdn, message.client_fqdn),
        (row.domain, message.domain),
        (row.client_message, message.client_message),
        (row.server_message, message.server_message),
        (row.client_software, message.client_software),
    ):
        if source.length >= 0:
            set_text(heap, destination, text, np.int64(source.offset), source.offset + source.length)
    for address, stated in (
        (row.client_addr, message.client_addr),
        (row.server_addr, message.server_addr),
        (row.requested_addr, message.requested_addr),
        (row.assigned_addr, message.assigned_addr),
    ):
        if stated.low != MISSING:
            address.high, address.low = stated.high, stated.low
    if row.client_addr.low == MISSING:
        row.client_addr = row.assigned_addr
    if message.lease_time != MISSING:
        row.lease_time = message.lease_time
    row.duration, code = max(message.ts - row.ts, 0), message.msg_type_code
    start_item(heap, row.msg_types)
    if code < len(_TYPE_NAME_BYTES):
        append_text(heap, row.msg_types, _TYPE_NAME_BYTES[code], 1, 1 + _TYPE_NAME_BYTES[code, 0])
    else:
        append_literal(heap, row.msg_types, b"unknown-message-type-")
        append_integer(heap, row.msg_types, code)
    uid, uids = get_text(text, message.uid), get_text(heap, row.uids)
    for offset in range(0, len(uids), _UID_STRIDE):
        if read_word(uids, offset + len(uid) - 8) == read_word(uid, len(uid) - 8):  # the last 8 of 11 random digits
            return
    start_item(heap, row.uids)
    append_text(heap, row.uids, uid, 0, len(uid))
