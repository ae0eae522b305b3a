"""Servers with many clients, and clients that open many connections to one."""

from pcaps.benign.web import fetch_objects, send_quic_transfer
from pcaps.protocols import dns, http, logins, tls, words
from pcaps.protocols.logins import encode_lines, run_dialogue
from pcaps.scenarios import register_benign
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host
from pcaps.wire.tcp import SERVER, TcpConnection


@register_benign("web_server", 12, (2, 600), max_packets=16_000)
def generate_web_server(builder: CaptureBuilder, host: Host) -> None:
    rng, name = builder.rng, words.generate_hostname(builder.rng)
    ports = rng.choose_one((80,), (443,), (443, 443, 443, 80), (8080,))
    new_client = rng.choose_one(
        builder.network.create_external_host, builder.network.create_external_host, builder.network.create_host
    )
    for time in builder.iter_poisson_times(rng.log_uniform(0.003, 2)):
        client, http_profile = new_client(), http.HttpProfile(rng, rng.bernoulli(0.85), name)
        if rng.bernoulli(0.02):  # a client that lost connectivity
            connection = TcpConnection(builder, client, host, ports[0], time)
            connection.send_syn()
            connection.send_syn_ack()
            connection.retransmit_syn(SERVER, (1, 3, 7))
        elif 443 in ports and rng.bernoulli(0.1):
            send_quic_transfer(builder, client, host, time, rng.log_uniform_int(2000, 60_000))
        else:
            for _ in range(rng.choose_one(1, 1, 1, 2, 6)):
                fetch_objects(
                    builder,
                    client,
                    host,
                    rng.choice(ports),
                    time + rng.random() / 5,
                    http_profile,
                    rng.log_uniform_int(1, 4),
                )


@register_benign("popular_service", 4, (10, 120), max_packets=45_000)
def generate_popular_service(builder: CaptureBuilder, host: Host) -> None:
    """Thousands of devices each send one small request: the connection rate of a flood, but all are served."""
    rng, name = builder.rng, words.generate_hostname(builder.rng)
    port, http_profiles = rng.choose_one(80, 443), [http.HttpProfile(rng, name=name) for _ in range(60)]
    for time in builder.iter_poisson_times(rng.log_uniform(0.001, 0.02)):
        http_profile = rng.choice(http_profiles)
        connection = tls.open_connection(builder, builder.network.create_external_host(), host, port, time, name)
        connection.exchange_messages(
            http_profile.build_get(words.generate_asset_path(rng)),
            http_profile.build_response(rng.choose_one(200, 200, 304), rng.log_uniform_int(20, 1500), http.JSON),
        )
        connection.close_or_reset()


@register_benign("reverse_proxy", 6, (3, 300), max_packets=12_000)
def generate_reverse_proxy(builder: CaptureBuilder, host: Host) -> None:
    """Each request reaches the back end from the proxy's address, on a new connection."""
    rng, name = builder.rng, words.generate_hostname(builder.rng)
    back_ends = [builder.network.create_internal_host() for _ in range(rng.log_uniform_int(1, 4))]
    port = rng.choice(http.PORTS)
    visitors = [http.HttpProfile(rng, True, name) for _ in range(40)]
    for time in builder.iter_poisson_times(rng.log_uniform(0.01, 0.5)):
        http_profile = rng.choice(visitors)
        path = rng.choose_one(words.generate_page_path, words.generate_asset_path)(rng)
        connection = TcpConnection(builder, host, rng.choice(back_ends), port, time).open()
        response = http_profile.build_response(
            rng.choose_one(*[200] * 9, 304, 302, 404),
            rng.log_uniform_int(200, 30_000),
            rng.choose_one(http.HTML, http.BINARY),
        )
        connection.exchange_messages(
            http_profile.build_get(path, f"X-Forwarded-For: 203.0.113.{rng.randrange(255)}"),
            response,
            rng.log_uniform(0.002, 0.5),
        )
        connection.close(SERVER)


