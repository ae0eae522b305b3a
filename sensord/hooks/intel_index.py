"""An index of indicators that is searched a column at a time.

Each indicator has a normalized text `key`. A column is filtered by the keys' 64-bit hashes, or by address intervals;
only the remaining candidates are looked up one by one.
"""

import os
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sensord.analyzers.uris import redact_uri
from sensord.hooks.intel_files import read_intel_file, report_lines
from sensord.hooks.intel_filter import CandidateFilter
from sensord.hooks.records import RecordColumns

type Item = dict[str, Any]  # `indicator`, `type` (without Intel::), `key` and the meta columns; flags are booleans

_HASH_LENGTHS = {"FILE_HASH": [32, 40, 64], "CERT_HASH": [40, 64], "JA3": [32], "HASH": [32, 40, 64]}
_NETWORK_TYPES = ("ADDR", "SUBNET")
_TYPES = (*_NETWORK_TYPES, "DOMAIN", "URL", "JA4", *_HASH_LENGTHS)
_MAX_LABELS = 16  # of a listed parent domain


def normalize_urls(urls: pl.Expr) -> pl.Expr:
    """Return `urls` as Zeek's Intel::URL has them: without the scheme, and here also without port 80."""
    parts = urls.str.replace(r"^\w+://", "").str.splitn("/", 2).struct
    return parts[0].str.to_lowercase().str.strip_suffix(":80") + "/" + parts[1].fill_null("")


class IndicatorIndex:
    """The indicators in `paths`. `counts` receives the number of loaded and skipped rows."""

    def __init__(self, paths: Sequence[Path], counts: Counter[str]) -> None:
        items = pl.concat(_load_file(path, counts) for path in paths or [Path(os.devnull)])
        removal_count = int(items["meta.remove"].sum())
        counts.update({"indicators": len(items) - removal_count, "removals": removal_count})
        self.types = set(items["type"].unique())
        networks = items.select("is_ipv6", "host_bits", "first", "last").drop_nulls()
        self._intervals = [_merge_intervals(networks.filter(is_ipv6=is_ipv6)) for is_ipv6 in (False, True)]
        self._host_bits = [
            networks.filter(is_ipv6=is_ipv6)["host_bits"].unique().sort().to_list() for is_ipv6 in (False, True)
        ]
        self._items = items.drop("line_number", *networks.columns).rechunk()
        hashes = self._items["key"].hash().to_numpy()
        self._rows = np.argsort(hashes, kind="stable")
        self._hashes = hashes[self._rows]
        self._filter = CandidateFilter(self._items.filter(~pl.col("type").is_in(_NETWORK_TYPES))["key"])
        self.find_items = lru_cache(1 << 14)(self._find_items)

    def select_candidates(self, batch: RecordColumns, *columns: str) -> RecordColumns:
        """Return the records in which one of `columns` may match. This is much faster than the other searches."""
        records = batch._batch
        masks = [
            self._filter.flag_rows(records, column, has_port=column == "host") for column in columns if column != "uri"
        ]
        if "uri" in columns:
            masks.append(self._filter.flag_rows(records, "uri", prefix_column="host"))
        return RecordColumns(records[np.any(masks, axis=0)])

    def match_keys(self, keys: pl.Series) -> np.ndarray:
        """Return the indices of the `keys` whose hash is that of an indicator."""
        hashes = keys.hash().to_numpy()
        nearest = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        return np.flatnonzero(self._hashes[nearest] == hashes) if len(self._hashes) else np.empty(0, np.int64)

    def match_domains(self, names: pl.Series) -> np.ndarray:
        """Return the indices of the normalized `names` that may be, or be below, a listed domain."""
        parents = distinct = names.drop_nulls().unique()
        owners, is_match = np.arange(len(distinct)), np.zeros(len(distinct), bool)
        if (distinct.str.count_matches(".", literal=True) >= _MAX_LABELS).any():
            parents = distinct.str.extract(rf"((?:[^.]*\.){{0,{_MAX_LABELS - 1}}}[^.]*)$")
            is_match[self.match_keys(distinct)] = True
        while len(parents):
            is_match[owners[self.match_keys(parents)]] = True
            parents = parents.str.splitn(".", 2).struct[1]
            owners, parents = owners[parents.is_not_null().to_numpy()], parents.drop_nulls()
        if not is_match.any():
            return np.empty(0, np.int64)
        return names.is_in(distinct.filter(is_match).implode()).arg_true().to_numpy()

    @staticmethod
    def list_parent_domains(name: str) -> list[str]:
        """Return `name` and its parents of up to _MAX_LABELS labels, longest first."""
        labels = name.split(".")
        return [name, *(".".join(labels[start:]) for start in range(max(len(labels) - _MAX_LABELS, 1), len(labels)))]

    def match_addresses(self, addresses: np.ndarray) -> np.ndarray:
        """Return a mask of the `addresses` (uint64 [n, 2]; IPv4 is mapped) that may be in a listed network."""
        high, low = addresses.T
        is_ipv4, is_match = (high == 0) & (low >> 32 == 0xFFFF), np.zeros(len(addresses), bool)
        for (firsts, lasts), is_selected, numbers in zip(
            self._intervals, (is_ipv4, ~is_ipv4), (low & 0xFFFFFFFF, high), strict=True
        ):
            if len(firsts):
                preceding = firsts.searchsorted(numbers[is_selected], "right") - 1
                is_match[is_selected] = (preceding >= 0) & (numbers[is_selected] <= lasts[preceding])
        return is_match

    def find_address_items(self, address: str) -> list[Item]:
        number, is_ipv6 = int(ip_address(address)), ":" in address
        keys = (f"{is_ipv6:d} {bits} {number >> bits}" for bits in self._host_bits[is_ipv6])
        return [item for key in keys for item in self.find_items(key, _NETWORK_TYPES)]

    def _find_items(self, key: str, types: tuple[str, ...]) -> list[Item]:
        """As in Zeek, an indicator has one item per source, which a later row replaces or removes."""
        key_hash = pl.Series([key]).hash().to_numpy()[0]
        rows = self._rows[self._hashes.searchsorted(key_hash) : self._hashes.searchsorted(key_hash, "right")]
        items = (self._items.row(row, named=True) for row in rows.tolist())
        latest = {(item["type"], item["meta.source"]): item for item in items if item["key"] == key}
        return [item for item in latest.values() if item["type"] in types and not item["meta.remove"]]


