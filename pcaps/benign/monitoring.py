"""Monitoring traffic: periodic checks of many hosts and ports."""

from pcaps.protocols import http, services, tls, words
from pcaps.scenarios import register_benign
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import PingSession, UdpFlow, build_ping_payload, send_icmp_error
from pcaps.wire.hosts import Host
from pcaps.wire.ip import Route
from pcaps.wire.tcp import SERVER, TcpConnection


@register_benign("health_checks", 24, (60, 7200), max_packets=2500)
def generate_health_checks(builder: CaptureBuilder, host: Host) -> None:
    rng = builder.rng
    path = rng.choose_one("/health", "/healthz", "/status", "/ping", "/", "/metrics", "/ready", "/server-status?auto")
    agent = rng.choose_one(
        "ELB-HealthChecker/2.0", "kube-probe/1.28", "Prometheus/2.48.0", "check_http/v2.3", "Consul Health Check", ""
    )
    http_profile, port = http.HttpProfile(rng, False, agent=agent), rng.choose_one(443, 9100, *http.PORTS)
    targets = [builder.network.create_internal_host() for _ in range(rng.log_uniform_int(1, 10))]
    period = rng.choose_one(2, 5, 10, 15, 30, 60)
    size = rng.log_uniform_int(3000, 30_000) if path == "/metrics" else rng.log_uniform_int(2, 300)
    for tick in builder.iter_periodic_times(max(period, (builder.end - builder.start) / 3000)):
        for index, target in enumerate(targets):
            connection = tls.open_connection(builder, host, target, port, tick + period * index / len(targets))
            connection.exchange_messages(
                http_profile.build_get(path), http_profile.build_response(200, size, http.JSON)
            )
            connection.close(SERVER * (port % 2))


@register_benign("port_checks", 8, (120, 7200))
def generate_port_checks(builder: CaptureBuilder, host: Host) -> None:
    """Connect to the same services in each round and disconnect. A few of them are down."""
    rng = builder.rng
    ports = (22, 25, 80, 443, 445, 3306, 3389, 5432, 6379, 8080, 10050)
    targets = [builder.network.create_internal_host() for _ in range(rng.log_uniform_int(1, 30))]
    checks = [
        (target, port, rng.bernoulli(0.95))
        for target in targets
        for port in rng.sample(ports, rng.log_uniform_int(1, 4))
    ]
    period, resets = rng.choose_one(10, 30, 60, 300), rng.bernoulli(0.4)
    interval = rng.choose_one(0.01, period / len(checks))
    for tick in builder.iter_periodic_times(max(period, (builder.end - builder.start) / 300)):
        for index, (target, port, is_up) in enumerate(checks):
            connection = TcpConnection(builder, host, target, port, tick + index * interval)
            if not is_up:
                connection.send_rejected_syn()
                continue
            connection.open()
            if port in (22, 25):
                connection.send_response(b"SSH-2.0-OpenSSH_9.2p1\r\n" if port == 22 else b"220 mail ESMTP Postfix\r\n")
            connection.reset() if resets else connection.close()


@register_benign("ping_monitor", 6, (120, 7200))
def generate_ping_monitor(builder: CaptureBuilder, host: Host) -> None:
    rng = builder.rng
    targets = [(builder.network.create_host(), rng.bernoulli(0.95)) for _ in range(rng.log_uniform_int(2, 50))]
    period, echoes, interval = rng.choose_one(10, 30, 60, 300), rng.choose_one(1, 3, 5), rng.choose_one(0.025, 0.5)
    for tick in builder.iter_periodic_times(max(period, (builder.end - builder.start) / 300)):
        for index, (target, is_up) in enumerate(targets):
            ping = PingSession(builder, host, target)
            for time in (tick + index * interval + echo for echo in range(echoes)):
                ping.send_echo(time, build_ping_payload(host, time), is_up)


@register_benign("ping", 12, (5, 1800), max_packets=1200)
def generate_ping(builder: CaptureBuilder, host: Host) -> None:
    """A manual or watchdog ping, sometimes large to test the path MTU, or with a device's fixed payload."""
    rng = builder.rng
    series, answered = PingSession(builder, host, builder.network.create_host()), rng.bernoulli(0.85)
    size = rng.choose_one(None, None, None, 0, 100, 1000, 1472, 2000)
    fixed = rng.choose_one(None, None, None, b"\0", b"\xab\xcd")
    for time in builder.iter_periodic_times(rng.choose_one(0.2, 1, 1, 1, 1, 5, 30)):
        series.send_echo(time, build_ping_payload(host, time, size) if fixed is None else fixed * 36, answered)


