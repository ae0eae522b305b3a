"""The half hour after the demo, uncut: a user logs on and downloads an executable, and the workstation then beacons.

The executable is a DOS signature and filler text. The domains are invented. Training does not use this scenario.
"""

import struct
from pathlib import Path

from pcaps.benign import devices, web
from pcaps.demo import DURATION_SECONDS as DEMO_SECONDS
from pcaps.demo import create_office
from pcaps.protocols import directory, dns, http
from pcaps.protocols.smb import SmbSession
from pcaps.protocols.tls import TlsConnection
from pcaps.wire.capture_builder import MAX_SNAPLEN, CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.hosts import LINUX, Host
from pcaps.wire.tcp import TcpConnection

DURATION_SECONDS = 1800
HOST_NAME, USER = "FINANCE-PC07", "mrivera"
DOWNLOAD_DOMAIN, CONTROL_DOMAIN = "sensord-demo-invoices.com", "sensord-demo-telemetry.net"
EXECUTABLE = b"MZ" + b"This file is inert: it is filler text, not a program.\n" * 1500
POPULAR_SITES = "www.wikipedia.org", "www.python.org", "www.debian.org", "www.mozilla.org"
BEACON_PERIOD_SECONDS = 30


def write_infection(path: Path) -> None:
    builder, hosts = create_office(MAX_SNAPLEN, DURATION_SECONDS)
    builder.truncates_bulk_data, builder.offload_segments, workstations = False, 1, hosts[4:]
    builder.epoch += DEMO_SECONDS
    victim, network = workstations[0], builder.network
    _renew_lease(builder, victim, 2)
    time = directory.request_kerberos_ticket(builder, victim, network.domain_controller, 20, USER)
    time = directory.request_kerberos_ticket(builder, victim, network.domain_controller, time, USER, "cifs")
    session = SmbSession(builder, victim, network.file_server, 445, time).open().log_on(USER, kerberos=True)
    session.connect_tree("Finance")
    session.log_off()
    for workstation in workstations:
        builder.run_activity(devices.generate_ntp, workstation, 0, DURATION_SECONDS, 20)
        builder.set_activity_limits(0, DURATION_SECONDS)
        for index, name in enumerate(POPULAR_SITES):
            server = network.get_external_host(41 * (index + 1), LINUX)
            time = _resolve_name(builder, workstation, name, server, builder.rng.uniform(30, DURATION_SECONDS - 300))
            web.fetch_objects(builder, workstation, server, 443, time, http.HttpProfile(builder.rng, True, name), 1)
    download_server, control_server = (network.get_external_host(offset, LINUX) for offset in (5210, 7346))
    _download_executable(builder, victim, download_server, 180)
    _send_beacons(builder, victim, control_server, 215)
    with path.open("wb") as file:
        builder.flush(file)


def _renew_lease(builder: CaptureBuilder, host: Host, time: float) -> None:
    """Send a DHCPREQUEST with the host name (option 12), and its DHCPACK."""

    def build_message(operation: int, assigned_address: bytes, options: bytes) -> bytes:
        header = struct.pack("!4B4s4x4s4s8x16s192x", operation, 1, 6, 0, b"demo", host.v4, assigned_address, host.mac)
        return header + b"\x63\x82\x53\x63" + options + b"\xff"

    request = build_message(1, bytes(4), bytes([53, 1, 3, 12, len(HOST_NAME)]) + HOST_NAME.encode())
    acknowledgement = build_message(2, host.v4, struct.pack("!5BI", 53, 1, 5, 51, 4, 86_400))
    UdpFlow(builder, host, builder.network.gateway, 67, 68).exchange_messages(time, request, acknowledgement)


def _resolve_name(builder: CaptureBuilder, client: Host, name: str, server: Host, time: float) -> float:
    request = dns.build_query(builder.rng.getrandbits(16), name, dns.A)
    response = dns.build_response(request, [(dns.A, server.v4)], ttl=3600)
    return UdpFlow(builder, client, builder.network.resolver, 53).exchange_messages(time, request, response)


def _download_executable(builder: CaptureBuilder, client: Host, server: Host, time: float) -> None:
    connection = TcpConnection(
        builder, client, server, 80, _resolve_name(builder, client, DOWNLOAD_DOMAIN, server, time)
    )
    request = f"GET /docs/invoice_0412.jpg HTTP/1.1\r\nHost: {DOWNLOAD_DOMAIN}\r\nConnection: Keep-Alive\r\n\r\n"
    response = f"HTTP/1.1 200 OK\r\nContent-Type: image/jpeg\r\nContent-Length: {len(EXECUTABLE)}\r\n\r\n"
    connection.open().exchange_messages(request.encode(), response.encode() + EXECUTABLE)
    connection.close()


def _send_beacons(builder: CaptureBuilder, client: Host, server: Host, time: float) -> None:
    time = _resolve_name(builder, client, CONTROL_DOMAIN, server, time)
    while time < DURATION_SECONDS - BEACON_PERIOD_SECONDS:
        connection = TlsConnection(builder, client, server, 8443, time)
        connection.name = CONTROL_DOMAIN
        connection.open().exchange_messages(bytes(310), bytes(120))
        connection.close()
        time += builder.rng.add_jitter(BEACON_PERIOD_SECONDS, 0.1)
