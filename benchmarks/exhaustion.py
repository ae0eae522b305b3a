"""Resource exhaustion trials. Each must finish within the CPU time and memory caps, and report the limit reached.

All of it is written to files, and none is sent.

    python -m benchmarks.exhaustion [TRIAL...] [--scale 1]
"""

import argparse
import bz2
import os
import re
import resource
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from sensord.detect import model_files
from sensord.storage import tensor_file
from tests import packets
from tests.packets import Packet

MAX_CPU_SECONDS, MAX_MEGABYTES = 60, 1024
MILLION = 1_000_000
ANALYZE = "analyze {} --out {}.out"
_SRC, _DST, _PORTS, _PAYLOAD = 12, 16, 20, 28  # offsets in IPv4 with UDP

Fields = dict[tuple[int, str], np.ndarray]  # by offset and type, a value for each packet


def write_capture(path: Path, datagram: bytes, fields: Fields, seconds: float = 1) -> None:
    """Write copies of `datagram` with the values of `fields`, spaced evenly over `seconds`."""
    count = len(next(iter(fields.values())))
    rows = np.tile(np.frombuffer(packets.build_pcap([(0, datagram)])[24:], np.uint8), (count, 1))
    times = packets.START + (np.arange(count) * (seconds * MILLION / count)).astype(np.int64)
    for (offset, dtype), values in (fields | {(-16, "<u4"): times // MILLION, (-12, "<u4"): times % MILLION}).items():
        rows[:, 16 + offset : 16 + offset + np.dtype(dtype).itemsize] = (
            values.astype(dtype).view(np.uint8).reshape(count, -1)
        )
    with path.open("wb") as file:
        file.write(packets.build_pcap([], link_type=101))
        rows.tofile(file)


def write_colliding_keys(path: Path, count: int) -> None:
    """Vary IPv6 prefixes together with ports, so that an additive or XOR hash would collide."""
    quotient, remainder = np.divmod(np.arange(2 * count), 1024)
    fields = {(14, ">u2"): quotient, (40, ">u2"): quotient, (30, ">u2"): remainder, (42, ">u2"): remainder}
    write_capture(path, Packet(0, "fd00::1", "fd01::2", protocol=17).build_datagram(), fields)


def write_many_sources(path: Path, count: int) -> None:
    """Send two SYNs from each source, so that each flow needs the larger kind of table entry."""
    write_capture(
        path, Packet(0, flags=packets.SYN).build_datagram(), {(_SRC, ">u4"): (11 << 24) + np.arange(4 * count) // 2}, 2
    )


def write_orphan_fragments(path: Path, count: int) -> None:
    """Write non-first fragments: half belong to one datagram, and the others to one datagram each."""
    index = np.arange(2 * count)
    fields = {(_SRC, ">u4"): (11 << 24) + index * (index & 1), (6, ">u2"): 0x2001 + index % 8000}
    write_capture(path, packets.build_ip(packets.CLIENT, packets.SERVER, 17, bytes(8)), fields)


def write_nested_tunnels(path: Path, count: int) -> None:
    """Write frames that consist only of nested headers: IP in IP, VLAN tags, MPLS labels and IPv6 options."""
    nested = inner = Packet(0).build_datagram()
    for _ in range(70):
        nested = packets.build_ip(packets.CLIENT, packets.SERVER, 4, nested)
    frames = (
        packets.build_ethernet(nested),
        packets.build_ethernet(inner, bytes.fromhex("81000007") * 350),
        packets.MACS + bytes.fromhex("8847" + "00001040" * 350),
        packets.build_ethernet(packets.build_ip("fd00::1", "fd00::2", 60, bytes.fromhex("3c00000000000000") * 175)),
    )
    path.write_bytes(packets.build_pcap((packets.START + n, frames[n % 4]) for n in range(count // 5)))


def write_unknown_protocols(path: Path, count: int) -> None:
    """Write one hour of connections, each with a unique magic number and port and enough messages to learn."""
    conversation, message_index = np.divmod(np.arange(count), 50)
    magic = np.random.default_rng(0).integers(1 << 62, size=count)[conversation]
    ports, is_response = np.array([40000 + conversation % 20000, 10000 + conversation % 20000]), message_index & 1
    fields = {(_PORTS + 2 * side, ">u2"): np.where(is_response, ports[1 - side], ports[side]) for side in (0, 1)}
    fields |= {(_SRC, ">u4"): (10 << 24) + 1 + is_response, (_DST, ">u4"): (10 << 24) + 2 - is_response}
    fields |= {(_PAYLOAD, ">u8"): magic, (_PAYLOAD + 8, ">u4"): message_index}
    write_capture(path, Packet(0, protocol=17, payload=bytes(24)).build_datagram(), fields, 3600)


def write_many_attackers(path: Path, count: int, first_source: int = 11 << 24) -> None:
    """Write a scan of 50 ports from each source, each against a different host."""
    host, port = np.divmod(np.arange(count), 50)
    fields = {(_SRC, ">u4"): first_source + host, (_DST, ">u4"): (10 << 24) + host, (_PORTS + 2, ">u2"): 1 + port}
    write_capture(path, Packet(0, flags=packets.SYN).build_datagram(), fields, 600)


def write_many_alerts(path: Path, count: int) -> None:
    """Write EVE alerts of one signature, each from a different source."""
    line = '{"timestamp":"2025-01-01T00:00:00Z","event_type":"alert","src_ip":"11.%d.%d.%d","dest_ip":"10.0.0.1",'
    line += '"alert":{"signature":"Scan"}}\n'
    with path.open("w") as file:
        file.writelines(line % tuple(index.to_bytes(3)) for index in range(count))


def create_bomb_writer(head: bytes, repeated: bytes) -> Callable[[Path, int], object]:
    """Return a function that writes a bzip2 file that decompresses to 100 GB at scale 1."""

    def write_bomb(path: Path, count: int) -> None:
        path.write_bytes(bz2.compress(head) + bz2.compress(repeated * (10**7 // len(repeated))) * (count // 100))

    return write_bomb


def write_model_bomb(path: Path, count: int) -> None:
    """Write a model whose summaries decompress to 1 GB at scale 1."""
    compressor = zlib.compressobj()
    sections = tensor_file.read_sections(model_files.BUNDLED_DIRECTORY / model_files.BASE_FILE)
    compressed = b"".join(compressor.compress(bytes(MILLION)) for _ in range(count // 1000)) + compressor.flush()
    header, arrays = sections[model_files.SUMMARIES_SECTION]
    sections[model_files.SUMMARIES_SECTION] = header, {**arrays, "shapes": np.frombuffer(compressed, np.uint8)}
    tensor_file.write_sections(path / model_files.BASE_FILE, sections)


_CAPTURE = packets.build_capture([Packet(0)])
# The input writer, the command, and a pattern that the command's output must match
TRIALS = {
    "colliding-keys": (write_colliding_keys, ANALYZE, r"lack of room: .*"),
    "sources": (write_many_sources, ANALYZE, r"lack of room: .*"),
    "fragments": (write_orphan_fragments, ANALYZE, r"[\d,]+ without their first fragment"),
    "tunnels": (write_nested_tunnels, ANALYZE, r"Packets in no flow: .*"),
    "protocols": (write_unknown_protocols, ANALYZE + " --json", r'"put_off":\{.+?\}'),
    "attackers": (write_many_attackers, ANALYZE, r"[\d,]+ incidents"),
    "inside-attackers": (partial(write_many_attackers, first_source=0xAC10_0001), ANALYZE, r"[\d,]+ incidents"),
    "alerts": (write_many_alerts, ANALYZE, r"From logs: .*waiting.*"),
    "capture-bomb": (create_bomb_writer(_CAPTURE, _CAPTURE[24:]), ANALYZE, r"unpacks to over \S+ packets a byte"),
    "log-bomb": (
        create_bomb_writer(b'{"ts":1,"note":"a"}\n', b'{"ts":1,"note":"a"}\n'),
        ANALYZE,
        r"unpacks to over \S+ times",
    ),
    "table-bomb": (create_bomb_writer(b"a,label\n", b"1,x\n"), "teach {} --model {}.out", r"unpacks to over \S+ times"),
    "model-bomb": (write_model_bomb, "model refresh --model {}", r"is damaged"),
}


def write_input(trial: str, path: Path, count: int) -> None:
    TRIALS[trial][0](path, count)


def measure_command(arguments: Iterable[str], seconds: int) -> tuple[str, float, int]:
    """Run sensord, and return its output, CPU seconds and peak memory in MB."""
    with subprocess.Popen(
        [sys.executable, "-m", "sensord", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds)),
    ) as process:
        output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=f"of {', '.join(TRIALS)}; else all")
    parser.add_argument("--scale", type=float, default=1, help="of each input, and of the cap on time")
    args = parser.parse_args()
    failed, cap = False, round(MAX_CPU_SECONDS * max(args.scale, 1))
    print("| Trial | Input, MB | CPU, s | Memory, MB | Shown |\n|---|---|---|---|---|")
    for name in args.trials or TRIALS:
        _, command, expected = TRIALS[name]
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "input")
            # In another process, or the command would inherit this peak of memory.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write_input, name, path, round(MILLION * args.scale)).result()
            size = sum(file.stat().st_size for file in Path(directory).rglob("*") if file.is_file()) / MILLION
            output, seconds, megabytes = measure_command([word.format(path) for word in command.split()], cap)
        match = re.search(expected, output)
        passed = match and seconds < cap and megabytes <= MAX_MEGABYTES and "Traceback" not in output
        failed |= not passed
        excerpt = match[0] if match else output[-200:].strip()
        print(
            f"| {name} | {size:.3g} | {seconds:.1f} | {megabytes} | {'' if passed else 'FAILED: '}{excerpt} |",
            flush=True,
        )
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
