"""Learn protocols online, in rounds of clustering and learning over a bounded pool of sampled segments.

The results depend only on the input segments and their network times, so a round can run in any thread.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from sensord import log
from sensord.capture.records import SECOND
from sensord.inference.clustering import (
    OTHER_PORT_SIMILARITY,
    SAME_PORT_SIMILARITY,
    Category,
    Cluster,
    cluster_segments,
)
from sensord.inference.grammar import ViolationType
from sensord.inference.messages import MIN_MESSAGES
from sensord.inference.profile import Profile
from sensord.inference.sampling import Segments
from sensord.inference.validation import ProfileValidator
lazy from sensord.inference import discovery
lazy from sensord.inference.segmentation.learner import TooFewMessagesError
lazy from sensord.inference.signature.patterns import is_portable

POOL_SEGMENTS = 8192
MAX_PROFILES = 32
MIN_SEGMENTS, MAX_SEGMENTS = 40, 600  # the input of one profile
IDLE_TIMEOUT = 86_400 * SECOND  # a cluster that has been idle for longer is not learned
RELEARN_GROWTH_FACTOR = 3  # a profile is relearned when its sample has grown by this factor

# A token bucket limits learning. It refills with time, but by at most one token per sampled segment. A message costs
# one token per BYTES_PER_TOKEN bytes (at least one), and each profile has a fixed cost.
MAX_TOKENS, TOKENS_PER_SECOND = 2000, 1
FULL_RATE_PROFILES, REDUCED_TOKENS_PER_SECOND = 8, 0.05  # the rate is reduced once there are this many profiles
RESERVED_TOKENS = 1200  # for profiles that can become established
BYTES_PER_TOKEN, TOKENS_PER_PROFILE = 64, 150

# A profile reports violations only once it reaches these counts and this coverage.
ESTABLISHED_MESSAGES, ESTABLISHED_FLOWS, ESTABLISHED_COVERAGE = 200, 4, 0.99
LONG_CONNECTION_MESSAGES = 400  # in place of ESTABLISHED_MESSAGES, with fewer than ESTABLISHED_FLOWS
MIN_MESSAGES_PER_TYPE = 8  # on average; with more types, the key is probably a value
HELD_OUT_FRACTION = 0.15  # the latest segments of a sample that can establish a profile only validate it
STALE_FRACTION = 0.2  # a higher fraction of violations in the sample means that the protocol has changed


@dataclass(frozen=True)
class LearnedProtocol:
    """A profile with the channels and the prefix histogram that identify its messages."""

    profile: Profile
    channels: frozenset[int]
    histogram: np.ndarray
    category: Category
    segment_count: int
    is_established: bool
    profile_id: int  # increases with each learned profile


class OnlineProtocolLearner:
    def __init__(self) -> None:
        self.deferral_counts: Counter[str] = Counter()  # by reason
        self._protocols: dict[str, LearnedProtocol] = {}  # the least recently seen first
        self._pool = Segments.concatenate_segments([])
        self._tokens, self._network_time, self._last_profile_id = float(MAX_TOKENS), 0, 0

    def learn_channels(self, new_segments: list[Segments], channels: list[int]) -> list[LearnedProtocol]:
        """Learn a profile from the pool for each of `channels` that has none, however few its segments.

        Return all learned protocols. The budget and MAX_PROFILES do not apply, so no round may follow.
        """
        pool = Segments.concatenate_segments([self._pool, *new_segments]).drop_withdrawn()
        for channel in channels:
            if not any(channel in protocol.channels for protocol in self._protocols.values()):
                segments = pool[pool.records["channel"] == channel][:MAX_SEGMENTS]
                for cluster in cluster_segments(segments, MIN_MESSAGES)[:1]:
                    if not discovery.is_random(members := segments[cluster.indices]):
                        name = discovery.make_profile_name(members, used_names=self._protocols)
                        self._learn_profile(name, cluster, members, len(members), len(members))
        return self._list_protocols()

    def learn_final_sample(self, segments: Segments) -> list[LearnedProtocol]:
        """Spend the remaining tokens on the channels of `segments` that have no profile. Return all protocols."""
        learned_channels = [channel for protocol in self._protocols.values() for channel in protocol.channels]
        segments = segments[~np.isin(segments.records["channel"], learned_channels)]
        if len(segments) >= MIN_SEGMENTS and self._tokens >= TOKENS_PER_PROFILE + ESTABLISHED_MESSAGES:
            for cluster in cluster_segments(segments, MIN_SEGMENTS)[: MAX_PROFILES - len(self._protocols)]:
                members = segments[cluster.indices[-MAX_SEGMENTS:]]
                self._learn_if_due(discovery.make_profile_name(members, used_names=self._protocols), cluster, members)
        return self._list_protocols()

    @property
    def pool(self) -> Segments:
        return self._pool

    def _list_protocols(self) -> list[LearnedProtocol]:
        return sorted(self._protocols.values(), key=lambda protocol: protocol.profile_id)

    def restore_protocols(self, protocols: list[LearnedProtocol]) -> None:
        self._protocols = {protocol.profile.name: protocol for protocol in protocols}
        self._last_profile_id = max((protocol.profile_id for protocol in protocols), default=0)

    def run_learning_round(self, new_segments: list[Segments], network_time: int) -> list[LearnedProtocol]:
        """Add `new_segments` to the pool and run one round. Return all learned protocols."""
        self._pool = Segments.concatenate_segments([self._pool, *new_segments]).drop_withdrawn()[-POOL_SEGMENTS:]
        rate = TOKENS_PER_SECOND if len(self._protocols) < FULL_RATE_PROFILES else REDUCED_TOKENS_PER_SECOND
        new_tokens = min((network_time - self._network_time) / SECOND * rate, sum(map(len, new_segments)))
        self._tokens = min(self._tokens + new_tokens, MAX_TOKENS)
        self._network_time = network_time
        # At the reduced rate, saving up first avoids rounds that cluster the pool but can afford nothing.
        if self._tokens >= (TOKENS_PER_PROFILE + ESTABLISHED_MESSAGES if rate == TOKENS_PER_SECOND else MAX_TOKENS):
            self._update_protocols()
        else:
            self.deferral_counts["over budget"] += 1
        return self._list_protocols()

    def _update_protocols(self) -> None:
        matched_names: set[str] = set()
        for cluster in cluster_segments(self._pool, MIN_SEGMENTS):
            segments = self._pool[cluster.indices[-MAX_SEGMENTS:]]
            if segments.records["network_time"][-1] < self._network_time - IDLE_TIMEOUT:
                continue
            name = self._match_protocol(cluster, segments, matched_names) or discovery.make_profile_name(
                segments, used_names=self._protocols
            )
            if name in self._protocols:
                self._protocols[name] = self._protocols.pop(name)
            elif len(matched_names) >= MAX_PROFILES:
                self.deferral_counts["too many profiles"] += 1
                continue
            self._learn_if_due(name, cluster, segments)
            matched_names |= {name} & self._protocols.keys()
        for name in list(self._protocols)[:-MAX_PROFILES]:
            del self._protocols[name]
            self.deferral_counts["forgotten for a newer protocol"] += 1

    def _match_protocol(self, cluster: Cluster, segments: Segments, matched_names: set[str]) -> str | None:
        channels = set(segments.records["channel"].tolist())
        margins = {
            name: protocol.histogram @ cluster.histogram
            - (OTHER_PORT_SIMILARITY if protocol.channels.isdisjoint(channels) else SAME_PORT_SIMILARITY)
            for name, protocol in self._protocols.items()
            if protocol.category == cluster.category and name not in matched_names
        }
        return max((name for name in margins if margins[name] >= 0), key=margins.__getitem__, default=None)

    def _learn_if_due(self, name: str, cluster: Cluster, segments: Segments) -> None:
        """Learn a protocol that is new, has a larger sample or has changed, if enough tokens are available."""
        previous, available_count = self._protocols.get(name), len(segments)
        if previous:
            is_violation = (
                _find_violations(previous.profile, segments) if previous.is_established else np.zeros(1, bool)
            )
            is_stale = is_violation.mean() > STALE_FRACTION
            can_be_established = not previous.is_established and any(
                previous.segment_count < count <= available_count
                for count in (ESTABLISHED_MESSAGES, LONG_CONNECTION_MESSAGES)
            )
            if not (
                is_stale or can_be_established or available_count >= RELEARN_GROWTH_FACTOR * previous.segment_count
            ):
                return
            if previous.is_established and not is_stale:
                segments = segments[~is_violation]  # keeps attack traffic out of the profile
        cost = TOKENS_PER_PROFILE + np.cumsum(np.maximum(segments.records["size"] / BYTES_PER_TOKEN, 1))
        affordable_count = int(np.searchsorted(cost, self._tokens))
        reserve = RESERVED_TOKENS if available_count < ESTABLISHED_MESSAGES else 0
        if self._tokens - cost[-1] < reserve and affordable_count < ESTABLISHED_MESSAGES and self._tokens < MAX_TOKENS:
            self.deferral_counts["over budget"] += 1
        elif not discovery.is_random(segments):
            self._tokens -= cost[affordable_count - 1]
            self._learn_profile(name, cluster, segments, affordable_count, available_count)

    def _learn_profile(
        self, name: str, cluster: Cluster, segments: Segments, segment_count: int, available_count: int
    ) -> None:
        if len(segments) >= ESTABLISHED_MESSAGES:
            segment_count = min(segment_count, int(len(segments) * (1 - HELD_OUT_FRACTION)))
        try:
            profile = discovery.learn_cluster(segments[:segment_count], name).profile
        except TooFewMessagesError:  # segments were joined into fewer messages
            return
        except Exception as error:  # the input is untrusted, and a learner error must not stop the sensor
            log.warning("could not learn a protocol; please report this", protocol=name, error=type(error).__name__)
            self.deferral_counts["the learner failed"] += 1
            return
        for number, message_type in enumerate(profile.types, 1):
            message_type.name = f"type {number}"  # names are shown in reports, and a key may be a password
        established = _is_established(profile, segments, segment_count)
        channels = frozenset(port + (cluster.category.is_tcp << 16) for port in profile.ports)
        self._last_profile_id += 1
        self._protocols[name] = LearnedProtocol(
            profile, channels, cluster.histogram, cluster.category, available_count, established, self._last_profile_id
        )


def _is_established(profile: Profile, segments: Segments, training_count: int) -> bool:
    """Return whether `profile`, learned from the first `training_count` of `segments`, can report violations.

    It must also predict the other segments, and have a magic number, keywords or a length field. Game and media streams
    lack these, and their sizes and leading bytes change with the scene.
    """
    flow_count = len(np.unique(segments.records["conversation"]))
    min_count = ESTABLISHED_MESSAGES if flow_count >= ESTABLISHED_FLOWS else LONG_CONNECTION_MESSAGES
    patterns = profile.signature.patterns if profile.signature else []
    has_structure = profile.framing or profile.encoding == "text" or (patterns and all(map(is_portable, patterns)))
    has_few_types = len(profile.types) * MIN_MESSAGES_PER_TYPE <= profile.message_count
    if len(segments) < min_count or not has_structure or not has_few_types:
        return False
    is_valid = ~_find_violations(profile, segments)
    return bool(min(is_valid.mean(), is_valid[training_count:].mean()) >= ESTABLISHED_COVERAGE)


def _find_violations(profile: Profile, segments: Segments) -> np.ndarray:
    return (
        ProfileValidator(profile).validate_payloads(segments.to_messages())["violation_type"] != ViolationType.NONE
    ) & segments.records["intact"]
