"""Benign traffic of a Windows domain."""

import base64

from pcaps.protocols import directory, dns, http, rpc, words
from pcaps.protocols.smb import ECHO, SmbSession
from pcaps.scenarios import register_benign
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host
from pcaps.wire.tcp import TcpConnection

PIPE_CALLS = (
    (rpc.SHARES, [(16, 70, 120), (15, 90, 600)]),  # describe and list shares
    (rpc.WORKSTATION, [(0, 50, 130)]),
    (rpc.SECURITY_POLICY, [(44, 80, 24), (76, 110, 250), (0, 20, 24)]),  # names of security identifiers
    (rpc.ACCOUNTS, [(64, 70, 40), (5, 60, 36), (7, 52, 24), (17, 80, 40), (34, 28, 24), (36, 24, 500), (1, 20, 24)]),
    (rpc.PRINTING, [(69, 200, 24), (8, 900, 900), (29, 20, 24)]),
)
DIRECTORY_CALLS = (
    (rpc.NETLOGON, [(4, 90, 12), (26, 130, 20), (21, 100, 24), (29, 600, 800)]),
    (rpc.REPLICATION, [(0, 120, 90), (12, 150, 170), (1, 20, 24)]),  # clients use this interface to translate names
    (rpc.SECURITY_POLICY, [(77, 130, 220)]),
)


def _access_files(session: SmbSession, parent_path: str, suffixes: tuple[str, ...], files: int, writes: float) -> None:
    rng = session.rng
    for _ in range(files):
        found = rng.bernoulli(0.85)
        handle = session.open_file(
            f"{parent_path}\\{rng.choice(words.WORDS)}.{rng.choice(suffixes)}" if found else "desktop.ini", found
        )
        if found:
            (session.write if rng.bernoulli(writes) else session.read)(
                handle, rng.random_bytes(60, 150_000 if writes else 3000)
            )
            session.close_file(handle)
        session.wait(rng.log_uniform(0.001, 20 if writes else 0.05))


def _search_directory(builder: CaptureBuilder, host: Host, time: float) -> None:
    rng = builder.rng
    connection = TcpConnection(
        builder, host, builder.network.domain_controller, builder.rng.choose_one(389, 389, 3268), time
    ).open()
    if rng.bernoulli(0.3):
        connection.exchange_messages(
            directory.build_ldap_bind("cn=app,dc=corp", words.generate_password(rng)),
            directory.build_ldap_result(1, 0x61),
        )
    for index in range(rng.log_uniform_int(1, 8)):
        connection.exchange_messages(*directory.build_ldap_search(rng, index + 2, rng.log_uniform_int(1, 12)))
    connection.close_or_reset()


def log_on(builder: CaptureBuilder, host: Host, time: float) -> None:
    """A user logs on, or group policy is refreshed."""
    rng = builder.rng
    controller = builder.network.domain_controller
    user = words.generate_user(builder.rng)
    domain = directory.get_realm(builder).lower()
    time = dns.send_query(builder, host, f"_ldap._tcp.Default-First-Site-Name._sites.dc._msdcs.{domain}", time, dns.SRV)
    for error in rng.choose_one((), (25, 0), (25, 0), (25, 0), (25, 24, 25, 0)):
        time = directory.request_kerberos_ticket(builder, host, controller, time, user, error=error) + 4 * (error == 24)
    for service in rng.sample(["cifs", "ldap", "host", "HTTP"], rng.randint(1, 4)):
        time = directory.request_kerberos_ticket(builder, host, controller, time, user, service)
    for interface, calls in rng.sample(DIRECTORY_CALLS, rng.randint(1, 3)):
        connection = rpc.call_via_endpoint_mapper(builder, host, controller, time + rng.random(), interface, calls)
        connection.wait(rng.choose_one(0.01, 12, 30))
        connection.close_or_reset()
    for _ in range(rng.randint(1, 4)):
        _search_directory(builder, host, time + rng.random())
    session = SmbSession(builder, host, controller, 445, time + 0.5).open().log_on(user, kerberos=True)
    session.connect_tree("IPC$")
    session.connect_tree(rng.choose_one("SYSVOL", "SYSVOL", "NETLOGON"))
    _access_files(
        session,
        f"{domain}\\Policies\\{{{words.generate_uuid(rng).upper()}}}",
        ("ini", "pol", "xml"),
        rng.log_uniform_int(1, 8),
        0,
    )
    session.wait(12)
    session.log_off()


