"""The features of channels, for training and detection alike. MISSING marks one that the source does not show."""

import numpy as np

from sensord.capture.records import IPV4_MAPPED, SECOND, UDP
from sensord.channels import names, traits
from sensord.channels.popularity import SPECIAL_USE, load_popularity_tables
from sensord.channels.records import LOOKUP_CHANNEL, MAX_COUNTED_CONNECTIONS, RECENT_SIZES
from sensord.channels.rhythm import MIN_GAPS, MISSING, Timing, compute_pause_statistics, compute_timing
from sensord.jit import Array, Record, count_bits, jit_helper, kernel

RECENT_SECONDS = 1800  # how close to a channel's start a download or an address look-up counts
TOP_POPULARITY = 3
_STANDARD_PORTS = 21, 22, 25, 80, 110, 143, 443, 465, 587, 993, 995
_WWW_LENGTH = len("www.")
_SIZE_TOLERANCE = np.float32(0.03)
_NAMED_SERVICES = traits.WEB_SERVICE | traits.TLS_SERVICE | traits.MIDSTREAM
_NAME_SOURCES = traits.HTTP | traits.TLS | traits.PROXIED
_TRAIT_INDICES = {name: index for index, name in enumerate(traits.TRAIT_NAMES)}
# The first trait of each group tells whether the rest of the group could be observed.
_GROUP_STARTS = "http", "headers", "tls", "hello", "certificate", "subject", "dns_visible"
_UNGROUPED = range(_TRAIT_INDICES["ftp_upload"], _TRAIT_INDICES["dns_visible"])
_DENOMINATORS = np.array(
    [
        traits.TRAIT_COUNT
        if name in _GROUP_STARTS or index in _UNGROUPED
        else max(_TRAIT_INDICES[start] for start in _GROUP_STARTS if _TRAIT_INDICES[start] < index)
        for index, name in enumerate(traits.TRAIT_NAMES)
    ]
)
# fmt: off
FEATURE_NAMES = (
    *traits.TRAIT_NAMES, *traits.MEASURE_NAMES,
    "contacts", "connections_per_contact", "requests_per_connection", "lifetime", "median_gap", "regularity",
    "steadiness", "heartbeats", "mean_pause", "pause_regularity", "mean_duration", "turns_per_connection",
    "sent_per_connection", "received_per_connection", "sent_share", "uploaded_bytes", "sent_per_packet",
    "received_per_packet", "packet_interval", "sent_similarity", "received_similarity",
    "is_udp", "is_standard_port", "is_system_port", "is_internal", "is_client_private", "is_named", "address_count",
    "is_name_hidden",
    "popularity", "is_shared_hosting", "is_dynamic_dns", "is_address_lookup", "name_score", "has_subdomain",
    "client_count", "port_count", "after_download", "after_address_lookup", "generated_names", "unnamed_servers",
    "failed_servers", "failed_names", "failed_name_share",
)
# fmt: on
FEATURE_INDICES = {name: index for index, name in enumerate(FEATURE_NAMES)}
FEATURE_ROW = np.dtype([(name, "f4") for name in FEATURE_NAMES])  # a row of the matrix


def compute_popularity(channels: np.ndarray) -> np.ndarray:
    """Return TOP_POPULARITY for a top domain or a vendor's own address, else the number of lists that have it."""
    flags, addresses = channels["domain_flags"], channels["server"]["low"] - IPV4_MAPPED
    is_vendor = np.searchsorted(load_popularity_tables().vendor_bounds, addresses, "right") % 2 == 1
    # A special-use domain is listed, but has no subdomains on the Internet.
    flags = np.where((flags & SPECIAL_USE != 0) & (channels["domain_offset"] > _WWW_LENGTH), 0, flags)
    is_direct = ~channels["is_server_private"] & (channels["traits"] & traits.PROXIED == 0)
    is_top = (flags & names.IN_TOP_LIST != 0) | (is_vendor & (channels["server"]["high"] == 0) & is_direct)
    return np.where(is_top, TOP_POPULARITY, np.bitwise_count(flags & (names.IN_TRANCO | names.IN_CRUX)))


