"""Convert addresses to and from text, several times faster than the `ipaddress` module does."""

import struct
from socket import AF_INET, AF_INET6, inet_ntoa, inet_ntop, inet_pton

from sensord.capture.addresses import to_address, to_halves
from sensord.capture.records import IPV4_MAPPED

_HALVES = struct.Struct(">qq")


def format_address(high: int, low: int) -> str:
    """Return the canonical text of the ADDRESS with these halves."""
    if high:
        return inet_ntop(AF_INET6, _HALVES.pack(high, low))
    # `inet_ntop` would write other addresses in ::/96 with dots.
    return inet_ntoa(low.to_bytes(6)[2:]) if low >> 32 == 0xFFFF else str(to_address(high, low))


def parse_halves(text: str) -> tuple[int, int]:
    """Return the halves of the ADDRESS `text`. Raise ValueError if it is no address."""
    try:
        if ":" in text:
            return _HALVES.unpack(inet_pton(AF_INET6, text))
        return 0, IPV4_MAPPED | int.from_bytes(inet_pton(AF_INET, text))
    except OSError:  # it is invalid, or has a zone
        return to_halves(text)


def normalize_address(text: str) -> str:
    """Return the canonical form of `text`, which may be empty. Raise ValueError if it is no address."""
    try:
        return inet_ntoa(inet_pton(AF_INET, text))
    except OSError:
        return text and format_address(*parse_halves(text))
