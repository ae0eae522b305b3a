"""Learn a profile from the messages of one protocol, and segment each message into fields."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import UNSET

from sensord.errors import SensordError
from sensord.inference import text_detection
from sensord.inference.encryption import find_header_size
from sensord.inference.framing import find_frames, find_framing, split_frames
from sensord.inference.hsmm import Hsmm
from sensord.inference.messages import MIN_MESSAGES, Messages, gather_spans
from sensord.inference.profile import Framing, Keyword, MessageType, Profile, escape_bytes
from sensord.inference.segmentation import text
from sensord.inference.segmentation.binary import BinarySegmenter
from sensord.inference.segmentation.conversation import learn_conversation
from sensord.inference.segmentation.field_model import (
    ByteProbabilities,
    FieldModel,
    FieldModels,
    compute_probabilities,
    load_bundled_models,
)
from sensord.inference.segmentation.layout import BoundaryMasks, find_layout
from sensord.inference.segmentation.statistics import split_chunks
from sensord.inference.validation import SCORED_BYTES, ProfileValidator

MAX_TYPES = 128
MAX_KEYWORDS = 256
TRAINING_BYTES = 4000  # the sample that EM fits the protocol's own HsMM to
STATISTICS_BYTES = 1 << 18  # features are statistics of at most this many consecutive bytes
MIN_BOUNDARY_PROBABILITY = 0.4  # F1 peaks below 0.5
LAYOUT_MESSAGES = 5000
MIN_KEYWORD_COUNT = 3  # a rarer word may be a value, which a profile must not contain


class TooFewMessagesError(SensordError):
    def __init__(self, count: int) -> None:
        super().__init__(f"too few messages to learn from: {count}, and at least {MIN_MESSAGES} are needed")
        self.count = count


class SegmentedMessage(NamedTuple):
    boundaries: list[int]
    keywords: list[list[int]]
    type: str


@dataclass
class LearningResult:
    profile: Profile
    messages: Messages  # the input
    frames: Messages  # the same bytes, with coalesced messages split
    masks: BoundaryMasks
    keyword_spans: np.ndarray
    frame_types: np.ndarray  # indices of the profile's types, or -1
    frame_names: list[str]

    def iter_segmented_messages(self) -> Iterator[SegmentedMessage]:
        """Yield the boundaries and keywords of each input message, with the type of its first frame."""
        offsets, spans = self.messages.offsets, self.keyword_spans
        boundaries = np.flatnonzero(self.masks.starts)
        boundary_offsets, span_offsets = np.searchsorted(boundaries, offsets), np.searchsorted(spans[:, 0], offsets)
        for index, frame in enumerate(np.searchsorted(self.frames.offsets, offsets[:-1]).tolist()):
            yield SegmentedMessage(
                (boundaries[boundary_offsets[index] + 1 : boundary_offsets[index + 1]] - offsets[index]).tolist(),
                (spans[span_offsets[index] : span_offsets[index + 1]] - offsets[index]).tolist(),
                self.frame_names[frame] if self.messages.lengths[index] else "",
            )

    def add_conversation(self) -> None:
        """Learn the order of message types. This step is separate because it needs the extra `order`."""
        typed = self.frame_types >= 0
        names = [
            f"{'client' if message_type.to_server else 'server'} {message_type.name}"
            for message_type in self.profile.types
        ]
        self.profile.conversation = learn_conversation(self.frame_types[typed], self.frames.flow[typed], names)


def learn_profile(messages: Messages, name: str = "protocol", models: FieldModels | None = None) -> LearningResult:
    models = models or load_bundled_models()
    split_messages, is_text, framing, line_end = split_into_frames(messages)
    header_size = None if is_text else find_header_size(split_messages, framing)
    if is_text:
        vocabulary = text.TextVocabulary(split_messages)
        probabilities, starts = segment_messages(split_messages, vocabulary, models.text)
        key_positions, keys, separators = vocabulary.key_positions, vocabulary.keys, vocabulary.separators
        vocabulary.fix_structure(split_messages, starts)
        is_keyword = vocabulary.mark_keywords(starts)
        names = [escape_bytes(key) or "other" for key in keys]
    else:
        segmenter = BinarySegmenter(split_messages, framing, header_size)
        probabilities, starts = segment_messages(split_messages, segmenter, models.binary)
        segmenter.fix_structure(starts)
        span = segmenter.find_key_span(probabilities, models.type_key)
        key_positions, separators = np.full(len(split_messages), span.start), b""
        keys = [payload[span.start : span.stop] * (len(payload) >= span.stop) for payload in split_messages.payloads]
        is_keyword = segmenter.mark_keywords(starts, span)
        names = [f"0x{key.hex()}" if key else "other" for key in keys]

    edges = np.append(np.flatnonzero(starts), len(starts))
    spans = np.column_stack([edges[:-1], edges[1:]])[is_keyword[starts]]
    masks = BoundaryMasks(starts, is_keyword & starts, probabilities.field_start)
    types, frame_types = _build_message_types(split_messages, masks, framing, is_text, key_positions, keys, names)
    profile = Profile(
        name=name,
        encoding="text" if is_text else "binary",
        message_count=len(split_messages),
        flow_count=len(set(split_messages.flow.tolist())),
        coverage=0,
        framing=framing,
        line_end=line_end.hex(),
        separators=list(separators),
        is_closed=_is_closed(keys, split_messages.flow.tolist()),
        header_size=UNSET if header_size is None else header_size,
        keywords=_count_keywords(split_messages, spans),
        types=types,
        hsmm=_fit_hsmm(split_messages, starts).to_stored(),
    )
    profile.coverage = round(
        float((ProfileValidator(profile).validate_payloads(split_messages)["violation_type"] == 0).mean()), 4
    )
    return LearningResult(profile, messages, split_messages, masks, spans, frame_types, names)


def split_into_frames(messages: Messages) -> tuple[Messages, bool, Framing | None, bytes]:
    """Split coalesced messages. Also return whether they are text, and the length field or line end that split them."""
    non_empty = messages.select_messages(np.flatnonzero(messages.lengths))
    if not len(non_empty):
        raise TooFewMessagesError(0)
    is_text = text_detection.is_text(non_empty)
    framing = None if is_text else find_framing(non_empty)
    line_end = text_detection.find_line_end(non_empty) if is_text else b""
    frames = split_frames(non_empty, framing, line_end)[0]
    if len(frames) < MIN_MESSAGES:
        raise TooFewMessagesError(len(frames))
    return frames, is_text, framing, line_end


def segment_messages(
    messages: Messages, describer: text.TextVocabulary | BinarySegmenter, model: FieldModel
) -> tuple[ByteProbabilities, np.ndarray]:
    """Run the typed model. Return its probabilities, and a mask of the bytes that start a field."""
    parts = [
        compute_probabilities(model, chunk, describer.compute_evidence(chunk, byte_range))
        for chunk, byte_range in split_chunks(messages, STATISTICS_BYTES)
    ]
    probabilities = ByteProbabilities(*np.hstack(parts))
    return probabilities, (probabilities.field_start > MIN_BOUNDARY_PROBABILITY) | (messages.position == 0)


def _fit_hsmm(messages: Messages, starts: np.ndarray) -> Hsmm:
    """Fit the protocol's own HsMM, whose likelihood is a feature of flows, with `starts` as odds on its boundaries."""
    indices = messages.sample_indices(max(20, int(TRAINING_BYTES / min(messages.lengths.mean(), SCORED_BYTES))))
    sample = messages.select_messages(indices, max_length=SCORED_BYTES)
    return Hsmm.fit(sample, np.where(gather_spans(starts, messages.offsets[indices], sample.lengths)[0], 50, 0.02))


