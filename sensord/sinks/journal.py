"""The daemon's alerts on disk: eve.json, from which missed alerts are replayed, and incidents.jsonl."""

import errno
import re
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sensord import log
from sensord.engine.sink import NumberedAlert
from sensord.incidents.incident import Incident
from sensord.sinks.eve.encoding import encode_alert
from sensord.sinks.rotation import RotatingLog, map_file
from sensord.sinks.spool import AlertSpool, SequenceMarker
from sensord.storage.atomic import write_atomically

MAX_UNSAVED = 2000  # alerts held in memory while the disk is full
_DISK_FULL_ERRORS = errno.ENOSPC, errno.EDQUOT
_SEQUENCE = re.compile(rb'"sequence":\["(\d{1,18})"\].*\n')


class _IncidentHeader(msgspec.Struct):
    id: str
    revision: Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
    state: str


class Journal:
    def __init__(
        self, directory: Path, budget: int, stream: int, sequence: int, free_disk_space: Callable[[], bool]
    ) -> None:
        """`free_disk_space` deletes a less important file, and returns whether there was one."""
        self._eve, self._incidents = (
            RotatingLog(directory / "eve.json", 0),
            RotatingLog(directory / "incidents.jsonl", 0),
        )
        self.set_budget(budget)
        self._unsaved: dict[RotatingLog, deque[bytes]] = {
            file: deque(maxlen=MAX_UNSAVED) for file in (self._incidents, self._eve)
        }
        self._free_disk_space, self._failing = free_disk_space, False
        self._spool, self._marker = AlertSpool(directory), SequenceMarker(directory)
        stored_sequence = self._restore_spool(max(map(_read_last_sequence, self._eve.list_files()[-2:])))
        self.stream, self.sequence = stream, max(sequence, stored_sequence, self._marker.sequence)
        self._spooled_count = self.unsaved_count  # of the unsaved alerts, those that a restart would recover
        self.lost_count = max(self._marker.sequence - stored_sequence, 0)
        if self.lost_count:
            log.warning("alerts were published but not saved before the last stop", lost=self.lost_count)
        self.flush()
        self._spool.allocate()

    def _restore_spool(self, saved_sequence: int) -> int:
        """Queue the spooled alerts after `saved_sequence`, and return the highest sequence number on disk."""
        for eve_line, incident_line in self._spool.read_alerts():
            if saved_sequence < (sequence := _parse_sequence(eve_line, 0)) < sys.maxsize:
                self._unsaved[self._eve].append(eve_line)
                self._unsaved[self._incidents].append(incident_line)
                saved_sequence = sequence
        return saved_sequence

    def set_budget(self, budget: int) -> None:
        self._eve.budget, self._incidents.budget = budget // 4, budget - budget // 4

    @property
    def unsaved_count(self) -> int:
        return len(self._unsaved[self._eve])

    def append_alerts(self, numbered_alerts: Sequence[NumberedAlert]) -> None:
        """Write `numbered_alerts` and sync them to disk. If the disk is full, queue and spool them."""
        alerts = []
        for alert in numbered_alerts:
            self.sequence = alert.sequence
            self.lost_count += self.unsaved_count == MAX_UNSAVED
            alerts.append((encode_alert(alert) + b"\n", msgspec.json.encode(alert.incident) + b"\n"))
            self._unsaved[self._eve].append(alerts[-1][0])
            self._unsaved[self._incidents].append(alerts[-1][1])
            if self.unsaved_count == MAX_UNSAVED and not self._failing:
                self.flush()
        self.flush()
        if self.unsaved_count:
            self._marker.record_sequence(self.sequence)
            if self._spooled_count >= self.unsaved_count - len(alerts):  # the spool must have no gap
                self._spooled_count += self._spool.append_alerts(alerts[-self.unsaved_count :])

    def flush(self) -> None:
        """Write the queued lines, as far as the disk has space."""
        had_unsaved_alerts = bool(self.unsaved_count)
        for file, lines in self._unsaved.items():
            while lines:
                try:
                    file.append(b"".join(lines), durably=True)
                    lines.clear()
                except OSError as error:
                    if error.errno in _DISK_FULL_ERRORS and self._free_disk_space():
                        continue
                    if not self._failing:
                        log.warning(f"cannot save alerts: {error.strerror}; publishing them, and trying again")
                    self._failing = True
                    break
        if had_unsaved_alerts and not self.unsaved_count:
            self._spool.clear()
            self._spooled_count = 0
            if self._marker.sequence and _read_last_sequence(self._eve.path) >= self._marker.sequence:
                self._marker.record_sequence(0)
        if self._failing and not any(self._unsaved.values()):
            self._failing = False
            self._spool.allocate()
            log.info("alerts are saved again", lost=self.lost_count)

    def read_records_after(self, sequence: int, count: int) -> list[bytes]:
        lines: list[bytes] = []
        for path in self._eve.list_files():
            with suppress(OSError), map_file(path) as content:
                offset = bisect_right(
                    range(len(content)), sequence, key=lambda offset: _parse_sequence(content, offset)
                )
                while len(lines) < count and (end := content.find(b"\n", offset)) >= 0:
                    lines.append(content[offset : end + 1])
                    offset = end + 1
        lines += self._unsaved[self._eve]
        return [line.rstrip() for line in lines if sequence < _parse_sequence(line, 0) <= self.sequence][:count]

    def read_open_incidents(self) -> dict[str, Incident]:
        """Return the incidents whose last line, in the two latest files, does not close them."""
        opened = {}
        for name, (header, line) in self._read_latest_lines().items():
            with suppress(ValueError, RecursionError):
                if header.state != "closed":
                    opened[name] = msgspec.json.decode(line, type=Incident)
        return opened

    def read_revisions(self) -> dict[str, int]:
        return {name: header.revision for name, (header, _) in self._read_latest_lines().items()}

    def _read_latest_lines(self) -> dict[str, tuple[_IncidentHeader, bytes]]:
        """Return the last line of each incident in the two latest files and the unsaved queue."""
        latest: dict[str, tuple[_IncidentHeader, bytes]] = {}
        for path in self._incidents.list_files()[-2:]:
            latest |= _read_last_lines(path)
        return latest | _index_lines(self._unsaved[self._incidents])

    def reopen_files(self) -> None:
        for file in self._unsaved:
            file.close()
            file.create_file()

    def close(self) -> None:
        """Flush, then compact incidents.jsonl to the last revision of each incident."""
        self.flush()
        for file in self._unsaved:
            file.close()
        if self.unsaved_count:
            lost_count = max(self.unsaved_count - self._spooled_count, 0)
            log.warning("stopping with unsaved alerts", spooled=self._spooled_count, lost=lost_count)
        path, owner = self._incidents.path, self._incidents.owner
        with suppress(OSError):
            if not owner.find_conflict(path):
                with write_atomically(path, durably=True, before_rename=owner.write_tag) as compact:
                    compact.writelines(line for _, line in _read_last_lines(path).values())


def _parse_sequence(content: Any, offset: int) -> int:
    """Return the sequence number of the first alert in or after the line at `offset`, or sys.maxsize."""
    match = _SEQUENCE.search(content, content.rfind(b"\n", 0, offset) + 1)
    return int(match[1]) if match else sys.maxsize


def _read_last_sequence(path: Path) -> int:
    with map_file(path) as content:
        offset = content.rfind(b'"sequence":["', 0, content.rfind(b"\n") + 1)
        return _parse_sequence(content, offset) % sys.maxsize if offset >= 0 else 0  # also 0 for a corrupt line


def _read_last_lines(path: Path) -> dict[str, tuple[_IncidentHeader, bytes]]:
    with suppress(FileNotFoundError), path.open("rb") as lines:
        return _index_lines(lines)
    return {}


def _index_lines(lines: Iterable[bytes]) -> dict[str, tuple[_IncidentHeader, bytes]]:
    """Return the last of `lines` for each incident id."""
    latest = {}
    for line in lines:
        with suppress(ValueError, RecursionError):  # a crash may have cut the last line short
            header = msgspec.json.decode(line, type=_IncidentHeader)
            latest[header.id] = header, line.rstrip() + b"\n"
    return latest
