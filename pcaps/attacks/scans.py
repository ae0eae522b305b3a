"""Port scans (many ports of few hosts) and sweeps (few ports of many hosts)."""

from collections.abc import Iterator

from pcaps.protocols import http, services, tls
from pcaps.scenarios import register_attack
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import PingSession, UdpFlow, build_ping_payload
from pcaps.wire.hosts import Host
from pcaps.wire.ip import send_arp
from pcaps.wire.random_source import RandomSource
from pcaps.wire.tcp import ACK, CLIENT, FIN, PSH, RST, SERVER, SYN, URG, TcpConnection

COMMON_PORTS = [80, 22, 443, 445, 21, 23, 25, 3389, 135, 139, 53, 110, 143, 3306, 8080, 111, 5900, 993, 995, 1723]
SWEPT_PORTS = [*COMMON_PORTS[:12], 2323, 5555, 7547, 8080, 8443, 1433, 6379, 502, 5900, 37215, 9200, 81]
BANNERS = {
    21: b"220 FTP server ready\r\n",
    22: b"SSH-2.0-OpenSSH_8.4p1\r\n",
    25: b"220 ESMTP\r\n",
    110: b"+OK ready\r\n",
}
CONNECT = -1  # a `flags` value: the scanner calls connect() instead of crafting segments


class PortProber:
    """The TCP probe parameters of one scanning tool."""

    def __init__(self, builder: CaptureBuilder, scanner: Host, flags: int) -> None:
        rng = builder.rng
        self.builder, self.scanner, self.flags = builder, scanner, flags
        self.port = None if flags == CONNECT else rng.choose_one(None, *[rng.randrange(1024, 65000)] * 2)
        self.window = rng.choose_one(1024, 1024, 512, 8192, 65535, rng.randrange(1, 65536))
        self.options = rng.choose_one("M", "M", "", "MSTNW")
        self.retries = rng.choose_one(0, 0, 1, 1, 2)
        self.timeout = rng.log_uniform(0.1, 2)
        self.resets = rng.bernoulli(0.6)
        if flags == CONNECT:  # the stack retransmits the SYN
            self.retries = rng.randint(0, 5)

    def probe_port(self, target: Host, port: int, time: float, state: str) -> None:
        connection = TcpConnection(self.builder, self.scanner, target, port, time, self.port)
        if self.flags == CONNECT:
            self._connect(connection, state)
            return
        connection.timestamps = False
        connection.send_segment(CLIENT, self.flags, window=self.window, syn_options=self.options)
        if state == "filtered":
            for retry in range(1, self.retries + 1):
                retry_connection = TcpConnection(
                    self.builder,
                    self.scanner,
                    target,
                    port,
                    time + retry * self.timeout,
                    self.port and self.port + retry,
                )
                retry_connection.timestamps = False
                retry_connection.send_segment(CLIENT, self.flags, window=self.window, syn_options=self.options)
        elif self.flags & ACK:
            connection.reset(SERVER, RST)
        elif state == "closed":
            connection.reject_syn()
        elif self.flags == SYN:
            connection.send_syn_ack(minimal_options=True)
            connection.reset(CLIENT, RST)

    def _connect(self, connection: TcpConnection, state: str) -> None:
        if state == "filtered":
            connection.send_unanswered_syn(self.retries)
        elif state == "closed":
            connection.send_rejected_syn()
        else:
            connection.open()
            connection.reset() if self.resets else connection.close()


def _choose_ports(rng: RandomSource, count: int) -> list[int]:
    if rng.bernoulli(0.5) or count > 5000:
        ports = list(range(1, count + 1))
    else:
        ports = list(dict.fromkeys(COMMON_PORTS + [rng.log_uniform_int(1, 65535) for _ in range(count * 3)]))[:count]
    return rng.sample(ports, len(ports)) if rng.bernoulli(0.7) else ports


def _choose_rate(rng: RandomSource, count: int, slow: bool) -> float:
    """Return probes per second, high enough that `count` probes take at most six hours."""
    return max(count / 21_600, rng.log_uniform(0.02, 1) if slow else rng.log_uniform(1, 30_000))


