"""Web attacks found against false findings, by threshold: python -m benchmarks.web_attacks [--test]

Each recording outside the test split is scored by a model that was fitted without its fold. With --test, the test split
is scored by a model that was fitted on all the others, and no recording of it is named.
"""

import argparse
from collections.abc import Sequence

from benchmarks.web_corpus import PUBLIC_SERVER, Recording, read_recordings
from benchmarks.web_training import TrainingSet
from sensord.config import Config
from sensord.detect.detector import DetectorContext
from sensord.detect.findings import Finding
from sensord.detect.web.detector import WebDetector
from sensord.detect.web.model import TextModel
from sensord.detect.web.scoring import RequestScorer
from sensord.incidents.alerts import HomeNetworks

THRESHOLD_OFFSETS = -6, -5, -4, -3, -2, -1, 0, 1, 2, 4


def detect_attacks(recording: Recording, model: TextModel) -> list[Finding]:
    """Return the last version of each finding."""
    if not recording.batches:
        return []
    detector = WebDetector(DetectorContext(Config(), None, (), HomeNetworks(()).contains_addresses))
    detector.scorer = RequestScorer(model)
    findings = [finding for batch in recording.batches for finding in detector.process_requests(batch)]
    latest = {(finding.src, finding.key): finding for finding in (*findings, *detector.flush_findings())}
    return [*latest.values()]


def _has_listed_hosts(finding: Finding, recording: Recording) -> bool:
    return finding.src in (recording.attackers or [finding.src]) and finding.dst in (recording.victims or [finding.dst])


def print_curve(pairs: Sequence[tuple[Recording, TextModel]], show_errors: bool) -> None:
    attack_count = sum(recording.label == "web_attack" for recording, _ in pairs)
    for label in "benign", "botnet_c2", "exfiltration", PUBLIC_SERVER:
        batches = [recording.batches for recording, _ in pairs if recording.label == label]
        print(f"{label}: {len(batches)} recordings, {sum(len(each) for part in batches for each in part):,} requests")
    print("threshold  found     false: benign  malware  public server's sources")
    errors = []
    for offset in THRESHOLD_OFFSETS:
        found_count = benign_count = malware_count = public_count = 0
        for recording, model in pairs:
            findings = detect_attacks(recording, model._replace(threshold=model.threshold + offset))
            source_count = len({finding.src for finding in findings})
            is_found = any(_has_listed_hosts(finding, recording) for finding in findings)
            found_count += recording.label == "web_attack" and is_found
            benign_count += source_count * (recording.label == "benign")
            malware_count += source_count * (recording.has_benign_text and recording.label != "benign")
            public_count += source_count * (recording.label == PUBLIC_SERVER)
            if offset == 0 and recording.label == "web_attack" and not is_found:
                errors.append(f"missed: {recording.name}")
            elif offset == 0 and recording.label not in ("web_attack", PUBLIC_SERVER):
                errors += (f"{recording.label}: {recording.name}: {each.evidence[0].text}" for each in findings)
        threshold = f"{pairs[0][1].threshold + offset:8.2f}{' ' if offset else '*'}"
        print(f"{threshold}  {found_count:2} of {attack_count} {benign_count:14} {malware_count:8} {public_count:8}")
    if show_errors:
        print(*errors, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test", action="store_true", help="also score the test split")
    include_test = parser.parse_args().test
    recordings = read_recordings(include_test)
    training_set = TrainingSet(recordings)
    models = training_set.cross_validate()
    print("Cross-validation")
    print_curve([(each, models[each.fold]) for each in recordings if not each.is_test], show_errors=True)
    if include_test:
        model = training_set.fit_model(lambda each: not each.is_test)._replace(threshold=models[0].threshold)
        print("Test split")
        print_curve([(each, model) for each in recordings if each.is_test], show_errors=False)


if __name__ == "__main__":
    main()
