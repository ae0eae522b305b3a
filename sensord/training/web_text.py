"""Fit the text model of web attacks: logistic loss on each text's peak score, minimized by AdaGrad."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sensord.detect.web.model import DECAY, SYNTAX_KINDS, WEIGHT_UNIT, TextModel, Workspace, create_workspace, find_peak
from sensord.detect.web.tokens import FEATURE_BITS, FIRST_WORD_HASH, NO_FEATURE, WORD, compute_features, tokenize_text
from sensord.jit import Array, kernel

BENIGN, UNKNOWN_KIND = -1, len(SYNTAX_KINDS)  # other labels are indices in SYNTAX_KINDS
EPOCH_COUNT = 8
LEARNING_RATE = 0.15
WEIGHT_DECAY = 0.002  # per update of a weight
INITIAL_WEIGHT = 0.05  # of the features of attacks; with zeros, no text would have a peak to learn from
BENIGN_WEIGHT = 3.0
MARGIN = 1.5  # log-odds
WORD_DROPOUT = 0.04  # the probability that a word of an attack is replaced by WORD


class TokenizedTexts(NamedTuple):
    tokens: np.ndarray  # int64: all texts, concatenated
    offsets: np.ndarray  # int64 [text_count + 1]


@kernel
def _tokenize(data: Array, vocabulary: Array, buffer: Array, tokens: Array) -> int:
    return tokenize_text(data, vocabulary, buffer, tokens)


def tokenize_texts(texts: Sequence[bytes], vocabulary: np.ndarray) -> TokenizedTexts:
    buffer, tokens, *_ = create_workspace()
    parts = [
        tokens[: _tokenize(np.frombuffer(bytearray(text), np.uint8), vocabulary, buffer, tokens)].copy()
        for text in texts
    ]
    return TokenizedTexts(np.concatenate(parts), np.cumsum([0, *map(len, parts)]))


@kernel
def _score(texts: TokenizedTexts, weights: Array, workspace: Workspace, scores: Array) -> None:
    """Set `scores` (float64 [text_count]) from the int8 `weights`."""
    for text in range(len(scores)):
        tokens = texts.tokens[texts.offsets[text] : texts.offsets[text + 1]]
        scores[text] = find_peak(tokens, weights, WEIGHT_UNIT, workspace)[0]


def score_texts(model: TextModel, texts: TokenizedTexts) -> np.ndarray:
    scores = np.empty(len(texts.offsets) - 1)
    _score(texts, model.weights, create_workspace(), scores)
    return scores


@kernel
def _count_features(texts: TokenizedTexts, labels: Array, indices: Array, workspace: Workspace, counts: Array) -> None:
    """Add the features of the texts `indices` to `counts` (float64 [feature_count, label_count])."""
    for text in indices:
        tokens = texts.tokens[texts.offsets[text] : texts.offsets[text + 1]]
        for index in range(len(tokens)):
            compute_features(tokens, index, workspace.features, workspace.history)
            for feature in workspace.features:
                counts[feature, labels[text]] += 1


@kernel
def _run_epoch(
    texts: TokenizedTexts, labels: Array, order: Array, weights: Array, squares: Array, workspace: Workspace
) -> None:
    """Update `weights` and their summed squared gradients `squares` (float64 [feature_count]) on the texts `order`."""
    for text in order:
        tokens = texts.tokens[texts.offsets[text] : texts.offsets[text + 1]]
        score, start, end = find_peak(tokens, weights, 1.0, workspace)
        margin = MARGIN if labels[text] == BENIGN else -MARGIN
        probability = 1 / (1 + np.exp(-score - margin))
        error = BENIGN_WEIGHT * probability if labels[text] == BENIGN else probability - 1
        if end == 0 and labels[text] != BENIGN:
            start, end = 0, len(tokens)
        if abs(error) < 0.002:
            continue
        for index in range(end):
            compute_features(tokens, index, workspace.features, workspace.history)
            if index < start:
                continue
            gradient = error * DECAY ** (end - 1 - index)
            for feature in workspace.features:
                squares[feature] += gradient * gradient
                step = LEARNING_RATE / squares[feature] ** 0.5
                weights[feature] -= step * (gradient + WEIGHT_DECAY * weights[feature])


def fit_model(texts: TokenizedTexts, labels: np.ndarray, indices: np.ndarray, vocabulary: np.ndarray) -> TextModel:
    """Fit a model, with a threshold of 0, on the texts `indices`. An index may be repeated to weight its text."""
    generator, workspace = np.random.default_rng(0), create_workspace()
    counts = np.zeros((1 << FEATURE_BITS, UNKNOWN_KIND + 1))
    _count_features(texts, labels, indices[labels[indices] != BENIGN], workspace, counts)
    weights, squares = INITIAL_WEIGHT * (counts.sum(axis=1) > 2), np.ones(len(counts))
    weights[NO_FEATURE], squares[NO_FEATURE] = 0, np.inf
    is_attack_token = np.repeat(labels != BENIGN, np.diff(texts.offsets))
    attack_words = np.flatnonzero(is_attack_token & (texts.tokens >= FIRST_WORD_HASH))
    for _ in range(EPOCH_COUNT):
        tokens = texts.tokens.copy()
        tokens[attack_words[generator.random(len(attack_words)) < WORD_DROPOUT]] = WORD
        _run_epoch(texts._replace(tokens=tokens), labels, generator.permutation(indices), weights, squares, workspace)
    kind_counts = counts[:, :UNKNOWN_KIND]
    kinds = (kind_counts / np.maximum(kind_counts.sum(axis=0), 1)).argmax(axis=1).astype(np.uint8)
    return TextModel(vocabulary, np.clip(np.round(weights / WEIGHT_UNIT), -127, 127).astype(np.int8), kinds, 0.0)
