"""The end-to-end evaluation: the engine with default settings on the reference captures, Zeek logs and cases.

    python -m benchmarks.detection [--held-out build/held-out] [--only captures logs cases] [--split development]
    python -m benchmarks.detection --only hidden --mix mix.pcap

Only incidents of severity 1 to 3 count. An attack is found if one has its family and names its listed hosts; each one
in benign traffic is false. Errors are listed for the development split alone. With `--held-out`, the flow, channel and
web models that score an input were fitted without its fold; the bundled models have seen every input.
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.background import Background, analyze_frames
from benchmarks.held_out import use_held_out_models
from benchmarks.splits import (
    REFERENCE_DIRECTORY,
    ListedAttack,
    ReferenceCapture,
    ReferenceLogSet,
    read_reference_captures,
    read_reference_log_sets,
)
from sensord.api.analysis import analyze
from sensord.detect.model import Model
from sensord.incidents.incident import Incident
from sensord.schema.families import BENIGN

MAX_COUNTED_SEVERITY = 3
ROOT_SERVER_GROUP = "dns-stats"
_DNS_EXFILTRATION_PORT = 53
CURVE_SCORES = 0, 0.6, 0.7, 0.8, 0.9, 0.97
# By case, the family and source of each expected incident
CASES: dict[str, list[tuple[str, str]]] = {
    "dnsbl_false_positive": [],
    "health_check_false_positive": [],
    "reputation_lookup_false_positive": [],
    "proxied_beacon": [("botnet_c2", "192.168.20.31")],
    "round_robin_beacon": [("botnet_c2", "192.168.20.31")],
}


class Result(NamedTuple):
    incidents: list[Incident]  # of severity 1 to 3, in ranked order
    low_incidents: list[Incident]  # of severity 4
    flow_count: int

    @classmethod
    def from_incidents(cls, incidents: Sequence[Incident], flow_count: int) -> Result:
        counted = [incident for incident in incidents if incident.severity <= MAX_COUNTED_SEVERITY]
        return cls(counted, [each for each in incidents if each.severity > MAX_COUNTED_SEVERITY], flow_count)


type Results = dict[ReferenceCapture, Result]


def analyze_input(path: Path, model: Model) -> Result:
    analysis = analyze(path, model=model)
    return Result.from_incidents(analysis.incidents, analysis.summary["flows"])


def analyze_held_out(source: ReferenceCapture | ReferenceLogSet, held_out_directory: Path | None) -> Result:
    with use_held_out_models(held_out_directory, source.fold) as model:
        return analyze_input(source.path, model)


def matches_hosts(incident: Incident, attackers: Sequence[str], victims: Sequence[str]) -> bool:
    """Return whether `incident` names one of `attackers` as a source and one of `victims` as a target, where listed."""
    sides = (attackers, incident.src_hosts), (victims, incident.dst_hosts)
    return all(not listed or set(listed) & set(named) for listed, named in sides)


def matches_family(incident: Incident, label: str) -> bool:
    """Return whether `incident` has the family `label`. Over DNS, a tunnel and exfiltration are one family."""
    is_dns = incident.dst_port == _DNS_EXFILTRATION_PORT and {label, incident.family} == {"dns_tunnel", "exfiltration"}
    return incident.family == label or is_dns


def is_found(attack: ListedAttack | ReferenceCapture, incidents: Iterable[Incident]) -> bool:
    return any(
        matches_family(incident, attack.label) and matches_hosts(incident, attack.attackers, attack.victims)
        for incident in incidents
    )


def describe_incident(incident: Incident) -> str:
    hosts = f"{incident.src} > {incident.dst}:{incident.dst_port}"
    return f"{incident.family} (severity {incident.severity}) {hosts}: {incident.evidence[0].text}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("", f"| {' | '.join(header)} |", "|---" * len(header) + "|", sep="\n")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def _divide_by_split(results: Results) -> list[Results]:
    """Return the results of the development split and those of the test split."""
    return [{c: result for c, result in results.items() if c.is_test == is_test} for is_test in (False, True)]


def report_attacks(results: Results) -> None:
    attacks = {capture: result for capture, result in results.items() if capture.label != BENIGN}
    splits, rows = _divide_by_split(attacks), []
    for label in [*sorted({capture.label for capture in attacks}), "all"]:
        found = [[is_found(c, split[c].incidents) for c in split if label in (c.label, "all")] for split in splits]
        rows.append([label, *(f"{sum(each)} of {len(each)}" for each in found)])
    print_table(["Attacks found", "Development", "Test"], rows)
    for capture, result in splits[0].items():
        if not is_found(capture, result.incidents):
            reported = ", ".join(f"{each.family} {each.src} > {each.dst}" for each in result.incidents[:3])
            print(f"  missed {capture.label}/{capture.path.name}: {reported or 'no incident'}")


def _format_family_counts(incidents: Sequence[Incident]) -> str:
    counts = Counter(incident.family for incident in incidents).most_common()
    return str(len(incidents)) + f" ({', '.join(f'{count} {family}' for family, count in counts)})" * bool(counts)


def report_benign(results: Results) -> None:
    benign = {capture: result for capture, result in results.items() if capture.label == BENIGN}
    root_server = {capture: benign.pop(capture) for capture in list(benign) if capture.group == ROOT_SERVER_GROUP}
    development, test = _divide_by_split(benign)
    rows = []
    for name, split in ("Development", development), ("Test", test), ("Root name server", root_server):
        incidents = [incident for result in split.values() for incident in result.incidents]
        if flow_count := sum(result.flow_count for result in split.values()):
            affected_count = sum(bool(result.incidents) for result in split.values())
            rows.append(
                [
                    name,
                    f"{flow_count:,}",
                    _format_family_counts(incidents),
                    f"{10_000 * len(incidents) / flow_count:.2f}",
                    sum(incident.severity == 1 for incident in incidents),
                    f"{affected_count} of {len(split)} ({affected_count / len(split):.1%})",
                    sum(len(result.low_incidents) for result in split.values()),
                ]
            )
    print_table(["Benign", "Flows", "False incidents", "Per 10,000", "Critical", "In captures", "Severity 4"], rows)
    for capture, result in (development | root_server).items():
        for incident in result.incidents:
            print(f"  false in {capture.path.name}: {describe_incident(incident)}")


def report_curve(results: Results) -> None:
    """Print attacks found against false incidents: with severity 4 counted, then for rising minimum scores."""
    results = {capture: result for capture, result in results.items() if capture.group != ROOT_SERVER_GROUP}
    rows = []
    for max_severity, min_score in (4, 0), *((3, score) for score in CURVE_SCORES), (2, 0), (1, 0):
        row: list[object] = [max_severity, min_score]
        for split in _divide_by_split(results):
            found_count = false_count = 0
            for capture, result in split.items():
                incidents = [
                    incident
                    for incident in (*result.incidents, *result.low_incidents)
                    if incident.severity <= max_severity and incident.score >= min_score
                ]
                false_count += len(incidents) * (capture.label == BENIGN)
                found_count += capture.label != BENIGN and is_found(capture, incidents)
            row += [found_count, false_count]
        rows.append(row)
    print_table(["Lowest severity", "Lowest score", "Development: found", "False", "Test: found", "False"], rows)


def _format_rank(attack: ListedAttack, incidents: Sequence[Incident]) -> str:
    ranks = (rank for rank, incident in enumerate(incidents, 1) if is_found(attack, [incident]))
    return f"{attack.label}: {next(ranks, 'missed')}"


def report_logs(log_sets: Sequence[ReferenceLogSet], held_out_directory: Path | None) -> None:
    rows, errors = [], []
    for log_set in log_sets:
        result, day_count = analyze_held_out(log_set, held_out_directory), log_set.count_days()
        ranks = [_format_rank(attack, result.incidents) for attack in log_set.attacks]
        false_incidents = [incident for incident in result.incidents if log_set.is_clean_host(incident.src)]
        rates = (f"{len(each)} ({len(each) / day_count:.1f})" for each in (false_incidents, result.incidents))
        rows.append([log_set.path.name, f"{result.flow_count:,}", ", ".join(ranks), *rates, len(result.low_incidents)])
        errors += [f"  false in {log_set.path.name}: {describe_incident(each)}" for each in false_incidents[:10]]
        if others := Counter(each.family for each in result.incidents if not log_set.is_clean_host(each.src)):
            errors.append(f"  from other hosts in {log_set.path.name}: {dict(others)}")
    print_table(["Logs", "Flows", "Rank", "From clean hosts (a day)", "All incidents (a day)", "Severity 4"], rows)
    print(*errors, sep="\n")


def list_case_incidents(case_directory: Path, model: Model) -> list[tuple[str, str]]:
    """Return the family and source of each incident, of any severity, in `case_directory`."""
    analysis = analyze(case_directory / "input.pcap", model=model)
    return [(incident.family, incident.src) for incident in analysis.incidents]


def report_cases(model: Model) -> None:
    observed = {name: list_case_incidents(REFERENCE_DIRECTORY / "cases" / name, model) for name in CASES}
    rows = [(name, "as expected" if each == CASES[name] else each or "no incident") for name, each in observed.items()]
    print_table(["Case", "Result"], rows)


def analyze_hidden_attacks(results: Results, mix: Path, held_out_directory: Path | None) -> Results:
    """Analyse each attack that was found again, inside benign traffic. Keep the incidents that name its own hosts."""
    benign = [each for each in results if each.label == BENIGN and not each.is_test and each.group != ROOT_SERVER_GROUP]
    background = Background({each.path: results[each].flow_count for each in benign}, mix)
    hidden, ratios = {capture: result for capture, result in results.items() if capture.label != BENIGN}, []
    for capture, isolated in hidden.items():
        if is_found(capture, isolated.incidents):
            with use_held_out_models(held_out_directory, capture.fold) as model:
                incidents, flow_count = analyze_frames(
                    background.merge_attack(capture.path, isolated.flow_count), model
                )
            incidents = [
                incident
                for incident in incidents
                if any(matches_hosts(incident, each.src_hosts, each.dst_hosts) for each in isolated.incidents)
            ]
            hidden[capture] = Result.from_incidents(incidents, flow_count)
            ratios.append(flow_count / max(isolated.flow_count, 1))
    print(f"\nInside benign traffic of {median(ratios):.0f} times the flows, in the median:")
    return hidden


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = ["captures", "logs", "cases", "hidden"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts[:3], help="default: all but hidden")
    parser.add_argument("--split", choices=["development", "test"], help="default: both")
    parser.add_argument("--label", nargs="+", help="only the captures with these labels")
    parser.add_argument("--name", default="", help="only the captures and logs whose name contains this text")
    parser.add_argument("--held-out", type=Path, help="the models that `make model` leaves in build/held-out")
    parser.add_argument("--mix", type=Path, help="the benign traffic for `hidden`, from benchmarks.workloads")
    args = parser.parse_args()
    if "hidden" in args.only and not args.mix:
        parser.error("--only hidden needs --mix")
    if {"captures", "hidden"} & set(args.only):
        results = {
            capture: analyze_held_out(capture, args.held_out)
            for capture in read_reference_captures()
            if ("hidden" in args.only and capture.label == BENIGN and not capture.is_test)  # the background
            or (
                args.split in (None, "test" if capture.is_test else "development")
                and capture.label in (args.label or [capture.label])
                and args.name in capture.path.name
            )
        }
        report_attacks(results)
        report_benign(results)
        report_curve(results)
        if "hidden" in args.only:
            report_attacks(analyze_hidden_attacks(results, args.mix, args.held_out))
    if "logs" in args.only:
        report_logs([each for each in read_reference_log_sets() if args.name in each.path.name], args.held_out)
    if "cases" in args.only:
        report_cases(Model.load())


if __name__ == "__main__":
    main()
