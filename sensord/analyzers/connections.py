"""The arrays that reassembly, detection and the analyzers' kernels share. Index 0 of each pool means none."""

from typing import Any, NamedTuple

import numpy as np

from sensord.analyzers.heap import TEXT
from sensord.capture.records import ADDRESS
from sensord.jit import Record, jit_helper

STATE_BYTES = 192  # of an analyzer's state for one connection
MAX_ANALYZERS = 32
DETECTOR, IGNORED = 0, -1  # values of `analyzer` besides the positions in the registry, which start at 1
DATA, GAP, END = range(3)
COUNTERS = (
    "dropped_packets",  # the pool of connections was full
    "reassembly_overflows",  # a hole was skipped because the out-of-order segments behind it reached a cap
    "oversized_messages",  # an incomplete message reached MAX_MESSAGE_BYTES
    "evicted_transactions",  # a request was emitted without its response because too many were pending
    "truncated_messages",  # an analyzer reached one of its own caps
    "unbound_rpc_calls",  # a DCE-RPC request has no row because its bind was not seen
    "gaps",
)


def define_struct(**fields: Any) -> np.dtype:
    """Return an aligned structured dtype with `fields`."""
    return np.dtype(list(fields.items()), align=True)


# One direction of a connection
STREAM = define_struct(
    skip_bytes="i8",  # consumed in advance by the analyzer
    buffer=TEXT,  # an incomplete message
    buffer_start="i4",  # of the unconsumed bytes in `buffer`
    origin="u4",  # see STREAM_EVENT
    next_sequence="u4",
    first_segment="i4",  # a list of out-of-order SEGMENTs, sorted by sequence number
    last_segment="i4",
    segment_count="i4",
    segment_bytes="i4",
    is_started="?",
    is_midstream="?",  # the analyzer has not been given the direction's first byte
    is_unread="?",  # `buffer` has bytes that the analyzer has not been given
    has_discarded="?",  # the detector has discarded bytes
)

# `addresses`, `ports`, `protocol` and `connection.start` mirror FLOW, for `identity.connection_id`.
CONNECTION_ENTRY = define_struct(
    addresses=(ADDRESS, 2),
    connection=define_struct(start="i8"),
    time="i8",  # of the latest chunk
    rejected_signatures="i8",  # a bit mask, for the unconsumed bytes
    ports=("u2", 2),
    protocol="i2",
    detection_count="i2",
    next="i4",  # in an analyzer's queue or a free list
    first_chunk="i4",  # a list of the unprocessed CHUNKs of this batch
    last_chunk="i4",
    first_offset="i4",  # the `offset` of the batch's first chunk, to prefetch its bytes
    sequence="i4",  # the index of the latest chunk
    analyzer="i1",
    client_side="i1",
    side="i1",  # of the latest chunk
    streams=(STREAM, 2),  # its alignment of 8 bytes carries over to `state`
    state=(TEXT, STATE_BYTES // TEXT.itemsize),
)

SEGMENT = define_struct(time="i8", payload=TEXT, sequence="u4", length="i4", next="i4")

# Ordered payload (DATA), missing payload (GAP) or the END of a connection
CHUNK = define_struct(
    time="i8",
    length="i8",
    offset="i4",
    next="i4",
    next_offset="i4",  # the `offset` of `next`, to prefetch its bytes
    event="i1",
    side="i1",
    is_in_heap="?",
)

# The state of the stage, and the input that an analyzer is being given
CURSOR = define_struct(
    **dict.fromkeys(("event", "time", "gap_length", "resume_offset", "connection_index", "connection_id"), "i8"),
    orig_h=ADDRESS,  # the client
    resp_h=ADDRESS,
    **dict.fromkeys(("orig_p", "resp_p", "sequence", "data_start", "data_end"), "i8"),
    **dict.fromkeys(("analyzer", "successor"), "i8"),  # they differ once a connection is to leave `analyzer`
    **dict.fromkeys(("is_client", "is_tcp", "is_midstream", "is_in_heap", "is_buffered", "is_rejected"), "?"),
    **dict.fromkeys(COUNTERS, "i8"),
    queues=("i8", MAX_ANALYZERS),  # for each analyzer, a list of the connections that have chunks
    state_text_masks=("i8", MAX_ANALYZERS),  # for each analyzer, the words of its state that are TEXT
    signature_masks=("i8", MAX_ANALYZERS),  # for each analyzer, its signatures
)


class Context(NamedTuple):
    cursors: np.ndarray  # CURSOR [1]
    connections: np.ndarray  # CONNECTION_ENTRY
    chunks: np.ndarray  # CHUNK
    heap: np.ndarray  # uint8
    frame_data: np.ndarray  # uint8: the bytes of the batch's packets


@jit_helper(forceinline=True)
def enqueue_connection(cursor: Record, connection: Record, connection_index: int) -> None:
    """Add `connection` to the queue of its analyzer."""
    connection.next, cursor.queues[connection.analyzer] = cursor.queues[connection.analyzer], connection_index
