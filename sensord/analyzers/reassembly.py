"""Turn the meter's stream events into ordered chunks for each connection. Only out-of-order segments are copied.

A hole becomes a gap when there is data behind it and the peer has acknowledged the hole, when that data reaches a cap,
or when the connection ends. Of overlapping segments, the bytes that can be delivered first are used.
"""

import numpy as np

from sensord.analyzers.connections import DATA, END, GAP, IGNORED, Context, define_struct, enqueue_connection
from sensord.analyzers.detection import match_signatures
from sensord.analyzers.heap import append_text, free_text
from sensord.capture.records import SYN, TCP
from sensord.flows.records import CONNECTION_END
from sensord.jit import Array, Record, clear_record, jit_helper, kernel, prefetch_element

MAX_STREAM_SEGMENTS, MAX_STREAM_BYTES = 1024, 1 << 20  # out of order, per direction
MAX_SEGMENTS = 1 << 18  # out of order, in all connections
CHUNKS_PER_SEGMENT = 5  # a bound for each event and each stored segment

_POOL = define_struct(free="i8", high_water="i8", used="i8")
# `delivered_segment` is the head of a list of the segments that the current batch's chunks refer to.
REASSEMBLY_STATE = define_struct(connections=_POOL, segments=_POOL, delivered_segment="i8", chunk_count="i8")


@kernel
def reassemble_streams(
    context: Context,
    states: Array,
    segments: Array,
    connection_indices: Array,
    signature_tables: Array,
    events: Array,
    packets: Array,
    chunk_counts: Array,
) -> None:
    """Fill `context.chunks` from `events` (STREAM_EVENT, into the PACKET array `packets`), and queue the connections.

    `states` is REASSEMBLY_STATE [1], `segments` the SEGMENT pool and `signature_tables` SIGNATURE_TABLE [1].
    `connection_indices` (int32) maps the meter's table index to an index in `context.connections`, which is
    negated once the connection is ignored.
    `chunk_counts` (int64 [len(events)]) receives the number of chunks that precede each event.
    """
    cursor, connections, state = context.cursors[0], context.connections, states[0]
    state.chunk_count = 0
    for event_index in range(len(events)):
        if event_index + 16 < len(events):
            prefetch_element(connection_indices, events[event_index + 16].table_index)
            upcoming = events[event_index + 12]
            if connection_indices[upcoming.table_index] >= 0:
                prefetch_element(packets, upcoming.packet_index)
                prefetch_element(connections, connection_indices[upcoming.table_index])
            upcoming = events[event_index + 6]
            if not connection_indices[upcoming.table_index] and upcoming.packet_index != CONNECTION_END:
                prefetch_element(context.frame_data, packets[upcoming.packet_index].payload_offset)
        event, chunk_counts[event_index] = events[event_index], state.chunk_count
        index = np.int64(connection_indices[event.table_index])
        if event.packet_index == CONNECTION_END:
            index = abs(index)
        elif not index:
            index = _open_connection(context, state, signature_tables[0], event, packets[event.packet_index])
            connection_indices[event.table_index] = index
        if index <= 0:
            continue
        connection = connections[index]
        if connection.analyzer == IGNORED:
            connection.first_chunk = 0  # it may refer to an earlier batch
            connection_indices[event.table_index] = -index
        was_queued = connection.first_chunk != 0
        if event.packet_index == CONNECTION_END:
            _close_streams(context, state, segments, connection, event)
            connection_indices[event.table_index] = 0
        elif connection.analyzer != IGNORED:
            _add_packet(context, state, segments, connection, event, packets[event.packet_index])
        if connection.first_chunk and not was_queued and connection.analyzer != IGNORED:
            enqueue_connection(cursor, connection, index)
        if event.packet_index == CONNECTION_END:  # `next` is in use, so the END chunk records the connection
            context.chunks[state.chunk_count].offset = index


@kernel
def free_batch_entries(context: Context, states: Array, segments: Array) -> None:
    """Free the connections that ended in the batch that was just analyzed, and the segments that it delivered.

    `states` is REASSEMBLY_STATE [1], and `segments` the SEGMENT pool.
    """
    state = states[0]
    while state.delivered_segment:
        index = state.delivered_segment
        state.delivered_segment = segments[index].next
        free_text(context.heap, segments[index].payload)
        _free_entry(state.segments, segments, index)
    for chunk_index in range(1, state.chunk_count + 1):
        chunk = context.chunks[chunk_index]
        # Only a gap that an analyzer has consumed is counted: those of ignored connections depend on the batch size.
        context.cursors[0].gaps += chunk.event == GAP and chunk.length == 0
        if chunk.event == END:
            _free_entry(state.connections, context.connections, np.int64(chunk.offset))


