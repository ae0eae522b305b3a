"""Declarations of application records. Row layouts, logs, events and log parsers are derived from them."""

import keyword
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sensord.analyzers.heap import TEXT
from sensord.capture.records import ADDRESS

MISSING = -1  # an integer, both halves of an address, or the length of a text
INTEGER_TYPES = ("count", "int", "port", "bool", "time", "interval")  # times and intervals are in microseconds


class Labels(NamedTuple):
    """The names of the values of the integer field `source`. `default` formats a value that is not in `names`."""

    source: str
    names: Mapping[int, str]
    default: str = "unknown-{}"

    def get_name(self, key: int) -> str | None:
        return None if key == MISSING else self.names.get(key) or self.default.format(key) or None


@dataclass(frozen=True)
class Column:
    """A column with Zeek's name and type.

    INTEGER_TYPES are stored as int64, and `addr` as ADDRESS. All else is TEXT: `string`, `enum`, `bytes` (unescaped;
    never logged), and `vector[...]` and `set[...]`, whose items are text as Zeek writes it.
    """

    name: str
    zeek_type: str
    _: KW_ONLY
    is_logged: bool = True  # False: for detection and plugins only
    is_sensitive: bool = False  # may contain secrets: never written, published or passed to a plugin
    labels: Labels | None = None  # filled after postprocessing; kernels leave it missing

    def __post_init__(self) -> None:
        if self.is_logged and (self.is_sensitive or self.zeek_type == "bytes"):
            raise ValueError(f"column {self.name} is sensitive or of type bytes, and requires is_logged=False")

    @cached_property
    def field(self) -> str:
        """The name in the structured array: `id.orig_h` is `orig_h`, `san.dns` is `san_dns`, `from` is `from_`."""
        name = self.name.removeprefix("id.").replace(".", "_")
        return name + "_" * keyword.iskeyword(name)

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype("i8") if self.zeek_type in INTEGER_TYPES else ADDRESS if self.zeek_type == "addr" else TEXT

    @cached_property
    def is_text(self) -> bool:
        return self.dtype is TEXT

    @cached_property
    def item_type(self) -> str | None:
        """The Zeek type of the items of a vector or set; None for any other column."""
        return self.zeek_type.partition("[")[2].removesuffix("]") or None


type Postprocessor = Callable[[dict[str, Any]], None]  # updates one batch's {path: RecordBatch} in place


class RecordType:
    """A record whose Zeek log is `path`.log. `columns` starts with ts, uid, the endpoints and `connection_id`.

    `connection_id` is the `id` of the connection's summary, and `uid` its text form. `logs_connection` is False for a
    log without uid and endpoints. An `is_internal` record only carries data from a kernel to a postprocessor.
    `create_postprocessor` is called once per stage; its result runs on each batch that has rows of this type.
    If `is_logged` is False, the record is for detection and plugins only, and has no log.
    """

    def __init__(
        self,
        path: str,
        columns: Sequence[Column],
        *,
        logs_connection: bool = True,
        is_logged: bool = True,
        is_internal: bool = False,
        create_postprocessor: Callable[[], Postprocessor] | None = None,
    ) -> None:
        self.path, self.is_internal, self.create_postprocessor = path, is_internal, create_postprocessor
        self.is_logged = is_logged and not is_internal
        connection_columns = {
            "uid": "string",
            "id.orig_h": "addr",
            "id.orig_p": "port",
            "id.resp_h": "addr",
            "id.resp_p": "port",
        }
        self.columns = (
            Column("ts", "time"),
            *(Column(name, zeek_type, is_logged=logs_connection) for name, zeek_type in connection_columns.items()),
            Column("connection_id", "count", is_logged=False),
            *columns,
        )
        self.logged_columns = tuple(column for column in self.columns if column.is_logged)
        self._columns_by_name = {name: column for column in self.columns for name in (column.name, column.field)}
        # `next` links the rows of a pool. `sequence` orders rows of all types within one batch.
        self.dtype = np.dtype(
            [("next", "i8"), ("sequence", "i8"), *((column.field, column.dtype) for column in self.columns)], align=True
        )
        fields = dict(self.dtype.fields or {})
        self.word_indices = {name: field[1] // 8 for name, field in fields.items()}  # in `RecordBatch.words`

    def get_column(self, name: str) -> Column:
        """Return the column with the Zeek name or field name `name`."""
        return self._columns_by_name[name]

    def __repr__(self) -> str:
        return f"RecordType({self.path!r})"
