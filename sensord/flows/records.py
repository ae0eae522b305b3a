"""The meter's state for a 5-tuple, which it emits as a record whenever part of the flow ends.

A flow has two lifecycles that end by different rules: Zeek's *connection*, and CICFlowMeter's row, the *CIC flow*. A
*snapshot* is a record of a connection for the detector. A *side* is the index of an endpoint: 0 sent the first packet,
and 1 received it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sensord.capture.records import ADDRESS, Packets
from sensord.jit import Record, jit_helper, prefetch_element

# The bits of `record_flags`: why a record is emitted
CIC_FLOW = 1  # its CIC flow has ended
CONNECTION = 2  # its connection has ended
SNAPSHOT = 4  # its connection has packets that the detector has not seen

TIMED_OUT, EVICTED, SHUT_DOWN = range(3)

# The states of one side of a TCP connection, as Zeek has them
INACTIVE, SYN_SENT, PARTIAL, ESTABLISHED, CLOSED, RESET = range(6)

MAX_HISTORY = 23
RECENT_SEGMENTS = 4


def _build_dtype(**fields: Any) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


# Integer sums, so that means and deviations are exact
SUMMARY = _build_dtype(sum="i8", squares="i8", count="i4", min="i4", max="i4")

CIC_FLOW_SIDE = _build_dtype(
    lengths=SUMMARY,
    gaps=SUMMARY,
    header_bytes="i8",
    bulk_bytes="i8",
    run_bytes="i8",  # a run of payload packets becomes a bulk at its fourth
    bulks="i4",
    bulk_packets="i4",
    bulk_time="i4",
    run_packets="i4",
    run_start="i4",  # this and other 32-bit times are relative to the CIC flow's start
    run_last="i4",
    last="i4",
    psh="i4",
    urg="i4",
    rst="i4",
    data_packets="i4",
    retransmissions="i4",
    window="u2",
    min_header="u1",
)

# Nearly half of a flow's state. It is a separate array, since the bundled model and Zeek's logs do not need it.
CIC_STATISTICS = _build_dtype(
    origin="i8",  # the start of the first CIC flow that this one continues
    gaps=SUMMARY,
    active=SUMMARY,
    idle=SUMMARY,
    last="i4",
    active_start="i4",
    subflows="i4",
    fin="i4",
    ack="i4",
    cwr="i4",
    ece="i4",
    sides=(CIC_FLOW_SIDE, 2),
)

CIC_FLOW_STATE = _build_dtype(
    start="i8",
    syn="i4",
    rst="i4",
    forward="i1",  # a side
    open="?",
    closed="?",  # by TCP: it absorbs packets until the next SYN
    finished_sides="u1",  # a bit for each side that has sent a FIN
)

CONNECTION_SIDE = _build_dtype(
    packets="i8",
    datagrams="i8",  # as Zeek counts packets: a fragmented one once, and only if it is complete
    ip_bytes="i8",
    frame_bytes="i8",
    payload_bytes="i8",
    sent="i8",  # the highest sequence number sent, relative to `base`
    acked="i8",  # the highest that the peer acknowledged
    delivered="i8",  # all before this was captured or is counted as missed
    ahead_start="i4",  # a range captured after a gap, relative to `delivered`
    ahead_end="i4",
    base="u4",
    last_control=("u4", 3),  # the sequence numbers of the last SYN, FIN and RST
    recent=("i4", RECENT_SEGMENTS),  # fingerprints of the last segments
    repeats=("i4", 3),  # gaps, retransmissions and zero windows
    data_packets="i4",
    largest="i4",  # segment
    history_mask="i4",  # one bit for each letter that is already in the history
    state="i1",
    previous_state="i1",
    flags="u1",
    segment_count="u1",
    closed="?",
)

CONNECTION_STATE = _build_dtype(
    start="i8",
    end="i8",  # as in Zeek: excludes packets after the close
    last="i8",
    logged_id="i8",  # derived from a log's uid or flow_id; 0 for packets
    deadline="i8",  # a fixed end time; 0 if the idle timeout applies
    missed_bytes="i8",
    next_snapshot_time="i8",
    last_payload_time="i8",
    pause_sum="f4",  # of the pauses between bursts of payload, in seconds
    pause_squares="f4",
    pauses="i4",
    turns="i4",  # changes of the side that sends payload
    snapshot_count="i4",
    history=("u1", MAX_HISTORY),
    history_length="u1",
    originator="i1",  # a side, by Zeek's rules
    initiator="i1",  # the side that alerts are attributed to: the requester, once it has sent a packet
    last_payload_side="i1",
    first_flags="u1",
    open="?",
    snapshot_pending="?",  # it has packets that no snapshot includes
    sides=(CONNECTION_SIDE, 2),
)

FLOW = _build_dtype(
    addresses=(ADDRESS, 2),
    ports=("u2", 2),
    protocol="i2",
    vlan="i2",
    last="i8",  # the time of the last packet
    skew="i8",  # that packet's network time minus its timestamp
    network_time="i8",  # when this record was emitted
    table_index="i4",  # unique among live flows
    preceding_segment_count="i4",  # the batch's payload segments that precede this record
    trigger_frame_number="u4",  # the number in the input, modulo 2**32, of the frame that ended it or set its timer
    record_flags="u1",
    reason="u1",
    icmp_code="u1",
    connection=CONNECTION_STATE,
    cic_flow=CIC_FLOW_STATE,
)

# One of a connection's first payload segments. Retransmissions are left out, but the order is that of capture.
PAYLOAD_SEGMENT = _build_dtype(
    packet="i4",  # index in the batch's packets
    table_index="i4",
    ordinal="u1",  # among those from this side
    side="u1",
    from_originator="?",
    is_first="?",  # the connection's first: state stored under `table_index` is stale
)

# A TCP or UDP packet with payload, or the end of a TCP or UDP connection: the input of `sensord.analyzers`.
# `origins` and `acknowledged` are TCP sequence numbers, indexed by side.
STREAM_EVENT = _build_dtype(
    start_time="i8",  # of the connection
    packet_index="i4",  # in the batch's packets; CONNECTION_END if the connection has ended
    table_index="i4",
    origins=("u4", 2),  # of the first payload byte
    acknowledged=("u4", 2),  # of the first payload byte that the peer has not acknowledged
    side="u1",
    originator="u1",
    has_syn="?",  # whether the SYN of `side` was captured
)
CONNECTION_END = -1


@dataclass(frozen=True, slots=True)
class Flows:
    """A batch of flow records and of payload segments, each in order of emission."""

    records: np.ndarray  # FLOW
    payload_segments: np.ndarray  # PAYLOAD_SEGMENT
    packets: Packets  # the batch that `payload_segments` index
    network_time: int  # a lower bound on the `network_time` of all later records
    stream_events: np.ndarray | None = None  # STREAM_EVENT, from a meter with `emit_stream_events`
    cic_statistics: np.ndarray | None = None  # CIC_STATISTICS, parallel to `records`, if the meter keeps them


@jit_helper(forceinline=True)
def prefetch_connection(flow: Record) -> None:
    """Prefetch all of `flow` except `cic_flow`. A record that another core wrote is slow to load."""
    prefetch_element(flow.addresses, 0)
    prefetch_element(flow.addresses, 4)  # the next cache line
    prefetch_element(flow.connection.history, 0)
    prefetch_element(flow.connection.sides, 0)
    prefetch_element(flow.connection.sides, 1)
