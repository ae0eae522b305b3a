"""Measure exported rules in Suricata, offline, on conversations that they were not learned from.

    python -m benchmarks.protocols_rules

Every unknown protocol of a reference capture with MIN_CONVERSATIONS is learned from its first half, and exported for
any port. Suricata then reads the second halves, and the benign captures. Known protocols of the same capture are the
only other traffic that the learner sees.
"""

import json
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import protocols_captures
from benchmarks.splits import ReferenceCapture
from sensord.errors import SensordError
from sensord.inference import discovery
from sensord.inference.clear_headers import select_clear_segments
from sensord.inference.clustering import cluster_segments
from sensord.inference.export.review import review_signature
from sensord.inference.export.rules import RuleOptions, generate_suricata_rules
from sensord.inference.sampling import Segments
from sensord.inference.signature.patterns import PatternMatcher
from sensord.payload.signatures import ENCRYPTED, UNKNOWN

MIN_CONVERSATIONS, MAX_CONVERSATIONS = 4, 100
MIN_DETECTION_RATE = 0.9
FIRST_SID, SIDS_PER_PROTOCOL = 1_000_000, 100
_CONFIGURATION = """%YAML 1.1
---
outputs: [{eve-log: {enabled: yes, filename: eve.json, types: [alert]}}]
stream: {midstream: true, async-oneside: true}
packet-alert-max: 200
"""


class Case(NamedTuple):
    capture: ReferenceCapture
    name: str
    ports: set[int]
    held_out: Segments
    rules: str  # empty if the export was refused
    has_warning: bool  # about the fit on held-out conversations


def learn_cases():
    """Return a case for each protocol of the benign and command-and-control captures; one for each source and port."""
    cases = {}
    for capture, segments in protocols_captures.sample_reference_captures():
        if capture.label not in ("benign", "botnet_c2"):
            continue
        is_known = segments.records["service"] > ENCRYPTED
        unknown = segments[~np.isin(segments.records["conversation"], segments.records["conversation"][is_known])]
        unknown = select_clear_segments(unknown)
        for cluster in cluster_segments(unknown):
            members = unknown[cluster.indices]
            numbers = np.unique(members.records["conversation"])[:MAX_CONVERSATIONS]
            key = capture.label, discovery.make_profile_name(members), cluster.category.is_text
            if cluster.category.service != UNKNOWN or len(numbers) < MIN_CONVERSATIONS or key in cases:
                continue
            training, held_out = (
                members[np.isin(members.records["conversation"], half)] for half in np.array_split(numbers, 2)
            )
            if len(training) >= discovery.MIN_MESSAGES and not discovery.is_random(training):
                others = PatternMatcher(segments[is_known][:5000].to_messages())
                export = _export_rules(training[:1000], key[1], others, FIRST_SID + SIDS_PER_PROTOCOL * len(cases))
                ports = set((members.records["channel"] & 0xFFFF).tolist())
                cases[key] = Case(capture, key[1], ports, held_out, *export)
    return list(cases.values())


def _export_rules(training, name, others, first_sid):
    try:
        profile = discovery.learn_cluster(training, name, others).profile
        profile.ports = []
        review = review_signature(profile, is_port_limited=True, check=None)
        rules = generate_suricata_rules(profile, RuleOptions(first_sid)).replace(name, f"{name}_{first_sid}")
    except SensordError:
        return "", False
    return ("", False) if review.errors else (rules, bool(review.warnings))


def run_suricata(rules, parts):
    """Yield the case index, the part index, the client and the server port of each alert."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        part_indices = protocols_captures.write_segments(directory / "in.pcap", parts)
        (directory / "suricata.yaml").write_text(_CONFIGURATION)
        (directory / "learned.rules").write_text(rules)
        options = "-c suricata.yaml -S learned.rules -r in.pcap -l . -k none --runmode single --init-errors-fatal"
        subprocess.run(["suricata", *options.split()], cwd=directory, check=True, capture_output=True)
        for event in map(json.loads, (directory / "eve.json").read_text().splitlines()):
            is_to_server = event["dest_ip"] == protocols_captures.SERVER_ADDRESS
            client, port = (
                (event["src_ip"], event["dest_port"]) if is_to_server else (event["dest_ip"], event["src_port"])
            )
            yield (event["alert"]["signature_id"] - FIRST_SID) // SIDS_PER_PROTOCOL, part_indices[client], client, port


def main():
    cases = learn_cases()
    benign = [each for each in protocols_captures.sample_reference_captures() if each.capture.label == "benign"]
    parts = [case.held_out for case in cases] + [each.segments for each in benign]
    detected, elsewhere = defaultdict(set), defaultdict(Counter)
    for case_index, part_index, client, port in set(run_suricata("".join(case.rules for case in cases), parts)):
        if part_index == case_index:
            detected[case_index].add(client)
        elif part_index >= len(cases) and port not in cases[case_index].ports:
            elsewhere[case_index][benign[part_index - len(cases)].capture.path.name, port] += 1
    totals = Counter()
    for index, case in enumerate(cases):
        count = len(np.unique(case.held_out.records["conversation"]))
        is_detected = len(detected[index]) >= MIN_DETECTION_RATE * count
        result = "passed" if is_detected else "missed" if case.rules else "refused"
        result = "matched other ports" if elsewhere[index] else result
        result += " with a warning" * case.has_warning
        totals["test" if case.capture.is_test else "development", case.capture.label, result] += 1
        print(f"{case.capture.path.name[:48]:48} {case.capture.label:9} {case.name:10}", end=" ")
        print(f"{len(detected[index]):3}/{count:<3} {result}", *elsewhere[index].most_common(2))
    for key, count in sorted(totals.items()):
        print(*key, count, sep="\t")
    print("benign conversations:", sum(len(np.unique(each.segments.records["conversation"])) for each in benign))


if __name__ == "__main__":
    main()
