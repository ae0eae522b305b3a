"""Decoded text to tokens, and tokens to hashed n-gram features.

A token is a punctuation byte, a class (NUMBER, WORD, BINARY, BOUNDARY, TWO_DOTS), or the hash of a word of the
vocabulary. Other words are all WORD, so a model cannot depend on the names of an application's pages, hosts or users.
"""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from sensord.analyzers.scanning import FNV_OFFSET, to_lower, update_hash
from sensord.detect.web.decoding import BUFFER_BYTES, decode_text
from sensord.jit import Array, jit_helper

NUMBER, WORD, BINARY, BOUNDARY, TWO_DOTS, _SPACE = range(1, 7)
FIRST_WORD_HASH = 256
MAX_TOKENS = BUFFER_BYTES + 2
VOCABULARY_SLOTS = 1 << 13
FEATURE_BITS, FEATURES_PER_TOKEN = 18, 7
NO_FEATURE = 0  # its weight is 0
HISTORY_SLOTS, _REPEAT_DISTANCE = 512, 48
_MAX_WORD_DISTANCE = 10  # tokens between the words of a pair

_BYTE_CLASSES = np.full(256, BINARY, np.uint8)
_BYTE_CLASSES[33:127] = range(33, 127)
_BYTE_CLASSES[[*b" \t\n\v\f\r+"]] = _SPACE
_BYTE_CLASSES[[*range(65, 91), *range(97, 123), ord("_")]] = WORD
_BYTE_CLASSES[48:58] = NUMBER


def build_vocabulary(words: Iterable[str]) -> np.ndarray:
    """Return a linear-probing table (uint32 [VOCABULARY_SLOTS]) of the hashes of the lower-case `words`."""
    hashes = {reduce(update_hash.py_func, word.encode(), FNV_OFFSET) | FIRST_WORD_HASH for word in words}
    if len(hashes) > VOCABULARY_SLOTS // 2:
        raise ValueError(f"the vocabulary has {len(hashes)} words; the maximum is {VOCABULARY_SLOTS // 2}")
    table = np.zeros(VOCABULARY_SLOTS, np.uint32)
    for word_hash in sorted(hashes):
        slot = (word_hash >> 9) % VOCABULARY_SLOTS
        while table[slot]:
            slot = (slot + 1) % VOCABULARY_SLOTS
        table[slot] = word_hash
    return table


@jit_helper
def _get_word_token(vocabulary: Array, word_hash: int) -> int:
    slot = (word_hash >> 9) % VOCABULARY_SLOTS
    while vocabulary[slot] and vocabulary[slot] != word_hash:
        slot = (slot + 1) % VOCABULARY_SLOTS
    return word_hash if vocabulary[slot] else WORD


@jit_helper
def tokenize_text(data: Array, vocabulary: Array, buffer: Array, tokens: Array) -> int:
    """Decode `data` in `buffer`, and write its tokens to `tokens` (int64 [MAX_TOKENS]). Return their count."""
    length, index, count = decode_text(data, buffer), 0, 1
    tokens[0] = BOUNDARY
    while index < length:
        token = int(_BYTE_CLASSES[buffer[index]])
        if token <= WORD:
            word_hash = FNV_OFFSET
            while index < length and _BYTE_CLASSES[buffer[index]] <= WORD:
                token = max(token, int(_BYTE_CLASSES[buffer[index]]))
                word_hash = update_hash(word_hash, to_lower(np.int64(buffer[index])))
                index += 1
            if token == WORD:
                token = _get_word_token(vocabulary, word_hash | FIRST_WORD_HASH)
        elif token == ord(".") and index + 1 < length and buffer[index + 1] == token:
            token, index = TWO_DOTS, index + 2  # so that an n-gram covers three parent directories
        else:
            index += 1
        if token != _SPACE and not token == tokens[count - 1] == BINARY:
            tokens[count] = token
            count += 1
    tokens[count] = BOUNDARY
    return count + 1


@jit_helper(forceinline=True)
def _combine_hashes(first: int, second: int) -> int:
    product = (first + second) * 0x2545F491 & 0xFFFFFFFF
    return product ^ product >> 15


@jit_helper(forceinline=True)
def compute_features(tokens: Array, index: int, features: Array, history: Array) -> None:
    """Set `features` (int64 [FEATURES_PER_TOKEN]) to the weight indices of the n-grams that end at `tokens[index]`.

    They are the 1- to 4-grams, the 3- and 5-grams with every word as WORD, and the pair of the last two known words.
    Call it for each `index` in order: `history` (int64 [HISTORY_SLOTS]) is the last position of recent features. One
    that is repeated within _REPEAT_DISTANCE tokens becomes NO_FEATURE, so that repetitive text accumulates no score.
    """
    if index == 0:
        history[:] = 0
    literal_hash, shape_hash = 1 << 20, 1 << 24
    for distance in range(5):
        token = tokens[index - distance] if distance <= index else BOUNDARY
        literal_hash = _combine_hashes(literal_hash, token)
        shape_hash = _combine_hashes(shape_hash, WORD if token >= FIRST_WORD_HASH else token)
        features[distance] = literal_hash if distance < 4 else shape_hash
        if distance == 2:
            features[5] = shape_hash
    features[6] = NO_FEATURE
    if tokens[index] >= FIRST_WORD_HASH:
        for previous in range(index - 1, max(index - _MAX_WORD_DISTANCE, 0), -1):
            if tokens[previous] >= FIRST_WORD_HASH:
                features[6] = _combine_hashes(_combine_hashes(1 << 28, tokens[previous]), tokens[index])
                break
    for number in range(FEATURES_PER_TOKEN):
        feature = features[number] & (1 << FEATURE_BITS) - 1
        slot = np.uint64(feature & HISTORY_SLOTS - 1)
        entry = feature << 32 | index
        features[number] = NO_FEATURE if 0 <= entry - history[slot] <= _REPEAT_DISTANCE else feature
        history[slot] = entry
