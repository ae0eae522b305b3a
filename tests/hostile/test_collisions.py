"""Flow keys cannot be made to collide without the hash seed."""

from collections import Counter
from random import Random

import numba
import numpy as np

from sensord.capture.records import PACKET
from sensord.flows.table import hash_packet


@numba.njit
def hash_packets(packets, hash_seed, hashes):
    for index in range(len(packets)):
        hashes[index] = hash_packet(packets[index], hash_seed)


def test_correlated_prefixes_and_ports_do_not_collide():
    packets, hashes = np.zeros(1 << 16, PACKET), np.empty(1 << 16, np.int64)
    packets["src"]["high"] = packets["src_port"] = np.arange(len(packets))
    packets["dst"]["low"] = 1
    for seed in range(5):
        hash_packets(packets, Random(seed).getrandbits(63), hashes)
        assert max(Counter(hashes.tolist()).values()) <= 2
