"""Read indicators from Zeek's intel files and from plain lists into a Polars frame."""

import csv
import re
from collections import Counter
from pathlib import Path

import polars as pl

from sensord import log
from sensord.errors import SensordError

_META_COLUMNS = ("meta.source", "meta.desc", "meta.if_in", "meta.do_notice", "meta.whitelist", "meta.remove")
_COLUMNS = ("indicator", "indicator_type", *_META_COLUMNS)
_HEADER = r'(?i)^"?(?:#fields"?(.)|indicator"?([\t,;| ]))'  # Zeek's, or the bare names of the columns
_TYPE_NAME = r"^(?:\w+::)?\w+$"
_MAX_REPORTED_LINES = 10
# How a plain list's value is typed, in order. HASH is any of FILE_HASH, CERT_HASH and JA3.
_TYPE_PATTERNS = {
    "ADDR": r"^(\d+(\.\d+){3}|\[?[\da-fA-F]*:[\da-fA-F.]*:[\da-fA-F:.]*\]?)$",
    "SUBNET": r"^(\d+(\.\d+){3}|\[?[\da-fA-F]*:[\da-fA-F:.]*\]?)/\d{1,3}$",
    "HASH": r"^([\da-fA-F]{32}|[\da-fA-F]{40}|[\da-fA-F]{64}|([\da-fA-F]{2}:){19}[\da-fA-F]{2})$",
    "JA4": r"^[tqd]\w{9}_[\da-f]{12}_[\da-f]{12}$",
    "URL": r"^(\w+://)?[^\s/]+/\S*$|^\w+://\S+$",
    "DOMAIN": r"^(\*\.)?[\w-]+(\.[\w-]+)+\.?$",
}


def report_lines(path: Path, line_numbers: pl.Series, problem: str) -> None:
    """Log a warning with the first of `line_numbers`, if there are any."""
    if count := len(line_numbers):
        numbers = ", ".join(map(str, line_numbers.sort().head(_MAX_REPORTED_LINES)))
        more = f" and {count - _MAX_REPORTED_LINES:,} more" if count > _MAX_REPORTED_LINES else ""
        log.warning(f"{path}: {'line' if count == 1 else 'lines'} {numbers}{more}: {problem}")


def read_intel_file(path: Path, counts: Counter[str]) -> pl.DataFrame:
    """Return `line_number` and the string _COLUMNS, null where unset. Malformed rows are reported and counted."""
    try:
        lines = pl.Series("line", path.read_text("utf-8-sig", errors="replace").split("\n"))
    except OSError as error:
        raise SensordError(f"{path}: {error.strerror}") from None
    line = pl.col("line")
    frame = lines.to_frame().with_row_index("line_number", 1)
    headers = frame.filter(line.str.contains(_HEADER)).rows()
    frame = frame.filter(line.str.contains(r'[^\s",;|]'), ~line.str.contains(r'^\s*"?#'))
    if headers:
        ends = [number for number, _ in headers[1:]] + [len(lines) + 1]
        tables = [
            _parse_table(path, header, frame.filter(pl.col("line_number").is_between(start, end, "none")), counts)
            for (start, header), end in zip(headers, ends, strict=True)
        ]
        items, expected = pl.concat(tables), "no indicator and type; separate the columns with tabs"
    else:
        items = _parse_list(path, frame)
        expected = "not an address, subnet, domain, URL, hash or JA4; a table needs a #fields line"
    malformed = items.filter(pl.col("indicator_type").is_null())["line_number"]
    if len(malformed) == len(items) > 0:
        raise SensordError(f"{path}: line {malformed[0]}: {expected}")
    report_lines(path, malformed, f"{expected}. Skipped")
    counts["malformed rows"] += len(malformed)
    return items.drop_nulls("indicator_type")


def _select_columns(frame: pl.DataFrame) -> pl.DataFrame:
    absent = {name: pl.lit(None, pl.String) for name in _COLUMNS if name not in frame.columns}
    return frame.with_columns(**absent).select("line_number", *_COLUMNS)


