"""Alerts from Suricata's eve.json and Zeek's notice.log."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Annotated

import msgspec

from sensord.capture.address_text import normalize_address
from sensord.capture.records import SECOND
from sensord.capture.times import from_datetime
from sensord.incidents.alerts import Alert
from sensord.incidents.incident import NOTE_PREFIX, SIGNATURE_PREFIX
from sensord.incidents.severity import LOWEST_SEVERITY
from sensord.schema.families import get_family
from sensord.sources.logs.alert_families import infer_family
from sensord.sources.logs.alert_indicators import RawObjects, list_indicators
from sensord.sources.logs.zeek_header import Header
from sensord.util.text import MAX_TEXT_LENGTH, escape_unprintable

MIN_MILLISECOND_TIMESTAMP = 10**11  # an epoch time this large is in milliseconds
_MAX_NAME_LENGTH = 200

_Port = Annotated[int, msgspec.Meta(ge=0, le=65535)] | None


# Notices about Zeek's own operation, and its inventory of services and software.
_OPERATIONAL_PREFIXES = (
    "CaptureLoss::",
    "PacketFilter::",
    "Conn::Content_Gap",
    "ProtocolDetector::",
    "Software::Software_Version_Change",
)


class _Endpoint(msgspec.Struct, gc=False):
    ip: str = ""
    port: _Port = None


class _Flow(msgspec.Struct, gc=False):
    src_ip: str = ""  # the client, since Suricata 7
    src_port: _Port = None


class _Signature(msgspec.Struct, gc=False):
    signature: str = ""
    signature_id: Annotated[int, msgspec.Meta(ge=0, le=1 << 32)] | None = None
    category: str = ""
    severity: int = 3
    source: _Endpoint | None = None  # the attacker, if the rule has the `target` keyword


class _Eve(RawObjects, kw_only=True):
    timestamp: str
    event_type: str = ""
    alert: _Signature | None = None
    direction: str = ""
    flow: _Flow | None = None
    src_ip: str = ""
    dest_ip: str = ""
    src_port: _Port = None
    dest_port: _Port = None
    proto: str = ""
    community_id: str = ""


class _Notice(msgspec.Struct, rename={name: f"id.{name}" for name in ("orig_h", "orig_p", "resp_h", "resp_p")}):
    ts: float | str
    note: str
    msg: str = ""
    uid: str = ""
    orig_h: str = ""
    resp_h: str = ""
    orig_p: _Port = None
    resp_p: _Port = None
    src: str = ""
    dst: str = ""
    p: _Port = None
    proto: str = ""
    community_id: str = ""


_decode_eve = msgspec.json.Decoder(_Eve, strict=False).decode
_decode_notice = msgspec.json.Decoder(_Notice, strict=False).decode


class AlertReader:
    """Parses blocks of complete lines of either log. `counts` records the outcome of each line."""

    def __init__(self, counts: Counter[str]) -> None:
        self.counts = counts
        self._header = Header()

    def read(self, block: bytes) -> Iterator[Alert]:
        for line in block.splitlines():
            if line.startswith(b"#"):
                self._header.parse_line(line)
            elif line and not line.isspace():
                try:
                    alert = self._parse_line(line)
                except ValueError, OverflowError, RecursionError:
                    alert = "unreadable"
                if isinstance(alert, str):
                    self.counts[alert] += 1
                else:
                    self.counts["alerts"] += 1
                    yield alert

    def _parse_line(self, line: bytes) -> Alert | str:
        if not line.lstrip().startswith(b"{"):
            return _convert_notice(msgspec.convert(self._header.parse_row(line), _Notice, strict=False))
        if b'"event_type"' not in line:
            return _convert_notice(_decode_notice(line.decode(errors="replace")))
        if b'"alert"' not in line:  # most of eve.json
            return "other_records"
        return _convert_eve_record(_decode_eve(line.decode(errors="replace")))


def _convert_eve_record(record: _Eve) -> Alert | str:
    if record.event_type != "alert" or not (signature := record.alert):  # a `drop` record repeats its alert
        return "other_records"
    if signature.signature.startswith(SIGNATURE_PREFIX):
        return "our_own"
    time = _parse_time(record.timestamp)
    name, message, family, proto = _convert_texts(
        signature.signature[:_MAX_NAME_LENGTH], signature.category[:MAX_TEXT_LENGTH], record.proto[:16]
    )
    src, dst = _orient_endpoints(record, signature.source, family)
    alert = Alert(
        tool="suricata",
        name=name or f"Signature {signature.signature_id}",
        signature_id=signature.signature_id,
        message=message,
        family=family,
        severity=min(max(signature.severity, 1), LOWEST_SEVERITY),
        first_seen=time,
        last_seen=time,
        src=src.ip,
        dst=dst.ip,
        src_port=src.port,
        dst_port=dst.port,
        proto=proto,
        community_id=record.community_id and escape_unprintable(record.community_id, 64),
    )
    if record.dns or record.http or record.tls or record.quic or record.files:
        alert.indicators = list_indicators(record, alert)
    return alert


@lru_cache(4096)
def _convert_texts(signature: str, category: str, proto: str) -> tuple[str, str, str, str]:
    """Return an alert's name, message, family and protocol. Alerts of one signature share these strings."""
    name, proto = escape_unprintable(signature), escape_unprintable(proto.lower().replace("ipv6-icmp", "icmpv6"))
    return name, escape_unprintable(category), infer_family(name, category[:_MAX_NAME_LENGTH]), proto


