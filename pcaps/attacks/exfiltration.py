"""Data exfiltration: a compromised host uploads much and receives little."""

from pcaps.attacks.tunnels import DnsChannel
from pcaps.protocols import dns, http, tls, words
from pcaps.protocols.ssh import SshConnection
from pcaps.scenarios import register_attack
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host
from pcaps.wire.random_source import BASE64
from pcaps.wire.tcp import TcpConnection


def _create_hosts(builder: CaptureBuilder) -> tuple[Host, Host]:
    client, server = builder.network.create_internal_host(), builder.network.create_external_host()
    builder.label_attack([client], [server])
    return client, server


@register_attack("in_names", "exfiltration", 64, max_packets=1000)
def generate_in_names(builder: CaptureBuilder) -> None:
    rng = builder.rng
    channel = DnsChannel(builder, (rng.choose_one(dns.A, dns.A, dns.A, dns.TXT, dns.AAAA),))
    builder.snaplen = rng.choose_one(builder.snaplen, 96, 128)  # with whole names, the DNS tunnel detector decides
    size = rng.choose_one(250, rng.log_uniform_int(20, 60), rng.log_uniform_int(40, 200))
    code = rng.choose_one(0, 0, 0, dns.NXDOMAIN, dns.SERVFAIL, None)
    for time in builder.iter_paced_times(rng.log_uniform_int(30, 1500), rng.log_uniform(0.05, 60)):
        channel.exchange_data(time, size, 2, code)


def _upload_archive(builder: CaptureBuilder, connection: TcpConnection, acknowledgement: bytes) -> None:
    """Upload one archive in equal chunks, at full speed or throttled."""
    rng = builder.rng
    chunk_size, pause = rng.choose_one(32_768, 262_144, 1_048_576), rng.choose_one(0, 0, rng.log_uniform(0.05, 10))
    for _ in range(rng.log_uniform_int(4_000_000, 40_000_000) // chunk_size):
        if builder.is_active(connection.time):
            connection.exchange_messages(
                bytes(chunk_size), acknowledgement
            ) if acknowledgement else connection.send_request(bytes(chunk_size))
            connection.wait(pause)
    connection.close_or_reset()


@register_attack("over_tls", "exfiltration", 7, max_packets=20_000)
def generate_over_tls(builder: CaptureBuilder) -> None:
    rng = builder.rng
    port = rng.choose_one(443, 443, 8443, rng.randrange(1025, 65000))
    name = rng.choose_one("", words.generate_hostname(rng))
    _upload_archive(
        builder,
        tls.open_connection(builder, *_create_hosts(builder), port, builder.start, name, secure=True),
        rng.choose_one(b"", bytes(150)),
    )


@register_attack("over_ssh", "exfiltration", 6, max_packets=20_000)
def generate_over_ssh(builder: CaptureBuilder) -> None:
    _upload_archive(
        builder,
        SshConnection(builder, *_create_hosts(builder), builder.rng.choose_one(22, 22, 443, 2222), builder.start)
        .open()
        .log_in(),
        bytes(12),
    )


@register_attack("in_posts", "exfiltration", 8, max_packets=8000)
def generate_in_posts(builder: CaptureBuilder) -> None:
    rng, (client, server) = builder.rng, _create_hosts(builder)
    http_profile = http.HttpProfile(rng, name=rng.choose_one("", server.format_address()))
    port = rng.choose_one(443, *http.PORTS)
    path = rng.choose_one("/upload", "/upload.php", "/", "/files/" + rng.random_text(BASE64, 10))
    size = rng.log_uniform_int(20_000, 2_000_000)
    encoded = rng.bernoulli(0.4)
    for time in builder.iter_paced_times(
        max(3, rng.log_uniform_int(2_000_000, 12_000_000) // size), rng.log_uniform(0.02, 3)
    ):
        body = (
            (rng.random_text(BASE64, 4000).encode() * (size // 4000))
            if encoded
            else rng.choose_one(b"PK\3\4", b"") + rng.random_bytes(size)
        )
        connection = tls.open_connection(builder, client, server, port, time)
        connection.exchange_messages(
            http_profile.build_post(path, body, http.FORM if encoded else http.BINARY),
            http_profile.build_response(200, 2),
        )
        connection.close()
