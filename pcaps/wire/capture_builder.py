"""The state of a capture being generated: its network, time range, attack labels and buffered frames."""

import bisect
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import BinaryIO, Literal

from pcaps.wire.hosts import Host, Network
from pcaps.wire.random_source import RandomSource

MAX_SNAPLEN = 262_144
RECORD_HEADER = struct.Struct("<IIII")
CapturedDirections = Literal["both", "clients", "servers"]
Activity = Callable[["CaptureBuilder", Host], None]


class CaptureBuilder:
    """Times are seconds from the start of the capture. Frames outside `0..duration` are discarded."""

    def __init__(
        self, seed: str, snaplen: int = MAX_SNAPLEN, directions: CapturedDirections = "both", prefix: str | None = None
    ) -> None:
        self.rng = rng = RandomSource(seed)
        self.network = Network(rng, prefix)
        self.snaplen, self.directions = snaplen, directions
        self.epoch = rng.randrange(1_600_000_000, 1_750_000_000)
        self.duration = math.inf
        self.ipv6 = rng.bernoulli(0.15)
        self.loss_rate = rng.choose_one(0, 0, 0, rng.log_uniform(0.001, 0.03))
        self.offload_segments = rng.choose_one(1, 1, 1, 4, 16)  # segments coalesced by receive offload
        self.truncates_bulk_data = True  # beside `snaplen`; it keeps the training captures small
        self.min_frame_length = rng.choose_one(0, 60)  # virtual links have no Ethernet padding
        self.frames: list[tuple[float, bytes]] = []
        self.packet_count = 0
        # The current activity: its time range, its packet limit, and whether it is the attack.
        self.start, self.end, self.packet_limit = 0.0, math.inf, math.inf
        self.is_attack = False
        self.attackers: dict[Host, None] = {}
        self.victims: dict[Host, None] = {}

    def label_attack(self, attackers: Iterable[Host], victims: Iterable[Host]) -> None:
        """Label subsequent traffic as an attack between `attackers` and `victims`. An empty list matches any host."""
        self.attackers, self.victims, self.is_attack = dict.fromkeys(attackers), dict.fromkeys(victims), True

    def is_attack_pair(self, first_host: Host, second_host: Host) -> bool:
        attackers, victims = self.attackers, self.victims
        if attackers and victims:
            return (first_host in attackers and second_host in victims) or (
                second_host in attackers and first_host in victims
            )
        return first_host in (attackers or victims) or second_host in (attackers or victims)

    def set_activity_limits(self, start: float, end: float = math.inf, max_packets: float = math.inf) -> None:
        self.start, self.end, self.packet_limit = start, end, self.packet_count + max_packets

    def run_activity(
        self, activity: Activity, host: Host, start: float, end: float, max_packets: float = math.inf
    ) -> None:
        """Add the benign traffic of `activity`, until `end` or until about `max_packets` packets were sent."""
        self.is_attack = False
        self.set_activity_limits(start, end, max_packets)
        activity(self, host)

    def is_active(self, time: float) -> bool:
        return time < self.end and self.packet_count < self.packet_limit

    def iter_periodic_times(self, period: float, jitter: float = 0.001) -> Iterator[float]:
        """Yield times `period` seconds apart, each interval varied by the fraction `jitter`."""
        time = self.start + self.rng.random() * min(period, (self.end - self.start) / 4)
        while self.is_active(time):
            yield time
            time += self.rng.add_jitter(period, jitter)

    def iter_poisson_times(self, interval: float) -> Iterator[float]:
        """Yield the times of a Poisson process with a mean of `interval` seconds between events."""
        time = self.start + self.rng.random() * min(interval, (self.end - self.start) / 4)
        while self.is_active(time):
            yield time
            time += self.rng.expovariate(1 / interval)

    def iter_paced_times(self, count: int, rate: float) -> Iterator[float]:
        """Yield up to `count` times at about `rate` per second: evenly spaced, exponential, or in bursts."""
        rng, time = self.rng, self.start
        style = rng.randrange(3)
        jitter = rng.log_uniform(0.01, 0.9)
        burst = rng.log_uniform_int(2, max(2, min(200, count // 4)))
        for index in range(1, count + 1):
            if not self.is_active(time):
                return
            yield time
            if style == 0:
                time += rng.add_jitter(1 / rate, jitter)
            elif style == 1:
                time += rng.expovariate(rate)
            else:
                time += rng.add_jitter(min(0.0002, 0.2 / rate) if index % burst else burst / rate, 0.2)

    def add_frame(self, time: float, frame: bytes, length: int) -> None:
        """Buffer `frame`, truncated to the snap length. `length` is its length on the wire."""
        if 0 <= time <= self.duration:
            if length < self.min_frame_length:
                frame, length = frame.ljust(60, b"\0"), 60
            frame = frame[: self.snaplen]
            header = RECORD_HEADER.pack(self.epoch + int(time), int(time % 1 * 1e6), len(frame), length)
            self.frames.append((time, header + frame))

    def flush(self, file: BinaryIO, before: float = math.inf) -> None:
        """Write the frames earlier than `before` to `file` in time order, and remove them from the buffer."""
        if file.tell() == 0:
            file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, self.snaplen, 1))
        self.frames.sort(key=itemgetter(0))
        flush_count = bisect.bisect_left(self.frames, before, key=itemgetter(0))
        file.writelines(record for _, record in self.frames[:flush_count])
        del self.frames[:flush_count]
