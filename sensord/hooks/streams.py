"""Log streams that plugins create."""

import re
from collections.abc import Mapping
from ipaddress import ip_address
from typing import Any

import msgspec
import numpy as np

from sensord.formats.zeek.application_logs import LOGGED_PATHS
from sensord.formats.zeek.plugin_logs import LogRow
from sensord.util.text import escape_unprintable

MAX_STREAMS = 64
MAX_CELL_LENGTH = 4096
_RESERVED_PATHS = ("conn", "notice", *LOGGED_PATHS)
_TYPES: dict[str, type] = {"bool": bool} | dict.fromkeys(("string", "enum", "addr"), str)
_TYPES |= dict.fromkeys(("count", "int", "port"), int) | dict.fromkeys(("time", "interval", "double"), float)


def _get_element_type(zeek_type: str) -> str:
    return re.sub(r"^(?:set|vector)\[(.*)\]$", r"\1", zeek_type)


def _convert_cell(value: Any, zeek_type: str) -> Any:
    if value is None:
        return None
    if (member := _get_element_type(zeek_type)) != zeek_type:
        members = sorted(value) if isinstance(value, set | frozenset) else msgspec.convert(value, list)
        return [_convert_cell(element, member) for element in members]
    if zeek_type == "addr":
        return escape_unprintable(str(ip_address(value)))
    if isinstance(value, str | bytes) and _TYPES[zeek_type] is str:
        return escape_unprintable(value, MAX_CELL_LENGTH)
    return msgspec.convert(value.item() if isinstance(value, np.generic) else value, _TYPES[zeek_type])


class LogStream:
    def __init__(self, path: str, columns: Mapping[str, str], rows: list[LogRow]) -> None:
        self._path, self._types, self._columns, self._rows = path, columns, tuple(columns.items()), rows

    def write(self, **row: object) -> None:
        """Append a row. Omitted columns are unset."""
        if unknown := row.keys() - self._types.keys():
            raise ValueError(f"{self._path}.log has no column {', '.join(sorted(unknown))}")
        cells = {name: _convert_cell(value, self._types[name]) for name, value in row.items()}
        self._rows.append(LogRow(self._path, self._columns, cells))


class Streams:
    def __init__(self) -> None:
        self._paths = set(_RESERVED_PATHS)
        self._rows: list[LogRow] = []

    def create_stream(self, path: str, columns: Mapping[str, str]) -> LogStream:
        if not re.fullmatch(r"[\w-]{1,64}", path, re.ASCII) or path in self._paths:
            raise ValueError(f"invalid log name {path!r}: it must match [\\w-]{{1,64}} and not be in use")
        if len(self._paths) >= MAX_STREAMS + len(_RESERVED_PATHS):
            raise ValueError(f"the limit of {MAX_STREAMS} log streams has been reached")
        for name, zeek_type in columns.items():
            if not re.fullmatch(r"[\w.]+", name, re.ASCII) or _get_element_type(zeek_type) not in _TYPES:
                raise ValueError(f"invalid column {name!r} of type {zeek_type!r}; the types are {', '.join(_TYPES)}")
        self._paths.add(path)
        return LogStream(path, columns, self._rows)

    def drain_rows(self) -> list[LogRow]:
        rows = self._rows[:]
        del self._rows[: len(rows)]
        return rows
