"""Track both sides of a TCP connection: states, sequence numbers and history, with Zeek's semantics."""

import numpy as np

from sensord.capture.addresses import mix_hash
from sensord.capture.records import ACK, FIN, RST, SECOND, SYN
from sensord.flows import history
from sensord.flows.records import (
    CLOSED,
    ESTABLISHED,
    INACTIVE,
    PARTIAL,
    RECENT_SEGMENTS,
    RESET,
    SYN_SENT,
)
from sensord.jit import Record, jit_helper

LINGER_TIMEOUT = 5 * SECOND  # after an unanswered SYN, and after the close
# after a FIN, if the peer's packets are not captured and it may still be sending
ONE_SIDED_LINGER_TIMEOUT = 60 * SECOND
_MAX_SEQUENCE_JUMP = 1 << 20  # a SYN or RST this far from the stream does not change its size


@jit_helper(forceinline=True)
def _unwrap_sequence(side: Record, seq: int) -> int:
    """Unwrap a 32-bit sequence number to the position nearest to what the side has sent."""
    return side.sent + np.int32(seq - side.base - side.sent)


@jit_helper
def is_port_reuse(connection: Record, packet: Record, side: int) -> bool:
    """Return whether the SYN `packet` starts another connection on the same ports."""
    sender, receiver = connection.sides[side], connection.sides[1 - side]
    if packet.flags & ACK and connection.sides[connection.originator].state != INACTIVE:
        return False
    if sender.closed or receiver.closed:
        return True
    is_simultaneous_open = sender.state == INACTIVE and receiver.state == SYN_SENT  # a simultaneous open
    return packet.seq != sender.base and not is_simultaneous_open


@jit_helper(forceinline=True)
def track_segment(connection: Record, packet: Record, side: int, finds_retransmissions: bool) -> tuple[bool, bool]:
    """Add a segment. Return whether it has new payload, and whether it was found to be a retransmission."""
    sender, receiver = connection.sides[side], connection.sides[1 - side]
    flags, length = np.int64(packet.flags), np.int64(packet.payload_length)
    controls = flags & (SYN | FIN | RST)
    if sender.state == INACTIVE or (flags & SYN and sender.state < CLOSED and packet.seq != sender.base):
        _reset_sequence_base(sender, packet.seq - (0 if flags & SYN else 1), sender.flags == 0)
    start = _unwrap_sequence(sender, packet.seq) + (flags & SYN != 0)
    end = start + (0 if flags & RST else length)
    sender.flags |= flags

    _record_flag_history(connection, side, flags, packet.seq, length)
    if packet.window == 0 and not flags & RST and receiver.state != CLOSED and sender.state != RESET:
        history.count_repeat(connection, side, history.ZERO_WINDOW)
    advance = end + (flags & FIN) - sender.sent
    if sender.state != RESET and not (flags & (SYN | RST) and abs(advance) > _MAX_SEQUENCE_JUMP):
        if advance > 0:
            sender.sent += advance
        elif length:
            history.count_repeat(connection, side, history.RETRANSMISSION)
    if controls or sender.state == INACTIVE:
        _change_state(connection, side, flags, length, packet.time)
    if flags & ACK:
        _process_ack(connection, 1 - side, packet.ack, flags & RST == 0)
        if not receiver.packets and sender.packets > 1 and not flags & SYN and sender.state != RESET:
            # Asymmetric routing: the ACK shows that the peer answers, although none of its packets is captured.
            connection.deadline = packet.time + ONE_SIDED_LINGER_TIMEOUT if sender.closed else 0

    captured = packet.payload_captured == length or packet.trailing
    has_new_payload = end > max(start, sender.delivered) and _mark_delivered(sender, start, end, captured)
    if not finds_retransmissions:
        return has_new_payload, False
    resent_whole = end > start and not has_new_payload and length == sender.largest
    sender.largest = max(sender.largest, length)
    return has_new_payload, _is_recent_duplicate(sender, packet) or resent_whole


@jit_helper(forceinline=True)
def _reset_sequence_base(side: Record, base: int, is_first_segment: bool) -> None:
    if is_first_segment or side.base != base:
        side.base, side.sent, side.acked, side.delivered = base, 1, 0, 1


@jit_helper(forceinline=True)
def _record_flag_history(connection: Record, side: int, flags: int, seq: int, length: int) -> None:
    controls = flags & (SYN | FIN | RST)
    if not controls:
        if length or flags & ACK:
            history.append_once(connection, side, history.DATA_LETTER if length else history.ACK_LETTER)
    elif controls == SYN:
        history.append_control(
            connection, side, history.SYN_ACK_LETTER if flags & ACK else history.SYN_LETTER, np.int64(seq)
        )
    elif controls in (FIN, RST):
        finishes = controls == FIN
        history.append_control(
            connection, side, history.FIN_LETTER if finishes else history.RST_LETTER, seq + length * finishes
        )
    else:
        both = flags & (FIN | RST) == FIN | RST
        history.append_once(connection, side, history.FIN_RST_LETTER if both else history.ODD_FLAGS_LETTER)


