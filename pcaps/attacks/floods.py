"""Floods of TCP segments, UDP datagrams and ICMP."""

from collections.abc import Iterator

from pcaps.scenarios import register_attack
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import PingSession, UdpFlow, build_ping_payload, send_icmp_error
from pcaps.wire.hosts import Host
from pcaps.wire.ip import Route
from pcaps.wire.random_source import BASE62, RandomSource
from pcaps.wire.tcp import ACK, CLIENT, FIN, PSH, RST, SERVER, SYN, TcpConnection


def _iter_flood_senders(
    builder: CaptureBuilder, victim: Host, min_rate: float = 60, single_source: bool = False
) -> Iterator[tuple[Host, float]]:
    """Yield the sender and time of each packet: one host, a botnet, or a new spoofed address each time."""
    rng = builder.rng
    kind = "one" if single_source else rng.choose_one("one", "one", "botnet", "forged")
    senders = {"one": 1, "botnet": rng.log_uniform_int(3, 300), "forged": 0}[kind]
    attackers = [
        builder.network.create_host() if senders == 1 else builder.network.create_external_host()
        for _ in range(senders)
    ]
    builder.label_attack(attackers, [victim])
    for time in builder.iter_paced_times(rng.log_uniform_int(800, 10_000), rng.log_uniform(min_rate, 200_000)):
        yield rng.choice(attackers) if attackers else builder.network.create_external_host(), time


def _iter_source_ports(rng: RandomSource) -> Iterator[int]:
    port, style = rng.randrange(1024, 60000), rng.choose_one("rising", "rising", "random", "random", "fixed")
    while True:
        port = port % 65535 + 1 if style == "rising" else rng.randrange(1024, 65536) if style == "random" else port
        yield port


def _send_tcp_flood(builder: CaptureBuilder, flags: int, many_ports: bool = False) -> None:
    rng, victim = builder.rng, builder.network.create_internal_host()
    port = rng.choose_one(80, 80, 80, 443, 443, 22, 25, 445, 8080, rng.randrange(1024, 65535))
    window = rng.choose_one(512, 64, 8192, 65535, 0)
    options = rng.choose_one("", "", "M", "MSTNW", "MNWNNS")
    data = rng.choose_one(b"", b"", b"", b"X" * 120, rng.random_bytes(16, 900))
    port_state = (
        rng.choose_one("silent", "closed") if many_ports else rng.choose_one("silent", "closed", "open", "open")
    )
    answered, resets, repeats = rng.choose_one(1, 1, rng.random()), rng.bernoulli(0.4), rng.choose_one((), (), (1, 3))
    for (sender, time), source_port in zip(_iter_flood_senders(builder, victim), _iter_source_ports(rng), strict=False):
        connection = TcpConnection(
            builder, sender, victim, rng.randrange(1, 65536) if many_ports else port, time, source_port
        )
        connection.timestamps = False
        connection.send_segment(CLIENT, flags, data, window or rng.getrandbits(16), options)
        if port_state == "silent" or flags & RST or not rng.bernoulli(answered):
            continue
        if flags != SYN:
            connection.reset(SERVER, RST)
        elif port_state == "closed":
            connection.reject_syn()
        else:
            connection.next_seq[CLIENT] -= len(data)
            connection.send_syn_ack(minimal_options=True)
            connection.reset(CLIENT, RST) if resets else connection.retransmit_syn(SERVER, repeats)


@register_attack("one_port", "syn_flood", 20, max_packets=12_000)
def generate_one_port(builder: CaptureBuilder) -> None:
    _send_tcp_flood(builder, SYN)


@register_attack("many_ports", "syn_flood", 10, max_packets=12_000)
def generate_many_ports(builder: CaptureBuilder) -> None:
    _send_tcp_flood(builder, SYN, many_ports=True)


@register_attack("other_flags", "syn_flood", 12)
def generate_other_flags(builder: CaptureBuilder) -> None:
    _send_tcp_flood(builder, builder.rng.choose_one(ACK, ACK, PSH | ACK, RST, RST | ACK, FIN | ACK))


