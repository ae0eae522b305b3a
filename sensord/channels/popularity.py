"""Name tables and address ranges, derived from `publicsuffixlist` and `pymispwarninglists` and cached per user."""

import hashlib
import importlib.util
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Network, collapse_addresses
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from sensord.channels import names
from sensord.jit import get_marker_path
from sensord.jit.cache_directory import MAX_UNUSED_SECONDS
from sensord.storage.atomic import write_atomically

SPECIAL_USE = names.ADDRESS_LOOKUP << 1  # a flag in `domains`: reserved by RFC 6761
_DOMAIN_LISTS = {
    "tranco": names.IN_TRANCO,
    "google-chrome-crux-1million": names.IN_CRUX,
    **dict.fromkeys(("tranco10k", "cisco_top20k", "microsoft", "google"), names.IN_TOP_LIST),
    "whats-my-ip": names.ADDRESS_LOOKUP,
    "rfc6761": SPECIAL_USE,
}
_VENDOR_LISTS = "apple", "akamai", "microsoft-office365-ip", "google-gmail-sending-ips", "zscaler"
_HEADER_LENGTH = 3  # the lengths of the three arrays


class PopularityTables(NamedTuple):
    suffixes: np.ndarray
    domains: np.ndarray
    vendor_bounds: np.ndarray  # int64, ascending: the start and end of each IPv4 range that its owner does not rent out


class _WarningList(msgspec.Struct):
    entries: list[str] = msgspec.field(name="list")


@cache
def load_popularity_tables() -> PopularityTables:
    """Map the cached tables into memory. Build them first if the cache is absent, truncated or outdated."""
    sources = _get_suffix_list_path(), _get_warning_list_path("tranco")
    version = hashlib.sha256(repr([path.stat().st_size for path in sources]).encode()).hexdigest()[:8]
    path = get_marker_path(__name__).with_suffix(f".{version}.bin")
    with suppress(OSError, ValueError):
        return _split_tables(np.asarray(np.memmap(path, np.int64, "c")))
    tables = _build_tables()
    content = np.concatenate([[len(table) for table in tables], *tables])
    with suppress(OSError), write_atomically(path, durably=True) as file:  # on a full disk, the next run builds again
        file.write(content.data)
        for other in path.parent.glob(f"{__name__}-*.bin"):
            if other.stat().st_mtime < time.time() - MAX_UNUSED_SECONDS:
                other.unlink()
    return _split_tables(content)


def _split_tables(content: np.ndarray) -> PopularityTables:
    ends = _HEADER_LENGTH + np.cumsum(content[:_HEADER_LENGTH])
    if ends[-1] != len(content):
        raise ValueError(f"the popularity cache has {len(content)} entries; its header declares {ends[-1]}")
    return PopularityTables(*np.split(content, [_HEADER_LENGTH, *ends[:-1]])[1:])


def _get_package_directory(package: str) -> Path:
    """Locate `package` without importing it."""
    spec = importlib.util.find_spec(package)
    if not spec or not spec.origin:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return Path(spec.origin).parent


def _get_suffix_list_path() -> Path:
    return _get_package_directory("publicsuffixlist") / "public_suffix_list.dat"


def _get_warning_list_path(name: str) -> Path:
    return _get_package_directory("pymispwarninglists") / "data" / "misp-warninglists" / "lists" / name / "list.json"


def read_warning_list(name: str) -> list[str]:
    return msgspec.json.decode(_get_warning_list_path(name).read_bytes(), type=_WarningList).entries


def _hash_names(entries: Sequence[str], suffixes: np.ndarray) -> np.ndarray:
    text = "\n".join(["", *entries, ""]).replace("\n.", "\n")[1:]
    hashes = np.empty(text.count("\n"), np.int64)
    names.hash_lines(suffixes, np.frombuffer(bytearray(text, "utf-8"), np.uint8), hashes)
    return hashes


def _merge_entries(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Return a name table with the union of the flags of each hash in `parts`."""
    entries = np.sort(np.concatenate(list(parts)))
    hashes = entries & ~names.FLAG_MASK
    return np.bitwise_or.reduceat(entries, np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1])))


def _build_tables() -> PopularityTables:
    rules = {names.SUFFIX | names.DYNAMIC_DNS: read_warning_list("dynamic-dns")}
    sections = _get_suffix_list_path().read_text().split("===BEGIN PRIVATE DOMAINS===")
    for section, section_flags in zip(sections, (0, names.SHARED_HOSTING), strict=True):
        for rule in (line.split()[0] for line in section.splitlines() if line.strip() and not line.startswith("//")):
            flags = {"*": names.WILDCARD, "!": names.EXCEPTION}.get(rule[0], names.SUFFIX)
            labels = rule.lstrip("*!.").split(".")
            encoded = (label if label.isascii() else "xn--" + label.encode("punycode").decode() for label in labels)
            rules.setdefault(flags | section_flags, []).append(".".join(encoded))
    no_suffixes = np.empty(0, np.int64)
    suffixes = _merge_entries(_hash_names(entries, no_suffixes) | flags for flags, entries in rules.items())
    domains = _merge_entries(
        _hash_names(read_warning_list(name), suffixes) | flags for name, flags in _DOMAIN_LISTS.items()
    )
    networks = collapse_addresses(
        IPv4Network(entry, strict=False) for name in _VENDOR_LISTS for entry in read_warning_list(name) if "." in entry
    )
    bounds = [(int(network.network_address), int(network.broadcast_address) + 1) for network in networks]
    return PopularityTables(suffixes, domains, np.ravel(bounds))
