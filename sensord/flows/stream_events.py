"""Emit the meter's STREAM_EVENTs, which are the input of the analyzers."""

import numpy as np

from sensord.capture.records import FIN, RST, SYN, TCP, UDP
from sensord.flows import connections
from sensord.flows.index import NONE
from sensord.flows.records import (
    CONNECTION,
    CONNECTION_END,
)
from sensord.flows.table import FlowTable
from sensord.jit import Array, Record, jit_helper


@jit_helper(forceinline=True)
def emit_end_events(records: Array, first_index: int, progress: Record, events: Array) -> None:
    """Append a STREAM_EVENT for each TCP or UDP connection that ends in `records[first_index:]`."""
    for record_index in range(first_index, progress.records):
        flow = records[record_index]
        if flow.record_flags & CONNECTION and flow.protocol in (TCP, UDP):
            event = events[progress.event_count]
            event.packet_index, event.table_index = CONNECTION_END, flow.table_index
            _copy_connection_state(flow.connection, 0, event)
            progress.event_count += 1


@jit_helper(forceinline=True)
def emit_payload_event(
    flows: FlowTable, packet: Record, table_index: int, side: int, progress: Record, events: Array
) -> None:
    """Append a STREAM_EVENT if `packet`, already added to its flow, has TCP or UDP payload."""
    if packet.payload_length <= 0 or packet.protocol not in (TCP, UDP) or packet.flags & RST:
        return
    event, flow_index = events[progress.event_count], flows.entries[table_index].flow
    event.packet_index, event.table_index = progress.packet, table_index
    if flow_index == NONE:
        event.start_time, event.side, event.originator = packet.time, 0, connections.is_from_server(packet)
        event.has_syn = packet.flags & SYN != 0
        event.origins[0] = event.acknowledged[0] = np.int64(packet.seq) + event.has_syn & 0xFFFFFFFF
    else:
        _copy_connection_state(flows.flows[flow_index].connection, side, event)
    progress.event_count += 1


@jit_helper
def _copy_connection_state(connection: Record, side: int, event: Record) -> None:
    event.start_time, event.side, event.originator = connection.start, side, connection.originator
    event.has_syn = connection.sides[side].flags & SYN != 0
    for direction in range(2):
        sender = connection.sides[direction]
        event.origins[direction] = np.int64(sender.base) + 1 & 0xFFFFFFFF
        acknowledged = min(sender.acked, sender.sent - 1) if sender.flags & FIN else sender.acked
        event.acknowledged[direction] = max(acknowledged, 1) + sender.base & 0xFFFFFFFF
