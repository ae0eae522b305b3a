"""Extract the payload features from the first payload segments of each connection."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sensord.capture.addresses import mix_hash
from sensord.capture.records import ICMP, ICMP6, TCP
from sensord.capture.wire import read_be64
from sensord.flows.context import PAYLOAD_FINGERPRINTS
from sensord.flows.meter import MAX_SEGMENTS_PER_SIDE
from sensord.flows.records import SNAPSHOT, Flows
from sensord.jit import Array, Record, clear_record, count_bits, jit_helper, kernel, prefetch_element
from sensord.payload import dns_names, replies, requests
from sensord.payload.keywords import build_keyword_table, find_keywords
from sensord.payload.services import MAX_IDENTIFICATION_SEGMENTS, get_payload, has_payload
from sensord.payload.signatures import ENCRYPTED, Signatures
from sensord.schema.feature import make_row_dtype
from sensord.schema.features import FLAGGED_SERVICES, KEYWORD_FAMILIES, PAYLOAD

ROW = make_row_dtype(PAYLOAD, "f4")
_WEB_ATTACK_INDEX = KEYWORD_FAMILIES.index("web_attack")
_LATERAL_MOVEMENT_INDEX = KEYWORD_FAMILIES.index("lateral_movement")
_SERVICE = np.dtype([(name, "?") for name in ("known", "encrypted", *FLAGGED_SERVICES)])
_CONNECTION_STATE = np.dtype(
    [("keyword_masks", "i8", len(KEYWORD_FAMILIES)), ("names", dns_names.NAME_STATISTICS), ("first_sizes", "i4", 2)]
    + [(name, "i4") for name in ("first_request_hash", "last_request_hash", "last_request_size", "last_reply_size")]
    + [(f"{name}_count", "i2") for name in ("request", "content_change", "size_change", "error", "mismatch")]
    + [(name, "i2") for name in ("line_length", "symbol_count", "is_header_incomplete")]
    + [(f"{name}_count", "i2") for name in ("password", "repeated_reply", "answered")]
    + [("header", requests.HEADER_FEATURES)],
    align=True,
)


class PayloadFeatures(NamedTuple):
    """Arrays with one row for each flow snapshot."""

    features: np.ndarray  # a column for each of features.PAYLOAD
    subjects: np.ndarray  # PAYLOAD_FINGERPRINTS


class PayloadFeatureExtractor:
    def __init__(self, signatures: Signatures, keywords: Mapping[str, Sequence[str]], capacity: int) -> None:
        service_flags = [
            (number > ENCRYPTED, entry.encrypted, *(entry.name == name for name in FLAGGED_SERVICES))
            for number, entry in enumerate(signatures.services)
        ]
        self._service_flags, self.keywords = np.array(service_flags, _SERVICE), build_keyword_table(keywords)
        # The last element is for connections without payload.
        self._connection_states = np.empty(capacity + 1, _CONNECTION_STATE)
        self._connection_states[-1:] = 0

    def extract_features(
        self, flows: Flows, snapshot_count: int, record_services: np.ndarray, segment_services: np.ndarray
    ) -> PayloadFeatures:
        """Update the connection states from the batch's segments, and return the features of its snapshots."""
        rows, fingerprints = np.empty(snapshot_count, ROW), np.empty(snapshot_count, PAYLOAD_FINGERPRINTS)
        inputs = (
            flows.records,
            flows.payload_segments,
            flows.packets.records,
            flows.packets.frames.data,
            record_services,
            segment_services,
        )
        _extract_features(*inputs, self._service_flags, self.keywords, self._connection_states, rows, fingerprints)
        return PayloadFeatures(rows.view(np.float32).reshape(snapshot_count, len(PAYLOAD)), fingerprints)


@jit_helper(forceinline=True)
def _is_searched(segment: Record, known: bool, encrypted: bool) -> bool:
    """Return whether `segment` is searched for keywords, given its service's flags."""
    return segment.from_originator & (encrypted ^ True) & (known | (segment.ordinal < MAX_IDENTIFICATION_SEGMENTS))


