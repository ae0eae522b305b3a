"""Time each command and Python entry point, on small inputs and on large ones of many kinds.

    python -m benchmarks.commands REFERENCE_DATA [--directory build/inputs] [--runs 2] [--only WORD]

The first run makes the inputs, which take 5 GB of disk. The daemon's commands are timed by benchmarks/live.py.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import DEMO, SENSORD, Command, compile_bytecode, measure_commands

CAPTURES = {
    "mix.pcap": "real traffic",
    "mix.pcapng": "the same as pcapng",
    "mix.pcap.gz": "the same in gzip",
    "mix.pcap.zst": "the same in zstd",
    "mix.pcap.xz": "the same in xz",
    "rotated": "the same in 5,000 files",
    "ipv6.pcap": "the same over IPv6",
    "tunnels.pcap": "the same in VXLAN in GRE",
    "flood.pcap": "a flood",
    "huge.pcap": "four huge flows",
    "unknown.pcap": "300 unknown protocols",
}
Job = tuple[str, str, Command]  # job name, input description, command


def build_sensord_command(*arguments: str | Path) -> Command:
    return [*SENSORD, *arguments]


def build_python_command(statement: str, path: Path) -> Command:
    return [sys.executable, "-c", f"import sys, sensord; path = sys.argv[1]; {statement}", path]


def prepare_directory(directory: Path, *arguments: str | Path) -> Path:
    """Run sensord with `arguments` and `directory` as its last argument, to create a job's input."""
    shutil.rmtree(directory, ignore_errors=True)
    subprocess.run(build_sensord_command(*arguments, directory), check=True, capture_output=True)
    return directory


def iter_capture_jobs(inputs: Path) -> Iterator[Job]:
    captures = {DEMO: "demo.pcap"} | {inputs / name: title for name, title in CAPTURES.items()}
    for path, title in captures.items():
        yield "analyze --out", title, build_sensord_command("analyze", path, "--out", "{}")
    for path, title in captures.items():
        yield "flows -o x.parquet", title, build_sensord_command("flows", path, "-o", "{}/x.parquet")
    yield "flows -o eve.json", "real traffic", build_sensord_command("flows", inputs / "mix.pcap", "-o", "{}/eve.json")
    for path in DEMO, inputs / "mix.pcap":
        yield "sensord.analyze", captures[path], build_python_command("sensord.analyze(path)", path)
        yield (
            "sensord.FlowReader",
            captures[path],
            build_python_command("sum(map(len, sensord.FlowReader(path)))", path),
        )
    statement = "import scapy.all; sensord.analyze(scapy.all.PcapReader(path))"
    yield "sensord.analyze", "demo.pcap through Scapy", build_python_command(statement, DEMO)
    for path in DEMO, inputs / "mix.pcap", inputs / "unknown.pcap":
        yield "protocols infer", captures[path], build_sensord_command("protocols", "infer", path, "--out", "{}")


def iter_result_jobs(inputs: Path) -> Iterator[Job]:
    for path, title in (DEMO, "demo.pcap"), (inputs / "flood.pcap", "a flood"):
        results = prepare_directory(inputs / "results", "analyze", path, "--out")
        incident = json.loads((results / "incidents.jsonl").read_text().splitlines()[0])["id"]
        yield "inspect", title, build_sensord_command("inspect", results, incident)
        yield "inspect --pcap", title, build_sensord_command("inspect", results, incident, "--pcap", "{}/x.pcap")
        lesson = "--from", results, "--incident", incident, "--label", "drill", "--force"
        yield "teach --incident", title, build_sensord_command("teach", *lesson, "--model", "{}/model")
    for path, title in (DEMO, "demo.pcap"), (inputs / "mix.pcap", "real traffic"):
        yield (
            "teach --label benign",
            title,
            build_sensord_command("teach", path, "--label", "benign", "--force", "--model", "{}/m"),
        )
    profile = min(
        (prepare_directory(inputs / "results", "analyze", inputs / "unknown.pcap", "--out") / "protocols").iterdir()
    )
    yield "protocols export", "a profile", build_sensord_command("protocols", "export", profile)
    yield "model show", "the bundled model", build_sensord_command("model", "show")
    yield "plugins", "the bundled plugins", build_sensord_command("plugins")
    yield "--help", "", build_sensord_command("--help")


def iter_table_jobs(inputs: Path) -> Iterator[Job]:
    model = prepare_directory(inputs / "model", "train", inputs / "small.csv", "--model")
    for path, title in (inputs / "small.csv", "5,000 rows"), (inputs / "large.csv", "3,000,000 rows"):
        yield "train", title, build_sensord_command("train", path, "--model", "{}/model")
        yield "classify", title, build_sensord_command("classify", path, "--model", model, "-o", "{}/x.csv")
        statement = f"sensord.classify(path, {str(model)!r})"
        yield "sensord.classify", title, build_python_command(statement, path)
        copy = f"import shutil; shutil.copytree({str(model)!r}, '{{}}/m')"
        yield "sensord.teach", title, build_python_command(f"{copy}; sensord.teach(path, '{{}}/m', force=True)", path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=Path, help="the directory that holds captures/ and datasets/")
    parser.add_argument("--directory", type=Path, default=Path("build/inputs"), help="where the inputs are kept")
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--only", default="", metavar="WORD", help="time only the rows that hold it")
    args = parser.parse_args()
    if not (args.directory / "large.csv").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.inputs", args.shared, args.directory], check=True)
    compile_bytecode()
    print("| Job | Input | Time | CPU | Memory |\n|---|---|---|---|---|")
    for jobs in iter_capture_jobs, iter_result_jobs, iter_table_jobs:
        for name, title, command in jobs(args.directory):
            if args.only in f"{name} {title}":
                usage = measure_commands({name: command}, args.runs)[name]
                metrics = f"{usage.seconds:.2f} s | {usage.cpu_seconds:.2f} s | {usage.megabytes:,.0f} MB"
                print(f"| `{name}` | {title} | {metrics} |", flush=True)


if __name__ == "__main__":
    main()
