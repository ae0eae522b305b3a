"""Local network discovery and housekeeping traffic."""

import struct

from pcaps.protocols import dns, http, services, words
from pcaps.scenarios import register_benign
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.hosts import Host, create_multicast_host
from pcaps.wire.ip import ICMPV6, IGMP, Route, send_arp
from pcaps.wire.tcp import TcpConnection

MDNS, LLMNR = create_multicast_host("224.0.0.251", "ff02::fb"), create_multicast_host("224.0.0.252", "ff02::1:3")
SSDP = create_multicast_host("239.255.255.250", "ff02::c")
BROADCAST = create_multicast_host("255.255.255.255", "ff02::1")
SERVICE_TYPES = ("_googlecast._tcp", "_airplay._tcp", "_ipp._tcp", "_spotify-connect._tcp", "_services._dns-sd._udp")


def _resolve_local_name(builder: CaptureBuilder, host: Host, time: float) -> None:
    rng = builder.rng
    name = rng.choose_one("wpad", "isatap", words.generate_machine_name(rng), words.generate_brand(rng))
    for kind in (dns.A, dns.AAAA):
        socket, request = UdpFlow(builder, host, LLMNR, 5355), dns.build_query(rng.getrandbits(16), name, kind, flags=0)
        for delay in (0, 0.41):
            socket.send_request(time + delay, request)
    request = services.build_netbios_query(rng, name.upper())
    for delay in (0, 0.75, 1.5):
        UdpFlow(builder, host, builder.network.broadcast, 137, 137).send_request(time + delay, request)


def _discover_services(builder: CaptureBuilder, host: Host, time: float) -> None:
    rng = builder.rng
    request = dns.build_query(0, f"{rng.choice(SERVICE_TYPES)}.local", dns.PTR, flags=0)
    for delay in (0, 1, 3):
        UdpFlow(builder, host, MDNS, 5353, 5353).send_request(time + delay, request)
    records = [(dns.PTR, dns.encode_name(f"{words.generate_brand(rng)}-{rng.random_bytes(16).hex()}._tcp.local"))]
    records.append((dns.TXT, dns.encode_txt(f"id={rng.random_bytes(16).hex()}".encode())))
    neighbor = builder.network.get_internal_host(rng.randint(2, 9))
    UdpFlow(builder, neighbor, MDNS, 5353, 5353).send_request(time + 0.08, dns.build_response(request, records))


def _discover_devices(builder: CaptureBuilder, host: Host, time: float) -> None:
    rng, socket = builder.rng, UdpFlow(builder, host, SSDP, 1900)
    search, response = services.build_ssdp_exchange(rng)
    for delay in range(rng.randint(1, 4)):
        socket.send_request(time + delay, search)
    for offset in rng.sample(range(1, 9), rng.log_uniform_int(1, 5) - 1):
        device = builder.network.get_internal_host(offset)
        for _ in range(rng.log_uniform_int(1, 8)):
            UdpFlow(builder, host, device, 1900, socket.ports[0]).send_response(time + rng.random(), response)
        if rng.bernoulli(0.4):
            http_profile = http.HttpProfile(rng, False, device.format_address())
            connection = TcpConnection(builder, host, device, 49152 + offset, time + 1).open()
            connection.exchange_messages(
                http_profile.build_get("/rootDesc.xml"),
                http_profile.build_response(200, rng.log_uniform_int(800, 5000)),
            )
            connection.close()


def _renew_lease(builder: CaptureBuilder, host: Host, time: float) -> None:
    body = (
        b"\1\6\0"
        + builder.rng.random_bytes(4)
        + bytes(4)
        + host.v4
        + bytes(12)
        + host.mac
        + bytes(202)
        + b"\x63\x82\x53\x63"
    )
    request = b"\1" + body + b"\x35\1\3\xff"
    acknowledgement = b"\2" + body + b"\x35\1\5\x33\4" + struct.pack("!I", 86400) + b"\xff"
    if not builder.ipv6:
        UdpFlow(builder, host, builder.network.gateway, 67, 68).exchange_messages(
            time, request.ljust(300, b"\0"), acknowledgement.ljust(300, b"\0")
        )


def _resolve_gateway(builder: CaptureBuilder, host: Host, time: float) -> None:
    gateway = builder.network.gateway
    if not builder.ipv6:
        send_arp(builder, host, gateway, time)
        return
    solicit, advertise = Route(builder, host, gateway), Route(builder, gateway, host, is_reply=True)
    solicit.ttl = advertise.ttl = 255
    solicit.send(time, ICMPV6, b"\x87" + bytes(7) + gateway.v6 + b"\1\1" + host.mac)
    advertise.send(time + gateway.rtt, ICMPV6, b"\x88\0\0\0\xc0\0\0\0" + gateway.v6)


