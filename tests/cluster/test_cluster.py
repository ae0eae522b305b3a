"""`analyze` on Dask workers must give the results of one process."""

import gzip
import json
import random
import shutil
import socket
import ssl
import subprocess
from itertools import pairwise
from pathlib import Path

import polars as pl
import psutil
import pytest
from distributed import LocalCluster
from scapy.layers.inet import ICMP, IP, TCP, UDP, fragment
from scapy.layers.l2 import Ether
from scapy.utils import wrpcap

from sensord.api.analysis import analyze
from sensord.capture.inputs import WORK_DIRECTORY
from sensord.cluster import lanes, partitions, planning, scheduling, slices, source
from sensord.errors import SensordError
from sensord.hooks import Plugin
from tests.channels.traffic import build_lookup, save_packets
from tests.cluster.lab import kill_on_progress, read_sorted_lines, split_capture, start_dask_cluster
from tests.conftest import ROOT, require_programs
from tests.inference.test_clear_headers import write_encrypted_capture

DEMO = ROOT / "pcaps/demo.pcap"


@pytest.fixture(scope="module")
def scheduler():
    """A cluster of threads, which starts quickly and sees the tests' patches."""
    options = {"processes": False, "n_workers": 2, "threads_per_worker": 1, "memory_limit": 0, "host": "127.0.0.1"}
    with LocalCluster(
        **options, protocol="tcp", dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}
    ) as local:
        yield local.scheduler_address


@pytest.fixture(autouse=True)
def allow_small_partitions(monkeypatch):
    monkeypatch.setattr(planning, "MIN_PARTITION_BYTES", 1000)
    monkeypatch.setattr(planning, "MIN_PARTITION_DURATION", 1)
    monkeypatch.setattr(planning, "_MIN_PROBED_BYTES", 0)


@pytest.fixture
def metered_partitions(monkeypatch):
    """The indices of the partitions that a cluster of threads has completed."""
    indices, write_outputs = [], partitions._PartitionTask.write_outputs
    monkeypatch.setattr(
        partitions._PartitionTask, "write_outputs", lambda task: (write_outputs(task), indices.append(task._index))
    )
    return indices


def assert_same_results(expected_directory, directory):
    assert {path.name for path in directory.iterdir()} == {path.name for path in expected_directory.iterdir()}
    for expected in expected_directory.glob("*.log"):
        assert read_sorted_lines(directory / expected.name) == read_sorted_lines(expected), expected.name
        assert (directory / expected.name).read_bytes().count(b"\n#") == expected.read_bytes().count(b"\n#")
    for expected in [*expected_directory.glob("*.jsonl"), expected_directory / "hunt.json"]:
        actual_rows, expected_rows = (
            map(json.loads, read_sorted_lines(each)) for each in (directory / expected.name, expected)
        )
        assert [*actual_rows] == [*expected_rows], expected.name


def compare_with_one_process(inputs, tmp_path, scheduler, workers, **options):
    expected = analyze(inputs, tmp_path / "one", **options)
    assert analyze(inputs, tmp_path / "many", scheduler=scheduler, workers=workers, **options) == expected
    assert_same_results(tmp_path / "one", tmp_path / "many")
    return expected


@pytest.mark.parametrize("file_format", ["pcap", "pcapng"])
def test_slices_of_one_truncated_file(scheduler, tmp_path, metered_partitions, file_format):
    require_programs("editcap")
    capture = tmp_path / "capture"
    capture.write_bytes(subprocess.check_output(["editcap", "-F", file_format, DEMO, "-"])[:-5])
    expected = compare_with_one_process(capture, tmp_path, scheduler, 4)
    assert expected.incidents and "cut off" in expected.summary["inputs"][0]["problem"]
    assert len(metered_partitions) == 4


def test_compressed_files_with_a_filter_in_many_batches(scheduler, tmp_path, metered_partitions, monkeypatch):
    monkeypatch.setattr(source.PartitionSource, "min_batch_rows", 700)
    monkeypatch.setattr(lanes, "CHUNK_BATCHES", 2)
    require_programs("editcap")
    for path in [*split_capture(DEMO, 40, tmp_path / "pieces").iterdir()]:
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    assert compare_with_one_process(tmp_path / "pieces", tmp_path, scheduler, 7, bpf_filter="not icmp").incidents
    assert len(metered_partitions) == 7


