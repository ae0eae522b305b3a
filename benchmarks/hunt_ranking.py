"""How often a malicious server is among the first rows of `hunt`, on inputs that the models were fitted without.

    python -m benchmarks.hunt_ranking HELD_OUT_DIRECTORY [--test]

Only infections with 40 or more flows, and with servers in the manifest, count. The test split's misses are not named.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.held_out import use_held_out_models
from benchmarks.splits import TEST_FOLD, ListedAttack, read_reference_captures, read_reference_log_sets
from sensord.api.analysis import analyze
from sensord.hunting.views import Channel
from sensord.sinks.hunting import ViewCollector
from sensord.training.channels.examples import INFECTION_LABELS

MIN_FLOWS, TOP_ROWS = 40, 3


def find_best_rank(rows: Sequence[Channel], attack: ListedAttack) -> int | None:
    """Return the first row, from 1, with a listed server of `attack` and, if any is listed, its infected host."""
    ranks = (
        rank
        for rank, row in enumerate(rows, 1)
        if row.src in (attack.attackers or [row.src]) and {row.dst, *row.dst_hosts} & {*attack.victims}
    )
    return next(ranks, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("held_out", type=Path, help="the models that `make model` leaves in build/held-out")
    parser.add_argument("--test", action="store_true", help="score the test split in place of cross-validation")
    args = parser.parse_args()
    inputs = [(each.path, each.fold, each.attack) for each in read_reference_captures()]
    inputs += [(each.path, each.fold, attack) for each in read_reference_log_sets() for attack in each.attacks]
    ranks = {}
    for path, fold, attack in inputs:
        if attack.label in INFECTION_LABELS and attack.victims and (fold == TEST_FOLD) == args.test:
            with use_held_out_models(args.held_out, fold) as model:
                analysis = analyze(path, model=model, sinks=[collector := ViewCollector()])
            if analysis.summary["flows"] >= MIN_FLOWS:
                ranks[path.name] = find_best_rank(collector.get_views().channels, attack)
    misses = {name: rank for name, rank in ranks.items() if not rank or rank > TOP_ROWS}
    print(f"{len(ranks) - len(misses)} of {len(ranks)} in {TOP_ROWS} rows; {[*ranks.values()].count(1)} first")
    for name, rank in () if args.test else misses.items():
        print(f"  {name}: row {rank}")


if __name__ == "__main__":
    main()
