"""The behaviour features: the initiator's activity and the responder's reaction."""

import math

import numpy as np

from sensord.capture.addresses import is_ipv4, is_multicast, is_private
from sensord.capture.records import ACK, ARP, FIN, ICMP, ICMP6, RST, SECOND, SYN, TCP, UDP
from sensord.flows.connections import is_server_port
from sensord.jit import Record, jit_helper
from sensord.schema.feature import make_row_dtype
from sensord.schema.features import BEHAVIOUR

ROW = make_row_dtype(BEHAVIOUR, "f4")
_LOGIN_PORTS = (21, 22, 23, 25, 110, 143, 389, 445, 465, 587, 993, 995, 1433, 1521, 2222, 2323, 3306, 3389, 5432, 5900)
_MULTICAST_DNS = 5353


@jit_helper(forceinline=True)
def _is_multicast_or_broadcast(flow: Record) -> bool:
    """Multicast DNS counts even when sent to one host, as in answers and through access points."""
    if flow.protocol == UDP and flow.ports[0] == flow.ports[1] == _MULTICAST_DNS:
        return True
    return is_multicast(flow.addresses[1 - flow.connection.initiator])


@jit_helper
def has_failed(flow: Record) -> bool:
    """Return whether `flow` was unanswered or rejected.

    A TCP initiator that later sends ACKs and payload was answered, even if the capture lacks that direction.
    """
    connection = flow.connection
    initiator, responder = connection.sides[connection.initiator], connection.sides[1 - connection.initiator]
    if flow.protocol != TCP:
        return responder.packets == 0 and not _is_multicast_or_broadcast(flow)
    was_answered = initiator.flags & (SYN | ACK) == SYN | ACK and connection.first_flags & (SYN | ACK) == SYN
    was_answered |= initiator.data_packets > 0 and initiator.flags & ACK != 0
    return not was_answered and (responder.packets == 0 or responder.flags & (RST | SYN) == RST)


@jit_helper(forceinline=True)
def _classify_initial_flags(flags: int) -> int:
    controls = flags & (SYN | ACK | RST | FIN)
    if controls in (SYN, SYN | ACK):
        return 1 if controls == SYN else 2
    if controls == ACK:
        return 3
    if controls & RST:
        return 4
    return 5 if controls == FIN | ACK else 6


@jit_helper(forceinline=True)
def _classify_icmp_type(protocol: int, icmp_type: int) -> int:
    if protocol == ICMP:
        return (
            1
            if icmp_type in (8, 13, 15, 17)
            else 2
            if icmp_type in (0, 14, 16, 18)
            else 3
            if icmp_type in (3, 4, 5, 11, 12)
            else 4
        )
    if protocol == ICMP6:
        return 1 if icmp_type == 128 else 2 if icmp_type == 129 else 3 if icmp_type < 128 else 4
    return icmp_type if protocol == ARP else 0


@jit_helper(forceinline=True)
def _classify_close(side: Record) -> int:
    return 1 if side.flags & FIN else 2 if side.flags & RST else 0


@jit_helper(forceinline=True)
def _has_minimal_options(side: Record, ipv4: bool) -> bool:
    """Return whether the TCP headers of `side` have space for at most the MSS option."""
    return side.ip_bytes - side.payload_bytes <= side.packets * ((20 if ipv4 else 40) + 24)


@jit_helper
def is_service_port(protocol: int, port: int) -> bool:
    return protocol in (TCP, UDP) and (port < 1024 or is_server_port(protocol, port))


@jit_helper(forceinline=True)
def fill_behaviour_row(flow: Record, row: Record) -> None:
    """Fill `row` (ROW) from `flow` (FLOW)."""
    connection, protocol = flow.connection, np.int64(flow.protocol)
    initiator, responder = connection.sides[connection.initiator], connection.sides[1 - connection.initiator]
    src_port, dst_port = np.int64(flow.ports[connection.initiator]), np.int64(flow.ports[1 - connection.initiator])

    row.is_tcp, row.is_udp, row.is_arp = protocol == TCP, protocol == UDP, protocol == ARP
    row.is_icmp, row.icmp_role = protocol in (ICMP, ICMP6), _classify_icmp_type(protocol, src_port)
    row.to_group = _is_multicast_or_broadcast(flow)
    row.outbound = is_private(flow.addresses[connection.initiator]) > is_private(
        flow.addresses[1 - connection.initiator]
    )
    row.to_service_port = is_service_port(protocol, dst_port)
    row.from_service_port = is_service_port(protocol, src_port)
    row.to_login_port = protocol == TCP and dst_port in _LOGIN_PORTS
    row.opening = _classify_initial_flags(connection.first_flags) if protocol == TCP else 0
    row.established = initiator.flags & responder.flags & (SYN | ACK) == SYN | ACK
    row.failed = has_failed(flow)
    row.bare_header = protocol == TCP and row.failed and _has_minimal_options(initiator, is_ipv4(flow.addresses[0]))
    row.actor_ending, row.target_ending = _classify_close(initiator), _classify_close(responder)

    row.age = (connection.last - connection.start) / SECOND
    row.packets_sent, row.packets_received = initiator.packets, responder.packets
    row.bytes_sent, row.bytes_received = initiator.payload_bytes, responder.payload_bytes
    row.messages_sent, row.messages_received = initiator.data_packets, responder.data_packets
    row.size_sent = initiator.payload_bytes / max(initiator.data_packets, 1)
    row.size_received = responder.payload_bytes / max(responder.data_packets, 1)
    row.sent_share = initiator.payload_bytes / max(initiator.payload_bytes + responder.payload_bytes, 1)
    row.send_rate = initiator.packets / max(row.age, 0.1)

    row.turns, row.pauses, row.pause_variation = connection.turns, connection.pauses, -1
    row.pause_mean = mean = connection.pause_sum / max(connection.pauses, 1)
    if connection.pauses >= 3:
        row.pause_variation = math.sqrt(max(connection.pause_squares / connection.pauses - mean * mean, 0)) / mean
