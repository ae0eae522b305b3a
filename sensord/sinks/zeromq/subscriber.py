"""Subscribe to publishers. Each alert is delivered once and in order; gaps are filled by replay requests."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import zmq

from sensord import log
from sensord.errors import PARSE_ERRORS, SensordError
from sensord.sinks.zeromq.endpoints import is_local

Record = dict[str, Any]
_REPLAY_TIMEOUT_SECONDS = 2.0  # an unanswered replay request is repeated after this time
_IDLE_WARNING_SECONDS = 15.0  # a warning is logged if no message arrives for this time
_MAX_MESSAGE_BYTES = 1 << 20


class Checkpoint(msgspec.Struct):
    """The position in a publisher's alert stream. It is stored in places.json."""

    stream: int = msgspec.field(default=0, name="stream")  # 0 before the first heartbeat
    sequence: int = msgspec.field(default=0, name="sequence")  # of the last delivered alert


class AlertSubscriber:
    """A subscription to one publisher.

    With an empty `checkpoint` it starts at the next alert or, with `backlog`, at the oldest retained alert.
    """

    def __init__(
        self, endpoint: str, checkpoint: Checkpoint, backlog: bool, keys: tuple[bytes, bytes] | None = None
    ) -> None:
        """Connect to `endpoint`. `keys` is the client's secret key and the publisher's public key."""
        if not is_local(endpoint) and not keys:
            raise SensordError(f"{endpoint} is on another machine, so it needs --key and --server-key")
        self.endpoint, self.checkpoint, self._backlog = endpoint, checkpoint, backlog
        self.done = False
        self._request, self._request_time, self._replayed_count = b"", 0.0, 0
        self._last_receive_time = time.monotonic()
        context: Any = zmq.Context.instance()  # pyzmq's type hints omit the socket option attributes
        self.socket = context.socket(zmq.SUB)
        self.socket.linger, self.socket.maxmsgsize, self.socket.ipv6 = 0, _MAX_MESSAGE_BYTES, "[" in endpoint
        self.socket.tcp_keepalive, self.socket.tcp_keepalive_idle, self.socket.tcp_keepalive_intvl = 1, 15, 5
        if keys:
            self.socket.curve_secretkey, self.socket.curve_serverkey = keys
            self.socket.curve_publickey = zmq.curve_public(keys[0])
        self.socket.subscribe(b"")
        try:
            self.socket.connect(endpoint)
        except zmq.ZMQError as error:
            raise SensordError(f"cannot connect to {endpoint}: {zmq.strerror(error.errno or 0)}") from None

    def receive_alert(self) -> Record | None:
        """Receive one message. Return its record if it is the next alert in sequence, otherwise None."""
        topic, *body = self.socket.recv_multipart()
        self._last_receive_time = time.monotonic()
        is_replay = topic == self._request
        try:
            record = msgspec.json.decode(b"".join(body))
            if topic.startswith(b"replay.") and not is_replay:
                return None
            if record["event_type"] == "stats":
                position = record["metadata"]["flowints"]
                self._handle_heartbeat(int(position["stream"]), int(position["sequence"]), position["done"], is_replay)
                return None
            return record if self._accept_sequence(int(record["alert"]["metadata"]["sequence"][0]), is_replay) else None
        except PARSE_ERRORS:
            log.warning("skipped a message that is not sensord's", endpoint=self.endpoint)
            return None

    def _handle_heartbeat(self, stream: int, sequence: int, done: int, is_replay: bool) -> None:
        checkpoint, self.done = self.checkpoint, bool(done)
        if stream != checkpoint.stream:
            starts_at_oldest = checkpoint.stream or self._backlog
            checkpoint.stream, checkpoint.sequence = stream, 0 if starts_at_oldest else sequence
            self._cancel_replay()
        elif is_replay:
            if not self._replayed_count:
                self._skip_to_sequence(sequence)
            self._cancel_replay()
        checkpoint.sequence = min(checkpoint.sequence, sequence)  # lower only if the publisher lost its last alerts
        if checkpoint.sequence < sequence:
            self._request_replay()
            if done:
                log.warning(
                    "the publisher stopped before the replay was complete", missed=sequence - checkpoint.sequence
                )

    def _accept_sequence(self, sequence: int, is_replay: bool) -> bool:
        if not self.checkpoint.stream:  # the stream is unknown until the first heartbeat
            return False
        if is_replay:
            self._request_time, self._replayed_count = time.monotonic(), self._replayed_count + 1
            if self._replayed_count == 1:  # a replay starts at the oldest retained alert after the checkpoint
                self._skip_to_sequence(sequence - 1)
        if sequence == self.checkpoint.sequence + 1:
            self.checkpoint.sequence = sequence
            return True
        if sequence > self.checkpoint.sequence:
            self._request_replay()
        return False

    def _skip_to_sequence(self, sequence: int) -> None:
        if sequence > self.checkpoint.sequence:
            log.warning("alerts are no longer kept", endpoint=self.endpoint, missed=sequence - self.checkpoint.sequence)
            self.checkpoint.sequence = sequence

    def _request_replay(self) -> None:
        if not self._request:
            self._request = f"replay.{secrets.token_hex(8)}.{self.checkpoint.sequence}.".encode()
            self._request_time, self._replayed_count = time.monotonic(), 0
            self.socket.subscribe(self._request)

    def _cancel_replay(self) -> None:
        if self._request:
            self.socket.unsubscribe(self._request)
            self._request = b""

    def check_timeouts(self) -> None:
        now = time.monotonic()
        if (
            self._request
            and now - self._request_time > _REPLAY_TIMEOUT_SECONDS
            and self._last_receive_time > self._request_time
        ):
            self._cancel_replay()
            self._request_replay()
        if now - self._last_receive_time > _IDLE_WARNING_SECONDS:
            self._last_receive_time = float("inf")
            log.warning(
                "no message from the publisher; check that it is running and that the keys match",
                endpoint=self.endpoint,
            )


def receive_alerts(
    subscribers: Sequence[AlertSubscriber], until_done: bool = False
) -> Iterator[list[tuple[AlertSubscriber, Record]]]:
    """Yield the received alerts at least once a second. Each subscriber's checkpoint then includes them."""
    poller = zmq.Poller()
    for subscriber in subscribers:
        poller.register(subscriber.socket, zmq.POLLIN)
    while not (until_done and all(subscriber.done for subscriber in subscribers)):
        poller.poll(1000)
        alerts = []
        for subscriber in subscribers:
            for _ in range(1000):
                if not subscriber.socket.poll(0) or (until_done and subscriber.done):
                    break
                if record := subscriber.receive_alert():
                    alerts.append((subscriber, record))
            subscriber.check_timeouts()
        yield alerts
