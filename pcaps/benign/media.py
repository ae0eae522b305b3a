"""UDP streams and peer-to-peer traffic."""

import struct
from collections.abc import Callable

from pcaps.benign.vendors import VendorProtocol
from pcaps.benign.web import send_quic_transfer
from pcaps.protocols import dns, services, tls, words
from pcaps.scenarios import register_benign
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.hosts import Host
from pcaps.wire.ip import ESP, Route
from pcaps.wire.tcp import TcpConnection


def _create_rtp_encoder(builder: CaptureBuilder, kind: int) -> Callable[[int, int], bytes]:
    source, first = builder.rng.getrandbits(32), builder.rng.getrandbits(15)
    return lambda sequence, size: (
        struct.pack("!BBHII", 128, kind, (first + sequence) & 0xFFFF, sequence * 160, source)
        + builder.rng.random_bytes(size)
    )


@register_benign("phone_call", 6, (10, 120), max_packets=6000)
def generate_phone_call(builder: CaptureBuilder, host: Host) -> None:
    rng, peer = builder.rng, builder.network.create_host()
    UdpFlow(builder, host, peer, 5060, 5060).exchange_messages(
        builder.start, *services.build_sip_exchange(rng, "INVITE")
    )
    socket = UdpFlow(builder, host, peer, rng.randrange(10000, 20000, 2), stream=True)
    kind, low, high = rng.choose_one((0, 160, 160), (8, 160, 160), (18, 20, 20), (111, 40, 130))
    encode_outbound, encode_inbound = _create_rtp_encoder(builder, kind), _create_rtp_encoder(builder, kind)
    for sequence, time in enumerate(builder.iter_periodic_times(0.02, 0.03)):
        socket.send_request(time, encode_outbound(sequence, rng.randint(low, high)))
        socket.send_response(time + rng.uniform(0.004, 0.012), encode_inbound(sequence, rng.randint(low, high)))


@register_benign("desk_phone", 3, (300, 7200), max_packets=800)
def generate_desk_phone(builder: CaptureBuilder, host: Host) -> None:
    socket = UdpFlow(builder, host, builder.network.create_host(), 5060, 5060)
    for time in builder.iter_periodic_times(builder.rng.choose_one(30, 60, 300)):
        time = socket.exchange_messages(time, *services.build_sip_exchange(builder.rng, "REGISTER", "401 Unauthorized"))
        socket.exchange_messages(time, *services.build_sip_exchange(builder.rng, "REGISTER"))


@register_benign("video", 10, (2, 120), max_packets=12_000)
def generate_video(builder: CaptureBuilder, host: Host, one_way: float = 0.5) -> None:
    """A conference, or a camera or television feed that flows one way only."""
    rng, both_ways = builder.rng, builder.rng.bernoulli(1 - one_way)
    socket = UdpFlow(
        builder,
        host,
        builder.network.create_host(),
        rng.choose_one(3478, 8801, 19305, 5004, rng.randrange(20000, 60000)),
        stream=True,
    )
    if both_ways:
        socket.exchange_messages(builder.start, *services.build_stun_exchange(rng))
    encode_video, sequence, frame_size = _create_rtp_encoder(builder, 96), 0, rng.log_uniform_int(1500, 30_000)
    television = not both_ways and rng.bernoulli(0.5)
    for time in builder.iter_periodic_times(1 / rng.choose_one(15, 25, 30), 0.05):
        for send in (socket.send_request, socket.send_response)[: 1 + both_ways]:
            size = int(rng.add_jitter(frame_size, 0.6)) * (5 if rng.bernoulli(0.02) else 1)
            for offset in range(0, size, 1180):
                sequence += 1
                send(time + offset * 2e-7, encode_video(sequence, 1316 if television else min(1180, size - offset)))


@register_benign("camera", 30, (4, 90), max_packets=5000)
def generate_camera(builder: CaptureBuilder, host: Host) -> None:
    """A one-way video stream, which yields as few flow snapshots as a flood from one socket."""
    generate_video(builder, host, one_way=1)


