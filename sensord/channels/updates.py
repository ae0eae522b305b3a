"""The kernel that adds flow records, with the events of their connections, to channels and hosts.

A connection is added when it ends or, if it is long, in increments at its snapshots. All state changes in the order of
the flow records, and a record sees only events that precede it, so results do not depend on the batch size.
"""

import math
from typing import NamedTuple

import numpy as np

from sensord.capture.addresses import hash_address, is_ipv4, is_multicast, is_private, mix_hash
from sensord.capture.records import SECOND, TCP, UDP
from sensord.channels import names, traits
from sensord.channels.counters import add_contact, add_increments, add_server_address
from sensord.channels.events import NEVER, EventRing, get_event, get_text_start
from sensord.channels.keyed import KeyedTable, assign_row, find_row, reserve_row
from sensord.channels.names import NameTables, find_registered_domain, hash_name
from sensord.channels.observations import apply_answers, copy_name, get_flow_traits, merge_events, take_event
from sensord.channels.records import (
    LOOKUP_CHANNEL,
)
from sensord.channels.tokens import copy_tokens
from sensord.flows.identity import get_connection_id
from sensord.flows.index import NONE
from sensord.flows.records import CONNECTION, prefetch_connection
from sensord.jit import Array, Record, clear_record, count_bits, get_bit_length, jit_helper, kernel

HOUR = 3600 * SECOND
LONG_CONNECTION = 20 * SECOND  # from this age, a connection is added at its snapshots
RETENTION_PER_CONTACT, MAX_RETENTION = 6 * HOUR, 7 * 24 * HOUR
POPULAR_RETENTION_DIVISOR = 32
MAX_FAILED_SERVERS = 256  # a host with more recent ones is scanning, and its failures open no channel
_DNS_PORT, _NTP_PORT = 53, 123
_RESCORED_TRAITS = (
    traits.EXECUTABLE | traits.POST | traits.SELF_SIGNED | traits.FTP_UPLOAD | traits.MAIL_SENT | traits.SHELL_OUTPUT
)


class ChannelState(NamedTuple):
    channels: KeyedTable
    hosts: KeyedTable
    open_connections: KeyedTable
    events: EventRing
    answers: EventRing
    channel_counts: np.ndarray  # int32: a count-min sketch of the channels with each `server_key` and `pair_key`
    first_failures: np.ndarray  # int32 [2**n]: a direct-mapped set of the hashes of clients; see `_is_admitted`
    observations: np.ndarray  # OBSERVATION [1]: scratch space
    increments: np.ndarray  # OPEN_CONNECTION [1]: scratch space


@kernel
def add_flow_records(
    state: ChannelState,
    tables: NameTables,
    flows: Array,
    services: Array,
    service_traits: Array,
    start: int,
    due: Array,
) -> tuple[int, int]:
    """Add `flows[start:]` (FLOW), and copy each channel that is due for scoring to `due` (CHANNEL), until it is full.

    `services` (int16, parallel to `flows`) indexes `service_traits` (int64). Return the index of the next flow record
    and the number of copies.
    """
    due_count = 0
    for index in range(start, len(flows)):
        if due_count == len(due):
            return index, due_count
        prefetch_connection(flows[min(index + 4, len(flows) - 1)])
        flow, service = flows[index], service_traits[services[index]]
        is_ready = flow.record_flags & CONNECTION or flow.connection.last - flow.connection.start >= LONG_CONNECTION
        if not is_ready or flow.protocol not in (TCP, UDP) or service == traits.IGNORED_SERVICE:
            continue
        side = flow.connection.originator
        client, server = flow.addresses[side], flow.addresses[1 - side]
        is_broadcast = flow.protocol == UDP and is_ipv4(server) and server.low & 255 == 255
        if is_multicast(server) or is_broadcast or (is_private(server) and not is_private(client)):
            continue
        if flow.protocol == UDP and flow.ports[1 - side] == _NTP_PORT:  # old logs leave its service unset
            continue
        if service == traits.NAME_SERVICE or (flow.protocol == UDP and flow.ports[1 - side] == _DNS_PORT):
            row = _add_lookups(state, tables, flow)
        else:
            row = _add_connection(state, tables, flow, service)
        if row != NONE:
            channel = state.channels.rows[row]
            level = _compute_level(channel)
            channel.has_news = not level or (
                level == channel.scored_level and flow.network_time - channel.scored_time < HOUR
            )
            if not channel.has_news:
                channel.scored_level, channel.scored_time = level, flow.network_time
                due[due_count] = channel
                due_count += 1
    return len(flows), due_count


