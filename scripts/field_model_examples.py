"""Turn labelled messages into training examples of the typed model."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from benchmarks.protocols_corpus import to_messages
from benchmarks.protocols_dissection import subsample_evenly
from scripts.type_key_fitting import compute_v_measure
from sensord.inference.messages import Messages, gather_spans
from sensord.inference.segmentation.binary import BinarySegmenter
from sensord.inference.segmentation.field_model import CONTINUATION, OPAQUE, Evidence
from sensord.inference.segmentation.learner import split_into_frames
from sensord.inference.segmentation.text import TextVocabulary

UNLABELLED = -1
MAX_SAMPLE_BYTES = 12_000  # that features are computed from


class Example(NamedTuple):
    """Some messages of one protocol, with features that were computed from a larger sample."""

    messages: Messages
    evidence: Evidence
    labels: np.ndarray  # int8 [byte, 3]: 1, 0 or UNLABELLED for a field's start, a keyword and the type key

    def select_messages(self, byte_count, rng):
        """Return random messages with about `byte_count` bytes in all, and at least two."""
        order = rng.permutation(len(self.messages))
        indices = np.sort(order[: max(2, np.searchsorted(np.cumsum(self.messages.lengths[order]), byte_count))])
        messages = self.messages.select_messages(indices)
        selected = gather_spans(np.arange(len(self.labels)), self.messages.offsets[indices], messages.lengths)[0]
        return Example(messages, self.evidence.select_bytes(selected), self.labels[selected])


def build_example(rows, is_text, key_offset):
    """Return the example of `rows`, or None if the learner would give them to the other model."""
    frames, is_detected_as_text, framing, _ = split_into_frames(to_messages(rows))
    if is_detected_as_text != is_text:
        return None
    describer = TextVocabulary(frames) if is_text else BinarySegmenter(frames, framing, None)
    labels, start = np.zeros((len(frames.data), 3), np.int8), 0
    for row in rows:
        row_labels = labels[start : (start := start + len(row["hex"]) // 2)]
        for first, end in row.get("undissected", ()):
            row_labels[first:end] = UNLABELLED
        row_labels[row["boundaries"], 0] = 1
        for first, end in row["keywords"]:
            row_labels[first:end, 1:] = 1, first == key_offset
    labels[frames.offsets[:-1], 0] = 1
    labels[:, 1] = labels[:, 1] if any(row["keywords"] for row in rows) else UNLABELLED
    if key_offset is None:
        labels[:, 2] = UNLABELLED
    else:  # only the first of coalesced messages has a labelled type
        labels[(labels[:, 1] == 1) & (frames.position == key_offset) & (labels[:, 2] == 0), 2] = UNLABELLED
    return Example(frames, describer.compute_evidence(frames, slice(0, len(labels))), labels)


def find_key_offset(rows):
    """Return the offset of the keyword that agrees best with the labelled types, or None if none is labelled."""
    rows = subsample_evenly(rows, 100)
    words = [{first: row["hex"][2 * first : 2 * end] for first, end in row["keywords"]} for row in rows]
    offsets = [
        offset for offset in sorted(set().union(*words)) if sum(offset in each for each in words) > len(rows) / 3
    ]
    types = [row["type"] for row in rows]
    if len(set(types)) < 2:
        return None
    scores = {offset: compute_v_measure(types, [each.get(offset, "") for each in words]) for offset in offsets}
    return max(scores, key=scores.get) if scores and max(scores.values()) > 0.4 else None


def sample_rows(rows, rng):
    """Return a random sample of `rows`, to simulate a shorter capture with other types of messages."""
    max_count = int(2 * MAX_SAMPLE_BYTES / np.mean([len(row["hex"]) for row in rows]))
    count = max(5, min(rng.choice([8, 25, 60, 200, 200]), max_count))
    run_length = rng.choice([2, 10, count])
    runs = [rows[start : start + run_length] for start in range(0, len(rows), run_length)]
    sample = [row for index in np.sort(rng.permutation(len(runs))[: -(-count // run_length)]) for row in runs[index]]
    return sample if len(sample) >= 5 else rows[-5:]


def swap_byte_order(rows):
    """Return `rows` with each field reversed that has the size of an integer and is not a word."""
    swapped = []
    for row in rows:
        payload = bytes.fromhex(row["hex"])
        fields = [payload[start:end] for start, end in pairwise([0, *row["boundaries"], len(payload)])]
        fields = [field[::-1] if len(field) in (2, 4, 8) and not field.isalnum() else field for field in fields]
        swapped.append(row | {"hex": b"".join(fields).hex()})
    return swapped


def substitute_bytes(rows, rng):
    """Return `rows` with their byte values permuted within ranges, so that no magic number or type is memorised."""
    table = np.arange(256, dtype=np.uint8)
    for first, end in (3, 16), (17, 32), (48, 58), (65, 91), (97, 123), (129, 254):
        table[first:end] = rng.permutation(table[first:end])
    substituted = []
    for row in rows:
        payload = np.frombuffer(bytearray.fromhex(row["hex"]), np.uint8)
        for first, end in row["keywords"]:
            payload[first:end] = table[payload[first:end]]
        substituted.append(row | {"hex": payload.tobytes().hex()})
    return substituted


def restrict_proposals(sizes, start_labels):
    """Return `sizes` without the proposals that contradict `start_labels`, which has a row for each byte."""
    may_start = np.append(start_labels != 0, True)
    starts, states = np.arange(len(sizes))[:, None], np.arange(sizes.shape[1])
    must_start = (start_labels == 1) & sizes[:, :CONTINUATION].any(1)  # a boundary that no state proposes is ignored
    counts, ends = np.append(0, np.cumsum(must_start)), starts + sizes
    agrees = np.where(states == CONTINUATION, ~must_start[:, None], may_start[:-1, None])
    return sizes * (agrees & (counts[ends] <= counts[starts + 1]) & (may_start[ends] | (states >= OPAQUE)))
