"""Ethernet, ARP, IPv4 and IPv6: one direction between two hosts."""

import struct

from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host

ICMP, IGMP, TCP, UDP, ESP, ICMPV6 = 1, 2, 6, 17, 50, 58
CHECKSUM_OFFSETS = {ICMP: 2, IGMP: 2, ICMPV6: 2, TCP: 16, UDP: 6}
IPV4 = struct.Struct("!HHHHBBH")
IPV6 = struct.Struct("!IHBB")
DONT_FRAGMENT, MORE_FRAGMENTS = 0x4000, 0x2000
MTU = 1500


def is_recorded(builder: CaptureBuilder, source: Host, destination: Host) -> bool:
    """Return whether traffic between two hosts is recorded: only attack traffic passes between labelled hosts."""
    is_attack_pair = builder.is_attack_pair(source, destination)
    if builder.is_attack and not is_attack_pair:
        raise ValueError(
            f"attack traffic from {source.format_address()} to {destination.format_address()} would be labelled benign"
        )
    return is_attack_pair == builder.is_attack and source is not destination  # loopback traffic is not captured


class Route:
    def __init__(self, builder: CaptureBuilder, source: Host, destination: Host, is_reply: bool = False) -> None:
        self.builder, self.source, self.ipv6 = builder, source, builder.ipv6
        excluding_directions = "clients" if is_reply else "servers"
        self.is_captured = is_recorded(builder, source, destination) and builder.directions != excluding_directions
        self.addresses = source.v6 + destination.v6 if self.ipv6 else source.v4 + destination.v4
        self.address_sum = int.from_bytes(self.addresses) % 0xFFFF
        mac = b"\x33\x33" + destination.v6[12:] if self.ipv6 and destination.v6[0] == 255 else destination.mac
        self.ethernet = mac + source.mac + (b"\x86\xdd" if self.ipv6 else b"\x08\x00")
        self.ttl = source.stack.ttl - source.hops
        if destination.v4[0] == 224:
            self.ttl = 255 if destination.v4[3] == 251 else 1

    def send(self, time: float, protocol: int, segment: bytes, truncated_bytes: int = 0) -> bytes:
        """Send `segment`, whose checksum is zero, and return the packet. `truncated_bytes` more bytes count towards its
        length but are not recorded.
        """
        length = len(segment) + truncated_bytes
        if checksum_offset := CHECKSUM_OFFSETS.get(protocol):
            # A number's remainder by 0xFFFF is the ones' complement sum of its 16-bit words.
            total = int.from_bytes(segment) << 8 * (len(segment) & 1)
            if protocol not in (ICMP, IGMP):
                total += self.address_sum + protocol + length
            checksum = -total % 0xFFFF or (0xFFFF if protocol == UDP else 0)
            segment = segment[:checksum_offset] + checksum.to_bytes(2) + segment[checksum_offset + 2 :]
        self.source.ip_id = (self.source.ip_id + 1) & 0xFFFF
        if protocol != TCP and length > MTU - (40 if self.ipv6 else 20):
            return self._send_fragments(time, protocol, segment + bytes(truncated_bytes))
        return self._send_packet(time, protocol, segment, length, DONT_FRAGMENT if protocol == TCP else 0)

    def _send_fragments(self, time: float, protocol: int, segment: bytes) -> bytes:
        size, packets = 1448 if self.ipv6 else 1480, []
        for offset in range(0, len(segment), size):
            chunk, has_more = segment[offset : offset + size], offset + size < len(segment)
            if self.ipv6:
                chunk = struct.pack("!BxHI", protocol, offset | has_more, self.source.ip_id) + chunk
            flags = offset // 8 | MORE_FRAGMENTS * has_more
            packets.append(
                self._send_packet(time + offset * 8e-9, 44 if self.ipv6 else protocol, chunk, len(chunk), flags)
            )
        return packets[0]

    def _send_packet(self, time: float, protocol: int, body: bytes, length: int, flags: int) -> bytes:
        if self.ipv6:
            header = IPV6.pack(6 << 28, length, protocol, self.ttl)
        else:
            ip_id = self.source.ip_id
            total = 0x4500 + 20 + length + ip_id + flags + (self.ttl << 8) + protocol + self.address_sum
            header = IPV4.pack(0x4500, 20 + length, ip_id, flags, self.ttl, protocol, -total % 0xFFFF)
        packet = header + self.addresses + body
        self.builder.packet_count += 1
        if self.is_captured:
            self.builder.add_frame(time, self.ethernet + packet, 14 + len(packet) + length - len(body))
        return packet


def send_arp(builder: CaptureBuilder, requester: Host, target: Host, time: float, answered: bool = True) -> None:
    if not is_recorded(builder, requester, target):
        return
    builder.packet_count += 1
    start = b"\x08\x06\x00\x01\x08\x00\x06\x04\x00"
    request = b"\x01" + requester.mac + requester.v4 + bytes(6) + target.v4
    builder.add_frame(time, b"\xff" * 6 + requester.mac + start + request, 42)
    if answered and builder.directions != "clients":
        reply = b"\x02" + target.mac + target.v4 + requester.mac + requester.v4
        builder.add_frame(time + target.rtt, requester.mac + target.mac + start + reply, 42)
