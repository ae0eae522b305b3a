"""Detect scans that are too slow for the flow model's windows: distinct unanswered ports or hosts over days."""

import secrets
from collections.abc import Iterator

import numpy as np

from sensord.capture.addresses import hash_address, is_same_address, mix_hash
from sensord.capture.records import ACK, ADDRESS, SECOND, SYN, TCP
from sensord.detect.activities.events import format_address
from sensord.detect.detector import Detector, DetectorContext, TrafficBatch
from sensord.detect.findings import Fact, Finding
from sensord.flows.behaviour import has_failed
from sensord.flows.identity import compute_connection_id
from sensord.jit import Array, Record, clear_record, jit_helper, kernel
from sensord.storage.tensor_file import Section
from sensord.util.text import format_duration

MAX_SCANS, BUCKET_SIZE = 16_384, 4
DAY = 24 * 3600 * SECOND
MEMORY_TIMEOUT = 3 * DAY  # without a new port or host
MIN_DURATION = 600 * SECOND  # a faster scan is left to the flow model
MIN_DISTINCT_COUNT = 32
MIN_SYSTEM_PORTS = 8  # below 1024; blocked passive FTP and RPC fail only on high ports
MAX_ANSWERED_SHARE = 0.25  # of the distinct count; a monitor also reaches hosts that are up
MAX_EVICTIONS_PER_SECOND = 1024  # beyond this, only sources that have repeated a probe are counted
_BITMAP_BITS = 1024
_PORT_SCAN, _HOST_SWEEP = range(2)

