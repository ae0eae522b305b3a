"""The text model: a text's score is the peak of an exponentially decaying sum of its n-grams' weights."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from sensord.detect.web.decoding import BUFFER_BYTES
from sensord.detect.web.tokens import FEATURE_BITS, FEATURES_PER_TOKEN, HISTORY_SLOTS, MAX_TOKENS, compute_features
from sensord.jit import Array, jit_helper
from sensord.storage.tensor_file import read_sections, write_sections

SHIPPED_MODEL_PATH = Path(__file__).parents[1] / "shipped" / "web.safetensors"
DECAY = 0.95  # per token
WEIGHT_UNIT = 1 / 32  # of a stored weight, in log-odds
BIAS = -8.0
SYNTAX_KINDS = {
    "sql": "SQL injection",
    "script": "cross-site scripting",
    "traversal": "path traversal or file inclusion",
    "command": "shell commands",
    "expression": "template or expression injection",
    "lookup": "a JNDI lookup",
    "object": "a serialized object",
    "code": "server-side code",
    "upload": "the upload of a server-side script",
    "entity": "an XML external entity",
    "probe": "a request for a configuration or backup file",
}


class TextModel(NamedTuple):
    vocabulary: np.ndarray  # see `tokens.build_vocabulary`
    weights: np.ndarray  # int8 [1 << FEATURE_BITS], in WEIGHT_UNIT
    kinds: np.ndarray  # uint8, like `weights`: the index in SYNTAX_KINDS of the syntax that has the feature most often
    threshold: float  # log-odds


class Workspace(NamedTuple):
    buffer: np.ndarray
    tokens: np.ndarray
    features: np.ndarray
    history: np.ndarray
    kind_sums: np.ndarray


def create_workspace() -> Workspace:
    return Workspace(
        np.zeros(BUFFER_BYTES, np.uint8),
        np.zeros(MAX_TOKENS, np.int64),
        np.zeros(FEATURES_PER_TOKEN, np.int64),
        np.zeros(HISTORY_SLOTS, np.int64),
        np.zeros(len(SYNTAX_KINDS)),
    )


def write_model(model: TextModel, path: Path) -> None:
    """Store the features whose weight is not zero."""
    indices = np.flatnonzero(model.weights).astype(np.uint32)
    arrays = {
        "vocabulary": model.vocabulary,
        "indices": indices,
        "weights": model.weights[indices],
        "kinds": model.kinds[indices],
    }
    write_sections(path, {"text": ({"threshold": model.threshold}, arrays)}, 0o644)


def read_model(path: Path = SHIPPED_MODEL_PATH) -> TextModel:
    header, arrays = read_sections(path)["text"]
    weights, kinds = np.zeros(1 << FEATURE_BITS, np.int8), np.zeros(1 << FEATURE_BITS, np.uint8)
    weights[arrays["indices"]], kinds[arrays["indices"]] = arrays["weights"], arrays["kinds"]
    return TextModel(arrays["vocabulary"].copy(), weights, kinds, header["threshold"])


@jit_helper
def find_peak(tokens: Array, weights: Array, unit: float, workspace: Workspace) -> tuple[float, int, int]:
    """Return the score of `tokens` (int64 [n]) in log-odds, and the start and end of the tokens that produce it."""
    total, start, peak, peak_start, peak_end = 0.0, 0, 0.0, 0, 0
    features = workspace.features
    for index in range(len(tokens)):
        compute_features(tokens, index, features, workspace.history)
        if total <= 0:
            total, start = 0.0, index
        total *= DECAY
        for number in range(FEATURES_PER_TOKEN):
            total += weights[np.uint64(features[number])]
        if total > peak:
            peak, peak_start, peak_end = total, start, index + 1
    return peak * unit + BIAS, peak_start, peak_end


@jit_helper
def identify_syntax(model: TextModel, workspace: Workspace, start: int, end: int) -> int:
    """Return the index in SYNTAX_KINDS of the syntax whose features add most to `workspace.tokens[start:end]`."""
    sums = workspace.kind_sums
    sums[:] = 0
    for index in range(end):
        compute_features(workspace.tokens, index, workspace.features, workspace.history)
        if index < start:
            continue
        for feature in workspace.features:
            sums[model.kinds[feature]] += max(model.weights[feature], 0) * DECAY ** (end - index)
    best = 0
    for kind in range(len(sums)):
        if sums[kind] > sums[best]:
            best = kind
    return best
