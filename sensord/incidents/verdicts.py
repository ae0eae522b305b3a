"""The effects of scoped lessons: a benign one suppresses incidents, and any other renames them."""

from collections.abc import Iterator
from datetime import date
from ipaddress import ip_network

from msgspec.structs import replace

from sensord.capture.times import from_datetime
from sensord.config import Config, Suppression
from sensord.detect.metadata import Scope
from sensord.detect.model import Model
from sensord.incidents.alerts import SuppressionRules
from sensord.incidents.incident import Fact, Incident
from sensord.schema.families import BENIGN


def _unify_versions(src: str, dst: str) -> tuple[str, ...]:
    """Return `src` and `dst`, with an IPv4 one mapped if the other is IPv6, as is the `::` of an unknown host."""
    networks = [ip_network(text, strict=False) for text in (src, dst) if text]
    if len({network.version for network in networks}) < 2:
        return src, dst
    return tuple(
        f"::ffff:{each.network_address}/{each.prefixlen + 96}" if each.version == 4 else str(each) for each in networks
    )


def _list_rules(scope: Scope) -> Iterator[Suppression]:
    for pair in scope.get("pairs") or [scope]:
        src, dst = _unify_versions(pair.get("src", ""), pair.get("dst", ""))
        for family in [pair["family"]] if "family" in pair else scope.get("families", ()):
            yield Suppression(
                src,
                dst,
                pair.get("port"),
                family,
                domain=pair.get("domain", ""),
                signature_id=pair.get("signature_id"),
                note=pair.get("note", ""),
                reason=scope.get("reason", ""),
                expires=date.fromisoformat(scope["expires"]) if "expires" in scope else None,
            )


def check_rules(scope: Scope) -> None:
    """Raise ValueError if a rule of `scope` is invalid, for example because it matches all traffic."""
    list(_list_rules(scope))


def add_lesson_suppressions(config: Config, model: Model) -> Config:
    """Add a suppression for each host pair of each benign verdict in `model`."""
    taught = (rule for scope in model.metadata.scopes if BENIGN in scope["labels"] for rule in _list_rules(scope))
    return replace(config, suppress=(*config.suppress, *taught))


class VerdictLabels:
    """The labels of incidents that neither the flow model nor the memory can learn, such as those of signatures."""

    def __init__(self, model: Model) -> None:
        scopes = (scope for scope in reversed(model.metadata.scopes) if BENIGN not in scope["labels"])
        self._rules = [(scope, SuppressionRules([*_list_rules(scope)])) for scope in scopes]

    def label_incident(self, incident: Incident) -> Incident:
        """Return `incident` with the label of the newest verdict that covers it as its family."""
        if not self._rules:
            return incident
        terms = [incident.note, *(term for each in incident.reports for term in (each.signature_id, each.name))]
        domains = [each.value for each in incident.indicators if each.type == "domain"]
        subject = incident.src, incident.dst, incident.dst_port, incident.family, from_datetime(incident.last_seen)
        for scope, rules in self._rules:
            if rules.matches_rule(*subject, terms, domains):
                label = scope["labels"][0]
                evidence = [*incident.evidence, Fact(f"Labelled {label} by lesson {scope['id']}")]
                also = sorted({*incident.also, incident.family} - {label})
                return replace(incident, family=label, also=also, evidence=evidence)
        return incident
