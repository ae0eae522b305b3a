"""The host lists of an incident, and the selections of its packets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sensord.capture.records import SCTP, TCP, UDP
from sensord.incidents.incident import MAX_LISTED_HOSTS
from sensord.incidents.selection import Selection, remove_covered_selections
from sensord.incidents.snapshots import AggregateSnapshot

MAX_SELECTIONS = 2 * MAX_LISTED_HOSTS


class HostList(NamedTuple):
    addresses: list[str]  # at most MAX_LISTED_HOSTS
    host_count: int


def merge_hosts(primary: AggregateSnapshot, snapshots: Sequence[AggregateSnapshot]) -> tuple[HostList, HostList]:
    """Return the sources and the targets of all `snapshots`, starting with those of `primary`.

    An aggregate in the reverse direction adds only unlisted hosts, and none if it is a victim's responses.
    """
    sources, targets = dict.fromkeys(primary.src_hosts), dict.fromkeys(primary.dst_hosts)
    src_count, dst_count = primary.src_count, primary.dst_count
    for snapshot in (snapshot for snapshot in snapshots if snapshot is not primary):
        src_hosts, dst_hosts = snapshot.src_hosts, snapshot.dst_hosts
        if (
            snapshot.src in sources
            or snapshot.dst in targets
            or not (snapshot.src in targets or snapshot.dst in sources)
        ):
            src_count, dst_count = max(src_count, snapshot.src_count), max(dst_count, snapshot.dst_count)
        elif snapshot.is_response:
            continue
        else:
            listed_hosts = sources.keys() | targets.keys()
            src_hosts = [host for host in src_hosts if host not in listed_hosts]
            dst_hosts = [host for host in dst_hosts if host not in listed_hosts]
        sources |= dict.fromkeys(src_hosts)
        targets |= dict.fromkeys(dst_hosts)
    return (
        HostList([*sources][:MAX_LISTED_HOSTS], max(src_count, len(sources))),
        HostList([*targets][:MAX_LISTED_HOSTS], max(dst_count, len(targets))),
    )


def build_selections(snapshots: Sequence[AggregateSnapshot]) -> list[Selection]:
    """Return the narrowest selections that fit in MAX_SELECTIONS: by peer and port, by peer, or by aggregate."""
    for by_port in True, False:
        selections = remove_covered_selections(
            [selection for snapshot in snapshots for selection in _select_peers(snapshot, by_port)]
        )
        if len(selections) <= MAX_SELECTIONS:
            return selections
    return remove_covered_selections([*map(_select_aggregate, snapshots)])


def _select_peers(snapshot: AggregateSnapshot, by_port: bool) -> Iterator[Selection]:
    """A digest with evicted sources selects the listed ones: it has no single host that would bound its packets."""
    if not (snapshot.has_all_peers or (snapshot.is_digest and snapshot.peers)):
        yield _select_aggregate(snapshot)
        return
    common_host, common_count = (
        (snapshot.dst, snapshot.dst_count) if snapshot.peers_are_sources else (snapshot.src, snapshot.src_count)
    )
    for peer, ports in snapshot.peers.items():
        hosts = tuple(dict.fromkeys((common_host, peer))) if common_count == 1 else (peer,)
        if snapshot.protocol in (TCP, UDP, SCTP) and (len(ports) == 1 or (ports and by_port)):
            yield from (Selection(hosts, snapshot.protocol, port) for port in ports)
        else:
            yield Selection(hosts, snapshot.protocol, None)


def _select_aggregate(snapshot: AggregateSnapshot) -> Selection:
    ends = (snapshot.src, snapshot.src_count), (snapshot.dst, snapshot.dst_count)
    one_port = snapshot.protocol in (TCP, UDP, SCTP) and snapshot.port_count == 1
    hosts = tuple(dict.fromkeys(host for host, count in ends if count == 1))
    network = snapshot.peer_network if len(hosts) == 1 and not snapshot.is_digest else ""
    return Selection(hosts, snapshot.protocol, snapshot.dst_port if one_port else None, network)
