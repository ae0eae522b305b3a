"""Zeek's log format, as TSV or JSON."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, BinaryIO

import msgspec

Columns = Sequence[tuple[str, str]]  # pairs of a column name and a Zeek type

UNSET, EMPTY = "-", "(empty)"
_NEEDS_ESCAPE = re.compile(r"[^ -\[\]-~]")  # a backslash, or anything but printable ASCII


def format_header(path: str, columns: Columns) -> bytes:
    names, types = zip(*columns, strict=True)
    lines = [("#set_separator", ","), ("#empty_field", EMPTY), ("#unset_field", UNSET), ("#path", path)]
    lines += [("#open", _format_current_time())]
    rest = "".join("\t".join(line) + "\n" for line in [*lines, ("#fields", *names), ("#types", *types)])
    return f"#separator \\x09\n{rest}".encode()


def format_footer() -> bytes:
    return f"#close\t{_format_current_time()}\n".encode()


def _format_current_time() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d-%H-%M-%S}"


def _escape_as_hex(character: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogatepass"))


def _escape_match(match: re.Match[str]) -> str:
    character = match[0]
    if character == "\\":
        return "\\\\"
    return character if character.isprintable() else _escape_as_hex(character)


def _format_cell(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return UNSET if value is None else "FT"[value]
    if isinstance(value, int | float):
        return f"{value:.6f}" if isinstance(value, float) else str(value)
    if isinstance(value, list):
        return ",".join(_format_cell(member).replace(",", _escape_as_hex(",")) for member in value) or EMPTY
    text = _NEEDS_ESCAPE.sub(_escape_match, value)
    if text in (UNSET, EMPTY) or text.startswith(("#", '"')):  # readers would parse it as a marker or a quote
        return _escape_as_hex(text[0]) + text[1:]
    return text or EMPTY


class ZeekLog:
    """A log whose values are numbers, booleans, strings or lists of them. A column missing from a row is unset."""

    def __init__(self, file: BinaryIO, path: str, columns: Columns, as_json: bool = False) -> None:
        self._file, self._as_json = file, as_json
        self._names = [name for name, _ in columns]
        if not as_json:
            file.write(format_header(path, columns))

    def write_row(self, row: Mapping[str, Any]) -> None:
        if self._as_json:
            line = msgspec.json.encode({name: row[name] for name in self._names if row.get(name) is not None})
        else:
            line = "\t".join(_format_cell(row.get(name)) for name in self._names).encode()
        self._file.write(line + b"\n")

    def close(self) -> None:
        if not self._as_json:
            self._file.write(format_footer())
