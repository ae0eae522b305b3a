"""Select a connection's analyzer by matching all signatures at once, with one bit for each."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from sensord.analyzers.analyzer import EITHER, SERVER, Analyzer
from sensord.analyzers.connections import DATA, Context, define_struct
from sensord.analyzers.heap import free_text
from sensord.analyzers.streams import NEED_MORE, STOP, apply_result, get_data, read_next
from sensord.capture.records import TCP
from sensord.jit import Array, Record, jit_helper, kernel

MAX_SIGNATURES, MAX_PATTERN_BYTES = 63, 32
MAX_DETECTIONS = 256  # attempts per connection; it is then ignored
MAX_ONE_WAY_DETECTIONS = 4096  # while a TCP peer has sent nothing: TLS may follow a downloaded stage
_MATCH_COST = 64  # of those 4096: an analyzer may hand over at once, and each such round is a call from Python
_ATOM = re.compile(rb"(\[(?:\\.|[^\]])+\]|\\x..|\\.|.)(?:\{(\d+)\})?", re.DOTALL)

# Each mask has a bit for each signature, in order of priority.
SIGNATURE_TABLE = define_struct(
    byte_masks=("i8", MAX_PATTERN_BYTES * 256),  # at 256 * position + byte: the signatures that accept it
    length_masks=("i8", MAX_PATTERN_BYTES + 1),  # the signatures no longer than the index
    port_masks=("i8", 1 << 16),
    any_port_mask="i8",
    tcp_mask="i8",
    midstream_mask="i8",
    analyzers=("i8", MAX_SIGNATURES),
    senders=("i8", MAX_SIGNATURES),
)


@cache
def _expand_atom(atom: bytes) -> list[int]:
    """Return the byte values that the regular expression `atom` matches."""
    return list(b"".join(re.findall(atom, bytes(range(256)), re.DOTALL)))


def build_signature_table(analyzers: Sequence[Analyzer]) -> np.ndarray:
    """Return a SIGNATURE_TABLE [1]. `analyzers` are numbered from 1, and an earlier one has priority."""
    tables = np.zeros(1, SIGNATURE_TABLE)
    table, byte_masks = tables[0], tables["byte_masks"].reshape(MAX_PATTERN_BYTES, 256)
    signatures = [(number, item) for number, analyzer in enumerate(analyzers, 1) for item in analyzer.signatures]
    if len(signatures) > MAX_SIGNATURES:
        raise ValueError(f"the analyzers have {len(signatures)} signatures; the maximum is {MAX_SIGNATURES}")
    for index, (number, signature) in enumerate(signatures):
        bit, length = 1 << index, 0
        for atom, count in _ATOM.findall(signature.pattern):
            start, length = length, length + int(count or 1)
            byte_masks[start:length, _expand_atom(atom)] |= bit
        if length > MAX_PATTERN_BYTES:
            raise ValueError(f"pattern {signature.pattern!r} has {length} bytes; the maximum is {MAX_PATTERN_BYTES}")
        byte_masks[length:] |= bit
        table["length_masks"][length:] |= bit
        table["port_masks"][list(signature.ports)] |= bit
        table["any_port_mask"] |= bit * (not signature.ports)
        table["tcp_mask"] |= bit * (signature.transport == TCP)
        table["midstream_mask"] |= bit * signature.matches_midstream
        table["analyzers"][index], table["senders"][index] = number, signature.sender
    return tables


@jit_helper
def match_signatures(table: Record, data: Array, is_tcp: bool, port: int, other_port: int) -> int:
    """Return the mask of the signatures that match `data`; for TCP, also those of which `data` is a prefix."""
    mask = table.any_port_mask | table.port_masks[port] | table.port_masks[other_port]
    length = min(len(data), MAX_PATTERN_BYTES)
    mask &= table.tcp_mask if is_tcp else ~table.tcp_mask & table.length_masks[length]
    for position in range(length):
        mask &= table.byte_masks[256 * position + data[position]]
        if not mask & ~table.length_masks[position + 1]:
            break
    return mask


@kernel
def detect_protocols(context: Context, tables: Array) -> None:
    """Assign the connections in the DETECTOR queue to analyzers. `tables` is SIGNATURE_TABLE [1]."""
    cursor = context.cursors[0]
    while read_next(context):
        connection = context.connections[cursor.connection_index]
        apply_result(
            context,
            _detect_protocol(cursor, connection, context.heap, get_data(context), tables[0])
            if cursor.event == DATA
            else 0,
        )


@jit_helper
def _detect_protocol(cursor: Record, connection: Record, heap: Array, data: Array, table: Record) -> int:
    stream = connection.streams[connection.side]
    mask = match_signatures(table, data, cursor.is_tcp, cursor.orig_p, cursor.resp_p) & ~connection.rejected_signatures
    if stream.has_discarded and cursor.is_tcp:
        mask &= table.midstream_mask
    index = 0
    while mask and not mask >> index & 1:
        index += 1
    if mask and not table.length_masks[min(len(data), MAX_PATTERN_BYTES)] >> index & 1:
        return NEED_MORE
    is_one_way = cursor.is_tcp and not (connection.streams[0].has_discarded and connection.streams[1].has_discarded)
    connection.detection_count += _MATCH_COST if mask and is_one_way else 1
    if connection.detection_count > (MAX_ONE_WAY_DETECTIONS if is_one_way else MAX_DETECTIONS):
        return STOP
    if not mask:
        stream.has_discarded = stream.is_midstream = True
        connection.rejected_signatures = 0
        return cursor.resume_offset or len(data)
    if table.senders[index] != EITHER:
        connection.client_side = connection.side ^ (table.senders[index] == SERVER)
    peer = connection.streams[1 - connection.side]
    if peer.has_discarded:  # its buffer is the end of an earlier message that resembled the start of a signature
        free_text(heap, peer.buffer)
        peer.buffer_start = 0
    cursor.successor = table.analyzers[index]
    return 0
