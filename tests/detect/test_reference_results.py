"""The bundled detectors' results on the reference data."""

import pytest

from benchmarks.detection import CASES, list_case_incidents
from benchmarks.detection_baseline import BASELINE_PATH, list_baseline_lines
from sensord.detect.model import Model


def test_results_equal_the_baseline(shared):
    """After an intended change, run `python -m benchmarks.detection_baseline`."""
    assert list(list_baseline_lines(shared)) == BASELINE_PATH.read_text().splitlines()


@pytest.mark.parametrize(("name", "expected"), CASES.items())
def test_case_has_expected_incidents(shared, name, expected):
    assert list_case_incidents(shared / "cases" / name, Model.load()) == expected
