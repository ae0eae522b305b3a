"""Match patterns against payload segments, and estimate how specific a pattern is."""

import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from sensord.inference.framing import decode_integers
from sensord.inference.messages import Messages
from sensord.inference.profile import MessageType, Pattern, Profile
from sensord.inference.segmentation.statistics import rank_within_groups
from sensord.payload.services import MAX_IDENTIFICATION_SEGMENTS
from sensord.payload.signatures import PATTERN_BYTES, SEARCHED_BYTES

MIN_PORTABLE_BITS = 24  # a less specific pattern needs a port
WORD = re.compile(rb"[A-Za-z][A-Za-z_.-]{3,15}")
_PREFIX_WIDTH = 40  # includes every length field that `framing.find_framing` can return

# An estimate of -log2 of the probability that other traffic has a byte at a given offset
BYTE_BITS = [
    2 if byte in b"\0 \r\n" else 4 if byte < 16 or byte == 0xFF else 4.5 if 32 <= byte < 127 else 8
    for byte in range(256)
]


class PatternMatcher:
    """Matches patterns against `messages`, each of which is one payload segment."""

    def __init__(self, messages: Messages) -> None:
        self.messages = messages
        self.prefixes = messages.get_prefixes(_PREFIX_WIDTH)

    @cached_property
    def ordinals(self) -> np.ndarray:
        """The index of each message among those of its conversation and direction."""
        return rank_within_groups(self.messages.flow * 2 + self.messages.to_server)

    def match_pattern(self, pattern: Pattern) -> np.ndarray:
        """Return the indices of the messages that match `pattern`, in either direction."""
        lengths = self.messages.lengths
        indices = np.flatnonzero(lengths == pattern.size) if pattern.size else np.arange(len(lengths))
        for offset, value in parse_prefix(pattern.prefix).items():
            indices = indices[self.prefixes[indices, offset] == value]
        if framing := pattern.framing:
            columns = self.prefixes[indices, framing.offset : framing.offset + framing.size]
            is_consistent = decode_integers(columns, framing.endian) + framing.adjustment == lengths[indices]
            indices = indices[is_consistent & (columns >= 0).all(1)]
        if word := pattern.word.encode():
            payloads, end = self.messages.payloads, SEARCHED_BYTES + len(word) - 1
            indices = indices[[word in payloads[index][:end] for index in indices.tolist()]]
        return indices

    def find_conversations(self, patterns: Iterable[Pattern], openings_only: bool = False) -> set[int]:
        """Return the conversations with a match; with `openings_only`, in the segments that identify a service."""
        indices = np.concatenate([np.empty(0, np.int64), *map(self.match_pattern, patterns)])
        if openings_only:
            indices = indices[self.ordinals[indices] < MAX_IDENTIFICATION_SEGMENTS]
        return set(self.messages.flow[indices].tolist())


def parse_prefix(prefix: str) -> dict[int, int]:
    """Return the byte value that `prefix` requires at each offset."""
    return {index: int(pair, 16) for index, pair in enumerate(re.findall("..", prefix)) if pair != "??"}


def format_prefix(values: dict[int, int]) -> str:
    return "".join(f"{values[index]:02x}" if index in values else "??" for index in range(max(values, default=-1) + 1))


def estimate_bits(pattern: Pattern) -> float:
    """Return an estimate of -log2 of the probability that a segment of another protocol matches `pattern`."""
    bits = sum(map(BYTE_BITS.__getitem__, bytes.fromhex(pattern.prefix.replace("??", "")))) + 3 * len(pattern.word)
    return float(bits + (6 + 2 * pattern.framing.size if pattern.framing else 0) + 7 * bool(pattern.size))


def is_portable(pattern: Pattern) -> bool:
    return estimate_bits(pattern) >= MIN_PORTABLE_BITS


def build_type_pattern(profile: Profile, message_type: MessageType) -> Pattern:
    """Return the pattern of a type: its key, the keywords at fixed offsets, and the profile's length field."""
    values: dict[int, int] = {}
    offset, key = 0, bytes.fromhex(message_type.key)
    for field in message_type.fields:
        values |= dict(enumerate(bytes.fromhex(field.keyword), offset))
        if not field.size:
            break
        offset += field.size
    word = ""
    if profile.encoding == "binary":
        values |= dict(enumerate(key, message_type.key_position))
    elif message_type.key_position == 0:
        has_arguments = key and any(field.max_seen_size for field in message_type.fields[2:])
        is_separated = has_arguments and len(profile.separators) == 1 and message_type.fields[1].size == 1
        values |= dict(enumerate(key + bytes(profile.separators if is_separated else [])))
    elif WORD.fullmatch(key):
        word = key.decode()
    prefix = format_prefix({offset: value for offset, value in values.items() if offset < PATTERN_BYTES})
    return Pattern(prefix, word, profile.framing, to_server=message_type.to_server)
