"""Zeek's dns.log, http.log and the other application logs, derived from the record declarations."""

from functools import cache
from typing import BinaryIO

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.analyzers.schema import Column, RecordType
from sensord.formats import layout
from sensord.formats.layout import Field, Layout
from sensord.formats.zeek.log import EMPTY, UNSET, ZeekLog

LOGGED_PATHS = tuple(path for path, record_type in RECORD_TYPES.items() if record_type.is_logged)
_KINDS = {"time": layout.SECONDS, "interval": layout.SECONDS, "bool": layout.WORD, "addr": layout.OPTIONAL_ADDRESS}
_NUMERIC_TYPES = ("count", "int", "port", "time", "interval", "double")


def build_json_field(column: Column, before: str, after: str = "") -> Field:
    """Return the field that writes `column` as a JSON value between `before` and `after`, unless it is missing."""
    quote = "" if (column.item_type or column.zeek_type) in (*_NUMERIC_TYPES, "bool") else '"'
    if column.item_type:
        choices = f"{before}[]{after}", f"{quote},{quote}"
        return Field(layout.JSON_TEXT, column.field, f"{before}[{quote}", f"{quote}]{after}", choices=choices)
    if column.is_text:
        return Field(layout.JSON_TEXT, column.field, f'{before}"', f'"{after}', choices=[f'{before}""{after}'])
    kind = _KINDS.get(column.zeek_type, layout.INTEGER)
    return Field(kind, column.field, before + quote, quote + after, choices=("false", "true"))


def _build_tsv_field(column: Column, before: str) -> Field:
    if column.is_text:
        choices = [before + EMPTY, ","] if column.item_type else [before + EMPTY]
        return Field(layout.TSV_TEXT, column.field, before, unset=before + UNSET, choices=choices)
    return Field(_KINDS.get(column.zeek_type, layout.INTEGER), column.field, before, unset=before + UNSET, choices="FT")


@cache
def _build_layout(record_type: RecordType, as_json: bool) -> Layout:
    columns = record_type.logged_columns
    if as_json:
        members = [build_json_field(column, f'"{column.name}":', ",") for column in columns]
        return Layout(record_type.dtype, [Field(layout.LITERAL, 0, "{"), *members, Field(layout.CLOSER, 0, "}")])
    return Layout(record_type.dtype, [_build_tsv_field(each, "" if each is columns[0] else "\t") for each in columns])


class ApplicationLog(ZeekLog):
    def __init__(self, file: BinaryIO, record_type: RecordType, as_json: bool = False) -> None:
        columns = [(column.name, column.zeek_type) for column in record_type.logged_columns]
        super().__init__(file, record_type.path, columns, as_json)
        self._layout = _build_layout(record_type, as_json)

    def write(self, batch: RecordBatch) -> None:
        self._file.write(self._layout.render_records(batch.rows, record_text=batch.text)[0].data)
