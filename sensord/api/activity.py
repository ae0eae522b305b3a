"""Everything that the logs of an output directory show of some hosts, or of a domain, in order of time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from sensord.formats.zeek.frames import TIME
from sensord.incidents.incident import Incident
from sensord.sinks.frames import list_record_kinds, scan_records

# By log path: the columns that describe a record. Any other log is described by all its string columns.
_DESCRIBING_COLUMNS = {
    "conn": "proto service",
    "dns": "qtype_name query rcode_name answers",
    "http": "method url status_code resp_mime_types",
    "ssl": "version server_name ja4",
    "files": "mime_type filename sha256",
    "dhcp": "msg_types assigned_addr mac host_name",
    "kerberos": "request_type client service error_msg",
    "ntlm": "domainname username hostname",
    "smb_files": "action path name",
    "ssh": "client server",
}
_NAME_COLUMNS = {"dns": "query", "http": "host", "ssl": "server_name"}
_ENDPOINTS = {"id.orig_h": "src", "id.resp_h": "dst", "id.resp_p": "dst_port"}
_SCHEMA: dict[str, Any] = {
    "time": TIME,
    "log": pl.String,
    "src": pl.String,
    "dst": pl.String,
    "dst_port": pl.Int64,
    "text": pl.String,
    "count": pl.Int64,
    "last_seen": TIME,
    "bytes_sent": pl.Int64,
    "bytes_received": pl.Int64,
    "uid": pl.String,
}


def read_host_events(directory: Path, addresses: Sequence[str]) -> list[pl.LazyFrame]:
    is_involved = pl.col("src").is_in(addresses) | pl.col("dst").is_in(addresses)
    return [_describe_rows(kind, rows.filter(is_involved)) for kind, rows in _scan_logs(directory).items()]


def read_domain_events(directory: Path, domain: str) -> tuple[list[pl.LazyFrame], list[str]]:
    """Return the events of `domain` and its subdomains, and the addresses that DNS gave for them.

    A connection belongs to the domain if it names it, or names no other and goes to an address that DNS gave.
    """
    logs = _scan_logs(directory)
    names = {kind: pl.col(column) for kind, column in _NAME_COLUMNS.items() if kind in logs}
    own = {kind: logs[kind].filter(_match_domain(name, domain)).collect() for kind, name in names.items()}
    answers = own["dns"]["answers"].explode().drop_nulls() if "dns" in own else pl.Series([], dtype=pl.String)
    addresses = answers.filter(answers.str.contains(r"^[\d.]+$|^[\da-f]*:[\da-f:.]+$")).unique(maintain_order=True)
    is_resolved = pl.col("dst").is_in(addresses.to_list())
    requests = {kind: name for kind, name in names.items() if kind != "dns"}
    own_uids = [uid for kind in requests for uid in own[kind]["uid"]]
    other_uids = [
        uid
        for kind, name in requests.items()
        for uid in logs[kind].filter(is_resolved, name.str.contains("[A-Za-z]")).select("uid").collect().to_series()
    ]
    is_related = pl.col("uid").is_in(own_uids) | (is_resolved & ~pl.col("uid").is_in(other_uids))
    frames = {kind: rows.filter(is_related) for kind, rows in logs.items()}
    frames |= {"dns": own["dns"].lazy()} if "dns" in own else {}
    return [_describe_rows(kind, rows) for kind, rows in frames.items()], addresses.to_list()


def merge_events(
    events: Sequence[pl.LazyFrame], incidents: Sequence[Incident], domain: str, keeps_repeats: bool
) -> pl.DataFrame:
    """Sort `events` and the stages of `incidents` by time. Unless `keeps_repeats`, equal events become one row.

    With a `domain`, only its own stages are kept.
    """
    stages = [
        {"time": time, "last_seen": last, "log": "incident", "src": each.src, "dst": dst, "text": text, "count": 1}
        for each in incidents
        for time, last, dst, text in [
            (stage.time, stage.last_seen, stage.server, f"{each.title} {each.id}, {stage.name}: {stage.text}")
            for stage in each.stages
            if not domain or f".{stage.server}".endswith(f".{domain}")
        ]
        or [(each.first_seen, each.last_seen, each.dst, f"{each.title} {each.id}")]
    ]
    rows = pl.concat([pl.LazyFrame(stages, _SCHEMA), *events], how="diagonal").sort("time", maintain_order=True)
    if not keeps_repeats:
        sizes = pl.col("bytes_sent", "bytes_received")
        rows = rows.group_by("log", "src", "dst", "dst_port", "text", maintain_order=True).agg(
            pl.col("time", "uid").first(),
            pl.col("last_seen").max(),
            pl.col("count").sum(),
            pl.when(sizes.count() > 0).then(sizes.sum()),
        )
    return rows.select(*_SCHEMA).collect()


def _scan_logs(directory: Path) -> dict[str, pl.LazyFrame]:
    """Return each log that has hosts, with the columns `uid`, `src`, `dst` and `dst_port`."""
    logs = {kind: scan_records(directory, kind, False) for kind in list_record_kinds(directory) if kind != "x509"}
    if "dhcp" in logs:
        endpoints = pl.coalesce("assigned_addr", "client_addr", "requested_addr"), pl.col("server_addr"), pl.lit(67)
        renamed = (value.alias(name) for name, value in zip(_ENDPOINTS, endpoints, strict=True))
        logs["dhcp"] = logs["dhcp"].with_columns(*renamed, uid=pl.col("uids").list.first())
    if "conn" in logs:  # dns.log shows these better
        logs["conn"] = logs["conn"].filter(pl.col("service").ne_missing("dns") | ("dns" not in logs))
    return {kind: rows.rename(_ENDPOINTS) for kind, rows in logs.items()}


def _match_domain(names: pl.Expr, domain: str) -> pl.Expr:
    return ("." + names.str.to_lowercase().str.replace(r"\.?(:\d+)?$", "")).str.ends_with(f".{domain}")


def _describe_rows(kind: str, rows: pl.LazyFrame) -> pl.LazyFrame:
    if kind == "http":
        uri = pl.col("uri")
        rows = rows.with_columns(
            url=pl.when(uri.str.starts_with("/")).then(pl.coalesce("host", "dst") + uri).otherwise(uri)
        )
    if kind == "files":  # the others are pages and images, which http.log already shows
        rows = rows.filter(pl.col("sha256").is_not_null() | pl.col("filename").is_not_null())
    schema = rows.collect_schema()
    strings = (name for name, dtype in schema.items() if dtype == pl.String and name not in ("uid", "src", "dst"))
    cells = (
        pl.col(name).list.join(",") if isinstance(schema[name], pl.List) else pl.col(name).cast(pl.String)
        for name in _DESCRIBING_COLUMNS.get(kind, "").split() or strings
    )
    sizes = {"bytes_sent": pl.col("orig_bytes"), "bytes_received": pl.col("resp_bytes")} if kind == "conn" else {}
    return rows.select(
        "src",
        "dst",
        "uid",
        dst_port=pl.col("dst_port").cast(pl.Int64),
        time="ts",
        last_seen="ts",
        log=pl.lit(kind),
        text=pl.concat_str(cells, separator=" ", ignore_nulls=True),
        count=pl.lit(1, pl.Int64),
        **sizes,
    )
