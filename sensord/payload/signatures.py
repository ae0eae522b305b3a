"""Load the signatures of known protocols from TOML, and match payloads against them."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from sensord.capture.records import TCP, UDP
from sensord.capture.wire import read_be64, read_integer, read_u8
from sensord.errors import SensordError
from sensord.jit import Array, Record, jit_helper
from sensord.util.resources import get_resource_directory

FORMAT_VERSION = 1
MAX_PATTERNS = 4096
PATTERN_BYTES = 16
SEARCHED_BYTES = 128  # for `contains`
UNKNOWN, ENCRYPTED = 0, 1  # services that no signature names; the latter may be compressed instead

PATTERN = np.dtype(
    [("mask", "i8", 2), ("value", "i8", 2), ("contains", "u1", PATTERN_BYTES), ("contains_size", "i4")]
    + [(name, "i4") for name in ("service", "protocol", "offset", "min_size", "max_size")]
    + [(name, "i4") for name in ("length_offset", "length_size", "length_adjustment", "is_little_endian")],
)


_MAX_SIZE = 1 << 30
_Size = Annotated[int, msgspec.Meta(ge=0, le=_MAX_SIZE)]


class _Length(msgspec.Struct, forbid_unknown_fields=True):
    size: Annotated[int, msgspec.Meta(ge=1, le=4)]
    at: _Size = 0
    plus: Annotated[int, msgspec.Meta(ge=-_MAX_SIZE, le=_MAX_SIZE)] = 0
    little_endian: bool = False


class _Rule(msgspec.Struct, forbid_unknown_fields=True):
    text: list[str] = []
    hex: list[str] = []
    at: _Size = 0
    contains: str = ""
    length: _Length | None = None
    min_size: _Size = 0
    max_size: _Size = _MAX_SIZE


class _Protocol(msgspec.Struct, forbid_unknown_fields=True):
    app_proto: str = ""
    encrypted: bool = False
    tcp: list[_Rule] = []
    udp: list[_Rule] = []
    any: list[_Rule] = []


@dataclass(frozen=True)
class Service:
    name: str  # Zeek's name
    app_proto: str  # Suricata's name
    encrypted: bool


class Signatures:
    """The signatures in `files`, followed by the bundled ones. The first match takes precedence."""

    def __init__(self, files: Sequence[Path] = ()) -> None:
        self.services = [Service("", "", False), Service("encrypted", "encrypted", True)]
        patterns: list[tuple[object, ...]] = []
        for path in [*files, get_resource_directory("protocols") / "known.toml"]:
            try:
                patterns += self._read_patterns(path)
            except (ValueError, RecursionError) as error:
                raise SensordError(f"{path}: {error}; see docs/signatures.md") from None
        if len(patterns) > MAX_PATTERNS:
            raise SensordError(f"{len(patterns)} signature patterns are over the limit of {MAX_PATTERNS}")
        self.patterns = np.array(patterns, PATTERN)

    def get_service_index(self, name: str) -> int:
        return [service.name for service in self.services].index(name)

    def _read_patterns(self, path: Path) -> Iterator[tuple[object, ...]]:
        document = tomllib.loads(path.read_text("utf-8-sig"))
        if document.pop("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(f"this release reads version {FORMAT_VERSION}")
        for name, table in document.items():
            try:
                protocol = msgspec.convert(table, _Protocol)
            except msgspec.ValidationError as error:
                raise ValueError(f"{name}: {error}") from None
            if not all(re.fullmatch(r"[\w-]{1,24}", word, re.ASCII) for word in (name, protocol.app_proto or name)):
                raise ValueError(f"the name {name!r} must be up to 24 letters, digits, dashes and underscores")
            if not (protocol.tcp or protocol.udp or protocol.any):
                raise ValueError(f"{name} has no rule under `tcp`, `udp` or `any`")
            if all(service.name != name for service in self.services):
                self.services.append(Service(name, protocol.app_proto or name, protocol.encrypted))
            for transport, rules in (TCP, protocol.tcp), (UDP, protocol.udp), (0, protocol.any):
                for rule in rules:
                    yield from _compile_rule(rule, self.get_service_index(name), transport)


def _compile_rule(rule: _Rule, service: int, transport: int) -> Iterator[tuple[object, ...]]:
    contains, length = rule.contains.encode(), rule.length or _Length(size=0)
    hex_patterns = [*rule.hex, *(text.encode().hex() for text in rule.text)]
    if not (any(hex_patterns) or contains or rule.length):
        raise ValueError("a rule needs `text`, `hex`, `contains` or `length`")
    for pattern in hex_patterns or [""]:
        tokens = re.findall(r"\[[01?]{8}\]|\S", re.sub(r"\b0x|\\x|[:,-]", " ", pattern))
        if invalid_tokens := [token for token in tokens if not re.fullmatch(r"\[.+|[0-9a-fA-F?]", token)]:
            raise ValueError(f"{pattern!r}: {invalid_tokens[0]!r} is not a hexadecimal digit")
        bits = "".join(map(_expand_token, tokens))
        if len(bits) % 8 or max(len(bits) // 8, len(contains)) > PATTERN_BYTES:
            raise ValueError(f"{pattern!r}: patterns are up to {PATTERN_BYTES} whole bytes")
        min_size = max(rule.min_size, rule.at + len(bits) // 8)
        bits = bits.ljust(8 * PATTERN_BYTES, "?")
        mask, value = (
            np.frombuffer(int(digits.replace("?", "0"), 2).to_bytes(PATTERN_BYTES), ">i8")
            for digits in (bits.replace("0", "1"), bits)
        )
        yield (
            *(mask, value, list(contains.ljust(PATTERN_BYTES)), len(contains)),
            *(service, transport, rule.at, min_size, rule.max_size),
            *(length.at, length.size, length.plus, length.little_endian),
        )


def _expand_token(token: str) -> str:
    if len(token) > 1:
        return token[1:-1]
    return "????" if token == "?" else f"{int(token, 16):04b}"


@jit_helper
def match_signatures(patterns: Array, protocol: int, message: Array, size: int) -> int:
    """Return the service of the first matching pattern. `message` is the captured part of `size` bytes."""
    start = _read_word(message, 0)
    for pattern in patterns:
        word = start if pattern.offset == 0 else _read_word(message, np.int64(pattern.offset))
        if word & pattern.mask[0] == pattern.value[0] and _matches_pattern(pattern, protocol, message, size):
            return pattern.service
    return UNKNOWN


@jit_helper(forceinline=True)
def _read_word(message: Array, offset: int) -> int:
    if offset + 8 <= len(message):
        return read_be64(message, offset)
    word = 0
    for position in range(offset, offset + 8):
        word = word << 8 | read_u8(message, position)
    return word


@jit_helper
def _matches_pattern(pattern: Record, protocol: int, message: Array, size: int) -> bool:
    if pattern.protocol not in (0, protocol):
        return False
    if not pattern.min_size <= size <= pattern.max_size or pattern.offset >= len(message):
        return False
    if _read_word(message, pattern.offset + 8) & pattern.mask[1] != pattern.value[1]:
        return False
    declared_size = read_integer(
        message, np.int64(pattern.length_offset), np.int64(pattern.length_size), not pattern.is_little_endian
    )
    if pattern.length_size and declared_size + pattern.length_adjustment != size:
        return False
    for start in range(min(len(message), SEARCHED_BYTES)):
        matched_count = 0
        while (
            matched_count < pattern.contains_size
            and read_u8(message, start + matched_count) == pattern.contains[matched_count]
        ):
            matched_count += 1
        if matched_count == pattern.contains_size:
            return True
    return False
