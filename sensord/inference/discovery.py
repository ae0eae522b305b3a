"""Learn a named profile from a cluster of sampled segments."""

from collections import Counter
from collections.abc import Container

import numpy as np

from sensord.inference.messages import MIN_MESSAGES
from sensord.inference.sampling import Segments, assemble_messages
from sensord.inference.segmentation.learner import LearningResult, learn_profile
from sensord.inference.segmentation.statistics import compute_entropy
from sensord.inference.signature.mining import learn_signature
from sensord.inference.signature.patterns import PatternMatcher

MAX_PORTS = 16
MIN_RANDOM_ENTROPY_RATIO = 0.93  # relative to the expected entropy of random bytes


def list_server_ports(segments: Segments) -> list[int]:
    """Return up to MAX_PORTS server ports, in descending order of segment count."""
    return [channel & 0xFFFF for channel, _ in Counter(segments.records["channel"].tolist()).most_common(MAX_PORTS)]


def make_profile_name(segments: Segments, service: str = "", used_names: Container[str] = ()) -> str:
    """Return a name such as `tcp_9000` or `udp_dns`, with a numeric suffix if it is in `used_names`."""
    label = service.lower().replace("-", "_") or list_server_ports(segments)[0]
    stem = name = f"{'tcp' if segments.records['channel'][0] >> 16 else 'udp'}_{label}"
    suffix = 1
    while name in used_names:
        suffix += 1
        name = f"{stem}_{suffix}"
    return name


def is_random(segments: Segments) -> bool:
    """Return whether each of the first 16 offsets has near-random entropy. This detects short encrypted messages."""
    sample = segments.to_messages(16)
    columns = sample.select_messages(sample.sample_indices(256)).get_prefixes(16).T
    populated_columns = [column[column >= 0] for column in columns if (column >= 0).mean() > 0.5]
    return len(sample) >= MIN_MESSAGES and all(
        compute_entropy(column) >= MIN_RANDOM_ENTROPY_RATIO * (np.log2(len(column)) - len(column) / 310)
        for column in populated_columns
    )


def learn_cluster(segments: Segments, name: str, others: PatternMatcher | None = None) -> LearningResult:
    """Learn a profile from `segments`, with a signature that matches none of `others`."""
    learned = learn_profile(assemble_messages(segments), name)
    learned.profile.transport = "tcp" if segments.records["channel"][0] >> 16 else "udp"
    learned.profile.ports = sorted(list_server_ports(segments))
    learned.profile.signature = learn_signature(learned.profile, segments.to_messages(), others)
    return learned
