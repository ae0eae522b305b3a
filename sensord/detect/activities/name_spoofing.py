"""Detect a host that answers LLMNR, NBNS or mDNS for names that are not its own, and a rogue DHCP server."""

from collections.abc import Iterator
from ipaddress import ip_network

from msgspec import field

from sensord.capture.records import SECOND, UDP
from sensord.detect.activities.events import (
    Activity,
    Event,
    append_distinct,
    match_text,
    read_record_events,
    shorten_name,
    sort_events,
)
from sensord.detect.activities.state import Entry, EntryTable, TableDetector
from sensord.detect.detector import DetectorContext, TrafficBatch
from sensord.detect.findings import Finding
from sensord.util.text import format_count

MAX_HOSTS = 4096
MEMORY_TIMEOUT = 24 * 3600 * SECOND
MIN_LLMNR_NAMES = 3  # a host answers for its name, and may have been renamed
MIN_NBNS_NAMES = 4  # a host also answers for its workgroup and an alias
NETBIOS_NAME_LENGTH = 15
_MAX_NAMES = 16
_PROXY_NAME = "wpad"  # clients ask for it to find their web proxy
_NBNS_PORT, _MDNS_PORT, _LLMNR_PORT = 137, 5353, 5355
_DHCP_PREFIX_LENGTH = 20  # the servers of a split scope lease addresses of one network


class _Responder(Activity, kw_only=True, omit_defaults=True):
    names: list[str] = field(default_factory=list)
    llmnr_names: list[str] = field(default_factory=list)
    computer_name: str = ""  # that it states as an NTLM server


class _DhcpServer(Activity, kw_only=True, omit_defaults=True):
    """Its events are the offers that competed with another server's."""

    offer_count: int = 0


class _Offer(Entry, kw_only=True, omit_defaults=True):
    server: str = ""
    address: str = ""
    lease_seconds: float = 0


class NameSpoofingDetector(TableDetector):
    name = "name_spoofing"
    table_names = ("responders", "dhcp_servers", "offers")

    def __init__(self, context: DetectorContext) -> None:
        super().__init__(context)
        self.responders = EntryTable(_Responder, MAX_HOSTS, MEMORY_TIMEOUT)
        self.dhcp_servers = EntryTable(_DhcpServer, MAX_HOSTS, 7 * MEMORY_TIMEOUT)
        self.offers = EntryTable(_Offer, MAX_HOSTS, 10 * SECOND)  # by transaction

    def process_batch(self, batch: TrafficBatch) -> Iterator[Finding]:
        for event in sort_events(_read_events(batch)):
            if event.kind == "dhcp_message":
                yield from self._add_offer(event)
            elif responder := self._add_answer(event) if event.kind == "dns" else self._add_computer_name(event):
                yield from _check_responder(responder, event.network_time)

    def _add_computer_name(self, event: Event) -> _Responder | None:
        if responder := self.responders.find_entry(event.dst, event.time):
            responder.computer_name = shorten_name(event.values[0]).lower()
        return responder

    def _add_answer(self, event: Event) -> _Responder | None:
        query, answers, netbios_suffix = event.values
        name, ports = shorten_name(query).lower().partition(".")[0], (event.src_port, event.dst_port)
        if not name or query.endswith(".arpa") or (_MDNS_PORT in ports and name != _PROXY_NAME):
            return None  # browsers and service discovery give one host many mDNS names
        is_llmnr = _LLMNR_PORT in ports
        if is_llmnr:
            is_reversed = event.dst_port == _LLMNR_PORT
        elif netbios_suffix in (None, 0x00, 0x20) and (event.src in answers or event.dst in answers):
            is_reversed = event.dst in answers
        else:
            return None  # a browser or domain role, or a name server's answer for another host
        if is_reversed:
            event = event._replace(src=event.dst, src_port=event.dst_port, dst=event.src, dst_port=event.src_port)
        responder = self.responders.touch_entry(event.src, event.time)
        responder.add_event(event._replace(connection_id=0))
        append_distinct(responder.names, name[:NETBIOS_NAME_LENGTH], _MAX_NAMES)
        if is_llmnr:
            append_distinct(responder.llmnr_names, name[:NETBIOS_NAME_LENGTH], _MAX_NAMES)
        return responder

    def _add_offer(self, event: Event) -> Iterator[Finding]:
        transaction_id, mac, server_address, address, lease_seconds = event.values
        if not (server_address and address) or ":" in address:
            return
        self.dhcp_servers.touch_entry(server_address, event.time).offer_count += 1
        offer = _Offer(server=server_address, address=address, lease_seconds=lease_seconds or 0)
        first = self.offers.touch_entry(f"{transaction_id} {mac}", event.time)
        if not first.server:
            first.server, first.address, first.lease_seconds = offer.server, offer.address, offer.lease_seconds
        if first.server == offer.server or first.address == offer.address:
            return
        networks = {ip_network((each.address, _DHCP_PREFIX_LENGTH), strict=False) for each in (first, offer)}
        if len(networks) == 1 and first.lease_seconds == offer.lease_seconds:
            return  # a split scope
        rogue, usual = sorted((first, offer), key=lambda each: self._rank_server(each.server, event.time))
        server = self.dhcp_servers.touch_entry(rogue.server, event.time)
        server.add_event(event._replace(src=rogue.server, src_port=67, dst=rogue.address, dst_port=68, connection_id=0))
        if server.has_grown:
            texts = (
                f"{rogue.server} made {format_count(server.event_count, 'DHCP offer')} against {usual.server}",
                f"{mac} was offered {rogue.address} for {rogue.lease_seconds:,.0f} s by the first, "
                f"and {usual.address} for {usual.lease_seconds:,.0f} s by the second",
            )
            yield server.build_finding(
                texts,
                family="spoofing",
                key="dhcp",
                stage="rogue dhcp",
                title="Rogue DHCP server",
                confidence=0.7,
                protocol=UDP,
                selected_hosts=((rogue.server,),),
                network_time=event.network_time,
            )

    def _rank_server(self, address: str, now: int) -> int:
        """Return the number of its offers; the server with fewer is the newcomer."""
        return self.dhcp_servers.touch_entry(address, now).offer_count


