"""Extract observations of MACs, host names, users and server names from application records."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.heap import ITEM_SEPARATOR
from sensord.analyzers.link import INITIAL_TTLS
from sensord.analyzers.registry import RECORD_TYPES
from sensord.analyzers.scanning import compile_literals, contains_literal, find_byte, has_prefix, parse_integer
from sensord.analyzers.schema import MISSING
from sensord.capture.address_parsing import parse_address
from sensord.capture.addresses import is_multicast
from sensord.capture.records import ADDRESS, IPV4_MAPPED
from sensord.capture.wire import read_u8
from sensord.identity.attributes import HOSTNAME, MAC, OBSERVATION, SERVER_NAME, USER
from sensord.identity.names import (
    find_dhcp_name,
    find_machine_name,
    find_mdns_name,
    find_netbios_name,
    find_user_name,
    find_workstation_name,
    get_bounds,
)
from sensord.incidents.scopes import is_home
from sensord.jit import Array, Record, jit_helper, kernel, prefetch_element

_MAC_KEY_HIGH = -2  # a multicast prefix, so no host has such an address
_LINK_LOCAL_HIGH = (0xFE80 << 48) - (1 << 64)  # fe80::/64, as a signed half
_NBNS_PORT, _MDNS_PORT, _LLMNR_PORT = 137, 5353, 5355
_NBNS_REGISTRATIONS = 5, 8, 9, 15  # opcodes
_WORKSTATION_SUFFIX, _FILE_SERVER_SUFFIX = 0, 0x20  # a workgroup has suffix 0 too
_ACKNOWLEDGEMENT = compile_literals(b"ack")
_MIN_ANSWER_BYTES = 8  # an IPv4 address and a separator
_MAX_OBSERVATIONS_PER_ROW = 4
_ADDRESS_BYTES = np.dtype("V16")  # NumPy copies this at once, and ADDRESS field by field
_HOST_PATHS = "mac_binding", "arp", "dhcp_message", "dhcp", "dns", "netbios_datagram", "kerberos", "ntlm"
_SERVER_PATHS = "dns", "ssl", "http"
# `text_offset` is added to offsets. `address` and `groups` are work space.
_STATE = np.dtype([("count", "i8"), ("text_offset", "i8"), ("address", ADDRESS), ("groups", "i8", 8)])


class Observations(NamedTuple):
    rows: np.ndarray  # OBSERVATION
    text: np.ndarray  # uint8


@lru_cache(1 << 10)
def to_mac_key(mac: str) -> tuple[int, int]:
    """Return the pseudo-address under which the names of `mac` are stored; MISSING halves if it is malformed."""
    is_valid = re.fullmatch(r"[0-9a-fA-F]{2}(:[0-9a-fA-F]{2}){5}", mac)
    return (_MAC_KEY_HIGH, int(mac.replace(":", ""), 16)) if is_valid else (MISSING, MISSING)


def find_home_addresses(home_networks: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    """Return whether each of `addresses` (ADDRESS [n]) is that of an inside host."""
    is_inside = np.empty(len(addresses), bool)
    _flag_home_addresses(home_networks, addresses.view(_ADDRESS_BYTES).copy().view(ADDRESS), is_inside)
    return is_inside


@cache
def _create_empty_batch(path: str) -> RecordBatch:
    return RecordBatch(RECORD_TYPES[path], np.empty(0, RECORD_TYPES[path].dtype), np.empty(0, np.uint8))


def _prepare_arguments(
    records: Mapping[str, RecordBatch], paths: tuple[str, ...], observations_per_row: int
) -> tuple[np.ndarray, tuple[np.ndarray, ...], list[np.ndarray]]:
    """Return an OBSERVATION array with enough capacity for the batches of `paths`, their texts and their rows."""
    batches = [records.get(path) or _create_empty_batch(path) for path in paths]
    texts = tuple(batch.text if batch.text.flags.carray else batch.text.copy() for batch in batches)
    rows = [batch.rows if batch.rows.flags.carray else batch.rows.copy() for batch in batches]
    capacity = observations_per_row * sum(map(len, rows)) + len(texts[paths.index("dns")]) // _MIN_ANSWER_BYTES
    return np.empty(capacity, OBSERVATION), texts, rows


def extract_host_observations(records: Mapping[str, RecordBatch], home_networks: np.ndarray) -> Observations | None:
    """Return the MACs, host names and users in `records`, in order of time."""
    if records.keys().isdisjoint(_HOST_PATHS):
        return None
    observations, texts, rows = _prepare_arguments(records, _HOST_PATHS, _MAX_OBSERVATIONS_PER_ROW)
    observations = observations[: _observe_hosts(np.zeros(1, _STATE), observations, home_networks, texts, *rows)]
    order = np.lexsort((observations["kind"], observations["time"]))
    return Observations(observations.take(order), np.concatenate(texts))


def generate_server_observations(records: Mapping[str, RecordBatch]) -> Iterator[Observations]:
    """Yield the names in DNS answers, SNI and Host headers, each with its server's address."""
    if not records.keys().isdisjoint(_SERVER_PATHS):
        observations, texts, rows = _prepare_arguments(records, _SERVER_PATHS, 1)
        ends = _observe_servers(np.zeros(1, _STATE), observations, texts, *rows)
        for start, end, text in zip((0, *ends), ends, texts, strict=False):
            yield Observations(observations[start:end], text)