@kernel
def _extract_features(
    flows: Array,
    segments: Array,
    packets: Array,
    data: Array,
    record_services: Array,
    segment_services: Array,
    service_flags: Array,
    keywords: Array,
    connection_states: Array,
    rows: Array,
    fingerprints: Array,
) -> None:
    """Fill `rows` (ROW) and `fingerprints` (PAYLOAD_FINGERPRINTS), which have one element for each snapshot.

    `flows` is FLOW, `segments` is PAYLOAD_SEGMENT, and their service indices are int16. `connection_states` is
    _CONNECTION_STATE [capacity + 1].
    """
    segment_index = snapshot_index = 0
    for record_index in range(len(flows) + 1):
        while segment_index < (
            flows[record_index].preceding_segment_count if record_index < len(flows) else len(segments)
        ):
            upcoming = segments[min(segment_index + 4, len(segments) - 1)]
            prefetch_element(connection_states, upcoming.table_index)
            prefetch_element(data, packets[upcoming.packet].payload_offset)
            segment, service = segments[segment_index], service_flags[segment_services[segment_index]]
            packet, state = packets[segment.packet], connection_states[segment.table_index]
            payload = get_payload(packet, data)
            if segment.is_first:
                clear_record(state)
            if segment.ordinal == 0:
                side = 0 if segment.from_originator else 1
                state.first_sizes[side] = packet.payload_length
            if segment.ordinal < MAX_SEGMENTS_PER_SIDE:
                _add_segment(state, segment, service, packet, payload)
                if _is_searched(segment, service.known, service.encrypted) and packet.protocol == TCP:
                    find_keywords(keywords, payload, state.keyword_masks)
            segment_index += 1
        if record_index < len(flows) and flows[record_index].record_flags & SNAPSHOT:
            state = connection_states[
                flows[record_index].table_index if has_payload(flows[record_index]) else len(connection_states) - 1
            ]
            _fill_row(rows[snapshot_index], state, service_flags[record_services[record_index]])
            fingerprint = fingerprints[snapshot_index]
            fingerprint.content, fingerprint.zone, fingerprint.refused = (
                state.first_request_hash,
                state.names.zone_hash,
                state.error_count > 0,
            )
            snapshot_index += 1


@jit_helper
def _hash_payload(payload: Array, start: int) -> int:
    payload_hash = 0
    for offset in range(start, min(len(payload) - 7, start + 48), 8):
        payload_hash = mix_hash(payload_hash + read_be64(payload, offset))
    return payload_hash


@jit_helper
def _add_segment(state: Record, segment: Record, service: Record, packet: Record, payload: Array) -> None:
    is_icmp = packet.protocol in (ICMP, ICMP6)
    prefix_size = 2 * (packet.protocol == TCP)  # DNS over TCP starts with a length
    if service.dns and segment.from_originator:
        content_hash = dns_names.add_query_name(payload[prefix_size:], packet.payload_length - prefix_size, state.names)
    else:  # an echo starts with a timestamp
        content_hash = _hash_payload(payload, 16 * is_icmp) if is_icmp or segment.from_originator else 0
    if not segment.from_originator:
        if not service.encrypted:
            state.error_count += (
                replies.is_name_error(payload[prefix_size:]) if service.dns else replies.is_error_reply(payload)
            )
        state.mismatch_count += is_icmp and (
            np.int32(content_hash) != state.last_request_hash or packet.payload_length != state.last_request_size
        )
        if state.answered_count < state.request_count:
            state.repeated_reply_count += packet.payload_length == state.last_reply_size
            state.answered_count, state.last_reply_size = state.request_count, packet.payload_length
        return
    if state.request_count:
        state.content_change_count += np.int32(content_hash) != state.last_request_hash
        state.size_change_count += packet.payload_length != state.last_request_size
    else:
        state.first_request_hash = content_hash
        state.is_header_incomplete = service.http
    state.request_count += 1
    state.last_request_hash, state.last_request_size = content_hash, packet.payload_length
    password_hash = 0
    if service.http:
        password_hash = _add_http_request(state, payload, packet.payload_captured < packet.payload_length)
    elif service.ssl and state.request_count == 1:
        requests.parse_client_hello(payload, state.header)
    elif not service.encrypted:
        password_hash = requests.hash_command_password(payload)
    if password_hash:  # it varies in a brute-force attack, and is constant for a polling client
        state.first_request_hash = state.first_request_hash if state.password_count else password_hash
        state.password_count += 1


