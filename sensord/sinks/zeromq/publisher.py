"""Publish EVE records over ZeroMQ, and replay missed alerts on request. docs/zeromq.md specifies the protocol.

Only the `wait_for_*` and closing methods block on a subscriber. All calls must come from one thread.
"""

import os
import re
import secrets
import socket
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

import msgspec
import zmq
lazy from zmq.auth.thread import ThreadAuthenticator

from sensord import log
from sensord.config import Zmq
from sensord.errors import SensordError
from sensord.formats.eve.alerts import format_eve_time
from sensord.sinks.zeromq.endpoints import is_local, read_key

ALERT, STATS, REPLAY = b"alert.", b"stats", b"replay."
HIGH_WATER_MARK = 2000  # messages queued for each slow subscriber
REPLAY_RECORDS = 500  # the maximum for one replay request
_REQUESTS_PER_CALL = 64
_REQUEST = re.compile(rb"replay\.[0-9a-f]{16}\.(\d{1,18})\.")
_QUIET_PERIOD_SECONDS = 0.1  # lets a subscriber's remaining subscriptions arrive


class Archive(Protocol):
    """The alerts that are available for replay. Sequence numbers start at 1."""

    stream: int  # identifies the numbering; changes when the sequence numbers restart
    sequence: int  # of the latest alert

    def read_records_after(self, sequence: int, count: int) -> list[bytes]:
        """Return up to `count` retained records whose sequence number is greater than `sequence`."""


class Publisher:
    def __init__(self, options: Zmq, archive: Archive, high_water: int = HIGH_WATER_MARK) -> None:
        check_authentication(options)
        self._archive, self._subscribed, self._clients = archive, False, _Clients()
        self._endpoint, self._high_water = options.endpoint, high_water
        self._secret_key = read_key(options.secret_key) if options.secret_key else b""
        self._clients.keys = set(map(read_key, options.clients))
        self.counts: Mapping[str, Any] = {}  # the `stats` of each heartbeat
        self._open_socket()
        try:
            _bind_socket(self._socket, self._endpoint)
        except BaseException:
            self._close_socket(0)
            raise
        self._bound = True

    def _open_socket(self) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.XPUB)
        self._socket.sndhwm, self._socket.maxmsgsize, self._socket.ipv6 = self._high_water, 4096, "[" in self._endpoint
        self._socket.xpub_manual = self._socket.tcp_keepalive = 1
        self._authenticator: Any = None
        if self._secret_key:
            self._socket.curve_secretkey, self._socket.curve_server = self._secret_key, True
            self._authenticator = authenticator = ThreadAuthenticator(self._context)
            authenticator.start()
            authenticator.configure_curve_callback("*", self._clients)

    def set_allowed_clients(self, clients: Sequence[str]) -> None:
        """Accept only the clients whose public key files are listed in `clients`.

        ZeroMQ checks a key only at connection time, so revoking a key disconnects all clients.
        """
        previous_keys, self._clients.keys = self._clients.keys, set(map(read_key, clients))
        if previous_keys - self._clients.keys:
            self._close_socket(0)
            self._open_socket()
            self._bound = False
            if error_message := self._retry_bind():
                log.warning(f"retrying the bind: {error_message}")

    def _retry_bind(self) -> str:
        try:
            _bind_socket(self._socket, self._endpoint)
        except SensordError as error:
            return str(error)
        self._bound = True
        return ""

    def publish_alert(self, family: str, record: bytes) -> None:
        self._socket.send_multipart([ALERT + family.encode(), record])

    def send_heartbeat(self, topic: bytes = STATS, done: bool = False) -> None:
        position = {"stream": self._archive.stream, "sequence": self._archive.sequence, "done": int(done)}
        record = {"timestamp": format_eve_time(datetime.now(UTC)), "event_type": "stats", "stats": self.counts}
        self._socket.send_multipart([topic, msgspec.json.encode(record | {"metadata": {"flowints": position}})])

    def serve_requests(self) -> None:
        """Process subscriptions and replay requests. Call it before publishing, and several times a second."""
        if not self._bound:
            self._retry_bind()
        for _ in range(_REQUESTS_PER_CALL):
            if not self._socket.poll(0):
                return
            message = self._socket.recv()
            if message[:1] not in (b"\0", b"\1"):
                continue
            subscribes, prefix = message[0], message[1:]
            # An empty prefix subscribes to the public topics, but not to the replay topics of other subscribers.
            topics = [topic for topic in (ALERT, STATS) if topic.startswith(prefix)] or [prefix]
            for topic in topics if not REPLAY.startswith(prefix) or not prefix else ():
                self._socket.setsockopt(zmq.SUBSCRIBE if subscribes else zmq.UNSUBSCRIBE, topic)
            self._subscribed |= bool(subscribes)
            if subscribes and (request := _REQUEST.fullmatch(prefix)):
                for record in self._archive.read_records_after(int(request[1]), REPLAY_RECORDS):
                    self._socket.send_multipart([prefix, record])
                self.send_heartbeat(prefix)
            elif subscribes and STATS in topics:
                self.send_heartbeat()

    def wait_for_subscriber(self, timeout_seconds: float) -> bool:
        deadline = time.monotonic() + timeout_seconds
        while not self._subscribed and self._socket.poll(int(1000 * max(deadline - time.monotonic(), 0))):
            self.serve_requests()
        return self._subscribed

    def wait_for_requests(self) -> None:
        """Serve requests until none arrives for _QUIET_PERIOD_SECONDS, or for at most 20 such periods."""
        deadline = time.monotonic() + 20 * _QUIET_PERIOD_SECONDS
        while time.monotonic() < deadline and self._socket.poll(int(1000 * _QUIET_PERIOD_SECONDS)):
            self.serve_requests()

    def close(self, linger: float) -> None:
        """Send the final heartbeat, and wait up to `linger` seconds for queued messages to be delivered."""
        self.serve_requests()
        self.send_heartbeat(done=True)
        self._close_socket(linger)

    def _close_socket(self, linger: float) -> None:
        self._socket.close(int(1000 * linger))
        if self._authenticator:
            self._authenticator.stop()
        self._context.term()


