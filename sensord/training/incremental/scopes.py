"""The scope of a verdict: the hosts, services, domains and signatures of an incident."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cache
from ipaddress import ip_network

import msgspec
lazy from publicsuffixlist import PublicSuffixList

from sensord.config import Suppression
from sensord.detect.metadata import HostPair, Scope
from sensord.errors import SensordError
from sensord.incidents.incident import MAX_LISTED_HOSTS, Incident, Stage
from sensord.schema.families import get_family

_UNKNOWN_HOST = "::"  # what suppressions compare for an alert without `src` or `dst`
_MAX_ADDRESSES_PER_TARGET = 16  # in a scanned network that a lesson covers as a whole


@dataclass(frozen=True)
class VerdictTerms:
    """What the analyst adds to a verdict. `domain` and `signature_id` replace the targets of its incident."""

    domain: str = ""
    signature_id: int | None = None
    reason: str = ""
    expires: date | None = None

    def __post_init__(self) -> None:
        terms = {"domain": self.domain, "signature_id": self.signature_id, "reason": self.reason, "port": 0}
        try:
            msgspec.convert(terms, Suppression)
        except msgspec.ValidationError as error:
            raise SensordError(str(error).replace("`$.", "`")) from None

    def to_pair(self) -> HostPair:
        pair = HostPair(domain=self.domain) if self.domain else HostPair()
        return pair | HostPair(signature_id=self.signature_id) if self.signature_id else pair

    def annotate_scope(self, scope: Scope) -> Scope:
        scope = scope | Scope(reason=self.reason) if self.reason else scope
        return scope | Scope(expires=self.expires.isoformat()) if self.expires else scope


def build_scope(incident: Incident | None, terms: VerdictTerms) -> Scope:
    """Return the scope of a verdict on `incident`, or without one, on every host."""
    if pair := terms.to_pair():
        sources = _list_covered_hosts(incident, "src", incident.src_hosts, incident.src_count) if incident else []
        pairs = [pair | HostPair(src=src, family="") for src in sources] or [pair | HostPair(family="")]
        return terms.annotate_scope({"pairs": pairs})
    if not incident:
        raise SensordError("a verdict needs an incident, --domain or --signature-id")
    families, pairs = list_families(incident), list_covered_pairs(incident)
    if len(pairs) == 1:
        return terms.annotate_scope({"families": families, **pairs[0]})
    return terms.annotate_scope({"families": families, "pairs": pairs})


def list_families(incident: Incident) -> list[str]:
    families = incident.behaviour.labels if incident.behaviour else [incident.family]
    return sorted({*families, incident.family, *incident.also}) if incident.stages else families


def list_alert_types(incident: Incident) -> list[HostPair]:
    """Return a term for each signature and note of `incident`."""
    reports = [each for each in incident.reports if each.tool != "conn.log"]
    terms = [HostPair(signature_id=each.signature_id) for each in reports if each.signature_id]
    notes = filter(None, [incident.note, *(each.name for each in reports if not each.signature_id)])
    return [term | HostPair(family="") for term in (*terms, *(HostPair(note=note) for note in notes))]


def list_covered_pairs(incident: Incident) -> list[HostPair]:
    """Return the host pairs of `incident`, each with its ports and with each type of alert that it has."""
    if incident.src_count > 1 and incident.dst_count > 1:
        raise SensordError(f"incident {incident.id} has many hosts on both sides; suppress it in the configuration")
    if not (incident.src or incident.dst):
        raise SensordError(f"incident {incident.id} has no hosts, so a benign lesson would apply to every host")
    alert_types = list_alert_types(incident)
    if incident.patterns and not incident.behaviour:
        pairs = [pair for stage in incident.stages for pair in _list_channel_pairs(incident, stage)]
        return [*pairs, *(pair | term for pair in _list_host_pairs(incident) for term in alert_types)]
    is_own = not incident.note and bool({"sensord", "conn.log"} & {*incident.tools})
    terms = [HostPair(), *alert_types] if is_own or not alert_types else alert_types
    return [pair | term for pair in _list_host_pairs(incident) for term in terms]


def _list_host_pairs(incident: Incident) -> Iterator[HostPair]:
    for src in _list_covered_hosts(incident, "src", incident.src_hosts, incident.src_count):
        for dst in _list_covered_hosts(incident, "dst", incident.dst_hosts, incident.dst_count):
            for port in _list_covered_ports(incident, src, dst):
                yield HostPair(src=src, dst=dst) if port is None else HostPair(src=src, dst=dst, port=port)


@cache
def _load_suffix_list() -> PublicSuffixList:
    return PublicSuffixList(accept_unknown=False)


def _list_channel_pairs(incident: Incident, stage: Stage) -> Iterator[HostPair]:
    """Identify a named server by its registered domain: its address may change, or be that of a proxy."""
    domain = stage.server.isascii() and _load_suffix_list().privatesuffix(stage.server)
    for selection in stage.selections[:1] if domain else stage.selections:
        pair = HostPair(src=incident.src, port=selection.port)
        if domain:
            yield pair | VerdictTerms(domain).to_pair()
        else:
            yield from (pair | HostPair(dst=dst) for dst in selection.hosts[1:] or incident.dst_hosts)


def _list_covered_hosts(incident: Incident, side: str, hosts: list[str], host_count: int) -> list[str]:
    """Return the addresses or the network that a lesson covers on `side`, which is "src" or "dst"."""
    if len(hosts) >= host_count:
        return sorted(hosts) or [_UNKNOWN_HOST]
    if side == "dst" and get_family(incident.family).group == "probe":
        networks = [ip_network(each.network) for each in incident.selections if each.network]
        dense_networks = {
            str(each) for each in networks if each.num_addresses <= _MAX_ADDRESSES_PER_TARGET * host_count
        }
        if dense_networks:
            return sorted(dense_networks)
    alternative = ", or analyse the captures again" if len(hosts) < MAX_LISTED_HOSTS else ""
    raise SensordError(
        f"incident {incident.id} lists {len(hosts):,} of its {host_count:,} `{side}` hosts, so a benign lesson cannot "
        f"be restricted to them; add a `[[suppress]]` rule to the configuration{alternative}"
    )


def _list_covered_ports(incident: Incident, src: str, dst: str) -> list[int | None]:
    """Return the target ports between `src` and `dst`, or [None] for all ports."""
    if incident.family == "port_scan" and incident.port_count > 1:
        return [None]
    ports = {each.port for each in incident.selections if {*each.hosts} <= {src, dst}}
    if (incident.behaviour or incident.stages) and ports and None not in ports:
        return [*sorted(port for port in ports if port is not None)]
    return [incident.dst_port if incident.port_count == 1 else None]
