"""Labelled captures: which of their flows are the attack, and the features of those flows as a table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sensord.capture.addresses import to_address, to_halves
from sensord.capture.records import ARP
from sensord.config import Config
from sensord.engine.features import FeatureBatch, FeatureExtractor
from sensord.engine.source import Source
from sensord.schema import features
from sensord.schema.families import BENIGN, get_family
from sensord.sources.packets import PacketSource
from sensord.training.data.manifests import read_entries
from sensord.training.data.table import Table

Keywords = Mapping[str, Sequence[str]]
UNLABELLED = ""
FEATURE_NAMES = tuple(features.ALL)

_PAIR_BONUS = 2  # a pair is preferred to one of its hosts if it has half of that host's flows
_WARM_UP_SNAPSHOTS = 5  # initial snapshots that are excluded if no onset threshold applies


@dataclass(frozen=True)
class LabelledCapture:
    path: Path
    label: str
    attackers: tuple[str, ...] = ()  # empty matches any host
    victims: tuple[str, ...] = ()
    benign_background: bool = False  # whether flows outside the attack are known to be benign
    config: Config = field(default_factory=Config)  # with which it is analysed

    @property
    def source(self) -> str:
        """The file name before `__`, which the captures of one network or tool share."""
        return self.path.name.partition("__")[0]

    def match_attack_pairs(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """Return a mask of the pairs in which `src` is an attacker and `dst` is a victim."""
        return _match_hosts(src, self.attackers) & _match_hosts(dst, self.victims)

    def create_source(self) -> Source:
        return PacketSource.from_captures(self.path, self.config)

    def extract_features(self, keywords: Keywords) -> Iterator[FeatureBatch]:
        """Yield every feature of the capture's snapshots, as the engine computes them."""
        extractor = FeatureExtractor(self.create_source(), self.config, FEATURE_NAMES, keywords)
        return extractor.extract_batches(threaded=False)


def _match_hosts(addresses: np.ndarray, hosts: Sequence[str]) -> np.ndarray:
    if not hosts:
        return np.ones(len(addresses), bool)
    halves = np.array([to_halves(host) for host in hosts])
    return np.isin(addresses["high"] * 3 + addresses["low"], halves[:, 0] * 3 + halves[:, 1])


def infer_attack_hosts(capture: LabelledCapture) -> LabelledCapture:
    """Return `capture` with its most frequent initiator, responder or pair of them as attacker and victim."""
    pairs: Counter[tuple[str, str]] = Counter()
    for batch in capture.create_source().read_batches():
        snapshots = batch.flows.records[batch.snapshot_indices]
        snapshots = snapshots[snapshots["protocol"] != ARP]
        ends, counts = np.unique(np.rec.fromarrays(get_host_pairs(snapshots)), return_counts=True)
        for (src, dst), count in zip(ends.tolist(), counts.tolist(), strict=True):
            for key in (
                (str(to_address(*src)), ""),
                ("", str(to_address(*dst))),
                (str(to_address(*src)), str(to_address(*dst))),
            ):
                pairs[key] += count
    src, dst = max(pairs, key=lambda key: pairs[key] * (_PAIR_BONUS if all(key) else 1), default=("", ""))
    return replace(capture, attackers=(src,) if src else (), victims=(dst,) if dst else ())


def get_host_pairs(snapshots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the initiator and responder address of each of `snapshots` (FLOW)."""
    indices, initiator = np.arange(len(snapshots)), snapshots["connection"]["initiator"]
    return snapshots["addresses"][indices, initiator], snapshots["addresses"][indices, 1 - initiator]


def read_manifest(path: Path) -> list[LabelledCapture]:
    """Read the captures that the manifest at `path` lists."""
    return [
        LabelledCapture(
            entry.path,
            entry.label,
            entry.attackers,
            entry.victims,
            entry.background == BENIGN,
        )
        for entry in read_entries(path)
    ]


def build_capture_table(capture: LabelledCapture, keywords: Keywords, user_confirmed: bool = False) -> Table:
    """Return all features of each labelled flow snapshot, and count the unlabelled ones.

    With `user_confirmed`, the attack's flows are labelled even if none reaches its family's onset thresholds.
    """
    matrices, pairs = [], []
    for batch, _, matrix in capture.extract_features(keywords):
        matrices.append(matrix)
        pairs.append(get_host_pairs(batch.flows.records[batch.snapshot_indices]))
    matrix, (src, dst) = np.concatenate(matrices), map(np.concatenate, zip(*pairs, strict=True))
    labels = label_snapshots(capture, matrix, src, dst, user_confirmed)
    is_labelled = labels != UNLABELLED
    table = Table(FEATURE_NAMES, matrix[is_labelled], labels[is_labelled])
    table.dropped["doubtful"] = int((~is_labelled).sum())
    return table


def label_snapshots(
    capture: LabelledCapture, matrix: np.ndarray, src: np.ndarray, dst: np.ndarray, user_confirmed: bool = False
) -> np.ndarray:
    """Return the label of each row of `matrix`, whose columns are FEATURE_NAMES and whose hosts are `src` and `dst`."""
    if capture.label == BENIGN:
        return np.full(len(matrix), BENIGN)

    def get_column(name: str) -> np.ndarray:
        return matrix[:, FEATURE_NAMES.index(name)]

    attacking, answering = capture.match_attack_pairs(src, dst), capture.match_attack_pairs(dst, src)
    background = ~attacking & ~answering & capture.benign_background
    family = get_family(capture.label)
    if family.group in ("probe", "flood") and (capture.attackers or capture.victims):
        background |= answering & ~attacking & (get_column("is_tcp") > 0)  # a victim's TCP replies are benign
    attack = attacking & (get_column("to_group") == 0)
    indicators = [get_column(name) >= threshold for name, threshold in family.onset_thresholds.items()]
    typical = attack & np.any(indicators, axis=0)
    if family.label_filter:
        typical &= family.label_filter(get_column)
    if indicators and (typical.any() or not user_confirmed):
        attack = typical
    else:
        if user_confirmed:  # every host sends ARP, so it identifies no attack but a sweep
            attack &= get_column("is_arp") == 0
        attack_indices = np.flatnonzero(attack)
        attack[attack_indices[: min(_WARM_UP_SNAPSHOTS, len(attack_indices) // 3)]] = False
    return np.where(attack, capture.label, np.where(background, BENIGN, UNLABELLED))
