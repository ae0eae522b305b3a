"""Summaries of ended connections from the originator's point of view: the input of the conn.log and EVE writers."""

import numpy as np

from sensord.capture.addresses import is_private
from sensord.capture.records import ADDRESS, ICMP, ICMP6, SCTP, SECOND, TCP, UDP
from sensord.flows import connections, identity
from sensord.flows.records import prefetch_connection
from sensord.jit import Array, Record, clear_record, jit_helper, kernel, prefetch_element

UNSET = -1
FLOW_ID_BITS = (1 << 51) - 1  # what EVE's readers can hold
TRANSPORTS = ("unknown_transport", "tcp", "udp", "icmp")
PHASES = ("new", "established", "closed")

_NUMBERS = (
    "id flow_id start end duration age protocol transport vlan service state phase reason missed_bytes "
    "orig_p resp_p src_port dst_port icmp_type icmp_code local_orig local_resp flags orig_flags resp_flags "
    "orig_bytes resp_bytes orig_pkts resp_pkts orig_ip_bytes resp_ip_bytes "
    "orig_frames resp_frames orig_frame_bytes resp_frame_bytes"
)
SUMMARY = np.dtype(
    [("orig_h", ADDRESS), ("resp_h", ADDRESS), ("history", "u1", 24), ("community_id", "u1", 32)]
    + [("uid", "u1", identity.MAX_UID_BYTES)]
    + [(name, "i8") for name in _NUMBERS.split()]
)


def summarise_connections(flows: np.ndarray, selected_indices: np.ndarray, services: np.ndarray) -> np.ndarray:
    """Return a SUMMARY for each of `selected_indices` into `flows`, to which `services` is parallel."""
    summaries = np.empty(len(selected_indices), SUMMARY)
    _fill_summaries(flows, selected_indices, services, np.empty(identity.SCRATCH_WORDS, np.uint32), summaries)
    return summaries


@kernel
def _fill_summaries(flows: Array, selected_indices: Array, services: Array, scratch: Array, summaries: Array) -> None:
    """Fill `summaries` (SUMMARY [n]) from `flows` (FLOW) at `selected_indices` [n].

    `scratch` is uint32 [SCRATCH_WORDS].
    """
    for row_index in range(len(selected_indices)):
        prefetch_connection(flows[selected_indices[min(row_index + 4, len(selected_indices) - 1)]])
        flow, summary = flows[selected_indices[row_index]], summaries[row_index]
        connection = flow.connection
        orig, resp = connection.sides[connection.originator], connection.sides[1 - connection.originator]
        prefetch_element(summaries, row_index + 2)
        clear_record(summary)
        _fill_endpoints(flow, summary)
        lane = row_index % identity.HASH_LANES
        identity.load_lane(flow, scratch, lane)
        if lane == identity.HASH_LANES - 1 or row_index == len(selected_indices) - 1:
            identity.hash_lanes(scratch)
            for hashed_lane in range(lane + 1):
                identity.write_lane(scratch, hashed_lane, summaries[row_index - lane + hashed_lane].community_id)
        summary.id = identity.get_connection_id(flow)
        identity.write_uid(summary.id, summary.uid)
        summary.flow_id, summary.service, summary.reason = (
            summary.id & FLOW_ID_BITS,
            services[selected_indices[row_index]],
            flow.reason,
        )
        summary.start, summary.end = connection.start, connection.last
        summary.age = connection.last // SECOND - connection.start // SECOND
        summary.state, summary.missed_bytes = connections.get_conn_state(flow), connection.missed_bytes
        summary.phase = 2 if orig.closed or resp.closed else orig.packets > 0 and resp.packets > 0
        for letter in range(connection.history_length):
            summary.history[letter] = connection.history[letter]

        summary.orig_pkts, summary.resp_pkts = orig.datagrams, resp.datagrams
        summary.orig_ip_bytes, summary.resp_ip_bytes = orig.ip_bytes, resp.ip_bytes
        summary.orig_frames, summary.resp_frames = orig.packets, resp.packets
        summary.orig_frame_bytes, summary.resp_frame_bytes = orig.frame_bytes, resp.frame_bytes
        summary.duration = summary.orig_bytes = summary.resp_bytes = UNSET
        if connection.end > connection.start:
            summary.duration = connection.end - connection.start
            summary.orig_bytes = connections.get_payload_bytes(flow, np.int64(connection.originator))
            summary.resp_bytes = connections.get_payload_bytes(flow, 1 - connection.originator)
        summary.flags = summary.orig_flags = summary.resp_flags = UNSET
        if flow.protocol == TCP:
            summary.flags, summary.orig_flags, summary.resp_flags = orig.flags | resp.flags, orig.flags, resp.flags


@jit_helper(forceinline=True)
def _fill_endpoints(flow: Record, summary: Record) -> None:
    """Zeek's ports hold ICMP's type and leave out SCTP's; Suricata's do neither."""
    side, protocol = flow.connection.originator, flow.protocol
    icmp = protocol in (ICMP, ICMP6)
    summary.orig_h, summary.resp_h = flow.addresses[side], flow.addresses[1 - side]
    summary.local_orig, summary.local_resp = is_private(summary.orig_h), is_private(summary.resp_h)
    summary.protocol, summary.vlan = protocol, flow.vlan or UNSET
    if protocol in (TCP, UDP):
        summary.transport = 1 if protocol == TCP else 2
    else:
        summary.transport = 3 if icmp else 0
    if summary.transport:
        summary.orig_p, summary.resp_p = flow.ports[side], flow.ports[1 - side]
    summary.src_port = summary.dst_port = summary.icmp_type = summary.icmp_code = UNSET
    if icmp:
        summary.icmp_type, summary.icmp_code = flow.ports[side], flow.icmp_code
    elif protocol in (TCP, UDP, SCTP):
        summary.src_port, summary.dst_port = flow.ports[side], flow.ports[1 - side]
