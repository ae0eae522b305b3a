"""Describe text messages to the typed model, from the learned separators and keywords."""

import string
from collections.abc import Iterator

import numpy as np

from sensord.inference.messages import Messages
from sensord.inference.segmentation.field_model import Evidence, stack_proposals
from sensord.inference.segmentation.network import scale_counts, stack_features
from sensord.inference.segmentation.statistics import Groups, count_run_suffix

# Byte classes. Every learned separator is a SEPARATOR, so the model does not depend on which bytes these are.
OTHER, LETTER, DIGIT, JOINER, SEPARATOR, CR, LF, SPACE, COLON, EQUALS, LIST, PUNCTUATION = range(12)
_CLASS_MEMBERS = {
    PUNCTUATION: string.punctuation,
    LETTER: string.ascii_letters,
    DIGIT: string.digits,
    JOINER: "._-%/+",
    LIST: "&;",
    SPACE: " \t",
    COLON: ":",
    EQUALS: "=",
    CR: "\r",
    LF: "\n",
}
_HASH_FACTORS = np.arange(1, 33) ** 3 * 2_654_435_761 % (1 << 31)


def compute_text_evidence(
    messages: Messages, separators: bytes, keyword_spans: np.ndarray, type_ids: np.ndarray
) -> Evidence:
    """`keyword_spans` is int [n, 2], in `messages.data`. `type_ids` is equal for messages with the same key."""
    class_table = np.full(256, OTHER, np.uint8)
    for byte_class, members in _CLASS_MEMBERS.items():
        class_table[list(members.encode())] = byte_class
    class_table[list(separators)] = SEPARATOR
    classes, is_first = class_table[messages.data], messages.position == 0
    previous_classes = np.where(is_first, LF, np.roll(classes, 1))
    starts_line = (previous_classes == LF) | ((previous_classes == CR) & (classes != LF))
    keyword_sizes = np.zeros(len(classes), np.int64)
    keyword_sizes[keyword_spans[:, 0]] = keyword_spans[:, 1] - keyword_spans[:, 0]
    indices = np.arange(len(classes))
    is_keyword = np.maximum.accumulate(indices + keyword_sizes) > indices
    features = (
        *(is_keyword, keyword_sizes > 0, classes == SEPARATOR, classes == PUNCTUATION, classes == LIST),
        *_compute_line_features(messages, classes, starts_line, keyword_sizes > 0, type_ids),
        *_compute_token_features(messages, classes, starts_line, type_ids),
    )
    return Evidence(stack_features(features), _propose_fields(messages, classes, keyword_sizes), starts_line.cumsum())


def _is_in_classes(classes: np.ndarray, *members: int) -> np.ndarray:
    table = np.zeros(PUNCTUATION + 1, bool)
    table[list(members)] = True
    return table[classes]


def _propose_fields(messages: Messages, classes: np.ndarray, keyword_sizes: np.ndarray) -> np.ndarray:
    is_first, indices = messages.position == 0, np.arange(len(classes))

    def measure_runs(*excluded_classes: int) -> np.ndarray:
        return count_run_suffix(~_is_in_classes(classes, *excluded_classes), is_first)

    is_word, is_line_end = _is_in_classes(classes, LETTER, DIGIT, JOINER), _is_in_classes(classes, CR, LF)
    line_sizes = measure_runs(CR, LF)
    terminator_sizes = np.append(is_line_end * (1 + ((classes == CR) & (np.roll(classes, -1) == LF))), 0)
    is_edge = ~(_is_in_classes(classes, LETTER, DIGIT) & (classes == np.roll(classes, 1))) | is_first
    sizes = [
        keyword_sizes,
        ~is_line_end,  # one delimiter
        terminator_sizes[:-1],
        measure_runs(SEPARATOR, CR, LF),  # an argument
        count_run_suffix(is_word, is_first),
        measure_runs(LETTER, DIGIT, JOINER, CR, LF),  # punctuation
        line_sizes,
        line_sizes + terminator_sizes[indices + line_sizes] * (line_sizes > 0),
        messages.lengths[messages.message_index] - messages.position,
        measure_runs(SEPARATOR, SPACE, LIST, CR, LF),  # an item of a list
        count_run_suffix(classes == DIGIT, is_first),
        1,
    ]
    return stack_proposals(messages, [*(state_sizes * is_edge for state_sizes in sizes), 1])


