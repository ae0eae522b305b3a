"""DCE/RPC over TCP or a named pipe. Interfaces and operation numbers are real; arguments are random bytes."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from uuid import UUID

from pcaps.protocols import directory
from pcaps.protocols.smb import SmbSession
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host
from pcaps.wire.random_source import RandomSource
from pcaps.wire.tcp import TcpConnection


class Interface(NamedTuple):
    uuid: str
    version: int
    pipe: str = ""

    def encode_syntax(self) -> bytes:
        return UUID(self.uuid).bytes_le + struct.pack("<I", self.version)


NDR = Interface("8a885d04-1ceb-11c9-9fe8-08002b104860", 2)
ENDPOINT_MAPPER = Interface("e1af8308-5d1f-11c9-91a4-08002b14a0fa", 3)
SERVICES = Interface("367abb81-9844-35f1-ad32-98f038001003", 2, "svcctl")
TASKS = Interface("86d35949-83c9-4044-b424-db363231fd0c", 1, "atsvc")
AT_JOBS = Interface("1ff70682-0a51-30e8-076d-740be8cee98b", 1, "atsvc")
REGISTRY = Interface("338cd001-2244-31f1-aaaa-900038001003", 1, "winreg")
REPLICATION = Interface("e3514235-4b06-11d1-ab04-00c04fc2dcd2", 4)
OBJECT_EXPORTER = Interface("99fcfec4-5260-101b-bbcb-00aa0021347a", 0)
ACTIVATOR = Interface("000001a0-0000-0000-c000-000000000046", 0)
REMOTE_UNKNOWN = Interface("00000143-0000-0000-c000-000000000046", 0)
DISPATCH = Interface("00020400-0000-0000-c000-000000000046", 0)
WMI_LOGIN = Interface("f309ad18-d86a-11d0-a075-00c04fb68820", 0)
WMI_SERVICES = Interface("9556dc99-828c-11cf-a37e-00aa003240c7", 0)
SHARES = Interface("4b324fc8-1670-01d3-1278-5a47bf6ee188", 3, "srvsvc")
WORKSTATION = Interface("6bffd098-a112-3610-9833-46c3f87e345a", 1, "wkssvc")
SECURITY_POLICY = Interface("12345778-1234-abcd-ef00-0123456789ab", 0, "lsarpc")
ACCOUNTS = Interface("12345778-1234-abcd-ef00-0123456789ac", 1, "samr")
NETLOGON = Interface("12345678-1234-abcd-ef00-01234567cffb", 1, "netlogon")
PRINTING = Interface("12345678-1234-abcd-ef00-0123456789ab", 1, "spoolss")

REQUEST, RESPONSE, BIND, BIND_ACK, ALTER, ALTER_ACK, AUTH3 = 0, 2, 11, 12, 14, 15, 16
NEGOTIATED, NTLM, PRIVACY = 9, 10, 6
Call = tuple[int, int, int]  # operation number, typical request stub size, typical response stub size
Exchange = tuple[bytes, bytes]


def build_pdu(kind: int, call: int, body: bytes, token: bytes = b"", scheme: int = NTLM) -> bytes:
    trailer = struct.pack("<BBxxI", scheme, PRIVACY, 0) + token if token else b""
    return struct.pack("<4BIHHI", 5, 0, kind, 3, 0x10, 16 + len(body) + len(trailer), len(token), call) + body + trailer


def build_bind(
    interface: Interface, tokens: Exchange = (b"", b""), scheme: int = NTLM, alter: bool = False
) -> Exchange:
    offer = struct.pack("<HHIIHH", 5840, 5840, 0, 1, 0, 1) + interface.encode_syntax() + NDR.encode_syntax()
    accepted = struct.pack("<HHIH6sII", 5840, 5840, 0x5A31, 6, b"49667", 1, 0) + NDR.encode_syntax()
    kinds = (ALTER, ALTER_ACK) if alter else (BIND, BIND_ACK)
    return build_pdu(kinds[0], 1, offer, tokens[0], scheme), build_pdu(kinds[1], 1, accepted, tokens[1], scheme)


def build_encrypted_calls(rng: RandomSource, calls: Iterable[Call], scheme: int = NTLM) -> Iterator[Exchange]:
    def build_encrypted_pdu(kind: int, index: int, operation: int, size: int) -> bytes:
        stub = rng.random_bytes(int(rng.add_jitter(size, 0.25)) // 16 * 16 + 16)
        signature = b"\1\0\0\0" + rng.random_bytes(8) + struct.pack("<I", index)
        if scheme == NEGOTIATED:
            signature = b"\5\4\6\xff\0\x10\0\x1c" + rng.random_bytes(68)
        return build_pdu(kind, index, struct.pack("<IHH", len(stub), 0, operation) + stub, signature, scheme)

    for index, (operation, arguments, results) in enumerate(calls, 2):
        yield (
            build_encrypted_pdu(REQUEST, index, operation, arguments),
            build_encrypted_pdu(RESPONSE, index, 0, results),
        )


def call_over_pipe(session: SmbSession, interface: Interface, calls: Iterable[Call]) -> None:
    """Windows uses one transceive for a call; other libraries write and then read."""
    handle = session.open_file(interface.pipe)
    for index, (request, response) in enumerate([build_bind(interface), *build_encrypted_calls(session.rng, calls)]):
        if index and session.hosts[0].stack.ttl == 128:
            session.transceive(handle, request, response)
        else:
            session.write(handle, request)
            session.read(handle, response)
    session.close_file(handle)


def call_over_tcp(
    builder: CaptureBuilder,
    client: Host,
    server: Host,
    port: int,
    time: float,
    interface: Interface,
    calls: Iterable[Call],
) -> TcpConnection:
    """Bind with Kerberos or NTLM and make the calls. The connection is left open."""
    rng, domain = builder.rng, directory.get_realm(builder)
    connection = TcpConnection(builder, client, server, port, time).open()
    scheme = rng.choose_one(NEGOTIATED, NTLM)
    if scheme == NEGOTIATED:
        connection.exchange_messages(
            *build_bind(
                interface, (directory.build_kerberos_token(rng, domain, "host"), directory.SPNEGO_ACCEPTED), scheme
            )
        )
        connection.exchange_messages(
            *build_bind(interface, (directory.SPNEGO_ACCEPTED, directory.SPNEGO_ACCEPTED), scheme, alter=True)
        )
    else:
        negotiate, challenge, authenticate = directory.build_ntlm_messages(
            rng, domain, rng.choose_one("administrator", "svc", "operator")
        )
        connection.exchange_messages(*build_bind(interface, (negotiate, challenge)))
        connection.send_request(build_pdu(AUTH3, 1, bytes(4), authenticate))
    for request, response in build_encrypted_calls(rng, calls, scheme):
        connection.exchange_messages(request, response, rng.log_uniform(0.0003, 0.08))
    return connection


def call_via_endpoint_mapper(
    builder: CaptureBuilder, client: Host, server: Host, time: float, interface: Interface, calls: Iterable[Call]
) -> TcpConnection:
    """Ask the endpoint mapper for the interface's port, and call it there."""

    def build_tower(port: int, address: bytes) -> bytes:
        floors = [(b"\x0d" + syntax.encode_syntax()[:18], bytes(2)) for syntax in (interface, NDR)]
        floors += [(b"\x0b", bytes(2)), (b"\7", port.to_bytes(2)), (b"\x09", address)]
        body = b"\5\0" + b"".join(struct.pack("<H", len(part)) + part for floor in floors for part in floor)
        return struct.pack("<II", len(body), len(body)) + body + b"\0"

    port = builder.rng.choose_one(49152, 49664) + builder.rng.randrange(2, 60)
    request = struct.pack("<I16xI", 1, 2) + build_tower(135, bytes(4)) + struct.pack("<20xI", 4)
    response = struct.pack("<20x5I", 1, 4, 0, 1, 3) + build_tower(port, server.v4) + bytes(4)
    mapper = TcpConnection(builder, client, server, 135, time).open()
    mapper.exchange_messages(*build_bind(ENDPOINT_MAPPER))
    mapper.exchange_messages(
        build_pdu(REQUEST, 2, struct.pack("<IHH", len(request), 0, 3) + request),
        build_pdu(RESPONSE, 2, struct.pack("<IHH", len(response), 0, 0) + response),
    )
    connection = call_over_tcp(builder, client, server, port, mapper.time + 0.001, interface, calls)
    mapper.wait(builder.rng.choose_one(0.001, 12, 30))
    mapper.close()
    return connection
