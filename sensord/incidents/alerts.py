"""Alerts from signatures, Zeek scripts and plugins, and their conversion to and from incidents."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np

from sensord.capture.address_text import parse_halves
from sensord.capture.records import ADDRESS
from sensord.capture.times import from_datetime, to_datetime
from sensord.config import Suppression
from sensord.incidents import scopes
from sensord.incidents.explanation import DIRECTIONS
from sensord.incidents.identity import Identity, compute_incident_id
from sensord.incidents.incident import MAX_INDICATORS_PER_TYPE, Fact, Incident, Indicator
from sensord.incidents.selection import Selection, build_display_filter
from sensord.jit import Array, kernel
from sensord.schema.families import FAMILIES, NOVEL, get_family, normalize_family


class Alert(msgspec.Struct, kw_only=True, gc=False):
    """One alert, or several of one kind between the same hosts. Its text is printable and its addresses valid."""

    tool: str
    name: str
    signature_id: int | None = None
    message: str = ""
    family: str = NOVEL
    severity: int = 3
    first_seen: int  # in microseconds
    last_seen: int
    count: int = 1
    src: str = ""  # empty if unknown
    dst: str = ""
    src_port: int | None = None
    dst_port: int | None = None
    proto: str = ""
    community_id: str = ""
    uid: str = ""
    indicators: tuple[Indicator, ...] = ()
    other_pairs: tuple[tuple[str, str], ...] = ()  # further (src, dst) pairs of an incident found in a conn.log

    @property
    def kind(self) -> tuple[str, str]:
        return self.tool, self.name

    def merge_alert(self, other: Alert) -> None:
        self.first_seen, self.last_seen = min(self.first_seen, other.first_seen), max(self.last_seen, other.last_seen)
        self.count += other.count
        self.other_pairs = other.other_pairs or self.other_pairs
        if other.indicators and len(self.indicators) < MAX_INDICATORS_PER_TYPE:
            self.indicators = tuple(dict.fromkeys((*self.indicators, *other.indicators)))


class HomeNetworks:
    """`address in home_networks` is true if the address is private or in a configured network."""

    def __init__(self, networks: Sequence[str]) -> None:
        self.networks = scopes.build_networks(networks)
        self.contains_addresses(np.zeros(1, ADDRESS))  # compile now, not in a plugin's handler

    def __contains__(self, address: str) -> bool:
        return bool(address) and bool(self.contains_addresses(np.array([parse_halves(address)], ADDRESS))[0])

    def contains_addresses(self, addresses: np.ndarray) -> np.ndarray:
        """Return bool [n] for `addresses` (ADDRESS [n])."""
        is_home = np.empty(len(addresses), np.bool_)
        _match_home_networks(self.networks, np.ascontiguousarray(addresses), is_home)
        return is_home


@kernel
def _match_home_networks(networks: Array, addresses: Array, is_home: Array) -> None:
    """Test each of `addresses` (ADDRESS [n]) against `networks` (NETWORK [m]), and fill `is_home` (bool [n])."""
    for index in range(len(addresses)):
        is_home[index] = scopes.is_home(networks, addresses[index])


type Term = str | int | None  # a note or a signature id


class SuppressionRules:
    """The configured suppressions, applied to findings, to notices and to alerts of other tools."""

    def __init__(self, suppressions: Sequence[Suppression]) -> None:
        self._families = [*dict.fromkeys([*FAMILIES, *(normalize_family(rule.family) for rule in suppressions)])]
        self._suppressions, self._rules = suppressions, scopes.build_host_rules(suppressions, self._families)
        self._rule_indices: dict[Term, list[int]] = {}  # by one of the rule's terms
        for index, rule in enumerate(suppressions):
            if term := _normalize_domain(rule.domain) or rule.signature_id or rule.note:
                self._rule_indices.setdefault(term, []).append(index)
        _is_suppressed(self._rules[:0], np.zeros(2, ADDRESS), 0, 0, 0, False)  # compile now, not in a plugin's handler

    @property
    def match_counts(self) -> list[int]:
        return self._rules["matches"].tolist()

    def is_suppressed(self, alert: Alert) -> bool:
        if not self._suppressions:
            return False
        domains = (each.value for each in alert.indicators if each.type == "domain")
        terms = alert.signature_id, alert.name
        return self.matches_rule(alert.src, alert.dst, alert.dst_port, alert.family, alert.last_seen, terms, domains)

    def matches_rule(
        self, src: str, dst: str, port: int | None, family: str, time: int, terms: Iterable[Term], names: Iterable[str]
    ) -> bool:
        """Return whether a rule covers an alert at `time` (microseconds) about a server with the domain `names`."""
        if not len(self._rules):
            return False
        hosts, family = np.array([parse_halves(host or "::") for host in (src, dst)], ADDRESS), normalize_family(family)
        label = self._families.index(family) if family in self._families else scopes.ANY
        subject = hosts, scopes.ANY if port is None else port, label, time
        return _is_suppressed(self._rules, *subject, False) or any(
            _is_suppressed(self._rules[index : index + 1], *subject, True) for index in self._find_rules(terms, names)
        )

    def _find_rules(self, terms: Iterable[Term], names: Iterable[str]) -> Iterator[int]:
        """Yield the index of each rule that has a domain, signature id or note, if all of those match."""
        if not self._rule_indices:
            return
        split_names = (_normalize_domain(name).split(".") for name in names)
        domains = {"", *(".".join(labels[start:]) for labels in split_names for start in range(len(labels)))}
        terms = {"", None, *terms}
        for index in sorted(index for term in terms | domains for index in self._rule_indices.get(term, ())):
            rule = self._suppressions[index]
            if _normalize_domain(rule.domain) in domains and rule.signature_id in terms and rule.note in terms:
                yield index


def _normalize_domain(name: str) -> str:
    return name.lower().strip("*.")


@kernel
def _is_suppressed(rules: Array, hosts: Array, port: int, label: int, time: int, terms_match: bool) -> bool:
    """Match `hosts` (ADDRESS [2]: source, target), `port`, `label` and `time` against `rules` (RULE [n])."""
    return scopes.is_suppressed(rules, hosts[0], hosts[1], port, label, time, terms_match)


def convert_to_alert(incident: Incident) -> Alert:
    """Convert an incident that was detected in a conn.log to an alert of the tool `conn.log`."""
    return Alert(
        tool="conn.log",
        name=incident.title,
        message=incident.evidence[0].text,
        family=incident.family,
        severity=incident.severity,
        first_seen=from_datetime(incident.first_seen),
        last_seen=from_datetime(incident.last_seen),
        src=incident.src,
        dst=incident.dst,
        src_port=incident.src_port,
        dst_port=incident.dst_port,
        proto=incident.proto,
        community_id=next(iter(incident.community_ids), ""),
        other_pairs=list_other_pairs(incident),
    )


def list_other_pairs(incident: Incident) -> tuple[tuple[str, str], ...]:
    """Pair each further source with `incident.dst`, and `incident.src` with each further target."""
    return (
        *((src, incident.dst) for src in incident.src_hosts if src != incident.src),
        *((incident.src, dst) for dst in incident.dst_hosts if dst != incident.dst),
    )


def convert_to_incident(alert: Alert, home: HomeNetworks, salt: str = "", is_closed: bool = False) -> Incident:
    """Return the first revision of an incident for `alert`. Its score is 1, since a rule match is binary."""
    origin = f"{alert.kind} {alert.src} {alert.src_port} {alert.dst} {alert.dst_port} {alert.first_seen} {salt}"
    selections = [Selection(tuple(dict.fromkeys(filter(None, (alert.src, alert.dst)))), None, None)]
    incident = Incident(
        id="",
        revision=0,
        state="",
        family=alert.family,
        title=alert.name,
        also=[],
        severity=alert.severity,
        score=1.0,
        technique=get_family(alert.family).technique,
        first_seen=to_datetime(alert.first_seen),
        last_seen=to_datetime(alert.last_seen),
        direction=DIRECTIONS[alert.src in home, alert.dst in home] if alert.src and alert.dst else "unknown",
        src=alert.src,
        src_count=int(bool(alert.src)),
        src_port=alert.src_port,
        dst=alert.dst,
        dst_count=int(bool(alert.dst)),
        dst_port=alert.dst_port,
        port_count=int(alert.dst_port is not None),
        proto=alert.proto,
        flows=int(bool(alert.src and alert.dst)),
        alerts=alert.count,
        connection_id=0,
        uid=alert.uid,
        community_ids=[alert.community_id] if alert.community_id else [],
        evidence=[Fact(alert.message)] if alert.message else [],
        filter=build_display_filter(selections, alert.first_seen, alert.last_seen),
        selections=selections,
        model="",
        tools=(alert.tool,),
    )
    return Identity(compute_incident_id(origin)).issue_revision(incident, is_closed)
