"""The engine's stage for unknown protocols: learn profiles in a thread, and measure each flow's conformance.

A learning round starts at a deterministic sampled segment, and its result is activated ACTIVATION_DELAY later in
network time. The stage blocks until then if necessary, so results depend neither on batch size nor on CPU speed.
"""

from collections import Counter, deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sensord.capture.records import SECOND, UDP
from sensord.flows.records import Flows
from sensord.inference.clear_headers import EncryptedSample
from sensord.inference.conformance import ConformanceTracker, ProfileMatcher
from sensord.inference.online import MIN_SEGMENTS, LearnedProtocol, OnlineProtocolLearner
from sensord.inference.profile import Profile
from sensord.inference.sampling import CHANNEL_COUNT, Quotas, Sampler, Segments
from sensord.inference.validation import describe_violation, get_violated_field_name
from sensord.jit import Array, kernel
from sensord.payload.services import MAX_IDENTIFICATION_SEGMENTS
from sensord.payload.signatures import UNKNOWN

QUOTAS = Quotas(per_channel=1500, burst_size=4096, per_second=2)
ACTIVATION_DELAY = SECOND // 4
# Within these bounds, a round needs as many new segments as all previous rounds together.
FIRST_ROUND_SEGMENTS, MAX_ROUND_SEGMENTS = 128, 2048
ROUND_TIMEOUT = 600 * SECOND  # after this time, an eighth of that count starts a round
MAX_PENDING_ROUNDS = 4  # without `is_blocking`, samples are discarded beyond this
MAX_REQUESTED_PORTS = 16
MAX_REPLACED_PROFILES = 128  # retained to describe violations that were found before the replacement


class Violation(NamedTuple):
    """The messages of one flow that violated an established profile. No field contains payload bytes."""

    record_index: int  # index in the batch's flow records
    profile: str
    field: str
    description: str  # of the first violation
    message_count: int


class ConformanceResult(NamedTuple):
    conformance: np.ndarray  # CONFORMANCE, one element for each flow record
    violations: list[Violation]
    profiles: list[Profile]  # the active profiles


class InferenceState(NamedTuple):
    """What `learn_ports` and `get_summary` need from a stage that has finished learning."""

    protocols: list[LearnedProtocol]
    sample: Segments
    counts: dict[str, int]
    deferral_counts: dict[str, int]
    channel_counts: np.ndarray


def _is_multicast(flow: np.void) -> bool:
    """Return whether an address of `flow` is multicast or broadcast. Unrelated programs share such a port."""
    for high, low in flow["addresses"].tolist():
        is_ipv4 = (high, low >> 32) == (0, 0xFFFF)
        if (low >> 28 & 15 >= 14 or (low & 255 == 255 and flow["protocol"] == UDP)) if is_ipv4 else high >> 56 == -1:
            return True
    return False


@kernel
def _count_channels(segments: Array, counts: Array) -> None:
    """Add `segments` (SEGMENT [n]) to `counts` (uint8 [CHANNEL_COUNT]), each of which stops at MIN_SEGMENTS.

    An empty segment marks a connection that was identified late, and takes back what its first segments may have added.
    """
    for segment in segments:
        if counts[segment.channel] < MIN_SEGMENTS:
            change = 1 if segment.size else -2 * MAX_IDENTIFICATION_SEGMENTS
            counts[segment.channel] = max(counts[segment.channel] + change, 0)


