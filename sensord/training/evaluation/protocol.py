"""The evaluation protocol: the split of a table into rounds, and the metrics, which are percentages."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from sensord.errors import SensordError
from sensord.schema.families import BENIGN
from sensord.training.data.table import Table

MIN_TEST_ROWS = 30  # a smaller class is trained and reported, but excluded from the means
Metrics = dict[str, Any]

_KDD_FAMILIES = {
    "DoS": "back land neptune pod smurf teardrop apache2 udpstorm processtable mailbomb",
    "Probe": "satan ipsweep nmap portsweep mscan saint",
    "U2R": "buffer_overflow loadmodule rootkit perl sqlattack xterm ps",
    "R2L": "ftp_write guess_passwd imap multihop phf spy warezclient warezmaster httptunnel named sendmail "
    "snmpgetattack snmpguess worm xlock xsnoop",
}
_KDD_FAMILY = {attack: family for family, attacks in _KDD_FAMILIES.items() for attack in attacks.split()}


class Learner(Protocol):
    def learn_round(self, table: Table, is_last: bool) -> None:
        """Train on one round's rows. Multiclass predictions are evaluated only after the round with `is_last`."""

    def predict_labels(self, values: np.ndarray) -> np.ndarray:
        """Return a class name for each row."""

    def count_retained_bytes(self) -> int:
        """Return the size of the state that carries over between rounds."""


def map_labels(table: Table, name: Callable[[str], str]) -> Table:
    classes = table.classes
    return replace(table, labels=np.array([name(label) for label in classes])[table.encode_labels(classes)])


def map_kdd_families(table: Table) -> Table:
    """Map KDD's attack labels to its four families. Return any other table unchanged."""
    is_kdd = set(table.classes[1:]) <= _KDD_FAMILY.keys()
    return map_labels(table, lambda label: _KDD_FAMILY.get(label, label)) if is_kdd else table


def split_table(table: Table, seed: int) -> tuple[Table, Table]:
    """Return a stratified split: 70% for training and 30% for testing."""
    order = np.random.default_rng(seed).permutation(len(table))
    tested = np.zeros(len(table), bool)
    for label in table.classes:
        members = order[table.labels[order] == label]
        tested[members[: round(0.3 * len(members))]] = True
    return table.select_rows(order[~tested[order]]), table.select_rows(tested)


def build_rounds(table: Table, stages: Sequence[Sequence[str]]) -> list[Table]:
    """Return a table for each stage: its attacks and a disjoint partition of the benign rows."""
    partitions = np.array_split(np.flatnonzero(table.labels == BENIGN), len(stages))
    if not len(partitions[-1]):
        raise SensordError("the table has fewer benign rows than attacks; evaluate one with more")
    return [
        table.select_rows(np.concatenate([partition, np.flatnonzero(np.isin(table.labels, attacks))]))
        for partition, attacks in zip(partitions, stages, strict=True)
    ]


def list_evaluated_attacks(test: Table) -> list[str]:
    counted = [attack for attack in test.classes[1:] if (test.labels == attack).sum() >= MIN_TEST_ROWS]
    if not counted:
        raise SensordError(f"no attack has {MIN_TEST_ROWS} distinct test rows; evaluate a larger table")
    return counted


def _compute_percentage(hits: np.ndarray) -> float:
    return 100 * float(hits.mean()) if len(hits) else float("nan")


def _compute_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    return 200 * float((truth & predicted).sum() / (truth.sum() + predicted.sum()))


def compute_metrics(test: Table, predicted: np.ndarray) -> Metrics:
    """Return the metrics of `predicted`. An attack row is `detected` by any attack label, `named` by its own."""
    flagged, counted = predicted != BENIGN, list_evaluated_attacks(test)
    members = {label: test.labels == label for label in test.classes}
    false_positives = _compute_percentage(flagged[members[BENIGN]])
    detected = {attack: _compute_percentage(flagged[members[attack]]) for attack in test.classes[1:]}
    return {
        "ACC": float(np.mean([100 - false_positives + detected[attack] for attack in counted]) / 2),
        "F1": _compute_f1(~members[BENIGN], flagged),
        "macro-F1": float(np.mean([_compute_f1(members[label], predicted == label) for label in (BENIGN, *counted)])),
        "FPR": false_positives,
        "detected": detected,
        "named": {label: _compute_percentage(predicted[rows] == label) for label, rows in members.items()},
    }


def run_stages(learner: Learner, train: Table, test: Table, stages: Sequence[Sequence[str]]) -> Metrics:
    """Train on each of `stages` in order, and evaluate after each."""
    history, seconds = [], 0.0
    for stage, table in enumerate(build_rounds(train, stages)):
        started = time.process_time()
        learner.learn_round(table, is_last=stage == len(stages) - 1)
        seconds += time.process_time() - started
        history.append(compute_metrics(test, learner.predict_labels(test.values)))
    taught_at = {attack: index for index, attacks in enumerate(stages) for attack in attacks if attack in test.labels}
    accuracies = [
        [(100 - after["FPR"] + after["detected"][attack]) / 2 for after in history[taught_at[attack] :]]
        for attack in list_evaluated_attacks(test)
        if attack in taught_at
    ]
    forgotten = [max(task[:-1]) - task[-1] for task in accuracies if len(task) > 1]
    return history[-1] | {
        "FM": float(np.mean(forgotten)) if forgotten else 0.0,
        "LA": float(np.mean([task[0] for task in accuracies])),
        "untaught": {attack: history[index - 1]["detected"][attack] for attack, index in taught_at.items() if index},
        "seconds": seconds,
        "MB": learner.count_retained_bytes() / 1e6,
    }


def run_rounds(learner: Learner, train: Table, test: Table, seed: int) -> Metrics:
    """Run one attack per round, in shuffled order."""
    order = np.random.default_rng(seed).permutation(train.classes[1:]).tolist()
    return run_stages(learner, train, test, [[attack] for attack in order])
