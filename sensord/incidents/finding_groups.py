"""The findings of one incident, and the incident record that is built from them."""

from collections.abc import Iterator, Sequence
from itertools import chain

import msgspec

from sensord.capture.records import ICMP, ICMP6, SCTP, SECOND, TCP, UDP
from sensord.capture.times import to_datetime
from sensord.detect.findings import Count, Finding, Time
from sensord.incidents.aggregate_records import MAX_SAMPLES
from sensord.incidents.alerts import HomeNetworks
from sensord.incidents.digests import get_noise_category
from sensord.incidents.explanation import DIRECTIONS
from sensord.incidents.flow_merging import MAX_FACTS, merge_incidents
from sensord.incidents.hosts import MAX_SELECTIONS
from sensord.incidents.incident import MAX_INDICATORS_PER_TYPE, MAX_LISTED_HOSTS, Endpoints, Incident, Indicator, Stage
from sensord.incidents.selection import PROTOCOL_NAMES, Selection, build_display_filter, remove_covered_selections
from sensord.incidents.severity import LOWEST_SEVERITY, compute_severity
from sensord.schema.families import FAMILIES, get_family

INFECTION = "botnet_c2"
INFECTION_IDLE_TIMEOUT = 24 * 3600 * SECOND
MAX_FINDINGS, MAX_PATTERNS = 32, 8  # in an incident


class FindingGroup(msgspec.Struct, kw_only=True, eq=False, tag="group"):
    """The latest version of each finding of one host and group of families. The daemon stores it as it is."""

    key: str
    id: str = ""  # empty until it is published
    revision: Count = 0
    findings: list[Finding] = []
    flow_incident: Incident | None = None  # the last revision of the flow model's incident that was merged
    expiry_time: Time = 0  # this and the next are network times
    publish_time: Time = 0  # the earliest time at which a new host or stage may cause a revision
    publish_interval: Time = 0
    published_rank: tuple[int, str] = (0, "")  # `compute_rank` at the last revision
    published_flow_count: Count = 0
    has_unpublished_stage: bool = False  # or host
    has_unpublished_update: bool = False

    def add_finding(self, finding: Finding) -> bool:
        """Add or replace `finding`. Return False if the group was full, so that its weakest finding was dropped."""
        self.has_unpublished_update = True
        for index, other in enumerate(self.findings):
            if (other.src, other.key) == (finding.src, finding.key):
                if other.family == INFECTION and not other.is_supporting:  # a beacon that uploads stays an infection
                    finding = msgspec.structs.replace(finding, family=INFECTION)
                self.has_unpublished_stage |= not {*list_targets(finding)} <= {*list_targets(other)}
                self.findings[index] = finding
                return True
        self.findings.append(finding)
        if len(self.findings) <= MAX_FINDINGS:
            self.has_unpublished_stage = True
            return True
        weakest = max(self.findings, key=rank_finding)
        self.findings.remove(weakest)
        self.has_unpublished_stage |= weakest is not finding
        return False

    @property
    def has_open_flow_incident(self) -> bool:
        return self.flow_incident is not None and self.flow_incident.state != "closed"

    @property
    def is_successful(self) -> bool:
        return any(finding.is_successful for finding in self.findings)

    @property
    def flow_count(self) -> int:
        return sum(finding.flow_count for finding in self.findings)

    def compute_rank(self, home: HomeNetworks) -> tuple[int, str]:
        """Return the severity and the family that the findings give."""
        findings = [finding for finding in self.findings if not finding.is_supporting]
        severity = min((_compute_severity(finding, home) for finding in findings), default=LOWEST_SEVERITY)
        primary = min(findings, key=rank_finding, default=None)
        return severity, (primary.label or primary.family) if primary else ""


def get_category(family: str) -> str:
    """Return the name of the families that share an incident on one host."""
    return "infection" if is_infection(family) else get_noise_category(family) or family


def is_infection(family: str) -> bool:
    return get_family(family).group == get_family(INFECTION).group


def rank_finding(finding: Finding) -> tuple[bool, bool, bool, bool, float, int, int]:
    """Return a key that sorts the finding that best represents an incident first."""
    return (
        finding.is_supporting,
        not finding.label,
        finding.family != INFECTION,
        not finding.is_successful,
        -round(finding.confidence, 2),
        -finding.flow_count,
        finding.first_seen,
    )


def list_targets(finding: Finding) -> list[str]:
    return [*dict.fromkeys(filter(None, (finding.dst, *finding.dst_hosts)))]


def _compute_severity(finding: Finding, home: HomeNetworks) -> int:
    if finding.severity:
        return finding.severity
    return compute_severity(get_family(finding.family), finding.confidence, finding.src in home, finding.is_successful)


def _select_packets(finding: Finding, by_target: bool = True) -> list[Selection]:
    has_port = finding.protocol in (TCP, UDP, SCTP) and finding.port_count == 1
    port, targets = finding.dst_port if has_port else None, list_targets(finding)
    if finding.selected_hosts:
        return [Selection(hosts, finding.protocol, port) for hosts in finding.selected_hosts]
    if not targets or len(targets) < finding.dst_count or not (by_target or len(targets) == 1):
        return [Selection((finding.src,), finding.protocol, port)]
    return [Selection(tuple(dict.fromkeys((finding.src, target))), finding.protocol, port) for target in targets]


