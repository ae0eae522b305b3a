"""The loop of every analyzer's kernel: present ordered bytes, buffer incomplete messages, and change analyzers.

The package's docstring specifies the events and results.
"""

import numpy as np

from sensord.analyzers.connections import DATA, DETECTOR, END, GAP, IGNORED, Context, enqueue_connection
from sensord.analyzers.heap import free_block, free_text, try_append_bytes
from sensord.capture.records import TCP
from sensord.flows.identity import compute_connection_id
from sensord.jit import Array, Record, jit_helper, prefetch_element
from sensord.jit.intrinsics import CACHE_LINE_BYTES

__all__ = ["DATA", "END", "GAP", "Context"]

NEED_MORE, REJECT, STOP = 0, -1, -2
MAX_MESSAGE_BYTES = 1 << 17
_PREFETCHED_BYTES = 192  # of the first payload of the next connection


@jit_helper(inline="always")  # numba lets only an inlined function return a slice
def get_data(context: Context) -> Array:
    """Return the bytes of the current event, as uint8."""
    cursor = context.cursors[0]
    return _select_array(cursor.is_in_heap, context.heap, context.frame_data)[cursor.data_start : cursor.data_end]


@jit_helper(forceinline=True)
def _select_array(condition: bool, if_true: Array, if_false: Array) -> Array:
    if condition:
        return if_true
    return if_false


@jit_helper(forceinline=True)
def hand_over(cursor: Record) -> None:
    """Detect the protocol anew after the bytes that the current call consumes. The analyzer then gets END."""
    cursor.successor = DETECTOR


@jit_helper
def read_next(context: Context) -> bool:
    """Advance the cursor to the next event for the running analyzer. Return False if there is none in this batch."""
    cursor, heap = context.cursors[0], context.heap
    while cursor.connection_index or _dequeue_connection(context):
        connection = context.connections[cursor.connection_index]
        if cursor.successor != cursor.analyzer:
            cursor.event, cursor.data_start, cursor.data_end = END, 0, 0
            return True
        for side in (1 - connection.side, 0 + connection.side):
            if connection.streams[side].is_unread:
                return _present_buffer(cursor, connection, side, DATA)
        if not connection.first_chunk:
            cursor.connection_index = 0
            continue

        chunk = context.chunks[connection.first_chunk]
        side, stream = np.int64(chunk.side), connection.streams[chunk.side]
        cursor.time, cursor.sequence = max(chunk.time, 0) or cursor.time, connection.first_chunk
        connection.time, connection.sequence = cursor.time, cursor.sequence
        if chunk.event == END:
            for side in (0 + connection.client_side, 1 - connection.client_side):
                if connection.streams[side].buffer.length > 0:
                    return _present_buffer(cursor, connection, side, GAP)
            cursor.successor = IGNORED
            continue
        skipped = min(stream.skip_bytes, chunk.length)
        stream.skip_bytes -= skipped
        _advance_chunk(chunk, skipped)
        if not chunk.length:
            connection.first_chunk = chunk.next
        elif chunk.event == GAP:
            _present_buffer(cursor, connection, side, GAP)
            cursor.gap_length, chunk.length = chunk.length, 0
            return True
        elif stream.buffer.length > 0:
            old_length = np.int64(stream.buffer.length)
            source = heap if chunk.is_in_heap else context.frame_data
            end = chunk.offset + min(chunk.length, MAX_MESSAGE_BYTES - old_length)
            try_append_bytes(heap, stream.buffer, source[chunk.offset : end])
            if stream.buffer.length == old_length:
                cursor.oversized_messages += 1
                return _present_buffer(cursor, connection, side, GAP)
            _advance_chunk(chunk, stream.buffer.length - old_length)
            _present_buffer(cursor, connection, side, DATA)
            cursor.resume_offset = old_length
            return True
        else:
            _present_buffer(cursor, connection, side, DATA)
            cursor.is_buffered, cursor.is_in_heap = False, chunk.is_in_heap
            cursor.data_start, cursor.data_end = chunk.offset, chunk.offset + chunk.length
            prefetch_element(context.chunks, chunk.next)
            prefetch_element(context.frame_data, chunk.next_offset)
            return True
    return False


