"""Record what the offline commands write for the reference data, to check that a refactoring changes nothing.

    python scripts/record_outputs.py REFERENCE_DIRECTORY OUTPUT_DIRECTORY [STRIDE]

Run it on two commits and compare with `diff -r -I '^#open' -I '^#close'`, which ignores the wall-clock times in
Zeek's logs. With STRIDE, only every STRIDE-th input is recorded.
"""

import json
import os
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

from sensord.cli import app
from sensord.errors import SensordError

DEMO_CAPTURE = Path(__file__).resolve().parent.parent / "pcaps" / "demo.pcap"


def run_command(*arguments: object) -> None:
    """Run `sensord ARGUMENTS` in this process, and append its standard output and any error to stdout.txt."""
    with Path("stdout.txt").open("a") as stdout, redirect_stdout(stdout):
        try:
            app([str(argument) for argument in arguments], standalone_mode=False)
        except SensordError as error:
            print(f"error: {error}")


def enter_directory(directory: Path) -> None:
    directory.mkdir(parents=True)
    os.chdir(directory)


def read_incident_ids() -> list[str]:
    path = Path("results", "incidents.jsonl")
    return [json.loads(line)["id"] for line in path.read_text().splitlines()] if path.exists() else []


def record_capture(capture: Path) -> None:
    run_command("analyze", capture, "--out", "results")
    for name in "flows.csv", "flows.json":
        run_command("flows", capture, "-o", name)
    for incident_id in read_incident_ids()[:1]:
        run_command("inspect", "results", incident_id, "--json")


def record_protocols(messages: Path) -> None:
    run_command("protocols", "infer", messages, "--out", "profiles")
    for profile in sorted(Path("profiles").glob("*.json")):
        for export_format in "lua", "suricata":
            run_command("protocols", "export", profile, "--format", export_format)


def record_models(table: Path) -> None:
    """Teach an attack and a benign verdict to the bundled model, then train on `table` and classify it."""
    shutil.copy(DEMO_CAPTURE, "demo.pcap")
    run_command("analyze", "demo.pcap", "--out", "results")
    for incident_id, label in zip(read_incident_ids(), ("renamed_attack", "benign"), strict=False):
        run_command("teach", "--from", "results", "--incident", incident_id, "--label", label, "--model", "taught")
    run_command("analyze", "demo.pcap", "--model", "taught", "--json")
    run_command("model", "show", "--model", "taught")
    run_command("train", table, "--model", "trained", "--select", "none")
    run_command("classify", table, "--model", "trained", "-o", "verdicts.csv")


def main(reference_directory: Path, output_directory: Path, stride: int) -> None:
    captures = sorted(reference_directory.glob("captures*/**/*.pcap*"))
    captures += sorted(reference_directory.glob("formats/**/*.pcap*"))
    for capture in captures[::stride]:
        enter_directory(output_directory / capture.relative_to(reference_directory))
        record_capture(capture)
    for log_directory in sorted(reference_directory.glob("zeek-logs/*/"))[::stride]:
        enter_directory(output_directory / log_directory.name)
        run_command("analyze", log_directory, "--out", "results")
    for messages in sorted(reference_directory.glob("protocols/*.jsonl.gz"))[::stride]:
        enter_directory(output_directory / messages.name)
        record_protocols(messages)
    enter_directory(output_directory / "models")
    record_models(reference_directory / "cases" / "label_leakage" / "train.csv")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), int(sys.argv[3]) if sys.argv[3:] else 1)
