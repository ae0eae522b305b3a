"""The typed hidden semi-Markov model: its states are field types, and a field's type fixes its duration.

A duration is a constant, the distance to a delimiter, the size of a keyword, or the value of a length field. The model
is conditional: the network gives a field's log-weight from its first and last bytes. Text and binary messages have
their own states and weights, which hold no payload. `scripts/train_protocol_models.py` fits them.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load_file

from sensord.inference.messages import Messages
from sensord.inference.segmentation.lattice import Posterior, compute_posterior
from sensord.inference.segmentation.network import build_input, run_network
from sensord.inference.segmentation.statistics import split_chunks
from sensord.inference.segmentation.trees import Trees

BUNDLED_MODELS_PATH = Path(__file__).with_name("models.safetensors")
CHUNK_BYTES = 1 << 13  # a byte needs about 2,000 bytes of memory, also in the daemon

# The last two states give a field of any size: OPAQUE starts it, and CONTINUATION extends it by one byte.
STATE_COUNT = 13
OPAQUE, CONTINUATION = STATE_COUNT - 2, STATE_COUNT - 1
# The network's outputs are a score for each state at its first byte, one at its last byte, then these log-odds. All
# states share FIELD_START. BOUNDARY and KEYWORD are auxiliary targets of training, which the learner does not read.
FIELD_START, BOUNDARY, KEYWORD, TYPE_KEY = range(2 * STATE_COUNT, 2 * STATE_COUNT + 4)
_SIZE_LIMITS = [1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 15, 16, 19, 20, 31, 32, 63, 128]
SIZE_BIN_COUNT = len(_SIZE_LIMITS) + 1
_SIZE_BINS = np.searchsorted(_SIZE_LIMITS, np.arange(_SIZE_LIMITS[-1] + 2))

FieldModel = Mapping[str, Any]  # the network's layers, `durations` [state, size bin] and `transitions` [state, state]


class FieldModels(NamedTuple):
    binary: FieldModel
    text: FieldModel
    type_key: Trees


class Evidence(NamedTuple):
    """The model's input for the bytes of some messages."""

    features: np.ndarray  # uint8 [feature, byte]
    sizes: np.ndarray  # uint16 [byte, state]: of the field that each state proposes; 0 for no proposal
    line_ids: np.ndarray  # [byte]: equal within a line of text, or within a binary message

    def select_bytes(self, selection: slice | np.ndarray) -> Evidence:
        return Evidence(self.features[:, selection], self.sizes[selection], self.line_ids[selection])


class ByteProbabilities(NamedTuple):
    """Each is float32 [byte]."""

    field_start: np.ndarray
    type_key: np.ndarray  # that the byte is in the field that identifies a binary message's type


@cache
def load_bundled_models() -> FieldModels:
    arrays = load_file(BUNDLED_MODELS_PATH)
    binary, text, trees = (
        {name.split(".")[1]: array for name, array in arrays.items() if name.startswith(f"{model}.")}
        for model in FieldModels._fields
    )
    return FieldModels(binary, text, Trees(**trees))


def stack_proposals(messages: Messages, sizes_by_state: list[np.ndarray | int]) -> np.ndarray:
    """Return `Evidence.sizes`, without the proposals that exceed their message."""
    remaining = np.minimum(messages.lengths[messages.message_index] - messages.position, 0xFFFF)
    sizes = np.empty((len(remaining), STATE_COUNT), np.uint16)
    for state, state_sizes in enumerate(sizes_by_state):
        sizes[:, state] = state_sizes * (state_sizes <= remaining)
    sizes[messages.offsets[:-1], CONTINUATION] = 0
    return sizes


def score_proposals(model: FieldModel, outputs: Any, sizes: np.ndarray, to_array: Any = np.asarray) -> Any:
    """Return the log-weight of each proposal, [byte, state]. `to_array` converts indices to the type of `outputs`."""
    states, last_bytes = np.arange(STATE_COUNT), np.arange(len(sizes))[:, None] + np.maximum(sizes, 1) - 1
    scores = outputs[:, :STATE_COUNT] + outputs.take(to_array(last_bytes * outputs.shape[1] + STATE_COUNT + states))
    scores += model["durations"].take(to_array(_SIZE_BINS.take(sizes, mode="clip") + states * SIZE_BIN_COUNT))
    scores[:, :CONTINUATION] += outputs[:, FIELD_START, None]
    return scores


def compute_field_posterior(
    offsets: np.ndarray, sizes: np.ndarray, scores: np.ndarray, transitions: np.ndarray
) -> Posterior:
    transitions = transitions.copy()
    transitions[:OPAQUE, CONTINUATION] = -np.inf
    return compute_posterior(offsets, sizes.astype(np.int32), scores, transitions)


def decode_boundaries(model: FieldModel, messages: Messages, outputs: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the probability that a field starts at each byte, summed over all segmentations."""
    scores = score_proposals(model, outputs, sizes)
    posterior = compute_field_posterior(messages.offsets, sizes, scores, model["transitions"])
    return np.einsum("bs->b", posterior.fields[:, :CONTINUATION])


def compute_probabilities(model: FieldModel, messages: Messages, evidence: Evidence) -> ByteProbabilities:
    parts = []
    for chunk, byte_range in split_chunks(messages, CHUNK_BYTES):
        features, sizes, line_ids = evidence.select_bytes(byte_range)
        outputs = run_network(model, build_input(chunk, features, line_ids))
        type_key = 1 / (1 + np.exp(-outputs[:, TYPE_KEY].clip(-20, 20)))
        parts.append(np.vstack([decode_boundaries(model, chunk, outputs, sizes), type_key]))
    return ByteProbabilities(*np.hstack(parts).clip(0, 1))
