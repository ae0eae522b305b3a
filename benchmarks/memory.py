"""The figures of docs/memory.md: python -m benchmarks.memory CACHE_DIR [--held-out DIR] [--only teaching industrial]"""

import argparse
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.memory_corpus import ScoredCapture, build_samples, read_scored_captures
from benchmarks.splits import read_reference_captures
from sensord import analyze
from sensord.channels.traits import TRAIT_NAMES
from sensord.detect.channel_model import ChannelModel
from sensord.detect.host_evidence import SUPPORT_RANGE
from sensord.detect.patterns import LessonPatterns, Pattern
from sensord.detect.prototypes.descriptors import FEATURE_NAMES, Descriptors
from sensord.detect.prototypes.lessons import LessonPrototypes
from sensord.detect.prototypes.shipped import ShippedMemory, load_shipped_memory
from sensord.training.prototypes.fitting import build_memory
from sensord.training.prototypes.metric import fit_embedding, measure_rarities
from sensord.training.prototypes.selection import ChannelSelector, UnclearChoiceError

MODEL = ChannelModel.load()
DEVELOPMENT_FOLD_COUNT = 3
_INDUSTRIAL = re.compile("modbus|dnp3|s7|wincc|__mb2|plant1|wrapup", re.IGNORECASE)
_SERVICE_TRAITS = sum(1 << bit for bit, name in enumerate(TRAIT_NAMES) if name.endswith("_service"))
_GENERATOR = np.random.default_rng(0)

type Transform = Callable[[Pattern], Pattern]


def replace_with_noise(pattern: Pattern) -> Pattern:
    """Return a pattern with as many features and tokens, chosen at random."""
    names = _GENERATOR.permutation(FEATURE_NAMES).tolist()
    tokens = {name: int(_GENERATOR.integers(1, 1 << 32)) for name in pattern.tokens}
    return Pattern(dict(zip(names, pattern.features.values(), strict=False)), tokens, pattern.server_key)


def teach_capture(memory: ShippedMemory, taught: ScoredCapture, transform: Transform) -> LessonPatterns:
    """Return the lesson of `teach CAPTURE --attacker HOST`. A refused one has no pattern."""
    try:
        selector = ChannelSelector(MODEL, memory, LessonPrototypes(memory, []))
        patterns = selector.select_attack(taught.scored, has_attackers=True, has_victims=False).patterns
    except UnclearChoiceError:
        patterns = []
    return LessonPatterns("", taught.family or taught.capture.path.name, [*map(transform, patterns)])


def list_labels(prototypes: LessonPrototypes, capture: ScoredCapture) -> set[str]:
    matches = prototypes.find_matches(capture.scored.to_descriptors(), MODEL.threshold - capture.scored.margins)
    return {match.label for match in matches.values()}


class BenignPart(NamedTuple):
    """Benign captures, and the others, from which the benign prototypes that guard against them are taken."""

    descriptors: Descriptors
    distances: np.ndarray  # of the margins below the threshold
    hosts: np.ndarray  # a number for each capture and client
    training: list[ScoredCapture]


def split_benign(captures: Sequence[ScoredCapture]) -> list[BenignPart]:
    benign, parts = [each for each in captures if each.capture.label == "benign"], []
    indices = [2 if each.capture.is_test else each.capture.fold % 2 for each in benign]
    for part in range(3):
        held_out = [each.scored for each, index in zip(benign, indices, strict=True) if index == part]
        hosts = np.concatenate([each.channels["client"]["low"] * 1024 + i for i, each in enumerate(held_out)])
        training = [each for each, index in zip(benign, indices, strict=True) if index not in (part, 2)]
        descriptors = Descriptors.concatenate([each.to_descriptors() for each in held_out])
        distances = MODEL.threshold - np.concatenate([each.margins for each in held_out])
        parts.append(BenignPart(descriptors, distances, hosts, training))
    return parts


