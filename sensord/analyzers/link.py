"""Link-layer records, which belong to no connection: ARP messages, and which MAC sends for which IP address.

Neither is logged. `LinkAnalyzer.analyze_packets` must get each batch of the decoder exactly once.
"""

import numpy as np

from sensord.analyzers.addresses import MAC_BYTES, set_ipv4_address, set_mac_text
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.collection import RowCollector
from sensord.analyzers.connections import CURSOR, define_struct
from sensord.analyzers.heap import create_heap
from sensord.analyzers.rows import emit_row, open_row
from sensord.analyzers.schema import Column, RecordType
from sensord.capture.links import ETHERNET, IPV4, IPV6, LINK, SLL, SLL2, VLAN_TAGS, skip_header
from sensord.capture.records import ARP, SECOND, Packets
from sensord.capture.wire import read_be16, read_be32, read_be64, read_u8
from sensord.jit import Array, Record, jit_helper, kernel, prefetch_element

BINDING_INTERVAL = 60 * SECOND  # between the rows for one MAC, address and VLAN
MAX_BINDINGS_PER_SECOND = 10_000
INITIAL_TTLS = 64, 128, 255  # a packet with another TTL may have passed a router, whose MAC it then carries
_OTHER_TTL_BIT = 1  # inverted in a cached key whose row had none of INITIAL_TTLS; a row with one may then follow
_CACHE_BITS = 16
_BLOCK_PACKETS = 32  # whose cache entries are prefetched together

# `src_mac` is the frame's source, which differs from `sender_mac` in some forged messages.
ARP_MESSAGE = RecordType(
    "arp",
    [
        Column("operation", "count"),  # 1: request; 2: reply
        Column("src_mac", "string"),
        Column("sender_mac", "string"),
        Column("sender_addr", "addr"),
        Column("target_mac", "string"),
        Column("target_addr", "addr"),
        Column("vlan", "count"),
    ],
    logs_connection=False,
    is_logged=False,
)
# `ttl` is the IPv4 TTL or IPv6 hop limit. Unless it is in INITIAL_TTLS, `mac` may be a router's.
MAC_BINDING = RecordType(
    "mac_binding",
    [Column("mac", "string"), Column("addr", "addr"), Column("ttl", "count"), Column("vlan", "count")],
    logs_connection=False,
    is_logged=False,
)
LINK_RECORD_TYPES = (ARP_MESSAGE, MAC_BINDING)

_CACHE_ENTRY = define_struct(key="i8", expiry="i8")
_RATE_LIMIT = define_struct(second="i8", row_count="i8", dropped_count="i8")


class LinkAnalyzer:
    """Produces the LINK_RECORD_TYPES, without a valid uid or endpoints. A row's `sequence` is its packet's index."""

    def __init__(self) -> None:
        self._heap, self._cursors = create_heap(), np.zeros(1, CURSOR)
        self._cache, self._rate_limits = np.zeros(1 << _CACHE_BITS, _CACHE_ENTRY), np.zeros(1, _RATE_LIMIT)
        self._collectors = [RowCollector(record_type, self._heap) for record_type in LINK_RECORD_TYPES]

    def analyze_packets(self, packets: Packets) -> dict[str, RecordBatch]:
        """Return the records of `packets`, keyed by path. A type without rows is absent."""
        frame_data = np.require(packets.frames.data, requirements=["C", "W"])
        state = self._cursors, self._heap, self._cache, np.empty(_BLOCK_PACKETS, np.int64), self._rate_limits
        _analyze_packets(
            packets.records, packets.frames.records, frame_data, *state, *(item.rows for item in self._collectors)
        )
        return {item.record_type.path: batch for item in self._collectors if (batch := item.collect_batch())}

    def get_counters(self) -> dict[str, int]:
        """Return the number of packets whose binding exceeded MAX_BINDINGS_PER_SECOND."""
        return {"rate_limited_bindings": int(self._rate_limits["dropped_count"][0])}