def compute_channel_features(channels: np.ndarray) -> np.ndarray:
    """Return float32 [channel_count, len(FEATURE_NAMES)] for `channels` (CHANNEL)."""
    channels = np.require(channels, requirements=["C", "W"])
    matrix = np.empty((len(channels), len(FEATURE_NAMES)), np.float32)
    inputs = compute_timing(channels), *compute_pause_statistics(channels), compute_popularity(channels).astype("i8")
    _fill_features(channels, *inputs, matrix, view_feature_rows(matrix))
    return matrix


def view_feature_rows(matrix: np.ndarray) -> np.ndarray:
    """Return the contiguous `matrix` (float32 [n, len(FEATURE_NAMES)]) as FEATURE_ROW [n]."""
    return matrix.view(FEATURE_ROW).reshape(len(matrix))


@kernel
def _fill_features(
    channels: Array,
    timing: Timing,
    mean_pauses: Array,
    pause_deviations: Array,
    popularities: Array,
    matrix: Array,
    rows: Array,
) -> None:
    """Fill `matrix`, of which `rows` is the view by name, for `channels` (CHANNEL [n]). The other arrays are [n]."""
    for index, channel in enumerate(channels):
        row, deviation, pause_count = rows[index], timing.deviation[index], channel.pause_count
        _fill_trait_shares(channel, matrix[index])
        # A log may leave the service unset, or name several, although it has the connection's application records.
        if channel.traits & _NAME_SOURCES:
            row.unknown_service = 0
        row.median_gap, row.steadiness = timing.median_gap[index], timing.steadiness[index]
        row.regularity = 1 / (np.float32(1) + deviation) if deviation >= 0 else MISSING
        row.mean_pause = mean_pauses[index] if pause_count > 0 else MISSING
        row.pause_regularity = 1 / (1 + pause_deviations[index]) if pause_count > MIN_GAPS else MISSING
        row.popularity = popularities[index]
        _fill_volume_features(channel, row)
        _fill_server_features(channel, row)
        _fill_host_features(channel, row)


@jit_helper(forceinline=True)
def _fill_trait_shares(channel: Record, values: Array) -> None:
    """Fill the traits and the measures, with which `values` (float32 [len(FEATURE_NAMES)]) starts."""
    connection_count = min(max(channel.connection_count, 1), MAX_COUNTED_CONNECTIONS)
    for trait in range(traits.TRAIT_COUNT):
        denominator = _DENOMINATORS[trait]
        total = channel.trait_counts[denominator] if denominator < traits.TRAIT_COUNT else connection_count
        values[trait] = np.float32(channel.trait_counts[trait]) / np.float32(total) if total else np.float32(MISSING)
    for measure in range(traits.MEASURE_COUNT):
        values[traits.TRAIT_COUNT + measure] = channel.measures[measure]


@jit_helper(forceinline=True)
def _fill_volume_features(channel: Record, row: Record) -> None:
    connection_count, has_turns = max(channel.connection_count, 1), channel.turn_count > 0 or channel.pause_count > 0
    sent, received = channel.payload_bytes[0], channel.payload_bytes[1]
    sent_packets, received_packets = max(channel.packets[0], 1), max(channel.packets[1], 1)
    row.contacts, row.connections_per_contact = channel.contact_count, connection_count / channel.contact_count
    row.requests_per_connection = channel.request_count / connection_count
    row.lifetime = (channel.last_time - channel.first_time) / SECOND
    row.heartbeats = channel.pause_count / connection_count if has_turns else MISSING
    row.turns_per_connection = channel.turn_count / connection_count if has_turns else MISSING
    row.mean_duration = channel.duration_sum / connection_count
    row.sent_per_connection, row.received_per_connection = sent / connection_count, received / connection_count
    row.sent_share = sent / (sent + received) if sent + received > 0 else MISSING
    row.uploaded_bytes = max(sent - received, 0)
    row.sent_per_packet, row.received_per_packet = sent / sent_packets, received / received_packets
    row.packet_interval = channel.duration_sum / sent_packets
    row.sent_similarity = _compute_size_similarity(channel, 0)
    row.received_similarity = _compute_size_similarity(channel, 1)


