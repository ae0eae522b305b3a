"""Simulated TLS 1.2 and 1.3: valid handshake messages, then records of random bytes."""

import struct
from typing import Self

from pcaps.protocols import der, words
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host
from pcaps.wire.random_source import RandomSource
from pcaps.wire.tcp import CLIENT, SERVER, TcpConnection

SUITES = bytes.fromhex(
    "130113021303c02fc02bc02cc030cca9cca8c013c014009c009d002f0035c009c00ac023c024c027c028003c003d000a"
)
CHANGE_CIPHER = b"\x14\3\3\0\1\1"
HANDSHAKE, DATA = 22, 23
SECURE_PORTS = (443, 465, 636, 853, 993, 995, 5223, 5228, 5986, 8443, 8883)


def prefix_length(width: int, data: bytes) -> bytes:
    return len(data).to_bytes(width) + data


def encode_record(kind: int, data: bytes, minor: int = 3) -> bytes:
    return bytes((kind, 3, minor)) + prefix_length(2, data)


def encode_extension(kind: int, data: bytes) -> bytes:
    return struct.pack("!H", kind) + prefix_length(2, data)


def build_client_hello(rng: RandomSource, name: str, is_tls13: bool, style: int) -> bytes:
    """Return a ClientHello. `style` identifies the client library, and determines the cipher suites and extensions."""
    extensions = encode_extension(0, prefix_length(2, b"\0" + prefix_length(2, name.encode()))) if name else b""
    extensions += (
        encode_extension(23, b"") + encode_extension(10, b"\0\6\0\x1d\0\x17\0\x18") + encode_extension(11, b"\1\0")
    )
    extensions += encode_extension(
        13, prefix_length(2, bytes.fromhex("04030804040105030805050108060601"))
    ) + encode_extension(35, b"")
    if style % 3:
        extensions += encode_extension(16, prefix_length(2, b"\2h2" * (style % 2) + b"\x08http/1.1"))
    if is_tls13:
        extensions += encode_extension(43, b"\4\3\4\3\3") + encode_extension(
            51, prefix_length(2, b"\0\x1d" + prefix_length(2, rng.random_bytes(32)))
        )
    suites = SUITES[0 if is_tls13 else 6 : 20 + style % 15 * 2]
    start = (
        b"\3\3"
        + rng.random_bytes(32)
        + prefix_length(1, rng.random_bytes(32 * is_tls13))
        + prefix_length(2, suites)
        + b"\1\0"
    )
    if is_tls13 and style % 4:
        extensions += encode_extension(21, bytes(max(0, 502 - len(start) - len(extensions))))
    return encode_record(HANDSHAKE, b"\1" + prefix_length(3, start + prefix_length(2, extensions)), minor=1)


def build_certificate(rng: RandomSource, name: str) -> bytes:
    def encode_name(common_name: str) -> bytes:
        return der.encode_sequence(
            der.encode_tag(0x31, der.encode_sequence(b"\6\3\x55\4\3", der.encode_tag(0x0C, common_name.encode())))
        )

    signed_with, rsa = (der.encode_sequence(bytes.fromhex(f"06092a864886f70d0101{kind}0500")) for kind in ("0b", "01"))
    key = der.encode_sequence(
        rsa,
        der.encode_tag(
            3,
            b"\0"
            + der.encode_sequence(der.encode_tag(2, b"\0\xc1" + rng.random_bytes(255)), der.encode_integer(65537)),
        ),
    )
    dates = der.encode_sequence(der.encode_tag(0x17, b"240101000000Z"), der.encode_tag(0x17, b"260101000000Z"))
    serial, issuer = der.encode_integer(rng.getrandbits(62)), encode_name(words.generate_brand(rng) + " CA")
    body = der.encode_sequence(
        der.encode_tag(0xA0, der.encode_integer(2)),
        serial,
        signed_with,
        issuer,
        dates,
        encode_name(name or "localhost"),
        key,
    )
    return prefix_length(
        3, der.encode_sequence(body, signed_with, der.encode_tag(3, b"\0" + rng.random_bytes(rng.choose_one(256, 512))))
    )


class TlsConnection(TcpConnection):
    """After `open` or `start_tls`, sent data is replaced by records of random bytes of the corresponding length."""

    name = ""
    overhead = 0

    def open(self) -> Self:
        return super().open().start_tls()

    def open_plain(self) -> Self:
        return super().open()

    def start_tls(self) -> Self:
        rng, style = self.rng, self.hosts[CLIENT].v4[3] + self.hosts[CLIENT].mac[3]
        server = self.hosts[SERVER].v4[3]
        is_tls13, resumed = style % 5 > 0 and server % 3 > 0, rng.bernoulli(0.25)
        self.send_request(build_client_hello(rng, self.name, style % 5 > 0, style))
        self.wait(rng.log_uniform(0.0005, 0.01))
        start = b"\3\3" + rng.random_bytes(32) + prefix_length(1, rng.random_bytes(32))
        if is_tls13:
            extensions = encode_extension(43, b"\3\4") + encode_extension(
                51, b"\0\x1d" + prefix_length(2, rng.random_bytes(32))
            )
            hello = encode_record(
                HANDSHAKE, b"\2" + prefix_length(3, start + b"\x13\1\0" + prefix_length(2, extensions))
            )
            self.send_response(
                hello + CHANGE_CIPHER + encode_record(DATA, rng.random_bytes(120 if resumed else 1300 + server * 14))
            )
            self.send_request(CHANGE_CIPHER + encode_record(DATA, rng.random_bytes(53)))
        else:
            hello = encode_record(
                HANDSHAKE,
                b"\2" + prefix_length(3, start + b"\xc0\x2f\0" + prefix_length(2, encode_extension(0xFF01, b"\0"))),
            )
            chain = b"".join(build_certificate(rng, self.name) for _ in range(1 + server // 3 % 3))
            exchange = (
                b"\3\0\x1d"
                + prefix_length(1, rng.random_bytes(32))
                + b"\x08\4"
                + prefix_length(2, rng.random_bytes(256))
            )
            messages = (
                b"\x0b" + prefix_length(3, prefix_length(3, chain)),
                b"\x0c" + prefix_length(3, exchange),
                b"\x0e\0\0\0",
            )
            self.send_response(hello + b"".join(encode_record(HANDSHAKE, message) for message in messages))
            finished = [CHANGE_CIPHER + encode_record(HANDSHAKE, bytes(8) + rng.random_bytes(32)) for _ in range(2)]
            self.exchange_messages(
                encode_record(HANDSHAKE, b"\x10" + prefix_length(3, prefix_length(1, rng.random_bytes(32))))
                + finished[0],
                finished[1],
            )
        self.overhead = 17 if is_tls13 else 24
        return self

    def send(self, endpoint: int, data: bytes) -> None:
        if self.overhead:
            sizes = (min(16384, len(data) - offset) for offset in range(0, len(data), 16384))
            data = b"".join(encode_record(DATA, self.rng.random_bytes(size + self.overhead)) for size in sizes)
        super().send(endpoint, data)


def open_connection(
    builder: CaptureBuilder,
    client: Host,
    server: Host,
    port: int,
    time: float,
    name: str = "",
    secure: bool | None = None,
) -> TcpConnection:
    """Open a connection, with TLS if `secure` is true or, by default, if `port` is in `SECURE_PORTS`."""
    connection = TlsConnection(builder, client, server, port, time)
    connection.name = name
    return connection.open() if (port in SECURE_PORTS if secure is None else secure) else connection.open_plain()