class _Clients:
    def __init__(self) -> None:
        self.keys: set[bytes] = set()

    def callback(self, domain: str, key: bytes) -> bool:
        return key in self.keys


def check_authentication(options: Zmq) -> None:
    if not is_local(options.endpoint) and not options.secret_key:
        raise SensordError(
            f"{options.endpoint} can be reached from other machines, so it needs `secret_key` and `clients` "
            "under [zmq] in the configuration; `sensord keys` makes the keys"
        )
    for file in filter(None, (options.secret_key, *options.clients)):
        read_key(file)


def _bind_socket(publisher: zmq.Socket, endpoint: str) -> None:
    """Bind to `endpoint`, with mode 0660 for an IPC socket. Reject a path in use, which ZeroMQ would replace."""
    path = Path(endpoint[6:]) if endpoint.startswith("ipc://") and endpoint[6] not in "@*" else None
    if path and path.exists():
        with socket.socket(socket.AF_UNIX) as probe:
            if not path.is_socket() or probe.connect_ex(str(path)) == 0:
                raise SensordError(f"cannot publish on {endpoint}: it is in use; choose another endpoint")
    mask = os.umask(0o117)
    try:
        publisher.bind(endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:"))
    except zmq.ZMQError as error:
        raise SensordError(f"cannot publish on {endpoint}: {zmq.strerror(error.errno or 0)}; choose another") from None
    finally:
        os.umask(mask)


class BufferedPublisher:
    """Publishes the alerts of a finite job. Alerts are buffered until the first subscriber connects."""

    def __init__(self, endpoint: str, options: Zmq) -> None:
        self.stream, self.sequence = secrets.randbits(48), 0
        self._alerts: list[tuple[str, bytes]] = []
        self._timeout_seconds = options.wait
        self._deadline = time.monotonic() + options.wait
        self._publisher = Publisher(msgspec.structs.replace(options, endpoint=endpoint), self, high_water=0)
        self._has_subscriber = False

    def read_records_after(self, sequence: int, count: int) -> list[bytes]:
        return [record for _, record in self._alerts[sequence : min(sequence + count, self.sequence)]]

    def add_alert(self, family: str, record: Mapping[str, Any]) -> None:
        self._alerts.append((family, msgspec.json.encode(record)))

    def flush(self, timeout_seconds: float = 0) -> None:
        if not self._has_subscriber and self._publisher.wait_for_subscriber(timeout_seconds):
            self._has_subscriber = True
            self._publisher.wait_for_requests()
        if self._has_subscriber:
            self._publisher.serve_requests()
            for family, record in self._alerts[self.sequence :]:
                self._publisher.publish_alert(family, record)
            self.sequence = len(self._alerts)

    def finish_publishing(self, counts: Mapping[str, Any]) -> None:
        self._publisher.counts = counts
        self.flush(self._deadline - time.monotonic())
        if self._has_subscriber:
            self._publisher.wait_for_requests()
        elif self._timeout_seconds:
            log.warning(
                f"no subscriber came within {self._timeout_seconds:g} s", alerts_not_published=len(self._alerts)
            )

    def close(self) -> None:
        self._publisher.close(max(self._timeout_seconds, 1))
