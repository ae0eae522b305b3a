"""CICFlowMeter's lifecycle: add packets to a CIC flow, by the rules of the corrected fork."""

import numpy as np

from sensord.capture.records import ACK, CWR, ECE, FIN, ICMP, ICMP6, PSH, RST, SECOND, SYN, TCP, URG
from sensord.jit import Array, Record, clear_record, jit_helper

CIC_FLOW_TIMEOUT = 120 * SECOND
IDLE_GAP = 5 * SECOND
SUBFLOW_GAP = BULK_GAP = SECOND
BULK_PACKETS = 4


@jit_helper(forceinline=True)
def ends_before(state: Record, packet: Record) -> bool:
    """Return whether `packet` belongs to the next CIC flow."""
    return abs(packet.time - state.start) > CIC_FLOW_TIMEOUT or (state.closed and packet.flags & (SYN | ACK) == SYN)


@jit_helper(forceinline=True)
def open_flow(state: Record, statistics: Array, packet: Record, side: int, continues: bool) -> None:
    """Open a CIC flow. One that `continues` the previous one keeps its direction.

    `statistics` is CIC_STATISTICS [1], or empty if they are not kept.
    """
    forward = state.forward if continues else side ^ (packet.flags & (SYN | ACK) == SYN | ACK)
    clear_record(state)
    state.start, state.forward, state.open = packet.time, forward, True
    if len(statistics):
        origin = statistics[0].origin if continues else packet.time
        clear_record(statistics[0])
        statistics[0].origin = origin


@jit_helper(forceinline=True)
def track_flags(state: Record, flags: int, side: int, is_first_packet: bool) -> None:
    """Count the SYN and RST of a TCP segment, and close the CIC flow if the segment ends it."""
    state.syn += flags & SYN != 0
    state.rst += flags & RST != 0
    if not is_first_packet:  # a first packet's FIN or RST closes nothing
        state.closed |= flags & RST != 0 or (state.finished_sides == 0b11 and flags & ACK != 0)
        state.finished_sides |= (flags & FIN != 0) << side


@jit_helper(forceinline=True)
def _add_sample(summary: Record, value: int) -> None:
    summary.min = min(summary.min, value) if summary.count else value
    summary.max = max(summary.max, value)
    summary.sum += value
    summary.squares += value * value
    summary.count += 1


@jit_helper(forceinline=True)
def add_to_statistics(state: Record, statistics: Record, packet: Record, side: int, is_retransmission: bool) -> None:
    sender, receiver = statistics.sides[side], statistics.sides[1 - side]
    now = max(packet.time - state.start, statistics.last)  # a packet out of order makes no negative gap
    first = sender.lengths.count + receiver.lengths.count == 0
    icmp = packet.protocol in (ICMP, ICMP6)
    length, header = (0, 0) if icmp else (np.int64(packet.payload_length), np.int64(packet.header_length))

    if not first:
        _add_gap(statistics, now)
    if sender.lengths.count:
        _add_sample(sender.gaps, now - sender.last)
    if sender.lengths.count == 0 or (sender.window == 0 and side != state.forward):
        sender.window = packet.window
    if sender.lengths.count == 0 or 0 < header < sender.min_header:
        sender.min_header = header
    _add_sample(sender.lengths, length)
    sender.header_bytes += header
    sender.retransmissions += is_retransmission
    sender.last = statistics.last = now
    if length:
        _add_to_run(sender, receiver, now, length)
        sender.data_packets += 1
    if packet.protocol == TCP:
        _count_flags(statistics, sender, packet.flags)


@jit_helper(forceinline=True)
def _add_gap(statistics: Record, now: int) -> None:
    gap = now - statistics.last
    _add_sample(statistics.gaps, gap)
    statistics.subflows += gap > SUBFLOW_GAP
    if gap > IDLE_GAP:
        if statistics.last > statistics.active_start:
            _add_sample(statistics.active, statistics.last - statistics.active_start)
        _add_sample(statistics.idle, gap)
        statistics.active_start = now


@jit_helper(forceinline=True)
def _add_to_run(sender: Record, receiver: Record, now: int, length: int) -> None:
    receiver.run_packets = 0
    if sender.run_packets == 0 or now - sender.run_last > BULK_GAP:
        sender.run_packets, sender.run_bytes, sender.run_start = 0, 0, now
    sender.run_packets += 1
    sender.run_bytes += length
    if sender.run_packets == BULK_PACKETS:
        sender.bulks += 1
        sender.bulk_packets += BULK_PACKETS
        sender.bulk_bytes += sender.run_bytes
        sender.bulk_time += now - sender.run_start
    elif sender.run_packets > BULK_PACKETS:
        sender.bulk_packets += 1
        sender.bulk_bytes += length
        sender.bulk_time += now - sender.run_last
    sender.run_last = now


@jit_helper(forceinline=True)
def _count_flags(statistics: Record, sender: Record, flags: int) -> None:
    statistics.fin += flags & FIN != 0
    statistics.ack += flags & ACK != 0
    statistics.cwr += flags & CWR != 0
    statistics.ece += flags & ECE != 0
    sender.psh += flags & PSH != 0
    sender.urg += flags & URG != 0
    sender.rst += flags & RST != 0
