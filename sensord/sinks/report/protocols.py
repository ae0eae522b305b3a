"""Render each learned protocol as a field map. Field values are omitted, because reports are shared."""

from collections.abc import Sequence

import htpy as h
from htpy import Node

from sensord.inference.profile import Field, MessageType, Profile
from sensord.sinks.report.components import render_section
from sensord.util.text import format_count

MAX_PROFILES, MAX_TYPES, MAX_FIELDS = 32, 8, 24
MAX_INCIDENT_TYPES = 4
_MIN_TYPE_COUNT = 3  # with fewer messages, every field of a type appears constant
_MAX_DRAWN_BYTES = 12  # a longer field is drawn with this width


def render_protocols_section(profiles: Sequence[Profile]) -> Node:
    if not profiles:
        return None
    shown = sorted(profiles, key=lambda profile: -profile.message_count)[:MAX_PROFILES]
    note = "Learned from this traffic. Sizes are in bytes; the whole profiles are beside this report."
    return render_section("protocols", "Unknown protocols", [_render_profile(profile) for profile in shown], note=note)


def render_field_map(profiles: Sequence[Profile], transport: str, port: int | None) -> Node:
    """Render the main types of the protocol that was learned on `port`, if any, for an incident."""
    for profile in profiles:
        if profile.transport == transport and port in profile.ports:
            types = [_render_message_type(message_type) for message_type in profile.types[:MAX_INCIDENT_TYPES]]
            return h.div(".protocol")[h.h3[f"Unknown protocol {profile.name}"], types]
    return None


def _render_profile(profile: Profile) -> Node:
    facts = (
        f"{profile.encoding} on {profile.transport} {', '.join(map(str, profile.ports))}; "
        f"{format_count(profile.message_count, 'message')} in {format_count(profile.flow_count, 'flow')}"
    )
    frequent_types = [message_type for message_type in profile.types if message_type.count >= _MIN_TYPE_COUNT]
    shown = frequent_types[:MAX_TYPES] or profile.types[:1]
    omitted_count = len(profile.types) - len(shown)
    return h.div(".card.item.protocol")[
        h.h3[profile.name, " ", h.small[facts]],
        [_render_message_type(message_type) for message_type in shown],
        omitted_count > 0 and h.small[f"and {format_count(omitted_count, 'rarer type')}"],
    ]


def _render_message_type(message_type: MessageType) -> Node:
    fields = [field for field in message_type.fields if field.size or field.max_seen_size]
    sender = (
        f"from the {'client' if message_type.to_server else 'server'}, {format_count(message_type.count, 'message')}"
    )
    more = len(fields) > MAX_FIELDS and h.span(".field")[f"+{len(fields) - MAX_FIELDS}"]
    return h.div(".message")[
        h.div[h.span(".address")[message_type.name], " ", h.small[sender]],
        h.div(".fields")[[_render_field(field) for field in fields[:MAX_FIELDS]], more],
    ]


def _render_field(field: Field) -> Node:
    kind = "keyword" if field.keyword else field.kind
    style = f"--bytes:{min(field.size or field.max_seen_size, _MAX_DRAWN_BYTES)}"
    size = str(field.size or f"≤{field.max_seen_size}")
    title = field.name if field.confidence is None else f"{field.name}, confidence {field.confidence:.0%}"
    return h.span(class_=f"field {kind}", style=style, title=title)[kind, " ", h.b[size]]
