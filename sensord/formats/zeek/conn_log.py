"""Zeek's conn.log."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from sensord.flows.connections import STATES
from sensord.flows.summaries import SUMMARY, TRANSPORTS
from sensord.formats.layout import ADDRESS, CHARACTERS, INTEGER, LITERAL, SECONDS, WORD, Field, Layout
from sensord.formats.zeek.log import ZeekLog
from sensord.payload.signatures import Service

Column = tuple[str, str, Field]  # the column name, its Zeek type and the field that renders its value


def list_conn_columns(services: Sequence[Service]) -> list[Column]:
    def make_count_columns(*names: str) -> list[Column]:
        return [(name, "count", Field(INTEGER, name)) for name in names]

    return [
        ("ts", "time", Field(SECONDS, "start")),
        ("uid", "string", Field(CHARACTERS, "uid")),
        ("id.orig_h", "addr", Field(ADDRESS, "orig_h")),
        ("id.orig_p", "port", Field(INTEGER, "orig_p")),
        ("id.resp_h", "addr", Field(ADDRESS, "resp_h")),
        ("id.resp_p", "port", Field(INTEGER, "resp_p")),
        ("proto", "enum", Field(WORD, "transport", choices=TRANSPORTS)),
        ("service", "string", Field(WORD, "service", choices=[service.name for service in services])),
        ("duration", "interval", Field(SECONDS, "duration")),
        *make_count_columns("orig_bytes", "resp_bytes"),
        ("conn_state", "string", Field(WORD, "state", choices=STATES)),
        ("local_orig", "bool", Field(WORD, "local_orig", choices="FT")),
        ("local_resp", "bool", Field(WORD, "local_resp", choices="FT")),
        *make_count_columns("missed_bytes"),
        ("history", "string", Field(CHARACTERS, "history")),
        *make_count_columns("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes"),
        ("tunnel_parents", "set[string]", Field(LITERAL, 0, "-")),
        ("ip_proto", "count", Field(INTEGER, "protocol")),
        ("community_id", "string", Field(CHARACTERS, "community_id")),
    ]


def build_json_fields(columns: Sequence[Column]) -> list[Field]:
    """Return the fields of a JSON object, including the opening brace. The first column must never be unset."""
    members: list[Field] = []
    for name, zeek_type, field in columns:
        quote = '"' if zeek_type in ("string", "addr", "enum") else ""
        before = f'{"," if members else "{"}"{name}":{quote}{field.before}'
        choices = ("false", "true") if zeek_type == "bool" else field.choices
        if field.kind != LITERAL:
            members.append(field._replace(before=before, after=quote, choices=choices))
    return members


class ConnLog(ZeekLog):
    def __init__(self, file: BinaryIO, services: Sequence[Service], as_json: bool = False) -> None:
        columns = list_conn_columns(services)
        super().__init__(file, "conn", [(name, zeek_type) for name, zeek_type, _ in columns], as_json)
        first, *rest = (field for _, _, field in columns)
        cells = [first, *(field._replace(before="\t" + field.before, unset="\t-") for field in rest)]
        self._layout = Layout(SUMMARY, build_json_fields(columns), "}\n") if as_json else Layout(SUMMARY, cells)

    def write(self, summaries: np.ndarray) -> None:
        self._file.write(self._layout.render_records(summaries)[0].data)