@kernel
def _analyze_packets(
    packets: Array,
    frames: Array,
    frame_data: Array,
    cursors: Array,
    heap: Array,
    cache: Array,
    keys: Array,
    rate_limits: Array,
    arp_rows: Array,
    binding_rows: Array,
) -> None:
    """Emit the rows of `packets` (PACKET [n], into the FRAME array `frames` and the uint8 `frame_data`).

    `cursors` is CURSOR [1], `cache` is _CACHE_ENTRY [1 << _CACHE_BITS], and `rate_limits` is _RATE_LIMIT [1].
    `keys` (int64 [_BLOCK_PACKETS]) is work space.
    """
    cursor, rate_limit = cursors[0], rate_limits[0]
    for packet_index in range(len(packets)):
        if not packet_index % _BLOCK_PACKETS:
            _compute_keys(packets[packet_index:], frames, frame_data, cache, keys)
        packet, key = packets[packet_index], keys[packet_index % _BLOCK_PACKETS]
        entry = cache[_get_cache_index(key)]
        if packet.protocol != ARP and (not key or (entry.key == key and packet.network_time < entry.expiry)):
            continue
        record = frames[packet.frame]
        frame, layer = frame_data[record.offset : record.offset + record.captured], LINK + record.link_type
        mac_offset = _find_source_mac(frame, layer)
        cursor.time, cursor.sequence = packet.time, packet_index
        if packet.protocol == ARP:
            index = open_row(cursor, arp_rows)
            _parse_arp(heap, frame, mac_offset, packet.payload_offset - record.offset, arp_rows[index])
            arp_rows[index].vlan = packet.vlan
            emit_row(cursor, arp_rows, index)
            continue
        ttl = _read_ttl(frame, layer, packet)
        if ttl not in INITIAL_TTLS:
            key ^= _OTHER_TTL_BIT
        if ttl < 0 or (entry.key == key and packet.network_time < entry.expiry):
            continue
        if rate_limit.second != packet.network_time // SECOND:
            rate_limit.second, rate_limit.row_count = packet.network_time // SECOND, 0
        if rate_limit.row_count == MAX_BINDINGS_PER_SECOND:
            rate_limit.dropped_count += 1
            continue
        rate_limit.row_count += 1
        entry.key, entry.expiry = key, packet.network_time + BINDING_INTERVAL
        index = open_row(cursor, binding_rows)
        row = binding_rows[index]
        row.addr, row.ttl, row.vlan = packet.src, ttl, packet.vlan
        set_mac_text(heap, row.mac, frame, mac_offset)
        emit_row(cursor, binding_rows, index)


@jit_helper(forceinline=True)
def _get_cache_index(key: int) -> int:
    return key >> 64 - _CACHE_BITS & (1 << _CACHE_BITS) - 1


@jit_helper
def _compute_keys(packets: Array, frames: Array, frame_data: Array, cache: Array, keys: Array) -> None:
    """Set `keys` to a hash of the source MAC, address and VLAN of the first `packets`; 0 without a MAC."""
    for index in range(min(len(packets), _BLOCK_PACKETS)):
        prefetch_element(packets, index + 48)
        prefetch_element(frame_data, frames[packets[min(index + 24, len(packets) - 1)].frame].offset + 6)
        packet = packets[index]
        record = frames[packet.frame]
        frame = frame_data[record.offset : record.offset + record.captured]
        mac_offset = _find_source_mac(frame, LINK + record.link_type)
        key = read_be16(frame, mac_offset) << 32 | read_be32(frame, mac_offset + 2) if mac_offset >= 0 else 0
        if key:
            for part in (packet.src.high + packet.vlan, packet.src.low):
                key = (key ^ key >> 29 ^ part) * 0x2545F4914F6CDD1D
        keys[index] = key
        prefetch_element(cache, _get_cache_index(key))


@jit_helper(forceinline=True)
def _find_source_mac(frame: Array, layer: int) -> int:
    """Return the offset of the source MAC in `frame`, or -1 if the link `layer` has none."""
    if layer == ETHERNET or (layer == SLL and read_be16(frame, 4) == MAC_BYTES):
        return 6
    return 12 if layer == SLL2 and read_u8(frame, 11) == MAC_BYTES else -1


@jit_helper
def _read_ttl(frame: Array, layer: int, packet: Record) -> int:
    """Return the TTL of the outermost IP header if its source is that of `packet`; -1 for a tunnelled packet."""
    layer, offset = skip_header(layer, frame, 0)
    while layer in VLAN_TAGS:
        layer, offset = skip_header(layer, frame, offset)
    if layer == IPV4 and read_be32(frame, offset + 12) == packet.src.low & 0xFFFFFFFF:
        return read_u8(frame, offset + 8)
    return read_u8(frame, offset + 7) if layer == IPV6 and read_be64(frame, offset + 16) == packet.src.low else -1


@jit_helper
def _parse_arp(heap: Array, frame: Array, mac_offset: int, offset: int, row: Record) -> None:
    row.operation = read_be16(frame, offset + 6)
    if mac_offset >= 0:
        set_mac_text(heap, row.src_mac, frame, mac_offset)
    set_mac_text(heap, row.sender_mac, frame, offset + 8)
    set_ipv4_address(row.sender_addr, frame, offset + 14)
    set_mac_text(heap, row.target_mac, frame, offset + 18)
    set_ipv4_address(row.target_addr, frame, offset + 24)