@register_benign("snmp_polling", 6, (120, 7200))
def generate_snmp_polling(builder: CaptureBuilder, host: Host) -> None:
    rng = builder.rng
    targets = [
        (builder.network.create_internal_host(), rng.log_uniform_int(1, 25), rng.bernoulli(0.93))
        for _ in range(rng.log_uniform_int(1, 40))
    ]
    values = rng.log_uniform_int(1, 40)
    for tick in builder.iter_periodic_times(max(rng.choose_one(30, 60, 300), (builder.end - builder.start) / 300)):
        for index, (target, requests, is_up) in enumerate(targets):
            socket, time = UdpFlow(builder, host, target, 161), tick + index * 0.2
            for _ in range(requests if is_up else 2):
                request, response = services.build_snmp_exchange(rng, values, bulk=values > 8)
                time = socket.exchange_messages(time, request, response if is_up else None, 0.002 if is_up else 1)


@register_benign("traceroute", 20, (20, 600), max_packets=1500)
def generate_traceroute(builder: CaptureBuilder, host: Host) -> None:
    rng, by_udp = builder.rng, builder.rng.bernoulli(0.6)
    for time in builder.iter_poisson_times(200):
        target, port = builder.network.create_external_host(), 33434
        series = PingSession(builder, host, target)
        for hop in range(1, target.hops + 2):
            router = builder.network.create_external_host() if hop > 1 else builder.network.gateway
            answers = rng.bernoulli(0.8)
            for _ in range(3):
                socket, arrived = UdpFlow(builder, host, target, port), hop > target.hops
                socket.routes[0].ttl = series.routes[0].ttl = hop
                probe = (
                    socket.send_request(time, bytes(range(64, 96)))
                    if by_udp
                    else series.send_echo(time, bytes(64), arrived)
                )
                if arrived and by_udp:
                    send_icmp_error(socket.routes[1], time + target.rtt, probe)
                elif answers and not arrived:
                    send_icmp_error(
                        Route(builder, router, host, True), time + target.rtt * hop / target.hops, probe, expired=True
                    )
                time, port = time + (0.002 if by_udp else 0.3), port + 1


@register_benign("log_shipping", 6, (10, 3600))
def generate_log_shipping(builder: CaptureBuilder, host: Host) -> None:
    """Syslog or metrics over UDP, without responses."""
    rng = builder.rng
    port, name = rng.choose_one(514, 514, 8125), words.generate_machine_name(rng).lower()
    senders = [builder.network.create_internal_host() for _ in range(rng.log_uniform_int(1, 12))]
    sockets = [UdpFlow(builder, sender, host, port) for sender in senders]
    for time in builder.iter_poisson_times(rng.log_uniform(0.01, 10)):
        line = f"<{rng.randint(8, 190)}>May 14 09:21:07 {name} app[{rng.log_uniform_int(100, 9999)}]: ".encode() * (
            port == 514
        )
        rng.choice(sockets).send_request(
            time, line + words.generate_text(rng, rng.log_uniform_int(30, 400), "{} {} " if line else "{}.{}:1|c\n")
        )


@register_benign("service_checks", 40, (180, 3600), max_packets=5000)
def generate_service_checks(builder: CaptureBuilder, host: Host) -> None:
    """Check many ports of a few servers, or one port of many, in each round. Up to a third of the services are down."""
    rng = builder.rng
    port_count, host_count = rng.choose_one((rng.randint(8, 45), rng.choose_one(1, 1, 3)), (1, rng.randint(8, 60)))
    candidates = [22, 25, 80, 110, 143, 443, 445, 993, 3306, 3389, 5432, 6379, *range(8000, 8020), *range(9090, 9110)]
    ports, down_ratio = rng.sample(candidates, port_count), rng.uniform(0.05, 0.33)
    targets = [builder.network.create_internal_host() for _ in range(host_count)]
    checks = [(target, port, rng.bernoulli(down_ratio)) for target in targets for port in ports]
    period, is_filtered, resets = rng.choose_one(15, 30, 60, 120), rng.bernoulli(0.3), rng.bernoulli(0.3)
    interval = rng.choose_one(0.002, 0.05, 0.2, period / len(checks))
    for tick in builder.iter_periodic_times(period):
        for index, (target, port, is_down) in enumerate(checks):
            connection = TcpConnection(builder, host, target, port, tick + index * interval)
            if is_down:
                connection.send_unanswered_syn(2) if is_filtered else connection.send_rejected_syn()
            else:
                connection.open()
                connection.reset() if resets else connection.close()


@register_benign("closed_collector", 16, (30, 900), max_packets=2500)
def generate_closed_collector(builder: CaptureBuilder, host: Host) -> None:
    """Hosts send logs or metrics to a collector that is down, and receive an ICMP error for each datagram."""
    rng = builder.rng
    port, keeps_socket = rng.choose_one(514, 8125, 2055, 53, 123), rng.bernoulli(0.5)
    senders = [builder.network.create_internal_host() for _ in range(rng.log_uniform_int(1, 60))]
    sockets = [UdpFlow(builder, sender, host, port) for sender in senders]
    for time in builder.iter_poisson_times(rng.log_uniform(0.1, 3)):
        socket = rng.choice(sockets) if keeps_socket else UdpFlow(builder, rng.choice(senders), host, port)
        socket.send_to_closed_port(time, words.generate_text(rng, rng.log_uniform_int(30, 1200), "{} {} "))
