"""Input statistics. Every packet is either in a flow or counted in `skipped`. Field names are JSON keys."""

from collections import Counter
from dataclasses import dataclass, field

from sensord import log

MAX_WARNINGS = 1000  # kept for the summary; all are logged


@dataclass
class CaptureStats:
    packets: int = 0
    ip_packets: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    repaired_times: int = 0
    truncated_packets: int = 0  # in a flow, but with payload that was not captured
    truncated_bytes: int = 0  # of that payload
    snap_length: int = 0  # captured bytes of the longest such packet
    undecoded_tunnel_packets: int = 0  # in the flow of their tunnel
    bytes_read: int = 0  # of the files as stored, for a progress bar
    warnings: list[str] = field(default_factory=list)

    def add_warning(self, message: str) -> None:
        message = "".join(character if character.isprintable() else "?" for character in message)
        log.warning(message)
        if len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(message)

    def merge_stats(self, other: CaptureStats) -> None:
        self.packets += other.packets
        self.ip_packets += other.ip_packets
        self.skipped += other.skipped
        self.repaired_times += other.repaired_times
        self.truncated_packets += other.truncated_packets
        self.truncated_bytes += other.truncated_bytes
        self.snap_length = max(self.snap_length, other.snap_length)
        self.undecoded_tunnel_packets += other.undecoded_tunnel_packets
        self.bytes_read += other.bytes_read
        for message in other.warnings:
            self.add_warning(message)


class DeferredCaptureStats(CaptureStats):
    """Logs its warnings only when it is merged into another instance."""

    def add_warning(self, message: str) -> None:
        if len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(message)