@jit_helper(forceinline=True)
def _compute_level(channel: Record) -> int:
    """Return a number that grows when the contacts, heartbeats or uploaded megabytes double, or a key trait appears.

    It is 0 for one failed contact, which is not worth scoring.
    """
    count = channel.connection_count if channel.kind == LOOKUP_CHANNEL else channel.contact_count
    if count == 1 and channel.traits & traits.FAILED and not channel.payload_bytes[1]:
        return 0
    level = get_bit_length(count) + get_bit_length(channel.pause_count >> 3)
    return level + get_bit_length(channel.payload_bytes[0] >> 20) + count_bits(channel.traits & _RESCORED_TRAITS)


@jit_helper
def _copy_sample(channel: Record, text: Array, start: int, length: int) -> None:
    channel.sample_length = length
    for index in range(length):
        channel.sample[index] = text[start + index]


@jit_helper(forceinline=True)
def _open_host(hosts: KeyedTable, client: Record, time: int, may_create: bool) -> int:
    """Return the row of `client` in `hosts`, with its counts decayed to `time`, or NONE."""
    key = hash_address(client, 0)
    row = find_row(hosts, key)
    is_new = row == NONE
    if is_new:
        row = reserve_row(hosts, time) if may_create else NONE
        if row == NONE:
            return NONE
        assign_row(hosts, row, key)
    host = hosts.rows[row]
    host.expiry = time if is_new else time + HOUR
    if time - host.decay_time > 10 * SECOND:
        factor = math.exp((host.decay_time - time) / HOUR)
        host.generated_names *= factor
        host.lookups *= factor
        host.unnamed_servers *= factor
        host.failed_servers *= factor
        host.decay_time = time
    return row


@jit_helper(forceinline=True)
def add_to_sketch(counts: Array, key: int, increment: int) -> int:
    """Add `increment` to the count of `key` in the sketch `counts` (int32), and return the count."""
    first, second = key & len(counts) - 1, key >> 32 & len(counts) - 1
    counts[first] += increment
    counts[second] += increment
    return min(counts[first], counts[second])


@jit_helper
def _create_channel(state: ChannelState, flow: Record, key: int, server_key: int) -> int:
    """Return a new row, or NONE. Only a connection with an answer may evict a channel that has not expired."""
    has_answer = flow.connection.sides[1 - flow.connection.originator].payload_bytes > 0
    row = reserve_row(state.channels, NEVER if has_answer else flow.network_time)
    if row == NONE:
        return NONE
    channel, side = state.channels.rows[row], flow.connection.originator
    if channel.key:
        add_to_sketch(state.channel_counts, channel.server_key, -1)
        add_to_sketch(state.channel_counts, channel.pair_key, -1)
    assign_row(state.channels, row, key)
    channel.client, channel.server = flow.addresses[side], flow.addresses[1 - side]
    channel.client_port, channel.port, channel.protocol = flow.ports[side], flow.ports[1 - side], flow.protocol
    channel.is_client_private, channel.is_server_private = is_private(channel.client), is_private(channel.server)
    channel.server_key, channel.pair_key = server_key, hash_address(channel.server, hash_address(channel.client, 0))
    channel.first_time = channel.origin_time = flow.connection.start
    channel.connection_id = get_connection_id(flow)
    for measure in range(traits.MEASURE_COUNT):
        channel.measures[measure] = -1
    add_to_sketch(state.channel_counts, channel.server_key, 1)
    add_to_sketch(state.channel_counts, channel.pair_key, 1)
    return row


