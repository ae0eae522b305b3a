"""Learn protocols from captures or from JSON Lines of messages."""

import os
import re
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from sensord.capture.decoder import Decoder
from sensord.capture.inputs import CaptureInput, Source
from sensord.capture.stats import CaptureStats
from sensord.config import Config, Limits
from sensord.errors import SensordError
from sensord.flows.meter import Meter
from sensord.flows.records import CONNECTION
from sensord.inference import discovery
from sensord.inference.clear_headers import select_clear_segments
from sensord.inference.clustering import cluster_segments
from sensord.inference.export.review import CheckResult
from sensord.inference.messages import MIN_MESSAGES, read_messages
from sensord.inference.profile import Pattern
from sensord.inference.sampling import Quotas, Sampler, Segments
from sensord.inference.segmentation.learner import LearningResult, TooFewMessagesError, learn_profile
from sensord.inference.signature.mining import learn_signature
from sensord.inference.signature.patterns import PatternMatcher
from sensord.payload.services import ServiceIdentifier
from sensord.payload.signatures import ENCRYPTED, UNKNOWN, Signatures
from sensord.sinks.owners import PROTOCOLS_INFER
from sensord.storage.atomic import SECRET_FILE_MODE
from sensord.storage.ownership import check_not_input, write_output
from sensord.util.threads import prefetch_in_thread

QUOTAS = Quotas(per_channel=4000, burst_size=200_000, per_second=0)
KNOWN_QUOTAS = Quotas(per_channel=200, burst_size=10_000, per_second=0)  # for the traffic that patterns must not match
SEGMENTS_PER_PROTOCOL = 4000
BYTES_PER_PROTOCOL = 512 << 10
SAMPLE_BYTES = 64 << 20
MAX_PROTOCOLS = 64
_THREAD_COUNT = 2  # threads; a third of their work holds the GIL, and each may take 200 MB
_MESSAGE_SUFFIXES = {".jsonl", ".json", ".ndjson"}
_ENCRYPTED = "encrypted or compressed"
_OVER_LIMITS = "over the sample's limits, or captured in part"


