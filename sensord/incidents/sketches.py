"""Fixed-size sketches of an aggregate's hosts and ports: the distinct count and the heavy hitter."""

import numpy as np

from sensord.capture.addresses import hash_address, is_same_address
from sensord.capture.records import ADDRESS
from sensord.jit import Array, Record, jit_helper

_REGISTER_COUNT = 1024
FLOW_BITMAP_BYTES = 2048

# HyperLogLog with a running estimate: exact for a few hosts, and within about 3% for many.
HOSTS = np.dtype(
    [
        ("heavy_hitter", ADDRESS),
        ("vote_count", "i8"),
        ("count", "f8"),
        ("fill_weight", "f8"),
        ("registers", "u1", _REGISTER_COUNT),
    ]
)
PORTS = np.dtype([("heavy_hitter", "i8"), ("vote_count", "i8"), ("count", "i8"), ("bits", "u1", 1 << 13)])


@jit_helper
def add_host(hosts: Record, address: Record) -> None:
    """Count `address`. The Boyer-Moore majority vote finds `heavy_hitter` if it has over half of the alerts."""
    if hosts.vote_count and is_same_address(hosts.heavy_hitter, address):
        hosts.vote_count += 1
        return
    if hosts.vote_count:
        hosts.vote_count -= 1
    else:
        hosts.heavy_hitter, hosts.vote_count = address, 1
    hashed = hash_address(address, 0)
    register, rank = hashed & _REGISTER_COUNT - 1, 1
    while rank < 40 and hashed >> 10 + rank & 1:
        rank += 1
    if rank > hosts.registers[register]:
        hosts.count += _REGISTER_COUNT / (_REGISTER_COUNT - hosts.fill_weight)
        hosts.fill_weight += 1 / (1 << np.int64(hosts.registers[register])) - 1 / (1 << rank)
        hosts.registers[register] = rank


@jit_helper
def add_port(ports: Record, port: int) -> None:
    if ports.vote_count == 0:
        ports.heavy_hitter = port
    ports.vote_count += 1 if ports.heavy_hitter == port else -1
    ports.count += not ports.bits[port >> 3] >> (port & 7) & 1
    ports.bits[port >> 3] |= 1 << (port & 7)


@jit_helper(forceinline=True)
def add_flow(bitmap: Array, connection_id: int, is_first_snapshot: bool) -> bool:
    """Set the connection's bit in `bitmap` (uint8) and return whether it is new. A later snapshot may collide."""
    byte, bit = connection_id >> 3 & len(bitmap) - 1, 1 << (connection_id & 7)
    is_new = is_first_snapshot or not bitmap[byte] & bit
    bitmap[byte] |= bit
    return is_new
