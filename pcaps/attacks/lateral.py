"""Remote execution and credential dumping on Windows hosts: the RPC call sequences, with random arguments."""

import base64
import struct
from collections.abc import Iterator

from pcaps.protocols import directory, http, rpc, words
from pcaps.protocols.smb import SmbSession
from pcaps.scenarios import register_attack
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import LINUX, OLD_WINDOWS, WINDOWS, Host
from pcaps.wire.random_source import BASE62, LETTERS
from pcaps.wire.tcp import TcpConnection

# Open the service manager, create (or open and change) a service, start, query and delete it, and close.
NEW_SERVICE = [(15, 70, 24), (12, 420, 28), (19, 28, 4), (6, 20, 32), (2, 20, 4), (0, 20, 24), (0, 20, 24)]
CHANGED_SERVICE = [(15, 70, 24), (16, 70, 24), (17, 24, 400), (11, 380, 8), (19, 28, 4), (11, 200, 8), (0, 20, 24)]
NEW_TASK = [(0, 4, 8), (1, 2400, 60), (12, 70, 20), (16, 50, 24), (13, 50, 4)]  # register, run, check, delete
SAVED_HIVES = [(2, 8, 24), (15, 120, 24), (16, 40, 90), (6, 90, 28), (20, 90, 4), (5, 20, 24)]


def _iter_hops(builder: CaptureBuilder) -> Iterator[tuple[Host, Host, float]]:
    rng = builder.rng
    attacker = builder.network.create_internal_host(rng.choose_one(WINDOWS, WINDOWS, LINUX))
    victims = [
        builder.network.create_internal_host(rng.choose_one(WINDOWS, WINDOWS, OLD_WINDOWS))
        for _ in range(rng.choose_one(1, 1, 1, 2, 6))
    ]
    builder.label_attack([attacker], victims)
    for index, time in enumerate(
        builder.iter_paced_times(len(victims) * rng.log_uniform_int(1, 4), rng.log_uniform(0.005, 0.5))
    ):
        yield attacker, victims[index % len(victims)], time


def _open_smb_session(builder: CaptureBuilder, attacker: Host, victim: Host, time: float) -> SmbSession:
    return (
        SmbSession(builder, attacker, victim, 445, time)
        .open()
        .log_on(words.generate_user(builder.rng), builder.rng.bernoulli(0.4))
    )


def _copy_file(session: SmbSession, name: str) -> None:
    rng = session.rng
    session.connect_tree(rng.choose_one("ADMIN$", "ADMIN$", "C$"))
    handle = session.open_file(
        f"{rng.choose_one('', 'Temp' + chr(92))}{name}.{rng.choose_one('exe', 'exe', 'dll', 'bat')}"
    )
    for chunk in range(rng.log_uniform_int(1, 6)):
        session.write(handle, b"MZ" * (chunk == 0) + rng.random_bytes(8000, 65_000))
    session.close_file(handle)


def _read_output(session: SmbSession) -> None:
    rng = session.rng
    session.connect_tree(rng.choose_one("ADMIN$", "C$"))
    for _ in range(rng.log_uniform_int(1, 6)):
        handle = session.open_file(rng.choose_one("__output", f"Temp\\{rng.random_text(LETTERS, 8)}.tmp"))
        session.read(handle, words.generate_text(rng, rng.log_uniform_int(20, 5000)))
        session.close_file(handle)
        session.wait(rng.log_uniform(0.1, 8))


def _build_bindings(server: Host) -> bytes:
    """Return the object exporter's version and string bindings."""
    entries = directory.encode_utf16(f"\7{server.format_address()}\0\0\x0a\uffff\0\0")
    count = len(entries) // 2
    array = struct.pack("<HHIIHH", 5, 7, 0x20000, count, count, count - 4) + entries
    return array + bytes(-len(array) % 4 + 8)


def _close_after_idle(connection: TcpConnection) -> None:
    connection.wait(connection.rng.log_uniform(0.01, 40))
    connection.close_or_reset()


