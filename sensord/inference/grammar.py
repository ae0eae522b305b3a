"""Compile profiles to tables, and validate messages against them. `validation.ProfileValidator` is the interface."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from sensord.inference.framing import read_frame_length, read_integer
from sensord.inference.profile import Field, Profile
from sensord.jit import Array, Record, jit_helper, kernel

MIN_STRICT_TYPE_COUNT = 20  # a rarer type may have layouts that were not sampled


class ViolationType(IntEnum):
    NONE = 0
    INVALID_LENGTH = 1
    UNSEEN_TYPE = 2
    OVERLONG_FIELD = 3
    WRONG_KEYWORD = 4
    TRUNCATED = 5


def _make_integer_fields(names: str) -> list[tuple[str, str]]:
    return [(name, "i8") for name in names.split()]


# `type` and `field` are indices in the profile, or -1. `found` and `expected` are sizes in bytes. An `unfinished`
# message could become valid with more bytes.
VALIDATION_RESULT = np.dtype(
    _make_integer_fields("found expected")
    + [(name, "i2") for name in ("violation_type", "type", "field", "keywords", "unfinished")],
    align=True,
)
_BYTE_SET = "u1", 256
_PROTOCOL = np.dtype(
    [
        *_make_integer_fields("first end is_text is_closed line_end offset size little adjustment"),
        ("separators", *_BYTE_SET),
    ]
)
_TYPE = np.dtype(_make_integer_fields("key key_size key_position to_server first end strict rigid"))
_FIELD = np.dtype(
    [
        *_make_integer_fields(
            "size is_length_prefixed trailer_size little limit keyword keyword_size is_terminated length_target"
        ),
        ("terminators", *_BYTE_SET),
    ]
)


class Grammar(NamedTuple):
    """`first` and `end` give a protocol's range of types, and a type's range of fields."""

    protocols: np.ndarray
    types: np.ndarray
    fields: np.ndarray
    literals: np.ndarray  # the bytes of all keys and keywords


def compile_grammar(profiles: Sequence[Profile]) -> Grammar:
    literals = bytearray()
    protocols: list[tuple[object, ...]] = []
    types: list[tuple[object, ...]] = []
    fields: list[tuple[object, ...]] = []

    def add_literal(hexadecimal: str) -> tuple[int, int]:
        literals.extend(bytes.fromhex(hexadecimal))
        return len(literals) - len(hexadecimal) // 2, len(hexadecimal) // 2

    def make_field_row(field: Field) -> tuple[object, ...]:
        limit = 1 << 62 if field.limit is None else field.limit
        extent = field.size, field.is_length_prefixed, field.trailer_size, field.endian == "little", limit
        return (
            *extent,
            *add_literal(field.keyword),
            bool(field.terminators),
            field.length_target,
            _make_byte_set(field.terminators),
        )

    for profile in profiles:
        rule = profile.framing
        framing = (rule.offset, rule.size, rule.endian == "little", rule.adjustment) if rule else (0, 0, 0, 0)
        line_end = int(profile.line_end[-2:] or "-1", 16)
        syntax = (
            profile.encoding == "text",
            profile.is_closed,
            line_end,
            *framing,
            _make_byte_set([*profile.separators, *b"\r\n"]),
        )
        protocols.append((len(types), len(types) + len(profile.types), *syntax))
        for message_type in profile.types:
            span = len(fields), len(fields) + len(message_type.fields)
            undelimited_fields = [
                field
                for field in message_type.fields
                if field.max_seen_size and not (field.is_length_prefixed or field.terminators)
            ]
            strictness = (
                message_type.count >= MIN_STRICT_TYPE_COUNT,
                not undelimited_fields,
            )  # with an undelimited field, shorter messages may be valid
            types.append(
                (*add_literal(message_type.key), message_type.key_position, message_type.to_server, *span, *strictness)
            )
            fields += map(make_field_row, message_type.fields)
    return Grammar(
        np.array(protocols, _PROTOCOL),
        np.array(types, _TYPE),
        np.array(fields, _FIELD),
        np.frombuffer(literals, np.uint8),
    )


def _make_byte_set(values: list[int]) -> np.ndarray:
    members = np.zeros(256, bool)
    members[values] = True
    return members


@jit_helper(boundscheck=True)
def _matches_literal(message: Array, start: int, literals: Array, literal_offset: int, size: int) -> bool:
    if start + size > len(message):
        return False
    for index in range(size):  # noqa: SIM110
        if message[start + index] != literals[literal_offset + index]:
            return False
    return True


@jit_helper(boundscheck=True)
def _has_key(message: Array, message_type: Record, protocol: Record, grammar: Grammar) -> bool:
    separators = protocol.separators
    if not protocol.is_text:
        return _matches_literal(
            message, message_type.key_position, grammar.literals, message_type.key, message_type.key_size
        )
    word_index = 0
    for start in range(len(message)):
        if not separators[message[start]] and (start == 0 or separators[message[start - 1]]):
            if word_index == message_type.key_position:
                end = start + message_type.key_size
                word_continues = end < len(message) and (
                    48 <= message[end] <= 57 or 97 <= message[end] | 32 <= 122 or message[end] == 95
                )
                return not word_continues and _matches_literal(
                    message, start, grammar.literals, message_type.key, message_type.key_size
                )
            word_index += 1
    return False


@jit_helper(boundscheck=True)
def _find_type(message: Array, to_server: bool, protocol: Record, grammar: Grammar) -> int:
    """Return the index of the type with the message's key, preferring its direction; else the keyless type or -1."""
    best, best_rank = -1, 0
    for index in range(protocol.first, protocol.end):
        message_type = grammar.types[index]
        rank = 2 * (message_type.key_size > 0) + (message_type.to_server == to_server)
        if rank > best_rank and (message_type.key_size == 0 or _has_key(message, message_type, protocol, grammar)):
            best, best_rank = index, rank
            if rank == 3:
                break
    return best


