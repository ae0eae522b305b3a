"""Look-ups of names and addresses in the popularity tables of the channel detector."""

from collections.abc import Sequence

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.channels import names
from sensord.channels.popularity import load_popularity_tables
from sensord.hunting.groups import get_writable_text
from sensord.jit import Array, kernel

POPULAR_FLAGS = names.IN_TRANCO | names.IN_CRUX | names.IN_TOP_LIST | names.ADDRESS_LOOKUP
# `hash` is 0 for an address, or a name without a public suffix. `offset` is that of the registered domain in the name.
DOMAIN = np.dtype([(name, "i8") for name in ("hash", "offset")])


def find_domains(batch: RecordBatch, column_name: str) -> np.ndarray:
    """Return the registered domain (DOMAIN) of each value in the text column `column_name`."""
    domains, text = np.zeros(len(batch), DOMAIN), get_writable_text(batch)
    _find_domains(load_popularity_tables().suffixes, batch.rows[column_name].copy(), text, domains)
    return domains


def match_popular_domains(domains: np.ndarray) -> np.ndarray:
    """Return a mask of the `domains` (DOMAIN) that are in a list of popular domains."""
    table = load_popularity_tables().domains
    entries = table.take(table.searchsorted(domains["hash"]), mode="clip")
    return (entries & ~names.FLAG_MASK == domains["hash"]) & (entries & POPULAR_FLAGS != 0)


def match_shared_names(host_names: Sequence[str]) -> list[bool]:
    """Return whether each name is under a popular domain, or is the suffix of a hosting or dynamic DNS service."""
    tables, text = load_popularity_tables(), np.frombuffer(bytearray("".join(host_names), "utf-8"), np.uint8)
    ends = np.cumsum([0, *(len(name.encode()) for name in host_names)])
    is_shared = np.empty(len(host_names), bool)
    _match_shared_names(tables.suffixes, tables.domains, text, ends, is_shared)
    return is_shared.tolist()


@kernel
def _find_domains(suffixes: Array, texts: Array, text: Array, domains: Array) -> None:
    """Fill the zeroed `domains` (DOMAIN [n]) for `texts` (TEXT [n], into the uint8 `text`)."""
    for row in range(len(texts)):
        start = np.int64(texts[row].offset)
        end = names.find_host_end(text, start, start + texts[row].length) if texts[row].length > 0 else start
        domain_start, suffix_flags = names.find_registered_domain(suffixes, text, start, end)
        if suffix_flags:
            domains[row].hash, domains[row].offset = names.hash_name(text, domain_start, end), domain_start - start


@kernel
def _match_shared_names(suffixes: Array, domains: Array, text: Array, ends: Array, is_shared: Array) -> None:
    """Fill `is_shared` (bool [n]). Name i is `text[ends[i] : ends[i + 1]]` (uint8)."""
    for row in range(len(is_shared)):
        start, end = ends[row], ends[row + 1]
        domain_hash = names.hash_name(text, names.find_registered_domain(suffixes, text, start, end)[0], end)
        is_suffix = names.find_flags(suffixes, names.hash_name(text, start, end)) != 0
        is_shared[row] = is_suffix or names.find_flags(domains, domain_hash) & POPULAR_FLAGS != 0
