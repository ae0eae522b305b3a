"""Neural baselines: fine-tuning, two kinds of replay, a memory autoencoder and a small CNN. Needs torch."""

from collections.abc import Sequence

import numpy as np

from sensord.detect.encoder import scale_features
from sensord.training.data.table import Table, compute_mean_and_std, sample_per_class
from sensord.training.methods.autoencoder import BATCH_SIZE, minimize_loss, seed_torch

import torch  # isort: skip (`autoencoder` reports a missing torch first)
from torch import Tensor, nn  # isort: skip

BUFFER_ROWS = 5000
STEPS = 300  # per round
_cross_entropy = nn.functional.cross_entropy


class FineTuningLearner:
    """Seq-FT: one network, trained on each round in turn."""

    def __init__(self, features: int, classes: Sequence[str], seed: int, rate: float = 0.003) -> None:
        seed_torch(seed)
        self._classes, self._rate, self._rng = classes, rate, np.random.default_rng(seed)
        self._network = self._build_network(features, len(classes))
        self._scaler: tuple[np.ndarray, np.ndarray] | None = None

    def _build_network(self, features: int, classes: int) -> nn.Module:
        return nn.Sequential(nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, classes))

    def _standardise_rows(self, values: np.ndarray) -> Tensor:
        scaled = scale_features(values)
        mean, std = self._scaler = self._scaler or compute_mean_and_std(scaled)
        return torch.from_numpy((scaled - mean) / std)

    def _compute_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return _cross_entropy(self._network(inputs), labels)

    def _update_buffer(self, inputs: Tensor, labels: Tensor) -> None:
        """Store rows for later rounds. Fine-tuning stores none."""

    def learn_round(self, table: Table, is_last: bool) -> None:
        inputs, labels = (
            self._standardise_rows(table.values),
            torch.from_numpy(table.encode_labels(self._classes)).long(),
        )
        steps = max(STEPS, 8 * len(table) // BATCH_SIZE)
        minimize_loss(
            [self._network],
            lambda batch: self._compute_loss(inputs[batch], labels[batch]),
            len(table),
            steps,
            self._rate,
        )
        self._update_buffer(inputs, labels)

    @torch.no_grad()
    def predict_labels(self, values: np.ndarray) -> np.ndarray:
        predictions = [self._network(part).argmax(1) for part in self._standardise_rows(values).split(2048)]
        return np.array(self._classes)[torch.cat(predictions).numpy()]

    def count_retained_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self._network.parameters())


class ReplayLearner(FineTuningLearner):
    """ER: each batch is joined by one from a buffer of raw rows, half benign and half split evenly among attacks.

    DER++ (`distil` above 0) also penalises deviation from the logits stored with those rows.
    """

    def __init__(
        self, features: int, classes: Sequence[str], seed: int, rate: float = 0.003, distil: float = 0
    ) -> None:
        super().__init__(features, classes, seed, rate)
        self._distil = distil
        self._buffer: list[Tensor] = []  # inputs, labels, logits

    def _compute_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if not self._buffer:
            return super()._compute_loss(inputs, labels)
        indices = torch.randint(len(self._buffer[0]), (BATCH_SIZE,))
        old_inputs, old_labels, old_logits = (column[indices] for column in self._buffer)
        logits, replayed = self._network(torch.cat([inputs, old_inputs])).chunk(2)
        drift = nn.functional.mse_loss(replayed, old_logits)
        return _cross_entropy(logits, labels) + _cross_entropy(replayed, old_labels) + self._distil * drift

    @torch.no_grad()
    def _update_buffer(self, inputs: Tensor, labels: Tensor) -> None:
        columns = [inputs, labels, self._network(inputs)]
        if self._buffer:
            columns = [torch.cat(pair) for pair in zip(self._buffer, columns, strict=True)]
        attacks = max(1, len(columns[1].unique()) - 1)
        retained = sample_per_class(columns[1].numpy(), BUFFER_ROWS // 2 // attacks, self._rng, benign_factor=attacks)
        self._buffer = [column[torch.from_numpy(retained)] for column in columns]

    def count_retained_bytes(self) -> int:
        return super().count_retained_bytes() + sum(
            column.nbytes for column in self._buffer[: 3 if self._distil else 2]
        )


class _MemoryNetwork(nn.Module):
    """Rebuilds the latent vector from similar memory slots, as the input of a decoder and a classifier."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 32))
        self.memory = nn.Parameter(torch.randn(256, 32))
        self.decoder = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, features))
        self.head = nn.Linear(32, classes)

    def read_memory(self, inputs: Tensor) -> Tensor:
        similarity = nn.functional.normalize(self.encoder(inputs)) @ nn.functional.normalize(self.memory).T
        return (10 * similarity).softmax(1) @ self.memory

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.read_memory(inputs))


class MemoryAutoencoder(FineTuningLearner):
    _network: _MemoryNetwork

    def _build_network(self, features: int, classes: int) -> nn.Module:
        return _MemoryNetwork(features, classes)

    def _compute_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        recalled = self._network.read_memory(inputs)
        error = nn.functional.smooth_l1_loss(self._network.decoder(recalled), inputs)
        return error + _cross_entropy(self._network.head(recalled), labels)


class ConvolutionalLearner(ReplayLearner):
    """A small CNN over the feature row, with ER's buffer to limit forgetting."""

    def _build_network(self, features: int, classes: int) -> nn.Module:
        return nn.Sequential(
            nn.Unflatten(1, (1, features)),
            *(nn.Conv1d(1, 8, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv1d(8, 16, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(16 * ((features + 3) // 4), 64), nn.ReLU(), nn.Linear(64, classes)),
        )
