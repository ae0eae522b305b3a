"""File transfers and remote sessions."""

from pcaps.protocols import dns, http, logins, tls, words
from pcaps.protocols.logins import encode_lines, run_dialogue
from pcaps.protocols.smb import SmbSession
from pcaps.protocols.ssh import SshConnection
from pcaps.scenarios import register_benign
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host
from pcaps.wire.tcp import CLIENT, SERVER, TcpConnection


@register_benign("backup", 8, (60, 1800), max_packets=12_000)
def generate_backup(builder: CaptureBuilder, host: Host) -> None:
    """Upload files of varied sizes to an internal server."""
    rng, server = builder.rng, builder.network.create_internal_host()
    mode = rng.choose_one("ssh", "smb", "tls")
    connection: TcpConnection
    if mode == "smb":
        connection = SmbSession(builder, host, server, 445, builder.start).open().log_on("backup", rng.bernoulli(0.5))
        connection.connect_tree("backup")
    elif mode == "ssh":
        connection = SshConnection(builder, host, server, 22, builder.start).open().log_in()
    else:
        connection = tls.open_connection(
            builder, host, server, rng.choose_one(443, 8007, 9103), builder.start, "backup.lan", secure=True
        )
    while builder.is_active(connection.time):
        if isinstance(connection, SmbSession):
            handle = connection.open_file(f"daily\\{rng.choice(words.WORDS)}.bak")
            connection.write(handle, rng.random_bytes(2000, 1_000_000))
            connection.close_file(handle)
        else:
            connection.exchange_messages(bytes(rng.log_uniform_int(100, 300)), bytes(rng.log_uniform_int(20, 3000)))
            connection.exchange_messages(bytes(rng.log_uniform_int(2000, 1_000_000)), bytes(40))
        connection.wait(rng.log_uniform(0.001, 2))
    connection.close()


@register_benign("cloud_sync", 12, (60, 3600))
def generate_cloud_sync(builder: CaptureBuilder, host: Host) -> None:
    """Upload and download files, with metadata requests between them."""
    rng, name, server = builder.rng, words.generate_hostname(builder.rng), builder.network.create_external_host()
    for time in builder.iter_poisson_times(rng.log_uniform(20, 600)):
        connection = tls.open_connection(builder, host, server, 443, dns.resolve_name(builder, host, name, time), name)
        for _ in range(rng.log_uniform_int(1, 6)):
            connection.exchange_messages(
                bytes(rng.log_uniform_int(400, 2000)),
                bytes(rng.log_uniform_int(300, 20_000)),
                rng.log_uniform(0.02, 0.4),
            )
            connection.send(rng.choose_one(CLIENT, CLIENT, SERVER), bytes(rng.log_uniform_int(5000, 1_500_000)))
            connection.wait(rng.log_uniform(0.05, 10))
        connection.close_or_reset()


