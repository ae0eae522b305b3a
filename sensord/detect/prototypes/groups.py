"""Groups of unlabelled findings: each is a prototype with a name."""

import hashlib
from typing import Annotated

from msgspec import Meta

from sensord.detect.patterns import Pattern
from sensord.detect.prototypes.descriptors import FLAG_NAMES, Descriptors
from sensord.detect.prototypes.embedding import Embedding

GROUP_TAU = 0.6
MAX_GROUPS = 512  # beyond this, the least recently matched is dropped
_NAMING_TOKENS = "request_form", "user_agent", "header_order", "client_hello", "client_keyword"

type StoredGroups = Annotated[
    dict[Annotated[str, Meta(pattern=r"\Aunknown-[0-9a-f]{6}\Z")], Pattern], Meta(max_length=MAX_GROUPS)
]


def _compute_name(pattern: Pattern) -> str:
    """Hash what differs least between runs of one program, so that other sensors tend to choose the same name."""
    tokens = [pattern.tokens.get(name, 0) for name in _NAMING_TOKENS]
    traits = [] if any(tokens) else [pattern.tokens.get("port"), *sorted(pattern.features.keys() & FLAG_NAMES)]
    return f"unknown-{hashlib.sha256(repr((tokens, traits)).encode()).hexdigest()[:6]}"


class FindingGroups:
    def __init__(self, embedding: Embedding, patterns: StoredGroups) -> None:
        self._embedding, self.patterns = embedding, dict(patterns)  # the least recently matched first
        self._embed_prototypes()

    def _embed_prototypes(self) -> None:
        self._names = [*self.patterns]
        self._vectors = self._embedding.embed_channels(Descriptors.from_patterns([*self.patterns.values()]))

    def assign_group(self, descriptors: Descriptors) -> str:
        """Return the name of the group of the one row of `descriptors`, which opens a group below GROUP_TAU."""
        (similarities,) = self._embedding.embed_channels(descriptors).compute_similarities(self._vectors)
        pattern = descriptors.to_pattern(0)
        is_similar = similarities.max(initial=0) >= GROUP_TAU
        name = self._names[similarities.argmax()] if is_similar else _compute_name(pattern)
        is_new = name not in self.patterns
        self.patterns[name] = self.patterns.pop(name, pattern)
        if len(self.patterns) > MAX_GROUPS:
            del self.patterns[next(iter(self.patterns))]
        if is_new:
            self._embed_prototypes()
        return name
