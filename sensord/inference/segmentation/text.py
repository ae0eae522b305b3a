"""Learn the separators and the keywords of text messages.

A message is a command line, optionally followed by `name: value` lines, an empty line and a body. The command's keyword
may follow a tag or a version, and is followed by arguments or free text.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from sensord.inference.messages import Messages
from sensord.inference.segmentation.field_model import Evidence
from sensord.inference.segmentation.text_fields import compute_text_evidence
from sensord.inference.text_detection import NAME

MAX_KEYWORD_BYTES = 40
LEADING_WORDS = 3  # a line's keyword is among these
_LINE = re.compile(rb"([^\r\n]*)(\r\n?|\n|\Z)")
_SEPARATOR = re.compile(rb"[^ \t,;|:#~^&\x01-\x1f]([ \t,;|:#~^&\x01-\x09\x0b\x0c\x0e-\x1f])")
_MARKUP = re.compile(rb'["{<]')
_WORD = re.compile(rb"[^\w\s]?[A-Za-z][A-Za-z_.-]{0,31}[?!]?")
_VERSION = re.compile(rb"[A-Za-z][\w-]{0,23}/\d[\d.]{0,7}")
_CODE = re.compile(rb"\d{2,4}(?!\w)")


def find_separators(messages: Messages) -> bytes:
    lines = (
        payload[:200].splitlines()[0] for payload in messages.select_messages(messages.sample_indices(300)).payloads
    )
    votes = Counter(found[1] for line in lines if (found := _SEPARATOR.search(line)))
    return b"".join(sorted(byte for byte, count in votes.items() if count >= 0.25 * votes.total())) or b" "


class _Command(NamedTuple):
    """The first line of a message."""

    words: list[tuple[int, int]]
    texts: list[bytes]
    end: int
    to_server: bool


class TextVocabulary:
    """The separators of a protocol, the key of each message, and the spans of all keywords."""

    def __init__(self, messages: Messages) -> None:
        self.separators = find_separators(messages)
        self._word = re.compile(b"[^" + re.escape(self.separators) + b"]+")
        commands = list(map(self._parse_command, messages.payloads, messages.to_server.tolist(), strict=True))
        self._keyword_table = _build_vocabulary(commands)
        found = [self._find_key(command) for command in commands]
        self.key_positions = np.array([index for index, _ in found])
        self.keys = [key for _, key in found]
        key_ids = {key: index for index, key in enumerate(dict.fromkeys(self.keys))}
        self._offsets, self._type_ids = messages.offsets, np.array([key_ids[key] for key in self.keys])
        self._names = Counter(name[1] for command in commands for text in command.texts if (name := NAME.match(text)))
        self.keywords = np.array(list(self._find_keywords(messages, commands)), np.int64).reshape(-1, 2)

    def compute_evidence(self, messages: Messages, byte_range: slice) -> Evidence:
        """Return the evidence for `messages`, which are the bytes in `byte_range`."""
        first, end = np.searchsorted(self.keywords[:, 0], [byte_range.start, byte_range.stop])
        type_ids = self._type_ids[np.searchsorted(self._offsets, byte_range.start) :][: len(messages)]
        return compute_text_evidence(messages, self.separators, self.keywords[first:end] - byte_range.start, type_ids)

    def fix_structure(self, messages: Messages, starts: np.ndarray) -> None:
        """Add both ends of each separator between two words of a first line to `starts`.

        A space is exempt, since it also occurs in sentences, and so is a line with a quoted string or with markup.
        """
        if separators := self.separators.replace(b" ", b""):
            between_words = re.compile(rb"(?<=\w)[%s](?=\w)" % re.escape(separators))
            for start, payload in zip(messages.offsets.tolist(), messages.payloads, strict=False):
                if not _MARKUP.search(line := next(_LINE.finditer(payload))[1]):
                    for separator in between_words.finditer(line):
                        starts[start + separator.start() : start + separator.end() + 1] = True

    def mark_keywords(self, starts: np.ndarray) -> np.ndarray:
        """Make each keyword one field in `starts`. Return a mask of their first bytes."""
        is_keyword, ends = np.zeros_like(starts), np.zeros(len(starts), np.int64)
        is_keyword[self.keywords[:, 0]], ends[self.keywords[:, 0]] = True, self.keywords[:, 1]
        starts[np.maximum.accumulate(ends) > np.arange(len(starts))] = False
        starts[self.keywords[self.keywords < len(starts)]] = True
        return is_keyword

    def _find_keywords(self, messages: Messages, commands: list[_Command]) -> Iterator[tuple[int, int]]:
        """Yield the span of each keyword in `messages.data`. A multi-line reply has its code as a keyword once."""
        continued_key = None
        for start, payload, command, index, key in zip(
            messages.offsets.tolist(), messages.payloads, commands, self.key_positions.tolist(), self.keys, strict=False
        ):
            for first, end in chain(
                self._find_command_keywords(command, index, key), _find_names(payload, command.end)
            ):
                if key != continued_key:
                    yield start + first, start + end
            continued_key = key if key and command.texts[index] != key else None

    def _parse_command(self, payload: bytes, to_server: bool) -> _Command:
        end = next(_LINE.finditer(payload)).end(1)
        words = [word.span() for word in self._word.finditer(payload, 0, min(end, 2048))]
        return _Command(words, [payload[field_start:last] for field_start, last in words], end, to_server)

    def _find_key(self, command: _Command) -> tuple[int, bytes]:
        """Return the index and the text of the word that identifies the message type."""
        for index, text in enumerate(command.texts[:LEADING_WORDS]):
            code = _CODE.match(text)
            if self._keyword_table.get((command.to_server, index, key := code[0] if code else text)):
                return index, key
        return 0, b""

    def _find_command_keywords(self, command: _Command, index: int, key: bytes) -> Iterator[tuple[int, int]]:
        """Yield the spans of the key, of a preamble before it, of versions, and of recurring names before `=`."""
        is_reply = key.isdigit() and not command.to_server  # whose text may quote anything
        for word_index, ((start, end), text) in enumerate(zip(command.words, command.texts, strict=True)):
            if key and word_index == index:
                yield start, start + len(key)
                if is_reply:
                    return
            elif _VERSION.fullmatch(text) or (
                word_index < index and (command.to_server, word_index, text) in self._keyword_table
            ):
                yield start, end
            elif (name := NAME.match(text)) and name[0].endswith(b"=") and self._names[name[1]] >= 3:
                yield start, start + name.end(1)


def _build_vocabulary(commands: list[_Command]) -> dict[tuple[bool, int, bytes], bool]:
    """Map (direction, word index, keyword) to True for a type key, and to False for a constant preamble or version."""
    vocabulary: dict[tuple[bool, int, bytes], bool] = {}
    for to_server in True, False:
        undecided = [command.texts for command in commands if command.to_server == to_server]
        for index in range(LEADING_WORDS):
            undecided = [texts for texts in undecided if len(texts) > index]
            column = [code[0] if (code := _CODE.match(texts[index])) else texts[index] for texts in undecided]
            keywords = _select_keywords(column)
            preamble = len(set(column)) == 1 and _has_keyword_alternatives(undecided, index + 1)
            numbered = {word for word in keywords if not (word.isdigit() or _WORD.fullmatch(word))}
            if len(numbered) > 1 and _has_keyword_alternatives(undecided, index + 1):  # names of devices, not commands
                keywords -= numbered
            names = {word: not preamble and not _VERSION.fullmatch(word) for word in keywords}
            vocabulary |= {(to_server, index, word): names_type for word, names_type in names.items()}
            undecided = [texts for texts, word in zip(undecided, column, strict=True) if not names.get(word)]
    return vocabulary


def _select_keywords(column: list[bytes]) -> set[bytes]:
    """Return all words of each lexical form whose vocabulary in `column` is small and repeated."""
    forms: dict[str, Counter[bytes]] = defaultdict(Counter)
    for word in column:
        if len(word) > MAX_KEYWORD_BYTES:
            continue
        if _WORD.fullmatch(word) or _VERSION.fullmatch(word):
            forms["word"][word] += 1
        elif word.isdigit():
            forms["number"][word] += 1
        elif len(word) <= 32 and re.search(rb"[A-Za-z]", word):
            forms["mixed"][word] += 1
    keywords: set[bytes] = set()
    for form, counts in forms.items():
        singleton_count = sum(count == 1 for count in counts.values())
        if form == "word":
            closed = singleton_count <= max(0.4 * counts.total(), 12)
        elif form == "number":
            steps = np.diff(sorted(int(word[:9]) for word in counts))
            closed = (
                len({len(word) for word in counts}) == 1
                and singleton_count <= 0.5 * counts.total()
                and (steps == 1).sum() <= 0.6 * len(steps) + 1
            )
        else:
            closed = len(counts) <= min(0.1 * counts.total(), 32)
        keywords.update(counts if closed else ())
    return keywords


def _has_keyword_alternatives(lines: list[list[bytes]], index: int) -> bool:
    following = [texts[index] for texts in lines if len(texts) > index]
    keywords = _select_keywords(following)
    return len(keywords) > 1 and sum(word in keywords for word in following) >= 0.9 * len(lines)


def _find_names(payload: bytes, start: int) -> Iterator[tuple[int, int]]:
    """Yield the span of the name in each `name: value` line from `start` to the first empty line."""
    for line_index, line in enumerate(_LINE.finditer(payload, start)):
        if name := NAME.match(line[1]):
            yield line.start(), line.start() + name.end(1)
        elif line_index and not line[1]:
            return
