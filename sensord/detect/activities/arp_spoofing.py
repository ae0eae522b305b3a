"""Detect ARP cache poisoning: unrequested claims to an address that belongs to another MAC.

Proxy ARP and a host with two interfaces answer requests, and a failover's previous owner falls silent.
"""

from collections.abc import Iterator
from ipaddress import IPv4Address
from typing import NamedTuple

import numpy as np
from msgspec import field

from sensord.analyzers.batches import RecordBatch
from sensord.capture.records import ARP, SECOND
from sensord.detect.activities.bindings import ADDRESS, BINDING_TIMEOUT, MAC, MAX_LISTED, TIME, BindingTable
from sensord.detect.activities.events import MAX_TARGETS, append_distinct
from sensord.detect.activities.state import Entry, EntryTable, TableDetector
from sensord.detect.detector import DetectorContext, TrafficBatch
from sensord.detect.findings import Fact, Finding
from sensord.storage.tensor_file import Section
from sensord.util.text import format_count

MAX_REQUESTS, MAX_CLAIMS = 16_384, 4096
REPLY_TIMEOUT = 5 * SECOND
MIN_ANONYMOUS_REPLIES = 5  # from a MAC without an address of its own
MIN_CONTESTED_ANNOUNCEMENTS = 3
_BINDING, _REQUEST, _REPLY = range(3)
MAX_ROWS_PER_SECOND = {_BINDING: 200, _REQUEST: 2000, _REPLY: 2000}  # a host has one binding a minute
_UNSPECIFIED = 0  # 0.0.0.0
_MAC_DIGITS = np.array([position for position in range(17) if position % 3 < 2])  # in "aa:bb:cc:dd:ee:ff"


class _Row(NamedTuple):
    """An ARP message, or a packet's source MAC and address. Its first fields are the columns of a binding."""

    time: int
    vlan: int
    mac: int
    sender: int
    target: int
    kind: int


_KIND = _Row._fields.index("kind")


class _Claimant(Entry, kw_only=True, omit_defaults=True):
    mac: int = 0
    claimed_addresses: list[int] = field(default_factory=list)  # that have a `_Claim`; the latest is last


class _Claim(Entry, kw_only=True, omit_defaults=True):
    """One MAC's unrequested messages about one address."""

    first_seen: int = 0
    last_seen: int = 0
    victims: list[int] = field(default_factory=list)
    reply_count: int = 0  # directed at a victim
    requested_reply_count: int = 0
    contested_count: int = 0  # announcements that followed another MAC's use of the address
    has_asked: bool = False  # the MAC has itself asked who has the address
    reported_count: int = 0
    reported_time: int = 0

    def get_weight(self) -> int:
        return self.reply_count + self.contested_count


def _format_mac(mac: int) -> str:
    return mac.to_bytes(6).hex(":")


def _format_address(address: int) -> str:
    return str(IPv4Address(address))


def _build_rows(records: RecordBatch, kind: int, mac: str, sender: str, target: str) -> np.ndarray:
    """Return int64 [n, len(_Row._fields)]. `mac`, `sender` and `target` name fields of `records`."""
    rows = records.rows
    digits = records.text[rows[mac]["offset"][:, None] + _MAC_DIGITS].astype(np.int64)
    macs = ((digits & 15) + 9 * (digits >> 6)) @ 16 ** np.arange(11, -1, -1)
    addresses = (rows[name]["low"] & 0xFFFFFFFF for name in (sender, target))
    return np.column_stack([rows["ts"], rows["vlan"], macs, *addresses, np.full(len(rows), kind)])


