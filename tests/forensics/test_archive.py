"""Test multi-file input: merging, observation points, corrupt files, time ranges, and the results directory."""

import hashlib
import json
import shutil
import signal
from datetime import UTC, datetime
from pathlib import Path

import pytest
from msgspec.structs import replace
from scapy.utils import RawPcapReader

from sensord.api.analysis import analyze
from sensord.capture import points
from sensord.capture.files import read_file
from sensord.errors import SensordError
from sensord.sinks.directory import stage_results
from tests.conftest import ROOT

DEMO = ROOT / "pcaps/demo.pcap"


def write_rotated_captures(pattern, pieces, shift=0):
    """Split the demo capture into files. `shift` moves the boundaries by that number of packets."""
    content, edges = DEMO.read_bytes(), [24]
    with RawPcapReader(str(DEMO)) as reader:
        for data, _ in reader:
            edges.append(edges[-1] + 16 + len(data))
    cuts = [edges[0], *(edges[piece * len(edges) // pieces + shift] for piece in range(1, pieces)), edges[-1]]
    paths = [Path(str(pattern).format(number)) for number in range(pieces)]
    for path, start, end in zip(paths, cuts, cuts[1:], strict=False):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content[:24] + content[start:end])
    return paths


def normalize_incidents(incidents, **cleared):
    return [replace(incident, files=[], **cleared) for incident in incidents]


@pytest.fixture(scope="module")
def unsplit_analysis():
    analysis = analyze(DEMO)
    assert analysis.incidents
    return analysis


def test_rotated_files_are_merged_and_incidents_list_their_files(unsplit_analysis, tmp_path):
    write_rotated_captures(tmp_path / "{}.pcap", 20)
    joined = analyze(tmp_path)
    assert normalize_incidents(joined.incidents) == normalize_incidents(unsplit_analysis.incidents)
    assert (joined.summary["capture_points"], joined.summary["flows"]) == (1, unsplit_analysis.summary["flows"])
    for incident in joined.incidents:
        named = [file for file in joined.summary["inputs"] if file["path"] in incident.files]
        assert named[0]["first_seen"] <= incident.first_seen <= named[0]["last_seen"]
        assert named[-1]["first_seen"] <= incident.last_seen <= named[-1]["last_seen"]


@pytest.mark.parametrize(("pattern", "shift"), [("TAP/{}.pcap", 0), ("tapTAP_{}.pcap", 3), ("{}-TAP.pcap", -200)])
def test_capture_points_are_analyzed_separately(unsplit_analysis, tmp_path, pattern, shift):
    one, other = (
        write_rotated_captures(tmp_path / pattern.replace("TAP", tap), 12, moved)
        for tap, moved in (("x", 0), ("y", shift))
    )
    analysis = analyze(tmp_path)
    found = [{Path(file["path"]) for file in analysis.summary["inputs"] if file["point"] == point} for point in (1, 2)]
    assert found == [set(one), set(other)]
    assert "kept apart" in analysis.summary["warnings"][0]
    assert analysis.summary["flows"] == 2 * unsplit_analysis.summary["flows"]
    assert len({incident.id for incident in analysis.incidents}) == 2 * len(unsplit_analysis.incidents)
    second = [incident for incident in analysis.incidents if Path(incident.files[0]) in other]
    assert normalize_incidents(second, id="") == normalize_incidents(unsplit_analysis.incidents, id="")
    assert analyze([*other, *one]).incidents == analysis.incidents


def test_corrupt_files_are_reported_and_others_analyzed(unsplit_analysis, tmp_path):
    paths = write_rotated_captures(tmp_path / "{}.pcap", 20)
    paths[-1].write_bytes(paths[-1].read_bytes()[:-5])
    (tmp_path / "notes.txt").write_text("not a capture at all, only some words")
    (tmp_path / "empty.pcap").touch()
    analysis = analyze(tmp_path)
    assert [incident.id for incident in analysis.incidents] == [incident.id for incident in unsplit_analysis.incidents]
    assert analysis.summary["packets"] == unsplit_analysis.summary["packets"] - 1
    assert "cut off" in analysis.summary["inputs"][-1]["problem"]
    for name in "notes.txt", "empty.pcap", paths[-1].name:
        assert sum(name in warning for warning in analysis.summary["warnings"]) == 1


def test_file_deleted_during_analysis_is_reported(tmp_path, monkeypatch):
    paths = write_rotated_captures(tmp_path / "{}.pcap", 3)
    monkeypatch.setattr(
        points, "read_file", lambda path, *rest: paths[1].unlink(missing_ok=True) or read_file(path, *rest)
    )
    inputs = analyze(tmp_path, hash_inputs=True).summary["inputs"]
    assert ["no such file" in file.get("problem", "") for file in inputs] == [False, True, False]
    assert inputs[2]["packets"] > 0


def test_time_range_filters_packets_and_hash_is_recorded(sensord, unsplit_analysis, tmp_path):
    paths = write_rotated_captures(tmp_path / "{:02}.pcap", 40)
    since, until = (datetime(2022, 7, 15, 20, minute, tzinfo=UTC) for minute in (46, 47))
    with RawPcapReader(str(DEMO)) as reader:
        inside = sum(since.timestamp() <= metadata.sec < until.timestamp() for _, metadata in reader)
    options = "--since", "2022-07-15 20:46", "--until", "2022-07-15T22:47+02:00", "--hash", "--json"
    result = json.loads(sensord("analyze", tmp_path, *options).stdout)
    summary = result["summary"]
    assert [incident["family"] for incident in result["incidents"]] == ["port_scan"]
    assert summary["packets"] - summary["skipped"]["outside_time_range"] == inside
    assert "after the time range" in summary["inputs"][-1]["problem"]
    assert [file["sha256"] for file in summary["inputs"]] == [hashlib.sha256(p.read_bytes()).hexdigest() for p in paths]
    assert "is not a time" in sensord("analyze", DEMO, "--since", "03/04/2022", status=2).stderr
    with pytest.raises(SensordError, match="range is empty"):
        analyze(DEMO, since=until, until=since)


def read_directory(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_failed_run_preserves_previous_results(tmp_path):
    def raise_interrupt(done, total):
        raise KeyboardInterrupt

    analyze(DEMO, tmp_path)
    before = read_directory(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        analyze(DEMO, tmp_path, on_progress=raise_interrupt)
    assert read_directory(tmp_path) == before


def test_rerun_removes_only_previous_results(tmp_path):
    with stage_results(tmp_path) as staging_directory:
        (staging_directory / "protocols").mkdir()
        (staging_directory / "protocols/old.json").write_text("old")
    (tmp_path / "notes.txt").write_text("mine")
    with stage_results(tmp_path) as staging_directory:
        (staging_directory / "new.json").write_text("new")
    assert sorted(path.name for path in tmp_path.glob("[a-z]*")) == ["new.json", "notes.txt"]


def test_foreign_files_and_concurrent_writer_are_rejected(tmp_path):
    with stage_results(tmp_path), pytest.raises(SensordError, match="another sensord"):
        analyze(DEMO, tmp_path)
    (tmp_path / "conn.log").write_text("Zeek's")
    with pytest.raises(SensordError, match="not an output of `sensord analyze`"):
        analyze(DEMO, tmp_path)
    assert (tmp_path / "conn.log").read_text() == "Zeek's"


def test_results_in_input_directory_are_skipped(tmp_path):
    shutil.copy(DEMO, tmp_path)
    first, second = (analyze(tmp_path, tmp_path / "out").summary for _ in range(2))
    assert first == second


def test_signal_is_deferred_until_results_are_committed(tmp_path, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    rename = Path.rename
    monkeypatch.setattr(Path, "rename", lambda *paths: (signal.raise_signal(signal.SIGINT), rename(*paths)))
    with pytest.raises(KeyboardInterrupt), stage_results(tmp_path) as staging_directory:
        for name in "one", "two":
            (staging_directory / name).touch()
    assert sorted(path.name for path in tmp_path.glob("[a-z]*")) == ["one", "two"]
