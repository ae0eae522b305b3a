"""Incidents as Zeek's notice.log."""

import re
from typing import BinaryIO

import msgspec

from sensord.formats.zeek.log import ZeekLog
from sensord.incidents.incident import NOTE_PREFIX, Incident

_COLUMNS = (
    "ts:time uid:string id.orig_h:addr id.orig_p:port id.resp_h:addr id.resp_p:port fuid:string "
    "file_mime_type:string file_desc:string proto:enum note:enum msg:string sub:string src:addr dst:addr p:port "
    "n:count peer_descr:string actions:set[enum] email_dest:set[string] suppress_for:interval "
    "remote_location.country_code:string remote_location.region:string remote_location.city:string "
    "remote_location.latitude:double remote_location.longitude:double "
    "community_id:string incident_id:string severity:count src_hosts:set[addr] dst_hosts:set[addr]"
)
_TRANSPORTS = {"tcp": "tcp", "udp": "udp", "icmp": "icmp", "icmpv6": "icmp"}


def format_note(incident: Incident) -> str:
    """Return the incident's note or family as a valid Zeek identifier."""
    name = re.sub(r"\W", "_", incident.note or incident.family.title(), flags=re.ASCII)
    return f"{NOTE_PREFIX}_{name}" if name[:1].isdigit() else NOTE_PREFIX + name


class NoticeLog(ZeekLog):
    def __init__(self, file: BinaryIO, as_json: bool = False) -> None:
        super().__init__(file, "notice", [column.partition(":")[::2] for column in _COLUMNS.split()], as_json)

    def write(self, incident: Incident) -> None:
        first, *others = [fact.text for fact in incident.evidence] or [""]
        row = {
            "ts": incident.last_seen.timestamp(),
            "uid": incident.uid or None,
            "proto": _TRANSPORTS.get(incident.proto),
            "note": format_note(incident),
            "msg": f"{incident.title}: {first}",
            "sub": ". ".join(others) or None,
            "src": incident.src or None,
            "dst": incident.dst or None,
            "p": incident.dst_port,
            "n": incident.flows,
            "peer_descr": "sensord",
            "actions": ["Notice::ACTION_LOG"],
            "email_dest": [],
            "suppress_for": 3600.0,
            "community_id": next(iter(incident.community_ids), None),
            "incident_id": incident.id,
            "severity": incident.severity,
            "src_hosts": incident.src_hosts,
            "dst_hosts": incident.dst_hosts,
        }
        if incident.connection:
            row |= {f"id.{name}": value for name, value in msgspec.structs.asdict(incident.connection).items()}
        self.write_row(row)
