"""Merge the alerts of one family and host into an aggregate, and report it when its score reaches a threshold.

This runs for every flagged flow of a flood, so it is compiled. The kernel returns at each state change.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sensord.capture.addresses import hash_address, mix_hash
from sensord.capture.records import SECOND
from sensord.config import Suppression
from sensord.flows import identity, index
from sensord.flows.behaviour import has_failed
from sensord.flows.index import HASH_BITS, NONE
from sensord.incidents import peers, scopes
from sensord.incidents.aggregate_records import (
    AGGREGATE,
    CLOSED,
    ESCALATED,
    HEADER,
    MAX_SAMPLES,
    POLICY,
    count_alert,
    restart_publish_delay,
    update_score,
)
from sensord.incidents.aggregate_records import OPENED as OPENED
from sensord.jit import Array, Record, clear_record, jit_helper, kernel
from sensord.schema.families import get_family

MAX_AGGREGATES = 4096  # about 28 kB each; pages are committed on first use
IDLE_TIMEOUT = 1800 * SECOND
_SCAN_INTERVAL = SECOND  # between checks for idle timeouts and unpublished peers

_STATE = np.dtype(
    [
        (name, "i8")
        for name in (
            "hash_seed",
            "next_row",
            "change_kind",
            "allocated_count",
            "free_count",
            "next_scan_time",
            "scan_cursor",
            "alert_count",
            "dropped_count",
        )
    ]
)


class StateChange(NamedTuple):
    """A view into the table, valid until the generator is resumed."""

    kind: int  # OPENED, ESCALATED or CLOSED
    aggregate_index: int  # reused after the aggregate closes
    network_time: int  # of its latest alert
    aggregate: np.void  # AGGREGATE
    features: np.ndarray  # a row for each sample


class _Table(NamedTuple):
    state: np.ndarray
    buckets: np.ndarray
    headers: np.ndarray
    aggregates: np.ndarray
    features: np.ndarray
    free_indices: np.ndarray  # a stack
    policies: np.ndarray  # by label
    home_networks: np.ndarray
    suppressions: np.ndarray
    scratch: np.ndarray


class AggregateTable:
    def __init__(
        self,
        labels: Sequence[str],
        feature_count: int,
        home_networks: Sequence[str],
        suppressions: Sequence[Suppression],
        digest: bool,
        score_thresholds: Mapping[str, float],
        feature_dtype: type[np.float32 | np.int32] = np.float32,  # the kernel only copies features, as 32-bit words
    ) -> None:
        """With `digest`, unanswered inbound probes share an aggregate. `score_thresholds` replace the families'."""
        self._feature_dtype = feature_dtype
        policies = [
            (
                score_thresholds.get(label, family.score_threshold),
                family.min_duration_seconds * SECOND,
                family.is_keyed_by_target,
                digest and family.group == "probe",
                *family.min_extent,
            )
            for label, family in zip(labels, map(get_family, labels), strict=True)
        ]
        self._table = _Table(
            np.zeros(1, _STATE),
            index.allocate_index(MAX_AGGREGATES),
            np.zeros(MAX_AGGREGATES, HEADER),
            np.empty(MAX_AGGREGATES, AGGREGATE),
            np.empty((MAX_AGGREGATES, MAX_SAMPLES, feature_count), np.float32),
            np.empty(MAX_AGGREGATES, np.int64),
            np.array(policies, POLICY),
            scopes.build_networks(home_networks),
            scopes.build_suppression_rules(suppressions, labels),
            np.empty(identity.SCRATCH_WORDS, np.uint32),
        )
        self._table.state["hash_seed"] = secrets.randbits(63)

    @property
    def table(self) -> _Table:
        """The underlying arrays, for `persistence.py`."""
        return self._table

    def set_scopes(
        self, labels: Sequence[str], home_networks: Sequence[str], suppressions: Sequence[Suppression]
    ) -> None:
        self._table = self._table._replace(
            home_networks=scopes.build_networks(home_networks),
            suppressions=scopes.build_suppression_rules(suppressions, labels),
        )

    @property
    def alert_count(self) -> int:
        """The number of flow snapshots that the model flagged."""
        return int(self._table.state["alert_count"][0])

    @property
    def dropped_count(self) -> int:
        """The number of aggregates that were evicted before they were reported."""
        return int(self._table.state["dropped_count"][0])

    @property
    def suppressed_counts(self) -> list[int]:
        """The number of alerts that each suppression rule matched."""
        return self._table.suppressions["matches"].tolist()

    def add_predictions(
        self,
        flows: np.ndarray,
        snapshot_indices: np.ndarray,
        features: np.ndarray,
        predictions: tuple,
        network_time: int,
    ) -> Iterator[StateChange]:
        """Add the labels and scores of a batch's flow snapshots, and advance the time to `network_time`."""
        table, state = self._table, self._table.state[0]
        state["next_row"] = 0
        while (
            aggregate_index := _add_predictions(
                flows, snapshot_indices, features.view(np.float32), *predictions[:2], network_time, *table
            )
        ) != NONE:
            aggregate = table.aggregates[aggregate_index]
            samples = table.features[aggregate_index, : min(aggregate["alert_count"], MAX_SAMPLES)]
            yield StateChange(
                int(state["change_kind"]),
                aggregate_index,
                int(table.headers[aggregate_index]["network_time"]),
                aggregate,
                samples.view(self._feature_dtype),
            )


