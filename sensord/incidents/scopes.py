"""Networks and suppression rules as arrays that kernels can match."""

from collections.abc import Sequence
from datetime import date
from ipaddress import ip_network

import numpy as np

from sensord.capture.addresses import is_private, to_halves
from sensord.capture.records import ADDRESS, SECOND
from sensord.config import Suppression
from sensord.jit import Array, Record, jit_helper
from sensord.schema.families import get_family, normalize_family

ANY = -1
NETWORK = np.dtype([("base", ADDRESS), ("mask", ADDRESS)])
RULE = np.dtype(
    [
        ("src", NETWORK),
        ("dst", NETWORK),
        *((name, "i8") for name in ("port", "label", "expiry", "has_terms", "matches")),
    ]
)


def _parse_network(text: str) -> tuple[tuple[int, int], tuple[int, int]]:
    network = ip_network(text or "::/0", strict=False)
    mask = ip_network(f"::/{network.prefixlen + 96 * (network.version == 4)}").netmask
    return to_halves(str(network.network_address)), to_halves(str(mask))


def build_networks(texts: Sequence[str]) -> np.ndarray:
    return np.array([_parse_network(text) for text in texts], NETWORK)


def build_suppression_rules(suppressions: Sequence[Suppression], labels: Sequence[str]) -> np.ndarray:
    """Return RULE [len(suppressions)] for flows. A rule for a family that is not in `labels` matches nothing.

    A flow has no domain or note, and its signature id is that of its label.
    """
    rules = build_host_rules(suppressions, labels)
    label_indices = {get_family(name).signature_id: index for index, name in enumerate(labels)}
    for rule, suppression in zip(rules, suppressions, strict=True):
        label = label_indices.get(suppression.signature_id or 0)
        if label is not None and rule["label"] in (ANY, label):
            rule["label"], rule["has_terms"] = label, bool(suppression.domain or suppression.note)
    return rules


def build_host_rules(suppressions: Sequence[Suppression], labels: Sequence[str]) -> np.ndarray:
    """Return RULE [len(suppressions)], in which `has_terms` marks a rule with a domain, signature id or note."""
    label_indices = {normalize_family(name): index for index, name in enumerate(labels)}
    rows = [
        (
            _parse_network(each.src),
            _parse_network(each.dst),
            ANY if each.port is None else each.port,
            label_indices.get(normalize_family(each.family), len(labels)) if each.family else ANY,
            ((each.expires or date.max) - date(1970, 1, 1)).days * 86_400 * SECOND,
            bool(each.domain or each.signature_id or each.note),
            0,
        )
        for each in suppressions
    ]
    return np.array(rows, RULE)


@jit_helper(forceinline=True)
def contains_address(network: Record, address: Record) -> bool:
    return address.high & network.mask.high == network.base.high and address.low & network.mask.low == network.base.low


@jit_helper
def is_home(home_networks: Array, address: Record) -> bool:
    for network in home_networks:
        if contains_address(network, address):
            return True
    return is_private(address)


@jit_helper
def is_suppressed(rules: Array, src: Record, dst: Record, port: int, label: int, time: int, terms_match: bool) -> bool:
    """Count a match for the first of `rules` (RULE [n]) that applies. One with `has_terms` needs `terms_match`."""
    for rule in rules:
        if (
            rule.label in (ANY, label)
            and rule.port in (ANY, port)
            and time < rule.expiry
            and (terms_match or not rule.has_terms)
            and contains_address(rule.src, src)
            and contains_address(rule.dst, dst)
        ):
            rule.matches += 1
            return True
    return False
