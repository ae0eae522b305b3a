"""A Zeek log in TSV, with label columns appended, as the lines of a plain tab-separated table."""

import re
from pathlib import Path

from sensord.errors import SensordError
from sensord.sources.logs.zeek_header import Header

_LABEL_SEPARATOR = re.compile(" {3,}")  # IoT-23 appends its labels with three spaces instead of a tab


class ZeekTableConverter:
    def __init__(self, path: Path) -> None:
        self._path, self._header = path, Header()
        self.column_names: list[str] = []
        self._has_label_separator = False

    def convert_lines(self, lines: list[str]) -> list[str]:
        """The data lines, with tabs between the cells and `-` for an unset or empty one."""
        rows = []
        for line in lines:
            if line.startswith("#"):
                self._read_header_line(line)
            else:
                rows.append("\t".join(self._split_cells(line.rstrip("\r\n"))) + "\n")
        return rows

    def _read_header_line(self, line: str) -> None:
        self._header.parse_line(line.encode())
        self._separator = self._header.separator.decode(errors="replace")
        self._null_values = {value.decode(errors="replace") for value in (self._header.unset, self._header.empty)}
        if line.startswith("#fields"):
            self._has_label_separator = bool(_LABEL_SEPARATOR.search(line))
            column_names = self._split_cells(line.rstrip())[1:]
            if self.column_names and column_names != self.column_names:
                raise SensordError(f"{self._path} has #fields lines with different columns; split it into its logs")
            self.column_names = column_names

    def _split_cells(self, line: str) -> list[str]:
        if self._has_label_separator:
            line = _LABEL_SEPARATOR.sub(lambda _: self._separator, line)
        return ["-" if cell in self._null_values else cell for cell in line.split(self._separator)]


def is_zeek_log(lines: list[str]) -> bool:
    """Whether a file that starts with `lines` has Zeek's header."""
    return lines[0].startswith("#") and any(line.startswith("#fields") for line in lines)
