"""Web clients: browsers, NAT gateways and programs."""

from pcaps.protocols import dns, http, tls, words
from pcaps.scenarios import register_benign
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.hosts import Host
from pcaps.wire.random_source import BASE64
from pcaps.wire.tcp import SERVER, TcpConnection


def send_quic_transfer(builder: CaptureBuilder, client: Host, server: Host, time: float, size: int) -> None:
    rng, socket = builder.rng, UdpFlow(builder, client, server, 443, stream=True)
    ids, datagram_size = (rng.random_bytes(8), rng.random_bytes(8)), rng.choose_one(1200, 1250, 1252, 1350)

    def build_long_packet(endpoint: int, kind: bytes, token: bytes) -> bytes:
        start = kind + b"\0\0\0\1\x08" + ids[endpoint] + b"\x08" + ids[1 - endpoint] + token
        return (
            start
            + (0x4000 | datagram_size - len(start) - 2).to_bytes(2)
            + rng.random_bytes(datagram_size - len(start) - 2)
        )

    def build_short_packet(endpoint: int, length: int) -> bytes:
        return bytes([64 | rng.getrandbits(5)]) + ids[endpoint] + rng.random_bytes(length - 9)

    time = socket.exchange_messages(time, build_long_packet(0, b"\xc3", b"\0"), build_long_packet(1, b"\xe3", b""))
    socket.send_request(time, build_short_packet(0, rng.log_uniform_int(80, 900)))
    for index in range(size // datagram_size + 1):
        time += server.rtt if index % 24 == 0 else rng.log_uniform(0.00002, 0.001)
        socket.send_response(
            time,
            build_short_packet(
                1, datagram_size if index < size // datagram_size else rng.log_uniform_int(40, datagram_size)
            ),
        )
        if index % 5 == 0:
            socket.send_request(time + client.rtt, build_short_packet(0, rng.randint(31, 45)))


def fetch_objects(
    builder: CaptureBuilder,
    client: Host,
    server: Host,
    port: int,
    time: float,
    http_profile: http.HttpProfile,
    object_count: int,
) -> None:
    """Fetch `object_count` objects on one browser connection, stay idle, and close it."""
    rng = builder.rng
    connection = tls.open_connection(builder, client, server, port, time, http_profile.name)
    for _ in range(object_count):
        status = rng.choose_one(*[200] * 12, 304, 304, 302, 204, 404)
        if rng.bernoulli(0.12):
            request = http_profile.build_post(
                words.generate_page_path(rng), words.generate_json(rng, rng.log_uniform_int(20, 3000)), http.JSON
            )
            kind = http.JSON
        elif rng.bernoulli(0.4):
            request, kind = http_profile.build_get(words.generate_page_path(rng)), http.HTML
        else:
            request, kind = http_profile.build_get(words.generate_asset_path(rng)), http.BINARY
        size = rng.log_uniform_int(200, 300_000 if rng.bernoulli(0.1) else 12_000)
        connection.exchange_messages(
            request, http_profile.build_response(status, size, kind), rng.log_uniform(0.001, 0.3)
        )
        connection.wait(rng.log_uniform(0.001, 3))
    for _ in range(rng.choose_one(0, 0, 0, 1, 4)):
        connection.wait(45)
        connection.send_keepalive()
    connection.wait(rng.choose_one(0, 0, 5, rng.log_uniform(0.1, 60)))
    connection.close_or_reset()


def load_page(builder: CaptureBuilder, client: Host, time: float) -> None:
    """Load a page and its third-party resources."""
    rng = builder.rng
    for index in range(rng.log_uniform_int(1, 14)):
        name = words.generate_cdn_name(rng) if index and rng.bernoulli(0.25) else words.generate_hostname(rng)
        server = builder.network.get_external_host(rng.log_uniform_int(1, 3000) * 41)  # a few servers are popular
        start = dns.resolve_name(builder, client, name, time) if rng.bernoulli(0.75) else time
        if rng.bernoulli(0.15):
            send_quic_transfer(builder, client, server, start, rng.log_uniform_int(2000, 120_000))
        elif rng.bernoulli(0.9):
            http_profile, port = http.HttpProfile(rng, browser=True, name=name), rng.choose_one(443, 443, 443, 443, 80)
            for _ in range(rng.choose_one(1, 1, 1, 1, 2, 6)):  # some are preconnects that stay unused
                fetch_objects(
                    builder,
                    client,
                    server,
                    port,
                    start + rng.random() / 50,
                    http_profile,
                    rng.log_uniform_int(1, 7) - rng.bernoulli(0.15),
                )
        time += rng.log_uniform(0.005, 0.8)


@register_benign("browsing", 14, (10, 3600))
def generate_browsing(builder: CaptureBuilder, host: Host) -> None:
    for time in builder.iter_poisson_times(builder.rng.log_uniform(4, 200)):
        load_page(builder, host, time)


@register_benign("nat_gateway", 8, (5, 600), max_packets=25_000)
def generate_nat_gateway(builder: CaptureBuilder, host: Host) -> None:
    rng = builder.rng
    for time in builder.iter_poisson_times(rng.log_uniform(0.03, 2)):
        load_page(builder, host, time)
        if rng.bernoulli(0.15):
            TcpConnection(
                builder, host, builder.network.create_external_host(), rng.choose_one(443, 80, 5228, 993, 7680), time
            ).send_unanswered_syn(rng.randint(0, 3))


@register_benign("crawler", 28, (20, 1800), max_packets=4000)
def generate_crawler(builder: CaptureBuilder, host: Host) -> None:
    """Either a search engine's round of many sites, or a mirror of one."""
    rng = builder.rng
    agent = rng.choose_one(
        "Mozilla/5.0 (compatible; Searchbot/2.1; +http://example.com/bot.html)", "Wget/1.21", "Scrapy/2.11"
    )
    sites = [
        (
            builder.network.create_external_host(),
            http.HttpProfile(rng, False, words.generate_hostname(rng), agent),
            rng.choose_one(80, 443),
        )
        for _ in range(rng.choose_one(1, 5, 200))
    ]
    for time in builder.iter_periodic_times(rng.log_uniform(0.2, 10), rng.log_uniform(0.05, 1)):
        server, http_profile, port = rng.choice(sites)
        if len(sites) > 5:
            time = dns.resolve_name(builder, host, http_profile.name, time)
            if rng.bernoulli(0.06):
                TcpConnection(builder, host, server, port, time).send_unanswered_syn(2)
                continue
        connection = tls.open_connection(builder, host, server, port, time, http_profile.name)
        for _ in range(rng.log_uniform_int(1, 4)):
            path = rng.choose_one("/robots.txt", "/sitemap.xml", *[words.generate_page_path(rng)] * 12)
            connection.exchange_messages(
                http_profile.build_get(path),
                http_profile.build_response(rng.choose_one(*[200] * 9, 301, 404), rng.log_uniform_int(1000, 40_000)),
            )
        connection.close_or_reset()


@register_benign("api_client", 40, (10, 1800), max_packets=3500)
def generate_api_client(builder: CaptureBuilder, host: Host) -> None:
    rng = builder.rng
    server = builder.network.create_host()
    port = rng.choose_one(443, 443, 8443, 9200, *http.PORTS)
    http_profile = http.HttpProfile(rng, False)
    token = f"Authorization: Bearer {rng.random_text(BASE64, rng.log_uniform_int(24, 400))}"
    calls = rng.choose_one(1, 1, 10, 100)
    resources, connection = rng.sample(words.WORDS, 5), None
    for index, time in enumerate(builder.iter_poisson_times(rng.log_uniform(0.05, 20)), 1):
        connection = connection or tls.open_connection(builder, host, server, port, time, http_profile.name)
        connection.wait_until(time)
        item = rng.choose_one(str(rng.log_uniform_int(1, 99999)), words.generate_uuid(rng), "?limit=50&sort=id")
        path = f"/api/v1/{rng.choice(resources)}s/{item}"
        write = http_profile.build_post(
            path,
            words.generate_json(rng, rng.log_uniform_int(30, 4000)),
            http.JSON,
            token,
            method=rng.choose_one("POST", "PUT"),
        )
        response = http_profile.build_response(
            rng.choose_one(*[200] * 15, 201, 204, 404, 401), rng.log_uniform_int(30, 9000), http.JSON
        )
        connection.exchange_messages(
            rng.choose_one(http_profile.build_get(path, token), write), response, rng.log_uniform(0.002, 0.4)
        )
        if index % calls == 0:
            connection.close()
            connection = None


@register_benign("long_polling", 30, (600, 20_000), max_packets=2500)
def generate_long_polling(builder: CaptureBuilder, host: Host) -> None:
    """The server holds each request until an event occurs or a timeout expires."""
    rng = builder.rng
    http_profile, hold = http.HttpProfile(rng), rng.choose_one(20, 25, 30, 55, 120)
    connection = tls.open_connection(
        builder, host, builder.network.create_external_host(), rng.choose_one(443, 80), builder.start, http_profile.name
    )
    while builder.is_active(connection.time):
        has_event = rng.bernoulli(0.25)
        response = http_profile.build_response(200, rng.log_uniform_int(100, 4000) if has_event else 10, http.JSON)
        connection.exchange_messages(
            http_profile.build_get(f"/events/poll?since={int(connection.time)}"),
            response,
            hold * (rng.random() if has_event else 1),
        )


@register_benign("update_checks", 8, (1800, 28_800))
def generate_update_checks(builder: CaptureBuilder, host: Host) -> None:
    """The timers of an operating system and its applications: updates, telemetry, revocation, captive portals."""
    rng = builder.rng
    for _ in range(rng.randint(2, 5)):
        http_profile, port = http.HttpProfile(rng, False, words.generate_hostname(rng)), rng.choose_one(443, 443, 80)
        servers = [builder.network.create_external_host() for _ in range(rng.log_uniform_int(1, 6))]
        path = rng.choose_one(
            "/generate_204", "/connecttest.txt", "/success.txt", "/ca.crl", "/update/check?version=1.4.2"
        )
        for time in builder.iter_periodic_times(rng.choose_one(300, 600, 900, 1800, 3600), rng.log_uniform(0.001, 0.3)):
            time = dns.resolve_name(builder, host, http_profile.name, time)
            connection = tls.open_connection(builder, host, rng.choice(servers), port, time, http_profile.name)
            request = (
                http_profile.build_get(path)
                if port == 80
                else http_profile.build_post("/collect", words.generate_json(rng, rng.log_uniform_int(200, 6000)))
            )
            connection.exchange_messages(
                request,
                http_profile.build_response(rng.choose_one(200, 200, 304), rng.log_uniform_int(10, 3000), http.JSON),
            )
            connection.wait(rng.choose_one(0, 0, 60))
            connection.close_or_reset()


@register_benign("outage", 12, (30, 3600))
def generate_outage(builder: CaptureBuilder, host: Host) -> None:
    """A service has an outage. Its clients retry with exponential backoff, and then resume."""
    rng = builder.rng
    server = builder.network.create_host()
    port = rng.choose_one(443, 443, 80, 8080, 8883, 9200)
    http_profile = http.HttpProfile(rng, False)
    span = min(builder.end - builder.start, 3600)
    down = builder.start + rng.uniform(0, 0.3) * span
    up, failure_mode = down + rng.uniform(0.2, 0.9) * span, rng.choose_one("silent", "refused", "overloaded")
    for client in [host, *(builder.network.create_internal_host() for _ in range(rng.log_uniform_int(1, 30) - 1))]:
        time, backoff, max_backoff = builder.start + rng.random() * span / 10, 1.0, rng.choose_one(30, 60, 300)
        while builder.is_active(time) and time < builder.start + span:
            if down < time < up and failure_mode != "overloaded":
                connection = TcpConnection(builder, client, server, port, time)
                connection.send_unanswered_syn() if failure_mode == "silent" else connection.send_rejected_syn()
            else:
                connection = tls.open_connection(builder, client, server, port, time, http_profile.name)
                response = http_profile.build_response(
                    503 if down < time < up else 200, rng.log_uniform_int(100, 9000), http.JSON
                )
                connection.exchange_messages(http_profile.build_get(words.generate_page_path(rng)), response)
                connection.close(SERVER)
            backoff = min(max_backoff, backoff * 2) if down < time < up else 1
            time = connection.time + (rng.add_jitter(backoff, 0.3) if backoff > 1 else rng.expovariate(20 / span))


@register_benign("dashboard", 28, (30, 3600), max_packets=1500)
def generate_dashboard(builder: CaptureBuilder, host: Host) -> None:
    """Poll a device over HTTP: unauthenticated, after a 401 challenge, with preemptive credentials, or for a 404."""
    rng, device = builder.rng, builder.network.create_host()
    http_profile = http.HttpProfile(
        rng,
        rng.bernoulli(0.7),
        rng.choose_one(device.format_address(), words.generate_hostname(rng)),
        spoof_probability=0,
    )
    path, port, size = words.generate_asset_path(rng), rng.choice(http.PORTS), rng.log_uniform_int(20, 20_000)
    password = f"Authorization: Basic {rng.random_text(BASE64, 24)}"
    mode = rng.choose_one("open", "open", "challenged", "prepared", "missing")
    for time in builder.iter_periodic_times(rng.choose_one(0.5, 1, 2, 5, 10, 30), rng.choose_one(0.001, 0.05)):
        connection = tls.open_connection(builder, host, device, port, time)
        if mode in ("challenged", "missing"):
            connection.exchange_messages(
                http_profile.build_get(path), http_profile.build_response(401 if mode == "challenged" else 404)
            )
        if mode != "missing":
            connection.exchange_messages(
                http_profile.build_get(path, *[password] * (mode != "open")),
                http_profile.build_response(200, size, http.JSON),
            )
        connection.close()


@register_benign("uplink_down", 14, (20, 900), max_packets=3000)
def generate_uplink_down(builder: CaptureBuilder, host: Host) -> None:
    """A client retries cached server addresses, none of which responds."""
    rng = builder.rng
    ports = rng.choose_one((443,), (443, 443, 443, 80, 5228), (rng.choose_one(8443, 8883, 80),))
    pools = [rng.randrange(500) * 256 for _ in range(rng.log_uniform_int(3, 60))]
    servers = [
        builder.network.get_external_host(rng.choice(pools) + rng.randrange(256))
        for _ in range(rng.log_uniform_int(8, 120))
    ]
    retries, max_parallel = rng.randint(0, 5), rng.choose_one(1, 1, 2, 3, 6)
    for time in builder.iter_poisson_times(rng.log_uniform(0.1, 5)):
        server, port = rng.choice(servers), rng.choice(ports)
        for attempt in range(rng.randint(1, max_parallel)):
            TcpConnection(builder, host, server, port, time + attempt / 4).send_unanswered_syn(retries)


@register_benign("request_loop", 24, (10, 600), max_packets=5000)
def generate_request_loop(builder: CaptureBuilder, host: Host) -> None:
    """A shell loop runs a command-line client: one connection at a time, each after the last has ended."""
    rng, server = builder.rng, builder.network.create_host()
    http_profile = http.HttpProfile(rng, False, agent=rng.choose_one("curl/8.5.0", "Wget/1.21", "python-requests/2.31"))
    port, pause = rng.choose_one(80, 443, 8000, 8080), rng.log_uniform(0.01, 2)
    fixed_path, size = rng.choose_one("/", words.generate_page_path(rng), ""), rng.log_uniform_int(20, 8000)
    time = builder.start
    while builder.is_active(time):
        connection = tls.open_connection(builder, host, server, port, time, http_profile.name)
        request = http_profile.build_get(fixed_path or words.generate_page_path(rng))
        connection.exchange_messages(request, http_profile.build_response(200, size, http.JSON))
        connection.close()
        time = connection.time + rng.add_jitter(pause, 0.1)


@register_benign("retry_storm", 20, (30, 600), max_packets=5000)
def generate_retry_storm(builder: CaptureBuilder, host: Host) -> None:
    """A server is down, and each of many clients retries at a fixed interval."""
    rng, server = builder.rng, builder.network.create_host()
    port, is_silent = rng.choose_one(443, 80, 5432, 5672, 389, 8080), rng.bernoulli(0.5)
    clients = [host, *(builder.network.create_internal_host() for _ in range(rng.log_uniform_int(3, 250)))]
    period = rng.log_uniform(max(1, len(clients) / 60), 20)
    for tick in builder.iter_periodic_times(period):
        for index, client in enumerate(clients):
            time = tick + period * (index / len(clients) + 0.1 * rng.random())
            connection = TcpConnection(builder, client, server, port, time)
            connection.send_unanswered_syn(2) if is_silent else connection.send_rejected_syn()
