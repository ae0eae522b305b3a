"""Application records as plugins see them: objects, their connections, and batches of columns."""

from functools import cache
from typing import Any

import msgspec
import numpy as np
lazy import polars

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.schema import Column, RecordType
from sensord.capture.addresses import to_halves
from sensord.capture.records import TCP, UDP
from sensord.flows.records import FLOW
from sensord.flows.summaries import summarise_connections
from sensord.incidents.incident import Endpoints

_UDP_PATHS = ("dhcp", "dhcp_message")


class Record(msgspec.Struct, frozen=True, gc=False):
    """The base class of each record type's class, which has a field for each column. A missing value is None."""

    @property
    def id(self: Any) -> Endpoints:
        return Endpoints(self.orig_h or "", self.orig_p or 0, self.resp_h or "", self.resp_p or 0)

    @property
    def conn(self: Any) -> RecordConnection:
        return RecordConnection(self.ts, self.uid or "", self.id, self)


class RecordConnection(msgspec.Struct, frozen=True, gc=False):
    """The connection of `record`, which as in Zeek is also the attribute named after its log: `c.http`, `c.ssl`."""

    ts: float  # of the record
    uid: str
    id: Endpoints
    record: Any

    def __getattr__(self, name: str) -> Any:
        if name != type(self.record).__name__:
            raise AttributeError(f"the connection of a {type(self.record).__name__} record has no `{name}`")
        return self.record

    @property
    def proto(self) -> str:
        """The record's transport protocol; TCP if its type does not state one."""
        is_quic = (getattr(self.record, "ja4", None) or "").startswith("q")
        is_udp = is_quic or type(self.record).__name__ in _UDP_PATHS or getattr(self.record, "proto", "") == "udp"
        return "udp" if is_udp else "tcp"

    @property
    def ip_proto(self) -> int:
        return UDP if self.proto == "udp" else TCP

    @property
    def community_id(self) -> str:
        if not (self.id.orig_h and self.id.resp_h):
            return ""
        flows = np.zeros(1, FLOW)
        flows["addresses"][0] = [to_halves(self.id.orig_h), to_halves(self.id.resp_h)]
        flows["ports"], flows["protocol"] = (self.id.orig_p, self.id.resp_p), self.ip_proto
        summaries = summarise_connections(flows, np.zeros(1, np.int64), np.zeros(1, np.int16))
        return bytes(summaries["community_id"][0]).rstrip(b"\0").decode()


@cache
def _list_public_columns(record_type: RecordType) -> dict[str, Column]:
    """Return the columns that plugins may read, by field name. Raw bytes may contain anything, so none is public."""
    return {each.field: each for each in record_type.columns if not each.is_sensitive and each.zeek_type != "bytes"}


@cache
def _define_record_class(record_type: RecordType) -> type[Any]:
    return msgspec.defstruct(record_type.path, [*_list_public_columns(record_type)], bases=(Record,))


class RecordColumns:
    """Records of one type. `batch["query"]` is a Polars series, with null for a missing value."""

    def __init__(self, batch: RecordBatch) -> None:
        self._batch, self._columns = batch, _list_public_columns(batch.record_type)

    def __len__(self) -> int:
        return len(self._batch)

    def __getitem__(self, name: str) -> polars.Series:
        return self.to_frame(name).to_series()

    def to_frame(self, *names: str) -> polars.DataFrame:
        """Return the columns `names`, by default all."""
        if unknown := [name for name in names if name not in self._columns]:
            raise KeyError(f"no column {unknown[0]!r}; there are {', '.join(self._columns)}")
        return self._batch.to_frame(names or self._columns)

    def records(self, rows: Any = slice(None)) -> list[Any]:
        """Return the `rows` (a mask, indices or a slice) as objects. Null in a mask is false."""
        if isinstance(rows, polars.Series):
            rows = (rows.fill_null(False) if rows.dtype == polars.Boolean else rows).to_numpy()
        if not len(batch := self._batch[rows]):
            return []
        columns = (series.to_list() for series in batch.to_frame(self._columns))
        return [*map(_define_record_class(batch.record_type), *columns, strict=True)]


def load_record_kernels() -> None:
    """Convert one record and one connection, which imports Polars and loads the kernels."""
    RecordColumns(RecordBatch.from_dicts(RecordType("example", []), [{"uid": "C"}])).records()
    summarise_connections(np.zeros(1, FLOW), np.zeros(1, np.int64), np.zeros(1, np.int16))
