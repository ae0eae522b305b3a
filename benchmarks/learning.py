"""Time training, teaching and scoring, through the executable where there is a command.

python -m benchmarks.learning DATASETS
"""

import lzma
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from sensord.detect.model import Model
from sensord.training.inputs import TrainingInputs

SCORED_ROWS = 1_000_000


def time_command(title, *arguments):
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "sensord", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed")
    cpu, wall = usage.ru_utime + usage.ru_stime, time.monotonic() - started
    print(f"{title}: {wall:.1f} s, {cpu:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB", flush=True)


def time_scoring(title, directory, table):
    model = Model.load(directory)
    values = table.select_features(model.features).values
    model.score(values[:1])
    costs = []
    for rows in table.labels == "benign", table.labels != "benign":
        matrix = np.resize(values[rows], (SCORED_ROWS // 10, len(model.features)))
        started = time.process_time()
        for _ in range(10):
            model.score(matrix)
        costs.append((time.process_time() - started) / SCORED_ROWS * 1e6)
    size = sum(path.stat().st_size for path in directory.iterdir()) / 1e6
    print(f"{title}: {costs[0]:.2f} µs a benign row, {costs[1]:.2f} µs an attack; {size:.1f} MB on disk", flush=True)


def main():
    datasets = Path(sys.argv[1])
    training, testing = datasets / "nsl-kdd/KDDTrain+.txt.xz", datasets / "nsl-kdd/KDDTest+.txt.xz"
    scored = TrainingInputs([testing]).read_tables()[0]
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        lines = lzma.decompress(training.read_bytes()).splitlines(keepends=True)
        (work_directory / "tenth.txt").write_bytes(b"".join(lines[::10]))
        unseen = [line for line in lzma.decompress(testing.read_bytes()).splitlines(True) if b",mscan," in line]
        (work_directory / "lesson.txt").write_bytes(b"".join(unseen))

        time_command(
            "train, a tenth of NSL-KDD", "train", work_directory / "tenth.txt", "--model", work_directory / "small"
        )
        time_command("train, NSL-KDD", "train", training, "--model", work_directory / "model")
        time_scoring("score", work_directory / "model", scored)
        time_command(
            f"teach, {len(unseen)} rows", "teach", work_directory / "lesson.txt", "--model", work_directory / "model"
        )
        time_scoring("score, taught", work_directory / "model", scored)
        time_command("classify, NSL-KDD", "classify", training, "--model", work_directory / "model")


if __name__ == "__main__":
    main()