@register_benign("streaming", 5, (30, 900), max_packets=8000)
def generate_streaming(builder: CaptureBuilder, host: Host) -> None:
    """A player fetches a few seconds of video at a time."""
    rng, server, name = builder.rng, builder.network.create_external_host(), words.generate_cdn_name(builder.rng)
    time, size = dns.resolve_name(builder, host, name, builder.start), rng.log_uniform_int(60_000, 700_000)
    connection = tls.open_connection(builder, host, server, 443, time, name) if rng.bernoulli(0.6) else None
    for time in builder.iter_periodic_times(rng.choose_one(2, 4, 6, 10), 0.05):
        if connection:
            connection.wait_until(time)
            connection.exchange_messages(bytes(rng.randint(500, 560)), bytes(int(rng.add_jitter(size, 0.4))))
        else:
            send_quic_transfer(builder, host, server, time, int(rng.add_jitter(size, 0.4)))


@register_benign("game", 6, (10, 300), max_packets=8000)
def generate_game(builder: CaptureBuilder, host: Host) -> None:
    """A player, or a server with its players."""
    rng = builder.rng
    port, token = rng.choose_one(27015, 3074, 7777, 19133, rng.randrange(5100, 50000)), rng.random_bytes(4)
    pairs = (
        [(host, builder.network.create_external_host())]
        if rng.bernoulli(0.6)
        else [(builder.network.create_external_host(), host) for _ in range(rng.log_uniform_int(2, 30))]
    )
    sockets = [UdpFlow(builder, *pair, port, stream=True) for pair in pairs]
    for sequence, time in enumerate(builder.iter_periodic_times(1 / rng.choose_one(10, 20, 30, 64), 0.1)):
        for socket in sockets:
            socket.send_request(time + rng.random() / 100, token + sequence.to_bytes(4) + rng.random_bytes(12, 90))
            socket.send_response(time + 0.01, token + sequence.to_bytes(4) + rng.random_bytes(40, 700))


@register_benign("vpn", 9, (20, 7200), max_packets=6000)
def generate_vpn(builder: CaptureBuilder, host: Host) -> None:
    """WireGuard, OpenVPN or IPsec: bursts of encrypted packets, with keep-alives between them."""
    rng, peer = builder.rng, builder.network.create_external_host()
    port = rng.choose_one(51820, 1194, 4500, 0)
    start = {51820: b"\4\0\0\0" + rng.random_bytes(4), 1194: b"\x48\0\0\1"}.get(port, b"\xc1" + rng.random_bytes(3))
    socket = UdpFlow(builder, host, peer, port, stream=True)
    activity_probability = rng.log_uniform(0.03, 0.9)
    sequence = 0
    routes = Route(builder, host, peer), Route(builder, peer, host, is_reply=True)
    for time in builder.iter_periodic_times(rng.choose_one(10, 20, 25), 0.01):
        heavy_side = rng.bernoulli(0.75)
        for index in range(rng.log_uniform_int(4, 500) if rng.bernoulli(activity_probability) else 2):
            sequence, side = sequence + 1, heavy_side if index % 3 else not heavy_side
            size = (
                24
                if index < 2
                else 1384
                if side == heavy_side and rng.bernoulli(0.7)
                else rng.log_uniform_int(5, 30) * 16 + 8
            )
            packet = start + sequence.to_bytes(4) + rng.random_bytes(size + 4)
            time = time + rng.log_uniform(0.0001, 0.04)
            if port:
                (socket.send_request, socket.send_response)[side](time, packet)
            else:
                routes[side].send(time, ESP, packet[:64], max(0, len(packet) - 64))


