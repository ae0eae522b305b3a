"""Test the documentation: links resolve, the feature table is current, and the examples run.

A page's examples run in order, in a directory that `sandbox` fills with the files that the page names. A command
that would capture or reach another machine is only parsed, so its options must exist.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

import click
import pytest
from xopen import xopen

from scripts.write_feature_docs import page
from sensord import FlowReader, load_config, try_plugin
from sensord.cli import app
from sensord.hooks import Plugin
from sensord.payload.signatures import Signatures
from tests.conftest import ROOT, SENSORD
from tests.inference.synthetic import Beacon, build_packets, generate_conversations, write_capture
from tests.packets import ACK, RST, SYN, Packet, build_conversation, read_connections, save_capture
from tests.training.conftest import generate_table
from tests.waiting import TIMEOUT_SECONDS

DEMO = ROOT / "pcaps/demo.pcap"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
for_each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)

RUN_HERE = {
    "analyze",
    "classify",
    "flows",
    "hunt",
    "indicators",
    "inspect",
    "keys",
    "model",
    "plugins",
    "protocols",
    "teach",
    "train",
}
ONLY_PARSED = {"-", "--daemon", "--scheduler", "--workers", "--zmq", "--dissect"}
DAEMONS_ALERTS = "ipc:///run/sensord/alerts.sock"


def extract_examples(path, *languages):
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", path.read_text())
    return [(language, text) for language, text in blocks if language in languages]


def extract_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_each_page
def test_links_resolve(path):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists() and (not anchor or anchor in extract_anchors(target)), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [path.name for path in PAGES[1:] if f"(docs/{path.name})" not in PAGES[0].read_text()] == []


def test_the_feature_table_is_current():
    assert (ROOT / "docs/features.md").read_text() == page()


@for_each_page
def test_scripts_exist_and_nothing_is_installed_by_the_projects_name(path):
    text = path.read_text()
    assert [
        name for name in re.findall(r"python -m ((?:benchmarks|pcaps|sensord)[\w.]*)", text) if not find_spec(name)
    ] == []
    assert [name for name in re.findall(r"\b(?:benchmarks|tests)/[\w/]+\.py", text) if not (ROOT / name).exists()] == []
    assert not re.search(r"pip install ['\"]?sensord", text)


@for_each_page
def test_toml_examples_load(path, tmp_path):
    for _, text in extract_examples(path, "toml"):
        (file := tmp_path / "example.toml").write_text(text)
        if text.startswith("version"):
            assert len(Signatures([file]).services) > len(Signatures([]).services)
        else:
            assert load_config(file) != load_config(None)


def write_scan(path):
    probes = [Packet(port / 100, "10.0.0.7", dport=port, flags=SYN) for port in range(1, 400)]
    save_capture(
        path,
        [each for probe in probes for each in (probe, probe.build_reply(probe.time + 0.001, flags=RST | ACK, ack=1))],
    )


def write_table(path, **counts):
    table = generate_table(len(path.name), benign=200, **counts)
    lines = [",".join([*map(str, row), label]) for row, label in zip(table.values, table.labels, strict=True)]
    with xopen(path, "wt") as file:
        print(",".join([*table.names, "label"]), *lines, sep="\n", file=file)


def write_alerts(path):
    """Write Suricata-style alerts for each connection of the demo's brute-force attack."""
    flows = (row for row in read_connections(DEMO) if row["id.resp_p"] == "22")
    with path.open("w") as file:
        for row in flows:
            time = datetime.fromtimestamp(float(row["ts"]), UTC).isoformat()
            ends = {"src_ip": row["id.orig_h"], "src_port": int(row["id.orig_p"]), "dest_ip": row["id.resp_h"]}
            alert = {"timestamp": time, "event_type": "alert", "proto": "TCP", "dest_port": 22}
            print(json.dumps(alert | ends | {"alert": {"signature": "SSH brute force"}}), file=file)


def write_directory(path):
    path.mkdir(parents=True)
    if "zeek" in path.parts:
        FlowReader(DEMO).write(path / "conn.log")
    else:
        shutil.copy(DEMO, path)


