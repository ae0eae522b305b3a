"""Identify the service of each connection from its first payload segments."""

import numpy as np

from sensord.capture.records import TCP, UDP
from sensord.flows.records import Flows, prefetch_connection
from sensord.jit import Array, Record, jit_helper, kernel, prefetch_element
from sensord.payload.signatures import ENCRYPTED, UNKNOWN, Signatures, match_signatures

MAX_IDENTIFICATION_SEGMENTS = 3  # of each side
ENTROPY_BYTES = 128
MIN_RANDOM_BYTES = 48  # the entropy test is unreliable for a shorter payload
MIN_RANDOM_ENTROPY_RATIO = 0.96  # relative to the expected entropy of random bytes

_counts = np.arange(ENTROPY_BYTES + 2)
_INFORMATION = _counts * np.log2(np.maximum(_counts, 1))
_ADDED_INFORMATION = np.diff(_INFORMATION)
# The entropy seen in n random bytes is below 8 bits: this fits it to within 0.3%.
_RANDOM_ENTROPY = np.log2(np.maximum(_counts, 2)) - _counts / 256 * (1 - _counts / 1100)


class ServiceIdentifier:
    def __init__(self, signatures: Signatures, capacity: int) -> None:
        self.signatures = signatures
        self._connection_services = np.empty(capacity, np.int16)
        self._scratch = np.empty(256, np.uint8)

    def identify_services(self, flows: Flows) -> tuple[np.ndarray, np.ndarray]:
        """Return indices into `signatures.services`: one for each flow record, and one for each payload segment."""
        record_services, segment_services = (
            np.empty(len(flows.records), np.int16),
            np.empty(len(flows.payload_segments), np.int16),
        )
        _identify_services(
            flows.records,
            flows.payload_segments,
            flows.packets.records,
            flows.packets.frames.data,
            self.signatures.patterns,
            self._connection_services,
            self._scratch,
            record_services,
            segment_services,
        )
        return record_services, segment_services


@jit_helper(inline="always")
def get_payload(packet: Record, data: Array) -> Array:
    return data[packet.payload_offset : packet.payload_offset + packet.payload_captured]


@jit_helper(forceinline=True)
def has_payload(flow: Record) -> bool:
    """Return whether `flow` has a payload segment. If not, the state at its table index is stale."""
    return flow.connection.sides[0].segment_count + flow.connection.sides[1].segment_count > 0


@jit_helper
def compute_entropy_ratio(message: Array, counts: Array) -> float:
    """Return the entropy of the first ENTROPY_BYTES of `message`, relative to that of random bytes."""
    size, information = min(len(message), ENTROPY_BYTES), 0.0
    for value in range(256):
        counts[value] = 0
    for offset in range(size):
        information += _ADDED_INFORMATION[counts[message[offset]]]
        counts[message[offset]] += 1
    return (_INFORMATION[size] - information) / max(size, 1) / _RANDOM_ENTROPY[size]


@kernel
def _identify_services(
    flows: Array,
    segments: Array,
    packets: Array,
    data: Array,
    patterns: Array,
    connection_services: Array,
    scratch: Array,
    record_services: Array,
    segment_services: Array,
) -> None:
    """Fill `record_services` (int16 [len(flows)]) and `segment_services` (int16 [len(segments)]).

    `flows` is FLOW, `segments` is PAYLOAD_SEGMENT and `patterns` is PATTERN. `connection_services` is int16 [capacity],
    and `scratch` is uint8 [256].
    """
    segment_index = 0
    for record_index in range(len(flows) + 1):  # table indices are reused, so the order matters
        if record_index + 8 < len(flows):
            prefetch_connection(flows[record_index + 8])
        while segment_index < (
            flows[record_index].preceding_segment_count if record_index < len(flows) else len(segments)
        ):
            # Also prefetch the data that the later stages in this thread read.
            prefetch_element(packets, segments[min(segment_index + 24, len(segments) - 1)].packet)
            upcoming = segments[min(segment_index + 12, len(segments) - 1)]
            prefetch_element(connection_services, upcoming.table_index)
            prefetch_element(data, packets[upcoming.packet].payload_offset)
            prefetch_element(data, packets[upcoming.packet].payload_offset + 64)
            segment = segments[segment_index]
            service = UNKNOWN if segment.is_first else connection_services[segment.table_index]
            packet = packets[segment.packet]
            if service <= ENCRYPTED and segment.ordinal < MAX_IDENTIFICATION_SEGMENTS and packet.protocol in (TCP, UDP):
                payload = get_payload(packet, data)
                service = (
                    match_signatures(patterns, np.int64(packet.protocol), payload, np.int64(packet.payload_length))
                    or service
                )
                if (
                    service == UNKNOWN
                    and len(payload) >= MIN_RANDOM_BYTES
                    and compute_entropy_ratio(payload, scratch) >= MIN_RANDOM_ENTROPY_RATIO
                ):
                    service = ENCRYPTED
            segment_services[segment_index] = connection_services[segment.table_index] = service
            segment_index += 1
        if record_index < len(flows):
            record_services[record_index] = (
                connection_services[flows[record_index].table_index] if has_payload(flows[record_index]) else UNKNOWN
            )
