"""Run the daemon through a week of packet time, with frames from files in place of its interface's. Nothing is sent.

    python -m benchmarks.live_week MIX FLOOD [--periods 28] [--packets 250000]

Needs root for the capture ring, which is part of the memory. Each period has the next packets of both workloads, under
addresses that no earlier pass had, and scans from new sources. Then the link is idle until the next period.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from sensord.capture.files import read_file
from sensord.capture.live.interfaces import LiveFrames, LiveInput
from sensord.capture.live.sockets import BATCH_BYTES
from sensord.capture.records import SECOND, Frames
from sensord.capture.stats import CaptureStats
from sensord.daemon import sensor, service
from sensord.daemon.settings import Settings

WEEK = 7 * 86_400 * SECOND
SCAN_PACKETS = 10_000  # of each period: 200 scans
CONFIG = "[logs]\nconn = true\napplication = true\nflows_mb = 16\n"
# In another process, since its imports would add to the measured memory
_WRITE_SCANS = """import pathlib, sys
from benchmarks.exhaustion import write_many_attackers
write_many_attackers(pathlib.Path(sys.argv[1]), int(sys.argv[2]))"""
_ETHERNET, _ETHERNET_BYTES = 1, 14
_PCAP_HEADER_BYTES, _RING_HEADER_BYTES = 16, 82
_ADDRESS_OFFSETS = 13, 17  # of the second byte of IPv4's source and destination


def read_megabytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def repeat_capture(path: Path, block_bytes: int) -> Iterator[Frames]:
    """Yield the IPv4 frames of `path` endlessly, with other addresses in each pass."""
    for pass_number in count():
        for frames in read_file(path, CaptureStats(), block_bytes):
            headers = frames.records["offset"] + _ETHERNET_BYTES * (frames.records["link_type"] == _ETHERNET)
            for offset in _ADDRESS_OFFSETS:
                frames.data[headers + offset] ^= np.uint8(pass_number & 255)
            yield frames


def get_block_bytes(path: Path) -> int:
    """Return the bytes of `path` that hold as many frames as a full batch of the ring, whose headers are larger."""
    frame_bytes = next(read_file(path, CaptureStats(), BATCH_BYTES)).records["captured"].mean()
    return int(BATCH_BYTES * (frame_bytes + _PCAP_HEADER_BYTES) / (frame_bytes + _RING_HEADER_BYTES))


class WeekInput(LiveInput):
    """Its clock shows the time of the latest frame."""

    workloads: list[tuple[Path, int]]  # with the packets of each period
    period_count: int

    def __iter__(self) -> Iterator[LiveFrames]:
        start = self.time = self.clock.now()
        self.clock.now = lambda: self.time
        readers = [(repeat_capture(path, get_block_bytes(path)), packet_count) for path, packet_count in self.workloads]
        for period in range(1, self.period_count + 1):
            for reader, packet_count in readers:
                end = self.captured + packet_count
                while self.captured < end:
                    frames = next(reader)
                    times = frames.records["time"]
                    times += self.time - times[0]
                    self.time, self.captured = int(times[-1]), self.captured + len(frames)
                    yield LiveFrames(frames.data, frames.records, self.time, np.zeros(len(frames), np.int32))
            print(f"period {period}: {read_megabytes('VmRSS')} MB, peak {read_megabytes('VmHWM')} MB", flush=True)
            while self.time < start + period * WEEK // self.period_count:
                self.time += 600 * SECOND
                yield LiveFrames(frames.data[:0], frames.records[:0], self.time, np.zeros(0, np.int32))


class ReportingSensor(sensor.Sensor):
    def run(self, *arguments: object) -> None:
        super().run(*arguments)
        status = self.get_status()
        print({name: status[name] for name in ("packets", "flows", "incidents", "evicted", "table_size")})
        print(f"peak {read_megabytes('VmHWM')} MB (target 512)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mix", type=Path)
    parser.add_argument("flood", type=Path)
    parser.add_argument("--periods", type=int, default=28)
    parser.add_argument("--packets", type=int, default=250_000, help="of each workload in a period")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        subprocess.run([sys.executable, "-c", _WRITE_SCANS, directory / "scans.pcap", str(SCAN_PACKETS)], check=True)
        (directory / "sensord.toml").write_text(CONFIG)
        WeekInput.workloads = [(options.mix, options.packets), (options.flood, options.packets)]
        WeekInput.workloads.append((directory / "scans.pcap", SCAN_PACKETS))
        WeekInput.period_count = options.periods
        WeekInput.start = lambda self: None  # the ring is never bound to the interface
        sensor.DETECTOR_SAVE_INTERVAL = sensor.SAVE_INTERVAL = 10  # seconds of real time
        service.LiveInput, service.Sensor = WeekInput, ReportingSensor
        directories = {"out": str(directory / "out"), "sockets": str(directory / "run")}
        overrides = {"capture": {"interfaces": ("lo",)}, "daemon": directories}
        service.Service(Settings(directory / "sensord.toml", overrides)).run()


if __name__ == "__main__":
    main()
