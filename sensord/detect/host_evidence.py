"""Evidence per host: channels that are each too weak for an incident add up when they are active together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from sensord.capture.records import SECOND
from sensord.channels.traits import EXECUTABLE

SUPPORT_RANGE = 1.5  # a channel whose margin is within this of the threshold supports others
COMBINED_CHANNELS = 4
SHARPNESS = 2.5  # of the soft maximum; 1 would sum the odds, as if a host's channels were independent
EVIDENCE_WINDOW, RETENTION = 3600 * SECOND, 24 * 3600 * SECOND
MAX_HOSTS, MAX_CHANNELS_PER_HOST = 1024, 16


@dataclass(slots=True)
class ScoredChannel:
    channel: np.void  # CHANNEL
    margin: float
    update_time: int
    is_reported: bool = False
    incident_margin: float = -math.inf  # the highest margin with which it has opened or upheld an incident


@dataclass(slots=True)
class HostEvidence:
    channels: dict[int, ScoredChannel] = field(default_factory=dict)  # by key
    peak_margin: float = -math.inf

    def add_channel(self, channel: np.void, margin: float) -> ScoredChannel:
        """Store the latest state of `channel` (CHANNEL). Drop expired channels, and the weakest beyond the cap."""
        time = int(channel["update_time"])
        self.channels = {key: each for key, each in self.channels.items() if time - each.update_time < RETENTION}
        scored = self.channels.setdefault(int(channel["key"]), ScoredChannel(channel, margin, time))
        scored.channel, scored.margin, scored.update_time = channel, margin, time
        if len(self.channels) > MAX_CHANNELS_PER_HOST:
            margins = {key: max(each.margin, each.incident_margin) for key, each in self.channels.items()}
            del self.channels[min(margins, key=margins.__getitem__)]
        return scored

    def combine_channels(self, time: int) -> tuple[float, list[ScoredChannel]]:
        """Return the soft maximum of the margins of the channels near `time`, and those channels, strongest first."""
        recent = [each for each in self.channels.values() if abs(time - each.update_time) <= EVIDENCE_WINDOW]
        recent.sort(key=lambda each: -each.margin)
        # Channels with equal traits, such as those to many peers, are not independent evidence.
        margins = {int(each.channel["traits"]): each.margin for each in reversed(recent)}
        total = sum(math.exp(SHARPNESS * margin) for margin in sorted(margins.values())[-COMBINED_CHANNELS:])
        margin = math.log(total) / SHARPNESS if total else -math.inf
        self.peak_margin = max(self.peak_margin, margin)
        return margin, recent


class HostEvidenceTable:
    """The suspicious channels of each host, keyed by the halves of its address."""

    def __init__(self, min_margin: float) -> None:
        self.hosts: dict[tuple[int, int], HostEvidence] = {}
        self.evicted_count = 0
        self._min_margin = min_margin

    def add_channels(self, channels: np.ndarray, margins: np.ndarray) -> Iterator[tuple[HostEvidence, ScoredChannel]]:
        """Add, in order, each of `channels` (CHANNEL) that is suspicious or already stored. Yield it with its host."""
        # An executable from an unlisted server is the first stage of whatever follows, even if it is harmless alone.
        is_download = (channels["traits"] & EXECUTABLE != 0) & (channels["domain_flags"] == 0)
        keys = channels["key"].copy()
        is_suspicious = (margins >= self._min_margin) | (is_download & ~channels["is_server_private"])
        clients = channels["client"]["low"].copy()
        is_relevant = np.isin(clients, np.concatenate([clients[is_suspicious], self._list_clients()]))
        rows = np.flatnonzero(is_relevant)
        stored_keys = [
            key for address in set(channels["client"][rows].tolist()) for key in self._get_channel_keys(address)
        ]
        candidate_keys = np.concatenate([keys[is_suspicious], np.array(stored_keys, np.int64)])
        for row in rows[np.isin(keys[rows], candidate_keys)].tolist():
            address = channels["client"][row].item()
            if is_suspicious[row] or int(keys[row]) in self._get_channel_keys(address):
                host = self.open_host(address)
                yield host, host.add_channel(channels[row].copy(), float(margins[row]))

    def _list_clients(self) -> np.ndarray:
        return np.array([low for _, low in self.hosts], np.int64)

    def _get_channel_keys(self, address: tuple[int, int]) -> dict[int, ScoredChannel]:
        return self.hosts[address].channels if address in self.hosts else {}

    def open_host(self, address: tuple[int, int]) -> HostEvidence:
        """Return the evidence on `address`. If the table is full, first evict its weakest eighth."""
        if address not in self.hosts and len(self.hosts) >= MAX_HOSTS:
            for weakest in sorted(self.hosts, key=lambda key: self.hosts[key].peak_margin)[: MAX_HOSTS // 8]:
                del self.hosts[weakest]
                self.evicted_count += 1
        return self.hosts.setdefault(address, HostEvidence())
