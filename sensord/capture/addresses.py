"""Conversion, classification and hashing of ADDRESS records."""

from ipaddress import IPv4Address, IPv6Address, ip_address

from sensord.capture.records import IPV4_MAPPED
from sensord.jit import Record, jit_helper

_UINT64_MASK = (1 << 64) - 1


def to_address(high: int, low: int) -> IPv4Address | IPv6Address:
    address = IPv6Address((int(high) & _UINT64_MASK) << 64 | int(low) & _UINT64_MASK)
    return address.ipv4_mapped or address


def to_halves(text: str) -> tuple[int, int]:
    address = ip_address(text)
    packed = (int(address) | IPV4_MAPPED * (address.version == 4)).to_bytes(16)
    return int.from_bytes(packed[:8], signed=True), int.from_bytes(packed[8:], signed=True)


@jit_helper(forceinline=True)
def is_ipv4(address: Record) -> bool:
    return address.high == 0 and address.low >> 32 == 0xFFFF


@jit_helper(forceinline=True)
def is_same_address(first: Record, second: Record) -> bool:
    return first.low == second.low and first.high == second.high


@jit_helper
def is_multicast(address: Record) -> bool:
    """Return whether `address` is multicast or the limited broadcast address."""
    return address.low >> 28 & 15 >= 14 if is_ipv4(address) else address.high >> 56 == -1


@jit_helper
def is_private(address: Record) -> bool:
    """Return whether `address` is private, shared, loopback, link-local or unspecified."""
    if not is_ipv4(address):
        top = address.high >> 48 & 0xFFFF
        return top >> 9 == 0xFC00 >> 9 or top >> 6 == 0xFE80 >> 6 or (address.high == 0 and 0 <= address.low <= 1)
    first, second = address.low >> 24 & 255, address.low >> 16 & 255
    return (
        first in (0, 10, 127)
        or (first == 100 and 64 <= second < 128)
        or (first == 169 and second == 254)
        or (first == 172 and 16 <= second < 32)
        or (first == 192 and second == 168)
    )


@jit_helper(forceinline=True)
def mix_hash(value: int) -> int:
    """Return a 64-bit hash in which every bit depends on every bit of `value`."""
    value = (value ^ value >> 32 & 0xFFFFFFFF) * -0x61C8864680B583EB
    value = (value ^ value >> 29 & 0x7FFFFFFFF) * -0x40A7B892E31B1A47
    return value ^ value >> 32 & 0xFFFFFFFF


@jit_helper(forceinline=True)
def hash_address(address: Record, key: int) -> int:
    return mix_hash(mix_hash(address.high ^ key) ^ address.low)
