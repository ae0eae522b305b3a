"""A channel as incidents and lessons store it. It is independent of any embedding, so it survives upgrades."""

from typing import Annotated

from msgspec import Meta, Struct

from sensord.detect.schema import Name

MAX_PATTERNS_PER_LESSON = 256


class Pattern(Struct, frozen=True, omit_defaults=True):
    """A channel's positive features and its hashed tokens, by name."""

    features: Annotated[dict[Name, Annotated[float, Meta(gt=0, le=1e20)]], Meta(max_length=512)]
    tokens: Annotated[dict[Name, Annotated[int, Meta(gt=0, lt=1 << 32)]], Meta(max_length=64)] = {}
    server_key: Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,16}\Z")] = ""  # only in a benign lesson; see CHANNEL


class LessonPatterns(Struct, frozen=True):
    id: Name
    label: Name
    patterns: Annotated[list[Pattern], Meta(max_length=MAX_PATTERNS_PER_LESSON)]
