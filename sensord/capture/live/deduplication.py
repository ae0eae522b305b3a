"""Deduplicate packets that a router, bridge or VLAN device shows on several taps, and resolve its NAT.

The decoder has dropped prompt, unmodified duplicates. This stage uses the taps to match translated, split and delayed
copies, and keeps the first. If a later copy has another destination, the first takes that destination. A packet thus
has its ingress source and its egress destination, and both directions name the internal host.
"""

import secrets
from collections.abc import Iterable, Iterator

import numpy as np

from sensord.capture.addresses import hash_address, is_same_address, mix_hash
from sensord.capture.duplicates import SKIP_REASON, hash_content
from sensord.capture.records import ADDRESS, SECOND, Packets
from sensord.capture.stats import CaptureStats
from sensord.jit import Array, Record, jit_helper, kernel

TABLE_SIZE = 1 << 16  # a new entry replaces the one at its index
MAX_FORWARDING_DELAY = SECOND  # in the router
NAT_TIMEOUT = 300 * SECOND

_ENDPOINT_FIELDS = [("src", ADDRESS), ("dst", ADDRESS), ("src_port", "i4"), ("dst_port", "i4")]
_OBSERVATION = np.dtype([("key", "i8"), ("network_time", "i8"), ("number", "i8"), ("tap", "i8"), *_ENDPOINT_FIELDS])
# Keyed by directed 5-tuple. Outgoing: it carries forwarded packets. Incoming: they are forwarded to `dst`.
_PATH = np.dtype([("key", "i8"), ("network_time", "i8"), ("dst", ADDRESS), ("dst_port", "i8")])
_STATE = np.dtype([("hash_seed", "i8"), ("kept", "i8"), ("redirects", "?")], align=True)


class PacketDeduplicator:
    def __init__(self, stats: CaptureStats) -> None:
        self._stats = stats
        self._tables = np.zeros(1, _STATE), np.zeros(TABLE_SIZE, _OBSERVATION), np.zeros(TABLE_SIZE, _PATH)
        self._tables[0]["hash_seed"] = secrets.randbits(63)
        self._only_tap: int | None = None
        self._several_taps = False

    def deduplicate_batches(self, batches: Iterable[tuple[Packets, np.ndarray]]) -> Iterator[Packets]:
        """Yield `batches`, each given with its frames' taps, without duplicates.

        Once destination NAT is seen, one batch is buffered, since the copy of its last packet may be in the next.
        """
        pending: list[Packets] = []
        for packets, taps in batches:
            records = packets.records
            if len(taps) and not self._several_taps:
                self._only_tap = int(taps[0]) if self._only_tap is None else self._only_tap
                self._several_taps = bool((taps != self._only_tap).any())
            if self._several_taps or not len(taps):
                earlier = pending[0].records if pending else records[:0]
                kept = _deduplicate_packets(records, packets.frames.data, taps, earlier, *self._tables)
                if kept < len(records):
                    self._stats.skipped[SKIP_REASON] += len(records) - kept
                packets = Packets(packets.frames, records[:kept], packets.network_time)
            yield from pending
            pending = [packets] if self._tables[0]["redirects"][0] and _ends_with_packet(packets) else []
            if not pending:
                yield packets
        yield from pending


def _ends_with_packet(packets: Packets) -> bool:
    return len(packets.records) > 0 and packets.records["network_time"][-1] >= packets.network_time


