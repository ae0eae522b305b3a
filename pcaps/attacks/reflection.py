"""Amplification: the responses that reach the victim, and the spoofed requests that reach the reflectors."""

import struct
from collections.abc import Callable

from pcaps.protocols import der, dns, services, words
from pcaps.scenarios import register_attack
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.random_source import RandomSource
from pcaps.wire.tcp import SERVER, TcpConnection

AmplifiedExchange = tuple[bytes, list[bytes]]  # a request and its response datagrams


def _build_dns_exchange(rng: RandomSource) -> AmplifiedExchange:
    zone, kind = words.generate_domain(rng), rng.choose_one(dns.ANY, dns.ANY, dns.TXT, dns.RRSIG, dns.DNSKEY)
    records = {
        dns.TXT: dns.encode_txt(words.generate_text(rng, 200, "{}-verification={} ")),
        dns.RRSIG: dns.build_rrsig(rng, zone),
        dns.DNSKEY: b"\1\0\3\x08" + rng.random_bytes(260),
    }
    request = dns.build_query(rng.getrandbits(16), zone, kind, edns=True)
    kinds = list(records) if kind == dns.ANY else [kind]
    return request, [
        dns.build_response(
            request, [(record_type, records[record_type]) for record_type in rng.choices(kinds, k=rng.randint(3, 14))]
        )
    ]


def _build_ntp_exchange(rng: RandomSource) -> AmplifiedExchange:
    entries = b"".join(bytes(12) + rng.random_bytes(12) + bytes(48) for _ in range(6))
    return b"\x17\0\3\x2a" + bytes(4), [
        bytes((0xD7, index)) + b"\3\x2a\0\6\0\x48" + entries for index in range(rng.log_uniform_int(2, 60))
    ]


def _build_memcached_exchange(rng: RandomSource) -> AmplifiedExchange:
    count, text = rng.log_uniform_int(2, 40), words.generate_text(rng, 1392, "STAT {}_{} 0\r\n")
    return b"\0\1\0\0\0\1\0\0stats\r\n", [struct.pack("!4H", 1, index, count, 0) + text for index in range(count)]


def _build_cldap_exchange(rng: RandomSource) -> AmplifiedExchange:
    names = der.encode_tag(0x31, der.encode_octets(words.generate_text(rng, rng.randint(1300, 2900), "CN={},DC={},")))
    entry = der.encode_tag(
        0x64, b"\4\0", der.encode_sequence(der.encode_sequence(der.encode_octets(b"namingContexts"), names))
    )
    search = der.encode_tag(
        0x63, b"\4\0\x0a\1\0\x0a\1\0\2\1\0\2\1\0\1\1\0", der.encode_tag(0x87, b"objectclass"), der.encode_sequence()
    )
    return der.encode_sequence(der.encode_integer(1), search), [der.encode_sequence(der.encode_integer(1), entry)]


def _create_repeating_factory(
    exchange: Callable[[RandomSource], services.Exchange], max_count: int
) -> Callable[[RandomSource], AmplifiedExchange]:
    def build_exchange(rng: RandomSource) -> AmplifiedExchange:
        request, response = exchange(rng)
        return request, [response] * rng.log_uniform_int(1, max_count)

    return build_exchange


def _create_text_factory(
    request: bytes, pattern: str, low: int, high: int
) -> Callable[[RandomSource], AmplifiedExchange]:
    return lambda rng: (request, [words.generate_text(rng, rng.log_uniform_int(low, high), pattern)])


def _build_binary_exchange(rng: RandomSource) -> AmplifiedExchange:
    """Return an exchange of a generic binary discovery protocol."""
    start = rng.random_bytes(4)
    return start + rng.random_bytes(1, 30), [
        start + (rng.random_bytes(rng.randint(4, 30)) + bytes(8)) * rng.log_uniform_int(6, 40)
    ]