@jit_helper
def _allocate_entry(pool: Record, entries: Array) -> int:
    """Return the index of a zeroed element of `entries`, or 0 if all are in use."""
    index = pool.free
    if index:
        pool.free = entries[index].next
        prefetch_element(entries, pool.free)
    elif pool.high_water + 1 < len(entries):
        index = pool.high_water = pool.high_water + 1
    else:
        return 0
    pool.used += 1
    clear_record(entries[index])
    return index


@jit_helper
def _free_entry(pool: Record, entries: Array, index: int) -> None:
    entries[index].next, pool.free, pool.used = pool.free, index, pool.used - 1


@jit_helper
def _open_connection(context: Context, state: Record, table: Record, event: Record, packet: Record) -> int:
    """Return the index of a new connection for `packet`; 0 if the pool is full or no UDP signature matches."""
    payload = context.frame_data[packet.payload_offset : packet.payload_offset + packet.payload_captured]
    src_port, dst_port = np.int64(packet.src_port), np.int64(packet.dst_port)
    if packet.protocol != TCP and not match_signatures(table, payload, False, src_port, dst_port):
        return 0
    index = _allocate_entry(state.connections, context.connections)
    if not index:
        context.cursors[0].dropped_packets += 1
        return 0
    connection, side = context.connections[index], np.int64(event.side)
    connection.addresses[side], connection.addresses[1 - side] = packet.src, packet.dst
    connection.ports[side], connection.ports[1 - side] = src_port, dst_port
    connection.protocol, connection.connection.start = packet.protocol, event.start_time
    connection.client_side = event.originator
    return index


@jit_helper(forceinline=True)
def _subtract_sequences(sequence: int, other: int) -> int:
    """Return the signed distance between two 32-bit sequence numbers."""
    return (np.int64(sequence) - np.int64(other) + (1 << 31) & 0xFFFFFFFF) - (1 << 31)  # type: ignore[return-value]


@jit_helper
def _append_chunk(
    chunks: Array, state: Record, connection: Record, event: int, side: int, length: int, offset: int
) -> Record:
    """Append a chunk, with time 0 for that of its predecessor, and advance the sequence number of `side`."""
    state.chunk_count += 1
    chunk, stream = chunks[state.chunk_count], connection.streams[side]
    clear_record(chunk)
    chunk.event, chunk.side, chunk.length, chunk.offset = event, side, length, offset
    if connection.first_chunk:
        previous = chunks[connection.last_chunk]
        previous.next, previous.next_offset = state.chunk_count, offset
    else:
        connection.first_chunk, connection.first_offset = state.chunk_count, offset
    connection.last_chunk = state.chunk_count
    stream.next_sequence = length + stream.next_sequence & 0xFFFFFFFF
    return chunk


@jit_helper
def _deliver_segment(
    context: Context,
    state: Record,
    connection: Record,
    side: int,
    sequence: int,
    length: int,
    offset: int,
    captured_length: int,
    time: int,
    is_in_heap: bool,
) -> None:
    """Append the undelivered part of a segment, with a GAP for a hole before it and for its uncaptured bytes."""
    distance = _subtract_sequences(sequence, connection.streams[side].next_sequence)
    if distance > 0:
        _append_chunk(context.chunks, state, connection, GAP, side, distance, 0)
    overlap = max(-distance, 0)
    if overlap < captured_length:
        chunk = _append_chunk(
            context.chunks, state, connection, DATA, side, captured_length - overlap, offset + overlap
        )
        chunk.time, chunk.is_in_heap = time, is_in_heap
    if length > max(overlap, captured_length):
        _append_chunk(context.chunks, state, connection, GAP, side, length - max(overlap, captured_length), 0)