def _select_all_packets(findings: Sequence[Finding]) -> list[Selection]:
    selections = [selection for finding in findings for selection in _select_packets(finding)]
    if len(selections) > MAX_SELECTIONS:
        selections = [selection for finding in findings for selection in _select_packets(finding, by_target=False)]
    return remove_covered_selections(selections)


def _build_stage(finding: Finding) -> Stage:
    selections = _select_packets(finding, by_target=finding.dst_count <= MAX_SAMPLES)
    return Stage(
        time=to_datetime(finding.first_seen),
        last_seen=to_datetime(finding.last_seen),
        name=finding.stage,
        text=finding.evidence[0].text,
        server=finding.server_name or finding.dst,
        filter=build_display_filter(selections, finding.first_seen, finding.last_seen),
        selections=selections,
    )


def _list_indicators(findings: Sequence[Finding]) -> Iterator[Indicator]:
    values_by_type: dict[str, dict[str, None]] = {}
    for indicator_type, value in chain.from_iterable(finding.indicators for finding in findings):
        values_by_type.setdefault(indicator_type, {})[value] = None
    for indicator_type, values in values_by_type.items():
        yield from (Indicator(indicator_type, value) for value in [*values][:MAX_INDICATORS_PER_TYPE])


def build_incident(group: FindingGroup, home: HomeNetworks, model_version: str) -> Incident:
    """Return the incident of `group`, without its id, revision and state."""
    if not group.flow_incident:
        return _convert_findings(group, home, model_version)
    if not group.findings:
        return group.flow_incident
    # A finding on DNS or ICMP may describe the tunnel that the flow model has named more precisely.
    names_infection = any(
        each.family == INFECTION and not (each.is_supporting or each.dst_port == 53 or each.protocol in (ICMP, ICMP6))
        for each in group.findings
    )
    incident = _convert_findings(group, home, model_version)
    # The flow model's incident may have changed its family since it was merged.
    families = {get_category(each.family) for each in (incident, group.flow_incident)}
    is_taught = group.flow_incident.family not in FAMILIES
    return merge_incidents(group.flow_incident, incident, is_taught or (len(families) == 1 and not names_infection))


def _convert_findings(group: FindingGroup, home: HomeNetworks, model_version: str) -> Incident:
    findings = sorted(group.findings, key=rank_finding)
    primary, family = findings[0], get_family(findings[0].family)
    first, last = min(finding.first_seen for finding in findings), max(finding.last_seen for finding in findings)
    targets = [*dict.fromkeys(chain.from_iterable(map(list_targets, findings)))]
    selections = _select_all_packets(findings)
    ports = {finding.dst_port for finding in findings} - {None}
    facts = [*primary.evidence[: MAX_FACTS // 2], *(finding.evidence[0] for finding in findings), *primary.evidence]
    families = {name for finding in findings for name in (finding.family, finding.label)}
    connection = None
    if primary.connection_id and primary.src_port is not None and primary.dst_port is not None:
        connection = Endpoints(primary.src, primary.src_port, primary.dst, primary.dst_port)
    return Incident(
        id="",
        revision=0,
        state="",
        family=primary.label or primary.family,
        title=primary.label or primary.title or family.title,
        also=sorted(families - {"", primary.label or primary.family}),
        severity=group.compute_rank(home)[0],
        score=round(max((finding.confidence for finding in findings if not finding.is_supporting), default=0), 4),
        technique=family.technique,
        first_seen=to_datetime(first),
        last_seen=to_datetime(last),
        direction=DIRECTIONS[primary.src in home, primary.dst in home] if primary.dst else "unknown",
        src=primary.src,
        src_count=1,
        src_port=primary.src_port,
        dst=primary.dst,
        dst_count=max(len(targets), *(finding.dst_count for finding in findings)) if targets else 0,
        dst_hosts=targets[:MAX_LISTED_HOSTS],
        dst_port=primary.dst_port,
        port_count=max(len(ports), *(finding.port_count for finding in findings)) if ports else 0,
        proto="" if primary.protocol is None else PROTOCOL_NAMES.get(primary.protocol, str(primary.protocol)),
        flows=group.flow_count,
        alerts=max(group.flow_count, len(findings)),
        connection_id=primary.connection_id,
        connection=connection,
        community_ids=[*dict.fromkeys(chain.from_iterable(each.community_ids for each in findings))][:MAX_SAMPLES],
        evidence=[*dict.fromkeys(facts)][:MAX_FACTS],
        filter=build_display_filter(selections, first, last),
        selections=selections,
        model=model_version,
        stages=[*map(_build_stage, sorted(findings, key=lambda finding: (finding.first_seen, finding.key)))],
        indicators=[*_list_indicators(findings)],
        group=primary.group,
        patterns=[finding.pattern for finding in findings if finding.pattern][:MAX_PATTERNS],
    )
