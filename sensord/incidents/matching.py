"""Find the frames that an incident's display filter selects, without Wireshark. `selection.py` has the rules."""

from collections.abc import Sequence

import numpy as np

from sensord.capture import network
from sensord.capture.addresses import is_same_address, to_halves
from sensord.capture.decoder import parse_frame
from sensord.capture.layers import IPV4, LINK, RAW_IP
from sensord.capture.records import ADDRESS, ARP, FRAME, ICMP, ICMP6, PACKET, SCTP, TCP, UDP, Frames
from sensord.capture.wire import read_u8
from sensord.incidents.scopes import ANY, NETWORK, build_networks, contains_address
from sensord.incidents.selection import Selection
from sensord.jit import Array, Record, jit_helper, kernel

MAX_HEADERS = 8  # network headers in one frame

_RULE = np.dtype(
    [("hosts", ADDRESS, 2), ("host_count", "i8"), ("protocol", "i8"), ("port", "i8"), ("network", NETWORK)]
)
_HEADER = np.dtype([("packet", PACKET), ("protocol", "i8"), ("ported", "?"), ("fragment", "?")], align=True)
_SCRATCH = np.dtype([("walk", network.PARSE_STATE), ("quote", FRAME)])


class FrameMatcher:
    def __init__(self, selections: Sequence[Selection], first: int, last: int) -> None:
        self._first, self._last = first, last
        self._rules = np.zeros(len(selections), _RULE)
        for rule, selection in zip(self._rules, selections, strict=True):
            for index, host in enumerate(selection.hosts[:2]):
                rule["hosts"][index], rule["host_count"] = to_halves(host), index + 1
            rule["network"] = build_networks([selection.network])[0]
            rule["protocol"], rule["port"] = (
                ANY if value is None else value for value in (selection.protocol, selection.port)
            )

    def select_frames(self, frames: Frames) -> Frames:
        times = frames.records["time"]
        is_selected = (times >= self._first) & (times <= self._last)
        _match_frames(
            frames.data, frames.records, self._rules, np.empty(1, _SCRATCH), np.empty(MAX_HEADERS, _HEADER), is_selected
        )
        return Frames(frames.data, frames.records[is_selected])


@kernel
def _match_frames(
    data: Array, frames: Array, rules: Array, scratches: Array, headers: Array, is_selected: Array
) -> None:
    """Clear `is_selected` (bool [n]) for each of `frames` (FRAME [n], offsets into uint8 `data`) that matches no rule.

    `rules` is _RULE [rule_count]. `scratches` (_SCRATCH [1]) and `headers` (_HEADER [MAX_HEADERS]) are work space.
    """
    scratch = scratches[0]
    for index in range(len(frames)):
        if not is_selected[index]:
            continue
        frame = data[frames[index].offset : frames[index].offset + frames[index].captured]
        count = _read_headers(frame, frames[index], scratch.walk, headers, 0)
        if count and is_icmp_error(headers[0].packet.protocol, headers[0].packet.src_port):
            start = headers[0].packet.payload_offset
            scratch.quote.link_type, scratch.quote.length = RAW_IP - LINK, frames[index].length - start
            count = _read_headers(frame[start:], scratch.quote, scratch.walk, headers, count)
        is_selected[index] = False
        for rule in rules:
            if _matches_rule(headers[:count], rule):
                is_selected[index] = True
                break


@jit_helper
def _read_headers(frame: Array, record: Record, walk: Record, headers: Array, count: int) -> int:
    """Append the frame's network headers to `headers[count:]`, innermost first, and return the new count."""
    while count < len(headers):
        header = headers[count]
        walk.network = header.packet.protocol = -1
        parse_frame(frame, record, header.packet, walk)
        if walk.network < 0:
            break
        header.protocol, header.fragment = header.packet.protocol, False
        header.ported = (
            header.packet.protocol in (TCP, UDP, SCTP) and header.packet.src_port + header.packet.dst_port > 0
        )
        if walk.fragment_key and walk.fragment_start > walk.network:
            header.fragment, header.ported = True, header.ported and not walk.fragment_offset
            header.protocol = read_u8(frame, walk.network + 9 if walk.ether_type == IPV4 else walk.fragment_start - 8)
        frame, count = frame[: walk.network], count + 1
    return count


@jit_helper
def is_icmp_error(protocol: int, icmp_type: int) -> bool:
    if protocol == ICMP:
        return icmp_type in (3, 4, 5, 11, 12)
    return protocol == ICMP6 and 1 <= icmp_type <= 4


@jit_helper
def _matches_rule(headers: Array, rule: Record) -> bool:
    host_bits, matches_service, src_in_network, dst_in_network = 0, False, False, False
    for header in headers:
        packet = header.packet
        if header.protocol == TCP and rule.protocol == UDP and rule.port == ANY:
            return False
        if rule.protocol == ANY or (header.protocol == ARP) == (rule.protocol == ARP):
            for index in range(rule.host_count):
                is_src = is_same_address(packet.src, rule.hosts[index])
                is_dst = is_same_address(packet.dst, rule.hosts[index])
                host_bits |= (is_src or is_dst) << index
                src_in_network, dst_in_network = src_in_network or is_src, dst_in_network or is_dst
            src_in_network |= contains_address(rule.network, packet.src)
            dst_in_network |= contains_address(rule.network, packet.dst)
        on_port = header.ported and (packet.src_port == rule.port or packet.dst_port == rule.port)
        matches_service |= rule.protocol in (ANY, header.protocol) and (rule.port == ANY or header.fragment or on_port)
    return matches_service and src_in_network and dst_in_network and host_bits == (1 << rule.host_count) - 1