@register_benign("web_application", 20, (20, 3600), max_packets=2500)
def generate_web_application(builder: CaptureBuilder, host: Host) -> None:
    """A user logs in to an HTTP site, optionally after failed attempts, then searches and submits forms."""
    rng = builder.rng
    server, port, http_profile = builder.network.create_host(), rng.choice(http.PORTS), http.HttpProfile(rng, True)
    failed_attempt_count = rng.choose_one(0, 0, 1, 2)
    for index, time in enumerate(builder.iter_poisson_times(rng.log_uniform(3, 40))):
        connection = TcpConnection(builder, host, server, port, time).open()
        phrase = "+".join(rng.sample(words.WORDS, 2)) + rng.choose_one(
            "", "", "%27s", "+and+more", "+%282024%29", "+or+select"
        )
        if index <= failed_attempt_count:
            request = http_profile.build_post(
                "/login", f"username={words.generate_user(rng)}&password={words.generate_password(rng)}".encode()
            )
        else:
            request = rng.choose_one(
                *(
                    http_profile.build_form_request(words.generate_script_path(rng), value)
                    for value in (phrase, str(rng.log_uniform_int(1, 9999)))
                ),
                http_profile.build_get(
                    f"/{rng.choice(words.WORDS)}{rng.choose_one('.zip', '.txt', '/', '.jsp', '.xml')}", method="HEAD"
                ),
                http_profile.build_get(f"/cgi-bin/{rng.choice(words.WORDS)}.cgi?filter=%7B%22{phrase}%22%3A%5B1%5D%7D"),
                http_profile.build_get(
                    f"/admin/{rng.choice(words.WORDS)}.php?action=edit&id={rng.log_uniform_int(1, 999)}"
                ),
                http_profile.build_post(
                    words.generate_page_path(rng), f"title={phrase}&csrf={rng.random_bytes(16).hex()}".encode()
                ),
            )
        connection.exchange_messages(
            request,
            http_profile.build_response(
                302 if index == failed_attempt_count else 200, rng.log_uniform_int(800, 20_000)
            ),
        )
        connection.wait(rng.choose_one(0, 5))
        connection.close(SERVER)
        if rng.bernoulli(0.4):
            fetch_objects(builder, host, server, port, connection.time, http_profile, rng.log_uniform_int(1, 8))