FILES = {  # by the first pattern that a name fits
    r"quiet[\w-]*\.pcap": lambda path: save_capture(
        path, [p for n in range(30) for p in build_conversation(60 * n, 40000 + n)]
    ),
    r"(attack|drill)\.pcap": write_scan,
    r"site\.pcap": lambda path: write_capture(path, build_packets(generate_conversations(Beacon(), 40), Beacon.port)),
    r"[\w-]+\.pcap": lambda path: shutil.copy(DEMO, path),
    r"friday\.csv": lambda path: write_table(path, upload=60),
    r"\w+day\.csv(\.gz)?": lambda path: write_table(path, flood=60),
    r"eve\.json": write_alerts,
    r"notice\.log": lambda path: path.write_text('{"ts": 1.6e9, "note": "Scan::Port_Scan", "src": "10.0.0.7"}\n'),
    r"captures/?|/var/captures/|/opt/zeek/logs/[\d-]+": write_directory,
}


@pytest.fixture
def sandbox(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pcaps").mkdir()
    for capture in DEMO, DEMO.with_name("infection.pcap"):
        shutil.copy(capture, "pcaps")
    examples = "".join(text for _, text in extract_examples(path, "sh", "python"))
    output_names = re.findall(r'(?:--pcap |write_packets\(")([\w.-]+)', examples)
    for word in sorted({*re.findall(r"[\w./-]+", examples)} - {*output_names}):
        if write := next((write for pattern, write in FILES.items() if re.fullmatch(pattern, word)), None):
            write(Path(word.lstrip("/")))


def parse_arguments(arguments):
    """Options before a command, such as --install-completion, act as they are parsed, so they are only looked up."""
    command = app
    if arguments[0].startswith("-"):
        assert arguments[0] in [name for option in command.params for name in option.opts]
        return
    while isinstance(command, click.Group):
        command, arguments = command.get_command(click.Context(command), arguments[0]), arguments[1:]
    command.make_context("sensord", list(arguments))


def run_shell(text):
    """`ID` stands for the next incident of the directory `results`."""
    incident_index = 0
    for line in re.findall(r"(?m)^(?:sudo |.* \| )?sensord (.*)", text.replace("\\\n", "")):
        arguments = shlex.split(line, comments=True)
        if arguments[0] not in RUN_HERE or ONLY_PARSED & set(arguments):
            parse_arguments(arguments)
            continue
        if "ID" in arguments:
            incident = Path("results/incidents.jsonl").read_text().splitlines()[incident_index]
            arguments[arguments.index("ID")], incident_index = json.loads(incident)["id"], incident_index + 1
        assert not app([argument.lstrip("/") for argument in arguments], standalone_mode=False), line


def run_python(text, names):
    """Run a Python example. A plugin is also run on the demo and saved under its name; a test function is called."""
    before = dict(names)
    exec(text, names)
    for name, value in list(names.items()):
        if name not in before and isinstance(value, type) and Plugin in value.__bases__:
            try_plugin(value, DEMO)
            Path(f"{name.lower()}.py").write_text(text)
        elif name not in before and name.startswith("test_"):
            value()


@for_each_page
def test_examples_work(path, sandbox):
    names = {"__name__": "example"}
    for language, text in extract_examples(path, "sh", "python"):
        if language == "sh":
            run_shell(text)
        elif DAEMONS_ALERTS not in text:
            run_python(text, names)


def test_the_subscriber_example_gets_an_alert(tmp_path):
    ((_, text),) = extract_examples(ROOT / "docs/zeromq.md", "python")
    (tmp_path / "c.toml").write_text(f"[zmq]\nwait = {TIMEOUT_SECONDS}")
    command = *SENSORD, "analyze", DEMO, "--zmq", "ipc://alerts", "--config", "c.toml"
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL):
        example = sys.executable, "-c", text.replace(DAEMONS_ALERTS, "ipc://alerts")
        assert subprocess.check_output(example, cwd=tmp_path, timeout=TIMEOUT_SECONDS).startswith(b"alert.")
