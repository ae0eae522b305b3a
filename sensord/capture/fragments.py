"""Assign non-first IP fragments, which have no ports, to the flow of their first fragment, without reassembly."""

import numpy as np

from sensord.capture.addresses import mix_hash
from sensord.capture.records import ACK, PACKET, SECOND
from sensord.jit import Array, Record, jit_helper

MAX_DATAGRAMS = 1 << 16  # a new datagram replaces the entry at its index
MAX_EARLY_FRAGMENTS = 64  # fragments of one datagram that may wait for its first
DATAGRAM_TIMEOUT = 30 * SECOND

WAITING, KNOWN, FILTERED = range(3)
DATAGRAM = np.dtype(
    [
        ("first", PACKET),
        ("key", "i8"),
        ("network_time", "i8"),
        ("state", "i4"),
        ("payload_start", "i4"),  # where the first fragment's payload begins in the datagram
        ("length_delta", "i4"),  # the innermost IP packet's length minus that of the datagram's data
        ("received", "i4"),  # bytes of the datagram's data
        ("size", "i4"),  # of those data; 0 until the last fragment arrives
        ("early_count", "i4"),  # fragments that came before the first
        ("early_bytes", "i4"),
        ("early_size", "i4"),  # of the largest, which is that of all but the last
    ],
    align=True,
)


@jit_helper
def find_datagram(datagrams: Array, key: int, hash_seed: int, network_time: int) -> Record:
    datagram = datagrams[mix_hash(key ^ hash_seed) & len(datagrams) - 1]
    if datagram.key != key or network_time - datagram.network_time > DATAGRAM_TIMEOUT:
        datagram.key, datagram.state = key, WAITING
        datagram.received = datagram.size = datagram.early_count = datagram.early_bytes = datagram.early_size = 0
    datagram.network_time = network_time
    return datagram


@jit_helper
def add_fragment(datagram: Record, offset: int, size: int, last: bool) -> None:
    datagram.received += size
    if last:
        datagram.size = offset + size


@jit_helper
def complete_datagram(datagram: Record, packet: Record) -> None:
    """Set `packet.ip_length` to the datagram's length if `packet` completes it, else to 0."""
    packet.ip_length = 0
    if 0 < datagram.size <= datagram.received:
        packet.ip_length = datagram.size + datagram.length_delta
        datagram.received = datagram.size = 0


@jit_helper
def defer_early_fragment(datagram: Record, size: int) -> None:
    if datagram.early_count < MAX_EARLY_FRAGMENTS:
        datagram.early_count += 1
        datagram.early_bytes += size
        datagram.early_size = max(datagram.early_size, size)


@jit_helper
def continue_datagram(datagram: Record, offset: int, size: int, packet: Record) -> None:
    """Fill `packet` as the fragment of `size` bytes at `offset`. TCP tracking treats it as a segment."""
    first = datagram.first
    packet.src, packet.dst, packet.src_port, packet.dst_port = first.src, first.dst, first.src_port, first.dst_port
    packet.protocol, packet.icmp_code = first.protocol, first.icmp_code
    packet.seq, packet.ack = first.seq + offset - datagram.payload_start, first.ack
    packet.flags, packet.window = first.flags & ACK, first.window
    packet.ip_length, packet.payload_length = 0, size if first.header_length else 0
    packet.header_length = packet.payload_offset = packet.payload_captured = 0
    packet.trailing = True


@jit_helper
def release_early_fragments(datagram: Record, first_size: int, packets: Array, count: int) -> int:
    """Append the deferred fragments of `datagram` at `packets[count]`. Return the new count."""
    offset = first_size
    for _ in range(datagram.early_count):
        size = min(datagram.early_size, datagram.early_bytes)
        packets[count] = datagram.first
        continue_datagram(datagram, offset, size, packets[count])
        packets[count].frame_length = size + datagram.first.frame_length - first_size
        datagram.early_bytes -= size
        offset += size
        count += 1
    return count
