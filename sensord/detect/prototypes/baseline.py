"""The site's benign prototypes, which the daemon learns unattended from channels that raise no incident.

A host moves each prototype once, so it cannot drag one along a slow ramp. A prototype has an effect only once several
hosts have shared it and it has aged, and never on those first hosts. So an infection that is there from the start, or
that several hosts ramp up together, is flagged on them as early as without a baseline.
"""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from sensord.capture.records import SECOND
from sensord.detect.findings import Time
from sensord.detect.memory import ALPHA
from sensord.detect.patterns import Pattern
from sensord.detect.prototypes.descriptors import Descriptors
from sensord.detect.prototypes.embedding import Embedding

TAU = 0.8
WARM_UP, RETENTION = 24 * 3600 * SECOND, 30 * 24 * 3600 * SECOND
MIN_HOSTS, MAX_HOSTS = 3, 16  # of a prototype
MAX_PROTOTYPES, MAX_OPENED_PER_HOST = 1024, 16


class SitePrototype(Struct):
    pattern: Pattern
    hosts: Annotated[list[str], Meta(max_length=MAX_HOSTS)]  # the first opened it
    first_time: Time
    last_time: Time

    def is_established(self, time: int) -> bool:
        return len(self.hosts) >= MIN_HOSTS and time - self.first_time >= WARM_UP


type StoredPrototypes = Annotated[list[SitePrototype], Meta(max_length=MAX_PROTOTYPES)]


class SiteBaseline:
    def __init__(self, embedding: Embedding, prototypes: StoredPrototypes) -> None:
        self._embedding, self.prototypes, self.refused_count = embedding, prototypes, 0
        patterns = [each.pattern for each in prototypes]
        patterns += [Pattern({})] * (MAX_PROTOTYPES - len(patterns))
        self._vectors = embedding.embed_directions(Descriptors.from_patterns(patterns))

    def _find_prototypes(self, descriptors: Descriptors) -> list[int]:
        """Return the indices of the prototypes that match the one row of `descriptors`, the most similar first."""
        vectors = self._vectors[: len(self.prototypes)]
        (similarities,) = self._embedding.embed_directions(descriptors).compute_similarities(vectors)
        return sorted(np.flatnonzero(similarities >= TAU).tolist(), key=lambda index: -similarities[index])

    def is_usual(self, descriptors: Descriptors, host: str, time: int) -> bool:
        prototypes = (self.prototypes[index] for index in self._find_prototypes(descriptors))
        return any(each.is_established(time) and host not in each.hosts[:MIN_HOSTS] for each in prototypes)

    def add_channel(self, descriptors: Descriptors, host: str, time: int) -> None:
        """Learn the one row of `descriptors`, a channel of the unflagged `host`."""
        if indices := self._find_prototypes(descriptors):
            prototype = self.prototypes[indices[0]]
            prototype.last_time = time
            if host not in prototype.hosts and len(prototype.hosts) < MAX_HOSTS:
                prototype.hosts.append(host)
                old = Descriptors.from_patterns([prototype.pattern])
                average = np.expm1(ALPHA * np.log1p(old.features) + (1 - ALPHA) * np.log1p(descriptors.features))
                self._store_pattern(indices[0], Descriptors(average, old.tokens))
        elif (index := self._reserve_prototype(host, time)) is None:
            self.refused_count += 1
        else:
            self.prototypes[index : index + 1] = [SitePrototype(Pattern({}), [host], time, time)]
            self._store_pattern(index, descriptors)

    def _reserve_prototype(self, host: str, time: int) -> int | None:
        """Return a free index, or that of the weakest prototype. A host at its cap replaces only one of its own."""
        own = [index for index, each in enumerate(self.prototypes) if each.hosts == [host]]
        if len(own) < MAX_OPENED_PER_HOST and len(self.prototypes) < MAX_PROTOTYPES:
            return len(self.prototypes)
        if len(own) < MAX_OPENED_PER_HOST:
            own = [
                index
                for index, each in enumerate(self.prototypes)
                if len(each.hosts) < MIN_HOSTS or time - each.last_time > RETENTION
            ]
        return min(own, key=lambda index: self.prototypes[index].last_time, default=None)

    def _store_pattern(self, index: int, descriptors: Descriptors) -> None:
        self.prototypes[index].pattern = descriptors.to_pattern(0)
        vectors = self._embedding.embed_directions(descriptors)
        self._vectors.dense[index], self._vectors.tokens[index] = vectors.dense[0], vectors.tokens[0]
        self._vectors.token_values[index] = vectors.token_values[0]

    def remove_host(self, host: str) -> None:
        """Withdraw the support of the flagged `host` from every prototype."""
        for prototype in self.prototypes:
            if host in prototype.hosts:
                prototype.hosts.remove(host)

    def get_counters(self, time: int) -> dict[str, int]:
        start = min((each.first_time for each in self.prototypes), default=time)
        return {
            "site_prototypes": len(self.prototypes),
            "established_site_prototypes": sum(each.is_established(time) for each in self.prototypes),
            "refused_site_prototypes": self.refused_count,
            "warm_up_seconds_left": max(start + WARM_UP - time, 0) // SECOND,
        }
