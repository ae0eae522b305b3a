"""The parser of manifests: tables that list captures and their labels."""

import csv
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from sensord.errors import SensordError

_SEPARATORS = "\t,;|"
_MAX_HEADER_CHARACTERS = 4096  # a title may precede the header
_MAX_COLUMNS = 24  # a wider table is a feature table with a `file` column
_REQUIRED, _OPTIONAL = ("file", "label"), ("attacker_ips", "victim_ips", "background")


class ManifestEntry(NamedTuple):
    path: Path
    label: str
    attackers: tuple[str, ...]
    victims: tuple[str, ...]
    background: str


def is_manifest(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = _find_header(file.read(_MAX_HEADER_CHARACTERS).split("\n"))
    return header is not None and len(header[2]) <= _MAX_COLUMNS


def read_entries(path: Path) -> list[ManifestEntry]:
    lines = path.read_text("utf-8-sig", errors="surrogateescape").splitlines(keepends=True)
    start, separator, names = _find_header(lines) or (len(lines), ",", [])
    entries, rows = [], csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    try:
        if repeated := [name for name in (*_REQUIRED, *_OPTIONAL) if names.count(name) > 1]:
            raise ValueError(f"two columns are called {repeated[0]}")
        for row in rows:
            if any(cell.strip() for cell in row) and _normalize_names(row) != names:
                entries.append(_parse_entry(path.parent, names, [cell.strip() for cell in row]))
    except (ValueError, csv.Error) as error:
        raise SensordError(f"{path}, line {start + rows.line_num}: {error}; correct the manifest") from None
    if not entries:
        raise SensordError(f"{path}: a manifest needs the columns `file` and `label`, and some rows, in UTF-8")
    return entries


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Return the header's line number, separator and column names, or None."""
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            names = _normalize_names(line.replace('"', "").split(separator))
            if set(_REQUIRED) <= set(names):
                return number, separator, names
    return None


def _normalize_names(cells: list[str]) -> list[str]:
    return ["_".join(cell.lower().replace("-", " ").split()) for cell in cells]


def _parse_entry(directory: Path, names: list[str], row: list[str]) -> ManifestEntry:
    cells = dict.fromkeys((*_REQUIRED, *_OPTIONAL), "") | dict(zip(names, row, strict=False))
    if any(row[len(names) :]):
        raise ValueError("the row has more cells than the header (separate addresses with spaces)")
    if not cells["file"]:
        raise ValueError("the row names no file")
    if not cells["label"].isprintable() or "\0" in cells["file"]:
        raise ValueError("the file or label holds a control character")
    attackers, victims = (
        tuple(str(ip_address(host)) for host in cells[side].replace(",", " ").replace(";", " ").split())
        for side in ("attacker_ips", "victim_ips")
    )
    return ManifestEntry(
        directory / cells["file"],
        cells["label"],
        attackers,
        victims,
        cells["background"].lower(),
    )
