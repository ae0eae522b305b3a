"""Digests: the scans, guessing and web attacks that many outside sources aim at one service, as one incident.

A server is *exposed* to a group of families once MIN_SOURCE_COUNT outside sources have started on it, each at least
MIN_ONSET_INTERVAL after the previous one. Sources that start together, such as a scan's decoys, count once.
"""

import math
from collections import Counter

import msgspec

from sensord.capture.records import SECOND, TCP
from sensord.capture.times import from_datetime, to_datetime
from sensord.detect.findings import Count, Fact, Port, Time
from sensord.incidents.incident import MAX_LISTED_HOSTS, Incident
from sensord.incidents.peers import MAX_PUBLISH_INTERVAL
from sensord.incidents.selection import Selection, build_display_filter
from sensord.incidents.severity import LOWEST_SEVERITY
from sensord.schema.families import NOVEL, get_family
from sensord.util.text import format_count, format_duration

MIN_SOURCE_COUNT = 3
MIN_ONSET_INTERVAL = 30 * SECOND
DIGEST_IDLE_TIMEOUT = 24 * 3600 * SECOND
MAX_COUNTED_SOURCES = 2048  # in a digest; beyond this, the least active half is forgotten and may be counted again
_PROBE_LIKE_FAMILIES = ("syn_flood", "udp_flood", "icmp_flood", "amplification", NOVEL)
_SPARSE_LIMITS = {"dst_burst": 20, "packets_sent": 7}  # of an incident's typical flow, by feature
_TITLES = {
    "probe": "Background probes from the Internet",
    "brute_force": "Background password guessing from the Internet",
    "web_attack": "Background web attacks from the Internet",
}


def get_noise_category(family: str) -> str:
    """Return the category under which attacks of `family` are digested, or "" if they never are."""
    category = "probe" if get_family(family).group == "probe" else family
    return category if category in _TITLES else ""


def _get_incident_category(incident: Incident) -> str:
    """Return the category of `incident`. Sparse probes of many sources may be labelled as a flood or as novel."""
    if not incident.also and (category := get_noise_category(incident.family)):
        return category
    scaled = incident.behaviour.mean if incident.behaviour else {}
    is_sparse = all(scaled.get(name, math.inf) <= math.log2(1 + limit) for name, limit in _SPARSE_LIMITS.items())
    probe_families = _PROBE_LIKE_FAMILIES if is_sparse else ()
    category = "probe" if incident.family in probe_families else get_noise_category(incident.family)
    is_only_noise = all(get_noise_category(each) or each in (NOVEL, *probe_families) for each in incident.also)
    return category if is_only_noise else ""


def get_exposure_key(incident: Incident) -> str:
    """Return the key of the server that `incident` targets, or "" if it is never digested."""
    if incident.direction not in ("inbound", "external") or incident.title in _TITLES.values():
        return ""
    category = _get_incident_category(incident)
    server = "home" if (category, incident.direction) == ("probe", "inbound") else incident.dst
    return category and f"digest {category} {server}"


def get_digest_key(incident: Incident) -> str:
    """Return the key of the service that `incident` targets. Probes have no particular port."""
    return f"{get_exposure_key(incident)} {0 if _get_incident_category(incident) == 'probe' else incident.dst_port}"


class Exposure(msgspec.Struct, kw_only=True, eq=False, tag="exposure"):
    """The outside sources that have started one category of attack on one server."""

    key: str
    sources: list[str] = []  # at most MIN_SOURCE_COUNT
    onset_time: Time = 0  # of the last of `sources`
    expiry_time: Time = 0

    @property
    def is_exposed(self) -> bool:
        return len(self.sources) >= MIN_SOURCE_COUNT

    def add_source(self, src: str, now: int) -> None:
        self.expiry_time = now + DIGEST_IDLE_TIMEOUT
        if not self.is_exposed and src not in self.sources and now >= self.onset_time + MIN_ONSET_INTERVAL:
            self.sources.append(src)
            self.onset_time = now


