"""Format a learned protocol for the terminal: its message types, and coloured hex dumps of examples."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
from msgspec import UNSET
from rich.text import Text

from sensord.inference.profile import Field, MessageType, Profile
from sensord.inference.segmentation.learner import LearningResult
from sensord.inference.signature.patterns import is_portable
from sensord.util.text import format_count

MAX_TYPES, MAX_EXAMPLES, MAX_DUMP_BYTES, MAX_KEYWORDS = 12, 2, 96, 24
BYTES_PER_ROW = 16
COLOURS = "cyan", "yellow", "green", "magenta"


def format_protocol(learned: LearningResult) -> Iterator[Text]:
    profile = learned.profile
    location = f" on {profile.transport} {', '.join(map(str, profile.ports))}" if profile.transport else ""
    counts = f"{profile.message_count:,} messages in {profile.flow_count:,} flows, {len(profile.types)} types"
    yield Text.assemble((profile.name, "bold"), f": {profile.encoding}{location}; {counts}")
    if profile.header_size is not UNSET:
        yield Text(f"a clear header of {profile.header_size} bytes precedes an encrypted or compressed body")
    yield Text(describe_signature(profile))
    words = (word.text if profile.encoding == "text" else word.hex for word in profile.keywords[:MAX_KEYWORDS])
    yield Text(f"keywords: {' '.join(words) or 'none'}")
    if profile.conversation:
        yield Text(f"usual order: {' > '.join(profile.conversation.typical_order)}")
    for index, message_type in enumerate(profile.types[:MAX_TYPES]):
        yield Text()
        yield from _format_message_type(index, message_type)
        for frame in np.flatnonzero(learned.frame_types == index)[:MAX_EXAMPLES]:
            yield from _format_hex_dump(learned, frame)
    if len(profile.types) > MAX_TYPES:
        yield Text(f"\n{len(profile.types) - MAX_TYPES} rarer types are in the profile")


def describe_signature(profile: Profile) -> str:
    """Return the results of the profile's signature on conversations that it was not learned from."""
    if (signature := profile.signature) is UNSET:
        return "signature: derived from the message types, and not checked; run `protocols infer` again to check it"
    if not signature.patterns:
        return "signature: none, since no magic number, keyword or length field is common to the conversations"
    held_out = (
        f"{signature.held_out_match_count:,} of {format_count(signature.held_out_count, 'held-out conversation')}"
        if signature.held_out_count
        else "the only conversation (none could be held out)"
    )
    others = f", and none of {signature.other_count:,} of known protocols" if signature.other_count else ""
    port = "" if all(map(is_portable, signature.patterns)) else "; it needs a port"
    return f"signature: {format_count(len(signature.patterns), 'pattern')}, matching {held_out}{others}{port}"


def _format_message_type(index: int, message_type: MessageType) -> Iterator[Text]:
    sender = "client" if message_type.to_server else "server"
    yield Text.assemble(
        (f"type {index + 1}: {message_type.name}", "bold"), f", from the {sender}, {message_type.count:,} messages"
    )
    yield Text(
        "  " + " ".join(_format_field(field) for field in message_type.fields if field.size or field.max_seen_size),
        "dim",
    )


def _format_field(field: Field) -> str:
    confidence = "" if field.confidence is None else f":{field.confidence:.0%}"
    return f"{field.name}[{field.size or f'..{field.max_seen_size}'}]{confidence}"


def _format_hex_dump(learned: LearningResult, frame: int) -> Iterator[Text]:
    """Yield a hex dump in which fields alternate in colour, keywords are in reverse video and `|` marks boundaries."""
    start, end = learned.frames.offsets[frame : frame + 2]
    colours, style = cycle(COLOURS), ""
    for row in range(start, min(end, start + MAX_DUMP_BYTES), BYTES_PER_ROW):
        digits, characters = Text(f"  {row - start:04x} "), Text()
        for offset in range(row, min(row + BYTES_PER_ROW, end)):
            is_field_start, byte = learned.masks.starts[offset], learned.frames.data[offset]
            if is_field_start:
                style = next(colours) + (" reverse" if learned.masks.keywords[offset] else "")
            digits.append("|" if is_field_start else " ", "dim").append(f"{byte:02x}", style)
            characters.append(chr(byte) if 32 <= byte < 127 else ".", style)
        digits.pad_right(9 + 3 * BYTES_PER_ROW - len(digits))
        yield digits + characters
    if end - start > MAX_DUMP_BYTES:
        yield Text(f"  ...  {end - start - MAX_DUMP_BYTES} more bytes", "dim")
