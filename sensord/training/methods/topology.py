"""Training of SOINN and Deep-SOINN: a network of nodes per class, and an encoder fine-tuned to separate classes."""

import numpy as np

from sensord.detect.encoder import Encoder
from sensord.detect.soinn import Layer, Topology
from sensord.training.data.table import Rows, sample_per_class
from sensord.training.methods.soinn import fit_network
from sensord.training.settings import Settings
lazy from sensord.training.methods.fine_tuning import (
    tune_encoder,  # imports torch
    tune_nodes,  # imports torch
)

ATTACK_NODES, BENIGN_NODES = 48, 192  # the maximum per class, for the base model and again for all lessons
_POINTS = 3000  # per attack class; benign has four times as many
_PASSES = 2  # of node fitting and fine-tuning


def fit_topology(
    encoder: Encoder,
    rows: Rows,
    class_count: int,
    settings: Settings,
    retained: Layer | None = None,
    is_replayed: np.ndarray | None = None,
) -> tuple[Encoder, Topology]:
    """Fit the nodes and fine-tune `encoder`.

    In an incremental update, the nodes `retained` represent the rows `is_replayed`, whose latent vectors are anchored.
    """
    rng = np.random.default_rng(settings.seed)
    tuning = retained is None or settings.tune_encoder
    retained = Layer.create_empty(settings.latent_size) if retained is None else retained
    is_replayed = np.zeros(len(rows.labels), bool) if is_replayed is None else is_replayed
    anchors = encoder.encode_rows(rows.inputs)
    for _ in range(_PASSES if tuning else 1):
        new = rows.select_rows(~is_replayed)
        grown = _fit_layer(new._replace(inputs=encoder.encode_rows(new.inputs)), rng)
        first = Layer(*map(np.concatenate, zip(retained, grown, strict=True)))
        if tuning:
            encoder, first = tune_encoder(encoder, first, rows, anchors, is_replayed, settings)
            retained = Layer(*(column[: len(retained.labels)] for column in first))
    second = Layer.create_empty(settings.latent_size + class_count)
    if settings.method == "deep-soinn":
        outputs = rows._replace(inputs=first.compute_outputs(encoder.encode_rows(rows.inputs), class_count))
        second = _fit_layer(outputs, rng)
        if tuning:
            second = tune_nodes(second, outputs, settings)
    return encoder, Topology(first, second)


def _fit_layer(points: Rows, rng: np.random.Generator) -> Layer:
    points = points.select_rows(sample_per_class(points.labels, _POINTS, rng, points.weights, benign_factor=4))
    present = np.unique(points.labels)
    nodes = [
        fit_network(points.inputs[points.labels == label], ATTACK_NODES if label else BENIGN_NODES).nodes
        for label in present
    ]
    return Layer(np.concatenate(nodes), np.repeat(present, list(map(len, nodes))).astype(np.int32))
