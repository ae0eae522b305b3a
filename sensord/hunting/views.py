"""The rows of `sensord hunt`. Their field names are JSON keys, also in hunt.json."""

from datetime import datetime

import msgspec

from sensord.detect.findings import Fact

HUNT_FILE, CHANNELS_FILE = "hunt.json", "channels.jsonl"
FORMAT = 1
MAX_VIEW_ROWS = 100


class Channel(msgspec.Struct, kw_only=True):
    src: str
    dst: str  # the most frequent address
    dst_port: int | None
    proto: str
    server_name: str
    score: float
    evidence: list[Fact] = []  # only of the rows in `Views.channels`
    incident: str = ""  # its id
    first_seen: datetime
    last_seen: datetime
    connections: int
    dst_hosts: list[str] = []  # the first four
    duration: float = 0  # seconds, summed over its connections
    bytes_sent: int | None = None  # of payload
    bytes_received: int | None = None
    interval: float | None = None  # the median seconds between recent contacts, or the mean between heartbeats
    jitter: float | None = None  # their deviation, as a fraction of `interval`
    heartbeats: int = 0
    client_count: int | None = None  # the hosts that use this server
    is_popular: bool = False
    gap_histogram: list[int] = []  # item i counts the gaps of 2**i to 2**(i + 1) seconds
    contact_offsets: list[float] = []  # of the last contacts, in seconds after the first of them

    def format_reasons(self) -> str:
        """Join the evidence. A channel's first item is left out if others follow: it repeats the row's counts."""
        is_tunnel = self.bytes_sent is None
        return "; ".join(fact.text for fact in (self.evidence[:2] if is_tunnel else self.evidence[1:] or self.evidence))


class Zone(msgspec.Struct, kw_only=True):
    domain: str  # registered
    names: int  # distinct
    queries: int
    src: str  # this and `example` are of the first query
    example: str
    is_popular: bool
    first_seen: datetime
    last_seen: datetime


class Fingerprint(msgspec.Struct, kw_only=True):
    type: str  # ja4, ja3 or user_agent
    value: str
    client_count: int
    count: int  # of handshakes or requests
    src: str  # this and the next two are of the first use
    dst: str
    server_name: str
    first_seen: datetime
    last_seen: datetime


class File(msgspec.Struct, kw_only=True):
    first_seen: datetime
    src: str  # the client of the connection
    dst: str
    dst_port: int | None
    is_upload: bool
    mime_type: str
    name: str  # the URL, or else the file name
    size: int | None
    sha256: str
    count: int  # of transfers


class Views(msgspec.Struct, kw_only=True):
    """Each list is ranked, and has at most MAX_VIEW_ROWS rows."""

    channels: list[Channel] = []
    beacons: list[Channel] = []
    long_connections: list[Channel] = []
    uploads: list[Channel] = []
    rare_servers: list[Channel] = []
    dns_zones: list[Zone] = []
    fingerprints: list[Fingerprint] = []
    executables: list[File] = []
    format: int = FORMAT
    channel_count: int = 0
    shared_indicators: list[str] = []  # the incidents' addresses and fingerprints that popular services also had
    warnings: list[str] = []


def get_rank_key(channel: Channel) -> tuple[float, int, datetime, str, str]:
    return -channel.score, -channel.connections, channel.first_seen, channel.src, channel.dst
