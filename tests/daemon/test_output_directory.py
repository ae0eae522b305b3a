"""The daemon's output directory: foreign files, a full disk, and readers that follow the Zeek logs."""

import json
import os
import subprocess
import time

import msgspec
import pytest

from sensord import analyze
from sensord.formats.zeek.log import ZeekLog, format_footer
from sensord.sinks.journal import Journal
from sensord.sinks.rotation import FILE_COUNT, RotatingZeekLog
from tests.conftest import require_root
from tests.daemon.lab import Daemon, Subscriber, append_alert, get_metadata
from tests.storage.test_ownership import DEMO, SURICATA_RECORD, ZEEK_CONN_LOG, read_files, remove_tags
from tests.waiting import wait_until


@pytest.fixture
def small_disk(short_tmp_path):
    require_root()
    mount_point = short_tmp_path / "sensor/out"
    mount_point.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", mount_point], check=True)
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def fill_disk(directory):
    subprocess.run(["dd", "if=/dev/zero", f"of={directory}/filler", "bs=4k", "count=2048"], capture_output=True)


def get_sequences(alerts):
    return [int(get_metadata(alert, "sequence")) for alert in alerts]


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("eve.json.1", SURICATA_RECORD),
        ("incidents.jsonl", '{"ticket": 7}\n'),
        ("summary.json", '{"total": 7}\n'),
        ("notice.log", ZEEK_CONN_LOG),
    ],
)
def test_run_rejects_files_of_other_programs(lab, file_name, content):
    daemon = Daemon(lab.add_host(), lab.directory / "sensor", ("-i", "lo"), "")
    daemon.out.mkdir()
    (daemon.out / file_name).write_text(content)
    assert daemon.start(wait=False).process.wait(300) == 1
    assert f"{file_name} is not an output of `sensord run`" in daemon.log
    assert read_files(daemon.out) == {daemon.out / file_name: content.encode()}


def test_the_daemons_logs_survive_analyze_and_an_upgrade(lab, sensord):
    client, server = lab.add_host_pair()
    daemon = server.start_daemon("-i", "eth0", config="[logs]\nconn = true\neve_flows = true\n")
    (daemon.out / ".sensord-results").write_text("eve.json\nincidents.jsonl\nsummary.json\nnotice.log\nconn.log\n")
    client.scan_ports("10.7.0.1")
    first_alert = wait_until(daemon.read_alerts)[0]
    assert "another sensord" in sensord("analyze", DEMO, "--out", daemon.out, status=1).stderr
    daemon.stop()
    for _ in range(2):
        expected_files = read_files(daemon.out)
        assert "is not an output of" in sensord("analyze", DEMO, "--out", daemon.out, status=1).stderr
        assert read_files(daemon.out) == expected_files
        remove_tags(daemon.out)
    assert daemon.start().read_alerts()[0] == first_alert


def test_a_restart_on_a_full_disk_keeps_alerts_and_sequence_numbers(small_disk, lab):
    client, server = lab.add_host_pair()
    client.run_shell("ip address add 10.7.0.3/16 dev eth0")
    daemon = server.start_daemon("-i", "eth0", config="[logs]\nconn = false\n")
    subscriber = Subscriber(daemon.endpoint, reconnect_ivl=10)
    assert subscriber.receive()[0] == "stats"
    fill_disk(small_disk)
    client.scan_ports("10.7.0.1")
    first_alert = subscriber.receive_alert()
    daemon.kill()
    assert daemon.start().get_status()["sequence"] >= get_sequences([first_alert])[0]
    client.scan_ports("10.7.0.1", source="10.7.0.3")
    wait_until(lambda: daemon.get_status()["incidents"])
    daemon.stop()
    assert "stopping with unsaved alerts" in daemon.log
    (small_disk / "filler").unlink()
    alerts = daemon.start().read_alerts()
    assert alerts[0] == first_alert
    assert "10.7.0.3" in {alert["src_ip"] for alert in alerts}
    assert get_sequences(alerts) == list(range(1, len(alerts) + 1))


def test_alerts_that_exceed_the_spool_are_counted_and_their_numbers_are_not_reused(small_disk):
    incident, alert_count = analyze(DEMO).incidents[0], 400
    journal = Journal(small_disk, 1 << 26, 1, 0, bool)
    fill_disk(small_disk)
    for index in range(alert_count):
        append_alert(journal, msgspec.structs.replace(incident, id=f"{index:012}"))
    journal = Journal(small_disk, 1 << 26, 1, 0, bool)
    recovered_count = journal.unsaved_count
    assert 0 < recovered_count < alert_count
    assert journal.lost_count == alert_count - recovered_count
    (small_disk / "filler").unlink()
    append_alert(journal, incident)
    expected_sequences = [*range(1, recovered_count + 1), alert_count + 1]
    assert get_sequences(map(json.loads, journal.read_records_after(0, 1000))) == expected_sequences
    journal = Journal(small_disk, 1 << 26, 1, 0, bool)
    assert (journal.sequence, journal.lost_count, journal.unsaved_count) == (alert_count + 1, 0, 0)


def open_zeek_log(path, budget=1 << 20):
    file = RotatingZeekLog(path, budget)
    return file, ZeekLog(file, "example", [("index", "count")])


def test_a_reader_that_keeps_its_offset_gets_every_row_across_reloads_and_restarts(tmp_path):
    path = tmp_path / "example.log"
    file, zeek_log = open_zeek_log(path)
    with path.open() as reader:
        reader.read()
        for index in range(4):
            zeek_log.write_row({"index": index})
            file.close()
            assert reader.read() == f"{index}\n"
            if index % 2:
                zeek_log.close()
                file, zeek_log = open_zeek_log(path)


def test_a_log_with_a_footer_is_rotated_instead_of_truncated(tmp_path):
    path = tmp_path / "example.log"
    open_zeek_log(path)[0].close()
    path.write_bytes(closed_content := path.read_bytes() + b"1\n" + format_footer())
    open_zeek_log(path)[1].write_row({"index": 2})
    assert (tmp_path / "example.log.1").read_bytes() == closed_content
    assert path.read_text().endswith("#types\tcount\n2\n")


def test_a_zeek_log_rotates_during_a_pause_and_keeps_foreign_files(tmp_path):
    path, foreign_path = tmp_path / "example.log", tmp_path / "example.log.1"
    foreign_path.write_text("x" * 10_000)
    foreign_path.chmod(0o644)
    _, zeek_log = open_zeek_log(path, 1000 * FILE_COUNT)
    while path.stat().st_size < 800:
        zeek_log.write_row({"index": 1})
    assert not (tmp_path / "example.log.2").exists()
    os.utime(path, (time.time() - 10,) * 2)
    zeek_log.write_row({"index": 2})
    assert (tmp_path / "example.log.2").read_text().splitlines()[-1].startswith("#close\t")
    assert path.read_text().endswith("#types\tcount\n2\n")
    assert foreign_path.read_text() == "x" * 10_000