@jit_helper
def _add_observation(
    state: Record, observations: Array, kind: int, time: int, sequence: int, address: Record, bounds: tuple[int, int]
) -> None:
    """Append an observation of the text within `bounds`, unless that is empty or `address` is unspecified."""
    if bounds[0] < bounds[1] and address.low not in (MISSING, 0, IPV4_MAPPED) and state.count < len(observations):
        observation = observations[state.count]
        observation.kind, observation.time, observation.sequence, observation.address = kind, time, sequence, address
        observation.offset, observation.length = state.text_offset + bounds[0], bounds[1] - bounds[0]
        state.count += 1


@jit_helper(forceinline=True)
def _observe_row(
    state: Record, observations: Array, kind: int, row: Record, address: Record, bounds: tuple[int, int]
) -> None:
    _add_observation(state, observations, kind, row.ts, row.sequence, address, bounds)


@jit_helper(forceinline=True)
def _has_port(row: Record, port: int) -> bool:
    """Return whether the DNS `row` has `port` at either end, and is not a query to port 53."""
    return row.resp_p != 53 and port in (row.orig_p, row.resp_p)


@jit_helper
def _observe_answers(
    state: Record, observations: Array, kind: int, row: Record, text: Array, bounds: tuple[int, int]
) -> None:
    """Add an observation for each answer of the DNS `row` that is an address."""
    start, end = get_bounds(row.answers)
    while start < end:
        separator = find_byte(text, start, end, ITEM_SEPARATOR)
        item_end = end if separator < 0 else separator
        may_be_address = read_u8(text, item_end - 1) <= ord(":") or find_byte(text, start, item_end, ord(":")) >= 0
        if item_end - start > 2 and may_be_address and parse_address(text[start:item_end], state.groups, state.address):
            _observe_row(state, observations, kind, row, state.address, bounds)
        start = item_end + 1


@kernel
def _observe_servers(
    states: Array, observations: Array, texts: tuple[Array, ...], dns: Array, ssl: Array, http: Array
) -> tuple[int, int, int]:
    """Fill `observations` (OBSERVATION) from the rows of _SERVER_PATHS. Return the count after each type.

    `states` is a zeroed _STATE [1], and `texts` has the uint8 text of each type.
    """
    state = states[0]
    for index, row in enumerate(dns):
        prefetch_element(dns, index + 4)
        if not (_has_port(row, _NBNS_PORT) or _has_port(row, _MDNS_PORT) or _has_port(row, _LLMNR_PORT)):
            _observe_answers(state, observations, SERVER_NAME, row, texts[0], get_bounds(row.query))
    dns_end = state.count
    for row in ssl:
        _observe_row(state, observations, SERVER_NAME, row, row.resp_h, get_bounds(row.server_name))
    ssl_end = state.count
    for row in http:
        if row.uri.length > 0 and read_u8(texts[2], row.uri.offset) == ord("/"):  # not to a proxy
            _observe_row(state, observations, SERVER_NAME, row, row.resp_h, get_bounds(row.host))
    return dns_end, ssl_end, state.count


