"""The outputs of `watch`: a terminal line for each alert, and one merged eve.json for several sensors."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from sensord.errors import SensordError
from sensord.sinks.owners import WATCH_CHECKPOINT, WATCH_LOG
from sensord.sinks.rotation import RotatingLog, map_file
from sensord.sinks.zeromq.subscriber import AlertSubscriber, Checkpoint, Record
from sensord.storage.atomic import write_atomically
from sensord.storage.directories import acquire_lock
from sensord.util.text import escape_unprintable

FORMAT_VERSION = 1
MAX_LOG_BYTES = 1 << 30


class _CheckpointFile(msgspec.Struct):
    format: int = FORMAT_VERSION
    log_offset: int = msgspec.field(default=0, name="written")  # the size of eve.json at the checkpoints
    checkpoints: dict[str, Checkpoint] = msgspec.field(default_factory=dict, name="places")  # by endpoint


class MergedEveLog:
    """Writes each alert exactly once. After a crash, alerts past the checkpoints are replayed and deduplicated."""

    def __init__(self, directory: Path) -> None:
        acquire_lock(directory)  # held until the process exits
        self._log, self._path = RotatingLog(directory / "eve.json", MAX_LOG_BYTES, WATCH_LOG), directory / "places.json"
        self._log.check_ownership()
        self._saved = self._path.read_bytes() if self._path.exists() else b""
        try:
            self._state = msgspec.json.decode(self._saved or b"{}", type=_CheckpointFile)
        except (ValueError, RecursionError) as error:
            raise SensordError(f"{self._path} is damaged ({error}); remove it to reset the checkpoints") from None
        if self._state.format > FORMAT_VERSION:
            raise SensordError(f"{self._path} has format {self._state.format}, from a newer release; upgrade sensord")
        WATCH_CHECKPOINT.check_file(self._path)
        with map_file(self._log.path) as content:
            trailing_lines = content[self._state.log_offset :].splitlines(keepends=True) if self._saved else []
        self._uncheckpointed_lines = {line for line in trailing_lines if line.endswith(b"\n")}

    def get_checkpoint(self, endpoint: str) -> Checkpoint:
        return self._state.checkpoints.setdefault(endpoint, Checkpoint())

    def add_alerts(self, alerts: Sequence[tuple[AlertSubscriber, Record]]) -> None:
        lines = [msgspec.json.encode({"host": subscriber.endpoint} | record) + b"\n" for subscriber, record in alerts]
        if lines:
            self._log.append(b"".join(line for line in lines if line not in self._uncheckpointed_lines), durably=True)
            self._state.log_offset = self._log.path.stat().st_size
        if (encoded := msgspec.json.encode(self._state)) != self._saved:
            with write_atomically(self._path) as file:
                file.write(encoded)
            self._saved = encoded


def format_alert_line(record: Record) -> str:
    alert = record["alert"]
    metadata = {key: str(values[0]) for key, values in alert["metadata"].items() if isinstance(values, list) and values}
    parts = [
        str(record.get("timestamp"))[:19].replace("T", " "),
        record.get("host"),
        f"sev {alert.get('severity')}",
        metadata.get("incident_id"),
        f"{metadata.get('state', ''):9}",
        metadata.get("family"),
        f"{record.get('src_ip')} -> {record.get('dest_ip')}",
        metadata.get("evidence"),
    ]
    return escape_unprintable("  ".join(map(str, filter(None, parts))))
