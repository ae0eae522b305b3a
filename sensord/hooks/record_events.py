"""The events that application records raise, with the names and the argument order of Zeek's."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec

from sensord.analyzers.dns_record import AAAA, CNAME, NS, PTR, TXT, TYPE_NAMES, A
from sensord.analyzers.registry import RECORD_TYPES
from sensord.hooks.records import RecordConnection

_IPV4, _IPV6 = re.compile(r"\d+(\.\d+){3}"), re.compile(r"[\da-fA-F]*:[\da-fA-F:.]+")
_TXT_PREFIX = re.compile(r"(?:^| )TXT \d+ ")


class RecordEvent(NamedTuple):
    """`generate_arguments` takes a record of the log `path`, and gives the arguments of each event that it raises."""

    path: str
    arguments: str  # their names
    meaning: str
    generate_arguments: Callable[[Any], Iterable[tuple[Any, ...]]]


class DnsMessage(msgspec.Struct, frozen=True, gc=False):
    """Zeek's `dns_msg`."""

    id: int | None
    opcode: int | None
    rcode: int | None
    QR: bool
    AA: bool | None
    TC: bool | None
    RD: bool | None
    RA: bool | None
    Z: int | None


class DnsAnswer(msgspec.Struct, frozen=True, gc=False):
    """Zeek's `dns_answer`. `query` is the name in the question."""

    query: str | None
    qtype: int
    qclass: int | None
    TTL: float | None


class File(msgspec.Struct, frozen=True, gc=False):
    """Zeek's `fa_file`. `info` is the files or x509 record."""

    id: str | None
    conn: RecordConnection
    info: Any


class Certificate:
    """Zeek's `X509::Certificate`: the `certificate.*` columns of an x509 record."""

    def __init__(self, record: Any) -> None:
        for name, value in msgspec.structs.asdict(record).items():
            if name.startswith("certificate_"):
                setattr(self, name.removeprefix("certificate_"), value)


def _build_message(record: Any, is_response: bool) -> DnsMessage:
    if not is_response:
        return DnsMessage(record.trans_id, record.opcode, 0, False, False, False, record.RD, False, record.Z)
    flags = record.AA, record.TC, record.RD, record.RA, record.Z
    return DnsMessage(record.trans_id, record.opcode, record.rcode, True, *flags)


def _generate_questions(record: Any, is_rejection: bool) -> Iterator[tuple[Any, ...]]:
    if record.query is not None and (record.rejected if is_rejection else record.qtype is not None):
        yield record.conn, _build_message(record, is_rejection), record.query, record.qtype, record.qclass


def _infer_answer_type(answer: str, qtype: int | None) -> int | None:
    """A record has the answers' text but not their types, so infer each from its form and the question's type."""
    if _IPV4.fullmatch(answer):
        return A
    if _IPV6.fullmatch(answer):
        return AAAA
    if _TXT_PREFIX.match(answer):
        return TXT
    if " " in answer or answer.startswith("<"):  # a description, such as <unknown type=65>
        return None
    return CNAME if qtype in (A, AAAA) else qtype


def _generate_answers(record: Any, answer_type: int) -> Iterator[tuple[Any, ...]]:
    ttls = iter(record.TTLs or ())
    for answer in record.answers or ():
        ttl = next(ttls, None)
        if _infer_answer_type(answer, record.qtype) == answer_type:
            value = [*filter(None, _TXT_PREFIX.split(answer))] if answer_type == TXT else answer
            description = DnsAnswer(record.query, answer_type, record.qclass, ttl)
            yield record.conn, _build_message(record, True), description, value


def _when(condition: Callable[[Any], Any], get_arguments: Callable[[Any], tuple[Any, ...]]) -> Callable[[Any], Any]:
    """Return a `generate_arguments` for one event with `get_arguments(record)`, if `condition(record)` is true."""
    return lambda record: (get_arguments(record),) if condition(record) else ()


