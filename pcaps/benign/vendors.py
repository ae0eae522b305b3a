"""Synthetic protocols on uncommon ports, so that an unknown or encrypted protocol does not imply an attack."""

from pcaps.protocols import dns, tls, words
from pcaps.scenarios import register_benign
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.hosts import Host
from pcaps.wire.random_source import RandomSource


class VendorProtocol:
    """Messages with a magic number, a type and a length, followed by records, text or encrypted bytes."""

    def __init__(self, rng: RandomSource) -> None:
        self.rng, self.magic = rng, rng.random_bytes(rng.choose_one(0, 1, 2, 4))
        self.style = rng.choose_one("records", "records", "text", "json", "encrypted")
        self.max_size = rng.log_uniform_int(40, 1300)

    def build_message(self, scale: int = 1) -> bytes:
        rng, size = self.rng, self.rng.log_uniform_int(8, self.max_size * scale)
        if self.style == "text":
            return (
                rng.choice(words.WORDS[:9]).upper().encode() + b" " + words.generate_text(rng, size, "{}={} ") + b"\r\n"
            )
        if self.style == "records":
            body = b"".join(rng.log_uniform_int(1, 70_000).to_bytes(4) for _ in range(min(size, 200) // 4)).ljust(
                size, b"\0"
            )
        else:
            body = words.generate_json(rng, size) if self.style == "json" else rng.random_bytes(size)
        return self.magic + bytes([rng.log_uniform_int(1, 20)]) + tls.prefix_length(2, body)


@register_benign("vendor_protocol", 30, (1, 1800), max_packets=1200)
def generate_vendor_protocol(builder: CaptureBuilder, host: Host) -> None:
    """A chat, trading, remote-support or device client: sessions of varied messages at no fixed pace."""
    rng, server, protocol = builder.rng, builder.network.create_host(), VendorProtocol(builder.rng)
    port, over_udp, secure = rng.randrange(7100, 60000), rng.bernoulli(0.3), rng.bernoulli(0.2)
    think_time, name = rng.log_uniform(0.01, 20), words.generate_hostname(rng)
    for time in builder.iter_poisson_times((builder.end - builder.start) / rng.log_uniform_int(1, 8)):
        time = dns.resolve_name(builder, host, name, time) if server.hops and rng.bernoulli(0.5) else time
        if over_udp:
            socket = UdpFlow(builder, host, server, port)
            for _ in range(rng.log_uniform_int(1, 80)):
                response = protocol.build_message() if rng.bernoulli(0.8) else None
                time = socket.exchange_messages(time, protocol.build_message(), response) + rng.log_uniform(
                    think_time / 100, think_time
                )
            continue
        connection = tls.open_connection(builder, host, server, port, time, name, secure)
        for _ in range(rng.log_uniform_int(1, 80)):
            connection.exchange_messages(protocol.build_message(), protocol.build_message(scale=8))
            connection.wait(rng.log_uniform(think_time / 100, think_time))
        connection.close_or_reset()
