"""Command-and-control traffic between a compromised host and its controllers."""

import heapq
from collections.abc import Iterator

from pcaps.protocols import dns, http, tls, words
from pcaps.protocols.logins import encode_base64, encode_lines, run_dialogue
from pcaps.scenarios import register_attack
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.hosts import Host
from pcaps.wire.random_source import BASE36, BASE62, BASE64, HEX, LETTERS, RandomSource
from pcaps.wire.tcp import CLIENT, SERVER, TcpConnection


def _create_hosts(builder: CaptureBuilder, controller_count: int = 1) -> tuple[Host, list[Host]]:
    bot = builder.network.create_internal_host()
    servers = [
        builder.network.create_external_host() if builder.rng.bernoulli(0.8) else builder.network.create_internal_host()
        for _ in range(controller_count)
    ]
    builder.label_attack([bot], servers)
    return bot, servers


def _choose_uncommon_port(rng: RandomSource) -> int:
    return rng.choose_one(443, 4444, 8080, 1337, 5555, *[rng.randrange(1025, 65000)] * 5)


def _iter_beacon_times(builder: CaptureBuilder, max_period: float = 900) -> Iterator[float]:
    rng = builder.rng
    period = min(max_period, rng.choose_one(1, 2, 3, 5, 5, 10, 30, 60, 60, 120, 300, rng.log_uniform(1, 900)))
    builder.end = builder.start + min(28_800, period * rng.log_uniform_int(15, 400))
    jitter = rng.choose_one(0.002, 0.002, 0.02, 0.1, 0.2, 0.35, 0.5)
    implant_count = rng.choose_one(1, 1, 1, 1, 2, 3)  # on the same host, each with a timer of its own
    return heapq.merge(*(builder.iter_periodic_times(period, jitter) for _ in range(implant_count)))


def _send_http_beacons(builder: CaptureBuilder, port: int, secure: bool) -> None:
    rng, (bot, servers) = builder.rng, _create_hosts(builder, builder.rng.choose_one(1, 1, 1, 1, 3))
    http_profile = http.HttpProfile(
        rng,
        rng.bernoulli(0.75),
        rng.choose_one(servers[0].format_address(), words.generate_hostname(rng)),
        spoof_probability=0.75,
    )
    pages = [
        "/",
        "/gate.php",
        "/news.php",
        "/pixel.gif",
        "/index.html",
        "/api/v2/status",
        "/" + rng.random_text(BASE62, 8),
    ]
    paths = rng.sample([*pages, words.generate_asset_path(rng), words.generate_page_path(rng)], rng.choose_one(1, 1, 3))
    identity = rng.random_text(rng.choose_one(HEX, BASE64), rng.log_uniform_int(8, 172))
    style = rng.choose_one("cookie", "query", "post", "bare")
    idle_size = rng.choose_one(0, 0, 16, rng.log_uniform_int(2, 1500))
    activity_probability = rng.choose_one(0, 0.03, 0.15)
    persistent = rng.bernoulli(0.2)
    idle_kind, name = rng.choose_one(http.HTML, http.BINARY), http_profile.name * (not http_profile.name[0].isdigit())
    connection = None
    for time in _iter_beacon_times(builder, 60 if persistent else 900):
        connection = connection or tls.open_connection(builder, bot, rng.choice(servers), port, time, name, secure)
        connection.wait_until(time)
        path, has_task = rng.choice(paths), rng.bernoulli(activity_probability)
        requests = {
            "cookie": http_profile.build_get(path, f"Cookie: session={identity}"),
            "query": http_profile.build_get(f"{path}?id={identity}"),
            "post": http_profile.build_post(
                path, f"i={identity}&data={rng.random_text(BASE64, len(identity))}".encode()
            ),
            "bare": http_profile.build_get(path),
        }
        connection.exchange_messages(
            requests[style],
            http_profile.build_response(200, rng.log_uniform_int(100, 30_000) if has_task else idle_size, idle_kind),
        )
        if has_task:
            connection.wait(rng.log_uniform(0.05, 1))
            if not persistent:  # the result goes on a connection of its own
                connection.close()
                connection = tls.open_connection(builder, bot, rng.choice(servers), port, connection.time, name, secure)
            connection.exchange_messages(
                http_profile.build_post(path, rng.random_bytes(100, 20_000), http.BINARY), http_profile.build_response()
            )
        if not persistent:
            connection.close(servers[0].v4[3] % 2)
            connection = None


