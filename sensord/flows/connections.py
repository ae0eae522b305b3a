"""Zeek's connection lifecycle: the originator, per-side counters and expiry."""

import numpy as np

from sensord.capture.addresses import is_multicast
from sensord.capture.records import ACK, ICMP, ICMP6, SECOND, SYN, TCP, UDP
from sensord.flows import history, tcp
from sensord.flows.records import CLOSED, ESTABLISHED, INACTIVE, PARTIAL, RESET, SYN_SENT
from sensord.jit import Record, clear_record, jit_helper

TCP_IDLE_TIMEOUT, INTERACTIVE_IDLE_TIMEOUT, DEFAULT_IDLE_TIMEOUT = 300 * SECOND, 3600 * SECOND, 60 * SECOND
DNS_IDLE_TIMEOUT = 10 * SECOND
MIN_IDLE_GAP = SECOND // 2  # between two bursts of payload

STATES = ("OTH", "S0", "S1", "S2", "S3", "SF", "SH", "SHR", "REJ", "RSTO", "RSTOS0", "RSTR", "RSTRH")
OTH, S0, S1, S2, S3, SF, SH, SHR, REJ, RSTO, RSTOS0, RSTR, RSTRH = range(len(STATES))


def _build_port_bitmap(*ports: int) -> np.ndarray:
    bits = np.zeros(1 << 16, bool)
    bits[list(ports)] = True
    return np.packbits(bits, bitorder="little")


# Ports that mark the server when a connection's start was not captured
# fmt: off
_TCP_SERVERS = _build_port_bitmap(
    21, 22, 23, 25, 53, 80, 81, 88, 102, 110, 135, 139, 143, 179, 389, 443, 445, 465, 502, 554, 563, 585, 587, 614, 631,
    636, 853, 989, 990, 992, 993, 995, 1080, 1433, 1883, 2811, 3128, 3268, 3306, 3389, 5222, 5223, 5269, 5432, 6379,
    6666, 6667, 6668, 6669, 8000, 8080, 8443, 8883, 8888, 20000,
)
_UDP_SERVERS = _build_port_bitmap(
    53, 67, 88, 123, 137, 161, 162, 389, 443, 514, 1812, 2123, 2152, 3389, 3544, 4011, 4789, 5060, 5072, 5353, 5355,
    6081, 20000,
)
# fmt: on


@jit_helper(forceinline=True)
def is_server_port(protocol: int, port: int) -> bool:
    ports = _TCP_SERVERS if protocol == TCP else _UDP_SERVERS
    return protocol in (TCP, UDP) and ports[port >> 3 & 8191] >> (port & 7) & 1 != 0


@jit_helper
def is_from_server(packet: Record) -> bool:
    """Return whether a connection's first captured `packet` is a reply, judging by its flags or ports."""
    if packet.flags & SYN:
        return packet.flags & ACK != 0
    if not is_server_port(packet.protocol, packet.src_port):
        return False
    if is_server_port(packet.protocol, packet.dst_port):
        return packet.protocol == TCP and packet.src_port < packet.dst_port
    return not is_multicast(packet.dst)


@jit_helper
def open_connection(connection: Record, packet: Record, side: int) -> None:
    clear_record(connection)
    connection.start = connection.end = connection.last = packet.time
    connection.originator, connection.initiator, connection.last_payload_side = side, side, -1
    connection.first_flags, connection.open = packet.flags, True
    if is_from_server(packet):
        connection.originator = 1 - side
        history.append_letter(connection, side, history.FLIP_LETTER)


@jit_helper
def get_requesting_side(flow: Record) -> int:
    """Return the originator, or its peer if the capture began with an ICMP echo reply."""
    side = flow.connection.originator
    return side ^ (flow.protocol in (ICMP, ICMP6) and flow.ports[side] == (0 if flow.protocol == ICMP else 129))


@jit_helper(forceinline=True)
def get_idle_timeout(flow: Record) -> int:
    return get_port_idle_timeout(flow.protocol, flow.ports[1 - flow.connection.originator])


@jit_helper(forceinline=True)
def get_port_idle_timeout(protocol: int, port: int) -> int:
    """Return the idle timeout of a connection whose responder has `port`."""
    if protocol != TCP:
        return DNS_IDLE_TIMEOUT if protocol == UDP and port == 53 else DEFAULT_IDLE_TIMEOUT
    return INTERACTIVE_IDLE_TIMEOUT if 21 <= port <= 23 or port == 513 else TCP_IDLE_TIMEOUT


