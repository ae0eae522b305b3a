"""The stored form of a model's components: the key, dtype and shape of each array in format 1.

Kernels do not check indices, so every array is validated when it is read.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sensord.detect.encoder import Encoder
from sensord.detect.forest import MAX_RANK, Forest, TreeClassifier
from sensord.detect.memory import Memory
from sensord.detect.metadata import Method
from sensord.detect.schema import check_array, check_range, check_shape
from sensord.detect.soinn import Layer, Topology

Arrays = Mapping[str, np.ndarray]


class _StoredArray(NamedTuple):
    key: str
    dtype: type
    axis_count: int


# By component type, then by field. Fields may be renamed; stored keys may not.
_STORED_ARRAYS: dict[type, dict[str, _StoredArray]] = {
    Encoder: {
        "hidden_weights": _StoredArray("hidden_weights", np.float32, 2),
        "hidden_bias": _StoredArray("hidden_bias", np.float32, 1),
        "latent_weights": _StoredArray("code_weights", np.float32, 2),
        "latent_bias": _StoredArray("code_bias", np.float32, 1),
    },
    Memory: {
        "prototypes": _StoredArray("prototypes", np.float32, 2),
        "labels": _StoredArray("labels", np.int32, 1),
        "min_similarity": _StoredArray("sure", np.float32, 1),
    },
    Forest: {
        "bias": _StoredArray("bias", np.float32, 1),
        "trees": _StoredArray("trees", np.uint32, 2),
        "columns": _StoredArray("columns", np.uint32, 1),
        "nodes": _StoredArray("nodes", np.float32, 2),
    },
    Layer: {
        "nodes": _StoredArray("nodes", np.float32, 2),
        "labels": _StoredArray("labels", np.int32, 1),
    },
}


def pack_components(encoder: Encoder, memory: Memory, classifier: TreeClassifier | Topology) -> Arrays:
    """Return all arrays by their stored key."""
    components: dict[str, Any] = {"encoder": encoder, "memory": memory}
    if isinstance(classifier, TreeClassifier):
        components |= {"gate": classifier.binary, "family": classifier.multiclass, "taught": classifier.incremental}
    else:
        components |= {"first": classifier.first, "second": classifier.second}
    return {
        f"{prefix}.{stored.key}": getattr(component, field_name)
        for prefix, component in components.items()
        for field_name, stored in _STORED_ARRAYS[type(component)].items()
    }


def unpack_components(
    arrays: Arrays, method: Method, feature_count: int, class_count: int
) -> tuple[Encoder, Memory, TreeClassifier | Topology]:
    """Invert `pack_components`. Raise KeyError for a missing array and ValueError for an inconsistent one."""
    encoder = _read_encoder(arrays, feature_count)
    latent_size = len(encoder.latent_bias)
    memory = _read_memory(arrays, latent_size, class_count)
    if method != "memory-lgbm":
        first = _read_layer(arrays, "first", latent_size, class_count)
        second = _read_layer(arrays, "second", latent_size + class_count, class_count)
        return encoder, memory, Topology(first, second)
    input_count = feature_count + latent_size
    trees = TreeClassifier(
        binary=_read_forest(arrays, "gate", input_count),
        multiclass=_read_forest(arrays, "family", input_count),
        incremental=_read_forest(arrays, "taught", input_count),
    )
    _check_not_empty("gate.bias", trees.binary.bias)
    check_shape("family.bias", trees.multiclass.bias, (class_count - 1,))
    return encoder, memory, trees


def _read_component[Component](component_type: type[Component], arrays: Arrays, prefix: str) -> Component:
    fields = {}
    for field_name, stored in _STORED_ARRAYS[component_type].items():
        key = f"{prefix}.{stored.key}"
        check_array(key, arrays[key], stored.dtype, stored.axis_count)
        fields[field_name] = arrays[key]
    return component_type(**fields)


def _check_not_empty(name: str, array: np.ndarray) -> None:
    if not len(array):
        raise ValueError(f"{name} has shape {array.shape}; expected at least one element")


def _read_encoder(arrays: Arrays, feature_count: int) -> Encoder:
    encoder = _read_component(Encoder, arrays, "encoder")
    hidden_size = len(encoder.hidden_bias)
    check_shape("encoder.hidden_weights", encoder.hidden_weights, (hidden_size, feature_count))
    check_shape("encoder.code_weights", encoder.latent_weights, (len(encoder.latent_bias), hidden_size))
    return encoder


def _read_memory(arrays: Arrays, latent_size: int, class_count: int) -> Memory:
    memory = _read_component(Memory, arrays, "memory")
    _check_not_empty("memory.labels", memory.labels)
    check_range("memory.labels", memory.labels, 0, class_count)
    check_shape("memory.prototypes", memory.prototypes, (len(memory.labels), latent_size))
    check_shape("memory.sure", memory.min_similarity, memory.labels.shape)
    return memory


def _read_layer(arrays: Arrays, prefix: str, input_count: int, class_count: int) -> Layer:
    layer = _read_component(Layer, arrays, prefix)
    check_shape(f"{prefix}.nodes", layer.nodes, (len(layer.labels), input_count))
    check_range(f"{prefix}.labels", layer.labels, 0, class_count)
    return layer


def _read_forest(arrays: Arrays, prefix: str, input_count: int) -> Forest:
    forest = _read_component(Forest, arrays, prefix)
    check_shape(f"{prefix}.trees", forest.trees, (len(forest.trees), 2))
    output_indices, node_counts = forest.trees.T
    check_range(f"{prefix}.trees[:, 0]", output_indices, 0, len(forest.bias))
    check_range(f"{prefix}.trees[:, 1]", node_counts, 1, MAX_RANK)
    node_count = int(node_counts.sum())
    check_shape(f"{prefix}.columns", forest.columns, (node_count,))
    check_shape(f"{prefix}.nodes", forest.nodes, (node_count, 3))
    check_range(f"{prefix}.columns", forest.columns, 0, input_count)
    threshold_count = np.diff(forest.ranked.threshold_offsets).max(initial=0)
    if threshold_count > MAX_RANK:
        raise ValueError(f"{prefix}.nodes has {threshold_count} thresholds for one input; the limit is {MAX_RANK}")
    return forest
