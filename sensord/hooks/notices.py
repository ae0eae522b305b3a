"""Incidents that plugins raise or modify."""

from collections import Counter, OrderedDict, deque
from ipaddress import ip_address
from typing import Any

import msgspec

from sensord.capture.records import ICMP6, SECOND
from sensord.flows.uids import parse_uid
from sensord.hooks.events import Connection
from sensord.hooks.records import RecordConnection
from sensord.incidents.alerts import Alert, HomeNetworks, SuppressionRules, convert_to_incident
from sensord.incidents.incident import Incident
from sensord.incidents.severity import LOWEST_SEVERITY
from sensord.util.text import escape_unprintable

MAX_PER_MINUTE = 1000  # from each plugin, in packet time
MAX_SUPPRESSED = 100_000  # identifiers; the oldest are evicted
MAX_FILTER_LENGTH = 1 << 16  # characters; a filter that lists hosts exceeds the limit of other strings

Key = tuple[str, str, str]  # plugin, note, identifier


class Notices:
    def __init__(self, home: HomeNetworks, suppressions: SuppressionRules) -> None:
        self.suppressions = suppressions
        self.queue: deque[Incident] = deque()
        self._home = home
        self._suppressed_until: OrderedDict[Key, int] = OrderedDict()
        self._minute, self._minute_counts = 0, Counter[str]()

    def get_drop_reason(self, key: Key, now: int) -> str:
        if now < self._suppressed_until.get(key, 0):
            return "notices suppressed"
        if now // (60 * SECOND) != self._minute:
            self._minute, self._minute_counts = now // (60 * SECOND), Counter()
        return "notices over the limit" if self._minute_counts[key[0]] >= MAX_PER_MINUTE else ""

    def add_notice(
        self,
        key: Key,
        now: int,
        suppress_for: float,
        message: str | bytes,
        conn: Connection | RecordConnection | None,
        src: str,
        dst: str,
        severity: int,
        family: str,
    ) -> bool:
        """Queue a notice. Return False if a suppression or a verdict covers it."""
        plugin, note = key[0], escape_unprintable(key[1], 100)
        alert = Alert(tool="sensord", name=note, message=escape_unprintable(message), first_seen=now, last_seen=now)
        alert.src, alert.dst = (host and str(ip_address(host)) for host in (src, dst))
        alert.severity, alert.family = severity, family
        if conn:
            alert.first_seen, alert.community_id = min(round(conn.ts * SECOND), now), conn.community_id
            alert.proto = {"icmp": "icmpv6" if conn.ip_proto == ICMP6 else "icmp"}.get(conn.proto, conn.proto)
            if conn.proto in ("tcp", "udp"):
                ports = conn.id.orig_p, conn.id.resp_p
                alert.src_port, alert.dst_port = ports if alert.src == conn.id.orig_h else ports[::-1]
            elif conn.proto != "icmp":
                alert.proto = str(conn.ip_proto)
        if self.suppressions.is_suppressed(alert):
            return False
        incident = convert_to_incident(
            alert, self._home, ascii((key, now, self._minute_counts[plugin])), is_closed=True
        )
        incident.note = note
        if conn and conn.uid and conn.id.orig_h and conn.id.resp_h:
            incident.connection, incident.connection_id, incident.uid = conn.id, parse_uid(conn.uid), conn.uid
        self.queue.append(sanitize_incident(incident))
        self._minute_counts[plugin] += 1
        self._suppressed_until[key] = now + round(suppress_for * SECOND)
        self._suppressed_until.move_to_end(key)
        if len(self._suppressed_until) > MAX_SUPPRESSED:
            self._suppressed_until.popitem(last=False)
        return True


def sanitize_incident(incident: Incident) -> Incident:
    """Return a copy with printable strings. Raise ValueError if a field is invalid."""
    copy = msgspec.convert(_escape_strings(msgspec.to_builtins(incident)), Incident)
    if not 1 <= copy.severity <= LOWEST_SEVERITY:
        raise ValueError(f"`severity` must be from 1 to {LOWEST_SEVERITY}, not {copy.severity}")
    if not 0 <= copy.score <= 1 or not copy.family:
        raise ValueError(f"`family` ({copy.family!r}) must not be empty, and `score` ({copy.score}) must be in [0, 1]")
    if not (copy.first_seen.tzinfo and copy.last_seen.tzinfo):
        raise ValueError("`first_seen` and `last_seen` must have a time zone")
    for host in *filter(None, (copy.src, copy.dst)), *copy.src_hosts, *copy.dst_hosts:
        ip_address(host)
    copy.filter = escape_unprintable(incident.filter, MAX_FILTER_LENGTH)
    return copy


def _escape_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_strings(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_escape_strings(member) for member in value]
    return escape_unprintable(value) if isinstance(value, str) else value
