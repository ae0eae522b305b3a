"""Synthetic flow tables whose classes are known by construction."""

import numpy as np
import pytest

from sensord.training.base_model import train_model
from sensord.training.data.table import Table
from sensord.training.settings import Settings

NAMES = ("packets", "size", "rate", "peers", "age", "noise_a", "noise_b", "noise_c")
ELEVATED_FEATURES = {"benign": None, "flood": "rate", "scan": "peers", "upload": "size", "slow": "age"}


def generate_table(seed=0, **counts):
    """Return log-normal rows. Each attack class has one feature multiplied by 1,000."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(list(counts), list(counts.values()))
    values = rng.lognormal(2, 0.7, (len(labels), len(NAMES))).round(1)
    for label in counts:
        if ELEVATED_FEATURES[label]:
            values[labels == label, NAMES.index(ELEVATED_FEATURES[label])] *= 1000
    return Table(NAMES, values, labels)


@pytest.fixture(scope="session")
def make_rows():
    return generate_table


@pytest.fixture(scope="session")
def fast_settings():
    return Settings(select="none", encoder_steps=120, max_clusters=40, replay_row_count=5000)


@pytest.fixture(scope="session")
def base_model(fast_settings):
    return train_model(generate_table(benign=1500, flood=400, scan=400), fast_settings)


@pytest.fixture(scope="session")
def measure_recalls():
    """A function that returns a model's recall for each class, on new rows."""

    def compute_recalls(model, *classes):
        test_table = generate_table(99, **dict.fromkeys(classes, 500))
        predicted = np.array(model.classes)[model.bind(NAMES).score(test_table.values).label]
        return {label: (predicted[test_table.labels == label] == label).mean() for label in classes}

    return compute_recalls


@pytest.fixture(scope="session")
def write_csv():
    def write_table(path, table):
        lines = [",".join([*map(str, row), label]) for row, label in zip(table.values, table.labels, strict=True)]
        path.write_text("\n".join([",".join([*table.names, "Label"]), *lines]) + "\n")
        return path

    return write_table
