"""Decode frames to packets: parse each frame's headers to its innermost flow, and count the skipped frames."""

import secrets
from collections.abc import Iterable, Iterator

import numpy as np
lazy from scapy import data

from sensord.capture import bpf, duplicates, fragments, network, timeline
from sensord.capture.coverage import check_coverage, warn_of_unread_payloads
from sensord.capture.layers import (
    ARP_LAYER,
    BRIDGED,
    ETHERNET,
    IP_PROTOCOL,
    IPV4,
    IPV6,
    LINK,
    LLC,
    NOTHING,
    SLL,
    SLL2,
    UNKNOWN,
    UNSUPPORTED,
    VLAN_TAGS,
)
from sensord.capture.links import detect_mislabelled_link, skip_header
from sensord.capture.records import ARP, PACKET, Frames, Packets
from sensord.capture.stats import CaptureStats
from sensord.capture.wire import read_be16, read_be32, read_be64, read_u8
from sensord.jit import Array, Record, jit_helper, kernel, prefetch_element
from sensord.util.buffers import BufferPool

MAX_TUNNELS = 4  # a packet nested deeper is assigned to the flow at this depth
MAX_HEADERS = 32

# ARP packets reach the detector, but are in no flow that is written.
REASONS = (
    "not_ip",
    "truncated_header",
    "malformed_header",
    "filtered",
    "arp",
    "fragment_without_first",
    duplicates.SKIP_REASON,
)
_NOT_IP, _TRUNCATED, _MALFORMED, _FILTERED, _ARP, _ORPHAN, _DUPLICATE = range(len(REASONS))
_UNSUPPORTED, _KEPT = len(REASONS), -1
_COUNTERS = ("ip_packets", "truncated_packets", "truncated_bytes", "undecoded_tunnel_packets")  # fields of CaptureStats

_STATE = np.dtype(
    [
        ("network_time", timeline.CLOCK),
        ("parse_state", network.PARSE_STATE),
        ("saved_packet", PACKET),
        ("snap_length", "i8"),
        ("hash_seed", "i8"),
        ("filter_whole_frames", "i8"),
        ("filter_scratch", "i8", bpf.SCRATCH_WORDS),
        *((name, "i8") for name in _COUNTERS),
        ("skipped", "i8", len(REASONS) + 1),
    ]
)


class Decoder:
    def __init__(self, stats: CaptureStats, bpf_filter: str = "") -> None:
        self._stats = stats
        self._program = bpf.compile_filter(bpf_filter) if bpf_filter else np.empty(0, bpf.INSTRUCTION)
        self._datagrams = np.zeros(fragments.MAX_DATAGRAMS, fragments.DATAGRAM)
        self._unsupported = np.zeros(1 << 16, np.int64)  # frames by link type
        self._duplicates = np.zeros(1, duplicates.TABLE)
        self._has_warned = False
        self._packet_pool = BufferPool()
        self._orphan_count = 0  # a first fragment may release as many packets
        self._state = np.zeros(1, _STATE)
        self._state["hash_seed"] = secrets.randbits(63)
        self._state["filter_whole_frames"] = bpf.mentions_encapsulation(bpf_filter)

    def decode_batches(self, batches: Iterable[Frames]) -> Iterator[Packets]:
        """Decode a complete input. Raise SensordError if it has only unsupported link types."""
        yield from map(self.decode_batch, batches)
        check_coverage(self._stats)

    def decode_batch(self, frames: Frames) -> Packets:
        stats, state = self._stats, self._state[0]
        deferred_count = min(self._orphan_count, len(frames) * fragments.MAX_EARLY_FRAGMENTS)
        deferred_count += min(stats.skipped[duplicates.SKIP_REASON], len(frames))  # each frame may restore one
        records = self._packet_pool.allocate_array(len(frames) + deferred_count, PACKET)
        for name in (*_COUNTERS, "skipped"):
            state[name] = 0
        count = _decode_frames(
            frames.data,
            frames.records,
            frames.now,
            self._state,
            self._program,
            self._datagrams,
            self._duplicates,
            self._unsupported,
            records,
        )
        self._orphan_count += int(state["skipped"][_ORPHAN])
        stats.packets += len(frames)
        for name in _COUNTERS:
            setattr(stats, name, getattr(stats, name) + int(state[name]))
        stats.snap_length = max(stats.snap_length, int(state["snap_length"]))
        if frames.now and not self._has_warned:  # a live input has no end at which to check its coverage
            self._has_warned = warn_of_unread_payloads(stats)
        skipped = dict(zip(REASONS, state["skipped"].tolist(), strict=False))
        if state["skipped"][_UNSUPPORTED]:
            for link_type in np.flatnonzero(self._unsupported).tolist():
                skipped[_format_link_type(link_type)] = int(self._unsupported[link_type])
            self._unsupported[:] = 0
        stats.skipped += skipped
        return Packets(frames, records[:count], int(state["network_time"]["now"]))


