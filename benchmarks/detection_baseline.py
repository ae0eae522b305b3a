"""Regenerate the results on the reference data that CI expects of the bundled detectors.

    python -m benchmarks.detection_baseline

The baseline has a line for each input with incidents of severity 1 to 3: its name, whether a listed attack was
found, and the incidents' families. Read its diff before committing it.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.detection import Result, analyze_input, is_found
from benchmarks.splits import REFERENCE_DIRECTORY, ListedAttack, read_reference_captures, read_reference_log_sets
from sensord.detect.model import Model
from sensord.schema.families import BENIGN

BASELINE_PATH = Path(__file__).parents[1] / "tests" / "detect" / "baseline.tsv"


def _format_line(name: Path, attacks: list[ListedAttack], result: Result) -> str:
    counts = Counter(incident.family for incident in result.incidents)
    found = [attack.label for attack in attacks if is_found(attack, result.incidents)]
    families = " ".join(f"{family}={count}" for family, count in sorted(counts.items()))
    return f"{name.as_posix()}\t{' '.join(found) or '-'}\t{families}"


def list_baseline_lines(directory: Path = REFERENCE_DIRECTORY) -> Iterator[str]:
    model = Model.load()
    # The benign captures of one device or protocol are nearly equal, so one of each group suffices.
    captures = {
        each.group if each.label == BENIGN and "/" in each.group else each.path: each
        for each in read_reference_captures(directory)
    }
    inputs = [(each.path, [each.attack]) for each in captures.values()]
    inputs += [(each.path, list(each.attacks)) for each in read_reference_log_sets(directory)]
    yield "input\tfound\tincidents"
    for path, attacks in sorted(inputs):
        result = analyze_input(path, model)
        if result.incidents:
            yield _format_line(path.relative_to(directory), attacks, result)


if __name__ == "__main__":
    BASELINE_PATH.write_text("".join(f"{line}\n" for line in list_baseline_lines()))
