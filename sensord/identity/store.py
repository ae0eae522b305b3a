"""The identity tables of one capture point, and their lookups by address and time."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.capture.address_text import parse_halves
from sensord.capture.records import SECOND
from sensord.config import Config
from sensord.identity.attributes import HOSTNAME, MAC, USER, Attribute, AttributeTable
from sensord.identity.observations import extract_host_observations, generate_server_observations, to_mac_key
from sensord.identity.recent import RecentRecords
from sensord.incidents.incident import Host
from sensord.incidents.scopes import build_networks

MAX_HOST_VALUE_BYTES, MAX_SERVER_NAME_BYTES = 96, 128
MAX_AGE = 86_400 * SECOND  # of a user or a server name, at an incident's start
END_OF_TIME = 1 << 62
_HOST_PERCENT, _SERVER_PERCENT = 25, 45  # of `limits.identity_mb`
# By log path: the percentage of `limits.identity_mb`, and the columns that indicators and EVE alerts need
_RECENT_COLUMNS = {
    "dns": (10, "query trans_id opcode qtype_name rcode rcode_name AA TC RD RA answers"),
    "http": (13, "method host uri referrer version user_agent status_code response_body_len content_type"),
    "ssl": (
        6,
        "version server_name resumed ja3 ja4 cert_chain_fps subject issuer "
        "client_alpn not_valid_before not_valid_after",
    ),
    "files": (1, "sha256 is_orig"),
}


class Period(NamedTuple):
    """A time range, and the part of the input that a lookup may use, so that it does not depend on the batch size."""

    first: int  # microseconds
    last: int
    max_sequence: int = END_OF_TIME  # of the records


class IdentityStore:
    def __init__(self, config: Config) -> None:
        percent = (config.limits.identity_mb << 20) // 100
        self.host_attributes = AttributeTable(_HOST_PERCENT * percent, MAX_HOST_VALUE_BYTES)
        self._server_names = AttributeTable(_SERVER_PERCENT * percent, MAX_SERVER_NAME_BYTES)
        self.recent_records = {
            path: RecentRecords(RECORD_TYPES[path], names.split(), share * percent)
            for path, (share, names) in _RECENT_COLUMNS.items()
        }
        self.apply_config(config)

    def apply_config(self, config: Config) -> None:
        self.home_networks = build_networks(config.home_nets)

    def add_records(self, records: Mapping[str, RecordBatch]) -> None:
        """Add the application records of one batch, from any source."""
        if observations := extract_host_observations(records, self.home_networks):
            self.host_attributes.add_observations(*observations)
        for observations in generate_server_observations(records):
            self._server_names.add_observations(*observations)
        for path, recent in self.recent_records.items():
            if batch := records.get(path):
                recent.add_records(batch[batch.rows["sha256"]["length"] > 0] if path == "files" else batch)

    def get_counters(self) -> dict[str, int]:
        """Return the entries that each table has evicted."""
        return {"host_attributes": self.host_attributes.evicted_count, "server_names": self._server_names.evicted_count}

    def describe_host(self, address: str, period: Period) -> Host:
        """Return the MACs, names and users of the machines that had `address` during `period`."""

        def find_visible(key: tuple[int, int]) -> list[Attribute]:
            return [each for each in self.host_attributes.find_attributes(key) if each.sequence <= period.max_sequence]

        attributes = find_visible(parse_halves(address))
        macs = (attribute for attribute in attributes if attribute.kind == MAC)
        changes = [later.first for earlier, later in pairwise(macs) if later.value != earlier.value]
        start = max((time for time in changes if time <= period.first), default=0)
        end = min((time for time in changes if time > period.last), default=END_OF_TIME)
        in_tenure = [
            each
            for each in attributes
            if start <= each.first < end
            and (each.kind != USER or (period.first - MAX_AGE <= each.last and each.first <= period.last + MAX_AGE))
        ]
        return build_host(address, in_tenure, find_visible)

    def get_server_name(self, address: str, period: Period) -> str:
        """Return the name that was last observed for `address` in or before `period`; empty if there is none."""
        candidates = [
            (min(each.last, period.first), each.first, name)
            for each in self._server_names.find_attributes(parse_halves(address))
            if each.sequence <= period.max_sequence
            and each.first <= period.last
            and period.first - MAX_AGE <= each.last
            if (name := normalize_server_name(each.value))
        ]
        return max(candidates)[2] if candidates else ""


def normalize_server_name(host: str) -> str:
    """Return `host` in lower case, without a port or a final dot; empty if it is an address."""
    name = re.sub(r":\d*$", "", host).lower().rstrip(".")
    return "" if ":" in name or re.fullmatch(r"[\d.]*", name) else name


def build_host(
    address: str, attributes: Sequence[Attribute], find_attributes: Callable[[tuple[int, int]], Sequence[Attribute]]
) -> Host:
    """Return the distinct values of `attributes`, and the names that `find_attributes` gives for their MACs."""
    values: dict[int, dict[str, str]] = {MAC: {}, HOSTNAME: {}, USER: {}}
    leased_names = [name for each in attributes if each.kind == MAC for name in find_attributes(to_mac_key(each.value))]
    for attribute in *leased_names, *attributes:
        values[attribute.kind].setdefault(attribute.value.casefold(), attribute.value)
    return Host(address, [*values[MAC].values()], [*values[HOSTNAME].values()], [*values[USER].values()])