def _format_link_type(number: int) -> str:
    names = [name[4:] for name, value in vars(data).items() if name.startswith("DLT_") and value == number]
    return f"link type {number} ({names[0]})" if names else f"link type {number}"


@kernel
def _decode_frames(
    data: Array,
    frames: Array,
    now: int,
    states: Array,
    program: Array,
    datagrams: Array,
    duplicate_tables: Array,
    unsupported: Array,
    out: Array,
) -> int:
    """Decode `frames` (FRAME [n], pointing into the uint8 `data`) into `out` (PACKET). Return the count.

    `states` is _STATE [1], `program` is INSTRUCTION [n], `datagrams` is DATAGRAM [MAX_DATAGRAMS], `duplicate_tables` is
    TABLE [1], and `unsupported` is int64 [65536], indexed by link type.
    """
    state, count = states[0], 0
    parse_state = state.parse_state
    for index in range(len(frames)):
        upcoming = frames[min(index + 16, len(frames) - 1)].offset
        prefetch_element(data, upcoming + 12)
        prefetch_element(data, upcoming + 54)
        prefetch_element(out, count + 16)
        record, packet = frames[index], out[count]
        frame = data[record.offset : record.offset + record.captured]
        packet.time, packet.network_time = record.time, timeline.advance_clock(state.network_time, record.time)
        packet.frame, packet.frame_length, packet.vlan, packet.trailing = index, record.length, 0, False
        terminal_layer = parse_frame(frame, record, packet, parse_state)
        state.ip_packets += parse_state.ip_layers > 0

        disposition = _KEPT
        if terminal_layer != network.TRAILING_FRAGMENT:
            if not parse_state.complete:
                disposition = _get_skip_reason(terminal_layer)
            elif len(program) and not _passes_filter(program, state, frame, record):
                disposition = _FILTERED
            packet.payload_captured = max(0, min(packet.payload_length, len(frame) - packet.payload_offset))
            packet.payload_offset += record.offset
        if disposition == _UNSUPPORTED:
            unsupported[record.link_type & 0xFFFF] += 1
        if disposition == _KEPT:
            trailing = terminal_layer == network.TRAILING_FRAGMENT
            action = duplicates.classify_packet(duplicate_tables[0], data, frame, packet, parse_state, trailing)
            if action == duplicates.DROP:
                disposition = _DUPLICATE
            elif action == duplicates.KEEP_AND_RESTORE:
                state.saved_packet, packet.time = packet, duplicate_tables[0].restored_time
                state.skipped[_DUPLICATE] -= 1
                count = _emit_packet(state, datagrams, record, terminal_layer, disposition, out, count)
                out[count] = state.saved_packet
        count = _emit_packet(state, datagrams, record, terminal_layer, disposition, out, count)
    if now > state.network_time.latest:
        timeline.advance_clock(state.network_time, now)
    return count


@jit_helper(forceinline=True)
def _emit_packet(
    state: Record, datagrams: Array, record: Record, terminal_layer: int, disposition: int, out: Array, count: int
) -> int:
    """Keep `out[count]`, or count it as skipped. Return the new `count`."""
    packet = out[count]
    if disposition == _KEPT and terminal_layer != network.TRAILING_FRAGMENT:
        state.undecoded_tunnel_packets += terminal_layer != NOTHING
        if packet.payload_captured < packet.payload_length:
            state.truncated_packets += 1
            state.truncated_bytes += packet.payload_length - packet.payload_captured
            state.snap_length = max(state.snap_length, record.captured)
    if state.parse_state.fragment_key and disposition in (_KEPT, _FILTERED):
        return _keep_fragment(state, datagrams, record, terminal_layer, disposition, out, count)
    if disposition == _KEPT:
        state.skipped[_ARP] += packet.protocol == ARP
        return count + 1
    state.skipped[disposition] += 1
    return count


