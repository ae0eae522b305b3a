"""The members of Suricata's application events, by the Zeek column that each is made from."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple


class Member(NamedTuple):
    """The dotted `key` gets `column`, after `convert`; None omits it. A name that ends in [] is an array of one object.

    `convert` takes a text or a count, and returns a value of `zeek_type`, which by default is that of `column`.
    """

    key: str
    column: str
    convert: Callable[[Any], Any] | None = None
    zeek_type: str = ""


class Event(NamedTuple):
    """`path`'s rows as events of `event_type`. With `required_columns`, only the rows that have one of them."""

    event_type: str
    path: str
    members: tuple[Member, ...]
    constants: Mapping[str, Any] = {}  # of the object `event_type`
    proto: str | Member | None = "TCP"
    required_columns: tuple[str, ...] = ()


def _map_columns(**columns: str) -> tuple[Member, ...]:
    return tuple(Member(key, column) for key, column in columns.items())


def _get_part(pattern: str) -> Callable[[str], str | None]:
    """Return a function that gives group 1 of `pattern` at the start of a text, or None."""
    return lambda text: match[1] if (match := re.match(pattern, text)) else None


def _format_tls_version(version: str) -> str:
    return {"TLSv10": "TLSv1", "TLSv11": "TLS 1.1", "TLSv12": "TLS 1.2", "TLSv13": "TLS 1.3"}.get(version, version)


def _format_rrtype(name: str) -> str:
    return "ANY" if name == "*" else name.removeprefix("query-")


_SMB_COMMANDS = {"OPEN": "CREATE", "WRITE": "WRITE", "READ": "READ", "RENAME": "SET_INFO", "DELETE": "SET_INFO"}
_DNS_QUESTION = (
    Member("id", "trans_id"),
    Member("opcode", "opcode"),
    Member("rd", "RD"),
    Member("queries[].rrname", "query"),
    Member("queries[].rrtype", "qtype_name", _format_rrtype),
)
_DNS_PROTO = Member("proto", "proto", str.upper)

DNS_REQUEST = Event(
    "dns", "dns", _DNS_QUESTION, {"version": 3, "type": "request"}, _DNS_PROTO, ("qtype", "query_bytes")
)
DNS_RESPONSE = Event(
    "dns",
    "dns",
    (
        *_DNS_QUESTION,
        *_map_columns(aa="AA", tc="TC", ra="RA", rcode="rcode_name"),
        Member("answers[].rdata", "answers"),
    ),
    {"version": 3, "type": "response", "qr": True},
    _DNS_PROTO,
    ("rcode",),
)
HTTP = Event(
    "http",
    "http",
    (
        Member("hostname", "host", _get_part(r"(\[.*\]|[^:]*)")),
        *_map_columns(url="uri", http_user_agent="user_agent", http_refer="referrer", http_method="method"),
        Member("http_content_type", "content_type", _get_part(r"([^;]*)")),
        Member("protocol", "version", "HTTP/{}".format),
        *_map_columns(status="status_code", length="response_body_len"),
    ),
)
TLS = Event(
    "tls",
    "ssl",
    (
        *_map_columns(subject="subject", issuerdn="issuer", session_resumed="resumed", sni="server_name"),
        Member("version", "version", _format_tls_version),
        *_map_columns(notbefore="not_valid_before", notafter="not_valid_after", ja4="ja4", client_alpns="client_alpn"),
        Member("ja3.hash", "ja3"),
    ),
    proto=Member("proto", "ja4", lambda ja4: "UDP" if ja4 and ja4[0] == "q" else "TCP"),
)
EVENTS = (
    DNS_REQUEST,
    DNS_RESPONSE,
    HTTP,
    TLS,
    Event(
        "fileinfo",
        "files",
        (
            *_map_columns(filename="filename", sha256="sha256", size="seen_bytes"),
            Member("gaps", "missing_bytes", bool, "bool"),
        ),
        {"stored": False},
    ),
    Event(
        "ssh",
        "ssh",
        tuple(
            Member(f"{side}.{key}", side, _get_part(pattern))
            for side in ("client", "server")
            for key, pattern in (("proto_version", r"SSH-([^-]*)"), ("software_version", r"SSH-[^-]*-(.*)"))
        ),
    ),
    Event(
        "dhcp",
        "dhcp_message",
        (
            Member("type", "msg_type", lambda name: "reply" if name in ("OFFER", "ACK", "NAK") else "request"),
            Member("dhcp_type", "msg_type", str.lower),
            *_map_columns(id="xid", client_mac="mac", client_ip="client_addr", assigned_ip="assigned_addr"),
            *_map_columns(requested_ip="requested_addr", hostname="host_name"),
            Member("vendor_class_identifier", "client_software"),
            Member("lease_time", "lease_time", round, "count"),
        ),
        proto="UDP",
    ),
    Event(
        "krb5",
        "kerberos",
        (
            Member("msg_type", "request_type", "KRB_{}_REQ".format),
            *_map_columns(cname="client_name", realm="realm", sname="service", error_code="error_name"),
            Member("ticket_encryption", "cipher"),
        ),
        proto=None,  # the record does not have it
    ),
    Event(
        "smb",
        "smb_mapping",
        (Member("share", "path"), Member("share_type", "share_type", lambda name: name.replace("DISK", "FILE"))),
        {"command": "SMB2_COMMAND_TREE_CONNECT"},
    ),
    Event(
        "smb",
        "smb_files",
        (
            Member("command", "action", lambda name: f"SMB2_COMMAND_{_SMB_COMMANDS.get(name.split('_')[-1], name)}"),
            *_map_columns(filename="name", share="path", size="size"),
        ),
    ),
    Event(
        "dcerpc",
        "dce_rpc",
        (
            Member("req.opnum", "opnum"),
            Member("req.stub_data_size", "request_bytes"),
            Member("interfaces[].uuid", "interface_uuid"),
            Member("interfaces[].service", "endpoint"),
            Member("interfaces[].procedure", "operation"),
        ),
        {"request": "REQUEST"},
    ),
    Event(
        "ftp",
        "ftp",
        (
            *_map_columns(command="command", command_data="arg", dynamic_port="data_channel.resp_p"),
            Member("completion_code", "reply_code", lambda code: [str(code)], "vector[string]"),
            Member("reply", "reply_msg", lambda text: [text], "vector[string]"),
        ),
    ),
    Event("smtp", "smtp", _map_columns(helo="helo", mail_from="mailfrom", rcpt_to="rcptto")),
)


def build_alert_objects(path: str, row: Mapping[str, Any]) -> dict[str, Any]:
    """Return `app_proto` and the dns, http or tls object of an alert, from the columns `row` of the log `path`."""
    event = {"http": HTTP, "ssl": TLS, "dns": DNS_RESPONSE if "rcode" in row else DNS_REQUEST}[path]
    result = dict(event.constants)
    for key, column, convert, _ in event.members:
        if (value := row.get(column)) is None or (convert and (value := convert(value)) is None):
            continue
        if isinstance(value, float):
            value = f"{datetime.fromtimestamp(value, UTC):%Y-%m-%dT%H:%M:%S}"
        parent, _, name = key.rpartition(".")
        if not parent.endswith("[]"):
            (result.setdefault(parent, {}) if parent else result)[name] = value
        elif isinstance(value, list):
            result[parent[:-2]] = [{name: item} for item in value]
        else:
            result.setdefault(parent[:-2], [{}])[0][name] = value
    return {
        event.event_type: {key: value for key, value in result.items() if value != []},
        "app_proto": event.event_type,
    }