@register_benign("domain_members", 14, (30, 7200))
def generate_domain_members(builder: CaptureBuilder, host: Host) -> None:
    members = [
        host,
        *(builder.network.create_internal_host(host.stack) for _ in range(builder.rng.log_uniform_int(1, 30) - 1)),
    ]
    for time in builder.iter_poisson_times(builder.rng.log_uniform(60, 1800) / len(members)):
        log_on(builder, builder.rng.choice(members), time)


@register_benign("file_shares", 14, (30, 7200))
def generate_file_shares(builder: CaptureBuilder, host: Host) -> None:
    rng, user = builder.rng, words.generate_user(builder.rng)
    for time in builder.iter_poisson_times(rng.log_uniform(30, 1800)):
        session = (
            SmbSession(builder, host, builder.network.file_server, 445, time).open().log_on(user, rng.bernoulli(0.6))
        )
        if rng.bernoulli(0.7):
            session.connect_tree("IPC$")
            for interface, calls in rng.sample(PIPE_CALLS, rng.randint(0, 2)):
                rpc.call_over_pipe(session, interface, calls)
        if rng.bernoulli(0.8):
            session.connect_tree(rng.choose_one("Public", "Users", "home$", "Projects", "scans", "Software"))
            _access_files(
                session,
                rng.choose_one("Temp", *words.WORDS[:4]),
                ("docx", "xlsx", "pdf", "txt", "jpg", "msi"),
                rng.log_uniform_int(1, 12),
                0.3,
            )
        for _ in range(rng.choose_one(0, 0, 5)):
            session.wait(60)
            session.send_command(ECHO)
        session.log_off()


@register_benign("intranet", 10, (30, 3600), max_packets=2000)
def generate_intranet(builder: CaptureBuilder, host: Host) -> None:
    """An HTTP site with Windows authentication that accepts uploads and SOAP calls."""
    rng, server, domain = builder.rng, builder.network.create_internal_host(), directory.get_realm(builder)
    http_profile = http.HttpProfile(
        rng, rng.bernoulli(0.7), f"{words.generate_machine_name(rng)}.{domain}".lower(), spoof_probability=0
    )
    for time in builder.iter_poisson_times(rng.log_uniform(2, 120)):
        credentials = rng.choose_one(
            directory.build_kerberos_token(rng, domain, "HTTP"), directory.build_ntlm_messages(rng, domain, "admin")[2]
        )
        token = f"Authorization: Negotiate {base64.b64encode(credentials).decode()}"
        path = words.generate_script_path(rng)
        part = f'--Boundary\r\nContent-Disposition: form-data; name="file"\r\nContent-Type: {http.BINARY}\r\n\r\n'
        connection = TcpConnection(builder, host, server, 80, time).open()
        connection.exchange_messages(http_profile.build_get(path), http_profile.build_response(401))
        connection.exchange_messages(
            http_profile.build_get(path, token), http_profile.build_response(200, rng.log_uniform_int(500, 30_000))
        )
        call = http_profile.build_post(
            path, words.generate_text(rng, 600, "<{0}>{1}</{0}>"), "application/soap+xml;charset=UTF-8"
        )
        upload = http_profile.build_post(
            path, part.encode() + rng.random_bytes(200, 20_000), 'multipart/form-data; boundary="Boundary"'
        )
        for request in rng.choices([call, upload], k=rng.randint(0, 3)):
            connection.exchange_messages(request, http_profile.build_response(200, rng.log_uniform_int(50, 3000)))
        connection.close()


@register_benign("object_pings", 4, (300, 7200), max_packets=600)
def generate_object_pings(builder: CaptureBuilder, host: Host) -> None:
    """A DCOM client, such as a plant's OPC station, keeps the objects that it holds alive."""
    server = builder.network.create_internal_host()
    for time in builder.iter_periodic_times(120):
        rpc.call_over_tcp(
            builder, host, server, 135, time, rpc.OBJECT_EXPORTER, [(builder.rng.choose_one(1, 2), 24, 8)]
        ).close_or_reset()
