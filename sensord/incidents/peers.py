"""An aggregate's peers: the sources of a flood or a digest, otherwise the targets of its initiator.

The list is a Space-Saving summary. Once it is full, a new peer replaces the one with the fewest alerts, so it always
holds the latest new peer and every peer with over 1% of the alerts.
"""

import numpy as np

from sensord.capture.address_text import format_address
from sensord.capture.addresses import is_same_address, to_address
from sensord.capture.records import ADDRESS, SECOND
from sensord.incidents.incident import MAX_LISTED_HOSTS
from sensord.jit import Record, jit_helper

MAX_PEER_PORTS = 4  # target ports listed for each peer
MIN_PUBLISH_INTERVAL, MAX_PUBLISH_INTERVAL = SECOND, 60 * SECOND  # between revisions that new hosts cause

_PEER = np.dtype([("address", ADDRESS), ("weight", "u4"), ("port_count", "u4"), ("ports", "u2", MAX_PEER_PORTS)])
PEERS = np.dtype(
    [(name, "i8") for name in ("length", "alert_count", "eviction_count")]
    + [("varying_bits", ADDRESS), ("entries", _PEER, MAX_LISTED_HOSTS)]
)


@jit_helper
def add_peer(peers: Record, address: Record, port: int) -> bool:
    """Count one alert for `address` and the target's `port`. Returns True if `address` was not in the list."""
    length = min(max(peers.length, 0), MAX_LISTED_HOSTS)
    entry_index = lightest_index = 0
    while entry_index < length and not is_same_address(peers.entries[entry_index].address, address):
        if peers.entries[entry_index].weight < peers.entries[lightest_index].weight:
            lightest_index = entry_index
        entry_index += 1
    is_new = entry_index == length
    if is_new and length:
        peers.varying_bits.high |= address.high ^ peers.entries[0].address.high
        peers.varying_bits.low |= address.low ^ peers.entries[0].address.low
    if entry_index == MAX_LISTED_HOSTS:
        entry_index = lightest_index  # the new peer inherits its weight
        peers.eviction_count += 1
    elif is_new:
        peers.length = length + 1
    entry = peers.entries[entry_index]
    if is_new:
        entry.address, entry.port_count = address, 0
    entry.weight += 1
    peers.alert_count += 1
    _add_peer_port(entry, port)
    return is_new


@jit_helper(forceinline=True)
def _add_peer_port(entry: Record, port: int) -> None:
    """`port_count` saturates at MAX_PEER_PORTS + 1."""
    port_count = np.int64(entry.port_count)
    if port_count > MAX_PEER_PORTS:
        return
    for port_index in range(port_count):
        if entry.ports[port_index] == port:
            return
    if port_count < MAX_PEER_PORTS:
        entry.ports[port_count] = port
    entry.port_count = port_count + 1


@jit_helper(forceinline=True)
def compute_publish_interval(previous_interval: int, idle_time: int) -> int:
    """Exponential backoff. `idle_time` is the time from the end of `previous_interval` to this revision."""
    if idle_time >= MAX_PUBLISH_INTERVAL:
        return MIN_PUBLISH_INTERVAL
    return min(max(2 * previous_interval, MIN_PUBLISH_INTERVAL), MAX_PUBLISH_INTERVAL)


def list_peers(peers: np.void) -> dict[str, list[int]]:
    """Map each address, most alerts first, to its target ports: none if there are over MAX_PEER_PORTS."""
    entries = sorted(peers["entries"][: peers["length"]].tolist(), key=lambda entry: -entry[1])
    return {
        format_address(*address): sorted(ports[:port_count].tolist()) if port_count <= MAX_PEER_PORTS else []
        for address, _, port_count, ports in entries
    }


def compute_peer_network(peers: np.void) -> str:
    """The smallest network that contains every peer, evicted ones included; empty if that is all addresses."""
    halves, (high, low) = peers["entries"][0]["address"].item(), peers["varying_bits"].item()
    if not (high or low):
        text = format_address(*halves)
        return f"{text}/{128 if ':' in text else 32}"
    address, high, low = to_address(*halves), high % (1 << 64), low % (1 << 64)
    host_bits = (high << 64 | low).bit_length()
    if host_bits >= address.max_prefixlen:
        return ""
    return f"{type(address)(int(address) >> host_bits << host_bits)}/{address.max_prefixlen - host_bits}"
