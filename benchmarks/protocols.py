"""Score the protocol learner on exact boundaries, exact keyword spans and message types.

    python -m benchmarks.protocols [--split development|test] [--speed]

A development protocol is segmented with models that were fitted without its fold, and a test protocol with the bundled
models. `F1` ignores the offsets inside text that tshark leaves undissected, and `strict F1` counts a boundary there as
wrong. `no HsMM` takes the boundaries from the network's own per-byte classifier, which is trained beside the HsMM.
"""

import argparse
import statistics
import time
from unittest.mock import patch

import numpy as np
from scipy.special import expit
from sklearn.metrics import v_measure_score

from benchmarks import protocols_corpus as corpus
from benchmarks.protocols_corpus import to_messages
from benchmarks.protocols_dissection import subsample_evenly
from benchmarks.protocols_fields import TEXT_PROTOCOLS
from sensord.inference.segmentation import field_model, learner
lazy from scripts.train_protocol_models import Trainer

CONFIDENCE_BINS = 0, 0.25, 0.5, 0.75, 1.01


def compute_f1(predicted, expected):
    """Return the F1 of `predicted` against `expected`. Each has a list of items for each message."""
    predicted, expected = (
        {(index, str(item)) for index, items in enumerate(lists) for item in items} for lists in (predicted, expected)
    )
    return 2 * len(predicted & expected) / max(len(predicted) + len(expected), 1)


def score_boundaries(learned, rows, is_strict=False):
    def is_scored(offset, row):
        return is_strict or not any(start < offset < end for start, end in row.get("undissected", ()))

    predicted = (
        [offset for offset in message.boundaries if is_scored(offset, row)]
        for message, row in zip(learned.iter_segmented_messages(), rows, strict=True)
    )
    return compute_f1(predicted, (row["boundaries"] for row in rows))


def classify_boundaries(model, messages, outputs, sizes):
    """Replaces `field_model.decode_boundaries` in the ablation."""
    return expit(outputs[:, field_model.BOUNDARY])


def list_field_confidences(learned, rows):
    """Yield the confidence of each leading fixed-size field of each type, and whether both of its ends are labelled."""
    first_frames = np.searchsorted(learned.frames.offsets, learned.messages.offsets[:-1])
    for row, type_index in zip(rows, learned.frame_types[first_frames], strict=True):
        edges, offset = {0, len(row["hex"]) // 2, *row["boundaries"]}, 0
        for field in learned.profile.types[type_index].fields if type_index >= 0 else ():
            if not field.size:
                break
            yield field.confidence, {offset, offset + field.size} <= edges
            offset += field.size


def score_protocol(rows, models, confidences):
    """Return the metrics of one protocol, and add the results of its small samples to `confidences`."""
    learned = learner.learn_profile(to_messages(rows), models=models)
    predicted = list(learned.iter_segmented_messages())
    metrics = {"F1": score_boundaries(learned, rows), "strict F1": score_boundaries(learned, rows, is_strict=True)}
    with patch.object(field_model, "decode_boundaries", classify_boundaries):
        metrics["no HsMM"] = score_boundaries(learner.learn_profile(to_messages(rows), models=models), rows)
    for count in 50, 5:
        subsample = subsample_evenly(rows, count)
        learned_from_subsample = learner.learn_profile(to_messages(subsample), models=models)
        metrics[f"F1 of {count}"] = score_boundaries(learned_from_subsample, subsample)
        confidences += list_field_confidences(learned_from_subsample, subsample)
    if any(row["keywords"] for row in rows):
        metrics["keyword F1"] = compute_f1((each.keywords for each in predicted), (row["keywords"] for row in rows))
    if len({row["type"] for row in rows}) > 1:
        metrics["V-measure"] = v_measure_score([row["type"] for row in rows], [message.type for message in predicted])
    return metrics


def time_learning(rows):
    """Measure the CPU time to learn a profile from 1,000 and from 10,000 messages."""
    metrics = {}
    for count in 1000, 1000, 10_000:
        messages = to_messages((rows * (count // len(rows) + 1))[:count])
        start = time.process_time()
        learner.learn_profile(messages)
        metrics[f"{count} in s"] = time.process_time() - start
    return metrics


def print_table(table, summary=statistics.mean):
    columns = list(dict.fromkeys(column for metrics in table.values() for column in metrics))
    core, text = corpus.read_split("core").keys() & table.keys(), TEXT_PROTOCOLS & table.keys()
    groups = {"core text": core & text, "core binary": core - text, "core": core}
    groups |= {"text": text, "binary": table.keys() - text, "all": table.keys()}
    totals = {
        f"{summary.__name__}, {group}": {
            column: summary(values)
            for column in columns
            if (values := [table[name][column] for name in names if column in table[name]])
        }
        for group, names in groups.items()
        if names
    }
    print(" " * 18, *(f"{column:>10}" for column in columns))
    for name, metrics in (table | totals).items():
        print(f"{name:18}", *(f"{metrics[column]:10.3f}" if column in metrics else " " * 10 for column in columns))


def print_scores(protocols, get_models):
    confidences = []
    print_table({name: score_protocol(rows, get_models(name), confidences) for name, rows in protocols.items()})
    values, is_correct = np.array(confidences).T
    counts, correct_counts = (np.histogram(values, CONFIDENCE_BINS, weights=each)[0] for each in (None, is_correct))
    for start, count, correct_count in zip(CONFIDENCE_BINS, counts, correct_counts, strict=False):
        print(f"confidence from {start:.0%}: {correct_count / max(count, 1):.0%} of {count:,} fields are correct")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=["development", "test"], default="development")
    parser.add_argument("--speed", action="store_true", help="only time the learner, on the core set")
    options = parser.parse_args()
    if options.speed:
        print_table({name: time_learning(rows) for name, rows in corpus.read_split("core").items()}, statistics.median)
    elif options.split == "test":
        print_scores(corpus.read_split("test"), lambda name: None)
    else:
        trainer = Trainer()
        print_scores(corpus.read_split("development"), lambda name: trainer.fit_models(trainer.folds[name]))


if __name__ == "__main__":
    main()