def _iter_payloads(rng: RandomSource) -> Iterator[bytes]:
    size = rng.choose_one(
        0, 1, 18, 64, 512, 1024, 1400, 1472, rng.log_uniform_int(8, 1400), rng.log_uniform_int(1500, 8000)
    )
    fixed = rng.choose_one(bytes(size), b"X" * size, rng.random_bytes(size), rng.random_text(BASE62, size).encode())
    style = rng.choose_one("fixed", "fixed", "random", "any size")
    while True:
        yield fixed if style == "fixed" else rng.random_bytes(size if style == "random" else rng.randint(0, size))


@register_attack("datagrams", "udp_flood", 28, max_packets=6000)
def generate_datagrams(builder: CaptureBuilder, single_source: bool = False) -> None:
    rng, victim = builder.rng, builder.network.create_internal_host()
    port = rng.choose_one(0, 0, 0, 80, 443, 53, 123, 27015, rng.randrange(1024, 65535))
    errors = rng.choose_one(0, 0, 0.01, 1)
    port = port or single_source * rng.randrange(1, 65536)
    sockets: dict[tuple[Host, int, int], UdpFlow] = {}
    source_ports = _iter_source_ports(rng) if rng.bernoulli(0.6) and not single_source else None
    for (sender, time), payload in zip(
        _iter_flood_senders(builder, victim, 300 + 1200 * single_source, single_source),
        _iter_payloads(rng),
        strict=False,
    ):
        key = (
            sender,
            port or rng.randrange(1, 65536),
            next(source_ports) if source_ports else 32768 + sender.port_cursor % 28000,
        )
        socket = sockets[key] = sockets.get(key) or UdpFlow(builder, sender, victim, key[1], key[2], stream=True)
        socket.send_to_closed_port(time, payload) if rng.bernoulli(errors) else socket.send_request(time, payload)


@register_attack("echoes", "icmp_flood", 24, max_packets=3500)
def generate_echoes(builder: CaptureBuilder, single_source: bool = False) -> None:
    rng, victim = builder.rng, builder.network.create_internal_host()
    answered = rng.choose_one(0, 1, 1, rng.random())
    default_payload = rng.bernoulli(0.4)
    new_identifiers = rng.bernoulli(0.2)
    size = rng.choose_one(None, None, 1000, 1472, 20_000)
    ping_sessions: dict[Host, PingSession] = {}
    for (sender, time), payload in zip(
        _iter_flood_senders(builder, victim, 100, single_source), _iter_payloads(rng), strict=False
    ):
        if new_identifiers or sender not in ping_sessions:
            ping_sessions[sender] = PingSession(builder, sender, victim)
        ping_sessions[sender].send_echo(
            time, build_ping_payload(sender, time, size) if default_payload else payload, rng.bernoulli(answered)
        )


@register_attack("errors", "icmp_flood", 4, max_packets=5000)
def generate_errors(builder: CaptureBuilder) -> None:
    """Unreachable or time-exceeded messages about packets that were never sent."""
    victim, expired = builder.network.create_internal_host(), builder.rng.bernoulli(0.3)
    for sender, time in _iter_flood_senders(builder, victim, 500):
        quoted_flow = UdpFlow(builder, victim, sender, builder.rng.randrange(33000, 34000))
        quoted_flow.routes[0].is_captured = False
        send_icmp_error(Route(builder, sender, victim), time, quoted_flow.send_request(time, b""), expired)


@register_attack("one_socket", "udp_flood", 40, max_packets=6000)
def generate_one_socket(builder: CaptureBuilder) -> None:
    """Flood in a single flow. It yields only one or two flow snapshots, so the scenario has more captures."""
    generate_datagrams(builder, single_source=True)


@register_attack("one_pinger", "icmp_flood", 24, max_packets=3500)
def generate_one_pinger(builder: CaptureBuilder) -> None:
    generate_echoes(builder, single_source=True)
