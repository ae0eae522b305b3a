"""Decode IP, ARP and transport headers. Each function fills its fields of `packet` and returns the next layer."""

import numpy as np

from sensord.capture.addresses import hash_address, mix_hash
from sensord.capture.layers import IP_PROTOCOL, IPV4, IPV6, NOTHING, NextLayer
from sensord.capture.links import get_ip_tunnel, get_udp_tunnel
from sensord.capture.records import ARP, ICMP, ICMP6, IPV4_MAPPED, SCTP, TCP, UDP
from sensord.capture.wire import read_be16, read_be32, read_be64, read_u8
from sensord.jit import Array, Record, jit_helper

# Terminal values, in addition to those in layers.py
TRUNCATED, MALFORMED, TRAILING_FRAGMENT = -2, -3, -4

# The parser's state within one frame
PARSE_STATE = np.dtype(
    [
        ("ip_layers", "i8"),
        ("complete", "i8"),  # whether the packet holds a flow's key; a tunnel's does until an inner one replaces it
        ("link_hash", "i8"),  # of the innermost link-layer addresses and VLAN identifiers
        ("is_multicast", "i8"),  # whether the innermost Ethernet destination is a group address
        ("network", "i8"),  # offset of the innermost IP or ARP header
        ("ether_type", "i8"),  # of that header
        ("end", "i8"),  # of its datagram, which lies past the captured bytes if they were cut
        ("fragment_key", "i8"),  # 0 if there is no fragment
        ("fragment_start", "i8"),  # offset in the frame of the fragment's data
        ("fragment_offset", "i8"),  # of those data in their datagram
        ("last_fragment", "i8"),
    ]
)


def _build_counterpart_table(*pairs: tuple[int, int]) -> np.ndarray:
    table = np.full(256, -1, np.int16)
    for request, reply in pairs:
        table[request], table[reply] = reply, request
    return table


_ICMP_PAIRS = _build_counterpart_table((8, 0), (13, 14), (15, 16), (10, 9), (17, 18))
_ICMP6_PAIRS = _build_counterpart_table((128, 129), (130, 131), (133, 134), (135, 136), (139, 140), (144, 145))


@jit_helper
def get_icmp_counterpart(protocol: int, icmp_type: int) -> int:
    """Return the reply type of a request or the request type of a reply; -1 for a one-way message."""
    return _ICMP_PAIRS[icmp_type & 255] if protocol == ICMP else _ICMP6_PAIRS[icmp_type & 255]


@jit_helper(forceinline=True)
def decode_ipv4(frame: Array, offset: int, packet: Record, parse_state: Record) -> NextLayer:
    size, length = 4 * (read_u8(frame, offset) & 15), read_be16(frame, offset + 2)
    if offset + 20 > len(frame):
        return TRUNCATED, offset
    if read_u8(frame, offset) >> 4 != 4 or size < 20 or 0 < length < size:
        return MALFORMED, offset
    packet.src.high, packet.src.low = 0, IPV4_MAPPED | read_be32(frame, offset + 12)
    packet.dst.high, packet.dst.low = 0, IPV4_MAPPED | read_be32(frame, offset + 16)
    _begin_datagram(IPV4, offset, length, packet, parse_state)
    protocol, fragment = read_u8(frame, offset + 9), read_be16(frame, offset + 6)
    if fragment & 0x3FFF:
        parse_state.last_fragment = not fragment & 0x2000
        return _record_fragment(
            protocol,
            offset + size,
            read_be16(frame, offset + 4) << 8 | protocol,
            8 * (fragment & 0x1FFF),
            packet,
            parse_state,
        )
    return IP_PROTOCOL + protocol, offset + size


@jit_helper
def decode_ipv6(frame: Array, offset: int, packet: Record, parse_state: Record) -> NextLayer:
    if offset + 40 > len(frame):
        return TRUNCATED, offset
    if read_u8(frame, offset) >> 4 != 6:
        return MALFORMED, offset
    packet.src.high, packet.src.low = read_be64(frame, offset + 8), read_be64(frame, offset + 16)
    packet.dst.high, packet.dst.low = read_be64(frame, offset + 24), read_be64(frame, offset + 32)
    protocol, length = read_u8(frame, offset + 6), read_be16(frame, offset + 4)
    _begin_datagram(IPV6, offset, length + 40 if length or parse_state.end - offset < 60 else 0, packet, parse_state)
    offset += 40
    while protocol in (0, 43, 44, 60):  # hop-by-hop, routing, fragment, destination options
        if offset + 8 > len(frame):
            return TRUNCATED, offset
        fragment = read_be16(frame, offset + 2) & 0xFFF9 if protocol == 44 else 0
        if fragment:
            parse_state.last_fragment = not fragment & 1
            if (
                _record_fragment(0, offset + 8, read_be32(frame, offset + 4), fragment & ~7, packet, parse_state)[0]
                == TRAILING_FRAGMENT
            ):
                return TRAILING_FRAGMENT, offset + 8
        protocol, offset = (
            read_u8(frame, offset),
            offset + (8 if protocol == 44 else 8 + 8 * read_u8(frame, offset + 1)),
        )
    return IP_PROTOCOL + protocol, offset


