"""Render application records as the EVE events that `events.py` declares."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import groupby

import msgspec
import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.analyzers.schema import MISSING, Column, RecordType
from sensord.flows.summaries import FLOW_ID_BITS
from sensord.formats.eve.events import EVENTS, Event, Member
from sensord.formats.layout import CLOSER, LITERAL, TIME, Field, Layout
from sensord.formats.zeek.application_logs import build_json_field

_COMMON_KEYS = {
    "flow_id": "connection_id",
    "src_ip": "orig_h",
    "src_port": "orig_p",
    "dest_ip": "resp_h",
    "dest_port": "resp_p",
}


class _EventRenderer:
    """Copies the members of `event` to a batch with a column for each, and renders that."""

    def __init__(self, event: Event) -> None:
        self.event, source_type = event, RECORD_TYPES[event.path]
        self._members = [*event.members, *([event.proto] if isinstance(event.proto, Member) else [])]
        self._columns = [
            Column(f"member_{index}", member.zeek_type or source_type.get_column(member.column).zeek_type)
            for index, member in enumerate(self._members)
        ]
        self._record_type = RecordType(event.event_type, self._columns)

    def render_events(self, source: RecordBatch) -> memoryview:
        if self.event.required_columns:
            source = source[np.any([source.rows[name] != MISSING for name in self.event.required_columns], axis=0)]
        batch = RecordBatch(self._record_type, np.empty(len(source), self._record_type.dtype), source.text)
        for field in "ts", *_COMMON_KEYS.values():
            batch.rows[field] = source.rows[field]
        batch.rows["connection_id"] &= FLOW_ID_BITS
        for member, column in zip(self._members, self._columns, strict=True):
            source_column = source.record_type.get_column(member.column)
            if not member.convert:
                batch.rows[column.field] = source.rows[source_column.field]
                continue
            if source_column.is_text:
                values, value_indices = source.get_distinct_values(member.column)
            else:
                _, first_rows, value_indices = np.unique(source.rows[source_column.field], True, True)
                values = source[first_rows].get_values(member.column)
            if member is self.event.proto:  # it has a value in every row
                values = [value or "" for value in values]
            converted = [None if value is None else member.convert(value) for value in values]
            batch.set_values(column.name, converted, value_indices)
        return self._layout.render_records(batch.rows, record_text=batch.text)[0].data

    @cached_property
    def _layout(self) -> Layout:
        event, get_column = self.event, self._record_type.get_column
        fields = [
            Field(LITERAL, 0, "{"),
            Field(TIME, "ts", '"timestamp":"', '",', choices=["Y-m-dTH:M:S.f+0000"]),
            Field(LITERAL, 0, f'"event_type":"{event.event_type}",'),
            *(build_json_field(get_column(field), f'"{key}":', ",") for key, field in _COMMON_KEYS.items()),
        ]
        if isinstance(event.proto, Member):
            fields.append(build_json_field(self._columns[-1], '"proto":', ","))
        elif event.proto:
            fields.append(Field(LITERAL, 0, f'"proto":"{event.proto}",'))
        constants = msgspec.json.encode(event.constants).decode()[:-1] + ("," if event.constants else "")
        fields.append(Field(LITERAL, 0, f'"{event.event_type}":{constants}'))
        keys = [member.key.rpartition(".") for member in event.members]
        for parent, group in groupby(zip(keys, self._columns, strict=False), lambda pair: pair[0][0]):
            fields += _build_object_fields(parent, {key[2]: column for key, column in group})
        return Layout(self._record_type.dtype, [*fields, Field(CLOSER, 0, "}}")])


def _build_object_fields(parent: str, columns: Mapping[str, Column]) -> list[Field]:
    """Return the fields for `columns`, by key, within the object `parent` if that is not empty."""
    fields = [
        Field(TIME, column.field, f'"{key}":"', '",', choices=["Y-m-dTH:M:S"])
        if column.zeek_type == "time"
        else build_json_field(column, f'"{key}":', ",")
        for key, column in columns.items()
    ]
    # The schema forbids empty arrays.
    fields = [field._replace(choices=["", field.choices[1]]) if "[" in field.before else field for field in fields]
    if not parent:
        return fields
    (key, column), *others = columns.items()
    if not parent.endswith("[]") and not others:  # the object is omitted with its only member
        return [build_json_field(column, f'"{parent}":{{"{key}":', "},")]
    if not parent.endswith("[]"):
        return [Field(LITERAL, 0, f'"{parent}":{{'), *fields, Field(CLOSER, 0, "},")]
    if column.item_type:  # an object for each item
        before, separator = f'"{parent[:-2]}":[{{"{key}":"', f'"}},{{"{key}":"'
        return [fields[0]._replace(before=before, after='"}],', choices=["", separator])]
    return [Field(LITERAL, 0, f'"{parent[:-2]}":[{{'), *fields, Field(CLOSER, 0, "}],")]


class EventFormatter:
    def __init__(self) -> None:
        self._renderers = [*map(_EventRenderer, EVENTS)]

    def render_events(self, records: Mapping[str, RecordBatch]) -> Iterator[memoryview]:
        """Yield the lines of each event type in `records`."""
        for renderer in self._renderers:
            if batch := records.get(renderer.event.path):
                yield renderer.render_events(batch)
