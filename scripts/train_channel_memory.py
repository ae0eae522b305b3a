"""Fit the bundled memory of channels on the development split: python -m scripts.train_channel_memory CACHE_DIR"""

import sys
from pathlib import Path

from benchmarks.memory_corpus import build_samples, read_scored_captures
from sensord.detect.channel_model import ChannelModel
from sensord.detect.prototypes.shipped import BUNDLED_PATH
from sensord.training.prototypes.fitting import fit_memory

if __name__ == "__main__":
    model = ChannelModel.load()
    captures = [each for each in read_scored_captures(Path(sys.argv[1]), model) if not each.capture.is_test]
    memory = fit_memory(*build_samples(captures, model))
    memory.write(BUNDLED_PATH)
    print(f"{len(memory.benign):,} benign prototypes, {len(memory.malware):,} of malware")
