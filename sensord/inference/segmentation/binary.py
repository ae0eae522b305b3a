"""Segment binary messages: describe them to the typed model, and find the type key and the magic numbers."""

from collections.abc import Iterator

import numpy as np

from sensord.inference.encryption import classify_random_bodies
from sensord.inference.messages import Messages
from sensord.inference.profile import Framing
from sensord.inference.segmentation import tlv, type_key
from sensord.inference.segmentation.binary_features import compute_byte_features, find_strings
from sensord.inference.segmentation.binary_fields import propose_binary_fields
from sensord.inference.segmentation.field_model import ByteProbabilities, Evidence
from sensord.inference.segmentation.network import stack_features
from sensord.inference.segmentation.statistics import Groups
from sensord.inference.segmentation.trees import Trees

KEY_SIZES = 1, 2, 3, 4, 8, 12
MAX_COMPARED_KEYS = 4
MIN_KEY_SCORE = 0.05
NETWORK_KEY_WEIGHT = 0.2  # of the network's probability, which is added to the trees' score
TIE_RATIO = 0.9  # among candidates this close to the best score, the lowest offset is selected
MIN_MAGIC_FRACTION = 0.97


class BinarySegmenter:
    """`header_size` is that of the clear header before an encrypted body, if there is one."""

    def __init__(self, messages: Messages, framing: Framing | None, header_size: int | None) -> None:
        self._messages, self._header_size = messages, header_size
        self._length_span = range(framing.offset, framing.offset + framing.size) if framing else range(0)
        self._roles = tlv.assign_tlv_roles(messages)
        self._key_candidates = type_key.list_candidates(messages, self._roles, framing)
        self._key_features = type_key.compute_candidate_features(messages, self._key_candidates)

    def compute_evidence(self, messages: Messages, byte_range: slice) -> Evidence:
        """Return the evidence for `messages`, which are the bytes in `byte_range`."""
        is_string, roles, position = find_strings(messages), self._roles[byte_range], messages.position
        features = (
            *compute_byte_features(messages, is_string),
            *(roles == role for role in (tlv.TAG, tlv.LENGTH, tlv.VALUE, tlv.WITHIN)),
            (position >= self._length_span.start) & (position < self._length_span.stop),
            *self._key_features.take(position, 1, mode="clip"),
        )
        return Evidence(stack_features(features), propose_binary_fields(messages, is_string), messages.message_index)

    def fix_structure(self, starts: np.ndarray) -> None:
        """Add the parts of TLV records to `starts`, and make the length field and each encrypted body one field."""
        messages = self._messages
        starts |= (self._roles != tlv.OUTSIDE) & (self._roles != tlv.WITHIN)
        if self._header_size is not None:
            in_body = classify_random_bodies(messages, self._header_size)[messages.message_index]
            in_body &= messages.position >= self._header_size
            starts[in_body] = messages.position[in_body] == self._header_size
        if self._length_span:
            _make_field(starts, messages, self._length_span)

    def find_key_span(self, probabilities: ByteProbabilities, trees: Trees) -> range:
        """Return the offsets of the type key: the most probable field that contains the best candidate, if any."""
        messages, offsets = self._messages, self._key_candidates
        if not offsets:
            return range(0)
        scores = trees.score_rows(type_key.build_candidate_rows(messages, offsets, self._key_features))
        scores += NETWORK_KEY_WEIGHT * _compute_means_by_offset(messages, probabilities.type_key)[offsets]
        if self._header_size is not None:
            scores[np.array(offsets) >= self._header_size] = 0
        if scores.max() < MIN_KEY_SCORE:
            return range(0)
        boundary = np.append(_compute_means_by_offset(messages, probabilities.field_start), 1).clip(0.01, 0.99)
        prefixes = messages.select_messages(messages.sample_indices(512)).get_prefixes(offsets[-1] + max(KEY_SIZES))
        indices = np.sort(np.argsort(-scores, kind="stable")[:MAX_COMPARED_KEYS])
        fields = [self._find_key_field(offsets[index], boundary, prefixes) for index in indices]
        scores = scores[indices].clip(0) * np.array([fraction for _, fraction in fields])
        return fields[(scores >= TIE_RATIO * scores.max()).argmax()][0]

    def _find_key_field(self, offset: int, boundary: np.ndarray, prefixes: np.ndarray) -> tuple[range, float]:
        """Return the most probable field at `offset` that has few values, given each offset's `boundary` probability.

        Also return its probability relative to that of any field there, which is low for the high byte of a counter.
        """
        max_end = max(np.sort(self._messages.lengths)[len(self._messages) // 10], offset + 1)
        probabilities = {
            range(first, end): boundary[first] * boundary[end] * np.prod(1 - boundary[first + 1 : end])
            for size in KEY_SIZES
            for first in range(max(offset - size + 1, 0), offset + 1)
            if (end := first + size) <= max_end and not set(range(first, end)) & set(self._length_span)
        }
        spans = sorted(probabilities, key=probabilities.__getitem__, reverse=True)
        max_value_count = 2 * len(set(prefixes[:, offset].tolist())) + 2
        best = next(span for span in spans if len({row.tobytes() for row in prefixes[:, span]}) <= max_value_count)
        return best, probabilities[best] / probabilities[spans[0]]

    def mark_keywords(self, starts: np.ndarray, key_span: range) -> np.ndarray:
        """Make the type key and each magic number one field in `starts`.

        Return a mask of the first bytes of these and of two-byte record tags.
        """
        spans = [span for span in (*self._find_magic_spans(starts, key_span), key_span) if span]
        for span in spans:
            _make_field(starts, self._messages, span)
        is_tag = (self._roles == tlv.TAG) & (np.roll(self._roles, -2) == tlv.LENGTH)
        return is_tag | np.isin(self._messages.position, [span.start for span in spans])

    def _find_magic_spans(self, starts: np.ndarray, key_span: range) -> Iterator[range]:
        """Yield runs of constant non-zero bytes: one at offset 0, and any of 4 bytes."""
        messages = self._messages
        constant = Groups(messages.position).split_groups(messages.data).size >= MIN_MAGIC_FRACTION * len(messages)
        values = np.zeros(messages.lengths.max(), np.uint8)
        values[messages.position[constant]] = messages.data[constant]
        shared = (values > 0) & (_compute_means_by_offset(messages, self._roles != tlv.OUTSIDE) < 0.5)
        is_constant = np.bincount(messages.position, constant)[:4] > 0
        if len(is_constant) == 4 and is_constant.all() and values[3] >= 16 and values[2]:
            shared[:4] = True  # a 32-bit magic number with leading zeros
        shared[[*self._length_span, *key_span]] = False
        shared[self._header_size or len(shared) :] = False
        is_boundary = _compute_means_by_offset(messages, starts) > 0.5
        for first, end in np.flatnonzero(np.diff(shared, prepend=False, append=False)).reshape(-1, 2).tolist():
            while end - first > 2 and values[end - 1] < 16:  # a small number after a magic one is a version
                end -= 1
            if (first == 0 and end <= 8) or (end - first == 4 and is_boundary[first + 1 : end].sum() <= 1):
                yield range(first, end)


def _compute_means_by_offset(messages: Messages, values: np.ndarray) -> np.ndarray:
    return np.bincount(messages.position, values) / np.bincount(messages.position)


def _make_field(starts: np.ndarray, messages: Messages, span: range) -> None:
    inside = (messages.position >= span.start) & (messages.position <= span.stop)
    starts[inside] = (messages.position[inside] == span.start) | (messages.position[inside] == span.stop)
