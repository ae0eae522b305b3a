"""UDP conversations and ICMP."""

import struct

from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host
from pcaps.wire.ip import ICMP, ICMPV6, UDP, Route

FULL_DATAGRAM_COUNT = 12  # per direction of a stream; later datagrams are truncated
TRUNCATED_PAYLOAD_BYTES = 32


class UdpFlow:
    """A UDP flow from a client to a server's port. `stream` marks bulk traffic, whose later payloads are truncated."""

    def __init__(
        self,
        builder: CaptureBuilder,
        client: Host,
        server: Host,
        port: int,
        client_port: int | None = None,
        stream: bool = False,
    ) -> None:
        self.builder, self.client, self.server, self.stream = builder, client, server, stream
        self.ports = client.allocate_port(builder.rng) if client_port is None else client_port, port
        self.routes = Route(builder, client, server), Route(builder, server, client, is_reply=True)
        self.sent_counts = [0, 0]

    def send_request(self, time: float, payload: bytes) -> bytes:
        return self._send(0, time, payload)

    def send_response(self, time: float, payload: bytes) -> bytes:
        return self._send(1, time, payload)

    def exchange_messages(self, time: float, request: bytes, response: bytes | None, delay: float = 0) -> float:
        """Send `request` and, unless it is None or lost, `response`. Return the time at which the client continues."""
        rng = self.builder.rng
        self.send_request(time, request)
        time += self.server.rtt * (1 + 0.3 * rng.random()) + delay
        if response is not None and not rng.bernoulli(self.builder.loss_rate):
            self.send_response(time, response)
        return time + self.client.rtt

    def send_to_closed_port(self, time: float, payload: bytes) -> None:
        send_icmp_error(self.routes[1], time + self.server.rtt, self.send_request(time, payload))

    def _send(self, direction: int, time: float, payload: bytes) -> bytes:
        self.sent_counts[direction] += 1
        header = struct.pack("!HHHH", self.ports[direction], self.ports[1 - direction], 8 + len(payload), 0)
        captured_payload = (
            payload[:TRUNCATED_PAYLOAD_BYTES]
            if self.stream and self.sent_counts[direction] > FULL_DATAGRAM_COUNT
            else payload
        )
        return self.routes[direction].send(time, UDP, header + captured_payload, len(payload) - len(captured_payload))


class PingSession:
    """A series of echo requests under one identifier."""

    def __init__(self, builder: CaptureBuilder, client: Host, server: Host) -> None:
        self.builder, self.server = builder, server
        self.routes = Route(builder, client, server), Route(builder, server, client, is_reply=True)
        self.identifier, self.sequence = 1 if client.stack.ttl == 128 else builder.rng.getrandbits(16), 0

    def send_echo(self, time: float, payload: bytes, answered: bool = True, response: bytes | None = None) -> bytes:
        self.sequence = (self.sequence + 1) & 0xFFFF
        packet = self._send(0, time, payload)
        if answered and not self.builder.rng.bernoulli(self.builder.loss_rate):
            self.send_echo_reply(
                time + self.builder.rng.add_jitter(self.server.rtt, 0.15), payload if response is None else response
            )
        return packet

    def send_echo_reply(self, time: float, payload: bytes) -> None:
        self._send(1, time, payload)

    def _send(self, direction: int, time: float, payload: bytes) -> bytes:
        route = self.routes[direction]
        protocol, icmp_types = (ICMPV6, (128, 129)) if route.ipv6 else (ICMP, (8, 0))
        return route.send(
            time, protocol, struct.pack("!B3xHH", icmp_types[direction], self.identifier, self.sequence) + payload
        )


def build_ping_payload(host: Host, time: float, size: int | None = None) -> bytes:
    """Return the payload of the host's default ping: the alphabet on Windows, else a timestamp and a byte ramp."""
    if host.stack.ttl == 128:
        size = 32 if size is None else size
        return (b"abcdefghijklmnopqrstuvw" * (size // 23 + 1))[:size]
    size = 56 if size is None else size
    timestamp = struct.pack("<qq", 1_700_000_000 + int(time), int(time % 1 * 1e6))
    return (timestamp + (bytes(range(256)) * (size // 256 + 1))[16:])[:size]


def send_icmp_error(route: Route, time: float, packet: bytes, expired: bool = False) -> None:
    """Send port unreachable or, if `expired`, time exceeded, quoting `packet`."""
    if route.ipv6:
        route.send(time, ICMPV6, bytes((3, 0) if expired else (1, 4)) + bytes(6) + packet[:1232])
    else:
        route.send(time, ICMP, bytes((11, 0) if expired else (3, 3)) + bytes(6) + packet[:548])
