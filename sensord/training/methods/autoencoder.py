"""Training of the encoder that all methods share: a stacked sparse autoencoder. Requires torch."""

from collections.abc import Callable, Iterable

import numpy as np

from sensord.detect.encoder import Encoder
from sensord.errors import build_missing_extra_error
from sensord.training.data.table import compute_mean_and_std
from sensord.training.settings import Settings

try:
    import torch
    from torch import Tensor, nn
except ImportError:
    raise build_missing_extra_error("fitting an encoder", "train") from None

BATCH_SIZE = 256
SPARSITY = 0.2  # rho: the target mean activation of a hidden unit
SPARSITY_WEIGHT = 0.05


def compute_sparsity_penalty(hidden: Tensor) -> Tensor:
    """Return the KL divergence of the mean activation from SPARSITY. tanh maps ReLU outputs to [0, 1)."""
    mean_activation = torch.tanh(hidden).mean(0).clamp(1e-4, 1 - 1e-4)
    return (
        SPARSITY * (SPARSITY / mean_activation).log() + (1 - SPARSITY) * ((1 - SPARSITY) / (1 - mean_activation)).log()
    ).mean()


def minimize_loss(
    modules: Iterable[nn.Module],
    loss: Callable[[Tensor], Tensor],
    row_count: int,
    step_count: int,
    learning_rate: float,
) -> None:
    """Minimise `loss` over random batches of row indices with Adam. The rate decays to 0 in the second half."""
    parameters = [parameter for module in modules for parameter in module.parameters()]
    optimiser = torch.optim.Adam(parameters, learning_rate, fused=True)
    for step in range(step_count):
        optimiser.param_groups[0]["lr"] = learning_rate * min(1, 2 - 2 * step / step_count)
        optimiser.zero_grad()
        loss(torch.randint(row_count, (BATCH_SIZE,))).backward()
        optimiser.step()


def seed_torch(seed: int) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # the layers are too small to parallelise, and one thread is deterministic


def fit_encoder(scaled: np.ndarray, settings: Settings) -> Encoder:
    """Pretrain each layer to reconstruct its input, then fine-tune both together."""
    seed_torch(settings.seed)
    mean, std = compute_mean_and_std(scaled)
    rows = torch.from_numpy((scaled - mean) / std)
    first, first_decoder = nn.Linear(len(mean), settings.hidden_size), nn.Linear(settings.hidden_size, len(mean))
    second, second_decoder = (
        nn.Linear(settings.hidden_size, settings.latent_size),
        nn.Linear(settings.latent_size, settings.hidden_size),
    )
    error = nn.functional.smooth_l1_loss

    def compute_reconstruction_loss(batch: Tensor, middle: Callable[[Tensor], Tensor]) -> Tensor:
        hidden = first(rows[batch]).relu()
        return error(first_decoder(middle(hidden)), rows[batch]) + SPARSITY_WEIGHT * compute_sparsity_penalty(hidden)

    def reconstruct_hidden(hidden: Tensor) -> Tensor:
        return second_decoder(second(hidden)).relu()

    steps = settings.encoder_steps
    minimize_loss(
        [first, first_decoder],
        lambda batch: compute_reconstruction_loss(batch, nn.Identity()),
        len(rows),
        steps // 4,
        0.01,
    )
    hidden = first(rows).relu().detach()
    minimize_loss(
        [second, second_decoder],
        lambda index: error(reconstruct_hidden(hidden[index]), hidden[index]),
        len(rows),
        steps // 4,
        0.01,
    )
    layers = [first, second, second_decoder, first_decoder]
    minimize_loss(
        layers, lambda batch: compute_reconstruction_loss(batch, reconstruct_hidden), len(rows), steps // 2, 0.005
    )
    with torch.no_grad():
        second.bias.sub_(second(first(rows).relu()).mean(0))  # cosine similarity requires zero-mean latent vectors
    return to_encoder(first, second, mean, std)


def to_encoder(first: nn.Linear, second: nn.Linear, mean: np.ndarray, std: np.ndarray) -> Encoder:
    """Fold the standardisation of the inputs into the first layer."""
    weights, bias, *code = (
        parameter.detach().numpy().copy() for layer in (first, second) for parameter in layer.parameters()
    )
    weights /= std
    return Encoder(weights, bias - weights @ mean, *code)