def _scan_ports(
    builder: CaptureBuilder, flags: int, count: int, slow: bool = False
) -> tuple[Host, Host, list[int], float]:
    """Run a port scan, and return the scanner, the first target, its open ports and the end time."""
    rng, scanner = builder.rng, builder.network.create_host()
    new_target = (
        rng.choose_one(
            builder.network.create_internal_host,
            builder.network.create_internal_host,
            builder.network.create_external_host,
        )
        if not scanner.hops
        else builder.network.create_internal_host
    )
    targets = [new_target() for _ in range(rng.choose_one(1, 1, 1, 3, 8) if count < 1100 else 1)]
    builder.label_attack([scanner], targets)
    prober, open_ports = PortProber(builder, scanner, flags), rng.sample(COMMON_PORTS, rng.log_uniform_int(1, 12))
    default_states = {target: rng.choose_one("closed", "closed", "filtered") for target in targets}
    probes = [(target, port) for port in _choose_ports(rng, count) for target in targets]
    for (target, port), time in zip(
        probes, builder.iter_paced_times(len(probes), _choose_rate(rng, len(probes), slow)), strict=False
    ):
        prober.probe_port(target, port, time, "open" if port in open_ports else default_states[target])
    return scanner, targets[0], open_ports, time


@register_attack("half_open", "port_scan", 12)
def generate_half_open(builder: CaptureBuilder) -> None:
    _scan_ports(
        builder,
        SYN,
        builder.rng.choose_one(100, 1000, builder.rng.log_uniform_int(20, 200), builder.rng.log_uniform_int(20, 4000)),
    )


@register_attack("every_port", "port_scan", 1, max_packets=200_000)
def generate_every_port(builder: CaptureBuilder) -> None:
    _scan_ports(builder, SYN, 65535)


@register_attack("connect", "port_scan", 8)
def generate_connect(builder: CaptureBuilder) -> None:
    _scan_ports(builder, CONNECT, builder.rng.log_uniform_int(20, 3000))


@register_attack("odd_flags", "port_scan", 10)
def generate_odd_flags(builder: CaptureBuilder) -> None:
    _scan_ports(
        builder,
        builder.rng.choose_one(0, FIN, FIN | PSH | URG, ACK, ACK, FIN | ACK, SYN | FIN),
        builder.rng.log_uniform_int(20, 2000),
    )


@register_attack("slow_scan", "port_scan", 8)
def generate_slow_scan(builder: CaptureBuilder) -> None:
    _scan_ports(
        builder, builder.rng.choose_one(SYN, SYN, CONNECT, FIN), builder.rng.log_uniform_int(30, 1000), slow=True
    )


@register_attack("versions", "port_scan", 10)
def generate_versions(builder: CaptureBuilder) -> None:
    """Scan, then send version probes to each open port."""
    rng = builder.rng
    scanner, target, open_ports, time = _scan_ports(
        builder, rng.choose_one(SYN, CONNECT), rng.log_uniform_int(20, 1000)
    )
    probes = (
        b"\r\n\r\n",
        b"GET / HTTP/1.0\r\n\r\n",
        b"OPTIONS / RTSP/1.0\r\n\r\n",
        b"HELP\r\n",
        tls.build_client_hello(rng, "", False, 1),
    )
    for port in open_ports:
        start = time + 0.2
        for probe in probes[: 1 if port in BANNERS else rng.randint(2, 5)]:
            connection = TcpConnection(builder, scanner, target, port, start).open()
            if port in BANNERS:
                connection.send_response(BANNERS[port])
            else:
                connection.wait(6 * (probe == probes[0]))
                connection.send_request(probe)
                connection.send_response(http.HttpProfile(rng).build_response(400)) if port in (
                    80,
                    8080,
                ) else connection.wait(rng.choose_one(0.01, 5))
            connection.close_or_reset()
            start = connection.time


def _send_udp_probe(socket: UdpFlow, time: float, filler: bytes, state: str) -> None:
    service = services.EXCHANGE_FACTORIES.get(socket.ports[1])
    request, response = service(socket.builder.rng) if service else (filler, None)
    socket.send_to_closed_port(time, request) if state == "closed" else socket.exchange_messages(
        time, request, response if state == "open" else None
    )


