"""The header of a Zeek log in TSV. Joined files have several, and their columns may differ."""

import re

_ESCAPE = re.compile(rb"\\x([0-9a-fA-F]{2})|\\(\\)")


def unescape_cell(cell: bytes) -> bytes:
    return _ESCAPE.sub(lambda match: match[2] or bytes.fromhex(match[1].decode()), cell)


class Header:
    def __init__(self) -> None:
        self.separator, self.unset, self.empty = b"\t", b"-", b"(empty)"
        self.set_separator = b","
        self.fields: list[str] = []

    def parse_line(self, line: bytes) -> None:
        """Update the header from a line that starts with #."""
        name, *values = line.rstrip(b"\r\n").split(self.separator)
        if line.startswith(b"#separator "):
            self.separator = unescape_cell(line.removeprefix(b"#separator ").rstrip(b"\r\n")) or b"\t"
        elif name == b"#fields":
            self.fields = [value.decode(errors="replace") for value in values]
        elif name == b"#set_separator" and values:
            self.set_separator = unescape_cell(values[0]) or b","
        elif name == b"#unset_field" and values:
            self.unset = values[0]
        elif name == b"#empty_field" and values:
            self.empty = values[0]

    def parse_row(self, line: bytes) -> dict[str, str]:
        """Return the cells that are set, by field name. Raise ValueError if the cell count is wrong."""
        cells = zip(self.fields, line.split(self.separator), strict=True)
        absent = self.unset, self.empty
        return {
            name: unescape_cell(cell).decode(errors="backslashreplace") for name, cell in cells if cell not in absent
        }
