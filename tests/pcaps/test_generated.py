"""Validate the generated captures with tshark."""

import csv
import ipaddress
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from pcaps import training
from pcaps.scenarios import ATTACK_SCENARIOS
from tests.conftest import ROOT, require_programs

CHECKSUMS = [f"-o{protocol}.check_checksum:TRUE" for protocol in ("ip", "tcp", "udp")]
RESERVED = (
    "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 198.18.0.0/15 224.0.0.0/4 255.255.255.255 2001:db8::/32 fd00::/8 ff00::/8"
)


def run_generator(*args):
    subprocess.run([sys.executable, "-m", "pcaps", *map(str, args)], cwd=ROOT, check=True, capture_output=True)


def run_tshark(file, *fields, where="", options=()):
    require_programs("tshark")
    command = ["tshark", "-n", "-r", file, "-Y", where, "-Tfields", "-Eoccurrence=f", *options]
    process = subprocess.run(command + [f"-e{field}" for field in fields], capture_output=True, text=True, check=True)
    return [line.split("\t") for line in process.stdout.splitlines()]


def iter_address_pairs(file):
    """Yield the source and destination address of each frame."""
    data, offset = Path(file).read_bytes(), 24
    while offset < len(data):
        frame = data[offset + 16 : offset + 70]
        source, destination, size = {0x0800: (26, 30, 4), 0x86DD: (22, 38, 16), 0x0806: (28, 38, 4)}[
            int.from_bytes(frame[12:14])
        ]
        yield frame[source : source + size], frame[destination : destination + size]
        offset += 16 + int.from_bytes(data[offset + 8 : offset + 12], "little")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Generate one capture of every scenario."""
    directory = tmp_path_factory.mktemp("training")
    run_generator("training", directory, "--share", 0, "--seed", 7)
    return directory


@pytest.fixture(scope="module")
def entries(directory):
    with (directory / "manifest.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def test_every_family_has_twenty_captures():
    captures = Counter()
    for scenario in ATTACK_SCENARIOS:
        captures[scenario.family] += scenario.capture_count
    assert len(captures) == 15
    assert min(captures.values()) >= 20


def test_manifest_lists_exactly_the_files(directory, entries):
    assert sorted(entry["file"] for entry in entries) == sorted(
        str(path.relative_to(directory)) for path in directory.rglob("*.pcap")
    )
    assert all(Path(entry["file"]).parent.name == entry["label"] for entry in entries)


def test_each_attack_has_traffic_between_labelled_hosts(directory, entries):
    for entry in entries:
        attackers, victims = (
            {ipaddress.ip_address(address).packed for address in entry[column].split(",") if address}
            for column in ("attacker_ips", "victim_ips")
        )
        assert bool(attackers or victims) == (entry["label"] != "benign"), entry["file"]
        pairs = set(iter_address_pairs(directory / entry["file"]))
        pairs |= {pair[::-1] for pair in pairs}
        assert any(
            (not attackers or source in attackers) and (not victims or destination in victims)
            for source, destination in pairs
        ), entry["file"]


def test_all_addresses_are_in_reserved_ranges(directory, entries):
    networks = [ipaddress.ip_network(network) for network in RESERVED.split()]
    addresses = {
        address for entry in entries for pair in set(iter_address_pairs(directory / entry["file"])) for address in pair
    }
    assert {4, 16} == set(map(len, addresses))
    assert [
        address for address in map(ipaddress.ip_address, addresses) if not any(address in net for net in networks)
    ] == []


def test_checksums_and_lengths_are_valid(directory, entries, tmp_path):
    require_programs("mergecap")
    merged = tmp_path / "all.pcapng"
    subprocess.run(["mergecap", "-a", "-w", merged, *(directory / entry["file"] for entry in entries)], check=True)
    layers = ("ip", "tcp", "udp", "icmp", "icmpv6")
    options = [*CHECKSUMS, "-otcp.analyze_sequence_numbers:FALSE", "-otcp.desegment_tcp_streams:FALSE"]
    rows = run_tshark(
        merged,
        *(f"{layer}.checksum.status" for layer in layers),
        "udp.length.bad",
        "ip.bogus_ip_length",
        options=options,
    )
    statuses = defaultdict(set)
    for row in rows:
        assert not any(row[len(layers) :])
        for layer, status in zip(layers, row, strict=False):
            statuses[layer].add(status)
    bad, good = "0", "1"
    assert all(good in statuses[layer] and bad not in statuses[layer] for layer in layers), statuses


def test_output_is_determined_by_seed(directory, entries, tmp_path):
    for seed in (7, 8):
        regenerated = list(
            zip(range(12), training.write_training_captures(tmp_path / str(seed), seed, 0), strict=False)
        )
        same = [
            (tmp_path / str(seed) / entry.file).read_bytes() == (directory / entry.file).read_bytes()
            for _, entry in regenerated
        ]
        assert same == [seed == 7] * 12


@pytest.mark.parametrize("name", ["demo", "infection"])
def test_committed_demo_equals_generated_demo(name, tmp_path):
    run_generator(name, tmp_path / "demo.pcap")
    committed = (ROOT / f"pcaps/{name}.pcap").read_bytes()
    assert (tmp_path / "demo.pcap").read_bytes() == committed
    assert len(committed) < 1_000_000


@pytest.mark.parametrize(
    ("where", "pair", "packets"),
    [
        ("tcp.flags == 2 && tcp.dstport < 20", ("192.168.10.26", "192.168.10.11"), 19),
        ("tcp.flags == 2 && tcp.dstport == 22 && ip.src != 192.168.10.26", ("198.18.4.26", "192.168.10.13"), 40),
        ("tcp.flags == 2 && tcp.window_size_value == 512 && tcp.hdr_len == 20", ("198.18.8.77", "192.168.10.12"), 1500),
        ("dns.qry.type == 16 && dns.flags.response == 0", ("192.168.10.23", "198.18.12.53"), 200),
    ],
)
def test_demo_contains_documented_attacks(where, pair, packets):
    assert Counter(map(tuple, run_tshark(ROOT / "pcaps/demo.pcap", "ip.src", "ip.dst", where=where)))[pair] == packets


def test_office_is_time_ordered_and_has_requested_duration(tmp_path):
    run_generator("office", tmp_path / "office.pcap", "--hosts", 8, "--hours", 1.5)
    times = [float(time) for (time,) in run_tshark(tmp_path / "office.pcap", "frame.time_relative")]
    assert times == sorted(times)
    assert 5000 < times[-1] <= 5400
