"""The names and fingerprints in the application objects of a Suricata alert."""

import re
from functools import lru_cache

import msgspec

from sensord.analyzers.uris import redact_uri
from sensord.identity.indicators import VICTIM_TACTICS
from sensord.incidents.alerts import Alert
from sensord.incidents.incident import Indicator
from sensord.schema.families import get_family
from sensord.util.text import escape_unprintable

_MAX_INDICATORS = 32
_DOMAIN = re.compile(r"[\w.-]{1,250}\.[A-Za-z][\w-]*")  # not an address
_ABSENT = msgspec.Raw()
_redact_url = lru_cache(256)(redact_uri)


class _Question(msgspec.Struct):
    rrname: str = ""


class _Dns(_Question):
    query: list[_Question] = []  # version 2
    queries: list[_Question] = []


class _Http(msgspec.Struct):
    hostname: str = ""
    url: str = ""


class _Ja3(msgspec.Struct):
    hash: str = ""


class _Tls(msgspec.Struct):
    sni: str = ""
    ja3: _Ja3 | None = None
    ja4: str = ""
    fingerprint: str = ""  # SHA-1


class _File(msgspec.Struct):
    sha256: str = ""


class _Objects(msgspec.Struct):
    dns: _Dns | None = None
    http: _Http | None = None
    tls: _Tls | None = None
    quic: _Tls | None = None
    files: list[_File] = []


class RawObjects(msgspec.Struct, kw_only=True):
    """The members of `_Objects`, undecoded: most alerts have none, and an invalid one must not reject its alert."""

    dns: msgspec.Raw = _ABSENT
    http: msgspec.Raw = _ABSENT
    tls: msgspec.Raw = _ABSENT
    quic: msgspec.Raw = _ABSENT
    files: msgspec.Raw = _ABSENT


_DECODERS = {field.name: msgspec.json.Decoder(field.type) for field in msgspec.structs.fields(_Objects)}


def list_indicators(record: RawObjects, alert: Alert) -> tuple[Indicator, ...]:
    """Return the indicators in the EVE `record` of `alert`, except the name and certificate of an attacked server."""
    try:
        objects = _Objects(
            **{name: each.decode(raw) for name, each in _DECODERS.items() if (raw := getattr(record, name))}
        )
    except msgspec.ValidationError:  # the alert is valid without them
        return ()
    values, names = [("sha256", file.sha256) for file in objects.files], list[str]()
    is_server_hostile = get_family(alert.family).tactic not in VICTIM_TACTICS
    if dns := objects.dns:
        names += [question.rrname for question in (dns, *dns.query, *dns.queries)]
    if http := objects.http:
        names.append(http.hostname)
        url = f"http://{http.hostname or alert.dst}{http.url}" if http.url.startswith("/") else http.url
        values.append(("url", _redact_url(url)))
    for tls in filter(None, (objects.tls, objects.quic)):
        names.append(tls.sni)
        values += [("ja3", tls.ja3.hash if tls.ja3 else ""), ("ja4", tls.ja4)]
        if is_server_hostile:
            values.append(("certificate", tls.fingerprint.replace(":", "")))
    if is_server_hostile:
        values += [("domain", name.lower()) for name in names if _DOMAIN.fullmatch(name)]
    return tuple(Indicator(kind, escape_unprintable(value)) for kind, value in values[:_MAX_INDICATORS] if value)