def _merge_intervals(networks: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted `first` values, and for each the maximum `last` up to it."""
    ordered = networks.sort("first")
    return ordered["first"].to_numpy(), ordered["last"].cum_max().to_numpy()


def _load_file(path: Path, counts: Counter[str]) -> pl.DataFrame:
    """Return the valid indicators of supported types in `path`, in order, with their keys."""
    is_true = {
        name: pl.col(name).str.to_uppercase().is_in(["T", "TRUE", "1"]).fill_null(False)
        for name in ("meta.whitelist", "meta.remove")
    }
    items = read_intel_file(path, counts).select(
        "line_number",
        "indicator",
        pl.col("indicator_type")
        .str.to_uppercase()
        .str.strip_prefix("INTEL::")
        .cast(pl.Enum(_TYPES), strict=False)
        .alias("type"),
        pl.col("meta.source").fill_null("intel").cast(pl.Categorical),
        pl.col("meta.if_in").str.to_uppercase().cast(pl.Categorical),
        "meta.desc",
        ~pl.col("meta.do_notice").str.to_uppercase().is_in(["F", "FALSE", "0"]).fill_null(False),
        **is_true,
    )
    unsupported = items.filter(pl.col("type").is_null())["line_number"]
    report_lines(path, unsupported, f"the type is not one of Intel::{', '.join(_TYPES[:-1])}. Skipped")
    counts["indicators of other types"] += len(unsupported)
    text, kind = pl.col("indicator"), pl.col("type")
    digits = text.str.to_lowercase().str.replace_all(":", "", literal=True)
    parts = [
        _add_network_keys(items.filter(kind.is_in(_NETWORK_TYPES))),
        items.filter(type="DOMAIN").with_columns(
            key=text.str.to_lowercase().str.strip_prefix("*.").str.strip_chars(".")
        ),
        items.filter(type="JA4").with_columns(key=text),
        _add_url_keys(items.filter(type="URL")),
        *(
            items.filter(type=name).with_columns(
                key=pl.when(digits.str.len_bytes().is_in(lengths) & digits.str.contains("^[0-9a-f]+$")).then(digits)
            )
            for name, lengths in _HASH_LENGTHS.items()
        ),
    ]
    items = pl.concat(parts, how="diagonal")
    is_unmatchable = (kind == "FILE_HASH") & (pl.col("key").str.len_bytes() < 64)
    for name, is_skipped, problem in (
        ("invalid indicators", pl.col("key").is_null(), "the indicator is not valid for its type"),
        ("MD5 and SHA-1 file hashes", is_unmatchable, "files are matched by SHA-256 only"),
    ):
        skipped = items.filter(is_skipped)["line_number"]
        report_lines(path, skipped, f"{problem}. Skipped")
        counts[name] += len(skipped)
        items = items.remove(is_skipped) if len(skipped) else items
    return items


def _add_url_keys(items: pl.DataFrame) -> pl.DataFrame:
    """Decode and redact the URLs like the logged ones, which they are compared with."""
    urls = items["indicator"].clone()
    rows = urls.str.contains(r'[%=@"]|[^ -~]').arg_true()
    urls.scatter(rows, pl.Series([redact_uri(url) for url in urls.gather(rows)], dtype=pl.String))
    return items.with_columns(urls).with_columns(key=normalize_urls(pl.col("indicator")))


def _add_network_keys(items: pl.DataFrame) -> pl.DataFrame:
    """Add `key`, `is_ipv6`, `host_bits`, and the `first` and `last` address (of IPv6, the upper 64 bits)."""
    octet = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
    is_plain_ipv4 = pl.col("indicator").str.contains(
        rf"^({octet}\.){{3}}{octet}(/(3[0-2]|[12]?\d))?$".replace(r"\d", "[0-9]")
    )
    plain = items.filter(is_plain_ipv4)
    cells = (
        plain["indicator"].str.replace("/", ".", literal=True).str.split_exact(".", 4).struct.unnest().cast(pl.UInt64)
    )
    *octets, prefix_lengths = (series.fill_null(32).to_numpy() for series in cells)
    host_bits = 32 - prefix_lengths
    prefixes = (octets[0] << 24 | octets[1] << 16 | octets[2] << 8 | octets[3]) >> host_bits
    schema = {"key": pl.String, "is_ipv6": pl.Boolean, "host_bits": pl.UInt64, "first": pl.UInt64, "last": pl.UInt64}
    plain = plain.with_columns(
        key="0 " + pl.Series(host_bits).cast(pl.String) + " " + pl.Series(prefixes).cast(pl.String),
        is_ipv6=False,
        host_bits=pl.Series(host_bits),
        first=pl.Series(prefixes << host_bits),
        last=pl.Series((prefixes + 1 << host_bits) - 1),
    )
    others = items.filter(~is_plain_ipv4)
    parsed = pl.DataFrame([*map(_parse_network, others["indicator"])], schema, orient="row")
    return pl.concat([plain, others.hstack(parsed)]).sort("line_number")


def _parse_network(text: str) -> tuple[Any, ...]:
    try:
        network = ip_network(text.replace("[", "").replace("]", ""), strict=False)
    except ValueError:
        return (None,) * 5
    is_ipv6, host_bits = network.version == 6, network.max_prefixlen - network.prefixlen
    first = int(network.network_address)
    last, shift = first + (1 << host_bits) - 1, 64 * is_ipv6
    return f"{is_ipv6:d} {host_bits} {first >> host_bits}", is_ipv6, host_bits, first >> shift, last >> shift
