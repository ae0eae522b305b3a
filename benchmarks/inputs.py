"""Generate the inputs of benchmarks/commands.py, and the long capture of benchmarks/peers.py. Addresses are in the
loopback range or the IPv6 documentation prefix.

    python -m benchmarks.inputs REFERENCE_DATA DIRECTORY
"""

import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
from xopen import xopen

from benchmarks import workloads
from benchmarks.protocols_synthetic import SyntheticProtocol
from benchmarks.workloads import START_US, Record, get_loopback_address, write_pcap
from sensord.capture.files import read_file
from sensord.capture.stats import CaptureStats
from sensord.sinks.captures import PcapngWriter

SEED = 7  # not that of `mix` and `flood`
PACKET_COUNT, FILE_COUNT, PROTOCOL_COUNT, ROW_COUNT = 1_000_000, 5000, 300, 3_000_000
_MACS = bytes.fromhex("020000000002 020000000001")
_IPV6_PREFIX = bytes.fromhex("20010db8") + bytes(8)


def build_ipv4_frame(protocol: int, src: bytes, dst: bytes, payload: bytes) -> bytes:
    return _MACS + struct.pack("!HBBHIBBH", 0x800, 0x45, 0, 20 + len(payload), 0, 64, protocol, 0) + src + dst + payload


def build_udp_frame(src: bytes, src_port: int, dst: bytes, dst_port: int, payload: bytes) -> bytes:
    return build_ipv4_frame(17, src, dst, struct.pack("!4H", src_port, dst_port, 8 + len(payload), 0) + payload)


def convert_to_ipv6(records: Iterable[Record]) -> Iterator[Record]:
    for time, frame in records:
        start, end = 14 + 4 * (frame[14] & 15), 14 + int.from_bytes(frame[16:18])
        header = struct.pack("!HIHBB", 0x86DD, 6 << 28, max(end - start, 0), frame[23], 64)
        yield time, _MACS + header + _IPV6_PREFIX + frame[26:30] + _IPV6_PREFIX + frame[30:34] + frame[start:]


def encapsulate_in_tunnels(records: Iterable[Record]) -> Iterator[Record]:
    """Encapsulate each frame in VXLAN, and the result in Ethernet over GRE."""
    endpoints = get_loopback_address(1), get_loopback_address(2)
    for time, frame in records:
        vxlan = build_udp_frame(endpoints[0], 50000, endpoints[1], 4789, bytes.fromhex("08000000 00000100") + frame)
        yield time, build_ipv4_frame(47, *endpoints, bytes.fromhex("00006558") + vxlan)


def generate_huge_flows(rng: np.random.Generator) -> Iterator[Record]:
    """Generate four downloads, with an acknowledgement for every second segment."""
    content = rng.bytes(1 << 16)
    for step in range(PACKET_COUNT // 3):
        flow, sent = step % 4, step // 4 * 2800 + 1
        client, server, time = get_loopback_address(10 + flow), get_loopback_address(9), START_US + step * 2000
        for seq in sent, sent + 1400:
            header = struct.pack("!HHIIBBHI", 443, 40000, seq, 1, 0x50, 0x10, 9999, 0)
            yield time, build_ipv4_frame(6, server, client, header + content[seq % 64000 :][:1400])
        yield (
            time,
            build_ipv4_frame(
                6, client, server, struct.pack("!HHIIBBHI", 40000, 443, 1, sent + 2800, 0x50, 0x10, 9999, 0)
            ),
        )


def generate_unknown_protocols(rng: np.random.Generator) -> list[Record]:
    """Generate one day of synthetic protocols, each on a different port."""
    records = []
    for index in range(PROTOCOL_COUNT):
        protocol, server = SyntheticProtocol(10_000 + index), (get_loopback_address(index + 1), 20001 + index)
        for _ in range(4):
            start = START_US + int(rng.integers(86_400 * 10**6))
            for step, row in enumerate(protocol.generate_rows()):
                endpoints = (get_loopback_address(start % 5000 + 1000), 40000 + row["flow"]), server
                sender, receiver = endpoints if row["to_server"] else endpoints[::-1]
                records.append((start + 100_000 * step, build_udp_frame(*sender, *receiver, bytes.fromhex(row["hex"]))))
    return sorted(records)


def write_other_formats(capture: Path) -> None:
    with capture.with_suffix(".pcapng").open("wb") as file:
        writer = PcapngWriter(file)
        for frames in read_file(capture, CaptureStats()):
            writer.write(frames)
    for suffix in "gz", "zst", "xz":
        with xopen(f"{capture}.{suffix}", "wb", compresslevel=1, threads=0) as compressed:
            compressed.write(capture.read_bytes())


def write_tables(sample: Path, directory: Path, rng: np.random.Generator) -> None:
    """Resample the rows of `sample`, with random scaling of durations and rates so that rows are distinct."""
    with xopen(sample, "rb") as file:
        table = pl.read_csv(file.read(), infer_schema_length=None)
    table.sample(5000, seed=SEED).write_csv(directory / "small.csv")
    large = table.sample(ROW_COUNT, with_replacement=True, seed=SEED)
    varied = [name for name in table.columns if "IAT" in name or "Duration" in name or name.endswith("/s")]
    factor = pl.Series(rng.lognormal(0, 0.1, ROW_COUNT))
    large = large.with_columns((pl.col(name) * factor).cast(table.schema[name]) for name in varied)
    large.write_csv(directory / "large.csv", float_precision=3)


def repeat_in_time(capture: Path, copies: int, output_path: Path) -> None:
    """Write copies of a little-endian pcap one after another, each starting a second after the last one ends."""
    times = [int(time) for frames in read_file(capture, CaptureStats()) for time in frames.records["time"][[0, -1]]]
    span = (times[-1] - times[0]) // 10**6 + 2
    with output_path.open("wb") as out, capture.open("rb") as original:
        out.write(original.read(24))
        for copy in range(copies):
            for frames in read_file(capture, CaptureStats()):
                headers, last = frames.records["offset"] - 16, frames.records[-1]
                seconds = (frames.records["time"] // 10**6 + copy * span).astype("<u4")
                frames.data[headers[:, None] + np.arange(4)] = seconds.view(np.uint8).reshape(-1, 4)
                out.write(frames.data[headers[0] : last["offset"] + last["captured"]])


def main(shared: Path, directory: Path) -> None:
    rng = np.random.default_rng(SEED)
    (directory / "rotated").mkdir(parents=True, exist_ok=True)
    mix = workloads.generate_mix(shared / "captures/benign", PACKET_COUNT, rng)
    captures = {
        "mix": mix,
        "flood": workloads.generate_flood(PACKET_COUNT, rng),
        "ipv6": convert_to_ipv6(mix),
        "tunnels": encapsulate_in_tunnels(mix),
        "huge": generate_huge_flows(rng),
        "unknown": generate_unknown_protocols(rng),
    }
    size = PACKET_COUNT // FILE_COUNT
    captures |= {f"rotated/{index:04}": mix[index * size : (index + 1) * size] for index in range(FILE_COUNT)}
    for name, records in captures.items():
        write_pcap(directory / f"{name}.pcap", records)
    write_other_formats(directory / "mix.pcap")
    write_tables(shared / "datasets/cicids2017-improved/cicids2017_improved_sample.csv.xz", directory, rng)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