@jit_helper
def apply_result(context: Context, result: int) -> None:
    """Apply the analyzer's `result` for the current event: a byte count, NEED_MORE, REJECT or STOP."""
    cursor, heap = context.cursors[0], context.heap
    connection = context.connections[cursor.connection_index]
    if cursor.event == END:
        _change_analyzer(cursor, connection, heap)
        return
    if result < 0:
        cursor.successor, cursor.is_rejected = DETECTOR if result == REJECT else IGNORED, result == REJECT
    stream, length = connection.streams[connection.side], cursor.data_end - cursor.data_start
    is_leaving, count = cursor.successor != cursor.analyzer, max(result, 0)
    if cursor.event == GAP:
        stream.skip_bytes = max(count - length - cursor.gap_length, 0)
        _clear_buffer(heap, stream)
        return
    if not cursor.is_tcp and (count or not is_leaving):
        count = length
    stream.skip_bytes = max(count - length, 0)
    if not cursor.is_buffered:
        if not count and not is_leaving:
            try_append_bytes(heap, stream.buffer, get_data(context))
            count = length
        _advance_chunk(context.chunks[connection.first_chunk], min(count, length))
    elif count >= length:
        _clear_buffer(heap, stream)
    elif count or is_leaving:
        stream.buffer_start += count
    else:
        stream.is_unread = False
        if stream.buffer_start:  # drop the consumed prefix
            old_offset, old_length = np.int64(stream.buffer.offset), np.int64(stream.buffer.length)
            stream.buffer.length = stream.buffer_start = 0
            try_append_bytes(heap, stream.buffer, heap[cursor.data_start : cursor.data_end])
            free_block(heap, old_offset, old_length)


@jit_helper(forceinline=True)
def _advance_chunk(chunk: Record, count: int) -> None:
    chunk.length -= count
    if chunk.event == DATA:
        chunk.offset += count


@jit_helper(forceinline=True)
def _clear_buffer(heap: Array, stream: Record) -> None:
    free_text(heap, stream.buffer)
    stream.buffer_start, stream.is_unread = 0, False


@jit_helper
def _present_buffer(cursor: Record, connection: Record, side: int, event: int) -> bool:
    """Point `cursor` at the unconsumed bytes in the buffer of `side`. Return True."""
    stream = connection.streams[side]
    connection.side, stream.is_unread = side, stream.buffer.length > 0
    cursor.event, cursor.is_client, cursor.is_midstream = event, side == connection.client_side, stream.is_midstream
    cursor.is_buffered = cursor.is_in_heap = True
    cursor.data_start = cursor.data_end = cursor.gap_length = cursor.resume_offset = 0
    if stream.is_unread:
        cursor.data_start = stream.buffer.offset + stream.buffer_start
        cursor.data_end = stream.buffer.offset + stream.buffer.length
    return True


@jit_helper
def _dequeue_connection(context: Context) -> bool:
    """Load the next connection of the running analyzer's queue into the cursor. Return False if it is empty."""
    cursor, connections = context.cursors[0], context.connections
    cursor.connection_index = cursor.queues[cursor.analyzer]
    if not cursor.connection_index:
        return False
    connection = connections[cursor.connection_index]
    cursor.queues[cursor.analyzer] = connection.next
    if connection.next:  # the previous call has prefetched it
        upcoming = connections[connection.next]
        prefetch_element(connections, upcoming.next)
        prefetch_element(context.chunks, upcoming.first_chunk)
        for offset in range(0, _PREFETCHED_BYTES, CACHE_LINE_BYTES):
            prefetch_element(context.frame_data, upcoming.first_offset + offset)
    client = connection.client_side
    cursor.orig_h, cursor.resp_h = connection.addresses[client], connection.addresses[1 - client]
    cursor.orig_p, cursor.resp_p = connection.ports[client], connection.ports[1 - client]
    cursor.connection_id, cursor.is_tcp = compute_connection_id(connection), connection.protocol == TCP
    cursor.time, cursor.sequence = connection.time, connection.sequence
    cursor.successor, cursor.is_rejected = cursor.analyzer, False
    return True


@jit_helper
def _change_analyzer(cursor: Record, connection: Record, heap: Array) -> None:
    """Reset the state of `connection`, and pass its unconsumed bytes to `cursor.successor`."""
    if cursor.analyzer != DETECTOR:
        for word in range(len(connection.state)):
            text = connection.state[word]
            if cursor.state_text_masks[cursor.analyzer] >> word & 1:
                free_text(heap, text)
            text.offset = text.length = 0
        if cursor.is_rejected:
            connection.rejected_signatures |= cursor.signature_masks[cursor.analyzer]
        else:
            connection.rejected_signatures = 0
            connection.streams[0].has_discarded = connection.streams[1].has_discarded = False
    connection.analyzer = cursor.successor
    for stream in connection.streams:
        stream.is_unread = stream.buffer.length > 0
        if cursor.successor == IGNORED:
            _clear_buffer(heap, stream)
    if cursor.successor != IGNORED:
        enqueue_connection(cursor, connection, cursor.connection_index)
    cursor.connection_index = 0
