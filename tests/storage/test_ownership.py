"""No command overwrites an input or a file that it did not write, and each command replaces its own output."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import safetensors.numpy
from scapy.utils import PcapReader, wrpcap

from sensord.storage.directories import lock_directory
from tests.conftest import ROOT, SENSORD, require_root

DEMO = ROOT / "pcaps/demo.pcap"
PROFILE = ROOT / "tests/inference/beacon-version-1.json"
SURICATA_RECORD = '{"timestamp":"2024-01-01T00:00:00.000000+0000","flow_id":1,"in_iface":"eth0","event_type":"dns"}\n'
ZEEK_CONN_LOG = "#separator \\x09\n#fields\tts\tuid\tip_proto\tcommunity_id\n1.5\tCHhAvVGS1DHFjwGM9\t6\t-\n"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def remove_tags(directory):
    """Make the files equivalent to those of 0.1.0, or to those on a file system without extended attributes."""
    for path in read_files(directory):
        for attribute in os.listxattr(path):
            if attribute.startswith("user."):
                os.removexattr(path, attribute)


@pytest.fixture
def assert_refused(sensord, tmp_path):
    def run_and_compare(*arguments, message="is not an output of"):
        expected_files = read_files(tmp_path)
        assert message in sensord(*arguments, status=1, timeout=120).stderr
        assert read_files(tmp_path) == expected_files

    return run_and_compare


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    path = tmp_path_factory.mktemp("capture") / "small.pcap"
    with PcapReader(str(DEMO)) as reader:
        wrpcap(str(path), reader.read_all(200))
    return path


@pytest.fixture(scope="module")
def results(sensord, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("results")
    sensord("analyze", DEMO, "--out", output_directory)
    return output_directory


def get_first_incident_id(results):
    return json.loads((results / "incidents.jsonl").read_text().splitlines()[0])["id"]


@pytest.mark.parametrize(
    ("file_name", "foreign_content"),
    [
        ("conn.log", ZEEK_CONN_LOG),
        ("eve.json", SURICATA_RECORD),
        ("flows.csv", "Flow ID,Src IP,Label\na,10.0.0.1,NeedManualLabel\nb,10.0.0.2,BENIGN\n"),
        ("flows.parquet", "PAR1"),
    ],
)
def test_flows_replaces_only_its_own_output(sensord, assert_refused, capture, tmp_path, file_name, foreign_content):
    output_path = tmp_path / file_name
    sensord("flows", capture, "-o", output_path)
    remove_tags(tmp_path)
    sensord("flows", capture, "-o", output_path)
    output_path.write_text(foreign_content)
    assert_refused("flows", capture, "-o", output_path, message="was modified after")
    remove_tags(tmp_path)
    assert_refused("flows", capture, "-o", output_path)


def test_flows_never_overwrites_an_input(sensord, assert_refused, capture, tmp_path):
    input_path = Path(shutil.copy(capture, tmp_path / "x.log"))
    assert_refused("flows", input_path, "-o", input_path, message="is an input")
    (tmp_path / "link.csv").symlink_to(input_path)
    assert_refused("flows", input_path, "-o", tmp_path / "link.csv", message="is an input")
    assert_refused("flows", tmp_path, "-o", input_path)
    for _ in range(2):  # the first output is then in the input directory
        sensord("flows", tmp_path, "-o", tmp_path / "flows.csv")


def test_analyze_replaces_only_its_own_results(sensord, assert_refused, capture, results, tmp_path):
    shutil.copytree(results, tmp_path, dirs_exist_ok=True)
    assert_refused("analyze", tmp_path / "conn.log", "--out", tmp_path, message="is an input")
    assert_refused("flows", capture, "-o", tmp_path / "conn.log")
    with lock_directory(tmp_path):
        assert_refused("analyze", capture, "--out", tmp_path, message="another sensord")
    remove_tags(tmp_path)
    sensord("analyze", capture, "--out", tmp_path)
    (tmp_path / "conn.log").unlink()  # the manifest still lists it
    (tmp_path / "conn.log").write_text(ZEEK_CONN_LOG)
    assert_refused("analyze", capture, "--out", tmp_path)
    remove_tags(tmp_path)
    assert_refused("analyze", capture, "--out", tmp_path)


def test_inspect_replaces_only_its_own_capture(sensord, assert_refused, capture, results, tmp_path):
    arguments = "inspect", results, get_first_incident_id(results), "--pcap", tmp_path / "found.pcap"
    sensord(*arguments)
    remove_tags(tmp_path)
    sensord(*arguments)
    (tmp_path / "found.pcap").unlink()
    shutil.copy(capture, tmp_path / "found.pcap")
    assert_refused(*arguments)


def test_protocols_replaces_only_its_own_output(sensord, assert_refused, tmp_path):
    messages = [{"hex": f"GET {index}\r\n".encode().hex(), "to_server": True, "flow": index} for index in range(40)]
    for name in "messages.jsonl", "locker.jsonl":
        (tmp_path / name).write_text("".join(json.dumps(message) + "\n" for message in messages))
    assert_refused("protocols", "infer", tmp_path / "messages.jsonl", "--out", tmp_path, message="is an input")
    assert_refused("protocols", "infer", tmp_path / "locker.jsonl", "--out", tmp_path)
    assert_refused("protocols", "export", PROFILE, "-o", tmp_path / "locker.jsonl")
    for _ in range(2):
        sensord("protocols", "infer", tmp_path / "locker.jsonl", "--out", tmp_path / "profiles")
        for name in "beacon.lua", "beacon.rules":
            sensord("protocols", "export", PROFILE, "-o", tmp_path / name)
        remove_tags(tmp_path)


def test_classify_evaluate_and_keys_refuse_foreign_files(assert_refused, tmp_path):
    for name in "table.csv", "notes.csv", "results.json", "sensor.secret":
        (tmp_path / name).write_text("a,label\n1,benign\n")
    classify_arguments = "classify", tmp_path / "table.csv", "--model", tmp_path / "model", "-o"
    assert_refused(*classify_arguments, tmp_path / "table.csv", message="is an input")
    assert_refused(*classify_arguments, tmp_path / "notes.csv")
    assert_refused("evaluate", tmp_path / "table.csv", "--out", tmp_path)
    assert_refused("keys", tmp_path / "sensor", message="exists")


@pytest.mark.parametrize("file_name", ["eve.json", "eve.json.2", "places.json"])
def test_watch_refuses_foreign_files(assert_refused, tmp_path, file_name):
    (tmp_path / file_name).write_text(SURICATA_RECORD)
    assert_refused("watch", f"ipc://{tmp_path}/alerts", "--out", tmp_path)


@pytest.mark.parametrize("file_name", ["eve.json.1", "summary.json", "notice.log"])
def test_run_check_refuses_foreign_files(assert_refused, tmp_path, file_name):
    (tmp_path / file_name).write_text(SURICATA_RECORD)
    assert_refused("run", "--check", "-i", "lo", "--out", tmp_path, message=f"{file_name} is not an output of")


def test_run_check_does_not_create_the_output_directory(sensord, tmp_path):
    assert "is valid" in sensord("run", "--check", "-i", "lo", "--out", tmp_path / "out").stdout
    assert list(tmp_path.iterdir()) == []


def test_a_conn_log_with_zeeks_uids_is_replaced_only_with_its_tag(sensord, assert_refused, results, tmp_path):
    """Without the tag, it cannot be distinguished from the log of a Zeek that adds `community_id`."""
    input_path, output_directory = tmp_path / "conn.log", tmp_path / "out"
    lines = (results / "conn.log").read_text().splitlines(keepends=True)[:20]
    input_path.write_text(re.sub(r"\tC(\w{11})\t", r"\tCzeek0\1\t", "".join(lines)))
    for _ in range(2):
        sensord("analyze", input_path, "--out", output_directory)
    assert "\tCzeek0" in (output_directory / "conn.log").read_text()
    remove_tags(tmp_path)
    assert_refused("analyze", input_path, "--out", output_directory, message="conn.log is not an output of")


def test_watch_resumes_in_a_directory_without_tags(sensord, tmp_path_factory):
    directory = tmp_path_factory.mktemp("watch")
    endpoint, line_counts = f"ipc://{directory}/alerts", []
    for _ in range(2):
        command = [*SENSORD, "watch", endpoint, "--until-done", "--out", directory / "merged"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=ROOT) as watcher:
            try:
                sensord("analyze", DEMO, "--zmq", endpoint)
                assert watcher.wait(60) == 0
            finally:
                watcher.kill()
        line_counts.append(len((directory / "merged/eve.json").read_text().splitlines()))
        remove_tags(directory)
    assert line_counts[0] > 0
    assert line_counts[1] >= line_counts[0]


def test_teach_as_root_writes_files_for_the_service_user(sensord, assert_refused, results, tmp_path):
    require_root()
    service_id, model_directory = 4321, tmp_path / "state/model"
    model_directory.parent.mkdir(0o700)
    os.chown(model_directory.parent, service_id, service_id)
    arguments = "teach", "--from", results, "--incident", get_first_incident_id(results), "--label", "benign", "--model"
    sensord(*arguments, model_directory)
    statuses = [path.stat() for path in (model_directory, *model_directory.iterdir())]
    assert len(statuses) >= 3
    assert {(each.st_uid, each.st_gid, each.st_mode & 0o007) for each in statuses} == {(service_id, service_id, 0)}

    safetensors.numpy.save_file({}, tmp_path / "taught.safetensors", {"format": "pt"})
    assert_refused(*arguments, tmp_path, message="taught.safetensors")