@kernel
def _add_predictions(
    flows: Array,
    snapshot_indices: Array,
    features: Array,
    labels: Array,
    scores: Array,
    end_time: int,
    states: Array,
    buckets: Array,
    headers: Array,
    aggregates: Array,
    sample_features: Array,
    free_indices: Array,
    policies: Array,
    home_networks: Array,
    suppressions: Array,
    scratch: Array,
) -> int:
    """Return the index of the next aggregate that changes state, or NONE at the end of the batch.

    `flows` is FLOW [flow_count]. `snapshot_indices` (int64), `labels` (int32) and `scores` (float32) are [n], and
    `features` is float32 [n, feature_count]. The arrays from `states` on are the fields of `_Table`.
    """
    table = _Table(
        states,
        buckets,
        headers,
        aggregates,
        sample_features,
        free_indices,
        policies,
        home_networks,
        suppressions,
        scratch,
    )
    state = states[0]
    while True:
        while state.next_row < len(snapshot_indices) and labels[state.next_row] == 0:
            state.next_row += 1
        row_index = state.next_row
        aggregate_index = _scan_aggregates(
            table, flows[snapshot_indices[row_index]].network_time if row_index < len(snapshot_indices) else end_time
        )
        if aggregate_index != NONE or row_index == len(snapshot_indices):
            return aggregate_index
        flow, label = flows[snapshot_indices[row_index]], np.int64(labels[row_index])
        initiator = flow.connection.initiator
        src, dst, port = flow.addresses[initiator], flow.addresses[1 - initiator], np.int64(flow.ports[1 - initiator])
        if scopes.is_suppressed(suppressions, src, dst, port, label, flow.last, False):
            state.next_row += 1
            continue
        policy = policies[label]
        digest = (
            policy.uses_digest
            and has_failed(flow)
            and not scopes.is_home(home_networks, src)
            and scopes.is_home(home_networks, dst)
        )
        key = compute_aggregate_key(dst if policy.is_keyed_by_target else src, label, digest, state.hash_seed)
        aggregate_index = _find_aggregate(table, key)
        if aggregate_index == NONE:
            aggregate_index = _reserve_index(table)
            if headers[aggregate_index].reported_alert_count:  # report the eviction, then retry this row
                headers[aggregate_index].reported_alert_count, state.change_kind = 0, CLOSED
                return aggregate_index
            aggregate_index = _create_aggregate(table, key, flow, label, digest)
        state.next_row += 1
        state.alert_count += 1
        count_alert(
            aggregates[aggregate_index],
            sample_features[aggregate_index],
            flow,
            features[row_index],
            home_networks,
            scratch,
        )
        aggregates[aggregate_index].score_sum += scores[row_index]
        if peers.add_peer(aggregates[aggregate_index].peers, src if policy.is_keyed_by_target or digest else dst, port):
            headers[aggregate_index].has_unpublished_peer = 1
        if update_score(state, headers[aggregate_index], aggregates[aggregate_index], flow, scores[row_index], policy):
            return aggregate_index


