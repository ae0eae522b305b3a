"""The flow models' training data: labelled snapshots of the reference captures and logs, and of generated traffic."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from zlib import crc32

import numpy as np

from benchmarks.detection import ROOT_SERVER_GROUP
from benchmarks.splits import FOLD_COUNT, ReferenceLogSet, read_reference_captures, read_reference_log_sets
from sensord.api.flows import FlowReader
from sensord.capture.addresses import to_address
from sensord.capture.records import ARP
from sensord.capture.stats import CaptureStats
from sensord.config import Config
from sensord.engine.features import FeatureExtractor
from sensord.engine.source import Source
from sensord.schema.families import BENIGN, FAMILIES
from sensord.sources.logs import conn_flows
from sensord.sources.logs.conn_source import ConnLogSource
from sensord.training.data.captures import (
    FEATURE_NAMES,
    UNLABELLED,
    LabelledCapture,
    get_host_pairs,
    label_snapshots,
    read_manifest,
)
from sensord.training.detector import fitting

REAL, GENERATED, ROOT_SERVER, LOGS = "real", "generated", "root server", "logs"
_MIN_TUNNEL_NAME_LENGTH = 60
_ICMP_ERROR_ROLE = 3
_DNS_LABELS = {"dns_tunnel", "exfiltration"}
# The families that show in sizes, timing and failures alone. The detectors on records find all that neither model has.
_HEADER_LABELS = {BENIGN, "brute_force", *(name for name, each in FAMILIES.items() if each.group in ("probe", "flood"))}


class Variant(NamedTuple):
    """One of the two bundled flow models."""

    name: str
    features: tuple[str, ...]
    labels: set[str]


PACKETS = Variant("packets", fitting.FEATURES, {*_HEADER_LABELS, *_DNS_LABELS, "icmp_tunnel"})
CONN_LOG = Variant("conn-log", tuple(name for name in fitting.FEATURES if name in conn_flows.FEATURES), _HEADER_LABELS)


class Recording(NamedTuple):
    """The flow snapshots of one capture or set of logs."""

    capture: LabelledCapture
    origin: str  # REAL, GENERATED, ROOT_SERVER or LOGS
    fold: int
    snapshots: np.ndarray  # FLOW [n]
    matrix: np.ndarray  # float32 [n, feature of the variant]
    labels: np.ndarray  # str [n]

    @property
    def flow_count(self) -> int:
        """The number of connections that conn.log would have."""
        is_first = self.snapshots["connection"]["snapshot_count"] == 1
        return int((is_first & (self.snapshots["protocol"] != ARP)).sum())


def _extract_snapshots(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return the snapshots of `source` and all their features, as the engine computes them."""
    batches = FeatureExtractor(source, Config(), FEATURE_NAMES, {}).extract_batches(threaded=False)
    snapshots, matrices = zip(
        *((batch.flows.records[batch.snapshot_indices], matrix) for batch, _, matrix in batches), strict=True
    )
    return np.concatenate(snapshots, dtype=snapshots[0].dtype), np.concatenate(matrices)


def _extract_logged_snapshots(paths: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    return _extract_snapshots(ConnLogSource(paths, Config(), CaptureStats(), Counter()))


def _read_capture(capture: LabelledCapture, variant: Variant) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return snapshots, features and labels. For CONN_LOG, the capture is written as conn.log and read back."""
    if variant is CONN_LOG:
        with TemporaryDirectory() as directory:
            FlowReader(capture.path).write(log := Path(directory, "conn.log"))
            snapshots, matrix = _extract_logged_snapshots([log])
    else:
        snapshots, matrix = _extract_snapshots(capture.create_source())
    labels = label_snapshots(capture, matrix, *get_host_pairs(snapshots))
    column = dict(zip(FEATURE_NAMES, matrix.T, strict=True))
    # Short names and address queries may be look-ups in lists. Only their answers tell, which the DNS detector reads.
    is_long_data_query = (column["rare_queries"] > 0) & (column["name_length"] >= _MIN_TUNNEL_NAME_LENGTH)
    is_ambiguous = np.isin(labels, [*_DNS_LABELS]) & ~is_long_data_query & (column["truncated_names"] <= 0)
    if variant is CONN_LOG:  # a request that was never sent looks like a SYN flood
        is_ambiguous |= (labels == "http_flood") & (column["bytes_sent"] == 0)
    return snapshots, matrix, np.where(is_ambiguous, UNLABELLED, labels)


def _read_log_set(log_set: ReferenceLogSet) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the snapshots, features and labels of what clean hosts start, and of the ICMP errors that they get."""
    snapshots, matrix = _extract_logged_snapshots(sorted(log_set.path.rglob("conn*")))
    src, dst = get_host_pairs(snapshots)
    is_icmp_error = matrix[:, FEATURE_NAMES.index("icmp_role")] == _ICMP_ERROR_ROLE
    hosts, host_indices = np.unique(np.where(is_icmp_error, dst, src), return_inverse=True)
    is_clean = np.array([log_set.is_clean_host(str(to_address(*host))) for host in hosts.tolist()])[host_indices]
    return snapshots[is_clean], matrix[is_clean], np.full(is_clean.sum(), BENIGN)


def _load_arrays(source: LabelledCapture | ReferenceLogSet, variant: Variant, cache: Path) -> list[np.ndarray]:
    path = cache / variant.name / f"{source.path.parent.name} {source.path.name}.npz"
    if not path.exists():
        is_logs = isinstance(source, ReferenceLogSet)
        snapshots, matrix, labels = _read_log_set(source) if is_logs else _read_capture(source, variant)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, snapshots, matrix[:, [*map(FEATURE_NAMES.index, variant.features)]], labels)
    with np.load(path) as arrays:
        return list(arrays.values())


def read_recordings(variant: Variant, generated: Path, cache: Path) -> Iterator[Recording]:
    """Yield the training data of `variant`. The directory `cache` keeps the features; delete it when they change."""
    for each in read_reference_captures():
        if each.label in variant.labels:
            capture = LabelledCapture(each.path, each.label, each.attackers, each.victims)
            origin = ROOT_SERVER if each.group == ROOT_SERVER_GROUP else REAL
            yield Recording(capture, origin, each.fold, *_load_arrays(capture, variant, cache))
    for capture in read_manifest(generated / "manifest.tsv"):
        if capture.label in variant.labels:
            fold = crc32(capture.path.name.encode()) % FOLD_COUNT
            yield Recording(capture, GENERATED, fold, *_load_arrays(capture, variant, cache))
    if variant is CONN_LOG:
        for log_set in read_reference_log_sets():
            capture = LabelledCapture(log_set.path, BENIGN)
            yield Recording(capture, LOGS, log_set.fold, *_load_arrays(log_set, variant, cache))