@register_attack("service_over_pipe", "lateral_movement", 10)
def generate_service_over_pipe(builder: CaptureBuilder) -> None:
    rng = builder.rng
    for hop in _iter_hops(builder):
        session = _open_smb_session(builder, *hop)
        name = rng.choose_one("PSEXESVC", *[rng.random_text(BASE62, 8)] * 2)
        copies = rng.bernoulli(0.6)
        if copies:
            _copy_file(session, name)
        session.connect_tree("IPC$")
        rpc.call_over_pipe(session, rpc.SERVICES, rng.choose_one(NEW_SERVICE, NEW_SERVICE, CHANGED_SERVICE))
        if copies:
            stdin_handle, stdout_handle = (session.open_file(f"{name}-{stream}") for stream in ("stdin", "stdout"))
            for _ in range(rng.log_uniform_int(1, 10)):
                session.write(stdin_handle, rng.choose_one(b"whoami\r\n", b"hostname\r\n", b"dir\r\n"))
                session.read(stdout_handle, words.generate_text(rng, rng.log_uniform_int(20, 3000)))
                session.wait(rng.log_uniform(0.5, 10))
        elif rng.bernoulli(0.6):
            _read_output(session)
        session.log_off()


@register_attack("service_or_task_over_tcp", "lateral_movement", 20)
def generate_service_or_task_over_tcp(builder: CaptureBuilder) -> None:
    rng = builder.rng
    interface, calls = rng.choose_one(
        (rpc.SERVICES, NEW_SERVICE), (rpc.SERVICES, CHANGED_SERVICE), *[(rpc.TASKS, NEW_TASK)] * 2
    )
    for attacker, victim, time in _iter_hops(builder):
        if rng.bernoulli(0.35):
            session = _open_smb_session(builder, attacker, victim, time)
            _copy_file(session, rng.choice(words.WORDS))
            time = session.time + rng.log_uniform(0.1, 10)
            _close_after_idle(session)
        _close_after_idle(
            rpc.call_via_endpoint_mapper(
                builder, attacker, victim, time, interface, calls[: rng.randint(3, len(calls))]
            )
        )


@register_attack("task_or_registry_over_pipe", "lateral_movement", 21)
def generate_task_or_registry_over_pipe(builder: CaptureBuilder) -> None:
    choices = (rpc.TASKS, NEW_TASK), (rpc.AT_JOBS, [(0, 160, 8), (2, 40, 200)]), (rpc.REGISTRY, SAVED_HIVES * 2)
    interface, calls = builder.rng.choice(choices)
    for hop in _iter_hops(builder):
        session = _open_smb_session(builder, *hop)
        session.connect_tree("IPC$")
        rpc.call_over_pipe(session, interface, calls)
        if builder.rng.bernoulli(0.6):
            _read_output(session)
        session.log_off()


@register_attack("wmi", "lateral_movement", 16)
def generate_wmi(builder: CaptureBuilder, by_wmi: bool = True) -> None:
    rng = builder.rng
    for attacker, victim, time in _iter_hops(builder):
        exporter = TcpConnection(builder, attacker, victim, 135, time).open()
        exporter.exchange_messages(*rpc.build_bind(rpc.OBJECT_EXPORTER))
        exporter.exchange_messages(
            rpc.build_pdu(rpc.REQUEST, 2, bytes(6) + b"\5\0"),
            rpc.build_pdu(rpc.RESPONSE, 2, bytes(8) + _build_bindings(victim)),
        )
        activation = rpc.call_over_tcp(builder, attacker, victim, 135, exporter.time, rpc.ACTIVATOR, [(4, 750, 1000)])
        first = rng.choose_one(rpc.REMOTE_UNKNOWN, rpc.WMI_LOGIN) if by_wmi else rpc.REMOTE_UNKNOWN
        objects = rpc.call_over_tcp(
            builder, attacker, victim, rng.randrange(49664, 50200), activation.time, first, [(3, 80, 90), (6, 130, 220)]
        )
        objects.exchange_messages(*rpc.build_bind(rpc.WMI_SERVICES if by_wmi else rpc.DISPATCH, alter=True))
        calls = [(6, 100, 5000), (24, 1500, 400)] if by_wmi else [(5, 130, 20), (6, 200, 230)] * 3
        for exchange in rpc.build_encrypted_calls(rng, calls * rng.log_uniform_int(1, 4)):
            objects.exchange_messages(*exchange, rng.log_uniform(0.002, 0.3))
        if rng.bernoulli(0.35):
            session = _open_smb_session(builder, attacker, victim, objects.time)
            _read_output(session)
            session.log_off()
        for connection in (exporter, activation, objects):
            _close_after_idle(connection)


