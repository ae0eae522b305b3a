"""The rule that divides the reference captures into a test split and cross-validation folds.

    python -m benchmarks.splits

A group is an origin or, within a large origin, one malware family, tool, device or protocol. A quarter of the groups,
chosen by a hash of their names, are the test split: nothing is tuned on them, and their errors are not read.
"""

import csv
import hashlib
import os
import re
from collections import Counter
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sensord.capture.records import SECOND
from sensord.capture.stats import CaptureStats
from sensord.config import Config
lazy from sensord.sources.logs.conn_source import ConnLogSource

REFERENCE_DIRECTORY = Path(os.environ.get("SENSORD_SHARED", Path(__file__).parents[2] / "shared"))
FOLD_COUNT = 5
TEST_FOLD = FOLD_COUNT
_LARGE_ORIGINS = {"iotsentinel", "malware-traffic-analysis", "ndpi", "safest-place"}
# Families and tools whose name is not the first word of all their files' names
_TOOL_NAME = re.compile("dridex|globeimposter|necurs|cryptowall|teslacrypt|hancitor|vawtrak|zeus|regeorg|phishing")


class ListedAttack(NamedTuple):
    label: str
    attackers: tuple[str, ...]
    victims: tuple[str, ...]


class ReferenceCapture(NamedTuple):
    path: Path
    label: str
    attackers: tuple[str, ...]
    victims: tuple[str, ...]
    group: str

    @property
    def attack(self) -> ListedAttack:
        return ListedAttack(self.label, self.attackers, self.victims)

    @property
    def is_test(self) -> bool:
        return _hash_group(self.group) % 4 == 0

    @property
    def fold(self) -> int:
        """Its cross-validation fold, or TEST_FOLD."""
        return TEST_FOLD if self.is_test else _hash_group(self.group) // 4 % FOLD_COUNT


class ReferenceLogSet(NamedTuple):
    """A directory of Zeek logs. The sets have no test split: each is scored by a model that was fitted without it."""

    path: Path
    attacks: tuple[ListedAttack, ...]
    clean_hosts: tuple[str, ...]  # if not empty, all other hosts are unlabelled
    fold: int

    def is_clean_host(self, address: str) -> bool:
        """Return whether what `address` starts counts as benign. Beside an attack, only private hosts do."""
        if self.clean_hosts:
            return address in self.clean_hosts
        is_attacker = any(address in attack.attackers for attack in self.attacks)
        return not self.attacks or (not is_attacker and ip_address(address or "::").is_private)

    def count_days(self) -> float:
        """Return the time from the first connection to the last, in days."""
        source = ConnLogSource(sorted(self.path.rglob("conn*")), Config(), CaptureStats(), Counter())
        times = np.concatenate([batch.flows.records["connection"]["start"] for batch in source.read_batches()])
        return float(np.ptp(times)) / (86_400 * SECOND)


def _hash_group(group: str) -> int:
    return int.from_bytes(hashlib.sha256(group.encode()).digest()[:8])


def _get_group(file_name: str, origin: str) -> str:
    owner, _, name = file_name.lower().partition("__")
    origin = origin or owner
    if origin not in _LARGE_ORIGINS:
        return origin
    tool = _TOOL_NAME.search(name) or re.search("[a-z]{2,}", name.partition("_setup")[0].replace("-", ""))
    return f"{origin}/{tool[0] if tool else name}"


def read_reference_captures(directory: Path = REFERENCE_DIRECTORY) -> list[ReferenceCapture]:
    captures = []
    for manifest in directory / "captures" / "manifest.tsv", directory / "captures-extended" / "manifest.tsv":
        with manifest.open() as file:
            for row in csv.DictReader(file, delimiter="\t"):
                path = manifest.parent / row["file"]
                attackers, victims = (
                    tuple(filter(None, row[key].split(","))) for key in ("attacker_ips", "victim_ips")
                )
                group = _get_group(path.name, row.get("origin", ""))
                captures.append(ReferenceCapture(path, row["label"], attackers, victims, group))
    return captures


def read_reference_log_sets(directory: Path = REFERENCE_DIRECTORY) -> list[ReferenceLogSet]:
    log_sets = []
    with (directory / "zeek-logs" / "manifest.tsv").open() as file:
        for index, row in enumerate(csv.DictReader(file, delimiter="\t")):
            path = directory / "zeek-logs" / row["directory"]
            # The sets with one publisher's planted attacks share a fold; the others take the folds in turn.
            fold = 0 if path.name.startswith("activecm") else 1 + index % (FOLD_COUNT - 1)
            labels, attackers, victims = (
                tuple(filter(None, row[key].split(","))) for key in ("label", "attacker_ips", "victim_ips")
            )
            if labels[0].startswith("benign"):
                log_sets.append(ReferenceLogSet(path, (), victims, fold))
            elif len(labels) == 1:
                log_sets.append(ReferenceLogSet(path, (ListedAttack(labels[0], attackers, victims),), (), fold))
            else:  # the three columns are parallel lists
                columns = zip(labels, attackers, victims, strict=True)
                attacks = tuple(ListedAttack(label, (src,), (dst,)) for label, src, dst in columns)
                log_sets.append(ReferenceLogSet(path, attacks, (), fold))
    return log_sets


if __name__ == "__main__":
    counts = Counter((capture.label, capture.is_test) for capture in read_reference_captures())
    for label in sorted({label for label, _ in counts}):
        print(f"{label:18} development {counts[label, False]:4}  test {counts[label, True]:4}")