@jit_helper(forceinline=True)
def parse_frame(frame: Array, record: Record, packet: Record, parse_state: Record) -> int:
    """Parse the headers of `frame` into `packet`. Return the terminal layer value."""
    parse_state.ip_layers = parse_state.complete = parse_state.fragment_key = parse_state.link_hash = (
        parse_state.is_multicast
    ) = 0
    parse_state.end = record.length
    layer, offset = LINK + record.link_type, 0
    may_be_mislabelled = layer == ETHERNET
    for _ in range(MAX_HEADERS):
        if layer in (IPV4, IPV6) and parse_state.ip_layers > MAX_TUNNELS:
            break
        if layer == IPV4:
            layer, offset = network.decode_ipv4(frame, offset, packet, parse_state)
        elif IP_PROTOCOL <= layer < LLC:
            layer, offset = network.decode_transport(layer - IP_PROTOCOL, frame, offset, packet, parse_state)
        elif layer == IPV6:
            layer, offset = network.decode_ipv6(frame, offset, packet, parse_state)
        elif layer == ARP_LAYER:
            layer, offset = network.decode_arp(frame, offset, packet, parse_state)
        else:
            if layer in (ETHERNET, BRIDGED, SLL, SLL2):  # SLL has the direction here, and SLL2 the interface too
                parse_state.link_hash = 31 * read_be64(frame, offset) + read_be32(frame, offset + 8)
                parse_state.is_multicast = layer in (ETHERNET, BRIDGED) and read_u8(frame, offset) & 1 != 0
            elif layer in VLAN_TAGS:
                parse_state.link_hash = 4099 * parse_state.link_hash + (read_be16(frame, offset) & 0xFFF)
                packet.vlan = packet.vlan or read_be16(frame, offset) & 0xFFF
            layer, offset = skip_header(layer, frame, offset)
        if layer <= 0 and may_be_mislabelled and not parse_state.ip_layers and not parse_state.complete:
            may_be_mislabelled = False
            detected, offset = detect_mislabelled_link(frame, record.length)
            layer = detected or layer
        if layer <= 0:
            break
    return layer


@jit_helper
def _get_skip_reason(terminal_layer: int) -> int:
    if terminal_layer == UNSUPPORTED:
        return _UNSUPPORTED
    return (
        _TRUNCATED
        if terminal_layer == network.TRUNCATED
        else _NOT_IP
        if terminal_layer in (NOTHING, UNKNOWN)
        else _MALFORMED
    )


@jit_helper
def _passes_filter(program: Array, state: Record, frame: Array, record: Record) -> bool:
    ethernet = record.link_type == 1
    start, ether_type = state.parse_state.network, state.parse_state.ether_type
    if state.filter_whole_frames and ethernet:
        start, ether_type = 14, read_be16(frame, 12)
    return bpf.matches_filter(program, state.filter_scratch, frame, record.length, start, ether_type, ethernet)


@jit_helper
def _keep_fragment(
    state: Record, datagrams: Array, record: Record, terminal_layer: int, disposition: int, out: Array, count: int
) -> int:
    """Apply the first fragment's disposition to all fragments. Until it arrives, count them as orphans."""
    parse_state, packet = state.parse_state, out[count]
    datagram = fragments.find_datagram(datagrams, parse_state.fragment_key, state.hash_seed, packet.network_time)
    size = max(parse_state.end - parse_state.fragment_start, 0)
    fragments.add_fragment(datagram, parse_state.fragment_offset, size, parse_state.last_fragment != 0)
    if terminal_layer == network.TRAILING_FRAGMENT:
        if datagram.state == fragments.KNOWN:
            fragments.continue_datagram(datagram, parse_state.fragment_offset, size, packet)
            fragments.complete_datagram(datagram, packet)
            return count + 1
        if datagram.state == fragments.WAITING:
            fragments.defer_early_fragment(datagram, size)
        state.skipped[_ORPHAN if datagram.state == fragments.WAITING else _FILTERED] += 1
        return count
    state.skipped[_ORPHAN] -= datagram.early_count
    if disposition == _FILTERED or packet.protocol == ARP:
        datagram.state = fragments.FILTERED
        state.skipped[_FILTERED] += 1 + datagram.early_count
    else:
        datagram.state, datagram.first = fragments.KNOWN, packet
        datagram.payload_start = packet.payload_offset - record.offset - parse_state.fragment_start
        datagram.length_delta = packet.ip_length - size
        fragments.complete_datagram(datagram, packet)
        count = fragments.release_early_fragments(datagram, size, out, count + 1)
    datagram.early_count = datagram.early_bytes = datagram.early_size = 0
    return count
