"""Derive a layout, a list of fields that parses every message of one type, from the messages' boundaries.

A cursor advances through all messages together. Each step applies the first rule that matches all of them: a
length-prefixed field, a terminated string, a fixed-size field, or the remaining bytes.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from sensord.inference.framing import INTEGER_FORMATS, decode_integers
from sensord.inference.messages import Messages, gather_spans
from sensord.inference.profile import Endian, Field, FieldKind, Framing
from sensord.inference.segmentation.statistics import (
    compute_column_entropies,
    compute_entropy,
    count_run_suffix,
    is_printable,
)

MAX_FIELDS = 48
MIN_MESSAGES_FOR_LIMITS = 20  # with fewer messages, field sizes get no limit
MAX_TRAILER_BYTES = 4  # such as a checksum
CONFIDENCE_PRIOR_COUNT = 1
ENDIANS: tuple[Endian, ...] = ("big", "little")


class BoundaryMasks(NamedTuple):
    """Arrays with one element for each byte of the messages."""

    starts: np.ndarray  # a field starts here
    keywords: np.ndarray  # a keyword starts here
    probabilities: np.ndarray  # that a field starts here


class _LayoutBuilder:
    def __init__(self, messages: Messages, masks: BoundaryMasks, framing: Framing | None, is_text: bool) -> None:
        self.messages, self.framing, self.is_text = messages, framing, is_text
        self.end = messages.offsets[1:]
        self._move_cursor(messages.offsets[:-1])
        self.flow_order = np.argsort(messages.flow, kind="stable")
        self.starts, self.keywords = np.append(masks.starts, True), masks.keywords
        first = messages.position == 0
        self.field_size = np.append(count_run_suffix(~masks.starts, first)[1:], 0) + 1
        self.string_size = count_run_suffix(is_printable(messages.data), first)
        self.probabilities = np.append(np.where(first, 1, masks.probabilities), 1)
        self.fields: list[Field] = []
        self.decimal_fields: list[tuple[Field, np.ndarray]] = []  # candidates for decimal lengths

    def _move_cursor(self, cursor: np.ndarray) -> None:
        self.cursor, self.remaining, self.offset = cursor, self.end - cursor, cursor - self.messages.offsets[:-1]
        self.min_remaining, self.min_offset = int(self.remaining.min()), int(self.offset.min())
        self.has_equal_remaining = self.remaining.max() == self.min_remaining

    def build_fields(self) -> list[Field]:
        while self.min_remaining > 0 and len(self.fields) < MAX_FIELDS:
            if not (
                self._try_text_field()
                if self.is_text
                else self._try_length_prefixed_field() or self._try_terminated_field() or self._try_fixed_field()
            ):
                break
        self._add_final_fields()
        return self.fields

    def _read_columns(self, size: int, lookahead: int = 0) -> np.ndarray:
        return self.messages.data[self.cursor[:, None] + lookahead + np.arange(size)].astype(np.int64)

    def _is_at_length_field(self) -> bool:
        return self.framing is not None and self.min_offset == self.framing.offset == self.offset.max()

    def _try_fixed_field(self) -> bool:
        """Add a field that has the same size in most messages. Return whether one was found."""
        for max_size in 8, 256:  # most fields are short
            ends = self.cursor[:, None] + np.arange(1, min(self.min_remaining, max_size) + 1)
            if (is_end := 2 * self.starts[ends].sum(0) >= len(ends)).any():
                break
        else:
            return False
        size = int(is_end.argmax()) + 1
        size = next((shorter for shorter in range(1, min(size, 8)) if self._find_length_prefix(shorter)), size)
        self._add_fixed_field(size)
        return True

    def _add_fixed_field(self, size: int, kind: FieldKind | None = None, endian: Endian | None = None) -> None:
        columns = self._read_columns(size)
        if self.framing and self._is_at_length_field():
            kind, endian = "length", self.framing.endian
        if not kind and (columns == columns[0]).all():
            kind, endian = "constant", "big"
        endian = endian or min(ENDIANS, key=lambda order: np.ptp(decode_integers(columns[:, :7], order)))
        field = Field("field", kind or self._classify_field(columns, endian), size, endian=endian)
        if field.kind == "constant" and self.keywords[self.cursor].any() and size < 256:
            field.keyword = columns[0].astype(np.uint8).tobytes().hex()
        self._append_field(field, size)

    def _append_field(self, field: Field, sizes: np.ndarray | int) -> None:
        """Append `field` with its confidence, which shrinks for a type with few messages, and advance the cursor."""
        if field.size or field.max_seen_size:
            total = (self.probabilities[self.cursor] * self.probabilities[self.cursor + sizes]).sum()
            field.confidence = round(float(total) / (len(self.cursor) + CONFIDENCE_PRIOR_COUNT), 2)
        self.fields.append(field)
        self._move_cursor(self.cursor + sizes)

    def _classify_field(self, columns: np.ndarray, endian: Endian) -> FieldKind:
        count, size = columns.shape
        if size >= 4 and (is_printable(columns) | (columns == 0)).all() and is_printable(columns[:, :2]).all():
            return "string"
        if size <= 8:
            values = decode_integers(columns[:, :7] if endian == "little" else columns[:, -7:], endian)
            if np.ptp(self.remaining - values) == 0:
                return "length"
            steps = np.diff(values[self.flow_order])[np.diff(self.messages.flow[self.flow_order]) == 0]
            if len(steps) >= 4 and ((steps > 0) & (steps <= 64)).mean() >= 0.75:
                return "counter"
            if len(set(values.tolist())) <= min(16, count / 4):
                return "enum"
        if compute_column_entropies(columns[:, :16]).mean() >= 0.8 * np.log2(min(count, 256)):
            return "random"
        return "integer" if size in (1, 2, 3, 4, 8) else "bytes"

    def _find_length_prefix(self, lookahead: int) -> tuple[int, Endian, np.ndarray] | None:
        """Return the width, byte order and values of an integer that is the size of the following field."""
        framing_end = self.framing.offset + self.framing.size if self.framing else 0
        max_size = min(self.min_remaining - lookahead, 4)
        if max_size < 1 or self.min_offset + lookahead < framing_end or self.has_equal_remaining:
            return None
        columns, remaining = self._read_columns(max_size, lookahead), self.remaining - lookahead
        if (columns == columns[0]).all():
            return None
        for size, endian in reversed(INTEGER_FORMATS):
            if size > max_size:
                continue
            values = decode_integers(columns[:, :size], endian)
            after = remaining - size - values
            if after.min() < 0 or len(set(values.tolist())) < 3:
                continue
            strings = self.string_size[np.minimum(self.cursor + lookahead + size, len(self.string_size) - 1)]
            fills_message = after.min() == after.max() <= MAX_TRAILER_BYTES
            fits_string = (strings >= values).all() and (np.ptp(after) == 0 or (strings == values).mean() > 0.4)
            if fills_message or fits_string:
                return size, endian, values
        return None

    def _try_length_prefixed_field(self) -> bool:
        found = self._find_length_prefix(0)
        if found:
            size, endian, sizes = found
            self._add_fixed_field(size, "length", endian)
            self._add_variable_field(sizes, is_length_prefixed=True)
        return bool(found)

    def _try_terminated_field(self) -> bool:
        """Add a variable-size string with a common terminator. Return whether one was found."""
        sizes = self.string_size[self.cursor]
        if not 1 <= sizes.min() < sizes.max() or sizes.mean() < 3 or (sizes >= self.remaining).any():
            return False
        terminators = set(self.messages.data[self.cursor + sizes].tolist())
        if len(terminators) > 1 or (self.has_equal_remaining and terminators == {0}):  # or else padded to one size
            return False
        self._add_variable_field(sizes, terminators=list(terminators))
        self._add_fixed_field(1)
        return True

    def _try_text_field(self) -> bool:
        """Add a keyword, a separator or a value up to the next separator. Return whether one was found."""
        sizes = self.field_size[self.cursor]
        content = gather_spans(self.messages.data, self.cursor, sizes)[0]
        constant = np.ptp(sizes) == 0 and np.ptp(content.reshape(len(sizes), -1), 0).max() == 0
        if constant and (self.keywords[self.cursor].any() or not any(chr(b).isalnum() for b in content[: sizes[0]])):
            self._add_fixed_field(int(sizes[0]))
            return True
        if (sizes >= self.remaining).any():
            return False
        terminators = set(self.messages.data[self.cursor + sizes].tolist())
        if terminators & set(content.tolist()) or any(chr(byte).isalnum() for byte in terminators):
            return False
        self._add_variable_field(sizes, terminators=sorted(terminators | set(b"\r\n")))
        return True

    def _add_final_fields(self) -> None:
        """Add a field for the remaining bytes, which may be empty, and a fixed-size trailer if there is one."""
        last = np.flatnonzero(self.starts[:-1])
        sizes = self.end - last[np.searchsorted(last, self.end) - 1]
        trailer_size, count = Counter(sizes.tolist()).most_common(1)[0]
        has_trailer = count >= 0.9 * len(sizes) and trailer_size <= min(MAX_TRAILER_BYTES, self.min_remaining)
        if not has_trailer:
            trailer_size = 0
        self._add_variable_field(self.remaining - trailer_size, trailer_size=trailer_size)
        if has_trailer:
            self._add_fixed_field(trailer_size)

    def _add_variable_field(
        self,
        sizes: np.ndarray,
        is_length_prefixed: bool = False,
        terminators: list[int] | None = None,
        trailer_size: int = 0,
    ) -> None:
        content = gather_spans(self.messages.data, self.cursor, sizes)[0]
        kind: FieldKind = "bytes"
        if len(content) and (self.is_text or is_printable(content).mean() > 0.9):
            kind = "integer" if self.is_text and content.tobytes().isdigit() else "string"
        elif len(content) and compute_entropy(content) >= 0.9 * np.log2(min(len(content), 256)):
            kind = "random"
        field = Field(
            "field",
            kind,
            is_length_prefixed=is_length_prefixed,
            terminators=terminators or [],
            trailer_size=trailer_size,
            max_seen_size=int(sizes.max()),
        )
        is_opaque = kind in ("bytes", "random") and field.max_seen_size  # such as query results, of any size
        if len(sizes) >= MIN_MESSAGES_FOR_LIMITS and not is_opaque:
            median_size = int(np.sort(sizes)[len(sizes) // 2])
            accounted_for = not field.max_seen_size and any(earlier.is_length_prefixed for earlier in self.fields)
            field.limit = (
                0
                if accounted_for
                else field.max_seen_size + max(2 * (field.max_seen_size - median_size), field.max_seen_size // 2, 4)
            )
        for number, values in self.decimal_fields:
            if np.ptp(sizes) >= 2 and np.array_equal(values, sizes):
                number.kind, number.length_target = "length", len(self.fields)
        if kind == "integer" and sizes.min() > 0 and sizes.max() < 10:
            self.decimal_fields.append(
                (field, np.array([int(digits.tobytes()) for digits in np.split(content, np.cumsum(sizes)[:-1])]))
            )
        self._append_field(field, sizes)


def find_layout(messages: Messages, masks: BoundaryMasks, framing: Framing | None, is_text: bool) -> list[Field]:
    fields = _LayoutBuilder(messages, masks, framing, is_text).build_fields()
    name_counts: Counter[str] = Counter()
    for field in fields:
        stem: str = field.kind
        if field.keyword:
            stem = "keyword"
        elif is_text and field.kind == "constant":
            stem = "separator"
        stem = stem if field.size or field.max_seen_size else "excess"
        name_counts[stem] += 1
        field.name = f"{stem}_{name_counts[stem]}"
    return fields
