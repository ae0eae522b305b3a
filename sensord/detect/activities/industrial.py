"""Attacks on industrial controllers: what a device has never been asked before, or never by this master."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import msgspec
import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.analyzers.schema import MISSING
from sensord.capture.records import SECOND
from sensord.detect.activities.events import format_address
from sensord.detect.activities.state import Entry, EntryTable, TableDetector
from sensord.detect.detector import DetectorContext, TrafficBatch
from sensord.detect.findings import Fact, Finding

DAY = 86_400 * SECOND
OFFLINE_WARM_UP, LIVE_WARM_UP = 60 * SECOND, DAY  # of each device, during which its masters and functions are learned
MIN_WARM_UP_REQUESTS = 50  # in less than a day, fewer requests do not show what is unusual for a device
LONG_HISTORY = 7 * DAY  # after this, a known master's first write is of medium severity, not low
MAX_DEVICES, MAX_SESSIONS, RETENTION = 4096, 16_384, 90 * DAY
MAX_USUAL_FUNCTIONS = 24  # no protocol here defines many more; a master that sends more is enumerating them


class _Protocol(NamedTuple):
    title: str
    code_field: str
    name_column: str
    disruptive_codes: tuple[int, ...]  # they stop, restart or reprogram the device


_PROTOCOLS = {
    "modbus": _Protocol("Modbus", "function_code", "func", ()),
    "dnp3": _Protocol("DNP3", "request_code", "fc_request", (13, 14, 15, 18)),
    "s7comm": _Protocol("S7", "function_key", "function_name", (0x29,)),
}


class _Request(NamedTuple):
    time: int
    path: str
    src: str
    dst: str
    port: int
    code: int
    is_write: bool
    preceding_count: int  # requests to `dst` earlier in the batch
    batch_count: int  # requests to `dst` in the whole batch

    def describe_function(self) -> str:
        protocol = _PROTOCOLS[self.path]
        labels = RECORD_TYPES[self.path].get_column(protocol.name_column).labels
        return f"{protocol.title} function {(labels and labels.get_name(self.code)) or self.code}"


class _Device(Entry):
    first_time: int = 0
    request_count: int = 0  # in earlier batches


class _Session(Entry):
    """The requests of one master to one device."""

    first_time: int = 0
    codes: set[int] = msgspec.field(default_factory=set)
    has_written: bool = False
    is_new_master: bool = False

    def get_weight(self) -> int:
        return len(self.codes) * (not self.is_new_master)


def _hash_addresses(seeds: np.ndarray | int, addresses: np.ndarray) -> np.ndarray:
    return (seeds * 1_000_003 + addresses["high"]) * 0x2545F4914F6CDD1D + addresses["low"]


def _is_present(addresses: np.ndarray) -> np.ndarray:
    return (addresses["high"] != MISSING) | (addresses["low"] != MISSING)


def _list_distinct_requests(path: str, records: RecordBatch) -> list[_Request]:
    """Return the first of the `records` with each master, device and function."""
    code_field, rows = _PROTOCOLS[path].code_field, records.rows
    is_request = (rows[code_field] >= 0) & (path == "dnp3" or rows["is_request"] == 1)
    indices = np.flatnonzero(is_request & _is_present(rows["orig_h"]) & _is_present(rows["resp_h"]))
    device_keys = _hash_addresses(0, rows["resp_h"])
    keys = _hash_addresses(device_keys, rows["orig_h"]) * 1_000_003 + rows[code_field] * 2 + (rows["is_write"] == 1)
    device_keys, firsts = device_keys[indices], np.sort(np.unique(keys[indices], return_index=True)[1])
    order = device_keys.argsort(kind="stable")
    starts, ends = (device_keys[order].searchsorted(device_keys[firsts], side) for side in ("left", "right"))
    rows = records[indices[firsts]].rows
    return [
        *map(
            _Request,
            rows["ts"].tolist(),
            repeat(path),
            map(format_address, rows["orig_h"].tolist()),
            map(format_address, rows["resp_h"].tolist()),
            rows["resp_p"].clip(0).tolist(),
            rows[code_field].tolist(),
            (rows["is_write"] == 1).tolist(),
            (order.argsort()[firsts] - starts).tolist(),
            (ends - starts).tolist(),
        )
    ]


class IndustrialDetector(TableDetector):
    name = "industrial"
    table_names = "devices", "sessions"

    def __init__(self, context: DetectorContext) -> None:
        super().__init__(context)
        self.devices = EntryTable(_Device, MAX_DEVICES, RETENTION)
        self.sessions = EntryTable(_Session, MAX_SESSIONS, RETENTION)
        self._warm_up = LIVE_WARM_UP if context.is_live else OFFLINE_WARM_UP

    def process_batch(self, batch: TrafficBatch) -> Iterator[Finding]:
        for path in _PROTOCOLS:
            if records := batch.application_records.get(path):
                yield from self._add_requests(_list_distinct_requests(path, records))

    def _add_requests(self, requests: Sequence[_Request]) -> Iterator[Finding]:
        batch_counts = []
        for request in requests:
            device = self.devices.touch_entry(device_key := f"{request.path} {request.dst}", request.time)
            session = self.sessions.touch_entry(f"{device_key} {request.src}", request.time)
            if not request.preceding_count:
                batch_counts.append((device, request.batch_count))
            if request.code not in session.codes or (request.is_write and not session.has_written):
                yield from self._add_function(request, device, session)
        for device, request_count in batch_counts:
            device.request_count += request_count

    def _add_function(self, request: _Request, device: _Device, session: _Session) -> Iterator[Finding]:
        """Add `request`, which has a new function or is the first write of `session`."""
        time, protocol = request.time, _PROTOCOLS[request.path]
        device.first_time, session.first_time = device.first_time or time, session.first_time or time
        history, request_count = time - device.first_time, device.request_count + request.preceding_count
        is_warmed_up = history >= DAY or (history >= self._warm_up and request_count >= MIN_WARM_UP_REQUESTS)
        is_first_request, is_new_code = not session.codes, request.code not in session.codes
        is_first_write = request.is_write and not session.has_written
        session.codes.add(request.code)
        session.has_written |= request.is_write
        if is_new_code and len(session.codes) == MAX_USUAL_FUNCTIONS + 1:
            text = f"sent more than {MAX_USUAL_FUNCTIONS} distinct {protocol.title} functions to {request.dst}"
            yield _build_finding(request, "function scan", 3, text, session.first_time)
        if not is_warmed_up:
            return
        if is_first_request:
            session.is_new_master = True
            text = _describe_request(request, "and had sent it nothing", history)
            yield _build_finding(request, "new master", 3 if history >= DAY else 4, text)
        if is_new_code and request.code in protocol.disruptive_codes:
            text = _describe_request(request, "for the first time", history)
            yield _build_finding(request, "first stop or restart", 2, text)
        elif is_first_write:
            is_unknown = session.is_new_master and time - session.first_time < LONG_HISTORY
            severity = 2 if is_unknown else 3 if history >= LONG_HISTORY else 4
            text = _describe_request(request, "its first write", history)
            yield _build_finding(request, "first write", severity, text)


def _describe_request(request: _Request, change: str, history: int) -> str:
    sent = f"sent {request.describe_function()} to {request.dst}"
    return f"{sent}, {change} in the {history // SECOND:,} s for which the device has been observed"


def _build_finding(request: _Request, stage: str, severity: int, text: str, first_time: int = 0) -> Finding:
    return Finding(
        family="ics_attack",
        key=f"{stage} {request.path} {request.dst}",
        stage=stage,
        confidence={2: 0.8, 3: 0.6, 4: 0.3}[severity],
        evidence=(Fact(text),),
        first_seen=min(first_time or request.time, request.time),
        last_seen=request.time,
        src=request.src,
        dst=request.dst,
        dst_port=request.port,
        severity=severity,
        idle_timeout=DAY,
    )