def test_file_whose_link_type_changes_is_read_whole(scheduler, tmp_path):
    raw = [IP(src="10.0.0.1", dst="10.0.0.2") / UDP(sport=2000 + index, dport=9) / bytes(500) for index in range(600)]
    for packet in raw:
        packet.time = 1_657_900_000
    wrpcap(str(tmp_path / "raw.pcap"), raw)
    capture = tmp_path / "joined.pcap"
    capture.write_bytes((tmp_path / "raw.pcap").read_bytes() + DEMO.read_bytes())
    compare_with_one_process(capture, tmp_path, scheduler, 2)


def generate_connections(rng):
    """Yield the packets of connections whose pauses are around their timeouts, and that reuse ports and ISNs."""
    for number in range(60):
        time, client, server = rng.uniform(0, 3000), f"10.0.0.{number % 2 + 1}", "10.0.1.1"
        kind, port = rng.choice([(TCP, 22), (TCP, 80), (UDP, 53), (UDP, 123), (UDP, 5000), (ICMP, 0)])
        handshake = ["S", "SA", "A"][: rng.choice([0, 1, 3])] if kind is TCP else []
        for index, flags in enumerate([*handshake, *["PA"] * rng.randrange(1, 12), *["FA"] * rng.choice([0, 2])]):
            ends = [(client, 40000 + number % 4), (server, port)][:: -1 if index % 2 else 1]
            layer = ICMP(type=0 if index % 2 else 8) if kind is ICMP else kind(sport=ends[0][1], dport=ends[1][1])
            if kind is TCP:
                layer.flags, layer.seq = flags, 100_000 * (number % 2) + index
            payload = rng.randbytes(rng.choice([1, 2000]) if flags == "PA" else 0)
            for piece in fragment(IP(src=ends[0][0], dst=ends[1][0], id=100 * number + index) / layer / payload):
                packet = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / piece
                packet.time = 1_700_000_000 + (time := time + 0.001)
                yield packet
            time += 0.01 if index < len(handshake) else rng.choice([0.1, 4, 9, 11, 59, 62, 290, 310, 1000])


@pytest.mark.parametrize("seed", [1, 2])
def test_no_connection_is_lost_or_doubled_at_random_edges(scheduler, tmp_path, metered_partitions, seed):
    rng, directory = random.Random(seed), tmp_path / "pieces"
    packets = sorted(generate_connections(rng), key=lambda packet: packet.time)
    directory.mkdir()
    for start, stop in pairwise([0, *sorted(rng.sample(range(1, len(packets)), 25)), len(packets)]):
        wrpcap(str(directory / f"{start:05}.pcap"), packets[start:stop], gz=True)
    assert compare_with_one_process(directory, tmp_path, scheduler, 12).summary["flows"] > 60
    assert len(metered_partitions) > 6


def test_two_capture_points(scheduler, tmp_path):
    require_programs("editcap")
    (tmp_path / "taps").mkdir()
    shutil.copytree(split_capture(DEMO, 3, tmp_path / "taps/north"), tmp_path / "taps/south")
    analysis = compare_with_one_process(tmp_path / "taps", tmp_path, scheduler, 2, parquet=True, hash_inputs=True)
    assert analysis.summary["capture_points"] == 2
    assert len(pl.read_parquet(tmp_path / "many/parquet/conn.parquet")) == analysis.summary["flows"]