@jit_helper
def _add_http_request(state: Record, payload: Array, is_truncated: bool) -> int:
    """Update `state` from an HTTP request. Return the hash of its password, or 0."""
    if state.is_header_incomplete and (is_truncated or requests.has_header_terminator(payload)):
        state.is_header_incomplete = False
    line_length, symbol_count = requests.parse_request_line(payload)
    state.line_length, state.symbol_count = max(state.line_length, line_length), max(state.symbol_count, symbol_count)
    header_password_hash = (
        requests.parse_headers(payload, line_length, state.header)
        if line_length and (state.request_count == 1 or state.password_count)
        else 0
    )
    return header_password_hash or requests.hash_form_password(payload, line_length)


@jit_helper(forceinline=True)
def _compute_mean(total: float, count: int) -> float:
    return total / count if count > 0 else -1.0


@jit_helper(forceinline=True)
def _fill_row(row: Record, state: Record, service: Record) -> None:
    row.is_known, row.is_encrypted = service.known, service.encrypted
    row.is_dns, row.is_http, row.is_ssl, row.is_ssh = service.dns, service.http, service.ssl, service.ssh
    row.request_size, row.reply_size = state.first_sizes[0] or -1, state.first_sizes[1] or -1

    row.request_changes = _compute_mean(state.content_change_count, state.request_count - 1)
    row.request_resizes = _compute_mean(state.size_change_count, state.request_count - 1)
    row.error_replies, row.echo_mismatches = state.error_count, state.mismatch_count
    row.line_length, row.line_symbols = state.line_length or -1, state.symbol_count if state.line_length else -1
    row.head_unfinished = state.is_header_incomplete
    row.header_lines, row.false_browser = state.header.line_count - 1.0, state.header.has_spoofed_user_agent - 1.0
    row.has_referer, row.by_address = state.header.has_referer - 1.0, state.header.is_host_address - 1.0
    row.passwords, row.reply_repeats = state.password_count, state.repeated_reply_count
    _fill_name_features(row, state.names)
    row.keywords_web_attack = count_bits(state.keyword_masks[_WEB_ATTACK_INDEX])
    row.keywords_lateral_movement = count_bits(state.keyword_masks[_LATERAL_MOVEMENT_INDEX])


@jit_helper(forceinline=True)
def _fill_name_features(row: Record, sums: Record) -> None:
    count = sums.query_count
    row.name_length, row.label_length = _compute_mean(sums.name_length, count), _compute_mean(sums.label_length, count)
    row.name_labels, row.name_position = (
        _compute_mean(sums.label_count, count),
        _compute_mean(sums.label_position, count),
    )
    row.name_digits, row.name_vowels = (
        _compute_mean(sums.digit_fraction, count),
        _compute_mean(sums.vowel_fraction, count),
    )
    row.name_switches, row.name_consonants = (
        _compute_mean(sums.class_change_fraction, count),
        _compute_mean(sums.consonant_run, count),
    )
    row.rare_queries, row.raw_queries = (
        _compute_mean(sums.rare_type_count, count),
        _compute_mean(sums.raw_type_count, count),
    )
    row.zone_changes = _compute_mean(sums.zone_change_count, count - 1)
    row.truncated_names = _compute_mean(sums.truncated_count, count)
