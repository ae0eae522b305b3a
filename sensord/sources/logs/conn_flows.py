"""Convert conn.log rows to flow records, so that logs and packets share feature extraction and detection."""

import numpy as np

from sensord.capture.addresses import is_ipv4
from sensord.capture.records import ACK, FIN, RST, SECOND, SYN, TCP
from sensord.flows.connections import get_requesting_side
from sensord.flows.records import CLOSED, CONNECTION, ESTABLISHED, FLOW, INACTIVE, PARTIAL, RESET, SNAPSHOT, SYN_SENT
from sensord.jit import Array, Record, jit_helper, kernel
from sensord.schema import features
from sensord.sources.logs.conn_rows import BYTES, IP_BYTES, MISSED, PACKETS, PORTS, hash_text

MAX_LOG_DELAY = 65 * SECOND  # Zeek logs UDP 60 s after its last packet; longer delays are clamped

FEATURES = tuple(name for name, feature in features.ALL.items() if feature.in_conn_log)

# fmt: off
_ENDPOINT_STATES = {
    "S0": (SYN_SENT, INACTIVE), "S1": (ESTABLISHED, ESTABLISHED), "S2": (CLOSED, ESTABLISHED),
    "S3": (ESTABLISHED, CLOSED), "SF": (CLOSED, CLOSED), "SH": (CLOSED, INACTIVE), "SHR": (INACTIVE, CLOSED),
    "REJ": (SYN_SENT, RESET), "RSTO": (RESET, ESTABLISHED), "RSTOS0": (RESET, INACTIVE), "RSTR": (ESTABLISHED, RESET),
    "RSTRH": (INACTIVE, RESET),
}
# fmt: on
_STATES = np.array([(hash_text(name), *sides) for name, sides in _ENDPOINT_STATES.items()])
_LETTERS = {"s": SYN, "h": SYN | ACK, "a": ACK, "d": ACK, "f": FIN, "r": RST, "i": FIN | RST, "q": SYN | FIN}
_FLAGS = np.array([_LETTERS.get(chr(byte).lower(), 0) for byte in range(256)], np.uint8)
_DATA, _LOWER_CASE = ord("d"), 32
_SNAPSHOT_PACKET_THRESHOLDS = (100, 1000, 10_000)  # packets


def convert_to_flows(rows: np.ndarray, network_time: int) -> tuple[np.ndarray, np.ndarray]:
    """Return flow records for `rows`, which are sorted by start time, and the row index of each record.

    A row with many packets yields several snapshots, as in the flow meter, since an incident needs several alerts.
    """
    snapshot_counts = 1 + np.searchsorted(
        _SNAPSHOT_PACKET_THRESHOLDS, rows["counts"][:, PACKETS : PACKETS + 2].max(axis=1), "right"
    )
    row_indices = np.repeat(np.arange(len(rows)), snapshot_counts)
    flows = np.zeros(len(row_indices), FLOW)
    _fill_flows(rows, row_indices, network_time, flows)
    return flows, row_indices


@kernel
def _fill_flows(rows: Array, row_indices: Array, network_time: int, flows: Array) -> None:
    """Fill the zeroed `flows` (FLOW [n]) from `rows` (ROW [row_count]) at `row_indices` (int64 [n])."""
    for index in range(len(flows)):
        row, flow = rows[row_indices[index]], flows[index]
        connection = flow.connection
        network_time = max(network_time, row.start)
        flow.network_time = network_time
        flow.skew = max(network_time - MAX_LOG_DELAY - row.start, 0)
        flow.protocol = row.protocol
        flow.record_flags = (
            SNAPSHOT
            if index + 1 < len(flows) and row_indices[index + 1] == row_indices[index]
            else SNAPSHOT | CONNECTION
        )
        connection.snapshot_count = (
            flows[index - 1].connection.snapshot_count + 1
            if index and row_indices[index - 1] == row_indices[index]
            else 1
        )
        connection.start, connection.logged_id = row.start, row.connection_id
        flow.last = connection.end = connection.last = row.start + row.duration
        connection.missed_bytes = max(row.counts[MISSED], 0)
        _replay_history(row, flow)
        for direction in range(2):
            _fill_endpoint(row, flow, direction)
        has_sent, has_received = row.counts[PACKETS] > 0, row.counts[PACKETS + 1] > 0
        connection.initiator = get_requesting_side(flow) if has_sent and has_received else int(has_received)


@jit_helper(forceinline=True)
def _replay_history(row: Record, flow: Record) -> None:
    connection = flow.connection
    for letter in row.history:
        if not letter:
            break
        connection.history[connection.history_length] = letter
        connection.history_length += 1
        sender, flags = connection.sides[int(letter & _LOWER_CASE != 0)], _FLAGS[letter] * (flow.protocol == TCP)
        sender.flags |= flags
        sender.data_packets |= letter | _LOWER_CASE == _DATA
        connection.first_flags = connection.first_flags or flags


@jit_helper(forceinline=True)
def _fill_endpoint(row: Record, flow: Record, direction: int) -> None:
    endpoint = flow.connection.sides[direction]
    flow.addresses[direction], flow.ports[direction] = row.hosts[direction], row.counts[PORTS + direction]
    endpoint.packets = endpoint.datagrams = row.counts[PACKETS + direction]
    endpoint.frame_bytes = endpoint.ip_bytes = row.counts[IP_BYTES + direction]
    payload = row.counts[BYTES + direction]
    endpoint.sent = max(payload, 0) + 1 + (endpoint.flags & FIN)
    # Zeek leaves the payload size unset if the duration is 0, and derives TCP's from unvalidated sequence numbers.
    headers = (20 if is_ipv4(row.hosts[direction]) else 40) + (20 if flow.protocol == TCP else 8)
    max_payload = max(endpoint.ip_bytes - headers * endpoint.packets, 0)
    if flow.protocol == TCP:
        endpoint.payload_bytes = endpoint.data_packets * (max_payload if payload < 0 else min(payload, max_payload))
    else:
        endpoint.payload_bytes = max_payload if payload < 0 else payload
    endpoint.state = PARTIAL
    for state in range(len(_STATES)):
        if _STATES[state, 0] == row.state:
            endpoint.state = _STATES[state, 1 + direction]
    endpoint.closed = flow.protocol == TCP and endpoint.state >= CLOSED