@kernel
def _deduplicate_packets(
    packets: Array, data: Array, taps: Array, pending: Array, states: Array, observations: Array, paths: Array
) -> int:
    """Move the retained `packets` (PACKET [n]) to the front, and return their count.

    `taps` is int32 [frames], `pending` is the previous batch (PACKET [m]), `states` is _STATE [1], and `observations`
    and `paths` are _OBSERVATION and _PATH [TABLE_SIZE].
    """
    state, kept = states[0], 0
    for packet_index in range(len(packets)):
        packet = packets[packet_index]
        tap, hash_seed, content = taps[packet.frame], state.hash_seed, hash_content(packet, data)
        is_outgoing, src, dst = (
            tap & 1,
            _hash_endpoint(packet.src, packet.src_port, hash_seed),
            _hash_endpoint(packet.dst, packet.dst_port, hash_seed),
        )
        # The keys differ in their low bits, so that one packet's three observations never collide.
        by_dst, by_src = mix_hash(content + dst) << 2 | 1, mix_hash(content - src) << 2 | 2
        exact = mix_hash(content + dst - 3 * src) << 2 | 3

        observation_index = _find_original(observations, exact, packet.network_time, tap)
        if observation_index < 0 and is_outgoing:  # NAT leaves one end as it was
            observation_index = _find_original(observations, by_dst, packet.network_time, tap)
            observation_index = (
                _find_original(observations, by_src, packet.network_time, tap)
                if observation_index < 0
                else observation_index
            )
        path_key = _compute_path_key(src, dst, packet.protocol, is_outgoing)
        path = paths[path_key & TABLE_SIZE - 1]
        reply = _compute_path_key(dst, src, packet.protocol, 0)
        if observation_index >= 0:
            first = observations[observation_index]
            first_src = _hash_endpoint(first.src, first.src_port, hash_seed)
            first_dst = _hash_endpoint(first.dst, first.dst_port, hash_seed)
            if is_outgoing:
                _record_path(paths, path_key, packet.network_time, packet.dst, np.int64(packet.dst_port))
            if first_src != src:
                _record_path(paths, reply, packet.network_time, first.src, np.int64(first.src_port))
            if first_dst != dst:
                arriving = _compute_path_key(first_src, first_dst, packet.protocol, 0)
                _record_path(paths, arriving, packet.network_time, packet.dst, np.int64(packet.dst_port))
                original_index = first.number - state.kept
                if original_index >= -len(pending):
                    original = (
                        packets[original_index] if original_index >= 0 else pending[len(pending) + original_index]
                    )
                    state.redirects |= not is_same_address(original.dst, packet.dst)
                    original.dst, original.dst_port = packet.dst, packet.dst_port
                else:
                    state.redirects = True
            continue
        if is_outgoing and path.key == path_key and packet.network_time - path.network_time < 2 * MAX_FORWARDING_DELAY:
            continue  # a further part of a packet that the router has split

        _record_observation(observations, exact, packet, tap, state.kept + kept)
        if not is_outgoing:
            _record_observation(observations, by_dst, packet, tap, state.kept + kept)
            _record_observation(observations, by_src, packet, tap, state.kept + kept)
            if path.key == path_key and packet.network_time - path.network_time < NAT_TIMEOUT:
                packet.dst, packet.dst_port = path.dst, path.dst_port
        elif paths[reply & TABLE_SIZE - 1].key == reply:  # the router now uses these ports itself
            paths[reply & TABLE_SIZE - 1].key = 0
        packets[kept] = packet
        kept += 1
    state.kept += kept
    return kept


@jit_helper(forceinline=True)
def _hash_endpoint(address: Record, port: int, hash_seed: int) -> int:
    return hash_address(address, hash_seed * (port + 1))


@jit_helper(forceinline=True)
def _compute_path_key(src: int, dst: int, protocol: int, is_outgoing: int) -> int:
    return mix_hash(src + 3 * dst + 2 * protocol + is_outgoing)


@jit_helper(forceinline=True)
def _find_original(observations: Array, key: int, network_time: int, tap: int) -> int:
    """Return the index of the packet's first copy, or -1. A repeat on the same tap is a retransmission."""
    first = observations[key & TABLE_SIZE - 1]
    return (
        key & TABLE_SIZE - 1
        if first.key == key and first.tap != tap and network_time - first.network_time < MAX_FORWARDING_DELAY
        else -1
    )


@jit_helper
def _record_observation(observations: Array, key: int, packet: Record, tap: int, number: int) -> None:
    observation = observations[key & TABLE_SIZE - 1]
    observation.key, observation.network_time, observation.number, observation.tap = (
        key,
        packet.network_time,
        number,
        tap,
    )
    observation.src, observation.dst = packet.src, packet.dst
    observation.src_port, observation.dst_port = packet.src_port, packet.dst_port


@jit_helper
def _record_path(paths: Array, key: int, network_time: int, dst: Record, dst_port: int) -> None:
    path = paths[key & TABLE_SIZE - 1]
    path.key, path.network_time, path.dst, path.dst_port = key, network_time, dst, dst_port
