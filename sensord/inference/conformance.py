"""Measure the conformance of flows to the active profiles: validate each segment, then aggregate by flow."""

import numpy as np

from sensord.capture.records import SECOND
from sensord.flows.records import Flows, prefetch_connection
from sensord.inference.clustering import OTHER_PORT_SIMILARITY, PREFIX_BYTES
from sensord.inference.grammar import VALIDATION_RESULT, ViolationType
from sensord.inference.online import LearnedProtocol
from sensord.inference.sampling import CHANNEL_COUNT, Segments
from sensord.inference.text_detection import is_text_message
from sensord.inference.validation import ProfileValidator
from sensord.jit import Array, Record, jit_helper, kernel, prefetch_element
from sensord.payload.services import has_payload

CONTINUATION_TIMEOUT = SECOND // 4  # the time allowed for the rest of a truncated message to arrive

# `profile` is the profile id; if it is 0, all fields are 0. `keywords` is the mean keyword count per message.
# `likelihood` is the mean over each direction's first message, in bits per byte. `broken` counts the violations since
# the flow's previous record, and `validation` describes the first of them.
CONFORMANCE = np.dtype(
    [("profile", "i4"), ("broken", "i4"), ("keywords", "f4"), ("likelihood", "f4"), ("validation", VALIDATION_RESULT)],
    align=True,
)
_SEGMENT_RESULT = np.dtype(
    [
        *[
            ("network_time", "i8"),
            ("validation", VALIDATION_RESULT),
            ("message", "i4"),
            ("profile", "i4"),
            ("likelihood", "f4"),
        ],
        *[(name, "?") for name in ("to_server", "is_tcp", "intact", "strict")],
    ],
    align=True,
)
_PROTOCOL = np.dtype([(name, "i4") for name in ("profile_id", "is_tcp", "is_text", "is_established")])
_FLOW_STATE = np.dtype(
    [
        *[("sums", CONFORMANCE), ("truncation_time", "i8"), ("messages", "i4"), ("scored_count", "i4")],
        ("split_state", "u1", 2),  # by direction: 1 after a truncated message, 2 if it may continue unreported
    ],
    align=True,
)


class ProfileMatcher:
    """Assigns each segment to the most similar active protocol, if any, and validates it."""

    def __init__(self, protocols: list[LearnedProtocol]) -> None:
        self._validator = ProfileValidator(*(protocol.profile for protocol in protocols))
        self._histograms = np.column_stack([protocol.histogram for protocol in protocols])
        self._protocols = np.array(
            [
                (protocol.profile_id, protocol.category.is_tcp, protocol.category.is_text, protocol.is_established)
                for protocol in protocols
            ],
            _PROTOCOL,
        )
        self._channel_masks = np.zeros(CHANNEL_COUNT, np.uint32)  # a bit for each protocol
        for index, protocol in enumerate(protocols):
            self._channel_masks[list(protocol.channels)] |= 1 << index

    def match_segments(self, segments: Segments) -> np.ndarray:
        results, protocol_indices = np.zeros(len(segments), _SEGMENT_RESULT), np.full(len(segments), -1)
        _assign_protocols(
            segments.records,
            segments.data,
            self._histograms,
            self._protocols,
            self._channel_masks,
            protocol_indices,
            results,
        )
        matched_indices = np.flatnonzero(protocol_indices >= 0)
        results, protocol_indices, segments = (
            results[matched_indices],
            protocol_indices[matched_indices],
            segments[matched_indices],
        )
        if len(matched_indices):
            messages, first_indices = segments.to_messages(), np.flatnonzero(segments.records["first"])
            results["validation"] = self._validator.validate_payloads(messages, protocol_indices)
            if len(first_indices):
                results["likelihood"][first_indices] = self._validator.compute_likelihoods(
                    messages.select_messages(first_indices), protocol_indices[first_indices]
                )
        return results


@kernel(boundscheck=True)
def _assign_protocols(
    segments: Array,
    data: Array,
    histograms: Array,
    protocols: Array,
    channel_masks: Array,
    protocol_indices: Array,
    results: Array,
) -> None:
    """Select the most similar protocol on each segment's channel, or a highly similar one on another channel.

    Inputs: `segments` (SEGMENT [n]), `data` (uint8), `histograms` (float32 [bin_count, protocol_count]), `protocols`
    (_PROTOCOL) and `channel_masks` (uint32 [CHANNEL_COUNT]). Outputs: `protocol_indices` (int64 [n], unchanged without
    a match) and `results` (_SEGMENT_RESULT [n]).
    """
    for index in range(len(segments)):
        prefetch_element(data, segments[min(index + 8, len(segments) - 1)].start)
        segment, result, best_score = segments[index], results[index], OTHER_PORT_SIMILARITY
        payload = data[segment.start : segment.start + segment.size]
        is_text = is_text_message(payload)
        for candidate in range(len(protocols)):
            protocol, similarity, nonzero_count = protocols[candidate], 0.0, 1
            if protocol.is_tcp != segment.channel >> 16 or protocol.is_text > is_text or not len(payload):
                continue
            for offset in range(min(PREFIX_BYTES, len(payload))):
                similarity += histograms[256 * offset + payload[offset], candidate]
                nonzero_count += payload[offset] > 0
            is_same_channel = int(channel_masks[segment.channel]) >> candidate & 1
            score = similarity / np.sqrt(nonzero_count) + is_same_channel * (1 + 0.5 * (protocol.is_text == is_text))
            if score >= best_score:
                best_score, protocol_indices[index] = score, candidate
                result.profile, result.strict = protocol.profile_id, is_same_channel and protocol.is_established
        result.network_time, result.message, result.to_server = segment.network_time, segment.message, segment.to_server
        result.is_tcp, result.intact = segment.channel >> 16, segment.intact


