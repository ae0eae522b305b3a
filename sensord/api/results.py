"""Query an output directory: its records as frames, the activity of a host or a domain, and its indicators."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Literal

lazy import polars as pl

from sensord.api.inspection import list_capture_paths, read_incidents, select_frames, write_frames
from sensord.errors import SensordError
from sensord.incidents.incident import Host, Incident
from sensord.incidents.selection import Selection
from sensord.util.text import escape_unprintable
lazy from sensord.api.activity import merge_events, read_domain_events, read_host_events
lazy from sensord.api.hunting import list_shared_indicators
lazy from sensord.capture.points import ALL_TIME
lazy from sensord.formats.zeek.frames import RECORD_KINDS
lazy from sensord.hunting.exports import FORMATTERS
lazy from sensord.hunting.indicators import ExportedIndicator, collect_indicators
lazy from sensord.sinks import frames

type Frame = pl.DataFrame  # a dataclass evaluates its annotations, which would import Polars, but not an alias

MAX_EXPORTED_SEVERITY = 3  # severity 4 is for digests of noise


@dataclass(frozen=True)
class Activity:
    """What one host or domain did."""

    directory: Path
    domain: str  # empty for a host
    addresses: list[str]  # of the host, or those that DNS gave for the domain
    hosts: list[Host]  # the host, or the domain's clients
    incidents: list[Incident]
    events: Frame  # in order of time

    def write_packets(self, path: str | os.PathLike[str], captures: str | os.PathLike[str] | None = None) -> int:
        """Write the host's packets, or all between the domain's clients and servers. Return the packet count."""
        selections = [Selection((address,), None, None) for address in self.addresses]
        if self.domain:
            pairs = self.events.filter(log="conn").select("src", "dst").unique().iter_rows()
            selections = [Selection(pair, None, None) for pair in pairs]
        inputs = list_capture_paths(self.directory)
        files = [Path(captures, each.name) for each in inputs] if captures else inputs
        return write_frames(select_frames(files, selections, ALL_TIME.start, ALL_TIME.stop - 1), Path(path), files)


@dataclass(frozen=True)
class Results:
    directory: Path
    incidents: list[Incident]  # the last revision of each, in ranked order

    def list_record_kinds(self) -> list[str]:
        """Return the kinds that have a log here, such as `conn` and `dns`."""
        return frames.list_record_kinds(self.directory)

    def read_records(self, kind: str) -> Frame:
        """Return the rows of `kind`.log with Zeek's column names, and `community_id` wherever there is a `uid`."""
        if kind not in RECORD_KINDS:
            raise SensordError(f"unknown record kind {kind!r}; expected one of {', '.join(RECORD_KINDS)}")
        with self._translate_errors():
            return frames.scan_records(self.directory, kind).collect()

    def read_channels(self) -> Frame:
        """Return every channel by descending `score`, with the `uid` and `community_id` of its first connection."""
        with self._translate_errors():
            return frames.scan_channels(self.directory).collect()

    def read_hosts(self) -> Frame:
        with self._translate_errors():
            return frames.scan_hosts(self.directory).collect()

    def trace_activity(self, target: str, *, keep_repeats: bool = False) -> Activity:
        """Return the activity of an address, of the host with that name, user or MAC, or else of that domain."""
        with self._translate_errors():
            name, addresses = self._resolve_target(target)
            if addresses:
                domain, events = "", read_host_events(self.directory, addresses)
            else:
                domain, (events, addresses) = name, read_domain_events(self.directory, name)
            incidents = self._select_incidents(domain, addresses)
            rows = merge_events(events, incidents, domain, keep_repeats)
        if rows.is_empty():
            raise SensordError(f"no host or domain {target!r} is in the logs of {self.directory}")
        members = rows["src"].drop_nulls().unique(maintain_order=True).to_list() if domain else addresses
        return Activity(self.directory, domain, addresses, self._describe_hosts(members), incidents, rows)

    def list_indicators(
        self, target: str = "", *, keep_shared: bool = False, include_fingerprints: bool = False
    ) -> list[ExportedIndicator]:
        """Return the indicators of the incidents of `target`: an id, a host or a domain. By default, of all.

        Popular and shared services are left out, unless `keep_shared`; their `exclusion` gives the reason.
        JA3 and JA4 identify a library, so they count as shared unless `include_fingerprints`.
        """
        incidents = [each for each in self.incidents if each.severity <= MAX_EXPORTED_SEVERITY]
        if target:
            incidents = self.match_incidents(target) or self.trace_activity(target).incidents
        shared_values = list_shared_indicators(self.directory, incidents)
        indicators = collect_indicators(incidents, shared_values, include_fingerprints=include_fingerprints)
        return [each for each in indicators if keep_shared or not each.exclusion]

    def export_indicators(
        self,
        format: Literal["plain", "zeek", "stix"] = "plain",
        target: str = "",
        *,
        include_fingerprints: bool = False,
    ) -> str:
        """Return `list_indicators(target)` as a list of values, a Zeek intel file or a STIX 2.1 bundle."""
        if format not in FORMATTERS:
            raise SensordError(f"unknown format {format!r}; expected one of {', '.join(FORMATTERS)}")
        return FORMATTERS[format](self.list_indicators(target, include_fingerprints=include_fingerprints))

    def match_incidents(self, id_prefix: str) -> list[Incident]:
        return [each for each in self.incidents if each.id.startswith(id_prefix.strip().lower())]

    def is_incident_id(self, target: str) -> bool:
        """Return whether `target` can only be meant as an incident's id: no host has such a name."""
        name, addresses = (target, []) if self.match_incidents(target) else self._resolve_target(target)
        return not addresses and "." not in name

    def _resolve_target(self, target: str) -> tuple[str, list[str]]:
        """Return `target` normalized, and the addresses that it names. It may be defanged, or a URL."""
        name = re.sub(r"^\w+://|/.*", "", target.strip().lower().replace("[.]", ".")).strip("[].").removeprefix("*.")
        with suppress(ValueError):
            return name, [str(ip_address(name))]
        label = pl.element().str.to_lowercase()
        is_match = (label == name) | (label.str.replace(r"^.*\\|@.*$", "") == name) | (label == name.replace("-", ":"))
        labels = pl.concat_list("hostnames", "users", "macs")
        return name, self.read_hosts().filter(labels.list.eval(is_match).list.any())["ip"].to_list()

    def _select_incidents(self, domain: str, addresses: list[str]) -> list[Incident]:
        def is_involved(incident: Incident) -> bool:
            if not domain:
                return not {*incident.src_hosts, *incident.dst_hosts}.isdisjoint(addresses)
            names = *(each.value for each in incident.indicators), *(stage.server for stage in incident.stages)
            return any(f".{name}".endswith(f".{domain}") for name in names)

        return [*filter(is_involved, self.incidents)]

    def _describe_hosts(self, addresses: list[str]) -> list[Host]:
        known = {host.ip: host for incident in self.incidents for host in incident.hosts}
        rows = self.read_hosts().filter(pl.col("ip").is_in(addresses)).select("ip", "macs", "hostnames", "users")
        known |= {row[0]: Host(*row) for row in rows.iter_rows()}
        return [known.get(address, Host(address)) for address in addresses]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, UnicodeDecodeError) as error:
            cause = escape_unprintable(str(error).partition("\n")[0], 200)
            raise SensordError(f"a file in {self.directory} is not as sensord wrote it ({cause})") from None


def load_results(directory: str | os.PathLike[str]) -> Results:
    """Open the directory that `analyze --out` or the daemon wrote."""
    return Results(Path(directory), sorted(read_incidents(Path(directory)), key=Incident.get_sort_key))
