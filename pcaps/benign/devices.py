"""Periodic machine traffic: NTP, push services, sensors and industrial controllers."""

import struct

from pcaps.protocols import dns, http, services, tls, words
from pcaps.scenarios import register_benign
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.hosts import Host
from pcaps.wire.tcp import TcpConnection


@register_benign("ntp", 6, (300, 28_800), max_packets=1000)
def generate_ntp(builder: CaptureBuilder, host: Host) -> None:
    rng = builder.rng
    period, port = rng.choose_one(16, 64, 64, 256, 1024, 1024), rng.choose_one(123, None)
    for index in range(rng.choose_one(1, 1, 4)):
        server = builder.network.create_external_host()
        dns.send_query(builder, host, f"{index}.pool.ntp.org", builder.start)
        for time in builder.iter_periodic_times(max(period, (builder.end - builder.start) / 300), 0.02):
            UdpFlow(builder, host, server, 123, port).exchange_messages(time, *services.build_ntp_exchange(rng))


@register_benign("ntp_server", 3, (5, 600))
def generate_ntp_server(builder: CaptureBuilder, host: Host) -> None:
    for time in builder.iter_poisson_times(builder.rng.log_uniform(0.005, 1)):
        UdpFlow(builder, builder.network.create_host(), host, 123, builder.rng.choose_one(123, None)).exchange_messages(
            time, *services.build_ntp_exchange(builder.rng)
        )


@register_benign("push_service", 24, (600, 86_400), max_packets=3000)
def generate_push_service(builder: CaptureBuilder, host: Host) -> None:
    """One persistent TLS connection, with keep-alives and occasional messages."""
    rng, name = builder.rng, words.generate_hostname(builder.rng)
    port, size = rng.choose_one(443, 443, 443, 5223, 5228, 8883, 993), rng.choose_one(0, 2, 4, 6, 24, 33, 70)
    time = dns.resolve_name(builder, host, name, builder.start)
    connection = tls.open_connection(builder, host, builder.network.create_external_host(), port, time, name)
    connection.exchange_messages(bytes(rng.log_uniform_int(200, 1500)), bytes(rng.log_uniform_int(100, 4000)))
    for time in builder.iter_periodic_times(rng.choose_one(25, 30, 45, 60, 120, 240, 300, 900), 0.01):
        connection.wait_until(time)
        connection.exchange_messages(bytes(size), bytes(size)) if size else connection.send_keepalive()
        if rng.bernoulli(0.12):
            connection.wait(rng.uniform(1, 20))
            connection.send_response(bytes(rng.log_uniform_int(100, 3000)))
            connection.send_request(bytes(rng.log_uniform_int(20, 200)))


@register_benign("mqtt", 30, (600, 86_400), max_packets=8000)
def generate_mqtt(builder: CaptureBuilder, host: Host) -> None:
    rng, name = builder.rng, words.generate_machine_name(builder.rng).encode()
    connection = TcpConnection(builder, host, builder.network.create_host(), 1883, builder.start).open()
    connection.exchange_messages(
        b"\x10" + tls.prefix_length(1, b"\0\4MQTT\4\2\0\x3c" + tls.prefix_length(2, name)), b"\x20\2\0\0"
    )
    publishes = rng.choose_one(0.05, 0.5, 1)
    for time in builder.iter_periodic_times(rng.choose_one(1, 5, 10, 30, 60)):
        connection.wait_until(time)
        if rng.bernoulli(publishes):
            connection.send_request(
                b"\x30" + tls.prefix_length(1, tls.prefix_length(2, b"sensors/" + name) + words.generate_json(rng, 50))
            )
        else:
            connection.exchange_messages(b"\xc0\0", b"\xd0\0")