# A port scan is keyed by `src` and `dst`, and a sweep by `src` and `port`. The other member is of the latest probe.
_SCAN = np.dtype(
    [("key", "i8"), ("src", ADDRESS), ("dst", ADDRESS)]
    + [
        (name, "i8")
        for name in ("kind", "port", "src_port", "connection_id", "first_seen", "last_seen", "network_time")
    ]
    + [(name, "i8") for name in ("probe_count", "distinct_count", "system_port_count", "answered_count")]
    + [("reported_count", "i8"), ("reported_time", "i8"), ("bitmap", "i8", _BITMAP_BITS // 64)]
)
_STATE = np.dtype(
    [(name, "i8") for name in ("second", "recent_eviction_count", "evicted_count", "skipped_count")]
    + [("is_repeating", "u1", 1 << 16)]  # by the hash of a source
)


class SlowScanDetector(Detector):
    name = "slow_scans"

    def __init__(self, context: DetectorContext) -> None:
        super().__init__(context)
        self._scans, self._states = np.zeros(MAX_SCANS, _SCAN), np.zeros(1, _STATE)
        self._hash_seed = secrets.randbits(53) if context.is_live else 0

    def process_batch(self, batch: TrafficBatch) -> Iterator[Finding]:
        records, indices, position = batch.flows.records, batch.ended_indices, 0
        if not len(indices):
            return
        is_target_home = self.context.is_home(records["addresses"][:, 1])
        while position < len(indices):
            position, *scan_indices = _count_probes(
                records, indices, is_target_home, position, self._hash_seed, self._scans, self._states
            )
            yield from (_report_scan(self._scans[index]) for index in scan_indices if index >= 0)

    def flush_findings(self) -> Iterator[Finding]:
        reported_counts = self._scans["reported_count"]
        for index in np.flatnonzero((reported_counts > 0) & (self._scans["distinct_count"] > reported_counts)):
            yield _report_scan(self._scans[index])

    def get_counters(self) -> dict[str, int]:
        return {
            "evicted_scans": int(self._states["evicted_count"][0]),
            "skipped_flows": int(self._states["skipped_count"][0]),
        }

    def save_state(self) -> Section:
        indices = np.flatnonzero(self._scans["key"])
        return {"hash_seed": self._hash_seed}, {"indices": indices, "scans": self._scans[indices].view(np.int64)}

    def restore_state(self, section: Section) -> None:
        header, arrays = section
        scans, hash_seed = np.zeros(MAX_SCANS, _SCAN), int(header["hash_seed"])
        scans[arrays["indices"]] = arrays["scans"].view(_SCAN)
        self._scans, self._hash_seed = scans, hash_seed


def _report_scan(scan: np.void) -> Finding:
    scan["reported_count"], scan["reported_time"] = scan["distinct_count"], scan["last_seen"]
    src, dst = format_address(scan["src"].item()), format_address(scan["dst"].item())
    count, port, is_sweep = int(scan["distinct_count"]), int(scan["port"]), scan["kind"] == _HOST_SWEEP
    duration = int(scan["last_seen"] - scan["first_seen"])
    targets = f"port {port} on at least {count:,} hosts" if is_sweep else f"at least {count:,} ports on {dst}"
    text = (
        f"{scan['probe_count']:,} unanswered or reset connections to {targets} in {format_duration(duration / SECOND)}"
    )
    return Finding(
        family="host_sweep" if is_sweep else "port_scan",
        key=f"sweep {port}" if is_sweep else f"scan {dst}",
        stage="sweep" if is_sweep else "scan",
        confidence=0.8 if is_sweep else 0.95,
        evidence=(Fact(text),),
        first_seen=int(scan["first_seen"]),
        last_seen=int(scan["last_seen"]),
        network_time=int(scan["network_time"]),
        src=src,
        dst=dst,
        dst_count=count if is_sweep else 1,
        src_port=int(scan["src_port"]),
        dst_port=port,
        port_count=1 if is_sweep else count,
        protocol=TCP,
        flow_count=int(scan["probe_count"]),
        connection_id=int(scan["connection_id"]),
        idle_timeout=3 * min(duration, DAY),
    )


@kernel
def _count_probes(
    flows: Array, indices: Array, is_target_home: Array, start: int, seed: int, scans: Array, states: Array
) -> tuple[int, int, int]:
    """Count the `flows` (FLOW [n]) at `indices[start:]` (int64) in `scans` (_SCAN [MAX_SCANS]), until one is due.

    `is_target_home` is bool [n], and `states` _STATE [1]. Return the next `start`, and the indices of the port
    scan and of the sweep to report, or -1.
    """
    state = states[0]
    for position in range(start, len(indices)):
        flow = flows[indices[position]]
        if flow.protocol != TCP or flow.connection.first_flags & (SYN | ACK) != SYN:
            continue
        if flow.network_time // SECOND != state.second:
            state.second, state.recent_eviction_count = flow.network_time // SECOND, 0
        src_hash = hash_address(flow.addresses[0], seed)
        is_flooded = state.recent_eviction_count >= MAX_EVICTIONS_PER_SECOND
        if is_flooded and not state.is_repeating[hash_address(flow.addresses[0], 0) & 0xFFFF]:
            state.skipped_count += 1
            continue
        dst_hash = hash_address(flow.addresses[1], 0)
        port, sweep_index = np.int64(flow.ports[1]), -1
        scan_key = mix_hash(src_hash + hash_address(flow.addresses[1], seed + 1))
        scan_index = _add_probe(scans, state, flow, _PORT_SCAN, scan_key, port + (port >> 10) * 389)
        if is_target_home[indices[position]]:  # peer-to-peer clients fail to reach many outside hosts
            sweep_index = _add_probe(scans, state, flow, _HOST_SWEEP, mix_hash(src_hash + port), dst_hash)
        if scan_index >= 0 or sweep_index >= 0:
            return position + 1, scan_index, sweep_index
    return len(indices), -1, -1


@jit_helper
def _add_probe(scans: Array, state: Record, flow: Record, kind: int, key: int, item: int) -> int:
    """Count `item` in the scan with `key`. Return the scan's index if a finding is due, or else -1."""
    time, bucket = flow.connection.start, (key >> 8) % (len(scans) // BUCKET_SIZE) * BUCKET_SIZE
    key, index, min_weight = key | 1, bucket, 1 << 62
    for candidate in range(bucket, bucket + BUCKET_SIZE):
        weight = scans[candidate].distinct_count if scans[candidate].last_seen + MEMORY_TIMEOUT > time else 0
        if weight and scans[candidate].key == key and is_same_address(scans[candidate].src, flow.addresses[0]):
            index, min_weight = candidate, -1
            break
        if weight < min_weight:
            index, min_weight = candidate, weight
    scan = scans[index]
    if not has_failed(flow):
        scan.answered_count += min_weight < 0
        return -1
    if min_weight >= 0:
        state.evicted_count += min_weight > 0
        state.recent_eviction_count += min_weight > 0
        clear_record(scan)
        scan.key, scan.kind, scan.first_seen = key, kind, time
        scan.src = flow.addresses[0]
    scan.probe_count += 1
    if scan.probe_count > 1:
        state.is_repeating[hash_address(flow.addresses[0], 0) & 0xFFFF] = 1
    word, bit = item % _BITMAP_BITS >> 6, 1 << (item & 63)
    is_saturated = scan.distinct_count >= _BITMAP_BITS // 2
    if scan.bitmap[word] & bit and not is_saturated:
        return -1
    scan.distinct_count += scan.bitmap[word] & bit == 0
    scan.bitmap[word] |= bit
    scan.system_port_count += flow.ports[1] < 1024
    scan.dst = flow.addresses[1]
    scan.port, scan.src_port, scan.connection_id = flow.ports[1], flow.ports[0], compute_connection_id(flow)
    scan.first_seen, scan.last_seen = min(scan.first_seen, time), max(scan.last_seen, time)
    scan.network_time = flow.network_time
    return index if _is_due(scan) else -1


@jit_helper(forceinline=True)
def _is_due(scan: Record) -> bool:
    if scan.reported_count:
        interval = min(scan.reported_time - scan.first_seen, DAY)
        return scan.distinct_count >= 2 * scan.reported_count or scan.last_seen >= scan.reported_time + interval
    return (
        scan.distinct_count >= MIN_DISTINCT_COUNT
        and scan.last_seen - scan.first_seen >= MIN_DURATION
        and scan.answered_count <= MAX_ANSWERED_SHARE * scan.distinct_count
        and (scan.kind == _HOST_SWEEP or scan.system_port_count >= MIN_SYSTEM_PORTS)
    )
