"""Fit the models of the protocol learner, and write the bundled file.

    python -m scripts.train_protocol_models

Each typed model is pretrained on synthetic protocols, then fine-tuned on the development and auxiliary protocols too.
"""

import zlib
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from benchmarks import protocols_corpus as corpus
from benchmarks.protocols_dissection import subsample_evenly
from benchmarks.protocols_fields import TEXT_PROTOCOLS
from benchmarks.protocols_synthetic import SyntheticProtocol
from benchmarks.protocols_synthetic_text import SyntheticTextProtocol
from scripts import field_model_examples as examples
from scripts.field_model_fitting import fit_field_model, initialize_model
from scripts.type_key_fitting import build_key_examples, fit_key_trees
from sensord.inference.segmentation.field_model import BUNDLED_MODELS_PATH, FieldModels

FOLD_COUNT = 3
UNRELIABLE_PROTOCOLS = {"x11"}  # scored but not fitted on: most of its messages are other protocols on its port
# Relatives share a fold, so that cross-validation does not fit on one and score the other.
RELATIVES = {"nbns": "dns", "mdns": "dns", "nbdgm": "smb", "classicstun": "stun", "cip": "enip", "ses": "s7comm"}
RELATIVES |= {"nfs": "rpc", "mount": "rpc", "ldap": "snmp", "kerberos": "snmp", "ssdp": "http", "smtp": "ftp"}
SAMPLES_PER_PROTOCOL = 16
STORED_BYTES = 2500  # of each example
KEY_SYNTHETIC_COUNT = 400


class Schedule(NamedTuple):
    synthetic_count: int
    pretraining_steps: int
    fine_tuning_steps: int
    real_fraction: float  # of the examples in fine-tuning
    tuned_weight: float  # of the fine-tuned model in its mean with the pretrained one; chosen by cross-validation


BINARY_SCHEDULE, TEXT_SCHEDULE = Schedule(2000, 2000, 600, 0.6, 0.6), Schedule(600, 500, 400, 0.55, 1.0)


def assign_folds(protocols):
    """Return the fold of each of `protocols`. Text and binary protocols are each spread evenly, in name order."""
    folds = {}
    for is_text in False, True:
        names = [name for name in protocols if (name in TEXT_PROTOCOLS) == is_text and name not in RELATIVES]
        folds |= {name: index % FOLD_COUNT for index, name in enumerate(names)}
    return {name: folds[RELATIVES.get(name, name)] for name in protocols}


class FieldModelTrainer:
    """Fits the typed model of one encoding."""

    def __init__(self, protocols, folds, is_text):
        self._protocols, self._folds = protocols, folds
        self._is_text, self._schedule = is_text, TEXT_SCHEDULE if is_text else BINARY_SCHEDULE

    def _build_examples(self, samples, key_offset, rng):
        built = (examples.build_example(rows, self._is_text, key_offset) for rows in samples)
        return [example.select_messages(STORED_BYTES, rng) for example in built if example]

    @cached_property
    def synthetic_examples(self):
        rng, result = np.random.default_rng(0), []
        for seed in range(self._schedule.synthetic_count):
            count = rng.choice([6, 15, 30, 60, 60])
            if self._is_text:
                result += self._build_examples([SyntheticTextProtocol(seed).generate_rows(count)], None, rng)
            else:
                rows = (protocol := SyntheticProtocol(seed)).generate_rows(count)
                result += self._build_examples([rows], protocol.key_offset, rng)
        return result

    @cached_property
    def real_examples(self):
        result = {}
        for name, rows in self._protocols.items():
            if (name in TEXT_PROTOCOLS) == self._is_text and name not in UNRELIABLE_PROTOCOLS:
                rng = np.random.default_rng(zlib.crc32(name.encode()))
                samples = [examples.sample_rows(rows, rng) for _ in range(min(SAMPLES_PER_PROTOCOL, len(rows) // 2))]
                if not self._is_text:
                    samples[1::3] = map(examples.swap_byte_order, samples[1::3])
                    samples[1::2] = [examples.substitute_bytes(sample, rng) for sample in samples[1::2]]
                key_offset = None if self._is_text else examples.find_key_offset(rows)
                result[name] = self._build_examples(samples, key_offset, rng)
        return {name: built for name, built in result.items() if built}

    def _sample_synthetic(self, rng):
        return self.synthetic_examples[rng.integers(len(self.synthetic_examples))]

    @cached_property
    def pretrained_model(self):
        model = initialize_model(len(self.synthetic_examples[0].evidence.features))
        return fit_field_model(model, self._sample_synthetic, self._schedule.pretraining_steps, learning_rate=0.006)

    def fine_tune_model(self, fold):
        """Return the model that is fitted without `fold`. A protocol with few messages has few examples."""
        real = [each for name, built in self.real_examples.items() if self._folds[name] != fold for each in built]

        def sample_example(rng):
            is_real = rng.random() < self._schedule.real_fraction
            return real[rng.integers(len(real))] if is_real else self._sample_synthetic(rng)

        tuned = fit_field_model(self.pretrained_model, sample_example, self._schedule.fine_tuning_steps, 0.003)
        weight = np.float32(self._schedule.tuned_weight)
        return {name: array + weight * (tuned[name] - array) for name, array in self.pretrained_model.items()}


class Trainer:
    """Fits all models, without one fold of the protocols or (`fold` is None) on all of them."""

    def __init__(self):
        self._protocols = corpus.read_split("development") | corpus.read_split("auxiliary")
        self.folds = assign_folds(self._protocols)
        self.field_trainers = [FieldModelTrainer(self._protocols, self.folds, is_text) for is_text in (False, True)]
        self.fit_models = cache(self._fit_all_models)

    @cached_property
    def key_examples(self):
        """The examples of each binary protocol, by its name or its seed."""
        result = {
            name: [build_key_examples(subset, weight=1.0) for subset in _iter_subsets(rows)]
            for name, rows in self._protocols.items()
            if name not in TEXT_PROTOCOLS | UNRELIABLE_PROTOCOLS
        }
        for seed in range(KEY_SYNTHETIC_COUNT):
            result[seed] = [build_key_examples(SyntheticProtocol(seed).generate_rows(), weight=0.5)]
        return result

    def _fit_all_models(self, fold=None):
        kept = (built for name, built in self.key_examples.items() if self.folds.get(name, -1) != fold)
        trees = fit_key_trees([example for built in kept for example in built if example])
        return FieldModels(*(trainer.fine_tune_model(fold) for trainer in self.field_trainers), trees)


def _iter_subsets(rows):
    """Yield all rows and several subsets, to simulate other distributions of message types."""
    yield from (rows, subsample_evenly(rows, 50), examples.swap_byte_order(subsample_evenly(rows, 100)))
    for start in np.random.default_rng(0).integers(0, len(rows) * 2 // 3, 4 * (len(rows) > 45)):
        yield rows[start : start + max(len(rows) // 3, 30)]


def save_models(models):
    parts = models._asdict() | {"type_key": models.type_key._asdict()}
    arrays = {f"{part}.{name}": array for part, model in parts.items() for name, array in model.items()}
    save_file(arrays, BUNDLED_MODELS_PATH)


if __name__ == "__main__":
    save_models(Trainer().fit_models())
    print(f"wrote {BUNDLED_MODELS_PATH}")
