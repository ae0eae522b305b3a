"""Ten minutes of a small office, with four attacks in it. Training uses neither this scenario nor its seed."""

from pathlib import Path

from pcaps.attacks.scans import COMMON_PORTS, PortProber
from pcaps.benign import devices, lan, web, windows
from pcaps.protocols import dns, http
from pcaps.protocols.ssh import SshConnection
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.hosts import LINUX, MACOS, WINDOWS, Host
from pcaps.wire.random_source import BASE32, BASE64
from pcaps.wire.tcp import SYN, TcpConnection

DURATION_SECONDS = 600


def create_office(snaplen: int, duration_seconds: float) -> tuple[CaptureBuilder, list[Host]]:
    """Return a builder for the office's network, which is the same in every call, and its hosts.

    The hosts are a domain controller, a file server, a web server, a shell server and four workstations.
    """
    builder = CaptureBuilder("demo", snaplen=snaplen, prefix="192.168.10.0")
    builder.ipv6, builder.loss_rate, builder.offload_segments, builder.duration = False, 0, 4, duration_seconds
    network = builder.network
    network.resolver = network.gateway
    stacks = {10: WINDOWS, 11: WINDOWS, 12: LINUX, 13: LINUX, 21: WINDOWS, 22: MACOS, 23: WINDOWS, 24: LINUX}
    hosts = [network.get_internal_host(offset, stack) for offset, stack in stacks.items()]
    network.domain_controller, network.file_server = hosts[:2]
    return builder, hosts


def write_demo(path: Path) -> None:
    builder, (_, _, web_server, shell_server, *workstations) = create_office(400, DURATION_SECONDS)
    network = builder.network
    _add_benign_traffic(builder, workstations, web_server)
    _add_port_scan(builder, network.get_internal_host(26, LINUX), network.file_server)
    _add_brute_force(builder, network.get_external_host(1050, LINUX), shell_server)
    _add_syn_flood(builder, network.get_external_host(2125, LINUX), web_server)
    _add_dns_tunnel(builder, workstations[2], network.get_external_host(3125, LINUX))
    with path.open("wb") as file:
        builder.flush(file)


def _add_benign_traffic(builder: CaptureBuilder, workstations: list[Host], web_server: Host) -> None:
    rng = builder.rng
    for workstation in workstations:
        builder.run_activity(web.generate_browsing, workstation, rng.uniform(0, 450), DURATION_SECONDS, 150)
        builder.run_activity(devices.generate_ntp, workstation, 0, DURATION_SECONDS, 20)
        builder.set_activity_limits(0, DURATION_SECONDS, 40)
        lan.send_discovery_traffic(builder, workstation, 90)
    builder.run_activity(devices.generate_push_service, workstations[1], 0, DURATION_SECONDS)
    builder.run_activity(windows.generate_file_shares, workstations[0], 20, DURATION_SECONDS, 100)
    builder.set_activity_limits(0, DURATION_SECONDS)
    for time in builder.iter_poisson_times(60):
        web.fetch_objects(
            builder,
            builder.network.create_external_host(),
            web_server,
            80,
            time,
            http.HttpProfile(rng, True, "www.example.com", spoof_probability=0.2),
            1,
        )


def _add_port_scan(builder: CaptureBuilder, scanner: Host, target: Host) -> None:
    builder.label_attack([scanner], [target])
    port_prober, ports = PortProber(builder, scanner, SYN), sorted({*range(1, 500), *COMMON_PORTS})
    for index, port in enumerate(builder.rng.sample(ports, len(ports))):
        port_prober.probe_port(target, port, 60 + index * 0.02, "open" if port in (135, 139, 445, 3389) else "closed")


def _add_brute_force(builder: CaptureBuilder, attacker: Host, server: Host) -> None:
    builder.label_attack([attacker], [server])
    for index in range(40):
        connection = SshConnection(
            builder, attacker, server, 22, 150 + builder.rng.add_jitter(2, 0.1) + index * 2
        ).open()
        for _ in range(3):
            connection.try_password(builder.rng.add_jitter(2, 0.2))
        connection.close()


def _add_syn_flood(builder: CaptureBuilder, attacker: Host, server: Host) -> None:
    builder.label_attack([attacker], [server])
    for index in range(1500):
        connection = TcpConnection(builder, attacker, server, 80, 300 + index * 0.002, 2000 + index)
        connection.send_syn(options="", window=512)
        if index < 256:  # then the server's queue is full
            connection.send_syn_ack(minimal_options=True)


def _add_dns_tunnel(builder: CaptureBuilder, client: Host, server: Host) -> None:
    builder.label_attack([client], [server])
    rng = builder.rng
    for index in range(200):
        labels = [rng.random_text(BASE32, 56) for _ in range(rng.randint(1, 2))]
        request = dns.build_query(rng.getrandbits(16), ".".join([*labels, "t.example.net"]), dns.TXT)
        response = dns.build_response(
            request, [(dns.TXT, dns.encode_txt(rng.random_text(BASE64, rng.log_uniform_int(16, 150)).encode()))], ttl=0
        )
        UdpFlow(builder, client, server, 53).exchange_messages(400 + index * 0.6 + rng.random() / 5, request, response)