@register_benign("downloads", 6, (20, 600), max_packets=8000)
def generate_downloads(builder: CaptureBuilder, host: Host) -> None:
    """A package manager, or one large file."""
    rng = builder.rng
    server = builder.network.create_external_host()
    http_profile = http.HttpProfile(builder.rng, False, words.generate_hostname(builder.rng))
    port, max_size = rng.choose_one(80, 443), rng.choose_one(200_000, 8_000_000)
    for time in builder.iter_poisson_times(rng.log_uniform(0.5, 60)):
        connection = tls.open_connection(builder, host, server, port, time, http_profile.name)
        request = http_profile.build_get(f"/pool/main/{rng.choice(words.WORDS)}_{rng.randint(1, 9)}.1_amd64.deb")
        connection.exchange_messages(
            request, http_profile.build_response(200, rng.log_uniform_int(max_size // 40, max_size), http.BINARY)
        )
        connection.close_or_reset()


def _send_keystrokes(connection: TcpConnection, key_count: int) -> None:
    rng = connection.rng
    for key in words.generate_text(rng, key_count):
        connection.wait(rng.log_uniform(0.05, 0.5))
        connection.exchange_messages(bytes([key]), bytes([key]), 0.0005)
    connection.exchange_messages(b"\r\n", words.generate_text(rng, rng.log_uniform_int(30, 8000), "{} {}\r\n"))
    connection.wait(rng.log_uniform(0.5, 90))


@register_benign("terminal_session", 10, (30, 7200), max_packets=2500)
def generate_terminal_session(builder: CaptureBuilder, host: Host) -> None:
    """An interactive SSH or Telnet session, after up to two failed logins."""
    rng = builder.rng
    server = builder.network.create_host()
    failed_attempt_count = builder.rng.choose_one(0, 0, 0, 1, 2)
    connection: TcpConnection
    if rng.bernoulli(0.8):
        connection = SshConnection(builder, host, server, rng.choose_one(22, 22, 22, 2222), builder.start).open()
        for _ in range(failed_attempt_count):
            connection.wait(rng.uniform(2, 6))
            connection.try_password(2)
        connection.log_in()
    else:
        connection = TcpConnection(builder, host, server, 23, builder.start).open()
        run_dialogue(connection, logins.TELNET.build_greeting(rng))
        for attempt in range(failed_attempt_count + 1):
            connection.wait(rng.uniform(2, 6))
            run_dialogue(
                connection,
                logins.TELNET.build_attempt("admin", words.generate_password(rng), attempt == failed_attempt_count),
            )
    while builder.is_active(connection.time):
        _send_keystrokes(connection, rng.log_uniform_int(2, 30))
    connection.close()


@register_benign("ssh_automation", 16, (30, 3600), max_packets=4000)
def generate_ssh_automation(builder: CaptureBuilder, host: Host) -> None:
    """Configuration management or version control: many short sessions, each of which does some work."""
    rng = builder.rng
    servers = [builder.network.create_internal_host() for _ in range(rng.choose_one(1, 1, 5, 30))]
    for time in builder.iter_poisson_times(rng.log_uniform(3, 300)):
        for server in servers:
            connection = SshConnection(builder, host, server, 22, time + rng.random() * 2).open().log_in()
            for _ in range(rng.log_uniform_int(1, 6)):
                connection.exchange_messages(
                    bytes(rng.log_uniform_int(60, 30_000)),
                    bytes(rng.log_uniform_int(40, 20_000)),
                    rng.log_uniform(0.01, 2),
                )
            connection.send_request(bytes(32))
            connection.close()


@register_benign("ftp", 6, (20, 1800))
def generate_ftp(builder: CaptureBuilder, host: Host) -> None:
    """Each file takes a connection to another port of the server."""
    rng, server, user = builder.rng, builder.network.create_host(), words.generate_user(builder.rng)
    for time in builder.iter_poisson_times(rng.log_uniform(30, 600)):
        control = TcpConnection(builder, host, server, 21, time).open()
        run_dialogue(
            control, logins.FTP.build_greeting(rng) + logins.FTP.build_attempt(user, words.generate_password(rng), True)
        )
        run_dialogue(control, encode_lines(("SYST", "215 UNIX Type: L8"), ("TYPE I", "200 Switching to Binary mode.")))
        for _ in range(rng.log_uniform_int(1, 40)):
            port, side = rng.randrange(30000, 60000), rng.choose_one(CLIENT, SERVER, SERVER)
            run_dialogue(control, encode_lines(("EPSV", f"229 Entering Extended Passive Mode (|||{port}|)")))
            data = TcpConnection(builder, host, server, port, control.time + 0.001).open()
            run_dialogue(
                control,
                encode_lines(
                    (f"{('STOR', 'RETR')[side]} {rng.choice(words.WORDS)}.zip", "150 Opening data connection.")
                ),
            )
            data.wait_until(control.time)
            data.send(side, rng.random_bytes(300, 200_000))
            data.close(side)
            control.wait_until(data.time)
            control.send_response(b"226 Transfer complete.\r\n")
        run_dialogue(control, encode_lines(("QUIT", "221 Goodbye.")))
        control.close(SERVER)


@register_benign("remote_desktop", 5, (30, 1800))
def generate_remote_desktop(builder: CaptureBuilder, host: Host) -> None:
    rng = builder.rng
    connection = tls.TlsConnection(builder, host, builder.network.create_host(), 3389, builder.start).open_plain()
    connection.exchange_messages(*logins.build_rdp_greeting(words.generate_user(rng)))
    connection.start_tls()
    for size in (57, 600, 90, 470):
        connection.exchange_messages(bytes(size), bytes(rng.log_uniform_int(60, 400)))
    while builder.is_active(connection.time):
        connection.send_request(bytes(rng.randint(14, 80)))
        if rng.bernoulli(0.5):
            connection.send_response(bytes(rng.log_uniform_int(30, 30_000)))
        connection.wait(rng.log_uniform(0.01, 3))
    connection.reset()
