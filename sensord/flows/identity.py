"""Identifiers derived from a connection's content: sensord's own, and the Community ID."""

from string import ascii_letters, digits

import numpy as np

from sensord.capture.addresses import hash_address, is_ipv4, mix_hash
from sensord.capture.network import get_icmp_counterpart
from sensord.capture.records import ICMP, ICMP6, SCTP, TCP, UDP
from sensord.jit import Array, Record, jit_helper

COMMUNITY_ID_BYTES = 30
HASH_LANES = 16  # Community IDs that are hashed together, with SIMD instructions
# The scratch space has a row of HASH_LANES words for each of SHA-1's 80 message words, then one for each value of its
# variable a. The variables b to e are earlier values of a.
_STATE_START = 80 * HASH_LANES
SCRATCH_WORDS = _STATE_START + 85 * HASH_LANES
_INITIAL_HASH = np.array([0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0], np.uint32)
MAX_UID_BYTES = 24
UID_DIGITS, UID_WIDTH = digits + ascii_letters, 11

_BASE64 = np.frombuffer(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/", np.uint8)
_BASE62 = np.frombuffer(UID_DIGITS.encode(), np.uint8)
_uint32 = np.uint32


@jit_helper
def get_connection_id(flow: Record) -> int:
    """Return the id from the log row of `flow` (FLOW), or else the computed id."""
    return flow.connection.logged_id or compute_connection_id(flow)


@jit_helper
def compute_connection_id(flow: Record) -> int:
    """Return 63 bits that are the same in every record of a connection and in every run."""
    endpoint_hash = hash_address(flow.addresses[0], np.int64(flow.ports[0])) + hash_address(
        flow.addresses[1], np.int64(flow.ports[1])
    )
    return mix_hash(mix_hash(endpoint_hash + flow.protocol) + flow.connection.start) & 0x7FFFFFFFFFFFFFFF


@jit_helper(forceinline=True)
def write_uid(connection_id: int, text: Array) -> None:
    """Write "C" and the UID_WIDTH base-62 digits of `connection_id` to the start of `text` (uint8)."""
    text[0], rest = ord("C"), np.uint64(connection_id)
    for digit in range(UID_WIDTH, 0, -1):
        text[digit], rest = _BASE62[rest % np.uint64(62)], rest // np.uint64(62)


@jit_helper
def write_community_id(flow: Record, words: Array, text: Array) -> None:
    """Write version 1, with seed 0, to `text`. `words` is scratch space of SCRATCH_WORDS uint32."""
    load_lane(flow, words, 0)
    hash_lanes(words)
    write_lane(words, 0, text)


@jit_helper
def load_lane(flow: Record, words: Array, lane: int) -> None:
    """Write the padded SHA-1 message of the Community ID of `flow` (FLOW) to `lane` of `words`."""
    protocol = np.int64(flow.protocol)
    first = int(np.int64(flow.connection.originator))
    icmp = protocol in (ICMP, ICMP6)
    if not (icmp and get_icmp_counterpart(protocol, np.int64(flow.ports[first])) < 0):  # one-way ICMP keeps its order
        first = int(_sorts_after(flow, 0, 1))

    message = words[lane:]
    for word in range(15):
        message[word * HASH_LANES] = 0
    offset = _put_address(message, 2, flow.addresses[first])
    offset = _put_address(message, offset, flow.addresses[1 - first])
    offset = _put_be16(message, offset, protocol << 8)
    if icmp or protocol in (TCP, UDP, SCTP):
        offset = _put_be32(message, offset, np.int64(flow.ports[first]) << 16 | flow.ports[1 - first])
    _put_be16(message, offset, 0x8000)
    message[15 * HASH_LANES] = 8 * offset


@jit_helper
def write_lane(words: Array, lane: int, text: Array) -> None:
    """Write the Community ID in `lane` of `words`, which `hash_lanes` has hashed, to `text` (uint8)."""
    text[0], text[1], text[29] = 49, 58, 61  # "1:" and the padding
    digest = words[lane:]
    for digit in range(27):
        word, bit = divmod(6 * digit, 32)
        pair = np.int64(digest[word * HASH_LANES]) << 32 | (digest[(word + 1) * HASH_LANES] if word < 4 else 0)
        text[2 + digit] = _BASE64[pair >> 58 - bit & 63]


@jit_helper(forceinline=True)
def _sorts_after(flow: Record, side: int, other_side: int) -> bool:
    left, right = flow.addresses[side], flow.addresses[other_side]
    if left.high != right.high:
        return np.uint64(left.high) > np.uint64(right.high)  # type: ignore[return-value]
    if left.low != right.low:
        return np.uint64(left.low) > np.uint64(right.low)  # type: ignore[return-value]
    return flow.ports[side] > flow.ports[other_side]


@jit_helper(forceinline=True)
def _put_be16(message: Array, offset: int, value: int) -> int:
    """Write `value` at the even byte `offset` of the zeroed `message`, whose words are HASH_LANES apart."""
    message[np.uint64((offset >> 2) * HASH_LANES)] |= (value & 0xFFFF) << 16 - 8 * (offset & 2)
    return offset + 2


@jit_helper(forceinline=True)
def _put_be32(message: Array, offset: int, value: int) -> int:
    return _put_be16(message, _put_be16(message, offset, value >> 16), value)


@jit_helper(forceinline=True)
def _put_address(message: Array, offset: int, address: Record) -> int:
    if not is_ipv4(address):
        offset = _put_be32(message, _put_be32(message, offset, address.high >> 32), address.high)
        offset = _put_be32(message, offset, address.low >> 32)
    return _put_be32(message, offset, address.low)


@jit_helper(forceinline=True)
def _rotate_left(value: np.uint32, bits: int) -> np.uint32:
    return _uint32(_uint32(value) << _uint32(bits) | _uint32(value) >> _uint32(32 - bits))


@jit_helper(forceinline=True)
def _run_rounds(words: Array, first: int) -> None:
    """Run 20 SHA-1 rounds in every lane. Inlined with a constant `first`, the loop has no branch and is vectorised."""
    for index in range(first * HASH_LANES, (first + 20) * HASH_LANES):
        state = _STATE_START + index
        a, b = words[state + 4 * HASH_LANES], words[state + 3 * HASH_LANES]
        c, d = _rotate_left(words[state + 2 * HASH_LANES], 30), _rotate_left(words[state + HASH_LANES], 30)
        if first == 0:
            mixed = _uint32(_uint32(d ^ b & (c ^ d)) + _uint32(0x5A827999))
        elif first == 40:
            mixed = _uint32(_uint32(b & c | d & (b | c)) + _uint32(0x8F1BBCDC))
        else:
            mixed = _uint32(_uint32(b ^ c ^ d) + _uint32(0x6ED9EBA1 if first == 20 else 0xCA62C1D6))
        words[state + 5 * HASH_LANES] = _uint32(
            mixed + _rotate_left(words[state], 30) + words[index] + _rotate_left(a, 5)
        )


@jit_helper
def hash_lanes(words: Array) -> None:
    """Replace each lane's message of one block with its SHA-1 (FIPS 180-4): hashlib would cost a call for each flow."""
    for index in range(16 * HASH_LANES, _STATE_START):
        recent = words[index - 3 * HASH_LANES] ^ words[index - 8 * HASH_LANES]
        words[index] = _rotate_left(
            _uint32(recent ^ words[index - 14 * HASH_LANES] ^ words[index - 16 * HASH_LANES]), 1
        )
    for word in range(5):
        initial = _INITIAL_HASH[word] if word < 2 else _rotate_left(_INITIAL_HASH[word], 2)
        for lane in range(HASH_LANES):
            words[_STATE_START + (4 - word) * HASH_LANES + lane] = initial
    _run_rounds(words, 0)
    _run_rounds(words, 20)
    _run_rounds(words, 40)
    _run_rounds(words, 60)
    for word in range(5):
        for lane in range(HASH_LANES):
            value = words[_STATE_START + (84 - word) * HASH_LANES + lane]
            final = value if word < 2 else _rotate_left(value, 30)
            words[word * HASH_LANES + lane] = _uint32(_INITIAL_HASH[word] + final)