@register_benign("industrial_polling", 10, (20, 3600))
def generate_industrial_polling(builder: CaptureBuilder, host: Host) -> None:
    """Modbus, Siemens S7 or IEC 104, on a persistent connection or on one connection per poll."""
    rng = builder.rng
    port, registers, reconnects = rng.choose_one(502, 502, 102, 2404), rng.log_uniform_int(1, 100), rng.bernoulli(0.25)

    def build_poll(index: int) -> tuple[bytes, bytes]:
        values = b"".join(struct.pack("!H", register * 7 + rng.getrandbits(2)) for register in range(registers))
        if port == 502:
            start = struct.pack("!HH", index, 0)
            return start + tls.prefix_length(2, struct.pack("!BBHH", 1, 3, 100, registers)), start + tls.prefix_length(
                2, b"\1\3" + tls.prefix_length(1, values)
            )
        if port == 2404:
            return b"\x68\4\x43\0\0\0", b"\x68\4\x83\0\0\0"
        read = (
            struct.pack("!BBxxHHH", 0x32, 1, index, 14, 0)
            + b"\4\1\x12\x0a\x10\2"
            + len(values).to_bytes(2)
            + b"\0\1\x84\0\0\0"
        )
        data = (
            struct.pack("!BBxxHHHxx", 0x32, 3, index, 2, len(values) + 4)
            + b"\4\1\xff\4"
            + (len(values) * 8).to_bytes(2)
            + values
        )
        request, response = (b"\3\0" + (len(body) + 7).to_bytes(2) + b"\2\xf0\x80" + body for body in (read, data))
        return request, response

    controllers = [builder.network.create_internal_host() for _ in range(rng.log_uniform_int(1, 8))]
    persistent = (
        []
        if reconnects
        else [TcpConnection(builder, host, controller, port, builder.start).open() for controller in controllers]
    )
    for index, time in enumerate(
        builder.iter_periodic_times(max(rng.choose_one(0.1, 0.5, 1, 2, 10), (builder.end - builder.start) / 8000))
    ):
        for connection in persistent or [
            TcpConnection(builder, host, controller, port, time).open() for controller in controllers
        ]:
            connection.wait_until(time)
            connection.exchange_messages(*build_poll(index))
            if reconnects:
                connection.close()


@register_benign("gadget", 12, (30, 3600), max_packets=1500)
def generate_gadget(builder: CaptureBuilder, host: Host) -> None:
    """An IoT device boots, contacts its vendor's servers, and keeps a NAT mapping alive with STUN."""
    rng, vendor_domain, time = builder.rng, words.generate_domain(builder.rng), builder.start
    http_profile = http.HttpProfile(rng, False, f"api.{vendor_domain}")
    for _ in range(rng.log_uniform_int(2, 14)):
        time = dns.resolve_name(
            builder, host, f"{rng.choice(words.SERVICES)}.{vendor_domain}", time + rng.log_uniform(0.05, 8)
        )
        server = builder.network.create_external_host()
        if rng.bernoulli(0.15):
            TcpConnection(builder, host, server, rng.choose_one(80, 443, 8883), time).send_unanswered_syn(3)
        elif rng.bernoulli(0.25):
            port = rng.choose_one(123, 3478)
            UdpFlow(builder, host, server, port).exchange_messages(time, *services.EXCHANGE_FACTORIES[port](rng))
        else:
            for repeat in range(rng.log_uniform_int(1, 5)):
                connection = tls.open_connection(
                    builder, host, server, 80 + 363 * (server.hops % 2), time + repeat * rng.random(), http_profile.name
                )
                request = http_profile.build_post(
                    f"/device/{host.mac.hex()}/{rng.choice(words.WORDS)}",
                    words.generate_json(rng, rng.log_uniform_int(30, 900)),
                    http.JSON,
                )
                connection.exchange_messages(
                    request, http_profile.build_response(200, rng.log_uniform_int(10, 2000), http.JSON)
                )
                connection.close_or_reset()
    socket = UdpFlow(builder, host, builder.network.create_external_host(), 3478)
    for time in builder.iter_periodic_times(rng.choose_one(15, 20, 25, 30, 60)):
        socket.exchange_messages(time, *services.build_stun_exchange(rng))


@register_benign("hub_control", 14, (20, 600), max_packets=4000)
def generate_hub_control(builder: CaptureBuilder, host: Host) -> None:
    """An application controls a hub, camera or printer, with one HTTP request per connection."""
    rng = builder.rng
    hub = builder.network.create_internal_host()
    port = rng.choose_one(80, 80, *http.PORTS)
    http_profile = http.HttpProfile(rng, False)
    root = rng.choose_one(
        "", "/cgi", f"/api/{rng.random_text('0123456789abcdef', rng.log_uniform_int(8, 40))}", "/upnp/control"
    )
    resources, writes = rng.sample(words.WORDS, rng.log_uniform_int(1, 8)), rng.choose_one(0, 0.3, 0.7)
    period = rng.log_uniform(0.08, 3)
    for time in builder.iter_periodic_times(period) if rng.bernoulli(0.4) else builder.iter_poisson_times(1 / period):
        parts = [rng.choice(resources), str(rng.log_uniform_int(1, 30)), rng.choice(resources)][: rng.randint(1, 3)]
        path = "/".join([root, *parts])
        write = http_profile.build_post(
            path,
            words.generate_json(rng, rng.log_uniform_int(10, 400)),
            http.JSON,
            method=rng.choose_one("POST", "PUT"),
        )
        connection = tls.open_connection(builder, host, hub, port, time)
        connection.exchange_messages(
            write if rng.bernoulli(writes) else http_profile.build_get(path),
            http_profile.build_response(200, rng.log_uniform_int(20, 2000), http.JSON),
        )
        connection.close()
