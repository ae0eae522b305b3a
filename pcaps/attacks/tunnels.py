"""Other traffic carried inside DNS and ICMP."""

import struct

from pcaps.protocols import dns, words
from pcaps.scenarios import register_attack
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import PingSession, UdpFlow
from pcaps.wire.random_source import BASE32, BASE62, BASE64, HEX, LETTERS

RAW_ALPHABET = BASE62 + "".join(map(chr, range(0xBC, 0xFE)))


class DnsChannel:
    """A channel that encodes upstream data in query names under one zone, and downstream data in records."""

    def __init__(self, builder: CaptureBuilder, kinds: tuple[int, ...]) -> None:
        self.builder, rng = builder, builder.rng
        self.client, self.resolver = builder.network.create_internal_host(), builder.network.create_host()
        builder.label_attack([self.client], [self.resolver])
        self.zone = rng.choose_one("", "", "t.", "ns1.", "d.") + words.generate_domain(rng)
        self.alphabet = rng.choose_one(HEX, HEX, HEX, BASE32, BASE32, BASE32.upper(), BASE64, RAW_ALPHABET)
        self.label_length = rng.choose_one(63, 63, 60, 57, 32)
        self.kinds, self.edns, self.numbered = kinds, rng.bernoulli(0.4), rng.bernoulli(0.4)
        self.name_capacity = (240 - len(self.zone)) * self.label_length // (self.label_length + 1) - 8
        self.socket = UdpFlow(builder, self.client, self.resolver, 53) if rng.bernoulli(0.5) else None
        self.query_count = 0

    def exchange_data(self, time: float, upstream_size: int, downstream_size: int, code: int | None = 0) -> float:
        """Send `upstream_size` characters and receive `downstream_size` bytes. A `code` of None: no response."""
        rng, self.query_count = self.builder.rng, self.query_count + 1
        kind, name = rng.choice(self.kinds), f"{self.query_count}." * self.numbered + self._build_name(upstream_size)
        request = dns.build_query(rng.getrandbits(16), name, kind, self.edns)
        response = (
            None
            if code is None
            else dns.build_response(
                request, [] if code else self._build_records(kind, downstream_size), code, rng.choose_one(0, 1, 60)
            )
        )
        return (self.socket or UdpFlow(self.builder, self.client, self.resolver, 53)).exchange_messages(
            time, request, response, rng.log_uniform(0.0005, 0.05)
        )

    def _build_name(self, size: int) -> str:
        data = self.builder.rng.random_text(self.alphabet, min(size, self.name_capacity))
        return ".".join(
            [
                *(data[offset : offset + self.label_length] for offset in range(0, len(data), self.label_length)),
                self.zone,
            ]
        )

    def _build_records(self, kind: int, size: int) -> dns.Records:
        rng, size = self.builder.rng, min(size, 1100 if self.edns else 220)
        if kind in (dns.A, dns.AAAA):
            width = 4 if kind == dns.A else 16
            return [(kind, rng.random_bytes(width)) for _ in range(min(12, 1 + size // 20))]
        if kind == dns.TXT:
            return [(kind, dns.encode_txt(rng.random_text(HEX if self.alphabet == HEX else BASE64, size).encode()))]
        if kind in (dns.NULL, dns.PRIVATE):
            return [(kind, rng.random_bytes(size))]
        return [(kind, {dns.MX: b"\0\x0a", dns.SRV: bytes(6)}.get(kind, b"") + dns.encode_name(self._build_name(size)))]


def _run_tunnel_session(builder: CaptureBuilder, channel: DnsChannel, activity_probability: float) -> None:
    """Poll while idle, and send queries back to back while there is data."""
    rng, time = builder.rng, builder.start
    poll = rng.choose_one(0.1, 0.5, 1, 1, 2, 4, rng.log_uniform(1, 30))
    header = rng.randint(6, 34)
    max_size = rng.choose_one(60, 110, 250, 250)
    max_count = rng.log_uniform_int(12, 2000)
    while channel.query_count < max_count and builder.is_active(time):
        if rng.bernoulli(activity_probability):
            direction = rng.choose_one("up", "up", "down", "both")
            for _ in range(rng.log_uniform_int(1, 60)):
                upstream_size = (
                    header if direction == "down" else max_size if rng.bernoulli(0.7) else rng.randint(header, max_size)
                )
                time = channel.exchange_data(
                    time, upstream_size, header if direction == "up" else rng.log_uniform_int(100, 1100)
                )
        time = channel.exchange_data(time, header, header) + rng.add_jitter(poll, 0.05)


@register_attack("over_dns", "dns_tunnel", 64, max_packets=1200)
def generate_over_dns(builder: CaptureBuilder) -> None:
    single = [
        (kind,)
        for kind in (
            dns.TXT,
            dns.TXT,
            dns.TXT,
            dns.NULL,
            dns.NULL,
            dns.CNAME,
            dns.MX,
            dns.A,
            dns.AAAA,
            dns.SRV,
            dns.PRIVATE,
        )
    ]
    kinds = builder.rng.choose_one(*single, *[(dns.TXT, dns.CNAME, dns.MX)] * 2)
    _run_tunnel_session(builder, DnsChannel(builder, kinds), builder.rng.choose_one(0.005, 0.03, 0.1, 0.5))


@register_attack("over_icmp", "icmp_tunnel", 28, max_packets=2500)
def generate_over_icmp(builder: CaptureBuilder) -> None:
    """Tunnel IP packets, a framed stream, shell text or equal chunks of a file in echo payloads."""
    rng, client, server = builder.rng, builder.network.create_internal_host(), builder.network.create_host()
    builder.label_attack([client], [server])
    ping = PingSession(builder, client, server)
    style = rng.choose_one("packets", "packets", "stream", "stream", "shell", "file")
    magic, readable, kernel_echoes = rng.random_bytes(rng.choose_one(0, 4, 5)), rng.bernoulli(0.35), rng.bernoulli(0.3)
    chunk_size = rng.log_uniform_int(32, 1400)
    poll = rng.choose_one(0.2, 0.5, 1, 1, 5)
    activity_probability = rng.log_uniform(0.05, 0.8)

    def encapsulate_payload(size: int) -> bytes:
        data = words.generate_text(rng, size, "{} {}\r\n") if readable or style == "shell" else rng.random_bytes(size)
        if style == "packets":
            addresses = bytes((10, 0, 0, 1, 10, 0, 0, 2))
            inner = (
                struct.pack("!HHHHBBH", 0x4500, 40 + size, ping.sequence, 0x4000, 64, 6, rng.getrandbits(16))
                + addresses
            )
            return (
                magic
                + inner
                + b"\xc3\x50\0\x16"
                + rng.random_bytes(8)
                + b"\x50\x18\1\xf6"
                + rng.random_bytes(2)
                + bytes(2)
                + data
            )
        if style == "stream":
            return magic + struct.pack("!8xIII", 2, size, ping.sequence) + data
        return rng.random_text(BASE64 if magic else LETTERS, size).encode() if style == "file" and readable else data

    time, max_count = builder.start, rng.log_uniform_int(30, 1200)
    while ping.sequence < max_count and builder.is_active(time):
        active, is_upstream = rng.bernoulli(activity_probability), rng.bernoulli(0.5)
        for _ in range(rng.log_uniform_int(1, 30) if active else 1):
            large = rng.choose_one(1380, rng.log_uniform_int(20, 1380)) * active
            small = rng.choose_one(0, 0, 36) * active
            request = encapsulate_payload(chunk_size if style == "file" else large if is_upstream else small)
            ping.send_echo(
                time,
                request,
                response=request
                if style == "file" or kernel_echoes
                else encapsulate_payload(small if is_upstream else large),
            )
            if kernel_echoes and active and style != "file":
                ping.send_echo_reply(time + server.rtt * 1.3, encapsulate_payload(small if is_upstream else large))
            time += server.rtt + rng.log_uniform(0.0005, 0.3)
        time += rng.add_jitter(poll, 0.05)