class Digest(msgspec.Struct, kw_only=True, eq=False, tag="digest"):
    key: str
    id: str
    revision: Count = 0
    example: Incident  # the member with most flows
    first_seen: Time
    last_seen: Time
    flow_counts: dict[str, Count] = {}  # of each source's largest incident; the latest source is last
    targets: list[str] = []
    ports: list[Port] = []  # at most two
    forgotten_source_count: Count = 0
    forgotten_flow_count: Count = 0
    expiry_time: Time = 0
    publish_time: Time = 0
    has_unpublished_update: bool = False

    def add_member(self, incident: Incident, now: int) -> None:
        flow_count = max(incident.flows // max(incident.src_count, 1), 1)
        if flow_count >= self.flow_counts.get(self.example.src, 0) and get_noise_category(incident.family):
            self.example = msgspec.structs.replace(incident, behaviour=None, stages=[], selections=[], filter="")
        self.first_seen = min(self.first_seen, from_datetime(incident.first_seen))
        self.last_seen = max(self.last_seen, from_datetime(incident.last_seen))
        if incident.src not in self.flow_counts and _get_incident_category(incident) != "probe":
            # A plugin may block a new source, so it does not wait for the hourly revision.
            self.publish_time = min(self.publish_time, now + MAX_PUBLISH_INTERVAL)
        self.flow_counts[incident.src] = max(self.flow_counts.pop(incident.src, 0), flow_count)
        if len(self.targets) < MAX_LISTED_HOSTS:
            self.targets = [*dict.fromkeys([*self.targets, *incident.dst_hosts])][:MAX_LISTED_HOSTS]
        self.ports = [*dict.fromkeys([*self.ports, incident.dst_port or 0, *[0] * (incident.port_count > 1)])][:2]
        self.expiry_time, self.has_unpublished_update = now + DIGEST_IDLE_TIMEOUT, True
        if len(self.flow_counts) > MAX_COUNTED_SOURCES:
            for src, flow_count in Counter(self.flow_counts).most_common()[MAX_COUNTED_SOURCES // 2 :]:
                del self.flow_counts[src]
                self.forgotten_source_count += 1
                self.forgotten_flow_count += flow_count

    def build_incident(self) -> Incident:
        """Return the digest as an incident, without its id, revision and state. It selects its listed sources."""
        example, category = self.example, get_noise_category(self.example.family)
        family = example.family if category else "port_scan"
        busiest = [src for src, _ in Counter(self.flow_counts).most_common(MAX_LISTED_HOSTS)]
        latest = [*self.flow_counts][: -MAX_LISTED_HOSTS // 2 : -1]
        sources = [*dict.fromkeys([example.src, *latest, *busiest])][:MAX_LISTED_HOSTS]
        src_count = len(self.flow_counts) + self.forgotten_source_count
        flow_count = sum(self.flow_counts.values()) + self.forgotten_flow_count
        port = example.dst_port if len(self.ports) == 1 and example.proto == "tcp" else None
        common_hosts = (example.dst,) if len(self.targets) == 1 else ()
        selections = [Selection((*common_hosts, src), TCP if port else None, port) for src in sources]
        duration = format_duration((self.last_seen - self.first_seen) / SECOND)
        summary = f"{format_count(src_count, 'source')} in {duration}; none is known to have succeeded"
        return msgspec.structs.replace(
            example,
            family=family,
            technique=get_family(family).technique,
            title=_TITLES[category or "probe"],
            also=[],
            group="",
            behaviour=None,
            stages=[],
            severity=LOWEST_SEVERITY,
            first_seen=to_datetime(self.first_seen),
            last_seen=to_datetime(self.last_seen),
            src_count=src_count,
            src_hosts=sources,
            dst_count=max(len(self.targets), example.dst_count),
            dst_hosts=[*dict.fromkeys([example.dst, *self.targets])][:MAX_LISTED_HOSTS],
            port_count=max(len(self.ports), example.port_count) if example.port_count else 0,
            flows=flow_count,
            alerts=flow_count,
            evidence=[Fact(summary), Fact(f"The most active is {example.src}: {example.evidence[0].text}")],
            filter=build_display_filter(selections, self.first_seen, self.last_seen),
            selections=selections,
        )
