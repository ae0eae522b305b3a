"""The memory's decisions: it names taught channels, lowers the margins of usual ones, and groups the rest."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from sensord.channels.descriptions import format_address
from sensord.channels.features import compute_channel_features
from sensord.detect.channel_findings import HIGH_CONFIDENCE
from sensord.detect.channel_model import ChannelModel
from sensord.detect.findings import Fact, Finding, Time
from sensord.detect.host_evidence import RETENTION, SUPPORT_RANGE
from sensord.detect.patterns import LessonPatterns
from sensord.detect.prototypes.baseline import SiteBaseline, StoredPrototypes
from sensord.detect.prototypes.descriptors import Descriptors
from sensord.detect.prototypes.groups import FindingGroups, StoredGroups
from sensord.detect.prototypes.lessons import LessonPrototypes, Match
from sensord.detect.prototypes.shipped import ShippedMemory

RESEMBLANCE_TAU = 0.6
MATCH_SEVERITY = 2
BASELINE_RANGE = 3.0  # the baseline learns only channels whose margin is within this of the threshold
BASELINE_DISCOUNT = 1.5  # of the margin of a usual channel
MAX_LEARNED_PER_CHUNK = 32
MAX_MATCHES = MAX_FLAGGED_HOSTS = 4096  # beyond these, the oldest is dropped


class _State(msgspec.Struct):
    matches: Annotated[dict[int, Match], msgspec.Meta(max_length=MAX_MATCHES)] = {}  # by channel key
    flagged_hosts: Annotated[dict[str, Time], msgspec.Meta(max_length=MAX_FLAGGED_HOSTS)] = {}  # when last flagged
    groups: StoredGroups = {}
    prototypes: StoredPrototypes = []
    network_time: Time = 0


def _store_item[Key, Value](items: dict[Key, Value], key: Key, value: Value, capacity: int) -> None:
    items.pop(key, None)
    items[key] = value
    if len(items) > capacity:
        del items[next(iter(items))]


class ChannelMemory:
    """With `is_live`, it learns a baseline. `stored` is a result of `save_state`; an invalid one raises ValueError."""

    def __init__(
        self,
        shipped: ShippedMemory,
        model: ChannelModel,
        lessons: Sequence[LessonPatterns],
        is_live: bool,
        stored: Any = None,
    ) -> None:
        self._shipped, self._model = shipped, model
        self._state = state = msgspec.convert(stored or {}, _State, str_keys=True)
        self._groups = FindingGroups(shipped.embedding, state.groups)
        self._baseline = SiteBaseline(shipped.embedding, state.prototypes) if is_live else None
        self.apply_lessons(lessons)

    def apply_lessons(self, lessons: Sequence[LessonPatterns]) -> None:
        self._lessons, lesson_ids = LessonPrototypes(self._shipped, lessons), {each.id for each in lessons}
        self._state.matches = {key: each for key, each in self._state.matches.items() if each.lesson_id in lesson_ids}

    def adjust_margins(self, channels: np.ndarray, features: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Return the `margins` of `channels` (CHANNEL): lowered if benign, and at least the threshold if taught."""
        if not (self._lessons.lessons or self._baseline):
            return margins
        threshold, matches = self._model.threshold, self._state.matches
        descriptors, margins = Descriptors.from_channels(channels, features), margins.astype(np.float64)
        rows = np.flatnonzero(margins >= threshold - BASELINE_RANGE)
        is_confident = self._model.to_confidence(margins) >= HIGH_CONFIDENCE
        if len(rows) and self._lessons.lessons:
            is_benign = self._lessons.find_benign(descriptors[rows], channels["server_key"][rows], is_confident[rows])
            margins[rows[is_benign]], rows = threshold - 2 * SUPPORT_RANGE, rows[~is_benign]
        keys = channels["key"].tolist()
        new_matches = self._lessons.find_matches(descriptors, threshold - margins)
        is_taught = np.zeros(len(keys), bool)
        for row, key in enumerate(keys) if matches or new_matches else ():
            if (match := new_matches.get(row)) and (key not in matches or match.similarity >= matches[key].similarity):
                _store_item(matches, key, match, MAX_MATCHES)
            is_taught[row] = key in matches
        if self._baseline:
            self._state.network_time = int(channels["update_time"].max(initial=self._state.network_time))
            rows = rows[~is_taught[rows] & ~is_confident[rows]]
            self._apply_baseline(self._baseline, channels, descriptors, margins, rows[:MAX_LEARNED_PER_CHUNK])
        return np.where(is_taught, np.maximum(margins, threshold + 0.01), margins)

    def _apply_baseline(
        self,
        baseline: SiteBaseline,
        channels: np.ndarray,
        descriptors: Descriptors,
        margins: np.ndarray,
        rows: np.ndarray,
    ) -> None:
        """Learn the unflagged ones of `rows`, and lower the `margins` of the usual ones in place."""
        for row in rows.tolist():
            host, time = format_address(channels["client"][row]), int(channels["update_time"][row])
            if time - self._state.flagged_hosts.get(host, -RETENTION) < RETENTION:
                continue
            if margins[row] < self._model.threshold:
                baseline.add_channel(descriptors[[row]], host, time)
            if baseline.is_usual(descriptors[[row]], host, time):
                margins[row] -= BASELINE_DISCOUNT

    def annotate_finding(self, finding: Finding, channel: np.void) -> Finding:
        """Add the pattern of `channel` to its `finding`, and its label or else its group and what it resembles."""
        channels = np.array([channel])
        descriptors = Descriptors.from_channels(channels, compute_channel_features(channels))
        finding = msgspec.structs.replace(finding, pattern=descriptors.to_pattern(0))
        if self._baseline:
            self._baseline.remove_host(finding.src)
            _store_item(self._state.flagged_hosts, finding.src, finding.network_time, MAX_FLAGGED_HOSTS)
        summary, *reasons = finding.evidence
        if match := self._state.matches.get(int(channel["key"])):
            text = f"Matches {match.label} with similarity {match.similarity:.2f} (lesson {match.lesson_id})"
            evidence = summary, Fact(text, "similarity", match.similarity), *reasons
            severity = min(finding.severity or MATCH_SEVERITY, MATCH_SEVERITY)
            return msgspec.structs.replace(finding, label=match.label, evidence=evidence, severity=severity)
        if finding.is_supporting:
            return finding
        evidence = summary, *reasons, *self._describe_resemblance(descriptors)
        return msgspec.structs.replace(finding, group=self._groups.assign_group(descriptors), evidence=evidence)

    def _describe_resemblance(self, descriptors: Descriptors) -> list[Fact]:
        shipped = self._shipped
        (similarities,) = shipped.embedding.embed_channels(descriptors).compute_similarities(shipped.malware_vectors)
        if (similarity := round(float(similarities.max(initial=0)), 2)) < RESEMBLANCE_TAU:
            return []
        name = shipped.malware_names[similarities.argmax()]
        return [
            Fact(f"Resembles a channel of {name} infections (similarity {similarity:.2f})", "similarity", similarity)
        ]

    def get_counters(self) -> dict[str, int]:
        return self._baseline.get_counters(self._state.network_time) if self._baseline else {}

    def save_state(self) -> Any:
        self._state.groups = self._groups.patterns
        return msgspec.to_builtins(self._state, str_keys=True)