@register_attack("dcom", "lateral_movement", 24)
def generate_dcom(builder: CaptureBuilder) -> None:
    """Run a command through an application's DCOM object, such as the management console's."""
    generate_wmi(builder, by_wmi=False)


@register_attack("directory_replication", "lateral_movement", 6)
def generate_directory_replication(builder: CaptureBuilder) -> None:
    rng = builder.rng
    for hop in _iter_hops(builder):
        changes = [(12, 140, 190), (3, 420, 4500)] * rng.log_uniform_int(1, 30)
        _close_after_idle(
            rpc.call_via_endpoint_mapper(
                builder, *hop, rpc.REPLICATION, [(0, 130, 90), (16, 90, 800), *changes, (1, 20, 24)]
            )
        )


@register_attack("remote_shell", "lateral_movement", 7)
def generate_remote_shell(builder: CaptureBuilder) -> None:
    """WinRM: encrypted SOAP messages over HTTP."""
    rng = builder.rng
    protocol = 'protocol="application/HTTP-SPNEGO-session-encrypted"'
    kind = f'multipart/encrypted;{protocol};boundary="Encrypted Boundary"'
    path = rng.choose_one("/wsman", "/wsman?PSVersion=5.1")

    def build_encrypted_body(size: int) -> bytes:
        start = "--Encrypted Boundary\r\nContent-Type: application/HTTP-SPNEGO-session-encrypted\r\n"
        start += f"OriginalContent: type=application/soap+xml;charset=UTF-8;Length={size}\r\n"
        start += f"--Encrypted Boundary\r\nContent-Type: {http.BINARY}\r\n\r\n"
        return start.encode() + rng.random_bytes(size) + b"\r\n--Encrypted Boundary--\r\n"

    for attacker, victim, time in _iter_hops(builder):
        agent = (
            "Microsoft WinRM Client"
            if attacker.stack is WINDOWS
            else rng.choose_one("Python WinRM client", "Ruby WinRM Client")
        )
        http_profile = http.HttpProfile(
            rng, False, f"{words.generate_machine_name(rng).lower()}.{directory.get_realm(builder).lower()}:5985", agent
        )
        http_profile.server = "Microsoft-HTTPAPI/2.0"
        for _ in range(rng.randint(1, 4)):
            connection = TcpConnection(builder, attacker, victim, 5985, time).open()
            time = time + rng.log_uniform(0.1, 3)
            domain = directory.get_realm(builder)
            credentials = rng.choose_one(
                directory.build_kerberos_token(rng, domain, "HTTP"),
                directory.build_ntlm_messages(rng, domain, "admin")[2],
            )
            ticket = base64.b64encode(credentials).decode()
            token = f"Authorization: Negotiate {ticket}"
            connection.exchange_messages(
                http_profile.build_post(path, b"", "application/soap+xml;charset=UTF-8", token),
                http_profile.build_response(),
            )
            for _ in range(rng.log_uniform_int(2, 20)):
                response = http_profile.build_response(
                    content_type=kind, body=build_encrypted_body(rng.log_uniform_int(700, 6000))
                )
                connection.exchange_messages(
                    http_profile.build_post(path, build_encrypted_body(rng.log_uniform_int(1200, 9000)), kind),
                    response,
                    rng.log_uniform(0.005, 3),
                )
            _close_after_idle(connection)
