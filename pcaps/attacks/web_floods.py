"""Denial of service against a web server: request floods and slow requests."""

from pcaps.protocols import http, tls, words
from pcaps.scenarios import register_attack
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host
from pcaps.wire.random_source import BASE62, LETTERS
from pcaps.wire.tcp import ACK, CLIENT, SERVER, TcpConnection


def _create_hosts(builder: CaptureBuilder, max_bots: int) -> tuple[list[Host], Host, int]:
    rng, victim = builder.rng, builder.network.create_internal_host()
    bots = (
        [builder.network.create_host()]
        if rng.bernoulli(0.65)
        else [builder.network.create_external_host() for _ in range(rng.log_uniform_int(2, max_bots))]
    )
    builder.label_attack(bots, [victim])
    return bots, victim, rng.choose_one(443, 443, *http.PORTS)


@register_attack("requests", "http_flood", 28, max_packets=10_000)
def generate_requests(builder: CaptureBuilder) -> None:
    rng, (bots, victim, port) = builder.rng, _create_hosts(builder, 150)
    name = rng.choose_one(words.generate_hostname(rng), victim.format_address())
    http_profiles = [
        http.HttpProfile(rng, rng.bernoulli(0.7), name, spoof_probability=0.6) for _ in range(rng.choose_one(1, 1, 20))
    ]
    path = rng.choose_one("/", "/", words.generate_page_path(rng).partition("?")[0])
    method = rng.choose_one("GET", "GET", "GET", "POST", "HEAD")
    busts_cache, per_connection, aborts = rng.bernoulli(0.5), rng.choose_one(1, 1, 1, 1, 5, 60), rng.bernoulli(0.25)
    size, overload = rng.log_uniform_int(100, 12_000) * (method != "HEAD"), rng.choose_one(0, 0, 0.1, 0.6)
    page, form = http_profiles[0].build_response(200, size), rng.log_uniform_int(10, 2000)
    for time in builder.iter_paced_times(
        rng.log_uniform_int(300, 3000), rng.log_uniform(30, 4000) / per_connection**0.5
    ):
        bot, http_profile = rng.choice(bots), rng.choice(http_profiles)
        if rng.bernoulli(overload / 2):
            TcpConnection(builder, bot, victim, port, time).send_unanswered_syn(2)
            continue
        connection = tls.open_connection(builder, bot, victim, port, time, name)
        for _ in range(per_connection):
            url = (
                path
                + f"?{rng.random_text(LETTERS, rng.randint(3, 10))}={rng.random_text(BASE62, rng.randint(3, 16))}"
                * busts_cache
            )
            connection.send_request(
                http_profile.build_post(url, rng.random_text(BASE62, form).encode())
                if method == "POST"
                else http_profile.build_get(url, method=method)
            )
            if not aborts:
                connection.wait(rng.log_uniform(0.0003, 0.01 + overload * 2))
                connection.send_response(http_profile.build_response(503) if rng.bernoulli(overload) else page)
        connection.reset() if aborts else connection.close(victim.v4[3] % 2)


def _send_partial_data(connection: TcpConnection, style: str) -> None:
    rng = connection.rng
    if style == "headers":
        connection.send_request(f"X-a: {rng.randint(1, 5000)}\r\n".encode())
    elif style == "long headers":
        name, value = (rng.random_text(BASE62, rng.randint(2, 24)) for _ in range(2))
        connection.send_request(f"X-{name}: {value}\r\n".encode())
    elif style == "body":
        connection.send_request(rng.random_text(BASE62, rng.choose_one(1, 1, 12)).encode())
    elif style == "read":  # zero-window probe
        connection.next_seq[SERVER] -= 1
        connection.send_segment(SERVER, ACK)
        connection.next_seq[SERVER] += 1
        connection.time += connection.hosts[CLIENT].rtt
        connection.send_segment(CLIENT, ACK, window=0)


@register_attack("held_connections", "slow_dos", 44, max_packets=9000)
def generate_held_connections(builder: CaptureBuilder) -> None:
    """Hold connections with partial headers, a slow body, an unread response or no data. Reopen those that time out."""
    rng, (bots, victim, port) = builder.rng, _create_hosts(builder, 8)
    style = rng.choose_one("headers", "headers", "long headers", "body", "body", "read", "idle")
    http_profile = http.HttpProfile(rng, rng.bernoulli(0.8), spoof_probability=0.6)
    count, period = rng.log_uniform_int(15, 600), rng.choose_one(1, 3, 5, 10, 10, 15, 15, 30, 100)
    end = builder.start + period * (1.2 + rng.uniform(0.1, 1) * min(30, 5000 / count))
    timeout, is_synchronized = rng.choose_one(end, end, max(20, 2.5 * period)), rng.bernoulli(0.6)
    for index, time in enumerate(builder.iter_paced_times(count, max(rng.log_uniform(10, 3000), count / period))):
        while time < end:
            connection = tls.open_connection(builder, rng.choice(bots), victim, port, time, http_profile.name)
            if style == "body":
                connection.send_request(
                    http_profile.build_get(
                        "/login", f"Content-Type: {http.FORM}", "Content-Length: 100000", method="POST"
                    )
                )
            elif style == "read":
                connection.exchange_messages(
                    http_profile.build_get("/"), http_profile.build_response(200, 90_000)[: rng.randint(300, 1100)]
                )
            elif style != "idle":
                head = http_profile.build_head("GET", f"/?{rng.randint(0, 2000)}")
                first_line = head.index(b"\n") + 1 if count % 2 else len(head)
                for chunk in filter(None, (head[:first_line], head[first_line:])):
                    connection.send_request(chunk)
                    connection.wait(0.0001)
            tick = (
                builder.start + period * (1 + (time - builder.start) // period) + index * 0.0001
                if is_synchronized
                else time + period
            )
            while tick < min(end, time + timeout):
                connection.wait_until(tick)
                _send_partial_data(connection, style)
                tick += period
            connection.wait_until(min(end, time + timeout))
            if time + timeout < end:
                connection.send_response(http_profile.build_response(408))
                connection.close(SERVER)
            elif count % 3:
                connection.close()
            time = max(tick, connection.time)
