"""Bounded summaries of the application records of one capture point."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.analyzers.windows.kerberos import PREAUTH_FAILED
from sensord.capture.records import SECOND
from sensord.capture.times import to_datetime
from sensord.hunting.groups import RecordGroups
from sensord.hunting.popularity import find_domains, match_popular_domains
from sensord.hunting.views import MAX_VIEW_ROWS, File, Fingerprint, Zone
from sensord.util.text import escape_unprintable

type Row = dict[str, Any]  # by the field names of a record type

MAX_SAMPLES_PER_SERVER, MAX_FILES_PER_SERVER = 8, 100  # of one client
_NXDOMAIN = 3
UNKNOWN_TYPE = "application/octet-stream"
EXECUTABLE_TYPES = {
    *(f"application/x-{name}" for name in ("dosexec", "executable", "sharedlib", "mach-o-executable", "java-applet")),
    *(f"application/{name}" for name in ("x-dex", "x-ms-shortcut", "java-archive", "x-msi")),
    *(f"text/x-{name}" for name in ("shellscript", "script", "php", "perl", "python")),
}
_PACKAGE_TYPES = {
    *(f"application/x-{name}" for name in ("rar", "7z-compressed", "tar", "shockwave-flash")),
    *(f"application/{name}" for name in ("zip", "pdf", "msword", "vnd.ms-cab-compressed")),
    "text/rtf",
}
# By log path: the capacity, the columns that distinguish the samples of one client and server, and further columns
_SAMPLES = {
    "http": (1 << 16, "host method uri", "status_code user_agent resp_mime_types resp_fuids referrer"),
    "ssl": (1 << 14, "server_name ja4 cert_chain_fps", "ja3 version subject"),
    "dns": (1 << 13, "query", ""),  # only queries for non-existent, unpopular domains
    "ftp": (1 << 10, "user command arg", ""),
    "kerberos": (1 << 10, "client", ""),  # only logins with a wrong password
    "smtp": (1 << 10, "mailfrom rcptto subject", ""),
}
_SERVER_NAME_COLUMNS = {"http": "host", "ssl": "server_name"}
_FINGERPRINT_PATHS = {"ja4": "ssl", "ja3": "ssl", "user_agent": "http"}


class RecordSummary:
    def __init__(self) -> None:
        self._samples = {
            path: RecordGroups(RECORD_TYPES[path], *arguments, max_per_pair=MAX_SAMPLES_PER_SERVER)
            for path, arguments in _SAMPLES.items()
        }
        self._fingerprints = {
            name: RecordGroups(
                RECORD_TYPES[path], 1 << 12, name, _SERVER_NAME_COLUMNS[path], member="orig_h", member_capacity=1 << 16
            )
            for name, path in _FINGERPRINT_PATHS.items()
        }
        self._zones = RecordGroups(RECORD_TYPES["dns"], 1 << 16, "query", member="query", member_capacity=1 << 18)
        self._files = _create_file_groups("files", "mime_type", "filename sha256 seen_bytes", "fuid is_orig")
        self._payloads = RecordGroups(
            RECORD_TYPES["files"],
            1 << 10,
            "filename sha256 seen_bytes",
            "mime_type fuid is_orig",
            max_per_pair=MAX_SAMPLES_PER_SERVER,
        )
        self._downloads = _create_file_groups("http", "resp_mime_types", "host uri response_body_len", "resp_fuids")

    def add_records(self, records: Mapping[str, RecordBatch]) -> None:
        sampled = dict(records)
        if batch := records.get("dns"):
            domains = find_domains(batch, "query")
            self._zones.add_records(batch, domains["hash"].copy())
            failed = np.flatnonzero((batch.rows["rcode"] == _NXDOMAIN) & (domains["hash"] != 0))
            sampled["dns"] = batch[failed[~match_popular_domains(domains[failed])]]
        if batch := records.get("kerberos"):
            sampled["kerberos"] = batch[batch.rows["error_code"] == PREAUTH_FAILED]
        if batch := records.get("ssl"):  # browsers randomize JA3, so it is used only if the source has no JA4
            self._fingerprints["ja4" if (batch.rows["ja4"]["length"] > 0).any() else "ja3"].add_records(batch)
        if batch := records.get("http"):
            self._fingerprints["user_agent"].add_records(batch)
            self._downloads.add_records(batch)
        if batch := records.get("files"):
            self._files.add_records(batch)
            is_untyped_payload = (batch.rows["sha256"]["length"] > 0) & (batch.rows["mime_type"]["length"] <= 0)
            if is_untyped_payload.any():
                self._payloads.add_records(batch[is_untyped_payload])
        for path, samples in self._samples.items():
            if batch := sampled.get(path):
                samples.add_records(batch)

    def list_warnings(self) -> list[str]:
        tables = {
            "DNS zones": [self._zones],
            "fingerprints": [*self._fingerprints.values()],
            "files": [self._files, self._payloads, self._downloads],
            "sample requests": [*self._samples.values()],
        }
        counts = {name: sum(table.refused_count for table in members) for name, members in tables.items()}
        return [
            f"the table of {name} was full, so {count:,} records are only in the logs"
            for name, count in counts.items()
            if count
        ]

    def get_samples(self) -> dict[str, RecordBatch]:
        """Return the first distinct records of each client and server, by log path."""
        return {path: samples.get_groups() for path, samples in self._samples.items()}

    def list_zones(self) -> Iterator[Zone]:
        """Yield the zones with the most distinct names, except those of reverse look-ups."""
        zones = self._zones.get_groups()
        zones = zones[np.lexsort([-zones.rows["count"], -zones.rows["member_count"]])[: 2 * MAX_VIEW_ROWS]]
        domains = find_domains(zones, "query")
        details = zones.get_values("query"), domains["offset"].tolist(), match_popular_domains(domains).tolist()
        for row, query, offset, is_popular in zip(read_rows(zones), *details, strict=True):
            domain = escape_unprintable(query.encode()[offset:].decode().lower())
            if not domain.endswith(".arpa"):
                counts = {"names": row["member_count"], "queries": row["count"]}
                first_query = {"src": row["orig_h"] or "", "example": row["query"]}
                yield Zone(domain=domain, is_popular=is_popular, **counts, **first_query, **_get_times(row))

    def list_fingerprints(self) -> Iterator[Fingerprint]:
        """Yield the fingerprints of each type that the fewest clients use."""
        for name, table in self._fingerprints.items():
            groups = table.get_groups()
            for row in read_rows(
                groups[np.lexsort([-groups.rows["count"], groups.rows["member_count"]])[:MAX_VIEW_ROWS]]
            ):
                yield Fingerprint(
                    type=name,
                    value=row[name],
                    client_count=row["member_count"],
                    count=row["count"],
                    src=row["orig_h"] or "",
                    dst=row["resp_h"] or "",
                    server_name=get_server_name(row),
                    **_get_times(row),
                )

    def list_files(self) -> list[File]:
        """Return the executables, scripts, archives, documents and untyped payloads, in order of time."""
        downloads = read_rows(self._downloads.get_groups())
        payloads, requests = read_rows(self._payloads.get_groups()), self._samples["http"].get_groups()
        fuids = {row["fuid"] for row in payloads}
        requests = requests[np.isin(requests.rows["resp_h"]["low"], self._payloads.get_groups().rows["resp_h"]["low"])]
        requests = requests[
            np.array([not fuids.isdisjoint(each or ()) for each in requests.get_values("resp_fuids")], bool)
        ]
        by_fuid = {fuid: row for row in (*downloads, *read_rows(requests)) for fuid in row["resp_fuids"] or ()}
        files = []
        for row in *read_rows(self._files.get_groups()), *payloads:
            request = by_fuid.get(row["fuid"])
            name = format_url(request) if request else row["filename"] or ""
            files.append(_build_file(row, row["mime_type"] or UNKNOWN_TYPE, name, row["seen_bytes"]))
        listed = {(file.src, file.name) for file in files}
        files += (
            _build_file(row, row["resp_mime_types"][0], format_url(row), row["response_body_len"])
            for row in downloads
            if (row["orig_h"], format_url(row)) not in listed
        )
        return sorted(files, key=lambda file: (file.first_seen, file.src, file.name))


def read_rows(groups: RecordBatch) -> list[Row]:
    """Return the rows of `RecordGroups.get_groups` as Python values, with unprintable characters escaped."""
    fields = [
        column.field
        for column in groups.record_type.columns
        if column.name not in ("uid", "id.orig_p", "connection_id")
    ]
    columns = ([*map(_escape_value, groups.get_values(field))] for field in fields)
    return [dict(zip(fields, values, strict=True)) for values in zip(*columns, strict=True)]


def _escape_value(value: Any) -> Any:
    if type(value) is list:
        return [*map(_escape_value, value)]
    return escape_unprintable(value, None) if type(value) is str else value


def get_server_name(row: Row) -> str:
    return row.get("server_name") or row.get("host") or ""


def format_url(request: Row) -> str:
    """Return the URL of the HTTP row `request`. A request to a proxy already has one."""
    uri, address = request["uri"] or "/", request["resp_h"] or ""
    host = request["host"] or (f"[{address}]" if ":" in address else address)
    return f"http://{host}{uri}" if uri.startswith("/") else uri


def _create_file_groups(path: str, type_column: str, key: str, extra: str) -> RecordGroups:
    row_filter = type_column, EXECUTABLE_TYPES | _PACKAGE_TYPES
    return RecordGroups(
        RECORD_TYPES[path],
        1 << 13,
        key,
        f"{type_column} {extra}",
        max_per_pair=MAX_FILES_PER_SERVER,
        row_filter=row_filter,
    )


def _get_times(row: Row) -> dict[str, Any]:
    return {"first_seen": convert_time(row["ts"]), "last_seen": convert_time(row["last"])}


def convert_time(seconds: float | None) -> datetime:
    return to_datetime(round((seconds or 0) * SECOND))


def _build_file(row: Row, mime_type: str, name: str, size: int | None) -> File:
    return File(
        first_seen=convert_time(row["ts"]),
        src=row["orig_h"] or "",
        dst=row["resp_h"] or "",
        dst_port=row["resp_p"],
        is_upload=bool(row.get("is_orig")),
        mime_type=mime_type,
        name=name,
        size=size,
        sha256=row.get("sha256") or "",
        count=row["count"],
    )