def _join_groups(builder: CaptureBuilder, host: Host, time: float) -> None:
    for joined in builder.rng.sample([MDNS, LLMNR, SSDP], builder.rng.randint(1, 3)):
        protocol, report = (
            (ICMPV6, b"\x83" + bytes(7) + joined.v6) if builder.ipv6 else (IGMP, b"\x16\0\0\0" + joined.v4)
        )
        Route(builder, host, joined).send(time + builder.rng.random(), protocol, report)


def send_discovery_traffic(builder: CaptureBuilder, host: Host, interval: float) -> None:
    actions = [
        _resolve_gateway,
        *builder.rng.choices([_resolve_local_name, _discover_services, _discover_devices, _join_groups], k=4),
    ]
    _renew_lease(builder, host, builder.start)
    for time in builder.iter_poisson_times(interval):
        builder.rng.choice(actions)(builder, host, time)


@register_benign("discovery", 12, (30, 7200), max_packets=2000)
def generate_discovery(builder: CaptureBuilder, host: Host) -> None:
    for neighbor in [
        host,
        *(builder.network.create_internal_host() for _ in range(builder.rng.log_uniform_int(1, 12) - 1)),
    ]:
        send_discovery_traffic(
            builder, neighbor, max(builder.rng.log_uniform(2, 60), (builder.end - builder.start) / 150)
        )


@register_benign("announcements", 4, (60, 7200), max_packets=1000)
def generate_announcements(builder: CaptureBuilder, host: Host) -> None:
    """A file synchronization program or an IoT device broadcasts its presence."""
    rng = builder.rng
    port = rng.choose_one(17500, 21027, 57621, 6667, 10001)
    message = rng.choose_one(words.generate_json(rng, 150), rng.random_bytes(20, 200))
    socket = UdpFlow(
        builder, host, rng.choose_one(BROADCAST, builder.network.broadcast), port, rng.choose_one(port, None)
    )
    for time in builder.iter_periodic_times(rng.choose_one(5, 10, 30, 60)):
        socket.send_request(time, message)


@register_benign("router_arp", 6, (60, 7200), max_packets=3000)
def generate_router_arp(builder: CaptureBuilder, host: Host) -> None:
    """The gateway refreshes its ARP cache, and retries for the few absent hosts."""
    rng = builder.rng
    neighbors = [
        (builder.network.create_internal_host(), rng.bernoulli(0.9)) for _ in range(rng.log_uniform_int(5, 200))
    ]
    for time in builder.iter_poisson_times(
        max(rng.log_uniform(30, 600) / len(neighbors), (builder.end - builder.start) / 30_000)
    ):
        neighbor, is_present = rng.choice(neighbors)
        for delay in range(1 if is_present else 3):
            send_arp(builder, builder.network.gateway, neighbor, time + delay, is_present)


@register_benign("lease_check", 16, (30, 900), max_packets=1500)
def generate_lease_check(builder: CaptureBuilder, host: Host) -> None:
    """A home router sends a burst of ARP requests for every address that it has leased."""
    rng = builder.rng
    known_hosts = [
        (builder.network.create_internal_host(), rng.bernoulli(0.3)) for _ in range(rng.log_uniform_int(6, 30))
    ]
    for time in builder.iter_periodic_times(rng.choose_one(10, 30, 60, 120)):
        for index, (device, is_present) in enumerate(known_hosts):
            send_arp(builder, builder.network.gateway, device, time + index / 1000, is_present)


@register_benign("unused_addresses", 10, (60, 1800), max_packets=3000)
def generate_arp_for_unused_addresses(builder: CaptureBuilder, host: Host) -> None:
    """A gateway receives packets for random addresses of its subnet, most of them unused, and retries each request."""
    rng, network = builder.rng, builder.network
    address_count, used_ratio = rng.choose_one(220, 220, 900), rng.uniform(0.05, 0.5)
    neighbors = [(network.get_internal_host(30 + index), rng.bernoulli(used_ratio)) for index in range(address_count)]
    for time in builder.iter_poisson_times(rng.log_uniform(0.3, 8)):
        neighbor, is_present = rng.choice(neighbors)
        for delay in range(1 if is_present else 3):
            send_arp(builder, network.gateway, neighbor, time + delay, is_present)


@register_benign("broadcast_stream", 10, (10, 300), max_packets=4000)
def generate_broadcast_stream(builder: CaptureBuilder, host: Host) -> None:
    """A media device or controller sends a stream, or frequent announcements, to a multicast or broadcast address."""
    rng = builder.rng
    group = rng.choose_one(BROADCAST, builder.network.broadcast, SSDP)
    port, payload = rng.randrange(1025, 60_000), rng.random_bytes(20, 1316)
    socket = UdpFlow(builder, host, group, port, stream=True) if rng.bernoulli(0.6) else None
    for time in builder.iter_periodic_times(rng.log_uniform(0.002 if socket else 0.1, 2), 0.2):
        (socket or UdpFlow(builder, host, group, port)).send_request(time, payload)
