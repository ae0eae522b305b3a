"""Tell encrypted or compressed payload from clear payload, and find a clear header in front of an encrypted body."""

import numpy as np

from sensord.inference.messages import Messages
from sensord.inference.profile import Framing
from sensord.inference.segmentation.statistics import Groups, is_printable

MAX_HEADER_BYTES = 32
MAX_MAGIC_BYTES = 8  # a longer constant prefix is more likely a reused keystream
MIN_BODY_BYTES, MAX_BODY_BYTES = 32, 128  # the part of a message that is tested
MIN_DISTINCT_RATIO = 0.88  # relative to the expected number of distinct values among random bytes
MIN_ENCRYPTED_FRACTION = 0.7
MIN_SHARED_PREFIX_COUNT = 3


def classify_random_bodies(messages: Messages, start: int) -> np.ndarray:
    """Return whether each message has at least MIN_BODY_BYTES from `start` on, and these look random."""
    body = np.sort(messages.get_prefixes(start + MAX_BODY_BYTES)[:, start:], 1)
    sizes = (body >= 0).sum(1)
    distinct_counts = (np.diff(body, prepend=-1) > 0).sum(1)
    is_balanced = np.abs((body >= 128).sum(1) - sizes / 2) <= 1.5 * np.sqrt(sizes)
    expected_counts = 256 * (1 - (255 / 256) ** sizes)
    return (sizes >= MIN_BODY_BYTES) & is_balanced & (distinct_counts >= MIN_DISTINCT_RATIO * expected_counts)


def find_header_size(messages: Messages, framing: Framing | None) -> int | None:
    """Return the size of the clear header if most messages have a random body, else None.

    The header extends to the length field, over leading constants, and to the last offset that is mostly a small
    number. Other constants do not count: with a fixed key, equal plaintext gives equal ciphertext.
    """
    sample = messages.select_messages(messages.sample_indices(128))
    is_encrypted = classify_random_bodies(sample, MAX_HEADER_BYTES)
    testable_count = np.count_nonzero(sample.lengths >= MAX_HEADER_BYTES + MIN_BODY_BYTES)
    if is_encrypted.sum() < max(MIN_ENCRYPTED_FRACTION * testable_count, len(sample) / 2):
        return None
    prefixes = sample.get_prefixes(MAX_HEADER_BYTES)[is_encrypted]
    is_constant = (prefixes == prefixes[0]).all(0)
    is_small = ((prefixes < 16).mean(0) >= 0.8) & ~is_constant | ((prefixes == 0).mean(0) >= 0.8)
    leading_size = min(int(np.append(is_constant, False).argmin()), MAX_MAGIC_BYTES)
    return max(leading_size, framing.offset + framing.size if framing else 0, *(np.flatnonzero(is_small) + 1).tolist())


def has_clear_header(prefixes: np.ndarray, sizes: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """Return whether each row of `prefixes` starts with text, zero bytes, or bytes that recur on its channel."""
    leading = Groups(channels.astype(np.int64) << 24 | prefixes[:, :3].clip(0) @ [1 << 16, 1 << 8, 1])
    variants = leading.split_groups(sizes)  # a repeated file transfer has only one size for each prefix
    variant_counts = np.bincount(leading.group_ids[variants.first_indices])[leading.group_ids]
    is_shared = variant_counts >= MIN_SHARED_PREFIX_COUNT
    return is_printable(prefixes[:, :10]).all(1) | ((prefixes[:, :8] == 0).sum(1) >= 2) | is_shared
