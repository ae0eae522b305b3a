"""The experiments. Each yields (row name, metrics) for one seed and one data set."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sensord.errors import SensordError
from sensord.schema.families import BENIGN
from sensord.training.data.table import Table, concatenate_tables
from sensord.training.evaluation import protocol
from sensord.training.evaluation.learners import IncrementalLearner, MemorylessLearner, PublishedLearner
from sensord.training.evaluation.networks import (
    ConvolutionalLearner,
    FineTuningLearner,
    MemoryAutoencoder,
    ReplayLearner,
)
from sensord.training.evaluation.protocol import Metrics, compute_metrics, run_rounds, split_table
from sensord.training.settings import Settings
lazy from sensord.training.evaluation.classical import KnnSvm, predict_with_other_classifiers

Results = Iterator[tuple[str, Metrics]]

_RATES = [{"rate": 0.001}, {"rate": 0.005}]
_BASELINES: dict[str, tuple[Any, list[dict[str, float]]]] = {  # the learner class and its candidate settings
    "Seq-FT": (FineTuningLearner, [{"rate": 0.0002}, *_RATES]),
    "ER": (ReplayLearner, [*_RATES, {"rate": 0.015}]),
    "DER++": (ReplayLearner, [{"rate": 0.005, "distil": weight} for weight in (0.001, 0.01, 0.1)]),
}
_CLUSTER_COUNTS = (5, 20, 100, 600)
_CIC_GROUPS = {"Web Attack": "web attack", "Brute Force": "patator", "DoS": "dos|heartbleed", "PortScan": "portscan"}
_CIC_STAGES = [["Bot", "DoS", "Infiltration"], ["PortScan"], ["Web Attack"], ["Brute Force"]]


@dataclass
class Dataset:
    files: Sequence[Table]
    table: Table  # the files pooled, without duplicates
    tuned: dict[str, dict[str, float]] = field(default_factory=dict)  # each baseline's settings, once chosen

    @classmethod
    def from_tables(cls, tables: Sequence[Table]) -> Dataset:
        files = [protocol.map_kdd_families(table) for table in tables]
        return cls(files, concatenate_tables(files).drop_duplicates())


def _train_jointly(settings: Settings, train: Table, test: Table) -> tuple[IncrementalLearner, Metrics]:
    learner = IncrementalLearner(settings)
    learner.learn_round(train, is_last=True)
    return learner, compute_metrics(test, learner.predict_labels(test.values))


def _compute_upper_bound(train: Table, test: Table, seed: int) -> Metrics:
    plain = Settings(select="none", balance="none", tree_inputs="features", early_exit=False, seed=seed)
    return _train_jointly(replace(plain, encoder_steps=1, max_clusters=1), train, test)[1]


def run_continual(data: Dataset, seed: int) -> Results:
    train, test = split_table(data.table, seed)
    yield "Memory-LGBM", run_rounds(IncrementalLearner(Settings(seed=seed)), train, test, seed)
    yield "All data at once", _compute_upper_bound(train, test, seed)


def run_baselines(data: Dataset, seed: int) -> Results:
    """Run each baseline with the settings that had the best ACC on a split of the first seed's training rows."""
    train, test = split_table(data.table, seed)
    shape = len(train.names), train.classes, seed
    for name, (kind, choices) in _BASELINES.items():
        if name not in data.tuned:
            scores = [run_rounds(kind(*shape, **choice), *split_table(train, seed), seed)["ACC"] for choice in choices]
            data.tuned[name] = choices[int(np.argmax(scores))]
        yield name, run_rounds(kind(*shape, **data.tuned[name]), train, test, seed) | {"chosen": data.tuned[name]}


def run_published(data: Dataset, seed: int) -> Results:
    train, test = split_table(data.table, seed)
    yield "The paper's setting", run_rounds(PublishedLearner(seed), train, test, seed)
    yield "Memory autoencoder", run_rounds(MemoryAutoencoder(len(train.names), train.classes, seed), train, test, seed)


