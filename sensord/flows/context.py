"""Windowed aggregates: exponentially decayed counts of the connections that share a source, destination or port.

They distinguish a scan's or a beacon's connection from any other. Each connection is counted once, at its first
snapshot, under its start time.
"""

import math
import secrets
from dataclasses import replace

import numpy as np

from sensord.capture.addresses import hash_address, is_ipv4, mix_hash
from sensord.capture.records import ACK, SECOND, SYN
from sensord.flows import index
from sensord.flows.behaviour import has_failed
from sensord.flows.index import HASH_BITS, NONE
from sensord.flows.index_growth import grow_index
from sensord.flows.records import prefetch_connection
from sensord.jit import Array, Record, clear_record, jit_helper, kernel, prefetch_element
from sensord.schema.feature import make_row_dtype
from sensord.schema.features import CONTEXT, SCOPES, WINDOWS

BURST_DECAY_SECONDS, DECAY_SECONDS = 2.0, 600.0  # time constants: a count decays to 1/e
WINDOW_TIMEOUT = 3600 * SECOND  # a window that is idle for this long is reset
_SMOOTHING = 0.125  # the weight of a new gap or size, once there are many

SRC, DST, PAIR, SRC_SERVICE, DST_SERVICE, CHANNEL = range(len(SCOPES))
_SCOPES = len(SCOPES)
_SCOPE = make_row_dtype(
    [replace(feature, name=feature.name[4:]) for feature in WINDOWS[: len(WINDOWS) // _SCOPES]], "f4"
)
_ROW = np.dtype([("scopes", _SCOPE, _SCOPES), *((feature.name, "f4") for feature in CONTEXT[len(WINDOWS) :])])
# Fingerprints of a connection's first request and of its DNS domain, or else 0
PAYLOAD_FINGERPRINTS = np.dtype([("content", "i4"), ("zone", "i4"), ("refused", "i4")])
_WINDOW = np.dtype(
    [("key", "i8"), ("network_time", "i8")]
    + [(name, "f4") for name in ("burst", "flows", "peers", "failed", "failed_peers", "refused")]
    + [(name, "f4") for name in ("gap", "gap_change", "size", "size_change", "repeat_count")]
    + [("latest", "i2"), ("is_referenced", "i2")]  # a fingerprint of the latest request, subnet or port
)
_STATE = np.dtype([("hash_seed", "i8"), ("used", "i8"), ("scan_cursor", "i8"), ("evicted", "i8")])


class WindowAggregator:
    def __init__(self, max_windows: int) -> None:
        self._index = index.allocate_index(1)
        self._windows = np.empty(max_windows, _WINDOW)
        self._state = np.zeros(1, _STATE)
        self._state["hash_seed"] = secrets.randbits(63)

    @property
    def evicted(self) -> int:
        """The number of windows that were evicted before `WINDOW_TIMEOUT`."""
        return int(self._state["evicted"][0])

    @property
    def in_use(self) -> int:
        return int(self._state["used"][0])

    def extract_features(
        self, flows: np.ndarray, snapshot_indices: np.ndarray, payload_fingerprints: np.ndarray
    ) -> np.ndarray:
        """Add the snapshots to their windows, and return a float32 row for each."""
        max_window_count = self.in_use + (_SCOPES + 2) * len(snapshot_indices)  # 2: a DNS zone and a name
        self._index = grow_index(self._index, min(max_window_count, len(self._windows)))
        rows = np.empty(len(snapshot_indices), _ROW)
        keys = np.empty((len(snapshot_indices), _SCOPES), np.int64)
        _update_windows(
            flows, snapshot_indices, payload_fingerprints, self._state, self._index, self._windows, keys, rows
        )
        return rows.view(np.float32).reshape(len(snapshot_indices), len(CONTEXT))


@kernel
def _update_windows(
    flows: Array,
    snapshot_indices: Array,
    payload_fingerprints: Array,
    states: Array,
    buckets: Array,
    windows: Array,
    keys: Array,
    rows: Array,
) -> None:
    """Update `windows` (_WINDOW) and fill `rows` (_ROW [n]) for `flows` (FLOW) at `snapshot_indices` [n].

    `payload_fingerprints` is PAYLOAD_FINGERPRINTS [n], `states` is _STATE [1], `buckets` is the int64 hash index, and
    `keys` is int64 [n, scopes] of scratch space.
    """
    state = states[0]
    for row_index in range(len(snapshot_indices)):
        prefetch_connection(flows[snapshot_indices[min(row_index + 6, len(snapshot_indices) - 1)]])
        _fill_keys(flows[snapshot_indices[row_index]], state.hash_seed, keys[row_index])
    for row_index in range(len(snapshot_indices)):
        _prefetch_windows(state, buckets, windows, keys, row_index)
        prefetch_connection(flows[snapshot_indices[min(row_index + 2, len(snapshot_indices) - 1)]])
        flow = flows[snapshot_indices[row_index]]
        connection = flow.connection
        started, failed = connection.start + flow.skew, has_failed(flow)
        size = math.log1p(connection.sides[0].payload_bytes + connection.sides[1].payload_bytes)
        fingerprints, row = payload_fingerprints[row_index], rows[row_index]
        refused, new_pair, new_channel = fingerprints.refused != 0, 0.0, 0.0
        # the first two yield the others' peer weights
        for scope in (CHANNEL, PAIR, SRC, DST, SRC_SERVICE, DST_SERVICE):
            window = _find_or_create_window(state, buckets, windows, keys[row_index, scope], flow.network_time)
            if connection.snapshot_count == 1:
                if scope == CHANNEL:
                    changed = _swap_fingerprint(window, fingerprints.content)
                    new_channel = _count_flow(window, started, 1.0 if changed else 0.0, failed, refused, size)
                elif scope == PAIR:
                    new_pair = _count_flow(window, started, new_channel, failed, refused, size)
                else:
                    _count_flow(window, started, new_pair if scope <= DST else new_channel, failed, refused, size)
                if scope == SRC_SERVICE and not _swap_fingerprint(
                    window, _hash_subnet(flow.addresses[1 - connection.initiator])
                ):
                    window.repeat_count += new_channel
                elif scope == DST and not _swap_fingerprint(window, np.int64(flow.ports[connection.initiator])):
                    window.repeat_count += new_pair
            if scope == SRC_SERVICE:
                row.src_service_neighbours = window.repeat_count
            elif scope == DST:
                row.dst_same_port = window.repeat_count / max(window.peers, 1)
            _fill_scope_features(window, row.scopes[scope])
        row.zone_flows = row.zone_names = -1
        if fingerprints.zone:
            key, new_name = mix_hash(keys[row_index, SRC] + fingerprints.zone), 0.0
            if connection.snapshot_count == 1:
                name = _find_or_create_window(
                    state, buckets, windows, mix_hash(key + fingerprints.content), flow.network_time
                )
                new_name = _count_flow(name, started, 0.0, failed, refused, size)
            zone = _find_or_create_window(state, buckets, windows, key, flow.network_time)
            if connection.snapshot_count == 1:
                _count_flow(zone, started, new_name, failed, refused, size)
            row.zone_flows, row.zone_names = zone.flows, zone.peers


@jit_helper(forceinline=True)
def _swap_fingerprint(window: Record, fingerprint: int) -> bool:
    """Store `fingerprint` in `window`, and return whether it differs from the previous one."""
    before, window.latest = window.latest, fingerprint ^ fingerprint >> 16
    return window.latest != before


@jit_helper(forceinline=True)
def _hash_subnet(address: Record) -> int:
    return mix_hash(address.low >> 8 if is_ipv4(address) else address.high)


@jit_helper(forceinline=True)
def _fill_keys(flow: Record, hash_seed: int, keys: Array) -> None:
    initiator = flow.connection.initiator
    src, dst = (
        hash_address(flow.addresses[initiator], hash_seed),
        hash_address(flow.addresses[1 - initiator], ~hash_seed),
    )
    # A server that answers uncaptured SYNs is not scanning its client: the service is its own port.
    is_server = flow.connection.first_flags & (SYN | ACK) == SYN | ACK and flow.connection.originator != initiator
    service = mix_hash(hash_seed + (flow.protocol << 16 | flow.ports[initiator if is_server else 1 - initiator]))
    keys[SRC], keys[DST], keys[PAIR] = src, dst, mix_hash(src + dst)
    keys[SRC_SERVICE], keys[DST_SERVICE] = mix_hash(src + service), mix_hash(dst + service)
    keys[CHANNEL] = mix_hash(src + dst + service)


@jit_helper(forceinline=True)
def _prefetch_windows(state: Record, buckets: Array, windows: Array, keys: Array, row_index: int) -> None:
    if row_index + 4 < len(keys):
        for scope in range(_SCOPES):
            prefetch_element(buckets, index.get_bucket(buckets, keys[row_index + 4, scope]))
            hash_value = keys[row_index + 2, scope] & HASH_BITS
            prefetch_element(windows, index.probe_next(buckets, hash_value, hash_value)[0])


@jit_helper(forceinline=True)
def _find_or_create_window(state: Record, buckets: Array, windows: Array, key: int, network_time: int) -> Record:
    hash_value = key & HASH_BITS
    window_index, position = index.probe_next(buckets, hash_value, hash_value)
    while window_index != NONE and windows[window_index].key != key:
        window_index, position = index.probe_next(buckets, hash_value, position)
    if window_index == NONE:
        window_index = _allocate_window(state, buckets, windows, network_time)
        index.insert_entry(buckets, hash_value, window_index)
    elif network_time - windows[window_index].network_time < WINDOW_TIMEOUT:
        windows[window_index].is_referenced = True
        return windows[window_index]
    clear_record(windows[window_index])
    windows[window_index].key, windows[window_index].network_time = key, network_time
    return windows[window_index]


@jit_helper
def _allocate_window(state: Record, buckets: Array, windows: Array, network_time: int) -> int:
    """Return a free window's index, evicting by the CLOCK (second chance) algorithm."""
    if state.used < len(windows):
        state.used += 1
        return state.used - 1
    while True:
        window_index, window = state.scan_cursor, windows[state.scan_cursor]
        state.scan_cursor = window_index + 1 if window_index + 1 < len(windows) else 0
        if window_index + 16 < len(windows):
            prefetch_element(buckets, index.get_bucket(buckets, windows[window_index + 16].key))
        if not window.is_referenced:
            state.evicted += network_time - window.network_time < WINDOW_TIMEOUT
            index.remove_entry(buckets, window.key & HASH_BITS, window_index)
            return window_index
        window.is_referenced = False


@jit_helper
def _count_flow(window: Record, started: int, new_peer: float, failed: bool, refused: bool, size: float) -> float:
    """Add a connection to `window`. Return the decayed fraction, which is its weight as a new peer elsewhere."""
    decay = burst_decay = 0.0
    recent = 1.0
    if window.flows == 0:
        window.network_time, window.size = started, size
    else:
        gap = abs(started - window.network_time) / SECOND
        decay, burst_decay = _compute_decay(gap / DECAY_SECONDS), _compute_decay(gap / BURST_DECAY_SECONDS)
        if started < window.network_time:  # a late snapshot: decay the connection, not the window
            decay, burst_decay, recent = 1.0, 1.0, burst_decay
        weight = max(1 / max(window.flows, 1.0), _SMOOTHING)
        if window.gap:
            window.gap_change += weight * (abs(gap - window.gap) / (gap + window.gap) - window.gap_change)
        window.gap += (weight if window.gap else 1.0) * (gap - window.gap)
        window.size_change += weight * (abs(size - window.size) - window.size_change)
        window.network_time, window.size = max(window.network_time, started), size
    window.burst = window.burst * burst_decay + recent
    window.flows = window.flows * decay + 1
    window.peers = window.peers * decay + new_peer
    window.failed = window.failed * decay + failed
    window.failed_peers = window.failed_peers * decay + new_peer * failed
    window.refused = window.refused * decay + refused
    window.repeat_count *= decay
    return 1 - decay


@jit_helper(forceinline=True)
def _compute_decay(time_constants: float) -> float:
    """Approximate exp(-time_constants), several times faster."""
    return 1 / (1 + time_constants * (1 + time_constants * (0.5 + time_constants / 6)))


@jit_helper(forceinline=True)
def _fill_scope_features(window: Record, row: Record) -> None:
    reciprocal = 1 / max(window.flows, np.float32(1))
    row.burst, row.flows, row.peers, row.peer_share = (
        window.burst,
        window.flows,
        window.peers,
        window.peers * reciprocal,
    )
    row.failed, row.failed_peers, row.refused = (
        window.failed * reciprocal,
        window.failed_peers,
        window.refused * reciprocal,
    )
    row.gap = window.gap if window.flows > 1 else -1
    row.jitter = window.gap_change if window.flows > 2.5 else -1
    row.size_change = window.size_change if window.flows > 1 else -1