@jit_helper(forceinline=True)
def _set_state(side: Record, state: int) -> None:
    if side.state != state:
        side.previous_state, side.state = side.state, state


@jit_helper
def _change_state(connection: Record, side: int, flags: int, length: int, time: int) -> None:
    sender, receiver = connection.sides[side], connection.sides[1 - side]
    before = sender.state
    if before == INACTIVE:
        _handle_first_segment(connection, side, flags, length, time)
    elif before == PARTIAL and flags & (SYN | ACK) == SYN and receiver.state == INACTIVE:
        _set_state(sender, SYN_SENT)

    if flags & RST and not (before == CLOSED and receiver.state == CLOSED):
        _set_state(sender, RESET)
    elif flags & FIN and before < CLOSED:
        _set_state(sender, CLOSED)
        if before >= PARTIAL and receiver.state == RESET and receiver.previous_state == CLOSED:
            _set_state(receiver, CLOSED)  # FIN and then RST, answered by FIN, is a normal close
    if sender.state >= CLOSED and not sender.closed:
        sender.closed = True
        if sender.state == RESET or receiver.closed or receiver.state == INACTIVE:
            connection.deadline = time + LINGER_TIMEOUT


@jit_helper
def _handle_first_segment(connection: Record, side: int, flags: int, length: int, time: int) -> None:
    sender, receiver = connection.sides[side], connection.sides[1 - side]
    if flags & SYN and side == connection.originator and receiver.state not in (SYN_SENT, ESTABLISHED):
        _set_state(sender, SYN_SENT)
        if receiver.state == INACTIVE:
            connection.deadline = time + LINGER_TIMEOUT
        return
    if flags & SYN:
        if receiver.state == SYN_SENT:
            _set_state(receiver, ESTABLISHED)
        _set_state(sender, ESTABLISHED)
    elif not flags & (FIN | RST):
        if length == 0 and receiver.state == SYN_SENT:  # a bare ACK does not answer a SYN
            return
        _set_state(sender, ESTABLISHED if flags & ACK and receiver.state == ESTABLISHED else PARTIAL)
    if not receiver.closed:
        connection.deadline = 0


@jit_helper(forceinline=True)
def _process_ack(connection: Record, sender_side: int, ack: int, trusted: bool) -> None:
    """Process `ack` for `sender_side`. Bytes that are acknowledged but were never captured are a gap."""
    side = connection.sides[sender_side]
    if side.state == INACTIVE:
        side.base, side.sent, side.acked, side.delivered = ack - 1, 0, 0, 1
        return
    position = _unwrap_sequence(side, ack)
    if trusted and position > side.acked and (ack != 0 or position - side.acked <= _MAX_SEQUENCE_JUMP):
        side.acked = position
        if position - (side.flags & FIN) > side.delivered:
            _skip_gap(connection, sender_side, position - (side.flags & FIN))


@jit_helper
def _skip_gap(connection: Record, sender_side: int, until: int) -> None:
    side = connection.sides[sender_side]
    while side.delivered < until:
        size = min(until - side.delivered, side.ahead_start) if side.ahead_end else until - side.delivered
        connection.missed_bytes += size
        if side.state in (ESTABLISHED, CLOSED) and connection.sides[1 - sender_side].state in (ESTABLISHED, CLOSED):
            history.count_repeat(connection, sender_side, history.GAP)
        _move_delivered(side, size)


@jit_helper(forceinline=True)
def _move_delivered(side: Record, size: int) -> None:
    if size >= side.ahead_start:
        side.delivered += max(size, side.ahead_end)
        side.ahead_start = side.ahead_end = 0
    else:
        side.delivered += size
        side.ahead_start -= size
        side.ahead_end -= size


@jit_helper(forceinline=True)
def _mark_delivered(side: Record, start: int, end: int, captured: bool) -> bool:
    """Record the payload from `start` to `end`; return False if it is known. Only the first gap is tracked."""
    start, end = start - side.delivered, end - side.delivered
    if not captured or end >= 1 << 30:
        return True
    if start <= 0:
        _move_delivered(side, end)
    elif start == side.ahead_start and end <= side.ahead_end:
        return False
    else:
        side.ahead_start = min(side.ahead_start, start) if side.ahead_end else start
        side.ahead_end = max(side.ahead_end, end)
    return True


@jit_helper(forceinline=True)
def _is_recent_duplicate(side: Record, packet: Record) -> bool:
    """Apply CICFlowMeter's retransmission test: equal sequence and ACK numbers, length and window."""
    numbers = np.int64(packet.seq) << 32 | packet.ack
    fingerprint = np.int32(mix_hash(mix_hash(numbers) + (np.int64(packet.payload_length) << 16 | packet.window)) | 1)
    seen = False
    for index in range(RECENT_SEGMENTS):
        seen |= side.recent[index] == fingerprint
    side.recent[side.packets & RECENT_SEGMENTS - 1] = fingerprint
    return seen


@jit_helper
def get_stream_bytes(side: Record) -> int:
    """Return the payload size that `side` sent, according to sequence numbers."""
    return max(max(side.sent, side.acked) - 1 - (side.flags & FIN), 0)
