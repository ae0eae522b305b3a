"""One aggregate: its layout, how an alert is counted in it, and when it is reported."""

import math

import numpy as np

from sensord.capture.addresses import mix_hash
from sensord.capture.records import ADDRESS, SECOND
from sensord.flows import identity
from sensord.flows.behaviour import has_failed
from sensord.incidents import peers, scopes, sketches
from sensord.incidents.matching import is_icmp_error
from sensord.jit import Array, Record, jit_helper
from sensord.schema.family import Extent

MAX_SAMPLES = 16  # flow snapshots retained for each aggregate
SCORE_HALF_LIFE = 1800 * SECOND
ESCALATION_FACTOR = 10  # an aggregate is reported again when its alert count has grown by this factor
EARLY_REPORT_FACTOR = 5  # multiplies the threshold until the family's minimum duration has passed
MIN_FLOOD_RATE = 0.5  # packets per second, on average since the first alert
_FULL_WEIGHT_LOG_ODDS = 3.0  # lower log-odds are scaled down, so that marginal alerts do not accumulate
_MIN_BENIGN_PROBABILITY = 1e-6
DIGEST_PUBLISH_INTERVAL = 3600 * SECOND  # a digest gains sources continuously

OPENED, ESCALATED, CLOSED = range(3)

SAMPLE = np.dtype(
    [("community_id", "u1", 32), ("src", ADDRESS), ("dst", ADDRESS)]
    + [(name, "i8") for name in ("id", "protocol", "src_port", "dst_port", "from_originator")]
)
HEADER = np.dtype(
    [("key", "i8"), ("network_time", "i8"), ("score", "f8"), ("reported_alert_count", "i8")]  # key 0: unused
    # A new peer is published no earlier than `network_time` + `publish_delay`.
    + [(name, "i8") for name in ("has_unpublished_peer", "publish_delay", "publish_interval")]
)
AGGREGATE = np.dtype(
    [
        (name, "i8")
        for name in ("label", "is_digest", "first_seen", "last_seen", "first_network_time", "alert_count", "flow_count")
    ]
    + [
        (name, "i8")
        for name in (
            "new_flow_count",
            "failed_flow_count",
            "protocol",
            "protocols_differ",
            "is_src_home",
            "is_dst_home",
        )
    ]
    + [("score_sum", "f8"), ("first_src", ADDRESS), ("first_dst", ADDRESS), ("first_port", "i8")]
    + [("src", sketches.HOSTS), ("dst", sketches.HOSTS), ("ports", sketches.PORTS), ("samples", SAMPLE, MAX_SAMPLES)]
    + [("flow_bitmap", "u1", sketches.FLOW_BITMAP_BYTES), ("peers", peers.PEERS)]
)
POLICY = np.dtype(
    [("score_threshold", "f8"), ("min_duration", "i8"), ("is_keyed_by_target", "i4"), ("uses_digest", "i4")]
    + [(f"min_{name}", "i8") for name in Extent._fields]
)