@register_attack("udp_ports", "port_scan", 12)
def generate_udp_ports(builder: CaptureBuilder) -> None:
    rng, scanner, target = builder.rng, builder.network.create_host(), builder.network.create_internal_host()
    builder.label_attack([scanner], [target])
    ports = _choose_ports(rng, rng.log_uniform_int(20, 2000))
    source_port = rng.choose_one(None, rng.randrange(32768, 65000))
    filler = rng.choose_one(b"", b"", b"\0", b"X", rng.random_bytes(4, 40))
    error_interval = rng.choose_one(0, 1, 1, 1e9)
    last_error = -10.0
    for port, time in zip(
        ports, builder.iter_paced_times(len(ports), max(len(ports) / 7200, rng.log_uniform(0.3, 3000))), strict=False
    ):
        state = (
            "open"
            if port in services.EXCHANGE_FACTORIES
            else "closed"
            if time - last_error >= error_interval
            else "filtered"
        )
        last_error = time if state == "closed" else last_error  # ICMP errors are rate-limited
        _send_udp_probe(UdpFlow(builder, scanner, target, port, source_port), time, filler, state)


def _iter_sweep_targets(
    builder: CaptureBuilder, scanner: Host, local: bool, slow: bool = False, in_order: float = 0.4
) -> Iterator[tuple[Host, float, bool]]:
    """Yield each target, its probe time and whether it is up: a subnet in order or shuffled, or random addresses."""
    rng = builder.rng
    count = builder.rng.choose_one(
        254, 254, builder.rng.log_uniform_int(16, 250), builder.rng.log_uniform_int(250, 3000)
    )
    builder.label_attack([scanner], [])
    first, scattered = 1 if local else rng.randrange(400) * 256, not local and rng.bernoulli(1 - in_order)
    offsets = rng.sample(range(1 << 17), count) if scattered else list(range(first, first + count))
    if rng.bernoulli(0.3):
        rng.shuffle(offsets)
    alive = rng.log_uniform(0.01, 0.5 if local else 0.25)
    for offset, time in zip(offsets, builder.iter_paced_times(count, _choose_rate(rng, count, slow)), strict=False):
        target = builder.network.get_internal_host(offset) if local else builder.network.get_external_host(offset)
        if target is not scanner:
            yield target, time, rng.bernoulli(alive)


def _create_scanner(builder: CaptureBuilder) -> tuple[Host, bool]:
    scanner = builder.network.create_host()
    return scanner, scanner.hops > 0 or builder.rng.bernoulli(0.4)


@register_attack("tcp_sweep", "host_sweep", 48, max_packets=2500)
def generate_tcp_sweep(builder: CaptureBuilder, slow: bool = False) -> None:
    rng, (scanner, local) = builder.rng, _create_scanner(builder)
    prober = PortProber(builder, scanner, rng.choose_one(SYN, SYN, SYN, CONNECT, CONNECT, CONNECT, ACK))
    ports, all_ports = rng.sample(SWEPT_PORTS, rng.choose_one(1, 1, 1, 2, 4)), rng.bernoulli(0.5)
    rounds = rng.choose_one(1, 1, 1, 2, 3)  # unanswered probes are repeated from another port
    for target, time, alive in _iter_sweep_targets(builder, scanner, local, slow):
        for port in (ports if all_ports else [rng.choice(ports)]) * rounds:
            prober.probe_port(target, port, time, rng.choose_one("open", "closed", "closed") if alive else "filtered")


@register_attack("worm", "host_sweep", 24, max_packets=2000)
def generate_worm(builder: CaptureBuilder) -> None:
    """Sweep random external addresses for login services, often at a low rate."""
    rng, scanner = builder.rng, builder.network.create_internal_host()
    prober = PortProber(builder, scanner, rng.choose_one(SYN, CONNECT, CONNECT))
    ports = [rng.choose_one(22, 23, 445, 3389, 1433, 5900), *rng.sample(SWEPT_PORTS, rng.choose_one(0, 0, 1, 3))]
    for target, time, alive in _iter_sweep_targets(builder, scanner, False, rng.bernoulli(0.6), in_order=0):
        for port in [rng.choice(ports)] * rng.choose_one(1, 1, 2):
            prober.probe_port(target, port, time, rng.choose_one("open", "closed", "closed") if alive else "filtered")