def _check_responder(responder: _Responder, network_time: int) -> Iterator[Finding]:
    names, computer_name = responder.names, responder.computer_name
    has_many_names = len(responder.llmnr_names) >= MIN_LLMNR_NAMES or len(names) >= MIN_NBNS_NAMES
    has_other_name = bool(computer_name) and bool({*responder.llmnr_names} - {computer_name})
    if not (responder.has_grown and (has_many_names or has_other_name or _PROXY_NAME in names)):
        return
    answers, clients = format_count(responder.event_count, "answer"), format_count(len(responder.targets), "host")
    texts = [f"{responder.src} claimed the names {', '.join(names[:5])} in {answers} to {clients}"]
    if has_other_name:
        texts.append(f"It then accepted NTLM logins under the name {computer_name}")
    yield responder.build_finding(
        texts,
        family="spoofing",
        key="names",
        stage="name spoofing",
        title="Name service spoofing",
        confidence=0.95 if has_many_names + has_other_name + (_PROXY_NAME in names) > 1 else 0.8,
        protocol=UDP,
        port_count=max(len(responder.ports), 2),  # a client's port changes with each query
        network_time=network_time,
    )


def _read_events(batch: TrafficBatch) -> Iterator[Event]:
    records = batch.application_records
    if queries := records.get("dns"):
        rows = queries.rows
        candidates = queries[(rows["resp_p"] != 53) & (rows["answers"]["length"] > 0)]
        if len(rows := candidates.rows):
            is_mdns, is_nbns, is_llmnr = (
                (rows["orig_p"] == port) | (rows["resp_p"] == port) for port in (_MDNS_PORT, _NBNS_PORT, _LLMNR_PORT)
            )
            is_mdns &= rows["query"]["length"] == len(f"{_PROXY_NAME}.local")  # only that mDNS name is of interest
            mask = (is_nbns | is_llmnr | is_mdns) & (rows["opcode"] <= 0)
            yield from read_record_events(candidates, mask, "query", "answers", "netbios_suffix")
    if logins := records.get("ntlm"):
        yield from read_record_events(
            logins, logins.rows["server_nb_computer_name"]["length"] > 0, "server_nb_computer_name"
        )
    if messages := records.get("dhcp_message"):
        mask = match_text(messages, "msg_type", {"OFFER", "ACK"}.__contains__)
        yield from read_record_events(messages, mask, "xid", "mac", "server_addr", "assigned_addr", "lease_time")