@jit_helper
def count_alert(
    aggregate: Record, sample_features: Array, flow: Record, features: Array, home_networks: Array, scratch: Array
) -> None:
    """Add `flow` to `aggregate`. If it is sampled, copy its `features` to a row of `sample_features`."""
    connection, initiator = flow.connection, flow.connection.initiator
    src, dst = flow.addresses[initiator], flow.addresses[1 - initiator]
    aggregate.alert_count += 1
    aggregate.first_seen = min(aggregate.first_seen, connection.start)
    aggregate.last_seen = max(aggregate.last_seen, connection.last)
    aggregate.protocols_differ |= aggregate.protocol != flow.protocol
    sketches.add_host(aggregate.src, src)
    sketches.add_host(aggregate.dst, dst)
    sketches.add_port(aggregate.ports, np.int64(flow.ports[1 - initiator]))

    connection_id, sample_index = identity.get_connection_id(flow), aggregate.alert_count - 1
    if sketches.add_flow(aggregate.flow_bitmap, connection_id, connection.snapshot_count == 1):
        aggregate.flow_count += 1
        aggregate.new_flow_count += connection.snapshot_count == 1
        aggregate.failed_flow_count += has_failed(flow)
    if sample_index >= MAX_SAMPLES:  # deterministic reservoir sampling
        sample_index = (mix_hash(aggregate.alert_count) & 0x3FFFFFFFFFFFFFFF) % aggregate.alert_count
    if sample_index < MAX_SAMPLES:
        stored_sample = aggregate.samples[sample_index]
        stored_sample.id = connection_id
        stored_sample.protocol = flow.protocol
        stored_sample.from_originator = initiator == connection.originator
        stored_sample.src = src
        stored_sample.dst = dst
        stored_sample.src_port = flow.ports[initiator]
        stored_sample.dst_port = flow.ports[1 - initiator]
        aggregate.is_src_home = scopes.is_home(home_networks, aggregate.src.heavy_hitter)
        aggregate.is_dst_home = scopes.is_home(home_networks, aggregate.dst.heavy_hitter)
        identity.write_community_id(flow, scratch, stored_sample.community_id)
        for column in range(len(features)):
            sample_features[sample_index, column] = features[column]


@jit_helper(forceinline=True)
def _has_min_extent(aggregate: Record, flow: Record, policy: Record) -> bool:
    packet_count = aggregate.flow_count - 1 + flow.connection.sides[flow.connection.initiator].packets
    duration = (flow.network_time - aggregate.first_network_time) / SECOND
    is_flood = policy.is_keyed_by_target and policy.min_packet_count > 0
    is_tunnel = not is_flood and policy.min_packet_count > 0
    min_rate = max(policy.min_packet_rate, is_flood * MIN_FLOOD_RATE)
    return (
        aggregate.dst.count >= policy.min_target_count
        and aggregate.ports.count >= policy.min_port_count
        and packet_count >= max(policy.min_packet_count, duration * min_rate)
        and not (is_tunnel and is_icmp_error(flow.protocol, flow.ports[flow.connection.initiator]))
    )


@jit_helper(forceinline=True)
def update_score(state: Record, header: Record, aggregate: Record, flow: Record, score: float, policy: Record) -> bool:
    """Decay the aggregate's score and add the log-odds of `score`. Return whether its state changes."""
    network_time = flow.network_time
    log_odds = math.log(score / max(1 - score, _MIN_BENIGN_PROBABILITY)) if score > 0.5 else 0.0
    header.score = header.score * 0.5 ** ((network_time - header.network_time) / SCORE_HALF_LIFE) + log_odds * min(
        log_odds / _FULL_WEIGHT_LOG_ODDS, 1
    )
    header.publish_delay -= network_time - header.network_time
    header.network_time = network_time
    threshold = policy.score_threshold * (
        EARLY_REPORT_FACTOR if network_time - aggregate.first_network_time < policy.min_duration else 1
    )
    if not header.reported_alert_count:
        if header.score < threshold or not _has_min_extent(aggregate, flow, policy):
            return False
        restart_publish_delay(header, aggregate, 0)
        state.change_kind, header.reported_alert_count = OPENED, aggregate.alert_count
        return True
    if header.has_unpublished_peer and header.publish_delay <= 0:
        restart_publish_delay(header, aggregate, 0)
    elif aggregate.alert_count < ESCALATION_FACTOR * header.reported_alert_count:
        return False
    if aggregate.alert_count >= ESCALATION_FACTOR * header.reported_alert_count:
        header.reported_alert_count = aggregate.alert_count
    state.change_kind, header.has_unpublished_peer = ESCALATED, 0
    return True


@jit_helper
def restart_publish_delay(header: Record, aggregate: Record, publish_offset: int) -> None:
    """Record a revision that lists the aggregate's peers, at `publish_offset` after `header.network_time`."""
    interval = peers.compute_publish_interval(header.publish_interval, publish_offset - header.publish_delay)
    header.publish_interval = DIGEST_PUBLISH_INTERVAL if aggregate.is_digest else interval
    header.has_unpublished_peer, header.publish_delay = 0, publish_offset + header.publish_interval
