"""Select the indicators of incidents that are safe to block."""

from collections.abc import Collection, Iterable
from datetime import datetime
from functools import cache
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import NamedTuple

import numpy as np

from sensord.capture.addresses import to_halves
from sensord.capture.records import ADDRESS
from sensord.channels.popularity import load_popularity_tables, read_warning_list
from sensord.hunting.popularity import match_shared_names
from sensord.identity.indicators import VICTIM_TACTICS
from sensord.identity.observations import find_home_addresses
from sensord.identity.store import normalize_server_name
from sensord.incidents.incident import Incident, Indicator
from sensord.incidents.scopes import build_networks
from sensord.schema.families import get_family

_FINGERPRINT_TYPES = "ja3", "ja4"
TYPES = "domain", "ip", "url", "sha256", "certificate", *_FINGERPRINT_TYPES
_SHARED_NETWORK_LISTS = "cloudflare", "fastly"
_PUBLIC_RESOLVERS = "8.8.8.0/24", "8.8.4.0/24", "1.1.1.0/24", "1.0.0.0/24", "9.9.9.0/24", "2001:4860:4860::/48"


class ExportedIndicator(NamedTuple):
    type: str  # one of TYPES
    value: str
    incident: str  # the id of the highest-ranked incident that has it
    title: str  # this and the next two are that incident's
    first_seen: datetime
    last_seen: datetime
    exclusion: str  # why it must not be blocked; empty if it may be


def collect_indicators(
    incidents: Iterable[Incident], shared_values: Collection[str], *, include_fingerprints: bool = False
) -> list[ExportedIndicator]:
    """Return the distinct indicators of the ranked `incidents`, by type. `shared_values` is as in `Views`."""
    indicators: dict[Indicator, ExportedIndicator] = {}
    for incident in incidents:
        is_server_victim = get_family(incident.note or incident.family).tactic in VICTIM_TACTICS
        for each in incident.indicators:
            if each not in indicators and each.type in TYPES:
                if each.type == "url" and is_server_victim:
                    exclusion = "the victim's own URL"
                elif each.value in shared_values:
                    exclusion = "also seen with a popular service"
                elif each.type in _FINGERPRINT_TYPES and not include_fingerprints:
                    exclusion = "the fingerprint of a TLS library, which benign programs may use"
                else:
                    exclusion = _check_value(each)
                origin = incident.id, incident.title, incident.first_seen, incident.last_seen
                indicators[each] = ExportedIndicator(each.type, each.value, *origin, exclusion)
    return sorted(indicators.values(), key=lambda each: TYPES.index(each.type))


def _check_value(indicator: Indicator) -> str:
    """Return why `indicator` must not be blocked, or else an empty string."""
    if indicator.type not in ("ip", "domain", "url"):
        return ""
    host = indicator.value
    if indicator.type == "url":
        host = host.split("://", 1)[-1].partition("/")[0].rpartition("@")[2]
        host = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        address = ip_address(host)
    except ValueError:
        name = normalize_server_name(host)
        if "." not in name:
            return "not a public name"
        return "a popular or shared domain" if match_shared_names([name])[0] else ""
    if indicator.type == "url":
        return ""
    if find_home_addresses(build_networks([]), np.array([to_halves(host)], ADDRESS))[0] or address.is_multicast:
        return "not a public address"
    is_vendor = address.version == 4 and load_popularity_tables().vendor_bounds.searchsorted(int(address), "right") % 2
    return "a shared address" if is_vendor or any(address in each for each in _load_shared_networks()) else ""


@cache
def _load_shared_networks() -> list[IPv4Network | IPv6Network]:
    entries = (entry for name in _SHARED_NETWORK_LISTS for entry in read_warning_list(name))
    return [ip_network(entry, strict=False) for entry in (*_PUBLIC_RESOLVERS, *entries)]