@kernel
def _observe_hosts(
    states: Array,
    observations: Array,
    home_networks: Array,
    texts: tuple[Array, ...],
    bindings: Array,
    arp: Array,
    dhcp_messages: Array,
    dhcp: Array,
    dns: Array,
    datagrams: Array,
    kerberos: Array,
    ntlm: Array,
) -> int:
    """Fill `observations` (OBSERVATION) from the rows of _HOST_PATHS, and return their count.

    `states` is a zeroed _STATE [1]. `texts` has the uint8 text of each type; offsets refer to their concatenation.
    """
    state = states[0]
    for row in bindings:  # a link-local packet is never routed, whatever its hop limit
        if row.addr.high == _LINK_LOCAL_HIGH or (row.ttl in INITIAL_TTLS and is_inside_host(home_networks, row.addr)):
            _observe_row(state, observations, MAC, row, row.addr, get_bounds(row.mac))
    state.text_offset += len(texts[0])
    for row in arp:  # a reply may be forged, or come from a proxy
        if row.operation == 1 and is_inside_host(home_networks, row.sender_addr):
            _observe_row(state, observations, MAC, row, row.sender_addr, get_bounds(row.sender_mac))
    state.text_offset += len(texts[1])
    for row in dhcp_messages:
        _observe_lease(state, observations, row, texts[2], row.msg_type)
    state.text_offset += len(texts[2])
    for row in dhcp:
        _observe_lease(state, observations, row, texts[3], row.msg_types)
    state.text_offset += len(texts[3])
    for row in dns:
        _observe_announcement(state, observations, row, texts[4])
    state.text_offset += len(texts[4])
    for row in datagrams:
        _observe_row(state, observations, HOSTNAME, row, row.sender, find_netbios_name(texts[5], row.source_name))
    state.text_offset += len(texts[5])
    for row in kerberos:
        if row.success == 1:
            _observe_row(state, observations, USER, row, row.orig_h, find_user_name(texts[6], row.client))
            if row.request_type.length == 2 and has_prefix(texts[6], np.int64(row.request_type.offset), b"AS"):
                _observe_row(state, observations, HOSTNAME, row, row.orig_h, find_machine_name(texts[6], row.client))
        _observe_row(state, observations, HOSTNAME, row, row.orig_h, find_netbios_name(texts[6], row.hostname))
    state.text_offset += len(texts[6])
    for row in ntlm:
        if row.success != 0:
            workstation = find_workstation_name(texts[7], row.hostname, row.domainname)
            _observe_row(state, observations, USER, row, row.orig_h, find_user_name(texts[7], row.username))
            _observe_row(state, observations, HOSTNAME, row, row.orig_h, workstation)
        server = find_netbios_name(texts[7], row.server_nb_computer_name)
        _observe_row(state, observations, HOSTNAME, row, row.resp_h, server)
    return state.count


@jit_helper
def _observe_lease(state: Record, observations: Array, row: Record, text: Array, message_types: Record) -> None:
    """A name is stored under the client's MAC, since the client states it before it has an address."""
    start, end = get_bounds(message_types)
    if row.assigned_addr.low == MISSING:
        _observe_row(state, observations, MAC, row, row.client_addr, get_bounds(row.mac))
    elif contains_literal(text, start, end, _ACKNOWLEDGEMENT):
        _observe_row(state, observations, MAC, row, row.assigned_addr, get_bounds(row.mac))
    key = state.address  # as `to_mac_key` computes it
    key.high, key.low = _MAC_KEY_HIGH, 0
    for offset in range(row.mac.offset, row.mac.offset + 17 * (row.mac.length == 17), 3):
        key.low = key.low << 8 | parse_integer(text, offset, offset + 2, 16)
    if key.low > 0:
        _observe_row(state, observations, HOSTNAME, row, key, find_dhcp_name(text, row.host_name))
        _observe_row(state, observations, HOSTNAME, row, key, find_dhcp_name(text, row.client_fqdn))


@jit_helper
def _observe_announcement(state: Record, observations: Array, row: Record, text: Array) -> None:
    """Add the name in the DNS `row` if it is an mDNS answer, or the NBNS registration of a unique name."""
    if row.resp_p == 53:
        return
    if _has_port(row, _MDNS_PORT):
        _observe_answers(state, observations, HOSTNAME, row, text, find_mdns_name(text, row.query))
    elif row.opcode in _NBNS_REGISTRATIONS and row.query_bytes != MISSING and row.is_group_name != 1:
        is_workstation = row.netbios_suffix == _WORKSTATION_SUFFIX and row.is_group_name == 0
        if is_workstation or row.netbios_suffix == _FILE_SERVER_SUFFIX:
            _observe_row(state, observations, HOSTNAME, row, row.orig_h, find_netbios_name(text, row.query))


@jit_helper
def is_inside_host(home_networks: Array, address: Record) -> bool:
    """Return whether `address` is unicast, and private or in `home_networks` (NETWORK)."""
    is_unspecified = address.high == 0 and address.low in (0, IPV4_MAPPED)
    return is_home(home_networks, address) and not is_unspecified and not is_multicast(address)


@kernel
def _flag_home_addresses(home_networks: Array, addresses: Array, is_inside: Array) -> None:
    """Set `is_inside` (bool [n]) for `addresses` (ADDRESS [n]). `home_networks` is NETWORK."""
    for index in range(len(addresses)):
        is_inside[index] = is_inside_host(home_networks, addresses[index])
