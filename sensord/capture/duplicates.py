"""Detect the duplicates that a mirror port, or a capture on several interfaces, makes of one packet.

A duplicate has the original's addresses, IP identification, length, transport header and first payload bytes.
One with another TTL was routed. With the same TTL, a packet that senders do repeat is a duplicate only while other
packets are duplicated too. One that is identical in its link-layer header as well is dropped only as the second of
a pair, and is restored if a third shows a flood.
"""

from hashlib import sha256

import numpy as np

from sensord.capture.addresses import mix_hash
from sensord.capture.layers import IPV4
from sensord.capture.records import ACK, ICMP, ICMP6, RST, SECOND, SYN, TCP
from sensord.capture.wire import read_be16, read_be32, read_be64, read_u8
from sensord.jit import Array, Record, jit_helper

SKIP_REASON = "seen twice"
TABLE_SIZE = 1 << 12  # small enough for the CPU's cache; a new packet replaces the entry at its index
FORWARDING_TIMEOUT = SECOND // 10  # below TCP's minimum retransmission timeout
MIRRORING_TIMEOUT = SECOND // 1000  # between the two packets of an identical pair
EVIDENCE_TIMEOUT = 60 * SECOND  # for which a duplicate is evidence that ambiguous packets are duplicates too
MAX_FORWARDED_COPIES = 7  # of one original

DROP, KEEP, KEEP_AND_RESTORE = range(3)  # also the number of packets to emit
_SINGLE, _PAIRED, _REPEATING = range(3)
_LINK_TABLE_SIZE = 1 << 10
_MULTIPLIERS = np.array([int.from_bytes(sha256(bytes([n])).digest()[:8], signed=True) | 1 for n in range(11)])
_ENTRY = np.dtype(
    [("key", "i8"), ("time", "i8"), ("link", "i4"), ("ttl", "u1"), ("copy_count", "u1"), ("state", "u1")], align=True
)
TABLE = np.dtype(
    [
        ("entries", _ENTRY, TABLE_SIZE),
        ("expiry", "i8"),  # of the evidence from any duplicate
        ("link_expiry", "i8", _LINK_TABLE_SIZE),  # of the evidence from identical pairs, by link hash
        ("restored_time", "i8"),
    ]
)


@jit_helper(forceinline=True)
def _hash_word(word: int, index: int) -> int:
    """Results for different values of `index` are added, so that the CPU computes them in parallel."""
    product = word * _MULTIPLIERS[index]
    return product ^ product >> 32 & 0xFFFFFFFF


@jit_helper(forceinline=True)
def _read_payload_word(packet: Record, data: Array, offset: int) -> int:
    """Return the 8 payload bytes at `offset`, or as many of them as were captured."""
    size = min(packet.payload_captured - offset, 8)
    if size <= 0:
        return 0
    return read_be64(data, packet.payload_offset + offset + size - 8) << 64 - 8 * size


@jit_helper(forceinline=True)
def hash_content(packet: Record, data: Array) -> int:
    """Hash the fields that neither routing nor NAT changes. A split packet matches its first segment."""
    hash_value = _hash_word(np.int64(packet.seq) << 32 | packet.ack, 0) + _hash_word(
        _read_payload_word(packet, data, 0), 1
    )
    hash_value += packet.protocol << 8 | packet.flags & (SYN | ACK | RST)
    if packet.protocol == TCP:
        return hash_value
    if packet.protocol in (ICMP, ICMP6):  # an echo's sequence number; an error quotes addresses after 8 bytes
        return hash_value + (read_be16(data, packet.payload_offset - 2) << 32)
    hash_value += _hash_word(_read_payload_word(packet, data, 8), 2)
    return hash_value + _hash_word(_read_payload_word(packet, data, 16), 3)


