"""Successful and failed login dialogues, shared by benign and brute-force scenarios."""

import base64
import struct
from collections.abc import Callable
from typing import NamedTuple

from pcaps.protocols import directory, words
from pcaps.protocols.tls import prefix_length
from pcaps.wire.random_source import BASE62, RandomSource
from pcaps.wire.tcp import TcpConnection

Step = tuple[bytes, bytes]


class LoginProtocol(NamedTuple):
    port: int
    build_greeting: Callable[[RandomSource], list[Step]]
    build_attempt: Callable[[str, str, bool], list[Step]]  # (user, password, is_valid)
    max_attempts: int = 1  # per connection


def run_dialogue(connection: TcpConnection, steps: list[Step], last_delay: float = 0) -> None:
    for index, (request, response) in enumerate(steps, 1):
        if request:
            connection.exchange_messages(request, response, last_delay if index == len(steps) else 0)
        else:
            connection.wait(connection.rng.log_uniform(0.0005, 0.03))
            connection.send_response(response)


def encode_lines(*pairs: tuple[str, str]) -> list[Step]:
    return [((request + "\r\n" * bool(request)).encode(), (response + "\r\n").encode()) for request, response in pairs]


def encode_base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _build_ftp_greeting(rng: RandomSource) -> list[Step]:
    return encode_lines(
        ("", "220 " + rng.choose_one("(vsFTPd 3.0.3)", "ProFTPD Server ready.", "Microsoft FTP Service"))
    )


def _build_ftp_login(user: str, password: str, is_valid: bool) -> list[Step]:
    result = "230 Login successful." if is_valid else "530 Login incorrect."
    return encode_lines((f"USER {user}", "331 Please specify the password."), (f"PASS {password}", result))


def _build_telnet_greeting(rng: RandomSource) -> list[Step]:
    prompt = f"\r\n{words.generate_machine_name(rng).lower()} login: ".encode()
    return [
        (b"", b"\xff\xfd\x18\xff\xfd\x20\xff\xfd\x23"),
        (b"\xff\xfc\x18\xff\xfc\x20\xff\xfc\x23", b"\xff\xfb\1" + prompt),
    ]


def _build_telnet_login(user: str, password: str, is_valid: bool) -> list[Step]:
    result = b"\r\nLast login: Mon May 13\r\n$ " if is_valid else b"\r\nLogin incorrect\r\nlogin: "
    return [(f"{user}\r\n".encode(), f"{user}\r\nPassword: ".encode()), (f"{password}\r\n".encode(), result)]


def _build_pop3_login(user: str, password: str, is_valid: bool) -> list[Step]:
    result = "+OK Logged in." if is_valid else "-ERR [AUTH] Authentication failed."
    return encode_lines((f"USER {user}", "+OK"), (f"PASS {password}", result))


def _build_imap_login(user: str, password: str, is_valid: bool) -> list[Step]:
    result = "OK Logged in" if is_valid else "NO [AUTHENTICATIONFAILED] Authentication failed."
    return encode_lines((f'a1 LOGIN "{user}" "{password}"', f"a1 {result}"))


def _build_smtp_greeting(rng: RandomSource) -> list[Step]:
    name = "mail." + words.generate_domain(rng)
    offers = f"250-{name}\r\n250-PIPELINING\r\n250-SIZE 10240000\r\n250-AUTH PLAIN LOGIN\r\n250 8BITMIME"
    return encode_lines(
        ("", f"220 {name} ESMTP {rng.choose_one('Postfix', 'Exim 4.96', 'ready')}"),
        (f"EHLO {words.generate_machine_name(rng)}", offers),
    )


def _build_smtp_login(user: str, password: str, is_valid: bool) -> list[Step]:
    result = "235 2.7.0 Authentication successful" if is_valid else "535 5.7.8 Error: authentication failed"
    return encode_lines(
        ("AUTH LOGIN", "334 VXNlcm5hbWU6"), (encode_base64(user), "334 UGFzc3dvcmQ6"), (encode_base64(password), result)
    )


def build_mysql_packet(index: int, body: bytes) -> bytes:
    return struct.pack("<I", index << 24 | len(body)) + body


