"""Test pipes, concatenated files, directories with unreadable entries, and special output paths."""

import gzip
import os
import signal
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from scapy.all import PcapReader, rdpcap

from sensord import FlowReader
from sensord.capture.inputs import CaptureInput
from sensord.capture.stats import CaptureStats
from sensord.errors import SensordError
from tests.conftest import ROOT, SENSORD, require_programs
from tests.packets import (
    Packet,
    build_capture,
    build_conversation,
    build_pcap,
    build_pcapng,
    export_flows,
    read_cic_rows,
    save_capture,
)
from tests.waiting import TIMEOUT_SECONDS


@pytest.mark.parametrize("writer_ends", [True, False])
def test_ctrl_c_on_a_pipe_finishes_the_output(writer_ends, tmp_path):
    output = tmp_path / "flows.csv"
    with subprocess.Popen(
        [*SENSORD, "flows", "-", "-o", output],
        stdin=subprocess.PIPE,
        cwd=ROOT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdin.write(build_capture([Packet(0, payload=bytes(1000))] * 2000))  # exceeds the pipe's buffer
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        if writer_ends:
            process.stdin.close()
        assert process.wait(TIMEOUT_SECONDS) == 0
    assert ",2000,0,2000000," in output.read_text()


@pytest.mark.parametrize(("closed", "words"), [(0, "nothing is piped"), (1, "standard output is closed")])
def test_a_closed_standard_stream_is_named(closed, words, sensord):
    (line,) = sensord("flows", "-", status=1, preexec_fn=lambda: os.close(closed)).stderr.splitlines()
    assert words in line


def test_a_missing_file_prints_no_header(sensord, tmp_path):
    assert sensord("flows", tmp_path / "missing", status=1).stdout == ""


@pytest.mark.parametrize("block_bytes", [30, 1 << 20])
def test_concatenated_files_are_read_completely(block_bytes, tmp_path):
    kinds = [
        build_capture(build_conversation(), wrapping, container, order=order, nano=order == ">")
        for wrapping, container, order in product(("ethernet", "vlan"), (build_pcap, build_pcapng), "<>")
    ]
    for first, second in product([*kinds], [*kinds, build_pcap([]) + kinds[0]]):
        stats = CaptureStats()
        batches = list(CaptureInput(save_capture(tmp_path / "x", first + second), stats, block_bytes))
        assert (sum(map(len, batches)), stats.warnings) == (16, [])


@pytest.mark.parametrize(("name", "compress"), [("x.pcap.gz", bytes), ("x.pcap.xz", gzip.compress)])
def test_misleading_file_extension_is_ignored(name, compress, tmp_path):
    assert len(read_cic_rows(save_capture(tmp_path / name, compress(build_capture(build_conversation()))))) == 1


def test_symlinks_in_directory_are_followed_or_reported(tmp_path):
    (tmp_path / "case").mkdir(), (tmp_path / "disk").mkdir()
    (
        save_capture(tmp_path / "case/a", build_conversation()),
        save_capture(tmp_path / "disk/b", build_conversation(sport=7)),
    )
    for name, target in ("more", "../disk"), ("again", "../disk"), ("loop", "."), ("broken", "gone"):
        (tmp_path / "case" / name).symlink_to(target)
    counts = export_flows(tmp_path / "case", "csv")[1]
    assert (counts.packets, counts.flows) == (16, 2)
    assert ["broken" in warning for warning in counts.warnings] == [True]


def test_unreadable_directory_is_reported(tmp_path):
    require_programs("setpriv")
    save_capture(tmp_path / "a", build_conversation())
    (tmp_path / "closed").mkdir(0)
    drop_capabilities = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    process = subprocess.run(
        [*drop_capabilities, *SENSORD, "flows", tmp_path], capture_output=True, text=True, cwd=ROOT
    )
    (tmp_path / "closed").chmod(0o700)
    assert len(process.stdout.splitlines()) == 2
    assert "closed: permission denied" in process.stderr


def test_a_file_that_a_ring_buffer_deletes_is_reported(tmp_path):
    paths, stats = [save_capture(tmp_path / str(n), build_conversation(10 * n)) for n in range(3)], CaptureStats()
    batches = iter(CaptureInput(tmp_path, stats))
    paths[1].unlink()
    assert sum(map(len, batches)) == 16
    assert "no such file" in stats.warnings[0]


def test_output_file_is_excluded_from_inputs(tmp_path):
    save_capture(tmp_path / "a", build_conversation())
    assert FlowReader(tmp_path).write(tmp_path / "flows.csv").warnings == []


def test_a_named_pipe_is_written_to_not_replaced(tmp_path):
    os.mkfifo(fifo := tmp_path / "flows.csv")
    with ThreadPoolExecutor() as pool:
        text = pool.submit(fifo.read_text)
        FlowReader(save_capture(tmp_path / "a", build_conversation())).write(fifo)
        assert len(text.result().splitlines()) == 2
    assert fifo.is_fifo()


def test_other_traffic_on_teredos_port_keeps_its_flow(tmp_path):
    query = Packet(0, sport=3544, dport=53, protocol=17, payload=b"\x61\x02\x01\x00\x00\x01" + bytes(50))
    (row,) = read_cic_rows(save_capture(tmp_path / "x", [query]))
    assert (row["Src IP"], row["Dst Port"]) == (query.src, 53)


def test_a_user_without_a_home_gets_a_cache(tmp_path):
    script = (
        "import pwd; pwd.getpwuid = {}.__getitem__; from sensord.jit.cache_directory import get_cache_root; "
        "print(get_cache_root().parent, end='')"
    )
    process = subprocess.run([SENSORD[0], "-c", script], env={"TMPDIR": str(tmp_path)}, capture_output=True, cwd=ROOT)
    assert process.stdout.decode() == str(tmp_path), process.stderr


def test_scapy_and_the_file_agree_on_nanoseconds(tmp_path):
    content = bytearray(build_capture([Packet(0)], nano=True))
    content[28:32] = struct.pack("<I", 1999)
    path = save_capture(tmp_path / "x.pcap", bytes(content))
    assert export_flows(rdpcap(str(path)), "csv")[0] == export_flows(path, "csv")[0]


@pytest.mark.parametrize("container", [build_pcap, build_pcapng])
def test_link_type_unknown_to_scapy_is_decoded(container, tmp_path):
    path = save_capture(tmp_path / "x", build_capture(build_conversation(), "hdlc", container))
    assert export_flows(PcapReader(str(path)), "csv")[0] == export_flows(path, "csv")[0]
    with pytest.raises(SensordError, match="give the capture's path"):
        export_flows(rdpcap(str(path)), "csv")


@pytest.mark.parametrize("container", [build_pcap, build_pcapng])
def test_scapy_reader_resumes_from_current_position(container, tmp_path):
    reader = PcapReader(str(save_capture(tmp_path / "x", build_capture(build_conversation(), container=container))))
    reader.read_packet()
    assert export_flows(reader, "csv")[1].packets == 7
