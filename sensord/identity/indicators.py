"""Derive an incident's indicators from the recent records between its hosts."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from ipaddress import ip_address
from typing import Any

import numpy as np
lazy from publicsuffixlist import PublicSuffixList

from sensord.capture.address_text import parse_halves
from sensord.capture.records import ADDRESS
from sensord.identity.observations import find_home_addresses
from sensord.identity.store import IdentityStore, Period, normalize_server_name
from sensord.incidents.incident import Incident, Indicator, Transaction
from sensord.schema.families import get_family
from sensord.util.text import escape_unprintable

MAX_HOSTS = 20  # on each side of an incident, that are looked up
MAX_ROWS, MAX_QUERIES = 16, 256  # that are read for one revision, of each other record type and of DNS
# MITRE ATT&CK tactics. In these, the server is a victim, so its address and name indicate nothing.
VICTIM_TACTICS = {"TA0001", "TA0002", "TA0003", "TA0004", "TA0006", "TA0007", "TA0008", "TA0040", "TA0043"}
_SCAN_TACTICS, _IMPACT_TACTIC = {"TA0007", "TA0043"}, "TA0040"
_INFECTION_TACTICS = {"TA0010", "TA0011"}  # in these, the source is the victim

type Row = dict[str, Any]  # by Zeek's column names, without missing values


@cache
def _load_suffix_list(with_punycode: bool) -> Any:
    """Encoding the internationalized rules takes most of the load time."""
    return PublicSuffixList(accept_encoded_idn=with_punycode)


class IncidentRecords:
    """The recent records between the hosts of `incident`, in `period`. Those of its example connection are first."""

    def __init__(self, store: IdentityStore, incident: Incident, period: Period) -> None:
        self._store, self._incident, self._period = store, incident, period
        self._tactic = get_family(incident.note or incident.family).tactic
        pairs = {(incident.src, dst) for dst in incident.dst_hosts[:MAX_HOSTS]}
        pairs |= {(src, incident.dst) for src in incident.src_hosts[:MAX_HOSTS]}
        self._pairs = np.array([parse_halves(src) + parse_halves(dst) for src, dst in pairs if src and dst], np.int64)
        self._rows = {path: self._read_rows(path) for path in ("http", "ssl", "files", "dns")}
        self._domains = self._select_domains()

    def get_transaction(self) -> Transaction | None:
        """Return the HTTP, TLS or DNS row that best represents the incident."""
        candidates = [(path, rows[0]) for path, rows in self._rows.items() if rows and path != "files"]
        if not candidates:
            return None
        path, row = max(candidates, key=lambda pair: pair[1]["connection_id"] == self._incident.connection_id)
        return Transaction(
            path, {name: value for name, value in row.items() if name not in ("connection_id", "server")}
        )

    def get_server_name(self, address: str) -> str:
        """Prefer the name in the incident's own requests: many names may share an address."""
        names = (name for server, name in self._list_requested_names() if server == address)
        return next(names, "") or self._store.get_server_name(address, self._period)

    def generate_indicators(self) -> Iterator[Indicator]:
        incident, is_server_hostile = self._incident, self._tactic not in VICTIM_TACTICS
        # A resolver only relays a DNS tunnel, and the sources of a flood may be spoofed.
        is_dns = incident.dst_port == 53
        suspects = incident.dst_hosts[:MAX_HOSTS] if is_server_hostile and not is_dns else []
        clients = [] if self._tactic == _IMPACT_TACTIC else incident.src_hosts[:MAX_HOSTS]
        addresses = np.array([*map(parse_halves, suspects + clients)], ADDRESS)
        is_inside = find_home_addresses(self._store.home_networks, addresses)
        outside = [host for host, is_home in zip(suspects + clients, is_inside, strict=True) if not is_home]
        yield from (Indicator("ip", host) for host in outside if not _is_group_address(host))
        if is_server_hostile:
            requested = dict(self._list_requested_names())
            names = [name for _, name in self._list_requested_names() if incident.direction != "inbound"]
            names += [self.get_server_name(host) for host in outside if host in suspects and host not in requested]
            yield from (Indicator("domain", name) for name in (*self._domains, *names) if name)
        for row in self._rows["http"]:
            if url := _format_url(row):
                yield Indicator("url", url)
        yield from (Indicator("sha256", row["sha256"]) for row in self._rows["files"] if not self._is_from_victim(row))
        for row in self._rows["ssl"]:
            yield from (Indicator(name, row[name]) for name in ("ja3", "ja4") if name in row)
            if is_server_hostile and incident.direction != "inbound" and row.get("cert_chain_fps"):
                yield Indicator("certificate", row["cert_chain_fps"][0])

    def _is_from_victim(self, file: Row) -> bool:
        """Return whether the attacked server or the infected host sent `file`, a row of files.log."""
        is_from_target = (file["server"] in self._incident.dst_hosts) != file.get("is_orig", False)
        return self._tactic in (VICTIM_TACTICS if is_from_target else _INFECTION_TACTICS)

    def _list_requested_names(self) -> list[tuple[str, str]]:
        """Return the server's address and name for each TLS and HTTP row that has a name."""
        rows = *self._rows["ssl"], *self._rows["http"]
        pairs = ((row["server"], normalize_server_name(row.get("server_name") or row.get("host", ""))) for row in rows)
        return [(server, name) for server, name in pairs if name]

    def _read_rows(self, path: str) -> list[Row]:
        incident, period = self._incident, self._period
        batch = self._store.recent_records[path].find_records(self._pairs.reshape(-1, 4))
        if not batch:
            return []
        rows = batch.rows
        is_example = rows["connection_id"] == incident.connection_id
        is_selected = (rows["ts"] >= period.first) & (rows["ts"] <= period.last) & (self._tactic not in _SCAN_TACTICS)
        if incident.port_count == 1:
            is_selected &= (rows["resp_p"] == incident.dst_port) | (rows["orig_p"] == incident.dst_port)
        if path == "dns" and incident.family != "dns_tunnel":  # the client's other queries are unrelated
            is_selected[:] = False
        is_visible = rows["sequence"] <= period.max_sequence
        indices = np.concatenate(
            [np.flatnonzero(each & is_visible) for each in (is_example, is_selected & ~is_example)]
        )
        batch = batch[indices[: MAX_QUERIES if path == "dns" else MAX_ROWS]]
        names = [column.name for column in batch.record_type.columns[6:]]  # from `connection_id` on
        columns = {name: batch.get_values(name) for name in names} | {"server": batch.get_values("id.resp_h")}
        return [
            {name: _escape_value(value) for name, value in zip(columns, values, strict=True) if value is not None}
            for values in zip(*columns.values(), strict=True)
        ]

    def _select_domains(self) -> list[str]:
        """Return the registered domains that carry most of the DNS rows' names, and drop the rows of all others."""
        names = dict.fromkeys(row["query"] for row in self._rows["dns"] if row.get("query"))
        domains = {name: _load_suffix_list("xn--" in name.lower()).privatesuffix(name) or name for name in names}
        name_bytes: Counter[str] = Counter()
        for name, domain in domains.items():
            name_bytes[domain] += len(name) - len(domain) + 1
        ranked = name_bytes.most_common()
        selected = [domain for domain, count in ranked if 2 * count > ranked[0][1]]
        self._rows["dns"] = [row for row in self._rows["dns"] if domains.get(row.get("query", "")) in selected]
        return selected


def _escape_value(value: Any) -> Any:
    """Escape the unprintable characters that record text may contain, such as bidirectional controls."""
    if isinstance(value, list):
        return [*map(_escape_value, value)]
    return escape_unprintable(value, None) if isinstance(value, str) else value


def _is_group_address(address: str) -> bool:
    return address in ("0.0.0.0", "::", "255.255.255.255") or ip_address(address).is_multicast


def _format_url(row: Row) -> str:
    uri = row.get("uri", "")
    if not uri.startswith("/"):
        return uri if "://" in uri else ""  # a request to a proxy has a complete URL, except CONNECT
    return f"http://{row.get('host') or (f'[{row["server"]}]' if ':' in row['server'] else row['server'])}{uri}"
