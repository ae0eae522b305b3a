"""Which packets are an incident's, and the Wireshark display filter that says so. `matching.py` finds the same ones.

As in Wireshark, a term holds if any header of a packet meets it: one inside a tunnel, or one that an ICMP error
quotes. Only a datagram's first fragment has ports, so fragments are taken whatever their port.
"""

from collections.abc import Hashable, Sequence

import msgspec

from sensord.capture.records import ARP, ICMP, ICMP6, SCTP, SECOND, TCP, UDP

PROTOCOL_NAMES = {TCP: "tcp", UDP: "udp", ICMP: "icmp", ICMP6: "icmpv6", SCTP: "sctp", ARP: "arp"}


class Selection(msgspec.Struct, frozen=True, omit_defaults=True):
    """A packet predicate. An empty field matches every packet."""

    hosts: tuple[str, ...]  # at most two; each must be one end of the packet
    protocol: int | None
    port: int | None  # at either end
    network: str = ""  # if set, each end of the packet must be in it or be one of `hosts`

    def covers(self, other: Selection) -> bool:
        same_service = self.protocol in (None, other.protocol) and self.port in (None, other.port)
        return same_service and self.network in ("", other.network) and set(self.hosts) <= set(other.hosts)


def remove_covered_selections(selections: Sequence[Selection]) -> list[Selection]:
    """Return `selections` without those that another covers."""
    if len(selections) == 1:
        return [*selections]
    by_hosts: dict[frozenset[str], list[Selection]] = {}
    distinct = []
    for selection in selections:
        same_hosts = by_hosts.setdefault(frozenset(selection.hosts), [])
        if not any(earlier.covers(selection) for earlier in same_hosts):
            same_hosts.append(selection)
            distinct.append(selection)

    def is_covered(selection: Selection) -> bool:
        subsets = (), selection.hosts[:1], selection.hosts[1:], selection.hosts
        candidates = (other for hosts in subsets for other in by_hosts.get(frozenset(hosts), ()))
        return any(other is not selection and other.covers(selection) for other in candidates)

    return [selection for selection in distinct if not is_covered(selection)]


def build_display_filter(selections: Sequence[Selection], first: int, last: int) -> str:
    """Build the filter. Times are truncated to microseconds, so the range ends one microsecond after `last`."""
    groups: dict[Hashable, list[Selection]] = {}  # of selections that differ only in their last host
    for member in selections:
        is_ipv6 = tuple(":" in host for host in member.hosts)
        key = member if member.network else (member.hosts[:-1], is_ipv6, member.protocol, member.port)
        groups.setdefault(key, []).append(member)
    alternatives = [" && ".join(_build_terms(group)) or "(ip || ipv6 || arp)" for group in groups.values()]
    packets = (
        alternatives[0] if len(alternatives) == 1 else _join_alternatives(*(f"({member})" for member in alternatives))
    )
    start, stop = (f"{time // SECOND}.{time % SECOND:06}" for time in (first, last + 1))
    return f"{packets} && frame.time_epoch >= {start} && frame.time_epoch < {stop}"


def _join_alternatives(*terms: str) -> str:
    return terms[0] if len(terms) == 1 else f"({' || '.join(terms)})"


def _build_terms(group: Sequence[Selection]) -> list[str]:
    """The selections in `group` differ only in their last host."""
    selection, protocol = group[0], group[0].protocol
    host_sets = [[*dict.fromkeys(hosts)] for hosts in zip(*(member.hosts for member in group), strict=True)]
    terms = [_match_addresses(_get_address_fields(hosts[0], protocol), hosts) for hosts in host_sets]
    if selection.network:
        for end in "src", "dst":
            fields = _get_address_fields(selection.network, protocol)
            fields = [field.replace(".addr", f".{end}") for field in fields if ".addr" in field or end in field]
            terms.append(_match_addresses(fields, [*selection.hosts, selection.network]))
    if protocol == ARP and not terms:
        terms.append("arp")
    elif protocol not in (None, ARP):
        versions = {6 if ":" in host else 4 for host in selection.hosts} or {4, 6}
        terms.append(
            _join_alternatives(
                *(term for version in sorted(versions) for term in _build_service_terms(selection, version))
            )
        )
    if protocol == UDP and selection.port is None:
        terms.append("!tcp")  # which a tunnel such as VXLAN carries in UDP
    return terms


def _match_addresses(fields: Sequence[str], addresses: Sequence[str]) -> str:
    comparison = f"== {addresses[0]}" if len(addresses) == 1 else f"in {{{', '.join(addresses)}}}"
    return _join_alternatives(*(f"{field} {comparison}" for field in fields))


def _get_address_fields(host: str, protocol: int | None) -> list[str]:
    if ":" in host:
        return ["ipv6.addr"]
    in_arp = ["arp.src.proto_ipv4", "arp.dst.proto_ipv4"]
    return in_arp if protocol == ARP else ["ip.addr", *in_arp] if protocol is None else ["ip.addr"]


def _build_service_terms(selection: Selection, version: int) -> list[str]:
    """Return the alternative terms for unfragmented packets and for fragments."""
    protocol, port = selection.protocol or 0, selection.port
    name = PROTOCOL_NAMES.get(protocol, f"ipv6.nxt == {protocol}")
    if version == 6:
        return [name if port is None else f"{name}.port == {port}", f"ipv6.fraghdr.nxt == {protocol}"]
    if port is None:
        return [f"ip.proto == {protocol}"]
    return [f"{name}.port == {port}", f"(ip.proto == {protocol} && (ip.flags.mf == 1 || ip.frag_offset > 0))"]
