"""TCP connections as captured between the endpoints, and the crafted segments of raw-socket tools."""

import struct
from typing import Self

from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host
from pcaps.wire.ip import TCP, Route

FIN, SYN, RST, PSH, ACK, URG = 1, 2, 4, 8, 16, 32
CLIENT, SERVER = 0, 1
HEADER = struct.Struct("!HHIIBBHI")
TIMESTAMP = struct.Struct("!BBII")
FULL_SEGMENT_COUNT = 10  # per direction; later segments longer than SHORT_SEGMENT_BYTES are truncated
SHORT_SEGMENT_BYTES, TRUNCATED_PAYLOAD_BYTES = 320, 16


class TcpConnection:
    """A scripted TCP connection. Each step advances `time` to when the sensor would capture it."""

    def __init__(
        self,
        builder: CaptureBuilder,
        client: Host,
        server: Host,
        port: int,
        time: float,
        client_port: int | None = None,
    ) -> None:
        self.builder, self.rng, self.time = builder, builder.rng, time
        self.hosts = client, server
        self.ports = client.allocate_port(self.rng) if client_port is None else client_port, port
        self.routes = Route(builder, client, server), Route(builder, server, client, is_reply=True)
        self.next_seq = [self.rng.getrandbits(32), self.rng.getrandbits(32)]
        self.timestamp_offsets = self.next_seq[1] >> 2, self.next_seq[0] >> 2
        self.last_timestamps = [0, 0]
        self.timestamps = "T" in client.stack.options and "T" in server.stack.options
        self.scaled = "W" in client.stack.options and "W" in server.stack.options
        self.windows = [host.stack.window if self.scaled else host.stack.syn_window for host in self.hosts]
        self.mss = min(client.mss, server.mss) - 12 * self.timestamps - 20 * builder.ipv6
        self.segment_counts = [0, 0]
        self.sender = CLIENT
        self.unacknowledged = False  # whether the sender's last data awaits an ACK

    def open(self) -> Self:
        self.send_syn()
        self.send_syn_ack()
        self._set_sender(CLIENT)
        self.send_segment(CLIENT, ACK)
        return self

    def send_syn(self, options: str | None = None, window: int | None = None) -> None:
        stack = self.hosts[CLIENT].stack
        self.send_segment(
            CLIENT, SYN, window=window or stack.syn_window, syn_options=stack.options if options is None else options
        )

    def send_syn_ack(self, minimal_options: bool = False) -> None:
        self._set_sender(SERVER)
        stack = self.hosts[SERVER].stack
        options = stack.options if self.timestamps or "T" not in stack.options else "MNNSNW"
        if minimal_options or "W" not in self.hosts[CLIENT].stack.options:
            options = "M"
        self.send_segment(SERVER, SYN | ACK, window=stack.syn_window, syn_options=options)

    def retransmit_syn(self, endpoint: int, delays: tuple[float, ...]) -> None:
        first = self.time
        for delay in delays:
            self.time = first + self.rng.add_jitter(delay, 0.02)
            self.next_seq[endpoint] -= 1
            self.send_syn() if endpoint == CLIENT else self.send_syn_ack()

    def send_unanswered_syn(self, retries: int = 9) -> None:
        self.send_syn()
        self.retransmit_syn(CLIENT, self.hosts[CLIENT].stack.syn_retries[:retries])

    def send_rejected_syn(self) -> None:
        self.send_syn()
        self.reject_syn()

    def reject_syn(self) -> None:
        self.timestamps, self.next_seq[SERVER] = False, 0
        self.reset(SERVER)

    def send_request(self, data: bytes) -> None:
        self.send(CLIENT, data)

    def send_response(self, data: bytes) -> None:
        self.send(SERVER, data)

    def exchange_messages(self, request: bytes, response: bytes, delay: float = 0) -> None:
        self.send_request(request)
        self.wait(delay or self.rng.log_uniform(0.0001, 0.01))
        self.send_response(response)

    def send(self, endpoint: int, data: bytes) -> None:
        """Send in flights that double in size, as in slow start, until they fill the receiver's window."""
        self._set_sender(endpoint)
        window = min(self.windows[1 - endpoint] << 8 * self.scaled, self.hosts[1 - endpoint].stack.syn_window * 2) - 1
        size = self.mss * min(self.builder.offload_segments, window // self.mss)
        flight, offset = max(1, min(window, 10 * self.mss) // size), 0
        while offset < len(data):
            if offset:
                self._send_ack()
                self.time += self.hosts[endpoint].rtt
            for index in range(flight):
                chunk = data[offset : offset + size]
                offset += size
                self._send_data_segment(endpoint, chunk, is_last=offset >= len(data))
                if offset >= len(data):
                    break
                if index % 2 and index < flight - 1:
                    self._send_ack_in_flight()
            flight = min(flight * 2, window // size)

    def wait(self, seconds: float) -> None:
        self.wait_until(self.time + seconds)

    def wait_until(self, time: float) -> None:
        """Advance to `time`. Pending data is acknowledged first after 40 ms, or if it is the sender's first segment."""
        if time - self.time > 0.04 or self.segment_counts[self.sender] == 1:
            self._send_ack()
        self.time = max(self.time, time)

    def send_keepalive(self) -> None:
        self._send_ack()
        self.next_seq[CLIENT] -= 1
        filler = b"\0" if self.hosts[CLIENT].stack.ttl == 128 else b""
        self.send_segment(CLIENT, ACK, filler)
        self.next_seq[CLIENT] += 1 - len(filler)
        self.time += self.hosts[SERVER].rtt
        self.send_segment(SERVER, ACK)

    def close(self, endpoint: int = CLIENT) -> None:
        self._set_sender(endpoint)
        self.send_segment(endpoint, FIN | ACK)
        self._set_sender(1 - endpoint)
        if self.rng.bernoulli(0.3):
            self.send_segment(1 - endpoint, ACK)
        self.send_segment(1 - endpoint, FIN | ACK)
        self._set_sender(endpoint)
        self.send_segment(endpoint, ACK)

    def reset(self, endpoint: int = CLIENT, flags: int = RST | ACK) -> None:
        self._set_sender(endpoint)
        self.send_segment(endpoint, flags, window=0)

    def close_or_reset(self) -> None:
        """End the connection with a reset or with a FIN from either endpoint, chosen at random."""
        self.reset() if self.rng.bernoulli(0.15) else self.close(self.rng.choose_one(CLIENT, CLIENT, SERVER))

    def send_segment(
        self,
        endpoint: int,
        flags: int,
        data: bytes = b"",
        window: int | None = None,
        syn_options: str = "",
        truncated_bytes: int = 0,
    ) -> None:
        """Send one segment now."""
        self.time += 0.000005 + 0.00003 * self.rng.random()
        if flags & SYN:
            options = b"".join(self._encode_option(endpoint, kind) for kind in syn_options)
        else:
            options = b"\1\1" + self._encode_option(endpoint, "T") if self.timestamps else b""
        seq, ack = self.next_seq[endpoint], self.next_seq[1 - endpoint] if flags & ACK else 0
        window = self.windows[endpoint] if window is None else window
        ports, offset = self.ports, (20 + len(options)) << 2
        header = HEADER.pack(
            ports[endpoint], ports[1 - endpoint], seq & 0xFFFFFFFF, ack & 0xFFFFFFFF, offset, flags, window, 0
        )
        self.routes[endpoint].send(self.time, TCP, header + options + data, truncated_bytes)
        self.next_seq[endpoint] = seq + len(data) + truncated_bytes + bool(flags & (SYN | FIN))

    def _encode_option(self, endpoint: int, kind: str) -> bytes:
        if kind == "T":
            self.last_timestamps[endpoint] = (self.timestamp_offsets[endpoint] + int(self.time * 1000)) & 0xFFFFFFFF
            return TIMESTAMP.pack(8, 10, self.last_timestamps[endpoint], self.last_timestamps[1 - endpoint])
        if kind == "M":
            return b"\2\4" + self.hosts[endpoint].mss.to_bytes(2)
        return {"S": b"\4\2", "W": b"\3\3\10", "N": b"\1", "E": b"\0"}[kind]

    def _send_data_segment(self, endpoint: int, chunk: bytes, is_last: bool) -> None:
        self.segment_counts[endpoint] += 1
        is_bulk = self.segment_counts[endpoint] > FULL_SEGMENT_COUNT and len(chunk) > SHORT_SEGMENT_BYTES
        is_bulk |= self.segment_counts[endpoint] > 4 and len(chunk) > 1460
        captured_payload = chunk[:TRUNCATED_PAYLOAD_BYTES] if is_bulk and self.builder.truncates_bulk_data else chunk
        flags = ACK | PSH if is_last else ACK
        self.send_segment(endpoint, flags, captured_payload, truncated_bytes=len(chunk) - len(captured_payload))
        if self.builder.loss_rate and self.rng.bernoulli(
            self.builder.loss_rate
        ):  # lost after the sensor, so it is captured twice
            self.time += self.hosts[0].rtt + self.hosts[1].rtt + 0.2 * is_last
            self.next_seq[endpoint] -= len(chunk)
            self.send_segment(endpoint, flags, captured_payload, truncated_bytes=len(chunk) - len(captured_payload))
        self.unacknowledged = True

    def _set_sender(self, endpoint: int) -> None:
        if endpoint != self.sender:
            self.time += self.hosts[endpoint].rtt * (1 + 0.2 * self.rng.random())
            self.sender, self.unacknowledged = endpoint, False

    def _send_ack(self) -> None:
        if self.unacknowledged:
            self.time += self.hosts[1 - self.sender].rtt
            self.send_segment(1 - self.sender, ACK)
            self.unacknowledged = False

    def _send_ack_in_flight(self) -> None:
        """Send an ACK without advancing `time`."""
        now = self.time
        self._send_ack()
        self.time = now
