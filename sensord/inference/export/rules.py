"""Write a protocol's patterns as Suricata rules, or as a signature file for sensord."""

import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from sensord.errors import SensordError
from sensord.inference.profile import Pattern, Profile
from sensord.inference.signature.mining import MAX_PATTERNS
from sensord.inference.signature.patterns import build_type_pattern, estimate_bits, is_portable
from sensord.payload.signatures import FORMAT_VERSION, SEARCHED_BYTES

LOCAL_SIDS = range(1_000_000, 2_000_000, 100)
DEFAULT_CLASSTYPE = "misc-activity"
MAX_SERVICE_NAME_LENGTH = 24


class RuleOptions(NamedTuple):
    first_sid: int | None = None  # by default, derived from the profile's name
    message: str | None = None
    classtype: str = DEFAULT_CLASSTYPE


def select_patterns(profile: Profile) -> list[Pattern]:
    """Return the patterns to export for `profile.ports`. Raise SensordError if they would match other protocols."""
    if profile.signature is UNSET:  # release 0.1.0 stored only the types
        patterns = list(dict.fromkeys(build_type_pattern(profile, message_type) for message_type in profile.types))
        patterns = [pattern for pattern in patterns if (estimate_bits if profile.ports else is_portable)(pattern)]
    else:
        patterns = profile.signature.patterns
    if not profile.ports and not (patterns and all(map(is_portable, patterns))):
        raise SensordError(
            f"{profile.name} has too few fixed bytes to be matched by content alone; write Suricata rules with --port"
        )
    if not patterns:
        raise SensordError(f"{profile.name} has no magic number, keyword or length field that a rule could match")
    return patterns[:MAX_PATTERNS]


def generate_suricata_rules(profile: Profile, options: RuleOptions = RuleOptions()) -> str:  # noqa: B008
    """Return rules that together alert once for each flow of the protocol."""
    if not re.fullmatch(r"[A-Za-z][\w-]{0,62}", options.classtype, re.ASCII):
        raise SensordError(f"classtype {options.classtype!r} must be a name such as trojan-activity")
    message = options.message or f"sensord: protocol {profile.name}"
    if not message.isprintable() or len(message) > 256:
        raise SensordError("msg must be one line of up to 256 printable characters")
    sid = options.first_sid or LOCAL_SIDS[zlib.crc32(profile.name.encode()) % len(LOCAL_SIDS)]
    flowbit, lines = f"sensord.{profile.name}", [f"# Rules for {profile.name}, written by sensord."]
    for transport in [profile.transport] if profile.transport else ["tcp", "udp"]:
        for pattern in select_patterns(profile):
            keywords = [
                f'msg:"{re.sub(r'[";\\]', r"\\\g<0>", message)}"',
                f"flowbits:isnotset,{flowbit}",
                *_format_payload_keywords(pattern),
                f"flowbits:set,{flowbit}",
                f"classtype:{options.classtype}",
                f"sid:{sid + len(lines) - 1}",
                "rev:1",
            ]
            protocol = "tcp-pkt" if transport == "tcp" else "udp"
            lines.append(f"alert {protocol} {_format_endpoints(profile.ports, pattern)} ({'; '.join(keywords)};)")
    return "\n".join([*lines, ""])


def _format_endpoints(ports: list[int], pattern: Pattern) -> str:
    if not ports:
        return "any any -> any any"
    server = f"[{','.join(map(str, ports))}]"
    if pattern.to_server is None:
        return f"any any <> any {server}"
    return f"any any -> any {server}" if pattern.to_server else f"any {server} -> any any"


def _format_payload_keywords(pattern: Pattern) -> Iterator[str]:
    if pattern.size:
        yield f"dsize:{pattern.size}"
    for run in re.finditer(r"(?:[0-9a-f]{2})+", pattern.prefix):
        content = bytes.fromhex(run[0])
        yield f'content:"|{content.hex(" ")}|"; offset:{run.start() // 2}; depth:{len(content)}'
    if pattern.word:
        yield f'content:"{pattern.word}"; depth:{SEARCHED_BYTES + len(pattern.word) - 1}'
    if framing := pattern.framing:  # jump to the declared last byte, and require that no data follows
        jump = f"{framing.size},{framing.offset},{framing.endian},from_beginning,post_offset {framing.adjustment - 1}"
        yield f"byte_jump:{jump}; isdataat:1,relative; isdataat:!2,relative"


def generate_signature_file(profile: Profile) -> str:
    """Return a signature file (docs/signatures.md) that names the protocol. Signatures have no ports."""
    if len(profile.name) > MAX_SERVICE_NAME_LENGTH:
        raise SensordError(f"the name {profile.name} has over {MAX_SERVICE_NAME_LENGTH} characters; specify --name")
    rules = dict.fromkeys(map(_format_signature_rule, select_patterns(replace(profile, ports=[]))))
    lines = [
        f"# Signatures for {profile.name}, written by sensord.",
        f"version = {FORMAT_VERSION}",
        "",
        f'["{profile.name}"]',
        f"{profile.transport or 'any'} = [",
        *(f"    {{ {rule} }}," for rule in rules),
        "]",
    ]
    return "\n".join([*lines, ""])


def _format_signature_rule(pattern: Pattern) -> str:
    keys = []
    if pattern.prefix:
        keys.append(f'hex = ["{" ".join(re.findall("..", pattern.prefix))}"]')
    if pattern.word:
        keys.append(f'contains = "{pattern.word}"')
    if framing := pattern.framing:
        byte_order = ", little_endian = true" if framing.endian == "little" else ""
        keys.append(
            f"length = {{ at = {framing.offset}, size = {framing.size}, plus = {framing.adjustment}{byte_order} }}"
        )
    if pattern.size:
        keys.append(f"min_size = {pattern.size}, max_size = {pattern.size}")
    return ", ".join(keys)