@jit_helper
def decode_arp(frame: Array, offset: int, packet: Record, parse_state: Record) -> NextLayer:
    if offset + 28 > len(frame) or read_be32(frame, offset + 2) != 0x08000604:  # IPv4 over six-byte hardware addresses
        return NOTHING, offset
    packet.src.high, packet.src.low = 0, IPV4_MAPPED | read_be32(frame, offset + 14)
    packet.dst.high, packet.dst.low = 0, IPV4_MAPPED | read_be32(frame, offset + 24)
    parse_state.network, parse_state.ether_type, parse_state.end, parse_state.complete = offset, ARP, offset, True
    _reset_transport_fields(ARP, offset, packet)
    packet.ip_length = 0
    packet.src_port = 2 if read_be16(frame, offset + 6) == 2 else 1  # a reply answers a request, as in ICMP
    packet.dst_port = 3 - packet.src_port
    return NOTHING, offset


@jit_helper(forceinline=True)
def _begin_datagram(ether_type: int, offset: int, length: int, packet: Record, parse_state: Record) -> None:
    """Record an IP header. `length` 0 is segmentation offload; an outer fragment truncates an inner datagram."""
    if length and not (parse_state.fragment_key and offset + length > parse_state.end):
        parse_state.end = offset + length
    packet.ip_length = parse_state.end - offset
    parse_state.network, parse_state.ether_type, parse_state.complete = offset, ether_type, False
    parse_state.ip_layers += 1


@jit_helper
def _record_fragment(
    protocol: int, data_offset: int, identification: int, fragment_offset: int, packet: Record, parse_state: Record
) -> NextLayer:
    parse_state.fragment_key = mix_hash(hash_address(packet.dst, hash_address(packet.src, identification))) | 1
    parse_state.fragment_start, parse_state.fragment_offset = data_offset, fragment_offset
    return (TRAILING_FRAGMENT if fragment_offset else IP_PROTOCOL + protocol), data_offset


@jit_helper(forceinline=True)
def _reset_transport_fields(protocol: int, offset: int, packet: Record) -> None:
    packet.protocol = protocol
    packet.src_port = packet.dst_port = packet.window = 0
    packet.seq = packet.ack = 0
    packet.flags = packet.header_length = packet.icmp_code = 0
    packet.payload_offset, packet.payload_length = offset, 0


@jit_helper(forceinline=True)
def decode_transport(protocol: int, frame: Array, offset: int, packet: Record, parse_state: Record) -> NextLayer:
    _reset_transport_fields(protocol, offset, packet)
    available_bytes = min(len(frame), parse_state.end) - offset
    size, end, inner = 0, parse_state.end, NOTHING
    if protocol in (TCP, UDP, SCTP):
        if available_bytes < 4:
            return TRUNCATED, offset
        packet.src_port, packet.dst_port = read_be16(frame, offset), read_be16(frame, offset + 2)
    if protocol == TCP:
        if available_bytes >= 16:  # otherwise the snap length or a tiny fragment left only the ports
            size = 4 * (read_u8(frame, offset + 12) >> 4)
            if size < 20:
                return MALFORMED, offset
            packet.seq, packet.ack = read_be32(frame, offset + 4), read_be32(frame, offset + 8)
            packet.flags, packet.window = read_u8(frame, offset + 13), read_be16(frame, offset + 14)
    elif protocol == UDP:
        size = 8
        if read_be16(frame, offset + 4) >= 8:
            end = min(end, offset + read_be16(frame, offset + 4))
        inner = get_udp_tunnel(
            frame, offset + 8, read_be16(frame, offset), read_be16(frame, offset + 2), end - offset - 8
        )
    elif protocol == SCTP:
        size = 12
    elif protocol in (ICMP, ICMP6):
        if available_bytes < 2:
            return TRUNCATED, offset
        size, counterpart = 8, get_icmp_counterpart(protocol, read_u8(frame, offset))
        packet.src_port, packet.icmp_code = read_u8(frame, offset), read_u8(frame, offset + 1)
        packet.dst_port = counterpart if counterpart >= 0 else read_u8(frame, offset + 1)
    elif protocol == 51:  # an authentication header leaves what follows readable
        parse_state.complete = True
        return IP_PROTOCOL + read_u8(frame, offset), offset + 8 + 4 * read_u8(frame, offset + 1)
    else:
        inner = get_ip_tunnel(protocol)
    packet.header_length = size
    packet.payload_offset, packet.payload_length = offset + size, max(end - offset - size, 0) if size else 0
    parse_state.complete = True
    return inner, offset + size