@register_benign("peer_to_peer", 10, (30, 1800), max_packets=8000)
def generate_peer_to_peer(builder: CaptureBuilder, host: Host) -> None:
    """BitTorrent: many peers on high ports, many of them unreachable."""
    rng = builder.rng
    source_port = rng.choose_one(6881, 51413, rng.randrange(10000, 65000))
    node = rng.random_bytes(20)
    torrent = rng.random_bytes(20)
    for time in builder.iter_poisson_times(rng.log_uniform(0.05, 3)):
        peer = builder.network.create_external_host()
        port = rng.choose_one(6881, 51413, *[rng.randrange(1025, 65535)] * 4)
        if rng.bernoulli(0.65):
            request = b"d1:ad2:id20:" + node + b"9:info_hash20:" + torrent + b"e1:q9:get_peers1:t2:aa1:y1:qe"
            response = (
                b"d1:rd2:id20:" + rng.random_bytes(20) + b"5:nodes208:" + rng.random_bytes(208) + b"e1:t2:aa1:y1:re"
            )
            socket = (
                UdpFlow(builder, host, peer, port, source_port)
                if rng.bernoulli(0.8)
                else UdpFlow(builder, peer, host, source_port, port)
            )
            socket.exchange_messages(time, request, response if rng.bernoulli(0.6) else None)
            continue
        connection = TcpConnection(builder, host, peer, port, time)
        if rng.bernoulli(0.5):
            connection.send_unanswered_syn(2) if rng.bernoulli(0.7) else connection.send_rejected_syn()
            continue
        hello = b"\x13BitTorrent protocol\0\0\0\0\0\x10\0\5" + torrent + b"-qB4630-"
        connection.open().exchange_messages(hello + rng.random_bytes(12), hello + rng.random_bytes(12))
        side = rng.randrange(2)
        for chunk in range(rng.log_uniform_int(1, 12) - 1):
            connection.send(side, tls.prefix_length(4, struct.pack("!BIII", 6, chunk, 0, 16384)))
            connection.send(1 - side, tls.prefix_length(4, struct.pack("!BII", 7, chunk, 0) + rng.random_bytes(16384)))
            connection.wait(rng.log_uniform(0.01, 5))
        connection.close_or_reset()


@register_benign("stale_peers", 14, (10, 900), max_packets=5000)
def generate_stale_peers(builder: CaptureBuilder, host: Host) -> None:
    """A file-sharing, cryptocurrency or game client contacts a list of mostly unreachable peers."""
    rng, protocol = builder.rng, VendorProtocol(builder.rng)
    default_port, default_port_ratio = rng.randrange(4000, 28000), rng.uniform(0.3, 1)
    source_port = rng.choose_one(default_port, host.allocate_port(rng))
    over_udp = rng.choose_one(0, 0.5, 0.9, 1)
    alive = rng.log_uniform(0.02, 0.4)
    for time in builder.iter_paced_times(rng.log_uniform_int(30, 1200), rng.log_uniform(0.3, 60)):
        peer = builder.network.create_external_host()
        port = default_port if rng.bernoulli(default_port_ratio) else rng.randrange(1025, 65535)
        response = protocol.build_message() if rng.bernoulli(alive) else None
        if rng.bernoulli(over_udp):
            UdpFlow(builder, host, peer, port, source_port).exchange_messages(time, protocol.build_message(), response)
            continue
        connection = TcpConnection(builder, host, peer, port, time)
        if response:
            connection.open().exchange_messages(protocol.build_message(), response)
            connection.close_or_reset()
        else:
            connection.send_unanswered_syn(2) if rng.bernoulli(0.75) else connection.send_rejected_syn()


@register_benign("unreachable_peers", 16, (20, 900), max_packets=4000)
def generate_unreachable_peers(builder: CaptureBuilder, host: Host) -> None:
    """A peer-to-peer node or a resolver sends datagrams to many hosts, some of which answer with an ICMP error."""
    rng, protocol = builder.rng, VendorProtocol(builder.rng)
    source_port, error_ratio = rng.randrange(4000, 60_000), rng.uniform(0.05, 0.4)
    for time in builder.iter_poisson_times(rng.log_uniform(0.005, 0.5)):
        socket = UdpFlow(builder, host, builder.network.create_external_host(), rng.randrange(1025, 65535), source_port)
        if rng.bernoulli(error_ratio):
            for retry in range(rng.log_uniform_int(1, 10)):
                socket.send_to_closed_port(time + 3 * retry, rng.random_bytes(30, 1200))
        else:
            socket.exchange_messages(time, protocol.build_message(), protocol.build_message())
