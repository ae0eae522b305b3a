"""The rows of the channel, host and open-connection tables. Times are in microseconds by default."""

from typing import Any

import numpy as np

from sensord.capture.records import ADDRESS
from sensord.channels.events import MAX_NAME_BYTES, MAX_SAMPLE_BYTES
from sensord.channels.tokens import TOKEN_COUNT
from sensord.channels.traits import MEASURE_COUNT, TRAIT_COUNT

RECENT_CONTACTS, RECENT_SIZES = 24, 8
LISTED_SERVERS = 4
GAP_BINS = 16  # bin i counts gaps of 2**i to 2**(i + 1) seconds; the last has no upper limit
SERVER_CHANNEL, LOOKUP_CHANNEL = range(2)  # a host has one LOOKUP_CHANNEL, for its queries for non-existent domains


def _build_dtype(**fields: Any) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


CHANNEL = _build_dtype(
    key="i8",
    expiry="i8",
    server_key="i8",  # the hash of the registered domain or the address, and the port
    pair_key="i8",  # the hash of the client and the first server address
    client=ADDRESS,
    server=ADDRESS,  # the majority address of its connections, if there is one
    servers=(ADDRESS, LISTED_SERVERS),  # the first distinct ones
    first_time="i8",
    last_time="i8",
    origin_time="i8",  # the start of the first connection that was added
    update_time="i8",  # the network time of the last update
    scored_time="i8",
    connection_id="i8",  # of the first connection
    traits="i8",
    payload_bytes=("i8", 2),  # of the client, and of the server
    packets=("i8", 2),
    address_bits="i8",  # a bit for the hash of each server address
    name_bits=("i8", 4),  # of a LOOKUP_CHANNEL: a bit for the hash of each name
    pause_sum="f8",  # seconds, like the next two
    pause_squares="f8",
    duration_sum="f8",
    pause_count="i4",  # pauses between bursts of payload within a connection: its heartbeats
    turn_count="i4",
    connection_count="i4",
    contact_count="i4",
    request_count="i4",
    server_votes="i4",
    name_score="f4",  # log-odds that the domain is generated; for a LOOKUP_CHANNEL, the sum over distinct names
    # The context at the last update
    client_count="i4",  # of the server at this site
    port_count="i4",  # channels between the client and the server address
    download_age="f4",  # seconds since the host's last executable from another unpopular server, or -1
    address_lookup_age="f4",  # seconds since the host asked a service for its public address, or -1
    generated_names="f4",  # this and the next three are HOST's
    lookups="f4",
    unnamed_servers="f4",
    failed_servers="f4",
    contact_times=("f4", RECENT_CONTACTS),  # a ring, in seconds since `origin_time`
    recent_bytes=("i4", (2, RECENT_SIZES)),  # rings of the payload sizes of the last ended connections
    ended_count="i4",
    tokens=("u4", TOKEN_COUNT),  # of the last connection that had each
    trait_counts=("u2", TRAIT_COUNT),  # among the first MAX_COUNTED_CONNECTIONS
    gap_histogram=("u2", GAP_BINS),
    measures=("i2", MEASURE_COUNT),
    port="u2",
    client_port="u2",  # of the first connection
    protocol="u1",
    kind="u1",
    suffix_flags="u1",
    domain_flags="u1",
    server_count="u1",  # in `servers`
    scored_level="u1",  # see `updates._compute_level`
    has_news="?",  # it was updated after it was last scored
    is_client_private="?",
    is_server_private="?",
    name_length="u1",
    domain_offset="u1",  # of the registered domain in `name`
    sample_length="u1",
    name=("u1", MAX_NAME_BYTES),
    sample=("u1", MAX_SAMPLE_BYTES),  # a URL's path, a JA3 hash, or the last name of a LOOKUP_CHANNEL
)
MAX_COUNTED_CONNECTIONS = (1 << 16) - 1

HOST = _build_dtype(
    key="i8",
    expiry="i8",
    decay_time="i8",
    download_time="i8",
    download_channel="i8",
    address_lookup_time="i8",
    # Counts that decay exponentially
    generated_names="f4",
    lookups="f4",
    unnamed_servers="f4",
    failed_servers="f4",
)

# What has already been added to a channel of a long connection that is still open
OPEN_CONNECTION = _build_dtype(
    key="i8",
    expiry="i8",
    channel_key="i8",
    traits="i8",
    payload_bytes=("i8", 2),
    packets=("i8", 2),
    duration="f8",
    pause_sum="f8",
    pause_squares="f8",
    pause_count="i4",
    turn_count="i4",
)

# The events of one flow record, merged
OBSERVATION = _build_dtype(
    traits="i8",
    name_time="i8",
    sample_rank="i8",
    sample_start="i8",  # in the text of the event ring
    sample_length="i8",
    request_count="i8",
    name_length="i8",
    tokens=("u4", TOKEN_COUNT),  # of the first event that has each
    measures=("i2", MEASURE_COUNT),
    name=("u1", MAX_NAME_BYTES),
)
