"""Evidence, stages and indicators of scored channels."""

from collections.abc import Iterator

import numpy as np

from sensord.channels import traits
from sensord.channels.descriptions import (
    MIN_HEARTBEATS,
    MIN_UPLOAD_BYTES,
    REASONS,
    Reason,
    decode_field,
    format_address,
    summarize_channel,
)
from sensord.channels.features import FEATURE_INDICES, TOP_POPULARITY, compute_channel_features
from sensord.channels.records import LOOKUP_CHANNEL
from sensord.channels.rhythm import MIN_GAPS
from sensord.detect.channel_model import ChannelModel
from sensord.detect.channel_rules import is_name_forged, list_evidence_kinds
from sensord.detect.findings import Fact, Finding
from sensord.detect.host_evidence import ScoredChannel

MIN_CONTRIBUTION = 0.2  # of a reason to the margin
MAX_REASONS = 5
MIN_UPLOAD_RATIO = 10
HIGH_CONFIDENCE, CRITICAL_CONFIDENCE = 0.9, 0.97
MAX_RHYTHM_CONFIDENCE = 0.75  # of a channel that only rhythm and rarity speak against, as they do against a poller
MIN_CRITICAL_KINDS = 3
INDICATOR_RANGE = 1.0  # a supporting channel gives indicators only if its margin is within this of the threshold


def explain_channel(model: ChannelModel, channel: np.void) -> list[Fact]:
    """Return the summary of `channel` (CHANNEL), then the reasons without which its margin falls most."""
    return explain_channels(model, np.array([channel]))[0]


def explain_channels(model: ChannelModel, channels: np.ndarray) -> list[list[Fact]]:
    """Like `explain_channel`, but score all `channels` (CHANNEL [n]) at once."""
    matrix = compute_channel_features(channels)
    reasons = [
        [(reason, text) for reason in REASONS if (text := reason.describe(channel, features))]
        for channel, features in zip(channels, matrix, strict=True)
    ]
    # Each channel has its own row, and then one without each of its reasons.
    variant_counts = np.array([1 + len(each) for each in reasons], np.int64)
    variants, starts = matrix.repeat(variant_counts, 0), variant_counts.cumsum() - variant_counts
    for start, channel_reasons in zip(starts.tolist(), reasons, strict=True):
        for row, (reason, _) in enumerate(channel_reasons, start + 1):
            for name, value in reason.ordinary.items():
                variants[row, FEATURE_INDICES[name]] = value
    margins = np.split(model.compute_margins(variants), starts)[1:]
    return [*map(_list_facts, channels, matrix, reasons, margins, strict=True)]


def _list_facts(
    channel: np.void, features: np.ndarray, reasons: list[tuple[Reason, str]], margins: np.ndarray
) -> list[Fact]:
    contributions = margins[0] - margins[1:]
    facts = [Fact(summarize_channel(channel))]
    for index in np.argsort(-contributions, kind="stable")[:MAX_REASONS]:
        if contributions[index] >= MIN_CONTRIBUTION:
            reason, text = reasons[index]
            name = next(iter(reason.ordinary))
            facts.append(Fact(text, name, round(float(features[FEATURE_INDICES[name]]), 3)))
    return facts


def get_stage(channel: np.void) -> str:
    sent, received = channel["payload_bytes"].tolist()
    if channel["kind"] == LOOKUP_CHANNEL:
        return "generated names"
    if channel["traits"] & traits.SHELL_OUTPUT:
        return "remote shell"
    if channel["traits"] & traits.MINING_LOGIN:
        return "mining"
    is_upload = sent >= max(MIN_UPLOAD_BYTES, MIN_UPLOAD_RATIO * received)
    if is_upload or channel["traits"] & (traits.FTP_UPLOAD | traits.MAIL_LOGIN):
        return "exfiltration"
    if channel["contact_count"] <= MIN_GAPS and channel["traits"] & (traits.EXECUTABLE | traits.RAW_EXECUTABLE):
        return "download"
    return "beacon" if channel["contact_count"] > MIN_GAPS or channel["pause_count"] >= MIN_HEARTBEATS else "check-in"