@jit_helper
def _compute_size_similarity(channel: Record, direction: int) -> float:
    """Return the largest share of the recent sizes in `direction` that are within _SIZE_TOLERANCE of one of them."""
    count, max_similar_count = min(channel.ended_count, RECENT_SIZES), 0
    if count < 3 or channel.payload_bytes[0] <= 0:
        return MISSING
    for index in range(count):
        size, similar_count = np.float32(channel.recent_bytes[direction, index]), 0
        for other in range(count):
            if abs(np.float32(channel.recent_bytes[direction, other]) - size) <= _SIZE_TOLERANCE * size:
                similar_count += 1
        max_similar_count = max(max_similar_count, similar_count)
    return max_similar_count / count


@jit_helper(forceinline=True)
def _fill_server_features(channel: Record, row: Record) -> None:
    is_named, is_proxied = channel.suffix_flags != 0, channel.traits & traits.PROXIED != 0
    is_lookup = channel.kind == LOOKUP_CHANNEL
    is_hosted = channel.suffix_flags & (names.SHARED_HOSTING | names.DYNAMIC_DNS) == names.SHARED_HOSTING
    row.is_udp, row.is_named, row.is_shared_hosting = channel.protocol == UDP, is_named, is_hosted
    row.is_standard_port = channel.port in _STANDARD_PORTS or is_proxied
    row.is_system_port = channel.port < 1024 or is_proxied
    row.is_internal = channel.is_server_private and not (is_named and is_proxied) and not is_lookup
    row.is_name_hidden = not is_named and channel.traits & _NAMED_SERVICES != 0 and not channel.traits & _NAME_SOURCES
    row.address_count = count_bits(channel.address_bits)
    row.is_dynamic_dns = channel.suffix_flags & names.DYNAMIC_DNS != 0
    row.is_address_lookup = channel.domain_flags & names.ADDRESS_LOOKUP != 0
    row.has_subdomain = int(channel.domain_offset > _WWW_LENGTH) if is_named else MISSING
    # The other clients of a public server do not vouch for one whose every request it rejects.
    row.client_count = 1 if row.error_status == 1 and not channel.is_client_private else channel.client_count
    row.port_count = 1 if is_named or is_lookup else channel.port_count

    name_count = 0  # a lower bound, at most 256, on the distinct names of a LOOKUP_CHANNEL
    for bits in channel.name_bits:
        name_count += count_bits(bits)
    name_count = max(name_count, 1)
    has_name_score = is_lookup or (is_named and not is_hosted and row.popularity == 0)
    row.name_score = min(max(channel.name_score / name_count, -8), 8) + 8 if has_name_score else MISSING
    row.failed_names = name_count if is_lookup else MISSING


@jit_helper(forceinline=True)
def _fill_host_features(channel: Record, row: Record) -> None:
    is_lookup = channel.kind == LOOKUP_CHANNEL
    row.is_client_private, row.generated_names = channel.is_client_private, channel.generated_names
    row.after_download = 0 <= channel.download_age < RECENT_SECONDS
    row.after_address_lookup = 0 <= channel.address_lookup_age < RECENT_SECONDS
    # A host's many peers may excuse one more peer, but not its other channels.
    may_be_peer = not channel.suffix_flags and not is_lookup and not channel.traits & traits.HTTP
    row.unnamed_servers = channel.unnamed_servers * may_be_peer
    row.failed_servers = channel.failed_servers * may_be_peer
    failed_share = max(channel.connection_count, 1) / (channel.lookups + np.float32(1))
    row.failed_name_share = min(failed_share, 1) if is_lookup else MISSING