def run_ablations(data: Dataset, seed: int) -> Results:
    """Run the ablations with joint training, in which every component is fitted on real rows."""
    train, test = split_table(data.table, seed)
    default = Settings(seed=seed, max_clusters=1)
    learner, metrics = _train_jointly(default, train, test)
    yield "Memory-LGBM", metrics
    variants: dict[str, dict[str, Any]] = {
        "Without DOA": {"select": "none"},
        "EHO for DOA": {"select": "eho"},
        "Without ADASYN": {"balance": "none"},
        "SMOTE for ADASYN": {"balance": "smote"},
        "Without the early exit": {"early_exit": False},
        "Without the encoder": {"tree_inputs": "features", "early_exit": False},
        "Trees on the code alone": {"tree_inputs": "code", "select": "none"},
    }
    for name, change in variants.items():
        yield name, _train_jointly(replace(default, **change), train, test)[1]
    for name, predicted in predict_with_other_classifiers(learner.model, default, train, test).items():
        yield name, compute_metrics(test, predicted)


def run_components(data: Dataset, seed: int) -> Results:
    """Run the rounds without the encoder, and without the memory that carries earlier rounds."""
    train, test = split_table(data.table, seed)
    default = Settings(seed=seed)
    learners = {
        "Memory-LGBM": IncrementalLearner(default),
        "Without the encoder": IncrementalLearner(replace(default, tree_inputs="features", early_exit=False)),
        "Without the memory": MemorylessLearner(default),
    }
    for name, learner in learners.items():
        yield name, run_rounds(learner, train, test, seed)


def run_cluster_counts(data: Dataset, seed: int) -> Results:
    train, test = split_table(data.table, seed)
    for count in _CLUSTER_COUNTS:
        yield (
            str(count),
            run_rounds(IncrementalLearner(Settings(seed=seed, max_clusters=count, select="none")), train, test, seed),
        )


def run_official_split(data: Dataset, seed: int) -> Results:
    """Train on the first file and test on the second, as NSL-KDD is published."""
    if len(data.files) != 2:
        raise SensordError("the experiment `official` needs two tables: the training file, then the test file")
    names = concatenate_tables(data.files).names
    train, test = (table.select_features(names) for table in data.files)
    train = train.drop_duplicates()
    train = train.select_rows(np.random.default_rng(seed).permutation(len(train)))
    yield "Memory-LGBM", run_rounds(IncrementalLearner(Settings(seed=seed)), train, test, seed)
    yield "All data at once", _compute_upper_bound(train, test, seed)


def run_soinn(data: Dataset, seed: int) -> Results:
    """Run the second paper's stages on CICIDS2017; elsewhere, the larger half of the attacks, then one at a time."""
    table, stages = protocol.map_labels(data.table, _get_cic_group), _CIC_STAGES
    if set(table.classes[1:]) != {attack for stage in stages for attack in stage}:
        table = data.table
        attacks = sorted(table.classes[1:], key=lambda attack: -(table.labels == attack).sum())
        half = (len(attacks) + 1) // 2
        stages = [attacks[:half], *([attack] for attack in attacks[half:])]
    train, test = split_table(table, seed)
    settings = Settings(method="soinn", select="none", seed=seed)
    learners: dict[str, protocol.Learner] = {
        "SOINN": IncrementalLearner(settings, evaluate_each_round=False),
        "Deep-SOINN": IncrementalLearner(replace(settings, method="deep-soinn"), evaluate_each_round=False),
        "SOINN, frozen encoder": IncrementalLearner(replace(settings, tune_encoder=False), evaluate_each_round=False),
        "KNN-SVM": KnnSvm(),
        "CNN with replay": ConvolutionalLearner(len(train.names), train.classes, seed),
    }
    old = [BENIGN, *stages[0]]
    counted = [label for label in old if label in (BENIGN, *protocol.list_evaluated_attacks(test))]
    for name, learner in learners.items():
        for index, stage in enumerate(protocol.build_rounds(train, stages), 1):
            learner.learn_round(stage, is_last=index == len(stages))
        metrics = compute_metrics(test, learner.predict_labels(test.values))
        named = metrics["named"]
        new = {attack: recall for attack, recall in named.items() if attack not in old}
        yield name, metrics | new | {"old classes": float(np.mean([named[label] for label in counted]))}


def _get_cic_group(label: str) -> str:
    return next((group for group, pattern in _CIC_GROUPS.items() if re.search(pattern, label.casefold())), label)


EXPERIMENTS: dict[str, Callable[[Dataset, int], Results]] = {
    "continual": run_continual,
    "baselines": run_baselines,
    "published": run_published,
    "ablations": run_ablations,
    "components": run_components,
    "slots": run_cluster_counts,
    "official": run_official_split,
    "soinn": run_soinn,
}
