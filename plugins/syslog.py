"""Send each incident to a syslog server, as ArcSight's CEF."""

import errno
import fcntl
import os
import select
import socket
import sys
import termios
import time
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from sensord import __version__
from sensord.hooks import Incident, IncidentCourier, Plugin, RefusedError, SensordError

_SEVERITIES = {1: (2, 10), 2: (3, 7), 3: (4, 5), 4: (5, 2)}  # incident severity: (syslog severity, CEF severity)
_SOCKET_TIMEOUT, _ICMP_TIMEOUT = 5.0, 0.1  # seconds


class Syslog(Plugin):
    address: Annotated[
        str,
        Meta(pattern=r"^((udp|tcp)://[^/\s]+|/.+)$", description="udp://HOST:PORT, tcp://HOST:PORT or a socket's path"),
    ]
    facility: Annotated[int, Meta(ge=0, le=23, description="The syslog facility; 16 is local0")] = 16
    severity: Annotated[int, Meta(ge=1, le=4, description="Send incidents of this severity or worse")] = 4

    def sensord_check(self) -> None:
        try:
            self._url = urlsplit(self.address)
            self._server = self._url.hostname, self._url.port or 514
        except ValueError as error:
            raise SensordError(f"`address` is invalid: {error}") from None
        if self._url.scheme and not self._url.hostname:
            raise SensordError(f"`address` has no host: {self.address}")

    def sensord_init(self) -> None:
        self._socket: socket.socket | None = None
        self._next_icmp_check_time = 0.0
        self._courier = IncidentCourier(self, self._encode_message, self._send_message)

    def incident(self, incident: Incident) -> None:
        self._courier.send_incident(incident)

    def sensord_done(self) -> None:
        self._courier.close()
        if not self._courier.uses_journal:  # otherwise the daemon closes it, after its last alert
            self._close_socket()

    def _encode_message(self, incident: Incident) -> bytes | None:
        if incident.severity > self.severity:
            return None
        priority = 8 * self.facility + _SEVERITIES[incident.severity][0]
        head = f"1 {incident.last_seen.isoformat()} {socket.gethostname()} sensord - - -"  # RFC 5424
        return f"<{priority}>{head if self._url.scheme else 'sensord:'} {format_cef(incident)}".encode()

    def _send_message(self, message: bytes) -> None:
        """Syslog has no acknowledgement, so a message counts as sent once the transport has reported no error."""
        if self._socket and select.select([self._socket], [], [], 0)[0]:  # EOF, or a pending error
            self._close_socket()
        try:
            self._socket = connection = self._socket or self._open_socket()
            connection.sendall(message + b"\n" * (self._url.scheme == "tcp"))
            if self._url.scheme == "tcp" and sys.platform == "linux":
                _wait_for_tcp_ack(connection)
            elif self._url.scheme == "udp":
                self._wait_for_icmp_error(connection)
        except OSError as error:
            self._close_socket()
            if error.errno == errno.EMSGSIZE:
                raise RefusedError(f"a message of {len(message):,} bytes exceeds the datagram size limit") from None
            raise

    def _wait_for_icmp_error(self, connection: socket.socket) -> None:
        """Blocks at most once a second, so that a backlog still drains quickly."""
        if time.monotonic() >= self._next_icmp_check_time:
            select.select([connection], [], [], _ICMP_TIMEOUT)
            self._next_icmp_check_time = time.monotonic() + 1
        _raise_socket_error(connection)

    def _open_socket(self) -> socket.socket:
        if self._url.scheme == "tcp":
            return socket.create_connection(self._server, timeout=_SOCKET_TIMEOUT)
        family, address = socket.AF_UNIX, self.address
        if self._url.scheme:
            family, *_, address = socket.getaddrinfo(*self._server, type=socket.SOCK_DGRAM)[0]  # type: ignore[assignment]
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        self._socket.settimeout(_SOCKET_TIMEOUT)
        self._socket.connect(address)
        return self._socket

    def _close_socket(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._next_icmp_check_time = None, 0.0


def _raise_socket_error(connection: socket.socket) -> None:
    if error_number := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(error_number, os.strerror(error_number))


def _wait_for_tcp_ack(connection: socket.socket) -> None:
    """`sendall` also succeeds while the server is unreachable. TIOCOUTQ gives the number of unacknowledged bytes."""
    deadline = time.monotonic() + _SOCKET_TIMEOUT
    while any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))):
        _raise_socket_error(connection)
        if time.monotonic() > deadline:
            raise TimeoutError(f"no TCP acknowledgement within {_SOCKET_TIMEOUT:g} s")
        time.sleep(0.001)


def format_cef(incident: Incident) -> str:
    """Format `incident` as CEF. Its text is printable, so only CEF's delimiters need escaping."""
    extension = {
        "externalId": incident.id,
        "start": round(incident.first_seen.timestamp() * 1000),
        "end": round(incident.last_seen.timestamp() * 1000),
        "c6a2" if ":" in incident.src else "src": incident.src,
        "c6a3" if ":" in incident.dst else "dst": incident.dst,
        "spt": incident.src_port,
        "dpt": incident.dst_port,
        "proto": incident.proto.upper(),
        "cnt": incident.flows,
        "cs1Label": "state",
        "cs1": incident.state,
        "cs2Label": "community_id",
        "cs2": next(iter(incident.community_ids), ""),
        "msg": ". ".join(fact.text for fact in incident.evidence)[:1023],
    }
    kind, level = incident.note or incident.family, _SEVERITIES[incident.severity][1]
    header = (_escape_value(part, "|") for part in ("sensord", "sensord", __version__, kind, incident.title, level))
    pairs = (f"{key}={_escape_value(value, '=')}" for key, value in extension.items() if value not in (None, ""))
    return f"CEF:0|{'|'.join(header)}|{' '.join(pairs)}"


def _escape_value(value: object, delimiter: str) -> str:
    return str(value).replace("\\", "\\\\").replace(delimiter, "\\" + delimiter)