@register_attack("udp_sweep", "host_sweep", 12)
def generate_udp_sweep(builder: CaptureBuilder) -> None:
    rng, (scanner, local) = builder.rng, _create_scanner(builder)
    port = rng.choose_one(*services.EXCHANGE_FACTORIES, 1434, 40125, 623)
    source_port = rng.choose_one(None, rng.randrange(1024, 65000))
    filler = rng.choose_one(b"", b"\2", rng.random_bytes(4, 60))
    for target, time, alive in _iter_sweep_targets(builder, scanner, local):
        _send_udp_probe(
            UdpFlow(builder, scanner, target, port, source_port),
            time,
            filler,
            rng.choose_one("open", "closed") if alive else "filtered",
        )


@register_attack("ping_sweep", "host_sweep", 16)
def generate_ping_sweep(builder: CaptureBuilder, slow: bool = False) -> None:
    rng, (scanner, local) = builder.rng, _create_scanner(builder)
    size, attempt_count, also_tcp = rng.choose_one(0, 0, 8, None, None), rng.choose_one(1, 1, 2, 3), rng.bernoulli(0.3)
    probers = [(PortProber(builder, scanner, SYN), 443), (PortProber(builder, scanner, ACK), 80)] * also_tcp
    for target, time, alive in _iter_sweep_targets(builder, scanner, local, slow):
        ping = PingSession(builder, scanner, target)
        for retry in range(1 if alive else attempt_count):
            ping.send_echo(time + retry, build_ping_payload(scanner, time, size), alive)
        for prober, port in probers:
            prober.probe_port(target, port, time, "closed" if alive else "filtered")


@register_attack("arp_sweep", "host_sweep", 20)
def generate_arp_sweep(builder: CaptureBuilder, slow: bool = False) -> None:
    builder.ipv6 = False
    scanner = builder.network.create_internal_host()
    attempt_count = builder.rng.choose_one(1, 2, 2, 3)
    timeout = builder.rng.log_uniform(0.1, 2)
    for target, time, alive in _iter_sweep_targets(builder, scanner, local=True, slow=slow):
        for retry in range(1 if alive else attempt_count):
            send_arp(builder, scanner, target, time + retry * timeout, alive)


@register_attack("slow_sweep", "host_sweep", 12)
def generate_slow_sweep(builder: CaptureBuilder) -> None:
    builder.rng.choose_one(generate_tcp_sweep, generate_tcp_sweep, generate_ping_sweep, generate_arp_sweep)(
        builder, slow=True
    )


@register_attack("dense_scan", "port_scan", 24)
def generate_dense_scan(builder: CaptureBuilder) -> None:
    """Scan many ports of many hosts at a high rate, by host, by port or in random order, in one or several passes."""
    rng, scanner = builder.rng, builder.network.create_host()
    targets = [builder.network.create_internal_host() for _ in range(rng.log_uniform_int(1, 40))]
    builder.label_attack([scanner], targets)
    ports = _choose_ports(rng, rng.log_uniform_int(25, 3000 // len(targets)))
    probes = [(target, port) for target in targets for port in ports]
    rng.choose_one(rng.shuffle, lambda each: each.sort(key=lambda probe: probe[1]), lambda each: None)(probes)
    probes *= rng.choose_one(1, 1, 2, 3)
    prober, state = PortProber(builder, scanner, rng.choose_one(SYN, CONNECT)), rng.choose_one("closed", "filtered")
    times = builder.iter_paced_times(len(probes), rng.log_uniform(200, 100_000))
    for (target, port), time in zip(probes, times, strict=False):
        prober.probe_port(target, port, time, "open" if port in COMMON_PORTS[:2] else state)