@jit_helper(forceinline=True)
def classify_packet(
    table: Record, data: Array, frame: Array, packet: Record, parse_state: Record, trailing: bool
) -> int:
    """Return `DROP`, `KEEP` or `KEEP_AND_RESTORE`. A `trailing` fragment has no transport header.

    The hash is unseeded, so that every run and every worker drops the same packets.
    """
    is_ipv4 = parse_state.ether_type == IPV4
    identification = read_be16(frame, parse_state.network + 4) if is_ipv4 else 0
    ttl = read_u8(frame, parse_state.network + (8 if is_ipv4 else 7))
    key = _hash_word(packet.src.low, 4) + _hash_word(packet.dst.low, 5) + _hash_word(packet.src.high, 6)
    key += _hash_word(packet.dst.high, 7) + _hash_word(identification << 32 | packet.ip_length, 8)
    if trailing:
        key += _hash_word(parse_state.fragment_key + parse_state.fragment_offset, 9)
    else:
        key += hash_content(packet, data) + _hash_word(np.int64(packet.src_port) << 16 | packet.dst_port, 9)
        if packet.header_length and packet.protocol == TCP:  # flags, window and checksum
            key += _hash_word(read_be64(data, packet.payload_offset - packet.header_length + 12), 10)
        elif packet.header_length:  # UDP's length and checksum, or ICMP's identifier and sequence number
            key += _hash_word(read_be32(data, packet.payload_offset - 4), 10)
    index, link = np.uint64(mix_hash(key) & TABLE_SIZE - 1), np.int32(_hash_word(parse_state.link_hash, 0))
    entry = table.entries[index]
    if entry.key == key and abs(packet.time - entry.time) <= FORWARDING_TIMEOUT:
        is_tcp = packet.protocol == TCP and not trailing
        # Relays repeat broadcasts, and datagrams without payload are alike by chance.
        is_distinctive = is_tcp or trailing or (packet.payload_length > 0 and not parse_state.is_multicast)
        has_evidence = packet.network_time < table.expiry
        if entry.link == link and entry.ttl == ttl:
            if is_tcp:  # without an IP identification, duplicate ACKs are identical
                has_evidence = (
                    packet.flags & SYN != 0 or packet.network_time < table.link_expiry[link & _LINK_TABLE_SIZE - 1]
                )
            return _classify_identical(table, entry, packet, has_evidence or (is_distinctive and identification != 0))
        # On one link, a rising TTL is traceroute.
        is_routed = ttl < entry.ttl or (ttl > entry.ttl and entry.link != link)
        is_bridged = ttl == entry.ttl and (is_distinctive or has_evidence)
        if (is_routed or is_bridged) and entry.copy_count < MAX_FORWARDED_COPIES:
            entry.copy_count += 1
            table.expiry = packet.network_time + EVIDENCE_TIMEOUT
            return DROP
    entry.key, entry.time, entry.link, entry.ttl, entry.copy_count, entry.state = (
        key,
        packet.time,
        link,
        ttl,
        0,
        _SINGLE,
    )
    return KEEP


@jit_helper
def _classify_identical(table: Record, entry: Record, packet: Record, may_drop: bool) -> int:
    """Classify a `packet` that repeats `entry` on the same link.

    `may_drop` is whether its sender is unlikely to have sent it twice.
    """
    link_index, previous_time, previous_state = entry.link & _LINK_TABLE_SIZE - 1, entry.time, entry.state
    entry.time, entry.copy_count, entry.state = packet.time, 0, _REPEATING
    if previous_state == _PAIRED:
        table.restored_time, table.expiry, table.link_expiry[link_index] = previous_time, 0, 0
        return KEEP_AND_RESTORE
    is_pair = previous_state == _SINGLE and abs(packet.time - previous_time) <= MIRRORING_TIMEOUT
    if is_pair and may_drop:
        entry.state = _PAIRED
        table.expiry = table.link_expiry[link_index] = packet.network_time + EVIDENCE_TIMEOUT
        return DROP
    return KEEP