def _build_query(builder: CaptureBuilder, login: logins.LoginProtocol) -> logins.Step:
    rng = builder.rng
    table, column = rng.sample(words.WORDS, 2)
    row_id = rng.log_uniform_int(1, 99999)
    sql = f"SELECT id, {column} FROM {table} WHERE id = {row_id} AND state = 'open' ORDER BY 1".encode()
    rows = words.generate_text(rng, rng.log_uniform_int(10, 6000))
    if login is logins.REDIS:
        return f"*2\r\n$3\r\nGET\r\n${len(table)}\r\n{table}\r\n".encode(), b"$%d\r\n%s\r\n" % (len(rows), rows)
    if login is logins.MYSQL:
        end = b"\xfe\0\0\2\0"
        parts = (
            b"\1",
            b"\3def\0\0\0\1v\0\x0c\x21\0\xff\xff\0\0\xfd\0\0\0\0\0",
            end,
            *[tls.prefix_length(1, rows[:200])] * (1 + len(rows) // 200),
            end,
        )
        return logins.build_mysql_packet(0, b"\3" + sql), b"".join(
            logins.build_mysql_packet(*part) for part in enumerate(parts, 1)
        )
    message = logins.build_postgres_message
    return message(b"Q", sql + b"\0"), message(b"D", b"\0\1" + tls.prefix_length(4, rows)) + message(
        b"C", b"SELECT 1\0"
    ) + message(b"Z", b"I")


@register_benign("database_client", 30, (10, 3600))
def generate_database_client(builder: CaptureBuilder, host: Host, pooled: int = 0) -> None:
    """A pool of persistent connections, or a script that logs in for every request."""
    rng = builder.rng
    login, server = rng.choose_one(logins.MYSQL, logins.POSTGRES, logins.REDIS), builder.network.create_internal_host()
    user, password = words.generate_user(rng), words.generate_password(rng)

    def connect(time: float) -> TcpConnection:
        connection = TcpConnection(builder, host, server, login.port, time).open()
        run_dialogue(connection, login.build_greeting(rng) + login.build_attempt(user, password, True))
        return connection

    pool = [connect(builder.start + rng.random()) for _ in range(pooled or rng.choose_one(0, 0, 2, 10, 40))]
    for time in builder.iter_poisson_times(rng.log_uniform(0.05, 10)):
        connection = rng.choice(pool) if pool else connect(time)
        connection.wait_until(time)
        run_dialogue(connection, [_build_query(builder, login) for _ in range(rng.log_uniform_int(1, 8))])
        if not pool:
            connection.close()


@register_benign("connection_pool", 24, (30, 1800), max_packets=2500)
def generate_connection_pool(builder: CaptureBuilder, host: Host) -> None:
    """Dozens of logins within a second, and then connections that mostly lie idle."""
    generate_database_client(builder, host, builder.rng.log_uniform_int(12, 120))


def _build_email(builder: CaptureBuilder) -> bytes:
    rng = builder.rng
    head = (
        f"From: {words.generate_user(rng)}@{words.generate_domain(rng)}\r\nSubject: {rng.choice(words.WORDS)}\r\n\r\n"
    )
    return head.encode() + words.generate_text(rng, rng.log_uniform_int(300, 80_000), "{} and {}\r\n") + b"\r\n.\r\n"


def _deliver_email(builder: CaptureBuilder, client: Host, server: Host, time: float, user: str = "") -> None:
    rng, connection = builder.rng, tls.TlsConnection(builder, client, server, 587 if user else 25, time).open_plain()
    run_dialogue(connection, logins.SMTP.build_greeting(rng))
    if rng.bernoulli(0.6):
        run_dialogue(connection, encode_lines(("STARTTLS", "220 2.0.0 Ready to start TLS")))
        connection.start_tls()
    if user:
        run_dialogue(connection, logins.SMTP.build_attempt(user, words.generate_password(rng), True))
    sender, recipient = (f"<{words.generate_user(rng)}@{words.generate_domain(rng)}>" for _ in range(2))
    run_dialogue(
        connection,
        encode_lines(
            (f"MAIL FROM:{sender}", "250 2.1.0 Ok"), (f"RCPT TO:{recipient}", "250 2.1.5 Ok"), ("DATA", "354 Go ahead")
        ),
    )
    run_dialogue(
        connection, [(_build_email(builder), b"250 2.0.0 Ok: queued\r\n"), *encode_lines(("QUIT", "221 2.0.0 Bye"))]
    )
    connection.close(SERVER)


@register_benign("mail_server", 6, (60, 3600), max_packets=8000)
def generate_mail_server(builder: CaptureBuilder, host: Host) -> None:
    rng = builder.rng
    blocklists = [
        f"{rng.choose_one('zen', 'bl', 'dnsbl')}.{words.generate_domain(rng)}" for _ in range(rng.randint(1, 4))
    ]
    for time in builder.iter_poisson_times(rng.log_uniform(1, 60)):
        peer = builder.network.create_external_host()
        if rng.bernoulli(0.4):
            _deliver_email(builder, host, peer, dns.send_query(builder, host, words.generate_domain(rng), time, dns.MX))
            continue
        reversed_address = ".".join(map(str, reversed(peer.v4)))
        dns.send_query(builder, host, f"{reversed_address}.in-addr.arpa", time, dns.PTR)
        for blocklist in blocklists:
            dns.send_query(
                builder, host, f"{reversed_address}.{blocklist}", time + 0.05, code=dns.NXDOMAIN * rng.bernoulli(0.9)
            )
        for prefix in ("", "_dmarc.", "selector1._domainkey."):
            dns.send_query(builder, host, prefix + words.generate_domain(rng), time + 0.2, dns.TXT)
        _deliver_email(builder, peer, host, time)


@register_benign("mail_client", 24, (600, 28_800))
def generate_mail_client(builder: CaptureBuilder, host: Host) -> None:
    rng = builder.rng
    login, port = rng.choose_one((logins.POP3, 110), (logins.POP3, 995), (logins.IMAP, 143), (logins.IMAP, 993))
    server = builder.network.create_host()
    user = words.generate_user(rng)
    password = words.generate_password(rng)
    name = "mail." + words.generate_domain(rng)
    for time in builder.iter_periodic_times(rng.choose_one(60, 300, 600, 900), 0.02):
        connection = tls.open_connection(builder, host, server, port, time, name)
        run_dialogue(connection, login.build_greeting(rng) + login.build_attempt(user, password, True))
        pop = login is logins.POP3
        run_dialogue(
            connection,
            encode_lines(
                ("STAT", "+OK 1 4096") if pop else ("a2 SELECT INBOX", "* 41 EXISTS\r\na2 OK Select completed")
            ),
        )
        if rng.bernoulli(0.3):
            connection.exchange_messages(
                b"RETR 1\r\n" if pop else b"a3 FETCH 41 BODY[]\r\n",
                (b"+OK\r\n" if pop else b"* 41 FETCH ") + _build_email(builder),
            )
        run_dialogue(connection, encode_lines(("QUIT", "+OK Bye") if pop else ("a4 LOGOUT", "a4 OK Logout completed")))
        connection.close_or_reset()
        if rng.bernoulli(0.15):
            _deliver_email(builder, host, server, time + rng.uniform(1, 50), user)
