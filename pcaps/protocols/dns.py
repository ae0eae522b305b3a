"""DNS messages and look-ups."""

import struct
from collections.abc import Sequence

from pcaps.protocols import words
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.hosts import Host
from pcaps.wire.random_source import RandomSource

A, NS, CNAME, SOA, NULL, PTR, MX, TXT, AAAA, SRV = 1, 2, 5, 6, 10, 12, 15, 16, 28, 33
RRSIG, DNSKEY, HTTPS, ANY, PRIVATE = 46, 48, 65, 255, 65399
SERVFAIL, NXDOMAIN = 2, 3
EDNS = b"\0" + struct.pack("!HHIH", 41, 4096, 0, 0)
Records = Sequence[tuple[int, bytes]]


def encode_name(name: str) -> bytes:
    return b"".join(bytes([len(label)]) + label for label in name.encode("latin-1").split(b".") if label) + b"\0"


def encode_txt(text: bytes) -> bytes:
    """Encode `text` as the RDATA of a TXT record."""
    chunks = [text[offset : offset + 255] for offset in range(0, len(text) or 1, 255)]
    return b"".join(bytes([len(chunk)]) + chunk for chunk in chunks)


def build_query(identifier: int, name: str, record_type: int, edns: bool = False, flags: int = 0x0100) -> bytes:
    return (
        struct.pack("!6H", identifier, flags, 1, 0, 0, edns)
        + encode_name(name)
        + struct.pack("!HH", record_type, 1)
        + EDNS * edns
    )


def build_response(request: bytes, records: Records, code: int = 0, ttl: int = 300) -> bytes:
    """Return the response to `request`. Without `records` it is a negative response with the zone's SOA."""
    edns, counts = request[11], (len(records), 0)
    if not records and code != SERVFAIL:
        records = [(SOA, b"\3ns1\xc0\x0c\x0ahostmaster\xc0\x0c" + struct.pack("!5I", 1, 7200, 900, 86400, ttl))]
        counts = (0, 1)
    body = b"".join(
        struct.pack("!HHHIH", 0xC00C, record_type, 1, ttl, len(data)) + data for record_type, data in records
    )
    header = request[:2] + struct.pack("!5H", 0x8180 | code, 1, *counts, edns)
    return header + request[12 : len(request) - len(EDNS) * edns] + body + EDNS * edns


def build_rrsig(rng: RandomSource, zone: str) -> bytes:
    """Return the RDATA of an RRSIG record."""
    start = struct.pack("!HBBIIIH", A, 8, 2, 3600, 1_760_000_000, 1_600_000_000, rng.getrandbits(16))
    return start + encode_name(zone) + rng.random_bytes(rng.choose_one(128, 256))


def generate_records(rng: RandomSource, record_type: int) -> Records:
    if record_type in (A, AAAA):
        alias = [(CNAME, encode_name(words.generate_cdn_name(rng)))] if rng.bernoulli(0.35) else []
        prefix, suffix_length = (b"\xc6\x12", 2) if record_type == A else (b"\x20\x01\x0d\xb8", 12)
        count = rng.choose_one(1, 1, 1, 2, 4, 8) if record_type == A else rng.choose_one(0, 0, 1, 2)
        return alias + [(record_type, prefix + rng.random_bytes(suffix_length)) for _ in range(count)]
    if record_type == TXT:
        return [(TXT, encode_txt(f"v=spf1 include:_spf.{words.generate_domain(rng)} ip4:192.0.2.0/24 ~all".encode()))]
    prefixes = {PTR: b"", NS: b"", MX: b"\0\x0a", SRV: b"\0\0\0\x64\x01\x85"}
    return (
        [(record_type, prefixes[record_type] + encode_name(words.generate_hostname(rng)))]
        if record_type in prefixes
        else []
    )


def send_query(
    builder: CaptureBuilder,
    client: Host,
    name: str,
    time: float,
    record_type: int = A,
    code: int = 0,
    socket: UdpFlow | None = None,
) -> float:
    """Query the site's resolver, or send on `socket` if given. Return the time at which the response arrives."""
    rng = builder.rng
    socket = socket or UdpFlow(builder, client, builder.network.resolver, 53)
    request = build_query(rng.getrandbits(16), name, record_type, edns=client.mac[5] % 3 == 0)
    response = build_response(
        request, [] if code else generate_records(rng, record_type), code, rng.log_uniform_int(20, 86400)
    )
    return socket.exchange_messages(time, request, response, rng.choose_one(0, rng.log_uniform(0.003, 0.2)))


def resolve_name(builder: CaptureBuilder, client: Host, name: str, time: float) -> float:
    """Resolve `name` as a stub resolver does: an A query and, for some hosts, AAAA and HTTPS queries."""
    socket = UdpFlow(builder, client, builder.network.resolver, 53)
    for record_type in (AAAA, HTTPS)[: client.mac[4] % 3]:
        send_query(builder, client, name, time + 0.0001, record_type, socket=socket if client.stack.ttl == 64 else None)
    return send_query(builder, client, name, time, socket=socket)