def _orient_endpoints(record: _Eve, attacker: _Endpoint | None, family: str) -> tuple[_Endpoint, _Endpoint]:
    """Return the alert's `src` and `dst`. EVE's `src_ip` is the sender of the matching packet, which may be a reply."""
    sender = _Endpoint(normalize_address(record.src_ip), record.src_port)
    receiver = _Endpoint(normalize_address(record.dest_ip), record.dest_port)
    if attacker and attacker.ip:
        # The `src` of botnet_c2 is the infected host, which a rule declares as the target.
        is_reversed = _matches_endpoint(receiver, attacker.ip, attacker.port) != (family == "botnet_c2")
    elif record.direction:
        is_reversed = record.direction == "to_client"
    else:
        is_reversed = record.flow is not None and _matches_endpoint(receiver, record.flow.src_ip, record.flow.src_port)
    return (receiver, sender) if is_reversed else (sender, receiver)


def _matches_endpoint(endpoint: _Endpoint, ip: str, port: int | None) -> bool:
    return bool(ip) and endpoint.ip == normalize_address(ip) and (not port or endpoint.port == port)


def _convert_notice(notice: _Notice) -> Alert | str:
    if notice.note.startswith(NOTE_PREFIX):
        return "our_own"
    if notice.note.startswith(_OPERATIONAL_PREFIXES):
        return "housekeeping"
    time, name = _parse_time(notice.ts), escape_unprintable(notice.note, _MAX_NAME_LENGTH)
    src, dst = notice.src or notice.orig_h, notice.dst or notice.resp_h
    src_port, dst_port = notice.orig_p, notice.p if notice.resp_p is None else notice.resp_p
    if notice.note.endswith("_Victim") and not dst:  # such as HTTP::SQL_Injection_Victim, whose `src` is the victim
        src, dst = "", src
    elif notice.note == "Signatures::Sensitive_Signature" and notice.orig_h:  # `src` sent the payload, maybe a reply
        src, dst = notice.orig_h, notice.resp_h
    elif src == notice.resp_h != notice.orig_h:  # the notice's source is the responder
        dst, src_port, dst_port = notice.orig_h, dst_port, src_port
    has_ports = notice.proto != "icmp"
    return Alert(
        tool="zeek",
        name=name,
        message=escape_unprintable(notice.msg),
        family=infer_family(name),
        severity=get_family(infer_family(name)).severity,
        first_seen=time,
        last_seen=time,
        src=normalize_address(src),
        dst=normalize_address(dst),
        src_port=src_port if has_ports else None,
        dst_port=dst_port if has_ports else None,
        proto=escape_unprintable(notice.proto, 16),
        community_id=escape_unprintable(notice.community_id, 64),
        uid=escape_unprintable(notice.uid, 64),
    )


def _parse_time(value: float | str) -> int:
    if isinstance(value, str) and ":" in value:
        parsed = datetime.fromisoformat(value)
        time = round(parsed.timestamp() * SECOND) if parsed.tzinfo else from_datetime(parsed)
    else:
        time = round(float(value) * (SECOND if float(value) < MIN_MILLISECOND_TIMESTAMP else 1000))
    if not 0 <= time < MIN_MILLISECOND_TIMESTAMP * SECOND:
        raise ValueError(f"timestamp {value!r} is out of range")
    return time