@jit_helper(forceinline=True)
def _open_server_channel(state: ChannelState, tables: NameTables, flow: Record, host: Record) -> int:
    """Return the row of the channel to the server that `state.observations[0]` names, created if need be, or NONE."""
    observation, side = state.observations[0], flow.connection.originator
    server, length = flow.addresses[1 - side], observation.name_length
    domain_start, suffix_flags = find_registered_domain(tables.suffixes, observation.name, 0, length)
    domain_hash = hash_name(observation.name, domain_start, length)
    identity = domain_hash if suffix_flags else hash_address(server, 0)
    server_key = mix_hash(identity + (np.int64(flow.ports[1 - side]) << 8 | flow.protocol))
    key = mix_hash(server_key ^ host.key)
    row = find_row(state.channels, key)
    if row != NONE:
        return row
    has_failed = observation.traits & traits.FAILED != 0
    host.failed_servers += has_failed
    host.unnamed_servers += not suffix_flags and not is_private(server)
    if has_failed and host.failed_servers > MAX_FAILED_SERVERS:
        return NONE
    row = _create_channel(state, flow, key, server_key)
    if row != NONE:
        channel = state.channels.rows[row]
        copy_name(channel, observation.name, 0, length)
        if suffix_flags:
            channel.domain_offset, channel.suffix_flags = domain_start, suffix_flags
            channel.domain_flags = names.find_flags(tables.domains, domain_hash)
            channel.name_score = names.score_label(tables.weights, observation.name, domain_start, length)
    return row


@jit_helper(forceinline=True)
def _compute_retention(channel: Record) -> int:
    """Return how long after its last update `channel` outranks a new one in a full table."""
    is_answered = channel.packets[1] > 0 and channel.payload_bytes[0] > 0
    contact_count = channel.contact_count - 1 + is_answered + channel.pause_count // 8
    retention = min(min(contact_count, 1 << 10) * RETENTION_PER_CONTACT, MAX_RETENTION)
    return retention // POPULAR_RETENTION_DIVISOR if channel.domain_flags & names.IN_TOP_LIST else retention


@jit_helper(forceinline=True)
def _update_context(counts: Array, channel: Record, host: Record, flow: Record) -> None:
    time = flow.network_time
    channel.first_time = min(channel.first_time, flow.connection.start)
    channel.last_time, channel.update_time = max(channel.last_time, flow.connection.last), time
    channel.expiry = time + _compute_retention(channel)
    channel.client_count = add_to_sketch(counts, channel.server_key, 0)
    channel.port_count = add_to_sketch(counts, channel.pair_key, 0)
    has_download = host.download_time != 0 and host.download_channel != channel.key
    channel.download_age = abs(channel.first_time - host.download_time) / SECOND if has_download else -1
    lookup_time = host.address_lookup_time
    channel.address_lookup_age = abs(channel.first_time - lookup_time) / SECOND if lookup_time else -1
    channel.generated_names, channel.lookups = host.generated_names, host.lookups
    channel.unnamed_servers, channel.failed_servers = host.unnamed_servers, host.failed_servers


@jit_helper(forceinline=True)
def _is_admitted(state: ChannelState, client: Record) -> bool:
    """Return whether to add a failed connection of `client`.

    Once the table of hosts is full, a new client's first failure is only noted, so forged sources evict nothing.
    """
    if state.hosts.counters[0].row_count < len(state.hosts.rows):
        return True
    key = hash_address(client, 0)
    slot, fingerprint = key >> 8 & len(state.first_failures) - 1, np.int32(key >> 32)
    is_repeated, state.first_failures[slot] = state.first_failures[slot] == fingerprint, fingerprint
    return is_repeated or find_row(state.hosts, key) != NONE


