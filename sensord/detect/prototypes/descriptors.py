"""Descriptors: the features and tokens of channels that the embedding reads, as columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sensord.channels import tokens, traits
from sensord.channels.features import FEATURE_INDICES
from sensord.detect.patterns import Pattern

# These describe the network or the capture, not the program.
_SITE_TRAITS = "proxied", "midstream", "dns_visible", "unresolved", "name_confirmed"
_UNUSED_TRAITS = *_SITE_TRAITS, "mining_login"  # all miners share their pool's protocol
FLAG_NAMES = (*(name for name in traits.TRAIT_NAMES if name not in _UNUSED_TRAITS), "is_udp", "is_dynamic_dns")
# fmt: off
QUANTITY_NAMES = (
    *traits.MEASURE_NAMES, "requests_per_connection", "turns_per_connection", "median_gap", "mean_pause",
    "mean_duration", "sent_per_connection", "received_per_connection", "sent_per_packet", "received_per_packet",
    "failed_names", "popularity",
)
# fmt: on
FEATURE_NAMES = (*FLAG_NAMES, *QUANTITY_NAMES)
TOKEN_NAMES = (*tokens.TOKEN_NAMES, "port", "certificate_lifetime")
IDENTIFYING_TOKENS = "directory", "file_name", "issuer"  # a hash of one may confirm a guess at a name of the site
_COLUMNS = [FEATURE_INDICES[name] for name in FEATURE_NAMES]


@dataclass(frozen=True)
class Descriptors:
    features: np.ndarray  # float32 [row_count, len(FEATURE_NAMES)]; 0 is absent
    tokens: np.ndarray  # uint32 [row_count, len(TOKEN_NAMES)]; 0 is absent

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: np.ndarray | slice | list[int]) -> Descriptors:
        return Descriptors(self.features[rows], self.tokens[rows])

    @classmethod
    def from_channels(cls, channels: np.ndarray, features: np.ndarray) -> Descriptors:
        """Describe `channels` (CHANNEL), whose `features` are those of `compute_channel_features`."""
        ports = channels["protocol"].astype(np.uint32) << 16 | channels["port"]
        lifetimes = (channels["measures"][:, traits.VALIDITY_DAYS].astype(np.int32) + 1).astype(np.uint32)
        return cls(features[:, _COLUMNS].clip(0), np.column_stack([channels["tokens"], ports, lifetimes]))

    @classmethod
    def from_patterns(cls, patterns: Sequence[Pattern]) -> Descriptors:
        features = [[each.features.get(name, 0) for name in FEATURE_NAMES] for each in patterns]
        hashes = [[each.tokens.get(name, 0) for name in TOKEN_NAMES] for each in patterns]
        return cls(
            np.array(features, np.float32).reshape(-1, len(FEATURE_NAMES)),
            np.array(hashes, np.uint32).reshape(-1, len(TOKEN_NAMES)),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Descriptors]) -> Descriptors:
        parts = [cls.from_patterns([]), *parts]
        return cls(np.concatenate([each.features for each in parts]), np.concatenate([each.tokens for each in parts]))

    def to_pattern(self, row: int, server_key: str = "") -> Pattern:
        features = zip(FEATURE_NAMES, self.features[row].tolist(), strict=True)
        hashes = zip(TOKEN_NAMES, self.tokens[row].tolist(), strict=True)
        return Pattern(
            {name: float(f"{value:.3g}") for name, value in features if value > 0},
            {name: value for name, value in hashes if value},
            server_key,
        )


def format_server_key(channel: np.void) -> str:
    return f"{int(channel['server_key']) % (1 << 64):016x}"