REFLECTORS: list[tuple[int, Callable[[RandomSource], AmplifiedExchange]]] = [
    *[(53, _build_dns_exchange)] * 4,
    *[(123, _build_ntp_exchange)] * 2,
    (11211, _build_memcached_exchange),
    (389, _build_cldap_exchange),
    (1900, _create_repeating_factory(services.build_ssdp_exchange, 12)),
    (161, _create_repeating_factory(lambda rng: services.build_snmp_exchange(rng, rng.randint(40, 200), bulk=True), 1)),
    (137, _create_repeating_factory(services.build_netbios_status_exchange, 1)),
    (3478, _create_repeating_factory(services.build_stun_exchange, 1)),
    (19, _create_repeating_factory(lambda rng: (b"\0", bytes(range(33, 127)) * rng.randint(5, 50)), 1)),
    (3702, _create_text_factory(b"<:/>", "<wsd:{}>urn:{}</wsd>", 600, 3000)),
    (1434, _create_text_factory(b"\2", "ServerName;{};InstanceName;{};", 150, 900)),
    (5683, _create_text_factory(b"\x40\1\1\1\xbb.well-known\4core", "</{}/{}>;ct=0,", 200, 1200)),
    *[(port, _build_binary_exchange) for port in (111, 500, 3283, 5353, 10001, 27015, 32414, 47808)],
]


@register_attack("at_the_victim", "amplification", 26, max_packets=5000)
def generate_at_the_victim(builder: CaptureBuilder) -> None:
    rng, victim = builder.rng, builder.network.create_internal_host()
    vectors = [
        (port, [factory(rng)[1] for _ in range(5)])
        for port, factory in rng.sample(REFLECTORS, rng.choose_one(1, 1, 1, 2, 3))
    ]
    reflectors = [
        (builder.network.create_external_host(), *rng.choice(vectors)) for _ in range(rng.log_uniform_int(8, 5000))
    ]
    builder.label_attack([host for host, _, _ in reflectors] if len(reflectors) < 300 else [], [victim])
    builder.directions = "servers" if builder.directions == "clients" else builder.directions
    target_port = rng.choose_one(None, None, 80, 443, rng.randrange(1024, 65535))
    for time in builder.iter_paced_times(rng.log_uniform_int(600, 5000), rng.log_uniform(100, 300_000)):
        reflector, port, responses = rng.choice(reflectors)
        socket = UdpFlow(builder, victim, reflector, port, target_port or rng.randrange(1024, 65536))
        for index, response in enumerate(responses[reflector.v4[3] % 5]):
            socket.send_response(time + index * 0.00005, response)


@register_attack("at_the_reflector", "amplification", 16, max_packets=4000)
def generate_at_the_reflector(builder: CaptureBuilder) -> None:
    """Send requests with the victim's spoofed address, which is therefore labelled as the attacker."""
    rng, spoofed_host = builder.rng, builder.network.create_external_host()
    port, factory = rng.choice(REFLECTORS[:11])
    reflectors = [builder.network.create_internal_host() for _ in range(rng.log_uniform_int(1, 40))]
    builder.label_attack([spoofed_host], reflectors)
    (request, responses), source_port, answered = factory(rng), rng.choose_one(None, None, 80, 443), rng.bernoulli(0.75)
    for time in builder.iter_paced_times(rng.log_uniform_int(300, 4000), rng.log_uniform(20, 10_000)):
        socket = UdpFlow(builder, spoofed_host, rng.choice(reflectors), port, source_port or rng.randrange(1024, 65536))
        socket.send_request(time, request)
        for index, response in enumerate(responses * answered):
            socket.send_response(time + socket.server.rtt + index * 0.00005, response)


@register_attack("syn_acks", "amplification", 14)
def generate_syn_acks(builder: CaptureBuilder) -> None:
    rng, victim = builder.rng, builder.network.create_internal_host()
    builder.label_attack([], [victim])
    builder.directions = "servers" if builder.directions == "clients" else builder.directions
    reflectors = [
        (builder.network.create_external_host(), rng.choose_one(80, 80, 443, 443, 22, 179))
        for _ in range(rng.log_uniform_int(100, 6000))
    ]
    repeats, resets = rng.choose_one((), (), (1, 3, 7)), rng.bernoulli(0.3)
    for time in builder.iter_paced_times(rng.log_uniform_int(1000, 8000), rng.log_uniform(300, 200_000)):
        reflector, port = rng.choice(reflectors)
        connection = TcpConnection(builder, victim, reflector, port, time, rng.randrange(1024, 65536))
        connection.timestamps, connection.sender = False, SERVER
        connection.send_syn_ack(minimal_options=rng.bernoulli(0.7))
        connection.reset() if resets else connection.retransmit_syn(SERVER, repeats)
