"""The first cases of each fuzz target. `python -m benchmarks.fuzz` continues from them, with bounds checks."""

import pytest

from benchmarks.fuzz import TARGETS, analyzers, is_accepted

CASES = {"containers": 500, "decoders": 60, "payload": 16, "logs": 60, "profiles": 300, "tables": 150}
CASES |= {name: 3 for name in TARGETS if name.startswith("analyzer-")}


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_files_are_parsed_or_rejected(name, tmp_path, monkeypatch):
    monkeypatch.setattr(analyzers, "EVENTS_PER_CASE", 4000)
    target = TARGETS[name](tmp_path, [])
    assert sum(is_accepted(target, 0, case) for case in range(CASES.get(name, 30))), "every case was rejected"
