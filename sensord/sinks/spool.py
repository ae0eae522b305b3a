"""Keeps alerts and their sequence numbers across a restart while the disk is full. Neither needs a free block."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from sensord import log
from sensord.storage.atomic import open_private, sync_directory

SPOOL_BYTES = 8 << 20
_FREE_SPACE_DIVISOR = 16  # the spool takes at most this fraction of the free space


class AlertSpool:
    """A preallocated file that is overwritten in place: two lines for each alert, then NUL bytes."""

    def __init__(self, directory: Path) -> None:
        self._path, self._used_bytes = directory / ".sensord-spool", 0

    def allocate(self) -> None:
        """Grow the file towards SPOOL_BYTES, as far as the free space allows."""
        with suppress(OSError), open_private(self._path, "ab") as file:
            size = min(SPOOL_BYTES, shutil.disk_usage(self._path.parent).free // _FREE_SPACE_DIVISOR)
            file.write(bytes(max(size - file.tell(), 0)))

    def read_alerts(self) -> list[tuple[bytes, bytes]]:
        """Return the eve.json line and the incidents.jsonl line of each complete entry."""
        try:
            with self._path.open("rb") as file:
                content = file.read(SPOOL_BYTES).partition(b"\0")[0]
        except FileNotFoundError:
            return []
        lines = [line + b"\n" for line in content.split(b"\n")[:-1]]
        alerts = list(zip(lines[::2], lines[1::2], strict=False))
        self._used_bytes = sum(len(eve_line) + len(incident_line) for eve_line, incident_line in alerts)
        return alerts

    def append_alerts(self, alerts: list[tuple[bytes, bytes]]) -> int:
        """Write the leading entries of `alerts` that fit, and return their count."""
        try:
            content, alert_count = bytearray(), 0
            free_bytes = self._path.stat().st_size - self._used_bytes - 1
            for eve_line, incident_line in alerts:
                if len(content) + len(eve_line) + len(incident_line) > free_bytes:
                    break
                content += eve_line + incident_line
                alert_count += 1
            if alert_count:
                self._overwrite(self._used_bytes, bytes(content) + b"\0")
        except OSError:  # a copy-on-write file system needs free blocks to overwrite
            return 0
        self._used_bytes += len(content)
        return alert_count

    def clear(self) -> None:
        if self._used_bytes:
            with suppress(OSError):
                self._overwrite(0, bytes(self._used_bytes))
                self._used_bytes = 0

    def _overwrite(self, offset: int, content: bytes) -> None:
        with self._path.open("r+b") as file:
            file.seek(offset)
            file.write(content)
            file.flush()
            os.fdatasync(file.fileno())


class SequenceMarker:
    """An empty file whose name ends in the highest sequence number that was published but is not in eve.json, or 0."""

    _PREFIX = ".sensord-sequence-"

    def __init__(self, directory: Path) -> None:
        self._directory, self._has_warned = directory, False
        suffixes = [path.name.removeprefix(self._PREFIX) for path in directory.glob(f"{self._PREFIX}*")]
        self.sequence = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
        with suppress(OSError):  # `record_sequence` tries again and reports the failure
            open_private(self._get_path(self.sequence), "ab").close()

    def record_sequence(self, sequence: int) -> None:
        if sequence == self.sequence:
            return
        try:
            open_private(self._get_path(self.sequence), "ab").close()
            self._get_path(self.sequence).rename(self._get_path(sequence))
            self.sequence = sequence
            sync_directory(self._directory)
        except OSError as error:
            if not self._has_warned:
                log.warning(f"cannot record the alert sequence: {error.strerror}; a restart may reuse its numbers")
            self._has_warned = True

    def _get_path(self, sequence: int) -> Path:
        return self._directory / f"{self._PREFIX}{sequence}"
