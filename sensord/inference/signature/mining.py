"""Learn a protocol's signature: few patterns of magic numbers, keywords and lengths that cover its conversations.

Each group of similar segments yields one candidate, with only as many of its constant bytes as make it specific.
A further constant is more likely a property of the sampled hosts than of the protocol.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from sensord.inference.framing import INTEGER_FORMATS, MAX_ADJUSTMENT, decode_integers
from sensord.inference.messages import Messages
from sensord.inference.profile import Framing, Pattern, Profile, Signature
from sensord.inference.sampling import FULL_SEGMENT_BYTES
from sensord.inference.segmentation.statistics import is_printable
from sensord.inference.signature import patterns
from sensord.inference.signature.patterns import MIN_PORTABLE_BITS, PatternMatcher, estimate_bits, is_portable
from sensord.payload.services import MAX_IDENTIFICATION_SEGMENTS
from sensord.payload.signatures import PATTERN_BYTES, SEARCHED_BYTES

MAX_PATTERNS = 32
MAX_SEGMENTS, MAX_LEADING_GROUPS = 1000, 24
TARGET_BITS = 30  # no constant is added to a pattern that is this specific
MIN_AGREEMENT = 0.9  # the fraction of a group that must have a value for it to count as constant
MIN_MAGIC_BYTES = 4  # a run of non-zero constants is not cut before this size
_LEADING_WORD = re.compile(rb"[^\w\s{<\[]?[A-Za-z][A-Za-z_-]+[^\w]")


class _Candidate(NamedTuple):
    pattern: Pattern
    indices: set[int]  # of the segments that it matches
    conversations: set[int]  # those that it matches in their first segments
    is_optional: bool  # selected only to cover a conversation, not to cover further messages


def learn_signature(profile: Profile, segments: Messages, others: PatternMatcher | None = None) -> Signature:
    """Learn patterns from `segments` that match none of `others`, and cross-validate them in two folds.

    `profile` supplies the keywords of the message types. A type is used only in a fold in which it occurs.
    """
    segments = segments.select_messages(np.flatnonzero(segments.lengths)[:MAX_SEGMENTS])
    conversations, positions = np.unique(segments.flow, return_inverse=True)
    held_out_count = match_count = 0
    if len(conversations) > 1:
        halves = [PatternMatcher(segments.select_messages(np.flatnonzero(positions % 2 == half))) for half in (0, 1)]
        for training, held_out in halves, halves[::-1]:
            selected = _PatternMiner(profile, training, others).select_patterns()
            match_count += len(held_out.find_conversations(selected, openings_only=True))
        held_out_count = len(conversations)
    selected = _PatternMiner(profile, PatternMatcher(segments), others).select_patterns()
    return Signature(selected, held_out_count, match_count, len(np.unique(others.messages.flow)) if others else 0)


class _PatternMiner:
    def __init__(self, profile: Profile, matcher: PatternMatcher, others: PatternMatcher | None) -> None:
        self._profile, self._matcher, self._messages, self._others = profile, matcher, matcher.messages, others
        self._header_size = PATTERN_BYTES if profile.header_size is UNSET else min(profile.header_size, PATTERN_BYTES)
        self._is_opening = matcher.ordinals < MAX_IDENTIFICATION_SEGMENTS
        self._conversation_count = len(np.unique(self._messages.flow))
        streams = self._messages.flow * 2 + self._messages.to_server
        order = np.argsort(streams, kind="stable")
        self._is_continuation = np.zeros(len(order), bool)
        self._is_continuation[order[1:]] = (np.diff(streams[order]) == 0) & (
            self._messages.lengths[order[:-1]] >= FULL_SEGMENT_BYTES
        )

    def select_patterns(self) -> list[Pattern]:
        """Cover the conversations greedily, then the remaining messages. Prefer patterns that need no port."""
        candidates = list(self._generate_candidates())
        portable = [candidate for candidate in candidates if is_portable(candidate.pattern)]
        if 2 * len(set().union(*(candidate.conversations for candidate in portable))) >= self._conversation_count:
            candidates = portable
        selected: list[Pattern] = []
        covered_indices: set[int] = set()
        covered_conversations: set[int] = set()

        def compute_gain(candidate: _Candidate) -> tuple[int, int]:
            new_message_count = 0 if candidate.is_optional else len(candidate.indices - covered_indices)
            return len(candidate.conversations - covered_conversations), new_message_count

        while (
            candidates and len(selected) < MAX_PATTERNS and any(compute_gain(best := max(candidates, key=compute_gain)))
        ):
            selected.append(best.pattern)
            covered_indices |= best.indices
            covered_conversations |= best.conversations
        return selected

    def _generate_candidates(self) -> Iterator[_Candidate]:
        seen_groups = set()
        for indices, required, is_optional in self._generate_groups():
            indices = indices[~self._is_continuation[indices]]
            if not len(indices) or (group := (indices.tobytes(), required)) in seen_groups:
                continue
            seen_groups.add(group)
            for target_bits in TARGET_BITS, np.inf:
                pattern = self._build_pattern(indices, required, target_bits)
                matched = self._matcher.match_pattern(pattern)
                is_empty = not (pattern.framing or pattern.word or any(patterns.parse_prefix(pattern.prefix).values()))
                if is_empty or not len(matched):
                    break
                if not (self._others and len(self._others.match_pattern(pattern))):
                    directions = set(self._messages.to_server[matched].tolist())
                    yield _Candidate(
                        replace(pattern, to_server=directions.pop() if len(directions) == 1 else None),
                        set(matched.tolist()),
                        set(self._messages.flow[matched[self._is_opening[matched]]].tolist()),
                        is_optional,
                    )
                    break

    def _generate_groups(self) -> Iterator[tuple[np.ndarray, Pattern, bool]]:
        """Yield the indices of each group, the conditions that define it, and whether its candidate is optional."""
        to_server, is_first = self._messages.to_server, self._matcher.ordinals == 0
        for mask in np.ones_like(to_server), to_server, ~to_server, is_first & to_server, is_first & ~to_server:
            yield np.flatnonzero(mask), Pattern(), False
        for message_type in self._profile.types[: 2 * MAX_PATTERNS]:
            if (required := patterns.build_type_pattern(self._profile, message_type)).prefix or required.word:
                yield self._matcher.match_pattern(required), required, False
        groups = defaultdict(list)
        for index in np.flatnonzero(self._is_opening).tolist():
            groups[self._messages.payloads[index][:2]].append(index)
        for indices in sorted(groups.values(), key=len, reverse=True)[:MAX_LEADING_GROUPS]:
            yield np.array(indices), Pattern(), True

    def _build_pattern(self, indices: np.ndarray, required: Pattern, target_bits: float) -> Pattern:
        """Add what the segments at `indices` have in common to `required`, until it has `target_bits`."""
        prefixes, lengths = self._matcher.prefixes[indices], self._messages.lengths[indices]
        is_supported = len(set(self._messages.flow[indices].tolist())) >= min(2, self._conversation_count)
        medians = np.sort(prefixes[:, : self._header_size], 0)[len(indices) // 2]
        is_constant = ((prefixes[:, : self._header_size] == medians).mean(0) >= MIN_AGREEMENT) & (medians >= 0)
        constants = {offset: int(medians[offset]) for offset in np.flatnonzero(is_constant).tolist()}
        values = patterns.parse_prefix(required.prefix)
        leading_bytes = bytes(medians[: np.append(is_constant, False).argmin()].tolist())
        word_match = _LEADING_WORD.match(leading_bytes)
        if word_match and (is_supported or values) and is_printable(prefixes[:, :8]).mean() > 0.5:
            # Only the delimiter follows the keyword: the rest is a value, and may be a secret.
            return replace(required, prefix=patterns.format_prefix(values | dict(enumerate(word_match[0]))))
        if not is_supported:
            return required
        pattern = replace(required, framing=required.framing or self._find_framing(prefixes, lengths))
        if framing := pattern.framing:
            constants = {key: value for key, value in constants.items() if not 0 <= key - framing.offset < framing.size}
        if leading_bytes[:1] in (b"{", b"<", b"[") and is_printable(prefixes[:, :8]).all():
            return self._build_markup_pattern(indices, leading_bytes)
        for offset, value in constants.items():
            continues_magic = offset < MIN_MAGIC_BYTES and value >= 16 and offset - 1 in values
            # A zero is often the high byte of a counter, so it is not worth exceeding the minimum for.
            is_sufficient = estimate_bits(pattern) >= target_bits - (value == 0) * (TARGET_BITS - MIN_PORTABLE_BITS)
            if is_sufficient and not continues_magic:
                break
            values[offset] = value
            pattern = replace(pattern, prefix=patterns.format_prefix(values))
        if estimate_bits(pattern) < target_bits and not pattern.framing and np.ptp(lengths) == 0:
            return replace(pattern, size=int(lengths[0]))
        return pattern

    def _build_markup_pattern(self, indices: np.ndarray, leading_bytes: bytes) -> Pattern:
        """Return a pattern for JSON or XML, whose first bytes many protocols share: add the longest common word."""
        heads = [self._messages.payloads[index][:SEARCHED_BYTES] for index in indices[:64].tolist()]
        words = [word for word in patterns.WORD.findall(heads[0]) if all(word in head for head in heads)]
        return Pattern(leading_bytes[:4].hex(), max(words, key=len, default=b"").decode())

    def _find_framing(self, prefixes: np.ndarray, lengths: np.ndarray) -> Framing | None:
        """Return a length field that holds in the group: the profile's, or else one that is evident from its sizes."""
        if framing := self._profile.framing:
            declared = decode_integers(prefixes[:, framing.offset : framing.offset + framing.size], framing.endian)
            return framing if (declared + framing.adjustment == lengths).mean() >= MIN_AGREEMENT else None
        if len(set(lengths.tolist())) >= 3:
            for size, endian in INTEGER_FORMATS[:0:-1]:
                offsets = np.arange(0, min(PATTERN_BYTES, lengths.min() - size + 1), size)
                differences = lengths[:, None] - decode_integers(
                    prefixes[:, offsets[:, None] + np.arange(size)], endian
                )
                is_length = (differences == differences[0]).all(0) & (differences[0] >= 0)
                for index in np.flatnonzero(is_length & (differences[0] <= MAX_ADJUSTMENT)):
                    return Framing(int(offsets[index]), size, endian, int(differences[0, index]))  # type: ignore[arg-type]
        return None
