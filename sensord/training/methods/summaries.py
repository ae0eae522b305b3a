"""Summaries that replace the training rows: micro-clusters, each with the statistics of similar rows of one class.

The statistics are of scaled features and independent of any model. Incremental updates replay rows drawn from them.
"""

import heapq
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from sensord.detect import schema
from sensord.storage import tensor_file
from sensord.training.data.table import Rows, compute_mean_and_std

MIN_CLUSTER_ROWS = 3  # unless the class has fewer
MAX_CLUSTERS = 6000
_ROWS_PER_CLUSTER = 30  # larger inputs are subsampled to this many rows per cluster
_BENIGN_FACTOR = 4
_MAX_SCALED_VALUE = 64
_MAX_COMPRESSION_RATIO, _ANY_RATIO_BYTES = 250, 64 << 10  # zlib level 1 stays below this, even for zeros


@dataclass(frozen=True, eq=False)
class Summaries:
    features: tuple[str, ...]
    classes: tuple[str, ...]
    labels: np.ndarray  # int32 [cluster_count]: indices into `classes`
    counts: np.ndarray  # float32 [cluster_count]: the total weight of each cluster's rows
    statistics: np.ndarray  # float32 [cluster_count, 4, feature_count]: mean, standard deviation, minimum, maximum

    def __len__(self) -> int:
        return len(self.labels)

    def to_section(self) -> tensor_file.Section:
        compressed = np.frombuffer(zlib.compress(self.statistics.tobytes(), 1), np.uint8)
        arrays = {"labels": self.labels, "counts": self.counts, "shapes": compressed}
        return {"features": self.features, "classes": self.classes}, arrays

    @classmethod
    def from_section(cls, section: tensor_file.Section) -> Summaries:
        """Parse `section`. Call it within `tensor_file.translate_parse_errors`."""
        header, arrays = section
        features = msgspec.convert(header["features"], schema.Features)
        classes, labels = msgspec.convert(header["classes"], schema.Classes), arrays["labels"]
        schema.check_names(features, classes)
        schema.check_array("labels", labels, np.int32, 1, len(classes) - 1)
        schema.check_array("counts", arrays["counts"], np.float32, 1)
        schema.check_shape("counts", arrays["counts"], labels.shape)
        schema.check_range("labels", labels, 0, len(classes))
        if (min_count := arrays["counts"].min()) <= 1e-15:
            raise ValueError(f"counts contains {min_count}; expected positive weights")
        if empty_labels := set(range(1, len(classes))) - set(labels.tolist()):
            raise ValueError(f"the class {classes[min(empty_labels)]!r} has no cluster")
        compressed, size = arrays["shapes"].tobytes(), 16 * len(labels) * len(features)
        if size > max(_ANY_RATIO_BYTES, _MAX_COMPRESSION_RATIO * len(compressed)):
            raise ValueError(f"shapes has {len(compressed):,} compressed bytes, too few for {size:,} bytes")
        decompressed = zlib.decompressobj().decompress(compressed, size + 1)
        statistics = np.frombuffer(decompressed, np.float32).reshape(len(labels), 4, len(features))
        schema.check_array("shapes", statistics, np.float32, 3, _MAX_SCALED_VALUE)
        return cls(features, classes, labels, arrays["counts"], statistics)

    def draw_rows(self, cluster_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw one scaled row from each of the clusters `cluster_indices`.

        Each feature follows the beta distribution with the cluster's mean, variance and bounds, which also represents a
        binary feature, or a constant one with outliers.
        """
        rows, std, low, high = (self.statistics[:, part][cluster_indices] for part in range(4))
        varies = (high > low) & (std > 0)
        low, width = low[varies].astype(np.float64), (high - low)[varies]
        mean = np.clip((rows[varies] - low) / width, 1e-6, 1 - 1e-6)
        concentration = np.maximum(mean * (1 - mean) * (width / std[varies]) ** 2 - 1, 1e-3)
        rows[varies] = low + width * rng.beta(mean * concentration, (1 - mean) * concentration)
        return rows

    def merge_clusters(self) -> Summaries:
        """Return summaries of the same rows with about half as many clusters."""
        clusters = []
        for label in np.unique(self.labels):
            members = np.flatnonzero(self.labels == label)
            clusters += [
                members[cluster]
                for cluster in _partition_points(_compute_ranks(self.statistics[members, 0]), (len(members) + 1) // 2)
            ]
        statistics = []
        for cluster in clusters:
            means, stds, lows, highs = self.statistics[cluster].astype(np.float64).transpose(1, 0, 2)
            mean = np.average(means, 0, self.counts[cluster])
            variance = np.average(stds**2 + (means - mean) ** 2, 0, self.counts[cluster])
            statistics.append([mean, np.sqrt(variance), lows.min(0), highs.max(0)])
        counts = np.array([self.counts[cluster].sum() for cluster in clusters], np.float32)
        labels = self.labels[[cluster[0] for cluster in clusters]]
        return replace(self, labels=labels, counts=counts, statistics=np.array(statistics, np.float32))


def summarise_rows(
    features: Sequence[str], classes: Sequence[str], rows: Rows, max_clusters: int, rng: np.random.Generator
) -> Summaries:
    """Cluster `rows`: at most `max_clusters` per attack, 4 times that for benign, and about MAX_CLUSTERS in all."""
    scaled, labels, weights = rows
    cluster_labels, counts, statistics = [], [], []
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        limit = min(max_clusters, MAX_CLUSTERS // len(classes)) if label else max_clusters * _BENIGN_FACTOR
        sample = rng.permutation(members)[: max(limit * _ROWS_PER_CLUSTER, 2000)]
        weight_factor = weights[members].sum() / weights[sample].sum()
        for cluster in _partition_points(_compute_ranks(scaled[sample]), limit):
            cluster_rows = scaled[sample[cluster]].astype(np.float64)
            cluster_labels.append(label)
            counts.append(weights[sample[cluster]].sum() * weight_factor)
            statistics.append([cluster_rows.mean(0), cluster_rows.std(0), cluster_rows.min(0), cluster_rows.max(0)])
    arrays = np.array(cluster_labels, np.int32), np.array(counts, np.float32), np.array(statistics, np.float32)
    return Summaries(tuple(features), tuple(classes), *arrays)


def _compute_ranks(rows: np.ndarray) -> np.ndarray:
    """Return each value's mid-rank in its column, plus a quarter of its z-score. Trees depend only on order."""
    ranks = np.empty_like(rows)
    for index, column in enumerate(rows.T):
        _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
        ranks[:, index] = ((counts.cumsum() - counts / 2) / len(rows))[inverse]
    mean, std = compute_mean_and_std(rows)
    return ranks + (rows - mean) / std / 4


def _partition_points(points: np.ndarray, limit: int) -> list[np.ndarray]:
    """Run bisecting k-means: split the cluster with the largest scatter until there are `limit` clusters."""
    finished: list[np.ndarray] = []
    heap = [(0.0, 0, np.arange(len(points)))]
    while heap and len(heap) + len(finished) < limit:
        scatter, _, cluster = heapq.heappop(heap)
        if len(cluster) < 2 * MIN_CLUSTER_ROWS or (scatter > -1e-9 and len(cluster) < len(points)):
            finished.append(cluster)
            continue
        for half in _bisect_points(points[cluster]):
            heapq.heappush(
                heap, (-float(points[cluster[half]].var(0).sum()) * len(half), cluster[half[0]], cluster[half])
            )
    return finished + [cluster for _, _, cluster in heap]


def _bisect_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `points` along their principal axis, at the cut that maximises the between-cluster variance."""
    centred = points - points.mean(0)
    projection = centred @ centred[np.einsum("ij,ij->i", centred, centred).argmax()]
    for _ in range(2):
        projection = centred @ (projection / (np.abs(projection).max() + 1e-20) @ centred)
    order = np.argsort(projection, kind="stable")
    sizes = np.arange(MIN_CLUSTER_ROWS, len(points) - MIN_CLUSTER_ROWS + 1)
    gain = projection[order].cumsum(dtype=np.float64)[sizes - 1] ** 2 / (sizes * (len(points) - sizes))
    cut = sizes[gain.argmax()]
    return order[:cut], order[cut:]
