"""A detector's output, and the evidence that it cites."""

from typing import Annotated

import msgspec

from sensord.capture.records import SECOND
from sensord.detect.patterns import Pattern

type Time = Annotated[int, msgspec.Meta(ge=0, lt=1 << 57)]  # microseconds since 1970
type Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
type Port = Annotated[int, msgspec.Meta(ge=0, le=0xFFFF)]


class Fact(msgspec.Struct, frozen=True, omit_defaults=True):
    """An item of evidence: its text, and the values that it refers to."""

    text: str
    feature: str = ""
    observed: float | None = None
    usual: tuple[float, float] | None = None  # the 1st to the 99th percentile of the model's benign flows
    typical: float | None = None  # their median


class Finding(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one detector knows so far about one activity of `src`.

    A finding replaces the previous one of its incident with the same `key`, so its counts and times are totals.
    Report one when it is first detected and when it has grown, for example at each doubling, not for each flow.
    """

    family: str
    key: str  # distinguishes the activities of `src`, for example "channel example.net 443"; equal in every run
    stage: str  # the stage's name, in lower case: download, beacon, guessing, ...
    confidence: Annotated[float, msgspec.Meta(ge=0, le=1)]  # the probability that the activity is an attack
    evidence: tuple[Fact, ...]  # at least one; the first is the stage's text
    first_seen: Time
    last_seen: Time
    src: str  # the attacker; for an infection, the infected host
    dst: str  # the most frequent target; empty if there is none

    network_time: Time = 0  # of the record that caused it, so that batch size has no effect; 0: `last_seen`
    dst_hosts: tuple[str, ...] = ()  # further targets
    dst_count: Count = 1
    src_port: Port | None = None  # of the connection that `connection_id` names
    dst_port: Port | None = None
    port_count: Count = 1  # above 1, the packets on every port are selected
    protocol: Port | None = None  # TCP, UDP, ARP, ... of `capture.records`; None selects every protocol
    flow_count: Count = 1
    connection_id: int = 0  # of one connection from `src` to `dst`; 0 if unknown
    community_ids: tuple[str, ...] = ()  # of sample connections, starting with that one
    selected_hosts: tuple[tuple[str, ...], ...] = ()  # the ends of its packets, if those are not `src` and a target
    server_name: str = ""
    indicators: tuple[tuple[str, str], ...] = ()  # (type, value), as in `Incident.indicators`
    pattern: Pattern | None = None  # of a channel, for `teach`
    label: str = ""  # of the lesson that it matches; it becomes the incident's family
    group: str = ""  # without a label: the name of the prototype that it shares with similar findings
    title: str = ""  # replaces the family's
    severity: Annotated[int, msgspec.Meta(ge=1, le=4)] | None = None  # by default, from the family and `confidence`
    is_supporting: bool = False  # it is a stage of an incident that another finding opens, and opens none itself
    is_successful: bool = False  # the attack has succeeded: the severity rises, and it is never part of a digest
    idle_timeout: Time = 3600 * SECOND  # after which its incident closes; an infection's is at least a day


def validate_finding(finding: Finding) -> None:
    """Raise ValueError if a field of `finding`, which was built from stored state, is outside its range."""
    msgspec.convert(msgspec.to_builtins(finding), Finding)
