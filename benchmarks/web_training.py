"""The training set of the web attack model, and the models of its cross-validation."""

import csv
import lzma
import pydoc_data.topics
import re
import sysconfig
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.splits import FOLD_COUNT, REFERENCE_DIRECTORY
from benchmarks.web_corpus import Recording
from pcaps.requests import TextGenerator
from sensord.detect.web.model import SYNTAX_KINDS, TextModel
from sensord.detect.web.tokens import build_vocabulary
from sensord.training.web_text import BENIGN, UNKNOWN_KIND, fit_model, score_texts, tokenize_texts

GENERATED_PER_ALTERNATIVE, GENERATED_BENIGN = 220, 40_000
MAX_PARAMETERS_PER_TYPE = 3000
MAX_ATTACK_TEXTS = 20  # per recording
MIN_ATTACK_SCORE = -1.0  # of a text of an attack recording, by a model without those recordings
THRESHOLD_MARGIN, MIN_THRESHOLD = 0.5, 1.5  # log-odds
_PARAMETER_KINDS = {"sqli": "sql", "xss": "script", "path-traversal": "traversal", "cmdi": "command"}


class Sample(NamedTuple):
    text: bytes
    label: int


def _read_parameters(generator: TextGenerator) -> list[Sample]:
    """Return values of the HttpParams data set, without attacks that are too short to have any syntax."""
    with lzma.open(REFERENCE_DIRECTORY / "datasets/http-params/payload_full.csv.xz", "rt") as file:
        rows = [*csv.DictReader(file)]
    samples, counts = [], Counter()
    for index in np.random.default_rng(0).permutation(len(rows)):
        value, attack_type = rows[index]["payload"], rows[index]["attack_type"]
        kind = _PARAMETER_KINDS.get(attack_type)
        counts[attack_type] += 1
        if counts[attack_type] <= MAX_PARAMETERS_PER_TYPE and (not kind or len(re.findall(r"\W", value)) >= 3):
            label = [*SYNTAX_KINDS].index(kind) if kind else BENIGN
            samples.append(Sample(generator.embed_value(value.encode()), label))
    return samples


def _generate_samples(generator: TextGenerator) -> list[Sample]:
    """Return expansions of the grammars, and Python's manual and library as prose and code that users submit."""
    sources = (path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")))
    excerpts = [text[start : start + 300] for text in sources for start in range(0, len(text), 600)]
    paragraphs = (paragraph for topic in pydoc_data.topics.topics.values() for paragraph in topic.split("\n\n"))
    return [
        *(
            Sample(generator.generate_text(kind), label)
            for label, kind in enumerate(SYNTAX_KINDS)
            for _ in range(GENERATED_PER_ALTERNATIVE * max(len(generator.rules[kind]), 8))
        ),
        *(Sample(generator.generate_text("benign"), BENIGN) for _ in range(GENERATED_BENIGN)),
        *(Sample(generator.embed_value(text.encode()), BENIGN) for text in (*dict.fromkeys(paragraphs), *excerpts)),
    ]


class TrainingSet:
    """Labelled samples, then the distinct texts of each of `recordings`."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        generator = TextGenerator(seed=0)
        self.vocabulary = build_vocabulary(generator.keywords)
        self.samples = _generate_samples(generator) + _read_parameters(generator)
        self._labelled_indices = np.arange(len(self.samples))
        self.recordings, self.indices = recordings, {}
        for recording in recordings:
            start, label = len(self.samples), BENIGN if recording.has_benign_text else UNKNOWN_KIND
            self.samples += [Sample(text, label) for text in recording.list_texts()]
            self.indices[recording.name] = np.arange(start, len(self.samples))
        self.texts = tokenize_texts([sample.text for sample in self.samples], self.vocabulary)
        self._labels = np.array([sample.label for sample in self.samples])

    def fit_model(self, is_included: Callable[[Recording], bool]) -> TextModel:
        """Fit on the included recordings. A label of attack is the file's, so a first model selects its texts."""
        recordings = [*filter(is_included, self.recordings)]
        parts = [self._labelled_indices, *(self.indices[each.name] for each in recordings if each.has_benign_text)]
        scores = score_texts(fit_model(self.texts, self._labels, np.concatenate(parts), self.vocabulary), self.texts)
        for indices in (self.indices[each.name] for each in recordings if each.has_attack_text):
            ranked = indices[np.argsort(-scores[indices], kind="stable")][:MAX_ATTACK_TEXTS]
            selected = ranked[scores[ranked] > MIN_ATTACK_SCORE]
            parts.append(np.resize(selected, MAX_ATTACK_TEXTS if len(selected) else 0))
        return fit_model(self.texts, self._labels, np.concatenate(parts), self.vocabulary)

    def cross_validate(self) -> list[TextModel]:
        """Return each fold's model, fitted on the other folds. The threshold is above every out-of-fold benign text."""
        models, highest_score = [], -np.inf
        for fold in range(FOLD_COUNT):
            models.append(self.fit_model(lambda each, fold=fold: not each.is_test and each.fold != fold))
            scores = score_texts(models[-1], self.texts)
            for each in self.recordings:
                if each.fold == fold and each.has_benign_text and not each.is_test:
                    highest_score = scores[self.indices[each.name]].max(initial=highest_score)
        threshold = max(round(float(highest_score) + THRESHOLD_MARGIN, 2), MIN_THRESHOLD)
        return [model._replace(threshold=threshold) for model in models]