@dataclass
class Findings:
    learned: list[LearningResult] = field(default_factory=list)
    too_few: dict[str, int] = field(default_factory=dict)  # the message count of each protocol with too few
    left_out: Counter[str] = field(default_factory=Counter)  # payload segments, by reason
    counts: CaptureStats = field(default_factory=CaptureStats)
    per_message: bool = False  # whether the input was a list of messages
    input_paths: list[Path] = field(default_factory=list)  # `write` never replaces these

    def summary(self) -> dict[str, object]:
        return {
            "profiles": [learned.profile.get_summary() for learned in self.learned],
            "too_few": self.too_few,
            "messages_needed": MIN_MESSAGES,
            "left_out": self.left_out,
            "skipped": self.counts.skipped,
        }

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write NAME.json for each profile and, for a list of messages, messages.jsonl."""
        contents = {Path(folder, f"{each.profile.name}.json"): each.profile.encode_json() for each in self.learned}
        if self.per_message:
            messages = (message._asdict() for message in self.learned[0].iter_segmented_messages())
            contents[Path(folder, "messages.jsonl")] = msgspec.json.Encoder().encode_lines(messages)
        check_not_input(contents, self.input_paths)
        for path in contents:  # a conflict must leave every file unchanged
            PROTOCOLS_INFER.check_file(path)
        Path(folder).mkdir(0o700, parents=True, exist_ok=True)
        for path, content in contents.items():
            with write_output(path, PROTOCOLS_INFER, permissions=SECRET_FILE_MODE) as file:
                file.write(content)


def infer_protocols(
    source: Source,
    *,
    include_known: bool = False,
    bpf_filter: str = "",
    config: Config | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Findings:
    """Learn each unknown protocol in captures or Scapy packets; with `include_known`, each that is not encrypted.

    The source may instead be one protocol's messages, as JSON Lines with `hex`, `to_server` and `flow`.
    """
    items = [source] if isinstance(source, str | os.PathLike) else source if isinstance(source, list | tuple) else []
    paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
    if not any(_MESSAGE_SUFFIXES & {suffix.lower() for suffix in path.suffixes} for path in paths):
        signatures = Signatures([*map(Path, (config or Config()).signatures)])
        return _infer_from_captures(source, include_known, bpf_filter, signatures, on_progress)
    if len(paths) > 1:
        raise SensordError("a file of messages is one protocol: give it alone")
    return _infer_from_messages(paths[0])


def _infer_from_messages(path: Path) -> Findings:
    """Learn one protocol from the messages in `path`, and name it after the file."""
    words = re.findall(r"[a-z][a-z0-9]*", path.name.lower().split(".")[0])
    learned = learn_profile(read_messages(path), "_".join(words)[:64] or "protocol")
    learned.add_conversation()
    learned.profile.signature = learn_signature(learned.profile, learned.messages)
    return Findings([learned], per_message=True, input_paths=[path])


def _infer_from_captures(
    source: Source,
    include_known: bool,
    bpf_filter: str,
    signatures: Signatures,
    on_progress: Callable[[int, int], None],
) -> Findings:
    findings = Findings()
    is_requested = np.array([include_known and not service.encrypted for service in signatures.services])
    is_requested[[UNKNOWN, ENCRYPTED]] = True
    frames = CaptureInput(source, findings.counts)
    unfiltered, known = sample_segments(frames, signatures, is_requested, findings, QUOTAS, bpf_filter, on_progress)
    sample = select_clear_segments(unfiltered)
    findings.left_out[_ENCRYPTED] += len(unfiltered) - len(sample)

    @cache
    def build_other_matcher(service: int) -> PatternMatcher:
        return PatternMatcher(known[known.records["service"] != service].to_messages())

    used_names: set[str] = set()
    pending: deque[tuple[str, Future[LearningResult]]] = deque()

    def collect_result() -> None:
        name, future = pending.popleft()
        try:
            findings.learned.append(future.result())
            findings.learned[-1].add_conversation()
        except TooFewMessagesError as error:
            findings.too_few[name] = error.count

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for cluster in cluster_segments(sample):
            segments = sample[cluster.indices[:SEGMENTS_PER_PROTOCOL]]
            segments = segments[np.cumsum(segments.records["size"]) <= BYTES_PER_PROTOCOL]
            findings.left_out[_OVER_LIMITS] += cluster.size - len(segments)
            name = discovery.make_profile_name(segments, signatures.services[cluster.category[1]].name, used_names)
            used_names.add(name)
            while pending and len(pending) >= min(2 * _THREAD_COUNT, MAX_PROTOCOLS - len(findings.learned)):
                collect_result()
            if len(findings.learned) == MAX_PROTOCOLS:
                findings.left_out[f"beyond the {MAX_PROTOCOLS} busiest protocols"] += len(segments)
            elif discovery.is_random(segments):
                findings.left_out[_ENCRYPTED] += len(segments)
            else:
                pending.append(
                    (
                        name,
                        pool.submit(
                            discovery.learn_cluster, segments, name, build_other_matcher(cluster.category.service)
                        ),
                    )
                )
        while pending:
            collect_result()
    findings.left_out = +findings.left_out
    return findings


def sample_segments(
    frames: CaptureInput,
    signatures: Signatures,
    is_requested: np.ndarray,
    findings: Findings,
    quotas: Quotas,
    bpf_filter: str = "",
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[Segments, Segments]:
    """Return a sample of the services in `is_requested`, and a smaller one of all known services.

    The omitted segments are counted in `findings`.
    """
    meter = Meter(CONNECTION)
    services, sampler = ServiceIdentifier(signatures, Limits().flows), Sampler(is_requested, Limits().flows, quotas)
    by_service = np.zeros(len(is_requested), np.int64)
    known_sampler = Sampler(np.arange(len(is_requested)) > ENCRYPTED, Limits().flows, KNOWN_QUOTAS)
    parts, known_parts, size = [], [], 0
    for flows in meter.process_batches(prefetch_in_thread(Decoder(findings.counts, bpf_filter).decode_batches(frames))):
        segment_services = services.identify_services(flows)[1]
        by_service += np.bincount(segment_services, minlength=len(is_requested))
        candidates = sampler.select_segments(flows, segment_services)
        sampled = candidates[candidates.records["sampled"]]
        fitting_count = np.searchsorted(np.cumsum(sampled.records["size"]), SAMPLE_BYTES - size)
        size += sampled.records["size"].sum()
        if len(sampled := sampled[:fitting_count]):
            parts.append(Segments.concatenate_segments([sampled]))
        findings.left_out[_OVER_LIMITS] += len(candidates) - len(sampled)
        known = known_sampler.select_segments(flows, segment_services)
        known_parts.append(Segments.concatenate_segments([known[known.records["sampled"]]]))
        on_progress(findings.counts.bytes_read, frames.size)
    for service, segments in zip(signatures.services, by_service * ~is_requested, strict=True):
        findings.left_out[_ENCRYPTED if service.encrypted else "of known protocols"] += int(segments)
    sample = Segments.concatenate_segments(parts)
    retained = sample.drop_withdrawn()
    findings.left_out["openings of connections that were then identified"] += len(sample) - len(retained)
    return retained, Segments.concatenate_segments(known_parts)


def count_pattern_matches(
    patterns: list[Pattern], ports: list[int], transport: str | None, source: Source
) -> CheckResult:
    """Count the sampled conversations in `source`, and those that match `patterns`.

    `ports` and `transport`, if given, restrict the matches as they restrict a rule.
    """
    findings, signatures = Findings(), Signatures()
    is_requested = np.ones(len(signatures.services), bool)
    sample = sample_segments(CaptureInput(source, findings.counts), signatures, is_requested, findings, QUOTAS)[0]
    matched = PatternMatcher(sample.to_messages()).find_conversations(patterns)
    conversations = {number: rest for number, *rest in sample.records[["conversation", "channel", "service"]].tolist()}
    result = CheckResult(len(conversations), Counter(), Counter())
    for channel, service in map(conversations.__getitem__, matched):
        matched_transport, port = "tcp" if channel >> 16 else "udp", channel & 0xFFFF
        if transport not in (None, matched_transport) or port not in (ports or [port]):
            continue
        if service > ENCRYPTED:
            result.by_service[signatures.services[service].name] += 1
        else:
            result.by_port[matched_transport, port] += 1
    return result
