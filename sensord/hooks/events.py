"""The events that a plugin can handle, and the types of their arguments."""

from typing import NamedTuple

import msgspec

from sensord.hooks.record_events import BATCH_EVENTS, RECORD_EVENTS
from sensord.incidents.incident import Endpoints


class Event(NamedTuple):
    arguments: tuple[str, ...]
    meaning: str


EVENTS = {
    "sensord_check": Event((), "The options are set: validate them, without side effects"),
    "sensord_init": Event((), "Before the first packet"),
    "new_connection": Event(("c",), "A connection has started"),
    "connection_established": Event(("c",), "The responder has sent a SYN-ACK"),
    "connection_attempt": Event(("c",), "A SYN has had no response for 5 s"),
    "connection_rejected": Event(("c",), "The response to a SYN was a RST"),
    "flow_scored": Event(("c", "verdict"), "The model has scored a snapshot of a connection"),
    "connection_state_remove": Event(("c",), "A connection has ended; this is its last event"),
    "new_connection_batch": Event(("batch",), "The connections that have started, as columns"),
    "flow_batch": Event(("batch",), "The connections that have ended, as columns"),
    "packet": Event(("packet",), "A packet has matched the handler's BPF filter; the argument is a Scapy packet"),
    "unknown_protocol": Event(("protocol",), "A profile has been learned for a protocol that matches no signature"),
    "notice_policy": Event(
        ("incident",), "An incident is about to be published: modify it, or return False to veto it"
    ),
    "incident": Event(("incident",), "An incident has opened, escalated or closed"),
    "sensord_done": Event((), "After the last packet"),
    **{name: Event(tuple(event.arguments.split()), event.meaning) for name, event in RECORD_EVENTS.items()},
    **{name: Event(("batch",), f"The new {path} records, as columns") for name, path in BATCH_EVENTS.items()},
}


class Connection(msgspec.Struct, frozen=True, gc=False, kw_only=True):
    """A snapshot of a connection, with conn.log's fields. Times are in seconds."""

    ts: float
    uid: str
    id: Endpoints
    proto: str
    service: str = ""
    duration: float = 0.0
    orig_bytes: int = 0
    resp_bytes: int = 0
    conn_state: str
    local_orig: bool
    local_resp: bool
    missed_bytes: int
    history: str = ""
    orig_pkts: int
    orig_ip_bytes: int
    resp_pkts: int
    resp_ip_bytes: int
    ip_proto: int
    community_id: str


class Verdict(msgspec.Struct, frozen=True, gc=False):
    family: str  # or benign
    score: float  # the probability of not being benign
    similarity: float  # to the model's nearest prototype, at most 1


class UnknownProtocol(msgspec.Struct, frozen=True):
    name: str
    transport: str
    ports: list[int]
    encoding: str  # text or binary
    messages: int  # the number of training messages
    flows: int
