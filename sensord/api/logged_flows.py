"""Find an incident's connections in the conn.log that was written with it."""

from ipaddress import ip_address, ip_network
from pathlib import Path

import polars as pl

from sensord.errors import SensordError
from sensord.incidents.incident import Incident
from sensord.incidents.selection import Selection
from sensord.util.text import escape_unprintable

DISPLAYED_COLUMNS = (
    "ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto service duration orig_bytes resp_bytes conn_state"
)
_TOLERANCE_SECONDS = 1e-6  # the rounding error of a floating-point timestamp


def read_logged_flows(path: Path, incident: Incident, limit: int) -> tuple[list[dict[str, str]], int]:
    """Return the earliest `limit` connections of `incident` in `path`, and their total count."""
    try:
        return _query_flows(path, incident, limit)
    except (pl.exceptions.PolarsError, UnicodeDecodeError) as error:
        cause = escape_unprintable(str(error).partition("\n")[0], 200)
        raise SensordError(f"{path} is not as sensord wrote it ({cause}); restore it, or move it away") from None


def _query_flows(path: Path, incident: Incident, limit: int) -> tuple[list[dict[str, str]], int]:
    start = pl.col("ts").cast(pl.Float64)
    end = start + pl.col("duration").cast(pl.Float64, strict=False).fill_null(0)
    matching = _scan_conn_log(path).filter(
        pl.any_horizontal(False, *map(_build_predicate, incident.selections)),
        start >= 0,
        start <= incident.last_seen.timestamp() + _TOLERANCE_SECONDS,
        end >= incident.first_seen.timestamp() - _TOLERANCE_SECONDS,
    )
    earliest = matching.select(DISPLAYED_COLUMNS.split()).sort(start, "uid").head(limit).fill_null("-")
    flows, count = pl.collect_all([earliest, matching.select(pl.len())], engine="streaming")
    return flows.to_dicts(), count.item()


def _scan_conn_log(path: Path) -> pl.LazyFrame:
    with path.open() as log:
        if log.read(1) == "{":
            return pl.scan_ndjson(path, schema=dict.fromkeys([*DISPLAYED_COLUMNS.split(), "ip_proto"], pl.String))
        names = next((line.split()[1:] for line in log if line.startswith("#fields")), [])
    schema = dict.fromkeys(names, pl.String)
    return pl.scan_csv(
        path, separator="\t", comment_prefix="#", has_header=False, schema=schema, glob=False, raise_if_empty=False
    )


def _build_predicate(selection: Selection) -> pl.Expr:
    def matches_endpoint(suffix: str, value: object) -> pl.Expr:
        return (pl.col(f"id.orig_{suffix}") == str(value)) | (pl.col(f"id.resp_{suffix}") == str(value))

    return pl.all_horizontal(
        *(matches_endpoint("h", host) for host in selection.hosts),
        selection.protocol is None or pl.col("ip_proto") == str(selection.protocol),
        selection.port is None or matches_endpoint("p", selection.port),
        *(_match_network(pl.col(f"id.{end}_h"), selection) for end in ("orig", "resp") if selection.network),
    )


def _match_network(column: pl.Expr, selection: Selection) -> pl.Expr:
    """True for the addresses in `column` that are in `selection.network` or `selection.hosts`."""
    network = ip_network(selection.network)

    def is_in_network(address: str) -> bool:
        try:
            return ip_address(address) in network
        except ValueError:
            return False

    def match_batch(addresses: pl.Series) -> pl.Series:
        return addresses.is_in([*selection.hosts, *filter(is_in_network, addresses.unique())])

    return column.map_batches(match_batch, pl.Boolean, is_elementwise=True)
