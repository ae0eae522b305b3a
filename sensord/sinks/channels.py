"""Write scored channels as JSON lines."""

from functools import cache
from typing import BinaryIO

from sensord.analyzers.batches import RecordBatch
from sensord.formats.layout import TIME, Field, Layout
from sensord.formats.zeek.application_logs import build_json_field
from sensord.hunting.channels import CHANNEL_RECORD

_CHUNK_ROWS = 4096
_KEYS = {"id.orig_h": "src", "id.orig_p": "src_port", "id.resp_h": "dst", "id.resp_p": "dst_port"}


@cache
def _build_layout() -> Layout:
    fields: list[Field] = []
    for column in CHANNEL_RECORD.logged_columns:
        key = f'{"," if fields else "{"}"{_KEYS.get(column.name, column.name)}":'
        if column.zeek_type == "time":
            fields.append(Field(TIME, column.field, f'{key}"', '"', choices=["Y-m-dTH:M:S.fZ"]))
        elif column.name != "uid":
            fields.append(build_json_field(column, key))
    return Layout(CHANNEL_RECORD.dtype, fields, "}\n")


def write_channel_lines(columns: RecordBatch, file: BinaryIO) -> None:
    """Write a line of channels.jsonl for each row of `columns`, a batch of CHANNEL_RECORD."""
    for start in range(0, len(columns), _CHUNK_ROWS):
        rows = columns.rows[start : start + _CHUNK_ROWS]
        file.write(_build_layout().render_records(rows, record_text=columns.text)[0].data)