def _build_message_types(
    messages: Messages,
    masks: BoundaryMasks,
    framing: Framing | None,
    is_text: bool,
    key_positions: np.ndarray,
    keys: list[bytes],
    names: list[str],
) -> tuple[list[MessageType], np.ndarray]:
    """Return the MAX_TYPES most frequent types with their layouts, and the type index of each message."""
    members = defaultdict(list)
    is_fully_framed = find_frames(messages, framing)[1] if framing else np.ones(len(messages), bool)
    for index in np.flatnonzero(is_fully_framed).tolist():
        members[keys[index], int(key_positions[index]), bool(messages.to_server[index])].append(index)
    types: list[MessageType] = []
    indices = np.full(len(messages), -1)
    for (key, key_position, to_server), selected_indices in sorted(members.items(), key=lambda item: -len(item[1]))[
        :MAX_TYPES
    ]:
        sample = np.array(selected_indices[:: len(selected_indices) // LAYOUT_MESSAGES + 1])
        sample_masks = BoundaryMasks(
            *(gather_spans(mask, messages.offsets[sample], messages.lengths[sample])[0] for mask in masks)
        )
        fields = find_layout(messages.select_messages(sample), sample_masks, framing, is_text)
        indices[selected_indices] = len(types)
        types.append(
            MessageType(names[selected_indices[0]], key.hex(), key_position, to_server, len(selected_indices), fields)
        )
    return types, indices


def _is_closed(keys: list[bytes], flows: list[int]) -> bool:
    """Return whether unseen keys are improbable, by the Good-Turing estimate from keys used by one conversation."""
    flow_counts = Counter(key for key, _ in set(zip(keys, flows, strict=True)))
    counts, few_flows = Counter(keys), len(set(flows)) < 4
    singleton_count = sum(
        count for key, count in counts.items() if not key or (count if few_flows else flow_counts[key]) == 1
    )
    return len(counts) <= MAX_TYPES // 2 and singleton_count <= len(keys) / 400


def _count_keywords(messages: Messages, spans: np.ndarray) -> list[Keyword]:
    data = messages.data.tobytes()
    counts = Counter(data[start:end] for start, end in spans.tolist()).most_common(MAX_KEYWORDS)
    return [Keyword(word.hex(), escape_bytes(word), count) for word, count in counts if count >= MIN_KEYWORD_COUNT]
