"""Selection of the channels that a lesson stores."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sensord.capture.records import TCP
from sensord.channels.descriptions import format_address, summarize_channel
from sensord.channels.features import FEATURE_INDICES, TOP_POPULARITY, compute_channel_features
from sensord.channels.records import CHANNEL
from sensord.detect.channel_findings import HIGH_CONFIDENCE
from sensord.detect.channel_model import ChannelModel
from sensord.detect.channel_rules import is_name_forged
from sensord.detect.host_evidence import SUPPORT_RANGE
from sensord.detect.patterns import MAX_PATTERNS_PER_LESSON, Pattern
from sensord.detect.prototypes.baseline import MIN_HOSTS
from sensord.detect.prototypes.descriptors import Descriptors, format_server_key
from sensord.detect.prototypes.embedding import select_leaders
from sensord.detect.prototypes.lessons import LessonPrototypes
from sensord.detect.prototypes.shipped import TAU, ShippedMemory
from sensord.errors import SensordError
from sensord.incidents.incident import Incident
from sensord.training.channels.examples import match_addresses

MAX_ATTACK_PATTERNS = 16
DUPLICATE_TAU, SAME_BEHAVIOUR_TAU = 0.9, 0.5
DIRECT_RANGE = 3.0  # an infected host's direct channels are selected down to this far below the threshold
BENIGN_RANGE = 5.0  # a benign lesson omits channels whose margin is further below the threshold
MIN_BEACON_CONTACTS = 64  # from here, only a verdict or `force` excuses a flagged channel that few hosts have
MAX_STATES = 1 << 16  # of each input; the least suspicious are dropped
_MAX_LISTED = 5


class UnclearChoiceError(SensordError):
    """More than one host or behaviour could be meant."""


@dataclass(frozen=True)
class ScoredChannels:
    """The states in which channels were scored, most suspicious first."""

    channels: np.ndarray  # CHANNEL
    features: np.ndarray
    margins: np.ndarray

    @classmethod
    def from_chunks(cls, model: ChannelModel, chunks: Iterable[np.ndarray]) -> ScoredChannels:
        parts, margins, row_count = [np.empty(0, CHANNEL)], [np.empty(0)], 0

        def merge_parts() -> None:
            merged = np.concatenate(margins)
            rows = np.argsort(-merged, kind="stable")[:MAX_STATES]
            parts[:], margins[:] = [np.concatenate(parts)[rows]], [merged[rows]]

        for chunk in filter(len, chunks):
            parts.append(chunk.copy())
            margins.append(model.compute_margins(compute_channel_features(chunk)))
            if (row_count := row_count + len(chunk)) > MAX_STATES:
                merge_parts()
                row_count = 0
        merge_parts()
        return cls(parts[0], compute_channel_features(parts[0]), margins[0])

    def __len__(self) -> int:
        return len(self.margins)

    def __getitem__(self, rows: np.ndarray | list[int]) -> ScoredChannels:
        return ScoredChannels(self.channels[rows], self.features[rows], self.margins[rows])

    def to_descriptors(self) -> Descriptors:
        return Descriptors.from_channels(self.channels, self.features)

    def describe_row(self, row: int) -> str:
        return f"{format_address(self.channels['client'][row])} {summarize_channel(self.channels[row])}"


class Selection(NamedTuple):
    patterns: list[Pattern]
    lines: list[str]  # for the user


def filter_hosts(scored: ScoredChannels, attackers: Sequence[str], victims: Sequence[str]) -> ScoredChannels:
    """Keep the channels from `attackers` to `victims`. An empty list matches any host."""
    is_kept = match_addresses(scored.channels["client"], attackers) | (not attackers)
    return scored[is_kept & (match_addresses(scored.channels["server"], victims) | (not victims))]


def _find_direct_channels(channels: np.ndarray) -> np.ndarray:
    """Return a mask of the TCP exchanges with an outside server that has no name and no other client."""
    is_exchange = (channels["protocol"] == TCP) & channels["payload_bytes"].all(1)
    return (
        is_exchange & (channels["name_length"] == 0) & ~channels["is_server_private"] & (channels["client_count"] <= 1)
    )


class ChannelSelector:
    def __init__(self, model: ChannelModel, memory: ShippedMemory, lessons: LessonPrototypes) -> None:
        self.model, self._embedding, self._lessons = model, memory.embedding, lessons

    def find_distinctive(self, descriptors: Descriptors) -> np.ndarray:
        """Return a mask of the rows that are unlike every benign prototype, and that would match themselves."""
        vectors = self._embedding.embed_channels(descriptors)
        return vectors.compute_squared_lengths() > self._lessons.compute_thresholds(vectors).clip(TAU)

    def list_distinct_rows(self, descriptors: Descriptors, tau: float, max_count: int) -> list[int]:
        return select_leaders(self._embedding.embed_channels(descriptors), tau, max_count)

    def select_attack(self, scored: ScoredChannels, has_attackers: bool, has_victims: bool) -> Selection:
        """Select the suspicious channels, or else the only unusual behaviour. Raise UnclearChoiceError for several."""
        # An infected host's visits to top domains score higher after a download, but are not the malware's.
        is_top_domain = scored.features[:, FEATURE_INDICES["popularity"]] >= TOP_POPULARITY
        may_support = ~is_top_domain | is_name_forged(scored.features) | has_victims
        is_suspicious = scored.margins >= self.model.threshold - SUPPORT_RANGE * may_support
        if is_suspicious.any():
            is_infected = np.isin(scored.channels["client"], scored.channels["client"][is_suspicious])
            is_direct = _find_direct_channels(scored.channels) & (scored.margins >= self.model.threshold - DIRECT_RANGE)
            candidates = scored[is_suspicious | (is_infected & is_direct)]
        else:
            is_popular = scored.features[:, FEATURE_INDICES["popularity"]] >= 2
            candidates = scored[~is_popular | has_victims]
        if not len(candidates):
            return Selection([], [])
        candidates = candidates[self.list_distinct_rows(candidates.to_descriptors(), DUPLICATE_TAU, 256)]
        is_distinctive = self.find_distinctive(candidates.to_descriptors())
        kept, rejected = candidates[is_distinctive], candidates[~is_distinctive]
        if not has_attackers and not has_victims and len(np.unique(kept.channels["client"])) > 1:
            raise UnclearChoiceError(_format_choices("several hosts", "--attacker", kept, kept.channels["client"]))
        is_chosen = is_suspicious.any() or has_victims or len(np.unique(kept.channels["key"])) <= 1
        if not is_chosen and len(self.list_distinct_rows(kept.to_descriptors(), SAME_BEHAVIOUR_TAU, 2)) > 1:
            raise UnclearChoiceError(_format_choices("several servers", "--victim", kept, kept.channels["key"]))
        kept = kept[[*range(min(len(kept), MAX_ATTACK_PATTERNS))]]
        rejected = rejected[~np.isin(rejected.channels["key"], kept.channels["key"])]
        lines = [f"selected: {line}" for line in _describe_rows(kept, kept.channels["key"], MAX_ATTACK_PATTERNS)]
        lines += (
            f"left out, as it resembles benign traffic: {line}"
            for line in _describe_rows(rejected, rejected.channels["key"])
        )
        descriptors = kept.to_descriptors()
        return Selection([*map(descriptors.to_pattern, range(len(kept)))], lines)

    def select_patterns(self, incident: Incident) -> Selection:
        """Select the distinctive patterns of `incident`. Raise SensordError if it has none."""
        descriptors = Descriptors.from_patterns(incident.patterns)
        rows = np.flatnonzero(self.find_distinctive(descriptors))
        if not len(rows):
            raise SensordError(f"lesson refused: every channel of incident {incident.id} resembles benign traffic")
        rows = rows[self.list_distinct_rows(descriptors[rows], DUPLICATE_TAU, MAX_ATTACK_PATTERNS)]
        line = f"selected: {len(rows)} of {len(descriptors)} channels of {incident.src} that are distinctive"
        return Selection([incident.patterns[row] for row in rows], [line])

    def _select_infections(self, scored: ScoredChannels) -> ScoredChannels:
        """Select the confident channels, and flagged long-running beacons that fewer than MIN_HOSTS hosts share."""
        flagged = scored[scored.margins >= self.model.threshold]
        server_keys = flagged.channels["server_key"]
        pairs = dict(zip(flagged.channels["key"].tolist(), server_keys.tolist(), strict=True))
        shared_keys = [key for key, host_count in Counter(pairs.values()).items() if host_count >= MIN_HOSTS]
        is_beacon = (flagged.channels["contact_count"] >= MIN_BEACON_CONTACTS) & ~np.isin(server_keys, shared_keys)
        return flagged[is_beacon | (self.model.to_confidence(flagged.margins) >= HIGH_CONFIDENCE)]

    def select_benign(self, scored: ScoredChannels, force: bool) -> Selection:
        """Select the most suspicious channels. Without `force`, leave out every host that seems infected."""
        lines: list[str] = []
        if not force:
            infected = self._select_infections(scored)
            descriptions = _describe_rows(infected, infected.channels["client"])
            lines += (f"host left out, as it seems infected (--force includes it): {line}" for line in descriptions)
            scored = scored[~np.isin(scored.channels["client"], infected.channels["client"])]
        scored = scored[scored.margins >= self.model.threshold - BENIGN_RANGE]
        descriptors = scored.to_descriptors()
        server_rows = np.sort(np.unique(scored.channels["server_key"], return_index=True)[1])
        # By priority: the servers of findings, each distinct behaviour, and the other servers
        candidates = (
            *server_rows[scored.margins[server_rows] >= self.model.threshold].tolist(),
            *self.list_distinct_rows(descriptors, DUPLICATE_TAU, MAX_PATTERNS_PER_LESSON),
            *server_rows.tolist(),
        )
        rows = [*dict.fromkeys(candidates)][:MAX_PATTERNS_PER_LESSON]
        flagged = scored[scored.margins >= self.model.threshold]
        descriptions = _describe_rows(flagged, flagged.channels["key"], MAX_PATTERNS_PER_LESSON)
        lines += (f"no longer reported: {line}" for line in descriptions)
        return Selection([descriptors.to_pattern(row, format_server_key(scored.channels[row])) for row in rows], lines)


def _describe_rows(scored: ScoredChannels, keys: np.ndarray, max_count: int = _MAX_LISTED) -> list[str]:
    """Describe the first row with each of the distinct `keys`."""
    rows = np.sort(np.unique(keys, return_index=True)[1])
    lines = [*map(scored.describe_row, rows[:max_count].tolist())]
    return [*lines, f"and {len(rows) - max_count:,} more"] if len(rows) > max_count else lines


def _format_choices(what: str, option: str, scored: ScoredChannels, keys: np.ndarray) -> str:
    return f"lesson refused: it could be about {what}; choose with {option}: {'; '.join(_describe_rows(scored, keys))}"