def measure_teaching(captures: Sequence[ScoredCapture]) -> None:
    """Teach each capture of each family, with an embedding that was fitted without that family."""
    sizes = Counter(each.family for each in captures if each.family)
    named = [each for each in captures if sizes[each.family] > 1]
    test_families = {each.family for each in named if each.capture.is_test}
    families = sorted({each.family for each in named} - test_families)
    folds = [("development", {*families[index::DEVELOPMENT_FOLD_COUNT]}) for index in range(DEVELOPMENT_FOLD_COUNT)]
    malicious, benign = build_samples([each for each in captures if not each.capture.is_test], MODEL)
    parts = split_benign(captures)
    part_samples, totals = [build_samples(part.training, MODEL)[1] for part in parts], dict[str, Counter[str]]()
    for split, held_out in *folds, ("test", test_families):
        training = [each for each in malicious if each.family not in held_out]
        for name, fit in (
            ("learned", lambda: fit_embedding(training, benign)),  # noqa: B023
            ("rarity only", lambda: measure_rarities([*training, *benign])),  # noqa: B023
        ):
            memory = build_memory(embedding := fit(), [], benign)
            guards = [build_memory(embedding, [], samples) for samples in part_samples]
            variants = {name: lambda pattern: pattern} | ({"noise": replace_with_noise} if name == "learned" else {})
            for variant, transform in variants.items():
                counts = totals.setdefault(f"{split}, {variant}", Counter())
                for taught in (each for each in named if each.family in held_out):
                    lesson = teach_capture(memory, taught, transform)
                    counts += count_matches(LessonPrototypes(memory, [lesson]), taught, named)
                    counts.update({"lessons": 1, "refused": int(not lesson.patterns)})
                    for part, guard in zip(parts, guards, strict=True):
                        rows = [*LessonPrototypes(guard, [lesson]).find_matches(part.descriptors, part.distances)]
                        counts["false incidents"] += len(np.unique(part.hosts[rows]))
    for name, counts in totals.items():
        print(f"{name}: {counts['named'] / counts['pairs']:.0%} named;", dict(counts), flush=True)
    measure_forgetting(captures, named)


def list_suspicious_protocols(capture: ScoredCapture) -> set[tuple[int, int]]:
    """Return the transport and the service traits of each suspicious channel that has payload."""
    channels = capture.scored.channels[capture.scored.margins >= MODEL.threshold - SUPPORT_RANGE]
    channels = channels[channels["payload_bytes"].any(1)]
    return {*zip(channels["protocol"].tolist(), (channels["traits"] & _SERVICE_TRAITS).tolist(), strict=True)}


def count_matches(prototypes: LessonPrototypes, taught: ScoredCapture, named: Sequence[ScoredCapture]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for other in (each for each in named if each is not taught):
        is_named = int(bool(list_labels(prototypes, other)))
        if other.family == taught.family:
            counts.update({"pairs": 1, "named": is_named})
            if list_suspicious_protocols(taught) & list_suspicious_protocols(other):
                counts.update({"pairs with a common protocol": 1, "named with a common protocol": is_named})
        else:
            counts.update({"pairs of two families": 1, "misnamed": is_named})
    return counts


def measure_forgetting(captures: Sequence[ScoredCapture], named: Sequence[ScoredCapture]) -> None:
    """Teach one capture of each of ten families and then 40 others, in five random orders, with the bundled memory."""
    memory, counts = load_shipped_memory(), Counter[int]()
    infections = [each for each in captures if each.capture.label != "benign"]
    lessons = {each.capture.path: teach_capture(memory, each, lambda pattern: pattern) for each in infections}
    for _ in range(5):
        shuffled = [infections[index] for index in _GENERATOR.permutation(len(infections))]
        first = [*{each.family: each for each in shuffled if any(each is other for other in named)}.values()][:10]
        families = {each.family for each in first}
        later = sorted((each for each in shuffled if each.family not in families), key=lambda each: not each.family)
        others = [each for each in named if each.family in families and all(each is not other for other in first)]
        counts[0] += len(others)
        for taught in first, [*first, *later[:40]]:
            prototypes = LessonPrototypes(memory, [lessons[each.capture.path] for each in taught])
            counts[len(taught)] += sum(each.family in list_labels(prototypes, each) for each in others)
    print(f"of {counts[0]} other captures of the first ten: {counts[10]} named after 10 lessons, {counts[50]} after 50")


def measure_industrial() -> None:
    counts: Counter[str] = Counter()
    for capture in read_reference_captures():
        if capture.label == "ics_attack" or (capture.label == "benign" and _INDUSTRIAL.search(capture.path.name)):
            incidents = [each for each in analyze(capture.path).incidents if each.family == "ics_attack"]
            name = f"{capture.label} ({'test' if capture.is_test else 'development'})"
            has_hosts = [
                each.severity < 4
                and each.src in (capture.attackers or [each.src])
                and bool({*each.dst_hosts} & {*(capture.victims or each.dst_hosts)})
                for each in incidents
            ]
            has_low = any(each.severity == 4 for each in incidents)
            counts.update({name: 1, f"{name} with an incident": any(has_hosts), f"{name} with a low one": has_low})
    print({name: int(count) for name, count in sorted(counts.items())})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--held-out", type=Path)
    parser.add_argument("--only", nargs="+", default=["teaching", "industrial"])
    options = parser.parse_args()
    if "teaching" in options.only:
        measure_teaching(read_scored_captures(options.cache_directory, MODEL, options.held_out))
    if "industrial" in options.only:
        measure_industrial()


if __name__ == "__main__":
    main()