@jit_helper(forceinline=True)
def get_expiry_time(flow: Record) -> int:
    """Return the time at which the connection ends unless another packet arrives."""
    return flow.connection.deadline or flow.connection.last + get_idle_timeout(flow)


@jit_helper(forceinline=True)
def ends_before(flow: Record, packet: Record, side: int) -> bool:
    """Return whether `packet` belongs to the next connection."""
    if packet.time > get_expiry_time(flow) or packet.time < flow.connection.start - get_idle_timeout(flow):
        return True
    return packet.flags & SYN != 0 and tcp.is_port_reuse(flow.connection, packet, side)


@jit_helper(forceinline=True)
def add_packet(connection: Record, packet: Record, side: int, finds_retransmissions: bool) -> tuple[bool, bool]:
    """Add `packet`. Return whether it has new payload, and whether it was found to be a retransmission."""
    sender = connection.sides[side]
    connection.last = max(connection.last, packet.time)
    if not (sender.closed and connection.sides[1 - side].closed):
        connection.end = connection.last
    sender.packets += 1
    sender.datagrams += packet.ip_length > 0
    sender.ip_bytes += packet.ip_length
    sender.frame_bytes += packet.frame_length
    sender.payload_bytes += packet.payload_length

    has_new_payload, is_retransmission = packet.payload_length > 0, False
    if packet.protocol == UDP:
        history.append_once(connection, side, history.DATA_LETTER)
    elif packet.protocol == TCP and (packet.header_length or (packet.trailing and has_new_payload)):
        has_new_payload, is_retransmission = tcp.track_segment(connection, packet, side, finds_retransmissions)
    if has_new_payload:
        _update_payload_timing(connection, side)
    return has_new_payload, is_retransmission


@jit_helper(forceinline=True)
def _update_payload_timing(connection: Record, side: int) -> None:
    connection.sides[side].data_packets += 1
    if connection.last_payload_side >= 0:
        connection.turns += side != connection.last_payload_side
        if connection.last - connection.last_payload_time > MIN_IDLE_GAP:
            pause = (connection.last - connection.last_payload_time) / SECOND
            connection.pauses += 1
            connection.pause_sum += pause
            connection.pause_squares += pause * pause
    connection.last_payload_side, connection.last_payload_time = side, connection.last


@jit_helper
def get_payload_bytes(flow: Record, side: int) -> int:
    sender = flow.connection.sides[side]
    return tcp.get_stream_bytes(sender) if flow.protocol == TCP else sender.payload_bytes


@jit_helper
def get_conn_state(flow: Record) -> int:
    """Return Zeek's conn_state, as an index into STATES."""
    connection = flow.connection
    originator, responder = connection.sides[connection.originator], connection.sides[1 - connection.originator]
    if flow.protocol == UDP:
        if not originator.packets:
            return SHR
        return SF if responder.packets else S0
    if flow.protocol != TCP:
        return OTH
    originator_quiet, responder_quiet = originator.state in (INACTIVE, PARTIAL), responder.state in (INACTIVE, PARTIAL)
    if responder.state == RESET:
        empty = tcp.get_stream_bytes(originator) + tcp.get_stream_bytes(responder) == 0
        if originator.state == SYN_SENT or (originator.state == RESET and empty):
            return REJ
        return RSTRH if originator_quiet else RSTR
    if originator.state == RESET:
        if not responder_quiet:
            return RSTO
        return RSTOS0 if _is_syn_then_reset(connection) else OTH
    if originator.state == CLOSED:
        if responder.state == CLOSED:
            return SF
        return SH if responder_quiet else S2
    if responder.state == CLOSED:
        return SHR if originator_quiet else S3
    if originator.state == SYN_SENT and responder.state == INACTIVE:
        return S0
    return S1 if originator.state == ESTABLISHED and responder.state == ESTABLISHED else OTH


_POST_SYN_LETTERS = tuple(b"HAFGIQ")


@jit_helper
def _is_syn_then_reset(connection: Record) -> bool:
    for letter in connection.history:
        if letter == history.RST_LETTER or letter in _POST_SYN_LETTERS:
            return letter == history.RST_LETTER and connection.history[0] == history.SYN_LETTER
    return False
