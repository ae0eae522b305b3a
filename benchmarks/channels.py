"""Cross-validation and test results of the channel model: infections found against false incidents.

    python -m benchmarks.channels CACHE_DIRECTORY [--test]

With --test, a model and threshold from the development split are scored on the test split as well.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.channel_background import add_background, select_background
from benchmarks.channel_corpus import TRAINING_ONLY, CorpusExamples, extract_corpus
from benchmarks.splits import FOLD_COUNT, TEST_FOLD
from sensord.capture.addresses import to_address
from sensord.detect.channel_findings import build_finding
from sensord.detect.channel_forest import ChannelForest
from sensord.detect.channel_model import ChannelModel
from sensord.detect.channel_rules import compute_margins
from sensord.detect.host_evidence import HostEvidenceTable, ScoredChannel
from sensord.training.channels.examples import INFECTION_LABELS, MALICIOUS, VIEWS, View, match_addresses
from sensord.training.channels.fitting import fit_channel_forest

FALSE_INCIDENTS_PER_FLOW = 0.5e-4  # half of the budget of all detectors
MANY_CONTACTS = 20
CURVE_FALSE_COUNTS = 0, 1, 2, 3, 5, 8, 12, 20
_MIN_MARGIN = -1.5
_CLEAN_HOST_WEIGHT = 5  # in calibration: infections are far more common in the corpus than on a real network
_ROOT_SERVER = "dns-stats__"


class Result(NamedTuple):
    each: CorpusExamples
    margins: np.ndarray  # of each example
    forest: ChannelForest
    hosts: dict[str, float]  # the combined margin of each host

    @property
    def is_infection(self) -> bool:
        return self.each.input.labels.label in INFECTION_LABELS

    @property
    def attack_margin(self) -> float:
        attackers = self.each.input.labels.attackers or self.hosts
        return max((self.hosts.get(host, -np.inf) for host in attackers), default=-np.inf)

    @property
    def has_many_contacts(self) -> bool:
        channels = self.each.examples.channels[self.each.examples.targets == MALICIOUS]
        return bool((channels["contact_count"] + channels["pause_count"] >= MANY_CONTACTS).any())


def score_input(forest: ChannelForest, each: CorpusExamples) -> Result:
    margins, table = compute_margins(forest, each.examples.features), HostEvidenceTable(_MIN_MARGIN)
    for host, scored in table.add_channels(each.examples.channels, margins):
        host.combine_channels(scored.update_time)
    hosts = {str(to_address(*address)): host.peak_margin for address, host in table.hosts.items()}
    return Result(each, margins, forest, hosts)


def cross_validate(corpus: Sequence[CorpusExamples]) -> list[Result]:
    """Score each real input of `corpus` with a forest that was fitted without its fold."""
    results = []
    for fold in sorted({each.input.fold for each in corpus} - {TRAINING_ONLY}):
        forest = fit_channel_forest([each.examples for each in corpus if each.input.fold != fold])
        results += [score_input(forest, each) for each in corpus if each.input.fold == fold]
    return results


def select_captures(results: Sequence[Result], view: View = "packets") -> list[Result]:
    """Return the benign and infected captures in `view`, without the root name server's."""
    return [
        result
        for result in results
        if result.each.examples.view == view
        and (result.is_infection or result.each.input.labels.label == "benign")
        and not (result.each.input.is_logs or result.each.input.path.name.startswith(_ROOT_SERVER))
    ]


def list_false_margins(results: Sequence[Result]) -> list[float]:
    margins = (margin for result in results if not result.is_infection for margin in result.hosts.values())
    return [*sorted(margins, reverse=True), *[_MIN_MARGIN] * (1 + max(CURVE_FALSE_COUNTS))]


def count_benign_flows(results: Sequence[Result]) -> int:
    return sum(result.each.flow_count for result in results if not result.is_infection)


def choose_threshold(results: Sequence[Result]) -> float:
    """Return a threshold at which the benign captures in `results` stay within the false-incident budget."""
    captures = select_captures(results)
    allowed_count = int(FALSE_INCIDENTS_PER_FLOW * count_benign_flows(captures))
    return list_false_margins(captures)[allowed_count] + 0.01


