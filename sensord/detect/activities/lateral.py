"""Detect lateral movement from what RPC, SMB, Kerberos and WinRM requests do."""

import re
from collections.abc import Iterator

import numpy as np
from msgspec import field

from sensord.capture.records import SECOND, TCP
from sensord.detect.activities import lateral_techniques as facts
from sensord.detect.activities.events import (
    Activity,
    Event,
    append_distinct,
    build_port_mask,
    match_text,
    read_connection_events,
    read_record_events,
    select_exchanges,
    shorten_name,
    sort_events,
)
from sensord.detect.activities.state import Entry, EntryTable, TableDetector
from sensord.detect.detector import DetectorContext, TrafficBatch
from sensord.detect.findings import Finding
from sensord.flows.summaries import summarise_connections
from sensord.util.text import format_count

MAX_ACTIVITIES, MAX_MARKS = 4096, 16_384
HOUR = 3600 * SECOND
BURST_DURATION = 60 * SECOND
MIN_ROASTED_SERVICES = 3  # in a burst
MIN_NETLOGON_ATTEMPTS = 40  # calls in a burst; a member needs two, and the attack 512 on average
MIN_EXPLOIT_BYTES, MIN_EXPLOIT_RATIO = 32_768, 10  # sent, and sent to received
_MAX_DETAILS = 5
_OPERATIONS = {operation for _, operation in facts.RPC_STAGES} | {facts.DIRECTORY_LOOKUP}
_ADMINISTRATIVE_SHARE = re.compile(r"\\(admin|[a-z])\$$", re.IGNORECASE)
_IS_SMB_PORT = build_port_mask(139, 445)
_WINRM_URI = re.compile(r"/wsman/?(\?|$)", re.IGNORECASE)  # event forwarding uses paths below /wsman


class _Movement(Activity, kw_only=True, omit_defaults=True):
    stage: str = ""
    details: list[str] = field(default_factory=list)  # operations, files or services


class _Burst(Entry, kw_only=True, omit_defaults=True):
    start_time: int = 0
    call_count: int = 0
    names: list[str] = field(default_factory=list)