@jit_helper(boundscheck=True)
def _validate_fields(message: Array, message_type: Record, grammar: Grammar, result: Record) -> int:
    cursor = value = declared_size = target_field_index = 0
    length_field_index = -1  # the last field that gave a size
    for index in range(message_type.first, message_type.end):
        field, remaining = grammar.fields[index], len(message) - cursor
        size = field.size
        if field.is_length_prefixed:
            size = value
        elif field.is_terminated:
            while size < remaining and not field.terminators[message[cursor + size]]:
                size += 1
        elif not size:
            size = max(remaining - field.trailer_size, 0)
        result.field, result.found, result.expected = index - message_type.first, remaining, size
        if field.is_length_prefixed:
            declared_size, length_field_index = size, index - message_type.first - 1
        is_size_invalid = size > remaining or (size > 0 and field.limit == 0)
        if (
            is_size_invalid
            and length_field_index >= 0
            and not target_field_index
            and (field.is_length_prefixed or message_type.rigid)
        ):
            result.field, result.expected = length_field_index, declared_size
            result.found = declared_size + (remaining - size if size > remaining else size)
            return ViolationType.INVALID_LENGTH.value
        if size > remaining:
            return ViolationType.TRUNCATED.value if message_type.rigid else ViolationType.NONE.value
        if target_field_index and index - message_type.first == target_field_index and size != declared_size:
            result.field, result.found, result.expected = length_field_index, size, declared_size
            return ViolationType.INVALID_LENGTH.value
        if size > field.limit:
            result.found, result.expected = size, field.limit
            return ViolationType.OVERLONG_FIELD.value
        if not _matches_literal(message, cursor, grammar.literals, field.keyword, field.keyword_size):
            return ViolationType.WRONG_KEYWORD.value
        result.keywords += field.keyword_size > 0
        value = read_integer(message, cursor, min(size, 4), field.little == 1)
        if field.length_target:
            declared_size, target_field_index, length_field_index = 0, field.length_target, index - message_type.first
            for digit in message[cursor : cursor + min(size, 15)]:
                declared_size = 10 * declared_size + (digit & 15)
        cursor += size
    result.field = -1
    return ViolationType.NONE.value


@jit_helper
def _read_frame_length(payload: Array, start: int, protocol: Record) -> int:
    return read_frame_length(payload, start, protocol.offset, protocol.size, protocol.little == 1, protocol.adjustment)


@jit_helper
def _validate_framing(payload: Array, protocol: Record, result: Record) -> None:
    """Record a violation in `result` unless the declared frame lengths add up to the length of `payload`."""
    offset = 0
    while offset < len(payload):
        length = _read_frame_length(payload, offset, protocol)
        if length < protocol.offset + protocol.size:
            break
        offset += length
    if offset != len(payload):
        result.violation_type, result.unfinished = ViolationType.INVALID_LENGTH.value, offset > len(payload)
        result.found, result.expected = len(payload), _read_frame_length(payload, 0, protocol)


@jit_helper(boundscheck=True)
def _validate_first_message(payload: Array, to_server: bool, protocol: Record, grammar: Grammar, result: Record) -> int:
    """Validate the first message in `payload`, and return its length."""
    length = len(payload)
    result.type = result.field = -1
    result.found = result.expected = result.keywords = 0
    if protocol.size:
        length = _read_frame_length(payload, 0, protocol)
    elif protocol.line_end >= 0:
        length = 1
        while length < len(payload) and payload[length - 1] != protocol.line_end:
            length += 1
    index = _find_type(payload[:length], to_server, protocol, grammar)
    if index < 0:
        result.violation_type = ViolationType.UNSEEN_TYPE.value if protocol.is_closed else ViolationType.NONE.value
    else:
        message_type, result.type = grammar.types[index], index - protocol.first
        violation_type = _validate_fields(payload[:length], message_type, grammar, result)
        is_enforced = message_type.strict and message_type.to_server == to_server
        result.violation_type = violation_type if is_enforced else ViolationType.NONE.value
    if protocol.line_end >= 0:
        result.unfinished = payload[length - 1] != protocol.line_end
    else:
        result.unfinished = not protocol.size and result.expected > result.found
    return length


@kernel(boundscheck=True)
def validate_payloads(
    data: Array, offsets: Array, to_server: Array, profile_indices: Array, grammar: Grammar, results: Array
) -> None:
    """Fill `results` (VALIDATION_RESULT [n]) with each payload's first violation, or its last message's result.

    `data` is uint8, `offsets` is int64 [n + 1], `to_server` is bool [n] and `profile_indices` is int64 [n].
    """
    for index in range(len(results)):
        payload, result = data[offsets[index] : offsets[index + 1]], results[index]
        protocol, offset = grammar.protocols[profile_indices[index]], 0
        result.type = result.field = -1
        if protocol.size:
            _validate_framing(payload, protocol, result)
        while offset < len(payload) and not result.violation_type:
            offset += _validate_first_message(payload[offset:], to_server[index], protocol, grammar, result)