def _build_mysql_greeting(rng: RandomSource) -> list[Step]:
    salt = rng.random_text(BASE62, 20).encode()
    hello = (
        b"\x0a8.0.36\0"
        + rng.random_bytes(2)
        + bytes(2)
        + salt[:8]
        + b"\0\xff\xf7\x21\2\0\x0f\0\x15"
        + bytes(10)
        + salt[8:]
    )
    return [(b"", build_mysql_packet(0, hello + b"\0mysql_native_password\0"))]


def _build_mysql_login(user: str, password: str, is_valid: bool) -> list[Step]:
    login = (
        struct.pack("<IIB23x", 0x8A285, 1 << 24, 33)
        + user.encode()
        + b"\0"
        + prefix_length(1, RandomSource(password).random_bytes(20))
    )
    denied = f"#28000Access denied for user '{user}'@'host' (using password: YES)".encode()
    result = b"\0\0\0\2\0\0\0" if is_valid else b"\xff\x15\4" + denied
    return [(build_mysql_packet(1, login + b"mysql_native_password\0"), build_mysql_packet(2, result))]


def build_postgres_message(kind: bytes, body: bytes) -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


def _build_postgres_login(user: str, password: str, is_valid: bool) -> list[Step]:
    rng, message = RandomSource(password), build_postgres_message
    denied = message(b"E", f'SFATAL\0C28P01\0Mpassword authentication failed for user "{user}"\0\0'.encode())
    return [
        (
            message(b"", f"\0\3\0\0user\0{user}\0database\0app\0\0".encode()),
            message(b"R", b"\0\0\0\5" + rng.random_bytes(4)),
        ),
        (
            message(b"p", f"md5{rng.random_bytes(16).hex()}\0".encode()),
            message(b"R", bytes(4)) + message(b"Z", b"I") if is_valid else denied,
        ),
    ]


def _build_redis_login(user: str, password: str, is_valid: bool) -> list[Step]:
    result = "+OK" if is_valid else "-WRONGPASS invalid username-password pair or user is disabled."
    return encode_lines((f"*2\r\n$4\r\nAUTH\r\n${len(password)}\r\n{password}", result))


def _build_vnc_greeting(rng: RandomSource) -> list[Step]:
    return [(b"", b"RFB 003.008\n"), (b"RFB 003.008\n", b"\1\2"), (b"\2", rng.random_bytes(16))]


def _build_vnc_login(user: str, password: str, is_valid: bool) -> list[Step]:
    return [
        (
            RandomSource(password).random_bytes(16),
            bytes(4) if is_valid else b"\0\0\0\1" + prefix_length(4, b"Authentication failed"),
        )
    ]


def _build_ldap_login(user: str, password: str, is_valid: bool) -> list[Step]:
    return [
        (
            directory.build_ldap_bind(f"cn={user},dc=corp", password),
            directory.build_ldap_result(1, 0x61, 0 if is_valid else 49),
        )
    ]


def build_rdp_greeting(user: str) -> Step:
    """Return the RDP negotiation that precedes TLS."""
    request = prefix_length(1, b"\xe0" + bytes(5) + f"Cookie: mstshash={user}\r\n".encode() + b"\1\0\x08\0\3\0\0\0")
    return b"\3\0" + (len(request) + 4).to_bytes(2) + request, bytes.fromhex("030000130ed00000123400021f080002000000")


FTP = LoginProtocol(21, _build_ftp_greeting, _build_ftp_login, 3)
TELNET = LoginProtocol(23, _build_telnet_greeting, _build_telnet_login, 4)
POP3 = LoginProtocol(110, lambda _: encode_lines(("", "+OK Dovecot ready.")), _build_pop3_login, 5)
IMAP = LoginProtocol(
    143, lambda _: encode_lines(("", "* OK [CAPABILITY IMAP4rev1 IDLE AUTH=PLAIN] ready.")), _build_imap_login, 5
)
SMTP = LoginProtocol(587, _build_smtp_greeting, _build_smtp_login, 10)
MYSQL = LoginProtocol(3306, _build_mysql_greeting, _build_mysql_login)
POSTGRES = LoginProtocol(
    5432, lambda _: [(build_postgres_message(b"", (80877103).to_bytes(4)), b"N")], _build_postgres_login
)
REDIS = LoginProtocol(6379, lambda _: [], _build_redis_login, 200)
VNC = LoginProtocol(5900, _build_vnc_greeting, _build_vnc_login)
LDAP = LoginProtocol(389, lambda _: [], _build_ldap_login, 50)
