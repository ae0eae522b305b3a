"""Indicators as a plain list, a Zeek intel file or a STIX 2.1 bundle."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import msgspec

from sensord.hunting.indicators import ExportedIndicator
from sensord.util.text import escape_unprintable

# Zeek has no JA3 or JA4 type of its own: its packages add them. It compares CERT_HASH with a certificate's SHA-1, and
# FILE_HASH with its SHA-256 too. The `intel` plugin compares CERT_HASH with both.
_ZEEK_TYPES = {"ip": ["ADDR"], "sha256": ["FILE_HASH"], "certificate": ["CERT_HASH", "FILE_HASH"]}
_STIX_PATHS = {
    "ip": "ipv4-addr:value",
    "domain": "domain-name:value",
    "url": "url:value",
    "sha256": "file:hashes.'SHA-256'",
    "certificate": "x509-certificate:hashes.'SHA-256'",
    "ja3": "network-traffic:x_ja3",  # custom properties: STIX has none for TLS fingerprints
    "ja4": "network-traffic:x_ja4",
}


def _encode_value(indicator: ExportedIndicator) -> str:
    """Percent-encode the white space and unprintable characters of the value, which would split it."""
    return "".join(
        quote(character, errors="replace") if character.isspace() or not character.isprintable() else character
        for character in indicator.value
    )


def format_plain_list(indicators: Sequence[ExportedIndicator]) -> str:
    return "".join(f"{_encode_value(each)}\n" for each in indicators)


def format_zeek_intel(indicators: Sequence[ExportedIndicator]) -> str:
    lines = ["#fields\tindicator\tindicator_type\tmeta.source\tmeta.desc"]
    for each in indicators:
        value = re.sub(r"^\w+://", "", _encode_value(each))  # Intel::URL has no scheme
        description = escape_unprintable(f"{each.title}, incident {each.incident}")
        for zeek_type in _ZEEK_TYPES.get(each.type, [each.type.upper()]):
            lines.append(f"{value}\tIntel::{zeek_type}\tsensord\t{description}")
    return "\n".join([*lines, ""])


def format_stix_bundle(indicators: Sequence[ExportedIndicator]) -> str:
    bundle: dict[str, Any] = {"type": "bundle", "id": f"bundle--{uuid4()}"}
    if indicators:  # STIX forbids an empty list
        bundle["objects"] = [_build_stix_indicator(each, datetime.now(UTC)) for each in indicators]
    return msgspec.json.format(msgspec.json.encode(bundle)).decode() + "\n"


def _build_stix_indicator(indicator: ExportedIndicator, now: datetime) -> dict[str, Any]:
    def format_time(time: datetime) -> str:
        return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

    path = "ipv6-addr:value" if indicator.type == "ip" and ":" in indicator.value else _STIX_PATHS[indicator.type]
    literal = re.sub(r"['\\]", r"\\\g<0>", _encode_value(indicator))
    return {
        "type": "indicator",
        "spec_version": "2.1",
        "id": f"indicator--{uuid4()}",
        "created": format_time(now),
        "modified": format_time(now),
        "name": indicator.value,
        "description": f"{indicator.title}, sensord incident {indicator.incident}",
        "indicator_types": ["malicious-activity"],
        "pattern": f"[{path} = '{literal}']",
        "pattern_type": "stix",
        "valid_from": format_time(indicator.first_seen),
    }


FORMATTERS: dict[str, Callable[[Sequence[ExportedIndicator]], str]] = {
    "plain": format_plain_list,
    "zeek": format_zeek_intel,
    "stix": format_stix_bundle,
}
