"""Train the bundled channel model: python -m scripts.train_channel_model CACHE_DIRECTORY [HELD_OUT_DIRECTORY]

The forest is fitted on all inputs. The threshold and the calibration come from the development split's out-of-fold
scores.
"""

import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.channel_corpus import extract_corpus, load_name_weights
from benchmarks.channels import choose_threshold, cross_validate, fit_calibration
from benchmarks.held_out import get_held_out_path
from benchmarks.splits import TEST_FOLD
from sensord.detect.channel_model import BUNDLED_PATH, ChannelModel
from sensord.training.channels.fitting import fit_channel_forest


def main(cache_directory: Path, held_out_directory: Path | None = None) -> None:
    corpus = extract_corpus(cache_directory)
    development = [each for each in corpus if each.input.fold != TEST_FOLD]
    results = cross_validate(development)
    forest = fit_channel_forest([each.examples for each in corpus])
    model = ChannelModel(
        forest, load_name_weights(cache_directory), choose_threshold(results), fit_calibration(results)
    )
    model.save(BUNDLED_PATH)
    if held_out_directory:
        forests = {result.each.input.fold: result.forest for result in results}
        forests[TEST_FOLD] = fit_channel_forest([each.examples for each in development])
        for fold, forest in forests.items():
            replace(model, forest=forest).save(get_held_out_path(held_out_directory, fold, BUNDLED_PATH))
    print(f"{BUNDLED_PATH}: threshold {model.threshold:.2f}, confidence {model.to_confidence(model.threshold):.2f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
