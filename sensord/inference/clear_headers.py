"""Sample the connections whose payload looks encrypted, and select the segments that have a clear header."""

import numpy as np

from sensord.flows.records import Flows
from sensord.inference.online import POOL_SEGMENTS
from sensord.inference.sampling import Quotas, Sampler, Segments
from sensord.payload.signatures import ENCRYPTED, UNKNOWN
lazy from sensord.inference.encryption import has_clear_header


class EncryptedSample:
    """The last POOL_SEGMENTS sampled segments of ENCRYPTED connections.

    It has its own `quotas`, so ciphertext does not displace the clear protocols that are learned during the input.
    """

    def __init__(self, service_count: int, capacity: int, quotas: Quotas) -> None:
        self._sampler = Sampler(np.arange(service_count) == ENCRYPTED, capacity, quotas)
        self._parts: list[Segments] = []
        self._segment_count = 0

    def add_flows(self, flows: Flows, services: np.ndarray) -> None:
        """Sample the next batch. `services` has the service index of each payload segment."""
        segments = self._sampler.select_segments(flows, services)
        if len(sampled := segments[segments.records["sampled"]]):
            self._parts.append(Segments.concatenate_segments([sampled]))
            self._segment_count += len(sampled)
            while self._segment_count - len(self._parts[0]) >= POOL_SEGMENTS:
                self._segment_count -= len(self._parts.pop(0))

    def pop_clear_segments(self) -> Segments:
        """Return the segments with a clear header, marked as UNKNOWN, and empty the sample."""
        segments = Segments.concatenate_segments(self._parts)[-POOL_SEGMENTS:].drop_withdrawn()
        self._parts, self._segment_count = [], 0
        return select_clear_segments(segments) if len(segments) else segments


def select_clear_segments(segments: Segments) -> Segments:
    """Drop the segments of ENCRYPTED connections that have no clear header, and mark the others as UNKNOWN."""
    records = segments.records.copy()
    indices = np.flatnonzero(records["service"] == ENCRYPTED)
    encrypted = segments[indices]
    is_clear = has_clear_header(
        encrypted.to_messages(16).get_prefixes(16), encrypted.records["size"], encrypted.records["channel"]
    )
    records["service"][indices[is_clear]] = UNKNOWN
    return Segments(records[records["service"] != ENCRYPTED], segments.data)
