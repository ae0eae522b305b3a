"""Password guessing and spraying. Every attempt fails."""

from collections.abc import Iterator

from pcaps.protocols import directory, http, logins, tls, words
from pcaps.protocols.smb import SmbSession
from pcaps.protocols.ssh import SshConnection
from pcaps.scenarios import register_attack
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host
from pcaps.wire.tcp import SERVER, TcpConnection

PLAINTEXT_LOGINS = (
    logins.POP3,
    logins.IMAP,
    logins.SMTP,
    logins.MYSQL,
    logins.POSTGRES,
    logins.REDIS,
    logins.VNC,
    logins.LDAP,
)


class BruteForceCampaign:
    """Parallel workers that reconnect after each attempt, against one account or (spraying) many accounts or hosts."""

    def __init__(self, builder: CaptureBuilder) -> None:
        self.builder, rng = builder, builder.rng
        self.attacker = builder.network.create_host()
        self.victims = [
            builder.network.create_internal_host()
            for _ in range(rng.log_uniform_int(3, 30) if rng.bernoulli(0.15) else 1)
        ]
        builder.label_attack([self.attacker], self.victims)
        self.account = words.generate_user(rng) if rng.bernoulli(0.6) else ""
        self.worker_ready_times = [
            builder.start + rng.random() / 4 for _ in range(rng.choose_one(1, 1, 2, 4, 4, 16, 32))
        ]
        self.pause = rng.log_uniform(2, 60) if rng.bernoulli(0.2) else rng.log_uniform(0.001, 0.5)
        self.rejection_delay = rng.choose_one(0.003, 0.05, 1, 2, 3)  # seconds before a wrong password is rejected
        self.worker = 0

    def choose_user(self) -> str:
        return self.account or words.generate_user(self.builder.rng)

    def iter_connections(self, attempt_count: int = 1) -> Iterator[tuple[Host, Host, float]]:
        """Yield the client, server and time of each connection. Call `release_worker` after each."""
        for index in range(max(6, self.builder.rng.log_uniform_int(12, 900) // attempt_count)):
            self.worker = self.worker_ready_times.index(min(self.worker_ready_times))
            if self.builder.is_active(self.worker_ready_times[self.worker]):
                yield self.attacker, self.victims[index % len(self.victims)], self.worker_ready_times[self.worker]

    def release_worker(self, time: float) -> None:
        self.worker_ready_times[self.worker] = time + self.builder.rng.add_jitter(self.pause, 0.3)

    def close_connection(self, connection: TcpConnection) -> None:
        close_style = self.attacker.v4[3] % 5
        connection.close(close_style % 2) if close_style else connection.reset()
        self.release_worker(connection.time)


def _send_login_attempts(builder: CaptureBuilder, login: logins.LoginProtocol) -> None:
    rng, campaign = builder.rng, BruteForceCampaign(builder)
    greeting, attempt_count = login.build_greeting(rng), rng.choose_one(1, login.max_attempts)
    port = {110: 995, 143: 993, 587: 465}.get(login.port, login.port) if rng.bernoulli(0.3) else login.port
    for client, server, time in campaign.iter_connections(attempt_count):
        connection = tls.open_connection(builder, client, server, port, time)
        logins.run_dialogue(connection, greeting)
        for _ in range(attempt_count):
            logins.run_dialogue(
                connection,
                login.build_attempt(campaign.choose_user(), words.generate_password(rng), False),
                rng.add_jitter(campaign.rejection_delay, 0.2),
            )
        campaign.close_connection(connection)


@register_attack("ftp", "brute_force", 12, max_packets=5000)
def generate_ftp(builder: CaptureBuilder) -> None:
    _send_login_attempts(builder, logins.FTP)


@register_attack("telnet", "brute_force", 8, max_packets=5000)
def generate_telnet(builder: CaptureBuilder) -> None:
    _send_login_attempts(builder, logins.TELNET)


@register_attack("mail_and_databases", "brute_force", 28, max_packets=5000)
def generate_mail_and_databases(builder: CaptureBuilder) -> None:
    _send_login_attempts(builder, builder.rng.choice(PLAINTEXT_LOGINS))


@register_attack("ssh", "brute_force", 48, max_packets=2500)
def generate_ssh(builder: CaptureBuilder) -> None:
    rng, campaign = builder.rng, BruteForceCampaign(builder)
    port, attempt_count = rng.choose_one(22, 22, 22, 2222, rng.randrange(100, 60000)), rng.choose_one(1, 1, 3, 3, 6)
    for client, server, time in campaign.iter_connections(attempt_count):
        if len(campaign.worker_ready_times) > 10 and rng.bernoulli(
            0.3
        ):  # the server's limit of unauthenticated connections
            rejected_connection = TcpConnection(builder, client, server, port, time).open()
            rejected_connection.exchange_messages(b"SSH-2.0-libssh_0.9.6\r\n", b"Exceeded MaxStartups\r\n")
            rejected_connection.reset(SERVER)
            time = rejected_connection.time + 0.05
        connection = SshConnection(builder, client, server, port, time).open()
        for _ in range(attempt_count):
            connection.try_password(rng.add_jitter(campaign.rejection_delay, 0.25))
        campaign.close_connection(connection)


@register_attack("web_login", "brute_force", 24, max_packets=2500)
def generate_web_login(builder: CaptureBuilder) -> None:
    rng = builder.rng
    campaign = BruteForceCampaign(builder)
    http_profile = http.HttpProfile(builder.rng, spoof_probability=0.7)
    port = rng.choose_one(443, *http.PORTS)
    attempt_count = rng.choose_one(1, 1, 1, 20)
    style = rng.choose_one("form", "form", "query", "json", "basic")
    path = rng.choose_one("/login", "/login.php", "/wp-login.php", "/admin/", "/api/auth", "/user/signin")
    failure_response = http_profile.build_response(
        401 if style in ("basic", "json") else rng.choose_one(200, 200, 302), rng.log_uniform_int(400, 6000)
    )
    for client, server, time in campaign.iter_connections(attempt_count):
        connection = tls.open_connection(builder, client, server, port, time, http_profile.name)
        for _ in range(attempt_count):
            user, password = campaign.choose_user(), words.generate_password(rng)
            form = f"username={user}&password={password}&Login=Login"
            requests = {
                "form": http_profile.build_post(path, form.encode()),
                "query": http_profile.build_get(f"{path}?{form}"),
                "json": http_profile.build_post(
                    path, f'{{"user":"{user}","password":"{password}"}}'.encode(), http.JSON
                ),
                "basic": http_profile.build_get(
                    path, "Authorization: Basic " + logins.encode_base64(f"{user}:{password}")
                ),
            }
            connection.exchange_messages(
                requests[style], failure_response, rng.add_jitter(campaign.rejection_delay / 10, 0.3)
            )
        campaign.close_connection(connection)


@register_attack("remote_desktop", "brute_force", 8, max_packets=5000)
def generate_remote_desktop(builder: CaptureBuilder) -> None:
    campaign = BruteForceCampaign(builder)
    for client, server, time in campaign.iter_connections():
        connection, user = tls.TlsConnection(builder, client, server, 3389, time).open_plain(), campaign.choose_user()
        connection.exchange_messages(*logins.build_rdp_greeting(user))
        negotiate, challenge, authenticate = directory.build_ntlm_messages(
            builder.rng, directory.get_realm(builder), user
        )
        connection.start_tls().exchange_messages(negotiate, challenge)
        connection.exchange_messages(authenticate + bytes(300), bytes(15))
        connection.reset(SERVER)
        campaign.release_worker(connection.time)


@register_attack("smb", "brute_force", 8, max_packets=5000)
def generate_smb(builder: CaptureBuilder) -> None:
    campaign, attempt_count = BruteForceCampaign(builder), builder.rng.choose_one(1, 1, 1, 30)
    for client, server, time in campaign.iter_connections(attempt_count):
        session = SmbSession(builder, client, server, 445, time).open()
        for _ in range(attempt_count):
            session.log_on(campaign.choose_user(), succeeds=False)
        campaign.close_connection(session)


@register_attack("kerberos", "brute_force", 3, max_packets=5000)
def generate_kerberos(builder: CaptureBuilder) -> None:
    campaign = BruteForceCampaign(builder)
    for client, server, time in campaign.iter_connections():
        campaign.release_worker(
            directory.request_kerberos_ticket(builder, client, server, time, campaign.choose_user(), error=24)
        )