@register_attack("http_beacon", "botnet_c2", 60, max_packets=1500)
def generate_http_beacon(builder: CaptureBuilder) -> None:
    _send_http_beacons(
        builder, builder.rng.choose_one(80, 80, 80, 8080, 8000, _choose_uncommon_port(builder.rng)), secure=False
    )


@register_attack("tls_beacon", "botnet_c2", 24, max_packets=2500)
def generate_tls_beacon(builder: CaptureBuilder) -> None:
    _send_http_beacons(
        builder, builder.rng.choose_one(443, 443, 443, 8443, _choose_uncommon_port(builder.rng)), secure=True
    )


def _build_check_in(rng: RandomSource) -> bytes:
    report = f"{words.generate_machine_name(rng)}|{words.generate_user(rng)}|Win 10 x64|{rng.random_text(HEX, 8)}"
    return rng.choose_one(
        report.encode(),
        encode_base64(report).encode(),
        tls.prefix_length(4, rng.random_bytes(12, 300)),
        rng.random_bytes(4, 200),
    )


@register_attack("raw_beacon", "botnet_c2", 16, max_packets=1200)
def generate_raw_beacon(builder: CaptureBuilder) -> None:
    rng, (bot, (server,)) = builder.rng, _create_hosts(builder)
    port = _choose_uncommon_port(rng)
    over_udp = rng.bernoulli(0.4)
    message = _build_check_in(rng)
    response = rng.random_bytes(1, 80)
    is_encrypted, source_port = rng.bernoulli(0.4), rng.choose_one(None, bot.allocate_port(rng))
    for time in _iter_beacon_times(builder):
        message = rng.random_bytes(len(message)) if is_encrypted else message
        if over_udp:
            UdpFlow(builder, bot, server, port, source_port).exchange_messages(
                time, message, response if len(response) % 3 else None
            )
        else:
            connection = TcpConnection(builder, bot, server, port, time).open()
            connection.exchange_messages(message, response)
            connection.close()


@register_attack("heartbeat", "botnet_c2", 24, max_packets=1000)
def generate_heartbeat(builder: CaptureBuilder) -> None:
    rng, (bot, (server,)) = builder.rng, _create_hosts(builder)
    connection = tls.open_connection(
        builder, bot, server, _choose_uncommon_port(rng), builder.start, secure=rng.bernoulli(0.3)
    )
    connection.send_request(_build_check_in(rng))
    heartbeat_payload = rng.choose_one(b"\0\0", b"PING\n", b"0\0", rng.random_bytes(1, 120))
    initiator = rng.choose_one(CLIENT, CLIENT, SERVER)
    echoed = rng.bernoulli(0.75)
    for time in _iter_beacon_times(builder, 120):
        connection.wait_until(time)
        for side in (initiator, 1 - initiator)[: 1 + echoed]:
            connection.send(side, heartbeat_payload)
        if rng.bernoulli(0.04):
            connection.send_response(rng.random_bytes(10, 200))
            connection.wait(rng.log_uniform(0.02, 2))
            connection.send_request(rng.random_bytes(50, 20_000))