class ArpSpoofingDetector(TableDetector):
    name = "arp_spoofing"
    table_names = ("claimants", "requests", "claims")

    def __init__(self, context: DetectorContext) -> None:
        super().__init__(context)
        self.claimants = EntryTable(_Claimant, MAX_CLAIMS, BINDING_TIMEOUT)  # every key starts with the VLAN
        self.requests = EntryTable(Entry, MAX_REQUESTS, REPLY_TIMEOUT)
        self.claims = EntryTable(_Claim, MAX_CLAIMS, BINDING_TIMEOUT)
        self._bindings = BindingTable()
        self._rates = dict.fromkeys((_BINDING, _REQUEST, _REPLY), (0, 0))  # a second, and its number of rows
        self._skipped_count = 0
        if context.is_live:  # load the kernels before the capture starts
            self._bindings.add_bindings(np.empty((0, len(_Row._fields)), np.int64))
            self._bindings.list_values(0, MAC, 0, 0)

    def get_counters(self) -> dict[str, int]:
        counters = {"evicted_bindings": self._bindings.evicted_count, "rate_limited_rows": self._skipped_count}
        return super().get_counters() | counters

    def save_state(self) -> Section:
        header, arrays = super().save_state()
        return header, {**arrays, **self._bindings.to_arrays()}

    def restore_state(self, section: Section) -> None:
        bindings = BindingTable.from_arrays(section[1])
        super().restore_state(section)
        self._bindings = bindings

    def _limit_rate(self, times: np.ndarray, mask: np.ndarray, kind: int) -> np.ndarray:
        """Return the indices of the first MAX_ROWS_PER_SECOND rows in `mask` of each second."""
        if not len(indices := np.flatnonzero(mask)):
            return indices
        second, count = self._rates[kind]
        seconds = np.maximum.accumulate(times[indices] // SECOND)
        ranks = np.arange(len(seconds)) - np.searchsorted(seconds, seconds) + count * (seconds == second)
        self._rates[kind] = int(seconds[-1]), int(ranks[-1]) + 1
        self._skipped_count += int(np.count_nonzero(ranks >= MAX_ROWS_PER_SECOND[kind]))
        return indices[ranks < MAX_ROWS_PER_SECOND[kind]]

    def _read_rows(self, batch: TrafficBatch) -> Iterator[np.ndarray]:
        """Yield the results of `_build_rows`, in the order of their kinds."""
        if bindings := batch.application_records.get("mac_binding"):
            rows = bindings.rows
            mask = ((rows["ttl"] == 64) | (rows["ttl"] == 128) | (rows["ttl"] == 255)) & (rows["addr"]["high"] == 0)
            selected = bindings[self._limit_rate(rows["ts"], mask & self.context.is_home(rows["addr"]), _BINDING)]
            yield _build_rows(selected, _BINDING, "mac", "addr", "addr")
        if messages := batch.application_records.get("arp"):
            for kind in _REQUEST, _REPLY:
                selected = messages[self._limit_rate(messages.rows["ts"], messages.rows["operation"] == kind, kind)]
                yield _build_rows(selected, kind, "sender_mac", "sender_addr", "target_addr")

    def process_batch(self, batch: TrafficBatch) -> Iterator[Finding]:
        """Only ARP messages and the rows of their senders and of claimants are read in Python."""
        if not (parts := [*self._read_rows(batch)]):
            return
        rows = np.concatenate(parts)
        rows = rows[rows[:, TIME].argsort(kind="stable")]
        has_sender = rows[:, ADDRESS] != _UNSPECIFIED
        bindings, positions, added_count = rows[has_sender], has_sender.cumsum(), 0
        macs = [*rows[rows[:, _KIND] != _BINDING, MAC].tolist(), *(claimant.mac for claimant in self.claimants)]
        selected = np.flatnonzero(np.isin(rows[:, MAC], macs))
        for values, position in zip(rows[selected].tolist(), positions[selected].tolist(), strict=True):
            row = _Row(*values)
            if row.kind == _REQUEST and row.target != row.sender:
                self._add_request(row)
            if row.sender == _UNSPECIFIED:
                continue
            if row.kind != _BINDING and row.target in (row.sender, _UNSPECIFIED):
                self._bindings.add_bindings(bindings[added_count : position - 1])
                added_count = position - 1
                self._add_announcement(row)
            elif row.kind == _REPLY:
                self._add_reply(row)
            if self.claimants.find_entry(key := f"{row.vlan} {row.mac}", row.time):
                self._bindings.add_bindings(bindings[added_count:position])
                added_count, claimed_addresses = position, self.claimants.touch_entry(key, row.time).claimed_addresses
                for claimed in claimed_addresses:
                    yield from self._check_claim(row, claimed, claimed_addresses)
        self._bindings.add_bindings(bindings[added_count:])

    def _add_request(self, row: _Row) -> None:
        self.requests.touch_entry(f"{row.vlan} {row.target}", row.time)
        claim = self.claims.find_entry(f"{row.vlan} {row.mac} {row.target}", row.time)
        if claim and row.sender != _UNSPECIFIED:
            claim.has_asked = True

    def _add_announcement(self, row: _Row) -> None:
        if self._bindings.list_values(row.vlan, ADDRESS, row.sender, row.time)[-1:] not in ([], [row.mac]):
            self._open_claim(row).contested_count += 1

    def _add_reply(self, row: _Row) -> None:
        if not self.requests.find_entry(f"{row.vlan} {row.sender}", row.time):
            claim = self._open_claim(row)
            claim.reply_count += 1
            append_distinct(claim.victims, row.target, MAX_TARGETS)
        elif earlier_claim := self.claims.find_entry(f"{row.vlan} {row.mac} {row.sender}", row.time):
            earlier_claim.requested_reply_count += 1

    def _open_claim(self, row: _Row) -> _Claim:
        claimant = self.claimants.touch_entry(f"{row.vlan} {row.mac}", row.time)
        others = [address for address in claimant.claimed_addresses if address != row.sender]
        claimant.mac, claimant.claimed_addresses = row.mac, [*others, row.sender][-MAX_LISTED:]
        claim = self.claims.touch_entry(f"{row.vlan} {row.mac} {row.sender}", row.time)
        claim.first_seen, claim.last_seen = claim.first_seen or row.time, row.time
        return claim

    def _check_claim(self, row: _Row, claimed: int, claimed_addresses: list[int]) -> Iterator[Finding]:
        now, vlan, mac = row.time, row.vlan, row.mac

        def list_rivals(address: int) -> set[int]:
            return {*self._bindings.list_values(vlan, ADDRESS, address, now)} - {mac}

        if not (claim := self.claims.find_entry(f"{vlan} {mac} {claimed}", now)):
            return
        is_stale = claim.last_seen >= claim.reported_time + BINDING_TIMEOUT // 2
        if claim.get_weight() < 2 * claim.reported_count and not is_stale:
            return
        if not ((rivals := list_rivals(claimed)) or claim.has_asked):
            return
        addresses = self._bindings.list_values(vlan, MAC, mac, now)
        own = [each for each in addresses if each not in claimed_addresses and not list_rivals(each)]
        # The interfaces of a bond share all their addresses; a man in the middle takes those of two different hosts.
        is_in_middle = any(list_rivals(each) - rivals for each in claimed_addresses)
        is_other_vendor = all(rival >> 24 != mac >> 24 for rival in rivals)
        is_other_vendor &= claim.reply_count >= MIN_ANONYMOUS_REPLIES
        is_poisoning = claim.reply_count > claim.requested_reply_count and (own or is_in_middle or is_other_vendor)
        if not (is_poisoning or (own and claim.contested_count >= MIN_CONTESTED_ANNOUNCEMENTS)):
            return
        claim.reported_count, claim.reported_time = claim.get_weight(), claim.last_seen
        messages = format_count(claim.get_weight(), "unrequested ARP message")
        address, src = _format_address(claimed), _format_address(own[-1] if own else min(claimed_addresses))
        texts = [
            f"{_format_mac(mac)}{f' ({src})' if own else ''} claimed {address} in {messages}",
            f"{address} is also used by {_format_mac(min(rivals))}" if rivals else f"It also asked who has {address}",
        ]
        victims = [*map(_format_address, dict.fromkeys([*claim.victims, claimed]))]  # its owner loses traffic too
        yield Finding(
            family="spoofing",
            key=f"arp {address}",
            stage="arp spoofing",
            title="ARP spoofing",
            confidence=0.95 if is_poisoning and (own or is_in_middle) else 0.7,
            evidence=tuple(map(Fact, texts)),
            first_seen=claim.first_seen,
            last_seen=claim.last_seen,
            network_time=now,
            src=src,
            dst=victims[0],
            dst_hosts=tuple(victims[1:]),
            dst_count=len(victims),
            protocol=ARP,
            selected_hosts=((address,),),
        )