@jit_helper(forceinline=True)
def compute_aggregate_key(key_address: Record, label: int, digest: bool, hash_seed: int) -> int:
    return mix_hash((0 if digest else hash_address(key_address, hash_seed)) + label) | 1


@jit_helper(forceinline=True)
def _find_aggregate(table: _Table, key: int) -> int:
    aggregate_index, row_index = index.probe_next(table.buckets, key & HASH_BITS, key)
    while aggregate_index != NONE and table.headers[aggregate_index].key != key:
        aggregate_index, row_index = index.probe_next(table.buckets, key & HASH_BITS, row_index)
    return aggregate_index


@jit_helper
def _release_aggregate(table: _Table, aggregate_index: int) -> None:
    state = table.state[0]
    index.remove_entry(table.buckets, table.headers[aggregate_index].key & HASH_BITS, aggregate_index)
    table.headers[aggregate_index].key = 0
    table.free_indices[state.free_count] = aggregate_index
    state.free_count += 1


@jit_helper
def _scan_aggregates(table: _Table, network_time: int) -> int:
    """Release idle aggregates. Return the index of a reported one that closes or has a peer to publish, or NONE."""
    state, now = table.state[0], network_time // _SCAN_INTERVAL * _SCAN_INTERVAL
    while now >= state.next_scan_time and state.scan_cursor < state.allocated_count:
        aggregate_index, header = state.scan_cursor, table.headers[state.scan_cursor]
        if (
            header.key
            and header.reported_alert_count
            and header.has_unpublished_peer
            and header.network_time + header.publish_delay <= now
        ):
            restart_publish_delay(header, table.aggregates[aggregate_index], header.publish_delay)
            state.change_kind = ESCALATED
            return aggregate_index
        state.scan_cursor += 1
        if header.key and now - header.network_time > IDLE_TIMEOUT:
            _release_aggregate(table, aggregate_index)
            if header.reported_alert_count:
                header.reported_alert_count, state.change_kind = 0, CLOSED
                return aggregate_index
    if now >= state.next_scan_time:
        state.next_scan_time, state.scan_cursor = now + _SCAN_INTERVAL, 0
    return NONE


@jit_helper
def _reserve_index(table: _Table) -> int:
    """Return the top of the free stack. In a full table, first evict the lowest score of 32 aggregates."""
    state = table.state[0]
    if state.free_count == 0 and state.allocated_count < len(table.headers):
        table.free_indices[0] = state.allocated_count
        state.free_count = 1
        state.allocated_count = state.allocated_count + 1
    elif state.free_count == 0:
        start = mix_hash(state.alert_count) & len(table.headers) - 32
        victim_index = start
        for aggregate_index in range(start, start + 32):
            header, other = table.headers[aggregate_index], table.headers[victim_index]
            if (header.reported_alert_count > 0, header.score) < (other.reported_alert_count > 0, other.score):
                victim_index = aggregate_index
        state.dropped_count += table.headers[victim_index].reported_alert_count == 0
        _release_aggregate(table, victim_index)
    return table.free_indices[state.free_count - 1]


@jit_helper
def _create_aggregate(table: _Table, key: int, flow: Record, label: int, digest: bool) -> int:
    state, initiator = table.state[0], flow.connection.initiator
    state.free_count -= 1
    aggregate_index = table.free_indices[state.free_count]
    header, aggregate = table.headers[aggregate_index], table.aggregates[aggregate_index]
    index.insert_entry(table.buckets, key & HASH_BITS, aggregate_index)
    header.key, header.network_time, header.score = key, flow.network_time, 0.0
    header.has_unpublished_peer = header.publish_delay = header.publish_interval = 0
    clear_record(aggregate)
    aggregate.label, aggregate.is_digest, aggregate.protocol = label, digest, flow.protocol
    aggregate.first_seen, aggregate.first_network_time = flow.connection.start, flow.connection.start + flow.skew
    aggregate.first_src = flow.addresses[initiator]
    aggregate.first_dst = flow.addresses[1 - initiator]
    aggregate.first_port = flow.ports[1 - initiator]
    return aggregate_index