def _count_since(mask: np.ndarray, start_indices: np.ndarray) -> np.ndarray:
    """Return the number of set elements of `mask` from each of `start_indices` up to that element, exclusive."""
    preceding_counts = np.cumsum(mask) - mask
    return preceding_counts - preceding_counts[start_indices]


def _compute_line_features(
    messages: Messages, classes: np.ndarray, starts_line: np.ndarray, starts_keyword: np.ndarray, type_ids: np.ndarray
) -> Iterator[np.ndarray]:
    line_ids, message_starts = np.cumsum(starts_line) - 1, messages.offsets[messages.message_index]
    line_starts, is_separator = np.flatnonzero(starts_line)[line_ids], classes == SEPARATOR
    is_blank = starts_line & _is_in_classes(classes, CR, LF)
    yield from (messages.to_server[messages.message_index], starts_line, line_starts == message_starts)
    yield _count_since(is_blank, message_starts) > 0  # in a body
    yield scale_counts(np.arange(len(classes)) - line_starts)
    yield (_count_since(messages.data == ord('"'), line_starts) & 1) == 1
    passed_keyword = _count_since(starts_keyword, line_starts) > 0
    yield from (passed_keyword, 64 * _count_since(is_separator & passed_keyword, line_starts))
    for mask in is_separator, classes == EQUALS, classes == COLON:
        yield from (
            2 * scale_counts(counts).astype(np.int16)
            for counts in (
                _count_since(mask, line_starts),
                np.bincount(line_ids[mask], minlength=line_ids[-1] + 1)[line_ids],
            )
        )
    yield (classes[line_starts] == DIGIT)
    # Arguments have a regular count in the messages of a type, and sentences do not.
    separator_counts = np.bincount(line_ids, is_separator).astype(np.int64)[line_ids[messages.offsets[:-1]]]
    types = Groups(type_ids)
    yield (254 * (types.split_groups(separator_counts).size - 1) / types.size)[messages.message_index]


def _compute_token_features(
    messages: Messages, classes: np.ndarray, starts_line: np.ndarray, type_ids: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield statistics of tokens across messages. A token is a run of letters and digits, or one other byte."""
    is_alphanumeric = _is_in_classes(classes, LETTER, DIGIT)
    starts_token = ~(is_alphanumeric & np.roll(is_alphanumeric, 1)) | starts_line
    token_ids, starts = np.cumsum(starts_token) - 1, np.flatnonzero(starts_token)
    ages = np.arange(len(classes)) - starts[token_ids]
    hashes = np.add.reduceat(messages.data * _HASH_FACTORS.take(ages, mode="clip"), starts) & 0x7FFFFFFF
    tokens, owners = Groups(hashes), messages.message_index[starts]
    in_message = tokens.split_groups(owners)
    message_counts = np.bincount(tokens.group_ids[in_message.first_indices])[tokens.group_ids]
    ordinals = np.arange(len(starts)) - token_ids[messages.offsets[owners]]
    column = Groups(type_ids[owners] << 16 | ordinals)
    scale = 254 / np.log2(tokens.size.clip(2, 64))
    token_features = (
        254 * message_counts / len(messages),
        scale_counts(message_counts - 1),
        scale_counts(in_message.size - 1),
        254 * (column.split_groups(hashes).size - 1) / column.size,
        scale_counts(np.diff(starts, append=len(classes))),
        *(scale * tokens.compute_entropies(tokens.split_groups(np.roll(hashes, shift))) for shift in (1, -1)),
        # A name determines little of the second token after it, and a value is determined by the second before it.
        *(scale * tokens.compute_entropies(tokens.split_groups(np.roll(hashes, shift))) for shift in (2, -2)),
    )
    yield starts_token
    yield from stack_features(token_features)[:, token_ids]