@jit_helper
def _release_segments(
    context: Context, state: Record, segments: Array, connection: Record, side: int, lost_until: int
) -> None:
    """Deliver the stored segments of `side` that are in order, given that bytes before `lost_until` will not arrive."""
    stream = connection.streams[side]
    while stream.first_segment:
        index = stream.first_segment
        segment = segments[index]
        sequence, offset = np.int64(segment.sequence), np.int64(segment.payload.offset)
        if min(_subtract_sequences(sequence, stream.next_sequence), _subtract_sequences(sequence, lost_until)) > 0:
            return
        length, captured_length = np.int64(segment.length), max(np.int64(segment.payload.length), 0)
        _deliver_segment(
            context, state, connection, side, sequence, length, offset, captured_length, segment.time, True
        )
        stream.first_segment, segment.next, state.delivered_segment = segment.next, state.delivered_segment, index
        stream.segment_count -= 1
        stream.segment_bytes -= length


@jit_helper
def _store_segment(
    context: Context, state: Record, segments: Array, stream: Record, packet: Record, sequence: int
) -> bool:
    """Insert a copy of `packet` into the sorted list of `stream`, unless it is a duplicate. Return False at a cap."""
    previous, following = 0, 0 + stream.first_segment
    if following and _subtract_sequences(sequence, segments[stream.last_segment].sequence) >= 0:
        previous, following = stream.last_segment, 0
    while following and _subtract_sequences(sequence, segments[following].sequence) >= 0:
        previous, following = following, segments[following].next
    if previous and segments[previous].sequence == sequence and segments[previous].length >= packet.payload_length:
        return True
    if stream.segment_count >= MAX_STREAM_SEGMENTS or stream.segment_bytes >= MAX_STREAM_BYTES:
        return False
    index = _allocate_entry(state.segments, segments)
    if not index:
        return False
    segment, start = segments[index], np.int64(packet.payload_offset)
    segment.time, segment.sequence, segment.length = packet.time, sequence, packet.payload_length
    append_text(context.heap, segment.payload, context.frame_data, start, start + packet.payload_captured)
    segment.next = following
    if previous:
        segments[previous].next = index
    else:
        stream.first_segment = index
    if not following:
        stream.last_segment = index
    stream.segment_count += 1
    stream.segment_bytes += packet.payload_length
    return True


@jit_helper
def _add_packet(
    context: Context, state: Record, segments: Array, connection: Record, event: Record, packet: Record
) -> None:
    side, offset = np.int64(event.side), np.int64(packet.payload_offset)
    length, captured_length = np.int64(packet.payload_length), np.int64(packet.payload_captured)
    if packet.protocol != TCP:
        if captured_length:
            _append_chunk(context.chunks, state, connection, DATA, side, captured_length, offset).time = packet.time
        return
    stream = connection.streams[side]
    if not stream.is_started or stream.origin != event.origins[side]:
        stream.origin = stream.next_sequence = event.origins[side]
        stream.is_started, stream.is_midstream = True, not event.has_syn
    if connection.streams[1 - side].first_segment:
        _release_segments(context, state, segments, connection, 1 - side, np.int64(event.acknowledged[1 - side]))
    sequence = np.int64(packet.seq) + (packet.flags & SYN != 0) & 0xFFFFFFFF
    lost_until = np.int64(stream.next_sequence)
    if _subtract_sequences(sequence, lost_until) > 0:
        lost_until = np.int64(event.acknowledged[side])
        if _store_segment(context, state, segments, stream, packet, sequence):
            length = 0  # type: ignore[assignment]
        else:
            context.cursors[0].reassembly_overflows += 1
            _release_segments(context, state, segments, connection, side, sequence)
    if length:
        _deliver_segment(
            context, state, connection, side, sequence, length, offset, captured_length, packet.time, False
        )
    if stream.first_segment:
        _release_segments(context, state, segments, connection, side, lost_until)


@jit_helper
def _close_streams(context: Context, state: Record, segments: Array, connection: Record, event: Record) -> None:
    """Deliver all stored segments, a GAP for acknowledged bytes that were not captured, and END."""
    for side in (0 + connection.client_side, 1 - connection.client_side):
        stream = connection.streams[side]
        while stream.first_segment:
            lost_until = np.int64(segments[stream.first_segment].sequence)
            _release_segments(context, state, segments, connection, side, lost_until)
        missing_bytes = _subtract_sequences(event.acknowledged[side], stream.next_sequence)
        if stream.is_started and missing_bytes > 0:
            _append_chunk(context.chunks, state, connection, GAP, side, missing_bytes, 0)
    _append_chunk(context.chunks, state, connection, END, 0, 0, 0)
