"""The logs that plugins write, in Zeek's format."""

from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, NamedTuple

from sensord.formats.zeek.log import Columns, ZeekLog


class LogRow(NamedTuple):
    path: str
    columns: Columns
    cells: dict[str, Any]


class PluginLogs:
    """Opens each log with `open_file` when its first row is written."""

    def __init__(self, open_file: Callable[[str], BinaryIO], as_json: bool) -> None:
        self._open_file, self._as_json = open_file, as_json
        self._logs: dict[str, ZeekLog] = {}

    def write(self, rows: Iterable[LogRow]) -> None:
        for path, columns, cells in rows:
            if path not in self._logs:
                self._logs[path] = ZeekLog(self._open_file(f"{path}.log"), path, columns, self._as_json)
            self._logs[path].write_row(cells)

    def close(self) -> None:
        for log in self._logs.values():
            log.close()
