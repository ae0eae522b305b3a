"""Read the Zeek logs that sensord wrote, as TSV or JSON, into typed Polars frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from sensord.analyzers.registry import RECORD_TYPES
from sensord.formats.zeek.application_logs import LOGGED_PATHS
from sensord.formats.zeek.conn_log import list_conn_columns
from sensord.formats.zeek.log import EMPTY, UNSET

RECORD_KINDS = ("conn", *LOGGED_PATHS)
TIME = pl.Datetime("us", "UTC")
_STORED_TYPES: dict[str, Any] = {
    **dict.fromkeys(("count", "int", "port"), pl.Int64),
    **dict.fromkeys(("time", "interval", "double"), pl.Float64),
    "bool": pl.Boolean,
}
# The printable characters that a TSV cell escapes. The escapes of unprintable bytes are kept.
_ESCAPES = {"\\\\": "\\", **{f"\\x{ord(character):02x}": character for character in ',#"-('}}


def scan_logs(kind: str, paths: Sequence[Path]) -> pl.LazyFrame:
    """Return the rows of the logs `paths` of `kind`. Times are TIME, intervals are seconds, and unset cells null."""
    if kind == "conn":
        types = {name: zeek_type for name, zeek_type, _ in list_conn_columns([])}
    else:
        types = {column.name: column.zeek_type for column in RECORD_TYPES[kind].logged_columns}
    schema = {name: _get_stored_type(zeek_type) for name, zeek_type in types.items()}
    parts = [_scan_file(path, schema) for path in paths if path.stat().st_size]
    times = pl.col(name for name, zeek_type in types.items() if zeek_type == "time")
    frame = pl.concat([pl.LazyFrame(schema=schema), *parts], how="diagonal")
    return frame.with_columns((times * 1e6).round().cast(pl.Int64).cast(TIME))


def _get_stored_type(zeek_type: str) -> Any:
    item_type = zeek_type.partition("[")[2].removesuffix("]")
    return pl.List(_get_stored_type(item_type)) if item_type else _STORED_TYPES.get(zeek_type, pl.String)


def _scan_file(path: Path, schema: dict[str, Any]) -> pl.LazyFrame:
    with path.open("rb") as log:
        if log.read(1) == b"{":
            return pl.scan_ndjson(path.absolute(), schema=schema)
        names = next((line.decode().split()[1:] for line in log if line.startswith(b"#fields")), [])
    if "ts" not in names:
        raise pl.exceptions.SchemaError(f"{path.name} has no #fields line with the column ts")
    cells = pl.scan_csv(
        path,
        separator="\t",
        comment_prefix="#",
        quote_char=None,
        has_header=False,
        schema=dict.fromkeys(names, pl.String),
        null_values=UNSET,
        glob=False,
        raise_if_empty=False,
    )
    return cells.select(_parse_cell(pl.col(name), schema[name]).alias(name) for name in names if name in schema)


def _parse_cell(cell: pl.Expr, dtype: Any) -> pl.Expr:
    if isinstance(dtype, pl.List):
        return cell.str.split(",").list.filter(pl.element() != EMPTY).list.eval(_parse_cell(pl.element(), dtype.inner))
    if dtype == pl.String:
        return pl.when(cell == EMPTY).then(pl.lit("")).otherwise(cell.str.replace_many(_ESCAPES))
    return cell == "T" if dtype == pl.Boolean else cell.cast(dtype)
