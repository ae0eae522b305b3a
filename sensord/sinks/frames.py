"""The logs, channels and hosts of an output directory as Polars frames."""

from pathlib import Path

import polars as pl

from sensord.formats.zeek.frames import RECORD_KINDS, TIME, scan_logs
from sensord.hunting.views import CHANNELS_FILE
from sensord.sinks.rotation import list_log_files

_NAMES = pl.List(pl.String)
_HOST_SCHEMA = {"ip": pl.String, **dict.fromkeys(("macs", "hostnames", "users", "incidents"), _NAMES)}
_CHANNEL_SCHEMA = {
    **dict.fromkeys(("src", "dst"), pl.String),
    **dict.fromkeys(("src_port", "dst_port", "ip_proto"), pl.Int64),
    "server_name": pl.String,
    **dict.fromkeys(("score", "duration", "interval", "jitter"), pl.Float64),
    **dict.fromkeys(("connections", "bytes_sent", "bytes_received", "client_count"), pl.Int64),
    "is_popular": pl.Boolean,
    "ts": pl.String,
}


def list_kind_files(directory: Path, kind: str) -> list[Path]:
    """Return the log of `kind`, after the files that the daemon has rotated it to."""
    return [path for path in list_log_files(directory / f"{kind}.log") if path.is_file()]


def list_record_kinds(directory: Path) -> list[str]:
    return [kind for kind in RECORD_KINDS if list_kind_files(directory, kind)]


def scan_records(directory: Path, kind: str, with_community_id: bool = True) -> pl.LazyFrame:
    """Return the rows of `kind`.log. Those with a `uid` get their connection's `community_id`."""
    rows = scan_logs(kind, list_kind_files(directory, kind))
    if kind == "conn" or not with_community_id or "uid" not in rows.collect_schema():
        return rows
    connections = scan_records(directory, "conn").select("uid", "community_id").unique("uid")
    return rows.join(connections, "uid", "left", maintain_order="left")


def scan_channels(directory: Path) -> pl.LazyFrame:
    """Return every channel, by descending score, with the `uid` and `community_id` of its first connection."""
    keys = {"ts": "ts", "id.orig_h": "src", "id.orig_p": "src_port", "id.resp_p": "dst_port"}
    connections = scan_records(directory, "conn").select(*keys, "uid", "community_id").rename(keys)
    channels = _scan_lines(directory / CHANNELS_FILE, _CHANNEL_SCHEMA).with_columns(_parse_times("ts"))
    joined = channels.join(connections.unique([*keys.values()]), [*keys.values()], "left", maintain_order="left")
    return joined.drop("ts", "src_port").sort("score", descending=True, maintain_order=True)


def scan_hosts(directory: Path) -> pl.LazyFrame:
    return _scan_lines(directory / "hosts.jsonl", _HOST_SCHEMA)


def _scan_lines(path: Path, columns: dict) -> pl.LazyFrame:
    schema = columns | dict.fromkeys(("first_seen", "last_seen"), pl.String)
    has_rows = path.is_file() and path.stat().st_size
    rows = pl.scan_ndjson(path.absolute(), schema=schema) if has_rows else pl.LazyFrame(schema=schema)
    return rows.with_columns(_parse_times("first_seen", "last_seen"))


def _parse_times(*names: str) -> pl.Expr:
    return pl.col(names).str.strptime(TIME, "%Y-%m-%dT%H:%M:%S%.fZ")
