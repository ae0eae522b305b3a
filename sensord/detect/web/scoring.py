"""Score each part of each request with the text model. A text that was scored recently is found in a cache."""

import secrets

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.capture.addresses import mix_hash
from sensord.capture.wire import read_be64, read_u8
from sensord.detect.web.model import (
    BIAS,
    WEIGHT_UNIT,
    TextModel,
    Workspace,
    create_workspace,
    find_peak,
    identify_syntax,
)
from sensord.detect.web.tokens import tokenize_text
from sensord.jit import Array, Record, jit_helper, kernel

# The columns of the `http` record that are scored, and their names in evidence
PARTS = {
    "raw_uri": "the URL",
    "body_sample": "the body",
    "user_agent": "the User-Agent header",
    "header_sample": "a cookie or another header",
    "referrer": "the Referer header",
}
CACHE_SLOTS = 1 << 16
SCORE = np.dtype([("value", "f4"), ("kind", "u1"), ("part", "u1")], align=True)  # indices in SYNTAX_KINDS and PARTS
_CACHE_ENTRY = np.dtype([("text_hash", "i8"), ("value", "f4"), ("kind", "u1")], align=True)


@jit_helper(inline="always")  # numba lets only an inlined function return a slice
def get_field(text: Array, field: Record) -> Array:
    """Return the bytes of the TEXT `field` in `text`; none if it is missing."""
    return text[max(field.offset, 0) : max(field.offset, 0) + max(field.length, 0)]


@jit_helper
def hash_bytes(data: Array, seed: int) -> int:
    value = seed + len(data)
    for offset in range(0, len(data) - 7, 8):
        value = mix_hash(value ^ read_be64(data, offset))
    tail = 0
    for offset in range(len(data) & ~7, len(data)):
        tail = tail << 8 | read_u8(data, offset)
    return mix_hash(value ^ tail)


@kernel
def _score_requests(
    rows: Array, text: Array, model: TextModel, workspace: Workspace, cache: Array, seed: int, scores: Array
) -> None:
    """Set `scores` (SCORE [n]) to the highest-scoring part of each of the `http` `rows`. `cache` is _CACHE_ENTRY."""
    for index in range(len(rows)):
        row, score = rows[index], scores[index]
        score.value, score.kind, score.part = BIAS, 0, 0
        for part, field in enumerate((row.raw_uri, row.body_sample, row.user_agent, row.header_sample, row.referrer)):
            if field.length <= 0:
                continue
            data = get_field(text, field)
            text_hash = hash_bytes(data, seed)
            entry = cache[text_hash & CACHE_SLOTS - 1]
            if entry.text_hash != text_hash:
                token_count = tokenize_text(data, model.vocabulary, workspace.buffer, workspace.tokens)
                value, start, end = find_peak(workspace.tokens[:token_count], model.weights, WEIGHT_UNIT, workspace)
                entry.text_hash, entry.value = text_hash, value
                entry.kind = identify_syntax(model, workspace, start, end) if value > BIAS / 2 else 0
            if entry.value > score.value:
                score.value, score.kind, score.part = entry.value, entry.kind, part


class RequestScorer:
    def __init__(self, model: TextModel) -> None:
        self.model, self._workspace, self._cache = model, create_workspace(), np.zeros(CACHE_SLOTS, _CACHE_ENTRY)
        self._seed = secrets.randbits(62)  # so that no attack can be made to collide with a benign text

    def score_requests(self, requests: RecordBatch) -> np.ndarray:
        """Return SCORE [len(requests)]."""
        scores = np.empty(len(requests), SCORE)
        _score_requests(requests.rows, requests.text, self.model, self._workspace, self._cache, self._seed, scores)
        return scores