class ConformanceTracker:
    def __init__(self, capacity: int) -> None:
        self._flow_states = np.zeros(capacity, _FLOW_STATE)
        # A separate array, so that only flows with a profile touch the pages of `_flow_states`.
        self._in_use = np.zeros(capacity, bool)
        self._has_results = False

    def update_flows(self, flows: Flows, results: list[np.ndarray]) -> np.ndarray:
        conformance, all_results = (
            np.zeros(len(flows.records), CONFORMANCE),
            np.concatenate([np.empty(0, _SEGMENT_RESULT), *results], dtype=_SEGMENT_RESULT),
        )
        self._has_results |= len(all_results) > 0
        if self._has_results:
            _aggregate_by_flow(
                flows.records, flows.payload_segments, all_results, self._flow_states, self._in_use, conformance
            )
        return conformance


@kernel
def _aggregate_by_flow(
    flows: Array, messages: Array, results: Array, flow_states: Array, in_use: Array, conformance: Array
) -> None:
    """Add `results` (_SEGMENT_RESULT) to `flow_states`, and fill `conformance` (CONFORMANCE [len(flows)]).

    `flows` is FLOW and `messages` is PAYLOAD_SEGMENT. `flow_states` (_FLOW_STATE) and `in_use` (bool) are indexed like
    the flow table.
    """
    segment_index = result_index = 0
    for record_index in range(len(flows) + 1):  # table indices are reused, so the order matters
        if record_index + 8 < len(flows):
            prefetch_connection(flows[record_index + 8])
        while segment_index < (
            flows[record_index].preceding_segment_count if record_index < len(flows) else len(messages)
        ):
            table_index = messages[segment_index].table_index
            prefetch_element(in_use, messages[min(segment_index + 16, len(messages) - 1)].table_index)
            in_use[table_index] &= not messages[segment_index].is_first
            if result_index < len(results) and results[result_index].message == segment_index:
                _add_segment_result(flow_states[table_index], results[result_index], not in_use[table_index])
                in_use[table_index] = True
                result_index += 1
            segment_index += 1
        if record_index < len(flows) and in_use[flows[record_index].table_index] and has_payload(flows[record_index]):
            _write_conformance(
                flow_states[flows[record_index].table_index], flows[record_index], conformance, record_index
            )


@jit_helper
def _add_segment_result(state: Record, result: Record, is_first: bool) -> None:
    sums, validation, direction = state.sums, result.validation, int(result.to_server)
    if is_first:
        sums.broken = state.messages = state.scored_count = state.truncation_time = state.split_state[
            0
        ] = state.split_state[1] = 0
        sums.keywords = sums.likelihood = 0
    state.messages += 1
    state.scored_count += result.likelihood != 0
    sums.keywords += validation.keywords
    sums.likelihood += result.likelihood
    # Over TCP, a truncated message can continue in the next segment, which is then not a separate message.
    is_continuation = state.split_state[direction] > 0 and (
        validation.violation_type != ViolationType.NONE.value or validation.type < 0
    )
    if is_continuation and state.split_state[direction] == 1:
        sums.broken = max(sums.broken - 1, 0)
    state.split_state[direction], state.split_state[1 - direction], state.truncation_time = 2 * is_continuation, 0, 0
    if not sums.broken:
        sums.profile, sums.validation = result.profile, validation
    if (
        validation.violation_type != ViolationType.NONE.value
        and result.strict
        and result.intact
        and not is_continuation
    ):
        sums.broken += 1
        if result.is_tcp and validation.unfinished:
            state.split_state[direction], state.truncation_time = 1, result.network_time
    elif result.is_tcp and validation.unfinished:
        state.split_state[direction] = 2


@jit_helper
def _write_conformance(state: Record, flow: Record, conformance: Array, record_index: int) -> None:
    conformance[record_index] = state.sums
    conformance[record_index].keywords /= state.messages
    conformance[record_index].likelihood /= max(state.scored_count, 1)
    if flow.connection.open and flow.network_time < state.truncation_time + CONTINUATION_TIMEOUT:
        conformance[record_index].broken = 0
    else:
        state.sums.broken = 0