@jit_helper(forceinline=True)
def _add_connection(state: ChannelState, tables: NameTables, flow: Record, service: int) -> int:
    """Add a TCP or UDP flow record to its channel. Return the channel's row, or NONE."""
    connection, observation, added = flow.connection, state.observations[0], state.increments[0]
    client, server = flow.addresses[connection.originator], flow.addresses[1 - connection.originator]
    has_ended, flow_traits = flow.record_flags & CONNECTION != 0, get_flow_traits(flow)
    has_payload = connection.sides[0].payload_bytes + connection.sides[1].payload_bytes > 0
    if not has_payload and flow_traits & traits.MIDSTREAM:
        return NONE
    if flow_traits & traits.FAILED and not _is_admitted(state, client):
        return NONE
    is_established = has_payload and connection.sides[0].packets > 0 and connection.sides[1].packets > 0
    host_row = _open_host(state.hosts, client, flow.network_time, is_established or is_private(client))
    if host_row == NONE:
        return NONE
    host = state.hosts.rows[host_row]
    merge_events(state.events, flow, observation)
    observation.traits |= flow_traits | (service if has_payload else 0)

    connection_id, open_row = get_connection_id(flow), NONE
    if connection.last - connection.start >= LONG_CONNECTION:
        open_row = find_row(state.open_connections, connection_id)
    if open_row != NONE:
        added = state.open_connections.rows[open_row]
        row = find_row(state.channels, added.channel_key)
    else:
        clear_record(added)
        if not has_ended:
            has_events = observation.traits & (traits.HTTP | traits.TLS | traits.PROXIED) != 0
            if (
                service & (traits.WEB_SERVICE | traits.TLS_SERVICE)
                and not has_events
                and not flow_traits & traits.MIDSTREAM
            ):
                return NONE  # its name is still to come
            open_row = reserve_row(state.open_connections, flow.network_time)
            if open_row == NONE:
                return NONE
            assign_row(state.open_connections, open_row, connection_id)
            added = state.open_connections.rows[open_row]
        apply_answers(state.answers, tables.suffixes, server, connection.start, observation)
        row = _open_server_channel(state, tables, flow, host)
        if row != NONE:
            added.channel_key = state.channels.rows[row].key
            add_contact(state.channels.rows[row], connection.start)
            add_server_address(state.channels.rows[row], server)
    added.expiry = 0 if has_ended else flow.network_time + HOUR
    if row == NONE:
        return NONE

    channel = state.channels.rows[row]
    if observation.sample_length and (not channel.sample_length or observation.traits & traits.EXECUTABLE):
        _copy_sample(channel, state.events.text, observation.sample_start, observation.sample_length)
    channel.request_count += observation.request_count
    copy_tokens(channel, observation)
    for measure in range(traits.MEASURE_COUNT):
        channel.measures[measure] = max(channel.measures[measure], observation.measures[measure])
    add_increments(channel, flow, added, observation.traits)
    _update_context(state.channel_counts, channel, host, flow)
    if observation.traits & (traits.EXECUTABLE | traits.RAW_EXECUTABLE) and not channel.domain_flags:
        host.download_time, host.download_channel = connection.start, channel.key
    if channel.domain_flags & names.ADDRESS_LOOKUP:
        host.address_lookup_time = connection.start
    return row


@jit_helper(forceinline=True)
def _add_lookups(state: ChannelState, tables: NameTables, flow: Record) -> int:
    """Add the non-existent domains of a DNS flow to its host's LOOKUP_CHANNEL. Return the channel's row, or NONE."""
    ring, client, row = state.events, flow.addresses[flow.connection.originator], NONE
    sequence, newer = take_event(ring, flow, 0)
    host_row = _open_host(state.hosts, client, flow.network_time, sequence != 0 or is_private(client))
    if host_row == NONE:
        return NONE
    host = state.hosts.rows[host_row]
    if flow.record_flags & CONNECTION:
        host.lookups += flow.connection.sides[flow.connection.originator].packets
    while sequence:
        event = get_event(ring, sequence)
        start, length = get_text_start(ring, event), np.int64(event.name_length)
        sequence, newer = take_event(ring, flow, newer)
        if start < 0 or not event.traits & traits.FAILED_LOOKUP:
            continue
        key = mix_hash(host.key + flow.connection.start // (24 * HOUR))  # one per day, so that typos do not add up
        row = find_row(state.channels, key)
        if row == NONE:
            row = _create_channel(state, flow, key, key)
        if row == NONE:
            return NONE
        channel = state.channels.rows[row]
        channel.kind, channel.traits = LOOKUP_CHANNEL, traits.FAILED_LOOKUP
        add_contact(channel, event.time)
        add_server_address(channel, flow.addresses[1 - flow.connection.originator])
        bit = hash_name(ring.text, start, start + length) >> 8 & 255
        if not channel.name_bits[bit >> 6] >> (bit & 63) & 1:
            channel.name_bits[bit >> 6] |= 1 << (bit & 63)
            score = names.score_label(tables.weights, ring.text, start, start + length)
            channel.name_score += min(max(score, -8.0), 8.0)
            host.generated_names += score > 0
            _copy_sample(channel, ring.text, start, length)
        _update_context(state.channel_counts, channel, host, flow)
    return row


@kernel
def rebuild_sketch(channels: Array, counts: Array) -> None:
    """Count each of `channels` (CHANNEL) in the empty sketch `counts` (int32)."""
    for channel in channels:
        add_to_sketch(counts, channel.server_key, 1)
        add_to_sketch(counts, channel.pair_key, 1)