def _list_indicators(channel: np.void, features: np.ndarray) -> Iterator[tuple[str, str]]:
    """Yield what identifies the server, but not a proxy, a resolver or a popular domain."""
    name, sample = decode_field(channel, "name"), decode_field(channel, "sample")
    address = format_address(channel["server"])
    if channel["kind"] == LOOKUP_CHANNEL:
        yield "domain", sample
        return
    if is_name_forged(features[None])[0]:
        yield "ip", address
        return
    if features[FEATURE_INDICES["popularity"]] < TOP_POPULARITY:
        if channel["suffix_flags"]:
            yield "domain", name
        if not channel["traits"] & traits.PROXIED:
            yield "ip", address
    if sample.startswith("/"):
        host = name or (f"[{address}]" if ":" in address else address)
        has_port = channel["port"] != 80 and not channel["traits"] & traits.PROXIED
        yield "url", f"http://{host}{f':{channel["port"]}' if has_port else ''}{sample}"


def _compute_severity(confidence: float, evidence_kinds: set[str]) -> int:
    if confidence >= CRITICAL_CONFIDENCE and len(evidence_kinds) >= MIN_CRITICAL_KINDS:
        return 1
    return 2 if confidence >= HIGH_CONFIDENCE else 3


def is_popular_support(model: ChannelModel, scored: ScoredChannel) -> bool:
    """Return whether `scored` is below the threshold and has a top domain. It is then evidence, but not a stage."""
    if scored.incident_margin >= model.threshold or get_stage(scored.channel) == "download":
        return False
    features = compute_channel_features(np.array([scored.channel]))
    return bool(features[0, FEATURE_INDICES["popularity"]] >= TOP_POPULARITY and not is_name_forged(features)[0])


def build_finding(model: ChannelModel, scored: ScoredChannel, network_time: int) -> Finding:
    channel, is_supporting = scored.channel, scored.incident_margin < model.threshold
    margin = scored.margin if is_supporting else scored.incident_margin
    confidence, evidence, stage = (
        float(model.to_confidence(margin)),
        explain_channel(model, channel),
        get_stage(channel),
    )
    has_indicators = stage == "download" or margin >= model.threshold - INDICATOR_RANGE
    (features,) = compute_channel_features(np.array([channel]))
    evidence_kinds = list_evidence_kinds(features)
    if evidence_kinds <= {"rhythm"}:
        confidence = min(confidence, MAX_RHYTHM_CONFIDENCE)
    server_count = int(channel["server_count"])
    servers = [*map(format_address, channel["servers"][:server_count])]
    is_first_server = servers[0] == format_address(channel["server"])
    return Finding(
        family="exfiltration" if stage == "exfiltration" else "botnet_c2",
        key=f"channel {channel['key']}",
        stage=stage,
        confidence=confidence,
        evidence=tuple(evidence),
        first_seen=max(int(channel["first_time"]), 0),
        last_seen=max(int(channel["last_time"]), 0),
        src=format_address(channel["client"]),
        dst=format_address(channel["server"]),
        network_time=network_time,
        dst_hosts=tuple(servers),
        dst_count=max(server_count, int(channel["address_bits"].view(np.uint64)).bit_count()),
        src_port=int(channel["client_port"]) if is_first_server else None,
        dst_port=int(channel["port"]),
        protocol=int(channel["protocol"]),
        flow_count=int(channel["connection_count"]),
        connection_id=int(channel["connection_id"]) if is_first_server else 0,
        server_name=decode_field(channel, "name"),
        indicators=tuple(_list_indicators(channel, features)) if has_indicators else (),
        severity=_compute_severity(confidence, evidence_kinds),
        is_supporting=is_supporting,
    )
