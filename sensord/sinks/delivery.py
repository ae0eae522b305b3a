"""Feed a plugin's incident courier from the alert journal, at least once, and persist its cursor."""

import re
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from sensord import log
from sensord.engine.sink import NumberedAlert
from sensord.errors import SensordError
from sensord.incidents.incident import Incident
from sensord.sinks.base import RegisteredSink, SinkContext
from sensord.sinks.journal import Journal
from sensord.sinks.rotation import list_log_files, map_file
from sensord.storage.atomic import write_atomically
lazy from sensord.hooks.delivery import Courier, IncidentCourier

BATCH_SIZE = 1000  # alerts per journal read
_INCIDENT_LINE = re.compile(rb'\{"id":"([^"\n]*)","revision":(\d{1,18}),.*\n')


class DeliverySink(RegisteredSink):
    """Makes the daemon's journal the input of the plugins' incident couriers."""

    def __init__(self, context: SinkContext) -> None:
        assert context.journal
        self._couriers, self._deliveries = context.couriers, list[JournalDelivery]()
        for index, courier in enumerate(self._couriers):
            if isinstance(courier, IncidentCourier):
                number = sum(other.plugin is courier.plugin for other in self._couriers[:index])
                cursor_path = Path(context.config.daemon.state, f"delivery-{courier.plugin.name}-{number}.cursor")
                self._deliveries.append(
                    JournalDelivery(courier, context.journal, context.get_directory().path, cursor_path)
                )

    @classmethod
    def is_enabled(cls, context: SinkContext) -> bool:
        return context.live

    def write_alerts(self, alerts: Sequence[NumberedAlert]) -> None:
        for delivery in self._deliveries:
            for alert in alerts:
                delivery.add_alert(alert.incident, alert.sequence)
            delivery.poll_journal()

    def get_status(self) -> dict[str, Any]:
        backlog = Counter[str]()
        for courier in self._couriers:
            backlog[courier.plugin.name] += courier.backlog
        dropped = {courier.plugin.name: courier.plugin.counts["dropped"] for courier in self._couriers}
        return {"delivery_backlog": dict(backlog), "delivery_dropped": dropped}

    def close(self) -> None:
        for delivery in self._deliveries:
            delivery.close()


class JournalDelivery:
    """All methods run in the thread that owns the journal."""

    def __init__(self, courier: IncidentCourier, journal: Journal, output_directory: Path, cursor_path: Path) -> None:
        self._courier, self._journal, self._cursor_path = courier, journal, cursor_path
        self._incidents_path = output_directory / "incidents.jsonl"
        self._saved_sequence, self._next_save_time = -1, 0.0
        try:
            sequence = max(int(cursor_path.read_bytes()), 0)
        except FileNotFoundError:  # a newly configured plugin gets no earlier alerts
            sequence = journal.sequence
        except (OSError, ValueError) as error:
            log.warning(f"cannot read {cursor_path}: {error}; the whole journal is delivered again")
            sequence = 0
        courier.uses_journal, courier.journal_sequence = True, journal.sequence
        courier.read_sequence = min(sequence, journal.sequence)
        self._save_cursor()

    def add_alert(self, incident: Incident, sequence: int) -> None:
        """Enqueue an alert that was just journaled, unless the courier lags; `poll_journal` then reads it back."""
        courier = self._courier
        courier.journal_sequence = sequence
        if sequence == courier.read_sequence + 1 and len(courier.queue) < 2 * BATCH_SIZE:
            courier.enqueue_alert(sequence, incident)

    def poll_journal(self) -> None:
        if self._courier.read_sequence < self._courier.journal_sequence and len(self._courier.queue) < BATCH_SIZE:
            self._enqueue_batch()
        if time.monotonic() >= self._next_save_time:
            self._save_cursor()

    def close(self) -> None:
        Courier.close(self._courier)
        self._save_cursor()

    def _enqueue_batch(self) -> None:
        courier, records = self._courier, []
        for line in self._journal.read_records_after(courier.read_sequence, BATCH_SIZE):
            with suppress(ValueError, LookupError, TypeError):  # the courier counts the gap
                records.append(_parse_record(line))
        incidents = _find_incidents(self._incidents_path, [record[1:3] for record in records])
        for sequence, incident_id, revision, state, severity in records:
            if incident := incidents.get((incident_id, revision)):
                incident = msgspec.structs.replace(incident, revision=revision, state=state, severity=severity)
            if sequence > courier.read_sequence:
                courier.enqueue_alert(sequence, incident)
        if not records:
            courier.enqueue_alert(min(courier.read_sequence + BATCH_SIZE, courier.journal_sequence), None)

    def _save_cursor(self) -> None:
        self._next_save_time = time.monotonic() + 1
        if (sequence := self._courier.committed_sequence) != self._saved_sequence:
            with suppress(OSError, SensordError):  # retried in a second; a stale cursor only repeats alerts
                with write_atomically(self._cursor_path, durably=True) as file:
                    file.write(b"%d\n" % sequence)
                self._saved_sequence = sequence


def _parse_record(eve_record: bytes) -> tuple[int, str, int, str, int]:
    """Return the sequence number, incident id, revision, state and severity."""
    alert = msgspec.json.decode(eve_record)["alert"]
    fields = {name: values[0] for name, values in alert["metadata"].items()}
    return int(fields["sequence"]), fields["incident_id"], int(fields["revision"]), fields["state"], alert["severity"]


def _find_incidents(path: Path, keys: Collection[tuple[str, int]]) -> dict[tuple[str, int], Incident]:
    """Return the revision for each (id, revision) in `keys`, or the next one if a clean stop compacted the file."""
    incidents: dict[tuple[str, int], Incident] = {}
    revisions: dict[bytes, list[tuple[str, int]]] = {}
    for key in keys:
        revisions.setdefault(key[0].encode(), []).append(key)
    for file_path in list_log_files(path):
        with suppress(OSError), map_file(file_path) as content:
            for match in _INCIDENT_LINE.finditer(content):
                for key in revisions.get(match[1], ()):
                    if key[1] <= int(match[2]) and key not in incidents:
                        with suppress(ValueError):
                            incidents[key] = msgspec.json.decode(match[0], type=Incident)
    return incidents
