"""The public incident record. Its field names are JSON keys."""

from datetime import datetime
from typing import Any

import msgspec

from sensord.detect.findings import Fact as Fact
from sensord.detect.patterns import Pattern
from sensord.incidents.selection import Selection

SEVERITIES = {1: "Critical", 2: "High", 3: "Medium", 4: "Low"}
MAX_LISTED_HOSTS = 100  # in each of `src_hosts` and `dst_hosts`
MAX_INDICATORS_PER_TYPE = 10
# These mark sensord's alerts in eve.json and notice.log, so that the log readers can skip them.
SIGNATURE_PREFIX, NOTE_PREFIX = "SENSORD ", "Sensord::"


class Behaviour(msgspec.Struct, frozen=True):
    """The mean and standard deviation of an incident's scaled features, used by `teach`."""

    count: int
    labels: list[str]  # predicted for its flows
    mean: dict[str, float]
    spread: dict[str, float]


class Endpoints(msgspec.Struct, frozen=True, gc=False):
    """Zeek's `conn_id`. For ICMP, the ports are the type and the type that answers it, or else the code."""

    orig_h: str
    orig_p: int
    resp_h: str
    resp_p: int


class Stage(msgspec.Struct, frozen=True, kw_only=True):
    """One step of an attack."""

    time: datetime
    last_seen: datetime
    name: str
    text: str
    server: str  # its name, or else its address
    filter: str  # for Wireshark
    selections: list[Selection]


class Report(msgspec.Struct, frozen=True):
    """An alert type of another tool that was merged into the incident."""

    tool: str  # suricata, zeek, or conn.log for sensord's detections in a conn.log
    name: str  # of the signature or note
    signature_id: int | None
    count: int


class Indicator(msgspec.Struct, frozen=True, gc=False):
    """A value to search for in other data."""

    type: str  # ip, domain, url, sha256, ja3, ja4 or certificate (its SHA-256)
    value: str


class Host(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the traffic shows of the machine at `ip`. The host or its peer states each name, so it may be forged."""

    ip: str
    macs: list[str] = []
    hostnames: list[str] = []
    users: list[str] = []
    server_name: str = ""  # by which its clients know it

    def describe(self) -> str:
        """Return the address, followed by its names, users and MACs."""
        names = dict.fromkeys(filter(None, [*self.hostnames, self.server_name]))
        parts = [*names, *(f"user {user}" for user in self.users), *(f"MAC {mac}" for mac in self.macs)]
        return f"{self.ip}: {', '.join(parts)}"


class Transaction(msgspec.Struct, frozen=True):
    """An example of an incident's application records."""

    log: str  # dns, http or ssl
    columns: dict[str, Any]  # by Zeek's names


class Incident(msgspec.Struct, kw_only=True):
    id: str
    revision: int
    state: str  # open, escalated or closed
    family: str
    title: str
    also: list[str]  # secondary families
    severity: int  # 1 is highest
    score: float
    technique: str  # of MITRE ATT&CK
    first_seen: datetime
    last_seen: datetime
    direction: str  # inbound, outbound, internal or external; unknown without both `src` and `dst`
    src: str  # the most frequent source
    src_count: int
    src_hosts: list[str] = []  # includes `src`; complete if its length is `src_count`
    src_port: int | None
    dst: str
    dst_count: int
    dst_hosts: list[str] = []
    dst_port: int | None
    port_count: int
    proto: str
    flows: int
    alerts: int  # the number of merged alerts
    connection_id: int  # of one of its flows: the source of conn.log's uid and EVE's flow_id
    community_ids: list[str]
    evidence: list[Fact]
    filter: str  # for Wireshark
    selections: list[Selection] = []  # the filter's alternatives, as data
    model: str
    connection: Endpoints | None = None  # of the flow that `connection_id` names, if conn.log has it
    uid: str = ""  # of that flow, or of the connection in another tool's alert; Zeek's own if the input is its log
    tools: tuple[str, ...] = ("sensord",)  # every tool that detected it
    reports: tuple[Report, ...] = ()
    stages: list[Stage] = []  # in order of time; empty if the flow model alone detected it
    group: str = ""  # shared by similar unlabelled incidents: the name of a prototype
    note: str = ""  # if a plugin raised it
    hosts: list[Host] = []  # those of `src_hosts` and `dst_hosts` of which anything is known
    indicators: list[Indicator] = []
    transaction: Transaction | None = None
    behaviour: Behaviour | None = None
    patterns: list[Pattern] = []  # of its most suspicious channels, used by `teach`
    files: list[str] = []  # the captures that cover its time, at its capture point

    def __post_init__(self) -> None:
        """Default the host lists to `src` and `dst`, since records of format 1 have none."""
        self.src_hosts = self.src_hosts or ([self.src] if self.src else [])
        self.dst_hosts = self.dst_hosts or ([self.dst] if self.dst else [])

    def get_sort_key(self) -> tuple[int, float, int, str]:
        """Return a key that sorts the highest priority first."""
        return self.severity, -round(self.score, 2), -self.flows, self.id