def _parse_list(path: Path, lines: pl.DataFrame) -> pl.DataFrame:
    """Parse a value a line, possibly defanged, in the format of a hosts file, or followed by a comment."""
    value = (
        pl.col("line")
        .str.replace(r"\s+[#;].*", "")
        .str.strip_chars(' \t",;')
        .str.replace(r"^(0\.0\.0\.0|127\.0\.0\.1)\s+", "")
        .str.replace_many({"[.]": ".", "[:]": ":", "hxxp://": "http://", "hxxps://": "https://"})
    )
    untyped, typed = lines.select("line_number", indicator=value), []
    for name, pattern in _TYPE_PATTERNS.items():
        is_match = untyped["indicator"].str.contains(pattern)
        typed.append(untyped.filter(is_match).with_columns(indicator_type=pl.lit(f"Intel::{name}")))
        untyped = untyped.filter(~is_match)
    items = pl.concat([*typed, untyped], how="diagonal")
    return _select_columns(items.with_columns(pl.lit(path.name).alias("meta.source")))


def _parse_table(path: Path, header: str, lines: pl.DataFrame, counts: Counter[str]) -> pl.DataFrame:
    """Split the regular `lines` in Polars. Only those with quotes or a wrong cell count are parsed one by one."""
    match = re.match(_HEADER, header)
    assert match
    separator = match[1] or match[2]
    names = _split_cells(header[match.end() * bool(match[1]) :].lower(), separator)
    if not {"indicator", "indicator_type"} <= set(names):
        raise SensordError(f"{path}: the #fields line must have `indicator` and `indicator_type`")
    line = pl.col("line")
    is_regular = (line.str.count_matches(separator, literal=True) == len(names) - 1) & ~line.str.contains(
        '"', literal=True
    )
    split = (
        lines.filter(is_regular).select("line_number", line.str.split_exact(separator, len(names) - 1)).unnest("line")
    )
    cells = {name: pl.col(f"field_{names.index(name)}").str.strip_chars() for name in _COLUMNS if name in names}
    regular = split.select(
        "line_number", **{name: pl.when(~cell.is_in(["", "-"])).then(cell) for name, cell in cells.items()}
    )
    is_valid = pl.col("indicator").is_not_null() & pl.col("indicator_type").str.contains(_TYPE_NAME)
    regular = _select_columns(regular.with_columns(indicator_type=pl.when(is_valid).then("indicator_type")))

    rows, misaligned = [], []
    for line_number, text in lines.filter(~is_regular).iter_rows():
        item, cell_count = _parse_row(text, names, separator)
        rows.append((line_number, *map(item.get, _COLUMNS)))
        if item and cell_count != len(names):
            misaligned.append(line_number)
    report_lines(path, pl.Series(misaligned), f"not {len(names)} columns, as in the header. Loaded; check the metadata")
    counts["rows with a wrong column count"] += len(misaligned)
    return pl.concat([regular, pl.DataFrame(rows, regular.schema, orient="row")]).sort("line_number")


def _parse_row(line: str, names: list[str], header_separator: str) -> tuple[dict[str, str], int]:
    """Return the set cells and the cell count, with the first separator that gives an indicator and a type."""
    for separator in header_separator, "\t", ",", ";", "|", " ":
        cells = _split_cells(line, separator)
        item = {name: cell for name, cell in zip(names, cells, strict=False) if cell not in ("", "-")}
        is_aligned = separator == header_separator or len(cells) <= len(names)
        if is_aligned and "indicator" in item and re.match(_TYPE_NAME, item.get("indicator_type", "")):
            return item, len(cells)
    return {}, 0


def _split_cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    cells = line.split("\t") if separator == "\t" else next(csv.reader([line], delimiter=separator))
    return [re.sub(r'^"(.*)"$', r"\1", cell.strip()) for cell in cells]