# fmt: off
_ANSWER_ARGUMENTS = {A: "a", AAAA: "a", CNAME: "name", NS: "name", PTR: "name", TXT: "strs"}
RECORD_EVENTS = {
    "dns_request": RecordEvent(
        "dns", "c msg query qtype qclass", "A DNS question", partial(_generate_questions, is_rejection=False)),
    "dns_rejected": RecordEvent(
        "dns", "c msg query qtype qclass", "A DNS error response without records",
        partial(_generate_questions, is_rejection=True)),
    **{
        f"dns_{TYPE_NAMES[number]}_reply": RecordEvent(
            "dns", f"c msg ans {name}", f"A DNS answer of type {TYPE_NAMES[number]}",
            partial(_generate_answers, answer_type=number))
        for number, name in _ANSWER_ARGUMENTS.items()
    },
    "http_request": RecordEvent(
        "http", "c method original_URI unescaped_URI version", "An HTTP request; both URIs are decoded and redacted",
        _when(lambda http: http.uri is not None,
              lambda http: (http.conn, http.method, http.uri, http.uri, http.version))),
    "http_reply": RecordEvent(
        "http", "c version code reason", "An HTTP response",
        _when(lambda http: http.status_code,
              lambda http: (http.conn, http.version, http.status_code, http.status_msg))),
    "ssl_extension_server_name": RecordEvent(
        "ssl", "c is_client names", "A TLS or QUIC client hello with a server name",
        _when(lambda ssl: ssl.server_name, lambda ssl: (ssl.conn, True, [ssl.server_name]))),
    "ssl_established": RecordEvent(
        "ssl", "c", "A TLS handshake has completed", _when(lambda ssl: ssl.established, lambda ssl: (ssl.conn,))),
    "x509_certificate": RecordEvent(
        "x509", "f cert_ref cert", "A certificate that was not seen recently; `cert_ref` is its SHA-256",
        lambda x509: [(File(x509.fingerprint, x509.conn, x509), x509.fingerprint, Certificate(x509))]),
    "file_hash": RecordEvent(
        "files", "f kind hash", "A file's SHA-256 has been computed",
        _when(lambda file: file.sha256, lambda file: (File(file.fuid, file.conn, file), "sha256", file.sha256))),
    "file_state_remove": RecordEvent(
        "files", "f", "A file transfer has ended", lambda file: [(File(file.fuid, file.conn, file),)]),
    "ssh_client_version": RecordEvent(
        "ssh", "c version", "An SSH client's identification string",
        _when(lambda ssh: ssh.client, lambda ssh: (ssh.conn, ssh.client))),
    "ssh_server_version": RecordEvent(
        "ssh", "c version", "An SSH server's identification string",
        _when(lambda ssh: ssh.server, lambda ssh: (ssh.conn, ssh.server))),
    "ssh_auth_successful": RecordEvent(
        "ssh", "c auth_method_none", "An SSH login appears to have succeeded",
        _when(lambda ssh: ssh.auth_success, lambda ssh: (ssh.conn, ssh.auth_attempts == 0))),
    "ssh_auth_failed": RecordEvent(
        "ssh", "c", "An SSH login appears to have failed",
        _when(lambda ssh: ssh.auth_success is False, lambda ssh: (ssh.conn,))),
    "ftp_request": RecordEvent(
        "ftp", "c command arg", "An FTP command that ftp.log has",
        _when(lambda ftp: ftp.command, lambda ftp: (ftp.conn, ftp.command, ftp.arg))),
    **{
        f"log_{path}": RecordEvent(path, "rec", f"One {path} record", lambda record: ((record,),))
        for path in RECORD_TYPES
    },
}
# fmt: on
# x509 is first, so that a plugin has seen a certificate before the ssl records that refer to it.
BATCH_EVENTS = {f"{path}_batch": path for path in sorted(RECORD_TYPES, key=lambda path: path != "x509")}