def fit_calibration(results: Sequence[Result]) -> tuple[float, float]:
    """Return the slope and intercept from a host's margin to the log-odds that it is infected."""
    captures = select_captures(results)
    infected = [margin for each in captures if each.is_infection and (margin := each.attack_margin) > _MIN_MARGIN]
    clean = [margin for margin in list_false_margins(captures) if margin > _MIN_MARGIN]
    targets = np.arange(len(infected) + len(clean)) < len(infected)
    regression = LogisticRegression().fit(
        np.array([*infected, *clean])[:, None], targets, sample_weight=np.where(targets, 1, _CLEAN_HOST_WEIGHT)
    )
    return float(regression.coef_[0, 0]), float(regression.intercept_[0])


def print_captures(results: Sequence[Result], threshold: float) -> None:
    for view in VIEWS:
        captures = select_captures(results, view)
        infections, false_margins = [each for each in captures if each.is_infection], list_false_margins(captures)
        margins = np.array([each.attack_margin for each in infections])
        is_found, has_many = margins >= threshold, np.array([each.has_many_contacts for each in infections])
        print(
            f"{view:8} found {is_found.sum()} of {len(infections)}; {is_found[has_many].sum()} of {has_many.sum()} "
            f"with {MANY_CONTACTS} or more contacts; {sum(margin >= threshold for margin in false_margins)} false in "
            f"{len(captures) - len(infections)} benign captures of {count_benign_flows(captures):,} flows"
        )
        print("         false:found", *(f"{n}:{(margins > false_margins[n]).sum()}" for n in CURVE_FALSE_COUNTS))


def print_false_ratings(results: Sequence[Result], threshold: float, calibration: tuple[float, float]) -> None:
    """Print the score and the severity of each false incident in `results`."""
    ratings = []
    for result in select_captures(results):
        channels, model = (
            result.each.examples.channels,
            ChannelModel(result.forest, np.empty(0), threshold, calibration),
        )
        for host, margin in result.hosts.items():
            if margin >= threshold and not result.is_infection:
                row = np.where(match_addresses(channels["client"], [host]), result.margins, -np.inf).argmax()
                finding = build_finding(model, ScoredChannel(channels[row], margin, 0, incident_margin=margin), 0)
                ratings.append(f"{finding.confidence:.2f} (severity {finding.severity})")
    print("scores of the false incidents:", ", ".join(ratings))


def print_other_inputs(results: Sequence[Result], threshold: float) -> None:
    for result in results:
        path, labels, view = result.each.input.path, result.each.input.labels, result.each.examples.view
        if result.each.input.is_logs or (path.name.startswith(_ROOT_SERVER) and view == "packets"):
            others = [margin for host, margin in result.hosts.items() if host not in labels.attackers]
            rank = 1 + sum(margin > result.attack_margin for margin in others)
            attack = f"found, rank {rank}" if result.attack_margin >= threshold else "missed"
            print(
                f"{path.name[:40]:40} {'conn.log' if view == 'conn' else 'all':8}",
                f"other hosts {sum(margin >= threshold for margin in others)}",
                f"attack {attack}" if result.is_infection else "",
            )


def print_with_background(
    results: Sequence[Result], threshold: float, background: Sequence[CorpusExamples], cache_directory: Path
) -> None:
    infections = [result for result in select_captures(results) if result.is_infection]
    merged = add_background([result.each for result in infections], background, cache_directory)
    margins = [score_input(result.forest, each).attack_margin for result, each in zip(infections, merged, strict=True)]
    print(
        f"after {sum(each.flow_count for each in background):,} modern benign flows of the same host (the median",
        f"infection has {np.median([each.flow_count for each in merged]):.0f}):",
        f"found {sum(margin >= threshold for margin in margins)} of {len(margins)}",
    )


def main(cache_directory: Path, scores_test_split: bool) -> None:
    corpus = extract_corpus(cache_directory)
    development = [each for each in corpus if each.input.fold != TEST_FOLD]
    results = cross_validate(development)
    threshold, calibration = choose_threshold(results), fit_calibration(results)
    print(f"{FOLD_COUNT}-fold cross-validation, threshold {threshold:.2f}")
    background = select_background(development)
    print_captures(results, threshold)
    print_false_ratings(results, threshold, calibration)
    print_with_background(results, threshold, background, cache_directory)
    print_other_inputs(results, threshold)
    if scores_test_split:
        forest = fit_channel_forest([each.examples for each in development])
        results = [score_input(forest, each) for each in corpus if each.input.fold == TEST_FOLD]
        print("Test split")
        print_captures(results, threshold)
        print_false_ratings(results, threshold, calibration)
        print_with_background(results, threshold, background, cache_directory)
        print_other_inputs(results, threshold)


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--test" in sys.argv[2:])
