"""Fine-tuning of the encoder and the SOINN nodes with the anchor and separation losses. Requires torch."""

import numpy as np

from sensord.detect.encoder import Encoder
from sensord.detect.soinn import Layer
from sensord.training.data.table import Rows, compute_mean_and_std
from sensord.training.methods.autoencoder import minimize_loss, seed_torch, to_encoder
from sensord.training.settings import Settings

import torch  # isort: skip (`autoencoder` reports a missing torch first)
from torch import Tensor, nn  # isort: skip

MARGIN = 1.0  # d_min: the required gap between the distances to a row's own class and to any other
_ATTRACTION_WEIGHT = 0.002
_ANCHOR_WEIGHT = 0.02
_SAMPLE_SIZE = 200_000


def compute_anchor_loss(latent_vectors: Tensor, anchors: Tensor, variance: Tensor) -> Tensor:
    """Return equation 9 per row: the squared displacement from `anchors`, divided by `variance`."""
    return ((latent_vectors - anchors) ** 2 / variance).mean(1)


def compute_separation_loss(points: Tensor, labels: Tensor, nodes: Tensor, node_labels: Tensor) -> Tensor:
    """Return equation 10: attract each point to its class's nearest node, and keep other nodes MARGIN further away."""
    with torch.no_grad():
        distances = torch.addmm((nodes**2).sum(1), points, nodes.T, alpha=-2).numpy()
        own = labels.numpy()[:, None] == node_labels.numpy()
        nearest_positive, nearest_negative = (
            np.where(own, distances, np.inf).argmin(1),
            np.where(own, np.inf, distances).argmin(1),
        )
    near, far = (
        ((points - nodes[torch.from_numpy(indices)]) ** 2).sum(1) for indices in (nearest_positive, nearest_negative)
    )
    return (_ATTRACTION_WEIGHT * near + nn.functional.softplus(MARGIN + near - far)).mean()


def _sample_row_indices(rows: Rows, seed: int) -> Tensor:
    """Sample row indices with equal class frequencies, except that at least a sixth are benign."""
    probabilities = rows.weights / np.bincount(rows.labels, rows.weights)[rows.labels]
    probabilities[rows.labels == 0] *= max(1, rows.labels.max() / 5)
    return torch.from_numpy(
        np.random.default_rng(seed).choice(len(probabilities), _SAMPLE_SIZE, p=probabilities / probabilities.sum())
    )


def _build_linear_layer(weights: np.ndarray, bias: np.ndarray) -> nn.Linear:
    layer = nn.Linear(weights.shape[1], len(bias))
    layer.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(bias)})
    return layer


def tune_encoder(
    encoder: Encoder, layer: Layer, rows: Rows, anchors: np.ndarray, is_replayed: np.ndarray, settings: Settings
) -> tuple[Encoder, Layer]:
    """Optimise `encoder` and `layer` jointly, keeping the rows `is_replayed` near their `anchors`."""
    seed_torch(settings.seed)
    mean, std = compute_mean_and_std(rows.inputs)
    first = _build_linear_layer(encoder.hidden_weights * std, encoder.hidden_bias + encoder.hidden_weights @ mean)
    second = _build_linear_layer(encoder.latent_weights, encoder.latent_bias)
    nodes = nn.ParameterList([torch.tensor(layer.nodes)])
    inputs, labels, node_labels, before, is_anchored = map(
        torch.from_numpy, ((rows.inputs - mean) / std, rows.labels, layer.labels, anchors, is_replayed)
    )
    variance, row_indices = before.var(0) + 1e-6, _sample_row_indices(rows, settings.seed)

    def compute_loss(batch: Tensor) -> Tensor:
        batch = row_indices[batch]
        latent_vectors = second(first(inputs[batch]).relu())
        anchored = (compute_anchor_loss(latent_vectors, before[batch], variance) * is_anchored[batch]).mean()
        return compute_separation_loss(latent_vectors, labels[batch], nodes[0], node_labels) + _ANCHOR_WEIGHT * anchored

    minimize_loss([first, second, nodes], compute_loss, _SAMPLE_SIZE, 2 * settings.encoder_steps, 0.006)
    return to_encoder(first, second, mean, std), layer._replace(nodes=nodes[0].detach().numpy())


def tune_nodes(layer: Layer, rows: Rows, settings: Settings) -> Layer:
    seed_torch(settings.seed)
    nodes, row_indices = nn.ParameterList([torch.tensor(layer.nodes)]), _sample_row_indices(rows, settings.seed)
    points, labels, node_labels = map(torch.from_numpy, (rows.inputs, rows.labels, layer.labels))

    def compute_loss(batch: Tensor) -> Tensor:
        return compute_separation_loss(points[row_indices[batch]], labels[row_indices[batch]], nodes[0], node_labels)

    minimize_loss([nodes], compute_loss, _SAMPLE_SIZE, settings.encoder_steps, 0.02)
    return layer._replace(nodes=nodes[0].detach().numpy())
