"""Train the bundled model of web attacks on the reference data: python -m scripts.train_web_model [HELD_OUT_DIRECTORY]

The threshold comes from cross-validation outside the test split. The weights are then fitted on everything.
"""

import sys
from pathlib import Path

from benchmarks.held_out import get_held_out_path
from benchmarks.splits import TEST_FOLD
from benchmarks.web_corpus import read_recordings
from benchmarks.web_training import TrainingSet
from sensord.detect.web.model import SHIPPED_MODEL_PATH, write_model


def main(held_out_directory: Path | None = None) -> None:
    training_set = TrainingSet(read_recordings(include_test=True))
    models = dict(enumerate(training_set.cross_validate()))
    threshold = models[0].threshold
    if held_out_directory:
        models[TEST_FOLD] = training_set.fit_model(lambda each: not each.is_test)._replace(threshold=threshold)
        for fold, model in models.items():
            write_model(model, get_held_out_path(held_out_directory, fold, SHIPPED_MODEL_PATH))
    write_model(training_set.fit_model(lambda _: True)._replace(threshold=threshold), SHIPPED_MODEL_PATH)
    print(f"wrote {SHIPPED_MODEL_PATH} with threshold {threshold}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