class ProtocolInferenceStage:
    def __init__(self, service_count: int, capacity: int) -> None:
        self._sampler = Sampler(np.arange(service_count) == UNKNOWN, capacity, QUOTAS)
        self._encrypted_sample = EncryptedSample(service_count, capacity, QUOTAS)  # unused in live capture
        self._tracker = ConformanceTracker(capacity)
        self.is_blocking = True  # whether to wait for an overdue round; False in live capture
        self._learner, self._worker = OnlineProtocolLearner(), ThreadPoolExecutor(1, "protocols")
        self._rounds: deque[tuple[int, Future[list[LearnedProtocol]]]] = deque()  # with activation times
        self._protocols: list[LearnedProtocol] = []
        self._matcher: ProfileMatcher | None = None
        self._profiles: dict[int, Profile] = {}
        self._pending_segments: list[Segments] = []
        self._pending_count = self._submitted_count = self._last_round_time = 0
        self._counts: Counter[str] = Counter()
        self._channel_counts = np.zeros(CHANNEL_COUNT, np.uint8)  # of unknown segments, up to MIN_SEGMENTS

    def process_flows(self, flows: Flows, services: np.ndarray) -> ConformanceResult:
        """Process the next batch. `services` has the service index of each payload segment."""
        segments = self._sampler.select_segments(flows, services)
        sampled = segments[segments.records["sampled"]]
        self._counts.update(segments=len(segments), sampled=len(sampled))
        _count_channels(segments.records, self._channel_counts)
        if self.is_blocking or len(self._rounds) < MAX_PENDING_ROUNDS:
            self._queue_segments(sampled)
        if self.is_blocking:
            self._encrypted_sample.add_flows(flows, services)
        results = []
        while (
            self._rounds
            and self._rounds[0][0] <= flows.network_time
            and (self.is_blocking or self._rounds[0][1].done())
        ):
            split_index = int(np.searchsorted(segments.records["network_time"], self._rounds[0][0]))
            results += self._match_segments(segments[:split_index])
            segments = segments[split_index:]
            self._activate_protocols(self._rounds.popleft()[1].result())
        results += self._match_segments(segments)
        conformance = self._tracker.update_flows(flows, results)
        violation_indices = [
            index for index in np.flatnonzero(conformance["broken"]).tolist() if not _is_multicast(flows.records[index])
        ]
        return ConformanceResult(
            conformance,
            [self._build_violation(index, conformance[index]) for index in violation_indices],
            self.profiles,
        )

    def finish_learning(self) -> None:
        """Run a last round if the whole sample is small, wait for all rounds, and stop the worker.

        Then learn the clear headers of encrypted protocols. Their profiles are never matched against flows.
        """
        if self._pending_count and MIN_SEGMENTS <= self._submitted_count + self._pending_count < 2 * MAX_ROUND_SEGMENTS:
            self._start_round(int(self._pending_segments[-1].records["network_time"][-1]))
        while self._rounds:
            self._activate_protocols(self._rounds.popleft()[1].result())
        self._worker.shutdown()
        if len(clear := self._encrypted_sample.pop_clear_segments()):
            self._protocols = self._learner.learn_final_sample(clear)
            others = self._learner.pool, *self._pending_segments  # their sampler has numbered other conversations
            clear.records["conversation"] += max(each.records["conversation"].max(initial=0) for each in others)
            self._pending_segments.append(clear)

    def learn_ports(self, ports: Iterable[tuple[str, int | None]]) -> None:
        """After `finish_learning`, learn the unknown protocols on `ports` (transport and number) from few messages."""
        channels = dict.fromkeys(
            port + ((transport == "tcp") << 16) for transport, port in ports if port and transport in ("tcp", "udp")
        )
        if channels:
            self._protocols = self._learner.learn_channels(self._pending_segments, [*channels][:MAX_REQUESTED_PORTS])

    def export_state(self) -> InferenceState:
        sample = Segments.concatenate_segments([self._learner.pool, *self._pending_segments])
        counts = dict(self._counts), dict(self._learner.deferral_counts), self._channel_counts
        return InferenceState(self._protocols, sample, *counts)

    def import_state(self, state: InferenceState) -> None:
        """Take the result of `export_state`, in place of processing any flows."""
        self._learner.restore_protocols(state.protocols)
        self._protocols, self._pending_segments = state.protocols, [state.sample]
        self._counts, self._learner.deferral_counts = Counter(state.counts), Counter(state.deferral_counts)
        self._channel_counts = state.channel_counts

    def restore_protocols(self, protocols: list[LearnedProtocol]) -> None:
        """Activate `protocols`, which a previous run learned."""
        self._learner.restore_protocols(protocols)
        self._activate_protocols(protocols)

    @property
    def protocols(self) -> list[LearnedProtocol]:
        return self._protocols

    @property
    def profiles(self) -> list[Profile]:
        return [protocol.profile for protocol in self._protocols]

    def get_summary(self) -> dict[str, object]:
        """Return the profile summaries and the counters. The result contains no payload bytes."""
        profiles = [
            protocol.profile.get_summary() | {"established": protocol.is_established} for protocol in self._protocols
        ]
        counts = {name: self._counts[name] for name in ("segments", "sampled")}
        learned_channels = set().union(*(protocol.channels for protocol in self._protocols))
        busy_channels = set(np.flatnonzero(self._channel_counts == MIN_SEGMENTS).tolist())
        counts["ports_without_profile"] = len(busy_channels - learned_channels)
        return {"profiles": profiles, **counts, "put_off": dict(self._learner.deferral_counts)}

    def save_profiles(self, directory: Path) -> None:
        """Write each profile to `directory` as NAME.json, with mode 0600."""
        for protocol in self._protocols:
            directory.mkdir(0o700, exist_ok=True)
            protocol.profile.save(directory / f"{protocol.profile.name}.json")

    def _match_segments(self, segments: Segments) -> list[np.ndarray]:
        return [self._matcher.match_segments(segments)] if self._matcher and len(segments) else []

    def _queue_segments(self, sampled: Segments) -> None:
        while len(sampled):
            times = sampled.records["network_time"]
            self._last_round_time = self._last_round_time or int(times[0])
            full_count = min(max(self._submitted_count, FIRST_ROUND_SEGMENTS), MAX_ROUND_SEGMENTS) - self._pending_count
            min_count = (
                min(max(self._submitted_count // 8, MIN_SEGMENTS), MAX_ROUND_SEGMENTS // 8) - self._pending_count
            )
            overdue_count = max(int(np.searchsorted(times, self._last_round_time + ROUND_TIMEOUT)) + 1, min_count)
            needed_count = min(full_count, overdue_count)
            self._pending_segments.append(Segments.concatenate_segments([sampled[:needed_count]]))
            self._pending_count += len(self._pending_segments[-1])
            if needed_count <= len(sampled):
                self._start_round(int(times[needed_count - 1]))
            sampled = sampled[needed_count:]

    def _start_round(self, network_time: int) -> None:
        self._rounds.append(
            (
                network_time + ACTIVATION_DELAY,
                self._worker.submit(self._learner.run_learning_round, self._pending_segments, network_time),
            )
        )
        self._submitted_count += self._pending_count
        self._pending_segments = []
        self._pending_count = 0
        self._last_round_time = network_time

    def _activate_protocols(self, protocols: list[LearnedProtocol]) -> None:
        if [protocol.profile_id for protocol in protocols] == [protocol.profile_id for protocol in self._protocols]:
            return
        self._protocols, self._matcher = protocols, ProfileMatcher(protocols) if protocols else None
        current = {protocol.profile_id: protocol.profile for protocol in protocols}
        replaced = [item for item in self._profiles.items() if item[0] not in current]
        self._profiles = dict(replaced[-MAX_REPLACED_PROFILES:]) | current

    def _build_violation(self, record_index: int, conformance: np.void) -> Violation:
        profile, validation = self._profiles[conformance["profile"]], conformance["validation"]
        return Violation(
            record_index,
            profile.name,
            get_violated_field_name(profile, validation),
            describe_violation(profile, validation),
            int(conformance["broken"]),
        )