def test_end_time_is_estimated_from_the_tail_of_a_file(monkeypatch):
    monkeypatch.setattr(planning, "OUTLIER_THRESHOLD", 1 << 60)
    monkeypatch.setattr(planning, "SEARCH_BYTES", slices.SEARCH_BYTES // 8)
    reader = partitions.CaptureReader.from_source(DEMO, range(1 << 62), "", partitions.CaptureStats())
    estimate = planning.estimate_file_stats(reader.pending_files[0])
    assert [*reader.read_frames()] and estimate.end == reader.finished_files[0].end


def test_interrupted_run_resumes_without_repeating_a_partition(scheduler, tmp_path, metered_partitions):
    def interrupt_lanes(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    capture = Path(shutil.copy(DEMO, tmp_path))
    with pytest.raises(KeyboardInterrupt):
        analyze(capture, tmp_path / "many", scheduler=scheduler, workers=3, on_progress=interrupt_lanes)
    assert (tmp_path / "many" / WORK_DIRECTORY).stat().st_mode & 0o077 == 0
    compare_with_one_process(capture, tmp_path, scheduler, 2)
    assert sorted(metered_partitions) == [0, 1, 2]

    with pytest.raises(KeyboardInterrupt):
        analyze(capture, tmp_path / "many", scheduler=scheduler, on_progress=interrupt_lanes)
    capture.write_bytes(DEMO.read_bytes()[:500_000])  # the intermediate files of another input are not used
    compare_with_one_process(capture, tmp_path, scheduler, 2)


def test_plugins_get_the_predictions_of_one_process(scheduler):
    def collect_scores(**options):
        scores = []

        class Collector(Plugin):
            def flow_scored(self, c, verdict):
                scores.append((c.uid, verdict.score))

        analyze(DEMO, plugins=[Collector], **options)
        return sorted(scores)

    expected = collect_scores()
    assert expected and collect_scores(scheduler=scheduler) == expected


def test_killed_worker(tmp_path):
    with start_dask_cluster(tmp_path, 2) as cluster:
        with pytest.raises(SensordError, match="read capture files themselves"):
            analyze(Path("-"), scheduler=cluster.address)
        with DEMO.open() as file, pytest.raises(SensordError, match="a worker does not see"):
            analyze(f"/proc/self/fd/{file.fileno()}", scheduler=cluster.address)
        on_progress = kill_on_progress(cluster.workers[0], 0.05)
        survived = analyze(DEMO, tmp_path / "many", scheduler=cluster.address, workers=6, on_progress=on_progress)
        assert cluster.workers[0].poll() is not None
    assert survived == analyze(DEMO, tmp_path / "one")
    assert_same_results(tmp_path / "one", tmp_path / "many")


def list_listening_ports():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"}


def test_every_port_of_the_local_cluster_requires_a_client_certificate():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    other_ports, rejections = list_listening_ports(), []

    def connect_without_certificate(done, total):
        for address in () if rejections else list_listening_ports() - other_ports:
            with context.wrap_socket(socket.create_connection(address, 30)) as connection:  # plain HTTP would raise
                try:
                    rejections.append((address.ip, connection.recv(1)))
                except ssl.SSLError, ConnectionResetError:
                    rejections.append((address.ip, b""))

    assert analyze(DEMO, workers=1, on_progress=connect_without_certificate) == analyze(DEMO)
    assert rejections == [("127.0.0.1", b"")] * 3  # the scheduler, the worker and its supervisor


def test_unreachable_scheduler_and_invalid_worker_count_are_rejected(monkeypatch):
    monkeypatch.setattr(scheduling, "CONNECT_TIMEOUT", 0.2)
    with socket.socket() as closed_port, pytest.raises(SensordError, match="cannot use the scheduler"):
        closed_port.bind(("127.0.0.1", 0))
        analyze(DEMO, scheduler=f"tcp://127.0.0.1:{closed_port.getsockname()[1]}")
    with pytest.raises(SensordError, match="number of workers"):
        analyze(DEMO, workers=0)


def test_clear_header_is_learned_as_in_one_process(scheduler, tmp_path):
    expected = compare_with_one_process(write_encrypted_capture(tmp_path / "in.pcap", 15), tmp_path, scheduler, 2)
    assert expected.summary["protocols"]["profiles"]


def test_final_totals_are_those_of_one_process(scheduler, tmp_path):
    """One tunnel ends two days before the input, and one with it. The lanes merge both into one batch of rows."""
    names = [f"{random.Random(index).randbytes(30).hex()}.qzv-{index // 70}.com" for index in range(140)]
    times = [*range(70), *range(172_000, 172_070)]
    packets = [build_lookup(time, name)[0] for time, name in zip(times, names, strict=True)]
    packets += [build_lookup(time, "example.org")[0] for time in range(100, 172_000, 1000)]
    expected = compare_with_one_process(save_packets(tmp_path / "input.pcap", packets), tmp_path, scheduler, 2)
    assert sum("70 distinct names under qzv-1.com" in each.evidence[0].text for each in expected.incidents) == 1
