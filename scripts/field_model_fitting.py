"""Fit the typed semi-Markov model: maximise the probability of the labelled boundaries, with the states hidden."""

import numpy as np
import torch
from torch.nn import functional

from scripts.field_model_examples import UNLABELLED, restrict_proposals
from sensord.inference.segmentation import field_model, network
from sensord.inference.segmentation.field_model import BOUNDARY, STATE_COUNT, TYPE_KEY
from sensord.inference.segmentation.network import WIDTH, NetworkInput

EXAMPLES_PER_STEP, BYTES_PER_EXAMPLE = 6, 500
HEAD_WEIGHTS = torch.tensor([0.5, 0.7, 0.7])  # of the losses of BOUNDARY, KEYWORD and TYPE_KEY
MOMENTUM, WEIGHT_DECAY = 0.9, 0.03


def _apply_layer(source, message_index, shifts, weights, bias):
    active = source.relu() if source.requires_grad else source
    return _Convolution.apply(active, message_index, shifts, weights, bias)


class _Convolution(torch.autograd.Function):
    """A convolution within messages. It accumulates in place, which is twice as fast as composed operations."""

    @staticmethod
    def forward(context, source, message_index, shifts, weights, bias):
        result, context.taps = bias.repeat(len(source), 1), []
        for shift, tap_weights in zip(shifts, weights.chunk(len(shifts)), strict=True):
            targets, sources = (slice(max(-step, 0), len(source) - max(step, 0)) for step in (shift, -shift))
            mask = (message_index[targets] == message_index[sources])[:, None].float() if shift else None
            rows = source[sources] * mask if shift else source
            result[targets].addmm_(rows, tap_weights)
            context.taps.append((targets, sources, mask, rows, tap_weights))
        return result

    @staticmethod
    def backward(context, gradient):
        source_gradient = torch.zeros_like(gradient) if context.needs_input_grad[0] else None
        for targets, sources, mask, _, tap_weights in context.taps if context.needs_input_grad[0] else ():
            source_gradient[sources].addmm_(
                gradient[targets] if mask is None else gradient[targets] * mask, tap_weights.T
            )
        weight_gradients = [rows.T @ gradient[targets] for targets, _, _, rows, _ in context.taps]
        return source_gradient, None, None, torch.cat(weight_gradients), gradient.sum(0)


def _compute_group_means(rows, group_ids):
    counts = torch.bincount(group_ids).clamp(min=1)[:, None]
    sums = torch.zeros(len(counts), rows.shape[1]).scatter_add(0, group_ids[:, None].expand_as(rows), rows)
    return (sums / counts).gather(0, group_ids[:, None].expand_as(rows))


TORCH_OPERATIONS = network.Operations(_apply_layer, _compute_group_means)


def initialize_model(feature_count):
    """Return random weights for the network, and zeros for the durations and transitions."""
    rng = np.random.default_rng(0)
    input_counts = {"input": feature_count + network.CATEGORY_COUNT, "output": WIDTH}
    input_counts |= {f"convolution_{layer}": 3 * WIDTH for layer in range(len(network.DILATIONS))}
    input_counts |= {f"{name}_{layer}": WIDTH for layer in network.POOLING_LAYERS for name in ("projection", "pooled")}
    model = {
        "durations": np.zeros((STATE_COUNT, field_model.SIZE_BIN_COUNT)),
        "transitions": np.zeros([STATE_COUNT] * 2),
    }
    for name, count in input_counts.items():
        model[name] = rng.normal(0, (0.2 if name == "output" else 0.7) / count**0.5, (count, WIDTH))
        model[f"{name}_bias"] = np.zeros(WIDTH)
    return {name: array.astype(np.float32) for name, array in model.items()}


def _build_batch(examples):
    """Concatenate the network's inputs of `examples`, whose messages and groups stay separate."""
    parts, message_count, group_count = [], 0, 0
    for messages, evidence, _ in examples:
        values, message_index, group_ids = network.build_input(messages, evidence.features, evidence.line_ids)
        parts.append((values, message_index + message_count, group_ids + group_count))
        message_count, group_count = message_count + len(messages), group_count + group_ids.max() + 1
    return NetworkInput(*(torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*parts, strict=True)))


def _compute_loss(model, examples):
    """Return a scalar whose gradient is that of the loss. Each example's weight is the inverse of its field count."""
    outputs = network.run_network(model, _build_batch(examples), TORCH_OPERATIONS)
    labels = np.concatenate([example.labels for example in examples])
    sizes = np.concatenate([example.evidence.sizes for example in examples])
    offsets = np.cumsum([0, *np.concatenate([example.messages.lengths for example in examples])])
    example_weights = [1 / (20 + np.count_nonzero(example.labels[:, 0] == 1)) for example in examples]
    weights = np.repeat(np.float32(example_weights), [len(example.labels) for example in examples])[:, None]
    scores = field_model.score_proposals(model, outputs, sizes, torch.from_numpy)
    free, labelled = (
        field_model.compute_field_posterior(
            offsets, each, scores.detach().numpy(), model["transitions"].detach().numpy()
        )
        for each in (sizes, restrict_proposals(sizes, labels[:, 0]))
    )
    loss = (scores * torch.from_numpy((free.fields - labelled.fields) * weights)).sum()
    loss += (model["transitions"] * torch.from_numpy(free.transitions - labelled.transitions)).sum() * weights.mean()
    return loss + functional.binary_cross_entropy_with_logits(
        outputs[:, BOUNDARY : TYPE_KEY + 1],
        torch.from_numpy(labels).float(),
        torch.from_numpy((labels != UNLABELLED) * weights) * HEAD_WEIGHTS,
        reduction="sum",
    )


def _orthogonalize_matrix(matrix):
    """Approximate the orthogonal factor of `matrix`, as `torch.optim.Muon` does. That uses bfloat16, slow on a CPU."""
    result = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = result.T @ result
        result = torch.addmm(result, result, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), beta=3.4445)
    return result


def fit_field_model(initial_model, sample_example, step_count, learning_rate):
    """Return `initial_model` trained on examples from `sample_example(rng)`, with a linearly decaying learning rate."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    model = {name: torch.tensor(array, requires_grad=True) for name, array in initial_model.items()}
    layers = [name for name in model if f"{name}_bias" in model and name != "output"]
    momenta = {name: torch.zeros_like(model[name]) for name in layers}
    optimizer = torch.optim.AdamW([model[name] for name in model if name not in layers], fused=True)
    rng = np.random.default_rng(0)
    for step in range(step_count):
        examples = [sample_example(rng).select_messages(BYTES_PER_EXAMPLE, rng) for _ in range(EXAMPLES_PER_STEP)]
        _compute_loss(model, examples).backward()
        torch.nn.utils.clip_grad_norm_(model.values(), 5, foreach=True)
        rate = optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 20, 1.5 * (1 - step / step_count), 1)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():  # the Muon update
            for name, momentum in momenta.items():
                weights = model[name]
                update = _orthogonalize_matrix(weights.grad.lerp(momentum.lerp_(weights.grad, 1 - MOMENTUM), MOMENTUM))
                weights.mul_(1 - rate * WEIGHT_DECAY).sub_(update, alpha=0.2 * rate * len(weights) ** 0.5)
                weights.grad = None
    return {name: tensor.detach().numpy() for name, tensor in model.items()}
