"""The laboratory's process 1. In each round all sessions run at once, each from an address of its own."""

import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from pcaps.manifest import ManifestEntry, format_capture_path, write_manifest
from pcaps.record import lab
from pcaps.record.sessions import SESSIONS, Client
from pcaps.wire.random_source import RandomSource

# Megabits per second, whether segmentation offload is on, and the snap length.
LINKS = ((1000, True, 1514), (100, False, 640), (30, False, 640), (300, False, 96))
RECORDING = lab.HOME / "round.pcap"
MAX_PACKETS = 500_000


@contextmanager
def run_tcpdump(
    file: Path, snaplen: int, max_packets: int, capture_filter: str, prefix: Sequence[str] = ()
) -> Iterator[None]:
    options = f"-Z root -n -i wire -B 65536 -s {snaplen} -c {max_packets} -w {file} {capture_filter}"
    with subprocess.Popen([*prefix, "tcpdump", *options.split()], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            if "listening" not in (first_line := process.stderr.readline()):
                raise SystemExit(first_line)
            yield
            time.sleep(1.2)  # the kernel releases the last ring block after one second
        finally:
            process.send_signal(signal.SIGINT)
        print(
            " ".join(re.findall(r"\d+ packets (?:captured|dropped by kernel)", process.stderr.read())), file=sys.stderr
        )


def record_round(output_directory: Path, round_index: int, seconds: float) -> Iterator[ManifestEntry]:
    megabits, offload, snaplen = LINKS[round_index % len(LINKS)]
    lab.shape_link(megabits, offload)
    addresses = {session: f"10.77.{round_index + 1}.{index + 10}" for index, session in enumerate(SESSIONS)}
    for address in addresses.values():
        lab.add_client(address)
    with (
        run_tcpdump(RECORDING, snaplen, MAX_PACKETS, "ip"),
        ThreadPoolExecutor(sum(session.workers for session in SESSIONS)) as pool,
    ):
        deadline = time.monotonic() + seconds
        futures = [
            pool.submit(session.run, Client(address, session.server, RandomSource(f"{address} {worker}"), deadline))
            for session, address in addresses.items()
            for worker in range(session.workers)
        ]
        for future in futures:
            future.result()
    for session, address in addresses.items():
        file = format_capture_path(session.label, "recorded_" + session.name, round_index)
        (output_directory / file).parent.mkdir(parents=True, exist_ok=True)
        split = ["tcpdump", "-Z", "root", "-r", str(RECORDING), "-w", str(output_directory / file), "host", address]
        subprocess.run(split, check=True, capture_output=True)
        yield (
            ManifestEntry(file, session.label)
            if session.label == "benign"
            else ManifestEntry(file, session.label, address, session.server)
        )


if __name__ == "__main__":
    destination, rounds, duration = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    lab.build_lab()
    write_manifest(
        destination,
        [entry for round_index in range(rounds) for entry in record_round(destination, round_index, duration)],
    )