@register_attack("chat_channel", "botnet_c2", 5, max_packets=1500)
def generate_chat_channel(builder: CaptureBuilder) -> None:
    rng, (bot, (server,)) = builder.rng, _create_hosts(builder)
    nick = f"[{rng.choose_one('USA', 'DEU', 'x86', 'ARM')}|{rng.random_text(BASE36, 7)}]"
    channel, name = "#" + rng.random_text(LETTERS, 4), "irc." + words.generate_domain(rng)
    connection = TcpConnection(
        builder, bot, server, rng.choose_one(6667, 6667, _choose_uncommon_port(rng)), builder.start
    ).open()
    run_dialogue(
        connection,
        encode_lines(
            (f"NICK {nick}\r\nUSER {rng.random_text(LETTERS, 6)} 0 0 :{nick}", f":{name} 001 {nick} :Welcome")
        ),
    )
    run_dialogue(
        connection,
        encode_lines((f"JOIN {channel} {rng.random_text(LETTERS, 5)}", f":{name} 332 {nick} {channel} :.idle")),
    )
    for time in _iter_beacon_times(builder, 180):
        connection.wait_until(time)
        has_command = rng.bernoulli(0.1)
        connection.send_response(
            (
                f":op PRIVMSG {channel} :.{rng.choose_one('status', 'sysinfo')}\r\n"
                if has_command
                else f"PING :{name}\r\n"
            ).encode()
        )
        connection.send_request(
            (f"PRIVMSG {channel} :up {int(time)}s\r\n" if has_command else f"PONG :{name}\r\n").encode()
        )


@register_attack("generated_domains", "botnet_c2", 24, max_packets=1200)
def generate_generated_domains(builder: CaptureBuilder) -> None:
    rng, bot, resolver = builder.rng, builder.network.create_internal_host(), builder.network.create_host()
    builder.label_attack([bot], [resolver])
    alphabet, min_length = rng.choose_one(LETTERS, LETTERS, LETTERS, BASE36, HEX, ""), rng.randint(7, 24)
    max_length, all_suffixes = min_length + rng.choose_one(0, 0, 4, 10), rng.bernoulli(0.3)
    suffixes = rng.sample(
        ["com", "net", "org", "biz", "info", "ru", "cc", "top", "xyz", "pw", "in", "su"], rng.log_uniform_int(1, 5)
    )
    socket = UdpFlow(builder, bot, resolver, 53) if rng.bernoulli(0.15) else None
    for time in builder.iter_paced_times(rng.log_uniform_int(30, 1200), rng.log_uniform(0.1, 50)):
        label = (
            rng.random_text(alphabet, rng.randint(min_length, max_length))
            if alphabet
            else "".join(rng.sample(words.WORDS, 3))
        )
        for suffix in suffixes if all_suffixes else [rng.choice(suffixes)]:
            code = dns.NXDOMAIN * rng.bernoulli(0.98)
            time = dns.send_query(
                builder, bot, f"{label}.{suffix}", time, code=code, socket=socket or UdpFlow(builder, bot, resolver, 53)
            )


@register_attack("dead_server", "botnet_c2", 6, max_packets=2000)
def generate_dead_server(builder: CaptureBuilder) -> None:
    """Retry an unreachable controller. Unlike in an outage, there is no earlier success and no backoff."""
    rng, (bot, servers) = builder.rng, _create_hosts(builder, builder.rng.log_uniform_int(1, 6))
    ports = [_choose_uncommon_port(rng) for _ in servers]
    refused = rng.bernoulli(0.4)
    retries = rng.choose_one(0, 2, 2, 4)
    for index, time in enumerate(_iter_beacon_times(builder, 120)):
        connection = TcpConnection(builder, bot, servers[index % len(servers)], ports[index % len(servers)], time)
        connection.send_rejected_syn() if refused else connection.send_unanswered_syn(retries)


@register_attack("peer_list", "botnet_c2", 5, max_packets=3000)
def generate_peer_list(builder: CaptureBuilder) -> None:
    rng, (bot, peers) = builder.rng, _create_hosts(builder, builder.rng.log_uniform_int(10, 150))
    shared_port = rng.choose_one(None, rng.randrange(10000, 65000))
    source_port = bot.allocate_port(rng)
    size = rng.log_uniform_int(16, 200)
    known_hosts = [(peer, shared_port or rng.randrange(1025, 65000), rng.bernoulli(0.35)) for peer in peers]
    for index, time in enumerate(
        builder.iter_paced_times(len(known_hosts) * rng.randint(3, 10), rng.log_uniform(0.1, 2))
    ):
        peer, port, is_up = known_hosts[index % len(known_hosts)]
        UdpFlow(builder, bot, peer, port, source_port).exchange_messages(
            time, rng.random_bytes(size), rng.random_bytes(100, 900) if is_up else None
        )
