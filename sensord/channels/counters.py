"""Update the contacts, addresses, sizes and traits of one channel."""

import numpy as np

from sensord.capture.addresses import hash_address, is_same_address
from sensord.capture.records import SECOND
from sensord.channels.records import (
    GAP_BINS,
    LISTED_SERVERS,
    MAX_COUNTED_CONNECTIONS,
    RECENT_CONTACTS,
    RECENT_SIZES,
)
from sensord.flows.records import CONNECTION
from sensord.jit import Record, get_bit_length, jit_helper
from sensord.jit.intrinsics import count_trailing_zeros

MIN_CONTACT_GAP = 1.5  # seconds; closer connections, such as retries and parallel requests, are one contact


@jit_helper
def add_contact(channel: Record, start: int) -> None:
    time, gap = (start - channel.origin_time) / SECOND, np.inf
    channel.connection_count = min(channel.connection_count + 1, 0x7FFFFFFF)
    for index in range(min(channel.contact_count, RECENT_CONTACTS)):
        gap = min(gap, abs(time - channel.contact_times[index]))
    if gap < MIN_CONTACT_GAP:
        return
    if channel.contact_count:
        gap_bin = min(get_bit_length(int(gap)) - 1, GAP_BINS - 1)
        channel.gap_histogram[gap_bin] = min(channel.gap_histogram[gap_bin] + 1, MAX_COUNTED_CONNECTIONS)
    channel.contact_times[channel.contact_count % RECENT_CONTACTS] = time
    channel.contact_count += 1


@jit_helper
def add_server_address(channel: Record, server: Record) -> None:
    """List `server`, and update the majority vote (Boyer and Moore) on the channel's address."""
    is_listed = False
    for index in range(channel.server_count):
        is_listed |= is_same_address(channel.servers[index], server)
    if not is_listed and channel.server_count < LISTED_SERVERS:
        channel.servers[channel.server_count] = server
        channel.server_count += 1
    channel.address_bits |= 1 << (hash_address(server, 0) & 63)
    if not channel.server_votes:
        channel.server = server
    channel.server_votes += 1 if is_same_address(channel.server, server) else -1


@jit_helper
def add_increments(channel: Record, flow: Record, added: Record, new_traits: int) -> None:
    """Add what `flow` has beyond `added` (OPEN_CONNECTION) to `channel`, and update `added`."""
    connection = flow.connection
    for direction in range(2):
        endpoint = connection.sides[connection.originator ^ direction]
        channel.payload_bytes[direction] += endpoint.payload_bytes - added.payload_bytes[direction]
        channel.packets[direction] += endpoint.packets - added.packets[direction]
        added.payload_bytes[direction], added.packets[direction] = endpoint.payload_bytes, endpoint.packets
        if flow.record_flags & CONNECTION:
            channel.recent_bytes[direction, channel.ended_count % RECENT_SIZES] = min(endpoint.payload_bytes, 1 << 30)
    channel.ended_count += flow.record_flags & CONNECTION != 0
    duration = (connection.last - connection.start) / SECOND
    channel.duration_sum += duration - added.duration
    channel.pause_sum += connection.pause_sum - added.pause_sum
    channel.pause_squares += connection.pause_squares - added.pause_squares
    channel.pause_count += connection.pauses - added.pause_count
    channel.turn_count += connection.turns - added.turn_count
    added.duration, added.pause_sum, added.pause_squares = duration, connection.pause_sum, connection.pause_squares
    added.pause_count, added.turn_count = connection.pauses, connection.turns
    new_traits &= ~added.traits
    added.traits |= new_traits
    channel.traits |= new_traits
    if channel.connection_count <= MAX_COUNTED_CONNECTIONS:
        while new_traits:
            channel.trait_counts[count_trailing_zeros(new_traits)] += 1
            new_traits &= new_traits - 1