class LateralMovementDetector(TableDetector):
    name = "lateral_movement"
    table_names = ("movements", "controllers", "bursts", "pipeless_sessions")

    def __init__(self, context: DetectorContext) -> None:
        super().__init__(context)
        self.movements = EntryTable(_Movement, MAX_ACTIVITIES, HOUR)
        self.controllers = EntryTable(Entry, MAX_ACTIVITIES, 30 * 24 * HOUR)  # hosts that have issued a ticket
        self.bursts = EntryTable(_Burst, MAX_MARKS, BURST_DURATION)
        self.pipeless_sessions = EntryTable(_Burst, MAX_MARKS, HOUR)  # by connection; `call_count` counts other uses

    def process_batch(self, batch: TrafficBatch) -> Iterator[Finding]:
        for event in sort_events([*self._read_records(batch), *self._read_smb_connections(batch)]):
            stage, detail = self._classify_event(event)
            if stage and event.src != event.dst:
                movement = self.movements.touch_entry(f"{stage} {event.src}", event.time)
                movement.stage = stage
                movement.add_event(event)
                append_distinct(movement.details, shorten_name(detail), _MAX_DETAILS)
                if movement.has_grown:
                    yield _build_finding(movement, event.network_time)

    def flush_findings(self) -> Iterator[Finding]:
        return (_build_finding(each, 0) for each in self.movements if each.event_count > each.reported_count)

    def _read_records(self, batch: TrafficBatch) -> Iterator[Event]:
        records = batch.application_records
        if calls := records.get("dce_rpc"):
            mask = match_text(calls, "operation", _OPERATIONS.__contains__)
            yield from read_record_events(calls, mask, "endpoint", "operation", "request_bytes", "has_weak_challenge")
        if shares := records.get("smb_mapping"):
            yield from read_record_events(shares, shares.rows["version"] == 1, "path")
        if files := records.get("smb_files"):
            mask = match_text(files, "path", _ADMINISTRATIVE_SHARE.search)
            mask &= match_text(files, "action", "SMB::FILE_WRITE".__eq__)
            yield from read_record_events(files, mask | (files.rows["version"] == 1), "action", "path", "name")
        if tickets := records.get("kerberos"):
            mask = (tickets.rows["success"] == 1) & match_text(tickets, "request_type", "TGS".__eq__)
            yield from read_record_events(tickets, mask, "service", "cipher")
        if (requests := records.get("http")) and (mask := requests.rows["resp_p"] == 5985).any():
            yield from read_record_events(requests, mask, "method", "uri")

    def _read_smb_connections(self, batch: TrafficBatch) -> Iterator[Event]:
        """Yield the ended SMB connections that were captured from their start, and sent far more than they received."""
        if not (self.pipeless_sessions.entries or "smb_mapping" in batch.application_records):
            return
        indices = select_exchanges(batch.flows.records, batch.ended_indices, _IS_SMB_PORT)
        if not len(indices):
            return
        connections = summarise_connections(batch.flows.records, indices, batch.services)
        mask = _IS_SMB_PORT[connections["resp_p"]] & (connections["missed_bytes"] == 0)
        mask &= connections["orig_bytes"] >= np.maximum(
            connections["resp_bytes"] * MIN_EXPLOIT_RATIO, MIN_EXPLOIT_BYTES
        )
        mask &= connections["history"][:, 0] == ord("S")
        yield from read_connection_events(batch.flows.records[indices[mask]], connections[mask], "conn")

    def _classify_event(self, event: Event) -> tuple[str, str]:
        """Return the stage that `event` belongs to, or "", and a detail for the evidence."""
        session_key = str(event.connection_id)
        match event.content:
            case "dce_rpc", interface, operation, request_bytes, has_weak_challenge:
                stage = facts.RPC_STAGES.get((interface, operation), "")
                is_attack = self._check_call(event, stage, operation, request_bytes or 0, bool(has_weak_challenge))
                return stage if is_attack else "", operation
            case "smb_mapping", path:
                is_pipe_share = (path or "").upper().endswith("IPC$")
                self.pipeless_sessions.touch_entry(session_key, event.time).call_count += not is_pipe_share
            case "smb_files", action, path, name:
                if session := self.pipeless_sessions.find_entry(session_key, event.time):
                    session.call_count += 1
                is_write = action == "SMB::FILE_WRITE" and _ADMINISTRATIVE_SHARE.search(path or "")
                if is_write and (name or "").lower().endswith(facts.EXECUTABLE_SUFFIXES):
                    return "executable copy", name.rpartition("\\")[2]
            case "conn", sent_bytes, _:
                session = self.pipeless_sessions.find_entry(session_key, event.time)
                if session and not session.call_count:
                    return "smb exploit", f"{sent_bytes:,} bytes"
            case "kerberos", service, cipher:
                self.controllers.touch_entry(event.dst, event.time)
                return self._check_ticket(event, service or "", cipher)
            case "http", "POST", str(uri) if _WINRM_URI.match(uri):
                return "winrm", "PowerShell" if "psversion" in uri.lower() else "WS-Management"
        return "", ""

    def _check_call(self, event: Event, stage: str, operation: str, request_bytes: int, is_weak: bool) -> bool:
        """Return whether a call meets the further conditions of its `stage`."""
        lookup_key = f"lookup {event.src} {event.dst}"
        if operation == facts.DIRECTORY_LOOKUP:
            self.bursts.touch_entry(lookup_key, event.time)
        elif stage == "dcsync":
            is_ongoing = self.movements.find_entry(f"{stage} {event.src}", event.time)
            has_lookup = is_ongoing or self.bursts.find_entry(lookup_key, event.time)
            return bool(has_lookup) and not self.controllers.find_entry(event.src, event.time)
        elif stage == "zerologon":
            burst = self._get_burst(f"netlogon {event.src} {event.dst}", event.time)
            burst.call_count += 1
            return is_weak or burst.call_count >= MIN_NETLOGON_ATTEMPTS
        return stage != "path overflow" or request_bytes > facts.MAX_PATH_REQUEST_BYTES

    def _check_ticket(self, event: Event, service: str, cipher: str | None) -> tuple[str, str]:
        service_class = service.partition("/")[0].lower()
        if cipher != "rc4-hmac" or service_class in facts.MACHINE_SERVICE_CLASSES or "$" in service_class:
            return "", ""
        burst = self._get_burst(f"tickets {event.src}", event.time)
        append_distinct(burst.names, shorten_name(service), MIN_ROASTED_SERVICES)
        return "kerberoasting" if len(burst.names) >= MIN_ROASTED_SERVICES else "", service

    def _get_burst(self, key: str, time: int) -> _Burst:
        burst = self.bursts.touch_entry(key, time)
        if not burst.start_time or time > burst.start_time + BURST_DURATION:
            burst.start_time, burst.call_count, burst.names = time, 0, []
        return burst


def _build_finding(movement: _Movement, network_time: int) -> Finding:
    technique, targets = facts.TECHNIQUES[movement.stage], movement.targets
    target = targets[0] if len(targets) == 1 else format_count(len(targets), "host")
    requests = format_count(movement.event_count, "request")
    return movement.build_finding(
        [f"{movement.src} {technique.action}: {requests} to {target} ({', '.join(movement.details)})"],
        family="lateral_movement",
        key=movement.stage,
        stage=movement.stage,
        confidence=technique.confidence,
        severity=3 if technique.confidence < 0.7 else None,
        protocol=None if movement.stage == "kerberoasting" else TCP,
        network_time=network_time,
    )
